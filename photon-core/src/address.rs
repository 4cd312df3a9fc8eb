//! Names for a peer's memory.

use bytemuck::{Pod, Zeroable};

/// A peer's region: an address, a length and a key.
///
/// It is 32 bytes of plain data, to be copied and sent as the program likes. It grants nothing by
/// itself: each transfer is checked against the owner's own record of the region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct RemoteRegion {
    address: u64,
    len: u64,
    key: [u64; 2],
}

impl RemoteRegion {
    /// Puts a region together from its three parts.
    #[inline]
    pub const fn from_parts(address: u64, len: u64, key: [u64; 2]) -> Self {
        Self { address, len, key }
    }

    /// The address of its first byte in the owner's process.
    #[inline]
    pub const fn address(&self) -> u64 {
        self.address
    }

    /// Its length in bytes.
    #[inline]
    pub const fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether its length is 0.
    #[inline]
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its key, which is never all zero for a real region.
    #[inline]
    pub const fn key(&self) -> [u64; 2] {
        self.key
    }

    /// The place `offset` bytes into it. An offset beyond the end fails the call that uses it.
    #[inline]
    pub const fn at(&self, offset: usize) -> RemoteAddress {
        RemoteAddress { region: *self, offset: offset as u64 }
    }

    /// The region as bytes, for [`from_bytes`](Self::from_bytes) on any rank of the job.
    pub fn to_bytes(&self) -> [u8; 32] {
        bytemuck::cast(*self)
    }

    /// The region that [`to_bytes`](Self::to_bytes) gave these bytes for.
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        bytemuck::cast(bytes)
    }
}

/// A place in a peer's region, from [`RemoteRegion::at`]. It is plain data too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct RemoteAddress {
    pub(crate) region: RemoteRegion,
    pub(crate) offset: u64,
}

impl RemoteAddress {
    /// The place `bytes` further on.
    #[inline]
    #[must_use]
    pub const fn offset(self, bytes: usize) -> Self {
        Self { offset: self.offset.saturating_add(bytes as u64), ..self }
    }

    /// The address in the owner's process.
    #[inline(always)]
    pub(crate) fn address(&self) -> u64 {
        self.region.address.wrapping_add(self.offset)
    }

    /// Whether `len` bytes there fit the region as it was named.
    #[inline(always)]
    pub(crate) fn has_room(&self, len: usize) -> bool {
        self.offset.checked_add(len as u64).is_some_and(|end| end <= self.region.len)
    }

    #[inline(always)]
    pub(crate) fn key(&self) -> [u64; 2] {
        self.region.key
    }
}
