//! Init and finalize.

use std::ffi::{CStr, c_int, c_void};
use std::io::Write;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use photon::{Config, Group, Photon, Reduction, Route};

use crate::allocator::Allocator;
use crate::collectives::{self, Board};
use crate::ending::{self, Reason};
use crate::link::Link;
use crate::pacing::{self, Pace};
use crate::routine::Routine;
use crate::symmetric::{Symmetric, statics};
use crate::teams::Teams;
use crate::watcher::Watcher;
use crate::world::{self, World};
use crate::{contexts, order, settings};

/// The thread levels, as `shmem.h` has them.
const SINGLE: c_int = 0;
const SERIALIZED: c_int = 2;
pub const MULTIPLE: c_int = 3;

const VENDOR: &CStr = c"Photon";
const VERSION: (c_int, c_int) = (1, 5);

/// How long a PE that exits without finalizing waits for the others to do the same, before it ends the
/// job: after a status of 0, and after a failing one.
const STRAGGLERS: Duration = Duration::from_secs(5);
const FAILING_STRAGGLERS: Duration = Duration::from_millis(500);

struct Life {
    /// The inits that no finalize has matched.
    depth: usize,
    /// Whether the first was `start_pes`, after which exit stands for finalize.
    ends_at_exit: bool,
    watcher: Option<JoinHandle<()>>,
}

static LIFE: Mutex<Life> = Mutex::new(Life { depth: 0, ends_at_exit: false, watcher: None });

fn life() -> MutexGuard<'static, Life> {
    LIFE.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

pub fn init(routine: Routine, ends_at_exit: bool) {
    routine.expect(enter(routine, SERIALIZED, ends_at_exit));
}

/// Gives the thread level, or why Photon has not started.
fn enter(routine: Routine, level: c_int, ends_at_exit: bool) -> photon::Result<c_int> {
    if world::is_forked() {
        routine.fail("a forked child is no PE");
    }
    let mut life = life();
    if let Some(world) = world::find() {
        life.depth += usize::from(!ends_at_exit);
        return Ok(world.thread_level.fetch_max(level, Relaxed).max(level));
    }
    statics::share();
    let (world, watcher) = start(routine, Photon::init(Config::from_env()?.endpoints(2))?, level);
    *life = Life { depth: 1, ends_at_exit, watcher: Some(watcher) };
    // SAFETY: the library is never unloaded. Being later, this runs before the handlers of Photon and its network.
    unsafe { on_exit(at_exit, null_mut()) };
    report(world);
    collectives::barrier_all(routine);
    Ok(world.thread_level())
}

/// # Safety
/// `provided` is null, or may be written.
pub unsafe fn init_thread(routine: Routine, requested: c_int, provided: *mut c_int) -> c_int {
    if !(SINGLE..=MULTIPLE).contains(&requested) {
        return -1;
    }
    let Ok(level) =
        enter(routine, requested, false).inspect_err(|error| ending::print(&routine, error))
    else {
        return -1;
    };
    // SAFETY: the caller's.
    unsafe { provided.as_mut() }.into_iter().for_each(|provided| *provided = level);
    0
}

fn start(routine: Routine, photon: Photon, level: c_int) -> (&'static World, JoinHandle<()>) {
    world::identify(&photon);
    let (me, size) = (photon.rank(), photon.size());
    let (watcher, thread) = Watcher::start(routine, &photon);
    let link = Link::new(routine, &photon);
    let mut level = [level];
    routine.expect(link.endpoint.allreduce(&Group::ALL, &mut level, Reduction::Max));

    let is_near =
        |&pe: &usize| pe == me || routine.expect(link.endpoint.route(pe)) == Route::SharedMemory;
    let neighbours: Vec<_> = (0..size).filter(is_near).collect();
    let symmetric =
        Symmetric::new(routine, &photon, &link.endpoint, Board::bytes(neighbours.len()));
    let world = World {
        me,
        size,
        pace: Pace::new(&photon, symmetric.is_all_mapped(), neighbours.len()),
        board: Board::new(me, size, &neighbours, &symmetric),
        teams: Teams::new(me, size, &neighbours),
        heap: Mutex::new(Allocator::new(symmetric.heap().len())),
        thread_level: level[0].into(),
        symmetric,
        link,
        watcher,
        photon,
    };
    (world::install(world), thread)
}

/// Prints what the environment asks for.
fn report(world: &World) {
    let is_set = |name| settings::variable(name).is_some();
    let mut text = String::new();
    if world.me == 0 && (is_set("VERSION") || is_set("INFO")) {
        let (vendor, (major, minor)) = (VENDOR.to_string_lossy(), VERSION);
        text += &format!("{vendor} {}, OpenSHMEM {major}.{minor}\n", env!("CARGO_PKG_VERSION"));
    }
    if world.me == 0 && is_set("INFO") {
        text += settings::HELP;
    }
    let _ = std::io::stdout().write_all(text.as_bytes());
    if is_set("DEBUG") {
        let (World { me, size, symmetric, .. }, backend) = (world, world.photon.backend());
        let (bytes, [heaps, statics]) = (symmetric.heap().len(), symmetric.count_mapped());
        let line = format!(
            "PE {me} of {size}, on {backend}: a heap of {bytes} bytes; it has mapped the heaps of {heaps} other PEs \
             and the static variables of {statics}\n"
        );
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

pub fn finalize(routine: Routine) {
    if world::is_forked() || ending::is_under_way() {
        return;
    }
    let mut life = life();
    let Some(world) = world::find() else { return };
    life.depth -= 1;
    if life.depth > 0 {
        return collectives::barrier_all(routine);
    }
    order::complete(world, routine);
    routine.expect(world.watcher.arrive());
    pacing::until(world, routine, || world.watcher.is_released());
    // SAFETY: it came from a box, and nothing can find it any more.
    drop(unsafe { Box::from_raw(leave(routine, world, &mut life)) });
}

/// Leaves the job, once all PEs have come to finalize.
fn leave(routine: Routine, world: &World, life: &mut Life) -> *mut World {
    life.watcher.take().map(JoinHandle::join);
    contexts::withdraw(|_| true);
    routine.expect(world.photon.finalize());
    world::withdraw()
}

/// Finalizes for a program that has not. The heap stays, for the exit handlers that follow.
extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    if world::is_forked() || ending::is_under_way() {
        return;
    }
    let (Some(world), Ok(mut life)) = (world::find(), LIFE.try_lock()) else { return };
    let (routine, status, start) = (Routine::named(c"exit"), status as u8, Instant::now());
    let patience = match status {
        0 if life.ends_at_exit => Duration::MAX,
        0 => STRAGGLERS,
        _ => FAILING_STRAGGLERS,
    };
    // A failing exit may come from a signal handler that has interrupted a call.
    if status == 0 {
        order::complete(world, routine);
    }
    routine.expect(world.watcher.arrive());
    while !world.watcher.is_released() {
        if start.elapsed() > patience {
            let cause = format!(
                "the PE ends with status {status} and without shmem_finalize, while others go on"
            );
            ending::fail(&routine, &cause, Reason::Error(status.max(1)));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    leave(routine, world, &mut life);
}

/// # Safety
/// Each place is null, or may be written.
pub unsafe fn version(routine: Routine, major: *mut c_int, minor: *mut c_int) {
    // SAFETY: the caller's.
    unsafe {
        routine.give(major, VERSION.0);
        routine.give(minor, VERSION.1);
    }
}

/// # Safety
/// `name` is null, or has room for `SHMEM_MAX_NAME_LEN` bytes.
pub unsafe fn name(routine: Routine, name: *mut u8) {
    let bytes = VENDOR.to_bytes_with_nul();
    routine.require(name, bytes.len());
    // SAFETY: the caller's.
    unsafe { name.copy_from(bytes.as_ptr(), bytes.len()) }
}
