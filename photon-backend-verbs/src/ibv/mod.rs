//! libibverbs's objects, each freed when dropped and each keeping its parents alive.

mod chain;
mod datagram;
mod device;
mod manager;
mod queue_pair;
mod queues;

use std::io;
use std::ptr::NonNull;

pub(crate) use chain::{Chain, Request};
pub(crate) use datagram::{Attachment, Datagrams, Purpose, Route};
pub(crate) use device::{AsyncEvent, Context, Domain, Memory, PortFacts};
pub(crate) use manager::{GroupAddress, Manager, Membership, SocketAddress};
use photon_sys::ForkGuard;
pub(crate) use queue_pair::{Path, QueuePair, Timers};
pub(crate) use queues::{CompletionQueue, ReceiveQueue};

/// The owner of one libibverbs object.
struct Owned<T> {
    raw: NonNull<T>,
    free: unsafe extern "C" fn(*mut T) -> libc::c_int,
    process: ForkGuard,
}

// SAFETY: libibverbs lets any thread use any of its objects, and locks them itself.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Adopts what a constructor returned, or fetches its `errno`.
    ///
    /// # Safety
    /// `raw` is null or a new object, and `free` is its destructor.
    unsafe fn new(
        raw: *mut T,
        free: unsafe extern "C" fn(*mut T) -> libc::c_int,
    ) -> io::Result<Self> {
        let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { raw, free, process: ForkGuard::this_process() })
    }

    #[inline]
    fn get(&self) -> *mut T {
        self.raw.as_ptr()
    }

    /// A forked child shares the device's descriptor, so what it did would hit its parent's objects.
    fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: the object is ours, and its children, which kept its owner alive, are gone.
            if let Err(error) = check(unsafe { (self.free)(self.get()) }) {
                tracing::warn!("cannot free a {}: {error}", std::any::type_name::<T>());
            }
        }
    }
}

/// Reads a return value that is zero, an error number, or -1 with `errno` set.
#[inline]
fn check(code: libc::c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.abs())),
    }
}
