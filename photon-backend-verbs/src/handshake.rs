//! How two ports find each other and pair their reliable queue pairs.
//!
//! There is one kind of datagram and no client or server, so it does not matter who starts, and
//! a datagram may be lost or repeated. Each side joins its queue pair to the one that a [`Hello`]
//! names, and may send once it hears that the other has joined too. A port that closes says so in the same way.

use std::fmt;
use std::net::Ipv6Addr;

use bytemuck::{Pod, Zeroable};

/// Where a port is, and what it can take. Numbers are little-endian.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Address {
    pub gid: [u8; 16],
    /// Its datagram queue pair.
    pub queue_pair: [u8; 4],
    pub lid: [u8; 2],
    /// An `ibv_mtu`.
    pub mtu: u8,
    /// How many reads and atomics it serves at once.
    pub responder_depth: u8,
    pub ethernet: u8,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GID {}", Ipv6Addr::from(self.gid).to_canonical())?;
        match u16::from_le_bytes(self.lid) {
            0 => Ok(()),
            lid => write!(f, ", LID {lid}"),
        }
    }
}

/// The datagram. Numbers are little-endian.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Hello {
    job: [u8; 8],
    rank: [u8; 4],
    queue_pair: [u8; 4],
    joined: u8,
    wants_answer: u8,
    closed: u8,
}

/// How far one side has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Its queue pair exists.
    Created,
    /// Its queue pair takes the peer's packets.
    Joined,
    /// The peer's takes its packets too.
    Up,
}

impl Hello {
    pub fn new(job: u64, rank: usize, queue_pair: u32, stage: Stage) -> Self {
        Self {
            job: job.to_le_bytes(),
            rank: (rank as u32).to_le_bytes(),
            queue_pair: queue_pair.to_le_bytes(),
            joined: u8::from(stage != Stage::Created),
            wants_answer: u8::from(stage != Stage::Up),
            closed: 0,
        }
    }

    /// The last datagram of a port.
    pub fn farewell(job: u64, rank: usize) -> Self {
        Self { closed: 1, ..Self::new(job, rank, 0, Stage::Up) }
    }

    pub fn is_farewell(&self) -> bool {
        self.closed != 0
    }

    /// The sender, if it is one of the `size` ranks of `job`.
    pub fn sender(&self, job: u64, size: usize) -> Option<usize> {
        let rank = u32::from_le_bytes(self.rank) as usize;
        (self.job == job.to_le_bytes() && rank < size).then_some(rank)
    }

    pub fn queue_pair(&self) -> u32 {
        u32::from_le_bytes(self.queue_pair)
    }

    /// The receiver's next stage, once it has joined, and whether it answers.
    pub fn advance(&self, stage: Stage) -> (Stage, bool) {
        let up = self.joined != 0 || stage == Stage::Up;
        (if up { Stage::Up } else { Stage::Joined }, self.wants_answer != 0)
    }
}

/// The sender of a datagram, if it is one of the `size` ranks of `job`. It is for the fuzzers.
pub fn caller(datagram: &[u8], job: u64, size: usize) -> Option<usize> {
    bytemuck::try_pod_read_unaligned::<Hello>(datagram).ok()?.sender(job, size)
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Runs a handshake in which the n-th datagram is lost if bit n of `losses` is set, and returns
    /// how many were sent.
    fn shake(starters: &[usize], losses: u64) -> u32 {
        let (mut stages, mut sent) = ([Stage::Created; 2], 0);
        while starters.iter().any(|&side| stages[side] != Stage::Up) {
            let waiting = starters.iter().filter(|&&side| stages[side] != Stage::Up);
            let mut wire: VecDeque<_> =
                waiting.map(|&side| Hello::new(7, side, 0, stages[side])).collect();
            while let Some(hello) = wire.pop_front() {
                sent += 1;
                assert!(sent < 32, "it never ends");
                if losses >> (sent - 1) & 1 == 0 {
                    let (side, answers) =
                        (1 - hello.sender(7, 2).unwrap(), hello.wants_answer != 0);
                    stages[side] = hello.advance(stages[side]).0;
                    assert!(stages[side] != Stage::Up || stages[1 - side] != Stage::Created);
                    wire.extend(answers.then(|| Hello::new(7, side, 0, stages[side])));
                }
            }
        }
        sent
    }

    #[test]
    fn nobody_sends_too_early_or_waits_for_ever_whoever_starts_and_whatever_is_lost() {
        assert_eq!(shake(&[0], 0), 3);
        for losses in 0..1 << 10 {
            shake(&[0], losses);
            shake(&[0, 1], losses);
        }
    }

    #[test]
    fn a_datagram_from_outside_the_job_has_no_sender() {
        let hello = Hello::new(7, 3, 0, Stage::Created);
        assert_eq!(
            [hello.sender(7, 4), hello.sender(8, 4), hello.sender(7, 3)],
            [Some(3), None, None]
        );
    }
}
