//! An operation that waits in a peer's queues: a protocol's work, and then its remote id.

use crate::counters::{Stat, Stats};
use crate::engine::channel::{Channel, Stop};
use crate::engine::completions::{Completer, Outcome, Output};
use crate::engine::context::Context;
use crate::engine::inflight::Head;
use crate::engine::proto::accumulate::Accumulate;
use crate::engine::proto::amo::Atomic;
use crate::engine::proto::eager::write_notice;
use crate::engine::proto::flush::{Flush, Kind};
use crate::engine::proto::message::Message;
use crate::engine::proto::rendezvous::{Sending, Source};
use crate::engine::proto::rma::Transfer;
use crate::memory::Span;
use crate::notify::{Id, OwnedId};
use crate::ring::cells;
use crate::shape::{Cursor, Direction};
use crate::wire::ledger::{GENERAL_HEAD, SHORT_HEAD};
use crate::wire::{Carriage, MAX_PAYLOAD, Notice};
use crate::{Error, ErrorKind, Result};

pub enum Work {
    /// With the atomic that signals a put.
    Transfer(Transfer, Option<Box<Atomic>>),
    Atomic(Atomic),
    Accumulate(Accumulate),
    Message(Message),
    Flush(Flush),
}

/// How far the record of a remote id has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Record {
    /// There is none, or it is written or dropped.
    Done,
    /// It joins the queue once the data has arrived, since it is not ordered.
    AfterData,
    Queued,
    /// It waits at this position of the backlog.
    Left(u64),
}

/// What the record of a remote id says beside that id, once its bytes are on their way.
#[derive(Clone, Copy)]
pub struct Remainder {
    handle: u64,
    len: usize,
    /// Where in the control ring they ended, if they went that way.
    after: Option<u64>,
    is_put: bool,
}

impl Remainder {
    /// Publishes the record, if it need not wait and the ledger has room beside `reserved` cells.
    pub fn write(self, id: Id<'_>, reserved: u64, channel: &mut Channel, cx: &mut Context) -> bool {
        let Self { handle, len, after, is_put } = self;
        let carriage = after.map_or(Carriage::Placed, Carriage::AfterControl);
        write_record(Notice { id, handle, len, carriage }, is_put, reserved, channel, cx)
    }
}

fn write_record(
    notice: Notice<'_>,
    is_put: bool,
    reserved: u64,
    channel: &mut Channel,
    cx: &mut Context,
) -> bool {
    let passes = matches!(notice.carriage, Carriage::AfterControl(at) if !channel.link.has_landed(at, &cx.transport));
    let writes = !passes && channel.link.has_ledger_room(reserved + notice.cells());
    if writes {
        write_notice(notice, is_put, channel);
        cx.scheduler.note_activity();
    }
    writes
}

/// The ledger cells that `work` needs for its remote id.
// In line, the compiler tests an absent id's bytes ahead of time, and valgrind reports that.
#[inline(never)]
fn record_cells(work: &mut Work, id: &OwnedId) -> u64 {
    let head = GENERAL_HEAD + id.bytes.as_ref().map_or(0, |bytes| bytes.len());
    match work {
        Work::Transfer(transfer, _) => cells(head + transfer.eager_len().unwrap_or(0)),
        Work::Atomic(_) | Work::Accumulate(_) => cells(head),
        Work::Message(message) => message.cells(),
        Work::Flush(_) => 0,
    }
}

/// What is to become of an operation.
pub enum Next {
    Wait,
    /// It has more to issue.
    Issue,
    /// Its record joins the queue.
    Record,
    Finish,
}

pub struct Op {
    head: Head,
    work: Work,
    remote: Option<OwnedId>,
    /// The region that its remote id names, or 0.
    handle: u64,
    record: Record,
    /// The ledger cells that it has yet to write.
    cells: u64,
    /// Whether all its fragments have been issued, or no more will be.
    issued: bool,
    /// Its fragments that are under way.
    pending: usize,
    value: u64,
    error: Option<Error>,
    /// Whether it waits for the peer's program, so that flushes do not wait for it.
    pub is_excused: bool,
}

impl Op {
    pub fn new(mut work: Work, len: usize, remote: Option<OwnedId>) -> Self {
        let (handle, ordered) = match &mut work {
            Work::Transfer(transfer, _) => {
                let handle = transfer.segments().first().map_or(0, |first| first.handle());
                (handle, transfer.direction() == Direction::Put)
            }
            Work::Atomic(atomic) => (atomic.word().handle(), false),
            Work::Accumulate(it) => (it.array().handle(), false),
            Work::Message(_) => (0, true),
            Work::Flush(_) => (0, false),
        };
        let (record, cells) = match &remote {
            None => (Record::Done, 0),
            Some(id) => (
                if ordered { Record::Queued } else { Record::AfterData },
                record_cells(&mut work, id),
            ),
        };
        let head = Head { sequence: 0, len, completer: Completer::Nobody };
        let (issued, pending, value, error, is_excused) = Default::default();
        Self {
            head,
            work,
            remote,
            handle,
            record,
            cells,
            issued,
            pending,
            value,
            error,
            is_excused,
        }
    }

    pub fn flush(kind: Kind) -> Self {
        Self::new(Work::Flush(Flush::new(kind)), 0, None)
    }

    pub fn as_flush(&self) -> Option<Kind> {
        if let Work::Flush(flush) = &self.work { Some(flush.kind()) } else { None }
    }

    pub fn sequence(&self) -> u64 {
        self.head.sequence
    }

    pub fn len(&self) -> usize {
        self.head.len
    }

    pub fn work(&mut self) -> &mut Work {
        &mut self.work
    }

    pub fn remote(&self) -> Option<&OwnedId> {
        self.remote.as_ref()
    }

    pub fn completer(&self) -> &Completer {
        &self.head.completer
    }

    /// Its local id, or else its remote one, if that is a number.
    pub fn id(&self) -> Option<u64> {
        let remote = self.remote.as_ref().filter(|id| id.bytes.is_none());
        self.head.completer.id().or(remote.map(|id| id.value))
    }

    pub fn name(&self) -> &'static str {
        match &self.work {
            Work::Transfer(transfer, _) if transfer.direction() == Direction::Put => "put",
            Work::Transfer(..) => "get",
            Work::Atomic(_) => "atomic",
            Work::Accumulate(_) => "accumulate",
            Work::Message(_) => "message",
            Work::Flush(flush) => match flush.kind() {
                Kind::Flush => "flush",
                Kind::Fence => "fence",
                Kind::Bye => "goodbye",
            },
        }
    }

    /// What it waits for, in words.
    pub fn awaits(&self) -> &'static str {
        match &self.work {
            Work::Message(_) if self.pending > 0 => "the peer to take it",
            _ if self.pending > 0 => "the peer's answer",
            Work::Flush(flush) if flush.is_behind() => "earlier operations",
            _ => "its turn, or room on the way to the peer",
        }
    }

    /// Has it issue nothing more, and so let go of a plain slice.
    pub fn cancel(&mut self, cause: &Error) {
        self.error.get_or_insert_with(|| cause.clone());
    }

    pub fn is_message(&self) -> bool {
        matches!(self.work, Work::Message(_))
    }

    /// The bytes that it counts against `PHOTON_MAX_MESSAGE`.
    pub fn message_bytes(&self) -> usize {
        if self.is_message() { self.head.len } else { 0 }
    }

    pub fn is_issued(&self) -> bool {
        self.issued
    }

    /// Whether its record has a place in the posting order from the start.
    pub fn is_ordered(&self) -> bool {
        self.record == Record::Queued
    }

    /// The ledger cells without which it cannot end. Where `spare` bytes are kept for ids, a put needs no
    /// room for more than the shortest payloads.
    pub fn least_cells(&self, spare: usize) -> u64 {
        match (&self.work, &self.remote) {
            (Work::Transfer(transfer, _), Some(id)) if spare > 0 => {
                let payload = transfer.eager_len().filter(|len| SHORT_HEAD + len <= GENERAL_HEAD);
                cells(
                    GENERAL_HEAD + id.as_id().bytes().map_or(0, <[u8]>::len) + payload.unwrap_or(0),
                )
            }
            _ => self.cells,
        }
    }

    /// The ledger cells that it has yet to write.
    pub fn cells(&self) -> u64 {
        self.cells
    }

    /// Whether it is likely to be one short record, which may wait for others.
    pub fn may_coalesce(&self) -> bool {
        match &self.work {
            Work::Transfer(transfer, _) => transfer.eager_len().is_some() || transfer.is_nameless(),
            Work::Atomic(atomic) => atomic.is_nameless(),
            Work::Accumulate(accumulate) => accumulate.is_nameless(),
            Work::Message(message) => message.is_eager() && self.head.len <= MAX_PAYLOAD,
            Work::Flush(_) => false,
        }
    }

    /// The source of a rendezvous, if it is still the caller's plain slice.
    pub fn plain_source(&mut self) -> Option<&mut Source> {
        if let Work::Message(message) = &mut self.work { message.plain_source() } else { None }
    }

    /// As [`Transfer::take_parts`].
    pub fn take_parts(&mut self, segment: usize, cursor: &mut Cursor, bytes: Span<'_>) {
        if let Work::Transfer(transfer, _) = &mut self.work {
            transfer.take_parts(segment, cursor, bytes);
        }
    }

    /// Resolves the keys that need no round trip, so that a wrong one is refused by the post.
    pub fn look_up(&mut self, channel: &mut Channel, cx: &mut Context) -> Result<()> {
        let (segments, atomic) = match &mut self.work {
            Work::Transfer(transfer, signal) => (transfer.segments(), signal.as_deref_mut()),
            Work::Atomic(atomic) => (&mut [][..], Some(atomic)),
            Work::Accumulate(it) => (std::slice::from_mut(it.array()), None),
            _ => return Ok(()),
        };
        let mut all = segments.iter_mut().chain(atomic.map(Atomic::word));
        all.try_for_each(|segment| segment.look_up(channel, cx).map(drop))
    }

    /// Replaces the caller's plain slices with bytes of its own.
    ///
    /// # Safety
    /// They are still borrowed.
    pub unsafe fn own_slices(&mut self) -> Result<()> {
        // SAFETY: the caller's.
        unsafe {
            match &mut self.work {
                Work::Transfer(transfer, _) => {
                    let is_get = transfer.direction() == Direction::Get;
                    transfer.segments().iter_mut().try_for_each(|segment| segment.own(is_get))
                }
                Work::Accumulate(accumulate) => accumulate.array().own(false),
                Work::Message(message) => {
                    message.local().map_or(Ok(()), |it| it.own(self.head.len, false))
                }
                _ => Ok(()),
            }
        }
    }

    /// Numbers it, once it is started behind so many operations that a flush has to wait for.
    pub fn begin(&mut self, sequence: u64, earlier: usize, completer: Completer) {
        (self.head.sequence, self.head.completer) = (sequence, completer);
        if let Work::Flush(flush) = &mut self.work {
            flush.wait_for(earlier);
        }
    }

    /// Has it end without the record of its remote id, which stays at that position of the backlog.
    pub fn leave_record(&mut self, position: u64) {
        (self.record, self.cells) = (Record::Left(position), 0);
    }

    /// That position and what the record is to say, once it has ended. A failed one has no record.
    pub fn remainder(&self) -> Option<(u64, Option<Remainder>)> {
        let Record::Left(position) = self.record else { return None };
        let (after, is_put) = match &self.work {
            Work::Transfer(transfer, _) => match transfer.carriage() {
                Carriage::AfterControl(at) => (Some(at), true),
                _ => (None, transfer.direction() == Direction::Put),
            },
            _ => (None, false),
        };
        let remainder = Remainder { handle: self.handle, len: self.head.len, after, is_put };
        Some((position, self.error.is_none().then_some(remainder)))
    }

    /// Counts it, once it is accepted.
    pub fn count(&self, stats: &mut Stats) {
        match &self.work {
            Work::Transfer(transfer, _) if transfer.direction() == Direction::Put => {
                stats.post(Stat::Puts, self.head.len);
            }
            Work::Transfer(..) => stats.post(Stat::Gets, self.head.len),
            Work::Atomic(_) | Work::Accumulate(_) => stats.count(Stat::Atomics),
            Work::Message(_) => stats.post(Stat::Messages, self.head.len),
            Work::Flush(_) => {}
        }
    }

    /// Issues what it can, as operation `id`, and says whether that is all. `reserved` is the ledger
    /// room that open operations have taken.
    pub fn issue(
        &mut self,
        (id, reserved): (usize, u64),
        budget: &mut usize,
        channel: &mut Channel,
        cx: &mut Context,
    ) -> bool {
        self.fail_if_gone(channel);
        let streams = match &self.work {
            Work::Transfer(transfer, _) => transfer.has_begun(),
            Work::Accumulate(accumulate) => accumulate.streams(),
            _ => false,
        };
        let before = channel.inflight.len();
        let stop = match &mut self.work {
            _ if self.error.is_some() => Ok(()),
            _ if self.pending > 0 && !streams => Err(Stop::Blocked),
            Work::Transfer(transfer, signal) => (|| {
                transfer.resolve(id, channel, cx)?;
                signal.iter_mut().try_for_each(|signal| signal.word().resolve(id, channel, cx))?;
                let has_record = !matches!(self.record, Record::Left(_));
                match has_record
                    && transfer.go_eager(reserved, &mut channel.link, cx.allowance.spare)
                {
                    true => Ok(()),
                    false => transfer.issue(id, budget, channel, cx),
                }
            })(),
            Work::Atomic(atomic) => atomic.issue(id, channel, cx).map(|old| self.value = old),
            Work::Accumulate(accumulate) => accumulate.issue(id, budget, channel, cx),
            Work::Message(_) => Ok(()),
            Work::Flush(flush) => flush.issue(id, channel),
        };
        self.pending += channel.inflight.len() - before;
        match stop {
            Ok(()) => {}
            Err(Stop::Blocked) => return false,
            Err(Stop::Failed(error)) => self.error = Some(error),
        }
        self.issued = true;
        true
    }

    fn fail_if_gone(&mut self, channel: &Channel) {
        if let Some(gone) = channel.gone() {
            self.error.get_or_insert_with(|| gone.clone());
        }
    }

    /// Writes what it can of its record as operation `op`, and says whether that is all. A failed one
    /// writes nothing.
    pub fn write_record(
        &mut self,
        op: usize,
        sending: &mut Sending,
        channel: &mut Channel,
        cx: &mut Context,
    ) -> bool {
        self.fail_if_gone(channel);
        if let (Some(id), None) = (&self.remote, &self.error) {
            let (carriage, is_put) = match &mut self.work {
                _ if !self.issued => return false,
                Work::Transfer(_, Some(_)) => return false,
                Work::Transfer(transfer, None) => {
                    (transfer.carriage(), transfer.direction() == Direction::Put)
                }
                Work::Message(message) => {
                    let before = channel.link.rings.ledger_out.written();
                    let whole = message.write(op, sending, channel, cx);
                    self.pending += usize::from(whole && !message.is_eager());
                    let written = channel.link.rings.ledger_out.written() - before;
                    self.cells -= written;
                    if written > 0 {
                        cx.scheduler.note_activity();
                    }
                    self.record = if whole { Record::Done } else { Record::Queued };
                    return whole;
                }
                _ => (Carriage::Placed, false),
            };
            // Where writes land in order, a record can follow its payload at once.
            let follows = is_put
                && channel
                    .link
                    .device(&mut cx.transport)
                    .is_some_and(|net| net.can().follows(self.head.len));
            let notice =
                Notice { id: id.as_id(), handle: self.handle, len: self.head.len, carriage };
            if (self.pending > 0 && !follows) || !write_record(notice, is_put, 0, channel, cx) {
                return false;
            }
            self.cells = 0;
        }
        self.record = Record::Done;
        true
    }

    /// Whether the target will hear of a put even if its payload fails now.
    pub fn is_announced(&self) -> bool {
        matches!(&self.work, Work::Transfer(transfer, _) if transfer.direction() == Direction::Put)
            && self.remote.is_some()
            && self.record == Record::Done
            && self.error.is_none()
    }

    /// Notes the end of a fragment, with its value and whether a device found that.
    pub fn end_fragment(&mut self, result: Result<u64>, by_device: bool) -> Next {
        self.pending -= 1;
        match (result, &mut self.work) {
            (Err(error), _) => _ = self.error.get_or_insert(error),
            // A cancelled operation may no longer have its local bytes.
            _ if self.error.is_some() => {}
            (Ok(old), Work::Atomic(atomic)) if self.issued => {
                self.value = old;
                if by_device && !atomic.take_from_device(old) {
                    self.issued = false;
                    return Next::Issue;
                }
            }
            (Ok(old), Work::Accumulate(accumulate)) if by_device => {
                accumulate.take_from_device(old)
            }
            _ => {}
        }
        self.next()
    }

    /// Whether it is a flush whose command has left.
    pub fn has_asked(&self) -> bool {
        matches!(&self.work, Work::Flush(flush) if flush.has_asked())
    }

    /// Notes, for a flush, that an earlier operation has ended.
    pub fn end_earlier(&mut self) {
        if let Work::Flush(flush) = &mut self.work {
            flush.end_earlier();
        }
    }

    /// Moves on to its next stage, if this one is over.
    pub fn next(&mut self) -> Next {
        if !self.issued || self.pending > 0 {
            return Next::Wait;
        }
        if let Work::Transfer(_, signal) = &mut self.work
            && let Some(signal) = signal.take().filter(|_| self.error.is_none())
        {
            (self.work, self.issued) = (Work::Atomic(*signal), false);
            return Next::Issue;
        }
        match self.record {
            Record::Queued => Next::Wait,
            Record::AfterData if self.error.is_none() => {
                self.record = Record::Queued;
                Next::Record
            }
            _ => Next::Finish,
        }
    }

    /// Lets go of its memory, and gives what is to be reported. The place in the posting order is that for
    /// flushes, so an excused one comes after all.
    pub fn finish(self, channel: &mut Channel) -> (u64, Completer, Outcome) {
        let Self { head, mut work, remote, value, mut error, is_excused, .. } = self;
        let mut output = Output::of(value);
        match &mut work {
            Work::Transfer(transfer, _) => output.data = transfer.take_landing(),
            // What was put to a rank that has finalized need not be visible any more.
            Work::Flush(_) if error.as_ref().is_some_and(|e| e.kind() == ErrorKind::PeerLeft) => {
                error = None;
            }
            // A flush reports a peer's loss once; later flushes of all peers go on without it.
            Work::Flush(flush)
                if flush.kind() == Kind::Flush && error.is_some() && channel.gone().is_some() =>
            {
                channel.cover(channel.unflushed().unwrap_or(0));
            }
            _ => {}
        }
        let result = error.map_or(Ok(output), Err);
        (
            if is_excused { u64::MAX } else { head.sequence },
            head.completer,
            Outcome { peer: channel.rank(), len: head.len, remote, result },
        )
    }
}
