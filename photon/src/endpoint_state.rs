//! One endpoint's engine, and what the program's threads and the progress thread share around it.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use photon_backend_shm::Sockets;
use photon_core::engine::{Engine, IdleSnapshot, PostedQueue};
use photon_core::sync::LightFence;
use photon_core::{Filter, Result};
use photon_sys::biased_lock::BiasedLock;
use photon_sys::{EventFd, Poller, Watch};
use rustix::event::epoll::EventFlags;

use crate::system::{System, new_alarm};

/// What is behind the lock.
pub struct Locked {
    pub engine: Engine,
    /// The engine's activity and its outstanding operations when the program armed it.
    armed_at: (u64, usize),
    /// The thread that posted last to a `SharedEndpoint`, and the posts since the last probe.
    pub poster: usize,
    pub posts: u32,
}

/// Of several threads that wait, one sleeps on the descriptor and the others on it.
#[derive(Default)]
pub struct Sleepers {
    pub led: bool,
    pub wakings: u64,
}

pub struct EndpointState {
    pub lock: BiasedLock<Locked>,
    /// Set by every probe, and cleared by the progress thread, which leaves a probing program
    /// alone.
    pub probed: CachePadded<AtomicBool>,
    /// Nanoseconds for which a shared endpoint's next probe gives way to posters.
    pub hold_off: CachePadded<AtomicU64>,
    pub idle: CachePadded<IdleSnapshot>,
    pub oversubscribed: bool,
    pub index: usize,
    pub system: Arc<System>,
    /// In nanoseconds, with the greatest value for none.
    time_limit: AtomicU64,
    /// How many more waits sleep where they would yield.
    pub sleeps_owed: AtomicU32,
    /// Whether the program wants its descriptor made readable when something happens.
    armed: AtomicBool,
    pub claimed: AtomicBool,
    /// Whether an asynchronous runtime sleeps on the descriptor. Nobody else may then arm it.
    pub driven: AtomicBool,
    pub posted: Arc<PostedQueue>,
    pub sockets: Option<Arc<Sockets>>,
    pub sleepers: Mutex<Sleepers>,
    pub woken: Condvar,
    alarm: EventFd,
    poller: Poller,
    /// Of the network's descriptor. It changes under the lock.
    network: Watch,
}

/// What the network makes readable.
pub fn network(engine: &Engine) -> Option<BorrowedFd<'_>> {
    engine.port()?.descriptor()
}

impl EndpointState {
    pub fn new(
        engine: Engine,
        sockets: Option<Arc<Sockets>>,
        system: &Arc<System>,
    ) -> Result<Self> {
        let (alarm, poller) = (new_alarm()?, Poller::new()?);
        let sources = [Some(alarm.as_fd()), sockets.as_ref().map(|sockets| sockets.bell())];
        sources
            .into_iter()
            .flatten()
            .try_for_each(|source| poller.add(source, 0, EventFlags::IN))?;
        let (posted, index) = (engine.posted(), engine.index());
        // The owner of the bias takes paths that leave no mark on a timeline.
        let fence = LightFence { asymmetric: system.fence.asymmetric && system.timeline.is_none() };
        let locked = Locked { engine, armed_at: (0, 0), poster: 0, posts: 0 };
        Ok(Self {
            lock: BiasedLock::new(locked, fence),
            probed: CachePadded::default(),
            hold_off: CachePadded::default(),
            idle: CachePadded::default(),
            oversubscribed: system.oversubscribed,
            index,
            system: system.clone(),
            time_limit: AtomicU64::new(u64::MAX),
            sleeps_owed: AtomicU32::new(0),
            armed: AtomicBool::new(false),
            claimed: AtomicBool::new(false),
            driven: AtomicBool::new(false),
            posted,
            sockets,
            sleepers: Mutex::default(),
            woken: Condvar::new(),
            alarm,
            poller,
            network: Watch::default(),
        })
    }

    pub fn time_limit(&self) -> Option<Duration> {
        Some(self.time_limit.load(Relaxed))
            .filter(|&limit| limit != u64::MAX)
            .map(Duration::from_nanos)
    }

    /// Calls that are asleep meet the new limit too.
    pub fn set_time_limit(&self, limit: Option<Duration>) {
        let nanoseconds = limit.and_then(|limit| limit.as_nanos().try_into().ok());
        self.time_limit.store(nanoseconds.unwrap_or(u64::MAX), Relaxed);
        self.wake();
    }

    /// What the program sleeps on.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.0.as_fd()
    }

    /// Clears earlier wake-ups. It comes before [`arm`](Self::arm).
    pub fn clear_wakeups(&self) {
        self.alarm.clear();
        self.sockets.iter().for_each(|sockets| sockets.clear_wakeups());
    }

    /// Asks for a wake-up. Returns false if there is something to do first.
    pub fn arm(&self, locked: &mut Locked, filter: Option<Filter>) -> bool {
        self.wake_if_changed(locked);
        self.armed.store(true, Relaxed);
        // Pairs with the fence in `wake`: either the engine sees a posted event, or its poster sees
        // this armed.
        fence(SeqCst);
        locked.armed_at = (locked.engine.activity(), locked.engine.outstanding(None));
        locked.engine.arm(filter)
            && network(&locked.engine).is_none_or(|it| self.network.start(&self.poller, it, 0))
    }

    pub fn disarm(&self, locked: &mut Locked) {
        self.armed.store(false, Relaxed);
        locked.engine.disarm();
        self.unwatch_network(locked);
    }

    /// Takes the network out of the program's descriptor, unless that is armed.
    pub fn unwatch_network(&self, locked: &Locked) {
        if let Some(it) = network(&locked.engine).filter(|_| !self.armed.load(Relaxed)) {
            self.network.stop(&self.poller, it);
        }
    }

    /// Wakes a sleeping program.
    pub fn wake(&self) {
        fence(SeqCst);
        if self.armed.load(Relaxed) && self.armed.swap(false, SeqCst) {
            self.alarm.raise();
        }
    }

    /// Whether a probe would surely find nothing. It reads nothing that a poster writes.
    #[inline]
    pub fn is_idle(&self, filter: Filter) -> bool {
        // SAFETY: the engine is behind this state's lock.
        self.idle.is_published() && self.posted.is_empty() && unsafe { self.idle.holds(filter) }
    }

    /// Tells sleeping and spinning threads if this one has done work that they may be waiting for.
    #[inline(always)]
    pub fn wake_if_changed(&self, locked: &mut Locked) {
        locked.engine.review_idle(&self.idle);
        if self.armed.load(Relaxed) {
            self.compare_and_wake(locked);
        }
    }

    #[cold]
    fn compare_and_wake(&self, locked: &Locked) {
        if locked.armed_at != (locked.engine.activity(), locked.engine.outstanding(None)) {
            self.wake();
        }
    }
}
