//! How a call reaches the engine, for an `Endpoint` and a `SharedEndpoint` alike.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use photon_core::engine::{self, Engine, Lock, Mode, Peeked, Post, What};
use photon_core::memory::Span;
use photon_core::shape::{Direction, Shape};
use photon_core::sync::rarely;
use photon_core::{Event, Filter, Notify, RemoteAddress, Result};
use photon_sys::biased_lock::{Guard, SOLE, thread_token};

use crate::endpoint_state::{EndpointState, Locked};
use crate::job::Job;

/// For each post that another thread made since the last probe, the next one holds off this long.
const HOLD_OFF_NS: u64 = 200;
const MAX_HOLD_OFF_NS: u64 = 5000;

/// Who may use a handle.
pub trait Access {
    const SHARED: bool;
}

/// It is the endpoint's only one, and its holder calls it only through `&mut`.
pub struct Sole;
/// Any thread.
#[derive(Clone)]
pub struct Shared;

impl Access for Sole {
    const SHARED: bool = false;
}

impl Access for Shared {
    const SHARED: bool = true;
}

/// A way to one endpoint.
#[derive(Clone)]
pub struct Handle<A> {
    pub(crate) state: Arc<EndpointState>,
    pub(crate) job: Arc<Job>,
    access: PhantomData<A>,
}

impl<A: Access> Lock for Handle<A> {
    #[inline(always)]
    fn as_owner<T>(&self, matters: bool, work: impl FnOnce(&mut Engine) -> Option<T>) -> Option<T> {
        // SAFETY: a token is one thread's, and the sole handle is borrowed mutably.
        let mut locked = unsafe { self.state.lock.lock_as_owner(Self::identity()) }?;
        let result = work(&mut locked.engine)?;
        if matters {
            self.unlock(locked);
        }
        Some(result)
    }

    #[inline(always)]
    fn with<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        let mut locked = self.lock(false);
        let result = work(&mut locked.engine);
        if A::SHARED && locked.is_contested() {
            (locked.poster, locked.posts) = (Self::identity(), locked.posts.saturating_add(1));
        }
        self.unlock(locked);
        result
    }

    fn note_progress(&self) {
        self.state.probed.store(true, Relaxed);
    }
}

/// Posts an operation that ends in events. The spans that it writes come from `Destination`s.
#[inline(always)]
pub(crate) fn post(on: &impl Lock, peer: usize, what: What<'_>, ids: Notify<'_>) -> Result<()> {
    let post = Post { peer, what, mode: Mode::Posted(ids) };
    // SAFETY: those may be written, and nothing blocks.
    unsafe { engine::post(on, post, |status| status.map(drop)) }
}

impl<A: Access> Handle<A> {
    pub(crate) fn new(state: Arc<EndpointState>, job: Arc<Job>) -> Self {
        Self { state, job, access: PhantomData }
    }

    #[inline(always)]
    fn identity() -> usize {
        if A::SHARED { thread_token() } else { SOLE }
    }

    #[inline(always)]
    pub(crate) fn lock(&self, polite: bool) -> Guard<'_, Locked> {
        // SAFETY: a token is one thread's, and the sole handle is borrowed mutably.
        unsafe { self.state.lock.lock(Self::identity(), polite) }
    }

    /// Ends a use of the engine.
    #[inline(always)]
    fn unlock(&self, mut locked: Guard<'_, Locked>) {
        if A::SHARED {
            self.state.wake_if_changed(&mut locked);
        }
    }

    #[inline(always)]
    pub(crate) fn post(&self, peer: usize, what: What<'_>, notify: Notify<'_>) -> Result<()> {
        post(self, peer, what, notify)
    }

    /// Posts a transfer whose parts lie as `shape` says.
    pub(crate) fn post_parts(
        &self,
        (peer, direction): (usize, Direction),
        (local, remote): (Span<'_>, RemoteAddress),
        shape: Result<Shape<'_>>,
        notify: Notify<'_>,
    ) -> Result<()> {
        let shape = shape?;
        let section = [match shape.single() {
            Some(part) => (local.part(part.local, part.len)?, remote.offset(part.remote), None),
            None => (local, remote, Some(&shape)),
        }];
        let sections = if shape.is_empty() { &[][..] } else { &section };
        self.post(
            peer,
            if direction == Direction::Put {
                What::PutParts(sections, None)
            } else {
                What::GetParts(sections)
            },
            notify,
        )
    }

    /// Whether a call may spin for a moment inside the engine. That must not keep a peer off the CPU,
    /// or other threads out.
    #[inline(always)]
    pub(crate) fn may_spin(&self) -> bool {
        !self.state.oversubscribed && (!A::SHARED || self.state.lock.is_biased())
    }

    /// Runs work that makes progress, and that is repeated until it gives something.
    #[inline(always)]
    pub(crate) fn poll<T>(
        &self,
        work: impl FnOnce(&mut Engine) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if A::SHARED && self.state.hold_off.load(Relaxed) != 0 {
            self.hold_off();
        }
        let mut locked = self.lock(A::SHARED && !self.state.lock.is_draining());
        self.state.probed.store(true, Relaxed);
        let result = work(&mut locked.engine);
        if A::SHARED && locked.is_contested() {
            self.state.lock.set_draining(matches!(result, Ok(Some(_))));
            if locked.posts != 0 && matches!(result, Ok(None)) {
                self.give_way(&mut locked);
            }
        }
        self.unlock(locked);
        result
    }

    /// Each turn at the engine pulls its cache lines away from a thread that is posting. So a prober
    /// that found nothing stays away for a moment, the longer the more was posted.
    #[cold]
    fn give_way(&self, locked: &mut Locked) {
        let posts = u64::from(std::mem::take(&mut locked.posts));
        if locked.poster != Self::identity() && !self.state.idle.is_published() {
            self.state.hold_off.store((posts * HOLD_OFF_NS).min(MAX_HOLD_OFF_NS), Relaxed);
        }
    }

    #[cold]
    fn hold_off(&self) {
        let until = Instant::now() + Duration::from_nanos(self.state.hold_off.swap(0, Relaxed));
        while Instant::now() < until {
            std::hint::spin_loop();
        }
    }

    #[inline(always)]
    pub(crate) fn probe(&self, filter: Filter) -> Result<Option<Event>> {
        let found = self.probe_inline(filter, || true, |found, _| found);
        found.unwrap_or(Peeked::Unsure).or_else(move || self.probe_locked(filter))
    }

    #[inline(never)]
    fn probe_locked(&self, filter: Filter) -> Result<Option<Event>> {
        self.probe_by(Some(filter), |engine| engine.probe(filter))
    }

    /// Gives what a probe finds to `then`, if that can be told in line and the caller is `ready`.
    #[inline(always)]
    pub(crate) fn probe_inline<T>(
        &self,
        filter: Filter,
        ready: impl FnOnce() -> bool,
        then: impl FnOnce(Peeked, &mut Engine) -> T,
    ) -> Option<T> {
        // A thread that watches the engine from outside must not touch the lock.
        if A::SHARED && self.state.idle.is_published() {
            rarely();
            return None;
        }
        // This does not tell the progress thread that the program is probing: whatever that would
        // have to do takes a whole probe.
        self.as_owner(
            true,
            #[inline(always)]
            |engine| match if ready() { engine.probe_inline(filter) } else { Peeked::Unsure } {
                Peeked::Empty if self.state.oversubscribed => None,
                Peeked::Unsure => None,
                found => Some(then(found, engine)),
            },
        )
    }

    /// Runs `probe` once, unless there is a `filter` for which the engine is known to have nothing.
    /// On an oversubscribed host, finding nothing gives up the CPU.
    #[inline(always)]
    pub(crate) fn probe_by<T>(
        &self,
        filter: Option<Filter>,
        probe: impl FnOnce(&mut Engine) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let result = match A::SHARED && filter.is_some_and(|filter| self.state.is_idle(filter)) {
            true => Ok(None),
            false => self.poll(
                #[inline(always)]
                |engine| {
                    let result = probe(engine);
                    // If other threads use the engine, the next probe can stay out.
                    if A::SHARED && matches!(result, Ok(None)) && !self.state.lock.is_biased() {
                        engine.publish_idle(&self.state.idle);
                    }
                    result
                },
            ),
        };
        if self.state.oversubscribed && matches!(result, Ok(None)) {
            std::thread::yield_now();
        }
        result
    }

    pub(crate) fn probe_batch(
        &self,
        filter: Filter,
        events: &mut Vec<Event>,
        most: usize,
    ) -> Result<usize> {
        let before = events.len();
        let probe = |engine: &mut Engine| {
            while events.len() - before < most {
                match engine.probe(filter) {
                    Ok(Some(event)) => events.push(event),
                    Err(error) if events.len() == before => return Err(error),
                    _ => break,
                }
            }
            Ok(Some(events.len() - before).filter(|&count| count > 0))
        };
        self.probe_by(Some(filter), probe).map(|count| count.unwrap_or(0))
    }
}
