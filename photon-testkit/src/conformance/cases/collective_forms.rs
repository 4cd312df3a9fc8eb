//! The collectives that move blocks, in each form and with each algorithm.

use photon::{Group, Reduction};

use super::Needs;
use super::collectives::ended;
use super::prelude::*;

const ALL: &Group = &Group::ALL;
const SUM: Reduction = Reduction::Sum;

pub const CASES: &[Case] = &[
    case!(every_kind_is_right_in_every_form_at_every_length).once(),
    case!(every_kind_is_right_in_a_group_without_rank_0).once(),
    case!(megabytes_are_right).once(),
    case!(members_that_disagree_on_counts_all_fail_and_the_group_works_on).once(),
    case!(wrong_lengths_and_counts_are_refused_without_effect).once(),
    case!(finalize_gives_up_a_long_one_that_the_partner_has_not_entered).once().alone(&[]),
    case!(a_death_fails_long_ones).once().alone(&[]).needs(Needs::Victim),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Broadcast,
    Allreduce,
    ExclusiveScan,
    ReduceScatter,
    ReduceScatterv,
    Gather,
    Gatherv,
    Allgather,
    Allgatherv,
    Scatter,
    Scatterv,
    Alltoall,
    Alltoallv,
}

use Kind::*;

pub const KINDS: [Kind; 13] = [
    Broadcast,
    Allreduce,
    ExclusiveScan,
    ReduceScatter,
    ReduceScatterv,
    Gather,
    Gatherv,
    Allgather,
    Allgatherv,
    Scatter,
    Scatterv,
    Alltoall,
    Alltoallv,
];

/// One member's arguments, and the result that it should get.
pub struct Call {
    pub kind: Kind,
    pub group: Group,
    pub root: usize,
    pub input: Vec<u32>,
    pub sent: Vec<usize>,
    pub received: Vec<usize>,
    pub wanted: Vec<u32>,
    /// This member's place in the group.
    own: usize,
}

impl Call {
    /// A call among the ranks from `first` on, with blocks of about `count` elements. `turn`
    /// chooses the root, and which blocks are short or empty.
    pub fn new(r: &Rank, first: usize, kind: Kind, count: usize, turn: usize) -> Self {
        let (me, members) = (r.me, first..r.size);
        let root = first + turn % members.len();
        let uneven = |at: usize| [count, 0, count / 3 + 1, count + 7][(at + turn) % 4];
        let len = |from: usize, to: usize| match kind {
            Gatherv | Allgatherv => uneven(from),
            Scatterv | ReduceScatterv => uneven(to),
            Alltoallv => uneven(from + 2 * to + to / 2),
            _ => count,
        };
        let block = |from: usize, to: usize| {
            let seed = ((turn * 64 + from * 8 + to + 1) as u32).wrapping_mul(0x9e37_79b9) | 1;
            Vec::from_iter((1..len(from, to) as u32 + 1).map(|at| at.wrapping_mul(seed)))
        };
        let join =
            |of: &dyn Fn(usize) -> Vec<u32>| Vec::from_iter(members.clone().map(of)).concat();
        let add =
            |a: Vec<u32>, b: Vec<u32>| a.iter().zip(b).map(|(a, b)| a.wrapping_add(b)).collect();
        let sum =
            |end, to| (first..end).map(|from| block(from, to)).reduce(add).unwrap_or_default();
        let input = match kind {
            Scatter | Scatterv if me != root => Vec::new(),
            Scatter | Scatterv | ReduceScatter | ReduceScatterv | Alltoall | Alltoallv => {
                join(&|to| block(me, to))
            }
            _ => block(me, 0),
        };
        let wanted = match kind {
            Broadcast => block(root, 0),
            Allreduce => sum(r.size, 0),
            ExclusiveScan => sum(me, 0),
            ReduceScatter | ReduceScatterv => sum(r.size, me),
            Gather | Gatherv if me != root => Vec::new(),
            Gather | Gatherv | Allgather | Allgatherv => join(&|from| block(from, 0)),
            Scatter | Scatterv => block(root, me),
            Alltoall | Alltoallv => join(&|from| block(from, me)),
        };
        // Only the root's counts are read.
        let listed = members.clone().filter(|_| me == root || !matches!(kind, Gatherv | Scatterv));
        let sent = listed.clone().map(|to| len(me, to)).collect();
        let received = listed.map(|from| len(from, me)).collect();
        let group = Group::new(members).unwrap();
        Self { kind, group, root, input, sent, received, wanted, own: me - first }
    }

    #[track_caller]
    pub fn check(&self, form: &str, found: &[u32]) {
        let Self { kind, root, wanted, .. } = self;
        assert!(
            found == wanted,
            "{form} {kind:?}, root {root}: {} elements, wanted {}; first wrong: {:?}",
            found.len(),
            wanted.len(),
            found.iter().zip(wanted).position(|(found, wanted)| found != wanted),
        );
    }

    /// The input of an allgather in place.
    pub fn own_block_among_zeros(&self) -> Vec<u32> {
        let mut all = vec![0; self.wanted.len()];
        all[self.own * self.input.len()..][..self.input.len()].copy_from_slice(&self.input);
        all
    }

    #[track_caller]
    pub fn check_in_place(&self, values: &[u32]) {
        match self.kind {
            ExclusiveScan if self.own == 0 => assert!(values == self.input, "the first's change"),
            _ => self.check("in-place", &values[..self.wanted.len()]),
        }
    }

    fn post(&self, r: &mut Rank, id: u64) {
        let Self { group, root, input, sent, received, .. } = self;
        let (e, root, count) = (&mut r.endpoint, *root, self.wanted.len());
        match self.kind {
            Broadcast => e.broadcast_with_completion(group, root, input, id),
            Allreduce => e.allreduce_with_completion(group, input, SUM, id),
            ExclusiveScan => e.exclusive_scan_with_completion(group, input, SUM, id),
            ReduceScatter => e.reduce_scatter_with_completion(group, input, SUM, id),
            ReduceScatterv => e.reduce_scatterv_with_completion(group, input, sent, SUM, id),
            Gather => e.gather_with_completion(group, root, input, id),
            Gatherv => e.gatherv_with_completion(group, root, input, received, id),
            Allgather => e.allgather_with_completion(group, input, id),
            Allgatherv => e.allgatherv_with_completion(group, input, received, id),
            Scatter => e.scatter_with_completion(group, root, input, count, id),
            Scatterv => e.scatterv_with_completion(group, root, input, sent, count, id),
            Alltoall => e.alltoall_with_completion(group, input, id),
            Alltoallv => e.alltoallv_with_completion(group, input, sent, received, id),
        }
        .unwrap();
    }
}

/// Checks the form of a [`Call`] that waits, and its in-place form if it has one. It is a macro so
/// that it serves an `AsyncEndpoint` too.
macro_rules! check_waiting {
    ($e:expr, $call:expr $(, $await:tt)?) => {{
        use $crate::conformance::cases::collective_forms::{Call, Kind::*};
        let (e, call, sum): (_, &Call, _) = ($e, $call, photon::Reduction::Sum);
        let Call { group, input, sent, received, .. } = call;
        let (root, mut found, mut values) = (call.root, vec![!0; call.wanted.len()], input.clone());
        let out = &mut found[..];
        'apart: {
            match call.kind {
                Broadcast | ExclusiveScan => break 'apart,
                Allreduce => e.allreduce_into(group, input, out, sum)$(.$await)?,
                ReduceScatter => e.reduce_scatter(group, input, out, sum)$(.$await)?,
                ReduceScatterv => e.reduce_scatterv(group, input, sent, out, sum)$(.$await)?,
                Gather => e.gather_into(group, root, input, out)$(.$await)?,
                Gatherv => e.gatherv(group, root, input, out, received)$(.$await)?,
                Allgather => e.allgather_into(group, input, out)$(.$await)?,
                Allgatherv => e.allgatherv(group, input, out, received)$(.$await)?,
                Scatter => e.scatter(group, root, input, out)$(.$await)?,
                Scatterv => e.scatterv(group, root, input, sent, out)$(.$await)?,
                Alltoall => e.alltoall(group, input, out)$(.$await)?,
                Alltoallv => e.alltoallv(group, input, sent, out, received)$(.$await)?,
            }
            .unwrap();
            call.check("waiting", &found);
        }
        'in_place: {
            match call.kind {
                Broadcast => e.broadcast(group, root, &mut values)$(.$await)?,
                Allreduce => e.allreduce(group, &mut values, sum)$(.$await)?,
                ExclusiveScan => e.exclusive_scan(group, &mut values, sum)$(.$await)?,
                ReduceScatter => e.reduce_scatter_in_place(group, &mut values, sum)$(.$await)?,
                Alltoall => e.alltoall_in_place(group, &mut values)$(.$await)?,
                Allgather => {
                    values = call.own_block_among_zeros();
                    e.allgather_in_place(group, &mut values)$(.$await)?
                }
                _ => break 'in_place,
            }
            .unwrap();
            call.check_in_place(&values);
        }
    }};
}
#[cfg(feature = "tokio")]
pub(super) use check_waiting;

/// The blocking forms run while the posted ones are open.
fn check_every_kind(r: &mut Rank, first: usize, count: usize, turn: usize) {
    let calls = KINDS.map(|kind| Call::new(r, first, kind, count, turn));
    (0..).zip(&calls).for_each(|(id, call)| call.post(r, id));
    calls.iter().for_each(|call| check_waiting!(&mut r.endpoint, call));
    for (wanted, call) in (0..).zip(&calls) {
        let (id, result) = ended(r);
        assert_eq!(id, wanted);
        call.check("posted", &result.unwrap().values().unwrap());
    }
}

/// Blocks on both sides of 2 KiB, 16 KiB and 64 KiB.
fn every_kind_is_right_in_every_form_at_every_length(r: &mut Rank) {
    for (turn, count) in [0, 1, 129, 511, 513, 4095, 4097, 16_385].into_iter().enumerate() {
        check_every_kind(r, 0, count, turn);
    }
}

/// Such a group has one member or three.
fn every_kind_is_right_in_a_group_without_rank_0(r: &mut Rank) {
    if r.me > 0 {
        for (turn, count) in [3, 700, 17_000].into_iter().enumerate() {
            check_every_kind(r, 1, count, turn);
        }
    }
}

fn megabytes_are_right(r: &mut Rank) {
    let count = r.count(3 << 18) + 1;
    for (kind, count) in [(Broadcast, count), (Allreduce, count), (Alltoall, count / r.size)] {
        let call = Call::new(r, 0, kind, count, 1);
        check_waiting!(&mut r.endpoint, &call);
    }
}

/// Each member's own arguments fit together.
fn members_that_disagree_on_counts_all_fail_and_the_group_works_on(r: &mut Rank) {
    for count in [2, 5000] {
        let (size, own) = (r.size, count + usize::from(r.is_last()));
        let (even, others) = (vec![count; size], vec![own; size]);
        // What it sends to itself stays right.
        let mut sent = even.clone();
        sent[0] = own;
        let (ones, e) = (|len| vec![1u32; len], &mut r.endpoint);
        let outcomes = [
            e.exclusive_scan(ALL, &mut ones(own), SUM),
            e.reduce_scatter(ALL, &ones(own * size), &mut ones(own), SUM),
            e.reduce_scatterv(ALL, &ones(own * size), &others, &mut ones(own), SUM),
            e.gatherv(ALL, 0, &ones(own), &mut ones(count * size), &even),
            e.allgatherv(ALL, &ones(own), &mut ones(own * size), &others),
            e.scatter(ALL, 0, &ones(count * size), &mut ones(own)),
            e.scatterv(ALL, 0, &ones(count * size), &even, &mut ones(own)),
            e.alltoall_in_place(ALL, &mut ones(own * size)),
            e.alltoallv(ALL, &ones(sent.iter().sum()), &sent, &mut ones(count * size), &even),
        ];
        let kinds = outcomes.map(|outcome| outcome.map_err(|error| error.kind()));
        assert_eq!(kinds, [Err(ErrorKind::InvalidArgument); 9]);
        let call = Call::new(r, 0, Alltoallv, count, 0);
        check_waiting!(&mut r.endpoint, &call);
    }
}

/// Only one rank makes the wrong calls, so one that had an effect would spoil the next.
fn wrong_lengths_and_counts_are_refused_without_effect(r: &mut Rank) {
    if r.me == 0 {
        let (size, e) = (r.size, &mut r.endpoint);
        let (all, long, mut out) = (vec![1u32; size], vec![1u32; size + 1], vec![7u32; size + 1]);
        let (ones, few, mut vast) = (vec![1; size], vec![1; size - 1], vec![1; size]);
        // In bytes, these wrap around to the lengths of the slices.
        vast[1] += 1 << (usize::BITS - 2);
        let wrapping = [&[usize::MAX, 3], &ones[2..]].concat();
        let outcomes = [
            e.allreduce_into(ALL, &all, &mut out, SUM),
            e.reduce_scatter(ALL, &long, &mut out[..1], SUM),
            e.reduce_scatter_in_place(ALL, &mut out, SUM),
            e.reduce_scatter_with_completion(ALL, &long, SUM, 1),
            e.reduce_scatterv(ALL, &all, &ones, &mut out[..2], SUM),
            e.reduce_scatterv(ALL, &all, &vast, &mut out[..1], SUM),
            e.gather_into(ALL, 0, &[1], &mut out),
            e.gatherv(ALL, 0, &[1], &mut out[1..size], &few),
            e.gatherv(ALL, size, &[1], &mut out[..size], &ones),
            e.allgather_into(ALL, &[1], &mut out[1..size]),
            e.allgather_in_place(ALL, &mut out),
            e.allgatherv(ALL, &[1], &mut out[..size], &vast),
            e.allgatherv_with_completion(ALL, &[1u32], &wrapping, 1),
            e.scatter(ALL, 0, &long, &mut out[..1]),
            e.scatter_with_completion(ALL, 0, &all, vast[1], 1),
            e.scatterv(ALL, 0, &all, &wrapping, &mut out[..1]),
            e.scatterv_with_completion(ALL, 0, &all, &[], 1, 1),
            e.alltoall(ALL, &all, &mut out),
            e.alltoall(ALL, &long, &mut out),
            e.alltoall_in_place(ALL, &mut out),
            e.alltoall_with_completion(ALL, &long, 1),
            e.alltoallv(ALL, &long, &ones, &mut out[..size], &ones),
            e.alltoallv(ALL, &all, &ones, &mut out[..size], &vast),
            e.alltoallv_with_completion(ALL, &all, &vast, &ones, 1),
        ];
        for (index, outcome) in outcomes.into_iter().enumerate() {
            assert_eq!(outcome.map_err(|e| e.kind()), Err(ErrorKind::InvalidArgument), "{index}");
        }
        assert_eq!(out, vec![7; size + 1]);
    }
    let call = Call::new(r, 0, Allgather, 1, 0);
    check_waiting!(&mut r.endpoint, &call);
}

fn finalize_gives_up_a_long_one_that_the_partner_has_not_entered(r: &mut Rank) {
    let pair = Group::new([r.me, r.me ^ 1]).unwrap();
    r.endpoint.barrier(&pair).unwrap();
    if r.me.is_multiple_of(2) {
        r.endpoint.broadcast_with_completion(&pair, r.me, &vec![1u8; 200_000], 1).unwrap();
        r.photon.finalize().unwrap();
        return r.barrier();
    }
    r.barrier();
    let error = r.endpoint.broadcast(&pair, r.me ^ 1, &mut vec![0u8; 200_000]).unwrap_err();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLeft, Some(r.me ^ 1)), "{error}");
}

/// The victim dies with its part under way, and never enters the last one.
fn a_death_fails_long_ones(r: &mut Rank) {
    let calls = [Allreduce, Alltoall, Broadcast].map(|kind| Call::new(r, 0, kind, 100_000, 0));
    let is_death = |error: photon::Error, victim| {
        assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(victim)), "{error}");
    };
    r.endpoint.barrier(ALL).unwrap();
    r.barrier();
    (0..).zip(&calls).for_each(|(id, call)| call.post(r, id));
    if r.is_last() {
        r.barrier();
        return r.die();
    }
    r.barrier();
    is_death(r.endpoint.allreduce(ALL, &mut vec![1u32; 1 << 18], SUM).unwrap_err(), r.size - 1);
    let mut open = vec![0, 1, 2];
    while !open.is_empty() {
        if let Event::Collective { id, result, .. } = r.event() {
            open.remove(open.iter().position(|&open| open == id).expect("it ends once"));
            match result {
                Ok(result) => calls[id as usize].check("posted", &result.values().unwrap()),
                Err(error) => is_death(error, r.size - 1),
            }
        }
    }
}
