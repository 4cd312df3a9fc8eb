//! Registration: counted references to regions, and the memory of `photon_alloc`.
//!
//! The registry's lock is never held around a call into a backend, whose `malloc` may come back
//! here through the program's hooks.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use api::internal::c::{self, Memory, error};
use api::{Destination, Error, ErrorKind, MappedRegion, Region, RemoteRegion, Result, Source};
use photon_sys::lock;

use crate::abi::{Descriptor, OK, Out, rank, required};
use crate::errors::{guard, guard_code, note};
use crate::index::{self, Editor};
use crate::library::{Library, library};

/// A start and a length.
type Range = (usize, u64);

struct Entry {
    region: Region,
    /// The registrations that it serves, each with its count.
    claims: BTreeMap<Range, usize>,
    /// Whether `photon_alloc` made it. Then only `photon_free` releases it.
    allocated: bool,
}

struct Registry {
    index: Editor,
    /// By the first word of the key.
    entries: BTreeMap<u64, Entry>,
    /// The region that serves each registered range. Where regions overlap, this keeps an
    /// unregistration from taking another's reference.
    served_by: BTreeMap<Range, u64>,
    /// The region at each address that `photon_alloc` gave.
    allocations: BTreeMap<usize, u64>,
    /// Allocations that have outlived their job.
    retired: BTreeMap<usize, Region>,
    /// The neighbours' regions to which C has pointers, by their keys, each with its address on the owner.
    mapped: BTreeMap<[u64; 2], (usize, MappedRegion)>,
    /// What was registered during an init that is still running.
    deferred: Option<Vec<Range>>,
    /// The second word of this rank's keys, and the thread that last unregistered a region.
    last_release: Option<(u64, libc::pthread_t)>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    index: Editor::new(),
    entries: BTreeMap::new(),
    served_by: BTreeMap::new(),
    allocations: BTreeMap::new(),
    retired: BTreeMap::new(),
    mapped: BTreeMap::new(),
    deferred: None,
    last_release: None,
});

impl Registry {
    fn insert(&mut self, region: Region, allocated: bool) -> u64 {
        let remote = region.remote();
        let handle = remote.key()[0];
        self.index.insert(remote.key(), remote.address(), remote.len() as u64);
        self.entries.insert(handle, Entry { region, claims: BTreeMap::new(), allocated });
        handle
    }

    /// The caller drops the region once it has let go of the lock.
    fn remove(&mut self, handle: u64) -> Option<Region> {
        let entry = self.entries.remove(&handle)?;
        self.index.remove(handle);
        entry.claims.keys().for_each(|range| _ = self.served_by.remove(range));
        Some(entry.region)
    }

    fn around(&self, range: Range) -> Option<u64> {
        let found = || index::find(range.0, range.1).map(|found| found.key[0]);
        self.served_by.get(&range).copied().or_else(found)
    }

    /// Adds a reference to the region around `range`, if there is one.
    fn claim(&mut self, range: Range) -> Option<()> {
        let handle = self.around(range)?;
        *self.entries.get_mut(&handle)?.claims.entry(range).or_default() += 1;
        self.served_by.insert(range, handle);
        Some(())
    }

    /// Drops a reference. The inner option is the region, if that was its last.
    fn unclaim(&mut self, range: Range) -> Option<Option<Region>> {
        let handle = self.around(range)?;
        let entry = self.entries.get_mut(&handle)?;
        let exact = entry.claims.contains_key(&range);
        let range = if exact { range } else { *entry.claims.keys().next_back()? };
        let count = entry.claims.get_mut(&range)?;
        *count -= 1;
        if *count == 0 {
            entry.claims.remove(&range);
            self.served_by.remove(&range);
        }
        if !entry.claims.is_empty() || entry.allocated {
            return Some(None);
        }
        self.last_release = Some((entry.region.remote().key()[1], this_thread()));
        Some(self.remove(handle))
    }
}

/// From now until [`end_deferring`], registrations only join a list.
pub fn begin_deferring() {
    lock(&REGISTRY).deferred = Some(Vec::new());
}

/// Carries out the deferred registrations if init has succeeded, and otherwise forgets them.
pub fn end_deferring() -> Result<()> {
    let ranges = lock(&REGISTRY).deferred.take().unwrap_or_default();
    library().map_or(Ok(()), |_| ranges.into_iter().try_for_each(register))
}

/// Releases every region at finalize. Allocations stay as plain memory.
pub fn release_all() {
    let mut registry = lock(&REGISTRY);
    for (address, handle) in std::mem::take(&mut registry.allocations) {
        let region = registry.remove(handle);
        registry.retired.extend(region.map(|region| (address, region)));
    }
    registry.mapped.clear();
    let handles: Vec<_> = registry.entries.keys().copied().collect();
    let _released: Vec<_> = handles.into_iter().map(|handle| registry.remove(handle)).collect();
    drop(registry);
}

fn register(range: Range) -> Result<()> {
    let mut registry = lock(&REGISTRY);
    if let Some(deferred) = &mut registry.deferred {
        deferred.push(range);
        return Ok(());
    }
    let photon = &library()?.photon;
    if registry.claim(range).is_some() {
        return Ok(());
    }
    drop(registry);
    check_mapped(range)?;
    // SAFETY: the caller keeps the memory until it has unregistered it and its operations are over.
    let region = unsafe { photon.register(range.0 as *mut u8, range.1 as usize) }?;
    let mut registry = lock(&REGISTRY);
    // Another thread may have registered the same range meanwhile.
    if registry.claim(range).is_none() {
        registry.insert(region, false);
        registry.claim(range);
    }
    drop(registry);
    Ok(())
}

/// Refuses what a network card would, so that a peer's put cannot crash this process instead.
fn check_mapped((start, len): Range) -> Result<()> {
    // SAFETY: it has no preconditions.
    let lead = start % unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let mapped = start.checked_add(len as usize).is_some() && {
        // SAFETY: with `MS_ASYNC` it only checks that the pages are mapped.
        let code = unsafe { libc::msync((start - lead) as _, lead + len as usize, libc::MS_ASYNC) };
        code == 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::ENOMEM)
    };
    if mapped {
        return Ok(());
    }
    Err(error!(InvalidArgument, "cannot register {len} bytes at {start:#x}: not all are mapped"))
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
    let (identity, releaser) = lock(&REGISTRY).last_release?;
    (local.key[1] == identity && releaser != this_thread()).then_some(())?;
    check_mapped((local.address, len)).ok()?;
    // SAFETY: the caller keeps the local memory of an operation until that is over.
    unsafe { library.photon.register(local.address as *mut u8, len as usize) }.ok()
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() }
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
        within(local.key).or_else(|| within(index::find(local.address, len)?.key))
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
        let (range, mut registry) = ((start as usize, size), lock(&REGISTRY));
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
        let found = index::find(start as usize, size);
        key.set(found.map_or(std::ptr::null(), |found| found.pointer));
        library()?;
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
        let photon = &library()?.photon;
        start.require("ptr")?;
        // Each allocation has an address of its own.
        let region = photon.alloc((size as usize).max(1))?;
        let (address, mut registry) = (region.as_ptr(), lock(&REGISTRY));
        let handle = registry.insert(region, true);
        registry.allocations.insert(address as usize, handle);
        start.set(address);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_free(start: *mut c_void) -> c_int {
    guard(|| {
        let mut registry = lock(&REGISTRY);
        let region = match registry.allocations.remove(&(start as usize)) {
            Some(handle) => registry.remove(handle),
            None => registry.retired.remove(&(start as usize)),
        };
        drop(registry);
        if region.is_some() || start.is_null() {
            return Ok(());
        }
        Err(error!(InvalidArgument, "{start:p} is not from photon_alloc, or was freed already"))
    })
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
        let mapped = &mut lock(&REGISTRY).mapped;
        if !mapped.contains_key(&key) {
            mapped.retain(|_, (_, region)| region.is_live());
        }
        // Pointers that were given earlier lead into the first mapping, so that is the one to keep.
        let (first, region) = mapped.entry(key).or_insert((address, new));
        pointer.set(region.as_ptr().wrapping_add(address.wrapping_sub(*first)));
        Ok(())
    })
}
