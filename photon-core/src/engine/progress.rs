//! The work that every probe, every blocking call and the service thread do, whatever they wait for.

use std::time::Duration;

use super::Engine;
use super::link::{Lane, Medium};
use crate::backend::{Immediate, PortEvent};
use crate::host::LinkEvent;
use crate::rcq::Code64;
use crate::{Event, error};

/// How many busy peers one call advances, and how many status blocks it looks at.
const PEERS_PER_CALL: usize = 32;
/// Calls between looks at the clock, and between sweeps of the hot peers.
const NUDGE_EVERY: u32 = 16;
const SWEEP_EVERY: u32 = 1 << 14;
/// The timeout is cut into beats. A sign of life leaves on every fourth, and a peer is lost after
/// 15 without one. Counting beats, and not time, forgives peers for this process's own pauses.
const BEATS: u32 = 16;
const MAX_NOTICES: usize = 1024;

/// When the service thread has to come back unasked.
#[derive(Clone, Copy, Debug)]
pub struct Agenda {
    /// A port has timers running, so [`Engine::tend`] is due at every tick.
    pub tending: bool,
    /// The network has nothing to sleep on, and has to be polled on a timer.
    pub polled: bool,
    /// When [`Engine::tend`] is due, by the host's clock.
    pub beat: Option<Duration>,
}

impl Engine {
    /// Serves control rings, polls the device, and moves open operations on.
    pub fn progress(&mut self) {
        self.watch.rounds = self.watch.rounds.wrapping_add(1);
        for index in 0..self.watch.hot.len() {
            if let Some((peer, cx)) = self.split(self.watch.hot[index])
                && peer.link.rings.control_in.peek().is_some()
            {
                peer.serve(u64::MAX, cx);
            }
        }
        if let Some(doorbell) = self.cx.near.as_ref().map(|near| near.doorbell)
            && doorbell.is_rung()
        {
            self.cx.activity += 1;
            doorbell.answer(|rank| self.heed(rank));
        }
        if !self.cx.busy.is_empty() {
            self.advance_busy(self.watch.rounds.is_multiple_of(NUDGE_EVERY));
        }
        if self.cx.far.is_some() {
            self.poll_network();
        }
        if self.cx.collectives.stirred {
            self.advance_collectives();
        }
        if self.watch.rounds.is_multiple_of(SWEEP_EVERY) {
            self.sweep();
        }
    }

    fn advance_busy(&mut self, nudge: bool) {
        if self.cx.far.as_ref().is_some_and(|network| !network.choked.is_empty()) {
            self.unchoke();
        }
        let now = (nudge && self.cx.near.is_some()).then(|| self.cx.host.now());
        for _ in 0..self.cx.busy.len().min(PEERS_PER_CALL) {
            let Some(rank) = self.cx.busy.pop_front() else { return };
            let Some(peer) = self.peers[rank].as_deref_mut() else { continue };
            peer.busy = false;
            if let Some(fault) = peer.fault.take() {
                self.lose(rank, fault);
                continue;
            }
            if let Some(far) = peer.link.far() {
                far.gathering = false;
            }
            if peer.backed_up {
                peer.serve(u64::MAX, &mut self.cx);
            }
            peer.advance(&mut self.cx, true);
            if let Some(now) = now {
                peer.nudge_if_unanswered(now, &mut self.cx);
            }
        }
    }

    fn poll_network(&mut self) {
        // A poll may use up the arming that the sleeping service thread relies on.
        self.cx.want_service();
        let Some(network) = &mut self.cx.far else { return };
        network.port.poll(&mut network.events);
        let scanned = network.capabilities.immediate == Immediate::None;
        if !network.choked.is_empty() {
            self.unchoke();
        }
        if scanned {
            self.scan();
        }
        self.take_port_events();
    }

    /// Gives room that has come free to records and signs of life first. Long transfers would take
    /// it all, and peers would hear nothing until they gave this rank up.
    #[cold]
    fn unchoke(&mut self) {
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

    fn take_port_events(&mut self) {
        let Some(network) = self.cx.far.as_mut().filter(|network| !network.events.is_empty())
        else {
            return;
        };
        let (mut events, width) =
            (std::mem::take(&mut network.events), network.capabilities.immediate);
        self.cx.activity += 1;
        for event in events.drain(..) {
            match event {
                PortEvent::Immediate(bits) => self.take_immediate(Code64::decode(bits), width),
                PortEvent::Done(token, result) => {
                    let rank = (token >> 32) as usize;
                    let Some((peer, cx)) = self.split(rank) else { continue };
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
                        None => peer.advance(cx, true),
                    }
                }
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
            }
        }
        self.cx.far.iter_mut().for_each(|network| std::mem::swap(&mut network.events, &mut events));
    }

    fn take_immediate(&mut self, code: Code64, width: Immediate) {
        let (rank, lane) = (usize::from(code.low.rank), Lane::of_code(code.low));
        if lane == Lane::Grant {
            return self.take_grant(rank);
        }
        let Some(peer) = self.peers.get_mut(rank).and_then(Option::as_deref_mut) else { return };
        if let Medium::Far(far) = &mut peer.link.medium {
            far.arrived(&mut peer.link.rings, code, width);
            match lane {
                Lane::Ledger if peer.replies.is_empty() => self.watch.note(peer),
                _ => self.look_once(rank),
            }
        }
    }

    /// The service thread's own work: connections, departures, device events and signs of life.
    pub fn tend(&mut self) -> Agenda {
        let mut tending = self.tend_neighbours();
        let now = self.cx.host.now();
        if let Some(network) = &mut self.cx.far {
            tending |= network.port.tend(&mut network.events);
            let beat = now >= network.next_beat;
            if beat {
                network.next_beat = now + self.cx.limits.timeout / BEATS;
            }
            for rank in std::mem::take(&mut network.knocking) {
                self.take_grant(rank);
            }
            self.poll_network();
            if beat {
                self.beat();
            }
        }
        self.advance_busy(true);
        let far = self.cx.far.as_ref();
        let blind = |network: &super::Network| {
            network.port.descriptor().is_none() || network.capabilities.immediate == Immediate::None
        };
        Agenda {
            tending: tending || far.is_some_and(|far| !far.knocking.is_empty()),
            polled: far.is_some_and(blind),
            beat: far.map(|network| network.next_beat),
        }
    }

    /// Gives back the memory of bursts that are over.
    pub fn shrink(&mut self) {
        self.cx.outcomes.events.shrink();
        let peers = &mut self.peers;
        self.cx.swollen.retain(|&rank| peers[rank].as_mut().is_some_and(|peer| !peer.shrink()));
    }

    /// Whether some peer has unfinished work, or a posted collective is open.
    pub fn is_busy(&self) -> bool {
        !self.cx.busy.is_empty() || self.cx.collectives.unattended > 0
    }

    /// Says whether the service thread will look again within a tick. If not, new work wakes it.
    pub fn set_service_ticks(&mut self, ticks: bool) {
        self.cx.service_ticks = ticks;
    }

    fn tend_neighbours(&mut self) -> bool {
        let Some(near) = &mut self.cx.near else { return false };
        let mut events = Vec::new();
        let again = near.port.tend(&mut events);
        for event in events {
            match event {
                LinkEvent::Up(rank) => {
                    if let Err(error) = self.neighbour_up(rank) {
                        self.lose(rank, error);
                    }
                }
                LinkEvent::Down(rank, error) => self.lose(rank, error),
                LinkEvent::Wake => self.cx.activity += 1,
            }
        }
        again
    }

    fn beat(&mut self) {
        let timeout = self.cx.limits.timeout;
        for index in 0..self.contacted.len() {
            let rank = self.contacted[index];
            let Some((peer, cx)) = self.split(rank) else { continue };
            let Some(far) = peer.link.far() else { continue };
            far.silence += 1;
            far.beats += 1;
            let (silence, granted) = (far.silence, far.is_granted());
            if peer.gone.is_some() {
                // It has said goodbye, and the answer has had time to leave.
                if silence > 2 {
                    self.lose(rank, error!(PeerLeft, "rank {rank} has finalized"));
                }
            } else if silence >= BEATS {
                let how = if granted { "has been silent" } else { "has not answered" };
                let at = cx.far.as_ref().and_then(|network| network.port.describe(rank));
                let at = at.map(|address| format!(" at {address}")).unwrap_or_default();
                let error =
                    error!(PeerLost, "rank {rank}{at} {how} for PHOTON_TIMEOUT ({timeout:?})");
                self.lose(rank, error);
            } else if granted && far.beats.is_multiple_of(4) {
                far.beat();
                peer.push(cx, true);
            }
        }
    }
}
