//! Waits and tests on this PE's own words, which compare in the word's type.

use std::cell::Cell;
use std::ffi::c_int;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use crate::pacing;
use crate::routine::Routine;
use crate::symmetric::Access;
use crate::world::{self, World};

/// `SHMEM_CMP_NE`.
pub const NE: c_int = 2;

/// The outcomes of a comparison that satisfy it: a bit each for less, equal and greater.
#[derive(Clone, Copy)]
struct Condition(u8);

impl Condition {
    #[inline(always)]
    fn new(routine: Routine, cmp: c_int) -> Self {
        // In the order of `shmem.h`: EQ, NE, GT, GE, LT, LE.
        match [0b010, 0b101, 0b100, 0b110, 0b001, 0b011].get((cmp as usize).wrapping_sub(1)) {
            Some(&outcomes) => Self(outcomes),
            None => Self::refuse(routine, cmp),
        }
    }

    #[cold]
    fn refuse(routine: Routine, cmp: c_int) -> ! {
        routine.fail(format_args!("{cmp} is none of the SHMEM_CMP constants"))
    }

    #[inline(always)]
    fn holds<T: Ord>(self, found: T, value: T) -> bool {
        self.0 >> (found.cmp(&value) as i8 + 1) & 1 == 1
    }
}

/// The world, once `count` words are known to be symmetric.
#[inline(always)]
fn check<T>(routine: Routine, words: *const T, count: usize) -> &'static World {
    let world = world::get(routine);
    if count > 0 {
        world.symmetric.require(
            routine,
            words.addr(),
            routine.bytes(count, size_of::<T>()),
            Access::Read,
        );
    }
    if count > 0 && !words.is_aligned() {
        routine.fail(format_args!(
            "the address {:#x} is not aligned to {} bytes",
            words.addr(),
            size_of::<T>()
        ));
    }
    world
}

/// # Safety
/// The word has passed [`check`].
#[inline(always)]
unsafe fn load<T>(word: *const T) -> T {
    // SAFETY: the caller's. Its writers are other processes and devices.
    let value = unsafe { word.read_volatile() };
    fence(Acquire);
    value
}

/// Gives the value that met the condition.
#[inline(never)]
pub fn until<T: Ord + Copy>(routine: Routine, word: *mut T, cmp: c_int, value: T) -> T {
    let (world, condition, mut found) =
        (check(routine, word, 1), Condition::new(routine, cmp), value);
    pacing::until(world, routine, || {
        // SAFETY: it was checked.
        found = unsafe { load(word) };
        condition.holds(found, value)
    });
    found
}

/// Waits, or else looks. A test that fails has also let the peers get on, since it is likely to be repeated.
#[inline(always)]
fn watch(world: &World, routine: Routine, blocks: bool, mut is_done: impl FnMut() -> bool) -> bool {
    if blocks {
        pacing::until(world, routine, is_done);
        return true;
    }
    is_done() || {
        world.pace.serve(world, routine);
        false
    }
}

#[inline(never)]
pub fn test<T: Ord + Copy>(routine: Routine, word: *mut T, cmp: c_int, value: T) -> bool {
    let (world, condition) = (check(routine, word, 1), Condition::new(routine, cmp));
    // SAFETY: it was checked.
    watch(world, routine, false, || condition.holds(unsafe { load(word) }, value))
}

pub fn signal_fetch(routine: Routine, word: *const u64) -> u64 {
    let world = check(routine, word, 1);
    world.pace.serve(world, routine);
    // SAFETY: it was checked.
    unsafe { load(word) }
}

/// An array of words, without those that a mask leaves out.
pub struct Set<T> {
    world: &'static World,
    routine: Routine,
    words: *const T,
    count: usize,
    mask: *const c_int,
    condition: Condition,
    /// What they are compared with, and how far on the next word's is.
    values: (*const T, usize),
}

impl<T: Ord + Copy> Set<T> {
    /// # Safety
    /// The mask, unless it is null, and the values have an element for each word, for as long as this lives.
    #[inline(never)]
    pub unsafe fn new(
        routine: Routine,
        words: *mut T,
        count: usize,
        mask: *const c_int,
        cmp: c_int,
        values: (*const T, usize),
    ) -> Self {
        routine.require(values.0, count);
        Self {
            world: check(routine, words, count),
            routine,
            words,
            count,
            mask,
            condition: Condition::new(routine, cmp),
            values,
        }
    }

    /// The indices of its words, going round from `first`.
    fn indices(&self, first: usize) -> impl Iterator<Item = usize> {
        // SAFETY: `new` was promised the mask.
        (first..self.count)
            .chain(0..first)
            .filter(|&index| self.mask.is_null() || unsafe { self.mask.add(index).read() } == 0)
    }

    fn is_met(&self, index: usize) -> bool {
        // SAFETY: the index is one of the words', which were checked, and `new` was promised the values.
        unsafe {
            self.condition
                .holds(load(self.words.add(index)), self.values.0.add(index * self.values.1).read())
        }
    }

    fn watch(&self, blocks: bool, is_done: impl FnMut() -> bool) -> bool {
        self.indices(0).next().is_some() && watch(self.world, self.routine, blocks, is_done)
    }

    #[inline(never)]
    pub fn all(&self, blocks: bool) -> bool {
        self.indices(0).all(|index| watch(self.world, self.routine, blocks, || self.is_met(index)))
    }

    /// The index of a word that meets the condition, or `SIZE_MAX`.
    #[inline(never)]
    pub fn any(&self, blocks: bool) -> usize {
        let (first, mut found) = (Turns::next(self.words.addr()) % self.count.max(1), None);
        self.watch(blocks, || {
            found = self.indices(first).find(|&index| self.is_met(index));
            found.is_some()
        });
        found.inspect(|index| Turns::note(self.words.addr(), index + 1)).unwrap_or(usize::MAX)
    }

    /// Lists the words that meet the condition, and says how many do.
    ///
    /// # Safety
    /// `list` has room for an index of each word.
    #[inline(never)]
    pub unsafe fn some(&self, blocks: bool, list: *mut usize) -> usize {
        let mut count = 0;
        self.watch(blocks, || {
            for index in self.indices(0).filter(|&index| self.is_met(index)) {
                // SAFETY: the caller's.
                unsafe { self.routine.give(list.wrapping_add(count), index) };
                count += 1;
            }
            count > 0
        });
        count
    }
}

/// Where a thread's next search of an array starts: behind its last find, so that every word has its turn.
struct Turns;

const REMEMBERED: usize = 61;

thread_local! {
    /// Some arrays' addresses, each with its next index.
    static TURNS: [Cell<(usize, usize)>; REMEMBERED] = const { [const { Cell::new((0, 0)) }; REMEMBERED] };
}

impl Turns {
    fn next(array: usize) -> usize {
        match TURNS.with(|turns| turns[array % REMEMBERED].get()) {
            (known, next) if known == array || known == 0 => next,
            // Another array has taken its place, and may do so every time. Then chance makes it fair.
            _ => RandomState::new().hash_one(array) as usize,
        }
    }

    fn note(array: usize, next: usize) {
        TURNS.with(|turns| turns[array % REMEMBERED].set((array, next)));
    }
}
