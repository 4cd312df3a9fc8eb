//! Long broadcasts and scans, in which a member passes one segment on while the next one comes.

use super::schedule::{Opening, Schedule, Space, segment};
use super::{Kind, Plan, Team};

/// Long enough that a segment waits for its receiver, so that no member runs far ahead.
pub const SEGMENT: usize = 256 << 10;

/// A member's parent and children in a binary tree that enters each host once. On a host it is a heap that
/// starts at the root or at the first member, and whose next two free places lead on to other hosts.
fn branches(plan: &Plan, team: &Team) -> (Option<usize>, impl Iterator<Item = usize>) {
    let (all, hosts, root) = (team.all(), team.hosts(), team.place_of(plan.root));
    let (count, host_of) =
        (hosts.len() - 1, |place| hosts.partition_point(|&start| start <= place) - 1);
    let first = host_of(root);
    // Hosts are counted from the root's: where one starts, its size, and where its heap starts.
    let span = move |host: usize| {
        let (start, end) = (hosts[(host + first) % count], hosts[(host + first) % count + 1]);
        (start, end - start, if host == 0 { root - start } else { 0 })
    };
    let member = move |host: usize, index: usize| {
        let (start, size, entry) = span(host);
        all.member(start + (entry + index) % size)
    };
    let host = (host_of(all.own) + count - first) % count;
    let (start, size, entry) = span(host);
    let index = (all.own - start + size - entry) % size;
    let parent = match (host, index) {
        (0, 0) => None,
        (_, 0) => Some(member((host - 1) / 2, (span((host - 1) / 2).1 + (host - 1) % 2 - 1) / 2)),
        _ => Some(member(host, (index - 1) / 2)),
    };
    let child = move |index: usize| match index.checked_sub(size) {
        None => Some(member(host, index)),
        Some(way) => (way < 2 && 2 * host + 1 + way < count).then(|| member(2 * host + 1 + way, 0)),
    };
    (parent, [2 * index + 1, 2 * index + 2].into_iter().filter_map(child))
}

pub fn broadcast(schedule: &mut Schedule, plan: &Plan, team: &Team, pass: usize) -> bool {
    // Among three members or fewer on a host, nobody passes anything on.
    let most = if plan.members <= 3 && team.hosts().len() == 2 { usize::MAX } else { SEGMENT };
    let (parent, children) = branches(plan, team);
    let Some(parent) = parent else {
        let (range, more) = segment(plan.len, most, 1, pass);
        children.for_each(|child| schedule.send(child, Space::Input.piece(range.clone())));
        schedule.wait();
        schedule.copy(Space::Input.piece(range.clone()), Space::Output.piece(range));
        return more;
    };
    let mut children = children.peekable();
    let ((range, more), passes_on) = (segment(plan.len, most, 1, pass), children.peek().is_some());
    let last = pass.checked_sub(1).map_or(0..0, |pass| segment(plan.len, most, 1, pass).0);
    schedule.receive(parent, Space::Output.piece(range.clone()));
    children.for_each(|child| schedule.send(child, Space::Output.piece(last.clone())));
    more || (passes_on && !range.is_empty())
}

/// Along the chain of all members.
pub fn scan(schedule: &mut Schedule, plan: &Plan, pass: usize) -> bool {
    let inclusive = plan.kind == Kind::Scan;
    let most = if plan.members == 2 { usize::MAX } else { SEGMENT };
    let (range, more) = segment(plan.len, most, plan.grain(), pass);
    let (input, output) = (Space::Input.piece(range.clone()), Space::Output.piece(range));
    let next = (plan.own + 1 < plan.members).then_some(plan.own + 1);
    let pass_on = |schedule: &mut Schedule, piece| {
        next.inspect(|&to| schedule.send_as(Opening::No, to, piece, inclusive))
    };
    match plan.own.checked_sub(1) {
        None => {
            pass_on(schedule, input);
            schedule.wait();
            schedule.copy(input.part(0..if inclusive { input.len } else { 0 }), output);
        }
        Some(from) if inclusive || next.is_none() => {
            schedule.receive_as(Opening::No, from, output, inclusive.then_some((input, true)));
            schedule.wait();
            pass_on(schedule, output);
        }
        Some(from) => {
            let [before, through] = [(); 2].map(|()| schedule.scratch(input.len));
            schedule.receive(from, before);
            schedule.wait();
            schedule.fold(before, input, through);
            pass_on(schedule, through);
            schedule.copy(before, output);
        }
    }
    more
}
