//! The real ring, credit word, doorbell and watch, under every schedule and every stale value that
//! the memory model allows. `scripts/suites/loom` runs them.
//!
//! Payloads are plain bytes, so each cell has a stand-in on which `loom` detects data races.
#![cfg(loom)]

use std::panic::catch_unwind;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use loom::cell::Cell;
use loom::thread::{spawn, yield_now};
use photon_core::doorbell::{Doorbell, Watch};
use photon_core::ring::{CELL, Cells, CreditWord, Reader, Writer, cells};
use photon_core::sync::weakening::{Site, take_used, weaken};
use photon_core::sync::{AtomicU64, LightFence, fence};

const CAPACITY: u64 = 4;
const KIND: u8 = 1;
/// The longest body of a record of one cell.
const ONE_CELL: usize = CELL - 8;

fn zeros(count: usize) -> Vec<AtomicU64> {
    (0..count).map(|_| AtomicU64::default()).collect()
}

/// All that one sender shares with its receiver.
struct RingArea {
    words: Vec<AtomicU64>,
    payloads: [Cell<u64>; CAPACITY as usize],
    credit: CreditWord,
    watch: Watch,
}

impl RingArea {
    fn new() -> Rc<Self> {
        // One cell of spill is enough for records of two cells.
        let words = zeros((CAPACITY as usize + 1) * CELL / 8);
        let payloads = std::array::from_fn(|_| Cell::new(0));
        Rc::new(Self { words, payloads, credit: CreditWord::default(), watch: Watch::default() })
    }

    fn cells(&self) -> Cells {
        // SAFETY: the words are zeroed, and each thread keeps the ring area while it uses them.
        unsafe { Cells::new(NonNull::from(&self.words[..]).cast(), CAPACITY) }
    }

    /// Writes a record of `len` bytes whose words are all `value`, once there is room.
    fn send(&self, writer: &mut Writer, len: usize, value: u64) {
        while writer.room() < cells(len) {
            if !self.credit.collect(writer) {
                yield_now();
            }
        }
        self.payloads[(writer.written() % CAPACITY) as usize].set(value);
        writer.open_run(len == ONE_CELL);
        if let Some(slot) = writer.run_slot() {
            slot.set([value]);
            return writer.publish_in_run(slot, KIND, len, 0);
        }
        match cells(len) {
            1 => writer.slot().set([value]),
            _ => writer.slot().set([value; 4]),
        }
        writer.publish(KIND, len, 0);
    }

    /// The next record's length and value, if it is there.
    fn receive(&self, reader: &mut Reader) -> Option<(usize, u64)> {
        reader.open_run(true);
        let record = reader.peek_run().unwrap_or_else(|| reader.peek())?;
        let value = self.payloads[(reader.position() % CAPACITY) as usize].get();
        assert_eq!((record.kind, record.body.get(0)), (KIND, value));
        reader.consume(record);
        Some((record.len, value))
    }

    /// Tells the receiver of what was just stored, as a link does. Returns whether to wake it.
    fn announce(&self, doorbell: Doorbell, rank: usize) -> bool {
        !self.watch.is_surely_polled() && self.watch.must_ring() && doorbell.ring(rank)
    }
}

/// Sends records of these lengths and values through a ring, with credit after each.
fn stream(records: &'static [(usize, u64)]) {
    let area = RingArea::new();
    let sender = area.clone();
    let sending = spawn(move || {
        let mut writer = Writer::new(sender.cells());
        records.iter().for_each(|&(len, value)| sender.send(&mut writer, len, value));
    });
    let mut reader = Reader::polled(area.cells());
    for &record in records {
        while area.receive(&mut reader).inspect(|&found| assert_eq!(found, record)).is_none() {
            yield_now();
        }
        reader.evict_consumed();
        area.credit.give(&mut reader);
    }
    assert!(reader.peek().is_none());
    sending.join().unwrap();
}

fn a_record_is_whole_when_its_header_is_seen() {
    stream(&[(ONE_CELL, 7), (32, 8)]);
}

/// The value 0x102 looks like a header of the second lap, in a cell where one is looked for.
fn a_cell_is_read_before_its_credit_lets_it_be_rewritten() {
    stream(&[(32, 0x102), (32, 5), (ONE_CELL, 6), (ONE_CELL, 7)]);
}

fn a_record_runs_on_into_the_spill() {
    stream(&[(32, 4), (ONE_CELL, 5), (32, 6), (ONE_CELL, 7)]);
}

/// A doorbell's memory.
struct Bell(Vec<AtomicU64>);

impl Bell {
    const RANKS: usize = 66;

    fn new() -> Rc<Self> {
        Rc::new(Self(zeros(Doorbell::words(Self::RANKS))))
    }

    fn of(&self, ranks: usize) -> Doorbell {
        // SAFETY: the words are zeroed, and each thread keeps them while it uses them.
        unsafe { Doorbell::new(NonNull::from(&self.0[..]).cast(), ranks) }
    }

    fn doorbell(&self) -> Doorbell {
        self.of(Self::RANKS)
    }
}

/// The second rank's bit can be taken in an answer to the first rank's ring.
fn each_rank_that_rings_is_named_once_and_after_its_news() {
    let (bell, news) = (Bell::new(), Rc::new([Cell::new(false), Cell::new(false)]));
    let ringers = [64, 65].map(|rank| {
        let (bell, news) = (bell.clone(), news.clone());
        spawn(move || {
            news[rank - 64].set(true);
            assert!(!bell.doorbell().ring(rank), "nobody sleeps");
        })
    });
    let answer = || bell.doorbell().answer(|rank| assert!(news[rank - 64].replace(false)));
    answer();
    ringers.into_iter().for_each(|ringer| ringer.join().unwrap());
    answer();
    assert!(news.iter().all(|news| !news.get()) && !bell.doorbell().is_rung());
}

/// `loom` never reorders two swaps, so here the summary is answered alone, as if there were no
/// ranks, and the rank's bit is then loaded.
fn whoever_clears_the_summary_sees_the_bit_behind_it() {
    let bell = Bell::new();
    let theirs = bell.clone();
    let ringer = spawn(move || theirs.doorbell().ring(0));
    if bell.doorbell().is_rung() {
        bell.of(0).answer(|_| {});
        assert_eq!(bell.0[Doorbell::words(0)].load(Relaxed), 1);
    }
    ringer.join().unwrap();
}

/// Goes to sleep as an engine does, and says whether it has: `look` is its last look at the peer.
fn fall_asleep(area: &RingArea, doorbell: Doorbell, look: impl FnOnce() -> bool) -> bool {
    area.watch.stop_polling();
    // The host's heavy fence.
    fence(SeqCst);
    if look() {
        return false;
    }
    doorbell.sleep();
    !doorbell.is_rung()
}

/// A sleeper that `watched` its sender in this way is woken by a record that it did not find.
fn a_record_wakes_a_sleeper(watched: Option<LightFence>) {
    let (area, bell) = (RingArea::new(), Bell::new());
    watched.inspect(|&fence| area.watch.start_polling(fence));
    let (sender, theirs) = (area.clone(), bell.clone());
    let sending = spawn(move || {
        sender.send(&mut Writer::new(sender.cells()), ONE_CELL, 7);
        sender.announce(theirs.doorbell(), 65)
    });
    let mut reader = Reader::polled(area.cells());
    let asleep = fall_asleep(&area, bell.doorbell(), || area.receive(&mut reader).is_some());
    assert!(sending.join().unwrap() || !asleep, "the wake-up is lost");
}

/// The writer of a full ring sleeps, and its reader takes the part of the sender.
fn returned_credit_wakes_a_sleeper() {
    let (area, bell) = (RingArea::new(), Bell::new());
    let mut writer = Writer::new(area.cells());
    (0..2).for_each(|_| area.send(&mut writer, 32, 7));
    area.watch.start_polling(LightFence { asymmetric: true });
    let (receiver, theirs) = (area.clone(), bell.clone());
    let reading = spawn(move || {
        let mut reader = Reader::polled(receiver.cells());
        receiver.receive(&mut reader).unwrap();
        receiver.credit.give(&mut reader);
        receiver.announce(theirs.doorbell(), 0)
    });
    let asleep = fall_asleep(&area, bell.doorbell(), || area.credit.collect(&mut writer));
    assert!(reading.join().unwrap() || !asleep, "the wake-up is lost");
}

fn of_two_that_ring_one_wakes_the_sleeper() {
    let bell = Bell::new();
    bell.doorbell().sleep();
    let theirs = bell.clone();
    let other = spawn(move || theirs.doorbell().ring(1));
    assert_ne!(bell.doorbell().ring(0), other.join().unwrap());
}

/// A sender whose watch has started and stopped polling is still polled, or has rung.
fn a_watch_that_stops_polling_loses_no_record() {
    let (area, bell, light) = (RingArea::new(), Bell::new(), LightFence { asymmetric: false });
    let (sender, theirs) = (area.clone(), bell.clone());
    let sending = spawn(move || {
        sender.send(&mut Writer::new(sender.cells()), ONE_CELL, 7);
        sender.watch.must_ring() && !theirs.doorbell().ring(0)
    });
    area.watch.start_polling(light);
    area.watch.stop_polling();
    fence(SeqCst);
    let found = area.receive(&mut Reader::polled(area.cells())).is_some();
    assert_eq!(sending.join().unwrap(), bell.doorbell().is_rung());
    assert!(found || bell.doorbell().is_rung(), "the record is lost");
}

macro_rules! models {
    ($($name:ident $(($argument:expr))?,)*) => {
        [$((stringify!($name $(($argument))?), (|| $name($($argument)?)) as fn())),*]
    };
}

fn check(model: fn(), weakened: Option<Site>) {
    weaken(weakened);
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(model);
}

/// Every model passes. Then each ordering that they have used is weakened in turn, and some model
/// has to fail: so each is needed, and the models are able to tell.
#[test]
fn the_models_pass_and_fail_without_any_one_ordering() {
    let models = models![
        a_record_is_whole_when_its_header_is_seen,
        whoever_clears_the_summary_sees_the_bit_behind_it,
        a_record_wakes_a_sleeper(None),
        a_record_wakes_a_sleeper(Some(LightFence { asymmetric: true })),
        a_record_wakes_a_sleeper(Some(LightFence { asymmetric: false })),
        returned_credit_wakes_a_sleeper,
        of_two_that_ring_one_wakes_the_sleeper,
        a_watch_that_stops_polling_loses_no_record,
        a_cell_is_read_before_its_credit_lets_it_be_rewritten,
        a_record_runs_on_into_the_spill,
        each_rank_that_rings_is_named_once_and_after_its_news,
    ];
    let used = models.map(|(name, model)| {
        check(model, None);
        println!("passes: {name}");
        take_used()
    });
    let mut sites = used.concat();
    sites.sort();
    sites.dedup();
    assert!(sites.len() >= 14, "the models reach only {sites:?}");

    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    sites.retain(|site| {
        let mut able = models.iter().zip(&used).filter(|(_, used)| used.contains(site));
        let failing =
            able.find(|((_, model), _)| catch_unwind(|| check(*model, Some(site))).is_err());
        failing.inspect(|((name, _), _)| println!("fails without {site}: {name}")).is_none()
    });
    std::panic::set_hook(report);
    assert!(sites.is_empty(), "no model needs the orderings at {sites:#?}");
}
