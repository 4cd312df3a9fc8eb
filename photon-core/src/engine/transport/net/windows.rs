//! Bounce rings over a network. An endpoint has a few *windows*, which it grants to the first peers that
//! have much to send, and as many mirrors of its peers' windows. A peer that has none sends its bytes
//! inside control records, and one that has stopped using its window gives it back.

use super::slabs::{Piece, Slabs};
use crate::backend::Access;
use crate::engine::env::Env;

pub const WINDOW_BYTES: usize = 512 << 10;
const WINDOWS: usize = 12;

/// Windows or mirrors, which are made on first use.
pub struct Windows {
    slabs: Slabs,
    free: Vec<Piece>,
    in_use: usize,
}

impl Windows {
    pub fn new(access: Access) -> Self {
        Self { slabs: Slabs::new(WINDOW_BYTES, access, [1, WINDOWS]), free: Vec::new(), in_use: 0 }
    }

    pub fn take(&mut self, env: &Env) -> Option<Piece> {
        (self.in_use < WINDOWS)
            .then(|| self.free.pop().or_else(|| self.slabs.cut(env).ok()))?
            .inspect(|_| self.in_use += 1)
    }

    /// Takes one back, or with `None` writes off one that the device may still be using.
    pub fn give(&mut self, window: Option<Piece>) {
        self.free.extend(window);
        self.in_use -= 1;
    }
}
