//! Mappings.

use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};

use photon_core::host::Pages;
use photon_core::{Error, Result, error};
use photon_sys::settings::size_text;
use rustix::mm::{self, MapFlags, ProtFlags};

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Readable and writable memory, which is unmapped when this is dropped.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// The bytes at the start that are only there for alignment.
    skipped: usize,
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
    pub fn shared(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
        // Touching what lies beyond its end would raise SIGBUS.
        let size = rustix::fs::fstat(file).map_err(|errno| cannot_map(len, errno))?.st_size;
        if offset.saturating_add(len as u64) > size as u64 {
            return Err(cannot_map(len, rustix::io::Errno::NXIO));
        }
        if len < HUGE_PAGE || !offset.is_multiple_of(HUGE_PAGE as u64) {
            // SAFETY: as above.
            let start = unsafe { mm::mmap(null_mut(), len.max(1), access, flags, file, offset) };
            return Self::adopt(start, len);
        }
        // Huge pages can be mapped only at an address that is aligned like them.
        let (room, nothing) = (len.saturating_add(HUGE_PAGE), ProtFlags::empty());
        // SAFETY: as above.
        let reserved = unsafe { mm::mmap_anonymous(null_mut(), room, nothing, MapFlags::PRIVATE) };
        let mut mapping = Self::adopt(reserved, room)?;
        mapping.skipped = mapping.start.addr().get().wrapping_neg() % HUGE_PAGE;
        let (start, flags) = (mapping.start().as_ptr().cast(), flags | MapFlags::FIXED);
        // SAFETY: it replaces a part of the range that was just reserved.
        let mapped = unsafe { mm::mmap(start, len, access, flags, file, offset) };
        mapped.map(|_| mapping).map_err(|errno| cannot_map(len, errno))
    }

    /// Backs the whole huge pages among the first `len` bytes at once, if the kernel can. The bytes
    /// are zero, and nobody else uses them yet.
    pub(crate) fn make_huge(&mut self, len: usize) {
        /// Linux 6.1 has it, whatever the C library knows.
        const MADV_COLLAPSE: libc::c_int = 25;
        for offset in (0..len.min(self.len - self.skipped) / HUGE_PAGE).map(|page| page * HUGE_PAGE)
        {
            // SAFETY: the page is inside the mapping, and neither step changes its contents. The
            // kernel collapses only a range that it has a small page of.
            let failed = unsafe {
                let page = self.start().add(offset);
                page.write_volatile(0);
                libc::madvise(page.as_ptr().cast(), HUGE_PAGE, MADV_COLLAPSE) != 0
            };
            if failed {
                return;
            }
        }
    }

    fn adopt(start: rustix::io::Result<*mut std::ffi::c_void>, len: usize) -> Result<Self> {
        let start =
            start.and_then(|start| NonNull::new(start.cast()).ok_or(rustix::io::Errno::NOMEM));
        let start = start.map_err(|errno| cannot_map(len, errno))?;
        Ok(Self { start, len: len.max(1), skipped: 0 })
    }
}

fn cannot_map(len: usize, errno: rustix::io::Errno) -> Error {
    let size = size_text(len as u64);
    error!(Exhausted, "cannot map {size}: {errno}. Look at `ulimit -v` and vm.max_map_count")
}

// SAFETY: it is unmapped only by `drop`.
unsafe impl Pages for Mapping {
    fn start(&self) -> NonNull<u8> {
        // SAFETY: the skipped bytes are part of the mapping.
        unsafe { self.start.add(self.skipped) }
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
