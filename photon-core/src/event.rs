//! What a probe finds, and how it chooses.

use crate::backend::DeviceEvent;
use crate::{Error, MulticastAddress, Payload};

/// Something that has happened. It owns its contents, and can be sent to another thread.
///
/// An id that was posted as a byte string is in `id_bytes`, and `id` is then 0.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// An operation of this endpoint is done: a put's or a message's source may be reused, and a
    /// get's or an atomic's result is here.
    #[non_exhaustive]
    Local {
        /// The target; this rank itself for a flush of all peers.
        peer: usize,
        /// The local id.
        id: u64,
        /// The local id, if it is a byte string.
        id_bytes: Option<Box<[u8]>>,
        /// The bytes moved.
        len: usize,
        /// The word as it was before an atomic; otherwise 0.
        value: u64,
    },
    /// A peer's operation on this rank is done: a put's bytes are all readable, and a get has
    /// finished reading.
    #[non_exhaustive]
    Remote {
        /// The initiator.
        peer: usize,
        /// The remote id.
        id: u64,
        /// The remote id, if it is a byte string.
        id_bytes: Option<Box<[u8]>>,
        /// The bytes moved.
        len: usize,
    },
    /// A peer sent a message.
    #[non_exhaustive]
    Message {
        /// The sender.
        peer: usize,
        /// The id that it was sent with.
        id: u64,
        /// Its bytes.
        data: Payload,
        /// Its tag, which is 0 unless it was sent with one.
        tag: u64,
    },
    /// A peer's message has landed in the memory of a posted receive. This event comes in place of
    /// its [`Message`](Self::Message) event.
    #[non_exhaustive]
    Received {
        /// The sender.
        peer: usize,
        /// The id that it was sent with.
        id: u64,
        /// Its tag.
        tag: u64,
        /// Its length.
        len: usize,
        /// The id that the receive was posted with.
        receive_id: u64,
    },
    /// An operation of this endpoint failed. It is reported even if it has no local id.
    #[non_exhaustive]
    Failed {
        /// The target.
        peer: usize,
        /// The local id; failing that, the remote id.
        id: Option<u64>,
        /// That id, if it is a byte string.
        id_bytes: Option<Box<[u8]>>,
        /// The cause.
        error: Error,
    },
    /// A peer's operation named a region that this rank has released. This event comes in place
    /// of its [`Remote`](Self::Remote) event.
    #[non_exhaustive]
    Rejected {
        /// The initiator.
        peer: usize,
        /// The remote id.
        id: u64,
        /// The remote id, if it is a byte string.
        id_bytes: Option<Box<[u8]>>,
        /// The cause.
        error: Error,
    },
    /// A contacted peer died, or can no longer be reached. A peer that finalizes is no event.
    #[non_exhaustive]
    PeerLost {
        /// The peer.
        peer: usize,
        /// How that came to light.
        error: Error,
    },
    /// A collective that this endpoint posted has ended.
    #[non_exhaustive]
    Collective {
        /// The id that it was posted with.
        id: u64,
        /// This member's result, or why there is none. It is empty after a barrier, on all but
        /// the root after a reduce or a gather, and on the first member after an exclusive scan.
        result: Result<Payload, Error>,
    },
    /// A thread of this process posted an event of its own.
    #[non_exhaustive]
    Posted {
        /// Its id.
        id: u64,
        /// Its data.
        data: [u64; 4],
    },
    /// The network device has news, such as a port that went down.
    Device(DeviceEvent),
    /// A rank sent a datagram, to this one or to a group that this endpoint has joined.
    #[non_exhaustive]
    Datagram {
        /// The sender.
        peer: usize,
        /// The group, if it is a multicast.
        group: Option<MulticastAddress>,
        /// Its bytes.
        data: Payload,
    },
}

impl Event {
    /// The rank that the event is about, if there is one.
    pub fn peer(&self) -> Option<usize> {
        match *self {
            Self::Local { peer, .. }
            | Self::Remote { peer, .. }
            | Self::Message { peer, .. }
            | Self::Received { peer, .. }
            | Self::Failed { peer, .. }
            | Self::Rejected { peer, .. }
            | Self::Datagram { peer, .. }
            | Self::PeerLost { peer, .. } => Some(peer),
            Self::Collective { .. } | Self::Posted { .. } | Self::Device(_) => None,
        }
    }

    /// Turns [`Failed`](Self::Failed), [`Rejected`](Self::Rejected),
    /// [`PeerLost`](Self::PeerLost) and a failed [`Collective`](Self::Collective) into their errors,
    /// for programs that stop at the first.
    #[inline]
    pub fn into_result(self) -> Result<Self, Error> {
        match self {
            Self::Failed { error, .. }
            | Self::Rejected { error, .. }
            | Self::Collective { result: Err(error), .. }
            | Self::PeerLost { error, .. } => Err(error),
            event => Ok(event),
        }
    }
}

/// Which events a probe takes. The others wait.
///
/// [`Event::PeerLost`] and [`Event::Device`] count as both local and remote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    pub(crate) local: bool,
    pub(crate) remote: bool,
    pub(crate) datagrams: bool,
    /// A rank, or `ANYBODY`. It is no `Option`, so that a filter is passed in one register.
    from: u32,
}

const ANYBODY: u32 = u32::MAX;

impl Filter {
    /// Every event.
    pub const ANY: Self = Self { local: true, remote: true, datagrams: true, from: ANYBODY };
    /// What this rank started: local ids, failures, collectives and posted events.
    pub const LOCAL: Self = Self { remote: false, datagrams: false, ..Self::ANY };
    /// What peers started: remote ids, rejections, messages and datagrams.
    pub const REMOTE: Self = Self { local: false, ..Self::ANY };

    /// Datagrams and multicasts, and no other event.
    pub const DATAGRAMS: Self = Self { local: false, remote: false, ..Self::ANY };

    /// The same, but datagrams and multicasts wait.
    #[inline]
    #[must_use]
    pub const fn without_datagrams(self) -> Self {
        Self { datagrams: false, ..self }
    }

    /// The same, but only events about `peer`.
    #[inline]
    #[must_use]
    pub const fn peer(self, peer: usize) -> Self {
        Self { from: if peer < ANYBODY as usize { peer as u32 } else { ANYBODY - 1 }, ..self }
    }

    #[inline(always)]
    pub(crate) fn only(self) -> Option<usize> {
        (self.from != ANYBODY).then_some(self.from as usize)
    }

    /// Whether a probe with this filter would take `event`.
    pub fn matches(&self, event: &Event) -> bool {
        let side = match event {
            Event::Remote { .. } | Event::Rejected { .. } => self.remote,
            Event::Message { .. } | Event::Received { .. } => self.remote,
            Event::Datagram { .. } => self.datagrams,
            Event::PeerLost { .. } | Event::Device(_) => self.local || self.remote,
            _ => self.local,
        };
        side && self.only().is_none_or(|peer| event.peer() == Some(peer))
    }
}

impl Default for Filter {
    fn default() -> Self {
        Self::ANY
    }
}
