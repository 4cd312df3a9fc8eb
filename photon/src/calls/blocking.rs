//! Transfers and atomics that return when they have ended.

use std::sync::atomic::Ordering::Relaxed;

use photon_core::engine::{self, Engine, Ticket, Told};
use photon_core::memory::Span;
use photon_core::{AtomicOp, Notify, RemoteAddress, Result, error};

use super::Handle;

impl<const SHARED: bool> Handle<SHARED> {
    #[inline]
    pub fn put_blocking(&self, peer: usize, from: Span<'_>, to: RemoteAddress) -> Result<()> {
        if self.post(|engine| engine.try_put(peer, from, &to, Notify::NONE)).is_some() {
            return Ok(());
        }
        // SAFETY: `run` returns only when the operation has let go of the slice.
        self.run(Some(peer), |engine, told| unsafe { engine.put(peer, &[(from, to)], None, told) })
            .map(drop)
    }

    /// The span comes from a `Destination`.
    #[inline(always)]
    pub fn get_blocking(&self, peer: usize, to: Span<'_>, from: RemoteAddress) -> Result<()> {
        // SAFETY: the span may be written.
        match quickly!(self, |engine| unsafe { engine.try_get(peer, to, &from, Notify::NONE) }) {
            Some(()) => Ok(()),
            None => self.get_blocking_slowly(&(peer, (to, from))),
        }
    }

    #[inline(never)]
    fn get_blocking_slowly(&self, &(peer, part): &(usize, engine::Part<'_>)) -> Result<()> {
        // SAFETY: as above.
        if let Some(result) = unsafe { self.ask(peer, (Some(part.0), &part.1), None) } {
            return result.map(drop);
        }
        // SAFETY: as above.
        let copy = |engine: &mut Engine| unsafe {
            engine.try_any_get(peer, part.0, &part.1, Notify::NONE)
        };
        if self.post(copy).is_some() {
            return Ok(());
        }
        // SAFETY: as above, and `run` returns only when the operation has let go of it.
        self.run(Some(peer), |engine, told| unsafe { engine.get(peer, &[part], told) }).map(drop)
    }

    #[inline(always)]
    pub fn atomic_blocking(&self, peer: usize, word: RemoteAddress, op: AtomicOp) -> Result<u64> {
        match quickly!(self, |engine| engine.try_atomic(peer, &word, op, Notify::NONE)) {
            Some(old) => Ok(old),
            None => self.atomic_blocking_slowly(&(peer, word, op)),
        }
    }

    #[inline(never)]
    fn atomic_blocking_slowly(
        &self,
        &(peer, word, op): &(usize, RemoteAddress, AtomicOp),
    ) -> Result<u64> {
        // SAFETY: there is no span.
        if let Some(result) = unsafe { self.ask(peer, (None, &word), Some(op)) } {
            return result;
        }
        if let Some(old) = self.post(|engine| engine.try_atomic(peer, &word, op, Notify::NONE)) {
            return Ok(old);
        }
        // SAFETY: there is no result to store.
        self.run(None, |engine, told| unsafe { engine.atomic(peer, word, op, None, told) })
    }

    /// Runs a get or an atomic whose answer is awaited on the spot, if it can be.
    ///
    /// # Safety
    /// The span may be written.
    #[inline(always)]
    unsafe fn ask(
        &self,
        peer: usize,
        places: (Option<Span<'_>>, &RemoteAddress),
        atomic: Option<AtomicOp>,
    ) -> Option<Result<u64>> {
        (!self.state.oversubscribed).then_some(())?;
        // SAFETY: the caller's, and `redeem` returns only when the request has let go of the span.
        let asked = quickly!(self, |engine| unsafe {
            engine
                .try_ask(peer, places, atomic)
                .or_else(|| self.ask_far(engine, peer, places, atomic))
        })?;
        Some(asked.or_else(|ticket| self.redeem(places.0.map(|_| peer), || Ok(ticket))))
    }

    /// # Safety
    /// As for [`ask`](Self::ask).
    #[inline(always)]
    unsafe fn ask_far(
        &self,
        engine: &mut Engine,
        peer: usize,
        places: (Option<Span<'_>>, &RemoteAddress),
        atomic: Option<AtomicOp>,
    ) -> Option<Result<u64, Ticket>> {
        // SAFETY: the caller's.
        let asked = unsafe { engine.try_round_trip(peer, places, atomic) }?;
        self.state.probed.store(true, Relaxed);
        Some(asked)
    }

    /// Posts an operation, and waits for its result. `peer` is given up if the wait unwinds, since
    /// the operation may be using the caller's slice.
    pub fn run(
        &self,
        peer: Option<usize>,
        post: impl FnOnce(&mut Engine, Told<'_>) -> Result<()>,
    ) -> Result<u64> {
        self.redeem(peer, || self.post_for_ticket(post))
    }

    #[inline(never)]
    fn redeem(&self, peer: Option<usize>, ticket: impl FnOnce() -> Result<Ticket>) -> Result<u64> {
        let unwinding = Unwinding { handle: self, peer };
        let result = ticket().and_then(|ticket| {
            let redeem = |engine: &mut Engine| {
                engine.progress();
                engine.redeem(&ticket).transpose()
            };
            self.block(None, None, redeem).map(|value| value.unwrap_or_default())
        });
        std::mem::forget(unwinding);
        result
    }

    fn post_for_ticket(
        &self,
        post: impl FnOnce(&mut Engine, Told<'_>) -> Result<()>,
    ) -> Result<Ticket> {
        self.post(|engine| {
            let ticket = engine.ticket();
            post(engine, Told::Waiter(&ticket)).inspect_err(|_| engine.cancel(&ticket))?;
            Ok(ticket)
        })
    }
}

struct Unwinding<'a, const SHARED: bool> {
    handle: &'a Handle<SHARED>,
    peer: Option<usize>,
}

impl<const SHARED: bool> Drop for Unwinding<'_, SHARED> {
    fn drop(&mut self) {
        if let Some(peer) = self.peer {
            let error = error!(Transport, "a blocking call to it was cut short by a panic");
            self.handle.post(|engine| engine.lose(peer, error));
        }
    }
}
