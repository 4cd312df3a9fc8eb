//! Collectives in which each block goes straight from its sender's memory to its receiver's.

use std::ops::Range;

use super::schedule::{Opening, Piece, Schedule, Space};
use super::{Kind, Plan, Team};

/// How many members a pass deals with.
const BATCH: usize = 64;
/// The pieces in which an alltoall's blocks go, so that one in place needs room for no more.
const PIECE: usize = 2 << 20;
/// How many members Bruck's algorithm sends to in each round, and one more.
const RADIX: usize = 4;

/// The turns of this pass, out of so many, and whether more follow.
fn batch(turns: usize, pass: usize) -> (Range<usize>, bool) {
    (pass * BATCH..turns.min((pass + 1) * BATCH), (pass + 1) * BATCH < turns)
}

/// Copies this member's own block, once all transfers have ended and so the call is agreed.
fn keep_own(schedule: &mut Schedule, from: Piece, to: Piece) {
    schedule.wait();
    schedule.copy(from, to);
}

/// A gather or a scatter.
pub fn with_root(schedule: &mut Schedule, plan: &Plan, pass: usize) -> bool {
    let gathers = matches!(plan.kind, Kind::Gather | Kind::Gatherv);
    let own = if gathers { Space::Input } else { Space::Output }.piece(0..plan.len);
    if plan.own != plan.root {
        if gathers {
            schedule.send(plan.root, own)
        } else {
            schedule.receive(plan.root, own)
        }
        return false;
    }
    let block = |member| {
        if gathers {
            Space::Output.piece(plan.block(1, member))
        } else {
            Space::Input.piece(plan.block(0, member))
        }
    };
    let (members, more) = batch(plan.members, pass);
    for member in members.filter(|&member| member != plan.own) {
        if gathers {
            schedule.receive(member, block(member))
        } else {
            schedule.send(member, block(member))
        }
    }
    match (more, gathers) {
        (true, _) => {}
        (_, true) => keep_own(schedule, own, block(plan.own)),
        (_, false) => keep_own(schedule, block(plan.own), own),
    }
    more
}

/// Round a ring, which enters each host once.
pub fn allgather(schedule: &mut Schedule, plan: &Plan, team: &Team, pass: usize) -> bool {
    let (ring, (steps, more)) = (team.all(), batch(plan.members - 1, pass));
    let (own, place) = (Space::Input.piece(0..plan.len), ring.own + ring.size);
    let block = |back: usize| Space::Output.piece(plan.block(1, ring.member(place - back)));
    for step in steps {
        schedule.send(ring.member(place + 1), if step == 0 { own } else { block(step) });
        schedule.receive(ring.member(place - 1), block(step + 1));
        schedule.wait();
    }
    if !more {
        keep_own(schedule, own, block(0));
    }
    more
}

/// Every member exchanges with every other, pair by pair.
pub fn alltoall(schedule: &mut Schedule, plan: &Plan, pass: usize) -> bool {
    // Long blocks are many pieces, and get a pass each.
    let is_long = plan.members > 2 && plan.extents[0].max(plan.extents[1]) > BATCH * PIECE;
    let (turns, more) =
        if is_long { (pass..pass + 1, pass + 1 < plan.members) } else { batch(plan.members, pass) };
    // In place, each piece is copied aside before it is overwritten, and then sent from there.
    let (aside, mut used) =
        (schedule.scratch(if plan.in_place { plan.extents[0].min(PIECE) } else { 0 }), 0);
    for partner in turns
        .map(|turn| (turn + plan.members - plan.own) % plan.members)
        .filter(|&it| it != plan.own)
    {
        let (out, into) = (
            Space::Input.piece(plan.block(0, partner)),
            Space::Output.piece(plan.block(1, partner)),
        );
        for at in (0..out.len.max(into.len)).step_by(PIECE) {
            let [mut out, into] =
                [out, into].map(|all| all.part(all.len.min(at)..all.len.min(at + PIECE)));
            if plan.in_place {
                if used + out.len > aside.len {
                    schedule.wait();
                    used = 0;
                }
                schedule.copy(out, aside.part(used..used + out.len));
                (out, used) = (aside.part(used..used + out.len), used + out.len);
            }
            schedule.send(partner, out);
            schedule.receive(partner, into);
        }
    }
    if !more {
        keep_own(
            schedule,
            Space::Input.piece(plan.block(0, plan.own)),
            Space::Output.piece(plan.block(1, plan.own)),
        );
    }
    more
}

/// An alltoall of short blocks in log p rounds, in which a block travels by the digits of its distance.
pub fn bruck(schedule: &mut Schedule, plan: &Plan) -> bool {
    let Plan { members, own, len, .. } = *plan;
    let [work, out, into] = [(); 3].map(|()| schedule.scratch(members * len));
    let blocks =
        |piece: Piece, blocks: Range<usize>| piece.part(blocks.start * len..blocks.end * len);
    let input = Space::Input.piece(0..members * len);
    schedule.copy(blocks(input, own..members), blocks(work, 0..members - own));
    schedule.copy(blocks(input, 0..own), blocks(work, members - own..members));
    for step in
        std::iter::successors(Some(1), |step| Some(step * RADIX)).take_while(|&step| step < members)
    {
        let (mut moved, mut end) = (Vec::new(), 0);
        for distance in (step..members.min(step * RADIX)).step_by(step) {
            let start = end;
            for run in (distance..members)
                .step_by(step * RADIX)
                .map(|first| first..members.min(first + step))
            {
                schedule.copy(blocks(work, run.clone()), blocks(out, end..end + run.len()));
                moved.push((blocks(into, end..end + run.len()), blocks(work, run.clone())));
                end += run.len();
            }
            schedule.send((own + distance) % members, blocks(out, start..end));
            schedule.receive((own + members - distance) % members, blocks(into, start..end));
        }
        schedule.wait();
        moved.into_iter().for_each(|(from, to)| schedule.copy(from, to));
    }
    for back in 0..members {
        schedule.copy(
            blocks(work, back..back + 1),
            Space::Output.piece(plan.block(1, (own + members - back) % members)),
        );
    }
    false
}

/// A long reduce-scatter: each member reduces the others' parts of its block as they come, one after the other.
pub fn reduce_scatter(schedule: &mut Schedule, plan: &Plan, pass: usize) -> bool {
    let Plan { members, own, .. } = *plan;
    let (block, output) = (
        |member| Space::Input.piece(plan.block(0, member)),
        Space::Output.piece(0..plan.extents[1]),
    );
    let (result, (turns, more)) =
        (if plan.in_place { block(own) } else { output }, batch(members - 1, pass));
    for turn in turns {
        let (to, from) = ((own + turn + 1) % members, (own + members - turn - 1) % members);
        schedule.send_as(Opening::No, to, block(to), true);
        schedule.receive_as(
            Opening::No,
            from,
            result,
            Some((if turn == 0 { block(own) } else { result }, true)),
        );
        schedule.wait();
    }
    if !more {
        keep_own(schedule, if members == 1 { block(own) } else { result }, output);
    }
    more
}
