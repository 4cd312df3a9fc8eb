//! Teams, and active sets, which are teams without a handle.

use std::collections::HashMap;
use std::ffi::c_int;
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use photon::Group;

use crate::collectives::Board;
use crate::routine::Routine;
use crate::setup::MULTIPLE;
use crate::world::{self, World};

/// A number that no other team of the process has had.
pub type Handle = usize;

pub const INVALID: Handle = 0;
pub const WORLD: Handle = 1;
pub const SHARED: Handle = 2;
/// `SHMEM_TEAM_NUM_CONTEXTS`, which is all that a configuration has.
pub const NUM_CONTEXTS: i64 = 1;
/// How many active sets are kept for their next use.
const KEPT_SETS: usize = 256;

static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(SHARED + 1);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Config {
    pub num_contexts: c_int,
}

pub struct Team {
    /// Their numbers in the world, which either rise or fall.
    pub members: Box<[usize]>,
    pub own: usize,
    /// It is the same on all members, and tells the team from others of the same PEs.
    pub tag: u64,
    pub group: Group,
    /// Its lane of the [`Board`], if all members are neighbours and one was free.
    pub lane: Option<usize>,
    pub config: Config,
    pub is_active_set: bool,
    /// How many teams have been split from it.
    pub splits: AtomicU64,
}

impl Team {
    /// It gives `None` unless `me` is a member.
    pub fn new(members: Box<[usize]>, me: usize, tag: u64, lane: Option<usize>) -> Option<Self> {
        let own = members.iter().position(|&member| member == me)?;
        let group = Group::new(members.iter().copied()).ok()?.tagged(tag);
        let (config, is_active_set, splits) = Default::default();
        Some(Self { members, own, tag, group, lane, config, is_active_set, splits })
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// Whether its order is the opposite of the group's.
    pub fn is_reversed(&self) -> bool {
        self.members.first() > self.members.last()
    }
}

/// An active set's start, stride and size, and its tag.
type SetKey = ([c_int; 3], u64);

pub struct Teams {
    world: Team,
    shared: Team,
    /// The active set of all PEs, for one thread at a time.
    everybody: Team,
    made: Mutex<HashMap<Handle, Arc<Team>>>,
    sets: Mutex<HashMap<SetKey, Arc<Team>>>,
}

pub enum Found {
    Lasting(&'static Team),
    Made(Arc<Team>),
}

impl Deref for Found {
    type Target = Team;

    #[inline(always)]
    fn deref(&self) -> &Team {
        match self {
            Self::Lasting(team) => team,
            Self::Made(team) => team,
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Teams {
    pub fn new(me: usize, size: usize, neighbours: &[usize]) -> Self {
        let team = |members: Box<[usize]>, lane: usize| {
            let is_near = members.len() == neighbours.len();
            Team::new(members, me, lane as u64, is_near.then_some(lane))
                .expect("a PE is its own neighbour")
        };
        Self {
            world: team((0..size).collect(), Board::WORLD),
            shared: team(neighbours.into(), Board::SHARED),
            everybody: Team {
                is_active_set: true,
                ..team((0..size).collect(), Board::ACTIVE_SETS)
            },
            made: Mutex::default(),
            sets: Mutex::default(),
        }
    }

    pub fn add(&self, team: Team) -> Handle {
        let handle = NEXT_HANDLE.fetch_add(1, Relaxed);
        lock(&self.made).insert(handle, Arc::new(team));
        handle
    }

    pub fn remove(&self, handle: Handle) {
        lock(&self.made).remove(&handle);
    }
}

/// It gives `None` for `SHMEM_TEAM_INVALID`.
#[inline]
pub fn find(routine: Routine, handle: Handle) -> Option<Found> {
    let teams = &world::get(routine).teams;
    match handle {
        INVALID => None,
        WORLD => Some(Found::Lasting(&teams.world)),
        SHARED => Some(Found::Lasting(&teams.shared)),
        _ => Some(find_made(routine, teams, handle)),
    }
}

#[inline(never)]
fn find_made(routine: Routine, teams: &Teams, handle: Handle) -> Found {
    let team = lock(&teams.made).get(&handle).cloned();
    Found::Made(
        team.unwrap_or_else(|| routine.fail("the team has been destroyed, or was never made")),
    )
}

#[inline(never)]
pub fn get(routine: Routine, handle: Handle) -> Found {
    find(routine, handle).unwrap_or_else(|| routine.fail("the team is SHMEM_TEAM_INVALID"))
}

/// One thread enters its sets in an order that suits all members, so they can share a lane. Several threads may be in
/// sets of the same PEs at once, which only their `work` arrays tell apart.
#[inline(never)]
pub fn active_set(
    routine: Routine,
    start: c_int,
    log_stride: c_int,
    size: c_int,
    work: *mut i64,
) -> Found {
    let world = world::get(routine);
    let is_threaded = world.thread_level() == MULTIPLE;
    if !is_threaded && (start, log_stride, size as usize) == (0, 0, world.size) {
        return Found::Lasting(&world.teams.everybody);
    }
    let at = is_threaded.then(|| world.symmetric.locate(work.addr(), 0)).flatten();
    let tag = at.map_or(Board::ACTIVE_SETS as u64, |at| {
        1 << 63 | (at.segment as u64) << 56 | at.offset as u64
    });
    let key = ([start, log_stride, size], tag);
    let known = lock(&world.teams.sets).get(&key).cloned();
    Found::Made(known.unwrap_or_else(|| {
        let team = Arc::new(new_set(world, routine, key, at.is_none()));
        let mut sets = lock(&world.teams.sets);
        if sets.len() >= KEPT_SETS {
            sets.clear();
        }
        sets.insert(key, team.clone());
        team
    }))
}

fn new_set(
    world: &World,
    routine: Routine,
    ([start, log_stride, size], tag): SetKey,
    shares_lane: bool,
) -> Team {
    let name =
        format!("the active set of PE_start {start}, logPE_stride {log_stride} and PE_size {size}");
    let stride =
        if size == 1 { Some(1) } else { (0..31).contains(&log_stride).then(|| 1 << log_stride) };
    let members = stride.and_then(|stride| choose(&world.teams.world, (start, stride, size)));
    let members = members.unwrap_or_else(|| {
        routine.fail(format_args!("{name} does not fit the job's {} PEs", world.size))
    });
    let lane = (shares_lane && members.iter().all(|&pe| world.board.is_neighbour(pe)))
        .then_some(Board::ACTIVE_SETS);
    let team = Team::new(members, world.me, tag, lane)
        .unwrap_or_else(|| routine.fail(format_args!("this PE is not in {name}")));
    Team { is_active_set: true, ..team }
}

/// The members of `parent` that a start, a stride and a size name, if they are all there and all different.
pub fn choose(parent: &Team, (start, stride, size): (c_int, c_int, c_int)) -> Option<Box<[usize]>> {
    let member = |index| {
        parent
            .members
            .get((i64::from(start) + i64::from(stride) * i64::from(index)) as usize)
            .copied()
    };
    (size == 1 || (size > 1 && stride != 0)).then(|| (0..size).map(member).collect())?
}

pub fn translate(routine: Routine, from: Handle, pe: c_int, to: Handle) -> Option<c_int> {
    let pe = *find(routine, from)?.members.get(pe as usize)?;
    find(routine, to)?.members.iter().position(|&member| member == pe).map(|index| index as c_int)
}

pub fn pointer(routine: Routine, team: Handle, address: *const u8, pe: c_int) -> *mut u8 {
    let pe = find(routine, team).and_then(|team| team.members.get(pe as usize).copied());
    pe.map_or(null_mut(), |pe| world::get(routine).pointer(address, pe as c_int))
}

/// # Safety
/// `result` may be written, if the mask asks for anything.
pub unsafe fn get_config(routine: Routine, team: Handle, mask: i64, result: *mut Config) -> c_int {
    match (find(routine, team), mask) {
        (Some(_), 0) => {}
        // SAFETY: the caller's.
        (Some(team), NUM_CONTEXTS) if !result.is_null() => unsafe { result.write(team.config) },
        _ => return -1,
    }
    0
}
