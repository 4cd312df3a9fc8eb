//! Where neighbours leave each other *letters*, by which their collectives meet.
//!
//! Each PE has a board in front of its heap. It has a *lane* for each team, and in each lane two slots for each
//! neighbour, which that one fills in turn. A pair counts its letters on a lane for good, so a lane needs no
//! clearing, and serves any sets of PEs that enter their collectives in one order.
//!
//! Two slots are enough. A step sends a PE at most one letter from each other, and none ends before all members
//! have begun it. So by the time that a slot is filled again, its reader has left the step that it was for.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::symmetric::{Location, Symmetric};

const LANES: usize = 64;
/// The most bytes that travel in a letter. The first 48 share a cache line with its number.
pub const BODY: usize = 496;
const STRANGER: usize = usize::MAX;

#[repr(C, align(128))]
pub struct Letter {
    /// How many the sender has sent on this lane. It is stored last.
    number: AtomicU32,
    /// A hash of the call, which all members must agree on.
    pub signature: u32,
    pub len: usize,
    pub body: Body,
}

#[repr(C)]
pub union Body {
    pub bytes: [u8; BODY],
    /// Where they are, if there are more.
    pub location: Option<Location>,
}

pub struct Board {
    /// By PE, its place among the neighbours.
    seats: Box<[usize]>,
    own: usize,
    /// By seat, that PE's board.
    boards: Box<[*mut Letter]>,
    /// By lane and seat: the letters sent there, and those received from there.
    counts: Box<[[AtomicU32; 2]]>,
    /// A bit for each lane that no team has.
    free: AtomicU64,
}

impl Board {
    /// The lanes that are always taken.
    pub const WORLD: usize = 0;
    pub const SHARED: usize = 1;
    pub const ACTIVE_SETS: usize = 2;

    pub fn bytes(neighbours: usize) -> usize {
        LANES * neighbours * 2 * size_of::<Letter>()
    }

    pub fn new(me: usize, size: usize, neighbours: &[usize], symmetric: &Symmetric) -> Self {
        let mut seats = vec![STRANGER; size].into_boxed_slice();
        neighbours.iter().enumerate().for_each(|(seat, &pe)| seats[pe] = seat);
        let board = |&pe: &usize| {
            let heap = symmetric
                .mapped(Location { segment: 0, offset: 0 }, pe)
                .expect("a neighbour's heap is mapped");
            heap.wrapping_sub(Self::bytes(neighbours.len())).cast()
        };
        Self {
            own: seats[me],
            seats,
            boards: neighbours.iter().map(board).collect(),
            counts: (0..LANES * neighbours.len()).map(|_| Default::default()).collect(),
            free: AtomicU64::new(u64::MAX << (Self::ACTIVE_SETS + 1)),
        }
    }

    pub fn is_neighbour(&self, pe: usize) -> bool {
        self.seats[pe] != STRANGER
    }

    pub fn take_lanes(&self) -> u64 {
        self.free.swap(0, AcqRel)
    }

    pub fn return_lanes(&self, lanes: u64) {
        self.free.fetch_or(lanes, AcqRel);
    }

    #[inline(always)]
    fn slot(&self, lane: usize, (from, to): (usize, usize), number: u32) -> *mut Letter {
        self.boards[to].wrapping_add((lane * self.boards.len() + from) * 2 + number as usize % 2)
    }

    /// Counts a letter to (0) or from (1) a seat, and gives its number.
    #[inline(always)]
    fn count(&self, lane: usize, seat: usize, way: usize) -> u32 {
        let count = &self.counts[lane * self.boards.len() + seat][way];
        let number = count.load(Relaxed).wrapping_add(1);
        count.store(number, Relaxed);
        number
    }

    /// Sends the letter that `write` makes of a slot, in which it leaves the number alone.
    #[inline(always)]
    pub fn send(&self, lane: usize, pe: usize, write: impl FnOnce(*mut Letter)) {
        let seat = self.seats[pe];
        let number = self.count(lane, seat, 0);
        let slot = self.slot(lane, (self.own, seat), number);
        write(slot);
        // SAFETY: the slot is in a mapped board. Release: pairs with the Acquire in `expect`.
        unsafe { &(*slot).number }.store(number, Release);
    }

    /// Counts the next letter from `pe`, and gives a test of whether it has come.
    #[inline(always)]
    pub fn expect(&self, lane: usize, pe: usize) -> impl Fn() -> bool {
        let seat = self.seats[pe];
        let number = self.count(lane, seat, 1);
        // SAFETY: the slot is in this PE's board.
        let found = unsafe { &(*self.slot(lane, (seat, self.own), number)).number };
        move || found.load(Acquire) == number
    }

    /// The last letter from `pe`.
    ///
    /// # Safety
    /// It has come, and is not used after this PE has begun another step on the lane.
    #[inline(always)]
    pub unsafe fn last(&self, lane: usize, pe: usize) -> &Letter {
        let seat = self.seats[pe];
        let number = self.counts[lane * self.boards.len() + seat][1].load(Relaxed);
        // SAFETY: the caller's, so nobody writes it.
        unsafe { &*self.slot(lane, (seat, self.own), number) }
    }
}
