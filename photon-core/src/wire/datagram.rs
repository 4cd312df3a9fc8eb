//! A datagram as it travels: a *packet*. Anybody on a network can send one, so nothing in it is trusted.
//!
//! Its words are the sender's [identity](identity_on), then the receiver's rank, the endpoint's
//! index and the length, then for a multicast the group. Packets to a neighbour may follow each other in one message.

use crate::memory::Span;
use crate::regions::identity;
use crate::{MulticastAddress, Route};

/// The most bytes of a packet that are not the program's.
pub const HEAD: usize = 32;
/// In place of the receiver's rank.
const TO_GROUP: u64 = u32::MAX as u64;

/// In place of the job's number.
const NEIGHBOURS: u64 = u64::from_be_bytes(*b"\0\0PHOTON");

/// The identity that a rank gives on `route`. A neighbour's random address shows the job well enough.
/// Anybody can take that address once the neighbour has ended, and must not learn the job's number so.
pub fn identity_on(route: Route, own: u64) -> u64 {
    if route == Route::SharedMemory { identity(NEIGHBOURS, own as u16 as usize) } else { own }
}

/// Replaces the identity in a packet.
pub fn sign(packet: &mut [u8], identity: u64) {
    packet[..8].copy_from_slice(&identity.to_ne_bytes());
}

/// Whom a datagram is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressee {
    /// One rank.
    Rank(usize),
    /// The members of a group.
    Group(MulticastAddress),
}

/// All that a packet says beside the program's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    /// The sender's job and rank.
    pub identity: u64,
    /// The index of its endpoint.
    pub endpoint: usize,
    /// Whom it is for.
    pub to: Addressee,
}

impl Head {
    /// Appends the packet of `bytes`, which are fewer than 64 KiB.
    pub fn write(self, bytes: Span<'_>, packet: &mut Vec<u8>) {
        let to = if let Addressee::Rank(rank) = self.to { rank as u64 } else { TO_GROUP };
        let words = [self.identity, to << 32 | (self.endpoint as u64) << 16 | bytes.len as u64];
        packet.reserve(HEAD + bytes.len);
        packet.extend_from_slice(bytemuck::bytes_of(&words));
        if let Addressee::Group(group) = self.to {
            packet.extend(group.to_bytes());
        }
        // SAFETY: that room is reserved, and is filled before it counts.
        unsafe {
            bytes.copy_to(packet.as_mut_ptr().add(packet.len()));
            packet.set_len(packet.len() + bytes.len);
        }
    }

    /// The head and the bytes of the first packet, and what follows it. One that was cut short is none.
    pub fn parse(packets: &[u8]) -> Option<(Self, &[u8], &[u8])> {
        let (words, rest) = packets.split_first_chunk::<16>()?;
        let [identity, word]: [u64; 2] = bytemuck::pod_read_unaligned(words);
        let (to, rest) = match word >> 32 {
            TO_GROUP => {
                let (group, rest) = rest.split_first_chunk()?;
                (Addressee::Group(MulticastAddress::from_bytes(*group)), rest)
            }
            rank => (Addressee::Rank(rank as usize), rest),
        };
        let (bytes, rest) = rest.split_at_checked(word as u16 as usize)?;
        Some((Self { identity, endpoint: (word >> 16) as u16 as usize, to }, bytes, rest))
    }
}
