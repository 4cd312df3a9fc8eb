//! The operating system, as the engine and the progress thread use it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, fence};
use std::time::{Duration, Instant};

use photon_backend_shm::Mapping;
use photon_core::Result;
use photon_core::host::{Host, Pages, Scope};
use photon_core::sync::LightFence;
use photon_sys::{EventFd, os_error};
use rustix::event::epoll;
use rustix::thread::{MembarrierCommand, membarrier};

/// A descriptor that one thread raises to wake another.
pub fn new_alarm() -> Result<EventFd> {
    EventFd::new().map_err(|errno| os_error("create an event descriptor", errno))
}

/// A set of descriptors to sleep on.
pub struct Poller(pub OwnedFd);

impl Poller {
    pub fn new() -> Result<Self> {
        let created = epoll::create(epoll::CreateFlags::CLOEXEC);
        created.map(Self).map_err(|errno| os_error("create an epoll descriptor", errno))
    }

    pub fn add(&self, descriptor: impl AsFd, token: u64, flags: epoll::EventFlags) -> Result<()> {
        epoll::add(&self.0, descriptor, epoll::EventData::new_u64(token), flags)
            .map_err(|errno| os_error("watch a descriptor", errno))
    }
}

/// Asks the kernel for `membarrier`, which lets a fence's rare side pay for its frequent one.
pub fn register_fences() -> bool {
    use MembarrierCommand::*;
    [RegisterPrivateExpedited, RegisterGlobalExpedited, PrivateExpedited]
        .into_iter()
        .all(|command| membarrier(command).is_ok())
}

/// The [`Host`] of a real process.
pub struct System {
    start: Instant,
    pub fence: LightFence,
    /// Whether the host's ranks outnumber the CPUs that they may use together.
    pub oversubscribed: bool,
    /// Wakes the progress thread.
    pub alarm: EventFd,
    /// By endpoint: whether it has asked for the progress thread.
    pub calls: Box<[AtomicBool]>,
    /// By endpoint: [`CALM`], [`COALESCING`] or [`SLACK`].
    paces: Box<[AtomicU8]>,
}

/// The progress thread looks every tick.
const CALM: u8 = 0;
/// Records were coalesced since it last looked.
const COALESCING: u8 = 1;
/// It looks less often, and has to be woken for coalesced records.
const SLACK: u8 = 2;

impl System {
    pub fn new(endpoints: usize, asymmetric: bool, oversubscribed: bool) -> Result<Self> {
        let calls = (0..endpoints).map(|_| AtomicBool::new(false)).collect();
        let fence = LightFence { asymmetric };
        let paces = (0..endpoints).map(|_| AtomicU8::new(CALM)).collect();
        Ok(Self { start: Instant::now(), fence, oversubscribed, alarm: new_alarm()?, calls, paces })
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
        fence(SeqCst);
        let command = match scope {
            Scope::Process => MembarrierCommand::PrivateExpedited,
            Scope::Host => MembarrierCommand::GlobalExpedited,
        };
        // Once registered, it fails only while the kernel is short of memory.
        while self.fence.asymmetric && membarrier(command) == Err(rustix::io::Errno::NOMEM) {
            self.yield_now();
        }
    }

    fn yield_now(&self) {
        std::thread::yield_now();
    }

    fn wake_progress_thread(&self, index: usize) {
        if !self.calls[index].swap(true, SeqCst) {
            self.alarm.raise();
        }
    }

    fn note_coalescing(&self, index: usize) {
        if self.paces[index].swap(COALESCING, SeqCst) == SLACK {
            self.wake_progress_thread(index);
        }
    }
}

/// A number that no other living thread has, and that is never 0.
#[inline(always)]
pub fn thread_token() -> usize {
    let token: usize;
    // A shared library reaches its thread-locals through a call, and the thread pointer will do.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ABI keeps the thread control block's own address in its first word.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) token, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        // SAFETY: it has no preconditions.
        token = unsafe { libc::pthread_self() } as usize;
    }
    // SAFETY: it is an address, and nothing is mapped at the lowest. This spares callers a branch.
    unsafe { std::hint::assert_unchecked(token >= 64) };
    token
}
