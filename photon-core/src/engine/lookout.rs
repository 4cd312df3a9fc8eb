//! Telling that an idle engine is still idle, without entering it.
//!
//! A thread that spins on a shared endpoint's probe would pull the engine's cache lines away from
//! one that posts. So a probe that finds the engine idle *raises* a lookout: the words in shared
//! memory that change when anything arrives. Later probes read only those. Whoever leaves the
//! engine no longer idle *lowers* it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, fence};

use super::Engine;
use super::watch::MAX_HOT;

/// The doorbell, and the next header of each hot peer's two rings.
const WORDS: usize = 1 + 2 * MAX_HOT;

/// A word to watch, and its value while nothing has arrived.
#[derive(Default)]
struct Watched {
    word: AtomicPtr<crate::sync::AtomicU64>,
    silent: AtomicU64,
}

/// It is written only from inside its one engine, and read as a sequence lock.
pub struct Lookout {
    /// Odd while it is raised.
    version: AtomicU64,
    count: AtomicUsize,
    watched: [Watched; WORDS],
}

impl Default for Lookout {
    fn default() -> Self {
        let (version, count) = Default::default();
        Self { version, count, watched: std::array::from_fn(|_| Watched::default()) }
    }
}

/// What any probe, any progress and any end of an operation changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Mark {
    activity: u64,
    countdown: u32,
    rounds: u32,
}

impl Lookout {
    /// Whether it is raised.
    #[inline(always)]
    pub fn is_raised(&self) -> bool {
        // Acquire: pairs with the Release in `raise_lookout`, so the words are that raising's.
        self.version.load(Acquire) % 2 == 1
    }

    /// Whether it is raised and nothing has arrived. Posted events are not its business.
    ///
    /// # Safety
    /// Its engine has not been dropped.
    #[inline]
    pub unsafe fn is_still(&self) -> bool {
        let version = self.version.load(Acquire);
        let silent = self.watched.iter().take(self.count.load(Relaxed)).all(|watched| {
            // SAFETY: an engine keeps its doorbell and its inbound windows until it is dropped.
            let word = unsafe { watched.word.load(Relaxed).as_ref() };
            word.is_some_and(|word| word.load(Relaxed) == watched.silent.load(Relaxed))
        });
        // Pairs with the fence in `raise_lookout`: a word of a later raising shows in the version.
        fence(Acquire);
        silent && version % 2 == 1 && self.version.load(Relaxed) == version
    }
}

impl Engine {
    #[inline(always)]
    fn mark(&self) -> Mark {
        Mark { activity: self.cx.activity, countdown: self.cx.countdown, rounds: self.watch.rounds }
    }

    /// Raises the engine's lookout, if only a neighbour's write can give a probe something to do.
    /// From then on, [`review_lookout`](Self::review_lookout) must end every use of the engine.
    pub fn raise_lookout(&self, lookout: &Lookout) {
        self.review_lookout(lookout);
        let (cx, outcomes) = (&self.cx, &self.cx.outcomes);
        let idle = cx.far.is_none()
            && cx.countdown != 0
            && !cx.collectives.stirred
            && cx.busy.is_empty()
            && outcomes.events.is_empty()
            && outcomes.notices.is_empty()
            && self.watch.ready.is_empty();
        let Some(near) = cx.near.as_ref().filter(|_| idle && !lookout.is_raised()) else { return };
        let peers = self.watch.hot.iter().filter_map(|&rank| self.peer(rank));
        let rings =
            peers.flat_map(|peer| [&peer.link.rings.ledger_in, &peer.link.rings.control_in]);
        let words = rings.map(|ring| ring.silence()).chain([Some((near.doorbell.summary(), 0))]);
        fence(Release);
        let mut count = 0;
        for silence in words {
            let Some((word, silent)) = silence else { return };
            lookout.watched[count].word.store(word.cast_mut(), Relaxed);
            lookout.watched[count].silent.store(silent, Relaxed);
            count += 1;
        }
        lookout.count.store(count, Relaxed);
        lookout.version.store(lookout.version.load(Relaxed) + 1, Release);
        self.raised_at.set(Some(self.mark()));
    }

    /// Lowers the lookout, unless only posts that were finished on the spot have happened since.
    #[inline(always)]
    pub fn review_lookout(&self, lookout: &Lookout) {
        if let Some(mark) = self.raised_at.get()
            && !(mark == self.mark()
                && self.cx.outcomes.events.is_empty()
                && self.cx.busy.is_empty())
        {
            crate::sync::rarely();
            self.raised_at.set(None);
            lookout.version.store(lookout.version.load(Relaxed) + 1, Release);
        }
    }
}
