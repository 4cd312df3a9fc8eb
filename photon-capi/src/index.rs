//! Finds the region around a range, without a lock and without writing anything.
//!
//! A region's *level* is the number of bits of its length. It is filed in a hash table under its
//! level and its start shifted by that level, so on each level in use only two cells can hold a
//! region around a given address. Records are never freed, only reused: a reader may stray into
//! another chain, and then sees that the count of removals has changed.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use api::Result;
use api::internal::c::{SLOTS, error};

use crate::heap;

const CHAIN_BITS: u32 = 16;

// Every store of a record or a chain is a Release, and pairs with the Acquire loads of `search`.
struct Record {
    /// What C is given a pointer to.
    key: [AtomicU64; 2],
    start: AtomicU64,
    /// 0 while no region is here. Only an empty range at address 0 fits that.
    end: AtomicU64,
    /// The next slot of the chain, or 0.
    next: AtomicU32,
}

/// One thread at a time changes it.
#[repr(C)]
pub struct Index {
    /// A bit for each level that has a region.
    levels: AtomicU64,
    removals: AtomicU64,
    /// The regions of each level.
    counts: [AtomicU32; 64],
    chains: [AtomicU32; 1 << CHAIN_BITS],
    records: [Record; SLOTS],
}

#[inline(always)]
fn level(len: u64) -> u32 {
    (u64::BITS - len.leading_zeros()).min(63)
}

impl Record {
    #[inline(always)]
    fn holds(&self, address: u64, len: u64) -> bool {
        let room = self.end.load(Acquire).checked_sub(address);
        room.is_some_and(|room| len <= room) && self.start.load(Acquire) <= address
    }
}

/// A region that was live during the look-up.
#[derive(Clone, Copy)]
pub struct Found {
    pub key: [u64; 2],
    /// Where the key stays until the region is released. It can be read even after that.
    pub pointer: *const [AtomicU64; 2],
}

impl Index {
    /// An empty one. It is never freed, and only the pages that are used ever take memory.
    pub fn new() -> Result<&'static Self> {
        // SAFETY: zeros are atomics, and pages are aligned.
        unsafe { heap::map(size_of::<Self>()).cast::<Self>().as_ref() }.ok_or_else(|| {
            error!(Exhausted, "there is no memory for the table of keys. Look at `ulimit -v`")
        })
    }

    #[inline(always)]
    fn record(&self, handle: u64) -> &Record {
        &self.records[handle as usize % SLOTS]
    }

    #[inline(always)]
    fn chain(&self, level: u32, cell: u64) -> &AtomicU32 {
        let hash = cell.wrapping_add(u64::from(level) << 40).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        &self.chains[(hash >> (u64::BITS - CHAIN_BITS)) as usize]
    }

    /// Whether the region in the slot of `key` is around the range.
    #[inline(always)]
    pub fn holds(&self, key: [u64; 2], address: usize, len: u64) -> bool {
        self.record(key[0]).holds(address as u64, len)
    }

    /// A region around the range; of several, one of the lowest level.
    #[inline(never)]
    pub fn find(&self, address: usize, len: u64) -> Option<Found> {
        (address != 0).then_some(())?;
        loop {
            let removals = self.removals.load(Acquire);
            let found = self.search(address as u64, len, |_| true);
            if found.is_some() || removals == self.removals.load(Acquire) {
                return found;
            }
        }
    }

    /// The same, among those whose handle `counts`. It may miss one while another thread removes any.
    #[inline(always)]
    pub fn search(&self, address: u64, len: u64, counts: impl Fn(u64) -> bool) -> Option<Found> {
        let mut levels = self.levels.load(Acquire) & (u64::MAX << level(len));
        while levels != 0 {
            let level = levels.trailing_zeros();
            levels &= levels - 1;
            for cell in [address >> level, (address >> level).wrapping_sub(1)] {
                let mut slot = self.chain(level, cell).load(Acquire);
                while slot != 0 {
                    let record = self.record(slot.into());
                    let key = [record.key[0].load(Acquire), record.key[1].load(Acquire)];
                    // A later region in the slot stores its key before its bounds.
                    if record.holds(address, len)
                        && record.key[0].load(Acquire) == key[0]
                        && counts(key[0])
                    {
                        return Some(Found { key, pointer: &record.key });
                    }
                    slot = record.next.load(Acquire);
                }
            }
        }
        None
    }

    pub fn insert(&self, key: [u64; 2], start: u64, len: u64) {
        let (record, level) = (self.record(key[0]), level(len));
        let chain = self.chain(level, start >> level);
        record.key[1].store(key[1], Release);
        record.key[0].store(key[0], Release);
        record.start.store(start, Release);
        record.end.store(start + len, Release);
        record.next.store(chain.load(Relaxed), Release);
        chain.store((key[0] as usize % SLOTS) as u32, Release);
        self.counts[level as usize].fetch_add(1, Relaxed);
        self.levels.store(self.levels.load(Relaxed) | 1 << level, Release);
    }

    /// Takes out a region that was inserted.
    pub fn remove(&self, handle: u64) {
        let gone = self.record(handle);
        let start = gone.start.load(Relaxed);
        let level = level(gone.end.load(Relaxed) - start);
        gone.end.store(0, Release);
        let mut link = self.chain(level, start >> level);
        while link.load(Relaxed) as usize != handle as usize % SLOTS {
            link = &self.record(link.load(Relaxed).into()).next;
        }
        link.store(gone.next.load(Relaxed), Release);
        self.removals.fetch_add(1, Release);
        if self.counts[level as usize].fetch_sub(1, Relaxed) == 1 {
            self.levels.store(self.levels.load(Relaxed) & !(1 << level), Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    static INDEX: std::sync::LazyLock<&Index> = std::sync::LazyLock::new(|| Index::new().unwrap());

    fn range() -> impl Strategy<Value = (u64, u64)> {
        (1..5000u64, 0..12u32, any::<u64>()).prop_map(|(at, bits, len)| (at, len % (1 << bits)))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_range_is_found_exactly_if_one_region_holds_it(
            regions in vec(range(), 0..40),
            wanted in vec(range(), 40),
        ) {
            let index = *INDEX;
            let mut live: Vec<_> = (1..).zip(regions).collect();
            live.iter().for_each(|&(slot, (at, len))| index.insert([slot, 9], at, len));
            while let Some(&(last, _)) = live.last() {
                for &(at, len) in wanted.iter().chain(live.iter().map(|(_, range)| range)) {
                    let around = |&&(_, (start, size)): &&_| start <= at && at + len <= start + size;
                    let slots: Vec<u64> = live.iter().filter(around).map(|&(slot, _)| slot).collect();
                    let found = index.find(at as usize, len);
                    prop_assert!(found.map_or(slots.is_empty(), |f| slots.contains(&f.key[0])));
                }
                index.remove(live.swap_remove(last as usize * 7 % live.len()).0);
            }
        }
    }

    #[test]
    fn a_region_is_always_found_while_its_chain_changes() {
        let index = Index::new().unwrap();
        index.insert([1, 9], 4096, 100);
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| (0..1_000_000).all(|_| index.find(4096, 100).is_some()));
            while !reader.is_finished() {
                for start in [4097, 1 << 20] {
                    index.insert([2, 9], start, 100);
                    index.remove(2);
                }
            }
            assert!(reader.join().unwrap());
        });
        index.remove(1);
    }
}
