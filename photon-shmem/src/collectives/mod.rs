//! Collectives, on teams and on active sets alike.
//!
//! This checks their arguments. Neighbours then work [directly](direct) in each other's memory, and any other team
//! runs [Photon's](grouped).

mod board;
mod direct;
mod grouped;
mod meeting;

use std::ffi::c_int;

use photon::{Group, SharedEndpoint};

pub use self::board::Board;
use crate::arithmetic::{AND, Operator};
use crate::contexts::no_such_pe;
use crate::copying::Blocks;
use crate::routine::Routine;
use crate::symmetric::Access;
use crate::teams::{self, Team};
use crate::world::{self, World};

#[derive(Clone, Copy)]
struct Call<'a> {
    world: &'a World,
    routine: Routine,
    team: &'a Team,
}

impl<'a> Call<'a> {
    #[inline(always)]
    fn new(routine: Routine, team: &'a Team) -> Self {
        Self { world: world::get(routine), routine, team }
    }

    /// Refuses a destination that is not symmetric.
    #[inline(always)]
    fn require(&self, dest: *mut u8, len: usize) {
        if len > 0 {
            self.world.symmetric.require(self.routine, dest.addr(), len, Access::Write);
        }
    }

    fn run<T>(&self, collective: impl FnOnce(&SharedEndpoint, &Group) -> photon::Result<T>) -> T {
        self.routine.expect(collective(&self.world.link.endpoint, &self.team.group))
    }
}

#[inline(never)]
pub fn sync(routine: Routine, team: &Team) {
    let call = Call::new(routine, team);
    direct::sync(call).unwrap_or_else(|| grouped::sync(call));
}

/// A sync comes after this PE's stores, so only what the endpoint has needs completing.
#[inline(never)]
pub fn barrier(routine: Routine, team: &Team) {
    world::get(routine).link.complete(routine);
    sync(routine, team);
}

pub fn barrier_all(routine: Routine) {
    barrier(routine, &teams::get(routine, teams::WORLD));
}

/// # Safety
/// The root's `source` has `count` elements of `size` bytes.
#[inline(never)]
pub unsafe fn broadcast(
    routine: Routine,
    team: &Team,
    dest: *mut u8,
    source: *const u8,
    size: usize,
    count: usize,
    root: c_int,
) {
    let (call, len) = (Call::new(routine, team), routine.bytes(count, size));
    if root as usize >= team.size() {
        no_such_pe(
            routine,
            root,
            if team.is_active_set { "the active set" } else { "the team" },
            team.size(),
        );
    }
    let (root, is_root) = (root as usize, root as usize == team.own);
    routine.require(source, if is_root { len } else { 0 });
    let dest =
        (!is_root || !team.is_active_set).then_some(dest).inspect(|&dest| call.require(dest, len));
    // SAFETY: the caller's, and `dest` was checked.
    unsafe {
        direct::broadcast(call, dest, source, len, root)
            .unwrap_or_else(|| grouped::broadcast(call, dest, source, len, root))
    }
}

/// Unless it `is_fixed`, each member has a count of its own.
///
/// # Safety
/// `source` has `count` elements of `size` bytes.
#[inline(never)]
pub unsafe fn collect(
    routine: Routine,
    team: &Team,
    dest: *mut u8,
    source: *const u8,
    size: usize,
    count: usize,
    is_fixed: bool,
) {
    let (call, len) = (Call::new(routine, team), routine.bytes(count, size));
    routine.require(source, len);
    call.require(dest, len);
    // SAFETY: the caller's.
    unsafe {
        direct::collect(call, dest, source, len, is_fixed)
            .unwrap_or_else(|| grouped::collect(call, dest, source, len, is_fixed))
    }
}

/// The arrays of an alltoall.
#[derive(Clone, Copy)]
struct Exchange {
    dest: *mut u8,
    source: *const u8,
    /// What goes to one member.
    blocks: Blocks,
    /// From one member's blocks to the next's, in `dest` and in `source`.
    steps: [usize; 2],
}

impl Exchange {
    fn dest_for(&self, member: usize) -> *mut u8 {
        self.dest.wrapping_add(member * self.steps[0])
    }

    fn source_for(&self, member: usize) -> *const u8 {
        self.source.wrapping_add(member * self.steps[1])
    }
}

/// # Safety
/// `source` has `count` elements of `size` bytes for each member, at its stride.
#[inline(never)]
pub unsafe fn alltoall(
    routine: Routine,
    team: &Team,
    dest: *mut u8,
    source: *const u8,
    size: usize,
    (dst, sst): (isize, isize),
    count: usize,
) {
    if dst < 1 || sst < 1 {
        routine.fail(format_args!("the strides are {dst} and {sst}, but each must be at least 1"));
    }
    let (call, blocks) =
        (Call::new(routine, team), Blocks::new(routine, (dst, sst, 1, count), size));
    let steps = [dst, sst].map(|stride| routine.bytes(stride as usize, blocks.bytes()));
    let [before_last, _] = steps.map(|step| routine.bytes(team.size() - 1, step));
    routine.require(source, count);
    call.require(dest, before_last + blocks.extent(blocks.to).1);
    let exchange = Exchange { dest, source, blocks, steps };
    // SAFETY: the caller's, and `dest` was checked.
    unsafe {
        direct::alltoall(call, &exchange).unwrap_or_else(|| grouped::alltoall(call, &exchange))
    }
}

/// Whose values a member's result has.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    All,
    UpToOwn,
    BeforeOwn,
}

impl Extent {
    /// How many of the first members those are.
    fn members(self, team: &Team) -> usize {
        match self {
            Self::All => team.size(),
            Self::UpToOwn => team.own + 1,
            Self::BeforeOwn => team.own,
        }
    }
}

#[derive(Clone, Copy)]
struct Reduce<'a> {
    dest: *mut u8,
    source: *const u8,
    count: usize,
    operator: &'a Operator,
    extent: Extent,
}

impl Reduce<'_> {
    fn len(&self) -> usize {
        self.count * self.operator.size
    }

    /// Reduces parts of `len` bytes into `out`. Without any, that is the sum's zeros.
    ///
    /// # Safety
    /// All have those bytes, and `out` is apart from the parts.
    #[inline(always)]
    unsafe fn fold(&self, out: *mut u8, len: usize, mut parts: impl Iterator<Item = *const u8>) {
        let count = len >> self.operator.size.trailing_zeros();
        // SAFETY: the caller's.
        unsafe {
            let Some(first) = parts.next() else { return out.write_bytes(0, len) };
            let last = parts.fold(first, |left, right| {
                (self.operator.fold)(out, left, right, count);
                out
            });
            if last != out {
                first.copy_to_nonoverlapping(out, len);
            }
        }
    }

    /// # Safety
    /// The arrays have their elements, and are the same or apart.
    #[inline(always)]
    unsafe fn run(&self, call: Call<'_>) {
        // SAFETY: the caller's.
        unsafe { direct::reduce(call, self).unwrap_or_else(|| grouped::reduce(call, self)) }
    }
}

/// # Safety
/// `source` has `count` of the operator's elements.
#[inline(never)]
pub unsafe fn reduce(
    routine: Routine,
    team: &Team,
    dest: *mut u8,
    source: *const u8,
    count: usize,
    operator: &Operator,
    extent: Extent,
) {
    let (call, len) = (Call::new(routine, team), routine.bytes(count, operator.size));
    routine.require(source, len);
    call.require(dest, len);
    if (1..len).contains(&source.addr().abs_diff(dest.addr())) {
        routine.fail("the source and the destination overlap, but are not the same");
    }
    // SAFETY: the caller's, and the rest was checked.
    unsafe { Reduce { dest, source, count, operator, extent }.run(call) }
}

/// The bits that every member has set.
pub fn intersect(routine: Routine, team: &Team, mut bits: u64) -> u64 {
    let (dest, operator) = ((&raw mut bits).cast::<u8>(), &Operator::of::<u64, AND>());
    // SAFETY: it is one element, in place.
    unsafe {
        Reduce { dest, source: dest, count: 1, operator, extent: Extent::All }
            .run(Call::new(routine, team))
    };
    bits
}
