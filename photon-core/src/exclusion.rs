//! What makes an accumulate atomic against single atomics, though it uses plain vector instructions.
//!
//! Each rank has one lock for all its memory, which its neighbours map. The lock is usually *off*, and
//! an atomic only announces itself in a *mark* of its own. A long accumulate switches it on, pays for the
//! heavy fence, and waits for the marks. From then on atomics take it too, until so many have done so in
//! a row that it is switched off again.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence};

use crossbeam_utils::CachePadded;

use crate::coverage::Path;
use crate::host::{Host, Scope};

const OFF: u64 = 0;
const OPEN: u64 = 1;
/// How many endpoints get a mark. Any further one always takes the lock.
const MARKS: usize = 1024;
const SINGLES_UNTIL_OFF: u64 = 4096;
/// How often a held lock or a mark is looked at before the attempt is put off.
const LOOKS: usize = 512;

#[repr(C)]
struct Mark {
    busy: AtomicU64,
    holder: AtomicU64,
}

#[repr(C)]
struct State {
    /// [`OFF`], [`OPEN`], or the name of its holder.
    lock: AtomicU64,
    singles: AtomicU64,
    marks_taken: AtomicU64,
}

/// One rank's lock, in memory that starts zeroed.
#[repr(C)]
pub(crate) struct Exclusion {
    state: CachePadded<State>,
    marks: [CachePadded<Mark>; MARKS],
}

/// What stands in for the lock's word and the mark of an endpoint that has no mark.
static NEVER_OFF: AtomicU64 = AtomicU64::new(OPEN);
static NO_MARK: AtomicU64 = AtomicU64::new(0);

fn name(rank: usize, endpoint: usize) -> u64 {
    (rank << 16 | endpoint) as u64 + 2
}

impl Exclusion {
    /// The way in for one endpoint. Without an `asymmetric` fence the lock stays off.
    pub fn join(&self, rank: usize, endpoint: usize, asymmetric: bool) -> Pass {
        let (name, index) = (name(rank, endpoint), self.state.marks_taken.fetch_add(1, SeqCst));
        let mark = self.marks.get(index as usize).inspect(|mark| mark.holder.store(name, Relaxed));
        let word = if mark.is_some() || !asymmetric { &self.state.lock } else { &NEVER_OFF };
        let mark = mark.map_or(&NO_MARK, |mark| &mark.busy);
        Pass { word, mark, exclusion: self, name, asymmetric }
    }

    fn marks(&self) -> impl Iterator<Item = &Mark> {
        let taken = self.state.marks_taken.load(SeqCst) as usize;
        self.marks.iter().take(taken).map(|mark| &**mark)
    }

    /// Frees whatever an endpoint that has gone was holding.
    pub fn evict(&self, rank: usize, endpoint: usize) {
        let name = name(rank, endpoint);
        // It may have died before it had waited for the marks, so the next one has to.
        let _ = self.state.lock.compare_exchange(name, OFF, SeqCst, Relaxed);
        let own = self.marks().filter(|mark| mark.holder.load(Relaxed) == name);
        own.for_each(|mark| mark.busy.store(0, Release));
    }
}

/// One endpoint's way into one rank's [`Exclusion`], whose mapping outlives every use of it.
#[derive(Clone, Copy)]
pub(crate) struct Pass {
    word: *const AtomicU64,
    mark: *const AtomicU64,
    exclusion: *const Exclusion,
    name: u64,
    asymmetric: bool,
}

impl Pass {
    /// One that lets nothing in.
    pub const NONE: Self = Self {
        word: &NEVER_OFF,
        mark: &NO_MARK,
        exclusion: std::ptr::null(),
        name: 0,
        asymmetric: false,
    };

    /// Runs `work`, which uses atomic instructions, if the lock is off.
    #[inline(always)]
    pub fn if_off<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        // SAFETY: both are static, or in the mapping.
        let (word, mark) = unsafe { (&*self.word, &*self.mark) };
        mark.store(1, Relaxed);
        // Pairs with the heavy fence in `locked`: either that sees the mark, or this sees the lock.
        compiler_fence(SeqCst);
        let result = (word.load(Acquire) == OFF).then(work);
        mark.store(0, Release);
        result
    }

    /// Runs such `work` in any case, unless the lock stays taken.
    #[inline(always)]
    pub fn atomically<T>(&self, host: &dyn Host, work: impl Fn() -> T) -> Option<T> {
        self.if_off(&work).or_else(|| self.locked(true, host, work))
    }

    /// Whether atomics take the lock now.
    pub fn is_on(&self) -> bool {
        // SAFETY: as above.
        unsafe { &*self.word }.load(Relaxed) != OFF
    }

    /// Runs `work` while no atomic does, unless that takes too long. It is a `single` one if it would
    /// have done without.
    #[inline(never)]
    pub fn locked<T>(&self, single: bool, host: &dyn Host, work: impl FnOnce() -> T) -> Option<T> {
        // SAFETY: it is null, or in the mapping.
        let exclusion = unsafe { self.exclusion.as_ref() }.filter(|_| self.asymmetric)?;
        let State { lock, singles, .. } = &*exclusion.state;
        let take = || match lock.load(Relaxed) {
            was @ (OFF | OPEN) => lock.compare_exchange(was, self.name, Acquire, Relaxed).ok(),
            _ => None,
        };
        // One that was evicted while it lived must not free the next holder's lock.
        let release = |to| _ = lock.compare_exchange(self.name, to, Release, Relaxed);
        if patiently(take)? == OFF {
            Path::LockSwitchedOn.taken();
            host.heavy_fence(Scope::Host);
            let is_over = |mark: &Mark| patiently(|| (mark.busy.load(Acquire) == 0).then_some(()));
            if !exclusion.marks().all(|mark| is_over(mark).is_some()) {
                release(OFF);
                return None;
            }
        }
        let result = work();
        let count = if single { singles.load(Relaxed) + 1 } else { 0 };
        singles.store(count % SINGLES_UNTIL_OFF, Relaxed);
        release(if count == SINGLES_UNTIL_OFF { OFF } else { OPEN });
        Some(result)
    }
}

#[inline(always)]
fn patiently<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    (0..LOOKS).find_map(|_| {
        attempt().or_else(|| {
            std::hint::spin_loop();
            None
        })
    })
}
