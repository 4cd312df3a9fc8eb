//! The bounded cache of what peers' keys stand for.

use std::collections::{HashMap, VecDeque};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use crate::backend::RemotePlace;
use crate::host::Pages;
use crate::{Error, RemoteAddress, Result, error};

const KNOWN: usize = 16 << 10;
const RECENT: usize = 256;

/// What the fast path needs to know of a peer's region.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Target {
    pub key: [u64; 2],
    pub peer: usize,
    pub address: u64,
    pub len: u64,
    /// The region in this process, or null.
    pub mapped: *mut u8,
    /// The handle in a neighbour's table; null for a distant rank.
    pub live: *const AtomicU64,
    /// The longest put with a remote id that travels in its record.
    pub pack_limit: usize,
}

impl Target {
    /// Matches nothing, since there is no such rank.
    const NONE: Self = Self {
        key: [0; 2],
        peer: crate::MAX_RANKS,
        address: u64::MAX,
        len: 0,
        mapped: ptr::null_mut(),
        live: ptr::null(),
        pack_limit: 0,
    };

    /// The offset of `place` in the region, if `len` bytes there are inside it.
    #[inline(always)]
    pub fn offset(&self, place: &RemoteAddress, len: usize) -> Option<u64> {
        // A place before the region wraps round to an offset beyond it.
        let offset = place.address().wrapping_sub(self.address);
        (place.has_room(len) && offset.checked_add(len as u64)? <= self.len).then_some(offset)
    }

    /// False if the region is known to have been released.
    #[inline(always)]
    pub fn is_live(&self) -> bool {
        // SAFETY: the table stays mapped while the `Known` that this came from exists.
        unsafe { self.live.as_ref() }.is_none_or(|handle| handle.load(Acquire) == self.key[0])
    }

    /// As [`offset`](Self::offset), with the reason for a refusal.
    pub fn locate(&self, place: &RemoteAddress, len: usize) -> Result<u64> {
        self.offset(place, len).ok_or_else(|| {
            outside(self.peer, place.address().wrapping_sub(self.address) as i64, len, self.len)
        })
    }
}

#[cold]
pub fn outside(peer: usize, offset: impl std::fmt::Display, len: usize, size: u64) -> Error {
    error!(
        OutOfBounds,
        "{len} bytes at offset {offset} do not fit rank {peer}'s region of {size} bytes"
    )
    .with_peer(peer)
}

#[cold]
pub fn stale(peer: usize) -> Error {
    error!(InvalidKey, "the key names no region of rank {peer}: it was released, or never existed")
        .with_peer(peer)
}

/// A peer's region, with the mappings that its target points into.
pub struct Known {
    pub target: Target,
    pub device: RemotePlace,
    pub _mappings: [Option<Arc<dyn Pages>>; 2],
}

// SAFETY: it does not change, and its pointers lead into its own mappings.
unsafe impl Send for Known {}
// SAFETY: as above.
unsafe impl Sync for Known {}

/// Two levels: a map that forgets its oldest entry, and copies of recent entries by hash.
/// Invariant: whatever is in `recent` is in `known`.
pub struct KeyCache {
    recent: Box<[Target; RECENT]>,
    /// The device's name for each of those.
    places: Box<[RemotePlace]>,
    known: HashMap<[u64; 2], Arc<Known>>,
    ages: VecDeque<[u64; 2]>,
}

impl Default for KeyCache {
    fn default() -> Self {
        let recent = vec![Target::NONE; RECENT].into_boxed_slice().try_into();
        let recent = recent.unwrap_or_else(|_| unreachable!("the length is RECENT"));
        let places = vec![RemotePlace::default(); RECENT].into();
        Self { recent, places, known: HashMap::new(), ages: VecDeque::new() }
    }
}

#[inline(always)]
fn bucket([handle, identity]: [u64; 2]) -> usize {
    handle.wrapping_add(identity.wrapping_mul(9)) as usize % RECENT
}

impl KeyCache {
    /// The region and the offset in it, if it was used lately, is live, and has room for `len`.
    #[inline(always)]
    pub fn hit(&self, peer: usize, place: &RemoteAddress, len: usize) -> Option<(&Target, u64)> {
        let key = place.key();
        let target = &self.recent[bucket(key)];
        let same = target.key[0] == key[0] && target.key[1] == key[1] && target.peer == peer;
        if !same || !target.is_live() {
            return None;
        }
        Some((target, target.offset(place, len)?))
    }

    /// The same place as the device addresses it.
    #[inline(always)]
    pub fn hit_device(
        &self,
        peer: usize,
        place: &RemoteAddress,
        len: usize,
    ) -> Option<RemotePlace> {
        let ((_, offset), start) = (self.hit(peer, place, len)?, self.places[bucket(place.key())]);
        Some(RemotePlace { address: start.address.wrapping_add(offset), ..start })
    }

    pub fn get(&mut self, key: [u64; 2]) -> Option<Arc<Known>> {
        let known = self.known.get(&key)?;
        (self.recent[bucket(key)], self.places[bucket(key)]) = (known.target, known.device);
        Some(known.clone())
    }

    pub fn insert(&mut self, known: Known) -> Arc<Known> {
        let (key, known) = (known.target.key, Arc::new(known));
        if self.known.insert(key, known.clone()).is_none() {
            self.ages.push_back(key);
        }
        (self.recent[bucket(key)], self.places[bucket(key)]) = (known.target, known.device);
        if self.ages.len() > KNOWN
            && let Some(oldest) = self.ages.pop_front()
        {
            self.recent[bucket(oldest)] = Target::NONE;
            self.known.remove(&oldest);
        }
        known
    }

    /// Forgets the regions that `unwanted` picks, and so unmaps them.
    pub fn forget(&mut self, unwanted: impl Fn(&Target) -> bool) {
        self.recent.fill(Target::NONE);
        self.known.retain(|_, known| !unwanted(&known.target));
        self.ages.retain(|key| self.known.contains_key(key));
    }
}
