//! What the operating system says about a rank, and does to it.

use std::fs::{read_dir, read_to_string};
use std::os::fd::{OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{self, Pid, PidfdFlags, Resource, Rlimit, Signal};
use rustix::time::{ClockId, clock_gettime};

/// User ids from the range that distributions keep free of accounts.
pub const USERS: [u32; 2] = [65_101, 65_102];

/// The process of a rank of this job.
pub struct Process(Pid, OwnedFd);

impl Process {
    pub fn open(id: i32) -> Self {
        let id = Pid::from_raw(id).unwrap();
        Self(id, process::pidfd_open(id, PidfdFlags::empty()).unwrap())
    }

    /// Kills it, and returns the [`now`] just before.
    pub fn kill(&self) -> Duration {
        let time = now();
        process::pidfd_send_signal(&self.1, Signal::KILL).unwrap();
        time
    }

    /// Returns when all its threads have stopped.
    pub fn stop(&self) {
        process::pidfd_send_signal(&self.1, Signal::STOP).unwrap();
        let runs = |task: std::fs::DirEntry| {
            read_to_string(task.path().join("status")).is_ok_and(|s| !s.contains("State:\tT"))
        };
        while read_dir(format!("/proc/{}/task", self.0)).unwrap().flatten().any(runs) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn resume(&self) {
        process::pidfd_send_signal(&self.1, Signal::CONT).unwrap();
    }

    pub fn await_end(&self) {
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.1, PollFlags::IN)], None))
            .unwrap();
    }
}

pub fn end_with_parent() {
    process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
}

/// The time by a clock that all processes share.
pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap()
}

/// The CPU time that all threads of this process have used.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// A number in this process's status: `Threads`, or a size such as `VmRSS` in KiB.
pub fn status(field: &str) -> u64 {
    let status = read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    line.unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

/// The open descriptors below 1,024. Listing them takes none.
pub fn descriptors() -> Vec<RawFd> {
    // SAFETY: the call only reads, and takes any number.
    (0..1024).filter(|&number| unsafe { libc::fcntl(number, libc::F_GETFD) } != -1).collect()
}

/// The descriptors that have been opened since `before` was listed.
pub fn descriptors_since(before: &[RawFd]) -> Vec<RawFd> {
    descriptors().into_iter().filter(|number| !before.contains(number)).collect()
}

/// Sets a soft limit. `None` raises it as far as it goes.
pub fn limit(resource: Resource, to: Option<u64>) {
    let maximum = process::getrlimit(resource).maximum;
    process::setrlimit(resource, Rlimit { current: to.or(maximum), maximum }).unwrap();
}

/// Becomes `user`, without privileges, if this process may. Returns whether it did.
pub fn become_user(user: u32) -> bool {
    // SAFETY: they take plain numbers.
    let changed = unsafe {
        libc::setgroups(0, std::ptr::null()) == 0
            && libc::setgid(user) == 0
            && libc::setuid(user) == 0
    };
    // A change of user cancels it.
    end_with_parent();
    changed
}

/// Runs `work` in a forked child, which then exits. Returns the child's id.
pub fn fork(work: impl FnOnce()) -> Pid {
    // SAFETY: the C library keeps its allocator usable in the child, which takes no other lock.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        std::process::exit(outcome.is_err().into())
    };
    child
}
