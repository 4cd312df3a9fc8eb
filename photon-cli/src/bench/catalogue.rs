//! The tests: their names, units and sizes.

use std::fmt;

use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Test {
    /// Half a round trip of puts with remote ids
    PutLatency,
    /// One blocking get
    GetLatency,
    /// One blocking fetch-add
    AtomicLatency,
    /// A stream of small puts with remote ids
    PutRate,
    /// The same stream, in bytes
    PutBandwidth,
    /// A stream of gets
    GetBandwidth,
    /// Half a round trip of messages
    MessageLatency,
    /// A stream of messages
    MessageBandwidth,
    /// Half a round trip of strided puts
    StridedPut,
    /// One strided get
    StridedGet,
    /// Small puts without ids, and a flush
    PutStream,
    /// Adds that fetch nothing, and a flush
    AtomicStream,
    /// A stream of accumulates, which sum f64
    Accumulate,
    /// Half a round trip of datagrams
    DatagramLatency,
    /// A stream of datagrams
    DatagramRate,
    /// A barrier of all ranks
    Barrier,
    /// A sum of f64 over all ranks
    Allreduce,
    /// A broadcast from rank 0 to all
    Broadcast,
    /// A block from each rank to all
    Allgather,
    /// A block from each rank to each
    Alltoall,
    /// An agreement of all ranks, of which none dies
    Agree,
    /// A new group of them
    Shrink,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Quantity {
    Latency,
    Rate,
    Bandwidth,
}

impl Quantity {
    pub(super) fn name(self) -> &'static str {
        ["latency", "rate", "bandwidth"][self as usize]
    }

    pub(super) fn unit(self) -> &'static str {
        ["ns", "M/s", "GB/s"][self as usize]
    }

    /// The figure for operations of `bytes` that take `nanoseconds` each.
    pub(super) fn figure(self, bytes: usize, nanoseconds: f64) -> f64 {
        match self {
            Self::Latency => nanoseconds,
            Self::Rate => 1e3 / nanoseconds,
            Self::Bandwidth => bytes as f64 / nanoseconds,
        }
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

impl Test {
    pub(super) fn quantity(self) -> Quantity {
        use Test::*;
        match self {
            PutRate | PutStream | AtomicStream | DatagramRate => Quantity::Rate,
            PutBandwidth | GetBandwidth | MessageBandwidth | Accumulate => Quantity::Bandwidth,
            _ => Quantity::Latency,
        }
    }

    pub(super) fn is_collective(self) -> bool {
        use Test::*;
        matches!(self, Barrier | Allreduce | Broadcast | Allgather | Alltoall | Agree | Shrink)
    }

    pub(super) fn is_message(self) -> bool {
        matches!(self, Self::MessageLatency | Self::MessageBandwidth)
    }

    pub(super) fn is_datagram(self) -> bool {
        matches!(self, Self::DatagramLatency | Self::DatagramRate)
    }

    /// The sizes that were `given`, or else a few for a `summary` or all powers of two.
    pub(super) fn sizes(self, given: &[usize], summary: bool) -> Vec<usize> {
        use Test::*;
        let (few, largest_power): (&[u32], _) = match self {
            Barrier | Shrink => return vec![0],
            AtomicLatency | AtomicStream | Agree => return vec![8],
            PutLatency | GetLatency => (&[3, 6, 9, 12, 14, 16, 20], 22),
            PutRate => (&[3, 6, 9, 12], 12),
            PutBandwidth | GetBandwidth => (&[9, 12, 14, 16, 18, 20], 22),
            MessageLatency => (&[3, 12, 16, 20], 22),
            MessageBandwidth | Accumulate | StridedPut | StridedGet => (&[12, 16, 20], 22),
            PutStream => (&[3, 6, 9], 12),
            DatagramLatency | DatagramRate => (&[3, 9], 11),
            Allreduce | Broadcast | Allgather | Alltoall => (&[3, 12, 20], 22),
        };
        match given {
            [] if summary => few.iter().map(|power| 1 << power).collect(),
            [] => (3..=largest_power).map(|power| 1 << power).collect(),
            _ => super::in_order(given),
        }
    }
}
