//! The library's heap.
//!
//! Programs register memory from inside their allocator's hooks, so this takes its memory straight from
//! the kernel and never calls `malloc`. It gives back what a burst has left idle, and keeps a reserve, so
//! that lack of memory fails the next post and not some small allocation, which would abort.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::{Cell, UnsafeCell};
use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use api::Result;
use api::internal::c::error;
use dlmalloc::Dlmalloc;

/// The longest allocation that may draw on the reserve.
pub const SMALL: usize = 4096;
/// The heap grows by at least so much, and shrinks by whole segments.
const SEGMENT: usize = 1 << 20;
const RESERVE_SEGMENTS: usize = 2;
/// How much may lie idle. Faulting memory in again takes several times as long as filling it.
const SLACK: usize = 16 << 20;

#[global_allocator]
static HEAP: Heap = Heap {
    lock: UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER),
    state: UnsafeCell::new(State::new()),
};
static HAS_RESERVE: AtomicBool = AtomicBool::new(false);

/// Zeroed pages, or null.
pub fn map(len: usize) -> *mut u8 {
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the kernel chooses the place.
    let start = unsafe { libc::mmap(null_mut(), len, access, flags, -1, 0) };
    if start == libc::MAP_FAILED { null_mut() } else { start.cast() }
}

/// # Safety
/// They are pages from [`map`] that nothing uses.
unsafe fn unmap(start: *mut u8, len: usize) -> bool {
    // SAFETY: the caller's.
    unsafe { libc::munmap(start.cast(), len) == 0 }
}

/// Where dlmalloc gets its segments.
struct Segments {
    reserve: [Cell<*mut u8>; RESERVE_SEGMENTS],
    may_draw: bool,
    may_release: bool,
    count: Cell<u32>,
    bytes: Cell<usize>,
}

// SAFETY: the reserve is pages that it owns.
unsafe impl Send for Segments {}

// SAFETY: it gives pages that nobody else has, and dlmalloc returns only those.
unsafe impl dlmalloc::Allocator for Segments {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let mut start = map(size);
        if start.is_null() && self.may_draw && size == SEGMENT {
            HAS_RESERVE.store(false, Relaxed);
            let mut reserve = self.reserve.iter().map(|segment| segment.replace(null_mut()));
            start = reserve.find(|segment| !segment.is_null()).unwrap_or(start);
        }
        if start.is_null() {
            return (start, 0, 0);
        }
        self.bytes.set(self.bytes.get() + size);
        // dlmalloc joins neighbours whose flags are equal, and could then release only both or neither.
        // The lowest bit is its own.
        self.count.set(self.count.get().wrapping_add(1));
        (start, size, self.count.get() << 1)
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        null_mut()
    }

    fn free_part(&self, start: *mut u8, size: usize, kept: usize) -> bool {
        self.free(start.wrapping_add(kept), size - kept)
    }

    fn free(&self, start: *mut u8, size: usize) -> bool {
        // SAFETY: dlmalloc has no more use for them.
        let freed = unsafe { unmap(start, size) };
        self.bytes.set(self.bytes.get() - if freed { size } else { 0 });
        freed
    }

    fn can_release_part(&self, _: u32) -> bool {
        self.may_release
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        4096
    }
}

struct State {
    dlmalloc: Dlmalloc<Segments>,
    used: usize,
    /// The most that was used since the last trim.
    peak: usize,
}

impl State {
    const fn new() -> Self {
        let mut dlmalloc = Dlmalloc::new_with_allocator(Segments {
            reserve: [const { Cell::new(null_mut()) }; RESERVE_SEGMENTS],
            may_draw: false,
            may_release: false,
            count: Cell::new(0),
            bytes: Cell::new(0),
        });
        dlmalloc.set_granularity(SEGMENT);
        dlmalloc.set_max_release_check_rate(0);
        Self { dlmalloc, used: 0, peak: 0 }
    }

    /// Runs a call of dlmalloc's that gives `new` bytes in place of `old` ones, or null.
    #[inline(always)]
    fn grow(
        &mut self,
        (old, new): (usize, usize),
        call: impl FnOnce(&mut Dlmalloc<Segments>) -> *mut u8,
    ) -> *mut u8 {
        self.dlmalloc.allocator_mut().may_draw = new <= SMALL;
        let start = call(&mut self.dlmalloc);
        if !start.is_null() {
            self.used = self.used - old + new;
            self.peak = self.peak.max(self.used);
        }
        start
    }

    #[cold]
    fn trim(&mut self) {
        self.peak = self.used;
        self.dlmalloc.allocator_mut().may_release = true;
        // SAFETY: it releases only what is free.
        unsafe { self.dlmalloc.trim(0) };
        self.dlmalloc.allocator_mut().may_release = false;
    }

    fn fill_reserve(&self) -> bool {
        self.dlmalloc.allocator().reserve.iter().all(|segment| {
            if segment.get().is_null() {
                segment.set(map(SEGMENT));
            }
            !segment.get().is_null()
        })
    }
}

struct Heap {
    /// It is not Rust's, since a fork takes and releases it in different functions.
    lock: UnsafeCell<libc::pthread_mutex_t>,
    state: UnsafeCell<State>,
}

// SAFETY: the state is reached only under the lock.
unsafe impl Sync for Heap {}

extern "C" fn acquire() {
    // SAFETY: it is a mutex, and never moves.
    unsafe { libc::pthread_mutex_lock(HEAP.lock.get()) };
}

extern "C" fn release() {
    // SAFETY: as above, and this thread has acquired it.
    unsafe { libc::pthread_mutex_unlock(HEAP.lock.get()) };
}

#[inline(always)]
fn locked<T>(work: impl FnOnce(&mut State) -> T) -> T {
    acquire();
    // SAFETY: this thread has the lock.
    let result = work(unsafe { &mut *HEAP.state.get() });
    release();
    result
}

/// Whether it has pages of its own, since any small neighbour could keep so long a segment alive.
#[inline(always)]
fn is_apart(layout: Layout) -> bool {
    layout.size() >= SLACK && layout.align() <= 4096
}

// SAFETY: each block comes from dlmalloc or from the kernel, and goes back to where its layout says.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if is_apart(layout) {
            return map(layout.size());
        }
        // SAFETY: the caller's.
        let call = |heap: &mut Dlmalloc<_>| unsafe { heap.malloc(layout.size(), layout.align()) };
        locked(|state| state.grow((0, layout.size()), call))
    }

    #[inline]
    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        if is_apart(layout) {
            // SAFETY: the caller's.
            unsafe { unmap(start, layout.size()) };
            return;
        }
        locked(|state| {
            // SAFETY: the caller's.
            unsafe { state.dlmalloc.free(start, layout.size(), layout.align()) };
            state.used -= layout.size();
            // What a trim cannot release stays idle, so the next waits until more has been freed.
            if state.peak - state.used > SEGMENT
                && state.dlmalloc.allocator().bytes.get() - state.used > SLACK
            {
                state.trim();
            }
        });
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let (old, align) = (layout.size(), layout.align());
        // SAFETY: the caller's.
        unsafe {
            if old.max(size) < SLACK {
                let call = |heap: &mut Dlmalloc<_>| heap.realloc(start, old, align, size);
                return locked(|state| state.grow((old, size), call));
            }
            let new = self.alloc(Layout::from_size_align_unchecked(size, align));
            if !new.is_null() {
                new.copy_from_nonoverlapping(start, old.min(size));
                self.dealloc(start, layout);
            }
            new
        }
    }
}

/// Keeps the heap usable in a forked child.
pub fn guard_forks() {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the library is never unloaded.
        unsafe { libc::pthread_atfork(Some(acquire), Some(release), Some(release)) };
    });
}

/// Fails unless the next small allocations are sure to succeed. A call asks before it adds to a queue.
#[inline]
pub fn check_room() -> Result<()> {
    if HAS_RESERVE.load(Relaxed) { Ok(()) } else { refill() }
}

#[cold]
fn refill() -> Result<()> {
    let filled = locked(|state| {
        state.trim();
        HAS_RESERVE.store(state.fill_reserve(), Relaxed);
        HAS_RESERVE.load(Relaxed)
    });
    filled.then_some(()).ok_or_else(|| {
        error!(
            Exhausted,
            "there is no memory for more requests and events: take those that have come, and look \
             at `ulimit -v`"
        )
    })
}
