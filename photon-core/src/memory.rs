//! This process's side of a transfer.

use std::any::Any;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::backend::{Access, Backend, LocalPlace, Registration, RemotePlace};
use crate::host::Host;
use crate::{ErrorKind, Result, error};

/// Memory that operations can hold on to, and that the network device, if any, knows.
pub struct Memory {
    start: NonNull<u8>,
    len: usize,
    // Dropped in this order: the device lets go before the memory is freed.
    registration: Option<(Box<dyn Registration>, Arc<dyn Backend>)>,
    owner: Box<dyn Any + Send + Sync>,
    /// The rank that it was registered with; see [`crate::regions::identity`].
    identity: u64,
    access: Access,
    arena_offset: Option<u64>,
}

// SAFETY: the pointer is only an address here; the owner is `Send` and `Sync`.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

/// What memory is registered with.
#[derive(Clone)]
pub struct Registrar {
    /// The job's network, if it has one.
    pub backend: Option<Arc<dyn Backend>>,
    /// This rank's [`crate::regions::identity`].
    pub identity: u64,
}

impl Registrar {
    /// Registers `len` bytes at `start`, which `owner` keeps alive.
    ///
    /// # Safety
    /// The bytes are readable for as long as the result lives, and writable if the access allows that.
    pub unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Memory> {
        let mut registration = None;
        if let Some(backend) = self.backend.as_ref().filter(|_| len > 0) {
            // SAFETY: the registration is dropped before the owner.
            match unsafe { backend.register(start, len, access) } {
                Err(error)
                    if access == Access::ReadOnly && error.kind() == ErrorKind::Unavailable => {}
                outcome => registration = Some((outcome?, backend.clone())),
            }
        }
        Ok(Memory {
            start,
            len,
            registration,
            owner,
            identity: self.identity,
            access,
            arena_offset: None,
        })
    }

    /// Registers bytes for one transfer, if the backend finds that [worth it](Backend::borrow).
    ///
    /// # Safety
    /// As for that, for as long as the result lives.
    pub(crate) unsafe fn borrow(
        &self,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Option<Memory> {
        let (start, backend, identity) =
            (NonNull::new(start)?, self.backend.as_ref()?, self.identity);
        // SAFETY: the caller's.
        let registration = Some((unsafe { backend.borrow(start, len, access) }?, backend.clone()));
        Some(Memory {
            start,
            len,
            registration,
            owner: Box::new(()),
            identity,
            access,
            arena_offset: None,
        })
    }

    /// Allocates and registers zeroed pages that no neighbour maps.
    pub fn allocate(&self, host: &dyn Host, len: usize, access: Access) -> Result<Memory> {
        if let Some(backend) = &self.backend
            && let Some(allocation) = backend.allocate(len, access)
        {
            let ((pages, registration), identity) = (allocation?, self.identity);
            let (start, registration) = (pages.start(), Some((registration, backend.clone())));
            let (owner, arena_offset) = (Box::new(pages), None);
            return Ok(Memory { start, len, registration, owner, identity, access, arena_offset });
        }
        let pages = host.allocate(len)?;
        // SAFETY: the pages are the owner.
        unsafe { self.register(pages.start(), len, access, Box::new(pages)) }
    }
}

impl Memory {
    /// The first byte.
    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The number of bytes.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.len
    }

    /// Whether nobody may write it.
    #[inline(always)]
    pub fn is_read_only(&self) -> bool {
        self.access == Access::ReadOnly
    }

    /// Whether a device knows it.
    pub(crate) fn has_device(&self) -> bool {
        self.registration.is_some()
    }

    /// Notes that it is at this offset of the rank's arena, if it is there, where neighbours map it.
    #[must_use]
    pub fn in_arena(self, arena_offset: Option<u64>) -> Self {
        Self { arena_offset, ..self }
    }

    pub(crate) fn arena_offset(&self) -> Option<u64> {
        self.arena_offset
    }

    /// `address`, which is inside this memory, as peers of port `port` name it, if they may write it.
    pub(crate) fn place(&self, port: usize, address: *mut u8) -> Option<RemotePlace> {
        let offset = (address.addr() - self.start.addr().get()) as u64;
        (self.access == Access::Remote).then(|| self.remote(port).offset(offset))
    }

    /// Ends the registration, and gives the owner back.
    pub fn into_owner(self) -> Box<dyn Any + Send + Sync> {
        drop(self.registration);
        self.owner
    }

    pub(crate) fn identity(&self) -> u64 {
        self.identity
    }

    /// `address`, which is inside this memory, as port `port` names it.
    pub(crate) fn local(&self, port: usize, address: *mut u8) -> LocalPlace {
        let key = self.registration.as_ref().map(|(known, _)| known.local(port));
        LocalPlace { address, key: key.unwrap_or_default() }
    }

    /// The first byte, as peers of port `port` name it.
    pub(crate) fn remote(&self, port: usize) -> RemotePlace {
        self.registration.as_ref().map(|(known, _)| known.remote(port)).unwrap_or_default()
    }
}

/// Knows where some bytes are registered.
pub trait Registry: Sync {
    /// The memory around `len` of them, or why there is none. This is asked only if an operation has to hold them.
    fn find(&self, len: usize) -> Result<Arc<Memory>>;

    /// Whether that memory is read-only. This is asked of every destination.
    fn is_read_only(&self) -> bool;
}

#[derive(Clone, Copy)]
enum Keeper<'a> {
    Borrow,
    Memory(&'a Arc<Memory>),
    Registry(&'a dyn Registry),
}

/// The local bytes of a transfer: registered memory, or a borrowed slice.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    keeper: Keeper<'a>,
}

// SAFETY: a span is a borrow of bytes, or of memory that is `Sync`.
unsafe impl Send for Span<'_> {}
// SAFETY: as above.
unsafe impl Sync for Span<'_> {}

impl<'a> Span<'a> {
    /// Bytes that will only be read.
    #[inline(always)]
    pub fn of_slice(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr().cast_mut(), len: bytes.len(), keeper: Keeper::Borrow }
    }

    /// Bytes that may be written.
    #[inline(always)]
    pub fn of_mut_slice(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), keeper: Keeper::Borrow }
    }

    /// Bytes that others may be writing, and that are registered if there is a `registry`.
    ///
    /// # Safety
    /// They stay valid for `'a`. Registered ones stay so until their operation has ended, and lie in
    /// the memory that the registry finds.
    #[inline(always)]
    pub unsafe fn of_raw(start: *mut u8, len: usize, registry: Option<&'a dyn Registry>) -> Self {
        Self { start, len, keeper: registry.map_or(Keeper::Borrow, Keeper::Registry) }
    }

    /// All of `memory`.
    #[inline(always)]
    pub fn of_memory(memory: &'a Arc<Memory>) -> Self {
        Self { start: memory.start.as_ptr(), len: memory.len, keeper: Keeper::Memory(memory) }
    }

    /// The memory that has to be held to keep the bytes alive beyond the borrow.
    #[inline(always)]
    pub(crate) fn memory(&self) -> Option<&'a Arc<Memory>> {
        if let Keeper::Memory(memory) = self.keeper { Some(memory) } else { None }
    }

    /// Its registered memory, unless it is a plain slice.
    #[inline(always)]
    pub(crate) fn hold(&self) -> Result<Option<Arc<Memory>>> {
        match self.keeper {
            Keeper::Registry(registry) => registry.find(self.len).map(Some),
            _ => Ok(self.memory().cloned()),
        }
    }

    /// Its address and its length.
    #[inline(always)]
    pub(crate) fn range(&self) -> (u64, usize) {
        (self.start.addr() as u64, self.len)
    }

    /// Up to `len` of its first bytes, and the rest.
    #[inline(always)]
    pub(crate) fn split_at(self, len: usize) -> (Self, Self) {
        let (len, start) = (len.min(self.len), self.start.wrapping_add(len.min(self.len)));
        (Self { len, ..self }, Self { start, len: self.len - len, ..self })
    }

    /// As [`copy_to`](Self::copy_to), for bytes that another CPU may have just written.
    ///
    /// # Safety
    /// As for that, and the ranges do not overlap.
    #[inline(always)]
    pub(crate) unsafe fn copy_from_neighbour(self, to: *mut u8) {
        // SAFETY: the caller's.
        unsafe { crate::copier::between_caches(self.start, to, self.len) }
    }

    /// # Safety
    /// Nobody writes them meanwhile.
    #[inline(always)]
    pub(crate) unsafe fn as_slice(self) -> &'a [u8] {
        // SAFETY: the caller's.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    /// As many bytes may be written at `to`.
    #[inline(always)]
    pub(crate) unsafe fn copy_to(self, to: *mut u8) {
        // SAFETY: the caller's.
        unsafe { copy(self.start, to, self.len) }
    }

    /// The first byte.
    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// The number of bytes.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.len
    }

    /// Whether an operation can hold it beyond its post.
    #[inline(always)]
    pub fn is_registered(&self) -> bool {
        !matches!(self.keeper, Keeper::Borrow)
    }

    /// Whether it lies in a read-only region.
    #[inline(always)]
    pub(crate) fn is_read_only(&self) -> bool {
        match self.keeper {
            Keeper::Borrow => false,
            Keeper::Memory(memory) => memory.is_read_only(),
            Keeper::Registry(registry) => registry.is_read_only(),
        }
    }

    /// Itself, if it may be written.
    #[inline(always)]
    pub fn writable(self) -> Result<Self> {
        if self.is_read_only() && self.len > 0 { Err(read_only(self.start)) } else { Ok(self) }
    }

    /// The `len` bytes at `offset`.
    #[inline(always)]
    pub fn part(self, offset: usize, len: usize) -> Result<Self> {
        if offset > self.len || len > self.len - offset {
            return Err(outside(offset, len, self.len));
        }
        Ok(Self { start: self.start.wrapping_add(offset), len, ..self })
    }
}

#[cold]
#[inline(never)]
fn outside(offset: usize, len: usize, size: usize) -> crate::Error {
    error!(
        OutOfBounds,
        "{len} bytes at offset {offset} do not fit the {size} bytes of local memory"
    )
}

#[cold]
#[inline(never)]
fn read_only(start: *mut u8) -> crate::Error {
    error!(InvalidArgument, "cannot write at {start:p}: this rank's region there is read-only")
}

/// Whether two ranges, each an address and a length, share a byte.
#[inline(always)]
pub(crate) fn overlap(
    (first, first_len): (u64, usize),
    (second, second_len): (u64, usize),
) -> bool {
    (second.wrapping_sub(first) < first_len as u64 && second_len > 0)
        || (first.wrapping_sub(second) < second_len as u64 && first_len > 0)
}

/// The most bytes that are copied without a call.
pub(crate) const SHORT: usize = 64;

/// Copies bytes, which may overlap, and spares the call for 8 to 64 of them.
///
/// # Safety
/// As for [`std::ptr::copy`].
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's.
    unsafe {
        if (8..=SHORT).contains(&len) {
            copy_short(from, to, len)
        } else {
            std::ptr::copy(from, to, len)
        }
    }
}

/// Copies 1 to [`SHORT`] bytes.
///
/// # Safety
/// As for [`std::ptr::copy`].
#[inline(always)]
pub(crate) unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's.
    unsafe {
        match len {
            8..=16 => copy_ends::<u64>(from, to, len),
            ..8 => copy_word(from, to, len),
            17..=32 => copy_ends::<[u64; 2]>(from, to, len),
            _ => copy_ends::<[u64; 4]>(from, to, len),
        }
    }
}

/// Copies 1 to 8 bytes without a call.
///
/// # Safety
/// As for [`std::ptr::copy`].
#[inline(always)]
pub(crate) unsafe fn copy_word(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's.
    unsafe {
        if len == 8 {
            return to.cast::<u64>().write_unaligned(from.cast::<u64>().read_unaligned());
        }
        crate::sync::rarely();
        match len {
            4.. => copy_ends::<u32>(from, to, len),
            2.. => copy_ends::<u16>(from, to, len),
            _ => to.write(from.read()),
        }
    }
}

/// Copies the first and the last `T` of some bytes, which is all of them up to twice its size.
///
/// # Safety
/// As for [`std::ptr::copy`], and `len` is at least the size of `T`.
#[inline(always)]
unsafe fn copy_ends<T>(from: *const u8, to: *mut u8, len: usize) {
    let last = len - size_of::<T>();
    // SAFETY: the caller's. The bytes of a caller's own memory need not be initialized.
    unsafe {
        let ends = [0, last].map(|at| from.add(at).cast::<MaybeUninit<T>>().read_unaligned());
        let [first, second] = ends;
        to.cast::<MaybeUninit<T>>().write_unaligned(first);
        to.add(last).cast::<MaybeUninit<T>>().write_unaligned(second);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_copies_are_exact_however_they_overlap() {
        let start: [u8; 200] = std::array::from_fn(|index| index as u8);
        for (len, to) in (1..70).flat_map(|len| (0..130).map(move |to| (len, to))) {
            let (mut found, mut expected) = (start, start);
            expected.copy_within(65..65 + len, to);
            let base = found.as_mut_ptr();
            let copy = match to % 3 {
                0 if len <= 8 => copy_word,
                1 if len <= SHORT => copy_short,
                _ => copy,
            };
            // SAFETY: both ranges are inside the array.
            unsafe { copy(base.add(65), base.add(to), len) };
            assert_eq!(found, expected, "{len} bytes to {to}");
        }
    }
}
