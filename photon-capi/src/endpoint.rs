//! An endpoint, with the events that wait for the call that can report them.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicUsize};

use api::internal::c::{self, Exclusive, Name};
use api::{Endpoint, Event, Poster, Result, SharedEndpoint};
use photon_sys::lock;

use crate::abi;
use crate::deferred::Deferred;

#[repr(align(128))]
pub struct CEndpoint {
    pub shared: SharedEndpoint,
    pub poster: Poster,
    // Copies of what `deferred` says, so that a probe need not lock it while it is empty. They change
    // only while the endpoint is `Exclusive`, and no event is taken on their word at other times.
    waiting: AtomicI32,
    unretired: AtomicUsize,
    deferred: Mutex<Deferred>,
}

impl CEndpoint {
    pub fn new(endpoint: Endpoint, backlog: usize, spare: usize) -> Self {
        let shared = c::share(endpoint, backlog, spare);
        let (poster, (waiting, unretired, deferred)) = (shared.poster(), Default::default());
        Self { shared, poster, waiting, unretired, deferred }
    }

    /// Whether any of [`Deferred::waiting`]'s `bits` is set.
    #[inline(always)]
    pub fn has(&self, bits: c_int) -> bool {
        self.waiting.load(Relaxed) & bits != 0
    }

    /// What this rank has started and not yet been told the end of.
    #[inline(always)]
    pub fn remaining(&self, inside: &Exclusive<'_>) -> usize {
        inside.outstanding(None) + self.unretired.load(Relaxed)
    }

    #[inline(never)]
    pub fn with_deferred<T>(
        &self,
        inside: &mut Exclusive<'_>,
        work: impl FnOnce(&mut Deferred, &mut Exclusive<'_>) -> T,
    ) -> T {
        let mut deferred = lock(&self.deferred);
        let result = work(&mut deferred, inside);
        self.waiting.store(deferred.waiting(), Relaxed);
        self.unretired.store(deferred.unretired(None), Relaxed);
        if deferred.take_news() {
            inside.wake();
        }
        result
    }

    #[cold]
    pub fn defer(&self, inside: &mut Exclusive<'_>, event: Event) {
        self.with_deferred(inside, |deferred, _| deferred.add(event));
    }

    /// Runs `work` as one step, without polling. It reaches the endpoint only through its argument.
    pub fn enter<T>(&self, work: impl FnOnce(&mut Deferred, &mut Exclusive<'_>) -> T) -> T {
        c::exclusively(&self.shared, |inside| self.with_deferred(inside, work))
    }

    pub fn edit<T>(&self, work: impl FnOnce(&mut Deferred) -> T) -> T {
        self.enter(|deferred, _| work(deferred))
    }

    /// Defers what has arrived, unless `look` finds something before that, and looks again.
    pub fn try_for<T>(
        &self,
        mut look: impl FnMut(&mut Deferred) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        c::probe_by(&self.shared, None, |inside| self.attempt(inside, &mut look))
    }

    /// Defers what arrives until `look` finds something, or the endpoint's time limit is met.
    pub fn wait_for<T>(
        &self,
        call: Name,
        mut look: impl FnMut(&mut Deferred) -> Result<Option<T>>,
    ) -> Result<T> {
        loop {
            let found = c::wait_by(&self.shared, call, (abi::ANY, None), |inside| {
                self.attempt(inside, &mut look)
            });
            if let Some(found) = found? {
                return Ok(found);
            }
        }
    }

    fn attempt<T>(
        &self,
        inside: &mut Exclusive<'_>,
        look: &mut impl FnMut(&mut Deferred) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.with_deferred(inside, |deferred, inside| match look(deferred)? {
            None => deferred.collect(inside).and_then(|()| look(deferred)),
            found => Ok(found),
        })
    }
}
