//! The algorithms that follow the [team's meetings](super::team): the opening, with what rides in it.

use std::ops::Range;

use super::schedule::{Opening, Piece, Schedule, Space};
use super::team::{Meeting, Phase};
use super::{Kind, Plan, Team};

/// What crosses in one meeting. A way that the meeting does not have is ignored.
#[derive(Clone, Copy)]
struct Loads {
    out: Piece,
    into: Piece,
    fold: Option<(Piece, bool)>,
}

impl Loads {
    fn of(out: Option<Piece>, into: Option<Piece>) -> Self {
        Self { out: out.unwrap_or(Piece::NONE), into: into.unwrap_or(Piece::NONE), fold: None }
    }
}

#[inline(always)]
fn meet(schedule: &mut Schedule, meeting: &Meeting, loads: Loads, opens: bool) {
    let opening = match meeting.phase {
        _ if !opens => Opening::No,
        Phase::FromParent => Opening::Whole,
        _ => Opening::Partial,
    };
    if !matches!(meeting.phase, Phase::FromChild | Phase::FromParent) {
        schedule.send_as(opening, meeting.partner, loads.out, false);
    }
    if !matches!(meeting.phase, Phase::ToParent | Phase::ToChild) {
        schedule.receive_as(opening, meeting.partner, loads.into, loads.fold);
    }
    if meeting.phase != Phase::ToChild {
        schedule.wait();
    }
}

/// The meeting after which this member knows that all agree, so that it may receive into the output.
fn last_heard(team: &Team) -> Option<usize> {
    team.meetings.iter().rposition(|meeting| meeting.phase != Phase::ToChild)
}

/// Whether a round's load goes from this member towards the root, and whether it comes to it.
fn rootward(plan: &Plan, team: &Team, bit: usize) -> [bool; 2] {
    let apart = (team.leader_of(plan.own) ^ team.leader_of(plan.root)) & (2 * bit - 1);
    [apart == bit, apart == 0]
}

/// Whether a load goes out, and whether one comes in, if all end up at the root or else `everywhere`.
fn ways(plan: &Plan, team: &Team, meeting: &Meeting, everywhere: bool) -> [bool; 2] {
    match meeting.phase {
        _ if everywhere => [true; 2],
        Phase::Round(bit) => rootward(plan, team, bit),
        Phase::FromParent => [meeting.ours.contains(&plan.root); 2],
        Phase::ToChild => [meeting.theirs.contains(&plan.root); 2],
        _ => [true; 2],
    }
}

pub fn barrier(schedule: &mut Schedule, team: &Team) {
    team.meetings.iter().for_each(|meeting| meet(schedule, meeting, Loads::of(None, None), true));
    schedule.verdict();
}

/// A broadcast, or a scatter as the broadcast of all its blocks.
pub fn broadcast(schedule: &mut Schedule, plan: &Plan, team: &Team) {
    let (root, scatters) = (&plan.root, plan.kind == Kind::Scatter);
    let len = if scatters { plan.len * plan.members } else { plan.len };
    let mut held = Space::Input.piece(0..len);
    for (index, meeting) in team.meetings.iter().enumerate() {
        let (ours, theirs) = (meeting.ours.contains(root), meeting.theirs.contains(root));
        let (sends, receives) = match meeting.phase {
            Phase::FromParent => (false, !ours),
            Phase::ToChild => (!theirs, false),
            Phase::ToParent => (ours, false),
            _ => (ours, theirs),
        };
        if receives {
            let is_final = !scatters && Some(index) == last_heard(team);
            held = if is_final { Space::Output.piece(0..len) } else { schedule.scratch(len) };
        }
        meet(schedule, meeting, Loads::of(sends.then_some(held), receives.then_some(held)), true);
    }
    schedule.verdict();
    schedule.copy(
        held.part(plan.block(0, if scatters { plan.own } else { 0 })),
        Space::Output.piece(0..plan.len),
    );
}

/// A gather or an allgather, through scratch memory in which the blocks follow each other.
pub fn gather(schedule: &mut Schedule, plan: &Plan, team: &Team) {
    let (listed, everywhere) = (plan.kind == Kind::Allgatherv, plan.kind != Kind::Gather);
    let lens = (0..if listed { plan.members } else { 0 }).map(|member| plan.block(1, member).len());
    let ends: Vec<_> = lens.scan(0, |end, len| Some((*end += len, *end).1)).collect();
    let start =
        |member: usize| if listed && member > 0 { ends[member - 1] } else { member * plan.len };
    let all = schedule.scratch(start(plan.members));
    let part = |members: &Range<usize>| all.part(start(members.start)..start(members.end));
    // If the caller's count for itself is another, the verdict says so.
    let own = part(&(plan.own..plan.own + 1));
    schedule.copy(Space::Input.piece(0..own.len.min(plan.len)), own.part(0..own.len.min(plan.len)));
    for meeting in &team.meetings {
        let ([sends, receives], down) = (
            ways(plan, team, meeting, everywhere),
            matches!(meeting.phase, Phase::FromParent | Phase::ToChild),
        );
        let [out, into] =
            if down { [all; 2] } else { [part(&meeting.ours), part(&meeting.theirs)] };
        meet(schedule, meeting, Loads::of(sends.then_some(out), receives.then_some(into)), true);
    }
    schedule.verdict();
    if listed {
        (0..plan.members).for_each(|member| {
            schedule.copy(part(&(member..member + 1)), Space::Output.piece(plan.block(1, member)))
        });
    } else {
        schedule.copy(all.part(0..plan.extents[1]), Space::Output.piece(0..plan.extents[1]));
    }
}

/// Any reduction of a `range` of the input, in the order of the members. It `opens` the collective, or
/// follows the opening.
pub fn reduce(schedule: &mut Schedule, plan: &Plan, team: &Team, range: Range<usize>, opens: bool) {
    let (input, output) = (Space::Input.piece(range.clone()), Space::Output.piece(range.clone()));
    let (result, wanted) = match plan.kind {
        Kind::Scan | Kind::ExclusiveScan => {
            return scan(schedule, plan, team, [input, output], opens);
        }
        Kind::ReduceScatter | Kind::ReduceScatterv => (None, plan.block(0, plan.own)),
        _ => ((plan.extents[1] > 0).then_some(output), 0..plan.extents[1]),
    };
    let (slots, mut held) = ([(); 2].map(|()| schedule.scratch(input.len)), input);
    for (index, meeting) in team.meetings.iter().enumerate() {
        let [sends, receives] = ways(plan, team, meeting, plan.kind != Kind::Reduce);
        let mut loads = Loads::of(sends.then_some(held), None);
        if receives && !matches!(meeting.phase, Phase::ToParent | Phase::ToChild) {
            // What is being sent must stay as it is.
            let is_final = Some(index) == last_heard(team) && !(plan.in_place && held == input);
            loads.into =
                result.filter(|_| is_final).unwrap_or(slots[usize::from(held == slots[0])]);
            loads.fold =
                (meeting.phase != Phase::FromParent).then_some((held, meeting.partner < plan.own));
            held = loads.into;
        }
        meet(schedule, meeting, loads, opens);
    }
    conclude(schedule, opens);
    let kept = wanted.start.max(range.start)..wanted.end.min(range.end);
    if !kept.is_empty() {
        let from = held.part(kept.start - range.start..kept.end - range.start);
        schedule
            .copy(from, Space::Output.piece(kept.start - wanted.start..kept.end - wanted.start));
    }
}

fn conclude(schedule: &mut Schedule, opens: bool) {
    if opens { schedule.verdict() } else { schedule.wait() }
}

fn scan(
    schedule: &mut Schedule,
    plan: &Plan,
    team: &Team,
    [input, output]: [Piece; 2],
    opens: bool,
) {
    // The reduction of those for whom this member stands, that of the members before it as far as it has
    // heard of them, and that of those up to each child.
    let (mut ours, mut before, mut up_to_child) = (input, None, Vec::new());
    let join = |schedule: &mut Schedule, lower: Option<Piece>, higher: Piece| {
        lower.map_or(higher, |lower| {
            let to = schedule.scratch(input.len);
            schedule.fold(lower, higher, to);
            to
        })
    };
    for (index, meeting) in team.meetings.iter().enumerate() {
        let (is_last, from_lower) = (Some(index) == last_heard(team), meeting.partner < plan.own);
        let (out, receives) = match meeting.phase {
            Phase::FromChild | Phase::FromParent => (None, true),
            Phase::ToParent => (Some(ours), false),
            Phase::Round(_) => ((!is_last || !from_lower).then_some(ours), !is_last || from_lower),
            Phase::ToChild => {
                (up_to_child.pop().map(|higher| join(schedule, before, higher)), false)
            }
        };
        let into = receives.then(|| schedule.scratch(input.len));
        meet(schedule, meeting, Loads::of(out, into), opens);
        let Some(theirs) = into else { continue };
        up_to_child.extend((meeting.phase == Phase::FromChild).then_some(ours));
        if from_lower {
            before = Some(before.map_or(theirs, |nearer| join(schedule, Some(theirs), nearer)));
        }
        if !is_last {
            ours = if from_lower {
                join(schedule, Some(theirs), ours)
            } else {
                join(schedule, Some(ours), theirs)
            };
        }
    }
    conclude(schedule, opens);
    match (before, plan.kind) {
        (Some(before), Kind::Scan) => schedule.fold(before, input, output),
        (None, Kind::Scan) => schedule.copy(input, output),
        (before, _) => before.into_iter().for_each(|before| schedule.copy(before, output)),
    }
}
