//! Keeps the threads of Photon and of its devices' libraries from taking the program's signals.
//!
//! A thread inherits its creator's mask, so signals are blocked around whatever may start one.
//! Faults are left out: one with its signal blocked would skip the program's handler.

use std::ffi::c_int;
use std::mem::zeroed;
use std::ptr::null_mut;
use std::thread::{Builder, JoinHandle};

const FAULTS: [c_int; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];

/// This thread's earlier mask, which is put back when this is dropped.
struct SavedMask(libc::sigset_t);

impl SavedMask {
    /// Applies the set of all signals but faults, with `SIG_BLOCK` or `SIG_SETMASK`.
    fn block(how: c_int) -> Self {
        // SAFETY: an all-zero set is valid, and only this thread's mask changes.
        unsafe {
            let (mut all, mut before) = (zeroed(), zeroed());
            libc::sigfillset(&mut all);
            for fault in FAULTS {
                libc::sigdelset(&mut all, fault);
            }
            libc::pthread_sigmask(how, &all, &mut before);
            Self(before)
        }
    }
}

impl Drop for SavedMask {
    fn drop(&mut self) {
        // SAFETY: the set is this thread's earlier mask.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, null_mut()) };
    }
}

/// Starts a thread that takes no signal but its own faults, even if the caller blocks those.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<JoinHandle<T>> {
    let _saved = SavedMask::block(libc::SIG_SETMASK);
    Builder::new().name(name.into()).spawn(work)
}

/// Frees what is left of a thread whose work has ended. It gives up after a second or two, since the
/// caller may be a signal handler that has interrupted something that the thread needs to end.
pub fn reap<T>(thread: JoinHandle<T>) {
    // SAFETY: the thread is joinable, and its handle is given up. An all-zero time is valid.
    unsafe {
        let until = libc::timespec { tv_sec: libc::time(null_mut()) + 2, ..zeroed() };
        let thread = std::os::unix::thread::JoinHandleExt::into_pthread_t(thread);
        libc::pthread_timedjoin_np(thread as _, null_mut(), &until);
    }
}

/// Runs `work` with signals blocked, so that the threads that it starts take none.
pub fn blocked<T>(work: impl FnOnce() -> T) -> T {
    let _saved = SavedMask::block(libc::SIG_BLOCK);
    work()
}

/// As [`blocked`], and a write of `work` to a dead peer's socket does not end the process.
pub fn blocked_without_sigpipe<T>(work: impl FnOnce() -> T) -> T {
    let saved = SavedMask::block(libc::SIG_BLOCK);
    let result = work();
    // SAFETY: the sets are valid, and an all-zero timeout makes the wait return at once.
    unsafe {
        // If the program blocks it too, a pending one may be the program's.
        if libc::sigismember(&saved.0, libc::SIGPIPE) == 0 {
            let mut pipe = zeroed();
            libc::sigemptyset(&mut pipe);
            libc::sigaddset(&mut pipe, libc::SIGPIPE);
            libc::sigtimedwait(&pipe, null_mut(), &zeroed());
        }
    }
    result
}
