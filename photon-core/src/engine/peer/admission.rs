//! Whether a peer has room for a post. This is the only source of `Busy` for a peer.
//!
//! Ledger room is reserved when an operation is started, so only a backlog or a long message ever waits
//! for the target's program.

use crate::engine::context::Context;
use crate::engine::transport::Link;

/// The room that a post needs.
#[derive(Clone, Copy, Default)]
pub struct Need {
    /// The ledger cells without which it cannot end.
    pub cells: u64,
    pub message_bytes: usize,
}

#[derive(Default)]
pub struct Admission {
    /// Open operations, and events that have not been probed.
    held: usize,
    /// The ledger cells that open operations have yet to write.
    reserved: u64,
    /// The bytes of open messages, and their overhead in the backlog.
    message_bytes: usize,
    /// What the last post that was refused wanted.
    refused: Need,
}

impl Admission {
    pub fn held(&self) -> usize {
        self.held
    }

    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    /// Whether one more operation or event is within the queue depth.
    pub fn can_hold(&self, cx: &Context) -> bool {
        self.held < cx.env.limits.queue_depth
    }

    /// Whether the open messages leave no room for one of so many bytes.
    pub fn is_full_for(&self, bytes: usize, cx: &Context) -> bool {
        self.message_bytes > 0
            && self.message_bytes.saturating_add(bytes) > cx.env.limits.max_message
    }

    /// Whether a post can be accepted, outright or into a backlog that holds so many `remainders`.
    pub fn admits(&mut self, need: Need, remainders: usize, link: &mut Link, cx: &Context) -> bool {
        let (limits, backlog) = (&cx.env.limits, cx.allowance.backlog);
        let admitted = if self.is_full_for(need.message_bytes, cx) {
            false
        } else if backlog > 0 {
            self.held + remainders < limits.queue_depth.saturating_add(backlog)
        } else {
            self.can_hold(cx)
                && (need.cells == 0 || link.has_ledger_room(self.reserved + need.cells))
        };
        if !admitted {
            self.refused = need;
        }
        admitted
    }

    /// What the last post that it refused wanted.
    pub fn refused(&self) -> Need {
        self.refused
    }

    pub fn hold(&mut self) {
        self.held += 1;
    }

    pub fn release(&mut self) {
        self.held -= 1;
    }

    pub fn reserve(&mut self, cells: u64, message_bytes: usize) {
        self.reserved += cells;
        self.message_bytes += message_bytes;
    }

    pub fn unreserve(&mut self, cells: u64, message_bytes: usize) {
        self.reserved -= cells;
        self.message_bytes -= message_bytes;
    }
}
