//! The routine that the program called, for which errors are reported.

use std::ffi::{CStr, c_char, c_int};
use std::fmt::{self, Display};

use photon::ErrorKind;

use crate::ending;

/// A routine's name, in one register.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Routine(*const c_char);

impl Routine {
    #[inline(always)]
    pub const fn named(name: &'static CStr) -> Self {
        Self(name.as_ptr())
    }

    /// Prints the cause, and ends the job.
    #[cold]
    #[inline(never)]
    pub fn fail(self, cause: impl Display) -> ! {
        ending::fail(&self, &cause, ending::Reason::Error(1))
    }

    /// The value of one of Photon's calls, which must not fail.
    #[inline(always)]
    pub fn expect<T>(self, result: photon::Result<T>) -> T {
        result.unwrap_or_else(|error| self.fail_with(error))
    }

    #[cold]
    fn fail_with(self, error: photon::Error) -> ! {
        match error.kind() {
            ErrorKind::PeerLost | ErrorKind::PeerLeft => ending::bereave(&self, &error),
            _ => self.fail(error),
        }
    }

    /// Refuses a null pointer to `len` bytes of the caller's own.
    #[inline(always)]
    pub fn require<T>(self, pointer: *const T, len: usize) {
        if pointer.is_null() && len > 0 {
            self.fail("a pointer is null");
        }
    }

    /// Stores a result.
    ///
    /// # Safety
    /// The place is null, or may be written.
    pub unsafe fn give<T>(self, place: *mut T, value: T) {
        self.require(place, 1);
        // SAFETY: the caller's.
        unsafe { place.write(value) }
    }

    /// A number of elements that is given as an `int`.
    #[inline(always)]
    pub fn count(self, count: c_int) -> usize {
        usize::try_from(count)
            .unwrap_or_else(|_| self.fail(format_args!("the count {count} is negative")))
    }

    /// The bytes of `count` elements.
    #[inline(always)]
    pub fn bytes(self, count: usize, size: usize) -> usize {
        let bytes = count.checked_mul(size).filter(|&bytes| bytes <= isize::MAX as usize);
        bytes.unwrap_or_else(|| self.too_many(count, size))
    }

    #[cold]
    fn too_many(self, count: usize, size: usize) -> ! {
        self.fail(format_args!("{count} elements of {size} bytes are more than memory holds"))
    }
}

impl Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: it comes from a static C string.
        unsafe { CStr::from_ptr(self.0) }.to_string_lossy().fmt(f)
    }
}
