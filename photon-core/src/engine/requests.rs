//! Requests on the outbound control ring: their room, their numbers and their ends.

use super::Context;
use super::link::Medium;
use super::op::{Piece, PieceKind};
use super::peer::Peer;
use super::transfer::Stop;
use crate::Result;
use crate::ring::cells;

/// How many requests may await one peer's replies. It bounds what the peer has to queue.
pub const MAX_REQUESTS: usize = 64;

impl Peer {
    /// Succeeds if the control ring has room for a body of `len` bytes.
    pub fn control_room(&mut self, len: usize) -> Result<(), Stop> {
        if self.has_control_room(len) { Ok(()) } else { Err(Stop::Blocked) }
    }

    pub fn has_control_room(&mut self, len: usize) -> bool {
        let fits = |peer: &Self| cells(len) <= peer.link.rings.control_out.room();
        let room = fits(self) || (self.collect_credit() && fits(self));
        self.starved |= !room;
        room
    }

    pub fn bounce_room(&mut self, wanted: usize) -> Option<(*mut u8, usize)> {
        let room = self.link.near()?.bounce_room(wanted).or_else(|| {
            self.collect_credit();
            self.link.near()?.bounce_room(wanted)
        });
        self.starved |= room.is_none();
        room
    }

    /// Lets a neighbour start on a piece while the next one is copied.
    pub fn push_near(&mut self, cx: &mut Context) {
        if let Medium::Near(near) = &self.link.medium {
            near.announce(self.link.peer, cx);
        }
    }

    pub fn add_request(&mut self, op: usize, kind: PieceKind) -> Result<u32, Stop> {
        if self.requests == MAX_REQUESTS {
            return Err(Stop::Blocked);
        }
        self.requests += 1;
        self.ops[op].pending += 1;
        Ok(self.pieces.insert(Piece { op, kind }) as u32)
    }

    pub fn request<const N: usize>(
        &mut self,
        op: usize,
        piece: PieceKind,
        kind: u8,
        body: [u64; N],
    ) -> Result<(), Stop> {
        self.control_room(N * 8)?;
        let number = self.add_request(op, piece)?;
        self.link.rings.control_out.slot().set(body);
        self.link.rings.control_out.publish(kind, N * 8, number);
        Ok(())
    }

    /// Ends a request, with the value of its reply.
    pub fn end_request(&mut self, index: usize, result: Result<u64>, cx: &mut Context) {
        let Piece { op: id, kind } = self.pieces.remove(index);
        self.requests -= 1;
        if let PieceKind::Lone(lone) = kind {
            return self.end_lone(lone, result, cx);
        }
        let op = &mut self.ops[id];
        op.pending -= 1;
        match (result, kind) {
            (Err(error), _) => op.fail(error),
            (Ok(old), PieceKind::Atomic) => op.take_value(old),
            (Ok(_), PieceKind::Flush { covers }) => self.flushed = self.flushed.max(covers),
            _ => {}
        }
        self.settle(id, cx);
    }
}
