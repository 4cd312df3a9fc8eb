//! Ending the whole job: on an error, on a PE's death, or as the program asks.
//!
//! The first thread of a PE to get here ends it, and any other stays here for good.

use std::ffi::c_int;
use std::fmt::Display;
use std::io::Write;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::Duration;

use crate::{watcher, world};

/// How long stdio, the other PEs and the program's handlers may hold up a PE that has to end.
const LAST_RESORT: Duration = Duration::from_secs(5);
/// Many PEs may notice a death at once. Each waits this much longer than the one before it, so that
/// usually the first has ended the job, and is the only one to print.
pub const TURN: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    /// `shmem_global_exit`, with its status. The PEs end as `exit` has it.
    Exit(u8),
    /// An error, with a failing status. They flush stdio, but run no handlers.
    Error(u8),
    /// The same, but not all PEs are there to answer.
    Death,
}

/// The thread that is ending this PE, and the status that it will have.
static ENDER: AtomicU64 = AtomicU64::new(0);
static STATUS: AtomicI32 = AtomicI32::new(1);

impl Reason {
    fn status(self) -> c_int {
        match self {
            Self::Exit(status) | Self::Error(status) => status.into(),
            Self::Death => 1,
        }
    }
}

fn this_thread() -> u64 {
    rustix::thread::gettid().as_raw_pid() as u64
}

/// Whether the caller is one of the program's exit handlers, run because the job ends. If another
/// thread is ending it, this does not return.
pub fn is_under_way() -> bool {
    let ender = ENDER.load(SeqCst);
    while ender != 0 && ender != this_thread() && !world::is_forked() {
        std::thread::park();
    }
    ender != 0
}

fn claim(reason: Reason) {
    if ENDER.compare_exchange(0, this_thread(), SeqCst, SeqCst).is_err() && is_under_way() {
        flush_stdio();
        halt();
    }
    STATUS.store(reason.status(), SeqCst);
}

fn flush_stdio() {
    // SAFETY: null stands for every stream.
    unsafe { libc::fflush(null_mut()) };
}

fn halt() -> ! {
    // SAFETY: it may be called at any time.
    unsafe { libc::_exit(STATUS.load(SeqCst)) }
}

fn set_last_resort() {
    let _ = watcher::spawn(|| {
        std::thread::sleep(LAST_RESORT);
        halt()
    });
}

fn end(reason: Reason) -> ! {
    let watcher = watcher::current();
    watcher.iter().for_each(|watcher| watcher.announce(reason));
    // A launcher kills the others once one has failed, so all flush before any ends.
    flush_stdio();
    watcher.iter().for_each(|watcher| watcher.part(reason));
    match reason {
        // SAFETY: no other thread of the library calls it.
        Reason::Exit(status) => unsafe { libc::exit(status.into()) },
        _ => halt(),
    }
}

pub fn global_exit(status: c_int) -> ! {
    let reason = Reason::Exit(status as u8);
    claim(reason);
    end(reason)
}

/// Ends this PE, as another has asked.
pub fn follow(reason: Reason) -> ! {
    claim(reason);
    set_last_resort();
    end(reason)
}

pub fn print(routine: &dyn Display, cause: &dyn Display) {
    let place = match world::my_pe() {
        ..0 => "a PE that has no number yet".into(),
        pe => format!("PE {pe}"),
    };
    let line = format!("{routine} on {place}: {cause}").replace('\n', " ") + "\n";
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Prints one line, and ends the job.
pub fn fail(routine: &dyn Display, cause: &dyn Display, reason: Reason) -> ! {
    claim(reason);
    print(routine, cause);
    set_last_resort();
    end(reason)
}

/// As [`fail`], for a call that another PE's end has broken. The first turns are the launcher's, which knows better how
/// that PE ended.
pub fn bereave(routine: &dyn Display, error: &photon::Error) -> ! {
    std::thread::sleep(TURN * (2 + world::my_pe().clamp(0, 8) as u32));
    fail(routine, &watcher::obituary(error), Reason::Death)
}
