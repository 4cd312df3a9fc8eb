//! A context's job, from `photon_init` to `photon_finalize`.

use std::ffi::{CString, c_int};
use std::sync::Mutex;

use api::internal::c::{self, error};
use api::{Error, Photon, Result};
use photon_sys::lock;

use crate::abi::required;
use crate::config::CConfig;
use crate::context::{self, Context, running};
use crate::endpoint::CEndpoint;
use crate::errors::guard;
use crate::groups::Groups;
use crate::index::Index;
use crate::origin::Origin;
use crate::registry::Registry;
use crate::{heap, memory};

pub struct Library {
    /// Endpoint 0, which the classic calls use.
    pub first: CEndpoint,
    others: Box<[CEndpoint]>,
    pub photon: Photon,
    pub registry: &'static Mutex<Registry>,
    /// That of the registry.
    pub index: &'static Index,
    pub groups: Groups,
    /// The longest byte-string id.
    pub longest_id: usize,
    pub device: CString,
    origin: Origin,
}

#[inline(always)]
pub fn library() -> Result<&'static Library> {
    running().ok_or_else(not_initialized)
}

#[cold]
pub fn not_initialized() -> Error {
    let error = || error!(Finalized, "Photon is not initialised: call photon_init first");
    context::current().err().unwrap_or_else(error)
}

#[inline]
pub fn endpoint(endpoint: c_int) -> Result<&'static CEndpoint> {
    library()?.checked_endpoint(endpoint)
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

    #[inline]
    pub fn checked_endpoint(&self, endpoint: c_int) -> Result<&CEndpoint> {
        self.endpoint(endpoint).ok_or_else(|| {
            let count = self.photon.endpoints();
            error!(InvalidArgument, "there is no endpoint {endpoint}: PHOTON_ENDPOINTS is {count}")
        })
    }
}

/// It logs why it fails.
fn start(c_config: &mut CConfig, registry: &'static Mutex<Registry>) -> Result<Box<Library>> {
    let (config, longest_id) = c_config.settings().map_err(c::failed_init)?;
    let photon = Photon::init_with(config, c_config.bootstrap().map_err(c::failed_init)?)?;
    let (backlog, spare) = (c_config.backlog(), c_config.room_for_ids(longest_id));
    let open = |index| Ok(CEndpoint::new(photon.endpoint(index)?, backlog, spare));
    let opened = c_config
        .meet()
        .and_then(|()| (0..photon.endpoints()).map(open).collect::<Result<Vec<_>>>());
    let mut others = opened.map_err(c::failed_init)?;
    let (first, others) = (others.remove(0), others.into());
    c_config.write_back(&photon);

    let mut attributes = photon.attributes().into_iter();
    let device = attributes.find(|a| ["device", "adapter", "interface"].contains(&&*a.name));
    let device =
        CString::new(device.map_or(photon.backend().into(), |a| a.value)).unwrap_or_default();
    let (index, groups, origin) = (lock(registry).index, Groups::default(), c_config.origin());
    handle_exit(photon.backend());
    Ok(Box::new(Library {
        first,
        others,
        photon,
        registry,
        index,
        groups,
        longest_id,
        device,
        origin,
    }))
}

fn init(config: Option<&mut CConfig>) -> Result<()> {
    heap::guard_forks();
    let context = context::current().map_err(c::failed_init)?;
    if let Some(Library { origin, photon, .. }) = context.library() {
        let Some(config) = config else { return Ok(()) };
        config.origin().check_same(origin, photon).map_err(c::failed_init)?;
        config.write_back(photon);
        return Ok(());
    }
    let prepared = required(config, "cfg").and_then(|config| {
        heap::check_room()?;
        Ok((config, Registry::of(context)?))
    });
    let (config, registry) = prepared.map_err(c::failed_init)?;
    lock(registry).deferred = Some(Vec::new());
    // SAFETY: init runs alone in its context.
    let started =
        start(config, registry).map(|library| drop(unsafe { context.replace(Some(library)) }));
    let deferred = lock(registry).deferred.take().unwrap_or_default();
    started?;
    let registered = deferred.into_iter().try_for_each(memory::register);
    registered.map_err(c::failed_init).inspect_err(|_| _ = finalize(context))
}

fn finalize(context: &Context) -> Result<()> {
    let library = context.library().ok_or_else(not_initialized)?;
    let (drained, registry) = (library.photon.finalize(), library.registry);
    // SAFETY: finalize runs alone in its context.
    let _library = unsafe { context.replace(None) };
    memory::release_all(registry);
    drained
}

/// Handlers run in reverse, so one that is added after a backend was opened comes before those of the
/// backend's library.
fn handle_exit(backend: &'static str) {
    static BACKENDS: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    let mut backends = lock(&BACKENDS);
    if !backends.contains(&backend) {
        backends.push(backend);
        // SAFETY: the library is never unloaded.
        unsafe { libc::atexit(at_exit) };
    }
}

/// HPX-5 never finalizes.
extern "C" fn at_exit() {
    for library in context::all().filter_map(Context::library) {
        guard(|| {
            c::at_exit(&library.photon);
            Ok(())
        });
    }
}

#[unsafe(no_mangle)]
extern "C" fn photon_initialized() -> c_int {
    running().is_some().into()
}

#[unsafe(no_mangle)]
extern "C" fn photon_init(config: Option<&mut CConfig>) -> c_int {
    guard(|| init(config))
}

#[unsafe(no_mangle)]
extern "C" fn photon_finalize() -> c_int {
    guard(|| finalize(context::current()?))
}

#[unsafe(no_mangle)]
extern "C" fn photon_cancel(_request: u64, _flags: c_int) -> c_int {
    guard(|| library().map(drop))
}
