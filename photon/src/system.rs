//! The operating system, as the engine and the progress thread use it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::time::{Duration, Instant};

use photon_backend_shm::Mapping;
use photon_core::Result;
use photon_core::host::{Host, Mark, Pages, Scope};
use photon_core::sync::LightFence;
use photon_sys::cgroup::MemoryLimits;
use photon_sys::{EventFd, MemoryMap, heavy_fence, os_error};

use crate::blocked::BlockedCalls;
use crate::timeline::Timeline;

/// A descriptor that one thread raises to wake another.
pub fn new_alarm() -> Result<EventFd> {
    EventFd::new().map_err(|errno| os_error("create an event descriptor", errno))
}

/// The [`Host`] of a real process.
pub struct System {
    start: Instant,
    pub fence: LightFence,
    /// Whether the host's ranks outnumber the CPUs that they may use together, or a cgroup's quota.
    pub oversubscribed: bool,
    /// Wakes the progress thread.
    pub alarm: EventFd,
    /// Whether that thread has ended.
    pub unattended: AtomicBool,
    /// By endpoint: whether it has asked for the progress thread.
    pub calls: Box<[AtomicBool]>,
    /// By endpoint: whether that is to take over at once.
    pub handed_over: Box<[AtomicBool]>,
    /// By endpoint: [`CALM`], [`COALESCING`] or [`SLACK`].
    paces: Box<[AtomicU8]>,
    pub blocked: BlockedCalls,
    pub timeline: Option<Timeline>,
    pub memory_map: MemoryMap,
    pub memory_limits: MemoryLimits,
}

/// The progress thread looks every tick.
const CALM: u8 = 0;
/// Records were coalesced since it last looked.
const COALESCING: u8 = 1;
/// It looks less often, and has to be woken for coalesced records.
const SLACK: u8 = 2;

impl System {
    pub fn new(
        endpoints: usize,
        asymmetric: bool,
        oversubscribed: bool,
        timeline: Option<Timeline>,
    ) -> Result<Self> {
        let [calls, handed_over] =
            [(); 2].map(|()| (0..endpoints).map(|_| AtomicBool::new(false)).collect());
        let fence = LightFence { asymmetric };
        let paces = (0..endpoints).map(|_| AtomicU8::new(CALM)).collect();
        let (start, alarm, blocked) = (Instant::now(), new_alarm()?, BlockedCalls::default());
        Ok(Self {
            start,
            fence,
            oversubscribed,
            alarm,
            unattended: AtomicBool::new(false),
            calls,
            handed_over,
            paces,
            blocked,
            timeline,
            memory_limits: MemoryLimits::find(),
            memory_map: MemoryMap::open()?,
        })
    }

    /// Says whether the progress thread means to look less often at an endpoint. Returns true if
    /// the endpoint has coalesced records since the last call, and then it must not.
    pub fn set_slack(&self, index: usize, slack: bool) -> bool {
        let pace = |old| Some(if slack && old != COALESCING { SLACK } else { CALM });
        self.paces[index].fetch_update(SeqCst, SeqCst, pace) == Ok(COALESCING)
    }
}

impl Host for System {
    fn now(&self) -> Duration {
        self.start.elapsed()
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Pages>> {
        Ok(Box::new(Mapping::private(len)?))
    }

    fn heavy_fence(&self, scope: Scope) {
        heavy_fence(self.fence, scope);
    }

    fn yield_now(&self) {
        std::thread::yield_now();
    }

    fn may_spin(&self) -> bool {
        !self.oversubscribed
    }

    fn wake_progress_thread(&self, index: usize) {
        if !self.calls[index].swap(true, SeqCst) {
            self.alarm.raise();
        }
    }

    fn is_tracing(&self) -> bool {
        self.timeline.is_some()
    }

    fn trace(&self, mark: Mark) {
        self.timeline.iter().for_each(|timeline| timeline.mark(mark, self.now()));
    }

    fn hand_over(&self, index: usize) {
        self.handed_over[index].store(true, SeqCst);
        self.alarm.raise();
    }

    fn note_coalescing(&self, index: usize) {
        if self.paces[index].swap(COALESCING, SeqCst) == SLACK {
            self.wake_progress_thread(index);
        }
    }
}
