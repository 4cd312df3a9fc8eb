//! The last rung: check a post, admit it, and make it an operation.

use smallvec::SmallVec;

use super::call::{Mode, Post, Status, What};
use super::direct::{self, completer, is_overrun};
use super::draft::{Draft, held};
use super::loan;
use crate::collective::{Collective, Group, Purpose};
use crate::counters::Stat;
use crate::coverage::Path;
use crate::engine::collectives::Call;
use crate::engine::completions::{Completer, Completions};
use crate::engine::parts::Engine;
use crate::engine::peer::{Op, Peer, Work, is_brief};
use crate::engine::proto::flush::{Flush, Kind, order_mapped_puts};
use crate::engine::proto::rendezvous::Keeper;
use crate::engine::receives::{Pattern, Receive};
use crate::engine::scheduler::Queue;
use crate::memory::Span;
use crate::notify::{Id, OwnedId};
use crate::shape::Direction;
use crate::{Error, ErrorKind, Result, error};

/// # Safety
/// As for [`post`](super::post).
#[inline(never)]
pub unsafe fn post(post: &Post<'_>, engine: &mut Engine) -> Result<Status> {
    engine.check_open()?;
    let (&Post { peer: rank, mode, .. }, Engine { cx, peers, .. }) = (post, &mut *engine);
    if matches!(mode, Mode::Async) && is_overrun(cx) {
        return Err(error!(Busy, "PHOTON_QUEUE_DEPTH abandoned operations are still open"));
    }
    if !matches!(
        post.what,
        What::FlushAll | What::Receive(..) | What::Collective(..) | What::Agreement(..)
    ) {
        cx.env.check_rank(rank)?;
    }
    let (notify, most) = (mode.notify(), cx.env.limits.max_id);
    let mut lens =
        [notify.local, notify.remote].into_iter().filter_map(|id| Some(id?.bytes()?.len()));
    if let Some(len) = lens.find(|&len| len > most) {
        return Err(error!(
            InvalidArgument,
            "an id of {len} bytes is longer than PHOTON_MAX_ID, which is {most}"
        ));
    }
    let draft = Draft { rank, mode, env: &cx.env };
    let (work, len) = match post.what {
        What::Put(from, to) => draft.transfer(Direction::Put, &[(from, to, None)], None)?,
        What::Get(to, from) => draft.transfer(Direction::Get, &[(to, from, None)], None)?,
        What::PutParts(parts, signal) => draft.transfer(Direction::Put, parts, signal)?,
        What::GetParts(parts) => draft.transfer(Direction::Get, parts, None)?,
        What::Atomic(word, op, result) => {
            (Work::Atomic(draft.atomic(word, op, result)?), op.size())
        }
        What::Accumulate(from, to, op) => (draft.accumulate(from, to, op)?, from.len),
        What::Send(from, tag) => (draft.message(from, tag)?, from.len),
        What::Receive(to, pattern) => {
            return receive(to, *pattern, notify.local.map_or(0, Id::value), engine);
        }
        What::Flush if peers.get(rank).is_some() => (Work::Flush(Flush::new(Kind::Flush)), 0),
        What::Flush => return flush_peers(&[], rank, mode, engine),
        What::FlushAll => {
            Path::FlushAll.taken();
            // A peer that has gone fails a flush of all only while something sent to it is in doubt.
            let unflushed = |rank: &usize| peers.get(*rank).is_some_and(Peer::has_unflushed);
            let ranks: SmallVec<[_; 8]> =
                peers.contacted().iter().copied().filter(unflushed).collect();
            return flush_peers(&ranks, cx.env.rank, mode, engine);
        }
        What::Fence if peers.get(rank).is_some_and(Peer::has_unflushed) => {
            (Work::Flush(Flush::new(Kind::Fence)), 0)
        }
        What::Fence => {
            order_mapped_puts();
            return Ok(Status::Done(0));
        }
        What::Agreement(group, purpose) => return agreement(group, purpose, mode, engine),
        What::Collective(group, call, spins) => {
            // SAFETY: the caller's.
            return unsafe { collective((group, call), spins, mode, engine) };
        }
    };
    // SAFETY: the caller's.
    unsafe { submit(Op::new(work, len, notify.remote.map(OwnedId::from)), post, engine) }
}

/// Refuses the operation, or takes it on and starts it.
///
/// # Safety
/// Its plain slices are still borrowed, and if it blocks they stay so.
#[inline(always)]
unsafe fn submit(mut op: Op, post: &Post<'_>, engine: &mut Engine) -> Result<Status> {
    let (&Post { peer: rank, mode, .. }, Engine { cx, peers, .. }) = (post, &mut *engine);
    let (peer, flush) = (peers.contact(rank, cx)?, op.as_flush());
    let channel = &mut peer.channel;
    if let Some(gone) =
        channel.gone().filter(|gone| flush.is_none() || gone.kind() != ErrorKind::PeerLeft)
    {
        return Err(gone.clone());
    }
    op.look_up(channel, cx)?;
    let waits = peer.must_wait(&op, mode.is_posted(), cx);
    if mode.is_posted() && !peer.admits(&mut op, waits, cx) {
        Path::Refusal.taken();
        peer.channel.stats.count(Stat::Refusals);
        cx.scheduler.push(Queue::Refused, rank);
        // Credit can only come for what has left, and over a network only by a poll.
        peer.channel.push(cx, true);
        cx.scheduler.make_due();
        return Err(Error::BUSY);
    }
    if waits {
        peer.make_room(&op, cx)?;
    }
    let is_copied_later = waits && mode.is_posted() && is_brief(&mut op);
    if !(matches!(mode, Mode::Blocking) || is_copied_later) {
        // SAFETY: the caller's.
        unsafe { op.own_slices() }?;
    }
    let mut lent = None;
    if let Some(source) = op.plain_source() {
        let copy = cx.transport.lease(rank, source.len).map_err(|error| error.with_peer(rank))?;
        // SAFETY: the slice is borrowed, and the operation holds the copy, until the loan ends below.
        unsafe { peer.sending.lend(Span::of_raw(source.start, source.len, None), copy.start()) };
        (source.start, lent) = (copy.start(), Some(source.len));
        source.keeper = Keeper::Pool(copy);
    }
    Path::Operation.taken();
    let (completer, status) = match flush {
        Some(Kind::Fence) => (Completer::Nobody, Status::Done(0)),
        _ => completer(mode, rank, &mut cx.completions),
    };
    let urgent = !op.may_coalesce();
    match waits {
        // SAFETY: the caller's.
        true => unsafe { peer.defer(op, completer, cx) },
        false => peer.accept(op, completer, cx),
    }
    peer.advance(cx, urgent);
    lent.into_iter().for_each(|len| loan::attend(rank, len, engine));
    Ok(status)
}

/// Flushes `ranks` under one completion, which is reported for `rank`.
fn flush_peers(ranks: &[usize], rank: usize, mode: Mode, engine: &mut Engine) -> Result<Status> {
    let Engine { cx, peers, .. } = engine;
    if mode.is_posted() && cx.completions.unheld() >= cx.env.limits.queue_depth {
        return Err(Error::BUSY);
    }
    order_mapped_puts();
    let (completer, status) = completer(mode, *ranks.last().unwrap_or(&rank), &mut cx.completions);
    let join = cx.completions.join(ranks.len() + 1, rank, completer);
    for &rank in ranks {
        let peer = peers.get_or_add(rank, cx);
        let (op, completer) = (Op::flush(Kind::Flush), Completer::Join(join));
        match peer.must_wait(&op, false, cx).then(|| peer.make_room(&op, cx)) {
            None => peer.accept(op, completer, cx),
            // SAFETY: a flush has no slice.
            Some(Ok(())) => unsafe { peer.defer(op, completer, cx) },
            Some(Err(error)) => cx.completions.arrive(join, Some(error)),
        }
        peer.advance(cx, true);
    }
    cx.completions.arrive(join, None);
    Ok(status)
}

/// # Safety
/// As for [`post`](super::post).
#[inline(never)]
unsafe fn collective(
    (group, call): (&Group, &Collective<'_>),
    spins: bool,
    mode: Mode<'_>,
    engine: &mut Engine,
) -> Result<Status> {
    let blocks = matches!(mode, Mode::Blocking);
    if blocks && !engine.cx.scheduler.count_test() {
        engine.progress();
    }
    let Engine { cx, peers, collectives, stats, .. } = engine;
    if mode.is_posted() && cx.completions.unheld() >= cx.env.limits.queue_depth {
        return Err(error!(
            Busy,
            "PHOTON_QUEUE_DEPTH collectives and flushes are open or unprobed: probe, then post again"
        ));
    }
    // SAFETY: the caller's.
    let mut call = Some(unsafe { Call::new(call, group, blocks, &cx.env) }?);
    stats.count(Stat::Collectives);
    if !blocks {
        cx.scheduler.want_progress_thread();
    }
    let (rank, mut status) = (cx.env.rank, Status::Done(0));
    let mut told = |all: &mut Completions| {
        let completer;
        (completer, status) = direct::completer(mode, rank, all);
        completer
    };
    // A failure is the request's, since this post was not refused.
    if let Some(Err(error)) =
        collectives.start((group, &mut call), blocks.then_some(spins), &mut told, peers, cx)
    {
        let completer = told(&mut cx.completions);
        cx.completions.begin_collective(&completer);
        cx.completions.end_collective(completer, Err(error));
        engine.advance_collectives();
    }
    Ok(status)
}

fn agreement(
    group: &Group,
    purpose: Purpose,
    mode: Mode<'_>,
    engine: &mut Engine,
) -> Result<Status> {
    let (Engine { cx, peers, collectives, stats, .. }, mut status) =
        (&mut *engine, Status::Done(0));
    let rank = cx.env.rank;
    let told = |all: &mut Completions| {
        let completer;
        (completer, status) = direct::completer(mode, rank, all);
        completer
    };
    collectives.agree((group, purpose), told, peers, cx)?;
    stats.count(Stat::Collectives);
    engine.advance_collectives();
    Ok(status)
}

fn receive(to: Span<'_>, pattern: Pattern, id: u64, engine: &mut Engine) -> Result<Status> {
    let Engine { cx, peers, .. } = engine;
    if cx.receives.len() + cx.completions.unheld() >= cx.env.limits.queue_depth {
        return Err(error!(
            Busy,
            "PHOTON_QUEUE_DEPTH receives are posted: probe or cancel one, then post again"
        ));
    }
    // The contact is what lets a death fail it.
    if let Some(peer) = pattern.peer.map(|rank| peers.contact(rank, cx)).transpose()?
        && let Some(gone) = peer.channel.gone().filter(|_| !peer.has_record())
    {
        return Err(gone.clone());
    }
    let memory = held(to.writable()?, &cx.env)?;
    cx.receives.post(Receive { pattern, id, to: to.start(), len: to.len, memory });
    Ok(Status::Done(0))
}
