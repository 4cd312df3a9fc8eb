//! A single-writer, single-reader ring of records, with credit. Ledgers and control rings are both
//! such rings.
//!
//! A record is a header word and a body, and takes a whole number of cells. It never wraps: one
//! that starts near the end runs on into the [`SPILL`] behind the ring, and the cells at the start
//! that it stands for are skipped. Positions count cells, and only grow.
//!
//! The header's low byte is a tag that changes with each lap, so a reader that shares memory with
//! the writer finds a record by looking at one word. Over a network the reader looks no further
//! than the arrival mark, since a device may place a write's bytes in any order.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{AtomicU64, prefetch};

/// The bytes in a cell.
pub const CELL: usize = 32;
/// The bytes behind a ring into which a record may run on.
pub const SPILL: usize = 3200;
/// The longest body.
pub const MAX_BODY: usize = SPILL - 8;

const CELL_WORDS: usize = CELL / 8;

/// The cells that a record with a body of `len` bytes takes.
#[inline(always)]
pub const fn cells(len: usize) -> u64 {
    (8 + len).div_ceil(CELL) as u64
}

/// A ring's memory.
#[derive(Clone, Copy)]
pub struct Cells {
    words: NonNull<AtomicU64>,
    mask: u64,
    shift: u32,
}

impl Cells {
    /// A ring of `capacity` cells, a power of two, that has no memory yet. A reader finds it
    /// empty; nothing may be written.
    pub(crate) fn absent(capacity: u64) -> Self {
        Self { words: NonNull::dangling(), mask: capacity - 1, shift: capacity.trailing_zeros() }
    }

    /// The ring of `capacity` cells, a power of two, at `words`.
    ///
    /// # Safety
    /// The cells and the spill start zeroed, and are valid whenever the ring is used.
    pub unsafe fn new(words: NonNull<AtomicU64>, capacity: u64) -> Self {
        Self { words, ..Self::absent(capacity) }
    }

    #[inline(always)]
    fn at(&self, position: u64) -> Slot {
        Slot(self.words.as_ptr().wrapping_add((position & self.mask) as usize * CELL_WORDS))
    }

    /// The run from `position` up to `limit`, short of the ring's last cell.
    #[inline(always)]
    fn run(&self, position: u64, limit: u64) -> Run {
        Run { end: limit.min(position | self.mask), tag: self.tag(position) }
    }

    #[inline(always)]
    fn tag(&self, position: u64) -> u8 {
        ((position >> self.shift) as u8).wrapping_add(1)
    }
}

/// The place of one record. It is used only between finding it and publishing or consuming it.
#[derive(Clone, Copy)]
pub struct Slot(*const AtomicU64);

impl Slot {
    #[inline(always)]
    fn word(&self, index: usize) -> &AtomicU64 {
        debug_assert!(index * 8 < SPILL);
        // SAFETY: a slot lies in a ring, and the spill leaves room for the longest record.
        unsafe { &*self.0.add(index) }
    }

    #[inline(always)]
    fn seal(self, tag: u8, kind: u8, len: usize, aux: u32) {
        let header = u64::from(aux) << 32 | (len as u64) << 16 | u64::from(kind) << 8;
        // Release: pairs with the Acquire in `header`, so the body is visible before the tag.
        self.word(0).store(header | u64::from(tag), Release);
    }

    /// The tag, and the record that is here if the tag is the right one.
    #[inline(always)]
    fn header(self) -> (u8, Record) {
        let header = self.word(0).load(Acquire);
        let (kind, len) = ((header >> 8) as u8, usize::from((header >> 16) as u16));
        (header as u8, Record { kind, len, aux: (header >> 32) as u32, body: self })
    }

    /// Word `index` of the body.
    #[inline(always)]
    pub fn get(self, index: usize) -> u64 {
        self.word(1 + index).load(Relaxed)
    }

    /// Fills the body's first words.
    #[inline(always)]
    pub fn set(self, words: impl IntoIterator<Item = u64>) {
        for (index, word) in words.into_iter().enumerate() {
            self.word(1 + index).store(word, Relaxed);
        }
    }

    /// The body from byte `offset` on.
    #[inline(always)]
    pub fn bytes(self, offset: usize) -> *mut u8 {
        self.0.cast::<u8>().cast_mut().wrapping_add(8 + offset)
    }
}

/// A record that has arrived. Its length has been checked against [`MAX_BODY`].
#[derive(Clone, Copy)]
pub struct Record {
    /// What it is.
    pub kind: u8,
    /// The length of its body.
    pub len: usize,
    /// A value whose meaning depends on the kind.
    pub aux: u32,
    /// Its body.
    pub body: Slot,
}

impl Record {
    /// The kind given to bytes that no writer can have meant.
    pub const GARBAGE: u8 = 0;
}

/// The writing end. Invariant: `freed <= written <= limit`, where `limit = freed + capacity`.
pub struct Writer {
    ring: Cells,
    written: u64,
    limit: u64,
    /// The end of the last record that reached the end of the ring.
    lap_end: u64,
    run: Run,
}

/// The positions before `end`, at which a record of one cell needs no other check and has this tag.
#[derive(Clone, Copy, Default)]
struct Run {
    end: u64,
    tag: u8,
}

impl Writer {
    /// The writer of an empty ring.
    pub fn new(ring: Cells) -> Self {
        Self { ring, written: 0, limit: ring.mask + 1, lap_end: 0, run: Run::default() }
    }

    /// The cells that may be written.
    #[inline(always)]
    pub fn room(&self) -> u64 {
        self.limit - self.written
    }

    /// The position of the next record.
    #[inline(always)]
    pub fn written(&self) -> u64 {
        self.written
    }

    /// Asks for a cache line that will be written soon.
    #[inline(always)]
    pub(crate) fn prefetch(&self, cells: u64) {
        crate::sync::prefetch_write(self.ring.at(self.written + cells).0.cast());
    }

    /// The position up to which the reader has returned credit.
    pub fn freed(&self) -> u64 {
        self.limit - self.capacity()
    }

    /// The ring's size in cells.
    pub fn capacity(&self) -> u64 {
        self.ring.mask + 1
    }

    pub(crate) fn lap_end(&self) -> u64 {
        self.lap_end
    }

    /// Takes credit up to `freed`, and says whether that is news. Old or impossible values are
    /// ignored.
    #[inline]
    pub fn credit(&mut self, freed: u64) -> bool {
        let news = self.freed() < freed && freed <= self.written;
        if news {
            self.limit = freed + self.capacity();
        }
        news
    }

    /// Lets [`run_slot`](Self::run_slot) give out the room there is, short of the ring's last cell,
    /// or stops it.
    #[inline]
    pub fn open_run(&mut self, open: bool) {
        self.run = self.ring.run(self.written, if open { self.limit } else { 0 });
    }

    /// The place for a record of one cell, if the run has room.
    #[inline(always)]
    pub fn run_slot(&self) -> Option<Slot> {
        (self.written < self.run.end).then(|| self.slot())
    }

    /// As [`publish`](Self::publish), for a record in [`run_slot`](Self::run_slot).
    #[inline(always)]
    pub fn publish_in_run(&mut self, slot: Slot, kind: u8, len: usize, aux: u32) {
        debug_assert!(cells(len) == 1 && self.run.tag == self.ring.tag(self.written));
        slot.seal(self.run.tag, kind, len, aux);
        self.written += 1;
    }

    /// Where the next record is built, once there is [`room`](Self::room) for it.
    #[inline(always)]
    pub fn slot(&self) -> Slot {
        self.ring.at(self.written)
    }

    /// Hands the record in [`slot`](Self::slot), with a body of `len` bytes, to the reader.
    #[inline(always)]
    pub fn publish(&mut self, kind: u8, len: usize, aux: u32) {
        debug_assert!(len <= MAX_BODY && cells(len) <= self.room());
        let (start, end) = (self.written, self.written + cells(len));
        self.ring.at(start).seal(self.ring.tag(start), kind, len, aux);
        self.written = end;
        if (start ^ end) > self.ring.mask {
            self.lap_end = end;
        }
    }
}

/// The reading end. Invariant: `returned <= read <= arrived`.
pub struct Reader {
    ring: Cells,
    read: u64,
    returned: u64,
    /// The arrival mark; `POLLED` where the writer shares the memory.
    arrived: u64,
    run: Run,
}

const POLLED: u64 = u64::MAX;
const SHUT: u64 = u64::MAX / 2;

impl Reader {
    /// The reader of a ring that a CPU writes in place.
    pub fn polled(ring: Cells) -> Self {
        Self { arrived: POLLED, ..Self::marked(ring) }
    }

    /// The reader of a ring that a device writes, which sees only what is marked as arrived.
    pub fn marked(ring: Cells) -> Self {
        Self { ring, read: 0, returned: 0, arrived: 0, run: Run::default() }
    }

    /// The position of the next record.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.read
    }

    /// The arrival mark.
    pub fn arrived(&self) -> u64 {
        self.arrived
    }

    /// The position up to which credit has been returned.
    pub fn returned(&self) -> u64 {
        self.returned
    }

    /// The position up to which the writer may have written.
    #[inline]
    pub fn credited(&self) -> u64 {
        self.returned + self.ring.mask + 1
    }

    /// Moves the arrival mark on to `position`, unless that is more than the writer had credit for.
    pub fn mark(&mut self, position: u64) {
        if self.arrived != SHUT && self.arrived < position && position <= self.credited() {
            self.arrived = position;
        }
    }

    /// Makes the ring empty for good.
    pub fn shut(&mut self) {
        (self.read, self.returned, self.arrived) = (SHUT, SHUT, SHUT);
    }

    /// The next record, if it is there.
    #[inline(always)]
    pub fn peek(&self) -> Option<Record> {
        self.at(self.read)
    }

    /// The record at `position`: the reader's own, or the end of an unconsumed record.
    #[inline(always)]
    pub fn at(&self, position: u64) -> Option<Record> {
        if position >= self.arrived {
            return None;
        }
        let (tag, record) = self.ring.at(position).header();
        let garbage = Record { kind: Record::GARBAGE, len: 0, ..record };
        if tag != self.ring.tag(position) {
            return (self.arrived != POLLED).then_some(garbage);
        }
        if record.len > MAX_BODY {
            return Some(garbage);
        }
        (position + cells(record.len) <= self.arrived).then_some(record)
    }

    /// Lets [`peek_run`](Self::peek_run) look as far as no credit falls due, or stops it.
    #[inline]
    pub fn open_run(&mut self, open: bool) {
        let limit = self.arrived.min(self.returned + self.ring.mask / 4);
        self.run = self.ring.run(self.read, if open { limit } else { 0 });
    }

    /// As [`peek`](Self::peek) inside the run, but without checking the record's length. The outer
    /// `None` is the end of the run.
    #[inline(always)]
    pub fn peek_run(&self) -> Option<Option<Record>> {
        (self.read < self.run.end).then(|| {
            let (tag, record) = self.ring.at(self.read).header();
            (tag == self.run.tag).then_some(record)
        })
    }

    /// Passes a record of one cell that [`peek_run`](Self::peek_run) gave.
    #[inline(always)]
    pub fn consume_in_run(&mut self) {
        self.read += 1;
    }

    /// Whether a polled ring's next header is not there yet.
    #[inline(always)]
    pub fn is_silent(&self) -> bool {
        self.ring.at(self.read).header().0 != self.ring.tag(self.read)
    }

    /// If a polled ring is silent: the word where the next header comes, and its value until then.
    pub(crate) fn silence(&self) -> Option<(*const AtomicU64, u64)> {
        let slot = Some(self.ring.at(self.read)).filter(|_| self.arrived == POLLED)?;
        let value = slot.word(0).load(Relaxed);
        (value as u8 != self.ring.tag(self.read)).then_some((slot.0, value))
    }

    /// The record at `position`, looking ahead. Unlike [`at`](Self::at), it never mistakes the
    /// body of an unconsumed record for a header one lap on.
    pub fn ahead(&self, position: u64) -> Option<Record> {
        (position < self.credited()).then(|| self.at(position))?
    }

    /// Asks for the cache line `cells` cells on.
    #[inline(always)]
    pub(crate) fn prefetch(&self, cells: u64) {
        prefetch(self.ring.at(self.read + cells).0.cast());
    }

    /// Passes the record that [`peek`](Self::peek) gave.
    #[inline(always)]
    pub fn consume(&mut self, record: Record) {
        let end = self.read + cells(record.len);
        // A body's bytes may look like the next lap's tag, in a cell where a header will be
        // looked for. That is rare, so the reader hardly ever writes to the ring. Behind an arrival
        // mark no such cell is left.
        for position in self.read + 1..if self.arrived == POLLED { end } else { 0 } {
            let (cell, tag) = (self.ring.at(position), self.ring.tag(position));
            if cell.word(0).load(Relaxed) as u8 == tag.wrapping_add(1) {
                cell.word(0).store(tag.into(), Relaxed);
            }
        }
        self.read = end;
    }

    /// Whether a batch of credit is due. A record is under three quarters of a ring, so a writer
    /// that lacks room gets it once the reader has caught up.
    #[inline(always)]
    pub fn owes_credit(&self) -> bool {
        self.read - self.returned > self.ring.mask / 4
    }

    /// Stores into each cache line that has been consumed and not yet credited, which takes it out
    /// of the writer's cache. No header is touched.
    pub fn evict_consumed(&self) {
        // An odd cell ends its line.
        for position in (self.returned | 1..self.read).step_by(2) {
            self.ring.at(position).set([0]);
        }
    }

    /// The position to tell the writer, through a [`CreditWord`] or by a device's write.
    pub fn take_credit(&mut self) -> u64 {
        self.returned = self.read;
        self.returned
    }
}

/// The word through which a reader returns credit to a writer that shares its memory.
#[derive(Default)]
#[repr(transparent)]
pub struct CreditWord(AtomicU64);

impl CreditWord {
    /// Returns the credit for all that `reader` has consumed.
    #[inline]
    pub fn give(&self, reader: &mut Reader) {
        // Release: pairs with the Acquire below, so the cells were read before they are rewritten.
        self.0.store(reader.take_credit(), Release);
    }

    /// Hands that credit to `writer`, and says whether it is news.
    #[inline]
    pub fn collect(&self, writer: &mut Writer) -> bool {
        writer.credit(self.0.load(Acquire))
    }
}
