//! What a collective is: its group, its arithmetic, and who exchanges what with whom.

mod group;
mod number;
pub(crate) mod plan;

use bytemuck::Pod;

pub use self::group::Group;
pub use self::number::{Number, NumberType, Reduction};
use crate::{Result, error};

/// A collective's bytes. A few words need no allocation.
pub type Data = smallvec::SmallVec<[u8; 24]>;

/// Which collective, with all but its group and its data. A root is a rank of the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    /// Ends when every member has entered it.
    Barrier,
    /// Gives this root's bytes to every member.
    Broadcast(usize),
    /// Gives this root the reduction of every member's numbers.
    Reduce(usize, NumberType, Reduction),
    /// Gives that to every member.
    Allreduce(NumberType, Reduction),
    /// Gives each member the reduction of its own and all lower ranks' numbers.
    Scan(NumberType, Reduction),
    /// Gives this root every member's bytes, in rank order.
    Gather(usize),
    /// Gives those to every member.
    Allgather,
}

impl Collective {
    /// How many low bits a [`code`](Self::code) uses.
    pub(crate) const CODE_BITS: u32 = 28;

    pub(crate) fn root(self) -> Option<usize> {
        match self {
            Self::Broadcast(root) | Self::Reduce(root, ..) | Self::Gather(root) => Some(root),
            _ => None,
        }
    }

    pub(crate) fn arithmetic(self) -> Option<(NumberType, Reduction)> {
        match self {
            Self::Reduce(_, number, op) | Self::Allreduce(number, op) | Self::Scan(number, op) => {
                Some((number, op))
            }
            _ => None,
        }
    }

    /// What members compare: the root in 16 bits, then 4 each for the kind, type and operator.
    pub(crate) fn code(self) -> u32 {
        let kind = match self {
            Self::Barrier => 0,
            Self::Broadcast(_) => 1,
            Self::Reduce(..) => 2,
            Self::Allreduce(..) => 3,
            Self::Scan(..) => 4,
            Self::Gather(_) => 5,
            Self::Allgather => 6,
        };
        let arithmetic =
            self.arithmetic().map_or(0, |(number, op)| number as u32 | (op as u32) << 4);
        self.root().unwrap_or(0) as u32 | kind << 16 | arithmetic << 20
    }

    pub(crate) fn from_code(code: u32) -> Option<Self> {
        let field = |shift: u32| (code >> shift & 0xf) as usize;
        let (number, op) = (*NumberType::ALL.get(field(20))?, *Reduction::ALL.get(field(24))?);
        let root = usize::from(code as u16);
        let kinds = [
            Self::Barrier,
            Self::Broadcast(root),
            Self::Reduce(root, number, op),
            Self::Allreduce(number, op),
            Self::Scan(number, op),
            Self::Gather(root),
            Self::Allgather,
        ];
        kinds.get(field(16)).copied()
    }

    /// Fails if it cannot be run on `len` bytes.
    pub(crate) fn check(self, len: usize) -> Result<()> {
        match self.arithmetic() {
            Some((number, op)) => number.check(op, len),
            None if self == Self::Barrier && len > 0 => {
                Err(error!(InvalidArgument, "a barrier takes no data"))
            }
            None => Ok(()),
        }
    }

    /// The call in words, for an error.
    pub(crate) fn describe(self, len: usize) -> String {
        let data = match self.arithmetic() {
            Some((number, op)) => format!("{op:?} of {} {number:?}", len / number.size()),
            None => format!("{len} bytes"),
        };
        match self {
            Self::Barrier => "barrier".into(),
            Self::Broadcast(root) => format!("broadcast ({data}, root {root})"),
            Self::Reduce(root, ..) => format!("reduce ({data}, root {root})"),
            Self::Allreduce(..) => format!("allreduce ({data})"),
            Self::Scan(..) => format!("scan ({data})"),
            Self::Gather(root) => format!("gather ({data}, root {root})"),
            Self::Allgather => format!("allgather ({data})"),
        }
    }
}

/// The whole values in `bytes`, at any alignment.
pub fn values_of<T: Pod>(bytes: &[u8]) -> Vec<T> {
    bytes.chunks_exact(size_of::<T>().max(1)).map(bytemuck::pod_read_unaligned).collect()
}
