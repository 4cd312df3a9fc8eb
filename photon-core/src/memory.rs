//! This process's side of a transfer.

use std::any::Any;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::backend::{Access, Backend, LocalPlace, Registration, RemotePlace};
use crate::host::Host;
use crate::{Result, error};

/// Memory that operations can hold on to, and that the network device, if any, knows.
pub struct Memory {
    start: NonNull<u8>,
    len: usize,
    // Dropped in this order: the device lets go before the memory is freed.
    registration: Option<(Box<dyn Registration>, Arc<dyn Backend>)>,
    owner: Box<dyn Any + Send + Sync>,
    /// The rank that it was registered with; see [`crate::regions::Regions::identity`].
    identity: u64,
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
    /// This rank's [`crate::regions::Regions::identity`].
    pub identity: u64,
}

impl Registrar {
    /// Registers `len` bytes at `start`, which `owner` keeps alive.
    ///
    /// # Safety
    /// The bytes are readable and writable for as long as the result lives.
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
            registration =
                Some((unsafe { backend.register(start, len, access) }?, backend.clone()));
        }
        Ok(Memory { start, len, registration, owner, identity: self.identity })
    }

    /// Allocates and registers zeroed pages that no neighbour maps.
    pub fn allocate(&self, host: &dyn Host, len: usize, access: Access) -> Result<Memory> {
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

/// The local bytes of a transfer: part of some [`Memory`], or a borrowed slice.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) memory: Option<&'a Arc<Memory>>,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: a span is a borrow of bytes, or of memory that is `Sync`.
unsafe impl Send for Span<'_> {}
// SAFETY: as above.
unsafe impl Sync for Span<'_> {}

impl<'a> Span<'a> {
    /// Bytes that will only be read.
    #[inline(always)]
    pub fn of_slice(bytes: &'a [u8]) -> Self {
        let start = bytes.as_ptr().cast_mut();
        Self { start, len: bytes.len(), memory: None, borrow: PhantomData }
    }

    /// Bytes that may be written.
    #[inline(always)]
    pub fn of_mut_slice(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), memory: None, borrow: PhantomData }
    }

    /// All of `memory`.
    #[inline(always)]
    pub fn of_memory(memory: &'a Arc<Memory>) -> Self {
        let start = memory.start.as_ptr();
        Self { start, len: memory.len, memory: Some(memory), borrow: PhantomData }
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
        self.memory.is_some()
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

/// Copies bytes, which may overlap, and spares the call for one word.
///
/// # Safety
/// As for [`std::ptr::copy`].
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's.
    unsafe {
        if len == 8 {
            to.cast::<u64>().write_unaligned(from.cast::<u64>().read_unaligned());
        } else {
            std::ptr::copy(from, to, len);
        }
    }
}

/// Copies 1 to 8 bytes, which do not overlap, without a call.
///
/// # Safety
/// As for [`std::ptr::copy`].
#[inline(always)]
pub(crate) unsafe fn copy_word(from: *const u8, to: *mut u8, len: usize) {
    #[inline(always)]
    unsafe fn ends<T>(from: *const u8, to: *mut u8, len: usize) {
        for offset in [0, len - size_of::<T>()] {
            // SAFETY: the caller's, and `len` is at least the size of `T`.
            unsafe {
                to.add(offset)
                    .cast::<T>()
                    .write_unaligned(from.add(offset).cast::<T>().read_unaligned())
            };
        }
    }
    // SAFETY: the caller's.
    unsafe {
        if len == 8 {
            return copy(from, to, 8);
        }
        crate::sync::rarely();
        match len {
            4.. => ends::<u32>(from, to, len),
            2.. => ends::<u16>(from, to, len),
            _ => ends::<u8>(from, to, 1),
        }
    }
}
