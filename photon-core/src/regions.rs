//! The table of the regions that this rank exposes.
//!
//! A key is two words. The first is a *handle*: a slot of the table, above it a generation that
//! is never used twice, and a top bit for read-only memory. The second is the owner's *identity*: the job's number and the rank.
//! Neighbours map the table and read it directly; ranks on the network ask through the control
//! ring. Where a device's keys are fragile, those who have asked are noted, and a release recalls the
//! key from them.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crossbeam_utils::CachePadded;

use crate::exclusion::{Exclusion, Pass};
use crate::host::{Host, Pages, Scope};
use crate::memory::Memory;
use crate::sync::LightFence;
use crate::{MAX_REGIONS, RemoteRegion, Result, error};

/// A key's first word, modulo this, is a slot that no other live region has, and never 0.
pub const SLOTS: usize = MAX_REGIONS + 1;

const READ_ONLY: u64 = 1 << 63;

/// Whether the region of a handle may only be read.
#[inline(always)]
pub fn is_read_only(handle: u64) -> bool {
    handle & READ_ONLY != 0
}

/// The size of a table, with the rank's lock for accumulates behind its slots. Only the pages that
/// were used are ever touched.
pub const TABLE_BYTES: usize = SLOTS * size_of::<Slot>() + size_of::<Exclusion>();

#[repr(C)]
pub(crate) struct Slot {
    /// The handle of the region, or 0. It guards the other fields as a sequence lock does.
    pub handle: AtomicU64,
    address: AtomicU64,
    len: AtomicU64,
    arena_offset: AtomicU64,
}

/// A live region, as its slot describes it.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub address: u64,
    pub len: u64,
    /// Where it is in the owner's arena, if it is there.
    pub arena_offset: Option<u64>,
}

/// A mapping of some rank's table.
#[derive(Clone, Copy)]
pub(crate) struct Table(NonNull<Slot>);

impl Table {
    /// The table at the start of `pages`, which must outlive every use of it.
    pub fn of(pages: &dyn Pages) -> Self {
        Self(pages.start().cast())
    }

    #[inline(always)]
    pub fn slot(&self, handle: u64) -> &Slot {
        // SAFETY: the index is below `SLOTS`, and the mapping has `TABLE_BYTES`.
        unsafe { self.0.add(handle as usize % SLOTS).as_ref() }
    }

    pub fn exclusion(&self) -> &Exclusion {
        // SAFETY: it is atomics, which the mapping has room for, aligned.
        unsafe { self.0.add(SLOTS).cast().as_ref() }
    }

    /// The region that `handle` names, if it is live.
    pub fn find(&self, handle: u64) -> Option<Entry> {
        let slot = self.slot(handle);
        // Acquire: pairs with the Release in `expose`.
        let before = slot.handle.load(Acquire);
        let entry = Entry {
            address: slot.address.load(Relaxed),
            len: slot.len.load(Relaxed),
            arena_offset: Some(slot.arena_offset.load(Relaxed)).filter(|&offset| offset != 0),
        };
        // Pairs with the fence in `expose`: fields of a later region come with a changed handle.
        fence(Acquire);
        (before == handle && slot.handle.load(Relaxed) == handle).then_some(entry)
    }
}

/// An endpoint of this rank, and a rank that it has told a device's key.
type Holder = (usize, usize);

/// A released region whose key is being taken back. Each holder that has yet to answer has a reference to
/// it, and it keeps the device's key open.
pub struct Recall {
    handle: u64,
    _memory: Option<Arc<Memory>>,
    /// The endpoints that have work to do for it.
    pub endpoints: BTreeSet<usize>,
}

impl Recall {
    pub(crate) fn handle(&self) -> u64 {
        self.handle
    }
}

#[derive(Default)]
struct Slots {
    /// By slot, less one: slot 0 is never used, so that no key is all zero.
    memories: Vec<Weak<Memory>>,
    free: Vec<usize>,
    generation: u64,
    closed: bool,
    /// By handle.
    holders: BTreeMap<u64, BTreeSet<Holder>>,
    /// What their endpoints have yet to take up.
    recalls: Vec<(Holder, Arc<Recall>)>,
}

/// This rank's regions.
pub struct Regions {
    table: Table,
    _pages: Box<dyn Pages>,
    slots: Mutex<Slots>,
    /// By endpoint: the handle of the region that it is copying to or from, or 0.
    marks: Box<[CachePadded<AtomicU64>]>,
    identity: u64,
    host: Arc<dyn Host>,
}

// SAFETY: the table is atomics, in pages that this owns.
unsafe impl Send for Regions {}
// SAFETY: as above.
unsafe impl Sync for Regions {}

/// The second word of every key of `rank`.
pub fn identity(job: u64, rank: usize) -> u64 {
    job << 16 | rank as u64
}

impl Regions {
    /// An empty table in `pages`.
    ///
    /// # Safety
    /// The pages are [`TABLE_BYTES`] of zeros.
    pub unsafe fn new(
        pages: Box<dyn Pages>,
        identity: u64,
        endpoints: usize,
        host: Arc<dyn Host>,
    ) -> Self {
        let table = Table::of(&*pages);
        // No handle that leads to slot 0 is odd, so this keeps handle 0 from matching.
        table.slot(0).handle.store(1, Relaxed);
        let marks = (0..endpoints).map(|_| CachePadded::default()).collect();
        Self { table, _pages: pages, slots: Mutex::default(), marks, identity, host }
    }

    fn slots(&self) -> MutexGuard<'_, Slots> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Exposes `memory`.
    ///
    /// # Safety
    /// The region is [released](Self::release) before the memory is freed.
    pub unsafe fn expose(&self, memory: &Arc<Memory>) -> Result<RemoteRegion> {
        let mut slots = self.slots();
        if slots.closed {
            return Err(error!(Finalized, "cannot expose a region: this rank has finalized"));
        }
        let index = match slots.free.pop() {
            Some(index) => index,
            None if slots.memories.len() < MAX_REGIONS => {
                slots.memories.push(Weak::new());
                slots.memories.len()
            }
            None => return Err(error!(Exhausted, "a rank exposes at most {MAX_REGIONS} regions")),
        };
        slots.memories[index - 1] = Arc::downgrade(memory);
        slots.generation += 1;
        let rights = if memory.is_read_only() { READ_ONLY } else { 0 };
        let handle = rights | (slots.generation * SLOTS as u64 + index as u64);
        let (address, len) = (memory.start().as_ptr() as u64, memory.size() as u64);
        let slot = self.table.slot(handle);
        fence(Release);
        slot.address.store(address, Relaxed);
        slot.len.store(len, Relaxed);
        slot.arena_offset.store(memory.arena_offset().unwrap_or(0), Relaxed);
        slot.handle.store(handle, Release);
        Ok(RemoteRegion::from_parts(address, len, [handle, self.identity]))
    }

    /// Withdraws a region that [`expose`](Self::expose) gave, once. When this returns, no endpoint
    /// touches it for a peer. A device may, until the recall that it gives is the last reference.
    pub fn release(&self, region: &RemoteRegion) -> Option<Arc<Recall>> {
        let [handle, _] = region.key();
        self.table.slot(handle).handle.store(0, Relaxed);
        // Pairs with the light fence in `Accessor::open`: either that sees the slot empty, or this
        // sees the mark.
        self.host.heavy_fence(Scope::Process);
        while self.marks.iter().any(|mark| mark.load(Acquire) == handle) {
            self.host.yield_now();
        }
        let (mut slots, index) = (self.slots(), handle as usize % SLOTS);
        let memory = std::mem::take(&mut slots.memories[index - 1]);
        slots.free.push(index);
        let holders = slots.holders.remove(&handle)?;
        let endpoints = holders.iter().map(|&(endpoint, _)| endpoint).collect();
        let recall = Arc::new(Recall { handle, _memory: memory.upgrade(), endpoints });
        slots.recalls.extend(holders.into_iter().map(|holder| (holder, recall.clone())));
        Some(recall)
    }

    /// Whether every endpoint has taken `recall` up, which it does in its slow progress.
    pub fn has_begun(&self, recall: &Arc<Recall>) -> bool {
        !self.slots().recalls.iter().any(|(_, other)| Arc::ptr_eq(other, recall))
    }

    /// Withdraws every region at finalize, so that neighbours stop writing to them.
    pub fn close(&self) {
        let mut slots = self.slots();
        slots.closed = true;
        for index in 1..=slots.memories.len() {
            self.table.slot(index as u64).handle.store(0, Release);
        }
    }

    /// The memory of a live region.
    pub fn memory(&self, handle: u64) -> Option<Arc<Memory>> {
        self.lend(handle, None)
    }

    fn lend(&self, handle: u64, holder: Option<Holder>) -> Option<Arc<Memory>> {
        // A release empties the slot before it takes this lock, and so finds every holder.
        let mut slots = self.slots();
        self.table.find(handle)?;
        let memory = slots.memories.get((handle as usize % SLOTS).checked_sub(1)?)?.upgrade()?;
        if let Some(holder) = holder.filter(|_| memory.has_device()) {
            slots.holders.entry(handle).or_default().insert(holder);
        }
        Some(memory)
    }
}

/// One endpoint's way into this rank's regions, on behalf of peers.
pub(crate) struct Accessor {
    table: Table,
    mark: NonNull<AtomicU64>,
    fence: LightFence,
    /// For atomics on them.
    pub pass: Pass,
    regions: Arc<Regions>,
}

impl Accessor {
    pub fn new(regions: Arc<Regions>, endpoint: usize, fence: LightFence) -> Self {
        let mark = NonNull::from(&*regions.marks[endpoint]);
        let rank = usize::from(regions.identity as u16);
        let pass = regions.table.exclusion().join(rank, endpoint, fence.asymmetric);
        Self { table: regions.table, mark, fence, pass, regions }
    }

    /// Frees whatever a neighbour's endpoint that has gone was holding of the lock for accumulates.
    pub fn evict(&self, rank: usize, endpoint: usize) {
        self.table.exclusion().evict(rank, endpoint);
    }

    /// The memory of a live region, whose key on the device a release is to recall from `holder`.
    pub fn lend(&self, handle: u64, holder: Option<Holder>) -> Option<Arc<Memory>> {
        self.regions.lend(handle, holder)
    }

    /// The recalls that are new to `endpoint`, each with the rank to ask.
    pub fn take_recalls(&self, endpoint: usize) -> Vec<(usize, Arc<Recall>)> {
        let recalls = &mut self.regions.slots().recalls;
        let own = recalls.extract_if(.., |((of, _), _)| *of == endpoint);
        own.map(|((_, rank), recall)| (rank, recall)).collect()
    }

    /// Recalls nothing more through `endpoint`, whose port is closed.
    pub fn end_loans(&self, endpoint: usize) {
        self.regions.slots().holders.retain(|_, holders| {
            holders.retain(|&(of, _)| of != endpoint);
            !holders.is_empty()
        });
        self.take_recalls(endpoint);
    }

    /// Whether `handle` names a live region.
    #[inline(always)]
    pub fn is_live(&self, handle: u64) -> bool {
        self.table.slot(handle).handle.load(Acquire) == handle
    }

    /// Opens `len` bytes at `offset` of a region, if it is live and they are inside it. The region
    /// cannot be released meanwhile, so the accessor must not block or allocate.
    #[inline(always)]
    pub fn open(&self, handle: u64, offset: u64, len: usize) -> Option<Accessed<'_>> {
        // SAFETY: it points into `self.regions`.
        let mark = unsafe { self.mark.as_ref() };
        let mut accessed = Accessed { start: std::ptr::null_mut(), size: 0, mark };
        let slot = self.table.slot(handle);
        accessed.mark.store(handle, Relaxed);
        self.fence.run();
        let live = slot.handle.load(Acquire) == handle;
        accessed.size = slot.len.load(Relaxed);
        let inside = live && offset.checked_add(len as u64)? <= accessed.size;
        accessed.start = slot.address.load(Relaxed).wrapping_add(offset) as *mut u8;
        inside.then_some(accessed)
    }

    /// Runs `work` on the bytes that [`open`](Self::open) opens.
    #[inline(always)]
    pub fn with<T>(
        &self,
        handle: u64,
        offset: u64,
        len: usize,
        work: impl FnOnce(*mut u8) -> T,
    ) -> Option<T> {
        self.open(handle, offset, len).map(|accessed| work(accessed.start))
    }
}

/// Access to some bytes of a region, until it is dropped.
pub(crate) struct Accessed<'a> {
    pub start: *mut u8,
    /// That of the whole region.
    pub size: u64,
    mark: &'a AtomicU64,
}

impl Drop for Accessed<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: pairs with the Acquire in `release`, so the work is over before the memory goes.
        self.mark.store(0, Release);
    }
}
