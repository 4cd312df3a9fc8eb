//! Telling that an idle engine is still idle, without entering it.
//!
//! A thread that spins on a shared endpoint's probe would pull the engine's cache lines away from
//! one that posts. So a probe that finds the engine idle *publishes* a snapshot: the words in shared
//! memory that change when anything arrives. Later probes read only those. Whoever leaves the
//! engine no longer idle *withdraws* it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, fence};

use super::scheduler::MAX_POLLED;
use crate::Filter;
use crate::coverage::Path;

/// The doorbell, and the next header of each polled peer's two rings.
const WORDS: usize = 1 + 2 * MAX_POLLED;

/// A word to watch, and its value while nothing has arrived.
pub type Silence = (*const crate::sync::AtomicU64, u64);

/// It is written only from inside its one engine, and read as a sequence lock.
pub struct IdleSnapshot {
    /// Odd while it is published.
    version: AtomicU64,
    count: AtomicUsize,
    words: [(AtomicPtr<crate::sync::AtomicU64>, AtomicU64); WORDS],
}

impl Default for IdleSnapshot {
    fn default() -> Self {
        let (version, count) = Default::default();
        Self { version, count, words: std::array::from_fn(|_| Default::default()) }
    }
}

impl IdleSnapshot {
    /// Whether it is published.
    pub fn is_published(&self) -> bool {
        // Acquire: pairs with the Release in `publish`, so the words are that publishing's.
        self.version.load(Acquire) % 2 == 1
    }

    /// Whether it shows that a probe with `filter` would find nothing, posted events aside.
    ///
    /// # Safety
    /// Its engine has not been dropped.
    #[inline]
    pub unsafe fn holds(&self, filter: Filter) -> bool {
        let version = self.version.load(Acquire);
        let silent = self.words.iter().take(self.count.load(Relaxed)).all(|(word, silent)| {
            // SAFETY: an engine keeps its doorbell and its inbound rings until it is dropped.
            let word = unsafe { word.load(Relaxed).as_ref() };
            word.is_some_and(|word| word.load(Relaxed) == silent.load(Relaxed))
        });
        // Pairs with the fence in `publish`: a word of a later publishing shows in the version.
        fence(Acquire);
        // A filter's peer has to be checked.
        silent
            && version % 2 == 1
            && self.version.load(Relaxed) == version
            && filter.only().is_none()
    }

    /// Publishes the words, unless one of them is not silent.
    pub(super) fn publish(&self, words: impl Iterator<Item = Option<Silence>>) -> Option<()> {
        fence(Release);
        let mut count = 0;
        for (silence, (word, silent)) in words.zip(&self.words) {
            word.store(silence?.0.cast_mut(), Relaxed);
            silent.store(silence?.1, Relaxed);
            count += 1;
        }
        self.count.store(count, Relaxed);
        Path::IdleSnapshot.taken();
        self.flip();
        Some(())
    }

    /// Publishes or withdraws it.
    pub(super) fn flip(&self) {
        self.version.store(self.version.load(Relaxed) + 1, Release);
    }
}
