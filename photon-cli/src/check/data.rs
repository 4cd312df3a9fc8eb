//! The bytes that checks send, and the places where they must arrive.

use std::ops::Range;

use photon::{Photon, Region};

use super::failure::{Operation, Result};
use crate::memory::Memory;

/// What a slot holds where no transfer is.
pub(super) const BLANK: u8 = 0xc3;
/// The bytes on each side of a transfer that must stay blank.
const GUARD: usize = 64;
/// The offset in its slot of a transfer that is aligned.
pub(super) const ALIGNED: usize = GUARD;
/// Transfers start at each of this many alignments.
const ALIGNMENTS: usize = 16;
/// Memory is compared in chunks of this size.
const CHUNK: usize = 4096;

#[derive(Clone, Copy)]
pub(super) enum Pattern {
    Random,
    Counting,
    Alternating,
    Zeros,
    Ones,
}

impl Pattern {
    pub(super) const ALL: [Self; 5] =
        [Self::Random, Self::Counting, Self::Alternating, Self::Zeros, Self::Ones];

    /// Makes `bytes` so long, and fills it.
    pub(super) fn fill(self, bytes: &mut Vec<u8>, len: usize, random: &mut fastrand::Rng) {
        bytes.clear();
        match self {
            Self::Random => {
                bytes.resize(len, 0);
                random.fill(bytes);
            }
            // A prime period shows a page that has landed in the place of another.
            Self::Counting => bytes.extend((0..251).take(len)),
            Self::Alternating => bytes.extend([0x55, 0xaa].into_iter().take(len)),
            Self::Zeros => bytes.resize(len, 0),
            Self::Ones => bytes.resize(len, 0xff),
        }
        while bytes.len() < len {
            bytes.extend_from_within(..bytes.len().min(len - bytes.len()));
        }
    }
}

/// The room that a slot needs for transfers of up to `largest` bytes.
pub(super) const fn slot_size(largest: usize) -> usize {
    (largest + ALIGNMENTS + 2 * GUARD).next_multiple_of(GUARD)
}

/// Where in its slot a transfer starts.
pub(super) fn random_offset(random: &mut fastrand::Rng) -> usize {
    ALIGNED + if random.bool() { 0 } else { random.usize(..ALIGNMENTS) }
}

pub(super) fn blank(region: &Region, bytes: Range<usize>) -> Result<()> {
    for start in bytes.clone().step_by(CHUNK) {
        region.write(start, &[BLANK; CHUNK][..CHUNK.min(bytes.end - start)])?;
    }
    Ok(())
}

/// A blank region of each kind of memory.
pub(super) fn memories(photon: &Photon, len: usize) -> Result<[Region; 2]> {
    let regions = [Memory::Alloc.region(photon, len)?, Memory::Registered.region(photon, len)?];
    regions.iter().try_for_each(|region| blank(region, 0..len))?;
    Ok(regions)
}

fn first_difference(found: &[u8], expected: &[u8]) -> Option<usize> {
    if found == expected { None } else { found.iter().zip(expected).position(|(a, b)| a != b) }
}

fn wrong(operation: Operation, byte: usize, found: u8, expected: u8) -> Result<()> {
    let message = format!("first wrong byte {byte} is {found:#04x}, not {expected:#04x}");
    Err(operation.wrong_byte(byte as isize, message))
}

/// Compares the bytes of a message, which has the right length.
pub(super) fn compare(operation: Operation, found: &[u8], expected: &[u8]) -> Result<()> {
    first_difference(found, expected)
        .map_or(Ok(()), |at| wrong(operation, at, found[at], expected[at]))
}

/// A part of a region that is blank except while a transfer is in it.
///
/// So a transfer that is lost leaves blanks, and one that is too long, or that lands a second time
/// after it was taken, leaves bytes where blanks should be.
pub(super) struct Slot<'a> {
    region: &'a Region,
    start: usize,
    /// The transfer that was taken last, and its offset in the region.
    last: Option<(Operation, usize)>,
}

impl<'a> Slot<'a> {
    /// The region must be blank there.
    pub(super) fn new(region: &'a Region, start: usize) -> Self {
        Self { region, start, last: None }
    }

    /// Checks the transfer that has arrived at `offset`, and clears it away.
    pub(super) fn take(&mut self, operation: Operation, offset: usize, bytes: &[u8]) -> Result<()> {
        let start = self.start + offset;
        let end = start + bytes.len();
        if let Some((at, found)) = self.search(start..end, |chunk| &bytes[chunk])? {
            return wrong(operation, at, found, bytes[at]);
        }
        blank(self.region, start..end)?;
        self.expect_blank()?;
        for guard in [start - GUARD..start, end..end + GUARD] {
            if let Some((at, found)) = self.search_blanks(guard.clone())? {
                let byte = (guard.start + at) as isize - start as isize;
                let message = format!("first wrong byte {byte}, outside it, became {found:#04x}");
                return Err(operation.wrong_byte(byte, message));
            }
        }
        self.last = Some((operation, start));
        Ok(())
    }

    /// Fails if the place of the last transfer has been written since.
    pub(super) fn expect_blank(&self) -> Result<()> {
        let Some((operation, start)) = self.last else { return Ok(()) };
        let Some((byte, _)) = self.search_blanks(start..start + operation.len)? else {
            return Ok(());
        };
        let message = format!("first wrong byte {byte} was written again after it had arrived");
        Err(operation.wrong_byte(byte as isize, message))
    }

    fn search_blanks(&self, bytes: Range<usize>) -> Result<Option<(usize, u8)>> {
        self.search(bytes, |chunk| &[BLANK; CHUNK][..chunk.len()])
    }

    /// The index and the value of the first of `bytes` that is not as `expected` says.
    fn search<'b>(
        &self,
        bytes: Range<usize>,
        expected: impl Fn(Range<usize>) -> &'b [u8],
    ) -> Result<Option<(usize, u8)>> {
        let mut buffer = [0; CHUNK];
        for done in (0..bytes.len()).step_by(CHUNK) {
            let found = &mut buffer[..CHUNK.min(bytes.len() - done)];
            self.region.read(bytes.start + done, found)?;
            if let Some(at) = first_difference(found, expected(done..done + found.len())) {
                return Ok(Some((done + at, found[at])));
            }
        }
        Ok(None)
    }
}

/// Cuts `len` bytes in four. They are sent from places that are in the reverse order.
pub(super) fn fragments(len: usize, random: &mut fastrand::Rng) -> Vec<Fragment> {
    let mut cuts = [0, random.usize(..=len), random.usize(..=len), random.usize(..=len), len];
    cuts.sort();
    let fragment = |cut: &[usize]| Fragment { whole: cut[0]..cut[1], scattered: len - cut[1] };
    cuts.windows(2).map(fragment).collect()
}

/// A part of a vectored transfer.
pub(super) struct Fragment {
    /// Its place among the bytes as they arrive.
    pub(super) whole: Range<usize>,
    /// Its offset where it is sent from.
    pub(super) scattered: usize,
}

impl Fragment {
    pub(super) fn to_write(&self) -> photon::Part {
        photon::Part { local: self.scattered, remote: self.whole.start, len: self.whole.len() }
    }

    pub(super) fn to_read(&self) -> photon::Part {
        photon::Part { local: self.whole.start, remote: self.scattered, len: self.whole.len() }
    }
}
