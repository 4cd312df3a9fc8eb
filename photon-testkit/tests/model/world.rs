//! Real engines in one thread, with a stepped clock, simulated sockets and the simulated network.
//!
//! Shared memory is really mapped, so a pointer into a mapping that has gone faults.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use photon_backend_shm::{Arena, Mapping};
use photon_core::backend::{Access, Atomics, Backend, Capabilities, Directory, Refusal};
use photon_core::engine::{
    self, Engine, Env, Limits, Lock, Mode, NetworkSetup, Post, Setup, Status, Terms, What,
};
use photon_core::host::{Host, LinkEvent, Pages, Scope, SharedPort};
use photon_core::layout::Layout;
use photon_core::memory::{Memory, Registrar, Span};
use photon_core::regions::{self, Regions, TABLE_BYTES};
use photon_core::sync::LightFence;
use photon_core::{Error, Notify, RemoteRegion, Result, error};

use photon_testkit::sim::{Datagrams, Faults, Network};

/// What a job is built from.
#[derive(Clone, Debug)]
pub struct Shape {
    pub ranks: usize,
    /// How many consecutive ranks share memory. With 0 the network carries even a rank's own traffic.
    pub per_host: usize,
    pub capabilities: Capabilities,
    pub ledger_bytes: usize,
    /// Whether the kernel reads a neighbour's own memory.
    pub ptrace: bool,
    pub limits: Limits,
}

impl Shape {
    pub fn are_neighbours(&self, a: usize, b: usize) -> bool {
        self.per_host > 0 && a / self.per_host == b / self.per_host
    }

    pub fn has_network(&self) -> bool {
        self.per_host < self.ranks
    }

    pub fn layout(&self) -> Layout {
        Layout { ranks: self.ranks, endpoints: 1, ledger_bytes: self.ledger_bytes }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One rank's operating system.
#[derive(Default)]
pub struct Machine {
    nanoseconds: Arc<AtomicU64>,
    /// Whether the progress thread has been woken.
    pub called: AtomicBool,
    /// Whether a neighbour has woken the program.
    pub rung: AtomicBool,
    /// The address and the length of all that the engine has allocated.
    allocations: Mutex<Vec<(usize, usize)>>,
    listener: Mutex<Listener>,
}

#[derive(Default)]
struct Listener {
    news: Vec<(usize, News)>,
    linked: BTreeSet<usize>,
    closed: bool,
    /// Up to three messages.
    datagrams: VecDeque<Vec<u8>>,
    is_polled: bool,
}

enum News {
    Connect,
    Answer,
    HangUp,
}

impl Machine {
    fn has_unpolled_datagrams(&self) -> bool {
        let listener = lock(&self.listener);
        !listener.is_polled && !listener.datagrams.is_empty()
    }

    fn tell(&self, from: usize, news: News) {
        lock(&self.listener).news.push((from, news));
        self.called.store(true, Relaxed);
    }

    /// The address of the first slab of ring areas.
    pub fn first_ring_area(&self, layout: &Layout) -> Option<usize> {
        let wanted = 2 * layout.rings_bytes().next_multiple_of(128);
        lock(&self.allocations).iter().find(|found| found.1 % wanted == 0).map(|found| found.0)
    }
}

impl Host for Machine {
    fn now(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.load(Relaxed))
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Pages>> {
        let pages = Mapping::private(len)?;
        lock(&self.allocations).push((pages.start().as_ptr() as usize, len));
        Ok(Box::new(pages))
    }

    fn heavy_fence(&self, _: Scope) {}

    fn yield_now(&self) {
        panic!("the only thread waits for another");
    }

    fn wake_progress_thread(&self, _: usize) {
        self.called.store(true, Relaxed);
    }
}

struct Sockets {
    rank: usize,
    shape: Shape,
    machines: Vec<Arc<Machine>>,
    arenas: Vec<Arc<Arena>>,
}

fn hung_up(peer: usize) -> Error {
    error!(PeerLost, "rank {peer} has closed its socket")
}

impl SharedPort for Sockets {
    fn reaches(&self, peer: usize) -> bool {
        self.shape.are_neighbours(self.rank, peer)
    }

    fn connect(&mut self, peer: usize) -> Result<()> {
        if lock(&self.machines[peer].listener).closed {
            return Err(hung_up(peer));
        }
        lock(&self.machines[self.rank].listener).linked.insert(peer);
        lock(&self.machines[peer].listener).linked.insert(self.rank);
        self.machines[peer].tell(self.rank, News::Connect);
        Ok(())
    }

    fn disconnect(&mut self, peer: usize) {
        if lock(&self.machines[self.rank].listener).linked.remove(&peer) {
            self.machines[peer].tell(self.rank, News::HangUp);
        }
    }

    fn map(&self, rank: usize, offset: u64, len: usize) -> Result<Box<dyn Pages>> {
        Ok(Box::new(self.arenas[rank].map(offset, len)?))
    }

    fn allocate(&self, len: usize) -> Result<(Box<dyn Pages>, u64)> {
        self.arenas[self.rank].allocate(len)
    }

    fn may_copy(&self, _: usize) -> bool {
        self.shape.ptrace
    }

    unsafe fn read(&mut self, peer: usize, address: u64, to: *mut u8, len: usize) -> bool {
        let reads = self.shape.ptrace && !lock(&self.machines[peer].listener).closed;
        if reads {
            // SAFETY: the caller's, and a test keeps a region's memory for as long as its job.
            unsafe { to.copy_from(address as *const u8, len) };
        }
        reads
    }

    fn wake(&mut self, peer: usize) {
        self.machines[peer].rung.store(true, Relaxed);
    }

    fn wake_progress_thread(&mut self, peer: usize) {
        self.machines[peer].called.store(true, Relaxed);
    }

    fn send_datagrams(&mut self, peer: usize, bytes: &[u8]) -> Result<(), Refusal> {
        let mut listener = lock(&self.machines[peer].listener);
        if listener.closed {
            return Err(Refusal::Failed(hung_up(peer)));
        } else if listener.datagrams.len() == 3 {
            return Err(Refusal::Again);
        }
        assert_ne!(u64::from_ne_bytes(*bytes.first_chunk().unwrap()) >> 16, 7, "it names the job");
        listener.datagrams.push_back(bytes.to_vec());
        self.machines[peer].called.fetch_or(!listener.is_polled, Relaxed);
        Ok(())
    }

    fn receive_datagrams(&mut self, room: &mut [u8]) -> Option<usize> {
        let bytes = lock(&self.machines[self.rank].listener).datagrams.pop_front()?;
        room[..bytes.len()].copy_from_slice(&bytes);
        Some(bytes.len())
    }

    fn set_polled(&mut self, polled: bool) {
        let machine = &self.machines[self.rank];
        lock(&machine.listener).is_polled = polled;
        machine.called.fetch_or(machine.has_unpolled_datagrams(), Relaxed);
    }

    fn slow_progress(&mut self, events: &mut Vec<LinkEvent>) -> bool {
        events.extend(
            self.machines[self.rank].has_unpolled_datagrams().then_some(LinkEvent::Datagrams),
        );
        let news = std::mem::take(&mut lock(&self.machines[self.rank].listener).news);
        for (peer, news) in news {
            if matches!(news, News::Connect) {
                self.machines[peer].tell(self.rank, News::Answer);
            }
            events.push(match news {
                News::Connect | News::Answer => LinkEvent::Up(peer),
                News::HangUp => LinkEvent::Down(peer, hung_up(peer)),
            });
        }
        false
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        let mut listener = lock(&self.machines[self.rank].listener);
        listener.closed = true;
        let linked = listener.linked.clone();
        drop(listener);
        linked.into_iter().for_each(|peer| self.disconnect(peer));
    }
}

/// All of one rank but its engine.
pub struct Node {
    pub machine: Arc<Machine>,
    pub regions: Arc<Regions>,
    pub arena: Option<Arc<Arena>>,
    registrar: Registrar,
}

/// The ranks of a job, and what is between them.
pub struct World {
    pub network: Network,
    pub nodes: Vec<Node>,
}

impl World {
    /// Starts a job on a network without faults, and returns it with its engines.
    pub fn start(shape: Shape, seed: u64) -> (Self, Vec<Engine>) {
        Self::start_with(shape, seed, Datagrams::default())
    }

    /// The same on devices that have such `datagrams`.
    pub fn start_with(shape: Shape, seed: u64, datagrams: Datagrams) -> (Self, Vec<Engine>) {
        let (layout, capabilities) = (shape.layout(), shape.capabilities);
        let faults = Faults { descriptors: false, ..Faults::NONE };
        let network =
            Network::new(shape.ranks, capabilities, faults, seed).with_datagrams(datagrams);
        let clock = Arc::new(AtomicU64::new(0));
        let machine = |_| Arc::new(Machine { nanoseconds: clock.clone(), ..Machine::default() });
        let machines: Vec<_> = (0..shape.ranks).map(machine).collect();
        let sharing = if shape.per_host > 0 { shape.ranks } else { 0 };
        let arenas: Vec<_> = (0..sharing).map(|_| Arena::new(layout.regions()).unwrap()).collect();
        let device_atomics = match capabilities.atomics {
            Atomics::None => false,
            Atomics::Device => shape.per_host == 0,
            Atomics::Coherent => true,
        };
        let hosts: Arc<[u32]> =
            (0..sharing).map(|rank| (rank - rank % shape.per_host) as u32).collect();
        let (mut nodes, mut engines) = (Vec::new(), Vec::new());
        for (rank, machine) in machines.iter().enumerate() {
            let (arena, identity) = (arenas.get(rank).cloned(), regions::identity(7, rank));
            let table = match &arena {
                Some(arena) => arena.map(0, TABLE_BYTES),
                None => Mapping::private(TABLE_BYTES),
            };
            // SAFETY: the pages are new, and of that size.
            let regions = Arc::new(unsafe {
                Regions::new(Box::new(table.unwrap()), identity, 1, machine.clone())
            });
            let backend: Option<Arc<dyn Backend>> =
                shape.has_network().then(|| network.backend(rank).into());
            let port = backend.as_ref().map(|backend| backend.open_port(0).unwrap());
            let registrar = Registrar { backend, identity };
            let sockets = || {
                let (shape, machines, arenas) = (shape.clone(), machines.clone(), arenas.clone());
                Box::new(Sockets { rank, shape, machines, arenas }) as Box<dyn SharedPort>
            };
            let (limits, fence) = (shape.limits, LightFence { asymmetric: seed.is_multiple_of(2) });
            let host = machine.clone();
            let setup = Setup {
                env: Env {
                    rank,
                    index: 0,
                    layout,
                    hosts: hosts.clone(),
                    limits,
                    fence,
                    host,
                    registrar: registrar.clone(),
                },
                regions: regions.clone(),
                shared: arena.is_some().then(sockets),
                network: port.map(|port| NetworkSetup { port, capabilities, device_atomics }),
            };
            engines.push(Engine::new(setup).unwrap());
            nodes.push(Node { machine: machine.clone(), regions, arena, registrar });
        }
        let addresses: Directory = engines.iter().map(|engine| engine.address().into()).collect();
        engines.iter_mut().for_each(|engine| engine.start(&addresses).unwrap());
        let terms = Terms { capabilities, device_atomics, datagrams: datagrams.support };
        engines.iter_mut().for_each(|engine| engine.settle(hosts.clone(), Some(terms)));
        (Self { network, nodes }, engines)
    }

    pub fn pass(&self, time: Duration) {
        self.nodes[0].machine.nanoseconds.fetch_add(time.as_nanos() as u64, Relaxed);
    }
}

/// An engine's lock, and whether the one thread has its bias.
struct Locked<'a>(RefCell<&'a mut Engine>, bool);

impl Lock for Locked<'_> {
    fn as_owner<T>(&self, _: bool, work: impl FnOnce(&mut Engine) -> Option<T>) -> Option<T> {
        self.1.then(|| self.with(work))?
    }

    fn with<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        work(&mut self.0.borrow_mut())
    }
}

/// Hands a post to the one entry that every form of the public API uses.
///
/// # Safety
/// As for [`engine::post`].
pub unsafe fn start(engine: &mut Engine, post: Post<'_>, biased: bool) -> Result<Status> {
    // SAFETY: the caller's.
    unsafe { engine::post(&Locked(engine.into(), biased), post, |status| status) }
}

/// Posts an operation that ends in events.
pub fn post(engine: &mut Engine, peer: usize, what: What<'_>, notify: Notify<'_>) -> Result<()> {
    // SAFETY: the tests get only into memory of their own, and nothing blocks.
    unsafe { start(engine, Post { peer, what, mode: Mode::Posted(notify) }, true) }.map(drop)
}

/// Bytes between a region that is not mapped and the ends of its pages.
const MARGIN: usize = 72;

impl Node {
    /// Exposes `len` zeros: `mapped` by neighbours, or else as the caller's own memory.
    pub fn expose(&self, len: usize, mapped: bool) -> Exposed {
        let (pages, offset, margin) = match self.arena.as_ref().filter(|_| mapped) {
            Some(arena) => {
                let (pages, offset) = arena.allocate(len + MARGIN).unwrap();
                (pages, Some(offset), 0)
            }
            None => (self.machine.allocate(len + 2 * MARGIN).unwrap(), None, MARGIN),
        };
        // SAFETY: the pages are the owner, and `Exposed` releases the region before they go.
        unsafe {
            let start = pages.start().add(margin);
            let memory = self.registrar.register(start, len, Access::Remote, Box::new(pages));
            let memory = Arc::new(memory.unwrap().in_arena(offset));
            let remote = self.regions.expose(&memory).unwrap();
            Exposed { memory, remote, margin, regions: Some(self.regions.clone()) }
        }
    }

    /// Registers `bytes` for this rank's side of a transfer.
    pub fn register(&self, mut bytes: Vec<u8>) -> Result<Local> {
        let (start, len) = (NonNull::from(&mut bytes[..]).cast(), bytes.len());
        // SAFETY: the vector is the owner.
        let memory = unsafe { self.registrar.register(start, len, Access::Local, Box::new(bytes)) };
        Ok(Local::Registered(Arc::new(memory?)))
    }
}

/// A region.
pub struct Exposed {
    memory: Arc<Memory>,
    pub remote: RemoteRegion,
    margin: usize,
    /// Until it is released.
    regions: Option<Arc<Regions>>,
}

impl Exposed {
    pub fn bytes(&mut self, range: Range<usize>) -> &mut [u8] {
        let (start, len) = (self.memory.start().as_ptr(), self.memory.size());
        // SAFETY: the bytes are the region's, and the one thread runs no engine meanwhile.
        unsafe { &mut std::slice::from_raw_parts_mut(start, len)[range] }
    }

    /// Whether the bytes on both sides of it are still zero.
    pub fn has_clean_margins(&self) -> bool {
        let start = self.memory.start().as_ptr();
        // SAFETY: `expose` allocated them.
        let margins = unsafe {
            [(start.sub(self.margin), self.margin), (start.add(self.memory.size()), MARGIN)]
                .map(|(start, len)| std::slice::from_raw_parts(start, len))
        };
        margins.iter().all(|margin| margin.iter().all(|&byte| byte == 0))
    }

    /// Withdraws its key, and keeps its memory.
    pub fn release(&mut self) {
        self.regions.take().inspect(|regions| _ = regions.release(&self.remote));
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        self.release();
    }
}

/// The initiator's side of a transfer.
pub enum Local {
    Plain(Vec<u8>),
    Registered(Arc<Memory>),
}

impl Local {
    pub fn span(&mut self) -> Span<'_> {
        match self {
            Self::Plain(bytes) => Span::of_mut_slice(bytes),
            Self::Registered(memory) => Span::of_memory(memory),
        }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        let span = self.span();
        // SAFETY: the bytes are this one's, and the one thread runs no engine meanwhile.
        unsafe { std::slice::from_raw_parts_mut(span.start(), span.size()) }
    }

    /// Whether an operation holds it.
    pub fn is_held(&self) -> bool {
        matches!(self, Self::Registered(memory) if Arc::strong_count(memory) > 1)
    }
}
