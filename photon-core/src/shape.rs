//! Where the parts of a strided or vectored transfer lie, and walking through them.

use std::borrow::Cow;

use smallvec::SmallVec;

use crate::memory::copy;
use crate::{Error, Result, error};

/// The most parts in a list, and the most whose overlap is checked one by one.
const MAX_PARTS: usize = 1 << 24;
/// The most dimensions of a strided transfer.
const MAX_DIMENSIONS: usize = 16;

/// One part of a vectored transfer, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    /// Its offset in the source or destination on this rank.
    pub local: usize,
    /// Its offset from the remote address.
    pub remote: usize,
    /// Its length.
    pub len: usize,
}

/// One dimension of a strided transfer, with its distances in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimension {
    /// How many steps it has.
    pub count: usize,
    /// From the start of one to the start of the next, on this rank.
    pub local: usize,
    /// The same on the peer.
    pub remote: usize,
}

/// Equal parts at equal distances.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub first: Part,
    pub steps: Dimension,
}

impl Run {
    pub fn of(first: Part) -> Self {
        Self { first, steps: Dimension { count: 1, local: 0, remote: 0 } }
    }

    pub fn bytes(&self) -> usize {
        self.first.len * self.steps.count
    }
}

#[derive(Clone, Debug)]
enum Parts<'a> {
    /// The length of a part, and at least one dimension, the innermost first.
    Strided(usize, SmallVec<[Dimension; 3]>),
    Listed(Cow<'a, [Part]>),
}

/// Parts that have been checked: no length overflows, and none overlap where they are written.
#[derive(Clone, Debug)]
pub struct Shape<'a> {
    parts: Parts<'a>,
    runs: usize,
    count: usize,
    bytes: usize,
    /// Where the parts end, here and on the peer.
    extents: [usize; 2],
}

/// The end of a transfer that is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// The peer's.
    Put,
    /// This rank's.
    Get,
}

impl Direction {
    fn written(self, local: usize, remote: usize) -> usize {
        if self == Self::Put { remote } else { local }
    }
}

/// Fails if a list has too many parts.
pub fn check_parts(parts: usize) -> Result<()> {
    if parts <= MAX_PARTS {
        return Ok(());
    }
    Err(error!(InvalidArgument, "a transfer lists at most {MAX_PARTS} parts, not {parts}"))
}

#[cold]
fn overflow() -> Error {
    error!(OutOfBounds, "the parts fit no memory: their counts, lengths or offsets overflow")
}

/// Fails if any of `count` ranges, each a start and a length, overlap. None of them overflows.
pub fn check_apart(count: usize, range: impl Fn(usize) -> (usize, usize)) -> Result<()> {
    let all = || (0..count).map(&range).filter(|&(_, len)| len > 0);
    let (mut end, mut ascending, mut bits, mut total) = (0, true, 0, 0usize);
    for (start, len) in all() {
        (ascending, end) = (ascending && start >= end, end.max(start + len));
        (bits, total) = (bits | start | len, total.saturating_add(len));
    }
    if ascending {
        return Ok(());
    }
    // Elements that are scattered over an array are told apart faster than they are sorted.
    let (shift, low) = (bits.trailing_zeros(), all().map(|(start, _)| start).min().unwrap_or(0));
    let found = if total >> shift <= 4 * count && (end - low) >> shift <= 256 * count {
        let mut taken = vec![0u64; ((end - low) >> shift).div_ceil(64)];
        let mut is_taken = |unit: usize| {
            let word = &mut taken[unit / 64];
            std::mem::replace(word, *word | 1 << (unit % 64)) >> (unit % 64) & 1 == 1
        };
        all().find(|&(start, len)| {
            ((start - low) >> shift..(start - low + len) >> shift).any(&mut is_taken)
        })
    } else {
        let mut sorted: Vec<_> = all().collect();
        sorted.sort_unstable_by_key(|range| range.0);
        sorted.windows(2).find(|pair| pair[1].0 < pair[0].0 + pair[0].1).map(|pair| pair[1])
    };
    found.map_or(Ok(()), |(start, len)| {
        Err(error!(
            InvalidArgument,
            "the part of {len} bytes that is written at {start} overlaps another"
        ))
    })
}

impl<'a> Shape<'a> {
    /// Parts of any lengths, in any order.
    pub fn listed(parts: impl Into<Cow<'a, [Part]>>, direction: Direction) -> Result<Self> {
        let (parts, mut sums) = (parts.into(), [0usize; 3]);
        check_parts(parts.len())?;
        for &Part { local, remote, len } in parts.iter() {
            let end = |start: usize| start.checked_add(len).ok_or_else(overflow);
            sums = [end(sums[0])?, sums[1].max(end(local)?), sums[2].max(end(remote)?)];
        }
        let (count, [bytes, extents @ ..]) = (parts.len(), sums);
        check_apart(count, |at| {
            (direction.written(parts[at].local, parts[at].remote), parts[at].len)
        })?;
        Ok(Self { parts: Parts::Listed(parts), runs: count, count, bytes, extents })
    }

    /// Parts of `len` bytes along `dimensions`, the innermost first.
    pub fn strided(mut len: usize, dimensions: &[Dimension], direction: Direction) -> Result<Self> {
        if dimensions.len() > MAX_DIMENSIONS {
            let count = dimensions.len();
            return Err(error!(
                InvalidArgument,
                "a stride has at most {MAX_DIMENSIONS} dimensions, not {count}"
            ));
        } else if len == 0 || dimensions.iter().any(|steps| steps.count == 0) {
            return Self::listed(&[][..], direction);
        }
        let (mut kept, mut bytes, mut extents) = (SmallVec::<[Dimension; 3]>::new(), len, [len; 2]);
        for &steps in dimensions.iter().filter(|steps| steps.count > 1) {
            let grow =
                |end: usize, step: usize| step.checked_mul(steps.count - 1)?.checked_add(end);
            let grown = || {
                Some((
                    bytes.checked_mul(steps.count)?,
                    [grow(extents[0], steps.local)?, grow(extents[1], steps.remote)?],
                ))
            };
            (bytes, extents) = grown().ok_or_else(overflow)?;
            let continues = |inner: &Dimension| {
                [inner.local, inner.remote].map(|step| step.checked_mul(inner.count))
                    == [steps.local, steps.remote].map(Some)
            };
            match kept.last_mut() {
                None if (steps.local, steps.remote) == (len, len) => len = bytes,
                Some(inner) if continues(inner) => inner.count *= steps.count,
                _ => kept.push(steps),
            }
        }
        if kept.is_empty() {
            kept.push(Dimension { count: 1, local: len, remote: len });
        }
        let (count, inner) = (bytes / len, kept[0].count);
        let step = |steps: &Dimension| direction.written(steps.local, steps.remote);
        let mut sorted = kept.clone();
        sorted.sort_unstable_by_key(step);
        let nests = |end: usize, steps: &Dimension| {
            (step(steps) >= end).then(|| end + step(steps) * (steps.count - 1))
        };
        let shape =
            Self { parts: Parts::Strided(len, kept), runs: count / inner, count, bytes, extents };
        if sorted.iter().try_fold(len, nests).is_none() {
            if step(&sorted[0]) < len || bytes > direction.written(extents[0], extents[1]) {
                return Err(error!(
                    InvalidArgument,
                    "the parts of {len} bytes overlap where they are written"
                ));
            }
            // Dimensions may interleave.
            check_parts(count)?;
            check_apart(count, |at| {
                let Run { first, steps } = shape.run(at / inner);
                (direction.written(first.local, first.remote) + at % inner * step(&steps), len)
            })?;
        }
        Ok(shape)
    }

    /// The bytes of all parts.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The bytes from the start to the end of the last part, on this rank.
    pub fn local_extent(&self) -> usize {
        self.extents[0]
    }

    /// The same on the peer.
    pub fn remote_extent(&self) -> usize {
        self.extents[1]
    }

    /// Whether it has no parts.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The one part that it is, if it has no more.
    pub fn single(&self) -> Option<Part> {
        (self.count == 1).then(|| self.run(0).first)
    }

    pub(crate) fn run_count(&self) -> usize {
        self.runs
    }

    pub(crate) fn mean_len(&self) -> usize {
        self.bytes / self.count.max(1)
    }

    pub(crate) fn to_owned(&self) -> Shape<'static> {
        let parts = match &self.parts {
            Parts::Strided(len, dimensions) => Parts::Strided(*len, dimensions.clone()),
            Parts::Listed(parts) => Parts::Listed(parts.to_vec().into()),
        };
        Shape {
            parts,
            runs: self.runs,
            count: self.count,
            bytes: self.bytes,
            extents: self.extents,
        }
    }

    /// Has the local parts follow each other without a gap.
    pub(crate) fn close_up(&mut self) {
        let mut next = 0;
        match &mut self.parts {
            Parts::Strided(len, dimensions) => {
                next = *len;
                dimensions
                    .iter_mut()
                    .for_each(|steps| (steps.local, next) = (next, next * steps.count));
            }
            Parts::Listed(parts) => {
                parts
                    .to_mut()
                    .iter_mut()
                    .for_each(|part| (part.local, next) = (next, next + part.len));
            }
        }
        self.extents[0] = self.bytes;
    }

    #[inline(always)]
    fn run(&self, mut index: usize) -> Run {
        match &self.parts {
            Parts::Listed(parts) => Run::of(parts[index]),
            Parts::Strided(len, dimensions) => {
                let mut first = Part { local: 0, remote: 0, len: *len };
                for steps in &dimensions[1..] {
                    first.local += index % steps.count * steps.local;
                    first.remote += index % steps.count * steps.remote;
                    index /= steps.count;
                }
                Run { first, steps: dimensions[0] }
            }
        }
    }

    #[inline(always)]
    pub(crate) fn runs(&self) -> impl Iterator<Item = Run> {
        (0..self.runs).map(|index| self.run(index))
    }
}

/// A place among the bytes of a shape.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    run: usize,
    part: usize,
    byte: usize,
    /// The bytes before it.
    pub done: usize,
}

impl Cursor {
    /// Takes what comes next, as long as any bytes are left: up to `parts` parts that have `bytes` in
    /// all, or else some bytes of one part. Neither limit is 0.
    #[inline(always)]
    pub fn take(&mut self, shape: &Shape<'_>, parts: usize, bytes: usize) -> Run {
        self.take_of(
            #[inline(always)]
            |index| shape.run(index),
            parts,
            bytes,
        )
    }

    /// The same among any runs.
    #[inline(always)]
    pub fn take_of(&mut self, run: impl Fn(usize) -> Run, parts: usize, bytes: usize) -> Run {
        let Run { mut first, mut steps } = loop {
            match run(self.run) {
                run if run.first.len > 0 => break run,
                _ => self.run += 1,
            }
        };
        let (len, count) = (first.len, steps.count);
        first.local += self.part * steps.local + self.byte;
        first.remote += self.part * steps.remote + self.byte;
        if self.byte > 0 || len > bytes {
            (first.len, steps.count) = ((len - self.byte).min(bytes), 1);
            self.byte += first.len;
            if self.byte == len {
                (self.part, self.byte) = (self.part + 1, 0);
            }
        } else {
            steps.count = (count - self.part).min(parts);
            if steps.count * len > bytes {
                steps.count = bytes / len;
            }
            self.part += steps.count;
        }
        if self.part == count {
            (self.run, self.part) = (self.run + 1, 0);
        }
        self.done += first.len * steps.count;
        Run { first, steps }
    }
}

/// Copies `count` parts of `len` bytes. Each side is its first part, and the distance to the next.
///
/// # Safety
/// As for [`std::ptr::copy`], for each part.
#[inline(always)]
pub(crate) unsafe fn copy_parts(
    from: (*const u8, usize),
    to: (*mut u8, usize),
    len: usize,
    count: usize,
) {
    #[inline(always)]
    unsafe fn each(from: (*const u8, usize), to: (*mut u8, usize), len: usize, count: usize) {
        for index in 0..count {
            // SAFETY: the caller's.
            unsafe { copy(from.0.add(index * from.1), to.0.add(index * to.1), len) };
        }
    }

    #[inline(never)]
    unsafe fn many(from: (*const u8, usize), to: (*mut u8, usize), len: usize, count: usize) {
        // SAFETY: the caller's. Each usual length gets a loop of its own.
        unsafe {
            match len {
                1 => each(from, to, 1, count),
                2 => each(from, to, 2, count),
                4 => each(from, to, 4, count),
                8 => each(from, to, 8, count),
                16 => each(from, to, 16, count),
                _ => each(from, to, len, count),
            }
        }
    }
    // SAFETY: the caller's.
    unsafe { if count == 1 { copy(from.0, to.0, len) } else { many(from, to, len, count) } }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn pairs(runs: impl Iterator<Item = Run>) -> Vec<(usize, usize)> {
        let bytes = |Run { first, steps }: Run| {
            let part = move |at| (first.local + at * steps.local, first.remote + at * steps.remote);
            (0..steps.count)
                .map(part)
                .flat_map(move |(a, b)| (0..first.len).map(move |at| (a + at, b + at)))
        };
        runs.flat_map(bytes).collect()
    }

    /// Holds a shape against the parts that it stands for.
    fn check(shape: Result<Shape<'_>>, parts: &[Part], limits: (usize, usize)) {
        let wanted = pairs(parts.iter().copied().map(Run::of));
        let mut written: Vec<_> = wanted.iter().map(|pair| pair.1).collect();
        written.sort_unstable();
        assert_eq!(shape.is_ok(), written.is_sorted_by(|a, b| a < b));
        let (Ok(shape), mut cursor) = (shape, Cursor::default()) else { return };
        let next =
            || (cursor.done < shape.bytes()).then(|| cursor.take(&shape, limits.0, limits.1));
        let within = |run: &Run| assert!(run.steps.count <= limits.0 && run.bytes() <= limits.1);
        assert_eq!(pairs(std::iter::from_fn(next).inspect(within)), wanted);
        assert!(
            wanted
                .iter()
                .all(|pair| pair.0 < shape.local_extent() && pair.1 < shape.remote_extent())
        );
    }

    proptest! {
        #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_stride_is_its_parts_and_is_refused_only_if_they_overlap(
            len in 0..4usize,
            steps in prop::collection::vec((0..4usize, 0..13usize, 0..13usize), 0..4),
            limits in (1..5usize, 1..9usize),
        ) {
            let dimensions: Vec<_> = steps.iter().map(|&(count, local, remote)| Dimension { count, local, remote }).collect();
            let mut parts = vec![Part { local: 0, remote: 0, len }];
            for steps in &dimensions {
                let moved = |at, part: &Part| Part { local: part.local + at * steps.local, remote: part.remote + at * steps.remote, len };
                parts = (0..steps.count).flat_map(|at| parts.iter().map(move |part| moved(at, part))).collect();
            }
            check(Shape::strided(len, &dimensions, Direction::Put), &parts, limits);
        }

        #[test]
        fn so_is_a_list(
            all in prop::collection::vec((0..9usize, 0..20usize, 0..4usize), 0..5),
            scale in prop::sample::select(vec![1usize, 8, 301]),
            limits in (1..5usize, 1..9usize),
        ) {
            let part = |&(local, remote, len): &(usize, usize, usize)| Part { local, remote: remote * scale, len: len * scale.min(200) };
            let parts: Vec<_> = all.iter().map(part).collect();
            check(Shape::listed(&parts, Direction::Put), &parts, limits);
        }
    }
}
