//! Keeps libfabric and the libraries under it away from the program's signals.

use std::ffi::{CStr, c_int};
use std::mem::zeroed;
use std::ptr::{null, null_mut};

use photon_sys::signals;

/// Parts of the file names of the libraries that install handlers when they load or start.
const CULPRITS: [&str; 3] = ["libfabric", "libpsm", "libinfinipath"];

/// Runs `work` with signals blocked, so that threads that it starts take none, and then puts back
/// each handler that libfabric replaced.
pub fn shielded<T>(work: impl FnOnce() -> T) -> T {
    let before: Vec<_> = (1..32).map(|signal| (signal, action(signal))).collect();
    signals::blocked(|| {
        let result = work();
        for (signal, old) in before {
            let handler = action(signal).sa_sigaction;
            // Another thread may have installed one of the program's own meanwhile.
            if handler != old.sa_sigaction && is_libfabrics(handler) {
                // SAFETY: `old` is what this signal had a moment ago.
                unsafe { libc::sigaction(signal, &old, null_mut()) };
            }
        }
        result
    })
}

fn action(signal: c_int) -> libc::sigaction {
    // SAFETY: an all-zero action is valid, and this call only reads the present one.
    unsafe {
        let mut action = zeroed();
        libc::sigaction(signal, null(), &mut action);
        action
    }
}

fn is_libfabrics(handler: libc::sighandler_t) -> bool {
    // SAFETY: `dladdr` takes any address, and on success names a loaded file by a C string.
    let file = unsafe {
        let mut found: libc::Dl_info = zeroed();
        if libc::dladdr(handler as *const _, &mut found) == 0 || found.dli_fname.is_null() {
            return false;
        }
        CStr::from_ptr(found.dli_fname).to_string_lossy()
    };
    CULPRITS.iter().any(|culprit| file.contains(culprit))
}
