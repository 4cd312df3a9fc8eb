//! Sends that take long, because a launcher or a device has to find the way to a rank first.
//!
//! The engine is locked meanwhile, and sends no heartbeat. So a call makes at most one such send.

use std::collections::BTreeMap;
use std::time::Duration;

/// No send that only posts takes this long.
const SLOW: Duration = Duration::from_millis(1);
/// After a slow failure, datagrams to that rank are dropped for so many times as long as it took.
const PAUSE_FACTOR: u32 = 16;
const REMEMBERED: usize = 1024;

#[derive(Default)]
pub struct Stalls {
    /// By rank modulo [`REMEMBERED`]: a rank, and when it may be tried again.
    paused: BTreeMap<usize, (usize, Duration)>,
    has_stalled: bool,
}

impl Stalls {
    pub fn begin_call(&mut self) {
        self.has_stalled = false;
    }

    /// Whether this call has made its slow send.
    pub fn has_stalled(&self) -> bool {
        self.has_stalled
    }

    pub fn is_paused(&self, rank: usize, now: Duration) -> bool {
        self.paused.get(&(rank % REMEMBERED)).is_some_and(|&(its, end)| its == rank && now < end)
    }

    /// Notes a send to `rank`.
    pub fn note(&mut self, rank: usize, [start, end]: [Duration; 2], has_failed: bool) {
        let took = end - start;
        self.has_stalled |= took >= SLOW;
        if took >= SLOW && has_failed {
            self.paused.insert(rank % REMEMBERED, (rank, end + took * PAUSE_FACTOR));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slow_failure_pauses_a_rank_and_only_for_a_while() {
        let (mut stalls, at) = (Stalls::default(), Duration::from_secs);
        stalls.note(1, [at(0), at(0)], true);
        assert!(!stalls.has_stalled());
        stalls.note(2, [at(0), at(1)], false);
        assert!(stalls.has_stalled());
        stalls.note(3, [at(1), at(2)], true);
        let paused = [1, 2, 3, 3 + REMEMBERED].map(|rank| stalls.is_paused(rank, at(17)));
        assert_eq!((paused, stalls.is_paused(3, at(18))), ([false, false, true, false], false));
        (0..3 * REMEMBERED).for_each(|rank| stalls.note(rank, [at(2), at(3)], true));
        assert_eq!(stalls.paused.len(), REMEMBERED);
    }
}
