//! Long copies into memory that a neighbour will read.
//!
//! Where two CPUs share a cache, a plain copy is fastest. Where they do not, each line has to be
//! taken from the reader's cache and handed back, and it is two to three times faster to *stream*
//! the bytes past the caches into main memory. Threads move between CPUs, so a copier does not ask
//! for the topology: it times some of its copies.

use crate::host::Host;

/// Shorter copies are always plain.
const SHORTEST: usize = 8 << 10;
/// The bytes that are copied in one way.
const STRETCH: usize = 32 << 10;
/// One stretch in so many is timed, and the way may change after it.
const TIMED: u32 = 8;
/// Plain copies are slow until the caches are warm, however near the reader is. So they are judged
/// only once they have come back to their first place, or else after so many stretches.
const LONGEST_LAP: u32 = 256;
/// The stretches by which a way is judged.
const SETTLING: u32 = 32;
/// Streaming lasts at most this many times as long as it takes to judge plain copies again.
const STREAM_FACTOR: u32 = 24;

/// The way of copying to one neighbour, and what each way has cost lately.
#[derive(Default)]
pub(crate) struct Copier {
    fixed: bool,
    streams: bool,
    /// The stretches since the way changed.
    stretches: u32,
    /// Where the plain copies began, and the stretches until they came back there, if they have.
    first: usize,
    lap: Option<u32>,
    /// Nanoseconds per [`STRETCH`].
    plain: u32,
    streamed: u32,
}

impl Copier {
    /// For bytes that this CPU reads next. It never streams.
    pub const PLAIN: Self = Self {
        fixed: true,
        streams: false,
        stretches: 0,
        first: 0,
        lap: None,
        plain: 0,
        streamed: 0,
    };

    /// Counts a stretch of `len` bytes to the address `to`, and says whether to time it.
    fn count(&mut self, to: usize, len: usize) -> bool {
        self.stretches = self.stretches.wrapping_add(1);
        if !self.streams {
            if self.stretches == 1 {
                (self.first, self.lap) = (to, None);
            } else if self.first.wrapping_sub(to) < len {
                self.lap.get_or_insert(self.stretches.min(LONGEST_LAP));
            }
        }
        self.stretches.is_multiple_of(TIMED)
    }

    /// Takes in the cost of a stretch, and chooses the way of the next ones.
    fn note(&mut self, cost: u32) {
        // A cost falls at once and rises slowly, since page faults and preemption only add to it.
        let known = if self.streams { &mut self.streamed } else { &mut self.plain };
        let is_first = self.stretches == TIMED;
        *known = if is_first { cost } else { cost.min(known.saturating_add(*known / 4 + 1)) };
        let warm_up = self.lap.unwrap_or(LONGEST_LAP) + SETTLING;
        // Streaming also costs the reader something, so it has to be well ahead at the writer.
        let changes = if self.streams {
            let is_ahead = self.plain / 3 > self.streamed / 2;
            self.stretches >= if is_ahead { warm_up * STREAM_FACTOR } else { SETTLING }
        } else {
            // An unlucky figure must not rule streaming out for good.
            self.streamed -= self.streamed.div_ceil(4096);
            self.stretches >= warm_up && self.plain / 2 > self.streamed
        };
        if changes {
            (self.streams, self.stretches) = (!self.streams, 0);
        }
    }

    /// Copies bytes, which may overlap.
    ///
    /// # Safety
    /// As for [`std::ptr::copy`].
    #[inline(always)]
    pub unsafe fn copy(&mut self, from: *const u8, to: *mut u8, len: usize, host: &dyn Host) {
        // SAFETY: the caller's.
        unsafe {
            if CAN_STREAM
                && len >= SHORTEST
                && !self.fixed
                && from.addr().abs_diff(to.addr()) >= len
            {
                self.copy_stretches(from, to, len, host);
            } else if len > 2048 && !self.fixed && from.addr().abs_diff(to.addr()) >= len {
                between_caches(from, to, len);
            } else {
                crate::memory::copy(from, to, len);
            }
        }
    }

    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline(never)]
    unsafe fn copy_stretches(&mut self, from: *const u8, to: *mut u8, len: usize, host: &dyn Host) {
        let mut offset = 0;
        while offset < len {
            // The last stretch takes a short rest with it, which would be too short to time.
            let len = if len - offset < STRETCH + SHORTEST { len - offset } else { STRETCH };
            let start = self.count(to.addr() + offset, len).then(|| host.now());
            // SAFETY: the caller's, for a part of the bytes.
            unsafe {
                let (from, to) = (from.add(offset), to.add(offset));
                if self.streams { stream(from, to, len) } else { between_caches(from, to, len) }
            }
            if let Some(start) = start {
                let cost = host.now().saturating_sub(start).as_nanos() as u64;
                let cost = cost.saturating_mul(STRETCH as u64) / len as u64;
                self.note(u32::try_from(cost).unwrap_or(u32::MAX));
            }
            offset += len;
        }
    }
}

/// Copies bytes whose source or destination is in another CPU's cache.
///
/// On AMD's CPUs before Zen 4, the string instruction that the C library takes for long copies then waits
/// for one line after the other, and is nearly three times slower than a loop.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub(crate) unsafe fn between_caches(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len > 1024
        && is_x86_feature_detected!("sse4a")
        && is_x86_feature_detected!("avx2")
        && !crate::sync::shared_lines_stall()
    {
        // SAFETY: the caller's, and the CPU has the feature.
        return unsafe { copy_in_loop(from, to, len) };
    }
    // SAFETY: the caller's.
    unsafe { crate::memory::copy(from, to, len) }
}

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`], of at least 128 bytes.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_in_loop(from: *const u8, to: *mut u8, len: usize) {
    type Block = std::mem::MaybeUninit<[std::arch::x86_64::__m256i; 4]>;
    // SAFETY: each block is inside the caller's ranges.
    let block = |at: usize| unsafe {
        to.add(at).cast::<Block>().write_unaligned(from.add(at).cast::<Block>().read_unaligned());
        // This keeps the compiler from making a call of the loop.
        std::arch::asm!("", options(nostack, preserves_flags));
    };
    block(0);
    (64 - to.addr() % 64..len - 128).step_by(128).for_each(block);
    block(len - 128);
}

const CAN_STREAM: bool = cfg!(target_arch = "x86_64");

/// Copies whole cache lines with stores that pass the caches by. They are ordered before whatever
/// is stored after this returns.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[cfg(target_arch = "x86_64")]
unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    const LINE: usize = 64;
    let head = (to.addr().wrapping_neg() % LINE).min(len);
    let tail = len - (len - head) % LINE;
    // SAFETY: the three parts make up the caller's bytes, and the middle one is aligned at `to`.
    // SSE2 is part of x86-64, and the fence comes before any other access to the streamed bytes.
    unsafe {
        from.copy_to_nonoverlapping(to, head);
        for offset in (head..tail).step_by(LINE) {
            let line = from.add(offset).cast::<[__m128i; 4]>().read_unaligned();
            for (index, part) in line.into_iter().enumerate() {
                _mm_stream_si128(to.add(offset).cast::<__m128i>().add(index), part);
            }
        }
        from.add(tail).copy_to_nonoverlapping(to.add(tail), len - tail);
        _mm_sfence();
    }
}

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[cfg(not(target_arch = "x86_64"))]
unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's.
    unsafe { from.copy_to_nonoverlapping(to, len) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_copies_exactly_its_bytes_at_any_alignment() {
        let source: Vec<u8> = (0..400).map(|index| (index % 251 + 1) as u8).collect();
        for (start, len) in (0..70).flat_map(|start| (0..200).map(move |len| (start, len))) {
            let (mut found, mut expected) = ([0; 400], [0; 400]);
            expected[start..][..len].copy_from_slice(&source[3..][..len]);
            // SAFETY: both ranges are inside their arrays.
            unsafe { stream(source[3..].as_ptr(), found[start..].as_mut_ptr(), len) };
            assert_eq!(found, expected, "{len} bytes at {start}");
        }
    }

    /// The share of 20,000 stretches that are streamed, if they go round `lap` places and cost this
    /// much each way.
    fn streamed_share(copier: &mut Copier, lap: u32, plain: impl Fn(u32) -> u32) -> f64 {
        let mut count = 0;
        for stretch in 0..20_000 {
            count += u32::from(copier.streams);
            if copier.count((stretch % lap) as usize * STRETCH, STRETCH) {
                copier.note(if copier.streams { 1500 } else { plain(copier.stretches) });
            }
        }
        f64::from(count) / 20_000.0
    }

    #[test]
    fn the_way_follows_the_reader_from_near_to_far_and_back() {
        for lap in [1, 2, 32, 256] {
            let near = |stretches| match stretches {
                _ if stretches <= lap => 4000,
                _ if stretches % 1024 == 0 => 4_000_000,
                _ => 1000,
            };
            let mut copier = Copier::default();
            assert!(streamed_share(&mut copier, lap, near) < 0.02);
            assert!(streamed_share(&mut copier, lap, |_| 5000) > 0.9);
            streamed_share(&mut copier, lap, near);
            assert!(streamed_share(&mut copier, lap, near) < 0.02);
        }
    }
}
