//! An endpoint, with the desk on which its events wait for the call that can report them.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicUsize};

use api::{Endpoint, Poster, SharedEndpoint, internal};
use photon_core::engine::Engine;
use photon_core::{Event, Filter, Result};
use photon_sys::lock;

use crate::desk::Desk;

#[repr(align(128))]
pub struct Lane {
    pub endpoint: SharedEndpoint,
    pub poster: Poster,
    // Copies of what the desk says, so that a probe need not lock an empty one. They change only
    // inside the engine's gate, and no event is taken on their word outside it.
    waiting: AtomicI32,
    unretired: AtomicUsize,
    desk: Mutex<Desk>,
}

impl Lane {
    pub fn new(endpoint: Endpoint, backlog: usize, spare: usize) -> Self {
        let endpoint = internal::share(endpoint, backlog, spare);
        let (poster, (waiting, unretired, desk)) = (endpoint.poster(), Default::default());
        Self { endpoint, poster, waiting, unretired, desk }
    }

    /// Whether the desk has any of [`Desk::waiting`]'s `bits`.
    #[inline(always)]
    pub fn has(&self, bits: c_int) -> bool {
        self.waiting.load(Relaxed) & bits != 0
    }

    /// What this rank has started and not yet been told the end of.
    #[inline(always)]
    pub fn remaining(&self, engine: &Engine) -> usize {
        engine.outstanding(None) + self.unretired.load(Relaxed)
    }

    #[inline(always)]
    pub fn post<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        internal::post(&self.endpoint, work)
    }

    /// Runs a fast path. With `OWNER` it is tried only if that takes no lock.
    #[inline(always)]
    pub fn try_post<const OWNER: bool>(
        &self,
        work: impl FnOnce(&mut Engine) -> Option<()>,
    ) -> Option<()> {
        if OWNER { internal::try_post(&self.endpoint, work) } else { self.post(work) }
    }

    #[inline(never)]
    pub fn at_desk<T>(
        &self,
        engine: &mut Engine,
        work: impl FnOnce(&mut Desk, &mut Engine) -> T,
    ) -> T {
        let mut desk = lock(&self.desk);
        let result = work(&mut desk, engine);
        self.waiting.store(desk.waiting(), Relaxed);
        self.unretired.store(desk.unretired(None), Relaxed);
        if desk.take_news() {
            engine.stir();
        }
        result
    }

    #[cold]
    pub fn file(&self, engine: &mut Engine, event: Event) {
        self.at_desk(engine, |desk, _| desk.file(event));
    }

    /// Runs `work` at the desk, without polling.
    pub fn visit<T>(&self, work: impl FnOnce(&mut Desk, &mut Engine) -> T) -> T {
        self.post(|engine| self.at_desk(engine, work))
    }

    /// Files what has arrived, unless `look` finds something before that, and looks again.
    pub fn try_for<T>(
        &self,
        mut look: impl FnMut(&mut Desk) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        internal::probe(&self.endpoint, |engine| self.attempt(engine, &mut look))
    }

    /// Files what arrives until `look` finds something.
    pub fn wait_for<T>(&self, mut look: impl FnMut(&mut Desk) -> Result<Option<T>>) -> Result<T> {
        loop {
            let attempt = |engine: &mut Engine| self.attempt(engine, &mut look);
            if let Some(found) = internal::block(&self.endpoint, Filter::ANY, None, attempt)? {
                return Ok(found);
            }
        }
    }

    fn attempt<T>(
        &self,
        engine: &mut Engine,
        look: &mut impl FnMut(&mut Desk) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.at_desk(engine, |desk, engine| match look(desk)? {
            None => desk.collect(engine).and_then(|()| look(desk)),
            found => Ok(found),
        })
    }
}
