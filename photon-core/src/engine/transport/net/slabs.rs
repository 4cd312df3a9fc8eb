//! Registered memory that comes in pieces of one size, such as one for each peer.
//!
//! A card has room for few registrations, so pieces are cut from *slabs*. Each slab is as large as all
//! before it: fewer pieces are spare than are in use, and 65,536 ring areas take 15 slabs. No piece
//! is cut twice, so a lost peer's late write reaches only what was its own.

use std::ptr::NonNull;
use std::sync::Arc;

use crate::Result;
use crate::backend::{Access, LocalPlace, RemotePlace};
use crate::engine::env::Env;
use crate::memory::Memory;

/// A part of a slab, which starts zeroed.
pub struct Piece {
    slab: Arc<Memory>,
    offset: usize,
    len: usize,
}

impl Piece {
    pub fn start(&self) -> NonNull<u8> {
        // SAFETY: the piece is inside the slab.
        unsafe { self.slab.start().add(self.offset) }
    }

    pub fn size(&self) -> usize {
        self.len
    }

    /// `address`, which is inside it, as port `port` names it.
    pub fn local(&self, port: usize, address: *mut u8) -> LocalPlace {
        self.slab.local(port, address)
    }

    /// The first byte, as peers of port `port` name it.
    pub fn remote(&self, port: usize) -> RemotePlace {
        self.slab.remote(port).offset(self.offset as u64)
    }
}

pub struct Slabs {
    /// All of them, since they stay registered for as long as the port is open.
    slabs: Vec<Arc<Memory>>,
    piece_bytes: usize,
    access: Access,
    /// The pieces of the first slab, and the most that are likely to be wanted in all.
    first: usize,
    most: usize,
    /// The pieces that have been cut, and those that are left in the last slab.
    cut: usize,
    left: usize,
}

impl Slabs {
    pub fn new(piece_bytes: usize, access: Access, [first, most]: [usize; 2]) -> Self {
        Self { slabs: Vec::new(), piece_bytes, access, first, most, cut: 0, left: 0 }
    }

    /// Makes sure that the next [`cut`](Self::cut) succeeds.
    pub fn reserve(&mut self, env: &Env) -> Result<()> {
        let wanted = self.most.saturating_sub(self.cut).max(1);
        let mut count = self.cut.max(self.first).min(wanted);
        while self.left == 0 {
            match env.registrar.allocate(&*env.host, count * self.piece_bytes, self.access) {
                Ok(slab) => {
                    self.slabs.push(Arc::new(slab));
                    self.left = count;
                }
                // A limit on pinned memory must not strike for the sake of spare pieces.
                Err(_) if count > 1 => count /= 2,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub fn cut(&mut self, env: &Env) -> Result<Piece> {
        self.reserve(env)?;
        let (slab, len) = (self.slabs[self.slabs.len() - 1].clone(), self.piece_bytes);
        let offset = slab.size() - self.left * len;
        (self.cut, self.left) = (self.cut + 1, self.left - 1);
        Ok(Piece { slab, offset, len })
    }
}
