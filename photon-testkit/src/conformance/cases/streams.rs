//! Many small puts and atomics that have no ids.

use std::sync::atomic::Ordering::Acquire;

use photon::{RemoteRegion, Update};

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(puts_are_all_there_after_a_flush),
    case!(atomics_have_all_run_after_a_flush),
    case!(they_land_while_neither_side_calls).alone(&[]),
];

fn puts_are_all_there_after_a_flush(r: &mut Rank) {
    let count = r.count(5000);
    let ((one, ones), (other, others)) = (r.expose(count * 64), r.expose(count * 64));
    let (data, mut random) = (pattern(1, count * 64), fastrand::Rng::with_seed(2));
    let (mut wanted, mut start, next) = ([(); 2].map(|()| vec![0; count * 64]), 0, r.next);
    // Most follow the one before, some leave a gap, and now and then the region changes.
    for index in 0..count {
        let (len, which) = ([8, 8, 1, 0, 13, 60][random.usize(..6)], index / 50 % 2);
        let (bytes, to) = (&data[start..][..len], [&ones, &others][which][next].at(start));
        r.post(|e| e.put_with_completion(next, bytes, to, Notify::NONE));
        wanted[which][start..][..len].copy_from_slice(bytes);
        start += len + [0, 0, 3][random.usize(..3)];
    }
    r.endpoint.flush(next).unwrap();
    r.barrier();
    assert_holds(&one, 0, &wanted[0]);
    assert_holds(&other, 0, &wanted[1]);
}

fn atomics_have_all_run_after_a_flush(r: &mut Rank) {
    let ((inbox, all), next) = (r.expose(80), r.next);
    let (mut words, mut narrow, mut float) = ([0u64; 8], 0u32, 0f32);
    for index in 0..r.count(5000) {
        let (at, value) = (index % 10, (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let (word, none) = (all[next].at(8 * at), Notify::NONE);
        let (op, new) = match at {
            0..5 => (AtomicOp::Add(value), words[at].wrapping_add(value)),
            5..7 => (AtomicOp::Xor(value), words[at] ^ value),
            7 => (AtomicOp::Max(value), words[at].max(value)),
            8 => {
                r.post(|e| e.update_with_completion(next, word, Update::Add(value as u32), none));
                narrow = narrow.wrapping_add(value as u32);
                continue;
            }
            _ => {
                r.post(|e| e.update_with_completion(next, word, Update::Add(0.5f32), none));
                float += 0.5;
                continue;
            }
        };
        r.post(|e| e.atomic_with_completion(next, word, op, none));
        words[at] = new;
    }
    r.endpoint.flush_all().unwrap();
    r.barrier();
    assert_eq!(inbox.load(0), Ok(words));
    assert_eq!(inbox.load(64), Ok([narrow, 0, float.to_bits(), 0]));
}

/// Word 0 counts the atomics, and each put has one of the later words.
fn post_stream(r: &mut Rank, to: RemoteRegion, round: usize, count: usize) {
    let next = r.next;
    for at in 1..=count {
        let value = [(round << 16 | at) as u64];
        r.post(|e| e.put_with_completion(next, &value, to.at(8 * at), Notify::NONE));
        if round % 2 == 1 {
            r.post(|e| e.atomic_with_completion(next, to.at(0), AtomicOp::Add(1), Notify::NONE));
        }
    }
}

/// The first round is also the first contact. The senders wait in a barrier that is not Photon's.
fn they_land_while_neither_side_calls(r: &mut Rank) {
    let counts = [3, 1, 1, r.count(2000), r.count(2000), 40];
    let ((inbox, all), mut atomics) = (r.expose(8 * (r.count(2000) + 41)), 0);
    for (round, count) in counts.into_iter().enumerate() {
        if r.me.is_multiple_of(2) {
            post_stream(r, all[r.next], round, count);
        } else {
            atomics += round % 2 * count;
            for (at, value) in (1..=count).map(|at| (at, round << 16 | at)).chain([(0, atomics)]) {
                let word = inbox.atomic(8 * at).unwrap();
                r.spin(|_| (word.load(Acquire) == value as u64).then_some(()));
            }
        }
        r.barrier();
    }
}
