//! How a call reaches the engine, for an `Endpoint` and a `SharedEndpoint` alike.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use photon_core::Result;
use photon_core::engine::Engine;

pub use self::posts::{cut, get_parts, put_parts};
use crate::biased_lock::{Guard, SOLE};
use crate::endpoint_state::{EndpointState, Locked};
use crate::job::Job;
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
                    $handle.state.wake_if_changed(&state);
                }
                result
            }
            None => None,
        }
    };
}

// After the macro, which they use.
mod blocking;
mod posts;
mod probes;

/// A way to one endpoint. Unless it is `SHARED`, it is the only one, and its holder calls it only
/// through `&mut`.
#[derive(Clone)]
pub struct Handle<const SHARED: bool> {
    pub state: Arc<EndpointState>,
    pub job: Arc<Job>,
}

impl<const SHARED: bool> Handle<SHARED> {
    #[inline(always)]
    fn identity() -> usize {
        if SHARED { thread_token() } else { SOLE }
    }

    #[inline(always)]
    pub fn enter(&self, polite: bool) -> Guard<'_, Locked> {
        // SAFETY: a token is one thread's, and the sole handle is borrowed mutably.
        unsafe { self.state.lock.lock(Self::identity(), polite) }
    }

    #[inline(always)]
    fn enter_as_owner(&self) -> Option<Guard<'_, Locked>> {
        // SAFETY: as above.
        unsafe { self.state.lock.lock_as_owner(Self::identity()) }
    }

    /// Runs a fast path of the C library's. If that gives nothing, a slower one has to follow.
    #[inline(always)]
    pub fn quickly<T>(&self, work: impl FnOnce(&mut Engine) -> Option<T>) -> Option<T> {
        let mut state = self.enter_as_owner()?;
        let result = work(&mut state.engine)?;
        self.state.wake_if_changed(&state);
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
            self.state.wake_if_changed(&state);
        }
        result
    }

    /// Runs a probe, or other work that makes progress and is repeated until it gives something.
    #[inline(always)]
    pub fn poll<T>(
        &self,
        work: impl FnOnce(&mut Engine) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if SHARED && self.state.hold_off.load(Relaxed) != 0 {
            self.hold_off();
        }
        let mut state = self.enter(SHARED && !self.state.lock.is_draining());
        self.state.probed.store(true, Relaxed);
        let result = work(&mut state.engine);
        if SHARED {
            if state.is_contested() {
                self.state.lock.set_draining(matches!(result, Ok(Some(_))));
            }
            if state.posts != 0 {
                self.note_posts(&mut state, matches!(result, Ok(None)));
            }
            self.state.wake_if_changed(&state);
        }
        result
    }

    /// Each turn at the engine pulls its cache lines away from a thread that is posting. So a prober
    /// that found nothing stays away for a moment, the longer the more was posted.
    #[cold]
    fn note_posts(&self, state: &mut Locked, empty: bool) {
        if empty {
            let posts = u64::from(std::mem::take(&mut state.posts));
            if state.poster != Self::identity() && !self.state.lookout.is_raised() {
                self.state.hold_off.store((posts * HOLD_OFF_NS).min(MAX_HOLD_OFF_NS), Relaxed);
            }
        }
    }

    #[cold]
    fn hold_off(&self) {
        let until = Instant::now() + Duration::from_nanos(self.state.hold_off.swap(0, Relaxed));
        while Instant::now() < until {
            std::hint::spin_loop();
        }
    }
}
