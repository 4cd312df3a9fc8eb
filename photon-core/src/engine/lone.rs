//! A get or an atomic that is one request and its reply, and so needs no operation to track it.
//!
//! The control ring keeps it ahead of any later flush, which is all the order that it needs.

use std::sync::Arc;

use super::op::{Piece, PieceKind};
use super::outcomes::{Ending, Outcome};
use super::peer::Peer;
use super::post::Told;
use super::transfer::MAX_REQUESTS;
use super::{Context, Engine};
use crate::memory::{Memory, Span};
use crate::notify::OwnedId;
use crate::record::{MAX_PAYLOAD, control};
use crate::ring::cells;
use crate::{AtomicOp, RemoteAddress, Result};

/// What is needed to end it.
pub struct Lone {
    /// Where the bytes or the old value go; null for an atomic that only reports it.
    pub to: *mut u8,
    pub len: usize,
    pub is_atomic: bool,
    memory: Option<Arc<Memory>>,
    ending: Ending,
}

impl Engine {
    /// Posts a short get from a neighbour's own memory, or an atomic that the target's CPU runs.
    /// Like a fast path, it does everything or nothing.
    #[inline]
    pub(super) fn try_lone(
        &mut self,
        rank: usize,
        (to, place): (Option<Span<'_>>, &RemoteAddress),
        atomic: Option<AtomicOp>,
        told: Told<'_>,
    ) -> Option<()> {
        let (peer, cx) = self.split(rank)?;
        let ending = match told {
            Told::Waiter(ticket) => Ending::Waiter(ticket.0),
            Told::Ids(notify) => {
                let (local, None) = notify.values()? else { return None };
                (peer.held < cx.limits.queue_depth).then_some(())?;
                Ending::Event(local.map(|value| OwnedId { value, bytes: None }))
            }
        };
        let len = if atomic.is_some() { 8 } else { to?.len };
        let (target, offset) = cx.keys.hit(rank, place, len)?;
        let near = !target.live.is_null();
        let served = match atomic {
            Some(_) => {
                (target.address + offset).is_multiple_of(8)
                    && to.is_none_or(|to| to.len >= 8)
                    && (near || cx.far.as_ref().is_some_and(|far| !far.device_atomics))
            }
            None => near && (1..=MAX_PAYLOAD).contains(&len),
        };
        let ring = &mut peer.link.rings.control_out;
        let room = peer.clear && peer.requests < MAX_REQUESTS && ring.room() >= cells(40);
        (served && room && target.mapped.is_null()).then_some(())?;

        let (handle, number) = (target.key[0], peer.pieces.vacant_key() as u32);
        if let Some([code, first, second]) = atomic.map(AtomicOp::encode) {
            ring.slot().set([handle, offset, code, first, second]);
            ring.publish(control::ATOMIC, 40, number);
            peer.counters.atomics += 1;
            peer.loose_writes += 1;
        } else {
            ring.slot().set([handle, offset, len as u64]);
            ring.publish(control::READ, 24, number);
            peer.counters.gets += 1;
            peer.counters.bytes_fetched += len as u64;
        }
        let lone = Lone {
            to: to.map_or(std::ptr::null_mut(), |to| to.start),
            len,
            is_atomic: atomic.is_some(),
            memory: to.and_then(|to| to.memory.cloned()),
            ending,
        };
        peer.pieces.insert(Piece { op: usize::MAX, kind: PieceKind::Lone(lone) });
        peer.counters.served += 1;
        peer.requests += 1;
        peer.held += 1;
        cx.outcomes.open += 1;
        peer.push(cx, true);
        Some(())
    }
}

impl Peer {
    /// Ends it, with the value of its reply.
    pub fn end_lone(&mut self, lone: Lone, result: Result<u64>, cx: &mut Context) {
        let Lone { to, len, is_atomic, memory, ending } = lone;
        match result {
            // SAFETY: the post checked that there are 8 bytes, which are held or lent until now.
            Ok(old) if is_atomic && !to.is_null() => unsafe {
                to.cast::<u64>().write_unaligned(old)
            },
            Ok(_) => {}
            Err(_) => self.counters.failures += 1,
        }
        drop(memory);
        self.report(ending, Outcome { peer: self.rank(), len, remote: None, result }, cx);
    }
}
