//! Registered memory, and the copies into and out of it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64, fence};

use photon_core::backend::{Access, DeviceKey, RemotePlace};

/// A key is one word, as a card's is: its kind, a port, and from bit 0 on the area's id.
const LOCAL: u64 = 0x10ca_0000_0000_0000;
const REMOTE: u64 = 0xfa20_0000_0000_0000;
const ID_BITS: u32 = 32;

fn id_of(key: DeviceKey) -> u64 {
    key[0] % (1 << ID_BITS)
}

/// One registration. Its id is never reused.
#[derive(Clone, Copy)]
pub(super) struct Area {
    pub id: u64,
    pub rank: usize,
    pub start: usize,
    pub len: usize,
    pub access: Access,
}

impl Area {
    pub fn local(&self, port: usize) -> DeviceKey {
        [LOCAL | (port as u64) << ID_BITS | self.id, 0]
    }

    /// The address keeps the memory's alignment, but is neither virtual nor an offset from 0.
    pub fn remote(&self, port: usize) -> RemotePlace {
        let address = (0xd << 60) + (self.start % 4096) as u64;
        RemotePlace { address, key: [REMOTE | (port as u64) << ID_BITS | self.id, 0] }
    }

    fn holds(&self, offset: u64, len: usize) -> bool {
        offset.checked_add(len as u64).is_some_and(|end| end <= self.len as u64)
    }
}

/// Why a remote place cannot be reached.
pub(super) enum Denied {
    /// Its registration is gone, which a correct protocol can run into.
    Released,
    /// A correct protocol would not have asked.
    Breach(&'static str),
}

#[derive(Default)]
pub(super) struct Areas {
    live: BTreeMap<u64, Area>,
    last: u64,
}

impl Areas {
    pub fn insert(&mut self, rank: usize, start: usize, len: usize, access: Access) -> Area {
        self.last += 1;
        let area = Area { id: self.last, rank, start, len, access };
        self.live.insert(area.id, area);
        area
    }

    pub fn remove(&mut self, id: u64) {
        self.live.remove(&id);
    }

    /// Whether `key` lets this port use `len` bytes at `address`.
    pub fn covers(&self, port: (usize, usize), key: DeviceKey, address: usize, len: usize) -> bool {
        self.live.get(&id_of(key)).is_some_and(|area| {
            let offset = address.wrapping_sub(area.start) as u64;
            area.rank == port.0 && area.local(port.1) == key && area.holds(offset, len)
        })
    }

    /// The virtual address of `len` bytes at `place`, as reached through the target's `port`.
    pub fn resolve(
        &self,
        port: (usize, usize),
        place: RemotePlace,
        len: usize,
    ) -> Result<usize, Denied> {
        let area = self.live.get(&id_of(place.key)).ok_or(Denied::Released)?;
        let first = area.remote(port.1);
        let offset = place.address.wrapping_sub(first.address);
        if area.rank != port.0 || first.key != place.key {
            Err(Denied::Breach("a remote key is not one of that rank and port"))
        } else if area.access == Access::Local {
            Err(Denied::Breach("a remote key names memory that is registered for local access"))
        } else if !area.holds(offset, len) {
            Err(Denied::Breach("a transfer leaves the remote registration"))
        } else {
            Ok(area.start + offset as usize)
        }
    }
}

/// Copies as a device does: after all that came before, and tearing no word that is aligned on
/// both sides.
///
/// # Safety
/// Both ranges are valid.
pub(super) unsafe fn copy(from: usize, to: usize, len: usize) {
    fence(SeqCst);
    // SAFETY: every access is inside the caller's ranges, and aligned to its own size.
    unsafe {
        if len > 256 {
            std::ptr::copy(from as *const u8, to as *mut u8, len);
        } else {
            let mut done = 0;
            while done < len {
                let (from, to) = (from + done, to + done);
                if to.is_multiple_of(8) && len - done >= 8 {
                    let word = (from as *const u64).read_unaligned();
                    AtomicU64::from_ptr(to as *mut u64).store(word, Relaxed);
                    done += 8;
                } else {
                    AtomicU8::from_ptr(to as *mut u8).store(*(from as *const u8), Relaxed);
                    done += 1;
                }
            }
        }
    }
    fence(SeqCst);
}

/// The bytes at `from`, as they are now.
///
/// # Safety
/// The range is valid.
pub(super) unsafe fn snapshot(from: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    // SAFETY: the caller vouches for the source, and `bytes` is as long.
    unsafe { copy(from, bytes.as_mut_ptr() as usize, len) };
    bytes
}
