//! Flushes, fences and goodbyes. Each starts once the operations before it have ended.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use crate::engine::channel::{Channel, Stop, Try};
use crate::engine::inflight::{Awaited, Owner};
use crate::wire::Control;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Ends when all that earlier operations wrote is visible.
    Flush,
    /// Also holds back later operations.
    Fence,
    /// Also tells the peer that this rank leaves.
    Bye,
}

pub struct Flush {
    kind: Kind,
    /// The operations before it that are still open.
    earlier: usize,
    asked: bool,
}

impl Flush {
    pub fn new(kind: Kind) -> Self {
        Self { kind, earlier: 0, asked: false }
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Whether it waits for earlier operations.
    pub fn is_behind(&self) -> bool {
        self.earlier > 0
    }

    pub fn has_asked(&self) -> bool {
        self.asked
    }

    pub fn wait_for(&mut self, earlier: usize) {
        self.earlier = earlier;
    }

    pub fn end_earlier(&mut self) {
        self.earlier -= 1;
    }

    /// Issues it for operation `op`, and again once the peer has answered.
    pub fn issue(&mut self, op: usize, channel: &mut Channel) -> Try {
        let (unflushed, bye) = (channel.unflushed(), self.kind == Kind::Bye);
        if self.is_behind() {
            return Err(Stop::Blocked);
        } else if self.asked || (unflushed.is_none() && !bye) {
            order_mapped_puts();
            return Ok(());
        }
        channel
            .command(Control::Flush { position: channel.link.rings.ledger_out.written(), bye })?;
        channel.inflight.insert(Owner::Op(op), Awaited::Flush { covers: unflushed.unwrap_or(0) });
        self.asked = true;
        Err(Stop::Blocked)
    }
}

/// All that puts to mapped memory need of a flush. It is not just a Release: a later get must not be
/// served before an earlier put is visible.
pub fn order_mapped_puts() {
    fence(SeqCst);
}
