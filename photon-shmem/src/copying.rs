//! Copies within this process.

use std::mem::MaybeUninit;

use crate::routine::Routine;

/// On AMD's CPUs glibc has a slower way for copies beyond the second cache, so long ones are made in pieces. Only
/// those beyond the last cache are left whole, for it to pass the caches by.
const PIECE: usize = 256 << 10;
const CACHED: usize = 16 << 20;

/// Copies bytes, which may overlap. A word that a PE may be waiting on changes in one store.
///
/// # Safety
/// As for [`std::ptr::copy`].
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's.
    unsafe {
        match len {
            8 => copy_one::<u64>(from, to),
            4 => copy_one::<u32>(from, to),
            ..=PIECE => from.copy_to(to, len),
            _ => copy_long(from, to, len),
        }
    }
}

/// # Safety
/// As for [`std::ptr::copy`].
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    let piece = if len <= CACHED && from.addr().abs_diff(to.addr()) >= len { PIECE } else { len };
    // SAFETY: the caller's, for a part of the bytes.
    (0..len)
        .step_by(piece)
        .for_each(|at| unsafe { from.add(at).copy_to(to.add(at), piece.min(len - at)) });
}

/// # Safety
/// As for [`std::ptr::copy`].
#[inline(always)]
unsafe fn copy_one<T>(from: *const u8, to: *mut u8) {
    // SAFETY: the caller's.
    unsafe {
        to.cast::<MaybeUninit<T>>().write_unaligned(from.cast::<MaybeUninit<T>>().read_unaligned())
    }
}

/// Equal blocks at equal distances, all in bytes.
#[derive(Clone, Copy)]
pub struct Blocks {
    pub count: usize,
    pub len: usize,
    /// From the start of one to that of the next, where they are read and where they are written.
    pub from: isize,
    pub to: isize,
}

/// As the routines give them, in elements: the two strides, a block's length, and the number of blocks.
pub type Strides = (isize, isize, usize, usize);

impl Blocks {
    /// Blocks that follow each other on both sides become one.
    pub fn new(routine: Routine, (dst, sst, elements, count): Strides, size: usize) -> Self {
        let len = routine.bytes(elements, size);
        let whole = routine.bytes(count, len);
        if count <= 1 || [dst, sst] == [elements as isize; 2] {
            return Self::one(whole);
        }
        let distance = |stride: isize| {
            let bytes = routine.bytes(stride.unsigned_abs(), size);
            routine.bytes(count, bytes);
            bytes as isize * stride.signum()
        };
        Self { count, len, from: distance(sst), to: distance(dst) }
    }

    pub fn one(len: usize) -> Self {
        Self { count: 1, len, from: len as isize, to: len as isize }
    }

    pub fn bytes(&self) -> usize {
        self.count * self.len
    }

    /// On the side where they are `stride` apart: how far below the first the lowest starts, and the bytes from
    /// there to the end of the highest.
    pub fn extent(&self, stride: isize) -> (usize, usize) {
        let reach = self.count.saturating_sub(1) * stride.unsigned_abs();
        (if stride < 0 { reach } else { 0 }, if self.bytes() == 0 { 0 } else { reach + self.len })
    }

    /// # Safety
    /// Each block may be read and written at its place.
    pub unsafe fn copy(&self, from: *const u8, to: *mut u8) {
        // SAFETY: the caller's.
        unsafe {
            match self.len {
                0 => {}
                1 => self.each(from, to, |from, to| copy_one::<u8>(from, to)),
                2 => self.each(from, to, |from, to| copy_one::<u16>(from, to)),
                4 => self.each(from, to, |from, to| copy_one::<u32>(from, to)),
                8 => self.each(from, to, |from, to| copy_one::<u64>(from, to)),
                16 => self.each(from, to, |from, to| copy_one::<[u64; 2]>(from, to)),
                len => self.each(from, to, |from, to| copy(from, to, len)),
            }
        }
    }

    #[inline(always)]
    fn each(self, from: *const u8, to: *mut u8, work: impl Fn(*const u8, *mut u8)) {
        (0..self.count as isize).for_each(|at| {
            work(from.wrapping_offset(at * self.from), to.wrapping_offset(at * self.to))
        });
    }
}
