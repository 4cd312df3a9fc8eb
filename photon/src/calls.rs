//! How a call reaches the engine, for an `Endpoint` and a `SharedEndpoint` alike.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use photon_core::engine::{self, Engine, Glance, Ticket, Told, check_parts};
use photon_core::memory::Span;
use photon_core::sync::rarely;
use photon_core::{AtomicOp, Event, Filter, MAX_SLICE, Notify, RemoteAddress, Result, error};

use crate::Part;
use crate::gate::{Inside, SOLE};
use crate::job::Job;
use crate::station::{State, Station};
use crate::system::thread_token;

/// For each post that another thread made since the last probe, the next one holds off this long.
const HOLD_OFF_NS: u64 = 200;
const MAX_HOLD_OFF_NS: u64 = 5000;

/// Runs a fast path, which gives an `Option`, if the calling thread has the gate's bias.
///
/// This is a macro, and each slow path takes its arguments as one new value, so that nothing on the
/// way to the ring is a call or has to be kept in memory.
macro_rules! quickly {
    ($handle:ident, |$engine:ident| $work:expr) => {
        match $handle.enter_as_owner() {
            Some(mut state) => {
                let $engine = &mut state.engine;
                let result = $work;
                if SHARED {
                    $handle.station.wake_if_changed(&state);
                }
                result
            }
            None => None,
        }
    };
}

/// The arguments of a post.
#[derive(Clone, Copy)]
struct Transfer<'a> {
    peer: usize,
    local: Span<'a>,
    remote: RemoteAddress,
    notify: Notify<'a>,
}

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

    #[inline(always)]
    fn enter_as_owner(&self) -> Option<Inside<'_, State>> {
        // SAFETY: as above.
        unsafe { self.station.gate.enter_as_owner(Self::identity()) }
    }

    /// Runs a fast path of the C library's. If that gives nothing, a slower one has to follow.
    #[inline(always)]
    pub fn quickly<T>(&self, work: impl FnOnce(&mut Engine) -> Option<T>) -> Option<T> {
        let mut state = self.enter_as_owner()?;
        let result = work(&mut state.engine)?;
        self.station.wake_if_changed(&state);
        Some(result)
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
        let mut state = self.enter(SHARED && !self.station.gate.is_draining());
        self.station.probed.store(true, Relaxed);
        let result = work(&mut state.engine);
        if SHARED {
            if state.is_contested() {
                self.station.gate.set_draining(matches!(result, Ok(Some(_))));
            }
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
            if state.poster != Self::identity() && !self.station.lookout.is_raised() {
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

    /// Whether the lookout shows that a probe would find nothing.
    #[inline(always)]
    pub fn is_still(&self, filter: Filter) -> bool {
        let station = &*self.station;
        // A filter's peer has to be checked.
        let still =
            SHARED && station.lookout.is_raised() && filter.is_for_all() && station.is_still();
        if still && station.crowded {
            std::thread::yield_now();
        }
        still
    }

    /// Ends a probe that found nothing. If other threads use the engine, the next can stay out.
    #[inline(always)]
    pub fn raise_lookout(&self, engine: &Engine) {
        if SHARED && !self.station.gate.is_biased() {
            engine.raise_lookout(&self.station.lookout);
        }
    }

    /// A probe's fast path.
    #[inline(always)]
    pub fn glance(&self, filter: Filter) -> Glance {
        // It does not say that the program is probing: whatever the service thread would have to do
        // makes it unsure, and the full probe says so.
        quickly!(self, |engine| Some(engine.glance(filter))).unwrap_or(Glance::Unsure)
    }

    #[inline(always)]
    pub fn probe(&self, filter: Filter) -> Result<Option<Event>> {
        if self.is_still(filter) {
            return Ok(None);
        }
        match self.glance(filter) {
            Glance::Local(completion) => Ok(Some(completion.local())),
            Glance::Remote(completion) => Ok(Some(completion.remote())),
            Glance::Nothing if !self.station.crowded => Ok(None),
            _ => {
                rarely();
                self.probe_fully(filter)
            }
        }
    }

    #[inline(never)]
    fn probe_fully(&self, filter: Filter) -> Result<Option<Event>> {
        let result = self.poll(
            #[inline(always)]
            |engine| {
                if let Some(found) = engine.probe_network(filter) {
                    return Ok(found);
                }
                let result = engine.probe_fully(filter);
                if SHARED && matches!(result, Ok(None)) {
                    self.raise_lookout(engine);
                }
                result
            },
        );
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
        if self.is_still(filter) {
            return Ok(0);
        }
        let before = events.len();
        let found = self.poll(|engine| {
            while events.len() - before < most {
                match engine.probe(filter) {
                    Ok(Some(event)) => events.push(event),
                    Err(error) if events.len() == before => return Err(error),
                    _ => break,
                }
            }
            if events.len() == before {
                self.raise_lookout(engine);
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
        match quickly!(self, |engine| engine.try_put_word(peer, from, &to, notify)) {
            Some(()) => Ok(()),
            None => {
                rarely();
                self.put_slowly(&Transfer { peer, local: from, remote: to, notify })
            }
        }
    }

    #[inline(never)]
    fn put_slowly(&self, transfer: &Transfer<'_>) -> Result<()> {
        let &Transfer { peer, local, remote, notify } = transfer;
        self.post(
            #[inline(always)]
            |engine| match try_put(engine, peer, local, &remote, notify) {
                Some(()) => Ok(()),
                None => put_parts(engine, peer, &[(local, remote)], None, notify),
            },
        )
    }

    /// The span comes from a `Destination`.
    #[inline(always)]
    pub fn get(
        &self,
        peer: usize,
        to: Span<'_>,
        from: RemoteAddress,
        notify: Notify<'_>,
    ) -> Result<()> {
        let to = held(to)?;
        // SAFETY: the span may be written.
        match quickly!(self, |engine| unsafe { engine.try_get(peer, to, &from, notify) }) {
            Some(()) => Ok(()),
            None => self.get_slowly(&Transfer { peer, local: to, remote: from, notify }),
        }
    }

    #[inline(never)]
    fn get_slowly(&self, transfer: &Transfer<'_>) -> Result<()> {
        let &Transfer { peer, local, remote, notify } = transfer;
        // SAFETY: as above.
        self.post(|engine| match unsafe { engine.try_get(peer, local, &remote, notify) } {
            Some(()) => Ok(()),
            None => get_parts(engine, peer, &[(local, remote)], notify),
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
        let local = match result {
            Some(span) => held(span)?.part(0, 8)?,
            None => Span::of_mut_slice(&mut []),
        };
        let transfer = Transfer { peer, local, remote: word, notify };
        match quickly!(self, |engine| try_atomic(engine, &transfer, op)) {
            Some(()) => Ok(()),
            None => self.atomic_slowly(&(transfer, op)),
        }
    }

    #[inline(never)]
    fn atomic_slowly(&self, (transfer, op): &(Transfer<'_>, AtomicOp)) -> Result<()> {
        let &Transfer { peer, local, remote, notify } = transfer;
        let result = local.is_registered().then_some(local);
        self.post(|engine| match try_atomic(engine, transfer, *op) {
            Some(()) => Ok(()),
            // SAFETY: the span may be written, and the operation holds its memory.
            None => unsafe { engine.atomic(peer, remote, *op, result, Told::Ids(notify)) },
        })
    }

    #[inline(always)]
    pub fn send(&self, peer: usize, from: Span<'_>, id: u64, local: Option<u64>) -> Result<()> {
        match quickly!(self, |engine| engine.try_send(peer, from, id, local)) {
            Some(()) => Ok(()),
            None => self.send_slowly(&(peer, from, id, local)),
        }
    }

    #[inline(never)]
    fn send_slowly(
        &self,
        &(peer, from, id, local): &(usize, Span<'_>, u64, Option<u64>),
    ) -> Result<()> {
        self.post(|engine| match engine.try_send(peer, from, id, local) {
            Some(()) => Ok(()),
            None => engine.send(peer, from, id, local),
        })
    }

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
        let copy =
            |engine: &mut Engine| unsafe { engine.try_get(peer, part.0, &part.1, Notify::NONE) };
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
        (!self.station.crowded).then_some(())?;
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
        self.station.probed.store(true, Relaxed);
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

/// Refuses a plain slice as the destination of an operation that outlives its post.
#[inline(always)]
fn held(span: Span<'_>) -> Result<Span<'_>> {
    if span.is_registered() {
        return Ok(span);
    }
    Err(error!(
        InvalidArgument,
        "a posted get needs a Buffer or a Region to land in; only the blocking get takes a slice"
    ))
}

/// The fast path of a posted put, which keeps the limit on plain slices although it needs none.
#[inline(always)]
fn try_put(
    engine: &mut Engine,
    peer: usize,
    from: Span<'_>,
    to: &RemoteAddress,
    notify: Notify<'_>,
) -> Option<()> {
    (from.is_registered() || from.size() <= MAX_SLICE).then_some(())?;
    engine.try_put(peer, from, to, notify)
}

/// The fast path of a posted atomic. The local span is empty, or 8 bytes for the old value.
#[inline(always)]
fn try_atomic(engine: &mut Engine, transfer: &Transfer<'_>, op: AtomicOp) -> Option<()> {
    let old = engine.try_atomic(transfer.peer, &transfer.remote, op, transfer.notify)?;
    if transfer.local.is_registered() {
        // SAFETY: the span has 8 bytes that may be written.
        unsafe { transfer.local.start().cast::<u64>().write_unaligned(old) };
    }
    Some(())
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
