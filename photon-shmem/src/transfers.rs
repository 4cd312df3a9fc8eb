//! Puts and gets. Those that are `LATER` need not have ended before the next quiet.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::slice;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use photon::{AtomicOp, MAX_SLICE, Notify, RemoteAddress, Source, Stride};

use crate::atomics::{self, ADD, SET};
use crate::contexts::{self, Handle};
use crate::copying::{Blocks, Strides, copy};
use crate::link::STAGING;
use crate::routine::Routine;
use crate::symmetric::{Access, Place};
use crate::world::{self, World};

/// The longest get that is left open although it has to be copied afterwards.
const MAX_STAGED: usize = STAGING / 8;

/// # Safety
/// `source` has `count` elements.
#[inline(never)]
pub unsafe fn put<T, const LATER: bool>(
    routine: Routine,
    ctx: Handle,
    dest: *mut T,
    source: *const T,
    count: usize,
    pe: c_int,
) {
    let (world, pe) = contexts::target(routine, ctx, pe);
    let (len, dest, source) =
        (routine.bytes(count, size_of::<T>()), dest.addr(), source.cast::<u8>());
    // SAFETY: the caller's, and the place is mapped.
    unsafe {
        match world.symmetric.nearby(dest, len, pe).filter(|_| !source.is_null()) {
            Some(to) => copy(source, to, len),
            None => _ = put_anywhere(routine, dest, source, len, pe, LATER),
        }
    }
}

/// Says whether it went through the endpoint.
///
/// # Safety
/// `source` has `len` bytes.
#[inline(never)]
unsafe fn put_anywhere(
    routine: Routine,
    dest: usize,
    source: *const u8,
    len: usize,
    pe: usize,
    later: bool,
) -> bool {
    let world = world::get(routine);
    routine.require(source, len);
    let place = (len > 0).then(|| world.symmetric.place(routine, dest, len, pe, Access::Write));
    // SAFETY: the caller's, and the place is mapped.
    unsafe {
        match place {
            Some(Place::Mapped(to)) => copy(source, to, len),
            Some(Place::Remote(to)) => {
                send(world, routine, slice::from_raw_parts(source, len), (pe, to), later)
            }
            None => {}
        }
    }
    matches!(place, Some(Place::Remote(_)))
}

/// What a post can take of these bytes without waiting for them to leave.
fn postable<'a>(world: &'a World, bytes: &'a [u8], later: bool) -> Option<Source<'a>> {
    if bytes.len() <= MAX_SLICE {
        Some(bytes.into())
    } else {
        later.then(|| registered(world, bytes))?
    }
}

fn registered<'a>(world: &'a World, bytes: &[u8]) -> Option<Source<'a>> {
    let (region, range) = world.symmetric.registered(bytes.as_ptr().addr(), bytes.len())?;
    region.source(range).ok()
}

#[inline(always)]
fn send(
    world: &World,
    routine: Routine,
    bytes: &[u8],
    (pe, to): (usize, RemoteAddress),
    later: bool,
) {
    match postable(world, bytes, later) {
        Some(from) => world
            .link
            .post(routine, |endpoint| endpoint.put_with_completion(pe, from, to, Notify::NONE)),
        None => world.link.post(routine, |endpoint| {
            endpoint.put(pe, registered(world, bytes).unwrap_or(bytes.into()), to)
        }),
    }
}

/// # Safety
/// `dest` has room for `count` elements.
#[inline(never)]
pub unsafe fn get<T, const LATER: bool>(
    routine: Routine,
    ctx: Handle,
    dest: *mut T,
    source: *const T,
    count: usize,
    pe: c_int,
) {
    let (world, pe) = contexts::target(routine, ctx, pe);
    let (len, dest, source) =
        (routine.bytes(count, size_of::<T>()), dest.cast::<u8>(), source.addr());
    // SAFETY: the caller's, and the place is mapped.
    unsafe {
        match world.symmetric.nearby(source, len, pe).filter(|_| !dest.is_null()) {
            Some(from) => copy(from, dest, len),
            None => get_anywhere(routine, dest, source, len, pe, LATER),
        }
    }
    fence(Acquire);
}

/// # Safety
/// `dest` has room for `len` bytes.
#[inline(never)]
unsafe fn get_anywhere(
    routine: Routine,
    dest: *mut u8,
    source: usize,
    len: usize,
    pe: usize,
    later: bool,
) {
    let world = world::get(routine);
    routine.require(dest, len);
    // SAFETY: the caller's, and the place is mapped.
    unsafe {
        match (len > 0).then(|| world.symmetric.place(routine, source, len, pe, Access::Read)) {
            Some(Place::Mapped(from)) => copy(from, dest, len),
            Some(Place::Remote(from)) => fetch(world, routine, (dest, len), (pe, from), later),
            None => {}
        }
    }
}

/// # Safety
/// `dest` has room for `len` bytes.
unsafe fn fetch(
    world: &World,
    routine: Routine,
    (dest, len): (*mut u8, usize),
    (pe, from): (usize, RemoteAddress),
    later: bool,
) {
    let link = &world.link;
    match (world.symmetric.registered(dest.addr(), len), later) {
        (Some((region, range)), true) => {
            link.post(routine, |endpoint| {
                endpoint.get_with_completion(
                    pe,
                    region.destination(range.clone())?,
                    from,
                    Notify::NONE,
                )
            });
        }
        (Some((region, range)), false) => {
            routine.expect(region.destination(range).and_then(|to| link.endpoint.get(pe, to, from)))
        }
        // SAFETY: the caller's.
        (None, true) if len <= MAX_STAGED => unsafe {
            link.stage(routine, dest, Blocks::one(len), |endpoint, to| {
                endpoint.get_with_completion(pe, to, from, Notify::NONE)
            });
        },
        // SAFETY: the caller's.
        (None, _) => routine.expect(link.endpoint.get(
            pe,
            unsafe { slice::from_raw_parts_mut(dest, len) },
            from,
        )),
    }
}

#[inline(never)]
pub fn p<T: Copy>(routine: Routine, ctx: Handle, dest: *mut T, value: T, pe: c_int) {
    let (world, pe) = contexts::target(routine, ctx, pe);
    // SAFETY: the place is mapped, and the value is a copy of its length.
    unsafe {
        match world.symmetric.nearby(dest.addr(), size_of::<T>(), pe) {
            Some(to) => to.cast::<T>().write_unaligned(value),
            None => {
                _ = put_anywhere(
                    routine,
                    dest.addr(),
                    [value].as_ptr().cast(),
                    size_of::<T>(),
                    pe,
                    false,
                )
            }
        }
    }
}

/// `T` is a number.
#[inline(never)]
pub fn g<T: Copy>(routine: Routine, ctx: Handle, source: *const T, pe: c_int) -> T {
    let (world, pe) = contexts::target(routine, ctx, pe);
    // SAFETY: the place is mapped, or the get fills the value.
    let value = unsafe {
        match world.symmetric.nearby(source.addr(), size_of::<T>(), pe) {
            Some(from) => from.cast::<T>().read_unaligned(),
            None => {
                let mut value = MaybeUninit::<T>::zeroed();
                get_anywhere(
                    routine,
                    value.as_mut_ptr().cast(),
                    source.addr(),
                    size_of::<T>(),
                    pe,
                    false,
                );
                value.assume_init()
            }
        }
    };
    world.pace.note_poll();
    fence(Acquire);
    value
}

/// # Safety
/// `source` has `count` elements.
#[inline(always)]
pub unsafe fn put_signal<T, const LATER: bool>(
    routine: Routine,
    ctx: Handle,
    dest: *mut T,
    source: *const T,
    count: usize,
    signal: (*mut u64, u64, c_int),
    pe: c_int,
) {
    // SAFETY: the caller's.
    unsafe {
        put_and_signal(
            routine,
            ctx,
            (dest.addr(), source.cast(), routine.bytes(count, size_of::<T>())),
            signal,
            pe,
            LATER,
        )
    }
}

/// # Safety
/// `source` has `len` bytes.
#[inline(never)]
unsafe fn put_and_signal(
    routine: Routine,
    ctx: Handle,
    (dest, source, len): (usize, *const u8, usize),
    (word, value, op): (*mut u64, u64, c_int),
    numbered: c_int,
    later: bool,
) {
    let (world, pe) = contexts::target(routine, ctx, numbered);
    let (signal, update): (fn(_, _, _, _, _), _) = match op {
        0 => (atomics::change::<u64, SET>, AtomicOp::Swap(value)),
        1 => (atomics::change::<u64, ADD>, AtomicOp::Add(value)),
        _ => routine.fail(format_args!("{op} is neither SHMEM_SIGNAL_SET nor SHMEM_SIGNAL_ADD")),
    };
    routine.require(source, len);
    if let Some(to) = world.symmetric.nearby(dest, len, pe) {
        // SAFETY: the caller's, and the place is mapped.
        unsafe { copy(source, to, len) };
    } else if len > 0 {
        // SAFETY: the caller's.
        let from = postable(world, unsafe { slice::from_raw_parts(source, len) }, later);
        let word = atomics::place(world, routine, word, pe, Access::Atomic);
        if let (Some(from), Place::Remote(to), Place::Remote(word)) =
            (from, world.symmetric.place(routine, dest, len, pe, Access::Write), word)
        {
            return world.link.post(routine, |endpoint| {
                endpoint.put_with_signal(pe, from, to, word, update, Notify::NONE)
            });
        }
        // SAFETY: the caller's.
        if unsafe { put_anywhere(routine, dest, source, len, pe, later) } {
            world.link.flush(routine, Some(pe));
        }
    }
    signal(routine, ctx, word, value, numbered);
}

/// Divides blocks into runs of at most `most` bytes, or else into single blocks. Each comes with the offsets of its
/// first block in the source and the destination.
fn runs(blocks: Blocks, most: usize) -> impl Iterator<Item = (Blocks, isize, isize)> {
    let ascends = blocks.from > 0 && blocks.to >= blocks.len as isize;
    let step = if ascends { (most / blocks.len).max(1) } else { 1 };
    (0..blocks.count).step_by(step).map(move |first| {
        (
            Blocks { count: step.min(blocks.count - first), ..blocks },
            first as isize * blocks.from,
            first as isize * blocks.to,
        )
    })
}

/// # Safety
/// `source` has the blocks.
#[inline(always)]
pub unsafe fn put_strided<T>(
    routine: Routine,
    ctx: Handle,
    dest: *mut T,
    source: *const T,
    strides: Strides,
    pe: c_int,
) {
    // SAFETY: the caller's.
    unsafe { put_blocks(routine, ctx, dest.addr(), source.cast(), (strides, size_of::<T>()), pe) }
}

/// # Safety
/// As for [`put_strided`].
#[inline(never)]
unsafe fn put_blocks(
    routine: Routine,
    ctx: Handle,
    dest: usize,
    source: *const u8,
    (strides, size): (Strides, usize),
    pe: c_int,
) {
    let ((world, pe), blocks) =
        (contexts::target(routine, ctx, pe), Blocks::new(routine, strides, size));
    routine.require(source, blocks.bytes());
    let (below, len) = blocks.extent(blocks.to);
    let lowest = match (len > 0)
        .then(|| world.symmetric.place(routine, dest.wrapping_sub(below), len, pe, Access::Write))
    {
        // SAFETY: the caller's, and the place is mapped.
        Some(Place::Mapped(lowest)) => return unsafe { blocks.copy(source, lowest.add(below)) },
        Some(Place::Remote(lowest)) => lowest,
        None => return,
    };
    for (run, from, to) in runs(blocks, MAX_SLICE) {
        // SAFETY: the caller's array reaches from the first block to the last.
        let bytes = unsafe { slice::from_raw_parts(source.offset(from), run.extent(run.from).1) };
        let (Blocks { count, len, .. }, to) = (run, lowest.offset(below.wrapping_add_signed(to)));
        if count == 1 {
            send(world, routine, bytes, (pe, to), false);
        } else {
            let stride = Stride { count, len, local: run.from as usize, remote: run.to as usize };
            world.link.post(routine, |endpoint| {
                endpoint.put_strided(pe, bytes, to, stride, Notify::NONE)
            });
        }
    }
}

/// # Safety
/// `dest` has room for the blocks.
#[inline(always)]
pub unsafe fn get_strided<T>(
    routine: Routine,
    ctx: Handle,
    dest: *mut T,
    source: *const T,
    strides: Strides,
    pe: c_int,
) {
    // SAFETY: the caller's.
    unsafe { get_blocks(routine, ctx, dest.cast(), source.addr(), (strides, size_of::<T>()), pe) }
}

/// # Safety
/// As for [`get_strided`].
#[inline(never)]
unsafe fn get_blocks(
    routine: Routine,
    ctx: Handle,
    dest: *mut u8,
    source: usize,
    (strides, size): (Strides, usize),
    pe: c_int,
) {
    let ((world, pe), blocks) =
        (contexts::target(routine, ctx, pe), Blocks::new(routine, strides, size));
    routine.require(dest, blocks.bytes());
    let (below, len) = blocks.extent(blocks.from);
    let lowest = match (len > 0)
        .then(|| world.symmetric.place(routine, source.wrapping_sub(below), len, pe, Access::Read))
    {
        Some(Place::Mapped(lowest)) => {
            // SAFETY: the caller's, and the place is mapped.
            unsafe { blocks.copy(lowest.add(below), dest) };
            return fence(Acquire);
        }
        Some(Place::Remote(lowest)) => lowest,
        None => return,
    };
    for (run, from, to) in runs(blocks, MAX_STAGED) {
        let (Blocks { count, len, .. }, from) =
            (run, lowest.offset(below.wrapping_add_signed(from)));
        let stride = Stride { count, len, local: len, remote: run.from as usize };
        // SAFETY: the caller's, and the flush below ends the gets.
        unsafe {
            match count {
                1 => fetch(world, routine, (dest.offset(to), len), (pe, from), true),
                _ => world.link.stage(routine, dest.offset(to), run, |endpoint, to| {
                    endpoint.get_strided(pe, to, from, stride, Notify::NONE)
                }),
            }
        }
    }
    world.link.flush(routine, Some(pe));
}
