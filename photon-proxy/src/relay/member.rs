//! A client as its relay knows it, and the memory that it has shared.

use std::os::fd::{AsFd, OwnedFd};

use photon_backend_shm::{Mapping, Socket};
use photon_core::backend::{Access, Backend, LocalPlace, Registration};
use photon_core::host::Pages;
use photon_core::{Result, error};

use crate::messages::Place;

struct Segment {
    // Before the memory.
    registration: Box<dyn Registration>,
    memory: Mapping,
    len: usize,
}

/// Its segments stay when it has gone: a write to one that had not would break a connection that others use.
pub struct Member {
    pub rank: usize,
    /// Its socket and its arena, until it has gone.
    pub contact: Option<(Socket, OwnedFd)>,
    /// The most bytes that it may send inside a command.
    pub inline: usize,
    segments: Vec<Segment>,
}

impl Member {
    pub fn new(rank: usize, socket: Socket, arena: OwnedFd, inline: usize) -> Self {
        Self { rank, contact: Some((socket, arena)), inline, segments: Vec::new() }
    }

    /// Maps part of its arena.
    pub fn map(&self, offset: u64, len: usize) -> Result<Mapping> {
        let gone = || error!(Unavailable, "rank {} has gone", self.rank);
        Mapping::shared(self.contact.as_ref().ok_or_else(gone)?.1.as_fd(), offset, len)
    }

    /// Makes a segment, and gives its number and, for so many ports of a `remote` one, its places.
    pub fn register(
        &mut self,
        (offset, len, remote): (u64, usize, bool),
        backend: &dyn Backend,
        ports: usize,
    ) -> Result<(usize, Vec<Place>)> {
        let (len, access) = (len.max(1), if remote { Access::Rings } else { Access::Local });
        let memory = self.map(offset, len)?;
        // SAFETY: the segment drops the registration first.
        let registration = unsafe { backend.register(memory.start(), len, access) }?;
        let places = (0..ports).filter(|_| remote).map(|port| registration.remote(port));
        let places = places.map(|place| (place.address, place.key)).collect();
        self.segments.push(Segment { registration, memory, len });
        Ok((self.segments.len() - 1, places))
    }

    /// Where some bytes of a segment are for `port`, if they lie inside it.
    pub fn locate(
        &self,
        number: usize,
        offset: usize,
        len: usize,
        port: usize,
    ) -> Option<LocalPlace> {
        let segment = self.segments.get(number)?;
        (offset.checked_add(len)? <= segment.len).then(|| LocalPlace {
            address: segment.memory.start().as_ptr().wrapping_add(offset),
            key: segment.registration.local(port),
        })
    }

    pub fn registered_bytes(&self) -> usize {
        self.segments.iter().map(|segment| segment.len).sum()
    }
}
