//! A get or an atomic that is one request and its reply, and so needs no operation to track it.
//!
//! The control ring keeps it ahead of any later flush, which is all the order that it needs.

use std::sync::Arc;

use super::op::{Piece, PieceKind};
use super::outcomes::{Ending, Outcome, Ticket};
use super::peer::Peer;
use super::post::Told;
use super::probe::CHORES_EVERY;
use super::requests::MAX_REQUESTS;
use super::{Completion, Context, Engine};
use crate::memory::{Memory, Span, copy};
use crate::notify::OwnedId;
use crate::record::{MAX_PAYLOAD, control};
use crate::ring::{Record, cells};
use crate::{AtomicOp, RemoteAddress, Result};

/// How often a blocking call looks for its reply before it takes the general way: for about 1 µs.
const WATCHES: usize = 1024;

/// What is needed to end it.
pub struct Lone {
    /// Where the bytes or the old value go; null for an atomic that only reports it.
    to: *mut u8,
    len: usize,
    pub is_atomic: bool,
    memory: Option<Arc<Memory>>,
    pub(super) ending: Ending,
}

/// A request that has been published, and whose reply nothing waits for yet.
pub(super) struct Asked {
    pub number: u32,
    pub len: usize,
}

impl Peer {
    /// Publishes the request, or does nothing.
    #[inline(always)]
    pub(super) fn ask(
        &mut self,
        (to, place): (Option<Span<'_>>, &RemoteAddress),
        atomic: Option<AtomicOp>,
        cx: &Context,
    ) -> Option<Asked> {
        let len = if atomic.is_some() { 8 } else { to?.len };
        let (target, offset) = cx.keys.hit(self.rank(), place, len)?;
        let near = !target.live.is_null();
        let served = match atomic {
            Some(_) => {
                place.address().is_multiple_of(8)
                    && to.is_none_or(|to| to.len >= 8)
                    && (near || cx.far.as_ref().is_some_and(|far| !far.device_atomics))
            }
            None => near && (1..=MAX_PAYLOAD).contains(&len),
        };
        let ring = &mut self.link.rings.control_out;
        let room = self.clear && self.requests < MAX_REQUESTS && ring.room() >= cells(40);
        (served && room && target.mapped.is_null()).then_some(())?;

        let (handle, number) = (target.key[0], self.pieces.vacant_key() as u32);
        if let Some([code, first, second]) = atomic.map(AtomicOp::encode) {
            ring.slot().set([handle, offset, code, first, second]);
            ring.publish(control::ATOMIC, 40, number);
            self.counters.atomics += 1;
            self.loose_writes += 1;
        } else {
            ring.slot().set([handle, offset, len as u64]);
            ring.publish(control::READ, 24, number);
            self.counters.gets += 1;
            self.counters.bytes_fetched += len as u64;
        }
        self.counters.served += 1;
        Some(Asked { number, len })
    }

    /// Leaves the request to end when its reply is served.
    #[inline(always)]
    pub(super) fn expect(&mut self, lone: Lone, cx: &mut Context) {
        self.pieces.insert(Piece { op: usize::MAX, kind: PieceKind::Lone(lone) });
        self.requests += 1;
        self.held += 1;
        cx.outcomes.open += 1;
        self.push(cx, true);
    }

    /// Watches the control ring for a moment, and takes the reply if it is the next record. Returns
    /// an atomic's old value, or 0.
    ///
    /// # Safety
    /// A get's bytes may be written at `to`.
    #[inline(always)]
    pub(super) unsafe fn catch_reply(&mut self, asked: &Asked, to: Option<*mut u8>) -> Option<u64> {
        let reader = &mut self.link.rings.control_in;
        let record = (0..WATCHES).find_map(|_| reader.peek())?;
        (record.aux == asked.number).then_some(())?;
        // SAFETY: the caller's.
        let value = unsafe { read_reply(record, to, asked.len) }?;
        reader.consume(record);
        Some(value)
    }

    /// Trades credit with a neighbour after a reply was taken outside [`serve`](Self::serve).
    #[inline(always)]
    fn trade_credit(&mut self, cx: &mut Context) {
        if self.link.rings.control_in.owes_credit() {
            self.link.return_credit(cx);
            self.collect_credit();
        }
    }
}

/// The old value in an atomic's reply, or 0 after a get's `len` bytes have been copied to `to`. Any
/// other record gives nothing.
///
/// # Safety
/// A get's bytes may be written at `to`. An atomic has none.
#[inline(always)]
unsafe fn read_reply(record: Record, to: Option<*mut u8>, len: usize) -> Option<u64> {
    match (record.kind, to) {
        (control::DONE, None) => Some(record.body.get(0)),
        (control::DATA, Some(to)) if record.len == len => {
            // SAFETY: the caller's, and the record has that many bytes.
            unsafe { copy(record.body.bytes(0), to, len) };
            Some(0)
        }
        _ => None,
    }
}

impl Lone {
    pub(super) fn new(
        to: Option<Span<'_>>,
        asked: &Asked,
        is_atomic: bool,
        ending: Ending,
    ) -> Self {
        let memory = to.and_then(|to| to.memory.cloned());
        let to = to.map_or(std::ptr::null_mut(), |to| to.start);
        Self { to, len: asked.len, is_atomic, memory, ending }
    }

    /// Takes in `record` if it is the answer, and returns an atomic's old value, or 0.
    #[inline(always)]
    pub(super) fn take_answer(&self, record: Record) -> Option<u64> {
        // SAFETY: the request holds its bytes.
        let value = unsafe { read_reply(record, (!self.is_atomic).then_some(self.to), self.len) }?;
        if self.is_atomic && !self.to.is_null() {
            // SAFETY: the post checked that there are 8 bytes, which are held or lent until the end.
            unsafe { self.to.cast::<u64>().write_unaligned(value) };
        }
        Some(value)
    }
}

impl Engine {
    /// Posts a short get from a neighbour's own memory, a blocking get from a distant rank, or an
    /// atomic that the target's CPU runs. Like a fast path, it does everything or nothing.
    ///
    /// # Safety
    /// The span may be written, and stays valid until the request ends.
    #[inline]
    pub unsafe fn try_lone(
        &mut self,
        rank: usize,
        (to, place): (Option<Span<'_>>, &RemoteAddress),
        atomic: Option<AtomicOp>,
        told: Told<'_>,
    ) -> Option<()> {
        let (peer, cx) = self.split(rank)?;
        let ending = match told {
            Told::Waiter(ticket) if atomic.is_none() && peer.link.far().is_some() => {
                let asked = peer.start_read((to?, place), cx)?;
                peer.expect_read(Lone::new(to, &asked, false, Ending::Waiter(ticket.0)), cx);
                return Some(());
            }
            Told::Waiter(ticket) => Ending::Waiter(ticket.0),
            Told::Ids(notify) => {
                let (local, None) = notify.values()? else { return None };
                (peer.held < cx.limits.queue_depth).then_some(())?;
                Ending::Event(local.map(|value| OwnedId { value, bytes: None }))
            }
        };
        let asked = peer.ask((to, place), atomic, cx)?;
        peer.expect(Lone::new(to, &asked, atomic.is_some(), ending), cx);
        Some(())
    }

    /// The same for a blocking call to a neighbour that is polling, whose reply usually comes
    /// within this call. If it does not, the error is the claim on it.
    ///
    /// # Safety
    /// A get's span may be written, and stays valid until the ticket is redeemed or the peer given
    /// up. An atomic has none.
    #[inline(always)]
    pub unsafe fn try_ask(
        &mut self,
        rank: usize,
        (to, place): (Option<Span<'_>>, &RemoteAddress),
        atomic: Option<AtomicOp>,
    ) -> Option<Result<u64, Ticket>> {
        let (peer, cx) = self.split(rank)?;
        // Now and then the general path has to run, which attends to everybody else.
        let due = peer.counters.served.is_multiple_of(CHORES_EVERY.into());
        (!due && peer.link.watch().is_surely_polled()).then_some(())?;
        let asked = peer.ask((to, place), atomic, cx)?;
        // SAFETY: the caller's.
        let caught = peer
            .link
            .watch()
            .is_surely_polled()
            .then(|| unsafe { peer.catch_reply(&asked, to.map(|to| to.start)) });
        if let Some(value) = caught.flatten() {
            peer.trade_credit(cx);
            return Some(Ok(value));
        }
        let ticket = cx.outcomes.ticket();
        peer.expect(Lone::new(to, &asked, atomic.is_some(), Ending::Waiter(ticket.0)), cx);
        Some(Err(ticket))
    }

    /// The local id of a posted request, if its reply is the next thing to come from the one
    /// neighbour that has unfinished work. It looks `looks` times.
    #[inline(always)]
    pub(super) fn catch_completion(&mut self, looks: usize) -> Option<Completion> {
        let rank = *self.cx.busy.front().filter(|_| self.cx.busy.len() == 1)?;
        let (peer, cx) = self.split(rank)?;
        (peer.hot && peer.requests > 0 && peer.ops.is_empty()).then_some(())?;
        let reader = &mut peer.link.rings.control_in;
        let record = (0..looks).find_map(|_| reader.peek())?;
        let index = record.aux as usize;
        let PieceKind::Lone(lone) = &peer.pieces.get(index)?.kind else { return None };
        let Ending::Event(Some(OwnedId { value: id, bytes: None })) = lone.ending else {
            return None;
        };
        let (len, value) = (lone.len, lone.take_answer(record)?);
        reader.consume(record);
        peer.pieces.remove(index);
        (peer.requests, peer.held, peer.nudge) = (peer.requests - 1, peer.held - 1, None);
        cx.outcomes.open -= 1;
        cx.activity += 1;
        peer.trade_credit(cx);
        Some(Completion { peer: rank, id, len, value })
    }
}

impl Peer {
    /// Ends it, with the value of its reply.
    pub fn end_lone(&mut self, lone: Lone, result: Result<u64>, cx: &mut Context) {
        let Lone { len, memory, ending, .. } = lone;
        self.counters.failures += u64::from(result.is_err());
        drop(memory);
        self.report(ending, Outcome { peer: self.rank(), len, remote: None, result }, cx);
    }
}
