//! The writes that a link over a network makes.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::fence;

use super::{Far, GRANT, Lane, Outbound, STATUS_WORDS, guard};
use crate::backend::{Refusal, RemotePlace, Report, Write};
use crate::engine::Context;
use crate::engine::link::Rings;
use crate::engine::link::network::{GRANT_BYTES, Network};
use crate::layout::Layout;
use crate::rcq::Cursor;
use crate::ring::{CELL, Writer};
use crate::{Counters, Result};

/// How many posts in a row may fail before the peer counts as lost.
const MAX_FAILURES: u32 = 16;

impl Far {
    /// Posts whatever is due and can be posted. An error means that the peer is lost.
    pub(in crate::engine::link) fn transmit(
        &mut self,
        rings: &Rings,
        peer: usize,
        cx: &mut Context,
        counters: &mut Counters,
        urgent: bool,
    ) -> Result<()> {
        let Some(network) = &mut cx.far else { return Ok(()) };
        let mut sender = Sender { network, peer, rank: cx.rank, index: cx.index };
        if self.greeting.is_some() {
            self.greet(&mut sender)?;
        }
        if let Some(remote) = self.remote {
            let ledger = self.outbound[0].sent != rings.ledger_out.written()
                && (urgent || !self.gathers(&rings.ledger_out, &*cx.host, cx.index));
            let control = self.outbound[1].sent != rings.control_out.written();
            if self.status_due && (ledger || control) && sender.network.joins_writes {
                self.send_status(rings, remote, true, &mut sender)?;
            }
            if ledger {
                let writes =
                    self.send_ring(Lane::Ledger, &rings.ledger_out, remote, &mut sender)?;
                counters.ledger_writes += writes;
                self.hurried = false;
                self.gathering |= !urgent && writes > 0 && sender.network.capabilities.costly_posts;
            }
            if control {
                self.send_ring(Lane::Control, &rings.control_out, remote, &mut sender)?;
            }
            if self.status_due && self.send_status(rings, remote, false, &mut sender)? {
                counters.credit_writes += 1;
            }
        }
        sender.network.port.submit();
        Ok(())
    }

    #[cold]
    fn greet(&mut self, sender: &mut Sender<'_>) -> Result<()> {
        while let Some(lane) = self.greeting {
            // A knock is the grant's last word, which is never 0.
            let (offset, len, to) = match lane {
                Lane::Grant => {
                    (GRANT, GRANT_BYTES, sender.network.slot_place(sender.peer, sender.rank))
                }
                _ => (GRANT + GRANT_BYTES - 8, 8, sender.network.knock_place(sender.peer)),
            };
            if !self.post(Run { lane, offset, len, to, position: Some(0) }, sender)? {
                break;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn send_ring(
        &mut self,
        lane: Lane,
        writer: &Writer,
        remote: RemotePlace,
        sender: &mut Sender<'_>,
    ) -> Result<u64> {
        let start = if lane == Lane::Ledger { Layout::LEDGER } else { Layout::CONTROL };
        // A run is short enough for the 13-bit cursor to tell its end.
        let longest =
            (Cursor::LIMIT / 2).min((sender.network.capabilities.max_transfer / CELL) as u64);
        let mut writes = 0;
        loop {
            let Outbound { sent, cell, .. } = self.outbound[lane as usize];
            let stop = if writer.lap_end() > sent { writer.lap_end() } else { writer.written() };
            let end = stop.min(sent + longest);
            let (offset, len) = (start + cell as usize * CELL, (end - sent) as usize * CELL);
            let to = RemotePlace { address: remote.address.wrapping_add(offset as u64), ..remote };
            let run = Run { lane, offset, len, to, position: Some(end) };
            if len == 0 || !self.post(run, sender)? {
                return Ok(writes);
            }
            writes += 1;
            self.outbound[lane as usize].cell =
                if end == writer.lap_end() { end % writer.capacity() } else { cell + (end - sent) };
        }
    }

    /// One that `rides` is noticed with the ring's write that follows it.
    #[inline(never)]
    fn send_status(
        &mut self,
        rings: &Rings,
        to: RemotePlace,
        rides: bool,
        sender: &mut Sender<'_>,
    ) -> Result<bool> {
        if self.in_flight[Lane::Status as usize] {
            return Ok(false);
        }
        self.statuses_sent = self.statuses_sent.wrapping_add(1);
        let values = [
            rings.ledger_in.returned(),
            rings.control_in.returned(),
            self.outbound[0].landed,
            self.outbound[1].landed,
            self.statuses_sent.into(),
        ];
        for (word, value) in self.status(self.mirror).iter().zip(values) {
            word.store(guard(value), Relaxed);
        }
        let position = (!rides).then_some(0);
        let run = Run { lane: Lane::Status, offset: 0, len: STATUS_WORDS * 8, to, position };
        let posted = self.post(run, sender)?;
        self.status_due = !posted;
        Ok(posted)
    }

    /// Posts one write from the mirror. Returns false if it has to be tried again later.
    #[inline(always)]
    fn post(&mut self, run: Run, sender: &mut Sender<'_>) -> Result<bool> {
        let Run { lane, offset, len, to, position } = run;
        if self.in_flight[lane as usize] {
            return Ok(false);
        }
        let (capabilities, token) = (sender.network.capabilities, lane.token(sender.peer));
        // A ring's cells are rewritten only after their credit is back, so they need no report
        // unless that is the only way to order them.
        let report = match lane {
            _ if !capabilities.ordered_writes => Report::Delivered(token),
            Lane::Status if len > capabilities.inline => Report::SourceFree(token),
            _ => Report::Never,
        };
        let address = self.window.start().as_ptr().wrapping_add(self.mirror + offset);
        let write = Write {
            peer: sender.peer,
            from: self.window.local(sender.index, address),
            to,
            len,
            immediate: position
                .and_then(|at| lane.immediate(sender.rank, at, capabilities.immediate)),
            report,
        };
        // A device's own barrier orders only stores. Credit must also follow the reads of its cells.
        fence(Release);
        // SAFETY: the window outlives the port, and these bytes stay until they have landed.
        let mut attempt = || unsafe { sender.network.port.write(&write) };
        // Trying again at once keeps a fault that comes at intervals from hitting this link each time.
        let outcome = match attempt() {
            Err(Refusal::Failed(_)) => attempt(),
            outcome => outcome,
        };
        match outcome {
            Ok(()) => self.failures = 0,
            Err(Refusal::Again) => {
                if !std::mem::replace(&mut self.choked, true) {
                    sender.network.choked.push_back(sender.peer);
                }
                return Ok(false);
            }
            Err(Refusal::Failed(error)) => {
                self.failures += 1;
                return if self.failures < MAX_FAILURES { Ok(false) } else { Err(error) };
            }
        }
        if let (Some(outbound), Some(position)) = (self.outbound.get_mut(lane as usize), position) {
            outbound.sent = position;
        }
        match report {
            Report::Never => self.land(lane, capabilities.immediate),
            _ => self.in_flight[lane as usize] = true,
        }
        Ok(true)
    }
}

struct Sender<'a> {
    network: &'a mut Network,
    peer: usize,
    rank: usize,
    index: usize,
}

/// Bytes of the mirror that go to the peer.
struct Run {
    lane: Lane,
    offset: usize,
    len: usize,
    to: RemotePlace,
    /// The cursor of its code, if it has one: for a ring, the position at which the bytes end.
    position: Option<u64>,
}
