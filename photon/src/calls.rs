//! How a call reaches the engine, for an `Endpoint` and a `SharedEndpoint` alike.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use photon_core::engine::{self, Engine, Ticket, Told, check_parts};
use photon_core::memory::Span;
use photon_core::{AtomicOp, Event, Filter, MAX_SLICE, Notify, RemoteAddress, Result, error};

use crate::Part;
use crate::gate::{Inside, SOLE};
use crate::job::Job;
use crate::station::{State, Station};
use crate::system::thread_token;

/// For each post that another thread made since the last probe, the next one holds off this long.
const HOLD_OFF_NS: u64 = 200;
const MAX_HOLD_OFF_NS: u64 = 5000;

/// A way to one endpoint. Unless it is `SHARED`, it is the only one, and its holder calls it only
/// through `&mut`.
#[derive(Clone)]
pub struct Handle<const SHARED: bool> {
    pub station: Arc<Station>,
    pub job: Arc<Job>,
}

impl<const SHARED: bool> Handle<SHARED> {
    #[inline(always)]
    fn identity() -> usize {
        if SHARED { thread_token() } else { SOLE }
    }

    #[inline(always)]
    pub fn enter(&self, polite: bool) -> Inside<'_, State> {
        // SAFETY: a token is one thread's, and the sole handle is borrowed mutably.
        unsafe { self.station.gate.enter(Self::identity(), polite) }
    }

    /// Runs a post, or anything else that does not poll.
    #[inline(always)]
    pub fn post<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        let mut state = self.enter(false);
        let result = work(&mut state.engine);
        if SHARED {
            if state.is_contested() {
                (state.poster, state.posts) = (Self::identity(), state.posts.saturating_add(1));
            }
            self.station.wake_if_changed(&state);
        }
        result
    }

    /// Runs a probe, or other work that makes progress and is repeated until it gives something.
    #[inline(always)]
    pub fn poll<T>(
        &self,
        work: impl FnOnce(&mut Engine) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if SHARED && self.station.hold_off.load(Relaxed) != 0 {
            self.hold_off();
        }
        let mut state = self.enter(SHARED);
        self.station.probed.store(true, Relaxed);
        let result = work(&mut state.engine);
        if SHARED {
            if state.posts != 0 {
                self.note_posts(&mut state, matches!(result, Ok(None)));
            }
            self.station.wake_if_changed(&state);
        }
        result
    }

    /// Each turn at the engine pulls its cache lines away from a thread that is posting. So a prober
    /// that found nothing stays away for a moment, the longer the more was posted.
    #[cold]
    fn note_posts(&self, state: &mut State, empty: bool) {
        if empty {
            let posts = u64::from(std::mem::take(&mut state.posts));
            if state.poster != Self::identity() {
                self.station.hold_off.store((posts * HOLD_OFF_NS).min(MAX_HOLD_OFF_NS), Relaxed);
            }
        }
    }

    #[cold]
    fn hold_off(&self) {
        let until = Instant::now() + Duration::from_nanos(self.station.hold_off.swap(0, Relaxed));
        while Instant::now() < until {
            std::hint::spin_loop();
        }
    }

    #[inline(always)]
    pub fn probe(&self, filter: Filter) -> Result<Option<Event>> {
        let result = self.poll(|engine| engine.probe(filter));
        if self.station.crowded && matches!(result, Ok(None)) {
            std::thread::yield_now();
        }
        result
    }

    pub fn probe_batch(
        &self,
        filter: Filter,
        events: &mut Vec<Event>,
        most: usize,
    ) -> Result<usize> {
        let before = events.len();
        let found = self.poll(|engine| {
            while events.len() - before < most {
                match engine.probe(filter) {
                    Ok(Some(event)) => events.push(event),
                    Err(error) if events.len() == before => return Err(error),
                    _ => break,
                }
            }
            Ok((events.len() > before).then_some(()))
        })?;
        if self.station.crowded && found.is_none() {
            std::thread::yield_now();
        }
        Ok(events.len() - before)
    }

    #[inline(always)]
    pub fn put(
        &self,
        peer: usize,
        from: Span<'_>,
        to: RemoteAddress,
        notify: Notify<'_>,
    ) -> Result<()> {
        self.post(|engine| {
            let allowed = from.size() <= MAX_SLICE || from.is_registered();
            if allowed && engine.try_put(peer, from, &to, notify).is_some() {
                return Ok(());
            }
            put_parts(engine, peer, &[(from, to)], None, notify)
        })
    }

    #[inline(always)]
    pub fn get(
        &self,
        peer: usize,
        to: Span<'_>,
        from: RemoteAddress,
        notify: Notify<'_>,
    ) -> Result<()> {
        self.post(|engine| {
            // SAFETY: the span comes from a `Destination`.
            if to.is_registered() && unsafe { engine.try_get(peer, to, &from, notify) }.is_some() {
                return Ok(());
            }
            get_parts(engine, peer, &[(to, from)], notify)
        })
    }

    /// The old value is also stored in `result`, which comes from a `Destination`.
    #[inline(always)]
    pub fn atomic(
        &self,
        peer: usize,
        word: RemoteAddress,
        op: AtomicOp,
        result: Option<Span<'_>>,
        notify: Notify<'_>,
    ) -> Result<()> {
        let result = result.map(|span| held(span)?.part(0, 8)).transpose()?;
        self.post(|engine| match engine.try_atomic(peer, &word, op, notify) {
            Some(old) => {
                if let Some(span) = result {
                    // SAFETY: the span has 8 bytes that may be written.
                    unsafe { span.start().cast::<u64>().write_unaligned(old) };
                }
                Ok(())
            }
            // SAFETY: the span may be written, and the operation holds its memory.
            None => unsafe { engine.atomic(peer, word, op, result, Told::Ids(notify)) },
        })
    }

    #[inline(always)]
    pub fn send(&self, peer: usize, from: Span<'_>, id: u64, local: Option<u64>) -> Result<()> {
        self.post(|engine| match engine.try_send(peer, from, id, local) {
            Some(()) => Ok(()),
            None => engine.send(peer, from, id, local),
        })
    }

    /// Posts an operation, and waits for its result. `peer` is given up if the wait unwinds, since
    /// the operation may be using the caller's slice.
    #[inline(never)]
    pub fn run(
        &self,
        peer: Option<usize>,
        post: impl FnOnce(&mut Engine, Told<'_>) -> Result<()>,
    ) -> Result<u64> {
        let unwinding = Unwinding { handle: self, peer };
        let result = self.post_for_ticket(post).and_then(|ticket| {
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

/// Refuses a plain slice as the destination of an operation that outlives its post.
#[inline]
fn held(span: Span<'_>) -> Result<Span<'_>> {
    if span.is_registered() {
        return Ok(span);
    }
    Err(error!(
        InvalidArgument,
        "a posted get needs a Buffer or a Region to land in; only the blocking get takes a slice"
    ))
}

#[inline(never)]
pub fn put_parts(
    engine: &mut Engine,
    peer: usize,
    parts: &[engine::Part<'_>],
    signal: Option<(RemoteAddress, AtomicOp)>,
    notify: Notify<'_>,
) -> Result<()> {
    // SAFETY: without a waiter, plain slices are copied.
    unsafe { engine.put(peer, parts, signal, Told::Ids(notify)) }
}

/// The spans come from `Destination`s.
#[inline(never)]
pub fn get_parts(
    engine: &mut Engine,
    peer: usize,
    parts: &[engine::Part<'_>],
    notify: Notify<'_>,
) -> Result<()> {
    parts.iter().try_for_each(|&(span, _)| held(span).map(drop))?;
    // SAFETY: the spans may be written, and none is a plain slice.
    unsafe { engine.get(peer, parts, Told::Ids(notify)) }
}

/// Cuts a vectored transfer's two sides into its parts.
pub fn cut(
    local: Span<'_>,
    remote: RemoteAddress,
    parts: impl ExactSizeIterator<Item = Part>,
) -> Result<Vec<engine::Part<'_>>> {
    check_parts(parts.len())?;
    parts.map(|part| Ok((local.part(part.local, part.len)?, remote.offset(part.remote)))).collect()
}
