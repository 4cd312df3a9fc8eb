//! Memory that peers read and write.

mod recall;

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, compiler_fence};

use bytemuck::Pod;
use photon_backend_shm::check_size;
use photon_core::backend::Access;
use photon_core::host::Host;
use photon_core::memory::{Memory, Span};
use photon_core::{RemoteRegion, Result, error};

use crate::job::Space;
use crate::local::{Destination, Source, select};

/// Memory that is exposed to peers, from [`Photon::alloc`](crate::Photon::alloc) or
/// [`Photon::register`](crate::Photon::register). Offsets and ranges count bytes.
///
/// A peer may write it at any time, so safe code copies in and out and never gets a slice. Dropping
/// it withdraws its key; an open operation that uses it as a source or a destination keeps the
/// memory itself alive.
///
/// A region over read-only memory serves as a source. Whatever would write it fails, and so does
/// [`atomic`](Self::atomic).
///
/// Those copies are plain loads and stores. One that overlaps a write by a peer or another thread
/// gets a mix of old and new bytes, and to tools such as ThreadSanitizer it is a data race. Order
/// such accesses by ids or by [`atomic`](Self::atomic).
///
/// ```
/// # let photon = photon::Photon::init(photon::Config::new())?;
/// let region = photon.alloc(4096)?;
/// region.write(8, &[1.5f64, 2.5])?;
/// assert_eq!(region.load::<f64>(16)?, 2.5);
/// assert!(region.load::<f64>(4090).is_err());
/// # Ok::<(), photon::Error>(())
/// ```
///
/// Only plain data goes in or comes out, since a peer can leave any bits there:
///
/// ```compile_fail,E0277
/// # let region = photon::Photon::init(photon::Config::new()).unwrap().alloc(8).unwrap();
/// region.load::<bool>(0);
/// ```
///
/// ```compile_fail,E0277
/// # let region = photon::Photon::init(photon::Config::new()).unwrap().alloc(24).unwrap();
/// region.store(0, vec![1u8]);
/// ```
pub struct Region {
    memory: ManuallyDrop<Arc<Memory>>,
    remote: RemoteRegion,
    space: Arc<Space>,
}

impl Region {
    pub(crate) fn allocate(space: &Arc<Space>, len: usize) -> Result<Self> {
        space.check_not_inherited()?;
        check_size(len)?;
        let claim = space.system.memory_limits.claim(len, space.arena.is_some())?;
        let (pages, offset) = match &space.arena {
            Some(arena) => arena.allocate(len).map(|(pages, offset)| (pages, Some(offset)))?,
            None => (space.system.allocate(len)?, None),
        };
        // SAFETY: the pages are the owner.
        let memory = unsafe {
            space.registrar.register(pages.start(), len, Access::Remote, Box::new((pages, claim)))
        };
        Self::expose(space, memory?.in_arena(offset))
    }

    /// # Safety
    /// As for `Photon::register`.
    pub(crate) unsafe fn adopt(space: &Arc<Space>, start: NonNull<u8>, len: usize) -> Result<Self> {
        space.check_not_inherited()?;
        let is_writable = space.system.memory_map.is_writable(start.as_ptr(), len)?;
        let access = if is_writable { Access::Remote } else { Access::ReadOnly };
        // SAFETY: the caller's.
        let memory = unsafe { space.registrar.register(start, len, access, Box::new(())) };
        Self::expose(space, memory?)
    }

    fn expose(space: &Arc<Space>, memory: Memory) -> Result<Self> {
        let memory = Arc::new(memory);
        // SAFETY: `drop` releases the region before it lets go of the memory.
        let remote = unsafe { space.regions.expose(&memory) }?;
        Ok(Self { memory: ManuallyDrop::new(memory), remote, space: space.clone() })
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.memory.size()
    }

    /// Whether its length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The name by which any rank of the job, this one included, reaches it.
    #[inline]
    pub fn remote(&self) -> RemoteRegion {
        self.remote
    }

    /// Its first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.start().as_ptr()
    }

    #[inline(always)]
    pub(crate) fn span(&self) -> Span<'_> {
        Span::of_memory(&self.memory)
    }

    /// Some of its bytes, to put or send from.
    #[inline]
    pub fn source(&self, bytes: Range<usize>) -> Result<Source<'_>> {
        select(self.span(), bytes, 1).map(Source)
    }

    /// Some of its bytes, to get into.
    #[inline]
    pub fn destination(&self, bytes: Range<usize>) -> Result<Destination<'_>> {
        select(self.span(), bytes, 1)?.writable().map(Destination)
    }

    /// Copies `values` in, at any alignment.
    #[inline]
    pub fn write<T: Pod>(&self, offset: usize, values: &[T]) -> Result<()> {
        let to = self.span().part(offset, size_of_val(values))?.writable()?;
        // SAFETY: the range is inside the region, and plain data has no padding.
        unsafe { copy_shared(values.as_ptr().cast(), to.start(), to.size()) };
        Ok(())
    }

    /// Copies out, at any alignment, until `values` is full.
    #[inline]
    pub fn read<T: Pod>(&self, offset: usize, values: &mut [T]) -> Result<()> {
        let from = self.span().part(offset, size_of_val(values))?;
        // SAFETY: the range is inside the region, and any bits are plain data.
        unsafe { copy_shared(from.start(), values.as_mut_ptr().cast(), from.size()) };
        Ok(())
    }

    /// Copies one value in. It is not atomic.
    #[inline]
    pub fn store<T: Pod>(&self, offset: usize, value: T) -> Result<()> {
        self.write(offset, &[value])
    }

    /// Copies one value out. It is not atomic; to watch a word, use [`atomic`](Self::atomic).
    #[inline]
    pub fn load<T: Pod>(&self, offset: usize) -> Result<T> {
        let mut value = [T::zeroed()];
        self.read(offset, &mut value).map(|()| value[0])
    }

    /// The aligned 64-bit word at `offset`.
    ///
    /// Loads of it are always sound beside peers' atomics. A network card's atomics may not be
    /// atomic against a CPU's, so to change a word that peers change too, post an atomic to one's
    /// own rank.
    #[inline]
    pub fn atomic(&self, offset: usize) -> Result<&AtomicU64> {
        let word = aligned::<u64>(self.span().writable()?, offset, 1)?;
        // SAFETY: the word is aligned, and lives as long as the region.
        Ok(unsafe { AtomicU64::from_ptr(word) })
    }

    /// `count` values at the aligned `offset`, in place.
    ///
    /// # Safety
    /// While the slice is in use, nobody writes those bytes: no peer, operation or thread.
    #[inline]
    pub unsafe fn as_slice<T: Pod>(&self, offset: usize, count: usize) -> Result<&[T]> {
        // SAFETY: the values are aligned and inside the region; the rest is the caller's.
        Ok(unsafe { std::slice::from_raw_parts(aligned(self.span(), offset, count)?, count) })
    }

    /// `count` values at the aligned `offset`, to change in place.
    ///
    /// # Safety
    /// While the slice is in use, nobody else reads or writes those bytes.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "a region is shared memory; the caller divides it")]
    pub unsafe fn as_mut_slice<T: Pod>(&self, offset: usize, count: usize) -> Result<&mut [T]> {
        let start = aligned(self.span().writable()?, offset, count)?;
        // SAFETY: as above.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, count) })
    }
}

#[inline]
fn aligned<T>(all: Span<'_>, offset: usize, count: usize) -> Result<*mut T> {
    let start = all.part(offset, count.saturating_mul(size_of::<T>()))?.start().cast::<T>();
    if !start.is_aligned() {
        let wanted = align_of::<T>();
        return Err(error!(InvalidArgument, "offset {offset} is not aligned to {wanted} bytes"));
    }
    Ok(start)
}

/// Copies bytes that others may use meanwhile. The compiler has to make the copy here and once: it
/// cannot lift it out of a loop, or read a value again after the caller has checked it.
///
/// # Safety
/// As for [`std::ptr::copy`].
#[inline(always)]
unsafe fn copy_shared(from: *const u8, to: *mut u8, len: usize) {
    compiler_fence(SeqCst);
    // SAFETY: the caller's.
    unsafe { std::ptr::copy(from, to, len) };
    compiler_fence(SeqCst);
}

impl Drop for Region {
    fn drop(&mut self) {
        // In a forked child the table and the registration are the parent's.
        if !self.space.is_inherited() {
            if let Some(recall) = self.space.regions.release(&self.remote) {
                recall::await_answers(recall, &self.space);
            }
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("start", &self.as_ptr()).field("len", &self.len()).finish()
    }
}
