//! How a neighbour gets an endpoint's attention through shared memory.
//!
//! A receiver polls a few senders' rings directly, and tells each so through its [`Watch`].
//! Any other sender rings the receiver's [`Doorbell`], a two-level bitmap of ranks. A receiver that
//! is about to sleep stops polling every sender, and whoever rings first wakes it.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::sync::{AtomicU64, LightFence, fence};

const SUMMARY: usize = 0;
const SLEEPING: usize = 1;
const BITMAP: usize = 16;

/// One endpoint's bitmap of senders that have news. Summary bit `i` covers the bitmap's words `i`,
/// `i + 64`, and so on.
#[derive(Clone, Copy)]
pub struct Doorbell {
    words: NonNull<AtomicU64>,
    bitmap_words: usize,
}

impl Doorbell {
    /// The words that a doorbell for `ranks` ranks takes.
    pub const fn words(ranks: usize) -> usize {
        BITMAP + ranks.div_ceil(64)
    }

    /// The doorbell at `words`.
    ///
    /// # Safety
    /// [`words`](Self::words) words start zeroed there, and are valid whenever it is used.
    pub unsafe fn new(words: NonNull<AtomicU64>, ranks: usize) -> Self {
        Self { words, bitmap_words: ranks.div_ceil(64) }
    }

    #[inline(always)]
    fn word(&self, index: usize) -> &AtomicU64 {
        assert!(index < BITMAP || index - BITMAP < self.bitmap_words);
        // SAFETY: the index is inside what `new` was promised.
        unsafe { self.words.add(index).as_ref() }
    }

    /// Says that `rank` has news. Returns true if the owner sleeps, and this caller must wake it.
    pub fn ring(&self, rank: usize) -> bool {
        // Release, twice: pairs with the swaps in `answer`, so the news is visible before the bit.
        self.word(BITMAP + rank / 64).fetch_or(1 << (rank % 64), Release);
        self.word(SUMMARY).fetch_or(1 << (rank / 64 % 64), Release);
        // Pairs with the fence in `sleep`: either the owner sees the bit, or this sees it asleep.
        fence(SeqCst);
        self.word(SLEEPING).load(Relaxed) != 0 && self.word(SLEEPING).swap(0, Relaxed) != 0
    }

    /// Whether somebody has rung.
    #[inline(always)]
    pub fn is_rung(&self) -> bool {
        self.word(SUMMARY).load(Relaxed) != 0
    }

    /// The word that is 0 until somebody rings.
    pub(crate) fn summary(&self) -> *const AtomicU64 {
        self.word(SUMMARY)
    }

    /// Clears the doorbell, and names each rank that rang.
    pub fn answer(&self, mut each: impl FnMut(usize)) {
        for group in bits(self.word(SUMMARY).swap(0, Acquire)) {
            for index in (group..self.bitmap_words).step_by(64) {
                bits(self.word(BITMAP + index).swap(0, Acquire))
                    .for_each(|bit| each(index * 64 + bit));
            }
        }
    }

    /// Asks to be woken by the next ring. The owner must check [`is_rung`](Self::is_rung) after it.
    pub fn sleep(&self) {
        self.word(SLEEPING).store(1, Relaxed);
        fence(SeqCst);
    }

    /// Withdraws the request to be woken.
    pub fn rise(&self) {
        self.word(SLEEPING).store(0, Relaxed);
    }
}

fn bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(bit)
    })
}

/// Whether a receiver polls one sender's rings. The receiver writes it, and the sender reads it.
#[derive(Default)]
#[repr(transparent)]
pub struct Watch(AtomicU64);

const UNPOLLED: u64 = 0;
/// Polled, by a receiver whose heavy fence stands in for the sender's.
const POLLED: u64 = 1;
/// Polled, by a receiver without such a fence.
const POLLED_FENCED: u64 = 2;

impl Watch {
    #[cfg(not(loom))]
    pub(crate) const fn unpolled() -> Self {
        Self(AtomicU64::new(UNPOLLED))
    }

    /// The sender's first look after it has published something. If it is true, that is all.
    #[inline(always)]
    pub fn is_surely_polled(&self) -> bool {
        // Pairs with the heavy fence after `stop_polling`: either the receiver's last look finds
        // what was published, or this finds the watch unpolled.
        LightFence { asymmetric: true }.run();
        self.0.load(Relaxed) == POLLED
    }

    /// The sender's second look: is the doorbell needed?
    pub fn must_ring(&self) -> bool {
        if self.0.load(Relaxed) == UNPOLLED {
            return true;
        }
        // Pairs with the receiver's own fence after `stop_polling`.
        fence(SeqCst);
        self.0.load(Relaxed) == UNPOLLED
    }

    /// The receiver starts to poll.
    pub fn start_polling(&self, fence: LightFence) {
        self.0.store(if fence.asymmetric { POLLED } else { POLLED_FENCED }, Relaxed);
    }

    /// The receiver stops polling. It must then run the heavy fence and look once more.
    pub fn stop_polling(&self) {
        self.0.store(UNPOLLED, Relaxed);
    }
}
