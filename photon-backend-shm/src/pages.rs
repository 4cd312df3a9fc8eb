//! Mappings.

use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};

use photon_core::host::Pages;
use photon_core::settings::size_text;
use photon_core::{Result, error};
use rustix::mm::{self, MapFlags, ProtFlags};

/// Readable and writable memory, which is unmapped when this is dropped.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory for this process alone. Pages are made as they are touched.
    pub fn private(len: usize) -> Result<Self> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        Self::adopt(unsafe { mm::mmap_anonymous(null_mut(), len.max(1), access, flags) }, len)
    }

    /// Part of a file that never shrinks.
    pub(crate) fn shared(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
        // SAFETY: as above.
        Self::adopt(unsafe { mm::mmap(null_mut(), len.max(1), access, flags, file, offset) }, len)
    }

    fn adopt(start: rustix::io::Result<*mut std::ffi::c_void>, len: usize) -> Result<Self> {
        let start =
            start.and_then(|start| NonNull::new(start.cast()).ok_or(rustix::io::Errno::NOMEM));
        start.map(|start| Self { start, len: len.max(1) }).map_err(|errno| {
            let size = size_text(len as u64);
            error!(
                Exhausted,
                "cannot map {size}: {errno}. Look at `ulimit -v` and vm.max_map_count"
            )
        })
    }
}

// SAFETY: it is unmapped only by `drop`.
unsafe impl Pages for Mapping {
    fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and its owner is done with it.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Refuses more memory than the host has. The kernel would grant it, and kill the process later.
pub fn check_size(len: usize) -> Result<()> {
    let host = rustix::system::sysinfo();
    let total = (host.totalram + host.totalswap) as u128 * u128::from(host.mem_unit);
    if len as u128 <= total {
        return Ok(());
    }
    let (wanted, total) = (size_text(len as u64), total >> 20);
    Err(error!(Exhausted, "cannot allocate {wanted}: this host has {total} MiB of memory"))
}
