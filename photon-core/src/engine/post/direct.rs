//! The second rung: posts that need no place in the peer's queues. They end on the spot, or are one
//! fragment that stands for the whole operation.

use super::call::{Mode, Post, Status, What};
use super::inline::complete;
use crate::counters::Stat;
use crate::coverage::Path;
use crate::engine::completions::{Completer, Completions};
use crate::engine::context::Context;
use crate::engine::peer::Peer;
use crate::engine::proto::eager::write_notice;
use crate::engine::proto::segment::Extent;
use crate::engine::proto::{amo, rma};
use crate::memory::Span;
use crate::notify::{Id, OwnedId};
use crate::ring::CELL;
use crate::wire::{Carriage, MAX_PAYLOAD, MessageFragment, Notice};
use crate::{AtomicOp, MAX_SLICE, RemoteAddress};

/// A local and a remote id.
type Ids = (Option<u64>, Option<u64>);

/// Accepts a post, or does nothing. Only a get that fails in the kernel may have changed its bytes.
///
/// # Safety
/// As for [`Engine::post`](crate::engine::Engine::post).
#[inline(always)]
pub unsafe fn post(post: &Post<'_>, peer: &mut Peer, cx: &mut Context) -> Option<Status> {
    let ids = post.mode.notify().values()?;
    (peer.channel.is_clear() && (ids.0.is_none() || peer.admission.can_hold(cx))).then_some(())?;
    // SAFETY: the caller's.
    unsafe {
        match &post.what {
            What::Put(from, to) | What::PutParts([(from, to)], None) => {
                // The limit on plain slices holds here too, so that it does not depend on the path.
                let allowed = from.len <= MAX_SLICE || post.mode.may_land_in(*from);
                allowed.then(|| put(*from, to, ids, peer, cx))?
            }
            What::PutParts([], None) => {
                let notice = placed(ids.1, (0, 0), peer)?;
                Path::IdOnly.taken();
                peer.channel.stats.transfer(Stat::Puts, 0);
                conclude((ids.0, notice), true, (0, 0), peer, cx)
            }
            What::Get(to, from) | What::GetParts([(to, from)]) => {
                get((*to, from), post.mode, ids, peer, cx)
            }
            What::Atomic(word, op, result) => {
                atomic((*result, word), *op, post.mode, ids, peer, cx)
            }
            What::Send(from) => send(*from, ids, peer, cx),
            _ => None,
        }
    }
}

/// The notice for a remote id whose bytes will be in place. The outer `None` means no room.
#[inline(always)]
fn placed(
    id: Option<u64>,
    (handle, len): (u64, usize),
    peer: &mut Peer,
) -> Option<Option<Notice<'static>>> {
    let notice = id.map(|id| Notice { id: Id::Value(id), handle, len, carriage: Carriage::Placed });
    let fits =
        |notice: Notice<'_>| peer.admission.can_write(notice.cells(), &mut peer.channel.link);
    notice.is_none_or(fits).then_some(notice)
}

/// Gives out the ids of an operation that is done.
#[inline(always)]
fn conclude(
    (local, notice): (Option<u64>, Option<Notice<'_>>),
    is_put: bool,
    (len, value): (usize, u64),
    peer: &mut Peer,
    cx: &mut Context,
) -> Option<Status> {
    if let Some(notice) = notice {
        write_notice(notice, is_put, &mut peer.channel);
        peer.channel.announce(cx);
        peer.channel.reopen_run(peer.admission.reserved() > 0);
    }
    complete(peer, local, (len, value), cx);
    Some(Status::Done(value))
}

#[inline(always)]
fn put(
    from: Span<'_>,
    to: &RemoteAddress,
    (local, remote): Ids,
    peer: &mut Peer,
    cx: &mut Context,
) -> Option<Status> {
    let (len, link) = (from.len, &mut peer.channel.link);
    let (rkey, offset) = cx.rkeys.hit(link.peer(), to, len)?;
    let handle = rkey.handle();
    if let Some(id) = remote.filter(|_| (1..=rkey.eager_limit()).contains(&len)) {
        let carriage = Carriage::Eager(from.bytes(), u32::try_from(offset).ok()?.into());
        let notice = Notice { id: Id::Value(id), handle, len, carriage };
        let spare = (cx.allowance.spare / CELL) as u64;
        peer.admission.can_write(notice.cells() + spare, link).then_some(())?;
        Path::EagerPut.taken();
        peer.channel.stats.transfer(Stat::Puts, len);
        return conclude((local, Some(notice)), true, (len, 0), peer, cx);
    }
    let (to, notice) = (rkey.mapped(offset)?, placed(remote, (handle, len), peer)?);
    Path::MappedPut.taken();
    // SAFETY: the range is inside the mapping.
    unsafe { peer.channel.link.copy_out(from.bytes(), to, &cx.transport) };
    peer.channel.stats.transfer(Stat::Puts, len);
    conclude((local, notice), true, (len, 0), peer, cx)
}

#[inline(always)]
fn send(from: Span<'_>, (local, id): Ids, peer: &mut Peer, cx: &mut Context) -> Option<Status> {
    let (len, channel) = (from.len, &mut peer.channel);
    let short = len <= MAX_PAYLOAD.min(cx.env.limits.max_message);
    (short && peer.admission.can_write(MessageFragment::cells(len), &mut channel.link))
        .then_some(())?;
    MessageFragment { id: id?, total: len, bytes: from.bytes() }
        .write(&mut channel.link.rings.ledger_out);
    Path::EagerSend.taken();
    channel.announce(cx);
    channel.stats.transfer(Stat::Messages, len);
    channel.reopen_run(peer.admission.reserved() > 0);
    conclude((local, None), false, (len, 0), peer, cx)
}

/// # Safety
/// The span may be written, for as long as the mode says.
#[inline(always)]
unsafe fn get(
    (to, from): (Span<'_>, &RemoteAddress),
    mode: Mode<'_>,
    ids: Ids,
    peer: &mut Peer,
    cx: &mut Context,
) -> Option<Status> {
    let (rkey, offset) =
        cx.rkeys.hit(peer.rank(), from, to.len).filter(|_| mode.may_land_in(to))?;
    let (len, notice) = (to.len, placed(ids.1, (rkey.handle(), to.len), peer)?);
    let all = Extent { local: to.start, memory: None, len, rkey, offset };
    if rma::read_by_cpu(all, &mut peer.channel.link, &mut cx.transport) {
        Path::DirectGet.taken();
        peer.channel.stats.transfer(Stat::Gets, len);
        return conclude((ids.0, notice), false, (len, 0), peer, cx);
    }
    let lasts = to.is_registered() || matches!(mode, Mode::Blocking);
    (lasts && len > 0 && may_stand_alone(mode, ids, peer, cx)).then_some(())?;
    let (channel, mut memory) = (&mut peer.channel, None);
    if let Some(net) = channel.link.device(&mut cx.transport) {
        memory = to.hold().ok()?.filter(|memory| memory.identity() == cx.env.registrar.identity);
        let one = rma::is_one_read(Extent { memory: memory.as_deref(), ..all }, net.can());
        (one && peer.only_waits()).then_some(())?;
    }
    let all = Extent { memory: memory.as_deref(), ..all };
    let (_, awaited) = rma::read(all, &mut peer.channel, &mut cx.transport, &cx.env).ok()?;
    if memory.is_some() { Path::OneReadGet } else { Path::OneCommandGet }.taken();
    peer.channel.stats.transfer(Stat::Gets, len);
    let memory =
        memory.or_else(|| to.memory().filter(|_| !matches!(mode, Mode::Blocking)).cloned());
    let (completer, status) = completer(mode, peer.rank(), &mut cx.completions);
    peer.accept_issued((awaited, len), memory, completer, cx);
    Some(status)
}

/// # Safety
/// The result may be written, and is registered.
#[inline(always)]
unsafe fn atomic(
    (result, word): (Option<Span<'_>>, &RemoteAddress),
    op: AtomicOp,
    mode: Mode<'_>,
    ids: Ids,
    peer: &mut Peer,
    cx: &mut Context,
) -> Option<Status> {
    let (rkey, offset) =
        cx.rkeys.hit(peer.rank(), word, 8).filter(|_| word.address().is_multiple_of(8))?;
    let (local, notice) = (amo::result_place(result)?, placed(ids.1, (rkey.handle(), 8), peer)?);
    if let Some(word) = rkey.mapped(offset) {
        // SAFETY: the word is inside the mapping, and the rest is the caller's.
        let old = unsafe { amo::apply(word, op, local) }?;
        Path::DirectAtomic.taken();
        peer.channel.stats.count(Stat::Atomics);
        return conclude((ids.0, notice), false, (8, old), peer, cx);
    }
    let software = may_stand_alone(mode, ids, peer, cx)
        && amo::is_software(&peer.channel.link, &mut cx.transport);
    let word = software.then_some(Extent { local, memory: None, len: 8, rkey, offset })?;
    let awaited = amo::command(word, op, &mut peer.channel).ok()?;
    Path::OneCommandAtomic.taken();
    peer.channel.stats.count(Stat::Atomics);
    let (completer, status) = completer(mode, peer.rank(), &mut cx.completions);
    peer.accept_issued((awaited, 8), result.and_then(|to| to.memory().cloned()), completer, cx);
    Some(status)
}

/// Whether an operation may stay open without a place in the queues, which a remote id would need.
#[inline(always)]
fn may_stand_alone(mode: Mode<'_>, (_, remote): Ids, peer: &Peer, cx: &Context) -> bool {
    match mode {
        Mode::Posted(_) => remote.is_none() && peer.admission.can_hold(cx),
        Mode::Blocking => true,
        Mode::Async => !is_overrun(cx),
    }
}

/// Whether so many operations go on with nobody waiting for them that no task may start another.
#[inline(always)]
pub fn is_overrun(cx: &Context) -> bool {
    cx.completions.detached() >= cx.env.limits.queue_depth
}

/// Who is told of the end of a post to `peer` that has been accepted, and what its caller is told now.
#[inline(always)]
pub fn completer(
    mode: Mode<'_>,
    peer: usize,
    completions: &mut Completions,
) -> (Completer, Status) {
    if let Mode::Posted(notify) = mode {
        return (Completer::Event(notify.local.map(OwnedId::from)), Status::Done(0));
    }
    let request = completions.request(peer);
    (Completer::Request(request), Status::Pending(request))
}
