//! Bounce rings over a network. An endpoint has a few *windows*, which it grants to the first peers that
//! have much to send, and as many mirrors of its peers' windows. A peer that has none sends its bytes
//! inside control records, and one that has stopped using its window gives it back.

use crate::backend::Access;
use crate::engine::env::Env;
use crate::memory::Memory;

pub const WINDOW_BYTES: usize = 512 << 10;
const WINDOWS: usize = 12;

/// Windows or mirrors, which are made on first use.
#[derive(Default)]
pub struct Windows {
    free: Vec<Memory>,
    in_use: usize,
}

impl Windows {
    pub fn take(&mut self, access: Access, env: &Env) -> Option<Memory> {
        let make = || env.registrar.allocate(&*env.host, WINDOW_BYTES, access).ok();
        (self.in_use < WINDOWS)
            .then(|| self.free.pop().or_else(make))?
            .inspect(|_| self.in_use += 1)
    }

    /// Takes one back, or with `None` writes off one that the device may still be using.
    pub fn give(&mut self, window: Option<Memory>) {
        self.free.extend(window);
        self.in_use -= 1;
    }
}
