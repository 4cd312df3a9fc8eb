//! The process's one job, from `photon_init` to `photon_finalize`.

use std::ffi::{CString, c_int};
use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use api::internal::c::{self, error};
use api::{Error, Photon, Result};

use crate::abi::required;
use crate::config::CConfig;
use crate::endpoint::CEndpoint;
use crate::errors::guard;
use crate::memory;

pub struct Library {
    /// Endpoint 0, which the classic calls use.
    pub first: CEndpoint,
    others: Box<[CEndpoint]>,
    pub photon: Photon,
    /// The longest byte-string id.
    pub longest_id: usize,
    pub device: CString,
}

static LIBRARY: AtomicPtr<Library> = AtomicPtr::new(null_mut());

#[inline(always)]
pub fn running() -> Option<&'static Library> {
    // SAFETY: only finalize frees it, and no other call runs beside that.
    // Acquire: pairs with the Release in `start`.
    unsafe { LIBRARY.load(Acquire).as_ref() }
}

#[inline(always)]
pub fn library() -> Result<&'static Library> {
    running().ok_or_else(not_initialized)
}

#[cold]
fn not_initialized() -> Error {
    error!(Finalized, "Photon is not initialised: call photon_init first")
}

#[inline]
pub fn endpoint(endpoint: c_int) -> Result<&'static CEndpoint> {
    let library = library()?;
    library.endpoint(endpoint).ok_or_else(|| {
        let count = library.photon.endpoints();
        error!(InvalidArgument, "there is no endpoint {endpoint}: PHOTON_ENDPOINTS is {count}")
    })
}

impl Library {
    #[inline(always)]
    pub fn endpoint(&self, endpoint: c_int) -> Option<&CEndpoint> {
        if endpoint == 0 {
            Some(&self.first)
        } else {
            self.others.get((endpoint as usize).wrapping_sub(1))
        }
    }
}

fn start(c_config: &mut CConfig) -> Result<()> {
    static EXIT_HANDLER: Once = Once::new();
    let (config, longest_id) = c_config.settings()?;
    let spare = c_config.room_for_ids(longest_id);
    let photon = Photon::init_with(config, c_config.bootstrap()?)?;
    c_config.meet()?;
    let open = |index| Ok(CEndpoint::new(photon.endpoint(index)?, c_config.backlog(), spare));
    let (first, others) = (open(0)?, (1..photon.endpoints()).map(open).collect::<Result<_>>()?);
    c_config.write_back(&photon);

    let mut attributes = photon.attributes().into_iter();
    let device = attributes.find(|a| ["device", "adapter", "interface"].contains(&&*a.name));
    let device = CString::new(device.map_or(photon.backend().into(), |a| a.value));
    let library = Library { first, others, photon, longest_id, device: device.unwrap_or_default() };
    LIBRARY.store(Box::into_raw(Box::new(library)), Release);
    // Handlers run in reverse, so this one comes before those of the backend's library.
    // SAFETY: the library is never unloaded.
    EXIT_HANDLER.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    Ok(())
}

fn finalize() -> Result<()> {
    let drained = library()?.photon.finalize();
    // SAFETY: `start` made it from a box, and no other call runs beside this one.
    let _library = unsafe { Box::from_raw(LIBRARY.swap(null_mut(), AcqRel)) };
    memory::release_all();
    drained
}

/// HPX-5 never finalizes.
extern "C" fn at_exit() {
    guard(|| library().map(|library| c::at_exit(&library.photon)));
}

#[unsafe(no_mangle)]
extern "C" fn photon_initialized() -> c_int {
    running().is_some().into()
}

#[unsafe(no_mangle)]
extern "C" fn photon_init(config: Option<&mut CConfig>) -> c_int {
    static FORK_HANDLER: Once = Once::new();
    guard(|| {
        if running().is_some() {
            return Ok(());
        }
        // SAFETY: no other thread is in the library yet, and the library is never unloaded.
        FORK_HANDLER.call_once(|| unsafe { dlmalloc::enable_alloc_after_fork() });
        let config = required(config, "cfg")?;
        memory::begin_deferring();
        let started = start(config);
        memory::end_deferring().inspect_err(|_| _ = finalize()).and(started)
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_finalize() -> c_int {
    guard(finalize)
}

#[unsafe(no_mangle)]
extern "C" fn photon_cancel(_request: u64, _flags: c_int) -> c_int {
    guard(|| library().map(drop))
}
