//! One contacted rank, and taking its operations through their stages.

use std::collections::VecDeque;
use std::sync::Arc;

use super::admission::{Admission, Need};
use super::backlog::{Backlog, Turn, overhead};
use super::op::{Next, Op};
use super::ordering::Ordering;
use super::replies::{Replies, Reply};
use crate::counters::Stat;
use crate::engine::channel::Channel;
use crate::engine::completions::{Completer, Outcome, Output};
use crate::engine::context::Context;
use crate::engine::inflight::{Awaited, Head, Inflight, Owner};
use crate::engine::mail::stir;
use crate::engine::proto::collective::{Expectation, Letter, Mailbox};
use crate::engine::proto::eager::Inbox;
use crate::engine::proto::flush::Kind;
use crate::engine::proto::rendezvous::{Receiving, Sending};
use crate::engine::readers::Asked;
use crate::engine::scheduler::{Flag, Queue};
use crate::engine::transport::Link;
use crate::memory::{Memory, Span, copy};
use crate::regions::Recall;
use crate::wire::{Bulk, collective};
use crate::{Error, ErrorKind, PeerState, Result};

/// How many fragments one call issues, so that a long transfer does not hold up a probe.
const FRAGMENTS_PER_CALL: usize = 64;
/// For how many operations a peer keeps room once a burst is over.
const KEPT_OPS: usize = 8;
/// How many posts leave the backlog at a time, and how often they do in one call.
const BATCH: usize = 32;
const BATCHES_PER_CALL: usize = 32;

/// The keys that are being taken back, in either direction.
#[derive(Default)]
pub(super) struct Recalls {
    /// This side's. The peer has been asked about the first.
    pub asked: VecDeque<Arc<Recall>>,
    /// The device's fragments for which the answer to the peer's waits.
    pub awaited: Vec<u32>,
}

/// Aligned, because one thread may allocate the peers of several endpoints side by side.
#[repr(align(64))]
pub struct Peer {
    pub channel: Channel,
    pub admission: Admission,
    pub inbox: Inbox,
    pub(super) ordering: Ordering,
    pub(super) backlog: Option<Box<Backlog>>,
    pub(super) recalls: Option<Box<Recalls>>,
    pub replies: Replies,
    pub sending: Sending,
    pub receiving: Receiving,
    pub mailbox: Mailbox,
}

impl Peer {
    pub fn new(link: Link) -> Self {
        let (admission, inbox, ordering, replies, sending, receiving, mailbox) = Default::default();
        Self {
            channel: Channel::new(link),
            admission,
            inbox,
            ordering,
            backlog: None,
            recalls: None,
            replies,
            sending,
            receiving,
            mailbox,
        }
    }

    pub fn rank(&self) -> usize {
        self.channel.rank()
    }

    pub fn state(&self) -> PeerState {
        match self.channel.gone() {
            None if self.channel.link.is_dormant() => PeerState::Untouched,
            None => PeerState::Active,
            Some(error) if error.kind() == ErrorKind::PeerLeft => PeerState::Left,
            Some(_) => PeerState::Lost,
        }
    }

    /// Whether its ledger has a record that does not wait for a rendezvous.
    #[inline(always)]
    pub fn has_record(&self) -> bool {
        let ledger = &self.channel.link.rings.ledger_in;
        ledger.peek().is_some()
            && self
                .inbox
                .messages
                .awaited(ledger.position())
                .is_none_or(|number| self.receiving.has_ended(number))
    }

    pub fn has_control_record(&self) -> bool {
        self.channel.link.rings.control_in.peek().is_some()
    }

    /// Whether so many ledger cells are free, and not reserved.
    #[inline(always)]
    pub fn can_write(&mut self, cells: u64) -> bool {
        self.channel.link.has_ledger_room(self.admission.reserved() + cells)
    }

    pub fn queued(&self) -> usize {
        self.ordering.queued()
            + self.backlog.as_ref().map_or(0, |backlog| backlog.lens().iter().sum())
    }

    pub fn has_open_operations(&self) -> bool {
        self.ordering.open() > 0 || self.has_backlog()
    }

    #[inline(always)]
    fn has_backlog(&self) -> bool {
        self.backlog.as_ref().is_some_and(|backlog| !backlog.is_empty())
    }

    /// Whether a flush has anything to wait for.
    pub fn has_unflushed(&self) -> bool {
        self.has_open_operations() || self.channel.unflushed().is_some()
    }

    pub fn owes_replies(&self) -> bool {
        !self.replies.is_empty()
    }

    #[inline(always)]
    fn has_queued(&self) -> bool {
        self.ordering.queued() > 0
            || self.owes_replies()
            || self.has_rendezvous()
            || self.has_backlog()
    }

    #[inline(always)]
    fn has_rendezvous(&self) -> bool {
        !(self.sending.is_idle() & self.receiving.is_idle())
            | self.mailbox.has_letters()
            | self.inbox.messages.is_urged()
    }

    /// Whether a post that leaves at once passes no other.
    #[inline(always)]
    pub fn has_issued_all(&self) -> bool {
        self.ordering.next_to_issue().is_none()
            && self.ordering.next_record().is_none()
            && !self.has_backlog()
    }

    pub fn is_idle(&self) -> bool {
        !self.has_queued() && self.channel.inflight.len() == 0 && self.channel.is_idle()
    }

    /// Whether a finalize need not wait for it. Once a goodbye is answered the peer may close, and not
    /// every device then reports the writes that it still holds.
    pub fn is_drained(&self) -> bool {
        self.is_idle()
            || match self.channel.gone() {
                Some(_) => !self.owes_replies() && self.channel.link.has_posted_control(),
                None => !self.channel.is_heeded(),
            }
    }

    /// Whether this side can do nothing more until it hears from the peer or the device.
    #[inline(always)]
    pub fn only_waits(&self) -> bool {
        let rendezvous_waits =
            || self.sending.is_idle() && self.receiving.only_waits() && !self.mailbox.has_letters();
        self.has_issued_all()
            && !self.owes_replies()
            && (!self.has_rendezvous() || rendezvous_waits())
    }

    /// Whether one more operation may be open, and its event would find room. Messages on offer may wait
    /// for the peer's program, so they do not count.
    fn may_start(&self, cx: &mut Context) -> bool {
        self.ordering.open() < cx.env.limits.queue_depth + self.sending.len()
            && cx.completions.reserve(self.ordering.open() + 2)
    }

    /// Whether an operation has to wait in the backlog. Only one that is `posted` does so for lack of room.
    #[inline(always)]
    pub fn must_wait(&mut self, op: &Op, posted: bool, cx: &mut Context) -> bool {
        let cells = op.least_cells(cx.allowance.spare);
        self.backlog.as_ref().is_some_and(|backlog| backlog.holds_back(op))
            || (posted
                && cx.allowance.backlog > 0
                && !(self.may_start(cx) && (cells == 0 || self.can_write(cells))))
    }

    /// Whether a posted operation can be accepted, to start at once or if it `waits` later.
    pub fn admits(&mut self, op: &mut Op, waits: bool, cx: &Context) -> bool {
        let message_bytes = op.message_bytes() + if waits { overhead(op) } else { 0 };
        self.has_room(Need { cells: op.least_cells(cx.allowance.spare), message_bytes }, cx)
    }

    /// Whether it would now admit the last post that it refused.
    pub fn has_room_again(&mut self, cx: &Context) -> bool {
        self.has_room(self.admission.refused(), cx)
    }

    fn has_room(&mut self, need: Need, cx: &Context) -> bool {
        let remainders = self.backlog.as_ref().map_or(0, |backlog| backlog.remainders());
        self.admission.admits(need, remainders, &mut self.channel.link, cx)
    }

    /// Takes an operation on, and starts it. From here it ends exactly once.
    pub fn accept(&mut self, op: Op, completer: Completer, cx: &mut Context) {
        self.count(&op, cx);
        self.start(op, completer);
    }

    /// Makes room in the backlog for an operation.
    pub fn make_room(&mut self, op: &Op, cx: &mut Context) -> Result<()> {
        cx.scheduler.push(Queue::Swollen, self.rank());
        let reserved = self.backlog.get_or_insert_default().reserve(op, &cx.env);
        reserved.map_err(|error| error.with_peer(self.rank()))
    }

    /// Takes an operation on, for which [room was made](Self::make_room).
    ///
    /// # Safety
    /// One that is posted and [brief](super::is_brief) still borrows its plain slice.
    pub unsafe fn defer(&mut self, mut op: Op, completer: Completer, cx: &mut Context) {
        self.count(&op, cx);
        self.admission.reserve(0, overhead(&mut op));
        let cells = op.least_cells(cx.allowance.spare);
        // SAFETY: the caller's.
        unsafe { self.backlog.get_or_insert_default().push(op, completer, cells) };
    }

    #[inline(always)]
    fn count(&mut self, op: &Op, cx: &mut Context) {
        self.admission.reserve(0, op.message_bytes());
        self.begin(cx);
        op.count(&mut self.channel.stats);
    }

    #[inline(always)]
    fn start(&mut self, op: Op, completer: Completer) {
        self.admission.reserve(op.cells(), 0);
        if op.as_flush().is_some() {
            self.channel.link.note_flush();
        }
        self.ordering.start(op, completer);
    }

    /// Takes on an operation whose only fragment has just been issued.
    #[inline(always)]
    pub fn accept_issued(
        &mut self,
        (awaited, len): (Awaited, usize),
        memory: Option<Arc<Memory>>,
        completer: Completer,
        cx: &mut Context,
    ) {
        self.begin(cx);
        let head = Head { sequence: self.ordering.begin(), len, completer };
        self.channel.inflight.insert(Owner::Itself(head, memory), awaited);
        self.channel.push(cx, true);
    }

    #[inline(always)]
    fn begin(&mut self, cx: &mut Context) {
        self.admission.hold();
        cx.completions.begin();
        if self.ordering.open() >= KEPT_OPS {
            cx.scheduler.push(Queue::Swollen, self.rank());
        }
    }

    /// Frees the queues if they are empty, and says whether it did.
    pub fn shrink(&mut self) -> bool {
        let idle = !self.has_open_operations() && self.channel.inflight.len() == 0;
        if idle {
            (self.ordering, self.channel.inflight) = (Ordering::default(), Inflight::default());
            self.backlog = None;
        }
        idle
    }

    /// Sends the reply to a command, or queues it. Gives nothing if the peer has asked too much.
    pub fn reply(&mut self, number: u32, reply: Reply, cx: &mut Context) -> Option<()> {
        self.replies.add((number, reply), &mut self.channel, &mut self.inbox, cx)
    }

    /// As [`Mailbox::send`].
    #[inline(always)]
    pub fn send_letter(
        &mut self,
        head: collective::Head,
        letter: Letter<'static>,
        cx: &mut Context,
    ) -> bool {
        let over = self.mailbox.send(
            head,
            letter,
            &mut self.sending,
            &mut self.channel,
            &mut cx.transport,
        );
        self.advance(cx, true);
        over
    }

    /// # Safety
    /// As for [`Mailbox::expect`].
    pub unsafe fn expect(&mut self, expectation: Expectation, cx: &mut Context) {
        // SAFETY: the caller's.
        unsafe { self.mailbox.expect(expectation, &mut self.receiving, &self.channel, cx) };
        if !self.receiving.is_idle() {
            self.advance(cx, true);
        }
    }

    /// Takes everything as far as it goes now. Unless `urgent`, ledger records may be coalesced.
    #[inline(always)]
    pub fn advance(&mut self, cx: &mut Context, urgent: bool) {
        if self.has_queued() || !self.channel.is_clear() {
            self.advance_queues(cx);
        }
        self.channel.push(cx, urgent);
    }

    /// A busy peer's turn. It stays busy for as long as it is not idle.
    #[inline(always)]
    pub fn retry(&mut self, cx: &mut Context) {
        self.channel.link.set_coalescing(false);
        if self.has_queued() || !self.channel.is_idle() {
            self.advance(cx, true);
        } else if self.channel.inflight.len() > 0 {
            cx.scheduler.mark_busy(self.rank());
        }
    }

    /// Refuses further posts. A peer on a network is told so, behind whatever is on its way.
    pub fn say_goodbye(&mut self, cx: &mut Context) {
        if self.channel.gone().is_none() && self.channel.link.has_device() {
            match self.backlog.as_mut().filter(|backlog| !backlog.is_empty()) {
                Some(backlog) => backlog.is_last = true,
                None => self.accept(Op::flush(Kind::Bye), Completer::Nobody, cx),
            }
        }
        self.channel.set_clear(false, true);
        self.advance(cx, true);
    }

    #[inline(never)]
    fn advance_queues(&mut self, cx: &mut Context) {
        self.channel.retry();
        let open = self.channel.link.is_open();
        if open {
            self.replies.advance(&mut self.channel, &mut self.inbox, cx);
        }
        if self.has_rendezvous() {
            self.advance_rendezvous(cx);
        }
        if open || self.channel.gone().is_some() {
            self.run_stages(cx);
            if self.has_backlog() {
                self.drain_backlog(cx);
            }
        }
        if !self.sending.is_idle()
            && (self.ordering.has_flushes() || cx.scheduler.is_raised(Flag::Closed))
        {
            self.sending.urge();
        }
        let clear = self.ordering.is_clear()
            && !self.has_backlog()
            && !cx.scheduler.is_raised(Flag::Closed);
        self.channel.set_clear(clear, self.admission.reserved() > 0);
        if self.has_queued() {
            cx.scheduler.mark_busy(self.rank());
        }
    }

    #[inline(always)]
    fn run_stages(&mut self, cx: &mut Context) {
        // A stage may let an earlier one go on, but only by ending an operation.
        let mut before = usize::MAX;
        while (1..before).contains(&self.ordering.queued()) {
            before = self.ordering.queued();
            self.issue_work(cx);
            self.write_records(cx);
            self.issue_flushes(cx);
        }
    }

    /// Starts what there is room for. If the peer has gone, that is all.
    #[inline(never)]
    fn drain_backlog(&mut self, cx: &mut Context) {
        let is_gone = self.channel.gone().is_some();
        for _ in 0..if is_gone { usize::MAX } else { BATCHES_PER_CALL } {
            let Some(mut backlog) = self.backlog.take() else { return };
            let taken = (0..BATCH).take_while(|_| self.take_turns(&mut backlog, cx)).count();
            if backlog.is_empty() && std::mem::take(&mut backlog.is_last) && !is_gone {
                self.accept(Op::flush(Kind::Bye), Completer::Nobody, cx);
            }
            self.backlog = Some(backlog);
            if taken == 0 {
                return;
            }
            cx.scheduler.note_activity();
            self.run_stages(cx);
        }
    }

    /// Gives each lane of the backlog a turn, and says whether either took it.
    fn take_turns(&mut self, backlog: &mut Backlog, cx: &mut Context) -> bool {
        let (is_gone, reserved) = (self.channel.gone().is_some(), self.admission.reserved());
        let announced = self.ordering.next_record().is_none()
            && backlog
                .announce(|id, rest| is_gone || rest.write(id, reserved, &mut self.channel, cx));
        if !is_gone && !self.may_start(cx) {
            return announced;
        }
        let named = backlog.take_named(|cells| is_gone || self.can_write(cells));
        let named = named.map(|turn| self.take_turn(turn, cx));
        backlog.take_other().map(|turn| self.take_turn(turn, cx)).or(named).is_some() || announced
    }

    fn take_turn(&mut self, turn: Turn, cx: &mut Context) {
        match turn {
            Turn::Post(mut op, completer) => {
                self.admission.unreserve(0, overhead(&mut op));
                self.start(op, completer);
            }
            Turn::Fence => self.accept(Op::flush(Kind::Fence), Completer::Nobody, cx),
        }
    }

    /// Has flushes go on without the messages on offer from that number on.
    pub fn excuse_offers(&mut self, number: u32) {
        self.sending.messages_from(number).for_each(|id| self.ordering.excuse(id));
    }

    #[inline(never)]
    fn advance_rendezvous(&mut self, cx: &mut Context) {
        let Self { channel, inbox, sending, receiving, mailbox, .. } = self;
        mailbox.advance(sending, channel, cx);
        if !sending.is_idle() {
            sending.advance(channel, cx);
        }
        if inbox.messages.is_urged() {
            inbox.messages.fetch_ahead(channel, receiving, cx);
        }
        if !receiving.is_idle() {
            receiving.advance(!sending.is_idle(), channel, cx);
            self.note_records(cx);
        }
        while let Some((id, result)) = self.sending.take_ended() {
            self.settle(id, |op| op.end_fragment(result.map(|()| 0), false), cx);
        }
    }

    fn issue(&mut self, id: usize, budget: &mut usize, cx: &mut Context) -> bool {
        self.ordering.op(id).issue((id, self.admission.reserved()), budget, &mut self.channel, cx)
    }

    /// Issues operations in posting order, until one has to wait.
    fn issue_work(&mut self, cx: &mut Context) {
        let mut budget = FRAGMENTS_PER_CALL;
        while let Some(id) = self.ordering.next_to_issue()
            && self.issue(id, &mut budget, cx)
        {
            self.ordering.pop_issued();
            self.settle(id, Op::next, cx);
        }
    }

    /// Writes the records whose turn has come, and drops those of failed operations.
    fn write_records(&mut self, cx: &mut Context) {
        while let Some(id) = self.ordering.next_record() {
            let op = self.ordering.op(id);
            let (cells, whole) =
                (op.cells(), op.write_record(id, &mut self.sending, &mut self.channel, cx));
            self.admission.unreserve(cells - op.cells(), 0);
            if !whole {
                return;
            }
            self.ordering.pop_record();
            self.settle(id, Op::next, cx);
        }
    }

    fn issue_flushes(&mut self, cx: &mut Context) {
        let mut after = 0;
        while let Some(id) = self.ordering.next_flush(after) {
            after = self.ordering.op(id).sequence();
            let is_bye = self.ordering.op(id).as_flush() == Some(Kind::Bye);
            // The peer gives up an offer that crosses the goodbye.
            let waits = is_bye && self.has_rendezvous() && !self.ordering.op(id).has_asked();
            if !waits && self.issue(id, &mut 0, cx) {
                if is_bye {
                    self.channel.part();
                }
                self.settle(id, Op::next, cx);
            }
        }
    }

    /// Moves an operation on, as `step` says.
    fn settle(&mut self, id: usize, step: impl FnOnce(&mut Op) -> Next, cx: &mut Context) {
        let next = step(self.ordering.op(id));
        if let Some(op) = self.ordering.route(id, next) {
            self.admission.unreserve(op.cells(), op.message_bytes());
            if let Some(((position, remainder), backlog)) =
                op.remainder().zip(self.backlog.as_mut())
            {
                // SAFETY: that backlog has left it the position.
                unsafe { backlog.end_move(position, remainder) };
            }
            let (sequence, completer, outcome) = op.finish(&mut self.channel);
            self.report(sequence, completer, outcome, cx);
        }
    }

    /// Tells whoever is to know that an operation has ended. Its memory has been let go.
    #[inline(always)]
    fn report(&mut self, place: u64, completer: Completer, mut outcome: Outcome, cx: &mut Context) {
        self.ordering.end(place);
        outcome.result = outcome.result.map_err(|error| self.note_failure(error));
        cx.scheduler.note_activity();
        if !cx.completions.end(completer, outcome) {
            self.admission.release();
        }
    }

    #[cold]
    fn note_failure(&mut self, error: Error) -> Error {
        tracing::debug!(peer = self.rank(), %error, "an operation failed");
        self.channel.stats.count(Stat::Failures);
        error.with_peer(self.rank())
    }

    /// Ends a fragment, with the value of its reply.
    #[inline(always)]
    pub fn end_fragment(&mut self, number: u32, result: Result<u64>, cx: &mut Context) {
        match self.channel.inflight.remove(number) {
            (Owner::Itself(head, memory), _) => {
                drop(memory);
                if let Some(readers) = &mut self.channel.readers {
                    readers.end(number, &*cx.env.host);
                }
                self.end_whole(head, result, cx);
            }
            (Owner::Op(id), awaited) => self.end_part(id, awaited, result, cx),
            (Owner::Transfer(number), _) => self.sending.end_write(number, result),
            (Owner::Nobody, _) => {}
        }
    }

    #[inline(always)]
    fn end_whole(&mut self, head: Head, result: Result<u64>, cx: &mut Context) {
        let (peer, result) = (self.rank(), result.map(Output::of));
        let outcome = Outcome { peer, len: head.len, remote: None, result };
        self.report(head.sequence, head.completer, outcome, cx);
    }

    /// Has the kernel read the get that the owner was asked for, since that is away or stopped.
    #[cold]
    pub fn read_unanswered(&mut self, cx: &mut Context) {
        let Channel { readers: Some(readers), inflight, link, .. } = &mut self.channel else {
            return;
        };
        let Some(Asked { number, rkey, offset, len, .. }) = readers.take_unanswered() else {
            return;
        };
        let Some((_, &mut Awaited::Data { to, left })) = inflight.get(number) else { return };
        // Only the rest: if this read does not count, the owner's answer overwrites no more than that.
        let rest = (&rkey, offset + (len - left) as u64);
        // SAFETY: the open operation holds those bytes.
        if unsafe { link.read_through_kernel(rest, (to, left), &mut cx.transport) }
            && let Owner::Itself(head, memory) = inflight.disown(number)
        {
            drop(memory);
            self.end_whole(head, Ok(0), cx);
        }
    }

    /// Takes in the next packed bytes for a fragment, unless they are too many. Says whether that is all.
    pub fn take_parts(&mut self, number: u32, bulk: Bulk<'_>, cx: &mut Context) -> Option<bool> {
        let (&Owner::Op(id), Awaited::Parts { segment, cursor, left }) =
            self.channel.inflight.get(number)?
        else {
            return None;
        };
        *left = left.checked_sub(bulk.len())?;
        let take = |bytes: Span<'_>| self.ordering.op(id).take_parts(*segment, cursor, bytes);
        self.channel.link.unpack(bulk, &mut cx.transport, take).map(|()| *left == 0)
    }

    #[inline(never)]
    fn end_part(&mut self, id: usize, awaited: Awaited, result: Result<u64>, cx: &mut Context) {
        if let (Awaited::Flush { covers }, Ok(_)) = (awaited, &result) {
            self.channel.cover(covers);
        }
        self.settle(id, |op| op.end_fragment(result, awaited.is_device()), cx);
    }

    /// Ends a fragment that the port has reported. Returns false if the peer cannot be trusted to have
    /// dropped the record that followed a failed write, or waits for that write.
    pub fn end_device(&mut self, number: u32, result: Result<()>, cx: &mut Context) -> bool {
        let found = self.channel.inflight.get(number).filter(|(_, awaited)| awaited.is_device());
        let Some((owner, &mut awaited)) = found else { return true };
        let sound = match *owner {
            _ if result.is_ok() => true,
            Owner::Op(id) => !self.ordering.op(id).is_announced(),
            Owner::Transfer(_) => false,
            _ => true,
        };
        let result = match (result, awaited, self.channel.gone()) {
            // A blocking call that gave the peer up no longer lends its slice.
            (Err(_), _, Some(gone))
            | (_, Awaited::Transfer { copy_out: Some(_), .. }, Some(gone)) => Err(gone.clone()),
            (Err(error), ..) => Err(error),
            (_, Awaited::Transfer { staged: Some(staged), copy_out: Some((to, len)) }, _) => {
                // SAFETY: the slot holds what was read, and the open operation holds the destination.
                unsafe { copy(staged.place.address, to, len) };
                Ok(0)
            }
            (_, Awaited::Atomic(staged), _) => {
                // SAFETY: the slot is aligned, and the device has let go of it. It is there until the
                // port is closed, after which every fragment fails.
                Ok(unsafe { staged.place.address.cast::<u64>().read_volatile() })
            }
            _ => Ok(0),
        };
        cx.transport.net_mut().into_iter().for_each(|net| net.unstage(awaited.staged()));
        if self.recalls.is_some() {
            self.note_for_recall(number, cx);
        }
        self.end_fragment(number, result, cx);
        sound
    }

    /// Ends, or lets the device end, every operation, because the peer has gone.
    pub fn abandon(&mut self, error: &Error, cx: &mut Context) {
        self.channel.set_gone(error);
        cx.scheduler.set(Flag::Bereft, true);
        stir(&mut cx.scheduler);
        cx.rkeys.forget(Some(self.rank()));
        self.recalls = None;
        for number in self.channel.inflight.numbers(false) {
            self.end_fragment(number, Err(error.clone()), cx);
        }
        self.mailbox.abandon(error, cx);
        self.advance(cx, true);
        self.note_records(cx);
        self.fail_receives(cx);
    }

    /// Fails the receives that are posted for a peer that has gone, once its ledger is empty.
    #[cold]
    pub fn fail_receives(&mut self, cx: &mut Context) {
        // A goodbye may pass the last records.
        let link = &self.channel.link;
        let is_read = link.is_closed() || link.rings.ledger_in.position() >= self.inbox.end;
        if let Some(error) = self
            .channel
            .gone()
            .filter(|_| is_read && !self.has_record() && self.receiving.is_idle())
        {
            self.inbox.messages.abandon(cx);
            cx.receives.fail(Some(self.rank()), cx.env.rank, error, &mut cx.completions);
        }
    }

    /// Fetches the messages that a neighbour has left on offer, as far as they can be had without it.
    pub fn salvage(&mut self, cx: &mut Context) {
        self.inbox.messages.urge(u64::MAX);
        let mut before = u64::MAX;
        while std::mem::replace(&mut before, cx.scheduler.activity()) != before
            && self.has_rendezvous()
        {
            self.advance_rendezvous(cx);
        }
    }

    /// The same as [`abandon`](Self::abandon), and ends the connection. Ids that have arrived stay.
    pub fn give_up(&mut self, error: &Error, cx: &mut Context) {
        self.receiving.recall(&self.channel, cx);
        self.channel.link.close(&mut cx.transport);
        self.channel.take_fault();
        self.replies = Replies::default();
        self.abandon(error, cx);
        cx.scheduler.note_activity();
        cx.scheduler.stop_polling(|rank, _| rank == self.rank());
        self.note_records(cx);
    }

    /// Polls a neighbour from now on, if there is room.
    pub fn start_polling(&mut self, cx: &mut Context) {
        if self.channel.link.can_poll() && cx.scheduler.start_polling(self.rank()) {
            self.channel.link.set_polled(true, &cx.transport);
        }
    }

    /// Queues a peer that is not polled for a probe, if its ledger holds something.
    #[inline(always)]
    pub fn note_records(&self, cx: &mut Context) {
        if !cx.scheduler.is_polled(self.rank()) && self.has_record() {
            cx.scheduler.push(Queue::Ready, self.rank());
        }
    }
}
