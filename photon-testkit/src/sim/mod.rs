//! A seeded, simulated network for ranks that live in one process.
//!
//! It takes every liberty that its [`Capabilities`] leave to a device: it refuses posts, reads a
//! source late, places a write in fragments and out of address order, and reorders whatever is not
//! promised to be ordered. Only an aligned 64-bit word is never torn. A post that breaks the
//! contract of [`photon_core::backend`] panics; a breach that shows later is kept for
//! [`Network::violations`].
//!
//! Nothing runs by itself. An operation advances when either of its ends is polled, so one thread
//! can step all ranks, and the same seed then gives the same run.

mod datagrams;
mod flight;
mod memory;
mod port;
mod state;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, MutexGuard};

use photon_core::Result;
use photon_core::backend::{Atomics, Backend, Capabilities, Immediate, PortEvent};
use photon_sys::backend::Context;

pub use self::datagrams::Datagrams;
use self::state::{Health, State};

/// A device that can do everything: the base from which tests take abilities away.
pub const CAPABLE: Capabilities = Capabilities {
    immediate: Immediate::Bits64,
    inline: 64,
    max_transfer: 1 << 30,
    ordered_writes: true,
    ordered_payload: usize::MAX,
    fragile_keys: false,
    read_alignment: 1,
    atomics: Atomics::Coherent,
    costly_posts: false,
};

/// How badly the network behaves. The default is as awkward as a healthy device may be.
#[derive(Clone, Copy, Debug)]
pub struct Faults {
    /// The most polls that one step of an operation waits. With 0, connections are up at once,
    /// and operations end whole and in order at the next poll.
    pub delay: u32,
    /// One post in this many, at random, is refused with `Again`; 0 for none.
    pub again_one_in: u32,
    /// How many operations a connection holds before it refuses with `Again`. A port holds four
    /// times as many.
    pub depth: usize,
    /// Every so-manieth post of a rank is refused with `Failed`; 0 for none.
    pub fail_post_every: u64,
    /// Every so-manieth registration of a rank fails; 0 for none.
    pub fail_registration_every: u64,
    /// What is done to writes behind the protocol's back.
    pub tamper: Option<Tamper>,
    /// Whether ports have a descriptor to sleep on. It is made when it is first asked for.
    pub descriptors: bool,
}

impl Faults {
    /// A prompt network that refuses nothing.
    pub const NONE: Self = Self {
        delay: 0,
        again_one_in: 0,
        depth: usize::MAX,
        fail_post_every: 0,
        fail_registration_every: 0,
        tamper: None,
        descriptors: true,
    };
}

impl Default for Faults {
    fn default() -> Self {
        Self { delay: 4, again_one_in: 16, depth: 64, ..Self::NONE }
    }
}

/// Damage to some writes, which are still reported as a success.
#[derive(Clone, Copy, Debug)]
pub struct Tamper {
    /// What happens to them.
    pub damage: Damage,
    /// Shorter writes are spared, and not counted.
    pub min_len: usize,
    /// Every so-manieth write in the network is hit.
    pub every: u64,
}

/// What a [`Tamper`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// The middle byte is inverted.
    Corrupt,
    /// Neither the bytes nor the immediate arrive.
    Drop,
    /// The write arrives again, just before the next one on its link that is hit. Every atomic,
    /// whatever `min_len` and `every` say, is applied twice.
    Replay,
}

/// What one rank has asked of its device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Accepted writes.
    pub writes: u64,
    /// Accepted reads.
    pub reads: u64,
    /// Accepted atomics.
    pub atomics: u64,
    /// The bytes of all three.
    pub bytes: u64,
    /// Posts refused with `Again`.
    pub again: u64,
    /// Posts refused through [`Faults::fail_post_every`].
    pub failed: u64,
    /// Writes hit by [`Faults::tamper`].
    pub tampered: u64,
    /// Calls of `connect`.
    pub connections: u64,
    /// Calls of `register`.
    pub registrations: u64,
    /// The bytes that are registered now.
    pub registered_bytes: u64,
}

impl Counts {
    /// Accepted posts of every kind.
    pub fn posts(&self) -> u64 {
        self.writes + self.reads + self.atomics
    }
}

/// The network of one job. Clones share it.
#[derive(Clone)]
pub struct Network {
    state: Arc<Mutex<State>>,
    /// The networks of the ranks' further cards. All but [`Network::violations`] is about the first.
    further: Vec<Network>,
}

impl Network {
    /// A network of `ranks` devices.
    pub fn new(ranks: usize, capabilities: Capabilities, faults: Faults, seed: u64) -> Self {
        assert!(capabilities.max_transfer >= 64 && capabilities.read_alignment.is_power_of_two());
        let state = Arc::new(Mutex::new(State::new(ranks, capabilities, faults, seed)));
        Self { state, further: Vec::new() }
    }

    /// Gives each rank so many cards in all, each on a network like this one.
    #[must_use]
    pub fn with_cards(mut self, cards: usize) -> Self {
        let like = |state: &mut State| {
            Self::new(state.nodes.len(), state.capabilities, state.faults, state.random.u64(..))
        };
        self.further = (1..cards).map(|_| like(&mut self.lock())).collect();
        self
    }

    /// All cards of a rank. Each endpoint's list starts one further on.
    pub fn open(&self, context: &Context) -> Result<Box<dyn Backend>> {
        let all: Vec<_> = [self].into_iter().chain(&self.further).collect();
        let list = |first| (first..first + all.len()).map(|card| card % all.len()).collect();
        let lists: Vec<Vec<_>> = (0..context.endpoints).map(list).collect();
        photon::internal::open_rails(
            context,
            &lists,
            |&card, _| Ok(all[card].backend(context.rank)),
        )
    }

    /// Gives its devices datagrams.
    #[must_use]
    pub fn with_datagrams(self, offer: Datagrams) -> Self {
        self.lock().switch.offer = offer;
        self
    }

    /// How many copies of datagrams it has lost on purpose.
    pub fn lost_datagrams(&self) -> u64 {
        self.lock().switch.lost
    }

    /// Gives the first port of `rank` a datagram that no rank has sent.
    pub fn forge_datagram(&self, rank: usize, bytes: &[u8]) {
        self.lock().queues((rank, 0)).push(PortEvent::Datagram(bytes.to_vec()));
    }

    /// The device of `rank`.
    pub fn backend(&self, rank: usize) -> Box<dyn Backend> {
        assert!(rank < self.lock().nodes.len(), "the network has no rank {rank}");
        Box::new(port::Device { network: self.clone(), rank })
    }

    /// Changes the faults from now on, for instance once init is over.
    pub fn set_faults(&self, faults: Faults) {
        self.lock().faults = faults;
    }

    /// Breaks every connection from and to `rank`, present and future. Both ends are told.
    pub fn kill(&self, rank: usize) {
        self.lock().set_health(rank, Health::Dead);
    }

    /// Stops all traffic from and to `rank`, and tells nobody.
    pub fn black_hole(&self, rank: usize) {
        self.lock().set_health(rank, Health::Silent);
    }

    /// Gives the first port of `rank` an immediate that no write has carried.
    pub fn forge_immediate(&self, rank: usize, immediate: u64) {
        self.lock().queues((rank, 0)).push(PortEvent::Immediate(immediate));
    }

    /// What `rank` has done so far.
    pub fn counts(&self, rank: usize) -> Counts {
        self.lock().nodes[rank].counts
    }

    /// How many operations are under way.
    pub fn in_flight(&self) -> usize {
        self.lock().links.iter().map(|link| link.flights.len()).sum()
    }

    /// The breaches of the contract so far, on whichever thread.
    pub fn violations(&self) -> Vec<String> {
        let own = self.lock().violations.clone();
        own.into_iter().chain(self.further.iter().flat_map(Self::violations)).collect()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        photon_sys::lock(&self.state)
    }
}
