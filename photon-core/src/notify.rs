//! The ids that an operation is posted with.

/// Which ids an operation gives out when it is done. Every 64-bit value is a legal id.
///
/// The *local* id comes back to the poster, and the *remote* id goes to the target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Notify<'a> {
    pub(crate) local: Option<Id<'a>>,
    pub(crate) remote: Option<Id<'a>>,
}

impl<'a> Notify<'a> {
    /// Nobody is told, unless the operation fails.
    pub const NONE: Self = Self { local: None, remote: None };

    /// Only the poster is told.
    #[inline]
    pub const fn local(id: u64) -> Self {
        Self { local: Some(Id::Value(id)), remote: None }
    }

    /// Only the target is told.
    #[inline]
    pub const fn remote(id: u64) -> Self {
        Self { local: None, remote: Some(Id::Value(id)) }
    }

    /// Both are told.
    #[inline]
    pub const fn both(local: u64, remote: u64) -> Self {
        Self { local: Some(Id::Value(local)), remote: Some(Id::Value(remote)) }
    }

    /// Makes the local id a byte string, no longer than `PHOTON_MAX_ID`. The post copies it.
    #[inline]
    #[must_use]
    pub const fn with_local_bytes(self, id: &'a [u8]) -> Self {
        Self { local: Some(Id::Bytes(id)), ..self }
    }

    /// Makes the remote id a byte string, no longer than `PHOTON_MAX_ID`. The post copies it.
    #[inline]
    #[must_use]
    pub const fn with_remote_bytes(self, id: &'a [u8]) -> Self {
        Self { remote: Some(Id::Bytes(id)), ..self }
    }

    /// The local and the remote id, unless either is a byte string.
    #[inline(always)]
    pub(crate) fn values(self) -> Option<(Option<u64>, Option<u64>)> {
        let value = |id| match id {
            None => Some(None),
            Some(Id::Value(value)) => Some(Some(value)),
            Some(Id::Bytes(_)) => None,
        };
        Some((value(self.local)?, value(self.remote)?))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Id<'a> {
    Value(u64),
    Bytes(&'a [u8]),
}

impl<'a> Id<'a> {
    /// As events have it: 0 for a byte string.
    #[inline(always)]
    pub fn value(self) -> u64 {
        if let Self::Value(value) = self { value } else { 0 }
    }

    #[inline(always)]
    pub fn bytes(self) -> Option<&'a [u8]> {
        if let Self::Bytes(bytes) = self { Some(bytes) } else { None }
    }
}

/// An id in the form that events have.
#[derive(Clone, Debug)]
pub(crate) struct OwnedId {
    pub value: u64,
    pub bytes: Option<Box<[u8]>>,
}

impl OwnedId {
    pub fn as_id(&self) -> Id<'_> {
        self.bytes.as_deref().map_or(Id::Value(self.value), Id::Bytes)
    }
}

impl From<Id<'_>> for OwnedId {
    #[inline(always)]
    fn from(id: Id<'_>) -> Self {
        Self { value: id.value(), bytes: id.bytes().map(Box::from) }
    }
}
