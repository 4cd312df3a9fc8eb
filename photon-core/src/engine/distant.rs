//! Polling the network, and taking in what its port reports.
//!
//! Over TCP a poll is a system call, after which each return on the stack is mispredicted and
//! little of this code is still cached. So the way to the port is flat, and rare cases are out of
//! line.

use super::link::{Lane, Medium};
use super::progress::PEERS_PER_CALL;
use super::{Completion, Engine};
use crate::backend::{Immediate, PortEvent, Token};
use crate::rcq::Code64;
use crate::{Event, Filter, Result};

const MAX_NOTICES: usize = 1024;

impl Engine {
    /// Whether no neighbour is polled, or has rung.
    #[inline(always)]
    pub(super) fn neighbours_are_quiet(&self) -> bool {
        self.watch.hot.is_empty()
            && !self.cx.near.as_ref().is_some_and(|near| near.doorbell.is_rung())
    }

    /// A whole probe, for when only a distant peer can have anything. The outer `None` leaves it to
    /// [`probe_fully`](Self::probe_fully).
    #[inline(always)]
    pub fn probe_network(&mut self, filter: Filter) -> Option<Option<Event>> {
        let plain = self.cx.far.is_some()
            && filter.remote
            && filter.only().is_none()
            && self.cx.outcomes.events.is_empty()
            && self.neighbours_are_quiet();
        self.cx.countdown = plain.then(|| self.cx.countdown.checked_sub(1))??;
        if self.watch.ready.is_empty() {
            let idle = self.cx.busy.is_empty()
                && self.cx.outcomes.notices.is_empty()
                && !(self.cx.collectives.stirred || self.cx.closed)
                && self.posted.is_empty();
            idle.then_some(())?;
            self.cx.want_service();
            let network = self.cx.far.as_mut()?;
            let width = Some(network.capabilities.immediate).filter(|&w| w != Immediate::None)?;
            network.port.poll(&mut network.events);
            match network.events[..] {
                [] => return Some(None),
                [PortEvent::Immediate(bits)] => {
                    if let Some(completion) = self.take_first_record(Code64::decode(bits), width) {
                        return Some(Some(completion.remote()));
                    }
                }
                _ => {}
            }
            self.take_port_events(width);
        }
        self.take_ready().map(Some)
    }

    /// Takes the port's one event and the record that it announces, if that has a short form. If
    /// not, the event stays: marking twice does no harm.
    #[inline(always)]
    fn take_first_record(&mut self, code: Code64, width: Immediate) -> Option<Completion> {
        let (peer, cx) = (self.peers.get_mut(usize::from(code.low.rank))?.as_mut()?, &mut self.cx);
        let Medium::Far(far) = &mut peer.link.medium else { return None };
        (code.low.notify && peer.replies.is_empty()).then_some(())?;
        far.arrived(&mut peer.link.rings, code, width);
        peer.open_run();
        let completion = peer.deliver_cell(peer.link.rings.ledger_in.peek_run()??, cx)?;
        // An immediate owns nothing.
        std::mem::forget(cx.far.as_mut().map(|network| network.events.pop()));
        cx.activity += 1;
        self.watch.note(peer);
        Some(completion)
    }

    #[inline(always)]
    pub(super) fn poll_network(&mut self) {
        // A poll may use up the arming that the sleeping service thread relies on.
        self.cx.want_service();
        let Some(network) = &mut self.cx.far else { return };
        network.port.poll(&mut network.events);
        let (width, news) = (network.capabilities.immediate, !network.events.is_empty());
        if !network.choked.is_empty() {
            self.unchoke();
        }
        if width == Immediate::None {
            self.scan();
        }
        if news {
            self.take_port_events(width);
        }
    }

    /// Gives room that has come free to records and signs of life first. Long transfers would take
    /// it all, and peers would hear nothing until they gave this rank up.
    #[cold]
    pub(super) fn unchoke(&mut self) {
        let choked = self.cx.far.as_ref().map_or(0, |network| network.choked.len());
        for _ in 0..choked.min(PEERS_PER_CALL) {
            if let Some(rank) = self.cx.far.as_mut().and_then(|network| network.choked.pop_front())
                && let Some((peer, cx)) = self.split(rank)
                && let Some(far) = peer.link.far()
            {
                far.choked = false;
                peer.push(cx, true);
            }
        }
    }

    /// Without immediates, news is found by looking: at the mailbox, and at each status block.
    #[inline(never)]
    fn scan(&mut self) {
        if self.cx.far.as_ref().is_some_and(|network| network.take_knock()) {
            (0..self.peers.len()).for_each(|rank| self.take_grant(rank));
        }
        for _ in 0..self.contacted.len().min(PEERS_PER_CALL) {
            let Some(network) = &mut self.cx.far else { return };
            network.scan = (network.scan + 1) % self.contacted.len();
            let rank = self.contacted[network.scan];
            self.read_status(rank);
        }
    }

    fn read_status(&mut self, rank: usize) {
        if let Some((peer, _)) = self.split(rank)
            && let Medium::Far(far) = &mut peer.link.medium
            && far.read_status(&mut peer.link.rings, Immediate::None)
        {
            self.cx.activity += 1;
            self.look_once(rank);
        }
    }

    #[inline(never)]
    pub(super) fn take_port_events(&mut self, width: Immediate) {
        let Some(network) = &mut self.cx.far else { return };
        let mut events = std::mem::take(&mut network.events);
        self.cx.activity += 1;
        for event in events.drain(..) {
            match event {
                PortEvent::Immediate(bits) => self.take_immediate(Code64::decode(bits), width),
                PortEvent::Done(token, result) => self.take_report(token, result, width),
                trouble => self.take_trouble(trouble, width),
            }
        }
        if let Some(network) = &mut self.cx.far {
            network.events = events;
        }
    }

    #[inline(always)]
    fn take_immediate(&mut self, code: Code64, width: Immediate) {
        let (rank, lane) = (usize::from(code.low.rank), Lane::of_code(code.low));
        if lane == Lane::Grant {
            return self.take_grant(rank);
        }
        let Some(peer) = self.peers.get_mut(rank).and_then(Option::as_deref_mut) else { return };
        let Medium::Far(far) = &mut peer.link.medium else { return };
        far.arrived(&mut peer.link.rings, code, width);
        match lane {
            Lane::Ledger if peer.replies.is_empty() => self.watch.note(peer),
            // Serving advances the peer, and no ledger record has come.
            Lane::Control if peer.link.rings.control_in.peek().is_some() => {
                peer.serve(u64::MAX, &mut self.cx);
            }
            _ => self.look_once(rank),
        }
    }

    #[inline(never)]
    fn take_report(&mut self, token: Token, result: Result<()>, width: Immediate) {
        let Some((peer, cx)) = self.split((token >> 32) as usize) else { return };
        let fault = result.as_ref().err().cloned();
        let sound = match Lane::of_token(token) {
            Some(lane) => {
                peer.link.far().into_iter().for_each(|far| far.reported(lane, width));
                result.is_ok()
            }
            None => peer.end_device(token as u32 as usize, result, cx),
        };
        // Giving up waits for the next call, as the peer's goodbye may be in this batch.
        match fault.filter(|_| !sound && peer.link.is_live()) {
            Some(fault) => peer.set_fault(fault, cx),
            None if peer.clear && peer.is_idle() => {}
            None => peer.advance(cx, true),
        }
    }

    #[cold]
    fn take_trouble(&mut self, event: PortEvent, width: Immediate) {
        match event {
            PortEvent::Lost(rank, error) => {
                if width == Immediate::None {
                    self.read_status(rank);
                }
                if let Some((peer, cx)) = self.split(rank) {
                    peer.set_fault(error, cx);
                }
            }
            PortEvent::Device(event) => {
                tracing::info!(?event.kind, event.description, "a device event");
                let notices = &mut self.cx.outcomes.notices;
                if notices.len() < MAX_NOTICES + self.contacted.len() {
                    notices.push_back(Event::Device(event));
                }
            }
            PortEvent::Immediate(_) | PortEvent::Done(..) => {}
        }
    }
}
