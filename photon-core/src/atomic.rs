//! The 64-bit remote atomics.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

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
    pub(crate) fn outcome(self, old: u64) -> u64 {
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
    pub(crate) fn apply(self, word: &AtomicU64) -> u64 {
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

    pub(crate) fn encode(self) -> [u64; 3] {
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

    pub(crate) fn decode([code, value, new]: [u64; 3]) -> Option<Self> {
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
