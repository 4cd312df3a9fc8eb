//! One endpoint's state machine.
//!
//! An engine is driven through `&mut self`, by the program or, while that is away, by the service
//! thread. A post that can be finished on the spot is (`fast`); any other becomes an operation
//! (`post`) that is taken through its stages by `peer`, `transfer` and `records`. The target's side is
//! `serve` for the control ring and `deliver` for the ledger.

mod collectives;
mod contact;
mod deliver;
mod distant;
mod fast;
mod flushes;
mod keys;
mod letters;
mod link;
mod lone;
mod lookout;
mod op;
mod outcomes;
mod peer;
mod post;
mod probe;
mod progress;
mod records;
mod requests;
mod round_trip;
mod serve;
mod staging;
mod transfer;
mod watch;
mod wishes;

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_queue::ArrayQueue;

pub use self::collectives::Claim;
pub use self::lookout::Lookout;
pub use self::outcomes::Ticket;
pub use self::post::{Part, Told, check_parts};
pub use self::probe::{Completion, Glance, is_for_all};
pub use self::progress::Agenda;
pub use self::wishes::Wish;

use self::collectives::Collectives;
use self::keys::KeyCache;
use self::link::{Neighbourhood, Network};
use self::outcomes::Outcomes;
use self::peer::Peer;
use self::watch::Watchlist;
use crate::backend::{Capabilities, Directory, Port};
use crate::host::{Host, Pages, SharedPort};
use crate::layout::Layout;
use crate::memory::Registrar;
use crate::regions::{Accessor, Regions};
use crate::sync::LightFence;
use crate::{Counters, PeerState, Result, Route, error};

/// The limits that a program can choose.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many operations to one peer may be open or await a local probe.
    pub queue_depth: usize,
    /// The longest byte-string id.
    pub max_id: usize,
    /// The longest message.
    pub max_message: usize,
    /// How long a distant peer may stay silent.
    pub timeout: Duration,
}

/// A network port, and what the whole job may ask of it.
pub struct NetworkSetup {
    /// The port.
    pub port: Box<dyn Port>,
    /// The least that the job's devices offer.
    pub capabilities: Capabilities,
    /// Whether the device, and not a CPU, carries out remote atomics.
    pub device_atomics: bool,
}

/// All that an engine is built from.
pub struct Setup {
    /// This process's rank.
    pub rank: usize,
    /// The endpoint's index.
    pub index: usize,
    /// The job's sizes.
    pub layout: Layout,
    /// The program's limits.
    pub limits: Limits,
    /// The fence on which the job agrees.
    pub fence: LightFence,
    /// The operating system.
    pub host: Arc<dyn Host>,
    /// This rank's regions.
    pub regions: Arc<Regions>,
    /// What memory is registered with.
    pub registrar: Registrar,
    /// Shared memory, which is used for every rank that it reaches.
    pub shared: Option<Box<dyn SharedPort>>,
    /// The network, for the others.
    pub network: Option<NetworkSetup>,
}

/// Events that threads post to an endpoint: an id and its data.
pub type PostedQueue = ArrayQueue<(u64, [u64; 4])>;

/// One endpoint.
pub struct Engine {
    /// By rank. A peer that was never contacted costs one null pointer.
    peers: Box<[Option<Box<Peer>>]>,
    cx: Context,
    watch: Watchlist,
    contacted: Vec<usize>,
    posted: Arc<PostedQueue>,
    sleeps: u64,
    /// Present while the lookout is raised.
    raised_at: Cell<Option<lookout::Mark>>,
    /// The doorbell of a closed engine, which a lookout may still be reading.
    doorbell: Option<Box<dyn Pages>>,
}

// SAFETY: its pointers lead into mappings that it owns, and into memory that open operations hold.
unsafe impl Send for Engine {}

/// What all of an engine's peers share.
struct Context {
    rank: usize,
    index: usize,
    layout: Layout,
    limits: Limits,
    backlog: usize,
    /// The ledger bytes that payloads leave free for ids.
    spare: usize,
    fence: LightFence,
    host: Arc<dyn Host>,
    visitor: Accessor,
    registrar: Registrar,
    keys: KeyCache,
    outcomes: Outcomes,
    collectives: Collectives,
    near: Option<Neighbourhood>,
    far: Option<Network>,
    /// The peers with unfinished work.
    busy: VecDeque<usize>,
    /// The peers to which a post was refused, until they have room again.
    refused: Vec<usize>,
    /// The peers whose queues a burst has enlarged.
    swollen: Vec<usize>,
    /// Probes until the next one does the chores, even if it has an event at hand.
    countdown: u32,
    /// Grows whenever something arrives or moves, so that a caller can tell work from idleness.
    activity: u64,
    /// Whether the service thread will look at this engine within a tick, unasked.
    service_ticks: bool,
    closed: bool,
}

impl Context {
    /// Makes sure that work goes on if the program stays away.
    #[inline]
    fn want_service(&mut self) {
        if !self.service_ticks {
            self.service_ticks = true;
            self.host.wake_progress_thread(self.index);
        }
    }
}

impl Engine {
    /// An engine that has yet to be [started](Self::start).
    pub fn new(setup: Setup) -> Result<Self> {
        let Setup { rank, index, layout, limits, fence, host, regions, registrar, .. } = setup;
        let near = setup.shared.map(|port| Neighbourhood::new(port, &layout, rank, index));
        let far = setup.network.map(|network| Network::new(network, &*host, &registrar, &layout));
        let cx = Context {
            rank,
            index,
            layout,
            limits,
            backlog: 0,
            spare: 0,
            fence,
            host,
            visitor: Accessor::new(regions, index, fence),
            registrar,
            keys: KeyCache::default(),
            outcomes: Outcomes::default(),
            collectives: Collectives::default(),
            near: near.transpose()?,
            far: far.transpose()?,
            busy: VecDeque::new(),
            refused: Vec::new(),
            swollen: Vec::new(),
            countdown: 0,
            activity: 0,
            service_ticks: false,
            closed: false,
        };
        Ok(Self {
            peers: (0..layout.ranks).map(|_| None).collect(),
            cx,
            watch: Watchlist::default(),
            contacted: Vec::new(),
            posted: Arc::new(ArrayQueue::new(limits.queue_depth)),
            sleeps: 0,
            raised_at: Cell::new(None),
            doorbell: None,
        })
    }

    /// What distant ranks need in order to reach this engine; empty without a network.
    pub fn address(&self) -> Vec<u8> {
        self.cx.far.as_ref().map(|far| far.address(self.cx.index)).unwrap_or_default()
    }

    /// Takes every rank's [`address`](Self::address), if there is a network.
    pub fn start(&mut self, addresses: &Directory) -> Result<()> {
        self.cx.far.as_mut().map_or(Ok(()), |far| far.start(addresses))
    }

    /// The network port, for its descriptors.
    pub fn port(&self) -> Option<&dyn Port> {
        self.cx.far.as_ref().map(|far| &*far.port)
    }

    /// The queue through which any thread can post events.
    pub fn posted(&self) -> Arc<PostedQueue> {
        self.posted.clone()
    }

    /// Lets `posts` more posts to each peer wait where they would have been refused.
    pub fn set_backlog(&mut self, posts: usize) {
        self.cx.backlog = posts;
    }

    /// Keeps `bytes` of each ledger for ids: a put that would be packed there goes in two parts.
    pub fn set_spare_room(&mut self, bytes: usize) {
        self.cx.spare = bytes.min(self.cx.layout.ledger_bytes / 2);
    }

    /// A number that changes whenever the engine gets something done.
    #[inline]
    pub fn activity(&self) -> u64 {
        self.cx.activity
    }

    /// Counts as activity, so that sleeping threads look again at what is kept outside the engine.
    pub fn stir(&mut self) {
        self.cx.activity += 1;
    }

    /// The operations, to `peer` or to all, that are open or whose event has not been probed.
    #[inline]
    pub fn outstanding(&self, peer: Option<usize>) -> usize {
        match peer {
            Some(rank) => self.peer(rank).map_or(0, |peer| peer.held),
            None => self.cx.outcomes.outstanding(),
        }
    }

    /// The traffic with `peer`, or with all.
    pub fn counters(&self, peer: Option<usize>) -> Counters {
        if let Some(rank) = peer {
            return self.peer(rank).map(Peer::counters).unwrap_or_default();
        }
        let mut total = Counters { sleeps: self.sleeps, ..Counters::default() };
        self.contacted.iter().for_each(|&rank| total.add(&self.counters(Some(rank))));
        total
    }

    /// The ranks that have been contacted, by either side.
    pub fn contacted(&self) -> &[usize] {
        &self.contacted
    }

    /// What is known of `rank`.
    pub fn peer_state(&self, rank: usize) -> Result<PeerState> {
        self.check_rank(rank)?;
        Ok(self.peer(rank).map_or(PeerState::Untouched, Peer::state))
    }

    /// How `rank` is reached.
    pub fn route(&self, rank: usize) -> Result<Route> {
        self.check_rank(rank)?;
        let near = self.cx.near.as_ref().is_some_and(|near| near.port.reaches(rank));
        Ok(if near { Route::SharedMemory } else { Route::Network })
    }

    /// Fails once the engine is closed.
    #[inline]
    pub fn check_open(&self) -> Result<()> {
        if self.cx.closed { Err(error!(Finalized, "this rank has finalized")) } else { Ok(()) }
    }

    #[inline]
    fn check_rank(&self, rank: usize) -> Result<()> {
        let size = self.peers.len();
        if rank < size {
            return Ok(());
        }
        // A negative rank from C reads better as what it was.
        let rank = rank as isize;
        Err(error!(
            InvalidArgument,
            "there is no rank {rank}: the job's ranks are 0 to {}",
            size - 1
        ))
    }

    #[inline(always)]
    fn peer(&self, rank: usize) -> Option<&Peer> {
        self.peers.get(rank)?.as_deref()
    }

    /// A contacted peer, beside the context that its methods need.
    #[inline(always)]
    fn split(&mut self, rank: usize) -> Option<(&mut Peer, &mut Context)> {
        Some((self.peers.get_mut(rank)?.as_deref_mut()?, &mut self.cx))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // The device must let go before the peers' windows and the operations' memory are freed.
        self.cx.far = None;
    }
}
