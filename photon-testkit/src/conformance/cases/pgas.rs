//! Vectored and strided transfers, fences, signals and waiting for a word.

use photon::{Part, Stride};

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(vectored_parts_move_under_one_completion),
    case!(a_strided_column_goes_there_and_back),
    case!(a_fence_orders_puts_to_the_same_bytes),
    case!(a_get_does_not_pass_a_put_that_is_flushed_or_fenced).once(),
    case!(a_signal_follows_its_bytes),
    case!(wait_until_sees_a_small_put_and_leaves_its_id),
    case!(a_loop_of_loads_sees_a_put).once(),
];

fn vectored_parts_move_under_one_completion(r: &mut Rank) {
    const LEN: usize = 60_000;
    let ((inbox, all), next) = (r.expose(LEN), r.next);
    let parts =
        [(0, 50_001, 1), (1, 9, 0), (3, 100, 40_000), (41_000, 3, 77), (50_000, 45_001, 3000)]
            .map(|(local, remote, len)| Part { local, remote, len });
    let (data, total) = (pattern(5, LEN), parts.iter().map(|part| part.len).sum());
    let (mut there, mut back) = (vec![0; LEN], vec![0; LEN]);
    for Part { local, remote, len } in parts {
        there[remote + 1..][..len].copy_from_slice(&data[local..][..len]);
        back[local..][..len].copy_from_slice(&data[local..][..len]);
    }
    let (source, landing, place) = (r.photon.buffer(data).unwrap(), r.region(LEN), all[next].at(1));
    r.post(|e| e.put_vectored(next, &source, place, &parts, Notify::both(1, 2)));
    assert_eq!((r.remote().brief(), r.local().brief()), ((r.previous, 2, total), (next, 1, total)));
    assert_holds(&inbox, 0, &there);
    r.barrier();
    r.post(|e| e.get_vectored(next, &landing, place, &parts, Notify::both(3, 4)));
    assert_eq!(r.local().brief(), (next, 3, total));
    assert_holds(&landing, 0, &back);
    assert_eq!(r.remote().brief(), (r.previous, 4, total));
    r.post(|e| e.put_vectored(next, &source, place, &[], Notify::remote(5)));
    assert_eq!(r.remote().brief(), (r.previous, 5, 0));
}

fn a_strided_column_goes_there_and_back(r: &mut Rank) {
    let stride = Stride { count: 150, len: 7, local: 7, remote: 33 };
    let ((matrix, all), next, column) = (r.expose(150 * 33), r.next, pattern(6, 150 * 7));
    r.post(|e| e.put_strided(next, &column, all[next].at(2), stride, Notify::remote(1)));
    assert_eq!(r.remote().len, column.len());
    let rows: Vec<_> = column.chunks(7).map(|cell| [&[0; 2], cell, &[0; 24]].concat()).collect();
    assert_holds(&matrix, 0, &rows.concat());
    r.barrier();
    let mut back = r.photon.buffer(vec![0u8; column.len()]).unwrap();
    r.post(|e| e.get_strided(next, &mut back, all[next].at(2), stride, Notify::local(2)));
    assert_eq!(r.local().id, 2);
    assert_same(back.as_slice().unwrap(), &column);
}

fn a_fence_orders_puts_to_the_same_bytes(r: &mut Rank) {
    let count = r.count(90);
    let ((inbox, all), next) = (r.expose(count * 4096), r.next);
    // Each path comes both before and after each other one.
    let paths = [(8, Notify::remote(0)), (8, Notify::NONE), (4096, Notify::NONE)];
    let mut ids = 0;
    for slot in 0..count {
        for (path, byte) in [(slot % 3, 1u8), (slot / 3 % 3, 2)] {
            let ((len, notify), to) = (paths[path], all[next].at(slot * 4096));
            r.post(|e| e.put_with_completion(next, &[byte; 4096][..len], to, notify));
            r.post(|e| e.fence(next));
            ids += usize::from(path == 0);
        }
    }
    r.endpoint.flush(next).unwrap();
    (0..ids).for_each(|_| assert_eq!(r.remote().len, 8));
    r.barrier();
    (0..count).for_each(|slot| assert_holds(&inbox, slot * 4096, &[2; 8]));
}

/// Partners each count a word up, and read the other's after every step. Of any two steps, one by
/// each, at least one sees the other. A CPU's store buffer alone would break that.
fn a_get_does_not_pass_a_put_that_is_flushed_or_fenced(r: &mut Rank) {
    let ((_words, all), partner) = (r.expose(256), r.me ^ 1);
    let count = if r.is_on_shared_memory() { 100_000 } else { return };
    let (home, word) = (r.me & !1, |rank: usize| all[rank & !1].at(rank % 2 * 128));
    let (mine, theirs, mut seen) = (word(r.me), word(partner), vec![[0u32]; count]);
    r.endpoint.put(home, &[0u32], mine).unwrap();
    r.barrier();
    for (step, seen) in (1u32..).zip(&mut seen) {
        r.endpoint.put(home, &[step], mine).unwrap();
        match step % 2 {
            0 => r.endpoint.flush_all().unwrap(),
            _ => r.endpoint.fence(home).unwrap(),
        }
        r.endpoint.get(home, seen, theirs).unwrap();
    }
    // What a step saw is recorded in the region, so that the partner can fetch it.
    let (record, records) = r.expose(4 * count);
    record.write(0, &seen).unwrap();
    r.barrier();
    let mut seen_there = vec![0u32; count];
    r.endpoint.get(partner, &mut seen_there, records[partner].at(0)).unwrap();
    for (step, [missed]) in (1u32..).zip(seen) {
        let there = seen_there.get(missed as usize).copied().unwrap_or(step);
        assert!(there >= step, "steps {step} and {} both miss the other", missed + 1);
    }
}

fn a_loop_of_loads_sees_a_put(r: &mut Rank) {
    let (inbox, all) = r.expose(8);
    let next = r.next;
    r.endpoint.put(next, &[1u8], all[next].at(0)).unwrap();
    while inbox.load::<u8>(0).unwrap() == 0 {}
}

fn a_signal_follows_its_bytes(r: &mut Rank) {
    let ((inbox, all), next) = (r.expose(8 + 70_000), r.next);
    for round in 0..r.count(40) {
        let data = pattern(round, [8, 0, 3000, 70_000][round % 4]);
        let (source, round) = (r.photon.buffer(data.clone()).unwrap(), round as u64);
        let op = if round % 3 == 0 { AtomicOp::Swap(round + 1) } else { AtomicOp::Add(1) };
        let (to, signal) = (all[next].at(8), all[next].at(0));
        r.post(|e| e.put_with_signal(next, &source, to, signal, op, Notify::local(round)));
        assert_eq!(
            r.endpoint.wait_until(&inbox, 0, |word| word > round, r.patience),
            Ok(round + 1)
        );
        assert_holds(&inbox, 8, &data);
        let done = r.local();
        assert_eq!((done.id, done.value), (round, round));
        r.barrier();
    }
}

fn wait_until_sees_a_small_put_and_leaves_its_id(r: &mut Rank) {
    let ((inbox, all), next) = (r.expose(16), r.next);
    let late = r.endpoint.wait_until(&inbox, 0, |word| word != 0, Duration::from_millis(2));
    assert_eq!(late.unwrap_err().kind(), ErrorKind::Timeout);
    r.post(|e| e.put_with_completion(next, &[77u64], all[next].at(8), Notify::remote(3)));
    assert_eq!(r.endpoint.wait_until(&inbox, 8, |word| word == 77, r.patience), Ok(77));
    inbox.store(8, 78u64).unwrap();
    assert_eq!((r.remote().id, inbox.load(8).unwrap()), (3, 78u64));
}
