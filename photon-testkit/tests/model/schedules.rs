//! The collectives' algorithms without an engine, in groups too large to time: their results, and their costs.

use std::collections::{HashMap, VecDeque};

use fastrand::Rng;
use photon_core::collective::schedule::{Action, Piece, Schedule, Space};
use photon_core::collective::{Group, Kind, Plan, Team};
use photon_core::number::{Operands, Operator};

use crate::calls::{Case, Part};

/// By member: its host.
type Placement = fn(usize) -> u32;

const PLACEMENTS: [(&str, Placement); 6] = [
    ("one host", |_| 0),
    ("a host each", |member| member as u32),
    ("pairs", |member| member as u32 / 2),
    ("eights", |member| member as u32 / 8),
    ("dealt to four hosts", |member| member as u32 % 4),
    ("uneven", |member| (member + 1).ilog2()),
];

struct Member {
    plan: Plan,
    team: Team,
    schedule: Schedule,
    pass: usize,
    next: usize,
    /// The input, the output and the scratch memory, unless only the costs are wanted.
    memory: Option<(Part, [*mut u8; 2], Vec<u8>)>,
    operator: Option<Operator>,
    open: usize,
    /// The longest chain of messages that has reached it.
    rounds: usize,
    sent: usize,
    sent_afar: usize,
    scratch: usize,
}

impl Member {
    fn at(&mut self, piece: Piece) -> Option<*mut u8> {
        let (_, arrays, scratch) = self.memory.as_mut()?;
        let (start, len) = match piece.space {
            Space::Input => (arrays[0], self.plan.extents[0]),
            Space::Output => (arrays[1], self.plan.extents[1]),
            Space::Scratch => (scratch.as_mut_ptr(), scratch.len()),
        };
        assert!(piece.len == 0 || piece.at + piece.len <= len, "{piece:?} leaves its {len} bytes");
        Some(start.wrapping_add(piece.at))
    }

    /// Copies `from`, or reduces it with another piece.
    fn store(&mut self, from: Option<*mut u8>, to: Piece, fold: Option<(Piece, bool)>) {
        let (Some(from), Some(result), len @ 1..) = (from, self.at(to), to.len) else { return };
        assert!(to.space != Space::Input || self.plan.in_place, "the input is written");
        // SAFETY: `at` has checked the pieces.
        unsafe {
            let Some((with, from_lower)) = fold else { return result.copy_from(from, len) };
            let with = self.at(with).unwrap();
            let [lower, higher] = if from_lower { [from, with] } else { [with, from] };
            assert!(self.operator.unwrap().apply(Operands { lower, higher, result, len }));
        }
    }
}

/// Steps all members to their ends. A transfer takes place only once both sides have come to it, and at
/// the last moment, so a schedule that needs buffering or touches what is under way fails.
fn run(case: &Case, host: Placement, with_memory: bool) -> Vec<Member> {
    let member = |own| {
        let mut part = with_memory.then(|| case.part(own, own % 3 == case.root % 3));
        let in_place = part.as_ref().is_some_and(Part::is_in_place);
        let call = part.as_mut().map_or(case.outline(), |part| part.call(|member| member));
        let (mut plan, mut schedule) =
            (Plan::new(&call, &Group::ALL, own, case.members).unwrap(), Schedule::default());
        let (team, arrays, operator) = (
            Team::new(case.members, own, |member| Some(host(member))),
            call.arrays.map(|it| it.start),
            call.operator,
        );
        plan.in_place = in_place;
        schedule.lay_out(&plan, &team, 0);
        let (scratch, (pass, next, open, rounds, sent, sent_afar)) =
            (schedule.scratch, Default::default());
        let memory = part.map(|part| (part, arrays, vec![0xee; scratch]));
        Member {
            plan,
            team,
            schedule,
            pass,
            next,
            memory,
            operator,
            open,
            rounds,
            sent,
            sent_afar,
            scratch,
        }
    };
    let mut members: Vec<_> = (0..case.members).map(member).collect();
    // By sender and receiver: the sends with their rounds, and the receives.
    let mut ways = HashMap::<_, (VecDeque<_>, VecDeque<_>)>::new();
    let (mut runnable, mut matched) = (Vec::from_iter(0..case.members), VecDeque::new());
    loop {
        while let Some(own) = runnable.pop() {
            loop {
                let it = &mut members[own];
                let way = match it.schedule.actions.get(it.next).copied() {
                    Some(Action::Wait | Action::Verdict) | None if it.open > 0 => break,
                    None if it.schedule.more => {
                        (it.pass, it.next) = (it.pass + 1, 0);
                        it.schedule.lay_out(&it.plan, &it.team, it.pass);
                        assert!(
                            it.schedule.scratch <= it.scratch,
                            "a later pass needs more memory"
                        );
                        continue;
                    }
                    None => break,
                    Some(Action::Wait | Action::Verdict) => None,
                    Some(Action::Copy { from, to }) => {
                        let source = it.at(from);
                        it.store(source, Piece { len: from.len, ..to }, None);
                        None
                    }
                    Some(Action::Fold { lower, higher, to }) => {
                        let source = it.at(lower);
                        it.store(source, to, Some((higher, true)));
                        None
                    }
                    Some(Action::Send { to, from, .. }) => {
                        (it.sent, it.sent_afar) = (
                            it.sent + from.len,
                            it.sent_afar + from.len * usize::from(host(own) != host(to)),
                        );
                        ways.entry((own, to)).or_default().0.push_back((from, it.rounds));
                        Some((own, to))
                    }
                    Some(Action::Receive { from, into, fold, .. }) => {
                        ways.entry((from, own)).or_default().1.push_back((into, fold));
                        Some((from, own))
                    }
                };
                (it.next, it.open) = (it.next + 1, it.open + usize::from(way.is_some()));
                if let Some((way, (sends, receives))) =
                    way.and_then(|way| Some((way, ways.get_mut(&way)?)))
                    && !sends.is_empty()
                    && !receives.is_empty()
                {
                    matched.extend(
                        sends.pop_front().zip(receives.pop_front()).map(|transfer| (way, transfer)),
                    );
                }
            }
        }
        let Some(((from, to), ((piece, rounds), (into, fold)))) = matched.pop_front() else {
            break;
        };
        assert_eq!(piece.len, into.len, "from {from} to {to} in {case:?}");
        let source = members[from].at(piece);
        members[to].store(source, into, fold);
        members[to].rounds = members[to].rounds.max(rounds + 1);
        [from, to].into_iter().for_each(|end| members[end].open -= 1);
        runnable.extend([from, to]);
    }
    assert!(members.iter().all(|it| it.open == 0), "a member is stuck in {case:?}");
    members
}

fn check_results(
    kind: Kind,
    members: usize,
    len: usize,
    (name, host): (&str, Placement),
    random: &mut Rng,
) {
    let case = Case::new(kind, members, len, random);
    for (own, member) in run(&case, host, true).into_iter().enumerate() {
        assert!(
            member.memory.unwrap().0.result() == case.expected(own),
            "member {own} of {case:?} on {name}"
        );
    }
}

#[test]
fn every_algorithm_gives_every_member_its_result() {
    let random = &mut Rng::with_seed(1);
    for (kind, placement) in
        Kind::ALL.into_iter().flat_map(|kind| PLACEMENTS.map(|placement| (kind, placement)))
    {
        for members in [1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 21] {
            [0, 1, 100, 5000]
                .into_iter()
                .for_each(|len| check_results(kind, members, len, placement, random));
        }
        for (members, len) in [(2, 40_000), (4, 140_001), (6, 70_001), (70, 20)] {
            check_results(kind, members, len, placement, random);
        }
    }
}

#[test]
fn so_it_does_over_several_passes() {
    let random = &mut Rng::with_seed(2);
    for kind in Kind::ALL {
        for (members, len, placement) in
            [(2, 2_200_001, 0), (3, 1_700_001, 2), (4, 600_001, 2), (5, 900_001, 0)]
        {
            check_results(kind, members, len, PLACEMENTS[placement], random);
        }
    }
    for placement in PLACEMENTS {
        check_results(Kind::Allreduce, 16, 300_001, placement, random);
        check_results(Kind::Reduce, 16, 300_001, placement, random);
        check_results(Kind::Broadcast, 21, 600_001, placement, random);
        check_results(Kind::Allgather, 9, 9000, placement, random);
    }
}

/// The kinds whose blocks are equal, each in groups of 7, 64 and 1,000 on every placement.
fn measure(kinds: &[Kind], len: usize, check: impl Fn(&Case, &[Member], (&str, Placement))) {
    for (&kind, members) in
        kinds.iter().flat_map(|kind| [7, 64, 1000].map(|members| (kind, members)))
    {
        for placement in PLACEMENTS {
            let mut case = Case::new(kind, members, len, &mut Rng::with_seed(members as u64));
            case.ordered = false;
            check(&case, &run(&case, placement.1, false), placement);
        }
    }
}

#[test]
fn no_member_and_no_host_sends_much_more_than_twice_a_long_payload() {
    for len in [1 << 20, 5_000_001] {
        measure(&[Kind::Allreduce, Kind::Broadcast], len, |case, members, (name, host)| {
            let most = members.iter().map(|member| member.sent).max().unwrap();
            assert!(most * 10 <= len * 22, "a member sends {most} bytes in {case:?} on {name}");
            let mut hosts = HashMap::<u32, usize>::new();
            members
                .iter()
                .enumerate()
                .for_each(|(own, member)| *hosts.entry(host(own)).or_default() += member.sent_afar);
            // Among uneven hosts, blocks this short do not go round a ring.
            let most = hosts.into_values().max().filter(|_| len > case.members << 11).unwrap_or(0);
            assert!(most * 10 <= len * 22, "a host sends {most} bytes in {case:?} on {name}");
        });
    }
}

#[test]
fn a_short_collective_takes_a_logarithmic_number_of_rounds() {
    measure(&Kind::ALL[..=Kind::ReduceScatter as usize], 8, |case, members, (name, _)| {
        let rounds = members.iter().map(|member| member.rounds).max().unwrap();
        assert!(
            rounds as f64 <= 2.0 * (case.members as f64).log2() + 2.0,
            "{rounds} rounds in {case:?} on {name}"
        );
    });
}

#[test]
fn no_payload_needs_more_than_a_few_mib_of_scratch_memory() {
    let random = &mut Rng::with_seed(3);
    for (kind, members) in Kind::ALL[..=Kind::ReduceScatter as usize]
        .iter()
        .flat_map(|&kind| [2, 7, 64, 1000].map(|members| (kind, members)))
    {
        for (len, (_, host)) in
            (3..36).flat_map(|shift| PLACEMENTS.map(|placement| (1 << shift, placement)))
        {
            let (case, mut schedule) = (Case::new(kind, members, len, random), Schedule::default());
            let mut plan = Plan::new(&case.outline(), &Group::ALL, 0, members).unwrap();
            plan.in_place = true;
            schedule.lay_out(&plan, &Team::new(members, 0, |member| Some(host(member))), 0);
            let bytes = schedule.scratch + size_of_val(&schedule.actions[..]);
            assert!(bytes <= 8 << 20, "{bytes} bytes for {case:?}");
        }
    }
}
