//! Exclusive access that costs its usual user two plain stores and a load.
//!
//! The lock is *biased* to one owner, who only sets a flag of its own. Any other thread takes the
//! inner lock, withdraws the bias, runs the heavy fence, and waits for the owner to leave. The
//! owner takes the bias back when it next locks. Once a second thread of the program turns up,
//! everybody takes the inner lock, until one of them has worked so often in a row that another
//! heavy fence would cost little beside that. Where the kernel has no heavy fence there is no bias.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, compiler_fence};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use photon_core::host::Scope;
use photon_core::sync::LightFence;

const NOBODY: usize = 0;
/// The identity of whoever has the `Endpoint`, which the borrow checker makes unique.
pub const SOLE: usize = 1;
/// How long a thread stays away between its tries, while a prober is finding events.
const PAUSES_NS: [u64; 3] = [500, 1500, 4000];
/// The posts and fruitful probes in a row that earn a thread the bias.
const STREAK: u32 = 2048;
/// How many threads can ever own one lock.
const SLOTS: usize = 32;

/// A number that no other living thread has, and that is never 0.
#[inline(always)]
pub fn thread_token() -> usize {
    let token: usize;
    // A shared library reaches its thread-locals through a call, and the thread pointer will do.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ABI keeps the thread control block's own address in its first word.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) token, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        // SAFETY: it has no preconditions.
        token = unsafe { libc::pthread_self() } as usize;
    }
    // SAFETY: it is an address, and nothing is mapped at the lowest. This spares callers a branch.
    unsafe { std::hint::assert_unchecked(token >= 64) };
    token
}

/// An owner and its slot, as one word.
#[inline(always)]
const fn bias_of(identity: usize, slot: usize) -> u64 {
    identity as u64 * SLOTS as u64 + slot as u64
}

/// Who may take the bias.
struct Claims {
    /// The last thread of the program to take the inner lock, and its posts since another did.
    last: usize,
    streak: u32,
    /// The identity in each slot. The first is [`SOLE`]'s.
    slots: Vec<usize>,
}

impl Claims {
    /// Notes an entry, and returns the thread's slot if it is to have the bias.
    fn note(&mut self, identity: usize, posting: bool) -> Option<usize> {
        self.streak = match std::mem::replace(&mut self.last, identity) {
            NOBODY => STREAK,
            last if last == identity => self.streak.saturating_add(posting.into()),
            _ => 0,
        };
        (self.streak >= STREAK).then_some(())?;
        let slot = self.slots.iter().position(|&holder| holder == identity);
        slot.or_else(|| {
            (self.slots.len() < SLOTS).then(|| {
                self.slots.push(identity);
                self.slots.len() - 1
            })
        })
    }
}

/// A value behind such a lock.
pub struct BiasedLock<T> {
    /// The owner and its slot, while it needs no inner lock; otherwise 0.
    bias: AtomicU64,
    /// Each is written only by the thread in that slot. It is never given to another, because a
    /// former owner may write it at any time before it finds the bias gone.
    inside: [AtomicBool; SLOTS],
    locked: AtomicBool,
    /// Reached only under the inner lock, and absent without a heavy fence.
    claims: UnsafeCell<Option<Claims>>,
    /// The threads that wait for the lock and that a polite one lets go first.
    waiting: CachePadded<AtomicUsize>,
    /// Whether the last probe under the inner lock found something. Threads then take turns of a
    /// few microseconds, since changing hands costs more than a dozen calls.
    draining: CachePadded<AtomicBool>,
    value: UnsafeCell<T>,
}

// SAFETY: the lock lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// Waits a little longer each time: spinning, then yielding, then sleeping.
#[derive(Default)]
struct Patience(u32);

impl Patience {
    fn wait(&mut self) {
        self.0 = self.0.saturating_add(1);
        match self.0 {
            0..64 => std::hint::spin_loop(),
            64..256 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(50)),
        }
    }
}

impl<T> BiasedLock<T> {
    /// It is never biased unless `fence` is asymmetric.
    pub fn new(value: T, fence: LightFence) -> Self {
        let (bias, inside, locked, waiting, draining) = Default::default();
        let claims =
            fence.asymmetric.then(|| Claims { last: NOBODY, streak: 0, slots: vec![SOLE] });
        let (claims, value) = (UnsafeCell::new(claims), UnsafeCell::new(value));
        Self { bias, inside, locked, claims, waiting, draining, value }
    }

    /// Locks if it is biased to `identity`.
    ///
    /// # Safety
    /// No two threads use one `identity` at once, and [`SOLE`] is not inside already.
    #[inline(always)]
    pub unsafe fn lock_as_owner(&self, identity: usize) -> Option<Guard<'_, T>> {
        let bias = if identity == SOLE { bias_of(SOLE, 0) } else { self.bias.load(Relaxed) };
        let flag = &self.inside[bias as usize % SLOTS];
        // A thread must not touch another's flag. Nor may the owner get in twice, as a tracing
        // subscriber that uses the endpoint would try to.
        if identity != SOLE && (bias / SLOTS as u64 != identity as u64 || flag.load(Relaxed)) {
            return None;
        }
        flag.store(true, Relaxed);
        let guard = Guard { lock: self, flag };
        // Pairs with the heavy fence in `withdraw_bias`: either that sees this flag set, or this
        // sees the bias gone.
        compiler_fence(SeqCst);
        (self.bias.load(Relaxed) == bias).then_some(guard)
    }

    /// Locks as a thread of the program. A `polite` one lets waiting threads go first.
    ///
    /// # Safety
    /// As for [`lock_as_owner`](Self::lock_as_owner).
    #[inline(always)]
    pub unsafe fn lock(&self, identity: usize, polite: bool) -> Guard<'_, T> {
        // SAFETY: the caller's.
        let guard = unsafe { self.lock_as_owner(identity) };
        guard.unwrap_or_else(|| Guard { lock: self, flag: self.lock_slowly(identity, polite) })
    }

    #[inline(never)]
    fn lock_slowly(&self, identity: usize, polite: bool) -> &AtomicBool {
        self.acquire(polite);
        // SAFETY: this thread has the inner lock.
        let claims = unsafe { &mut *self.claims.get() }.as_mut();
        let Some(slot) = claims.and_then(|claims| claims.note(identity, !polite)) else {
            return &self.locked;
        };
        self.inside[slot].store(true, Relaxed);
        self.bias.store(bias_of(identity, slot), Relaxed);
        self.locked.store(false, Release);
        &self.inside[slot]
    }

    /// Locks without any claim to the bias.
    pub fn lock_unbiased(&self) -> Guard<'_, T> {
        self.acquire(false);
        Guard { lock: self, flag: &self.locked }
    }

    /// Forgets the owner, when an `Endpoint` becomes a `SharedEndpoint`.
    pub fn disown(&self) {
        let _guard = self.lock_unbiased();
        // SAFETY: this thread has the inner lock.
        unsafe { &mut *self.claims.get() }.iter_mut().for_each(|claims| claims.last = NOBODY);
    }

    /// For a thread that is inside: whether it came in as the owner, and nobody else has come
    /// since.
    #[inline(always)]
    pub fn is_biased(&self) -> bool {
        self.bias.load(Relaxed) != 0
    }

    /// Whether the owner is inside just now. It is only a hint.
    pub fn is_occupied(&self) -> bool {
        self.inside[self.bias.load(Relaxed) as usize % SLOTS].load(Relaxed)
    }

    /// Whether some thread waits for the lock.
    pub fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    /// Whether the last probe under the inner lock found something.
    #[inline(always)]
    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    /// Says so.
    #[inline]
    pub fn set_draining(&self, draining: bool) {
        if self.is_draining() != draining {
            self.draining.store(draining, Relaxed);
        }
    }

    #[inline]
    fn acquire(&self, polite: bool) {
        if (self.is_wanted() && (polite || self.is_draining())) || self.locked.swap(true, Acquire) {
            self.queue(polite);
        }
        if self.is_biased() {
            self.withdraw_bias();
        }
    }

    #[cold]
    fn queue(&self, polite: bool) {
        for pause in PAUSES_NS.into_iter().take_while(|_| self.is_draining()) {
            let until = Instant::now() + Duration::from_nanos(pause);
            while self.is_draining() && Instant::now() < until {
                std::hint::spin_loop();
            }
            if !self.is_wanted() && !self.locked.load(Relaxed) && !self.locked.swap(true, Acquire) {
                return;
            }
        }
        let mut patience = Patience::default();
        while polite && self.is_wanted() && patience.0 < 128 {
            patience.wait();
        }
        self.waiting.fetch_add(1, Relaxed);
        while self.locked.load(Relaxed) || self.locked.swap(true, Acquire) {
            patience.wait();
        }
        self.waiting.fetch_sub(1, Relaxed);
    }

    #[cold]
    fn withdraw_bias(&self) {
        let slot = self.bias.swap(0, Relaxed) as usize % SLOTS;
        crate::heavy_fence(LightFence { asymmetric: true }, Scope::Process);
        let mut patience = Patience::default();
        // Acquire: pairs with the Release of `Guard`'s drop, so the owner's work is visible.
        while self.inside[slot].load(Acquire) {
            patience.wait();
        }
    }
}

/// Access to a lock's value.
pub struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// Whichever of `inside` and `locked` let this in.
    flag: &'a AtomicBool,
}

impl<T> Guard<'_, T> {
    /// Whether several threads of the program use the lock.
    #[inline(always)]
    pub fn is_contested(&self) -> bool {
        std::ptr::eq(self.flag, &self.lock.locked)
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: only one `Guard` of a lock exists at a time.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.flag.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::register_fences;

    fn lock<T>(value: T, asymmetric: bool) -> BiasedLock<T> {
        BiasedLock::new(value, LightFence { asymmetric })
    }

    #[test]
    fn the_owner_is_not_let_in_while_it_is_inside() {
        let lock = lock((), true);
        // SAFETY: the token is this thread's.
        unsafe {
            let guard = lock.lock(thread_token(), false);
            assert!(lock.lock_as_owner(thread_token()).is_none());
            drop(guard);
            assert!(lock.lock_as_owner(thread_token()).is_some());
        }
    }

    #[test]
    fn the_bias_goes_to_a_thread_that_posts_many_times_in_a_row() {
        let lock = lock((), true);
        // SAFETY: there is one thread, and each entry ends before the next.
        let is_locked = |identity, polite| unsafe { lock.lock(identity, polite) }.is_contested();
        assert!(!is_locked(100, false), "the first to come has it at once");
        assert!((0..2 * STREAK).all(|_| is_locked(101, true)), "probes do not earn it");
        for identity in 102..100 + 2 * SLOTS {
            assert!((0..STREAK).all(|_| is_locked(identity, false)));
            assert_eq!(is_locked(identity, false), identity >= 100 + SLOTS, "slots run out");
        }
    }

    #[test]
    fn threads_that_take_the_bias_in_turns_are_never_inside_together() {
        let (lock, entries) = (lock(0u64, register_fences()), 50 * u64::from(STREAK));
        let work = || {
            for _ in 0..entries {
                // SAFETY: the token is this thread's.
                let mut guard = unsafe { lock.lock(thread_token(), false) };
                *guard = std::hint::black_box(*guard) + 1;
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
        assert_eq!(*lock.lock_unbiased(), 4 * entries);
    }

    #[test]
    fn an_owner_and_another_thread_are_never_inside_together() {
        let lock = lock(0u64, register_fences());
        let add = |mut guard: Guard<'_, u64>| *guard = std::hint::black_box(*guard) + 1;
        let mut entries = 0;
        std::thread::scope(|scope| {
            let other = scope.spawn(|| (0..500).for_each(|_| add(lock.lock_unbiased())));
            while !other.is_finished() {
                // SAFETY: only this thread is the owner.
                add(unsafe { lock.lock(SOLE, false) });
                entries += 1;
            }
        });
        assert_eq!(*lock.lock_unbiased(), entries + 500);
    }
}
