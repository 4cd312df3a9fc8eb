//! The blocks of a range of ranks, as they travel.
//!
//! Ranks of one host say much the same at init, so a block leaves out the start that it shares with the one before it.

use crate::MAX_ENTRY;

/// Each block is the length of the shared start, the length of the rest, and the rest.
pub(super) fn pack(blocks: &[Vec<u8>]) -> Vec<u8> {
    let (mut packed, mut last) = (Vec::new(), &[][..]);
    for block in blocks {
        let shared = block.iter().zip(last).take_while(|(ours, theirs)| ours == theirs).count();
        let lengths = [shared, block.len() - shared].map(|len| (len as u32).to_le_bytes());
        packed.extend(lengths.as_flattened());
        packed.extend(&block[shared..]);
        last = block;
    }
    packed
}

/// `None` unless it holds exactly so many blocks.
pub(super) fn unpack(mut packed: &[u8], count: usize) -> Option<Vec<Vec<u8>>> {
    let mut blocks = Vec::<Vec<u8>>::with_capacity(count);
    for _ in 0..count {
        let (lengths, rest) = packed.split_at_checked(8)?;
        let [shared, own] = [0, 1].map(|at| u32::from_le_bytes(lengths.as_chunks().0[at]) as usize);
        let start = blocks.last().map_or(&[][..], |last| last).get(..shared)?;
        let (end, rest) = rest.split_at_checked(own)?;
        let fits = shared + own <= MAX_ENTRY;
        blocks.push(fits.then(|| [start, end].concat())?);
        packed = rest;
    }
    packed.is_empty().then_some(blocks)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_whole_lists_are_read_back(blocks in vec(vec(0..2u8, 0..6), 1..6), cut in 1..8usize) {
            let (packed, count) = (pack(&blocks), blocks.len());
            prop_assert_eq!(unpack(&packed[..packed.len() - cut], count), None);
            prop_assert_eq!(unpack(&packed, count - 1), None);
            prop_assert_eq!(unpack(&packed, count), Some(blocks));
        }
    }
}
