//! The lock around one port's domain, which the port shares with whoever registers memory.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Mutex, MutexGuard, TryLockError};

use photon_core::backend::Access;
use photon_sys::{EventFd, lock};

use crate::memory::{Enrolment, Registrar};
use crate::traffic::Traffic;

thread_local! {
    /// The lock that this thread holds.
    static HELD: Cell<*const DomainLock> = const { Cell::new(std::ptr::null()) };
}

/// Held by the one thread that may use parked locks.
static INTERRUPTION: Mutex<()> = Mutex::new(());

/// What an allocator's hook leaves for the lock's next holder. The hook may have interrupted the
/// provider under a lock of its own, which registering would take again.
enum Chore {
    Register(Enrolment, NonNull<u8>, usize, Access),
    Release(Enrolment),
}

// SAFETY: the pointer is only handed to the provider.
unsafe impl Send for Chore {}

struct Inside {
    /// `None` once the port is dropped.
    traffic: Option<Traffic>,
    chores: Receiver<Chore>,
}

/// One port's share of the backend.
pub struct DomainLock {
    inside: Mutex<Inside>,
    chores: Sender<Chore>,
    has_chores: AtomicBool,
    registrar: Registrar,
    /// Readable while there is news that the provider will not signal.
    pub bell: EventFd,
    /// How many threads want the lock to register or release. A polling port gives way to them.
    waiters: AtomicUsize,
    /// Whether the lock's holder was interrupted by an allocator's hook, and waits for or holds
    /// [`INTERRUPTION`].
    parked: AtomicBool,
}

/// A held lock.
pub struct Guard<'a>(MutexGuard<'a, Inside>);

impl DomainLock {
    pub fn new(traffic: Traffic, registrar: Registrar, bell: EventFd) -> Self {
        let (sender, chores) = channel();
        Self {
            inside: Mutex::new(Inside { traffic: Some(traffic), chores }),
            chores: sender,
            has_chores: AtomicBool::new(false),
            registrar,
            bell,
            waiters: AtomicUsize::new(0),
            parked: AtomicBool::new(false),
        }
    }

    /// Whether this thread is inside a call of some port, and got here through an allocator.
    pub fn is_interrupted() -> bool {
        !HELD.get().is_null()
    }

    /// Takes the lock for the port.
    #[inline(always)]
    pub fn lock_for_port(&self) -> Guard<'_> {
        // Relaxed: only a hint. The mutex is unfair, and a poller would keep it for ever.
        while self.waiters.load(Relaxed) != 0 {
            std::thread::yield_now();
        }
        self.hold()
    }

    /// Takes the lock for anybody else. The thread must not be interrupted.
    pub fn lock_with_priority(&self) -> Guard<'_> {
        self.waiters.fetch_add(1, Relaxed);
        let guard = self.hold();
        self.waiters.fetch_sub(1, Relaxed);
        guard
    }

    #[inline(always)]
    fn hold(&self) -> Guard<'_> {
        let guard = Guard(lock(&self.inside));
        HELD.set(self);
        if self.has_chores.load(Relaxed) {
            self.do_chores(&guard.0.chores);
        }
        guard
    }

    #[cold]
    fn do_chores(&self, chores: &Receiver<Chore>) {
        // Acquire: pairs with the Release in `leave`.
        while self.has_chores.swap(false, Acquire) {
            chores.try_iter().for_each(|chore| self.attend_to(chore));
        }
    }

    fn attend_to(&self, chore: Chore) {
        match chore {
            Chore::Register(plan, start, len, access) => {
                // SAFETY: a provider on sockets touches the memory only in its progress, and a
                // release that was asked for meanwhile is done before any.
                let done = unsafe { self.registrar.carry_out(plan, start, len, access) };
                if let Err(code) = done {
                    tracing::error!(code, "libfabric cannot register {len} bytes for an allocator");
                }
            }
            Chore::Release(enrolment) => drop(enrolment),
        }
    }

    /// # Safety
    /// The memory stays as `access` needs it until the result is released.
    pub unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<Enrolment, c_int> {
        if self.registrar.is_predictable() && (access == Access::Local || Self::is_interrupted()) {
            let plan = self.registrar.plan(start);
            if access != Access::Local {
                self.leave(Chore::Register(plan.clone(), start, len, access));
            }
            return Ok(plan);
        }
        // SAFETY: as the caller promises.
        self.with_domain(|| unsafe { self.registrar.register(start, len, access) })
    }

    pub fn release(&self, enrolment: Enrolment) {
        if self.registrar.is_predictable() && Self::is_interrupted() {
            self.leave(Chore::Release(enrolment));
        } else {
            self.with_domain(|| drop(enrolment));
        }
    }

    fn leave(&self, chore: Chore) {
        // It cannot fail: the receiver is a part of `self`.
        let _ = self.chores.send(chore);
        self.has_chores.store(true, Release);
    }

    /// Runs `work`, which registers or releases, while no other thread runs in the domain.
    ///
    /// An interrupted thread cannot wait for a lock: it may be its own, or that of a thread that is
    /// interrupted too and wants this one's. So it lends out its lock, and borrows what others
    /// lend.
    fn with_domain<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: the guard that set the pointer borrows the lock, and is further up this stack.
        let Some(own) = (unsafe { HELD.get().as_ref() }) else {
            let _guard = self.lock_with_priority();
            return work();
        };
        // Release: pairs with the Acquire below, so a borrower sees the domain as it was left.
        let again = own.parked.swap(true, Release);
        let turn = (!again).then(|| lock(&INTERRUPTION));
        self.waiters.fetch_add(1, Relaxed);
        let _guard = loop {
            match self.inside.try_lock() {
                Ok(guard) => break Some(guard),
                Err(TryLockError::Poisoned(poisoned)) => break Some(poisoned.into_inner()),
                // Its holder cannot go on before it has had its own turn.
                Err(TryLockError::WouldBlock) if self.parked.load(Acquire) => break None,
                Err(TryLockError::WouldBlock) => std::thread::yield_now(),
            }
        };
        self.waiters.fetch_sub(1, Relaxed);
        let was_parked = self.parked.swap(true, Relaxed);
        let result = work();
        // Relaxed: the mutexes order these.
        self.parked.store(was_parked, Relaxed);
        own.parked.store(again, Relaxed);
        drop(turn);
        result
    }
}

impl Deref for Guard<'_> {
    type Target = Option<Traffic>;

    fn deref(&self) -> &Self::Target {
        &self.0.traffic
    }
}

impl DerefMut for Guard<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0.traffic
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        HELD.set(std::ptr::null());
    }
}
