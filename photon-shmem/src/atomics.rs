//! Atomics. They work on the bits of a number, as `u32` or `u64`, so all types of one width exclude each other.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use photon::{Notify, Pod, Update, Word};

use crate::contexts::{self, Handle};
use crate::routine::Routine;
use crate::symmetric::{Access, Place};
use crate::world::{self, World};

/// The operations, which are constants so that each routine is compiled to its one instruction.
pub const READ: u8 = 0;
pub const SET: u8 = 1;
pub const COMPARE: u8 = 2;
pub const ADD: u8 = 3;
pub const AND: u8 = 4;
pub const OR: u8 = 5;
pub const XOR: u8 = 6;

pub trait Bits: Word + PartialEq {
    /// # Safety
    /// The word is aligned and mapped, and may be written unless it is only read.
    unsafe fn apply(word: *mut u8, op: u8, expected: Self, value: Self) -> Self;

    /// # Safety
    /// As above.
    unsafe fn store(word: *mut u8, value: Self);
}

macro_rules! bits {
    ($($bits:ty: $atomic:ty),*) => {$(
        impl Bits for $bits {
            #[inline(always)]
            unsafe fn apply(word: *mut u8, op: u8, expected: Self, value: Self) -> Self {
                // SAFETY: the caller's.
                let word = unsafe { <$atomic>::from_ptr(word.cast()) };
                match op {
                    READ => word.load(SeqCst),
                    SET => word.swap(value, SeqCst),
                    COMPARE => word.compare_exchange(expected, value, SeqCst, SeqCst).unwrap_or_else(|found| found),
                    ADD => word.fetch_add(value, SeqCst),
                    AND => word.fetch_and(value, SeqCst),
                    OR => word.fetch_or(value, SeqCst),
                    _ => word.fetch_xor(value, SeqCst),
                }
            }

            #[inline(always)]
            unsafe fn store(word: *mut u8, value: Self) {
                // SAFETY: the caller's.
                unsafe { <$atomic>::from_ptr(word.cast()) }.store(value, Release);
            }
        }
    )*};
}

bits!(u32: AtomicU32, u64: AtomicU64);

pub trait Atom: Pod {
    type Bits: Bits;
}

macro_rules! atoms {
    ($($($atom:ty),+ => $bits:ty;)*) => {$($(
        impl Atom for $atom {
            type Bits = $bits;
        }
    )+)*};
}

atoms! {
    i32, u32, f32 => u32;
    i64, u64, f64 => u64;
}

#[inline(always)]
fn update<B>(op: u8, expected: B, value: B) -> Update<B> {
    match op {
        READ => Update::Read,
        SET => Update::Swap(value),
        COMPARE => Update::CompareSwap { expected, new: value },
        ADD => Update::Add(value),
        AND => Update::And(value),
        OR => Update::Or(value),
        _ => Update::Xor(value),
    }
}

#[inline(always)]
fn nearby<T>(world: &World, word: *mut T, pe: usize) -> Option<*mut u8> {
    world.symmetric.nearby(word.addr(), size_of::<T>(), pe).filter(|_| word.is_aligned())
}

/// Where a word is on `pe`. One that is only read may be a constant.
pub fn place<T>(world: &World, routine: Routine, word: *mut T, pe: usize, access: Access) -> Place {
    let place = world.symmetric.place(routine, word.addr(), size_of::<T>(), pe, access);
    if !word.is_aligned() {
        routine
            .fail(format_args!("the address {word:p} is not aligned to {} bytes", size_of::<T>()));
    }
    place
}

/// Runs an atomic, and gives the word as it was.
#[inline(never)]
pub fn fetch<T: Atom, const OP: u8>(
    routine: Routine,
    ctx: Handle,
    word: *mut T,
    expected: T,
    value: T,
    pe: c_int,
) -> T {
    let (world, pe) = contexts::target(routine, ctx, pe);
    let [expected, value] = [expected, value].map(bytemuck::cast::<T, T::Bits>);
    let found = match nearby(world, word, pe) {
        // SAFETY: the word is aligned and mapped.
        Some(word) => unsafe { T::Bits::apply(word, OP, expected, value) },
        None => fetch_anywhere(routine, word.cast(), OP, expected, value, pe),
    };
    if OP == READ || OP == SET || (OP == COMPARE && found != expected) {
        world.pace.note_poll();
    }
    bytemuck::cast(found)
}

fn access(op: u8) -> Access {
    if op == READ { Access::Read } else { Access::Atomic }
}

#[inline(never)]
fn fetch_anywhere<B: Bits>(
    routine: Routine,
    word: *mut B,
    op: u8,
    expected: B,
    value: B,
    pe: usize,
) -> B {
    let world = world::get(routine);
    match place(world, routine, word, pe, access(op)) {
        Place::Mapped(word) => {
            // A PE may be polling its own word for a peer's write.
            world.pace.serve(world, routine);
            // SAFETY: the word is aligned and mapped.
            unsafe { B::apply(word, op, expected, value) }
        }
        Place::Remote(word) => {
            routine.expect(world.link.endpoint.update(pe, word, update(op, expected, value)))
        }
    }
}

/// As [`fetch`], with the word as it was in `result` by the next quiet.
///
/// # Safety
/// `result` may be written until then.
#[inline(never)]
pub unsafe fn fetch_later<T: Atom, const OP: u8>(
    routine: Routine,
    ctx: Handle,
    result: *mut T,
    word: *mut T,
    expected: T,
    value: T,
    pe: c_int,
) {
    let (world, pe) = contexts::target(routine, ctx, pe);
    let ([expected, value], result) =
        ([expected, value].map(bytemuck::cast::<T, T::Bits>), result.cast::<T::Bits>());
    routine.require(result, 1);
    // SAFETY: the caller's, and the word is aligned and mapped.
    unsafe {
        match nearby(world, word, pe) {
            Some(word) => result.write(T::Bits::apply(word, OP, expected, value)),
            None => post(routine, word.cast(), Some(result), (OP, expected, value), pe),
        }
    }
}

/// Runs an atomic by the next quiet.
#[inline(never)]
pub fn change<T: Atom, const OP: u8>(
    routine: Routine,
    ctx: Handle,
    word: *mut T,
    value: T,
    pe: c_int,
) {
    let ((world, pe), value) =
        (contexts::target(routine, ctx, pe), bytemuck::cast::<T, T::Bits>(value));
    // SAFETY: the word is aligned and mapped, and there is no result.
    unsafe {
        match nearby(world, word, pe) {
            Some(word) if OP == SET => T::Bits::store(word, value),
            Some(word) => _ = T::Bits::apply(word, OP, value, value),
            None => post(routine, word.cast(), None, (OP, value, value), pe),
        }
    }
}

/// # Safety
/// As for [`fetch_later`].
#[inline(never)]
unsafe fn post<B: Bits>(
    routine: Routine,
    word: *mut B,
    result: Option<*mut B>,
    (op, expected, value): (u8, B, B),
    pe: usize,
) {
    let (world, update) = (world::get(routine), update(op, expected, value));
    // SAFETY: the caller's, and the word is aligned and mapped.
    unsafe {
        match (place(world, routine, word, pe, access(op)), result) {
            (Place::Mapped(word), _) => {
                let found = B::apply(word, op, expected, value);
                result.into_iter().for_each(|result| result.write(found));
            }
            (Place::Remote(word), Some(result)) => {
                world.link.fetch(routine, result, |endpoint, ids| {
                    endpoint.update_with_completion(pe, word, update, ids)
                });
            }
            (Place::Remote(word), None) => {
                world.link.post(routine, |endpoint| {
                    endpoint.update_with_completion(pe, word, update, Notify::NONE)
                });
            }
        }
    }
}
