//! What the protocols share of one peer: its link, the fragments under way, and whether it is there.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use super::context::Context;
use super::errors::{left, stale};
use super::inflight::{Awaited, Inflight, MAX_COMMANDS, Owner};
use super::readers::Readers;
use super::transport::{Link, Net, Staged, Transport, token};
use crate::backend::{Port, Refusal, Token};
use crate::copier::Copier;
use crate::counters::{Stat, Stats};
use crate::memory::Span;
use crate::ring::cells;
use crate::wire::control::NAMELESS;
use crate::wire::{Bulk, Control, MAX_PAYLOAD};
use crate::{Error, Result};

/// A fragment in the bounce ring is no shorter, unless it is the last.
const LEAST_FRAGMENT: usize = 4096;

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
    /// From the first get that the kernel has read.
    pub readers: Option<Box<Readers>>,
    /// Whether a post may pass the peer's queues: the link is open, and no record or fence waits.
    clear: bool,
    /// The writes that may not be visible when their operation ends, and how many of them a flush
    /// has covered.
    writes: u64,
    flushed: u64,
    /// Whether something waits for room, or for anything else that the peer's progress thread can give.
    starved: bool,
    /// Whether a control record has been published that must not be coalesced.
    urgent: bool,
    /// Whether a neighbour has been sent nameless commands, and none since that it has to answer.
    unconfirmed: bool,
    /// The nameless commands that it has not refused.
    nameless: u64,
    /// Whether this side's goodbye has left.
    parted: bool,
    /// Why the peer has gone. The kind is `PeerLeft` if it finalized.
    gone: Option<Error>,
    /// A fault of the link, for which the engine has yet to give the peer up.
    fault: Option<Error>,
}

impl Channel {
    pub fn new(link: Link) -> Self {
        let (inflight, clear, writes, flushed, starved, gone, fault) = Default::default();
        let (urgent, unconfirmed, nameless, parted) = Default::default();
        let mut stats = Stats::default();
        stats.add(Stat::RegisteredBytes, link.registered_bytes());
        Self {
            link,
            inflight,
            stats,
            readers: None,
            clear,
            writes,
            flushed,
            starved,
            urgent,
            unconfirmed,
            nameless,
            parted,
            gone,
            fault,
        }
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
        self.unconfirmed = false;
        self.set_clear(false, true);
    }

    /// Takes back that a peer has gone with which nothing was ever exchanged.
    pub fn set_present(&mut self) {
        (self.gone, self.starved) = (None, false);
    }

    pub fn part(&mut self) {
        self.parted = true;
    }

    /// Whether the peer would act on a request for its bytes.
    pub fn is_heeded(&self) -> bool {
        self.gone.is_none() && !self.parted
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
        self.link.is_idle() && self.fault.is_none() && !self.unconfirmed
    }

    /// Gets a record that was just published on its way, or has it wait for more.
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
    /// `urgent`, records may be coalesced.
    #[inline(always)]
    pub fn push(&mut self, cx: &mut Context, urgent: bool) {
        let urgent = std::mem::take(&mut self.urgent) | urgent;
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

    /// Notes that something waits for the peer's library.
    pub fn starve(&mut self) {
        self.starved = true;
    }

    /// Notes a nameless command, which has to take effect even if the peer's program stays away.
    #[inline(always)]
    pub fn count_nameless(&mut self, cx: &mut Context) {
        self.count_write();
        self.nameless += 1;
        if !self.unconfirmed && !self.link.has_device() {
            self.unconfirmed = true;
            cx.scheduler.mark_busy(self.rank());
        }
    }

    /// Notes that so many were refused, unless there have not been that many.
    pub fn take_nameless(&mut self, count: u64) -> Option<()> {
        self.nameless.checked_sub(count).map(|left| self.nameless = left)
    }

    /// Wakes a neighbour's progress thread if its program has left this side waiting, and says so.
    pub fn wake_if_unanswered(&mut self, transport: &mut Transport) -> bool {
        if self.unconfirmed && self.command(Control::Flush { position: 0, bye: false }).is_ok() {
            self.inflight.insert(Owner::Nobody, Awaited::Flush { covers: 0 });
            self.link.announce(transport);
        }
        let waits = self.inflight.commands() > 0 || self.starved;
        if !waits {
            self.link.heard();
        }
        waits && self.link.wake_if_overdue(transport, &mut self.stats)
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
        let room = self.has_control_room(control.cells(number));
        if room {
            control.write(&mut self.link.rings.control_out, number);
            self.urgent |= number != NAMELESS;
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
        self.send(command, number).then(|| self.unconfirmed = false).ok_or(Stop::Blocked)
    }

    /// Asks for a bounce ring if there is none, and `len` bytes would soon fill the control ring.
    #[inline(always)]
    pub fn widen(&mut self, len: usize, via: &mut Transport) {
        if len > 2 * MAX_PAYLOAD && !self.link.rings.bounce_out.is_open() {
            self.link.widen(via);
        }
    }

    /// Readies the first of `bytes`, a multiple of `grain`, for a control record with `head` words, which
    /// has to follow at once. `None` means that there is no room.
    #[inline(always)]
    pub fn pack<'a>(
        &mut self,
        head: usize,
        bytes: Span<'a>,
        grain: usize,
        via: &Transport,
    ) -> Option<Bulk<'a>> {
        if !self.link.bounces(bytes.len, via) {
            let bytes = if bytes.len > MAX_PAYLOAD {
                bytes.split_at(MAX_PAYLOAD - MAX_PAYLOAD % grain).0
            } else {
                bytes
            };
            return self
                .has_control_room(cells(8 * head + bytes.len))
                .then_some(Bulk::Inline(bytes));
        }
        self.bounce_bytes(head, bytes, grain, via)
    }

    /// The same for all of them or none.
    #[inline(always)]
    pub fn pack_whole<'a>(
        &mut self,
        head: usize,
        bytes: Span<'a>,
        via: &Transport,
    ) -> Option<Bulk<'a>> {
        if !self.link.bounces(bytes.len, via) {
            return (bytes.len <= MAX_PAYLOAD
                && self.has_control_room(cells(8 * head + bytes.len)))
            .then_some(Bulk::Inline(bytes));
        }
        self.bounce(head, (bytes.len, bytes.len), via, |copier, to, len| {
            // SAFETY: the bounce ring has that room.
            (unsafe { copier.copy(bytes.start(), to, len, via.host()) }, len).1
        })
    }

    /// The same as [`pack`](Self::pack) through the bounce ring, however few they are.
    pub fn bounce_bytes(
        &mut self,
        head: usize,
        bytes: Span<'_>,
        grain: usize,
        via: &Transport,
    ) -> Option<Bulk<'static>> {
        self.bounce(head, (bytes.len.min(LEAST_FRAGMENT), bytes.len), via, |copier, to, room| {
            let len = if room < bytes.len { room - room % grain } else { room };
            // SAFETY: the bounce ring has that room.
            unsafe { copier.copy(bytes.start(), to, len, via.host()) };
            len
        })
    }

    /// The same for bytes that `fill` makes up, of which it could use `most`. It is given a place and its
    /// length, in `inline` or in the bounce ring, and returns how many it has used.
    #[inline(always)]
    pub fn pack_with<'a>(
        &mut self,
        (head, most): (usize, usize),
        inline: &'a mut MaybeUninit<[u8; MAX_PAYLOAD]>,
        via: &Transport,
        fill: impl FnOnce(*mut u8, usize) -> usize,
    ) -> Option<Bulk<'a>> {
        if self.link.bounces(most, via) {
            return self
                .bounce(head, (most.min(LEAST_FRAGMENT), most), via, |_, to, room| fill(to, room));
        }
        let (to, room) = (inline.as_mut_ptr().cast(), most.min(MAX_PAYLOAD));
        self.has_control_room(cells(8 * head + room)).then_some(())?;
        // SAFETY: it has filled them.
        Some(Bulk::Inline(unsafe { Span::of_raw(to, fill(to, room), None) }))
    }

    #[inline(always)]
    fn bounce(
        &mut self,
        head: usize,
        lens: (usize, usize),
        via: &Transport,
        fill: impl FnOnce(&mut Copier, *mut u8, usize) -> usize,
    ) -> Option<Bulk<'static>> {
        self.has_control_room(cells(8 * head + 8)).then_some(())?;
        let bulk = self.link.bounce(lens, via, fill);
        self.starved |= bulk.is_none();
        bulk
    }

    /// Publishes a record whose bytes were just packed. A bounced fragment that has `more` behind it
    /// leaves at once, so that the peer starts on it while the next one is copied.
    #[inline(always)]
    pub fn send_packed(
        &mut self,
        control: Control<'_>,
        number: u32,
        more: Option<Bulk<'_>>,
        cx: &mut Context,
    ) {
        control.write(&mut self.link.rings.control_out, number);
        if let Some(Bulk::Bounced { .. }) = more {
            self.push(cx, true);
        } else {
            self.link.announce(&mut cx.transport);
        }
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
