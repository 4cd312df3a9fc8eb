//! Registration, the memory of `photon_alloc`, and holding on to either.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use api::internal::c::{self, Memory, error};
use api::{Destination, Error, ErrorKind, Region, RemoteRegion, Result, Source};
use photon_sys::lock;

use crate::abi::{Descriptor, OK, Out, rank, required};
use crate::context::{self, running};
use crate::errors::{guard, guard_code, note};
use crate::library::{Library, library, not_initialized};
use crate::registry::{Range, Registry, this_thread};

/// The allocations that have outlived their jobs, by address.
static RETIRED: Mutex<BTreeMap<usize, Region>> = Mutex::new(BTreeMap::new());

/// That of the thread's context, even during its init.
fn registry() -> Result<&'static Mutex<Registry>> {
    context::current()?.registry.get().copied().ok_or_else(not_initialized)
}

/// Releases every region at finalize. Allocations stay as plain memory.
pub fn release_all(registry: &Mutex<Registry>) {
    let all = lock(registry).clear();
    for (region, _) in all.into_iter().filter(|&(_, allocated)| allocated) {
        lock(&RETIRED).insert(region.as_ptr().addr(), region);
    }
}

pub fn register(range: Range) -> Result<()> {
    let mut registry = lock(registry()?);
    if let Some(deferred) = &mut registry.deferred {
        deferred.push(range);
        return Ok(());
    }
    let Library { photon, registry: shared, .. } = library()?;
    if registry.claim(range).is_some() {
        return Ok(());
    }
    drop(registry);
    // SAFETY: the caller keeps the memory until it has unregistered it and its operations are over.
    let region = unsafe { photon.register(range.0 as *mut u8, range.1 as usize) }?;
    let mut registry = lock(shared);
    // Another thread may have registered the same range meanwhile.
    if registry.claim(range).is_none() {
        registry.insert(region, false);
        registry.claim(range);
    }
    drop(registry);
    Ok(())
}

/// Whether all of its pages are mapped. It takes a system call for every 4 MiB.
#[cold]
pub fn is_mapped((start, len): Range) -> bool {
    // SAFETY: it has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let (mut resident, Some(end)) = ([0; 1024], start.checked_add(len as usize)) else {
        return false;
    };
    let step = resident.len() * page;
    // `msync` would take one call, but valgrind counts that as a read of every byte.
    (start - start % page..end).step_by(step).all(|at| {
        // SAFETY: it writes a byte for each page, and there is room for those.
        let code = unsafe { libc::mincore(at as _, step.min(end - at), resident.as_mut_ptr()) };
        code == 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::ENOMEM)
    })
}

#[cold]
pub fn unregistered(address: usize, len: u64) -> Error {
    error!(
        InvalidArgument,
        "no registered region holds the {len} bytes at {address:#x}: register them with \
         photon_register_buffer, or take them from photon_alloc"
    )
}

/// Registers a range again whose key another thread has released since the caller looked it up.
///
/// HPX-5 registers a buffer around one transfer, and meanwhile lets others find and use that key.
#[cold]
fn renew(library: &Library, local: &Descriptor, len: u64) -> Option<Region> {
    let (identity, releaser) = lock(library.registry).last_release?;
    (local.key[1] == identity && releaser != this_thread()).then_some(())?;
    // SAFETY: the caller keeps the local memory of an operation until that is over.
    unsafe { library.photon.register(local.address as *mut u8, len as usize) }.ok()
}

/// Registered bytes of this rank, whose memory stays for as long as this does.
#[derive(Clone)]
pub struct Held {
    memory: Arc<Memory>,
    address: usize,
    len: usize,
}

impl Held {
    /// The `len` bytes at the start of `local`, whose key may be missing or stale.
    pub fn new(library: &Library, local: &Descriptor, len: u64) -> Result<Self> {
        let renewed = || {
            renew(library, local, len)
                .and_then(|new| Self::within(library, new.remote().key(), local.address, len))
        };
        Self::find(library, local, len)
            .or_else(renewed)
            .ok_or_else(|| unregistered(local.address, len))
    }

    /// The same, if they are registered now.
    pub fn find(library: &Library, local: &Descriptor, len: u64) -> Option<Self> {
        let within = |key| Self::within(library, key, local.address, len);
        within(local.key).or_else(|| within(library.index.find(local.address, len)?.key))
    }

    fn within(library: &Library, key: [u64; 2], address: usize, len: u64) -> Option<Self> {
        let held = Self { memory: c::memory(&library.photon, key[0])?, address, len: len as usize };
        held.offset_of(address, len).map(|_| held)
    }

    /// Where some bytes are in its region, if they are there.
    #[inline]
    pub fn offset_of(&self, address: usize, len: u64) -> Option<usize> {
        let offset = address.checked_sub(self.memory.start().addr().get())?;
        (len <= self.memory.size().checked_sub(offset)? as u64).then_some(offset)
    }

    /// All of its region.
    pub fn region(self) -> Self {
        Self { address: self.memory.start().addr().get(), len: self.memory.size(), ..self }
    }

    pub fn local(&self) -> (Source<'_>, Destination<'_>) {
        // SAFETY: they lie in the memory, which C keeps until their operation has ended.
        unsafe { c::local(self.address as *mut u8, self.len, Some(self)) }
    }
}

impl c::Registry for Held {
    fn find(&self, _: usize) -> Result<Arc<Memory>> {
        Ok(self.memory.clone())
    }

    fn is_read_only(&self) -> bool {
        self.memory.is_read_only()
    }
}

impl c::Registry for Descriptor {
    fn find(&self, len: usize) -> Result<Arc<Memory>> {
        Ok(Held::new(library()?, self, len as u64)?.memory)
    }

    #[inline(always)]
    fn is_read_only(&self) -> bool {
        c::is_read_only(self.key[0])
    }
}

#[unsafe(no_mangle)]
extern "C" fn photon_register_buffer(start: *mut c_void, size: u64) -> c_int {
    guard(|| register((start as usize, size)))
}

#[unsafe(no_mangle)]
extern "C" fn photon_unregister_buffer(start: *mut c_void, size: u64) -> c_int {
    guard(|| {
        let (range, mut registry) = ((start as usize, size), lock(registry()?));
        let released = match &mut registry.deferred {
            Some(deferred) => deferred.iter().position(|&other| other == range).map(|place| {
                deferred.remove(place);
                None
            }),
            None => library().map(|_| registry.unclaim(range))?,
        };
        drop(registry);
        released.map(drop).ok_or_else(|| {
            error!(InvalidArgument, "the {size} bytes at {start:p} were not registered")
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_get_buffer_private(
    start: *mut c_void,
    size: u64,
    key: Out<*const [AtomicU64; 2]>,
) -> c_int {
    guard_code(|| {
        let found = running().and_then(|library| library.index.find(start as usize, size));
        key.set(found.map_or(std::ptr::null(), |found| found.pointer));
        if found.is_none() {
            library()?;
        }
        key.require("pptr")?;
        // A miss is routine, so it allocates and formats nothing.
        let miss = format_args!("no registered region holds that range");
        Ok(if found.is_some() { OK } else { note(ErrorKind::InvalidArgument, None, miss) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_alloc(size: u64, start: Out<*mut u8>) -> c_int {
    guard(|| {
        start.set(std::ptr::null_mut());
        let library = library()?;
        start.require("ptr")?;
        // Each allocation has an address of its own.
        let region = library.photon.alloc((size as usize).max(1))?;
        start.set(region.as_ptr());
        lock(library.registry).insert(region, true);
        Ok(())
    })
}

fn free(start: usize) -> Result<()> {
    let own = running().map(|library| library.registry);
    let live = own.and_then(|registry| lock(registry).allocation(start));
    let len = live.or_else(|| lock(&RETIRED).get(&start).map(Region::len));
    let unknown = || {
        error!(
            InvalidArgument,
            "{start:#x} is not from photon_alloc in this context, or was freed already"
        )
    };
    let (len, mut all) =
        (len.ok_or_else(unknown)?, context::all().filter_map(|it| it.registry.get()));
    if let Some((at, size)) = all.find_map(|registry| lock(registry).registration_in(start, len)) {
        return Err(error!(
            InvalidArgument,
            "the memory at {start:#x} is still registered, as {size} bytes at {at:#x}: call \
             photon_unregister_buffer first, in the context that registered it"
        ));
    }
    context::note_freed_memory();
    let region = own.and_then(|registry| lock(registry).remove_allocation(start));
    region.or_else(|| lock(&RETIRED).remove(&start)).map(drop).ok_or_else(unknown)
}

#[unsafe(no_mangle)]
extern "C" fn photon_free(start: *mut c_void) -> c_int {
    guard(|| if start.is_null() { Ok(()) } else { free(start.addr()) })
}

#[unsafe(no_mangle)]
extern "C" fn photon_direct_pointer(
    proc: c_int,
    rbuf: Option<&Descriptor>,
    pointer: Out<*mut u8>,
) -> c_int {
    guard(|| {
        pointer.set(std::ptr::null_mut());
        let (endpoint, &Descriptor { address, size, key }) =
            (&library()?.first.shared, required(rbuf, "rbuf")?);
        pointer.require("ptr")?;
        let Some(new) =
            endpoint.map(rank(proc), RemoteRegion::from_parts(address as u64, size, key))?
        else {
            return Ok(());
        };
        let mapped = &mut lock(library()?.registry).mapped;
        if !mapped.contains_key(&key) {
            mapped.retain(|_, (_, region)| region.is_live());
        }
        // Pointers that were given earlier lead into the first mapping, so that is the one to keep.
        let (first, region) = mapped.entry(key).or_insert((address, new));
        pointer.set(region.as_ptr().wrapping_add(address.wrapping_sub(*first)));
        Ok(())
    })
}
