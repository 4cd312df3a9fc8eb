//! Seeded properties of the RCQ codes, and of a ring's credit and wrap.
#![cfg(not(loom))]

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use photon_core::rcq::{Code32, Code64, Cursor};
use photon_core::ring::{CELL, Cells, CreditWord, MAX_BODY, Reader, Record, SPILL, Writer, cells};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn code([notify, packed, two_puts]: [bool; 3], cursor: u64, rank: u16) -> Code32 {
    Code32 { notify, packed, two_puts, cursor: Cursor::new(cursor).unwrap(), rank }
}

#[test]
fn the_codes_are_those_of_the_original_photon() {
    for (code, bits) in [
        (code([true, true, false], 4660, 22136), 0xd234_5678),
        (code([true, false, true], 8191, 65535), 0xbfff_ffff),
        (code([false, false, true], 0, 0), 0x2000_0000),
    ] {
        assert_eq!((code.encode(), Code32::decode(bits)), (bits, code));
    }
    let wide = Code64 { low: code([false; 3], 0, 0), cursor: 0x89ab_cdef };
    assert_eq!((wide.encode(), Code64::decode(0x89ab_cdef << 32)), (0x89ab_cdef_0000_0000, wide));
    assert_eq!(Cursor::new(8192), None);
}

/// The smallest ledger.
const CAPACITY: u64 = 256;

/// A ring with both its ends, beside a queue that says what it must hold.
struct Ring {
    writer: Writer,
    reader: Reader,
    credit: CreditWord,
    unread: VecDeque<(Vec<u8>, u32)>,
    _words: Vec<AtomicU64>,
}

impl Ring {
    fn new(reader: fn(Cells) -> Reader) -> Self {
        let count = (CAPACITY as usize * CELL + SPILL) / 8;
        let words: Vec<_> = (0..count).map(|_| AtomicU64::new(0)).collect();
        // SAFETY: the cells and the spill are zeroed, and live as long as both ends.
        let ring = unsafe { Cells::new(NonNull::from(&words[..]).cast(), CAPACITY) };
        let (credit, unread) = Default::default();
        Self { writer: Writer::new(ring), reader: reader(ring), credit, unread, _words: words }
    }

    /// Writes a record if there is room. Its bytes are all the tag of a lap `laps` further on, so
    /// that every cell of its body will look like a header.
    fn write(&mut self, len: usize, laps: u8) -> bool {
        if self.writer.room() < cells(len) {
            return false;
        }
        let position = self.writer.written();
        let (body, aux) =
            (vec![((position / CAPACITY) as u8).wrapping_add(laps); len], position as u32);
        // SAFETY: there is room for the record.
        unsafe { self.writer.slot().bytes(0).copy_from(body.as_ptr(), len) };
        self.writer.open_run(cells(len) == 1);
        match self.writer.run_slot() {
            Some(slot) => self.writer.publish_in_run(slot, 1, len, aux),
            None => self.writer.publish(1, len, aux),
        }
        self.unread.push_back((body, aux));
        true
    }

    /// Reads the next record, which must be there if one was written, and returns credit that is due.
    fn read(&mut self) -> bool {
        self.reader.open_run(true);
        let (quick, found) = (self.reader.peek_run(), self.reader.peek());
        assert!(quick.is_none_or(|quick| quick.is_some() == found.is_some()));
        assert_eq!(found.map(contents), self.unread.pop_front());
        found.into_iter().for_each(|record| self.reader.consume(record));
        if self.reader.owes_credit() {
            // Only some CPUs' readers do this.
            if self.reader.position().is_multiple_of(3) {
                self.reader.evict_consumed();
            }
            self.credit.give(&mut self.reader);
        }
        found.is_some()
    }
}

fn contents(record: Record) -> (Vec<u8>, u32) {
    assert_eq!(record.kind, 1);
    // SAFETY: the body is inside the ring, and nothing is written meanwhile.
    (unsafe { std::slice::from_raw_parts(record.body.bytes(0), record.len) }.to_vec(), record.aux)
}

fn length() -> impl Strategy<Value = usize> {
    prop_oneof![0..=24usize, 0..=200usize, 0..=MAX_BODY, Just(MAX_BODY)]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn each_field_has_its_own_bits(flags: [bool; 3], cursor in 0..8192u64, rank: u16, wide: u32) {
        let [kind, lead, flag] = flags.map(u64::from);
        let bits = (((kind * 2 + lead) * 2 + flag) * 8192 + cursor) * 65536 + u64::from(rank);
        let low = code(flags, cursor, rank);
        prop_assert_eq!(u64::from(low.encode()), bits);
        prop_assert_eq!(Code64 { low, cursor: wide }.encode(), (u64::from(wide) << 32) + bits);
    }

    #[test]
    fn any_bits_are_a_code(bits: u64) {
        prop_assert_eq!(Code64::decode(bits).encode(), bits);
        prop_assert_eq!(Code64::decode(bits).low, Code32::decode(bits as u32));
    }

    #[test]
    fn no_position_spills_into_the_flag(position in prop_oneof![0..20_000u64, any::<u64>()]) {
        let cursor = Cursor::wrapping(position);
        prop_assert_eq!(u64::from(Code32 { cursor, ..Code32::decode(0) }.encode()), (position % 8192) << 16);
        prop_assert_eq!(Cursor::new(position), (position < 8192).then_some(cursor));
    }

    #[test]
    fn a_ring_is_a_queue_however_its_ends_and_its_credit_take_turns(
        steps in vec((0..5u8, length(), 0..4u8), 0..300),
    ) {
        let mut ring = Ring::new(Reader::polled);
        for (step, len, laps) in steps {
            match step {
                0 | 1 => _ = ring.write(len, laps),
                2 | 3 => _ = ring.read(),
                _ => _ = ring.credit.collect(&mut ring.writer),
            }
            let (written, freed) = (ring.writer.written(), ring.writer.freed());
            prop_assert!(freed <= ring.reader.position() && written <= freed + CAPACITY);
            // Looking ahead finds the unread records, and nothing behind them.
            let mut position = ring.reader.position();
            for (body, aux) in &ring.unread {
                let record = ring.reader.ahead(position).map(|record| (record.len, record.aux));
                prop_assert_eq!(record, Some((body.len(), *aux)));
                position += cells(body.len());
            }
            prop_assert!(position == written && ring.reader.ahead(position).is_none());
        }
    }

    #[test]
    fn a_writer_has_room_once_the_reader_has_caught_up(records in vec((length(), 0..4u8), 1..9)) {
        // Enough laps for the tag to come round.
        let mut ring = Ring::new(Reader::polled);
        for &(len, laps) in records.iter().cycle().take(if records.len() == 8 { 3000 } else { 100 }) {
            if !ring.write(len, laps) {
                while ring.read() {}
                ring.credit.collect(&mut ring.writer);
                prop_assert!(ring.write(len, laps));
            }
        }
    }

    #[test]
    fn credit_is_taken_only_for_what_was_written(
        lengths in vec(length(), 0..8),
        offers in vec(prop_oneof![0..300u64, any::<u64>()], 0..20),
    ) {
        let mut ring = Ring::new(Reader::polled);
        lengths.into_iter().for_each(|len| _ = ring.write(len, 0));
        let (written, mut freed) = (ring.writer.written(), 0);
        for offer in offers {
            let good = freed < offer && offer <= written;
            freed = if good { offer } else { freed };
            prop_assert_eq!(ring.writer.credit(offer), good);
            prop_assert_eq!(ring.writer.room(), CAPACITY + freed - written);
        }
    }

    #[test]
    fn a_record_is_seen_only_when_all_of_it_is_marked(len in length(), marks in vec(0..400u64, 1..9)) {
        let (mut ring, mut arrived) = (Ring::new(Reader::marked), 0);
        ring.write(len, 0);
        for mark in marks {
            ring.reader.mark(mark);
            arrived = if mark <= CAPACITY { mark.max(arrived) } else { arrived };
            prop_assert_eq!(ring.reader.peek().is_some(), arrived >= cells(len));
        }
    }
}
