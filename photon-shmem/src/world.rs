//! All that a PE has between init and finalize.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32};
use std::sync::{Arc, Mutex};

use photon::Photon;

use crate::allocator::Allocator;
use crate::collectives::Board;
use crate::link::Link;
use crate::pacing::Pace;
use crate::routine::Routine;
use crate::symmetric::Symmetric;
use crate::teams::Teams;
use crate::watcher::Watcher;

pub struct World {
    pub me: usize,
    pub size: usize,
    pub symmetric: Symmetric,
    pub link: Link,
    pub pace: Pace,
    pub board: Board,
    pub teams: Teams,
    pub heap: Mutex<Allocator>,
    pub thread_level: AtomicI32,
    pub watcher: Arc<Watcher>,
    pub photon: Photon,
}

static WORLD: AtomicPtr<World> = AtomicPtr::new(null_mut());
/// These outlast finalize, after which programs often still print them.
static MY_PE: AtomicI32 = AtomicI32::new(-1);
static N_PES: AtomicI32 = AtomicI32::new(-1);
static PROCESS: AtomicU32 = AtomicU32::new(0);

pub fn my_pe() -> c_int {
    MY_PE.load(Relaxed)
}

pub fn n_pes() -> c_int {
    N_PES.load(Relaxed)
}

/// Notes which PE this process is.
pub fn identify(photon: &Photon) {
    MY_PE.store(photon.rank() as c_int, Relaxed);
    N_PES.store(photon.size() as c_int, Relaxed);
    PROCESS.store(std::process::id(), Relaxed);
}

/// Whether this process is a PE's child.
pub fn is_forked() -> bool {
    ![0, std::process::id()].contains(&PROCESS.load(Relaxed))
}

pub fn install(world: World) -> &'static World {
    let world = Box::leak(Box::new(world));
    WORLD.store(world, Release);
    world
}

/// Lets no further call find the world. It is leaked unless the caller makes a box of it again.
pub fn withdraw() -> *mut World {
    WORLD.swap(null_mut(), Acquire)
}

#[inline(always)]
pub fn find() -> Option<&'static World> {
    // SAFETY: only the last finalize frees it, and the program is in no other call then.
    unsafe { WORLD.load(Acquire).as_ref() }
}

#[inline(always)]
pub fn get(routine: Routine) -> &'static World {
    find().unwrap_or_else(|| absent(routine))
}

#[cold]
fn absent(routine: Routine) -> ! {
    routine.fail(if my_pe() < 0 {
        "shmem_init has not been called"
    } else {
        "the library has been finalized"
    })
}

impl World {
    pub fn thread_level(&self) -> c_int {
        self.thread_level.load(Relaxed)
    }

    #[inline(always)]
    pub fn pe(&self, pe: c_int) -> Option<usize> {
        Some(pe as usize).filter(|&pe| pe < self.size)
    }

    pub fn is_accessible(&self, address: *const u8, pe: c_int) -> bool {
        self.pe(pe).is_some_and(|pe| self.symmetric.reaches(address.addr(), pe))
    }

    pub fn pointer(&self, address: *const u8, pe: c_int) -> *mut u8 {
        let pe = self.pe(pe).filter(|&pe| self.board.is_neighbour(pe));
        pe.and_then(|pe| self.symmetric.mapped(self.symmetric.locate(address.addr(), 0)?, pe))
            .unwrap_or_default()
    }
}
