//! Ranks, ports and the links between them. One lock guards it all.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use photon_core::backend::{Capabilities, PortEvent};
use photon_core::{Error, error};

use super::datagrams::Switch;
use super::flight::Flight;
use super::memory::Areas;
use super::{Counts, Faults};

/// A rank, and the index of one of its ports.
pub(super) type End = (usize, usize);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Health {
    #[default]
    Good,
    Silent,
    Dead,
}

#[derive(Default)]
pub(super) struct Node {
    pub health: Health,
    pub counts: Counts,
    pub ports: Vec<Queues>,
    /// How many atomics the device has applied to this rank's memory.
    pub atomics_applied: u64,
}

/// The part of a port that its peers reach.
#[derive(Default)]
pub(super) struct Queues {
    pub events: VecDeque<PortEvent>,
    /// The links from and to this port that may have work.
    pub active: Vec<usize>,
    /// This port's own operations under way.
    pub held: usize,
    pub closed: bool,
    /// Set whenever `events` or `active` is not empty, so that an idle poll takes no lock.
    pub attention: Arc<AtomicBool>,
    /// The descriptor to signal, while the port is armed.
    pub armed: Option<Arc<OwnedFd>>,
}

impl Queues {
    pub fn wake(&mut self) {
        // Relaxed: only a hint to take the lock.
        self.attention.store(true, Relaxed);
        if let Some(descriptor) = self.armed.take() {
            let _ = rustix::io::write(&descriptor, &1u64.to_ne_bytes());
        }
    }

    pub fn push(&mut self, event: PortEvent) {
        self.events.push_back(event);
        self.wake();
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Connecting,
    Up,
    Broken,
}

/// One direction of a connection.
pub(super) struct Link {
    pub from: End,
    pub to: End,
    pub phase: Phase,
    /// How often either end has polled it.
    pub clock: u64,
    /// In posting order.
    pub flights: Vec<Flight>,
    /// The write that `Damage::Replay` sends next.
    pub echo: Option<Flight>,
    /// Whether it is in [`Queues::active`] of the initiator, and of the target.
    listed: [bool; 2],
}

pub(super) struct State {
    pub capabilities: Capabilities,
    pub faults: Faults,
    pub random: fastrand::Rng,
    pub nodes: Vec<Node>,
    pub links: Vec<Link>,
    /// From a port and its peer's rank to an index into `links`.
    pub routes: BTreeMap<(End, usize), usize>,
    pub areas: Areas,
    pub switch: Switch,
    /// How many writes [`Faults::tamper`] has considered.
    pub eligible: u64,
    pub violations: Vec<String>,
}

pub(super) fn lost(peer: usize) -> Error {
    error!(PeerLost, "the simulated connection to rank {peer} is broken").with_peer(peer)
}

impl State {
    pub fn new(ranks: usize, capabilities: Capabilities, faults: Faults, seed: u64) -> Self {
        Self {
            capabilities,
            faults,
            random: fastrand::Rng::with_seed(seed),
            nodes: (0..ranks).map(|_| Node::default()).collect(),
            links: Vec::new(),
            routes: BTreeMap::new(),
            areas: Areas::default(),
            switch: Switch::default(),
            eligible: 0,
            violations: Vec::new(),
        }
    }

    pub fn queues(&mut self, (rank, index): End) -> &mut Queues {
        &mut self.nodes[rank].ports[index]
    }

    pub fn note(&mut self, rank: usize, breach: &str) {
        self.violations.push(format!("rank {rank}: {breach}"));
    }

    #[track_caller]
    pub fn require(&mut self, rank: usize, kept: bool, breach: &str) {
        if !kept {
            self.note(rank, breach);
            panic!("rank {rank} broke the backend contract: {breach}");
        }
    }

    /// Whether an end of the link is in this health.
    fn touches(&self, link: usize, health: Health) -> bool {
        let Link { from, to, .. } = self.links[link];
        self.nodes[from.0].health == health || self.nodes[to.0].health == health
    }

    pub fn set_health(&mut self, rank: usize, health: Health) {
        self.nodes[rank].health = health;
        for link in 0..self.links.len() {
            if self.touches(link, Health::Dead) {
                self.sever(link, true);
            }
        }
    }

    pub fn connect(&mut self, from: End, peer: usize) {
        let link = self.links.len();
        let known = self.nodes.get(peer).is_some_and(|node| from.1 < node.ports.len());
        self.require(from.0, known, "connect names a rank without that port");
        let first = self.routes.insert((from, peer), link).is_none();
        self.require(from.0, first, "connect is called twice for one peer");
        self.nodes[from.0].counts.connections += 1;
        let phase = if self.faults.delay == 0 { Phase::Up } else { Phase::Connecting };
        let (to, flights) = ((peer, from.1), Vec::new());
        self.links.push(Link {
            from,
            to,
            phase,
            clock: 0,
            flights,
            echo: None,
            listed: [false; 2],
        });
        self.activate(link);
    }

    /// Has both ends look at the link.
    pub fn activate(&mut self, link: usize) {
        for (side, end) in [self.links[link].from, self.links[link].to].into_iter().enumerate() {
            if !std::mem::replace(&mut self.links[link].listed[side], true) {
                self.queues(end).active.push(link * 2 + side);
            }
            self.queues(end).wake();
        }
    }

    /// Breaks the link, and fails what is on it. `tell` also reports the peer as lost.
    pub fn sever(&mut self, link: usize, tell: bool) {
        let Link { from, to, phase, .. } = self.links[link];
        self.links[link].phase = Phase::Broken;
        if tell && phase != Phase::Broken {
            self.queues(from).push(PortEvent::Lost(to.0, lost(to.0)));
        }
        for flight in std::mem::take(&mut self.links[link].flights) {
            self.queues(from).held -= 1;
            if let Some(token) = flight.token {
                self.queues(from).push(PortEvent::Done(token, Err(lost(to.0))));
            }
        }
    }

    /// Advances every link of the port by one poll.
    pub fn poll(&mut self, end: End) {
        let mut active = std::mem::take(&mut self.queues(end).active);
        self.random.shuffle(&mut active);
        active.retain(|&entry| {
            let (link, side) = (entry / 2, entry % 2);
            let busy = self.poll_link(link, side == 1);
            self.links[link].listed[side] = busy;
            busy
        });
        self.queues(end).active = active;
    }

    /// Returns whether this end has more to do on the link.
    fn poll_link(&mut self, link: usize, as_target: bool) -> bool {
        let Link { from, to, phase, .. } = self.links[link];
        if self.touches(link, Health::Silent) {
            return false;
        }
        let wanted = phase == Phase::Connecting || !self.links[link].flights.is_empty();
        if self.touches(link, Health::Dead) || (wanted && self.queues(to).closed) {
            self.sever(link, true);
        } else if phase == Phase::Connecting && as_target {
            self.links[link].phase = Phase::Up;
            self.queues(from).wake();
        } else {
            self.advance(link);
        }
        !self.links[link].flights.is_empty()
    }

    /// Lets the port's operations end, then cuts it off.
    pub fn close(&mut self, end: End) {
        let own: Vec<_> = self.routes.range((end, 0)..=(end, usize::MAX)).map(|r| *r.1).collect();
        for link in own {
            while self.poll_link(link, false) {}
            self.sever(link, false);
        }
        let queues = self.queues(end);
        (queues.closed, queues.armed) = (true, None);
        self.poll(end);
        self.queues(end).events = VecDeque::new();
    }
}
