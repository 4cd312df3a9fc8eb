//! Registered memory for what a device cannot reach in place: plain slices, reads at an alignment
//! that it refuses, and atomics' results.

use crate::Result;
use crate::backend::{Access, LocalPlace, share};
use crate::engine::env::Env;
use crate::memory::Memory;

pub const SLOT_BYTES: usize = 16 << 10;
const SLOTS: u8 = 64;

/// A pool of slots, made on first use.
#[derive(Default)]
pub struct Staging {
    memory: Option<Memory>,
    free: Vec<u8>,
}

/// A slot that is in use, until it is [given back](Staging::give).
#[derive(Clone, Copy)]
pub struct Staged {
    slot: u8,
    pub place: LocalPlace,
}

impl Staging {
    /// A slot for a peer that has `held` already, unless that is its share.
    pub fn take(&mut self, held: usize, env: &Env) -> Result<Option<Staged>> {
        let slots = usize::from(SLOTS);
        let memory = match &mut self.memory {
            Some(memory) => memory,
            none => {
                let memory =
                    env.registrar.allocate(&*env.host, slots * SLOT_BYTES, Access::Local)?;
                self.free.extend(0..SLOTS);
                none.insert(memory)
            }
        };
        let admitted = share::admits(slots, slots - self.free.len(), held);
        Ok(self.free.pop_if(|_| admitted).map(|slot| {
            let address = memory.start().as_ptr().wrapping_add(usize::from(slot) * SLOT_BYTES);
            Staged { slot, place: memory.local(env.index, address) }
        }))
    }

    pub fn give(&mut self, staged: Staged) {
        self.free.push(staged.slot);
    }
}
