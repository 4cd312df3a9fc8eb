//! Plumbing outside the protocol: what Photon's crates need from the process, its settings, the
//! operating system and a device.
//!
//! This crate is internal: its interface changes without notice. Programs use `photon-rdma`.

pub mod backend;
pub mod biased_lock;
pub mod cards;
pub mod cgroup;
pub mod clock;
pub mod datagrams;
mod descriptor;
pub mod environment;
mod fences;
mod fork;
mod memory_map;
mod poller;
pub mod send_queue;
pub mod settings;
pub mod signals;

use std::ffi::{CStr, c_char};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use descriptor::{EventFd, occupy_standard_descriptors, os_error, spare_descriptor};
pub use fences::{heavy_fence, register_fences};
pub use fork::ForkGuard;
pub use memory_map::MemoryMap;
pub use poller::{Poller, Watch};

/// Locks a mutex whose contents stay sound if a holder panics.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A copy of a C library's string. Null gives an empty one.
///
/// # Safety
/// `string` is null or a C string.
pub unsafe fn c_text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}
