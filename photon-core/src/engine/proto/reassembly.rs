//! Receiving messages: from their records to their events.

use std::collections::VecDeque;

use super::rendezvous::{Receiving, Sink, Taker};
use crate::coverage::Path;
use crate::engine::channel::Channel;
use crate::engine::context::Context;
use crate::engine::errors::{garbage, no_memory};
use crate::engine::proto::message::PUSHED;
use crate::engine::receives::Receive;
use crate::memory::{Span, overlap};
use crate::ring::cells;
use crate::wire::ledger::{Contents, Envelope};
use crate::wire::{Control, Offer};
use crate::{Data, Event, Payload, Result, spare};

/// Where a message's bytes go.
enum Landing {
    /// The spare capacity of what becomes its payload.
    Own(Vec<u8>),
    Posted(Receive),
}

impl Landing {
    fn own(peer: usize, len: usize) -> Result<Self> {
        let lacking = || no_memory(format_args!("take rank {peer}'s message of {len} bytes"));
        spare::take(len).map(Self::Own).ok_or_else(lacking)
    }

    /// That of a message whose turn it is.
    fn of(peer: usize, envelope: &Envelope, cx: &mut Context) -> Result<Self> {
        claim(peer, envelope, cx)
            .map_or_else(|| Self::own(peer, envelope.len), |it| Ok(Self::Posted(it)))
    }

    fn start(&mut self) -> *mut u8 {
        match self {
            Self::Own(room) => room.as_mut_ptr(),
            Self::Posted(receive) => receive.to,
        }
    }

    /// # Safety
    /// All the message's bytes are in it.
    unsafe fn into_event(self, peer: usize, Envelope { id, tag, len }: Envelope) -> Event {
        match self {
            Self::Posted(receive) => Event::Received { peer, id, tag, len, receive_id: receive.id },
            Self::Own(mut room) => {
                // SAFETY: the caller's.
                unsafe { room.set_len(len) };
                Event::Message { peer, id, tag, data: Payload(Data::from_vec(room)) }
            }
        }
    }

    /// The same for one that was filled before its turn, and so before a receive could claim it.
    unsafe fn into_late_event(self, peer: usize, envelope: Envelope, cx: &mut Context) -> Event {
        // SAFETY: the caller's.
        let event = unsafe { self.into_event(peer, envelope) };
        let Event::Message { data, .. } = &event else { return event };
        claim(peer, &envelope, cx)
            .map(|receive| fill(receive, peer, envelope, Span::of_slice(data)))
            .unwrap_or(event)
    }

    /// Gives it up, since its message will not come.
    fn release(self, cx: &mut Context) {
        if let Self::Posted(receive) = self {
            cx.receives.restore(receive);
        }
    }
}

#[inline(always)]
fn claim(peer: usize, envelope: &Envelope, cx: &mut Context) -> Option<Receive> {
    (cx.receives.len() > 0)
        .then(|| cx.receives.claim((peer, envelope.tag, envelope.len), &mut cx.completions))?
}

fn fill(receive: Receive, peer: usize, envelope: Envelope, all: Span<'_>) -> Event {
    Path::Received.taken();
    // SAFETY: a receive claims only what it has room for.
    unsafe {
        all.copy_to(receive.to);
        Landing::Posted(receive).into_event(peer, envelope)
    }
}

/// What is to become of a message's record.
pub enum Verdict {
    /// It is passed, with the event if that was the last one.
    Pass(Option<Event>),
    /// It stays until its bytes have come.
    Wait,
}

/// One peer's messages that have begun to arrive.
#[derive(Default)]
pub struct Reassembly {
    /// The eager one, with its length and the bytes that it has.
    eager: Option<(Landing, usize, usize)>,
    /// The pushed ones, likewise.
    pushed: VecDeque<(Landing, usize, usize)>,
    /// Those on offer that are being fetched, each with its record's position.
    fetched: VecDeque<(u64, Offer, Landing)>,
    /// Whether the first of those has used up a receive, if only by being too long for it.
    has_claimed: bool,
    /// The ledger positions up to which offers are to be fetched ahead of their turn, and have been.
    urged: u64,
    scanned: u64,
}

impl Reassembly {
    /// The transfer for which the record at `position` waits, if it does.
    #[inline(always)]
    pub fn awaited(&self, position: u64) -> Option<u32> {
        self.fetched.front().filter(|fetch| fetch.0 == position).map(|fetch| fetch.1.number)
    }

    /// Takes in the ledger's next record. That of a pushed message comes after its bytes.
    #[inline(always)]
    pub fn take(
        &mut self,
        (envelope, contents): (Envelope, Contents<'_>),
        receiving: &mut Receiving,
        channel: &mut Channel,
        cx: &mut Context,
    ) -> Result<Verdict> {
        let (peer, Envelope { id, tag, len }) = (channel.rank(), envelope);
        Ok(Verdict::Pass(match contents {
            _ if len > cx.env.limits.max_message => return Err(garbage(peer, "ledger")),
            Contents::Fragment(all) if all.len == len => Some(match claim(peer, &envelope, cx) {
                Some(receive) => fill(receive, peer, envelope, all),
                None => Event::Message {
                    peer,
                    id,
                    tag,
                    // SAFETY: the sender leaves the record alone.
                    data: Payload(Data::from_slice(unsafe { all.as_slice() })),
                },
            }),
            Contents::Fragment(bytes) => self.take_fragment(peer, envelope, bytes, cx)?,
            Contents::Pushed(_) => match self.pushed.pop_front() {
                Some((landing, total, taken)) if [total, taken] == [len; 2] => {
                    // SAFETY: it is whole.
                    Some(unsafe { landing.into_late_event(peer, envelope, cx) })
                }
                _ => return Err(garbage(peer, "ledger")),
            },
            Contents::Offered(offer) => {
                return self.take_offer(envelope, offer, receiving, channel, cx);
            }
        }))
    }

    fn take_fragment(
        &mut self,
        peer: usize,
        envelope: Envelope,
        bytes: Span<'_>,
        cx: &mut Context,
    ) -> Result<Option<Event>> {
        Path::MessageFragments.taken();
        let (landing, total, taken) = match &mut self.eager {
            Some(begun) => begun,
            none => none.insert((Landing::of(peer, &envelope, cx)?, envelope.len, 0)),
        };
        if *total != envelope.len || bytes.len > *total - *taken {
            return Err(garbage(peer, "ledger"));
        }
        // SAFETY: the landing has room for the total.
        unsafe { bytes.copy_from_neighbour(landing.start().add(*taken)) };
        *taken += bytes.len;
        // SAFETY: it is whole.
        Ok(self
            .eager
            .take_if(|(_, total, taken)| taken == total)
            .map(|(landing, ..)| unsafe { landing.into_event(peer, envelope) }))
    }

    /// Takes in the next bytes of a pushed message.
    pub fn take_pushed(
        &mut self,
        peer: usize,
        total: usize,
        bytes: Span<'_>,
        ledger_cells: u64,
    ) -> Result<()> {
        if self.pushed.back().is_none_or(|(_, total, taken)| taken == total) {
            if total > PUSHED || self.pushed.len() as u64 * Envelope::PUSHED_CELLS > ledger_cells {
                return Err(garbage(peer, "control ring"));
            }
            self.pushed.push_back((Landing::own(peer, total)?, total, 0));
        }
        let last = self.pushed.back_mut().filter(|(_, total, taken)| bytes.len <= total - taken);
        let (landing, _, taken) = last.ok_or_else(|| garbage(peer, "control ring"))?;
        // SAFETY: the landing has room for the total.
        unsafe { bytes.copy_from_neighbour(landing.start().add(*taken)) };
        *taken += bytes.len;
        Ok(())
    }

    #[inline(never)]
    fn take_offer(
        &mut self,
        envelope: Envelope,
        offer: Offer,
        receiving: &mut Receiving,
        channel: &mut Channel,
        cx: &mut Context,
    ) -> Result<Verdict> {
        let (peer, position) = (channel.rank(), channel.link.rings.ledger_in.position());
        if self.awaited(position).is_none() {
            if !channel.is_heeded() {
                return Ok(Verdict::Pass(None));
            }
            let posted = cx.receives.len();
            // This rank's own message must have been read whole before it lands on its source.
            let covers =
                |it: &Receive| overlap((it.to.addr() as u64, it.len), (offer.address, offer.len));
            let landing = match peer == cx.env.rank && cx.receives.iter().any(covers) {
                true => Landing::own(peer, envelope.len),
                false => Landing::of(peer, &envelope, cx),
            };
            self.fetch(position, offer, landing?, receiving);
            self.has_claimed = cx.receives.len() < posted;
            self.fetched.rotate_right(1);
            receiving.advance(false, channel, cx);
            channel.push(cx, true);
            if !receiving.is_idle() {
                cx.scheduler.mark_busy(peer);
            }
        }
        let ended = self.awaited(position).and_then(|number| receiving.take_ended(number));
        let Some((result, (_, fetched, landing))) =
            ended.and_then(|result| Some((result, self.fetched.pop_front()?)))
        else {
            return Ok(Verdict::Wait);
        };
        let has_claimed = std::mem::take(&mut self.has_claimed);
        if result.is_err() || fetched.len != envelope.len {
            // Its sender has gone, of which the program is told.
            landing.release(cx);
            return Ok(Verdict::Pass(None));
        }
        // SAFETY: the transfer has filled it.
        Ok(Verdict::Pass(Some(unsafe {
            if has_claimed {
                landing.into_event(peer, envelope)
            } else {
                landing.into_late_event(peer, envelope, cx)
            }
        })))
    }

    fn fetch(
        &mut self,
        position: u64,
        offer: Offer,
        mut landing: Landing,
        receiving: &mut Receiving,
    ) {
        let memory =
            if let Landing::Posted(receive) = &landing { receive.memory.clone() } else { None };
        // SAFETY: the landing has room for the offer, and is kept until the transfer has ended.
        unsafe { receiving.accept(offer, Sink::at(landing.start()), memory, Taker::Inbox) };
        self.fetched.push_back((position, offer, landing));
    }

    pub fn urge(&mut self, position: u64) {
        self.urged = position;
    }

    pub fn is_urged(&self) -> bool {
        self.urged > 0
    }

    /// Starts to fetch the offers that were urged, as far as `PHOTON_MAX_MESSAGE` allows. The sender is
    /// told if the rest has to wait for the program, so that its flush does not.
    pub fn fetch_ahead(&mut self, channel: &mut Channel, receiving: &mut Receiving, cx: &Context) {
        let (peer, ledger) = (channel.rank(), &channel.link.rings.ledger_in);
        let mut held: usize = self.fetched.iter().map(|fetch| fetch.1.len).sum();
        self.scanned = self.scanned.max(ledger.position());
        while self.scanned < self.urged && channel.is_heeded() {
            // Over a network the record may still be on its way.
            let Some(record) = ledger.ahead(self.scanned) else {
                return self.urged *=
                    u64::from(self.urged <= ledger.credited() && self.urged > ledger.arrived());
            };
            if let Some((_, Contents::Offered(offer))) =
                Envelope::parse(&record).filter(|_| self.awaited(self.scanned).is_none())
            {
                held = held.saturating_add(offer.len);
                let landing =
                    (held <= cx.env.limits.max_message).then(|| Landing::own(peer, offer.len).ok());
                let Some(landing) = landing.flatten() else {
                    Path::OfferDeferred.taken();
                    let told = channel.link.is_open() && channel.send(Control::Defer, offer.number);
                    return self.urged *= u64::from(!told);
                };
                Path::FetchedAhead.taken();
                self.fetch(self.scanned, offer, landing, receiving);
            }
            self.scanned += cells(record.len);
        }
        self.urged = 0;
    }

    /// Gives the posted receives back, once no record is left and no transfer is open.
    pub fn abandon(&mut self, cx: &mut Context) {
        let Self { eager, fetched, .. } = std::mem::take(self);
        eager
            .map(|begun| begun.0)
            .into_iter()
            .chain(fetched.into_iter().map(|fetch| fetch.2))
            .for_each(|landing| landing.release(cx));
    }
}
