//! Exclusive access that costs its usual user two plain stores and a load.
//!
//! The gate is *biased* to one owner, who only says that it is inside. Anybody else is a guest: it
//! takes a lock, withdraws the bias, runs the heavy fence, and waits for the owner to leave. The
//! owner takes the bias back on its next entry. Once a second thread of the program turns up,
//! everybody takes the lock, until one of them has worked so often in a row that another heavy
//! fence would cost little beside that. Where the kernel has no heavy fence there is no bias.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, compiler_fence};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use photon_core::host::{Host, Scope};
use photon_core::sync::LightFence;

const NOBODY: usize = 0;
/// The identity of whoever has the `Endpoint`, which the borrow checker makes unique.
pub const SOLE: usize = 1;
/// How long a thread stays away between its tries, while a prober is finding events.
const PAUSES_NS: [u64; 3] = [500, 1500, 4000];
/// The posts and fruitful probes in a row that earn a thread the bias.
const STREAK: u32 = 2048;
/// How many threads can ever own one gate.
const SEATS: usize = 32;

/// An owner and its seat, as one word.
#[inline(always)]
const fn bias_of(identity: usize, seat: usize) -> u64 {
    identity as u64 * SEATS as u64 + seat as u64
}

/// Who may take the bias.
struct Claims {
    /// The last thread of the program to take the lock, and its posts since another did.
    last: usize,
    streak: u32,
    /// The identity in each seat. The first is [`SOLE`]'s.
    seats: Vec<usize>,
}

impl Claims {
    /// Notes an entry, and returns the thread's seat if it is to have the bias.
    fn note(&mut self, identity: usize, posting: bool) -> Option<usize> {
        self.streak = match std::mem::replace(&mut self.last, identity) {
            NOBODY => STREAK,
            last if last == identity => self.streak.saturating_add(posting.into()),
            _ => 0,
        };
        (self.streak >= STREAK).then_some(())?;
        let seat = self.seats.iter().position(|&seated| seated == identity);
        seat.or_else(|| {
            (self.seats.len() < SEATS).then(|| {
                self.seats.push(identity);
                self.seats.len() - 1
            })
        })
    }
}

pub struct Gate<T> {
    /// The owner and its seat, while it may enter without the lock; otherwise 0.
    bias: AtomicU64,
    /// Each is written only by the thread in that seat. It is never given to another, because a
    /// former owner may write it at any time before it finds the bias gone.
    inside: [AtomicBool; SEATS],
    locked: AtomicBool,
    /// Reached only under the lock, and absent without a heavy fence.
    claims: UnsafeCell<Option<Claims>>,
    /// The threads that wait for the lock and that a polite one lets go first.
    waiting: CachePadded<AtomicUsize>,
    /// Whether the last probe under the lock found something. Threads then take turns of a few
    /// microseconds, since changing hands costs more than a dozen calls.
    draining: CachePadded<AtomicBool>,
    host: Arc<dyn Host>,
    value: UnsafeCell<T>,
}

// SAFETY: the gate lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for Gate<T> {}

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

impl<T> Gate<T> {
    pub fn new(value: T, fence: LightFence, host: Arc<dyn Host>) -> Self {
        let (bias, inside, locked, waiting, draining) = Default::default();
        let claims =
            fence.asymmetric.then(|| Claims { last: NOBODY, streak: 0, seats: vec![SOLE] });
        let (claims, value) = (UnsafeCell::new(claims), UnsafeCell::new(value));
        Self { bias, inside, locked, claims, waiting, draining, host, value }
    }

    /// Enters if the gate is biased to `identity`.
    ///
    /// # Safety
    /// No two threads use one `identity` at once, and [`SOLE`] is not inside already.
    #[inline(always)]
    pub unsafe fn enter_as_owner(&self, identity: usize) -> Option<Inside<'_, T>> {
        let bias = if identity == SOLE { bias_of(SOLE, 0) } else { self.bias.load(Relaxed) };
        let flag = &self.inside[bias as usize % SEATS];
        // A thread must not touch another's flag. Nor may the owner get in twice, as a tracing
        // subscriber that uses the endpoint would try to.
        if identity != SOLE && (bias / SEATS as u64 != identity as u64 || flag.load(Relaxed)) {
            return None;
        }
        flag.store(true, Relaxed);
        let inside = Inside { gate: self, flag };
        // Pairs with the heavy fence in `withdraw_bias`: either the guest sees this inside, or this
        // sees the bias gone.
        compiler_fence(SeqCst);
        (self.bias.load(Relaxed) == bias).then_some(inside)
    }

    /// Enters as a thread of the program. A `polite` one lets waiting threads go first.
    ///
    /// # Safety
    /// As for [`enter_as_owner`](Self::enter_as_owner).
    #[inline(always)]
    pub unsafe fn enter(&self, identity: usize, polite: bool) -> Inside<'_, T> {
        // SAFETY: the caller's.
        let inside = unsafe { self.enter_as_owner(identity) };
        inside.unwrap_or_else(|| Inside { gate: self, flag: self.enter_locked(identity, polite) })
    }

    #[inline(never)]
    fn enter_locked(&self, identity: usize, polite: bool) -> &AtomicBool {
        self.lock(polite);
        // SAFETY: this thread has the lock.
        let claims = unsafe { &mut *self.claims.get() }.as_mut();
        let Some(seat) = claims.and_then(|claims| claims.note(identity, !polite)) else {
            return &self.locked;
        };
        self.inside[seat].store(true, Relaxed);
        self.bias.store(bias_of(identity, seat), Relaxed);
        self.locked.store(false, Release);
        &self.inside[seat]
    }

    /// Enters without any claim to the bias.
    pub fn visit(&self) -> Inside<'_, T> {
        self.lock(false);
        Inside { gate: self, flag: &self.locked }
    }

    /// Forgets the owner, when an `Endpoint` becomes a `SharedEndpoint`.
    pub fn disown(&self) {
        let _inside = self.visit();
        // SAFETY: this thread has the lock.
        unsafe { &mut *self.claims.get() }.iter_mut().for_each(|claims| claims.last = NOBODY);
    }

    /// For a thread that is inside: whether it came in as the owner, and nobody else has come since.
    #[inline(always)]
    pub fn is_biased(&self) -> bool {
        self.bias.load(Relaxed) != 0
    }

    /// Whether the owner is inside just now. It is only a hint.
    pub fn is_occupied(&self) -> bool {
        self.inside[self.bias.load(Relaxed) as usize % SEATS].load(Relaxed)
    }

    /// Whether some thread waits to enter.
    pub fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    /// Whether the last probe under the lock found something.
    #[inline(always)]
    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    #[inline]
    pub fn set_draining(&self, draining: bool) {
        if self.is_draining() != draining {
            self.draining.store(draining, Relaxed);
        }
    }

    #[inline]
    fn lock(&self, polite: bool) {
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
        let seat = self.bias.swap(0, Relaxed) as usize % SEATS;
        self.host.heavy_fence(Scope::Process);
        let mut patience = Patience::default();
        // Acquire: pairs with the Release of `Inside`'s drop, so the owner's work is visible.
        while self.inside[seat].load(Acquire) {
            patience.wait();
        }
    }
}

/// Access to a gate's value.
pub struct Inside<'a, T> {
    gate: &'a Gate<T>,
    /// Whichever of `inside` and `locked` let this in.
    flag: &'a AtomicBool,
}

impl<T> Inside<'_, T> {
    /// Whether several threads of the program use the gate.
    #[inline(always)]
    pub fn is_contested(&self) -> bool {
        std::ptr::eq(self.flag, &self.gate.locked)
    }
}

impl<T> Deref for Inside<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: only one `Inside` of a gate exists at a time.
        unsafe { &*self.gate.value.get() }
    }
}

impl<T> DerefMut for Inside<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.gate.value.get() }
    }
}

impl<T> Drop for Inside<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.flag.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system::{System, register_fences, thread_token};

    fn gate<T>(value: T, asymmetric: bool) -> Gate<T> {
        let system = Arc::new(System::new(1, asymmetric, false).unwrap());
        Gate::new(value, system.fence, system)
    }

    #[test]
    fn the_owner_is_not_let_in_while_it_is_inside() {
        let gate = gate((), true);
        // SAFETY: the token is this thread's.
        unsafe {
            let inside = gate.enter(thread_token(), false);
            assert!(gate.enter_as_owner(thread_token()).is_none());
            drop(inside);
            assert!(gate.enter_as_owner(thread_token()).is_some());
        }
    }

    #[test]
    fn the_bias_goes_to_a_thread_that_posts_many_times_in_a_row() {
        let gate = gate((), true);
        // SAFETY: there is one thread, and each entry ends before the next.
        let is_locked = |identity, polite| unsafe { gate.enter(identity, polite) }.is_contested();
        assert!(!is_locked(100, false), "the first to come has it at once");
        assert!((0..2 * STREAK).all(|_| is_locked(101, true)), "probes do not earn it");
        for identity in 102..100 + 2 * SEATS {
            assert!((0..STREAK).all(|_| is_locked(identity, false)));
            assert_eq!(is_locked(identity, false), identity >= 100 + SEATS, "seats run out");
        }
    }

    #[test]
    fn threads_that_take_the_bias_in_turns_are_never_inside_together() {
        let (gate, entries) = (gate(0u64, register_fences()), 50 * u64::from(STREAK));
        let work = || {
            for _ in 0..entries {
                // SAFETY: the token is this thread's.
                let mut inside = unsafe { gate.enter(thread_token(), false) };
                *inside = std::hint::black_box(*inside) + 1;
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
        assert_eq!(*gate.visit(), 4 * entries);
    }

    #[test]
    fn an_owner_and_a_guest_are_never_inside_together() {
        let gate = gate(0u64, register_fences());
        let add = |mut inside: Inside<'_, u64>| *inside = std::hint::black_box(*inside) + 1;
        let mut entries = 0;
        std::thread::scope(|scope| {
            let guest = scope.spawn(|| (0..500).for_each(|_| add(gate.visit())));
            while !guest.is_finished() {
                // SAFETY: only this thread is the owner.
                add(unsafe { gate.enter(SOLE, false) });
                entries += 1;
            }
        });
        assert_eq!(*gate.visit(), entries + 500);
    }
}
