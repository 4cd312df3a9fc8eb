//! The handles of groups. Each is a number that is never used twice, so a stale one is an error.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use api::internal::c::error;
use api::{Error, Group, Result};
use photon_sys::lock;

use crate::abi::{Array, Out, rank};
use crate::context::running;
use crate::errors::guard;
use crate::heap;
use crate::library::{Library, library};

/// `photon_coll_comm`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Handle(usize);

/// Those that have outlived their jobs, and can only be freed.
static RETIRED: Mutex<BTreeSet<Handle>> = Mutex::new(BTreeSet::new());

impl Handle {
    pub const ALL: Self = Self(0);

    #[cold]
    fn stale(self) -> Error {
        let why = match lock(&RETIRED).contains(&self) {
            true => "its job has finalized",
            false => "it was freed, is another context's, or never existed",
        };
        error!(InvalidArgument, "there is no group {:#x}: {why}", self.0)
    }
}

/// One job's.
#[derive(Default)]
pub struct Groups(Mutex<BTreeMap<Handle, Group>>);

impl Groups {
    pub fn insert(&self, group: Group) -> Handle {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = Handle(NEXT.fetch_add(0x10, Relaxed));
        lock(&self.0).insert(handle, group);
        handle
    }

    #[inline(always)]
    pub fn get(&self, handle: Handle) -> Result<Group> {
        if handle == Handle::ALL { Ok(Group::ALL) } else { self.look_up(handle) }
    }

    #[inline(never)]
    fn look_up(&self, handle: Handle) -> Result<Group> {
        let found = lock(&self.0).get(&handle).cloned();
        found.ok_or_else(|| handle.stale())
    }
}

impl Drop for Groups {
    fn drop(&mut self) {
        lock(&RETIRED).extend(lock(&self.0).keys());
    }
}

pub fn group_of(
    library: &Library,
    ranks: Array<c_int>,
    count: c_int,
    total: c_int,
) -> Result<Group> {
    let size = library.photon.size();
    if rank(total) != size {
        return Err(error!(InvalidArgument, "total is {total}, but the job has {size} ranks"));
    } else if !(1..=size).contains(&rank(count)) {
        return Err(error!(InvalidArgument, "a group has from 1 to {size} ranks, not {count}"));
    }
    let ranks = ranks.get(count as u64, "active")?;
    if let Some(stranger) = ranks.iter().find(|&&member| rank(member) >= size) {
        return Err(error!(
            InvalidArgument,
            "there is no rank {stranger} in a job of {size} ranks"
        ));
    }
    Group::new(ranks.iter().copied().map(rank))
}

#[unsafe(no_mangle)]
extern "C" fn photon_collective_comm_create(
    ranks: Array<c_int>,
    count: c_int,
    total: c_int,
    group: Out<Handle>,
) -> c_int {
    guard(|| {
        group.set(Handle::ALL);
        let library = library()?;
        heap::check_room()?;
        let made = group_of(library, ranks, count, total)?;
        group.require("c").map(|()| group.set(library.groups.insert(made)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_collective_comm_free(group: Handle) -> c_int {
    guard(|| {
        let freed = group == Handle::ALL
            || running().is_some_and(|library| lock(&library.groups.0).remove(&group).is_some())
            || lock(&RETIRED).remove(&group);
        if freed { Ok(()) } else { Err(group.stale()) }
    })
}
