//! Event dispatchers that one can sleep on.

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;
use photon_sys::{EventFd, lock};

use super::abi::{self, Agent, Event, Handle};
use super::{Adapter, Failure, Outcome, Owned, check};

/// DAT offers no descriptor, but it calls an agent once when a notification object is triggered.
pub(super) struct Bell {
    descriptor: EventFd,
    rung: AtomicBool,
}

/// The agent, which runs on a provider's thread.
unsafe extern "C" fn ring(bell: *const Bell, _dispatcher: Handle) {
    // SAFETY: the adapter keeps the bell until it is closed, when its events have stopped.
    let bell = unsafe { &*bell };
    bell.rung.store(true, Relaxed);
    bell.descriptor.raise();
}

/// An event dispatcher, with a notification object of its own.
pub(crate) struct Dispatcher {
    pub(super) raw: Owned,
    notifier: Owned,
    bell: Arc<Bell>,
    /// Whether the bell serves the adapter's asynchronous errors too.
    takes_errors: bool,
    enabled: bool,
    /// An event that `arm` found.
    early: Option<Event>,
    adapter: Arc<Adapter>,
}

// SAFETY: the pointers in an event are only handles.
unsafe impl Send for Dispatcher {}

impl Dispatcher {
    /// A dispatcher for `len` events of the kinds in `flags`.
    pub fn new(adapter: &Arc<Adapter>, len: u32, flags: u32, takes_errors: bool) -> Outcome<Self> {
        let (dat, ia) = (adapter.dat, adapter.raw.handle);
        let descriptor = EventFd::new().map_err(|_| Failure(abi::INSUFFICIENT_RESOURCES))?;
        let bell = Arc::new(Bell { descriptor, rung: AtomicBool::new(false) });
        lock(&adapter.bells).push(bell.clone());
        // SAFETY: the fields are dropped in the order dispatcher, notifier, adapter.
        unsafe {
            let notifier =
                Owned::new(dat.cno_free, |place| (dat.cno_create)(ia, Self::agent(&bell), place))?;
            let raw = Owned::new(dat.evd_free, |place| {
                (dat.evd_create)(ia, len as i32, notifier.handle, flags, place)
            })?;
            if takes_errors {
                check((dat.evd_modify_cno)(adapter.errors, notifier.handle))?;
            }
            Ok(Self {
                raw,
                notifier,
                bell,
                takes_errors,
                enabled: true,
                early: None,
                adapter: adapter.clone(),
            })
        }
    }

    fn agent(bell: &Arc<Bell>) -> Agent {
        Agent { data: Arc::as_ptr(bell).cast(), function: ring as *const _ }
    }

    #[inline]
    fn dequeue(&self, dispatcher: Handle) -> Outcome<Option<Event>> {
        let mut event = Event::zeroed();
        // SAFETY: the dispatcher is live, and the event is writable.
        match check(unsafe { (self.adapter.dat.evd_dequeue)(dispatcher, &mut event) }) {
            Err(failure) if failure.is(abi::QUEUE_EMPTY) => Ok(None),
            outcome => outcome.map(|()| Some(event)),
        }
    }

    #[inline]
    pub fn next(&mut self) -> Outcome<Option<Event>> {
        if self.early.is_some() { Ok(self.early.take()) } else { self.dequeue(self.raw.handle) }
    }

    /// The adapter's next asynchronous error, if this dispatcher takes them.
    pub fn next_error(&mut self) -> Option<Event> {
        self.takes_errors.then(|| self.dequeue(self.adapter.errors).ok()?)?
    }

    /// Spares the provider's thread an interrupt per event, from when the bell has rung until the
    /// next [`arm`](Self::arm).
    #[inline]
    pub fn rest(&mut self) {
        if self.enabled && self.bell.rung.load(Relaxed) {
            self.enabled = false;
            // SAFETY: the dispatcher is live.
            unsafe { (self.adapter.dat.evd_disable)(self.raw.handle) };
        }
    }

    /// Clears the descriptor, and has the next event ring it. Says whether none is waiting.
    pub fn arm(&mut self) -> bool {
        let dat = self.adapter.dat;
        // SAFETY: both objects are live. An agent is called only once. It is set again before the
        // wait resets the trigger, so that no event finds none.
        unsafe {
            if self.bell.descriptor.clear() {
                self.bell.rung.store(false, Relaxed);
                (dat.cno_modify_agent)(self.notifier.handle, Self::agent(&self.bell));
                (dat.cno_wait)(self.notifier.handle, 0, &mut null_mut());
            }
            if !std::mem::replace(&mut self.enabled, true) {
                (dat.evd_enable)(self.raw.handle);
            }
        }
        self.early = self.next().ok().flatten();
        self.early.is_none()
    }

    /// Makes the descriptor readable until the next [`arm`](Self::arm).
    pub fn wake(&self) {
        self.bell.descriptor.raise();
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.bell.descriptor.as_fd()
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        if self.adapter.is_inherited() {
            return;
        }
        let dat = self.adapter.dat;
        // SAFETY: the objects are live.
        unsafe {
            if self.takes_errors {
                (dat.evd_modify_cno)(self.adapter.errors, null_mut());
            }
            (dat.evd_disable)(self.raw.handle);
        }
    }
}
