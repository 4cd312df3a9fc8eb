//! A blocking get or atomic to a distant rank, whose answer is awaited on the spot.
//!
//! While nothing else happens, it needs no operation, no piece and no ticket. Anything else that
//! the port reports, or a slow answer, turns it into a [`Lone`] request.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use super::link::{Lane, Medium};
use super::lone::{Asked, Lone};
use super::op::{Piece, PieceKind};
use super::outcomes::{Ending, Ticket};
use super::peer::Peer;
use super::{Context, Engine};
use crate::backend::{Immediate, PortEvent, Read};
use crate::memory::Span;
use crate::rcq::Code64;
use crate::{AtomicOp, RemoteAddress};

/// How often the port is polled for the answer: over TCP, for about 50 µs.
const POLLS: usize = 64;

impl Peer {
    /// Has the device read into registered memory, or does nothing. It is only for a blocking call,
    /// whose thread can post nothing that would have to wait for the read.
    #[inline(always)]
    pub(super) fn start_read(
        &mut self,
        (to, place): (Span<'_>, &RemoteAddress),
        cx: &mut Context,
    ) -> Option<Asked> {
        let (peer, len, network) = (self.rank(), to.len, cx.far.as_mut()?);
        let (from, can) = (cx.keys.hit_device(peer, place, len)?, &network.capabilities);
        let memory = to.memory.filter(|memory| memory.identity() == cx.registrar.identity)?;
        let whole = can.read_alignment == 1 && (1..=can.max_transfer).contains(&len);
        (whole && self.clear && self.work.is_empty()).then_some(())?;
        let number = self.pieces.vacant_key() as u32;
        let token = (peer as u64) << 32 | u64::from(number);
        let read = Read { peer, from, to: memory.local(cx.index, to.start), len, token };
        fence(Release);
        // SAFETY: the callers hold the memory in a `Lone` until the report.
        unsafe { network.port.read(&read) }.ok()?;
        network.port.submit();
        self.counters.gets += 1;
        self.counters.bytes_fetched += len as u64;
        Some(Asked { number, len })
    }

    /// Leaves the read to end when the port reports it.
    pub(super) fn expect_read(&mut self, lone: Lone, cx: &mut Context) {
        self.pieces.insert(Piece { op: usize::MAX, kind: PieceKind::Fetch(lone) });
        self.held += 1;
        cx.outcomes.open += 1;
    }

    /// Polls for a moment, and takes the answer if it is all that comes. Returns an atomic's old
    /// value, or 0.
    #[inline(always)]
    fn await_answer(&mut self, asked: &Asked, is_atomic: bool, cx: &mut Context) -> Option<u64> {
        let (rank, network) = (self.rank(), cx.far.as_mut()?);
        for _ in 0..POLLS {
            network.port.poll(&mut network.events);
            if !network.events.is_empty() {
                break;
            }
        }
        let value = match (&network.events[..], &mut self.link.medium) {
            (&[PortEvent::Done(token, Ok(()))], _) if !is_atomic => {
                (token == (rank as u64) << 32 | u64::from(asked.number)).then_some(0)?
            }
            (&[PortEvent::Immediate(bits)], Medium::Far(far)) if is_atomic => {
                let code = Code64::decode(bits);
                let control = Lane::of_code(code.low) == Lane::Control;
                (control && usize::from(code.low.rank) == rank).then_some(())?;
                // If this is not the answer, the event stays: marking twice does no harm.
                far.arrived(&mut self.link.rings, code, network.capabilities.immediate);
                // SAFETY: there is no destination.
                unsafe { self.catch_reply(asked, None) }?
            }
            _ => return None,
        };
        // Neither of the two events owns anything.
        std::mem::forget(network.events.pop());
        cx.activity += 1;
        let reader = &self.link.rings.control_in;
        if reader.peek().is_some() {
            self.serve(u64::MAX, cx);
        } else if reader.owes_credit() && self.link.return_credit(cx) {
            self.push_later(cx);
        }
        Some(value)
    }
}

impl Engine {
    /// Runs a get into `to`, or an atomic that the target's CPU serves, if only the network needs
    /// attention. If the answer does not come within this call, the error is the claim on it.
    ///
    /// # Safety
    /// A get's span may be written. An atomic has none.
    #[inline(always)]
    pub unsafe fn try_round_trip(
        &mut self,
        rank: usize,
        (to, place): (Option<Span<'_>>, &RemoteAddress),
        atomic: Option<AtomicOp>,
    ) -> Option<Result<u64, Ticket>> {
        let width = self.cx.far.as_ref()?.capabilities.immediate;
        (width != Immediate::None && self.neighbours_are_quiet()).then_some(())?;
        if !self.cx.busy.is_empty() {
            self.advance_busy(false);
        }
        let (peer, cx) = self.split(rank)?;
        (cx.busy.is_empty() && !cx.collectives.stirred && peer.link.far().is_some())
            .then_some(())?;
        let asked = match atomic {
            Some(_) => peer.ask((None, place), atomic, cx).inspect(|_| peer.push(cx, true)),
            None => peer.start_read((to?, place), cx),
        }?;
        cx.want_service();
        // A panic must not free the memory under the device.
        let lone = ManuallyDrop::new(Lone::new(to, &asked, atomic.is_some(), Ending::Ignored));
        let answer = peer.await_answer(&asked, atomic.is_some(), cx);
        let lone = ManuallyDrop::into_inner(lone);
        Some(answer.ok_or_else(|| self.await_later(rank, lone, width)))
    }

    #[cold]
    fn await_later(&mut self, rank: usize, mut lone: Lone, width: Immediate) -> Ticket {
        let ticket = self.cx.outcomes.ticket();
        lone.ending = Ending::Waiter(ticket.0);
        match self.split(rank) {
            Some((peer, cx)) if lone.is_atomic => peer.expect(lone, cx),
            Some((peer, cx)) => peer.expect_read(lone, cx),
            None => {}
        }
        self.take_port_events(width);
        ticket
    }
}
