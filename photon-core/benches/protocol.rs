//! What the protocol's parts cost on one CPU, with no cache line on the move.

use std::hint::black_box;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use criterion::{BenchmarkId, Criterion, Throughput};
use photon_core::doorbell::Doorbell;
use photon_core::rcq::Code64;
use photon_core::ring::{CELL, Cells, CreditWord, Reader, SPILL, Writer, cells};

fn zeros(count: usize) -> Vec<AtomicU64> {
    (0..count).map(|_| AtomicU64::new(0)).collect()
}

fn codes(criterion: &mut Criterion) {
    criterion.bench_function("rcq/decode and encode", |bencher| {
        bencher.iter(|| black_box(Code64::decode(black_box(0x89ab_cdef_d234_5678))).encode());
    });
}

/// One record, written, read and credited.
fn ring(criterion: &mut Criterion) {
    const CAPACITY: u64 = 1024;
    let mut group = criterion.benchmark_group("ring");
    for len in [8, 256, 2048] {
        let words = zeros((CAPACITY as usize * CELL + SPILL) / 8);
        // SAFETY: the cells and the spill are zeroed, and outlive both ends.
        let ring = unsafe { Cells::new(NonNull::from(&words[..]).cast(), CAPACITY) };
        let (mut writer, mut reader) = (Writer::new(ring), Reader::polled(ring));
        let (credit, mut payload) = (CreditWord::default(), vec![0u8; len]);
        let mut pass = || {
            if writer.room() < cells(len) {
                assert!(credit.collect(&mut writer));
            }
            // SAFETY: there is room for the record.
            unsafe { writer.slot().bytes(0).copy_from(payload.as_ptr(), len) };
            writer.publish(1, len, 0);
            let record = reader.peek().expect("the record just written");
            // SAFETY: the record is as long as the payload.
            unsafe { record.body.bytes(0).copy_to(black_box(payload.as_mut_ptr()), len) };
            reader.consume(record);
            if reader.owes_credit() {
                credit.give(&mut reader);
            }
        };
        group.throughput(Throughput::Bytes(len as u64));
        group.bench_function(BenchmarkId::new("record", len), |bencher| bencher.iter(&mut pass));
    }
}

fn doorbell(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("doorbell");
    for ranks in [2, 65_536] {
        let words = zeros(Doorbell::words(ranks));
        // SAFETY: the words are zeroed, and outlive it.
        let doorbell = unsafe { Doorbell::new(NonNull::from(&words[..]).cast(), ranks) };
        group.bench_function(BenchmarkId::new("silent", ranks), |bencher| {
            bencher.iter(|| doorbell.is_rung());
        });
        group.bench_function(BenchmarkId::new("ring and answer", ranks), |bencher| {
            bencher.iter(|| {
                doorbell.ring(ranks - 1);
                doorbell.answer(|rank| _ = black_box(rank));
            });
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    [codes, ring, doorbell].into_iter().for_each(|benchmarks| benchmarks(&mut criterion));
    criterion.final_summary();
}
