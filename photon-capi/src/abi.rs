//! The constants and layouts of `photon.h`, and the pointers that C passes.

use std::ffi::{CStr, c_char, c_int};
use std::time::Duration;

use api::internal::c::{NumberType, error};
use api::{Filter, Reduction, RemoteAddress, RemoteRegion, Result};

pub const OK: c_int = 0;
pub const ERROR_NOINIT: c_int = 1;
pub const ERROR: c_int = 2;
pub const ERROR_RESOURCE: c_int = 4;

pub const REQ_COMPLETED: c_int = 1;
pub const NO_LCE: c_int = 2;
pub const NO_RCE: c_int = 4;

pub const PROBE_EVQ: c_int = 1;
pub const PROBE_LEDGER: c_int = 2;

pub const ANY_SOURCE: c_int = -1;

pub const UINT8: c_int = 1;
pub const INT64: c_int = 6;
pub const UINT64: c_int = 7;

/// `photon_cid`: a value, or the address of `size` bytes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Cid {
    pub word: u64,
    pub size: u32,
}

impl Cid {
    #[inline(always)]
    pub const fn value(word: u64) -> Self {
        Self { word, size: 0 }
    }

    pub fn pointing_at(bytes: &[u8]) -> Self {
        Self { word: bytes.as_ptr() as u64, size: bytes.len() as u32 }
    }
}

/// `struct photon_buffer_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Descriptor {
    pub address: usize,
    pub size: u64,
    pub key: [u64; 2],
}

impl Descriptor {
    /// Its place on a peer, in a region whose bounds only that peer knows.
    #[inline(always)]
    pub fn place(&self) -> RemoteAddress {
        RemoteRegion::from_parts(self.address as u64, u64::MAX, self.key).at(0)
    }
}

/// `struct photon_status_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Status {
    prefix: u64,
    peer: u64,
    request: u64,
    size: u64,
    tag: c_int,
    count: c_int,
    pub error: c_int,
}

impl Status {
    pub fn new(peer: usize, request: u64, size: u64, tag: c_int) -> Self {
        Self { prefix: 0, peer: peer as u64, request, size, tag, count: 1, error: OK }
    }
}

/// Where C wants a result; null if it does not.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

// SAFETY: any thread may call the library, so C does not tie its memory to one.
unsafe impl Send for Out<u8> {}

impl Out<u8> {
    pub fn as_ptr(self) -> *mut u8 {
        self.0
    }
}

impl<T: Copy> Out<T> {
    #[inline(always)]
    pub fn is_given(self) -> bool {
        !self.0.is_null()
    }

    #[inline(always)]
    pub fn set(self, value: T) {
        if self.is_given() {
            // SAFETY: C passed it as a place for a `T`.
            unsafe { self.0.write(value) };
        }
    }

    pub fn require(self, name: &str) -> Result<()> {
        required(self.is_given().then_some(()), name)
    }

    /// Fills an array, for which the caller has room.
    pub fn set_all(self, values: &[T], name: &str) -> Result<()> {
        if !values.is_empty() {
            self.require(name)?;
            // SAFETY: the header asks for room for that many.
            unsafe { self.0.copy_from(values.as_ptr(), values.len()) };
        }
        Ok(())
    }
}

/// An array of C's, whose length another argument gives.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Array<T>(*const T);

impl<T> Array<T> {
    pub const NULL: Self = Self(std::ptr::null());

    pub fn as_ptr(&self) -> *const T {
        self.0
    }

    pub fn is_given(&self) -> bool {
        !self.0.is_null()
    }

    #[inline]
    pub fn get(&self, count: u64, name: &str) -> Result<&[T]> {
        if count == 0 {
            return Ok(&[]);
        }
        required(self.is_given().then_some(()), name)?;
        if count > (isize::MAX as usize / size_of::<T>()) as u64 {
            return Err(error!(InvalidArgument, "`{name}` cannot have a length of {count}"));
        }
        // SAFETY: the header asks for that many, which stay as they are during the call.
        Ok(unsafe { std::slice::from_raw_parts(self.0, count as usize) })
    }
}

/// A string of C's, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn get(self) -> Option<String> {
        // SAFETY: C passed it as a terminated string.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into())
    }
}

#[inline]
pub fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| error!(InvalidArgument, "`{name}` is NULL"))
}

/// A rank for the engine, which refuses a negative one.
#[inline(always)]
pub fn rank(proc: c_int) -> usize {
    proc as usize
}

#[inline(always)]
pub fn rank_or_any(proc: c_int) -> Option<usize> {
    (proc != ANY_SOURCE).then_some(rank(proc))
}

/// What all calls take that do not ask for datagrams. Those stay with the endpoint, which bounds them.
pub const ANY: Filter = Filter::ANY.without_datagrams();
pub const REMOTE: Filter = Filter::REMOTE.without_datagrams();

#[inline(always)]
pub fn filter(flags: c_int) -> Option<Filter> {
    match (flags & PROBE_EVQ != 0, flags & PROBE_LEDGER != 0) {
        (true, true) => Some(ANY),
        (true, false) => Some(Filter::LOCAL),
        (false, true) => Some(REMOTE),
        (false, false) => None,
    }
}

#[inline]
pub fn checked_filter(flags: c_int) -> Result<Filter> {
    filter(flags).ok_or_else(|| {
        error!(
            InvalidArgument,
            "a probe's flags are PHOTON_PROBE_EVQ, _LEDGER or _ANY, not {flags}"
        )
    })
}

pub fn timeout(microseconds: i64) -> Option<Duration> {
    u64::try_from(microseconds).ok().map(Duration::from_micros)
}

/// That of a `photon_datatype`.
#[inline]
pub fn number_type(datatype: c_int) -> Result<NumberType> {
    use NumberType::*;
    [I8, U8, I16, U16, I32, U32, I64, U64, F32, F64].get(datatype as usize).copied().ok_or_else(|| {
        error!(InvalidArgument, "the call takes the integer types, PHOTON_FLOAT and PHOTON_DOUBLE, not datatype {datatype}")
    })
}

/// That of a `photon_coll_op` on plain numbers.
#[inline]
pub fn reduction(op: c_int) -> Result<Reduction> {
    use Reduction::*;
    let found = [Sum, Min, Max, Product, And, Or, Xor].get((op as usize).wrapping_sub(1)).copied();
    found.ok_or_else(|| {
        error!(InvalidArgument, "op is {op}, which is not a PHOTON_COLL_OP_ that the call takes")
    })
}
