//! The descriptor that `PMI_FD` names.

use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Mutex;

use photon_sys::lock;
use rustix::fs::{FileType, FlockOperation, fcntl_lock, fstat};
use rustix::io::{Errno, FdFlags, fcntl_setfd};

use crate::nesting::variable;
use crate::place::peer_of;

/// It is borrowed: an MPI uses it too, and closes it in `MPI_Finalize`. So it stays blocking, and
/// each use checks that it is still the same socket.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Descriptor {
    pub(super) number: RawFd,
    inode: u64,
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the launcher opened it for PMI clients such as this one, and it is not negative.
        // Whether it is still open is checked, by `fstat`, before anything else is done with it.
        unsafe { BorrowedFd::borrow_raw(self.number) }
    }
}

impl Descriptor {
    /// `None` unless it is an open socket.
    pub(super) fn new(number: RawFd) -> Option<Self> {
        let stat = (number >= 0).then(|| fstat(Self { number, inode: 0 }))?.ok()?;
        let is_socket = FileType::from_raw_mode(stat.st_mode) == FileType::Socket;
        is_socket.then_some(Self { number, inode: stat.st_ino })
    }

    pub(crate) fn inherited() -> Option<Self> {
        Self::new(variable("PMI_FD")?.parse().ok()?)
    }

    pub(super) fn is_open(self) -> bool {
        Self::new(self.number) == Some(self)
    }

    /// The process that made the socket.
    pub(crate) fn server(self) -> Option<i32> {
        peer_of(self).map(|peer| peer.pid)
    }

    /// False if another process has reserved it. A record lock lasts until its process ends, and
    /// no child inherits it.
    pub(crate) fn reserve(self) -> bool {
        let outcome = fcntl_lock(self, FlockOperation::NonBlockingLockExclusive);
        !matches!(outcome, Err(Errno::AGAIN | Errno::ACCESS))
    }
}

/// While a job holds one of these, the programs that this process starts do not get the descriptor.
/// Afterwards the rank may `exec` its next program.
pub(crate) struct Withheld(Descriptor);

static WITHHELD: Mutex<usize> = Mutex::new(0);

impl Withheld {
    pub(crate) fn new(descriptor: Descriptor) -> Self {
        let mut count = lock(&WITHHELD);
        *count += 1;
        let _ = fcntl_setfd(descriptor, FdFlags::CLOEXEC);
        Self(descriptor)
    }
}

impl Drop for Withheld {
    fn drop(&mut self) {
        let mut count = lock(&WITHHELD);
        *count -= 1;
        if *count == 0 && self.0.is_open() {
            let _ = fcntl_setfd(self.0, FdFlags::empty());
        }
    }
}
