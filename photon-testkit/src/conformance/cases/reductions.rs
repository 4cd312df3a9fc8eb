//! Reductions with locations, those of the caller's own, and long ones of floats.

use bytemuck::{Pod, Zeroable};
use photon::{Combine, Group, Located, Reduction};

use super::collectives::ended;
use super::prelude::*;

const ALL: &Group = &Group::ALL;
const CUSTOM: Reduction = Reduction::Custom;

pub const CASES: &[Case] = &[
    case!(a_location_follows_the_winner_and_the_lowest_breaks_a_tie).once(),
    case!(a_reduction_that_does_not_commute_goes_by_rank).once(),
    case!(a_reduction_that_commutes_counts_each_member_once).once(),
    case!(long_float_sums_give_the_same_bits_everywhere_and_every_time).once(),
    case!(an_operator_that_the_type_lacks_is_refused).once(),
    case!(a_panic_in_a_short_reduction_fails_it_everywhere).once().alone(&[]),
    case!(a_panic_in_a_long_reduction_fails_it_everywhere).once().alone(&[]),
];

/// The map `x * factor + term`, and a sum. Its 12 bytes divide no length of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Affine {
    factor: u32,
    term: u32,
    sum: u32,
}

impl Combine for Affine {
    fn combine(lower: Self, higher: Self) -> Self {
        Self {
            factor: lower.factor.wrapping_mul(higher.factor),
            term: lower.term.wrapping_mul(higher.factor).wrapping_add(higher.term),
            sum: lower.sum.wrapping_add(higher.sum),
        }
    }
}

/// A sum, a least and a greatest number.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Summary([u8; 3]);

impl Combine for Summary {
    const COMMUTES: bool = true;

    fn combine(Self(a): Self, Self(b): Self) -> Self {
        Self([a[0].wrapping_add(b[0]), a[1].min(b[1]), a[2].max(b[2])])
    }
}

/// It panics if either operand is not 0.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Fragile(u64);

impl Combine for Fragile {
    const COMMUTES: bool = true;

    fn combine(lower: Self, higher: Self) -> Self {
        if lower.0 | higher.0 != 0 {
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new(()));
        }
        lower
    }
}

fn a_location_follows_the_winner_and_the_lowest_breaks_a_tie(r: &mut Rank) {
    let (me, last, size) = (r.me as i64, r.size as i64 - 1, r.size);
    let only = |rank, value: f64, others| if me == rank { value } else { others };
    // Higher ranks have the lower locations.
    let values = [me as f64, 2.5, only(0, f64::NAN, me as f64), only(0, -1.0, f64::NAN), f64::NAN];
    let least = [(0.0, 0), (2.5, last), (1.0, 1), (-1.0, 0), (f64::NAN, last)];
    let greatest = [(last as f64, last), (2.5, last), (last as f64, last), (-1.0, 0), least[4]];
    for (op, winners) in [(Reduction::Min, least), (Reduction::Max, greatest)] {
        for repeats in [1, 1000] {
            let mut found = values.map(|value| Located::new(value, -me)).repeat(repeats);
            r.endpoint.allreduce(ALL, &mut found, op).unwrap();
            let wanted = winners.map(|(value, rank)| Located::new(value, -rank)).repeat(repeats);
            assert_same(bytemuck::cast_slice(&found), bytemuck::cast_slice(&wanted));
        }
    }
    let mut small = [Located::new(-(me as i8 / 2), me)];
    r.endpoint.scan(ALL, &mut small, Reduction::Min).unwrap();
    assert_eq!(small, [Located::new(-(me as i8 / 2), me & !1)]);
    let large = [Located::new(u64::MAX * (me as u64 % 2), me)];
    r.endpoint.allreduce_with_completion(ALL, &large.repeat(size), Reduction::Max, 1).unwrap();
    assert_eq!(ended(r).1.unwrap().values(), Ok(vec![Located::new(u64::MAX, 1); size]));
}

/// Checks each kind that reduces against a loop over the ranks, in the job and without rank 0.
fn check_custom<T: Combine>(r: &mut Rank) {
    for (first, bytes) in [(0, 50), (0, 3000), (0, 100_000), (1, 50), (1, 100_000)] {
        if r.me < first {
            continue;
        }
        let (me, size, group) = (r.me, r.size, &Group::new(first..r.size).unwrap());
        let block = bytes / size_of::<T>() / (size - first);
        let len = block * (size - first) * size_of::<T>();
        let parts: Vec<_> = (0..size).map(|rank| pattern(rank, len)).collect();
        let part = |rank: usize| {
            Vec::from_iter(
                parts[rank].chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>),
            )
        };
        let both =
            |a: Vec<T>, b: Vec<T>| a.into_iter().zip(b).map(|(a, b)| T::combine(a, b)).collect();
        let below = |end| (first..end).map(part).reduce(both).unwrap_or_else(|| part(me));
        let same = |a: &[T], b: &[T]| assert_same(bytemuck::cast_slice(a), bytemuck::cast_slice(b));
        let ([mut a, mut b, mut c, mut d, mut own], all) = ([me; 5].map(part), below(size));
        let (e, root) = (&mut r.endpoint, size - 1);
        e.allreduce(group, &mut a, CUSTOM).unwrap();
        same(&a, &all);
        e.reduce(group, root, &mut b, CUSTOM).unwrap();
        same(&b, &if me == root { all.clone() } else { part(me) });
        e.scan(group, &mut c, CUSTOM).unwrap();
        same(&c, &below(me + 1));
        e.exclusive_scan(group, &mut d, CUSTOM).unwrap();
        same(&d, &below(me));
        e.reduce_scatter_in_place(group, &mut own, CUSTOM).unwrap();
        same(&own[..block], &all[(me - first) * block..][..block]);
        e.allreduce_with_completion(group, &part(me), CUSTOM, 1).unwrap();
        same(&ended(r).1.unwrap().values().unwrap(), &all);
    }
}

fn a_reduction_that_does_not_commute_goes_by_rank(r: &mut Rank) {
    check_custom::<Affine>(r);
}

fn a_reduction_that_commutes_counts_each_member_once(r: &mut Rank) {
    check_custom::<Summary>(r);
}

fn long_float_sums_give_the_same_bits_everywhere_and_every_time(r: &mut Rank) {
    const COUNT: usize = 40_001;
    let part = |rank| {
        let mut random = fastrand::Rng::with_seed(rank as u64);
        Vec::from_iter((0..COUNT).map(|_| (random.f32() - 0.5) * 1000.0))
    };
    let (mine, mut first) = (part(r.me), vec![0.0; COUNT]);
    r.endpoint.allreduce_into(ALL, &mine, &mut first, Reduction::Sum).unwrap();
    let parts: Vec<_> = (0..r.size).map(part).collect();
    for (at, &sum) in first.iter().enumerate() {
        let exact: f64 = parts.iter().map(|part| f64::from(part[at])).sum();
        assert!((f64::from(sum) - exact).abs() < 1e-3, "element {at} is {sum}, not {exact}");
    }
    let hash =
        |hash: u64, sum: &f32| (hash ^ u64::from(sum.to_bits())).wrapping_mul(0x100_0000_01b3);
    let hash = first.iter().fold(0, hash);
    assert_eq!(r.gather(hash), vec![hash; r.size]);
    // One member enters only after all others have.
    for late in [0, r.size - 1] {
        let mut again = mine.clone();
        if r.me == late {
            r.barrier();
            r.endpoint.allreduce(ALL, &mut again, Reduction::Sum).unwrap();
        } else {
            r.endpoint.allreduce_with_completion(ALL, &mine, Reduction::Sum, 1).unwrap();
            r.barrier();
            again = ended(r).1.unwrap().values().unwrap();
        }
        assert_same(bytemuck::cast_slice(&again), bytemuck::cast_slice(&first));
    }
}

fn an_operator_that_the_type_lacks_is_refused(r: &mut Rank) {
    let e = &mut r.endpoint;
    let outcomes = [
        e.allreduce(ALL, &mut [1u32], CUSTOM),
        e.allreduce(ALL, &mut [Located::new(1u32, 0)], Reduction::Sum),
        e.scan(ALL, &mut [Located::new(1f32, 0)], CUSTOM),
        e.exclusive_scan(ALL, &mut [Summary([0; 3])], Reduction::Max),
    ];
    assert_eq!(outcomes.map(|it| it.unwrap_err().kind()), [ErrorKind::InvalidArgument; 4]);
    e.barrier(ALL).unwrap();
}

/// One element of one member is poisoned, so in a long reduction few members meet it.
fn check_panic(r: &mut Rank, count: usize) {
    let (mut values, next) = (vec![Fragile(0); count], r.next);
    r.endpoint.allreduce(ALL, &mut values, CUSTOM).unwrap();
    r.barrier();
    values[count - 1] = Fragile(r.is_last().into());
    r.endpoint.allreduce(ALL, &mut values, CUSTOM).unwrap_err();
    r.endpoint.barrier(ALL).unwrap_err();
    r.post(|e| e.notify(next, Notify::remote(1)));
    assert_eq!(r.remote().brief(), (r.previous, 1, 0));
    r.endpoint.barrier(&Group::new([r.me]).unwrap()).unwrap();
}

fn a_panic_in_a_short_reduction_fails_it_everywhere(r: &mut Rank) {
    check_panic(r, 1);
}

fn a_panic_in_a_long_reduction_fails_it_everywhere(r: &mut Rank) {
    check_panic(r, 40_000);
}
