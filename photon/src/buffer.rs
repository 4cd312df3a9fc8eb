//! Registered memory that peers cannot reach.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use bytemuck::Pod;
use photon_core::backend::Access;
use photon_core::memory::{Memory, Span};
use photon_core::{Result, error};

use crate::job::Space;
use crate::local::{Destination, Source, select};

/// A vector of plain data that transfers use in place, from
/// [`Photon::buffer`](crate::Photon::buffer). Ranges count elements.
///
/// It gives slices whenever no operation holds it. An operation holds it from its post until it
/// ends, which is before its local id can be probed, and keeps it alive even if it is dropped.
///
/// ```
/// # let photon = photon::Photon::init(photon::Config::new())?;
/// # let mut endpoint = photon.endpoint(0)?;
/// let region = photon.alloc(64)?;
/// region.write(0, &[1u32, 2, 3])?;
/// let mut buffer = photon.buffer(vec![0u32; 3])?;
///
/// endpoint.get_with_completion(0, &mut buffer, region.remote().at(0), photon::Notify::local(1))?;
/// endpoint.wait(None)?;
/// assert_eq!(buffer.as_slice()?, [1, 2, 3]);
/// # Ok::<(), photon::Error>(())
/// ```
///
/// A slice cannot be kept across a get:
///
/// ```compile_fail,E0502
/// # let photon = photon::Photon::init(photon::Config::new()).unwrap();
/// # let (mut endpoint, region) = (photon.endpoint(0).unwrap(), photon.alloc(8).unwrap());
/// let mut buffer = photon.buffer(vec![0u64]).unwrap();
/// let before = buffer.as_slice().unwrap();
/// endpoint.get_with_completion(0, &mut buffer, region.remote().at(0), photon::Notify::NONE);
/// println!("{before:?}");
/// ```
pub struct Buffer<T> {
    memory: Arc<Memory>,
    len: usize,
    elements: PhantomData<Vec<T>>,
}

impl<T: Pod + Send + Sync> Buffer<T> {
    pub(crate) fn new(space: &Space, mut data: Vec<T>) -> Result<Self> {
        space.check_not_inherited()?;
        let (len, bytes) = (data.len(), size_of_val(&data[..]));
        let start = NonNull::new(data.as_mut_ptr()).unwrap_or(NonNull::dangling()).cast();
        // SAFETY: the vector is the owner, and nothing makes it move its elements.
        let memory =
            unsafe { space.registrar.register(start, bytes, Access::Local, Box::new(data)) }?;
        Ok(Self { memory: Arc::new(memory), len, elements: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether an open operation holds it.
    pub fn is_held(&self) -> bool {
        let held = Arc::strong_count(&self.memory) > 1;
        // Pairs with the Release of the operation's drop, so what it wrote is visible.
        fence(Ordering::Acquire);
        held
    }

    fn start(&self) -> Result<*mut T> {
        if self.is_held() {
            return Err(error!(Busy, "an open operation holds the buffer: wait for its local id"));
        }
        Ok(self.memory.start().as_ptr().cast())
    }

    /// Its elements. It fails with `Busy` while an operation holds it.
    pub fn as_slice(&self) -> Result<&[T]> {
        // SAFETY: no operation holds it, and only one that borrows it mutably can write it.
        Ok(unsafe { std::slice::from_raw_parts(self.start()?, self.len) })
    }

    /// Its elements, to change. It fails with `Busy` while an operation holds it.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        // SAFETY: no operation holds it, and none can be posted during this borrow.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start()?, self.len) })
    }

    /// Gives the vector back, or the buffer itself while an operation holds it.
    pub fn into_vec(self) -> std::result::Result<Vec<T>, Self> {
        match Arc::try_unwrap(self.memory) {
            Ok(memory) => Ok(memory.into_owner().downcast().map(|data| *data).unwrap_or_default()),
            Err(memory) => Err(Self { memory, ..self }),
        }
    }

    #[inline(always)]
    pub(crate) fn span(&self) -> Span<'_> {
        Span::of_memory(&self.memory)
    }

    /// Some of its elements, to put or send from.
    pub fn source(&self, elements: Range<usize>) -> Result<Source<'_>> {
        select(self.span(), elements, size_of::<T>()).map(Source)
    }

    /// Some of its elements, to get into.
    pub fn destination(&mut self, elements: Range<usize>) -> Result<Destination<'_>> {
        select(self.span(), elements, size_of::<T>()).map(Destination)
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).finish_non_exhaustive()
    }
}
