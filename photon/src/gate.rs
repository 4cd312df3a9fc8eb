//! Exclusive access that costs its usual user two plain stores and a load.
//!
//! The gate is *biased* to one owner, who only says that it is inside. Anybody else is a guest: it
//! takes a lock, withdraws the bias, runs the heavy fence, and waits for the owner to leave. The
//! owner takes the bias back on its next entry. If a second thread of the program turns up, or
//! the kernel has no heavy fence, the bias is given up for good, and everybody takes the lock.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use photon_core::host::{Host, Scope};
use photon_core::sync::LightFence;

const NOBODY: usize = 0;
/// The identity of whoever has the `Endpoint`, which the borrow checker makes unique.
pub const SOLE: usize = 1;
const MANY: usize = 2;

pub struct Gate<T> {
    /// The owner, while it may enter without the lock.
    bias: AtomicUsize,
    /// Written only by the owner.
    inside: AtomicBool,
    locked: AtomicBool,
    /// Who may take the bias. It changes only under the lock.
    owner: AtomicUsize,
    /// The threads that wait for the lock and that a polite one lets go first.
    waiting: CachePadded<AtomicUsize>,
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
        let (bias, inside, locked, waiting) = Default::default();
        let owner = AtomicUsize::new(if fence.asymmetric { NOBODY } else { MANY });
        Self { bias, inside, locked, owner, waiting, host, value: UnsafeCell::new(value) }
    }

    /// Enters if the gate is biased to `identity`.
    ///
    /// # Safety
    /// No two threads use one `identity` at once, and [`SOLE`] is not inside already.
    #[inline(always)]
    pub unsafe fn enter_as_owner(&self, identity: usize) -> Option<Inside<'_, T>> {
        // A thread that is not the owner must not touch `inside`. Nor may the owner get in twice,
        // as a tracing subscriber that uses the endpoint would try to.
        if identity != SOLE && (self.bias.load(Relaxed) != identity || self.inside.load(Relaxed)) {
            return None;
        }
        self.inside.store(true, Relaxed);
        let inside = Inside { gate: self, flag: &self.inside };
        // Pairs with the heavy fence in `withdraw_bias`: either the guest sees this inside, or this
        // sees the bias gone.
        compiler_fence(SeqCst);
        (self.bias.load(Relaxed) == identity).then_some(inside)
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
        let owner = self.owner.load(Relaxed);
        if owner != NOBODY && owner != identity {
            self.owner.store(MANY, Relaxed);
            return &self.locked;
        }
        self.owner.store(identity, Relaxed);
        self.inside.store(true, Relaxed);
        self.bias.store(identity, Relaxed);
        self.locked.store(false, Release);
        &self.inside
    }

    /// Enters without any claim to the bias.
    pub fn visit(&self) -> Inside<'_, T> {
        self.lock(false);
        Inside { gate: self, flag: &self.locked }
    }

    /// Forgets the owner, when an `Endpoint` becomes a `SharedEndpoint`.
    pub fn disown(&self) {
        let _inside = self.visit();
        let _ = self.owner.compare_exchange(SOLE, NOBODY, Relaxed, Relaxed);
    }

    /// Whether some thread waits to enter.
    pub fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    #[inline]
    fn lock(&self, polite: bool) {
        if (polite && self.is_wanted()) || self.locked.swap(true, Acquire) {
            self.queue(polite);
        }
        if self.bias.load(Relaxed) != NOBODY {
            self.withdraw_bias();
        }
    }

    #[cold]
    fn queue(&self, polite: bool) {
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
        self.bias.store(NOBODY, Relaxed);
        self.host.heavy_fence(Scope::Process);
        let mut patience = Patience::default();
        // Acquire: pairs with the Release of `Inside`'s drop, so the owner's work is visible.
        while self.inside.load(Acquire) {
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
