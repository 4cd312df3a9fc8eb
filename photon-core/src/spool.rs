//! A queue in pages of its own, whose items each have some bytes behind them.
//!
//! It grows by chunks and frees them as it drains, so it never doubles, and its memory goes back to the
//! system whatever the program's allocator would do.

use std::collections::VecDeque;
use std::marker::PhantomData;

use crate::Result;
use crate::host::{Host, Pages};

const CHUNK: usize = 256 << 10;
/// A chunk is refused unless so much is left beside it, since the process needs some memory to drain it.
const HEADROOM: usize = 4 << 20;

#[repr(C, align(8))]
struct Entry<T> {
    item: T,
    /// The number of bytes behind it.
    tail: usize,
}

struct Chunk {
    pages: Box<dyn Pages>,
    /// Where its last entry ends.
    end: usize,
}

/// An item's *position* never changes, and those of later items are greater.
pub struct Spool<T> {
    chunks: VecDeque<Chunk>,
    /// The position of the oldest item. It lies in the first chunk.
    front: u64,
    len: usize,
    items: PhantomData<T>,
}

impl<T> Default for Spool<T> {
    fn default() -> Self {
        Self { chunks: VecDeque::new(), front: 0, len: 0, items: PhantomData }
    }
}

impl<T> Spool<T> {
    /// The bytes that an item takes with a tail of `tail` bytes.
    pub const fn stride(tail: usize) -> usize {
        (size_of::<Entry<T>>() + tail).next_multiple_of(align_of::<Entry<T>>())
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn first_chunk(&self) -> u64 {
        self.front / CHUNK as u64
    }

    /// A position beyond that of every item, and no greater than that of the next to come.
    pub fn end(&self) -> u64 {
        self.chunks.back().map_or(self.front, |last| {
            (self.first_chunk() + self.chunks.len() as u64 - 1) * CHUNK as u64 + last.end as u64
        })
    }

    /// Makes room for an item with a tail of up to `tail` bytes.
    pub fn reserve(&mut self, tail: usize, host: &dyn Host) -> Result<()> {
        match self.chunks.back_mut() {
            Some(last) if last.end + Self::stride(tail) < CHUNK => {}
            Some(last) if self.len == 0 => {
                last.end = 0;
                self.front = self.front.next_multiple_of(CHUNK as u64);
            }
            _ => {
                drop(host.allocate(CHUNK + HEADROOM)?);
                self.chunks.push_back(Chunk { pages: host.allocate(CHUNK)?, end: 0 });
            }
        }
        Ok(())
    }

    /// Adds an item, with these pieces as its tail. Room has been [reserved](Self::reserve).
    pub fn push(&mut self, item: T, pieces: &[&[u8]]) {
        let tail = pieces.iter().map(|piece| piece.len()).sum();
        let last = self.chunks.back_mut().filter(|last| last.end + Self::stride(tail) < CHUNK);
        let last = last.expect("room was reserved");
        // SAFETY: the chunk has room at its end, which is aligned since every stride is.
        unsafe {
            let entry = last.pages.start().add(last.end).cast::<Entry<T>>();
            entry.write(Entry { item, tail });
            pieces.iter().fold(entry.add(1).cast::<u8>().as_ptr(), |to, piece| {
                to.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                to.add(piece.len())
            });
        }
        last.end += Self::stride(tail);
        self.len += 1;
    }

    /// The first item from `position` on, with its tail, its position and where to look for the next.
    ///
    /// # Safety
    /// The position is 0, or one that this spool has given.
    pub unsafe fn at(&mut self, position: u64) -> Option<(&mut T, &[u8], [u64; 2])> {
        let mut position = position.max(self.front);
        let (chunk, offset) = loop {
            let chunk = self.chunks.get((position / CHUNK as u64 - self.first_chunk()) as usize)?;
            match position as usize % CHUNK {
                offset if offset < chunk.end => break (chunk, offset),
                offset => position += (CHUNK - offset) as u64,
            }
        };
        // SAFETY: an entry that has not been popped starts there, and its tail follows it.
        unsafe {
            let mut entry = chunk.pages.start().add(offset).cast::<Entry<T>>();
            let tail =
                std::slice::from_raw_parts(entry.add(1).cast().as_ptr(), entry.as_ref().tail);
            let next = position + Self::stride(tail.len()) as u64;
            Some((&mut entry.as_mut().item, tail, [position, next]))
        }
    }

    /// The oldest item, and its tail.
    pub fn front(&mut self) -> Option<(&mut T, &[u8])> {
        // SAFETY: 0 is always allowed.
        unsafe { self.at(0) }.map(|(item, tail, _)| (item, tail))
    }

    /// Drops the oldest item. The last chunk is kept.
    pub fn pop(&mut self) {
        // SAFETY: as above.
        let Some((item, _, [_, next])) = (unsafe { self.at(0) }) else { return };
        // SAFETY: the front moves past it, so it is not read again.
        let item = unsafe { std::ptr::read(item) };
        (self.front, self.len) = (next, self.len - 1);
        if self.chunks.len() > 1 && next as usize % CHUNK == self.chunks[0].end {
            self.chunks.pop_front();
            self.front = next.next_multiple_of(CHUNK as u64);
        }
        drop(item);
    }

    /// Gives `each` the items in turn, for as long as it says so.
    pub fn visit(&mut self, mut each: impl FnMut(&mut T) -> bool) {
        let mut position = 0;
        // SAFETY: the spool has given each position.
        while let Some((item, _, [_, next])) = unsafe { self.at(position) }
            && each(item)
        {
            position = next;
        }
    }
}

impl<T> Drop for Spool<T> {
    fn drop(&mut self) {
        (0..self.len).for_each(|_| self.pop());
    }
}
