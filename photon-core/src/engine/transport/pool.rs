//! Where the copies of long messages wait for their receivers. A neighbour's are in this rank's arena.

use std::sync::Arc;

use crate::Result;
use crate::host::Pages;

const SMALLEST: usize = 256 << 10;

struct Segment {
    pages: Box<dyn Pages>,
    len: usize,
    arena_offset: Option<u64>,
}

/// Some bytes of the pool, until it is dropped.
pub struct Lease {
    segment: Arc<Segment>,
    offset: usize,
}

impl Lease {
    pub fn start(&self) -> *mut u8 {
        self.segment.pages.start().as_ptr().wrapping_add(self.offset)
    }

    /// The offset and the length of its pages in the arena, and its offset in those.
    pub fn in_arena(&self) -> Option<([u64; 2], u64)> {
        Some(([self.segment.arena_offset?, self.segment.len as u64], self.offset as u64))
    }
}

/// A segment serves one peer until all its leases are back, so a slow peer holds up no other's.
struct Entry {
    segment: Arc<Segment>,
    peer: usize,
    used: usize,
    /// Whether it has been used since the last trim.
    lately: bool,
}

#[derive(Default)]
pub struct Pool(Vec<Entry>);

impl Pool {
    /// Room for `len` bytes that go to `peer`. New pages come with their offset if they are `shared`.
    pub fn lease(
        &mut self,
        (peer, shared): (usize, bool),
        len: usize,
        allocate: impl FnOnce(usize) -> Result<(Box<dyn Pages>, Option<u64>)>,
    ) -> Result<Lease> {
        let mut held = 0;
        for entry in &mut self.0 {
            entry.used *= usize::from(Arc::strong_count(&entry.segment) > 1);
            held += if entry.peer == peer { entry.used } else { 0 };
        }
        let fits = |(_, entry): &(usize, &Entry)| {
            (entry.used == 0 || entry.peer == peer)
                && entry.segment.arena_offset.is_some() == shared
                && entry.used + len <= entry.segment.len
        };
        let best = self
            .0
            .iter()
            .enumerate()
            .filter(fits)
            .min_by_key(|(_, entry)| entry.segment.len - entry.used);
        let index = match best {
            Some((index, _)) => index,
            None => {
                // Those that are too small would only pile up under messages that grow.
                self.0.retain(|entry| entry.used > 0 || entry.segment.len >= len);
                let size = crate::spare::capacity_for(len.max(held).max(SMALLEST));
                let (pages, arena_offset) = allocate(size)?;
                let segment = Arc::new(Segment { pages, len: size, arena_offset });
                self.0.push(Entry { segment, peer, used: 0, lately: true });
                self.0.len() - 1
            }
        };
        let entry = &mut self.0[index];
        let offset = entry.used;
        (entry.peer, entry.lately, entry.used) = (peer, true, offset + len.next_multiple_of(64));
        Ok(Lease { segment: entry.segment.clone(), offset })
    }

    /// Frees the segments that were not used since the last call, and says whether any are left.
    pub fn trim(&mut self) -> bool {
        self.0.retain_mut(|entry| {
            std::mem::take(&mut entry.lately) || Arc::strong_count(&entry.segment) > 1
        });
        !self.0.is_empty()
    }
}
