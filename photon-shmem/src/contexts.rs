//! Contexts. One is no more than a numbering of PEs, since all share the [link](crate::link).

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::routine::Routine;
use crate::world::{self, World};
use crate::{order, teams};

/// A slot, and above it a number that no other context has had.
pub type Handle = usize;

const INVALID: Handle = 0;
pub const DEFAULT: Handle = 1;
const MAX_CONTEXTS: usize = 1 << 14;
/// `SHMEM_CTX_SERIALIZED`, `SHMEM_CTX_PRIVATE` and `SHMEM_CTX_NOSTORE`, which are only hints.
const OPTIONS: i64 = 7;

struct Slot {
    /// That of the context which has it, or 0.
    handle: AtomicUsize,
    team: AtomicUsize,
    /// The team's members, which last until it withdraws its contexts.
    members: AtomicPtr<usize>,
    size: AtomicUsize,
}

struct Supply {
    free: Vec<usize>,
    used: usize,
    created: usize,
}

static SLOTS: [Slot; MAX_CONTEXTS] = [const {
    Slot {
        handle: AtomicUsize::new(0),
        team: AtomicUsize::new(0),
        members: AtomicPtr::new(null_mut()),
        size: AtomicUsize::new(0),
    }
}; MAX_CONTEXTS];
static SUPPLY: Mutex<Supply> = Mutex::new(Supply { free: Vec::new(), used: 0, created: 0 });

fn supply() -> MutexGuard<'static, Supply> {
    SUPPLY.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline(always)]
fn slot(routine: Routine, ctx: Handle) -> &'static Slot {
    let slot = &SLOTS[ctx % MAX_CONTEXTS];
    if ctx == INVALID || slot.handle.load(Acquire) != ctx {
        routine.fail("the context is SHMEM_CTX_INVALID, or has been destroyed");
    }
    slot
}

/// Whether it is other than `SHMEM_CTX_INVALID`, on which some routines do nothing.
#[inline(always)]
pub fn is_valid(routine: Routine, ctx: Handle) -> bool {
    if ctx > DEFAULT {
        slot(routine, ctx);
    }
    ctx != INVALID
}

/// The world, and the number that a context's PE has in it.
#[inline(always)]
pub fn target(routine: Routine, ctx: Handle, pe: c_int) -> (&'static World, usize) {
    let world = world::get(routine);
    if ctx == DEFAULT {
        return (
            world,
            world.pe(pe).unwrap_or_else(|| no_such_pe(routine, pe, "the job", world.size)),
        );
    }
    let slot = slot(routine, ctx);
    // SAFETY: they last as long as the context.
    let members =
        unsafe { std::slice::from_raw_parts(slot.members.load(Relaxed), slot.size.load(Relaxed)) };
    (
        world,
        *members
            .get(pe as usize)
            .unwrap_or_else(|| no_such_pe(routine, pe, "the context's team", members.len())),
    )
}

#[cold]
#[inline(never)]
pub fn no_such_pe(routine: Routine, pe: c_int, among: &str, size: usize) -> ! {
    routine.fail(format_args!("there is no PE {pe}: {among} has PEs 0 to {}", size - 1))
}

fn add(routine: Routine, team: teams::Handle) -> Option<Handle> {
    let (found, mut supply) = (teams::find(routine, team)?, supply());
    let index = supply.free.pop().or(Some(supply.used).filter(|&unused| unused < MAX_CONTEXTS))?;
    (supply.used, supply.created) = (supply.used.max(index + 1), supply.created + 1);
    let (slot, handle) = (&SLOTS[index], supply.created * MAX_CONTEXTS + index);
    slot.team.store(team, Relaxed);
    slot.members.store(found.members.as_ptr().cast_mut(), Relaxed);
    slot.size.store(found.size(), Relaxed);
    slot.handle.store(handle, Release);
    Some(handle)
}

/// # Safety
/// `result` may be written.
pub unsafe fn create(
    routine: Routine,
    team: teams::Handle,
    options: i64,
    result: *mut Handle,
) -> c_int {
    let handle = (options & !OPTIONS == 0).then(|| add(routine, team)).flatten();
    // SAFETY: the caller's.
    unsafe { routine.give(result, handle.unwrap_or(INVALID)) };
    handle.is_none().into()
}

/// It accepts one that has gone with its team, or with the library.
pub fn destroy(routine: Routine, ctx: Handle) {
    if ctx == DEFAULT {
        routine.fail("SHMEM_CTX_DEFAULT cannot be destroyed");
    }
    let index = ctx % MAX_CONTEXTS;
    if ctx != INVALID && SLOTS[index].handle.compare_exchange(ctx, 0, Relaxed, Relaxed).is_ok() {
        order::complete(world::get(routine), routine);
        supply().free.push(index);
    }
}

/// Destroys the contexts of the chosen teams.
pub fn withdraw(is_chosen: impl Fn(teams::Handle) -> bool) {
    let mut supply = supply();
    for (index, slot) in SLOTS[..supply.used].iter().enumerate() {
        if is_chosen(slot.team.load(Relaxed)) && slot.handle.swap(0, Relaxed) != 0 {
            supply.free.push(index);
        }
    }
}

/// # Safety
/// `result` may be written.
pub unsafe fn get_team(routine: Routine, ctx: Handle, result: *mut teams::Handle) -> c_int {
    let team = match ctx {
        INVALID => teams::INVALID,
        DEFAULT => teams::WORLD,
        _ => slot(routine, ctx).team.load(Relaxed),
    };
    // SAFETY: the caller's.
    unsafe { routine.give(result, team) };
    (ctx == INVALID).into()
}
