//! Between the attempts of a blocking call: spin, then yield, then sleep, and give up in time.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use photon_sys::clock::{SLICE, Stopwatch};

use crate::blocked::{Blocked, Call};
use crate::endpoint_state::EndpointState;

/// Attempts before the clock is first read, and between readings while spinning.
const BURST: u32 = 32;
const SPIN: Duration = Duration::from_micros(20);
/// Longer than a neighbour is left unanswered, so that a sleeper has woken its progress thread.
pub const YIELD: Duration = Duration::from_micros(200);
/// The same where each rank has a CPU. A long transfer over TCP arrives without a sign, and a virtual CPU
/// that has halted can take this long to wake.
const YIELD_ALONE: Duration = Duration::from_millis(1);
/// A yield that takes this long has given a whole time slice to a process that computes. Nothing
/// cuts that short, whereas a sleeper runs as soon as it is woken. So the next waits do not yield.
const TIME_SLICE: Duration = Duration::from_millis(1);
const SLEEPS_PER_LOST_SLICE: u32 = 256;

/// A provider that serves peers' gets in software gives no sign of them, except that they end a sleep at once.
/// A call then stays awake for this long, as more are likely to follow.
const SERVING: Duration = Duration::from_millis(8);

/// What a call is named as, and its peer.
pub type Name = (&'static str, Option<usize>);

/// Decides between attempts whether to go on, and how.
pub struct Backoff<'a> {
    name: Name,
    /// Without one, the endpoint's time limit holds.
    timeout: Option<Duration>,
    state: &'a EndpointState,
    attempts: u32,
    /// For how long it has waited, and when something last happened.
    times: Option<(Stopwatch, Instant)>,
    activity: u64,
    blocked: Option<Blocked<'a>>,
}

pub enum Next {
    Again,
    /// Sleep, for at most this long, [in slices](Backoff::in_slices).
    Sleep(Option<Duration>),
    /// It has waited for this long, and may not any more.
    Expired(Duration),
}

impl<'a> Backoff<'a> {
    #[inline(always)]
    pub fn new(name: Name, timeout: Option<Duration>, state: &'a EndpointState) -> Self {
        Self { name, timeout, state, attempts: 0, times: None, activity: 0, blocked: None }
    }

    #[inline(always)]
    pub fn next(&mut self, activity: u64) -> Next {
        self.attempts += 1;
        if self.attempts < BURST
            && !self.state.oversubscribed
            && self.timeout != Some(Duration::ZERO)
        {
            return Next::Again;
        }
        self.look_at_clock(activity)
    }

    /// Repeats `sleep` until it says that it was woken, or `most` has passed. Only the clock is read in
    /// between, since an attempt would wake the progress thread too.
    pub fn in_slices(
        &mut self,
        most: Option<Duration>,
        mut sleep: impl FnMut(Option<Duration>) -> bool,
    ) {
        let (Some(most), Some((watch, _))) = (most, &mut self.times) else {
            sleep(None);
            return;
        };
        let (end, mut left) = (watch.read(Instant::now()).saturating_add(most), most);
        while !left.is_zero() && !sleep(Some(left.min(SLICE))) {
            left = end.saturating_sub(watch.read(Instant::now()));
        }
    }

    /// Notes that the network has ended a sleep that began at `start`.
    pub fn note_wake(&mut self, start: Instant) {
        let now = Instant::now();
        if let Some((_, lively)) = self.times.as_mut().filter(|_| now - start < YIELD) {
            *lively = if self.state.oversubscribed { now } else { now + SERVING };
        }
    }

    #[cold]
    fn look_at_clock(&mut self, activity: u64) -> Next {
        let (now, state) = (Instant::now(), self.state);
        let (watch, lively) = self.times.get_or_insert((Stopwatch::start(now), now));
        if std::mem::replace(&mut self.activity, activity) != activity {
            *lively = now;
        }
        let (waited, idle) = (watch.read(now), now.saturating_duration_since(*lively));
        let limit = self.timeout.or_else(|| state.time_limit());
        if let Some(limit) = limit.filter(|&limit| waited >= limit) {
            return Next::Expired(limit);
        }
        self.attempts = BURST;
        let is_overdue = idle >= SPIN || state.oversubscribed;
        let sleeps = idle >= if state.oversubscribed { YIELD } else { YIELD_ALONE }
            || (is_overdue
                && state
                    .sleeps_owed
                    .fetch_update(Relaxed, Relaxed, |owed| owed.checked_sub(1))
                    .is_ok());
        if self.blocked.is_none() && (sleeps || waited >= YIELD || state.system.timeline.is_some())
        {
            let call = Call { name: self.name.0, endpoint: Some(state.index), peer: self.name.1 };
            self.blocked = Some(Blocked::new(call, waited, &state.system));
        }
        if sleeps {
            return Next::Sleep(limit.map(|limit| limit - waited));
        } else if is_overdue {
            std::thread::yield_now();
            if now.elapsed() >= TIME_SLICE {
                state.sleeps_owed.store(SLEEPS_PER_LOST_SLICE, Relaxed);
            }
        } else {
            self.attempts = 0;
        }
        Next::Again
    }
}
