//! Descriptors that wake a sleeper, those that Photon must not take, and what to do when they run out.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use photon_core::{Error, error};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::{Resource, getrlimit};

/// A descriptor that one thread makes readable to wake another.
pub struct EventFd(OwnedFd);

impl EventFd {
    /// One that is not readable yet.
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(Self)
    }

    /// Makes it readable until it is cleared.
    pub fn raise(&self) {
        // It fails only when the counter is full, which is readable too.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Clears it, and says whether it was raised.
    pub fn clear(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Opens `/dev/null` as each of descriptors 0 to 2 that the program has closed, for good. This comes before
/// Photon or a library opens one, which the program's `printf` would otherwise write into.
pub fn occupy_standard_descriptors() {
    // SAFETY: the call only reads, and takes any number.
    let is_closed = |&number: &i32| unsafe { libc::fcntl(number, libc::F_GETFD) } == -1;
    for _ in (0..=libc::STDERR_FILENO).filter(is_closed) {
        let null = rustix::fs::open(c"/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
        // Another thread may have taken the number meanwhile.
        std::mem::forget(null.ok().filter(|null| null.as_raw_fd() <= libc::STDERR_FILENO));
    }
}

/// A descriptor that only takes up a number: to keep one in reserve, or to see whether any is left.
pub fn spare_descriptor() -> Result<OwnedFd> {
    occupy_standard_descriptors();
    eventfd(0, EventfdFlags::CLOEXEC)
}

/// The error for a failed system call, with the limit if one was reached.
pub fn os_error(what: &str, errno: Errno) -> Error {
    match errno {
        Errno::MFILE | Errno::NFILE => {
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            error!(
                Exhausted,
                "cannot {what}: the limit of {limit} open files is reached. Each neighbour takes 2 \
                 per endpoint; raise it with `ulimit -n`"
            )
        }
        Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC => error!(Exhausted, "cannot {what}: {errno}"),
        _ => error!(Transport, "cannot {what}: {errno}"),
    }
}
