//! What an engine is made of, and what can be asked of it.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_queue::ArrayQueue;

use super::collectives::Collectives;
use super::completions::Completions;
use super::context::{Allowance, Context};
use super::datagrams::Datagrams;
use super::env::Env;
use super::mail::Mail;
use super::peer::{Peer, Peers};
use super::receives::Receives;
use super::rkeys::{Mapped, RkeyCache};
use super::scheduler::{Flag, Scheduler};
use super::transport::{NetworkSetup, Terms, Transport};
use crate::backend::{Directory, Port};
use crate::counters::Stats;
use crate::host::SharedPort;
use crate::regions::{Accessor, Regions};
use crate::spare::Keeper;
use crate::{Counters, Event, PeerState, RemoteRegion, Result, Route, error};

/// All that an engine is built from.
pub struct Setup {
    /// Its place in the job.
    pub env: Env,
    /// This rank's regions.
    pub regions: Arc<Regions>,
    /// Shared memory, which is used for every rank that it reaches.
    pub shared: Option<Box<dyn SharedPort>>,
    /// The network, for the others.
    pub network: Option<NetworkSetup>,
}

/// Events that threads post to an endpoint: an id and its data.
pub type PostedQueue = ArrayQueue<(u64, [u64; 4])>;

/// A neighbour's region in this process, which stays mapped for as long as this lives.
#[derive(Clone)]
pub struct Mapping(Arc<Mapped>);

impl Mapping {
    /// The region's first byte, and its length.
    pub fn bytes(&self) -> (NonNull<u8>, usize) {
        self.0.mapping().unwrap_or((NonNull::dangling(), 0))
    }

    /// The address of that byte in the owner's process.
    pub fn address(&self) -> u64 {
        self.0.address(0)
    }

    /// Whether its owner still exposes it.
    pub fn is_live(&self) -> bool {
        self.0.is_live()
    }
}

/// One endpoint.
pub struct Engine {
    // First, so that the device lets go before the peers' rings and operations' memory are freed.
    pub(super) cx: Context,
    pub(super) peers: Peers,
    pub(super) collectives: Collectives,
    pub(super) datagrams: Box<Datagrams>,
    /// Lost peers and device events, which any probe takes.
    pub(super) alerts: VecDeque<Event>,
    pub(super) posted: Arc<PostedQueue>,
    /// What is counted for no peer.
    pub(super) stats: Stats,
    /// The scheduler's clock when the idle snapshot was published, for as long as it is.
    pub(super) idle_since: Option<(u64, u32, u32)>,
    pub(super) spares: Keeper,
    /// When spare buffers are looked at next, if there are any.
    pub(super) next_trim: Option<Duration>,
    /// Whether the host keeps a timeline.
    pub(super) is_traced: bool,
}

// SAFETY: its pointers lead into mappings that it owns, and into memory that open operations hold.
unsafe impl Send for Engine {}

impl Engine {
    /// An engine that has yet to be [started](Self::start).
    pub fn new(Setup { env, regions, shared, network }: Setup) -> Result<Self> {
        Ok(Self {
            peers: Peers::new(env.layout.ranks),
            collectives: Collectives::default(),
            datagrams: Box::default(),
            alerts: VecDeque::new(),
            posted: Arc::new(ArrayQueue::new(env.limits.queue_depth)),
            stats: Stats::default(),
            idle_since: None,
            spares: Keeper::new(),
            next_trim: None,
            is_traced: env.host.is_tracing(),
            cx: Context {
                transport: Transport::new(&env, shared, network)?,
                scheduler: Scheduler::new(&env),
                completions: Completions::default(),
                receives: Receives::default(),
                mail: Mail::default(),
                rkeys: RkeyCache::default(),
                regions: Accessor::new(regions, env.index, env.fence),
                env,
                allowance: Allowance::default(),
                arrivals: Box::default(),
            },
        })
    }

    /// What ranks on the network need in order to reach this engine; empty without a network.
    pub fn address(&self) -> Vec<u8> {
        self.cx.transport.net().map(|net| net.address()).unwrap_or_default()
    }

    /// Takes every rank's [`address`](Self::address), if there is a network.
    pub fn start(&mut self, addresses: &Directory) -> Result<()> {
        self.cx.transport.net_mut().map_or(Ok(()), |net| net.start(addresses))
    }

    /// Replaces [`Env::hosts`] and what the network was set up with, before any peer is contacted.
    pub fn settle(&mut self, hosts: Arc<[u32]>, terms: Option<Terms>) {
        self.cx.env.hosts = hosts;
        if let Some((net, terms)) = self.cx.transport.net_mut().zip(terms) {
            net.settle(terms);
        }
    }

    /// The endpoint's index.
    pub fn index(&self) -> usize {
        self.cx.env.index
    }

    /// The network port, for its descriptors.
    pub fn port(&self) -> Option<&dyn Port> {
        self.cx.transport.net().map(|net| net.port())
    }

    /// The queue through which any thread can post events.
    pub fn posted(&self) -> Arc<PostedQueue> {
        self.posted.clone()
    }

    /// Changes what posts may take. At most half of a ledger is kept for ids.
    pub fn allow(&mut self, Allowance { backlog, spare }: Allowance) {
        let spare = spare.min(self.cx.env.layout.ledger_bytes / 2);
        self.cx.allowance = Allowance { backlog, spare };
    }

    /// Lets each byte-string id have one more byte, with which a layer above tells its own from its
    /// caller's. Every rank has to do so before it probes.
    pub fn allow_marked_ids(&mut self) {
        self.cx.env.limits.max_id += 1;
    }

    /// A number that changes whenever the engine gets something done.
    pub fn activity(&self) -> u64 {
        self.cx.scheduler.activity()
    }

    /// Counts as activity, so that sleeping threads look again at what is kept outside the engine.
    pub fn note_activity(&mut self) {
        self.cx.scheduler.note_activity();
    }

    /// The operations, to `peer` or to all, that are open or whose event has not been probed.
    #[inline]
    pub fn outstanding(&self, peer: Option<usize>) -> usize {
        match peer {
            Some(rank) => self.peers.get(rank).map_or(0, |peer| peer.admission.held()),
            None => self.cx.completions.outstanding(),
        }
    }

    /// The traffic with `peer`, or with all.
    pub fn counters(&self, peer: Option<usize>) -> Counters {
        let mut total = Counters::default();
        if peer.is_none() {
            total = self.cx.arrivals.counters;
            total.add(&self.stats.read(Route::Network));
        }
        let ranks = peer.as_ref().map_or(self.contacted(), std::slice::from_ref);
        for Peer { channel, .. } in ranks.iter().filter_map(|&rank| self.peers.get(rank)) {
            total.add(&channel.stats.read(channel.link.route()));
        }
        total
    }

    /// The ranks that have been contacted, by either side.
    pub fn contacted(&self) -> &[usize] {
        self.peers.contacted()
    }

    /// What is known of `rank`.
    pub fn peer_state(&self, rank: usize) -> Result<PeerState> {
        self.cx.env.check_rank(rank)?;
        Ok(self.peers.get(rank).map_or(PeerState::Untouched, Peer::state))
    }

    /// How `rank` is reached.
    pub fn route(&self, rank: usize) -> Result<Route> {
        self.cx.env.check_rank(rank).map(|()| self.cx.transport.route(rank))
    }

    /// The mapping of a region that an operation has just used, if it has one.
    pub fn mapping(&mut self, region: &RemoteRegion) -> Option<Mapping> {
        self.cx.rkeys.get(region.key()).filter(|rkey| rkey.mapping().is_some()).map(Mapping)
    }

    /// Fails once the engine is closed.
    pub fn check_open(&self) -> Result<()> {
        let closed = self.cx.scheduler.is_raised(Flag::Closed);
        if closed { Err(error!(Finalized, "this rank has finalized")) } else { Ok(()) }
    }
}
