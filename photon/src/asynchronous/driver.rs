//! The task that sleeps on an endpoint's descriptor, and wakes the tasks whose wait is over.

use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Poll, Waker};

use photon_core::engine::{Engine, Request};
use photon_core::{Filter, Result, error};
use photon_sys::lock;
use slab::Slab;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use crate::SharedEndpoint;

/// What a task waits for.
#[derive(Clone, Copy)]
pub enum Condition {
    /// An event that the filter takes.
    Event(Filter),
    Ended(Request),
    /// Room for a post.
    Room,
}

impl Condition {
    /// Whether it is worth trying again. `room` says whether that holds for refused posts.
    fn may_hold(self, engine: &Engine, room: bool) -> bool {
        engine.check_open().is_err()
            || match self {
                Self::Event(filter) => engine.has_event(filter),
                Self::Ended(request) => engine.has_ended(request),
                Self::Room => room,
            }
    }
}

#[derive(Default)]
struct Waiting {
    /// A waker is taken when its task is woken.
    tasks: Slab<(Condition, Option<Waker>)>,
    /// Whether the driver has been dropped with its runtime.
    stopped: bool,
}

/// What the tasks and the driver share. The driver does not keep the endpoint alive.
#[derive(Default)]
struct Waiters {
    waiting: Mutex<Waiting>,
    /// Rouses the driver, which leaves the endpoint alone while no task waits.
    call: Notify,
}

pub struct Driven {
    pub endpoint: Arc<SharedEndpoint>,
    waiters: Arc<Waiters>,
    driver: AbortHandle,
}

impl Drop for Driven {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl Driven {
    pub fn new(endpoint: SharedEndpoint) -> Result<Self> {
        let runtime = tokio::runtime::Handle::try_current()
            .map_err(|_| error!(Unavailable, "call `into_async` inside a tokio runtime"))?;
        let copy = endpoint.0.state.descriptor().try_clone_to_owned();
        // SAFETY: the copy is owned, so it stays open and the same.
        let watch =
            |copy| Ok(unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?);
        let descriptor = copy
            .and_then(watch)
            .map_err(|error| error!(Exhausted, "tokio cannot watch the endpoint: {error}"))?;
        endpoint.0.state.driven.store(true, Relaxed);
        let (endpoint, waiters) = (Arc::new(endpoint), Arc::<Waiters>::default());
        let driver =
            Driver { endpoint: Arc::downgrade(&endpoint), waiters: waiters.clone(), seen: (0, 0) };
        Ok(Self { endpoint, waiters, driver: runtime.spawn(driver.run(descriptor)).abort_handle() })
    }

    /// Repeats `attempt` whenever `condition` may have come true, until it gives something.
    pub async fn until<T>(
        &self,
        condition: Condition,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let mut entry = Entry { waiters: &self.waiters, key: None };
        poll_fn(|cx| {
            if let Some(outcome) = attempt().transpose() {
                return Poll::Ready(outcome);
            }
            entry.enlist(condition, cx.waker())?;
            // Whatever happens after this second attempt, the driver finds the task enlisted.
            attempt().transpose().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// A task's place among those that wait.
struct Entry<'a> {
    waiters: &'a Waiters,
    key: Option<usize>,
}

impl Entry<'_> {
    fn enlist(&mut self, condition: Condition, waker: &Waker) -> Result<()> {
        let (waker, mut waiting) = (waker.clone(), lock(&self.waiters.waiting));
        if waiting.stopped {
            return Err(error!(Unavailable, "the endpoint's tokio runtime has shut down"));
        }
        let key = *self.key.get_or_insert_with(|| waiting.tasks.insert((condition, None)));
        let _earlier = waiting.tasks[key].1.replace(waker);
        drop(waiting);
        self.waiters.call.notify_one();
        Ok(())
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        let _task = self.key.map(|key| lock(&self.waiters.waiting).tasks.remove(key));
    }
}

struct Driver {
    endpoint: Weak<SharedEndpoint>,
    waiters: Arc<Waiters>,
    /// The engine's activity and its outstanding operations at the last look.
    seen: (u64, usize),
}

enum Next {
    /// No task waits.
    Rest,
    Sleep,
    Again,
}

impl Driver {
    async fn run(mut self, descriptor: AsyncFd<OwnedFd>) {
        while let Some(next) = self.turn() {
            match next {
                Next::Rest => self.waiters.call.notified().await,
                Next::Again => tokio::task::yield_now().await,
                Next::Sleep => match descriptor.readable().await {
                    Ok(mut ready) => ready.clear_ready(),
                    Err(_) => return,
                },
            }
        }
    }

    fn turn(&mut self) -> Option<Next> {
        let endpoint = self.endpoint.upgrade()?;
        // Arming is costly, so it waits until a turn has woken nobody.
        let (woken, waiting) = self.wake(&endpoint, true);
        Some(match (woken, waiting) {
            (_, false) => Next::Rest,
            (true, true) => Next::Again,
            (false, true) => {
                let state = &endpoint.0.state;
                state.clear_wakeups();
                let armed = state.arm(&mut endpoint.0.lock(false), None);
                let (woken, _) = self.wake(&endpoint, false);
                if armed && !woken { Next::Sleep } else { Next::Again }
            }
        })
    }

    /// Wakes the tasks whose condition may hold. Says whether there were any, and whether others wait.
    fn wake(&mut self, endpoint: &SharedEndpoint, progress: bool) -> (bool, bool) {
        let mut state = endpoint.0.lock(false);
        if progress {
            endpoint.0.state.disarm(&mut state);
            state.engine.progress();
        }
        let now = (state.engine.activity(), state.engine.outstanding(None));
        let room =
            state.engine.has_room_again(true) | (std::mem::replace(&mut self.seen, now) != now);
        let (mut wakers, mut others) = (Vec::new(), false);
        for (_, (condition, waker)) in &mut lock(&self.waiters.waiting).tasks {
            wakers.extend(waker.take_if(|_| condition.may_hold(&state.engine, room)));
            others |= waker.is_some();
        }
        drop(state);
        let woken = !wakers.is_empty();
        wakers.into_iter().for_each(Waker::wake);
        (woken, others)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let mut waiting = lock(&self.waiters.waiting);
        waiting.stopped = true;
        let wakers: Vec<_> = waiting.tasks.iter_mut().filter_map(|(_, t)| t.1.take()).collect();
        drop(waiting);
        wakers.into_iter().for_each(Waker::wake);
    }
}
