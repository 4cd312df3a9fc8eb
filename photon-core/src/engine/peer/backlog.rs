//! The posts that were accepted for a peer that has no room for them yet.
//!
//! Those with a remote id wait for the ledger, and so for the peer's program. The others wait only for open
//! operations to end, so they have a lane of their own. A flush in that lane sends the bytes of the first
//! ahead of their ids, and then only the ids wait.

use super::op::{Op, Remainder};
use super::waiting::{Body, OVERHEAD, Waiting, is_brief, longest_tail};
use crate::coverage::Path;
use crate::engine::completions::Completer;
use crate::engine::env::Env;
use crate::engine::proto::flush::Kind;
use crate::notify::Id;
use crate::spool::Spool;
use crate::{Result, error};

#[derive(Default)]
pub struct Backlog {
    named: Spool<Waiting>,
    others: Spool<Waiting>,
    /// The position in `named` before which all bytes have been sent ahead.
    moved: u64,
    /// How many of its posts have ended, but for their remote ids.
    remainders: usize,
    /// Whether the puts that are in the ledger will be in place before any bytes that go ahead.
    is_fenced: bool,
    /// The fences that it has taken, and those that have left it.
    fences: [u32; 2],
    /// Whether this rank's goodbye follows it.
    pub is_last: bool,
}

/// What leaves a backlog.
#[allow(clippy::large_enum_variant, reason = "it is only ever passed on")]
pub enum Turn {
    Post(Op, Completer),
    /// A fence that nobody has posted.
    Fence,
}

/// What an operation counts against `PHOTON_MAX_MESSAGE` in a backlog, beyond its bytes.
pub fn overhead(op: &mut Op) -> usize {
    match op.is_message() {
        true if is_brief(op) => OVERHEAD,
        true => OVERHEAD + size_of::<(Op, Completer)>(),
        false => 0,
    }
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.named.is_empty() && self.others.is_empty()
    }

    /// How many wait for the ledger, and how many for their turn.
    pub fn lens(&self) -> [usize; 2] {
        [self.named.len(), self.others.len()]
    }

    pub fn remainders(&self) -> usize {
        self.remainders
    }

    /// Whether a new operation would pass one that it must not.
    pub fn holds_back(&self, op: &Op) -> bool {
        match op.remote() {
            Some(_) => !self.named.is_empty() || self.fences[0] != self.fences[1],
            None if !self.others.is_empty() => true,
            None => {
                op.as_flush().is_some() && !self.named.is_empty() && self.moved < self.named.end()
            }
        }
    }

    fn lane(&mut self, op: &Op) -> &mut Spool<Waiting> {
        if op.remote().is_some() { &mut self.named } else { &mut self.others }
    }

    /// Makes room for it.
    pub fn reserve(&mut self, op: &Op, env: &Env) -> Result<()> {
        self.lane(op).reserve(longest_tail(env.limits.max_id), &*env.host).map_err(|cause| {
            let posts = self.named.len() + self.others.len();
            error!(Exhausted, "there is no memory for a backlog of over {posts} posts: {cause}")
        })
    }

    /// Adds it, to wait for so many ledger cells.
    ///
    /// # Safety
    /// As for [`Waiting::push`].
    pub unsafe fn push(&mut self, op: Op, completer: Completer, cells: u64) {
        Path::Backlog.taken();
        let marks = (cells, self.fences[0], self.named.end());
        self.fences[0] = self.fences[0].wrapping_add((op.as_flush() == Some(Kind::Fence)).into());
        let lane = self.lane(&op);
        // SAFETY: the caller's.
        unsafe { Waiting::push((op, completer), marks, lane) };
    }

    /// The next post without a remote id, or what has to come before it.
    pub fn take_other(&mut self) -> Option<Turn> {
        if let Body::Flush { kind, until, .. } = self.others.front()?.0.body {
            if let Some(turn) = self.move_next(until) {
                return Some(turn);
            }
            self.fences[1] = self.fences[1].wrapping_add((kind == Kind::Fence).into());
        }
        let (waiting, tail) = self.others.front()?;
        let (op, completer) = waiting.revive(tail)?;
        self.others.pop();
        Some(Turn::Post(op, completer))
    }

    /// The next bytes that can go ahead of their id, from before position `until`.
    fn move_next(&mut self, until: u64) -> Option<Turn> {
        loop {
            // SAFETY: the spool has given that position.
            let (waiting, tail, [at, next]) =
                unsafe { self.named.at(self.moved) }.filter(|it| it.2[0] < until)?;
            if waiting.can_move() && !std::mem::replace(&mut self.is_fenced, true) {
                return Some(Turn::Fence);
            }
            self.moved = next;
            if let Some((mut op, completer)) =
                waiting.can_move().then(|| waiting.revive(tail)).flatten()
            {
                Path::MovedAhead.taken();
                op.leave_record(at);
                return Some(Turn::Post(op, completer));
            }
        }
    }

    /// Notes that the bytes have arrived, or have failed to, whose id is at that position.
    ///
    /// # Safety
    /// The operation was [left](Op::leave_record) that position by this backlog.
    pub unsafe fn end_move(&mut self, position: u64, remainder: Option<Remainder>) {
        // SAFETY: the caller's.
        if let Some((waiting, ..)) = unsafe { self.named.at(position) } {
            waiting.body = Body::Moved(remainder);
            self.remainders += 1;
        }
    }

    /// The next post with a remote id, if there is `room` for its ledger cells.
    pub fn take_named(&mut self, room: impl FnOnce(u64) -> bool) -> Option<Turn> {
        let (waiting, tail) = self.named.front()?;
        let is_behind_fence = waiting.fences.wrapping_sub(self.fences[1]).cast_signed() > 0;
        (!is_behind_fence && room(waiting.cells.into())).then_some(())?;
        let (op, completer) = waiting.revive(tail)?;
        self.is_fenced = false;
        self.named.pop();
        Some(Turn::Post(op, completer))
    }

    /// Has `write` publish the next remote id, if its bytes have gone ahead. Says whether it has left.
    pub fn announce(&mut self, write: impl FnOnce(Id<'_>, Remainder) -> bool) -> bool {
        let Some((waiting, mut tail)) = self.named.front() else { return false };
        let Body::Moved(remainder) = waiting.body else { return false };
        let id = waiting.ids(&mut tail)[1];
        let left = id.zip(remainder).is_none_or(|(id, remainder)| write(id, remainder));
        if left {
            self.named.pop();
            self.remainders -= 1;
        }
        left
    }

    /// Gives `each` the blocking and async calls that wait here, other than flushes.
    pub fn visit_calls(&mut self, mut each: impl FnMut(&mut Op, &Completer)) {
        self.others.visit(|waiting| {
            if let Body::Whole(whole) = &mut waiting.body {
                each(&mut whole.0, &whole.1);
            }
            true
        });
    }
}
