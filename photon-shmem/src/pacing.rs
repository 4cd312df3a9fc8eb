//! How a PE waits for its memory to change, of which there is no event.

use std::cell::Cell;
use std::time::{Duration, Instant};

use photon::{ErrorKind, Photon};

use crate::routine::Routine;
use crate::world::World;

/// The looks before a wait gives up the CPU: some microseconds where that is all there is to do, and about as long
/// as a neighbour takes to answer where the endpoint has to be served too.
const SPINS: u32 = 1000;
const SPINS_BESIDE_NETWORK: u32 = 32;
/// How long a wait yields before Photon takes it over, whose naps of up to 2 ms are little beside this.
const YIELDING: Duration = Duration::from_millis(50);
/// A program that polls by itself gives up the CPU at one call in so many, if PEs outnumber CPUs.
const POLLS_PER_YIELD: u32 = 256;

pub struct Pace {
    spins: u32,
    is_crowded: bool,
    /// Whether peers need this PE's endpoint. Photon's thread would serve it, but later.
    serves: bool,
}

impl Pace {
    pub fn new(photon: &Photon, is_all_mapped: bool, neighbours: usize) -> Self {
        let is_crowded = photon.is_oversubscribed();
        let spins = match (is_crowded, is_all_mapped) {
            (false, true) => SPINS,
            (false, false) if neighbours > 1 => SPINS_BESIDE_NETWORK,
            _ => 0,
        };
        Self { spins, is_crowded, serves: !is_all_mapped }
    }

    /// Notes a call that the program may be repeating until another PE has run.
    #[inline(always)]
    pub fn note_poll(&self) {
        if self.is_crowded {
            count_poll();
        }
    }

    /// Does what a wait does between two looks, for a test.
    #[inline(always)]
    pub fn serve(&self, world: &World, routine: Routine) {
        if self.serves {
            world.link.progress(routine);
        } else if self.is_crowded {
            std::thread::yield_now();
        }
    }
}

#[inline(never)]
fn count_poll() {
    thread_local! {
        static POLLS: Cell<u32> = const { Cell::new(0) };
    }
    POLLS.set((POLLS.get() + 1) % POLLS_PER_YIELD);
    if POLLS.get() == 0 {
        std::thread::yield_now();
    }
}

/// Returns once `is_done` has said so.
#[inline(always)]
pub fn until(world: &World, routine: Routine, mut is_done: impl FnMut() -> bool) {
    for _ in 0..=world.pace.spins {
        if is_done() {
            return;
        }
        std::hint::spin_loop();
    }
    linger(world, routine, &mut is_done);
}

#[inline(never)]
fn linger(world: &World, routine: Routine, is_done: &mut dyn FnMut() -> bool) {
    let mut look = || {
        world.watcher.check(routine);
        is_done()
    };
    if !world.pace.serves {
        let start = Instant::now();
        while start.elapsed() < YIELDING {
            std::thread::yield_now();
            if look() {
                return;
            }
        }
    }
    // The word that Photon watches stands in for the program's.
    match world.link.endpoint.wait_until(&world.link.staging, 0, |_| look(), None) {
        Err(error) if error.kind() == ErrorKind::Timeout => {
            routine.fail("it has waited for as long as PHOTON_TIME_LIMIT allows")
        }
        result => _ = routine.expect(result),
    }
}
