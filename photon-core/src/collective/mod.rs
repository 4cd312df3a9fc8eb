//! What a collective is, and its algorithms, each a pure function from a call to a [schedule].
//!
//! Every collective starts with the *opening*: one series of messages, the same whatever the call, in which
//! each member hears from all others. So members that disagree on the call still meet and find out, and
//! nobody ends before all have entered. Short payloads ride in it. Long ones follow, by an algorithm that is
//! chosen only from what it has agreed. Between two members, the first exchange of any algorithm is the opening.

mod agreement;
mod blocks;
pub(crate) mod consensus;
mod group;
mod halving;
mod pipeline;
mod plan;
pub mod schedule;
mod team;
mod tree;

use std::ops::Range;

pub(crate) use self::agreement::ranks;
pub use self::agreement::{Agreement, Purpose};
pub use self::group::Group;
pub use self::plan::Plan;
pub use self::team::Team;
use crate::number::Operator;

/// Which collective. Those that end in `v` have blocks of any lengths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the public API says what each does")]
pub enum Kind {
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    Scan,
    Gather,
    Allgather,
    ExclusiveScan,
    Scatter,
    Alltoall,
    ReduceScatter,
    Gatherv,
    Allgatherv,
    Scatterv,
    Alltoallv,
    ReduceScatterv,
}

impl Kind {
    /// In the order of their numbers.
    pub const ALL: [Self; 16] = {
        use Kind::*;
        [
            Barrier,
            Broadcast,
            Reduce,
            Allreduce,
            Scan,
            Gather,
            Allgather,
            ExclusiveScan,
            Scatter,
            Alltoall,
            ReduceScatter,
            Gatherv,
            Allgatherv,
            Scatterv,
            Alltoallv,
            ReduceScatterv,
        ]
    };

    /// Its name, for messages.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::Allreduce => "allreduce",
            Self::Scan => "scan",
            Self::Gather => "gather",
            Self::Allgather => "allgather",
            Self::ExclusiveScan => "exclusive scan",
            Self::Scatter => "scatter",
            Self::Alltoall => "alltoall",
            Self::ReduceScatter => "reduce-scatter",
            Self::Gatherv => "gatherv",
            Self::Allgatherv => "allgatherv",
            Self::Scatterv => "scatterv",
            Self::Alltoallv => "alltoallv",
            Self::ReduceScatterv => "reduce-scatterv",
        }
    }

    /// Whether it has a root.
    pub fn has_root(self) -> bool {
        matches!(
            self,
            Self::Broadcast
                | Self::Reduce
                | Self::Gather
                | Self::Gatherv
                | Self::Scatter
                | Self::Scatterv
        )
    }

    /// Whether it has an operator.
    pub fn reduces(self) -> bool {
        use Kind::*;
        matches!(self, Reduce | Allreduce | Scan | ExclusiveScan | ReduceScatter | ReduceScatterv)
    }

    /// Whether this member's input, and its output, is a list of blocks.
    pub fn lists(self, is_root: bool) -> [bool; 2] {
        match self {
            Self::Gatherv => [false, is_root],
            Self::Allgatherv => [false, true],
            Self::Scatterv => [is_root, false],
            Self::Alltoallv => [true, true],
            _ => [self == Self::ReduceScatterv, false],
        }
    }
}

/// A caller's input or output.
#[derive(Clone, Copy)]
pub struct Array {
    /// Null if there is none. A posted call's output is then its result.
    pub start: *mut u8,
    /// Absent if the caller vouches that it has as many bytes as the call needs.
    pub len: Option<usize>,
}

// SAFETY: it stands for a borrow of plain bytes.
unsafe impl Send for Array {}
// SAFETY: as above.
unsafe impl Sync for Array {}

impl Array {
    /// None.
    pub const NONE: Self = Self { start: std::ptr::null_mut(), len: None };
}

/// One member's call, with all but its group.
#[derive(Clone, Copy)]
pub struct Collective<'a> {
    /// Which one.
    pub kind: Kind,
    /// A rank of the job, if it has a root.
    pub root: usize,
    /// Present if it reduces.
    pub operator: Option<Operator>,
    /// The bytes of the vector, or of this member's own block.
    pub len: usize,
    /// By member, where its block is in the input and in the output, for those that are [lists](Kind::lists).
    pub blocks: [&'a [Range<usize>]; 2],
    /// The input, and the output.
    pub arrays: [Array; 2],
}

impl Collective<'_> {
    /// One without a root, an operator or blocks.
    #[inline(always)]
    pub const fn new(kind: Kind, len: usize, arrays: [Array; 2]) -> Self {
        Self { kind, root: 0, operator: None, len, blocks: [&[]; 2], arrays }
    }
}
