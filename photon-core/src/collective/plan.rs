//! One member's call, checked. Members are named by their place in the group.

use std::ops::Range;

use super::{Collective, Group, Kind};
use crate::number::{Element, NumberType, Operator, Reduction};
use crate::shape::check_apart;
use crate::{Result, error};

/// The longest input or output. The word of a message's head has other things above it.
const LONGEST: usize = 1 << 48;
/// In a code, the type of an element of the caller's own.
const CUSTOM: u32 = 15;

/// All that an algorithm knows of a call.
#[derive(Clone)]
pub struct Plan {
    pub(crate) kind: Kind,
    pub(crate) operator: Option<Operator>,
    pub(crate) len: usize,
    pub(crate) members: usize,
    pub(crate) own: usize,
    pub(crate) root: usize,
    root_rank: usize,
    blocks: [Vec<Range<usize>>; 2],
    /// The bytes that the input and the output need.
    pub extents: [usize; 2],
    /// Whether the input lies in the output, at its [home](Self::home).
    pub in_place: bool,
}

pub(super) fn mix(hash: u64, value: usize) -> u64 {
    let product = u128::from(hash ^ value as u64) * 0x9e37_79b9_7f4a_7c15;
    ((product >> 64) as u64 ^ product as u64).wrapping_add(0x243f_6a88_85a3_08d3)
}

impl Plan {
    /// Checks the call of `rank`, in a job of `size` ranks.
    #[inline(always)]
    pub fn new(call: &Collective<'_>, group: &Group, rank: usize, size: usize) -> Result<Self> {
        use Kind::*;
        let (&Collective { kind, operator, len, .. }, (members, own)) =
            (call, group.place(rank, size)?);
        let root_rank = if kind.has_root() { call.root } else { 0 };
        let root = if kind.has_root() { group.member(root_rank, size, "root")? } else { 0 };
        let (blocks, extents) = Default::default();
        let mut plan = Self {
            kind,
            operator,
            len,
            members,
            own,
            root,
            root_rank,
            blocks,
            extents,
            in_place: false,
        };
        let (all, at_root) =
            (len.saturating_mul(members), |len| if own == root { Some(len) } else { None });
        let ends = if plan.has_lists() { plan.take_blocks(call)? } else { [0; 2] };
        let extents = match kind {
            Barrier => [None, None],
            Broadcast => [at_root(len), Some(len)],
            Reduce => [Some(len), at_root(len)],
            Allreduce | Scan => [Some(len), Some(len)],
            ExclusiveScan => [Some(len), (own > 0).then_some(len)],
            Gather => [Some(len), at_root(all)],
            Allgather => [Some(len), Some(all)],
            Scatter => [at_root(all), Some(len)],
            Alltoall => [Some(all), Some(all)],
            ReduceScatter => [Some(all), Some(len)],
            Gatherv => [Some(len), at_root(ends[1])],
            Allgatherv => [Some(len), Some(ends[1])],
            Scatterv => [at_root(ends[0]), Some(len)],
            Alltoallv => ends.map(Some),
            ReduceScatterv => [Some(ends[0]), Some(plan.block(0, own).len())],
        };
        for (side, needed) in extents.into_iter().enumerate() {
            let given = call.arrays[side].len.or(needed);
            if needed.is_some_and(|needed| needed >= LONGEST || Some(needed) != given) {
                return Err(plan.wrong_length(side, needed.unwrap_or(0), given.unwrap_or(0)));
            }
            plan.extents[side] = needed.unwrap_or(0);
        }
        if let Some(operator) = &operator {
            operator.check()?;
        }
        Ok(plan)
    }

    #[cold]
    fn wrong_length(&self, side: usize, needed: usize, given: usize) -> crate::Error {
        let (name, kind, members) = (["input", "output"][side], self.kind.name(), self.members);
        match needed {
            LONGEST.. => error!(
                InvalidArgument,
                "the {name} of this {kind} fits no memory: its counts overflow"
            ),
            _ => error!(
                InvalidArgument,
                "the {name} of this {kind} among {members} members has {given} bytes, and needs {needed}"
            ),
        }
    }

    /// Checks and keeps the lists of blocks, and returns where they end.
    #[inline(never)]
    fn take_blocks(&mut self, call: &Collective<'_>) -> Result<[usize; 2]> {
        let (lists, mut ends) = (self.kind.lists(self.own == self.root), [0; 2]);
        for side in (0..2).filter(|&side| lists[side]) {
            let (blocks, members) = (call.blocks[side], self.members);
            if blocks.len() != members {
                return Err(error!(
                    InvalidArgument,
                    "there are {} counts for {members} members",
                    blocks.len()
                ));
            }
            ends[side] = blocks
                .iter()
                .filter(|block| !block.is_empty())
                .map(|block| block.end)
                .max()
                .unwrap_or(0);
            if blocks.iter().any(|block| block.end >= LONGEST) {
                return Err(self.wrong_length(side, LONGEST, 0));
            } else if side == 1 {
                check_apart(members, |member| (blocks[member].start, blocks[member].len()))?;
            }
            self.blocks[side] = blocks.to_vec();
        }
        let follow = |end: usize, block: &Range<usize>| (block.start == end).then_some(block.end);
        if self.kind == Kind::ReduceScatterv && self.blocks[0].iter().try_fold(0, follow).is_none()
        {
            return Err(error!(
                InvalidArgument,
                "the blocks of a reduce-scatter follow each other without a gap"
            ));
        }
        Ok(ends)
    }

    /// Where the block of `member` is in the input, if `side` is 0, or else in the output.
    #[inline(always)]
    pub(crate) fn block(&self, side: usize, member: usize) -> Range<usize> {
        self.blocks[side].get(member).cloned().unwrap_or(member * self.len..(member + 1) * self.len)
    }

    /// The bytes of an element, which no transfer cuts.
    pub(crate) fn grain(&self) -> usize {
        self.operator.as_ref().map_or(1, Operator::size)
    }

    /// The offset in the output at which the input can lie, if the output has room for it.
    pub fn home(&self) -> Option<usize> {
        use Kind::*;
        let home = match self.kind {
            Gather | Gatherv | Allgather | Allgatherv => {
                Some(self.block(1, self.own)).filter(|own| own.len() == self.len)?.start
            }
            Alltoallv if self.blocks[0] != self.blocks[1] => return None,
            Scatter | Scatterv | ReduceScatter | ReduceScatterv => return None,
            _ => 0,
        };
        (self.extents[1] > 0).then_some(home)
    }

    /// The offset in the input at which a shorter output can lie.
    pub fn lodging(&self) -> Option<usize> {
        match self.kind {
            Kind::Scatter | Kind::Scatterv => Some(self.block(0, self.own).start),
            Kind::ReduceScatter | Kind::ReduceScatterv => Some(0),
            _ => None,
        }
    }

    /// Whether it has a count for each member.
    pub(crate) fn has_lists(&self) -> bool {
        self.kind as u8 >= Kind::Gatherv as u8
    }

    /// Whether the members' words add up to 0 if they agree. Otherwise they are equal.
    pub(crate) fn is_balanced(&self) -> bool {
        matches!(self.kind, Kind::Gatherv | Kind::Allgatherv | Kind::Scatterv | Kind::Alltoallv)
    }

    /// What members compare: the root in 16 bits, 4 each for the kind and the type, 1 for a location, and 3
    /// for the operator.
    #[inline(always)]
    pub(crate) fn code(&self) -> u32 {
        let arithmetic = self.operator.map_or(0, |Operator { element, reduction }| {
            (reduction as u32) << 5
                | match element {
                    Element::Plain(number) => number as u32,
                    Element::Located(number) => number as u32 | 1 << 4,
                    Element::Custom(_) => CUSTOM,
                }
        });
        self.root_rank as u32 | (self.kind as u32) << 16 | arithmetic << 20
    }

    /// The rest of that.
    #[inline(always)]
    pub(crate) fn word(&self) -> u64 {
        let custom = match self.operator.map(|operator| operator.element) {
            Some(Element::Custom(custom)) => {
                (custom.size << 1 | usize::from(custom.commutes)) as u64
            }
            _ => 0,
        };
        (custom * LONGEST as u64)
            ^ if self.has_lists() { self.hash_blocks() } else { self.len as u64 }
    }

    /// A hash of each block that this member sends, less one of each that it receives.
    #[inline(never)]
    fn hash_blocks(&self) -> u64 {
        let Self { own, root, len, .. } = *self;
        let hash = |from, to, len| mix(mix(mix(1, from), to), len);
        let listed = |side: usize| self.blocks[side].iter().map(Range::len).enumerate();
        let sent: Vec<_> = match self.kind {
            Kind::ReduceScatterv => return listed(0).fold(1, |hash, (_, len)| mix(hash, len)),
            Kind::Gatherv => vec![(root, len)],
            Kind::Allgatherv => (0..self.members).map(|to| (to, len)).collect(),
            _ => listed(0).collect(),
        };
        let received = listed(1).chain((self.kind == Kind::Scatterv).then_some((root, len)));
        let sent = sent.into_iter().map(|(to, len)| hash(own, to, len));
        sent.chain(received.map(|(from, len)| hash(from, own, len).wrapping_neg()))
            .fold(0, u64::wrapping_add)
    }
}

impl Plan {
    /// The call that has this code and word, for an error.
    pub(crate) fn describe(code: u32, word: u64) -> String {
        let field = |shift: u32, bits: u32| (code >> shift & ((1 << bits) - 1)) as usize;
        let (kind, len) = (Kind::ALL[field(16, 4)], word as usize % LONGEST);
        let op = Reduction::ALL[field(25, 3)];
        let data = match NumberType::ALL.get(field(20, 4)) {
            _ if kind == Kind::Barrier => return kind.name().into(),
            _ if kind as u8 >= Kind::Gatherv as u8 && !kind.reduces() => "its own counts".into(),
            _ if kind == Kind::ReduceScatterv => format!("{op:?} of its own counts"),
            _ if !kind.reduces() => format!("{len} bytes"),
            Some(number) if field(24, 1) == 1 => {
                format!("{op:?} of {} {number:?} with locations", len / 16)
            }
            Some(number) => format!("{op:?} of {} {number:?}", len / number.size()),
            None => format!("{op:?} of {len} bytes in elements of {}", word as usize / LONGEST / 2),
        };
        let root = if kind.has_root() { format!(", root {}", code as u16) } else { String::new() };
        format!("{} ({data}{root})", kind.name())
    }
}
