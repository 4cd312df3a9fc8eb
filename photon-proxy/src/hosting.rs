//! A proxy inside a rank's process.
//!
//! Finalize is no barrier, so it leaves the relay running. It is the process's exit that waits for the clients.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use photon_core::{Result, error};
use photon_sys::clock::Deadline;
use photon_sys::{ForkGuard, lock};

use crate::{Address, Door, Server};

const NAP: Duration = Duration::from_millis(2);

/// The servers of this process. Each is shared with its [`Hosting`] until its rank finalizes.
static SERVERS: Mutex<Vec<(ForkGuard, Arc<Server>)>> = Mutex::new(Vec::new());

/// A rank's service to its neighbours. Dropping it ends that at once.
pub struct Hosting(Option<Arc<Server>>, ForkGuard);

impl Hosting {
    /// Listens at `addresses` until so many `clients` have come. No file is there afterwards.
    pub fn start(
        mut server: Server,
        addresses: &[Address],
        clients: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let doors = addresses.iter().map(Door::open).collect::<Result<Vec<_>>>()?;
        let deadline = Deadline::after(timeout);
        while let missing @ 1.. = clients.saturating_sub(server.joined()) {
            let late = || {
                error!(
                    Unavailable,
                    "{missing} of the {clients} ranks that this one is to serve as a proxy have not \
                     called within PHOTON_TIMEOUT ({timeout:?})"
                )
            };
            server.serve(&doors, None, Some(deadline.next_sleep().ok_or_else(late)?));
        }
        static HANDLER: Once = Once::new();
        HANDLER.call_once(install_handler);
        let (server, mut all) = (Arc::new(server), lock(&SERVERS));
        all.retain(|(process, server)| process.is_inherited() || server.is_busy());
        all.push((ForkGuard::this_process(), server.clone()));
        Ok(Self(Some(server), ForkGuard::this_process()))
    }

    /// Lets the service go on for as long as it has clients.
    pub fn outlast_rank(mut self) {
        self.0 = None;
    }
}

impl Drop for Hosting {
    fn drop(&mut self) {
        self.0.iter().filter(|_| !self.1.is_inherited()).for_each(|server| server.stop());
    }
}

#[cfg(target_env = "gnu")]
fn install_handler() {
    use std::ffi::c_void;
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        at_exit(status);
    }
    // SAFETY: the handler stays loaded, and uses no argument.
    unsafe { on_exit(handler, std::ptr::null_mut()) };
}

/// Only glibc tells a handler the status.
#[cfg(not(target_env = "gnu"))]
fn install_handler() {
    extern "C" fn handler() {
        at_exit(0);
    }
    // SAFETY: the handler stays loaded.
    unsafe { libc::atexit(handler) };
}

/// Ends the relays before the backend's library is torn down under them. A process that has finalized
/// and succeeds waits for its clients first. One that fails must not keep that from the launcher.
fn at_exit(status: c_int) {
    // In a forked child, or in a signal handler, the lock may never come free.
    let Ok(all) = SERVERS.try_lock() else { return };
    for (_, server) in all.iter().filter(|(process, _)| !process.is_inherited()) {
        while status == 0 && Arc::strong_count(server) == 1 && server.is_busy() {
            std::thread::sleep(NAP);
        }
        server.stop();
    }
}
