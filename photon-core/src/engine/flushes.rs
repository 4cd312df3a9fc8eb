//! Flushes, fences and goodbyes, which wait for the operations before them.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use super::Context;
use super::op::{Action, PieceKind};
use super::peer::Peer;
use super::transfer::Stop;
use crate::record::control;

impl Peer {
    /// Ends the flushes whose time has come. A fence is issued from the work queue instead.
    pub fn advance_flushes(&mut self, cx: &mut Context) {
        let mut index = 0;
        while let Some(&id) = self.flushes.get(index) {
            index += 1;
            if self.ops[id].action == Action::Fence || self.ops[id].issued {
                continue;
            }
            match self.issue(id, &mut 0, cx) {
                Ok(()) => {}
                Err(Stop::Blocked) => continue,
                Err(Stop::Failed(error)) => self.ops[id].fail(error),
            }
            self.ops[id].issued = true;
            self.settle(id, cx);
            index = 0;
        }
    }

    /// Succeeds once earlier operations have ended and all that they wrote is visible.
    pub fn flush(&mut self, id: usize) -> Result<(), Stop> {
        let op = &self.ops[id];
        if op.waits_for > 0 || op.pending > 0 {
            return Err(Stop::Blocked);
        }
        let (covers, bye) = (self.loose_writes + self.counters.packed, op.action == Action::Bye);
        // The cursor says that the request has been made, and so by now answered.
        if op.cursor > 0 || (covers == self.flushed && !bye) {
            fence(SeqCst);
            return Ok(());
        }
        let kind = if bye { control::BYE } else { control::FLUSH };
        self.request(
            id,
            PieceKind::Flush { covers },
            kind,
            [self.link.rings.ledger_out.written()],
        )?;
        self.ops[id].cursor = 1;
        Err(Stop::Blocked)
    }
}
