//! A process's part in a job, from init to finalize.

use std::fmt;
use std::io::Write;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use photon_backend_shm::Arena;
use photon_core::backend::Attribute;
use photon_core::backend::datagram::{self, DatagramSupport};
use photon_core::memory::Registrar;
use photon_core::regions::Regions;
use photon_core::{Filter, RemoteRegion, Result, error, make};
use photon_proxy::Hosting;
use photon_sys::clock::Moment;
use photon_sys::{ForkGuard, lock};

use crate::blocked::{Blocked, Call};
use crate::config::Resolved;
use crate::endpoint_state::EndpointState;
use crate::progress_thread::ProgressThread;
use crate::system::System;
use crate::{Bootstrap, Buffer, Config, Endpoint, Pod, Region, init};

/// How long finalize waits for a peer before it first checks that the peer is still there.
const FIRST_HEARTBEAT: Duration = Duration::from_millis(20);

/// What memory is made from. Regions hold it, and may outlive the job.
pub struct Space {
    pub regions: Arc<Regions>,
    pub registrar: Registrar,
    pub arena: Option<Arc<Arena>>,
    pub system: Arc<System>,
    /// What all ranks' devices offer, once a job with a network has started.
    pub datagrams: Option<DatagramSupport>,
    /// The process that made it. In a forked child everything is left as it is.
    pub process: ForkGuard,
}

impl Space {
    pub fn backend_name(&self) -> &'static str {
        self.registrar.backend.as_ref().map_or("shm", |backend| backend.name())
    }

    pub fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }

    /// Fails in a forked child, which shares the rank's region table and its line to the launcher.
    pub fn check_not_inherited(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(error!(
                Finalized,
                "a forked child is no rank: only its parent can do this"
            ));
        }
        Ok(())
    }
}

pub struct Job {
    rank: usize,
    size: usize,
    resolved: Resolved,
    pub space: Arc<Space>,
    states: Vec<Arc<EndpointState>>,
    pub bootstrap_name: &'static str,
    bootstrap: Mutex<Option<Box<dyn photon_bootstrap::Bootstrap>>>,
    /// Taken by finalize.
    progress_thread: Mutex<Option<ProgressThread>>,
    /// Its service as its neighbours' proxy.
    hosting: Mutex<Option<Hosting>>,
}

impl Job {
    pub fn new(
        resolved: Resolved,
        bootstrap: Box<dyn photon_bootstrap::Bootstrap>,
        space: Space,
        states: Vec<Arc<EndpointState>>,
        progress_thread: ProgressThread,
    ) -> Self {
        Self {
            rank: bootstrap.rank(),
            size: bootstrap.size(),
            resolved,
            space: Arc::new(space),
            states,
            bootstrap_name: bootstrap.name(),
            bootstrap: Mutex::new(Some(bootstrap)),
            progress_thread: Mutex::new(Some(progress_thread)),
            hosting: Mutex::default(),
        }
    }

    pub fn host(&self, hosting: Option<Hosting>) {
        *lock(&self.hosting) = hosting;
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn backend_name(&self) -> &'static str {
        self.space.backend_name()
    }

    /// Waits until what was accepted has left, or the timeout has passed.
    fn drain(&self) -> Result<()> {
        let (start, timeout) = (Moment::now(), self.resolved.limits.timeout);
        self.states.iter().for_each(|state| state.lock.lock_unbiased().engine.begin_close());
        let _blocked = Blocked::new(Call::of_rank("finalize"), Duration::ZERO, &self.space.system);
        let mut next_heartbeat = FIRST_HEARTBEAT;
        loop {
            let mut waiting = None;
            if start.elapsed() > next_heartbeat {
                next_heartbeat *= 2;
                self.states
                    .iter()
                    .for_each(|state| state.lock.lock_unbiased().engine.send_heartbeats());
            }
            for state in &self.states {
                let engine = &mut state.lock.lock_unbiased().engine;
                state.probed.store(true, Relaxed);
                engine.progress();
                waiting = waiting.or(engine.undrained());
                // A peer that is finalizing too may be waiting for room in this rank's ledger.
                for _ in 0..if waiting.is_some() { 1024 } else { 0 } {
                    if !matches!(engine.probe(Filter::REMOTE), Ok(Some(_))) {
                        break;
                    }
                }
            }
            let Some(peer) = waiting else { return Ok(()) };
            match start.elapsed() {
                waited if waited > timeout => {
                    return Err(error!(
                        Timeout,
                        "finalize gave up after {timeout:?}: rank {peer} has not taken all that \
                         was posted to it"
                    )
                    .with_peer(peer));
                }
                waited if waited.as_millis() < 2 => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_micros(100)),
            }
        }
    }

    /// Ends this rank's part, once. Unless it is `orderly`, peers see a death.
    fn finalize(&self, orderly: bool) -> Result<()> {
        if self.space.is_inherited() {
            return Ok(());
        }
        let Some(progress_thread) = lock(&self.progress_thread).take() else { return Ok(()) };
        let drained = if orderly { self.drain() } else { Ok(()) };
        progress_thread.stop();
        if orderly {
            self.states.iter().for_each(|state| state.lock.lock_unbiased().engine.leave());
        }
        self.space.regions.close();
        for state in &self.states {
            let mut locked = state.lock.lock_unbiased();
            locked.engine.close();
            state.wake_if_changed(&mut locked);
            state.wake();
        }
        self.print_counters();
        lock(&self.bootstrap).take();
        lock(&self.hosting).take().filter(|_| orderly).into_iter().for_each(Hosting::outlast_rank);
        drained
    }

    /// Ends the progress thread of a process that exits without finalizing, before the backend's
    /// library is torn down under it. Other threads may still be in calls, and those go on working.
    pub fn at_exit(&self) {
        if !self.space.is_inherited()
            && let Ok(progress_thread) = self.progress_thread.try_lock()
            && progress_thread.as_ref().is_some_and(ProgressThread::retire)
        {
            self.print_counters();
        }
    }

    /// Prints the counters, if `PHOTON_COUNTERS` asks for that.
    fn print_counters(&self) {
        if !self.resolved.print_counters || self.space.is_inherited() {
            return;
        }
        let mut text = String::new();
        for (index, state) in self.states.iter().enumerate() {
            let engine = &state.lock.lock_unbiased().engine;
            let prefix = format!("photon: rank {} endpoint {index}", self.rank);
            text += &format!("{prefix}: {}\n", engine.counters(None));
            for &peer in engine.contacted() {
                text += &format!("{prefix} peer {peer}: {}\n", engine.counters(Some(peer)));
            }
        }
        let _ = std::io::stderr().write_all(text.as_bytes());
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.space.is_inherited() {
            // The thread is not here, and the sockets and the device are the parent's.
            let states = std::mem::take(&mut self.states);
            let handles =
                (self.progress_thread.get_mut().map(Option::take).ok(), self.space.clone());
            return std::mem::forget((states, handles, self.bootstrap.get_mut().map(Option::take)));
        }
        if let Err(error) = self.finalize(!std::thread::panicking()) {
            tracing::warn!(%error, "finalize failed");
        }
    }
}

/// This process's part in a job.
///
/// It is `Sync`, and a clone is another handle to the same thing. The rank finalizes when
/// [`finalize`](Self::finalize) is called, or when the last handle and the last endpoint are
/// dropped. If that drop comes from a panic, peers see a death instead.
#[derive(Clone)]
pub struct Photon(pub(crate) Arc<Job>);

impl Photon {
    /// Joins the job that the launcher started. Every rank calls it.
    pub fn init(config: Config) -> Result<Self> {
        Self::init_with(config, Bootstrap::launcher())
    }

    /// Joins the job that `bootstrap` describes. Every rank calls it.
    pub fn init_with(config: Config, bootstrap: Bootstrap<'_>) -> Result<Self> {
        let config = config.with_backend_from_env();
        let job = init::start(&config, bootstrap, None)?;
        Ok(Self(Arc::new(job)))
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// The number of endpoints that each rank has.
    pub fn endpoints(&self) -> usize {
        self.0.states.len()
    }

    /// Whether the job's ranks on this host outnumber the CPUs that they were allowed at init, by their affinity or by
    /// a cgroup's quota. A loop of the program's own that spins on memory should then give up the CPU.
    ///
    /// ```
    /// let alone = photon::Photon::init(photon::Config::new())?;
    /// assert!(!alone.is_oversubscribed());
    /// # Ok::<(), photon::Error>(())
    /// ```
    pub fn is_oversubscribed(&self) -> bool {
        self.0.space.system.oversubscribed
    }

    /// The job's network backend, or `"shm"` if it needs none.
    pub fn backend(&self) -> &'static str {
        self.0.backend_name()
    }

    /// Hands out endpoint `index`, once. It talks to the peers' endpoints of the same index, and
    /// traffic for it waits until it is claimed.
    pub fn endpoint(&self, index: usize) -> Result<Endpoint> {
        let count = self.endpoints();
        let state = self.0.states.get(index).ok_or_else(|| {
            error!(InvalidArgument, "there is no endpoint {index}: PHOTON_ENDPOINTS is {count}")
        })?;
        if state.claimed.swap(true, Relaxed) {
            return Err(error!(InvalidArgument, "endpoint {index} has been handed out already"));
        }
        Ok(Endpoint::new(state.clone(), self.0.clone()))
    }

    /// Allocates `len` zeroed bytes, aligned to a page, and exposes them to peers. This is the
    /// fastest memory between the ranks of one host. No other rank takes part.
    ///
    /// It fails with `Exhausted` if the host has less memory, or if a cgroup's limit leaves less beside what is
    /// used and what this process has allocated.
    pub fn alloc(&self, len: usize) -> Result<Region> {
        Region::allocate(&self.0.space, len)
    }

    /// Exposes `len` bytes of the caller's own memory, at any alignment, to peers. If a page of them is
    /// read-only, the whole region is, and serves only as a source.
    ///
    /// # Safety
    /// The memory stays mapped with its rights until the region has been dropped and every operation
    /// that uses it as a source or a destination has ended. Meanwhile peers may write it at any
    /// time, so no Rust reference to it may be in use while they do. Bytes are initialised before
    /// they are read through the region.
    pub unsafe fn register(&self, start: *mut u8, len: usize) -> Result<Region> {
        let start = NonNull::new(start)
            .filter(|start| isize::try_from(len).is_ok() && start.addr().checked_add(len).is_some())
            .ok_or_else(|| error!(InvalidArgument, "cannot register {len} bytes at {start:p}"))?;
        // SAFETY: the caller's.
        unsafe { Region::adopt(&self.0.space, start, len) }
    }

    /// Registers a vector for this rank's side of transfers. Peers cannot reach it.
    pub fn buffer<T: Pod + Send + Sync>(&self, data: Vec<T>) -> Result<Buffer<T>> {
        Buffer::new(&self.0.space, data)
    }

    /// Gives every rank's region to every rank, in rank order. Every rank calls it.
    ///
    /// It goes through the bootstrap, so it is slow, and meant for setting up.
    pub fn exchange(&self, region: &Region) -> Result<Vec<RemoteRegion>> {
        let blocks = self.allgather_bytes(&region.remote().to_bytes())?;
        let read = |(rank, block): (usize, Vec<u8>)| {
            block.try_into().map(RemoteRegion::from_bytes).map_err(|_| {
                error!(Bootstrap, "rank {rank} is in another call than `exchange`").with_peer(rank)
            })
        };
        blocks.into_iter().enumerate().map(read).collect()
    }

    /// Gives every rank's bytes, of any lengths, to every rank, in rank order. Every rank calls it.
    ///
    /// It goes through the bootstrap, so it is slow, and meant for setting up.
    pub fn allgather_bytes(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.0.space.check_not_inherited()?;
        let _blocked = Blocked::new(
            Call::of_rank("an exchange through the bootstrap"),
            Duration::ZERO,
            &self.0.space.system,
        );
        match &mut *lock(&self.0.bootstrap) {
            Some(bootstrap) => bootstrap.allgather(mine),
            None => Err(error!(Finalized, "this rank has finalized")),
        }
    }

    /// The backend's sizes, depths, timers and counters, and Photon's own limits. Traffic goes on
    /// while the counters are read, so they may be of different moments.
    pub fn attributes(&self) -> Vec<Attribute> {
        let Resolved { limits, ledger_bytes, endpoints, .. } = self.0.resolved;
        let mut attributes = vec![
            make::fixed("backend", self.backend()),
            make::fixed("bootstrap", self.0.bootstrap_name),
            make::fixed("endpoints", endpoints),
            make::fixed("queue_depth", limits.queue_depth),
            make::fixed("ledger_size", ledger_bytes),
            make::fixed("max_id", limits.max_id),
            make::fixed("max_message", limits.max_message),
            make::fixed("max_datagram", datagram::max_datagram(self.0.space.datagrams)),
            self.0.space.datagrams.map_or_else(
                || make::fixed(datagram::ATTRIBUTE, "one socket for all neighbours; fan-out"),
                DatagramSupport::attribute,
            ),
            make::fixed("timeout_ms", limits.timeout.as_millis()),
            make::settable("log_level", crate::log::level()),
        ];
        attributes.extend(self.0.space.registrar.backend.iter().flat_map(|b| b.attributes()));
        attributes
    }

    /// Changes one of the [`attributes`](Self::attributes) that is marked as settable.
    pub fn set_attribute(&self, name: &str, value: &str) -> Result<()> {
        let attributes = self.attributes();
        let found = attributes.iter().find(|attribute| attribute.name == name);
        match (found, &self.0.space.registrar.backend) {
            _ if name == "log_level" => crate::log::set_level(value),
            (Some(found), Some(backend)) if found.settable => backend.set_attribute(name, value),
            _ => {
                let why =
                    if found.is_some() { "is fixed while the job runs" } else { "does not exist" };
                let settable = attributes.iter().filter(|a| a.settable).map(|a| a.name.as_str());
                let settable = settable.collect::<Vec<_>>().join(", ");
                Err(error!(Setting, "the attribute {name} {why}; these can be set: {settable}"))
            }
        }
    }

    /// Leaves the job. It is no barrier: it waits, up to the timeout, only until what this rank has
    /// posted is in the targets' memory or ledgers.
    ///
    /// Ids that this rank has not probed may be dropped. Later posts fail, and regions stay usable
    /// as plain memory.
    pub fn finalize(&self) -> Result<()> {
        self.0.finalize(true)
    }
}

impl fmt::Debug for Photon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut photon = f.debug_struct("Photon");
        photon.field("rank", &self.rank()).field("size", &self.size());
        photon.field("backend", &self.backend()).finish_non_exhaustive()
    }
}
