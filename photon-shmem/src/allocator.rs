//! Which offsets of the heap are in use. The same calls give the same offsets, and none touches the heap.

use std::collections::{BTreeMap, BTreeSet, HashMap};

/// What any type needs.
const GRAIN: usize = 16;
/// Blocks of this length or more start on a cache line.
const LINE: usize = 64;

#[derive(Default)]
pub struct Allocator {
    /// The lengths of the blocks, and of the gaps between them, by their offsets.
    blocks: HashMap<usize, usize>,
    gaps: BTreeMap<usize, usize>,
    /// The gaps again, as length and offset.
    by_length: BTreeSet<(usize, usize)>,
    /// No byte from here on has been in a block.
    pub untouched: usize,
}

impl Allocator {
    pub fn new(len: usize) -> Self {
        let mut allocator = Self::default();
        allocator.add_gap(0, len);
        allocator
    }

    fn add_gap(&mut self, start: usize, len: usize) {
        if len > 0 {
            self.gaps.insert(start, len);
            self.by_length.insert((len, start));
        }
    }

    fn take_gap(&mut self, start: usize) -> usize {
        let len = self.gaps.remove(&start).unwrap_or(0);
        self.by_length.remove(&(len, start));
        len
    }

    /// Makes a block inside the gap that starts at `gap`.
    fn carve(&mut self, gap: usize, start: usize, len: usize) {
        let end = gap + self.take_gap(gap);
        self.add_gap(gap, start - gap);
        self.add_gap(start + len, end - start - len);
        self.blocks.insert(start, len);
        self.untouched = self.untouched.max(start + len);
    }

    /// The offset of a new block, in the shortest gap that holds it. `alignment` is a power of two.
    pub fn allocate(&mut self, len: usize, alignment: usize) -> Option<usize> {
        let len = len.checked_next_multiple_of(GRAIN)?;
        let fit = |alignment: usize| {
            let mut starts = self
                .by_length
                .range((len, 0)..)
                .map(|&(room, gap)| (room, gap, gap.next_multiple_of(alignment)));
            starts.find(|&(room, gap, start)| start - gap <= room - len)
        };
        let (_, gap, start) =
            fit(alignment.max(if len < LINE { GRAIN } else { LINE })).or_else(|| fit(alignment))?;
        self.carve(gap, start, len);
        Some(start)
    }

    pub fn len_of(&self, start: usize) -> Option<usize> {
        self.blocks.get(&start).copied()
    }

    /// Frees a block, and gives the start of the gap that it is now part of.
    pub fn free(&mut self, start: usize) -> Option<usize> {
        let end = start + self.blocks.remove(&start)?;
        let before = self.gaps.range(..start).next_back().filter(|&(gap, len)| gap + len == start);
        let gap = before.map_or(start, |(&gap, _)| gap);
        let len = self.take_gap(gap) + (end - start) + self.take_gap(end);
        self.add_gap(gap, len);
        Some(gap)
    }

    /// Gives a block another length, where it is if it can. Its new place may overlap the old one. If there
    /// is none, it stays as it was.
    pub fn resize(&mut self, start: usize, len: usize) -> Option<usize> {
        let (len, former) = (len.checked_next_multiple_of(GRAIN)?, self.len_of(start)?);
        let gap = self.free(start)?;
        if len <= gap + self.gaps[&gap] - start {
            self.carve(gap, start, len);
            return Some(start);
        }
        let moved = self.allocate(len, GRAIN);
        if moved.is_none() {
            self.carve(gap, start, former);
        }
        moved
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const HEAP: usize = 1 << 14;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(15), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn blocks_are_aligned_and_apart_and_all_comes_back(
            calls in prop::collection::vec((0..3u8, 1..3000usize, 0..10u32), 0..80),
        ) {
            let (mut heap, mut live) = (Allocator::new(HEAP), Vec::<(usize, usize)>::new());
            for (call, len, shift) in calls {
                match (call, len.checked_rem(live.len())) {
                    (0, Some(index)) => assert!(heap.free(live.swap_remove(index).0).is_some()),
                    (1, Some(index)) => live[index] = heap.resize(live[index].0, len).map_or(live[index], |at| (at, len)),
                    _ => live.extend(heap.allocate(len, 1 << shift).inspect(|at| assert_eq!(at % (1 << shift), 0)).map(|at| (at, len))),
                }
                live.sort_unstable();
                assert!(live.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
                assert!(live.iter().all(|&(at, len)| at % GRAIN == 0 && at + len <= heap.untouched.min(HEAP)));
            }
            live.iter().for_each(|&(at, _)| assert!(heap.free(at).is_some() && heap.free(at).is_none()));
            assert_eq!((heap.allocate(HEAP + 1, 1), heap.allocate(HEAP, 1)), (None, Some(0)));
        }
    }
}
