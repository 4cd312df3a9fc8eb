//! The bounded cache of rkeys: what peers' keys stand for.

use std::collections::{HashMap, VecDeque};
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Weak};

use super::errors::outside;
use crate::backend::RemotePlace;
use crate::host::Pages;
use crate::layout::PAGE;
use crate::regions::{Entry, Table, is_read_only};
use crate::ring::CELL;
use crate::wire::{MAX_PAYLOAD, ledger};
use crate::{RemoteAddress, Result};

const KNOWN: usize = 16 << 10;
const RECENT: usize = 256;
/// A sweep looks at every entry, so it waits until this many bytes for each have been mapped since the last.
const BYTES_PER_LOOK: usize = 4096;
/// A put to mapped memory is eager only while its record is sure to lie in two cache lines.
const EAGER_IF_MAPPED: usize = 3 * CELL - 8 - ledger::SHORT_HEAD;

/// A peer's region. All that a post on shared memory needs is in its first cache line.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Rkey {
    key: [u64; 2],
    peer: usize,
    address: u64,
    len: u64,
    /// The region in this process.
    mapped: Option<NonNull<u8>>,
    /// The handle in a neighbour's table, a copy that a recall clears, or null.
    live: *const AtomicU64,
    eager_limit: usize,
    device: RemotePlace,
}

impl Rkey {
    /// Matches nothing, since there is no such rank.
    const NONE: Self = Self {
        key: [0; 2],
        peer: crate::MAX_RANKS,
        address: u64::MAX,
        len: 0,
        mapped: None,
        live: ptr::null(),
        eager_limit: MAX_PAYLOAD,
        device: RemotePlace { address: 0, key: [0; 2] },
    };

    pub fn handle(&self) -> u64 {
        self.key[0]
    }

    /// The longest put with a remote id that travels in its record.
    pub fn eager_limit(&self) -> usize {
        self.eager_limit
    }

    /// Where `offset` is in this process, if the region is mapped.
    pub fn mapped(&self, offset: u64) -> Option<*mut u8> {
        self.mapped.map(|start| start.as_ptr().wrapping_add(offset as usize))
    }

    /// The region's first byte in this process and its length, if it is mapped.
    pub fn mapping(&self) -> Option<(NonNull<u8>, usize)> {
        Some((self.mapped?, self.len as usize))
    }

    /// Where it is in the owner's process.
    pub fn address(&self, offset: u64) -> u64 {
        self.address.wrapping_add(offset)
    }

    /// Where it is for the device.
    pub fn device(&self, offset: u64) -> RemotePlace {
        self.device.offset(offset)
    }

    /// Whether only its owner's CPU can read it, since it is read-only memory that the device has not taken.
    pub fn is_served(&self) -> bool {
        is_read_only(self.handle()) && self.device == RemotePlace::default()
    }

    /// False if the region is known to have been released.
    pub fn is_live(&self) -> bool {
        // SAFETY: an rkey is reached only through a `Mapped`, or a cache that holds it.
        unsafe { self.live.as_ref() }.is_none_or(|handle| handle.load(Acquire) == self.key[0])
    }

    /// The offset of `place` in the region, if `len` bytes there are inside it.
    #[inline(always)]
    fn offset(&self, place: &RemoteAddress, len: usize) -> Option<u64> {
        // A place before the region wraps round to an offset beyond it.
        let offset = place.address().wrapping_sub(self.address);
        (place.has_room(len) && offset.saturating_add(len as u64) <= self.len).then_some(offset)
    }

    /// The same, with the reason for a refusal.
    pub fn locate(&self, place: &RemoteAddress, len: usize) -> Result<u64> {
        self.offset(place, len).ok_or_else(|| {
            outside(self.peer, place.address().wrapping_sub(self.address) as i64, len, self.len)
        })
    }
}

/// An rkey, with the mappings that it points into.
pub struct Mapped {
    rkey: Rkey,
    _mappings: [Option<Arc<dyn Pages>>; 2],
    /// That copy, if its owner will recall it.
    handle: Option<Arc<AtomicU64>>,
}

// SAFETY: only an atomic of it changes, and its pointers lead to what it owns.
unsafe impl Send for Mapped {}
// SAFETY: as above.
unsafe impl Sync for Mapped {}

impl Mapped {
    /// A region as its owner has described it over a network.
    pub fn described(peer: usize, key: [u64; 2], bounds: [u64; 2], device: RemotePlace) -> Self {
        let [address, len] = bounds;
        let rkey = Rkey { key, peer, address, len, device, ..Rkey::NONE };
        Self { rkey, _mappings: [None, None], handle: None }
    }

    /// A region that was found in a neighbour's `table`, with its `pages` if it can be mapped.
    pub fn found(
        (peer, key): (usize, [u64; 2]),
        Entry { address, len, .. }: Entry,
        table: Arc<dyn Pages>,
        pages: Option<Arc<dyn Pages>>,
    ) -> Self {
        let live = &raw const Table::of(&*table).slot(key[0]).handle;
        let mapped = pages.as_ref().map(|pages| pages.start());
        let eager_limit = if mapped.is_some() { EAGER_IF_MAPPED } else { MAX_PAYLOAD };
        let rkey = Rkey { key, peer, address, len, mapped, live, eager_limit, ..Rkey::NONE };
        Self { rkey, _mappings: [Some(table), pages], handle: None }
    }

    /// Has the operations that hold it issue nothing more, if it can be recalled.
    fn revoke(&self) {
        self.handle.iter().for_each(|handle| handle.store(0, Relaxed));
    }
}

impl Deref for Mapped {
    type Target = Rkey;

    fn deref(&self) -> &Rkey {
        &self.rkey
    }
}

/// Two levels: a map that forgets its oldest entry, and copies of recent entries by hash.
/// Invariant: whatever is in `recent` is in `known`, and may be written. So no fast path has to ask.
pub struct RkeyCache {
    recent: Box<[Rkey; RECENT]>,
    known: HashMap<[u64; 2], Arc<Mapped>>,
    ages: VecDeque<[u64; 2]>,
    /// Forgotten entries that can be recalled, and that open operations may still hold.
    evicted: Vec<Weak<Mapped>>,
    /// Whether any entry may have a mapping, and the bytes that were mapped since the last sweep.
    has_mappings: bool,
    unswept: usize,
}

impl Default for RkeyCache {
    fn default() -> Self {
        // Not by way of the stack, which may be small.
        let recent = vec![Rkey::NONE; RECENT].into_boxed_slice().try_into();
        let recent = recent.unwrap_or_else(|_| unreachable!("the length is RECENT"));
        Self {
            recent,
            known: HashMap::new(),
            ages: VecDeque::new(),
            evicted: Vec::new(),
            has_mappings: false,
            unswept: 0,
        }
    }
}

fn bucket([handle, identity]: [u64; 2]) -> usize {
    handle.wrapping_add(identity.wrapping_mul(9)) as usize % RECENT
}

impl RkeyCache {
    /// The region and the offset in it, if it was used lately, is live, and has room for `len`.
    #[inline(always)]
    pub fn hit(&self, peer: usize, place: &RemoteAddress, len: usize) -> Option<(&Rkey, u64)> {
        let key = place.key();
        let rkey = &self.recent[bucket(key)];
        let same = rkey.key[0] == key[0] && rkey.key[1] == key[1] && rkey.peer == peer;
        if !same || !rkey.is_live() {
            return None;
        }
        Some((rkey, rkey.offset(place, len)?))
    }

    /// The same for bytes that are only read.
    #[inline(always)]
    pub fn hit_to_read(
        &self,
        peer: usize,
        place: &RemoteAddress,
        len: usize,
    ) -> Option<(&Rkey, u64)> {
        self.hit(peer, place, len).or_else(|| self.read_only(peer, place, len))
    }

    #[inline(never)]
    fn read_only(&self, peer: usize, place: &RemoteAddress, len: usize) -> Option<(&Rkey, u64)> {
        is_read_only(place.key()[0]).then_some(())?;
        let known = self.known.get(&place.key()).filter(|it| it.peer == peer && it.is_live())?;
        Some((known, known.offset(place, len)?))
    }

    fn promote(&mut self, rkey: &Rkey) {
        if !is_read_only(rkey.handle()) {
            self.recent[bucket(rkey.key)] = *rkey;
        }
    }

    pub fn get(&mut self, key: [u64; 2]) -> Option<Arc<Mapped>> {
        self.known.get(&key).cloned().inspect(|known| self.promote(known))
    }

    pub fn insert(&mut self, rkey: Mapped) -> Arc<Mapped> {
        let (key, known) = (rkey.key, Arc::new(rkey));
        if self.known.insert(key, known.clone()).is_none() {
            self.ages.push_back(key);
        }
        self.promote(&known);
        self.has_mappings |= known.mapped.is_some();
        if self.ages.len() > KNOWN
            && let Some(oldest) = self.ages.pop_front()
        {
            self.recent[bucket(oldest)] = Rkey::NONE;
            if let Some(oldest) = self.known.remove(&oldest).filter(|it| it.handle.is_some()) {
                self.evicted.retain(|evicted| evicted.strong_count() > 0);
                self.evicted.push(Arc::downgrade(&oldest));
            }
        }
        known
    }

    /// The same for a region whose owner will recall it. All operations on it share one entry.
    pub fn insert_recallable(&mut self, mut rkey: Mapped) {
        if !self.known.contains_key(&rkey.key) {
            let handle = Arc::new(AtomicU64::new(rkey.key[0]));
            (rkey.rkey.live, rkey.handle) = (Arc::as_ptr(&handle), Some(handle));
            self.insert(rkey);
        }
    }

    /// Forgets a region that its owner no longer knows.
    pub fn remove(&mut self, key: [u64; 2]) {
        let evicted = self.evicted.iter().filter_map(Weak::upgrade);
        evicted.filter(|it| it.key == key).for_each(|it| it.revoke());
        if let Some(known) = self.known.remove(&key) {
            known.revoke();
            self.recent[bucket(key)] = Rkey::NONE;
            self.ages.retain(|&other| other != key);
        }
    }

    /// Comes before `len` more bytes are mapped, so that those of released regions do not pile up.
    pub fn make_room(&mut self, len: usize) {
        self.unswept = self.unswept.saturating_add(len.max(PAGE));
        if self.unswept >= self.known.len() * BYTES_PER_LOOK {
            self.sweep();
        }
    }

    /// Unmaps the regions that have been released, and says whether any mapping is left.
    pub fn sweep(&mut self) -> bool {
        self.unswept = 0;
        if std::mem::take(&mut self.has_mappings) {
            self.known.retain(|&key, known| {
                let is_live = known.is_live();
                if !is_live {
                    self.recent[bucket(key)] = Rkey::NONE;
                }
                self.has_mappings |= is_live && known.mapped.is_some();
                is_live
            });
            if self.known.len() < self.ages.len() {
                self.ages.retain(|key| self.known.contains_key(key));
            }
        }
        self.has_mappings
    }

    /// Forgets the regions of `peer`, or of all, and so unmaps them.
    pub fn forget(&mut self, peer: Option<usize>) {
        self.recent.fill(Rkey::NONE);
        let forgotten =
            self.known.extract_if(|_, known| peer.is_none_or(|peer| peer == known.peer));
        self.evicted.retain(|evicted| evicted.strong_count() > 0);
        for (_, known) in forgotten {
            if known.handle.is_some() && Arc::strong_count(&known) > 1 {
                self.evicted.push(Arc::downgrade(&known));
            }
        }
        self.ages.retain(|key| self.known.contains_key(key));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recall_reaches_an_operation_whose_rkey_was_asked_for_twice_evicted_or_forgotten() {
        let described = |handle| Mapped::described(1, [handle, 1], [0, 8], RemotePlace::default());
        for (others, finalizes) in [(0, false), (KNOWN as u64, false), (0, true)] {
            let mut cache = RkeyCache::default();
            cache.insert_recallable(described(1));
            let held = cache.get([1, 1]).unwrap();
            (1..=1 + others).for_each(|handle| cache.insert_recallable(described(handle)));
            assert_eq!((held.is_live(), cache.get([1, 1]).is_some()), (true, others == 0));
            if finalizes {
                cache.forget(None);
            }
            assert!(held.is_live());
            cache.remove([1, 1]);
            assert!(!held.is_live() && cache.get([1, 1]).is_none());
        }
    }
}
