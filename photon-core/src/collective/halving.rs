//! Long reductions as a reduce-scatter and an allgather, in which each member sends the vector less than twice.
//!
//! Both take log p rounds for any p: in each, a member hands the far half of the blocks that it has left to
//! the member at that distance (Träff, 2024). Where hosts have equally many members, this runs on each host and
//! then across them, so that a host too sends the vector less than twice. Among uneven hosts a ring does that.

use std::ops::Range;

use super::schedule::{Opening, Piece, Schedule, Space, segment};
use super::team::Circle;
use super::{Kind, Plan, Team};

/// The most bytes of a pass.
pub const SEGMENT: usize = 4 << 20;
/// Up to that, a pass has so many bytes for each member, which stay in the caches from one half to the next.
const BLOCK: usize = 512 << 10;
/// A ring's many steps are not worth it for shorter blocks.
const RING_BLOCK: usize = 2 << 10;

/// A vector that is cut into one block for each member of a circle.
#[derive(Clone, Copy)]
struct Cut<'a> {
    circle: Circle<'a>,
    /// Where a block starts; for the one after the last, the vector's length.
    start: &'a dyn Fn(usize) -> usize,
    is_ring: bool,
}

impl Cut<'_> {
    /// The bytes of some blocks, counted on from this member's own. They may wrap round.
    fn bytes(&self, blocks: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let (size, first) = (self.circle.size, (self.circle.own + blocks.start) % self.circle.size);
        let end = first + blocks.len();
        let tail = (end > size).then(|| (self.start)(0)..(self.start)(end - size));
        std::iter::once((self.start)(first)..(self.start)(end.min(size))).chain(tail)
    }

    fn own(&self) -> Range<usize> {
        (self.start)(self.circle.own)..(self.start)(self.circle.own + 1)
    }

    /// For each round of the reduce-scatter: how far ahead its receiver is, and the blocks that leave. Those
    /// that come from as far behind are so much further back.
    fn rounds(&self) -> Vec<(usize, Range<usize>)> {
        let (size, halve) =
            (self.circle.size, |left: &usize| (*left > 1).then(|| left.div_ceil(2)));
        if self.is_ring {
            return (1..size).rev().map(|block| (1, block..block + 1)).collect();
        }
        let lefts = std::iter::successors(Some(size), halve).filter(|&left| left > 1);
        lefts.map(|left| (left.div_ceil(2), left.div_ceil(2)..left)).collect()
    }

    /// Leaves the reduction of this member's block in `work`. The vector is only read, unless it is that.
    fn reduce_scatter(&self, schedule: &mut Schedule, vector: Piece, work: Piece) {
        let Circle { size, own, .. } = self.circle;
        for (round, (ahead, blocks)) in self.rounds().into_iter().enumerate() {
            let [from, with] = [round == 0, round == 0 || self.is_ring]
                .map(|fresh| if fresh { vector } else { work });
            for bytes in self.bytes(blocks.clone()) {
                schedule.send_as(
                    Opening::No,
                    self.circle.member(own + ahead),
                    from.part(bytes),
                    true,
                );
            }
            for bytes in self.bytes(blocks.start - ahead..blocks.end - ahead) {
                let fold = Some((with.part(bytes.clone()), true));
                schedule.receive_as(
                    Opening::No,
                    self.circle.member(own + size - ahead),
                    work.part(bytes),
                    fold,
                );
            }
            if round == 0 && !self.is_ring && size % 2 == 1 {
                self.bytes(size / 2..size / 2 + 1)
                    .for_each(|odd| schedule.copy(vector.part(odd.clone()), work.part(odd)));
            }
            schedule.wait();
        }
        if size == 1 {
            schedule.copy(vector.part(self.own()), work.part(self.own()));
        }
    }

    /// The same rounds backwards.
    fn allgather(&self, schedule: &mut Schedule, work: Piece) {
        let Circle { size, own, .. } = self.circle;
        for (ahead, blocks) in self.rounds().into_iter().rev() {
            let back = self.bytes(blocks.start - ahead..blocks.end - ahead);
            back.for_each(|bytes| {
                schedule.send(self.circle.member(own + size - ahead), work.part(bytes))
            });
            self.bytes(blocks).for_each(|bytes| {
                schedule.receive(self.circle.member(own + ahead), work.part(bytes))
            });
            schedule.wait();
        }
    }

    /// Brings the blocks up a binomial tree to the member at the place `root`.
    fn gather(&self, schedule: &mut Schedule, work: Piece, root: usize) {
        let Circle { size, own, .. } = self.circle;
        let (left, distance) = (size - (own + size - root) % size, (own + size - root) % size);
        let mut step = 1;
        while step < size && distance & step == 0 {
            let blocks = (step < left).then(|| self.bytes(step..left.min(2 * step)));
            blocks.into_iter().flatten().for_each(|bytes| {
                schedule.receive(self.circle.member(own + step), work.part(bytes))
            });
            step *= 2;
        }
        schedule.wait();
        if distance > 0 {
            self.bytes(0..left.min(step)).for_each(|bytes| {
                schedule.send(self.circle.member(own + size - step), work.part(bytes))
            });
            schedule.wait();
        }
    }
}

/// Cuts some bytes evenly into whole elements.
fn evenly(range: Range<usize>, blocks: usize, grain: usize) -> impl Fn(usize) -> usize {
    move |block| range.start + range.len() / grain * block / blocks * grain
}

/// A pass of a reduce or an allreduce.
pub fn reduce(schedule: &mut Schedule, plan: &Plan, team: &Team, pass: usize) -> bool {
    let (range, more) = segment(plan.len, (plan.members * BLOCK).min(SEGMENT), plan.grain(), pass);
    let (all, grid, len) = (team.all(), team.grid().filter(|grid| grid[1].size > 1), range.len());
    let vector = Space::Input.piece(range.clone());
    let work = if plan.extents[1] > 0 { Space::Output.piece(range) } else { schedule.scratch(len) };
    let near = grid.map_or(all, |grid| grid[0]);
    let is_ring = grid.is_none() && team.hosts().len() > 2 && len >= plan.members * RING_BLOCK;
    let first = Cut { circle: near, start: &evenly(0..len, near.size, plan.grain()), is_ring };
    let start = grid.map(|grid| evenly(first.own(), grid[1].size, plan.grain()));
    let second = grid.zip(start.as_ref()).map(|(grid, start)| Cut {
        circle: grid[1],
        start,
        is_ring: false,
    });
    first.reduce_scatter(schedule, vector, work);
    second.inspect(|cut| cut.reduce_scatter(schedule, work, work));
    if plan.kind == Kind::Allreduce {
        second.into_iter().chain([first]).for_each(|cut| cut.allgather(schedule, work));
        return more;
    }
    let (host, place) =
        (team.place_of(plan.root) / near.size, team.place_of(plan.root) % near.size);
    second.inspect(|cut| cut.gather(schedule, work, host));
    if second.is_none_or(|cut| cut.circle.own == host) {
        first.gather(schedule, work, place);
    }
    more
}

/// A reduce-scatter that fits the scratch memory.
pub fn reduce_scatter(schedule: &mut Schedule, plan: &Plan) -> bool {
    let (len, work) = (plan.extents[0], schedule.scratch(plan.extents[0]));
    let start = |member| if member < plan.members { plan.block(0, member).start } else { len };
    let cut = Cut { circle: Circle::in_order(plan), start: &start, is_ring: false };
    cut.reduce_scatter(schedule, Space::Input.piece(0..len), work);
    schedule.copy(work.part(cut.own()), Space::Output.piece(0..plan.extents[1]));
    false
}

/// An allgather of many short blocks.
pub fn allgather(schedule: &mut Schedule, plan: &Plan) -> bool {
    let cut =
        Cut { circle: Circle::in_order(plan), start: &|member| member * plan.len, is_ring: false };
    schedule.copy(Space::Input.piece(0..plan.len), Space::Output.piece(cut.own()));
    cut.allgather(schedule, Space::Output.piece(0..plan.extents[1]));
    false
}
