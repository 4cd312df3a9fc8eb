//! Completion ids between C and the engine.
//!
//! A value is the same on both sides. A byte string gains a first byte, which tells the caller's
//! ids from the notes of the rendezvous calls, so no id is reserved.

use api::internal::c::{MAX_ID, error};
use api::{Notify, Result};

use crate::abi::{Cid, NO_LCE, NO_RCE, required};

/// The first byte of a caller's byte string.
pub const CALLERS: u8 = 0;

/// Room for an id, aligned for any struct that the caller made it from.
#[repr(align(16))]
pub struct IdBytes([u8; MAX_ID]);

impl IdBytes {
    pub const EMPTY: Self = Self([0; MAX_ID]);
}

/// An id as the caller knows it.
#[derive(Clone, Copy)]
pub enum Id<'a> {
    Value(u64),
    Bytes(&'a [u8]),
}

impl<'a> Id<'a> {
    /// The id in an event.
    pub fn of(value: u64, bytes: &'a Option<Box<[u8]>>) -> Self {
        match bytes.as_deref() {
            Some([_, bytes @ ..]) if !bytes.is_empty() => Self::Bytes(bytes),
            _ => Self::Value(value),
        }
    }

    /// The id for C, with its bytes in that room.
    pub fn copy_into(self, IdBytes(room): &mut IdBytes) -> Cid {
        match self {
            Self::Value(value) => Cid::value(value),
            Self::Bytes(bytes) => {
                room[..bytes.len()].copy_from_slice(bytes);
                Cid::pointing_at(&room[..bytes.len()])
            }
        }
    }
}

/// An id as the engine's events have it.
#[derive(Clone)]
pub struct Marked {
    pub value: u64,
    pub bytes: Option<Box<[u8]>>,
}

impl Marked {
    pub fn new(id: Cid, longest: usize) -> Result<Self> {
        let len = id.size as usize;
        if len == 0 {
            return Ok(Self { value: id.word, bytes: None });
        } else if len > longest {
            return Err(error!(
                InvalidArgument,
                "an id of {len} bytes is longer than max_cid_size, which is {longest}. For an id \
                 that is a value, set its size to 0"
            ));
        }
        let data = required(Some(id.word as *const u8).filter(|data| !data.is_null()), "id.data")?;
        // SAFETY: an id of C's that has a size points to that many bytes.
        let bytes = unsafe { std::slice::from_raw_parts(data, len) };
        Ok(Self { value: 0, bytes: Some([&[CALLERS], bytes].concat().into()) })
    }
}

/// The two ids of a post, and the flags that may leave either out.
#[derive(Clone, Copy)]
pub struct Ids {
    pub local: Cid,
    pub remote: Cid,
    pub flags: i32,
}

#[inline(always)]
fn values(local: Option<u64>, remote: Option<u64>) -> Notify<'static> {
    match (local, remote) {
        (None, None) => Notify::NONE,
        (Some(local), None) => Notify::local(local),
        (None, Some(remote)) => Notify::remote(remote),
        (Some(local), Some(remote)) => Notify::both(local, remote),
    }
}

impl Ids {
    #[inline(always)]
    fn wanted(self) -> (Option<Cid>, Option<Cid>) {
        let Self { local, remote, flags } = self;
        ((flags & NO_LCE == 0).then_some(local), (flags & NO_RCE == 0).then_some(remote))
    }

    #[inline(always)]
    pub fn values(local: u64, remote: u64, flags: i32) -> Self {
        Self { local: Cid::value(local), remote: Cid::value(remote), flags }
    }

    /// The value that names a failed post.
    #[inline(always)]
    pub fn first_value(self) -> Option<u64> {
        let (local, remote) = self.wanted();
        local.or(remote).map(|id| id.word)
    }

    /// The ids, unless one that is wanted is a byte string.
    #[inline(always)]
    pub fn as_values(self) -> Option<Notify<'static>> {
        let (local, remote) = self.wanted();
        let plain = local.is_none_or(|id| id.size == 0) && remote.is_none_or(|id| id.size == 0);
        plain.then(|| values(local.map(|id| id.word), remote.map(|id| id.word)))
    }

    pub fn mark(self, longest: usize) -> Result<MarkedIds> {
        let (local, remote) = self.wanted();
        let mark = |id: Option<Cid>| id.map(|id| Marked::new(id, longest)).transpose();
        let (local, mut remote) = (mark(local)?, mark(remote)?);
        // The target cannot tell 8 bytes from a value.
        if let Some(id) = &mut remote
            && let Some(Ok(word)) = id.bytes.as_ref().map(|bytes| bytes[1..].try_into())
        {
            *id = Marked { value: u64::from_ne_bytes(word), bytes: None };
        }
        Ok(MarkedIds { local, remote })
    }
}

pub struct MarkedIds {
    pub local: Option<Marked>,
    pub remote: Option<Marked>,
}

impl MarkedIds {
    pub fn notify(&self) -> Notify<'_> {
        let (local, remote) = (self.local.as_ref(), self.remote.as_ref());
        let mut notify = values(local.map(|id| id.value), remote.map(|id| id.value));
        if let Some(bytes) = local.and_then(|id| id.bytes.as_ref()) {
            notify = notify.with_local_bytes(bytes);
        }
        if let Some(bytes) = remote.and_then(|id| id.bytes.as_ref()) {
            notify = notify.with_remote_bytes(bytes);
        }
        notify
    }
}
