//! Reductions into an array at the target.

use photon::Reduction::{self, *};
use photon::{AtomicOp, Endpoint, Scalar, Update};

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(every_operator_works_on_every_type),
    case!(any_length_works_from_any_alignment),
    case!(wrong_ones_are_refused_and_change_nothing),
    case!(they_are_atomic_against_each_other_and_single_atomics),
];

type Operator<T> = (Reduction, fn(T, T) -> T);

/// Each operator has a row of `count` numbers, with one before it that has to stay.
fn check<T: Scalar>(r: &mut Rank, count: usize, number: fn(u64) -> T, all_ops: &[Operator<T>]) {
    let mut random = fastrand::Rng::with_seed(count as u64);
    let mut numbers = |count| Vec::from_iter((0..count).map(|_| number(random.u64(..))));
    let (mut wanted, values) = (numbers(all_ops.len() * (count + 1) + 1), numbers(count));
    let ((inbox, all), next, len) =
        (r.expose(size_of_val(&*wanted)), r.next, size_of_val(&*values));
    let source = r.region(len + 1);
    source.write(1, &values).unwrap();
    inbox.write(0, &wanted).unwrap();
    r.barrier();
    for (row, &(op, serial)) in all_ops.iter().enumerate() {
        let start = row * (count + 1) + 1;
        let (to, is_posted) =
            (all[next].at(start * size_of::<T>()), (row + count).is_multiple_of(2));
        let result = &mut wanted[start..][..count];
        result.iter_mut().zip(&values).for_each(|(old, &value)| *old = serial(*old, value));
        if !is_posted {
            r.endpoint.accumulate(next, &values, to, op).unwrap();
            continue;
        }
        let (from, ids) = (source.source(1..len + 1).unwrap(), Notify::both(1, row as u64));
        r.post(|e| e.accumulate_with_completion::<T>(next, from, to, op, ids));
        assert_eq!(r.remote().brief(), (r.previous, row as u64, len));
        assert_holds(&inbox, start * size_of::<T>(), bytemuck::cast_slice(result));
        assert_eq!(r.local().brief(), (next, 1, len));
    }
    r.endpoint.flush(next).unwrap();
    r.barrier();
    assert_holds(&inbox, 0, bytemuck::cast_slice(&wanted));
}

fn every_operator_works_on_every_type(r: &mut Rank) {
    macro_rules! integers {
        ($($t:ty: $count:expr),*) => {$(
            check::<$t>(r, $count, |bits| bits as $t, &[
                (Sum, <$t>::wrapping_add),
                (Product, <$t>::wrapping_mul),
                (Min, <$t>::min),
                (Max, <$t>::max),
                (And, |a, b| a & b),
                (Or, |a, b| a | b),
                (Xor, |a, b| a ^ b),
            ]);
        )*};
    }
    macro_rules! floats {
        ($($t:ty),*) => {$(
            let number = |bits| bits as i16 as $t / 7.0;
            check::<$t>(r, 70, number, &[(Sum, |a, b| a + b), (Product, |a, b| a * b)]);
            let or_nan = |bits| if bits % 4 == 0 { <$t>::NAN } else { bits as i16 as $t };
            check::<$t>(r, 71, or_nan, &[(Min, <$t>::min), (Max, <$t>::max)]);
        )*};
    }
    // A device that runs atomics takes these one by one.
    let wide = r.count(400) / 32 + 1;
    integers!(i8: 131, u8: 70, i16: 70, u16: 3, i32: 37, u32: 70, i64: wide, u64: wide + 1);
    floats!(f32, f64);
}

fn any_length_works_from_any_alignment(r: &mut Rank) {
    for count in [0, 1, 511, 513, 1025, 9001, r.count(100_000)] {
        check::<u32>(r, count, |bits| bits as u32, &[(Sum, u32::wrapping_add), (Min, u32::min)]);
    }
}

fn wrong_ones_are_refused_and_change_nothing(r: &mut Rank) {
    let ((inbox, all), peer, ids) = (r.expose(9000), r.next, Notify::both(5, 6));
    let (e, at) = (&mut r.endpoint, |offset| all[peer].at(offset));
    let refusals = [
        e.accumulate(peer, &[1u16], at(1), Sum),
        e.accumulate(peer, &[1u32; 2000], at(2), Or),
        e.accumulate(peer, &[1f64], at(4), Max),
        e.accumulate_with_completion::<u64>(peer, &[1u64], at(4), Sum, ids),
        e.accumulate_with_completion::<u64>(peer, &[1u8; 12], at(0), Sum, ids),
        e.accumulate_with_completion::<u16>(peer, "odd", at(0), Sum, ids),
        e.accumulate(peer, &[1f32], at(0), Xor),
        e.accumulate(peer, &[1u32], at(0), Custom),
        e.accumulate(r.size, &[1u32], at(0), Sum),
    ];
    let kinds = refusals.map(|outcome| outcome.map_err(|error| error.kind()));
    assert_eq!(kinds, [Err(ErrorKind::InvalidArgument); 9]);
    let error = e.accumulate(peer, &[1u32; 2251], at(0), Sum).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfBounds);
    let post =
        |e: &mut Endpoint| e.accumulate_with_completion::<u32>(peer, &[1; 2], at(8996), Sum, ids);
    assert_eq!(r.failure((peer, 5), post).kind(), ErrorKind::OutOfBounds);
    r.post(|e| e.notify(peer, Notify::remote(7)));
    assert_eq!(r.remote().id, 7);
    assert_holds(&inbox, 0, &[0; 9000]);
}

fn they_are_atomic_against_each_other_and_single_atomics(r: &mut Rank) {
    let (count, rounds) = (r.count(600), r.count(200 / r.size));
    let ((inbox, all), none, mut wanted) = (r.expose(20 * count), Notify::NONE, vec![0; count]);
    let (wide, floats, narrow) = (all[0].at(0), all[0].at(8 * count), all[0].at(16 * count));
    for round in 0..rounds {
        let len = [count, 5, count / 4, 1][round % 4];
        r.endpoint.accumulate(0, &vec![1u64; len], wide, Sum).unwrap();
        r.endpoint.accumulate(0, &vec![1f64; len], floats, Sum).unwrap();
        r.endpoint.accumulate(0, &vec![1u32; len], narrow, Sum).unwrap();
        wanted[..len].iter_mut().for_each(|sum| *sum += r.size);
        for at in [0, round * 37 % count, count - 1] {
            r.post(|e| e.atomic_with_completion(0, wide.offset(8 * at), AtomicOp::Add(1), none));
            r.post(|e| e.update_with_completion(0, floats.offset(8 * at), Update::Add(1f64), none));
            r.post(|e| e.update_with_completion(0, narrow.offset(4 * at), Update::Add(1u32), none));
            wanted[at] += r.size;
        }
    }
    r.endpoint.flush(0).unwrap();
    r.barrier();
    for (at, &sum) in wanted.iter().enumerate().filter(|_| r.me == 0) {
        let found =
            (inbox.load(8 * at), inbox.load(8 * (count + at)), inbox.load(16 * count + 4 * at));
        assert_eq!(found, (Ok(sum as u64), Ok(sum as f64), Ok(sum as u32)), "element {at}");
    }
}
