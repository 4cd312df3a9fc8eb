//! Remote atomics on one word.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::number::{NumberType, Scalar};
use crate::{Result, error};

/// What an atomic does to an aligned 64-bit word. Each yields the word as it was before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Adds, wrapping. With 0 it is an atomic read.
    Add(u64),
    /// Stores `new` if the word is `expected`.
    CompareSwap {
        /// The value to look for.
        expected: u64,
        /// The value to store.
        new: u64,
    },
    /// Stores.
    Swap(u64),
    /// Bitwise and.
    And(u64),
    /// Bitwise or.
    Or(u64),
    /// Bitwise exclusive or.
    Xor(u64),
    /// Keeps the smaller, as unsigned numbers.
    Min(u64),
    /// Keeps the larger, as unsigned numbers.
    Max(u64),
    /// Keeps the smaller, as signed numbers.
    SignedMin(i64),
    /// Keeps the larger, as signed numbers.
    SignedMax(i64),
}

impl AtomicOp {
    /// What the word becomes if it was `old`.
    #[inline]
    fn outcome(self, old: u64) -> u64 {
        match self {
            Self::Add(value) => old.wrapping_add(value),
            Self::CompareSwap { expected, new } if old == expected => new,
            Self::CompareSwap { .. } => old,
            Self::Swap(value) => value,
            Self::And(value) => old & value,
            Self::Or(value) => old | value,
            Self::Xor(value) => old ^ value,
            Self::Min(value) => old.min(value),
            Self::Max(value) => old.max(value),
            Self::SignedMin(value) => (old as i64).min(value) as u64,
            Self::SignedMax(value) => (old as i64).max(value) as u64,
        }
    }

    /// Runs it on this CPU.
    #[inline(always)]
    fn apply(self, word: &AtomicU64) -> u64 {
        let either = |result: Result<u64, u64>| result.unwrap_or_else(|old| old);
        match self {
            Self::Add(value) => word.fetch_add(value, SeqCst),
            Self::Swap(value) => word.swap(value, SeqCst),
            Self::CompareSwap { expected, new } => {
                either(word.compare_exchange(expected, new, SeqCst, SeqCst))
            }
            _ => either(word.fetch_update(SeqCst, SeqCst, |old| Some(self.outcome(old)))),
        }
    }

    #[inline(always)]
    fn encode(self) -> [u64; 3] {
        match self {
            Self::Add(value) => [0, value, 0],
            Self::CompareSwap { expected, new } => [1, expected, new],
            Self::Swap(value) => [2, value, 0],
            Self::And(value) => [3, value, 0],
            Self::Or(value) => [4, value, 0],
            Self::Xor(value) => [5, value, 0],
            Self::Min(value) => [6, value, 0],
            Self::Max(value) => [7, value, 0],
            Self::SignedMin(value) => [8, value as u64, 0],
            Self::SignedMax(value) => [9, value as u64, 0],
        }
    }

    #[inline(always)]
    fn decode([code, value, new]: [u64; 3]) -> Option<Self> {
        Some(match code {
            0 => Self::Add(value),
            1 => Self::CompareSwap { expected: value, new },
            2 => Self::Swap(value),
            3 => Self::And(value),
            4 => Self::Or(value),
            5 => Self::Xor(value),
            6 => Self::Min(value),
            7 => Self::Max(value),
            8 => Self::SignedMin(value as i64),
            9 => Self::SignedMax(value as i64),
            _ => return None,
        })
    }
}

mod sealed {
    pub trait Sealed {}
}

/// What an [`Update`] works on: `u32`, `i32`, `u64`, `i64`, `f32` and `f64`.
pub trait Word: Scalar + sealed::Sealed {
    /// The number in the `value` of a local event.
    #[inline(always)]
    fn from_value(value: u64) -> Self {
        match size_of::<Self>() {
            4 => bytemuck::cast(value as u32),
            _ => bytemuck::cast(value),
        }
    }
}

macro_rules! words {
    ($($word:ty),*) => {$(
        impl sealed::Sealed for $word {}
        impl Word for $word {}
    )*};
}

words!(u32, i32, u64, i64, f32, f64);

/// What an atomic does to an aligned number of any [`Word`] type. Each yields the number as it was.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Update<T> {
    /// Changes nothing.
    Read,
    /// Adds. Integers wrap.
    Add(T),
    /// Stores `new` if the number has the bits of `expected`.
    CompareSwap {
        /// The value to look for.
        expected: T,
        /// The value to store.
        new: T,
    },
    /// Stores.
    Swap(T),
    /// Bitwise and, of integers.
    And(T),
    /// Bitwise or, of integers.
    Or(T),
    /// Bitwise exclusive or, of integers.
    Xor(T),
    /// Keeps the lesser. A NaN loses to any number.
    Min(T),
    /// Keeps the greater. A NaN loses to any number.
    Max(T),
}

/// The kinds of word. Signed integers differ only in their operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Width {
    U64,
    U32,
    F32,
    F64,
}

/// An atomic memory operation on any kind of word. Its operands are bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Amo {
    pub(crate) op: AtomicOp,
    pub(crate) width: Width,
}

impl From<AtomicOp> for Amo {
    #[inline(always)]
    fn from(op: AtomicOp) -> Self {
        Self { op, width: Width::U64 }
    }
}

impl Amo {
    /// That `update`, unless its type has no such thing.
    #[inline(always)]
    pub fn of<T: Word>(update: Update<T>) -> Result<Self> {
        use NumberType::*;
        let number = NumberType::of::<T>();
        let bits = |value: T| match size_of::<T>() {
            4 => bytemuck::cast::<T, u32>(value).into(),
            _ => bytemuck::cast::<T, u64>(value),
        };
        let signed =
            |value| if number == I32 { bits(value) as i32 as i64 } else { bits(value) as i64 };
        let op = match update {
            Update::And(_) | Update::Or(_) | Update::Xor(_) if number.is_float() => {
                return Err(error!(
                    InvalidArgument,
                    "a bitwise atomic takes integers, not {number:?}"
                ));
            }
            Update::Read if number.is_float() => AtomicOp::Or(0),
            Update::Read => AtomicOp::Add(0),
            Update::Add(value) => AtomicOp::Add(bits(value)),
            Update::CompareSwap { expected, new } => {
                AtomicOp::CompareSwap { expected: bits(expected), new: bits(new) }
            }
            Update::Swap(value) => AtomicOp::Swap(bits(value)),
            Update::And(value) => AtomicOp::And(bits(value)),
            Update::Or(value) => AtomicOp::Or(bits(value)),
            Update::Xor(value) => AtomicOp::Xor(bits(value)),
            Update::Min(value) if matches!(number, I32 | I64) => AtomicOp::SignedMin(signed(value)),
            Update::Max(value) if matches!(number, I32 | I64) => AtomicOp::SignedMax(signed(value)),
            Update::Min(value) => AtomicOp::Min(bits(value)),
            Update::Max(value) => AtomicOp::Max(bits(value)),
        };
        let width = match number {
            F32 => Width::F32,
            F64 => Width::F64,
            I32 | U32 => Width::U32,
            _ => Width::U64,
        };
        Ok(Self { op, width })
    }

    /// The bytes of its word.
    #[inline(always)]
    pub fn size(self) -> usize {
        if matches!(self.width, Width::U32 | Width::F32) { 4 } else { 8 }
    }

    /// What the word becomes if it was `old`.
    #[inline]
    pub(crate) fn outcome(self, old: u64) -> u64 {
        macro_rules! float {
            ($float:ty, $value:expr) => {{
                let [a, b] = [old, $value].map(|bits| <$float>::from_bits(bits as _));
                let new = match self.op {
                    AtomicOp::Add(_) => a + b,
                    AtomicOp::Min(_) if b < a || a.is_nan() => b,
                    AtomicOp::Max(_) if b > a || a.is_nan() => b,
                    _ => a,
                };
                new.to_bits() as u64
            }};
        }
        use AtomicOp::{Add, Max, Min, SignedMax, SignedMin};
        match (self.width, self.op) {
            (Width::F32, Add(value) | Min(value) | Max(value)) => float!(f32, value),
            (Width::F64, Add(value) | Min(value) | Max(value)) => float!(f64, value),
            (Width::U32, SignedMin(_) | SignedMax(_)) => self.op.outcome(old as i32 as u64),
            _ => self.op.outcome(old),
        }
    }

    /// Runs it on this CPU.
    ///
    /// # Safety
    /// The word is aligned, and may be written.
    #[inline(always)]
    pub(crate) unsafe fn apply(self, word: *mut u8) -> u64 {
        // SAFETY: the caller's.
        unsafe {
            match (self.width, self.op) {
                (Width::U64, op) => op.apply(AtomicU64::from_ptr(word.cast())),
                (Width::U32, AtomicOp::Add(value)) => {
                    AtomicU32::from_ptr(word.cast()).fetch_add(value as u32, SeqCst).into()
                }
                _ => update(word, self.size(), |old| self.outcome(old)),
            }
        }
    }

    /// A code below 256, and two operands, of which only a compare-swap needs the second.
    #[inline(always)]
    pub(crate) fn encode(self) -> [u64; 3] {
        let [code, first, second] = self.op.encode();
        [code | (self.width as u64) << 4, first, second]
    }

    #[inline(always)]
    pub(crate) fn decode([code, first, second]: [u64; 3]) -> Option<Self> {
        let width = *[Width::U64, Width::U32, Width::F32, Width::F64].get(code as usize >> 4)?;
        Some(Self { op: AtomicOp::decode([code & 0xf, first, second])?, width })
    }
}

/// Atomically replaces a number of 1, 2, 4 or 8 bytes with the low bits of what `new` makes of it.
///
/// # Safety
/// It is aligned, and may be written.
#[inline(always)]
pub(crate) unsafe fn update(number: *mut u8, size: usize, new: impl Fn(u64) -> u64) -> u64 {
    macro_rules! on {
        ($atomic:ident) => {{
            // SAFETY: the caller's.
            let number = unsafe { std::sync::atomic::$atomic::from_ptr(number.cast()) };
            let old = number.fetch_update(SeqCst, SeqCst, |old| Some(new(old as u64) as _));
            old.unwrap_or_else(|old| old) as u64
        }};
    }
    match size {
        1 => on!(AtomicU8),
        2 => on!(AtomicU16),
        4 => on!(AtomicU32),
        _ => on!(AtomicU64),
    }
}
