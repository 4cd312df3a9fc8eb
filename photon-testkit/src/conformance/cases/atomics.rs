//! Remote atomics.

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(each_gives_the_old_word_and_leaves_the_new_one),
    case!(additions_from_all_ranks_and_the_owner_lose_nothing),
    case!(contended_swaps_and_bit_operations_lose_nothing),
];

fn each_gives_the_old_word_and_leaves_the_new_one(r: &mut Rank) {
    use AtomicOp::*;
    const MINUS_5: u64 = -5i64 as u64;
    let steps = [
        (Add(7), 7),
        (Add(u64::MAX), 6),
        (CompareSwap { expected: 5, new: 1 }, 6),
        (CompareSwap { expected: 6, new: 0xf0f0 }, 0xf0f0),
        (And(0xff00), 0xf000),
        (Or(0x0f01), 0xff01),
        (Xor(0x1111), 0xee10),
        (Min(u64::MAX), 0xee10),
        (Min(3), 3),
        (Max(2), 3),
        (Max(1 << 63), 1 << 63),
        (SignedMax(-5), MINUS_5),
        (SignedMin(4), MINUS_5),
        (Swap(0), 0),
        (SignedMin(-5), MINUS_5),
    ];
    let (words, all) = r.expose(32);
    for (peer, offset) in [(r.next, 8), (r.me, 16)] {
        let (word, mut old) = (all[peer].at(offset), 0);
        for (step, (op, new)) in steps.into_iter().enumerate() {
            if step % 2 == 0 {
                assert_eq!(r.endpoint.atomic(peer, word, op).unwrap(), old, "{op:?}");
            } else {
                r.post(|e| e.atomic_with_completion(peer, word, op, Notify::both(1, 2)));
                let done = r.local();
                assert_eq!((done.brief(), done.value), ((peer, 1, 8), old), "{op:?}");
            }
            old = new;
        }
    }
    (0..14).for_each(|_| assert_eq!(r.remote().id, 2));
    r.barrier();
    assert_eq!(words.load::<[u64; 4]>(0).unwrap(), [0, MINUS_5, MINUS_5, 0]);
}

fn additions_from_all_ranks_and_the_owner_lose_nothing(r: &mut Rank) {
    let ((word, all), count) = (r.expose(8), r.count(10_000) as u64);
    for id in 0..count {
        r.post(|e| e.atomic_with_completion(0, all[0].at(0), AtomicOp::Add(1), Notify::local(id)));
    }
    // Each old value is seen once in the job, which the sum of their squares shows.
    let squares: u64 = (0..count).map(|_| r.local().value.pow(2)).sum();
    let total = count * r.size as u64;
    assert_eq!(r.gather(squares).iter().sum::<u64>(), (0..total).map(|old| old * old).sum());
    assert_eq!(word.load::<u64>(0).unwrap(), if r.me == 0 { total } else { 0 });
}

fn contended_swaps_and_bit_operations_lose_nothing(r: &mut Rank) {
    let ((words, all), count) = (r.expose(24), r.count(200) as u64);
    let (bit, mut swapped_in, mut swapped_out) = (1 << (32 + r.me), 0u64, 0);
    for step in 0..count {
        let mut atomic = |offset, op| r.endpoint.atomic(0, all[0].at(offset), op).unwrap();
        assert_eq!(atomic(0, AtomicOp::Or(bit)) & bit, 0);
        atomic(0, AtomicOp::Add(1));
        let clear = if step % 2 == 0 { AtomicOp::And(!bit) } else { AtomicOp::Xor(bit) };
        assert_eq!(atomic(0, clear) & bit, bit);
        swapped_in += bit + step;
        swapped_out += atomic(8, AtomicOp::Swap(bit + step));
        let mut expected = 0;
        loop {
            let old = atomic(16, AtomicOp::CompareSwap { expected, new: expected + 1 });
            if std::mem::replace(&mut expected, old) == old {
                break;
            }
        }
    }
    let kept =
        r.gather(swapped_in.wrapping_sub(swapped_out)).into_iter().fold(0, u64::wrapping_add);
    if r.me == 0 {
        let total = count * r.size as u64;
        assert_eq!(words.load::<[u64; 3]>(0).unwrap(), [total, kept, total]);
    }
}
