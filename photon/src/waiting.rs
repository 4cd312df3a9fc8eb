//! Blocking calls: their attempts, their sleep and their time limit.

use std::sync::PoisonError;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use photon_core::collective::{Collective, Group};
use photon_core::engine::{self, Engine, Lock, Mode, Output, Post, Request, Status, What};
use photon_core::{Error, Event, Filter, Result, error};
use photon_sys::lock;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::backoff::{Backoff, Name, Next, YIELD};
use crate::handle::{Access, Handle};
use crate::status::Open;

/// For how long the members of a collective that has met its time limit may go on using its arrays.
const GRACE: Duration = Duration::from_secs(1);
/// How many open operations an error about the time limit names.
const NAMED: usize = 3;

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
        let post = Post { peer, what, mode: Mode::Blocking };
        let name = post.describe();
        // SAFETY: those may be written, and this returns only when the operation has let go of them.
        let result = unsafe {
            engine::post(
                self,
                post,
                #[inline(always)]
                |status| match status? {
                    Status::Done(value) => Ok(value),
                    Status::Pending(request) => self.finish(name, request, |output| output.value),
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
                Status::Pending(request) => self.finish((call.kind.name(), None), request, drop),
            });
        std::mem::forget(unwinding);
        result
    }

    #[inline(never)]
    pub(crate) fn finish<T>(
        &self,
        name: Name,
        request: Request,
        part: impl Fn(Output) -> T,
    ) -> Result<T> {
        let test = |engine: &mut Engine| {
            engine.test(request, self.may_spin()).map(|ended| ended.map(&part)).transpose()
        };
        self.repeat((name, None), None, test)?
            .or_else(|limit| self.end_late(name, request, limit).map(part))
    }

    /// Ends a call that has met its time limit. Nothing uses the caller's memory afterwards.
    #[cold]
    fn end_late(&self, name: Name, request: Request, limit: Duration) -> Result<Output> {
        let error = self.late(name, limit);
        let outcome = self.with(|engine| match engine.revoke(request, &error) {
            Some(_) => None,
            None => Some(engine.cancel(request, &error).unwrap_or_else(|| Err(error.clone()))),
        });
        if let Some(outcome) = outcome {
            return outcome;
        }
        loop {
            if let Ok(ended) =
                self.repeat((name, None), Some(GRACE), |engine| Ok(engine.test(request, false)))?
            {
                return ended;
            }
            self.with(|engine| {
                for rank in engine.revoke(request, &error).unwrap_or_default() {
                    engine.lose(
                        rank,
                        error!(
                            Timeout,
                            "it went on using a collective's memory beyond the time limit"
                        ),
                    );
                }
            });
        }
    }

    /// The error of a call that has met the endpoint's time limit.
    #[cold]
    fn late(&self, (name, peer): Name, limit: Duration) -> Error {
        let mut open = self.with(Engine::open_operations);
        open.retain(|open| peer.is_none() || open.peer == peer);
        let awaited =
            peer.or(open.iter().find(|open| open.what == name).and_then(|open| open.peer));
        let mut text =
            format!("{name} on rank {} has met its time limit of {limit:?}", self.job.rank());
        for (place, &open) in open.iter().take(NAMED).enumerate() {
            text += &format!(
                "{} {}",
                if place == 0 { ". Open:" } else { ";" },
                Open::new(self.state.index, open)
            );
        }
        awaited.into_iter().fold(error!(Timeout, "{text}"), Error::with_peer)
    }

    /// Repeats `attempt` until it gives something or the `timeout` has passed. Without one, meeting the
    /// endpoint's time limit is an error. An event that `filter` takes keeps it from sleeping.
    #[inline(always)]
    pub(crate) fn block<T>(
        &self,
        name: Name,
        filter: Filter,
        timeout: Option<Duration>,
        attempt: impl FnMut(&mut Engine) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        match self.repeat((name, Some(filter)), timeout, attempt)? {
            Err(limit) if timeout.is_none() => Err(self.late(name, limit)),
            found => Ok(found.ok()),
        }
    }

    /// The same, but it gives the time that has run out, whichever that is.
    #[inline(always)]
    fn repeat<T>(
        &self,
        (name, filter): (Name, Option<Filter>),
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&mut Engine) -> Result<Option<T>>,
    ) -> Result<Result<T, Duration>> {
        let mut backoff = Backoff::new(name, timeout, &self.state);
        loop {
            let mut activity = 0;
            let found = self.poll(|engine| {
                let found = attempt(engine);
                activity = engine.activity();
                found
            })?;
            match found {
                Some(found) => return Ok(Ok(found)),
                None => match backoff.next(activity) {
                    Next::Again => {}
                    Next::Sleep(most) => self.sleep(&mut backoff, filter, activity, most),
                    Next::Expired(limit) => return Ok(Err(limit)),
                },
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
    fn sleep(
        &self,
        backoff: &mut Backoff<'_>,
        filter: Option<Filter>,
        activity: u64,
        most: Option<Duration>,
    ) {
        let state = &*self.state;
        if state.driven.load(Relaxed) {
            return std::thread::sleep(most.map_or(YIELD, |most| most.min(YIELD)));
        }
        let mut sleepers = lock(&state.sleepers);
        let (led, wakings) = (std::mem::replace(&mut sleepers.led, true), sleepers.wakings);
        drop(sleepers);
        if led {
            if self.arm_since(filter, Some(activity)) {
                backoff.in_slices(most, |slice| {
                    let (sleepers, slice) = (lock(&state.sleepers), slice.unwrap_or(Duration::MAX));
                    let woken =
                        state.woken.wait_timeout_while(sleepers, slice, |s| s.wakings == wakings);
                    !woken.unwrap_or_else(PoisonError::into_inner).1.timed_out()
                });
            }
            return;
        }
        state.clear_wakeups();
        let (start, mut is_woken) = (Instant::now(), false);
        if self.arm_since(filter, Some(activity)) {
            let descriptor = state.descriptor();
            backoff.in_slices(most, |slice| {
                let timeout = slice.and_then(|slice| Timespec::try_from(slice).ok());
                let ready = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], timeout.as_ref());
                is_woken = ready == Ok(1);
                // After a signal the caller tries again, and comes back here.
                ready != Ok(0)
            });
        }
        let mut locked = self.lock(false);
        state.disarm(&mut locked);
        if is_woken && locked.engine.port().is_some() {
            backoff.note_wake(start);
        }
        drop(locked);
        let mut sleepers = lock(&state.sleepers);
        (sleepers.led, sleepers.wakings) = (false, sleepers.wakings + 1);
        if A::SHARED {
            state.woken.notify_all();
        }
    }

    pub(crate) fn wait(&self, filter: Filter, timeout: Option<Duration>) -> Result<Option<Event>> {
        let found = self.block(("wait", None), filter, timeout, |engine| {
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
        let mut backoff = Backoff::new(("wait_until", None), timeout, &self.state);
        let (mut nap, mut expired) = (YIELD / 4, None);
        loop {
            let value = word.load(Acquire);
            if condition(value) {
                return Ok(value);
            } else if let Some(timeout) = expired {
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
                    self.sleep(
                        &mut backoff,
                        None,
                        activity,
                        Some(left.map_or(nap, |left| left.min(nap))),
                    );
                    nap = (nap * 2).min(Duration::from_millis(2));
                }
                Next::Expired(limit) => expired = Some(limit),
            }
        }
    }
}
