//! The one error type of every crate.

use std::fmt;

/// The result of a Photon call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a program can tell apart in an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no room for the post now. Nothing happened: probe, and post it again.
    Busy,
    /// A wrong rank, size or alignment, or a call that makes no sense here.
    InvalidArgument,
    /// A range that is not inside its region or buffer.
    OutOfBounds,
    /// A key that names no live region of that peer.
    InvalidKey,
    /// A setting with a wrong value, or one on which the ranks disagree.
    Setting,
    /// The launcher or the bootstrap functions failed.
    Bootstrap,
    /// A backend, library, device or feature is not there.
    Unavailable,
    /// A limit of Photon, of the device or of the operating system was reached.
    Exhausted,
    /// The peer died, or cannot be reached.
    PeerLost,
    /// The peer has finalized.
    PeerLeft,
    /// This rank has finalized.
    Finalized,
    /// The time ran out.
    Timeout,
    /// The device or the operating system failed.
    Transport,
    /// A member has revoked the collective's group.
    Revoked,
    /// Ranks wait for each other in different groups: they disagree on the members, or on the order of calls.
    Deadlock,
}

/// A refused call or a failed operation. Its text names the cause.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    // Absent for `Busy`, which is routine and must not allocate.
    detail: Option<Box<Detail>>,
}

#[derive(Clone, PartialEq, Eq)]
struct Detail {
    message: String,
    peer: Option<usize>,
}

impl Error {
    pub(crate) const BUSY: Self = Self { kind: ErrorKind::Busy, detail: None };

    /// An error whose text is `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, detail: Some(Box::new(Detail { message: message.into(), peer: None })) }
    }

    /// Records the rank that the error is about. The text should name it too.
    #[must_use]
    pub fn with_peer(mut self, peer: usize) -> Self {
        if let Some(detail) = &mut self.detail {
            detail.peer = Some(peer);
        }
        self
    }

    /// The class of the error.
    #[inline]
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the post was refused only for lack of room.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.kind == ErrorKind::Busy
    }

    /// The rank that the error is about, if there is one.
    pub fn peer(&self) -> Option<usize> {
        self.detail.as_ref()?.peer
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.detail.as_ref().map_or(
            "the peer's ledger or the queue to it is full: probe, then post again",
            |detail| &detail.message,
        ))
    }
}

// `main` prints a returned error in this form, so it is kept readable.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`] from the name of an [`ErrorKind`] and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($format:tt)*) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($format)*))
    };
}
