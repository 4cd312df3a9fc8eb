//! The one file that holds all the memory that a rank shares.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use photon_core::host::Pages;
use photon_core::layout::PAGE;
use photon_core::{Result, error};
use photon_sys::settings::size_text;
use photon_sys::{ForkGuard, lock, os_error};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::retry_on_intr;
use rustix::process::{Resource, getrlimit};

use crate::pages::{HUGE_PAGE, Mapping};

/// Huge pages make long copies a quarter faster, but are committed at once. A region larger than
/// this may be meant to stay sparse, and gets its pages as they are touched.
const MAX_HUGE: usize = 64 << 20;

/// A sparse file that only grows. A released region's pages go back to the system and its offsets
/// are never used again, so a neighbour's stale mapping cannot reach a later region.
pub struct Arena {
    file: OwnedFd,
    end: Mutex<u64>,
    process: ForkGuard,
}

impl Arena {
    /// An arena whose first `reserved` bytes are the protocol's.
    pub fn new(reserved: u64) -> Result<Arc<Self>> {
        let file = fs::memfd_create("photon", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .and_then(|file| fs::fcntl_add_seals(&file, SealFlags::SHRINK).map(|()| file))
            .map_err(|errno| os_error("create shared memory", errno))?;
        let arena = Self { file, end: Mutex::new(0), process: ForkGuard::this_process() };
        arena.grow(reserved, PAGE)?;
        Ok(Arc::new(arena))
    }

    /// Adds `len` bytes at a multiple of `alignment`, and returns their offset.
    pub fn grow(&self, len: u64, alignment: usize) -> Result<u64> {
        let mut end = lock(&self.end);
        let offset = end.next_multiple_of(alignment as u64);
        let wanted = offset.saturating_add(len.next_multiple_of(PAGE as u64));
        // Going over this limit would raise SIGXFSZ.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| wanted > limit) {
            return Err(error!(
                Exhausted,
                "shared memory needs a sparse file of {}, and the file-size limit is {}. \
                 Raise it with `ulimit -f unlimited`",
                size_text(wanted),
                size_text(limit)
            ));
        }
        retry_on_intr(|| fs::ftruncate(&self.file, wanted))
            .map_err(|errno| os_error("grow shared memory", errno))?;
        *end = wanted;
        Ok(offset)
    }

    /// What another process needs in order to map it.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Maps part of what is reserved, or was added.
    pub fn map(&self, offset: u64, len: usize) -> Result<Mapping> {
        Mapping::shared(self.file(), offset, len)
    }

    /// New zeroed pages, and their offset.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<(Box<dyn Pages>, u64)> {
        let offset =
            self.grow(len.max(1) as u64, if len < HUGE_PAGE { PAGE } else { HUGE_PAGE })?;
        let mut mapping = self.map(offset, len)?;
        if len <= MAX_HUGE {
            mapping.make_huge(len);
        }
        Ok((Box::new(Allocation { mapping, arena: self.clone(), offset, len }), offset))
    }
}

struct Allocation {
    mapping: Mapping,
    arena: Arc<Arena>,
    offset: u64,
    len: usize,
}

// SAFETY: the mapping lives as long as this does.
unsafe impl Pages for Allocation {
    fn start(&self) -> NonNull<u8> {
        self.mapping.start()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // In a forked child the pages are still the parent's.
        if !self.arena.process.is_inherited() {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let len = self.len.max(1).next_multiple_of(PAGE) as u64;
            let _ = retry_on_intr(|| fs::fallocate(&self.arena.file, flags, self.offset, len));
        }
    }
}
