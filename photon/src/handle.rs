//! How a call reaches the engine, for an `Endpoint` and a `SharedEndpoint` alike.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use photon_core::engine::{Engine, Mode, Post, Status, What};
use photon_core::sync::rarely;
use photon_core::{Event, Filter, Notify, Result};

use crate::biased_lock::{Guard, SOLE};
use crate::endpoint_state::{EndpointState, Locked};
use crate::job::Job;
use crate::system::thread_token;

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

/// A way to one endpoint. Users can reach one through the sealed trait, so all of it is private.
#[derive(Clone)]
pub struct Handle<A> {
    pub(crate) state: Arc<EndpointState>,
    pub(crate) job: Arc<Job>,
    access: PhantomData<A>,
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

    #[inline(always)]
    fn lock_as_owner(&self) -> Option<Guard<'_, Locked>> {
        // SAFETY: as above.
        unsafe { self.state.lock.lock_as_owner(Self::identity()) }
    }

    /// Ends a use of the engine.
    #[inline(always)]
    fn unlock(&self, mut locked: Guard<'_, Locked>) {
        if A::SHARED {
            self.state.wake_if_changed(&mut locked);
        }
    }

    /// Runs work that does not poll.
    #[inline(always)]
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        let mut locked = self.lock(false);
        let result = work(&mut locked.engine);
        if A::SHARED && locked.is_contested() {
            (locked.poster, locked.posts) = (Self::identity(), locked.posts.saturating_add(1));
        }
        self.unlock(locked);
        result
    }

    /// Hands a post to the engine.
    ///
    /// # Safety
    /// As for [`Engine::post`].
    #[inline(always)]
    pub(crate) unsafe fn start(&self, post: Post<'_>) -> Result<Status> {
        let Some(mut locked) = self.lock_as_owner() else {
            rarely();
            // SAFETY: the caller's.
            return unsafe { self.start_unbiased(&post.moved()) };
        };
        // SAFETY: the caller's.
        let status = unsafe { locked.engine.post(post) };
        self.unlock(locked);
        status
    }

    /// # Safety
    /// As above.
    #[inline(never)]
    unsafe fn start_unbiased(&self, post: &Post<'_>) -> Result<Status> {
        // SAFETY: the caller's.
        self.with(|engine| unsafe { engine.post(*post) })
    }

    /// Posts an operation that ends in events. The spans that it writes come from `Destination`s.
    #[inline(always)]
    pub(crate) fn post(&self, peer: usize, what: What<'_>, notify: Notify<'_>) -> Result<()> {
        // SAFETY: those may be written, and nothing blocks.
        unsafe { self.start(Post { peer, what, mode: Mode::Posted(notify) }) }.map(drop)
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
        self.probe_by(
            move || Some(filter),
            #[inline(always)]
            move |engine| engine.probe(filter),
        )
    }

    /// Runs `probe` once. It is left out if the engine is known to have nothing for the filter that
    /// `needs` gives. On an oversubscribed host, finding nothing gives up the CPU.
    #[inline(always)]
    pub(crate) fn probe_by<T>(
        &self,
        needs: impl FnOnce() -> Option<Filter>,
        probe: impl FnOnce(&mut Engine) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let result = match self.lock_as_owner() {
            Some(mut locked) => {
                self.state.probed.store(true, Relaxed);
                let result = probe(&mut locked.engine);
                self.unlock(locked);
                result
            }
            None => {
                rarely();
                self.probe_unbiased(needs(), probe)
            }
        };
        if matches!(result, Ok(None)) && self.state.oversubscribed {
            rarely();
            std::thread::yield_now();
        }
        result
    }

    #[inline(never)]
    fn probe_unbiased<T>(
        &self,
        filter: Option<Filter>,
        probe: impl FnOnce(&mut Engine) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if A::SHARED && filter.is_some_and(|filter| self.state.is_idle(filter)) {
            return Ok(None);
        }
        self.poll(|engine| {
            let result = probe(engine);
            // If other threads use the engine, the next probe can stay out.
            if A::SHARED && matches!(result, Ok(None)) && !self.state.lock.is_biased() {
                engine.publish_idle(&self.state.idle);
            }
            result
        })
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
        self.probe_by(|| Some(filter), probe).map(|count| count.unwrap_or(0))
    }
}
