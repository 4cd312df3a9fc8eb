//! The last rung: check a post, admit it, and make it an operation.

use std::cell::Cell;

use smallvec::SmallVec;

use super::call::{Mode, Part, Post, Status, What, check_parts};
use super::direct::{completer, is_overrun};
use crate::collective::{Collective, Data, Group};
use crate::counters::Stat;
use crate::coverage::Path;
use crate::engine::collectives::Call;
use crate::engine::completions::Completer;
use crate::engine::control::take_collective;
use crate::engine::env::Env;
use crate::engine::errors::outside;
use crate::engine::parts::Engine;
use crate::engine::peer::{Op, Peer, Work};
use crate::engine::proto::amo::Atomic;
use crate::engine::proto::flush::{Flush, Kind, order_mapped_puts};
use crate::engine::proto::message::Message;
use crate::engine::proto::rma::{Direction, Sequel, Transfer};
use crate::engine::proto::segment::{Local, Segment};
use crate::engine::scheduler::{Flag, Queue};
use crate::memory::Span;
use crate::notify::OwnedId;
use crate::{AtomicOp, Error, ErrorKind, MAX_SLICE, RemoteAddress, Result, error};

/// # Safety
/// As for [`post`](super::post).
#[inline(never)]
pub unsafe fn post(post: &Post<'_>, engine: &mut Engine) -> Result<Status> {
    engine.check_open()?;
    let (&Post { peer: rank, mode, .. }, Engine { cx, peers, .. }) = (post, &mut *engine);
    if matches!(mode, Mode::Async) && is_overrun(cx) {
        return Err(error!(Busy, "PHOTON_QUEUE_DEPTH abandoned operations are still open"));
    }
    if !matches!(post.what, What::FlushAll | What::Collective(..)) {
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
        What::Put(from, to) => draft.transfer(Direction::Put, &[(from, to)], None)?,
        What::Get(to, from) => draft.transfer(Direction::Get, &[(to, from)], None)?,
        What::PutParts(parts, signal) => draft.transfer(Direction::Put, parts, signal)?,
        What::GetParts(parts) => draft.transfer(Direction::Get, parts, None)?,
        What::Atomic(word, op, result) => (Work::Atomic(draft.atomic(word, op, result)?), 8),
        What::Send(from) => (Work::Message(draft.message(from)?), from.len),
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
        What::Collective(group, kind, own, result) => {
            return collective((group, kind, own), result, mode, engine);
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
    let (&Post { peer: rank, mode, .. }, Engine { cx, peers, .. }) = (post, engine);
    let (peer, flush) = (peers.contact(rank, cx)?, op.as_flush());
    let channel = &mut peer.channel;
    if let Some(gone) =
        channel.gone().filter(|gone| flush.is_none() || gone.kind() != ErrorKind::PeerLeft)
    {
        return Err(gone.clone());
    }
    op.look_up(channel, cx)?;
    if mode.is_posted() && !peer.admission.admits(op.need(), &mut channel.link, cx) {
        Path::Refusal.taken();
        channel.stats.count(Stat::Refusals);
        cx.scheduler.push(Queue::Refused, rank);
        // Credit can only come for what has left, and over a network only by a poll.
        channel.push(cx, true);
        cx.scheduler.make_due();
        return Err(Error::BUSY);
    }
    if !matches!(mode, Mode::Blocking) {
        // SAFETY: the caller's.
        unsafe { op.own_slices() }?;
    }
    Path::Operation.taken();
    let (completer, status) = match flush {
        Some(Kind::Fence) => (Completer::Nobody, Status::Done(0)),
        _ => completer(mode, rank, &mut cx.completions),
    };
    let urgent = !op.may_coalesce();
    peer.accept(op, completer, cx);
    peer.advance(cx, urgent);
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
        peer.accept(Op::flush(Kind::Flush), Completer::Join(join), cx);
        peer.advance(cx, true);
    }
    cx.completions.arrive(join, None);
    Ok(status)
}

#[inline(never)]
fn collective(
    (group, kind, own): (&Group, Collective, &[u8]),
    result: Option<&Cell<Data>>,
    mode: Mode<'_>,
    engine: &mut Engine,
) -> Result<Status> {
    if result.is_some() && !engine.cx.scheduler.count_test() {
        engine.progress();
    }
    let Engine { cx, peers, collectives, .. } = engine;
    let mut call = Call::new(group, Call::check(group, kind, own.len(), &cx.env)?, own);
    let clear = collectives.is_clear_for(&call) && !cx.scheduler.is_raised(Flag::Bereft);
    if let Some(result) = result.filter(|_| clear)
        && let Some(data) = call.run_directly(peers, cx, take_collective)
    {
        cx.scheduler.note_activity();
        result.set(data);
        return Ok(Status::Done(0));
    }
    if mode.is_posted() {
        if cx.completions.unheld() >= cx.env.limits.queue_depth {
            return Err(error!(
                Busy,
                "PHOTON_QUEUE_DEPTH collectives and flushes are open or unprobed: probe, then post again"
            ));
        }
        cx.scheduler.want_progress_thread();
    }
    let (completer, status) = completer(mode, cx.env.rank, &mut cx.completions);
    collectives.start(call, completer, peers, cx);
    Ok(status)
}

/// Checks what can be told from a post alone, and makes its protocol's work.
struct Draft<'a> {
    rank: usize,
    mode: Mode<'a>,
    env: &'a Env,
}

impl Draft<'_> {
    /// With its length.
    fn transfer(
        &self,
        direction: Direction,
        parts: &[Part<'_>],
        signal: Option<&(RemoteAddress, AtomicOp)>,
    ) -> Result<(Work, usize)> {
        check_parts(parts.len())?;
        let (mut segments, mut len, mut plain) =
            (SmallVec::with_capacity(parts.len()), 0usize, 0usize);
        for &(span, place) in parts {
            if direction == Direction::Get && !self.mode.may_use(span) {
                return Err(error!(
                    InvalidArgument,
                    "a posted get needs a Buffer or a Region to land in; only the blocking get takes a slice"
                ));
            }
            self.check_place(&place, span.len)?;
            segments.push(Segment::new(self.local(span)?, span.len, place));
            len = len.saturating_add(span.len);
            plain = plain.saturating_add(if span.is_registered() { 0 } else { span.len });
        }
        if self.mode.is_posted() && plain > MAX_SLICE {
            return Err(error!(
                InvalidArgument,
                "a post copies at most {MAX_SLICE} bytes of plain slices, not {plain}: \
                 use a Buffer, a Region or the blocking put"
            ));
        }
        let signal =
            signal.map(|&(word, op)| self.atomic(word, op, None).map(Box::new)).transpose()?;
        let sequel = match (&signal, self.mode.notify().remote) {
            (Some(_), _) => Sequel::Signal,
            (_, Some(_)) => Sequel::RemoteId,
            _ => Sequel::Nothing,
        };
        Ok((Work::Transfer(Transfer::new(direction, sequel, segments), signal), len))
    }

    fn atomic(&self, word: RemoteAddress, op: AtomicOp, to: Option<Span<'_>>) -> Result<Atomic> {
        let (rank, address) = (self.rank, word.address());
        self.check_place(&word, 8)?;
        if !address.is_multiple_of(8) {
            return Err(error!(
                InvalidArgument,
                "an atomic needs a word aligned to 8 bytes, and {address:#x} on rank {rank} is not"
            )
            .with_peer(rank));
        }
        let nowhere = Ok(Local::Lent(std::ptr::null_mut()));
        let local = to.map_or(nowhere, |to| Local::of(to.part(0, 8)?))?;
        Ok(Atomic::new(Segment::new(local, 8, word), op))
    }

    fn message(&self, from: Span<'_>) -> Result<Message> {
        let (len, most) = (from.len, self.env.limits.max_message);
        if len > most {
            return Err(error!(
                InvalidArgument,
                "a message of {len} bytes is longer than PHOTON_MAX_MESSAGE, which is {most}"
            ));
        }
        Ok(Message::new(Local::of(from)?, len))
    }

    fn local(&self, span: Span<'_>) -> Result<Local> {
        match Local::of(span)? {
            Local::Held(_, memory) if memory.identity() != self.env.registrar.identity => {
                Err(error!(
                    InvalidArgument,
                    "the local memory was registered with another instance of Photon"
                ))
            }
            local => Ok(local),
        }
    }

    fn check_place(&self, place: &RemoteAddress, len: usize) -> Result<()> {
        let (rank, [handle, identity]) = (self.rank, place.key());
        let owner = usize::from(identity as u16);
        let error = if identity >> 16 != self.env.registrar.identity >> 16 || handle == 0 {
            error!(InvalidKey, "the key for rank {rank} is not one that this job made")
        } else if owner != rank {
            error!(InvalidKey, "the region is rank {owner}'s, not rank {rank}'s")
        } else if !place.has_room(len) {
            outside(rank, place.offset, len, place.region.len() as u64)
        } else {
            return Ok(());
        };
        Err(error.with_peer(rank))
    }
}
