//! The second rung: posts that need no place in the peer's queues. They end on the spot, or are one
//! fragment that stands for the whole operation.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use super::call::{Mode, Post, Status, What};
use super::inline::complete;
use crate::counters::Stat;
use crate::coverage::Path;
use crate::engine::completions::{Completer, Completions};
use crate::engine::context::Context;
use crate::engine::inflight::Awaited;
use crate::engine::peer::Peer;
use crate::engine::proto::eager::write_notice;
use crate::engine::proto::flush::order_mapped_puts;
use crate::engine::proto::segment::Extent;
use crate::engine::proto::{accumulate, amo, message, packed, rma};
use crate::engine::readers::{Asked, KERNEL_READS, Reader};
use crate::memory::{Memory, Span};
use crate::notify::{Id, OwnedId};
use crate::ring::CELL;
use crate::shape::{Direction, Shape};
use crate::wire::control::NAMELESS;
use crate::wire::ledger::Envelope;
use crate::wire::{Bulk, Carriage, Control, Notice};
use crate::{Amo, MAX_SLICE, RemoteAddress};

struct Direct<'a> {
    mode: &'a Mode<'a>,
    local: Option<u64>,
    remote: Option<u64>,
    peer: &'a mut Peer,
    cx: &'a mut Context,
}

/// Accepts a post, or does nothing. Only a get that fails in the kernel may have changed its bytes.
///
/// # Safety
/// As for [`post`](super::post).
#[inline(always)]
pub unsafe fn post(post: &Post<'_>, peer: &mut Peer, cx: &mut Context) -> Option<Status> {
    let (local, remote) = post.mode.notify().values()?;
    (peer.channel.is_clear() && (local.is_none() || peer.admission.can_hold(cx))).then_some(())?;
    if post.peer == cx.env.rank && post.what.may_overlap() {
        return None;
    }
    let direct = Direct { mode: &post.mode, local, remote, peer, cx };
    match &post.what {
        What::Put(from, to) | What::PutParts([(from, to, None)], None) => direct.put(from, to),
        What::PutParts([], None) => direct.notify(),
        What::Get(to, from) | What::GetParts([(to, from, None)]) => direct.get(to, from),
        What::PutParts([(from, to, Some(shape))], None) => {
            direct.parts(Direction::Put, (from, to, shape))
        }
        What::GetParts([(to, from, Some(shape))]) => {
            direct.parts(Direction::Get, (to, from, shape))
        }
        What::Accumulate(from, to, op) => direct.accumulate(from, to, *op),
        What::Atomic(word, op, result) => direct.atomic(word, *op, *result),
        What::Flush => direct.flush(),
        What::Send(from, tag) => direct.send(from, *tag),
        _ => None,
    }
}

/// The notice for a remote id whose bytes will be in place. The outer `None` means no room.
#[inline(always)]
fn placed(
    id: Option<u64>,
    handle: u64,
    len: usize,
    to: &mut Peer,
) -> Option<Option<Notice<'static>>> {
    let notice = id.map(|id| Notice { id: Id::Value(id), handle, len, carriage: Carriage::Placed });
    notice.is_none_or(|notice| to.can_write(notice.cells())).then_some(notice)
}

impl Direct<'_> {
    /// Counts an operation that is done, and gives out its ids.
    #[inline(always)]
    fn conclude(self, kind: Stat, notice: Option<Notice<'_>>, len: usize, value: u64) -> Status {
        let Self { peer, cx, .. } = self;
        if let Some(notice) = notice {
            write_notice(notice, matches!(kind, Stat::Puts), &mut peer.channel);
        }
        if self.remote.is_some() {
            peer.channel.announce(cx);
            peer.channel.reopen_run(peer.admission.reserved() > 0);
        }
        complete(peer, self.local, (kind, len, value), cx);
        Status::Done(value)
    }

    #[inline(always)]
    fn notify(self) -> Option<Status> {
        let notice = placed(self.remote, 0, 0, self.peer)?;
        Path::IdOnly.taken();
        Some(self.conclude(Stat::Puts, notice, 0, 0))
    }

    fn put(self, from: &Span<'_>, to: &RemoteAddress) -> Option<Status> {
        let (len, (rkey, offset)) = (from.len, self.cx.rkeys.hit(self.peer.rank(), to, from.len)?);
        let handle = rkey.handle();
        if let Some(id) = self.remote.filter(|_| (1..=rkey.eager_limit()).contains(&len)) {
            let carriage = Carriage::Eager(*from, u32::try_from(offset).ok()?.into());
            let notice = Notice { id: Id::Value(id), handle, len, carriage };
            let spare = (self.cx.allowance.spare / CELL) as u64;
            self.peer.can_write(notice.cells() + spare).then_some(())?;
            Path::EagerPut.taken();
            return Some(self.conclude(Stat::Puts, Some(notice), len, 0));
        }
        // The limit on plain slices holds here too, so that it does not depend on the path.
        (len <= MAX_SLICE || self.mode.may_use(*from)).then_some(())?;
        let Some(to) = rkey.mapped(offset) else {
            rma::is_command(len, &self.peer.channel.link, &self.cx.transport).then_some(())?;
            return self.stream(Stat::Puts, (2, from), |bulk| Control::Write {
                handle,
                offset,
                bulk,
            });
        };
        let notice = placed(self.remote, handle, len, self.peer)?;
        Path::MappedPut.taken();
        // SAFETY: the range is inside the mapping.
        unsafe { self.peer.channel.link.copy_out(*from, to, &self.cx.transport) };
        Some(self.conclude(Stat::Puts, notice, len, 0))
    }

    /// Ends a blocking flush that has only stores to mapped memory to wait for. Some go on to make progress.
    fn flush(self) -> Option<Status> {
        let is_over = matches!(self.mode, Mode::Blocking) && !self.peer.has_unflushed();
        (is_over && self.peer.channel.link.can_poll() && self.cx.scheduler.count_test())
            .then(order_mapped_puts)?;
        Some(Status::Done(0))
    }

    fn send(self, from: &Span<'_>, tag: u64) -> Option<Status> {
        let envelope = Envelope { id: self.remote?, tag, len: from.len };
        (from.len <= self.cx.env.limits.max_message).then_some(())?;
        message::send_now(
            envelope,
            *from,
            self.peer.admission.reserved(),
            &mut self.peer.channel,
            self.cx,
        )?;
        Some(self.conclude(Stat::Messages, None, from.len, 0))
    }

    /// Ends a nameless post as one command of `head` words and these bytes, which may be coalesced.
    #[inline(always)]
    fn stream<'a>(
        self,
        kind: Stat,
        (head, from): (usize, &Span<'a>),
        command: impl FnOnce(Bulk<'a>) -> Control<'a>,
    ) -> Option<Status> {
        (self.mode.is_nameless()
            && (1..=rma::NAMELESS_BYTES).contains(&from.len)
            && self.peer.has_issued_all())
        .then_some(())?;
        let channel = &mut self.peer.channel;
        command(channel.pack_whole(head, *from, &self.cx.transport)?)
            .write(&mut channel.link.rings.control_out, NAMELESS);
        Path::NamelessPut.taken();
        channel.stats.count(Stat::Software);
        channel.count_nameless(self.cx);
        channel.announce(self.cx);
        Some(self.conclude(kind, None, from.len, 0))
    }

    #[inline(never)]
    fn parts(
        self,
        direction: Direction,
        (local, place, shape): (&Span<'_>, &RemoteAddress, &Shape<'_>),
    ) -> Option<Status> {
        let (len, is_put) = (shape.bytes(), direction == Direction::Put);
        let (rkey, offset) = self.cx.rkeys.hit(self.peer.rank(), place, shape.remote_extent())?;
        (shape.local_extent() <= local.len
            && (is_put || !local.is_read_only())
            && (self.mode.may_use(*local) || (is_put && len <= MAX_SLICE)))
            .then_some(())?;
        let (sides, notice) = (
            [local.start(), rkey.mapped(offset)?],
            placed(self.remote, rkey.handle(), len, self.peer)?,
        );
        Path::DirectParts.taken();
        // SAFETY: the parts lie in the span and in the mapping.
        shape.runs().for_each(|run| unsafe {
            packed::copy_run(run, sides, direction, &mut self.peer.channel.link, &self.cx.transport)
        });
        fence(Acquire);
        Some(self.conclude(if is_put { Stat::Puts } else { Stat::Gets }, notice, len, 0))
    }

    #[inline(never)]
    fn accumulate(
        self,
        from: &Span<'_>,
        to: &RemoteAddress,
        op: accumulate::Arithmetic,
    ) -> Option<Status> {
        let (len, (rkey, offset)) = (from.len, self.cx.rkeys.hit(self.peer.rank(), to, from.len)?);
        accumulate::check(op, to.address(), len)
            .ok()
            .filter(|()| len <= MAX_SLICE || self.mode.may_use(*from))?;
        let handle = rkey.handle();
        let Some(to) = rkey.mapped(offset) else {
            accumulate::Accumulate::is_software(op.0, &self.peer.channel, self.cx).then_some(())?;
            return self.stream(Stat::Atomics, (3, from), |bulk| Control::Accumulate {
                handle,
                offset,
                op,
                bulk,
            });
        };
        let notice =
            placed(self.remote, handle, len, self.peer).filter(|_| len <= accumulate::CHUNK)?;
        // SAFETY: it was checked, and the range is inside the mapping.
        unsafe { accumulate::apply(op, *from, to, self.peer.channel.link.pass, self.cx) }?;
        Path::DirectAccumulate.taken();
        Some(self.conclude(Stat::Atomics, notice, len, 0))
    }

    fn get(self, to: &Span<'_>, from: &RemoteAddress) -> Option<Status> {
        let (len, blocks) = (to.len, matches!(self.mode, Mode::Blocking));
        let hit = self.cx.rkeys.hit_to_read(self.peer.rank(), from, len);
        let (rkey, offset) = hit.filter(|_| self.mode.may_use(*to) && !to.is_read_only())?;
        let notice = placed(self.remote, rkey.handle(), len, self.peer)?;
        let all = Extent { local: to.start, memory: None, len, rkey, offset };
        let may_wait = (blocks || to.is_registered()) && len > 0 && self.may_stand_alone();
        let channel = &mut self.peer.channel;
        let has_choice =
            KERNEL_READS.contains(&len) && rkey.mapping().is_none() && channel.link.can_poll();
        let start = (has_choice && may_wait).then(|| self.cx.env.host.now());
        // One get at a time, so that the kernel works beside the owner in a burst.
        let asks = start.is_some()
            && channel.inflight.len() == 0
            && channel.readers.as_ref().is_some_and(|it| it.choose(len) == Reader::Owner);
        if !asks && rma::read_by_cpu(all, &mut channel.link, &mut self.cx.transport) {
            Path::DirectGet.taken();
            if let Some(start) = start {
                let time = self.cx.env.host.now().saturating_sub(start);
                channel.readers.get_or_insert_default().note(Reader::Kernel, len, time);
            }
            return Some(self.conclude(Stat::Gets, notice, len, 0));
        }
        may_wait.then_some(())?;
        let mut memory = None;
        if let Some(net) = self.peer.channel.link.direct_device(&mut self.cx.transport) {
            memory =
                to.hold().ok()?.filter(|held| held.identity() == self.cx.env.registrar.identity);
            let one = rma::is_one_read(Extent { memory: memory.as_deref(), ..all }, net.can());
            (one && self.peer.only_waits()).then_some(())?;
        }
        let all = Extent { memory: memory.as_deref(), ..all };
        let (_, awaited) = rma::read(all, &mut self.peer.channel, &mut self.cx.transport).ok()?;
        if let Some((start, readers)) =
            start.filter(|_| asks).zip(self.peer.channel.readers.as_mut())
        {
            let number = self.peer.channel.inflight.next_number();
            readers.asked = Some(Asked { number, rkey: *rkey, offset, len, start });
        }
        if memory.is_some() { Path::OneReadGet } else { Path::OneCommandGet }.taken();
        let memory = memory.or_else(|| to.memory().filter(|_| !blocks).cloned());
        Some(self.leave_open(Stat::Gets, (awaited, len), memory))
    }

    fn atomic(self, word: &RemoteAddress, op: Amo, to: Option<Span<'_>>) -> Option<Status> {
        let (len, channel) = (op.size(), &self.peer.channel);
        let hit = self.cx.rkeys.hit(channel.rank(), word, len);
        let (rkey, offset) = hit.filter(|_| word.address().is_multiple_of(len as u64))?;
        let (local, notice) =
            (amo::result_place(to, op)?, placed(self.remote, rkey.handle(), len, self.peer)?);
        let channel = &mut self.peer.channel;
        if let Some(word) = rkey.mapped(offset) {
            // SAFETY: the word is aligned and inside the mapping, and a post's result may be written.
            let old = channel
                .link
                .pass
                .atomically(&*self.cx.env.host, || unsafe { amo::apply(word, op, local) })?;
            Path::DirectAtomic.taken();
            return Some(self.conclude(Stat::Atomics, notice, len, old));
        }
        amo::is_software(op, &channel.link, &mut self.cx.transport).then_some(())?;
        if self.mode.is_posted() && self.mode.is_nameless() && to.is_none() {
            self.peer.has_issued_all().then_some(())?;
            amo::send_nameless((rkey.handle(), offset), op, &mut self.peer.channel, self.cx)?;
            self.peer.channel.announce(self.cx);
            return Some(self.conclude(Stat::Atomics, None, len, 0));
        }
        self.may_stand_alone().then_some(())?;
        let word = Extent { local, memory: None, len, rkey, offset };
        let awaited = amo::command(word, op, &mut self.peer.channel).ok()?;
        Path::OneCommandAtomic.taken();
        Some(self.leave_open(Stat::Atomics, (awaited, len), to.and_then(|to| to.memory().cloned())))
    }

    /// Whether it may stay open without a place in the queues, which a remote id would need.
    #[inline(always)]
    fn may_stand_alone(&self) -> bool {
        match *self.mode {
            Mode::Posted(_) => self.remote.is_none() && self.peer.admission.can_hold(self.cx),
            Mode::Blocking => true,
            Mode::Async => !is_overrun(self.cx),
        }
    }

    /// Accepts it, once its only fragment has been issued.
    #[inline(always)]
    fn leave_open(self, kind: Stat, only: (Awaited, usize), memory: Option<Arc<Memory>>) -> Status {
        self.peer.channel.stats.post(kind, only.1);
        let (completer, status) = completer(*self.mode, self.peer.rank(), &mut self.cx.completions);
        self.peer.accept_issued(only, memory, completer, self.cx);
        status
    }
}

/// Whether so many operations go on with nobody waiting for them that no task may start another.
pub fn is_overrun(cx: &Context) -> bool {
    cx.completions.detached() >= cx.env.limits.queue_depth
}

/// Who is told of the end of a post to `peer` that has been accepted, and what its caller is told now.
#[inline(always)]
pub fn completer(mode: Mode<'_>, peer: usize, all: &mut Completions) -> (Completer, Status) {
    if let Mode::Posted(notify) = mode {
        return (Completer::Event(notify.local.map(OwnedId::from)), Status::Done(0));
    }
    let request = all.request(peer);
    (Completer::Request(request), Status::Pending(request))
}
