//! The general path of a post: check it, admit it, and make it an operation.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use smallvec::SmallVec;

use super::op::{Action, Bytes, Op, Segment};
use super::outcomes::{Ending, Outcome, Ticket};
use super::peer::Need;
use super::{Engine, keys};
use crate::memory::Span;
use crate::notify::{Id, OwnedId};
use crate::{
    AtomicOp, Error, ErrorKind, MAX_SLICE, Notify, RemoteAddress, RemoteRegion, Result, error,
};

/// The most parts in one vectored or strided transfer.
const MAX_PARTS: usize = 1 << 16;

/// Local bytes, and the remote place that they go to or come from.
pub type Part<'a> = (Span<'a>, RemoteAddress);

/// Who is told of a post's end.
#[derive(Clone, Copy)]
pub enum Told<'a> {
    /// Those who probe. Plain slices are copied.
    Ids(Notify<'a>),
    /// The holder of a ticket. Plain slices are used in place.
    Waiter(&'a Ticket),
}

impl Engine {
    /// A claim on the result of one post. It is spent by a refusal, or by [`redeem`](Self::redeem).
    pub fn ticket(&mut self) -> Ticket {
        self.cx.outcomes.ticket()
    }

    /// Gives up a ticket whose post was refused.
    pub fn cancel(&mut self, ticket: &Ticket) {
        self.cx.outcomes.cancel(ticket);
    }

    /// The operation's result, if it has ended: an atomic's old value, or 0.
    #[inline]
    pub fn redeem(&mut self, ticket: &Ticket) -> Option<Result<u64>> {
        self.cx.outcomes.redeem(ticket)
    }

    /// Puts `parts`, of which there may be none, and then runs the atomic `signal`.
    ///
    /// # Safety
    /// With a waiter, plain slices stay valid until the ticket is redeemed or the peer given up.
    pub unsafe fn put(
        &mut self,
        rank: usize,
        parts: &[Part<'_>],
        signal: Option<(RemoteAddress, AtomicOp)>,
        told: Told<'_>,
    ) -> Result<()> {
        let mut op = self.draft(rank, Action::Put, told)?;
        self.add_parts(&mut op, rank, parts)?;
        if let Told::Ids(_) = told {
            let plain = parts.iter().filter(|(span, _)| span.memory.is_none());
            check_slice(plain.map(|(span, _)| span.len).sum())?;
            op.copy_slices();
        }
        if let Some((word, atomic)) = signal {
            op.segments.push(self.word(rank, word, None)?);
            op.signal = Some(atomic);
        }
        self.submit(rank, op)
    }

    /// Gets `parts`.
    ///
    /// # Safety
    /// The spans may be written. Plain slices come only with a waiter, and stay valid until the
    /// ticket is redeemed or the peer given up.
    pub unsafe fn get(&mut self, rank: usize, parts: &[Part<'_>], told: Told<'_>) -> Result<()> {
        if let [(to, place)] = parts
            // SAFETY: the caller's.
            && unsafe { self.try_lone(rank, (Some(*to), place), None, told) }.is_some()
        {
            return Ok(());
        }
        let mut op = self.draft(rank, Action::Get, told)?;
        self.add_parts(&mut op, rank, parts)?;
        self.submit(rank, op)
    }

    /// Runs an atomic. The old value is also stored in `result`, if that is given.
    ///
    /// # Safety
    /// The result may be written, and stays valid until the operation ends.
    pub unsafe fn atomic(
        &mut self,
        rank: usize,
        word: RemoteAddress,
        atomic: AtomicOp,
        result: Option<Span<'_>>,
        told: Told<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's.
        if unsafe { self.try_lone(rank, (result, &word), Some(atomic), told) }.is_some() {
            return Ok(());
        }
        let mut op = self.draft(rank, Action::Atomic(atomic), told)?;
        op.segments.push(self.word(rank, word, result)?);
        op.len = 8;
        self.submit(rank, op)
    }

    /// Sends a message. A plain slice is copied, whatever its length.
    pub fn send(&mut self, rank: usize, from: Span<'_>, id: u64, local: Option<u64>) -> Result<()> {
        let notify = Notify { local: local.map(Id::Value), remote: Some(Id::Value(id)) };
        let mut op = self.draft(rank, Action::Message, Told::Ids(notify))?;
        let (len, most) = (from.len, self.cx.limits.max_message);
        if len > most {
            return Err(error!(
                InvalidArgument,
                "a message of {len} bytes is longer than PHOTON_MAX_MESSAGE, which is {most}"
            ));
        }
        let place = RemoteRegion::default().at(0);
        op.segments.push(Segment { bytes: Bytes::of(from), len, place, region: None });
        op.len = len;
        self.submit(rank, op)
    }

    /// Flushes one peer, or all.
    pub fn flush(&mut self, rank: Option<usize>, told: Told<'_>) -> Result<()> {
        let op = self.draft(rank.unwrap_or(self.cx.rank), Action::Flush, told)?;
        let mut ranks: SmallVec<[usize; 8]> = match rank {
            Some(rank) => [rank].into_iter().collect(),
            None => self.contacted.iter().copied().collect(),
        };
        // A peer that has gone fails a flush of all only while something sent to it is in doubt.
        ranks.retain(|&mut each| {
            self.peer(each).is_some_and(|peer| rank.is_some() || peer.has_unflushed())
        });
        if let (Some(rank), false) = (rank, ranks.is_empty()) {
            return self.submit(rank, op);
        }
        let outcomes = &mut self.cx.outcomes;
        if matches!(told, Told::Ids(_)) && outcomes.unheld >= self.cx.limits.queue_depth {
            return Err(Error::BUSY);
        }
        // Puts to mapped memory are not counted as unflushed: this is all that they need.
        fence(SeqCst);
        let group = outcomes.group(ranks.len() + 1, op.ending);
        for rank in ranks {
            if let Some((peer, cx)) = self.split(rank) {
                peer.accept(Op::new(Action::Flush, Ending::Group(group), None), cx);
                peer.advance(cx, true);
            }
        }
        let peer = rank.unwrap_or(self.cx.rank);
        let outcome = Outcome { peer, len: 0, remote: None, result: Ok(0) };
        self.cx.outcomes.end(Ending::Group(group), outcome, peer);
        Ok(())
    }

    /// Holds back later operations to `rank` until earlier ones are visible there.
    pub fn fence(&mut self, rank: usize) -> Result<()> {
        self.check_open()?;
        self.check_rank(rank)?;
        if let Some((peer, _)) = self.split(rank) {
            // A lone get is no operation to wait for, but a flush is answered after it.
            peer.loose_writes += u64::from(peer.requests > 0);
            if peer.has_unflushed() {
                return self.submit(rank, Op::new(Action::Fence, Ending::Ignored, None));
            }
        }
        // Not just Release: a later get must not be served before an earlier put is visible.
        fence(SeqCst);
        Ok(())
    }

    fn draft(&self, rank: usize, action: Action, told: Told<'_>) -> Result<Op> {
        self.check_open()?;
        self.check_rank(rank)?;
        let notify = match told {
            Told::Ids(notify) => notify,
            Told::Waiter(ticket) => return Ok(Op::new(action, Ending::Waiter(ticket.0), None)),
        };
        let most = self.cx.limits.max_id;
        let own = |id| match id {
            Some(Id::Bytes(bytes)) if bytes.len() > most => Err(error!(
                InvalidArgument,
                "an id of {} bytes is longer than PHOTON_MAX_ID, which is {most}",
                bytes.len()
            )),
            id => Ok(id.map(OwnedId::from)),
        };
        Ok(Op::new(action, Ending::Event(own(notify.local)?), own(notify.remote)?))
    }

    fn add_parts(&self, op: &mut Op, rank: usize, parts: &[Part<'_>]) -> Result<()> {
        check_parts(parts.len())?;
        op.segments.reserve(parts.len());
        for &(span, place) in parts {
            self.check_place(rank, &place, span.len)?;
            self.check_span(span)?;
            op.segments.push(Segment {
                bytes: Bytes::of(span),
                len: span.len,
                place,
                region: None,
            });
            op.len = op.len.saturating_add(span.len);
        }
        Ok(())
    }

    fn word(&self, rank: usize, place: RemoteAddress, result: Option<Span<'_>>) -> Result<Segment> {
        let address = self.check_place(rank, &place, 8)?;
        if !address.is_multiple_of(8) {
            return Err(error!(
                InvalidArgument,
                "an atomic needs a word aligned to 8 bytes, and {address:#x} on rank {rank} is not"
            )
            .with_peer(rank));
        }
        let bytes = match result {
            Some(span) => Bytes::of(span.part(0, 8)?),
            None => Bytes::Nowhere,
        };
        Ok(Segment { bytes, len: 8, place, region: None })
    }

    /// Checks what can be told from the place alone, and returns its address.
    fn check_place(&self, rank: usize, place: &RemoteAddress, len: usize) -> Result<u64> {
        let (identity, own) = (place.key()[1], self.cx.registrar.identity);
        let owner = usize::from(identity as u16);
        if identity >> 16 != own >> 16 || place.key()[0] == 0 {
            return Err(error!(
                InvalidKey,
                "the key for rank {rank} is not one that this job made"
            )
            .with_peer(rank));
        }
        if owner != rank {
            return Err(error!(InvalidKey, "the region is rank {owner}'s, not rank {rank}'s")
                .with_peer(rank));
        }
        let size = place.region.len() as u64;
        let address = place.has_room(len).then(|| place.address());
        address.ok_or_else(|| keys::outside(rank, place.offset, len, size))
    }

    fn check_span(&self, span: Span<'_>) -> Result<()> {
        match span.memory {
            Some(memory) if memory.identity() != self.cx.registrar.identity => Err(error!(
                InvalidArgument,
                "the local memory was registered with another instance of Photon"
            )),
            _ => Ok(()),
        }
    }

    /// Refuses the operation, or takes it on and starts it.
    fn submit(&mut self, rank: usize, mut op: Op) -> Result<()> {
        let (peer, cx) = self.contact(rank)?;
        if let Some(error) = &peer.gone
            && !(op.action.is_flush() && error.kind() == ErrorKind::PeerLeft)
        {
            return Err(error.clone());
        }
        if op.action != Action::Message {
            for segment in &mut op.segments {
                if let Some(known) = peer.known(segment.place.key(), cx)? {
                    let offset = known.target.locate(&segment.place, segment.len)?;
                    segment.region = Some((known, offset));
                }
            }
        }
        let (first, all) = op.cells_needed();
        op.cells = all;
        let message_bytes = if op.action == Action::Message { op.len } else { 0 };
        let need = Need { cells: first, message_bytes };
        // A blocking call is never refused: the number of threads bounds those.
        if !matches!(op.ending, Ending::Waiter(_)) && !peer.admits(need, cx) {
            peer.counters.refusals += 1;
            if peer.refused.replace(need).is_none() {
                cx.refused.push(rank);
            }
            // Credit can only come for what has left, and over a network only by a poll.
            peer.push(cx, true);
            cx.countdown = 0;
            return Err(Error::BUSY);
        }
        if op.action == Action::Message {
            let plain = matches!(op.segments[0].bytes, Bytes::Lent(_));
            let room = op.copy.try_reserve_exact(if plain { op.len } else { 0 });
            room.map_err(|_| no_memory(format_args!("copy a message of {} bytes", op.len)))?;
            op.copy_slices();
        }
        let counters = &mut peer.counters;
        let (posts, bytes) = match op.action {
            Action::Put => (&mut counters.puts, &mut counters.bytes_sent),
            Action::Get => (&mut counters.gets, &mut counters.bytes_fetched),
            Action::Message => (&mut counters.messages, &mut counters.bytes_sent),
            Action::Atomic(_) => (&mut counters.atomics, &mut 0),
            _ => (&mut 0, &mut 0),
        };
        *posts += 1;
        *bytes += op.len as u64;
        let gather = op.may_pack() || (op.action == Action::Message && first == all);
        peer.accept(op, cx);
        peer.advance(cx, !gather);
        Ok(())
    }
}

#[cold]
pub(super) fn no_memory(to: std::fmt::Arguments<'_>) -> Error {
    error!(Exhausted, "there is no memory to {to}. Look at `ulimit -v`")
}

/// Fails if a post would have to copy more than it may.
#[inline]
fn check_slice(len: usize) -> Result<()> {
    if len <= MAX_SLICE {
        return Ok(());
    }
    Err(error!(
        InvalidArgument,
        "a post copies at most {MAX_SLICE} bytes of plain slices, not {len}: \
         use a Buffer, a Region or the blocking put"
    ))
}

/// Fails if a transfer has too many parts.
pub fn check_parts(parts: usize) -> Result<()> {
    if parts <= MAX_PARTS {
        return Ok(());
    }
    Err(error!(InvalidArgument, "a transfer has at most {MAX_PARTS} parts, not {parts}"))
}
