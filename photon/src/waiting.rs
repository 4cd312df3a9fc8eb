//! Blocking: spin, then yield, then sleep.

use std::sync::PoisonError;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use photon_core::collective::{Collective, Group};
use photon_core::engine::{self, Engine, Lock, Mode, Output, Post, Request, Status, What};
use photon_core::{Event, Filter, Result, error};
use photon_sys::lock;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::endpoint_state::EndpointState;
use crate::handle::{Access, Handle};

/// Attempts before the clock is first read, and between readings while spinning.
const BURST: u32 = 32;
const SPIN: Duration = Duration::from_micros(20);
/// Longer than a neighbour is left unanswered, so that a sleeper has woken its progress thread.
const YIELD: Duration = Duration::from_micros(200);
/// The same where each rank has a CPU. A long transfer over TCP arrives without a sign, and a virtual CPU
/// that has halted can take this long to wake.
const YIELD_ALONE: Duration = Duration::from_millis(1);
/// A yield that takes this long has given a whole time slice to a process that computes. Nothing
/// cuts that short, whereas a sleeper runs as soon as it is woken. So the next waits do not yield.
const TIME_SLICE: Duration = Duration::from_millis(1);
const SLEEPS_PER_LOST_SLICE: u32 = 256;

/// Decides between attempts whether to go on, and how.
struct Backoff<'a> {
    timeout: Option<Duration>,
    state: &'a EndpointState,
    attempts: u32,
    /// When the wait began, and when something last happened.
    times: Option<(Instant, Instant)>,
    activity: u64,
}

enum Next {
    Again,
    /// Sleep, for at most this long.
    Sleep(Option<Duration>),
    Expired,
}

impl<'a> Backoff<'a> {
    #[inline(always)]
    fn new(timeout: Option<Duration>, state: &'a EndpointState) -> Self {
        Self { timeout, state, attempts: 0, times: None, activity: 0 }
    }

    #[inline(always)]
    fn next(&mut self, activity: u64) -> Next {
        self.attempts += 1;
        if self.attempts < BURST
            && !self.state.oversubscribed
            && self.timeout != Some(Duration::ZERO)
        {
            return Next::Again;
        }
        self.look_at_clock(activity)
    }

    #[cold]
    fn look_at_clock(&mut self, activity: u64) -> Next {
        let now = Instant::now();
        let (start, lively) = self.times.get_or_insert((now, now));
        if std::mem::replace(&mut self.activity, activity) != activity {
            *lively = now;
        }
        let left = self.timeout.map(|timeout| timeout.saturating_sub(now - *start));
        let idle = now - *lively;
        self.attempts = BURST;
        if left == Some(Duration::ZERO) {
            return Next::Expired;
        } else if idle >= if self.state.oversubscribed { YIELD } else { YIELD_ALONE } {
            return Next::Sleep(left);
        } else if idle >= SPIN || self.state.oversubscribed {
            let owed = &self.state.sleeps_owed;
            if let Some(rest) = owed.load(Relaxed).checked_sub(1) {
                owed.store(rest, Relaxed);
                return Next::Sleep(left);
            }
            std::thread::yield_now();
            if now.elapsed() >= TIME_SLICE {
                owed.store(SLEEPS_PER_LOST_SLICE, Relaxed);
            }
        } else {
            self.attempts = 0;
        }
        Next::Again
    }
}

/// Gives up a peer, or [`EVERYBODY`], if a call unwinds, since its operation may be using the caller's slice.
struct Unwinding<'a, A: Access>(&'a Handle<A>, Option<usize>);

const EVERYBODY: usize = usize::MAX;

impl<A: Access> Drop for Unwinding<'_, A> {
    fn drop(&mut self) {
        self.1.into_iter().for_each(|peer| self.0.give_up(peer));
    }
}

impl<A: Access> Handle<A> {
    /// It is apart from the guard, which then needs no place in memory.
    #[inline(never)]
    fn give_up(&self, peer: usize) {
        let error = error!(Transport, "a blocking call to it was cut short by a panic");
        self.with(|engine| {
            if peer == EVERYBODY { engine.lose_all(&error) } else { engine.lose(peer, error) }
        });
    }

    /// Runs an operation to its end, and returns its value. The spans that it writes come from
    /// `Destination`s.
    #[inline(always)]
    pub(crate) fn run(&self, peer: usize, what: What<'_>) -> Result<u64> {
        let lends = matches!(what, What::Put(..) | What::Get(..) | What::Accumulate(..));
        let unwinding = Unwinding(self, lends.then_some(peer).filter(|&peer| peer != EVERYBODY));
        // SAFETY: those may be written, and this returns only when the operation has let go of them.
        let result = unsafe {
            engine::post(
                self,
                Post { peer, what, mode: Mode::Blocking },
                #[inline(always)]
                |status| match status? {
                    Status::Done(value) => Ok(value),
                    Status::Pending(request) => self.finish(request, |output| output.value),
                },
            )
        };
        std::mem::forget(unwinding);
        result
    }

    /// Runs a collective. The outer error is a refusal, which starts nothing.
    ///
    /// # Safety
    /// Its arrays are as they say.
    #[inline]
    pub(crate) unsafe fn run_collective(
        &self,
        group: &Group,
        call: &Collective<'_>,
    ) -> Result<Result<()>> {
        let post = Post {
            peer: 0,
            what: What::Collective(group, call, self.may_spin()),
            mode: Mode::Blocking,
        };
        let unwinding = Unwinding(self, Some(EVERYBODY));
        // SAFETY: the caller's, and this returns only when the collective has let go of them.
        let result =
            unsafe { engine::post(self, post, |status| status) }.map(|status| match status {
                Status::Done(_) => Ok(()),
                Status::Pending(request) => self.finish(request, drop),
            });
        std::mem::forget(unwinding);
        result
    }

    #[inline(never)]
    fn finish<T: Default>(&self, request: Request, part: impl Fn(Output) -> T) -> Result<T> {
        let result = self.block(None, None, |engine| {
            engine.test(request, self.may_spin()).map(|ended| ended.map(&part)).transpose()
        });
        result.map(Option::unwrap_or_default)
    }

    /// Repeats `attempt` until it gives something, or the time is up. An event that `filter` takes
    /// keeps it from sleeping.
    #[inline(always)]
    pub(crate) fn block<T>(
        &self,
        filter: Option<Filter>,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&mut Engine) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut backoff = Backoff::new(timeout, &self.state);
        loop {
            let mut activity = 0;
            let found = self.poll(|engine| {
                let found = attempt(engine);
                activity = engine.activity();
                found
            })?;
            match found {
                None => match backoff.next(activity) {
                    Next::Again => {}
                    Next::Sleep(most) => self.sleep(filter, activity, most),
                    Next::Expired => return Ok(None),
                },
                found => return Ok(found),
            }
        }
    }

    /// Arms the descriptor, unless something has happened since the engine was at `activity`.
    fn arm_since(&self, filter: Option<Filter>, activity: Option<u64>) -> bool {
        let mut locked = self.lock(false);
        let unchanged = activity.is_none_or(|activity| activity == locked.engine.activity());
        let armed = unchanged && self.state.arm(&mut locked, filter);
        self.state.wake_if_changed(&mut locked);
        armed && !(filter.is_some() && locked.engine.has_room_again(false))
    }

    pub(crate) fn arm(&self, filter: Filter) -> bool {
        if self.state.driven.load(Relaxed) {
            return false;
        }
        self.state.clear_wakeups();
        let armed = self.arm_since(Some(filter), None);
        // Returning false is how the caller hears of new room, so that news is used up here.
        !self.lock(false).engine.has_room_again(true) && armed
    }

    #[cold]
    fn sleep(&self, filter: Option<Filter>, activity: u64, most: Option<Duration>) {
        let state = &*self.state;
        if state.driven.load(Relaxed) {
            return std::thread::sleep(most.map_or(YIELD, |most| most.min(YIELD)));
        }
        let mut sleepers = lock(&state.sleepers);
        let (led, wakings) = (std::mem::replace(&mut sleepers.led, true), sleepers.wakings);
        drop(sleepers);
        if led {
            if self.arm_since(filter, Some(activity)) {
                let (sleepers, most) = (lock(&state.sleepers), most.unwrap_or(Duration::MAX));
                let woken =
                    state.woken.wait_timeout_while(sleepers, most, |s| s.wakings == wakings);
                drop(woken.unwrap_or_else(PoisonError::into_inner));
            }
            return;
        }
        state.clear_wakeups();
        if self.arm_since(filter, Some(activity)) {
            let timeout = most.and_then(|most| Timespec::try_from(most).ok());
            let descriptor = state.descriptor();
            // After a signal the caller tries again, and comes back here.
            let _ = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], timeout.as_ref());
        }
        state.disarm(&mut self.lock(false));
        let mut sleepers = lock(&state.sleepers);
        (sleepers.led, sleepers.wakings) = (false, sleepers.wakings + 1);
        if A::SHARED {
            state.woken.notify_all();
        }
    }

    pub(crate) fn wait(&self, filter: Filter, timeout: Option<Duration>) -> Result<Option<Event>> {
        let found = self.block(Some(filter), timeout, |engine| {
            Ok(match engine.probe(filter)? {
                None => engine.has_room_again(true).then_some(None),
                event => Some(event),
            })
        });
        found.map(Option::flatten)
    }

    /// A neighbour's put changes the word without a sound, so this never sleeps for long.
    pub(crate) fn wait_until(
        &self,
        word: &AtomicU64,
        mut condition: impl FnMut(u64) -> bool,
        timeout: Option<Duration>,
    ) -> Result<u64> {
        let mut backoff = Backoff::new(timeout, &self.state);
        let (mut nap, mut expired) = (YIELD / 4, false);
        loop {
            let value = word.load(Acquire);
            if condition(value) {
                return Ok(value);
            } else if expired {
                let timeout = timeout.unwrap_or_default();
                return Err(error!(Timeout, "the word is still {value} after {timeout:?}"));
            }
            let mut activity = 0;
            self.poll(|engine| {
                engine.progress();
                engine.place_arrived();
                activity = engine.activity();
                engine.check_open().map(|()| None::<()>)
            })?;
            match backoff.next(activity) {
                Next::Again => {}
                Next::Sleep(_) if word.load(Acquire) != value => {}
                Next::Sleep(left) => {
                    self.sleep(None, activity, Some(left.map_or(nap, |left| left.min(nap))));
                    nap = (nap * 2).min(Duration::from_millis(2));
                }
                Next::Expired => expired = true,
            }
        }
    }
}
