//! What the protocols share of one peer: its link, the fragments under way, and whether it is there.

use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use super::context::Context;
use super::errors::{left, stale};
use super::inflight::{Awaited, Inflight, MAX_COMMANDS};
use super::transport::{Link, Net, Staged, Transport, token};
use crate::backend::{Port, Refusal, Token};
use crate::counters::{Stat, Stats};
use crate::memory::Span;
use crate::ring::cells;
use crate::wire::{Bulk, Control, MAX_PAYLOAD};
use crate::{Error, Result};

/// Why an operation stopped before all of it was issued.
pub enum Stop {
    Blocked,
    Failed(Error),
}

pub type Try<T = ()> = Result<T, Stop>;

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Again => Self::Blocked,
            Refusal::Failed(error) => Self::Failed(error),
        }
    }
}

pub struct Channel {
    pub link: Link,
    pub inflight: Inflight,
    pub stats: Stats,
    /// Whether a post may pass the peer's queues: the link is open, and no record or fence waits.
    clear: bool,
    /// The writes that may not be visible when their operation ends, and how many of them a flush
    /// has covered.
    writes: u64,
    flushed: u64,
    /// Whether something waits for room that the peer's progress thread can make.
    starved: bool,
    /// Why the peer has gone. The kind is `PeerLeft` if it finalized.
    gone: Option<Error>,
    /// A fault of the link, for which the engine has yet to give the peer up.
    fault: Option<Error>,
}

impl Channel {
    pub fn new(link: Link) -> Self {
        let (inflight, clear, writes, flushed, starved, gone, fault) = Default::default();
        let mut stats = Stats::default();
        stats.add(Stat::RegisteredBytes, link.registered_bytes());
        Self { link, inflight, stats, clear, writes, flushed, starved, gone, fault }
    }

    pub fn rank(&self) -> usize {
        self.link.peer()
    }

    pub fn is_clear(&self) -> bool {
        self.clear
    }

    /// Lets posts pass the queues, if they are `empty` and the link is sound. Unless ledger room is
    /// `reserved`, a record of one cell then needs no other check.
    pub fn set_clear(&mut self, empty: bool, reserved: bool) {
        self.clear = empty && self.link.is_open() && self.gone.is_none() && self.fault.is_none();
        self.reopen_run(reserved);
    }

    /// Extends that to the room that has come since.
    pub fn reopen_run(&mut self, reserved: bool) {
        self.link.rings.ledger_out.open_run(self.clear && !reserved);
    }

    pub fn gone(&self) -> Option<&Error> {
        self.gone.as_ref()
    }

    pub fn set_gone(&mut self, error: &Error) {
        self.gone.get_or_insert_with(|| error.clone());
        self.set_clear(false, true);
    }

    /// Has the engine give the peer up.
    #[cold]
    pub fn set_fault(&mut self, fault: Error, cx: &mut Context) {
        self.fault.get_or_insert(fault);
        self.set_clear(false, true);
        cx.scheduler.mark_busy(self.rank());
    }

    pub fn take_fault(&mut self) -> Option<Error> {
        self.fault.take()
    }

    /// The error for a dead key. A neighbour that finalizes releases all its regions.
    #[cold]
    pub fn dead_key(&self) -> Error {
        self.blame(stale(self.rank()))
    }

    pub fn blame(&self, error: Error) -> Error {
        if self.link.has_left() { left(self.rank()) } else { error }
    }

    pub fn count_write(&mut self) {
        self.writes += 1;
    }

    /// The count of writes, if a flush has yet to cover some.
    pub fn unflushed(&self) -> Option<u64> {
        (self.writes != self.flushed).then_some(self.writes)
    }

    pub fn cover(&mut self, writes: u64) {
        self.flushed = self.flushed.max(writes);
    }

    /// Whether nothing is left to send, or to act on.
    pub fn is_idle(&self) -> bool {
        self.link.is_idle() && self.fault.is_none()
    }

    /// Gets a ledger record that was just published on its way.
    #[inline(always)]
    pub fn announce(&mut self, cx: &mut Context) {
        if !self.link.is_watched() {
            self.announce_slowly(cx);
        }
    }

    #[cold]
    #[inline(never)]
    fn announce_slowly(&mut self, cx: &mut Context) {
        if !self.link.coalesces(&cx.transport) {
            self.push(cx, false);
        }
    }

    /// Sends what was published, and makes sure that whatever is left is not forgotten. Unless
    /// `urgent`, ledger records may be coalesced.
    #[inline(always)]
    pub fn push(&mut self, cx: &mut Context, urgent: bool) {
        match self.link.push(&mut cx.transport, &mut self.stats, urgent) {
            Ok(false) => {}
            Ok(true) => cx.scheduler.make_due(),
            Err(error) => self.set_fault(error, cx),
        }
        if self.inflight.len() > 0 || !self.is_idle() {
            cx.scheduler.mark_busy(self.rank());
        }
    }

    /// Returns credit, once a batch is due.
    #[inline(never)]
    pub fn return_credit(&mut self, cx: &mut Context) {
        if !self.link.return_credit(&mut cx.transport) {
            return;
        }
        // Where a post is costly, the credit leaves behind the program's answer, or with its next
        // probe, and does not hold up what has just arrived.
        if cx.transport.net().is_some_and(|net| net.can().costly_posts) {
            cx.scheduler.make_due();
            cx.scheduler.mark_busy(self.rank());
        } else {
            self.push(cx, true);
        }
    }

    /// Forgets that anything lacked room, before all of it is tried again.
    pub fn retry(&mut self) {
        self.starved = false;
    }

    /// Wakes a neighbour's progress thread if its program has left this side waiting.
    pub fn wake_if_unanswered(&mut self, transport: &mut Transport) {
        match self.inflight.commands() > 0 || self.starved {
            true => self.link.wake_if_overdue(transport, &mut self.stats),
            false => self.link.heard(),
        }
    }

    #[inline(always)]
    pub fn has_control_room(&mut self, cells: u64) -> bool {
        let room = self.link.has_control_room(cells);
        if !room {
            self.starved = true;
        }
        room
    }

    /// Publishes a control record, if there is room.
    #[inline(always)]
    pub fn send(&mut self, control: Control<'_>, number: u32) -> bool {
        let room = self.has_control_room(control.cells());
        if room {
            control.write(&mut self.link.rings.control_out, number);
        }
        room
    }

    /// The number for a command whose reply is about to be awaited, if one more may be.
    #[inline(always)]
    pub fn command_number(&self) -> Try<u32> {
        let more = self.inflight.commands() < MAX_COMMANDS;
        more.then(|| self.inflight.next_number()).ok_or(Stop::Blocked)
    }

    /// Publishes a command. The caller adds its fragment to those in flight.
    #[inline(always)]
    pub fn command(&mut self, command: Control<'_>) -> Try {
        let number = self.command_number()?;
        self.send(command, number).then_some(()).ok_or(Stop::Blocked)
    }

    /// As [`Link::pack`], if the control ring has room for that behind `head` words.
    #[inline(always)]
    pub fn pack<'a>(&mut self, head: usize, bytes: Span<'a>, via: &Transport) -> Option<Bulk<'a>> {
        let len = if self.link.bounces(bytes.len) { 8 } else { bytes.len.min(MAX_PAYLOAD) };
        self.has_control_room(cells(8 * head + len)).then_some(())?;
        let bulk = self.link.pack(bytes, via);
        self.starved |= bulk.is_none();
        bulk
    }

    /// A staging slot, unless this peer has its share.
    pub fn stage(&self, net: &mut Net) -> Try<Staged> {
        net.stage(self.inflight.staged())?.ok_or(Stop::Blocked)
    }

    /// Gives the device a fragment, which the caller adds to those in flight.
    #[inline(always)]
    pub fn post(
        &self,
        net: &mut Net,
        awaited: Awaited,
        post: impl FnOnce(&mut dyn Port, Token) -> Result<(), Refusal>,
    ) -> Try<Awaited> {
        fence(Release);
        let posted = post(net.port_mut(), token(self.rank(), self.inflight.next_number()));
        Ok(posted.map(|()| awaited).inspect_err(|_| net.unstage(awaited.staged()))?)
    }
}
