//! The work that every probe, every blocking call and the service thread do, whatever they wait for.

use std::time::Duration;

use super::Engine;
use crate::backend::Immediate;
use crate::error;
use crate::host::LinkEvent;

/// How many busy peers one call advances, and how many status blocks it looks at.
pub const PEERS_PER_CALL: usize = 32;
/// Calls between looks at the clock, and between sweeps of the hot peers.
const NUDGE_EVERY: u32 = 16;
const SWEEP_EVERY: u32 = 1 << 14;
/// The timeout is cut into beats. A sign of life leaves on every fourth, and a peer is lost after
/// 15 without one. Counting beats, and not time, forgives peers for this process's own pauses.
const BEATS: u32 = 16;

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

    pub(super) fn advance_busy(&mut self, nudge: bool) {
        if self.cx.far.as_ref().is_some_and(|network| !network.choked.is_empty()) {
            self.unchoke();
        }
        let now = (nudge && self.cx.near.is_some()).then(|| self.cx.host.now());
        for _ in 0..self.cx.busy.len().min(PEERS_PER_CALL) {
            let Some(rank) = self.cx.busy.pop_front() else { return };
            let Some(peer) = self.peers[rank].as_deref_mut() else { continue };
            if peer.only_awaits_network() {
                self.cx.busy.push_back(rank);
                continue;
            }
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

    /// The service thread's own work: connections, departures, device events and signs of life.
    pub fn tend(&mut self) -> Agenda {
        let mut tending = self.tend_neighbours();
        let now = self.cx.host.now();
        if let Some(network) = &mut self.cx.far {
            tending |= network.port.slow_progress(&mut network.events);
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
        let again = near.port.slow_progress(&mut events);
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
