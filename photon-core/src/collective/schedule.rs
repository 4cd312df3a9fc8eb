//! What one member does in a collective, as a list of actions, and the choice of the algorithm.
//!
//! A long collective is laid out in *passes*, one after the other, so that neither its schedule nor its
//! scratch memory grows with its payload.

use std::ops::Range;

use super::{Kind, Plan, Team, blocks, halving, pipeline, tree};

/// The memory that a collective works in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// The caller's, which is only read unless it is the output too.
    Input,
    /// The caller's.
    Output,
    /// The library's.
    Scratch,
}

/// Some bytes of a space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Piece {
    pub space: Space,
    pub at: usize,
    pub len: usize,
}

impl Space {
    pub(super) fn piece(self, range: Range<usize>) -> Piece {
        Piece { space: self, at: range.start, len: range.len() }
    }
}

impl Piece {
    pub(super) const NONE: Self = Self { space: Space::Scratch, at: 0, len: 0 };

    pub(super) fn part(self, range: Range<usize>) -> Self {
        Self { at: self.at + range.start, len: range.len(), ..self }
    }
}

/// How a message takes part in the opening.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    /// It does not.
    No,
    /// It speaks for some members.
    Partial,
    /// It speaks for all.
    Whole,
}

/// Transfers start in this order and go on side by side. Between two members they are matched in order.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the variants say it")]
pub enum Action {
    /// Sends a piece, which the receiver may reduce as it comes.
    Send {
        to: usize,
        from: Piece,
        folded: bool,
        opening: Opening,
    },
    /// Receives a piece. With a `fold`, the result is its reduction with that piece, and the flag says
    /// whether it is from lower members.
    Receive {
        from: usize,
        into: Piece,
        fold: Option<(Piece, bool)>,
        opening: Opening,
    },
    /// The two may overlap only if `to` is not behind `from`.
    Copy {
        from: Piece,
        to: Piece,
    },
    Fold {
        lower: Piece,
        higher: Piece,
        to: Piece,
    },
    /// Waits until all transfers have ended.
    Wait,
    /// The same, and ends the opening. A call on which the members disagree fails here.
    Verdict,
}

/// One pass.
#[derive(Default)]
pub struct Schedule {
    /// They end with all transfers over.
    pub actions: Vec<Action>,
    /// The bytes of scratch memory that they need. No later pass needs more than the first.
    pub scratch: usize,
    /// Whether another pass follows.
    pub more: bool,
    /// The other of two members, while their first exchange is being laid out, and whether a send and a
    /// receive have been.
    pair: Option<(usize, [bool; 2])>,
}

impl Schedule {
    /// Lays out pass number `pass`.
    pub fn lay_out(&mut self, plan: &Plan, team: &Team, pass: usize) {
        self.actions.clear();
        (self.scratch, self.more) = (0, false);
        self.pair = (plan.members == 2 && pass == 0).then_some((1 - plan.own.min(1), [false; 2]));
        if !(pass == 0 && self.ride_in_opening(plan, team)) {
            if pass == 0 && self.pair.is_none() {
                tree::barrier(self, team);
            }
            self.more = self.follow_opening(plan, team, pass);
        }
        self.wait();
    }

    /// Lays out all of a call that is short enough for that.
    fn ride_in_opening(&mut self, plan: &Plan, team: &Team) -> bool {
        use Kind::*;
        let (many, len) = (plan.members > 2, plan.len);
        // Each round moves the whole vector, where halving takes twice the rounds.
        let vector = ((if team.networked { 128 << 10 } else { 16 << 10 })
            / plan.members.ilog2().max(1) as usize)
            .max(4 << 10);
        let total = || (0..plan.members).map(|member| plan.block(1, member).len()).sum::<usize>();
        let gathers = |total: usize| many && total <= (plan.members * (8 << 10)).min(2 << 20);
        match plan.kind {
            _ if plan.kind.reduces() && plan.extents[0] <= vector => {
                tree::reduce(self, plan, team, 0..plan.extents[0], true)
            }
            Broadcast if many && len <= 32 << 10 => tree::broadcast(self, plan, team),
            Scatter if many && len * plan.members <= 16 << 10 => tree::broadcast(self, plan, team),
            Gather | Allgather if gathers(len * plan.members) => tree::gather(self, plan, team),
            Allgatherv if gathers(total()) => tree::gather(self, plan, team),
            _ => return false,
        }
        true
    }

    /// Lays out a pass of any other, and says whether another follows.
    fn follow_opening(&mut self, plan: &Plan, team: &Team, pass: usize) -> bool {
        use Kind::*;
        let commutes = plan.operator.is_some_and(|operator| operator.commutes());
        match plan.kind {
            Barrier => false,
            Broadcast => pipeline::broadcast(self, plan, team, pass),
            Scan | ExclusiveScan
                if plan.members <= 2 || plan.len >= plan.members * pipeline::SEGMENT / 4 =>
            {
                pipeline::scan(self, plan, pass)
            }
            Reduce | Allreduce if commutes => halving::reduce(self, plan, team, pass),
            ReduceScatter | ReduceScatterv
                if commutes && (plan.members <= 4 || plan.extents[0] > halving::SEGMENT) =>
            {
                blocks::reduce_scatter(self, plan, pass)
            }
            ReduceScatter | ReduceScatterv if commutes => halving::reduce_scatter(self, plan),
            Reduce | Allreduce | Scan | ExclusiveScan | ReduceScatter | ReduceScatterv => {
                let (range, more) = segment(plan.extents[0], 128 << 10, plan.grain(), pass);
                tree::reduce(self, plan, team, range, false);
                more
            }
            Allgather if plan.members > 2 && plan.len < 16 << 10 => halving::allgather(self, plan),
            Allgather | Allgatherv => blocks::allgather(self, plan, team, pass),
            Gather | Gatherv | Scatter | Scatterv => blocks::with_root(self, plan, pass),
            Alltoall if plan.members > 8 && plan.len <= 256 && plan.extents[0] <= 1 << 20 => {
                blocks::bruck(self, plan)
            }
            Alltoall | Alltoallv => blocks::alltoall(self, plan, pass),
        }
    }

    /// Some more of the scratch memory.
    pub(super) fn scratch(&mut self, len: usize) -> Piece {
        let at = self.scratch;
        self.scratch += len.next_multiple_of(64);
        Piece { space: Space::Scratch, at, len }
    }

    /// Whether a transfer of `len` bytes takes place, and as what.
    fn admit(&mut self, way: usize, len: usize, opening: Opening) -> Option<Opening> {
        if self.pair.is_some_and(|(_, ways)| ways[way]) {
            self.wait();
        }
        match &mut self.pair {
            Some((_, ways)) => Some((ways[way] = true, Opening::Partial).1),
            None => (len > 0 || opening != Opening::No).then_some(opening),
        }
    }

    pub(super) fn send_as(&mut self, opening: Opening, to: usize, from: Piece, folded: bool) {
        let opening = self.admit(0, from.len, opening);
        self.actions.extend(opening.map(|opening| Action::Send { to, from, folded, opening }));
    }

    pub(super) fn receive_as(
        &mut self,
        opening: Opening,
        from: usize,
        into: Piece,
        fold: Option<(Piece, bool)>,
    ) {
        let opening = self.admit(1, into.len, opening);
        self.actions.extend(opening.map(|opening| Action::Receive { from, into, fold, opening }));
    }

    pub(super) fn send(&mut self, to: usize, from: Piece) {
        self.send_as(Opening::No, to, from, false);
    }

    pub(super) fn receive(&mut self, from: usize, into: Piece) {
        self.receive_as(Opening::No, from, into, None);
    }

    pub(super) fn copy(&mut self, from: Piece, to: Piece) {
        self.actions.extend((from.len > 0 && from != to).then_some(Action::Copy { from, to }));
    }

    pub(super) fn fold(&mut self, lower: Piece, higher: Piece, to: Piece) {
        self.actions.push(Action::Fold { lower, higher, to });
    }

    pub(super) fn wait(&mut self) {
        if let Some((other, [sent, received])) = self.pair.take() {
            if !sent {
                // First, as it must not say anything of what has come.
                let (from, opening) = (Piece::NONE, Opening::Partial);
                self.actions.insert(0, Action::Send { to: other, from, folded: false, opening });
            }
            if !received {
                self.receive_as(Opening::Partial, other, Piece::NONE, None);
            }
            self.verdict();
        } else if matches!(
            self.actions.last(),
            Some(
                Action::Send { .. }
                    | Action::Receive { .. }
                    | Action::Copy { .. }
                    | Action::Fold { .. }
            )
        ) {
            self.actions.push(Action::Wait);
        }
    }

    pub(super) fn verdict(&mut self) {
        if self.pair.is_some() {
            self.wait();
        } else if !matches!(self.actions.last(), Some(Action::Verdict)) {
            self.actions.pop_if(|last| matches!(last, Action::Wait));
            self.actions.push(Action::Verdict);
        }
    }
}

/// Segment number `index` of `len` bytes, which are cut evenly into whole elements and about `most` bytes
/// each, and whether there is another. The first is the longest.
pub(super) fn segment(len: usize, most: usize, grain: usize, index: usize) -> (Range<usize>, bool) {
    let each = len.div_ceil(len.div_ceil(most).max(1)).next_multiple_of(grain);
    (len.min(index * each)..len.min((index + 1) * each), (index + 1) * each < len)
}
