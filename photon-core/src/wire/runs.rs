//! The parts of a packed transfer. Each run of equal parts is its offset in the region, its count
//! above the length of a part, and if it has several parts their distance. In a put their bytes follow.

use crate::shape::{Dimension, Part, Run};

/// The longest description of a run.
pub const RUN_BYTES: usize = 24;

/// Describes a run whose offsets count from `base`, and returns how many bytes that took.
///
/// # Safety
/// [`RUN_BYTES`] may be written at `to`.
#[inline(always)]
pub unsafe fn describe(Run { first, steps }: Run, base: u64, to: *mut u8) -> usize {
    let words =
        [base + first.remote as u64, (steps.count << 32 | first.len) as u64, steps.remote as u64];
    // SAFETY: the caller's.
    unsafe { to.cast::<[u64; 3]>().write_unaligned(words) };
    if steps.count > 1 { RUN_BYTES } else { 16 }
}

/// Takes a description off the front. Gives the run, whose local parts follow each other, and its end.
#[inline(always)]
pub fn parse(bytes: &mut &[u8]) -> Option<(Run, usize)> {
    let mut word = || {
        let (word, rest) = bytes.split_first_chunk()?;
        *bytes = rest;
        Some(usize::from_ne_bytes(*word))
    };
    let (remote, both) = (word()?, word()?);
    let (count, len) = (both >> 32, both as u32 as usize);
    let steps = Dimension { count, local: len, remote: if count > 1 { word()? } else { 0 } };
    let end =
        count.checked_sub(1)?.checked_mul(steps.remote)?.checked_add(remote)?.checked_add(len)?;
    (len > 0).then_some((Run { first: Part { local: 0, remote, len }, steps }, end))
}
