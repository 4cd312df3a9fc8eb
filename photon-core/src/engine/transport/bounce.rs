//! A bounce ring: the bytes that control records bring, where those are too many for the record.
//!
//! Positions count bytes, and only grow. A fragment never wraps: the writer skips to the start instead.

use std::ptr::NonNull;

const LINE: usize = 64;

/// The writing end. Invariant: `freed <= written <= freed + size`.
pub struct BounceWriter {
    /// Absent while it has no memory.
    start: Option<NonNull<u8>>,
    size: usize,
    written: u64,
    freed: u64,
}

impl BounceWriter {
    /// The size is a power of two.
    pub fn new(start: Option<NonNull<u8>>, size: usize) -> Self {
        Self { start, size, written: 0, freed: 0 }
    }

    /// Changes its memory, while it is empty.
    pub fn set_start(&mut self, start: Option<NonNull<u8>>) {
        self.start = start;
    }

    pub fn is_open(&self) -> bool {
        self.start.is_some()
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn freed(&self) -> u64 {
        self.freed
    }

    /// The bytes that may be written.
    pub fn room(&self) -> usize {
        self.size - (self.written - self.freed) as usize
    }

    /// Takes credit up to `freed`, and says whether that is news. Impossible values are ignored.
    pub fn credit(&mut self, freed: u64) -> bool {
        let news = self.freed < freed && freed <= self.written;
        self.freed = if news { freed } else { self.freed };
        news
    }

    /// Room for `least` to `most` bytes among the ring's first `reach`: its address, offset and length.
    #[inline]
    pub fn reserve(
        &self,
        least: usize,
        most: usize,
        reach: usize,
    ) -> Option<(*mut u8, usize, usize)> {
        let next = self.written as usize & (self.size - 1);
        let (skipped, at) = if next + least > reach { (self.size - next, 0) } else { (0, next) };
        let len = most.min(reach - at);
        (skipped + len <= self.room()).then_some((self.start?.as_ptr().wrapping_add(at), at, len))
    }

    /// Uses up `len` bytes of that room.
    pub fn commit(&mut self, at: usize, len: usize) {
        self.written = past(self.written, at, len, self.size);
    }
}

/// The position after a fragment at offset `at`, if the last one ended at `position`.
fn past(position: u64, at: usize, len: usize, size: usize) -> u64 {
    position
        + ((at.wrapping_sub(position as usize) & (size - 1)) + len.next_multiple_of(LINE)) as u64
}

/// The reading end.
pub struct BounceReader {
    start: Option<NonNull<u8>>,
    size: usize,
    read: u64,
    returned: u64,
}

impl BounceReader {
    pub fn new(start: Option<NonNull<u8>>, size: usize) -> Self {
        Self { start, size, read: 0, returned: 0 }
    }

    pub fn set_start(&mut self, start: Option<NonNull<u8>>) {
        self.start = start;
    }

    /// A fragment, if there can be such a one.
    pub fn fragment(&self, at: usize, len: usize) -> Option<*mut u8> {
        (at + len <= self.size).then_some(self.start?.as_ptr().wrapping_add(at))
    }

    pub fn consume(&mut self, at: usize, len: usize) {
        self.read = past(self.read, at, len, self.size);
    }

    /// Whether a batch of credit is due. No fragment is longer than a quarter of the ring.
    pub fn owes_credit(&self) -> bool {
        self.read - self.returned >= self.size as u64 / 4
    }

    pub fn position(&self) -> u64 {
        self.read
    }

    /// The position to tell the writer.
    pub fn take_credit(&mut self) -> u64 {
        self.returned = self.read;
        self.read
    }
}
