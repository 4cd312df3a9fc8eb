//! The DAT library and its objects, each freed when dropped.

pub(crate) mod abi;
mod adapter;
mod datagram;
mod dispatcher;
mod endpoint;
#[cfg(test)]
mod layout_test;

use std::ffi::CStr;
use std::fmt;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use abi::{Functions, Handle, Status};
pub(crate) use adapter::{Adapter, Memory, SocketAddress, adapter_names};
pub(crate) use datagram::{DATAGRAM_EVENTS, DatagramLink, Datagrams};
pub(crate) use dispatcher::Dispatcher;
pub(crate) use endpoint::{Endpoint, Inbox, Listener, Queues, Request};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use photon_core::{Result, error};
use photon_sys::environment::with_defaults;
use photon_sys::{ForkGuard, c_text, signals};

const LIBRARY: &str = "libdat2.so.2";

/// Without these the library and its providers print their errors on the program's standard output.
const QUIET_REGISTRY: &CStr = c"DAT_DBG_TYPE=0";
const QUIET_PROVIDER: &CStr = c"DAPL_DBG_TYPE=0";
/// Where the `scm` provider listens.
const LOOPBACK: &CStr = c"DAPL_SCM_NETDEV=lo";

/// Loads the library on the first call.
pub(crate) fn load() -> Result<&'static Functions> {
    static LOADED: OnceLock<Result<Functions>> = OnceLock::new();
    let open = || {
        // SAFETY: this is DAT 2, and it is never unloaded. Its providers, which it loads itself,
        // expect its symbols to be global.
        unsafe {
            let library =
                std::mem::ManuallyDrop::new(Library::open(Some(LIBRARY), RTLD_NOW | RTLD_GLOBAL)?);
            Functions::find(&library)
        }
    };
    let load = || with_defaults(&[QUIET_REGISTRY], open);
    let explain = |cause: libloading::Error| {
        error!(Unavailable, "cannot load uDAPL: {cause}. Install it (libdapl2 on Debian)")
    };
    LOADED.get_or_init(|| load().map_err(explain)).as_ref().map_err(Clone::clone)
}

/// Another handle to the library `name`, if the process has loaded it.
fn loaded(name: &str) -> Option<Library> {
    // SAFETY: nothing new is loaded, so no initializer runs.
    unsafe { Library::open(Some(name), RTLD_NOW | libc::RTLD_NOLOAD) }.ok()
}

/// A return code other than success. It is displayed by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Failure(pub Status);

/// What a call of the library gives.
pub(crate) type Outcome<T = ()> = std::result::Result<T, Failure>;

/// Not every failure has the error bit, so only zero is success.
#[inline]
fn check(status: Status) -> Outcome {
    if status == 0 { Ok(()) } else { Err(Failure(status)) }
}

impl Failure {
    pub fn is(self, kind: Status) -> bool {
        self.0 & abi::TYPE_MASK == kind
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut kind, mut detail) = (null(), null());
        // SAFETY: the library points both at static C strings, or leaves them alone.
        let (kind, detail) = unsafe {
            if let Ok(dat) = load() {
                (dat.strerror)(self.0, &mut kind, &mut detail);
            }
            (c_text(kind), c_text(detail))
        };
        match crate::names::return_code(self.0 & abi::TYPE_MASK) {
            Some(name) if detail.starts_with("DAT_") => write!(f, "DAT_{name}, {detail}"),
            Some(name) => write!(f, "DAT_{name}"),
            None if kind.starts_with("DAT_") => f.write_str(&kind),
            None => write!(f, "return code {:#x}", self.0),
        }
    }
}

/// The owner of one object.
struct Owned {
    handle: Handle,
    free: unsafe extern "C" fn(Handle) -> Status,
    process: ForkGuard,
}

// SAFETY: any thread may use an object. Those of a port are used by one thread at a time, and the
// providers lock an adapter's own lists.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Owned {
    /// Makes an object with `create`, which is given the place for its handle.
    ///
    /// # Safety
    /// `free` is its destructor, and its parents outlive it.
    unsafe fn new(
        free: unsafe extern "C" fn(Handle) -> Status,
        create: impl FnOnce(*mut Handle) -> Status,
    ) -> Outcome<Self> {
        let mut handle = null_mut();
        check(create(&mut handle))?;
        Ok(Self { handle, free, process: ForkGuard::this_process() })
    }

    /// A forked child shares its parent's connections, but not the providers' threads.
    fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and its children are gone.
        let free = || unsafe { (self.free)(self.handle) };
        if !self.is_inherited()
            && let Err(failure) = check(signals::blocked_without_sigpipe(free))
        {
            tracing::warn!("cannot free a uDAPL object: {failure}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_return_code_is_named_with_or_without_its_error_bit() {
        assert_eq!(Failure(0x3fff_0000).to_string(), "DAT_NOT_IMPLEMENTED");
        assert_eq!(Failure(0x8015_0000).to_string(), "DAT_RESERVED_LMR");
        assert_eq!(Failure(0x8fff_0000).to_string(), "return code 0x8fff0000");
        if load().is_ok() {
            assert_eq!(
                Failure(0x8003_0002).to_string(),
                "DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY"
            );
        }
    }
}
