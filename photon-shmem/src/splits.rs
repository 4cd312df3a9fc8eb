//! Making teams, and destroying them.

use std::ffi::c_int;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::Relaxed;

use crate::routine::Routine;
use crate::teams::{self, Config, Handle, INVALID, NUM_CONTEXTS, SHARED, Team, WORLD};
use crate::{collectives, contexts, order, world};

/// A new team's configuration, the mask of what counts in it, and the place for its handle.
type Request = (*const Config, i64, *mut Handle);

/// Makes the handle invalid for now, and gives the configuration unless that is wrong.
///
/// # Safety
/// The configuration may be read if the mask asks for anything, and the handle may be written.
unsafe fn open(routine: Routine, (config, mask, result): Request) -> Option<Config> {
    // SAFETY: the caller's.
    unsafe {
        routine.give(result, INVALID);
        match mask {
            0 => Some(Config::default()),
            NUM_CONTEXTS => config.as_ref().copied().filter(|config| config.num_contexts >= 0),
            _ => None,
        }
    }
}

/// All of `parent` call it. Those whose `members` differ name teams that do not overlap.
fn split(routine: Routine, parent: &Team, members: Box<[usize]>, config: Config) -> Handle {
    let world = world::get(routine);
    let wants_lane =
        members.contains(&world.me) && members.iter().all(|&pe| world.board.is_neighbour(pe));
    // The free lanes are taken meanwhile, so that another thread's split cannot choose the same.
    let offered = if wants_lane { world.board.take_lanes() } else { u64::MAX };
    let common = collectives::intersect(routine, parent, offered);
    let lane = (wants_lane && common != 0).then(|| common.trailing_zeros() as usize);
    if wants_lane {
        world.board.return_lanes(offered & !lane.map_or(0, |lane| 1 << lane));
    }
    let mut tag = DefaultHasher::new();
    (parent.tag, parent.splits.fetch_add(1, Relaxed)).hash(&mut tag);
    Team::new(members, world.me, tag.finish(), lane)
        .map_or(INVALID, |team| world.teams.add(Team { config, ..team }))
}

/// # Safety
/// As for [`open`].
pub unsafe fn strided(
    routine: Routine,
    parent: Handle,
    triplet: (c_int, c_int, c_int),
    request: Request,
) -> c_int {
    // SAFETY: the caller's.
    let (Some(config), Some(parent)) =
        (unsafe { open(routine, request) }, teams::find(routine, parent))
    else {
        return -1;
    };
    let Some(members) = teams::choose(&parent, triplet) else { return -1 };
    // SAFETY: the caller's.
    unsafe { routine.give(request.2, split(routine, &parent, members, config)) };
    0
}

/// Lays the parent out in rows of `width`, and makes teams of this PE's row and of its column.
///
/// # Safety
/// As for [`open`].
pub unsafe fn grid(
    routine: Routine,
    parent: Handle,
    width: c_int,
    row: Request,
    column: Request,
) -> c_int {
    // SAFETY: the caller's.
    let configs = unsafe { (open(routine, row), open(routine, column)) };
    let ((Some(of_row), Some(of_column)), Some(parent), 1..) =
        (configs, teams::find(routine, parent), width)
    else {
        return -1;
    };
    let (width, Team { members, own, .. }) = (width as usize, &*parent);
    let in_row = members[own / width * width..].iter().take(width).copied().collect();
    let in_column = members[own % width..].iter().step_by(width).copied().collect();
    // SAFETY: the caller's.
    unsafe {
        routine.give(row.2, split(routine, &parent, in_row, of_row));
        routine.give(column.2, split(routine, &parent, in_column, of_column));
    }
    0
}

pub fn destroy(routine: Routine, handle: Handle) {
    if [WORLD, SHARED].contains(&handle) {
        routine.fail("a predefined team cannot be destroyed");
    }
    let Some(team) = teams::find(routine, handle) else { return };
    let world = world::get(routine);
    order::complete(world, routine);
    contexts::withdraw(|team| team == handle);
    world.teams.remove(handle);
    world.board.return_lanes(team.lane.map_or(0, |lane| 1 << lane));
}
