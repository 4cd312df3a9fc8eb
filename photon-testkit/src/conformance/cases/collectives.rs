//! Collectives.

use photon::{Group, Number, Payload, Reduction, Result};

use super::flow::fill_ledger;
use super::prelude::*;
use super::{LARGEST, Needs};

const ALL: &Group = &Group::ALL;

pub const CASES: &[Case] = &[
    case!(every_kind_is_right_at_every_length_root_and_group_size).once(),
    case!(every_number_type_reduces_with_every_operator).once(),
    case!(float_reductions_give_the_same_bits_everywhere_and_every_time).once(),
    case!(no_member_leaves_a_barrier_before_all_have_entered).once(),
    case!(many_are_open_at_once_and_end_while_the_program_is_away).once(),
    case!(threads_of_a_shared_endpoint_run_different_groups)
        .once()
        .alone(&[("PHOTON_ENDPOINTS", "2")]),
    case!(a_member_that_runs_ahead_is_refused_and_stalls_nothing)
        .once()
        .alone(&[("PHOTON_QUEUE_DEPTH", "64")]),
    case!(tagged_groups_of_the_same_ranks_run_in_any_order).once(),
    case!(full_ledgers_hold_up_no_collective).once(),
    case!(mismatched_calls_fail_on_every_member_and_the_group_works_on).once(),
    case!(wrong_arguments_are_refused_without_effect).once(),
    case!(finalizing_straight_after_a_collective_fails_nobody).once().alone(&[]),
    case!(finalizing_without_taking_part_fails_the_whole_group).once().alone(&[]),
    case!(a_death_mid_collective_fails_its_group_and_no_other)
        .once()
        .alone(&[])
        .needs(Needs::Victim),
];

pub fn ended(r: &mut Rank) -> (u64, Result<Payload>) {
    let event = r.take(|event| matches!(event, Event::Collective { .. }));
    let Event::Collective { id, result, .. } = event else { unreachable!() };
    (id, result)
}

fn every_kind_is_right_at_every_length_root_and_group_size(r: &mut Rank) {
    for first in 0..=r.me {
        let (members, me) = (first..r.size, r.me);
        let group = &Group::new(members.clone().rev()).unwrap();
        let lengths = [0, 1, 33, 2048, 2049, 20_000, r.count(LARGEST)];
        for (turn, len) in lengths.into_iter().enumerate() {
            let part = |rank| pattern(rank + len, len);
            let sum = |end| {
                let add = |sum: Vec<u8>, part: Vec<u8>| {
                    sum.iter().zip(part).map(|(a, b)| a.wrapping_add(b)).collect()
                };
                (first..end).map(part).reduce(add).unwrap()
            };
            let (all, e) = (members.clone().flat_map(part).collect::<Vec<_>>(), &mut r.endpoint);
            let (root, [mut a, mut b, mut c, mut d]) =
                (first + turn % members.len(), [me; 4].map(part));
            e.broadcast(group, root, &mut a).unwrap();
            assert_same(&a, &part(root));
            e.reduce(group, root, &mut b, Reduction::Sum).unwrap();
            assert_same(&b, &if me == root { sum(members.end) } else { part(me) });
            e.allreduce(group, &mut c, Reduction::Sum).unwrap();
            assert_same(&c, &sum(members.end));
            e.scan(group, &mut d, Reduction::Sum).unwrap();
            assert_same(&d, &sum(me + 1));
            assert_same(&e.allgather(group, &part(me)).unwrap(), &all);
            let gathered = e.gather(group, root, &part(me)).unwrap();
            assert_same(&gathered, if me == root { &all } else { &[] });
        }
    }
}

fn tagged_groups_of_the_same_ranks_run_in_any_order(r: &mut Rank) {
    for turn in 0..3 {
        let tag = ((turn + r.me) % 3) as u64;
        let group = if r.me == 0 { Group::ALL } else { Group::new(0..r.size).unwrap() };
        let posted =
            r.endpoint.allreduce_with_completion(&group.tagged(tag), &[tag], Reduction::Sum, tag);
        posted.unwrap();
    }
    for _ in 0..3 {
        let (tag, sum) = ended(r);
        assert_eq!(sum.unwrap().values::<u64>().unwrap(), [tag * r.size as u64]);
    }
}

fn check_operator<T: Number + PartialEq + std::fmt::Debug>(
    r: &mut Rank,
    part: impl Fn(usize) -> T,
    (op, serial): (Reduction, fn(T, T) -> T),
) {
    let mut values = [part(r.me), part(r.me + 1)];
    r.endpoint.allreduce(ALL, &mut values, op).unwrap();
    let wanted = [0, 1].map(|first| (first..first + r.size).map(&part).reduce(serial).unwrap());
    assert_eq!(values, wanted, "{op:?} of {}", std::any::type_name::<T>());
}

fn every_number_type_reduces_with_every_operator(r: &mut Rank) {
    use Reduction::*;
    macro_rules! integers {
        ($($t:ty),*) => {$(
            let part = |rank: usize| bytemuck::pod_read_unaligned(&pattern(rank, size_of::<$t>()));
            check_operator(r, part, (Sum, <$t>::wrapping_add));
            check_operator(r, part, (Product, <$t>::wrapping_mul));
            check_operator(r, part, (Min, <$t>::min));
            check_operator(r, part, (Max, <$t>::max));
            check_operator::<$t>(r, part, (And, |a, b| a & b));
            check_operator::<$t>(r, part, (Or, |a, b| a | b));
            check_operator::<$t>(r, part, (Xor, |a, b| a ^ b));
        )*};
    }
    macro_rules! floats {
        ($($t:ty),*) => {$(
            let part = |rank: usize| rank as $t - 1.5;
            let with_nan = |rank| if rank == 1 { <$t>::NAN } else { part(rank) };
            check_operator(r, part, (Sum, |a, b| a + b));
            check_operator(r, part, (Product, |a, b| a * b));
            check_operator(r, with_nan, (Min, <$t>::min));
            check_operator(r, with_nan, (Max, <$t>::max));
        )*};
    }
    integers!(i8, u8, i16, u16, i32, u32, i64, u64, i128, u128, isize, usize);
    floats!(f32, f64);
}

fn float_reductions_give_the_same_bits_everywhere_and_every_time(r: &mut Rank) {
    // Any bits: NaNs with payloads, both zeros, and sums that depend on their order.
    let mut part: Vec<u32> = (0..1000)
        .map(|i| (i * 7919 + r.me as u32 * 104_729).wrapping_mul(2_654_435_761) >> 6 | 0x3c00_0000)
        .collect();
    part.extend([0x7fc0_0001 + r.me as u32, (r.me as u32 % 2) << 31]);
    let part: Vec<f32> = part.into_iter().map(f32::from_bits).collect();
    let bits = |values: &[f32]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
    for op in [Reduction::Sum, Reduction::Product, Reduction::Min] {
        let mut first = part.clone();
        r.endpoint.allreduce(ALL, &mut first, op).unwrap();
        assert_eq!(r.endpoint.allgather(ALL, &bits(&first)).unwrap(), bits(&first).repeat(r.size));
        for late in 0..r.size {
            std::thread::sleep(Duration::from_millis((late == r.me).into()));
            let mut again = part.clone();
            r.endpoint.reduce(ALL, late, &mut again, op).unwrap();
            assert!(late != r.me || bits(&again) == bits(&first));
        }
    }
}

/// With four ranks on fewer CPUs, this also shows that waiting members make way.
fn no_member_leaves_a_barrier_before_all_have_entered(r: &mut Rank) {
    let (_, all) = r.expose(8);
    for round in 1..=r.count(1000) {
        let before = r.endpoint.atomic(0, all[0].at(0), AtomicOp::Add(1)).unwrap();
        assert_eq!(before as usize / r.size, round - 1);
        r.endpoint.barrier(ALL).unwrap();
    }
}

fn many_are_open_at_once_and_end_while_the_program_is_away(r: &mut Rank) {
    let (me, pair) = (r.me as u64, Group::new([r.me, r.me ^ 1]).unwrap());
    let (e, long) = (&mut r.endpoint, pattern(r.me, 50_000));
    e.barrier_with_completion(ALL, 0).unwrap();
    e.broadcast_with_completion(ALL, 1, &long, 1).unwrap();
    e.reduce_with_completion(ALL, 0, &[me], Reduction::Max, 2).unwrap();
    e.allreduce_with_completion(&pair, &[me], Reduction::Xor, 3).unwrap();
    e.scan_with_completion(ALL, &[1u64], Reduction::Sum, 4).unwrap();
    e.gather_with_completion(ALL, 0, &[me], 5).unwrap();
    e.allgather_with_completion(&pair, &[me], 6).unwrap();
    // Rank 0 makes no call until the others have all their results.
    if r.me == 0 {
        r.barrier();
    }
    let mut results: Vec<_> = (0..7).map(|_| ended(r)).collect();
    if r.me != 0 {
        r.barrier();
    }
    results.sort_by_key(|result| result.0);
    let at_root = |values: Vec<u64>| if me == 0 { values } else { vec![] };
    let ranks: Vec<_> = (0..r.size as u64).collect();
    let wanted = [
        vec![],
        pattern(1, 50_000).chunks(8).map(bytemuck::pod_read_unaligned).collect(),
        at_root(vec![r.size as u64 - 1]),
        vec![1],
        vec![me + 1],
        at_root(ranks),
        vec![me & !1, me | 1],
    ];
    for ((id, result), (index, wanted)) in results.into_iter().zip((0..).zip(wanted)) {
        assert_eq!((id, result.unwrap().values::<u64>().unwrap()), (index, wanted));
    }
}

fn threads_of_a_shared_endpoint_run_different_groups(r: &mut Rank) {
    let (shared, rounds) = (r.photon.endpoint(1).unwrap().into_shared(0), r.count(200));
    let run = |group: &Group, members| {
        for round in 0..rounds {
            let mut value = [round];
            shared.allreduce(group, &mut value, Reduction::Sum).unwrap();
            assert_eq!(value, [round * members]);
        }
    };
    let half = Group::new((r.me % 2..r.size).step_by(2)).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| run(ALL, r.size));
        run(&half, r.size / 2);
    });
}

fn a_member_that_runs_ahead_is_refused_and_stalls_nothing(r: &mut Rank) {
    let ((_, all), data) = (r.expose(8), pattern(r.me, 10_000));
    let post = |r: &mut Rank, id| r.endpoint.broadcast_with_completion(ALL, 0, &data, id);
    if r.me == 0 {
        (0..64).for_each(|id| post(r, id).unwrap());
        assert!(post(r, 64).unwrap_err().is_busy());
        assert_eq!(r.endpoint.atomic(1, all[1].at(0), AtomicOp::Add(1)), Ok(0));
        assert_eq!((r.arrived(), r.endpoint.outstanding(None)), (vec![], 64));
    }
    r.barrier();
    if r.me != 0 {
        (0..64).for_each(|id| post(r, id).unwrap());
    }
    for wanted in 0..64 {
        let (id, result) = ended(r);
        assert_eq!((id, &result.unwrap()[..]), (wanted, &pattern(0, 10_000)[..]));
    }
}

fn full_ledgers_hold_up_no_collective(r: &mut Rank) {
    let ((_, all), next) = (r.expose(1 << 16), r.next);
    let sent = fill_ledger(r, next, all[next]);
    r.endpoint.barrier(ALL).unwrap();
    let received = r.endpoint.allgather(ALL, &[sent]).unwrap()[r.previous];
    (0..received).for_each(|id| assert_eq!(r.remote().id, id));
}

fn mismatched_calls_fail_on_every_member_and_the_group_works_on(r: &mut Rank) {
    let (odd, e) = (r.is_last(), &mut r.endpoint);
    let op = if odd { Reduction::Min } else { Reduction::Sum };
    let outcomes = [
        (if odd { e.barrier(ALL) } else { e.allgather(ALL, &[1u8]).map(drop) }, "barrier"),
        (e.broadcast(ALL, 0, &mut vec![0u8; if odd { 9000 } else { 8000 }]), "9000 bytes"),
        (e.broadcast(ALL, odd.into(), &mut [0u8; 3000]), "root 1"),
        (e.allreduce(ALL, &mut [1u32], op), "Min of 1 U32"),
        (
            if odd {
                e.scan(ALL, &mut [1f32], Reduction::Sum)
            } else {
                e.scan(ALL, &mut [1i32], op)
            },
            "F32",
        ),
    ];
    for (outcome, clue) in outcomes {
        let error = outcome.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(clue),
            "{error:?}"
        );
    }
    assert_eq!(e.allgather(ALL, &[r.me]).unwrap(), Vec::from_iter(0..r.size));
}

fn wrong_arguments_are_refused_without_effect(r: &mut Rank) {
    let (group, e) = (|ranks: &[usize]| Group::new(ranks.iter().copied()), &mut r.endpoint);
    let outcomes = [
        group(&[]).map(drop),
        group(&[1, 0, 1]).map(drop),
        Group::new(0..usize::MAX).map(drop),
        e.barrier(&group(&[r.me, r.size]).unwrap()),
        e.barrier_with_completion(&group(&[r.next]).unwrap(), 0),
        e.broadcast(ALL, usize::MAX, &mut [0u8]),
        e.broadcast(&group(&[r.me]).unwrap(), r.next, &mut [0u8]),
        e.allreduce(ALL, &mut [0f64], Reduction::Xor),
    ];
    assert_eq!(
        outcomes.map(|outcome| outcome.unwrap_err().kind()),
        [ErrorKind::InvalidArgument; 8]
    );
    e.barrier(ALL).unwrap();
}

fn finalizing_straight_after_a_collective_fails_nobody(r: &mut Rank) {
    let mut data = pattern(r.me, 100_000);
    r.endpoint.broadcast(ALL, 0, &mut data).unwrap();
    r.photon.finalize().unwrap();
    assert_same(&data, &pattern(0, 100_000));
    assert_eq!(r.endpoint.barrier(ALL).unwrap_err().kind(), ErrorKind::Finalized);
}

/// The last rank has gone, or is about to.
fn carry_on_without_the_last(r: &mut Rank, kind: ErrorKind) {
    let (last, mut count) = (r.size - 1, [1]);
    let error = r.endpoint.barrier(ALL).unwrap_err();
    assert_eq!((error.kind(), error.peer()), (kind, Some(last)), "{error}");
    r.endpoint.allreduce(&Group::new(0..last).unwrap(), &mut count, Reduction::Sum).unwrap();
    assert_eq!(count, [last]);
}

fn finalizing_without_taking_part_fails_the_whole_group(r: &mut Rank) {
    r.endpoint.barrier(ALL).unwrap();
    if r.is_last() {
        return r.photon.finalize().unwrap();
    }
    carry_on_without_the_last(r, ErrorKind::PeerLeft);
}

fn a_death_mid_collective_fails_its_group_and_no_other(r: &mut Rank) {
    let post = |r: &mut Rank| {
        r.endpoint.allreduce_with_completion(ALL, &[1u64; 5000], Reduction::Sum, 9).unwrap();
    };
    r.endpoint.barrier(ALL).unwrap();
    // It cannot end before the death, since rank 0 enters it only afterwards.
    if r.me != 0 {
        post(r);
    }
    r.barrier();
    if r.is_last() {
        return r.die();
    }
    if r.me == 0 {
        let victim = r.size - 1;
        let _ = r.endpoint.notify(victim, Notify::remote(0));
        r.spin(|r| (r.endpoint.peer_state(victim) == Ok(photon::PeerState::Lost)).then_some(()));
        post(r);
    }
    let (id, result) = loop {
        if let Event::Collective { id, result, .. } = r.event() {
            break (id, result);
        }
    };
    let error = result.unwrap_err();
    assert_eq!((id, error.kind(), error.peer()), (9, ErrorKind::PeerLost, Some(r.size - 1)));
    carry_on_without_the_last(r, ErrorKind::PeerLost);
}
