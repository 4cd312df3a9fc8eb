//! The routines of the symmetric heap.

use std::ops::RangeInclusive;
use std::ptr::null_mut;
use std::sync::{MutexGuard, PoisonError};

use crate::allocator::Allocator;
use crate::collectives::barrier_all;
use crate::ending;
use crate::routine::Routine;
use crate::world::{self, World};

const HUGE_PAGE: usize = 2 << 20;
/// Huge pages speed up long copies and scattered accesses, but are committed at once. So only blocks of these
/// lengths get them, and only this far into the heap: anything more may be meant to stay sparse.
const HUGE_BLOCKS: RangeInclusive<usize> = HUGE_PAGE / 2..=32 << 20;
const HUGE_REACH: usize = 128 << 20;

fn allocator(world: &World) -> MutexGuard<'_, Allocator> {
    world.heap.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The address of a new block, which gets huge pages if the kernel can give them.
fn prepare(world: &World, offset: usize, len: usize) -> *mut u8 {
    /// Linux 6.1 has it, whatever the C library knows.
    const MADV_COLLAPSE: libc::c_int = 25;
    let heap = world.symmetric.heap();
    let end = (offset + len)
        .next_multiple_of(HUGE_PAGE)
        .min(heap.len().min(HUGE_REACH) / HUGE_PAGE * HUGE_PAGE);
    for page in (offset / HUGE_PAGE * HUGE_PAGE..end)
        .step_by(HUGE_PAGE)
        .filter(|_| HUGE_BLOCKS.contains(&len))
    {
        let page = (heap.start + page) as *mut libc::c_void;
        // SAFETY: the page is in the heap, and neither call changes its bytes. The kernel collapses only a range
        // that it has a small page of.
        unsafe {
            libc::madvise(page, 1, libc::MADV_POPULATE_WRITE);
            libc::madvise(page, HUGE_PAGE, MADV_COLLAPSE);
        }
    }
    (heap.start + offset) as *mut u8
}

fn allocate(routine: Routine, alignment: usize, len: usize, zeroes: bool) -> *mut u8 {
    let world = world::get(routine);
    if len == 0 {
        return null_mut();
    }
    let (untouched, offset) = {
        let (mut allocator, fits) = (
            allocator(world),
            alignment.is_power_of_two() && alignment <= world.symmetric.heap_alignment,
        );
        (allocator.untouched, fits.then(|| allocator.allocate(len, alignment)).flatten())
    };
    let block = offset.map_or(null_mut(), |offset| prepare(world, offset, len));
    if let Some(offset) = offset.filter(|_| zeroes) {
        // SAFETY: the bytes are the new block's.
        unsafe { block.write_bytes(0, untouched.saturating_sub(offset).min(len)) };
    }
    barrier_all(routine);
    block
}

pub fn align(routine: Routine, alignment: usize, len: usize) -> *mut u8 {
    allocate(routine, alignment, len, false)
}

pub fn calloc(routine: Routine, count: usize, size: usize) -> *mut u8 {
    allocate(routine, 1, count.saturating_mul(size), true)
}

/// The offset and the length of a block that is in use.
fn find(world: &World, routine: Routine, block: *mut u8) -> (usize, usize) {
    let offset = block.addr().wrapping_sub(world.symmetric.heap().start);
    let len = allocator(world).len_of(offset);
    let len = len.unwrap_or_else(|| {
        routine.fail(format_args!("{block:p} is no block of the symmetric heap, or has been freed"))
    });
    (offset, len)
}

pub fn free(routine: Routine, block: *mut u8) {
    // A destructor may run after the exit handler has finalized, or while the job is being ended.
    if block.is_null() || (world::find().is_none() && world::my_pe() >= 0) || ending::is_under_way()
    {
        return;
    }
    let world = world::get(routine);
    let (offset, _) = find(world, routine, block);
    barrier_all(routine);
    allocator(world).free(offset);
}

pub fn realloc(routine: Routine, block: *mut u8, len: usize) -> *mut u8 {
    if block.is_null() || len == 0 {
        free(routine, block);
        return align(routine, 1, len);
    }
    let world = world::get(routine);
    let (offset, former) = find(world, routine, block);
    barrier_all(routine);
    let resized = allocator(world)
        .resize(offset, len)
        .map_or(null_mut(), |offset| prepare(world, offset, len));
    if !resized.is_null() && resized != block {
        // SAFETY: both are in the heap, and no PE uses either until the barrier.
        unsafe { block.copy_to(resized, former.min(len)) };
    }
    barrier_all(routine);
    resized
}
