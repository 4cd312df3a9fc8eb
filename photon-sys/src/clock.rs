//! The clock for timeouts. It leaves out time for which the process was suspended.
//!
//! A process is not told of `SIGSTOP`, a frozen cgroup or a paused virtual machine. But whoever waits for a
//! timeout reads this clock at least every [`SLICE`], so a longer gap between two readings was a suspension,
//! or a time in which nobody waited.

use std::ops::{Add, Sub};
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// The longest that a wait for a timeout may sleep without reading the clock.
pub const SLICE: Duration = Duration::from_millis(100);
/// The most that a gap between two readings counts for.
const LONGEST_GAP: Duration = Duration::from_millis(250);

/// The clock of one wait, which needs no lock.
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch {
    last: Instant,
    time: Duration,
}

impl Stopwatch {
    /// One that starts at that instant.
    pub fn start(now: Instant) -> Self {
        Self { last: now, time: Duration::ZERO }
    }

    /// For how long the process has run since its start.
    pub fn read(&mut self, now: Instant) -> Duration {
        self.time += (now - std::mem::replace(&mut self.last, now)).min(LONGEST_GAP);
        self.time
    }
}

/// The process's own, from its first reading on.
static PROCESS: Mutex<Option<Stopwatch>> = Mutex::new(None);

/// A reading of the clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(Duration);

impl Moment {
    /// Reads the clock.
    pub fn now() -> Self {
        let (mut watch, now) = (crate::lock(&PROCESS), Instant::now());
        Self(watch.get_or_insert(Stopwatch::start(now)).read(now))
    }

    /// For how long the process has run since then.
    pub fn elapsed(self) -> Duration {
        Self::now() - self
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time))
    }
}

impl Sub for Moment {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

/// The end of a wait.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    start: Moment,
    timeout: Duration,
}

impl Deadline {
    /// The end of a wait that starts now.
    pub fn after(timeout: Duration) -> Self {
        Self { start: Moment::now(), timeout }
    }

    /// How long to sleep before asking again, unless the time is up.
    pub fn next_sleep(&self) -> Option<Duration> {
        let left = self.timeout.saturating_sub(self.start.elapsed());
        (!left.is_zero()).then_some(left.min(SLICE))
    }

    /// Whether the time is up.
    pub fn has_passed(&self) -> bool {
        self.next_sleep().is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suspension_counts_for_a_moment_and_all_else_in_full() {
        let start = Instant::now();
        let mut watch = Stopwatch::start(start);
        assert_eq!(watch.read(start + SLICE), SLICE);
        assert_eq!(watch.read(start + SLICE * 1000), SLICE + LONGEST_GAP);
        assert_eq!(watch.read(start + SLICE * 1001), SLICE * 2 + LONGEST_GAP);
    }
}
