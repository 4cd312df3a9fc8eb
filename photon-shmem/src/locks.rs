//! Locks, which serve by tickets.
//!
//! One PE's copy of the `long` holds the next ticket in its upper half, and the one whose turn it is in its lower
//! half. It is 0 again whenever nobody holds the lock or waits for it.

use std::ffi::c_int;

use crate::atomics::{self, ADD, COMPARE, READ};
use crate::routine::Routine;
use crate::symmetric::Access;
use crate::world::{self, World};
use crate::{contexts, order, pacing};

const TICKET: u64 = 1 << 32;

pub struct Lock {
    world: &'static World,
    routine: Routine,
    word: *mut u64,
    home: c_int,
}

/// The next ticket, and the one that is served.
fn halves(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

impl Lock {
    /// The locks of an array have their homes on different PEs.
    pub fn at(routine: Routine, word: *mut i64) -> Self {
        let world = world::get(routine);
        let offset = world.symmetric.require(routine, word.addr(), 8, Access::Write).offset;
        Self { world, routine, word: word.cast(), home: (offset / 8 % world.size) as c_int }
    }

    fn run<const OP: u8>(&self, expected: u64, value: u64) -> u64 {
        atomics::fetch::<u64, OP>(
            self.routine,
            contexts::DEFAULT,
            self.word,
            expected,
            value,
            self.home,
        )
    }

    pub fn set(&self) {
        let (ticket, served) = halves(self.run::<ADD>(0, TICKET));
        if served != ticket {
            pacing::until(self.world, self.routine, || halves(self.run::<READ>(0, 0)).1 == ticket);
        }
    }

    pub fn try_set(&self) -> bool {
        let is_set = self.run::<COMPARE>(0, TICKET) == 0;
        if !is_set {
            self.world.pace.serve(self.world, self.routine);
        }
        is_set
    }

    pub fn clear(&self) {
        order::complete(self.world, self.routine);
        let mut expected = TICKET;
        loop {
            let found = self.run::<COMPARE>(expected, 0);
            let (next, served) = halves(found);
            match next.wrapping_sub(served) {
                _ if found == expected => return,
                0 => self.routine.fail(format_args!("the lock at {:p} is not set", self.word)),
                1 => expected = found,
                // When the lower half wraps, it must not carry.
                _ => {
                    self.run::<ADD>(
                        0,
                        u64::from(served.wrapping_add(1)).wrapping_sub(served.into()),
                    );
                    return;
                }
            }
        }
    }
}
