//! Collectives of all ranks, one after another, on plain vectors. Rank 0 times them.

use std::time::Duration;

use anyhow::{Result, ensure};
use photon::{Endpoint, Group, Reduction};

use super::catalogue::Test;
use super::sampling::{Timed, Timing, sample_timed};
use super::touch::Touch;

const ROOT: usize = 0;

struct Member<'a> {
    endpoint: &'a mut Endpoint,
    test: Test,
    touch: Touch,
    rank: usize,
    size: usize,
    /// The elements in a block.
    count: usize,
    input: Vec<f64>,
    output: Vec<f64>,
    /// The number of calls so far. It is added to the words that are touched.
    round: f64,
}

/// What `rank` gives at `index`. Sums of these are exact.
#[inline(always)]
fn given(rank: usize, index: usize) -> f64 {
    f64::from(rank as u32 + 1) * f64::from((index % (1 << 16)) as u32 + 1)
}

/// Runs this rank's side of one measurement, with blocks of `bytes`. Rank 0 gets the time per call.
pub(super) fn run(
    endpoint: &mut Endpoint,
    test: Test,
    bytes: usize,
    touch: Touch,
    time: Duration,
) -> Result<Option<Timing>> {
    let (rank, size, count) = (endpoint.rank(), endpoint.size(), bytes / 8);
    let (given_blocks, taken_blocks) = match test {
        Test::Barrier | Test::Agree | Test::Shrink => (0, 0),
        Test::Broadcast => (usize::from(rank == ROOT), usize::from(rank != ROOT)),
        Test::Allgather => (1, size),
        Test::Alltoall => (size, size),
        _ => (1, 1),
    };
    let input = (0..given_blocks * count).map(|index| given(rank, index)).collect();
    let output = vec![0.0; taken_blocks * count];
    let mut member = Member { endpoint, test, touch, rank, size, count, input, output, round: 0.0 };

    let mut timing = None;
    if rank == ROOT {
        timing = Some(sample_timed(time, &mut member)?);
        member.synchronize(0)?;
    } else {
        while let calls @ 1.. = member.synchronize(0)? {
            (0..calls).try_for_each(|_| member.once())?;
        }
    }
    member.check_all()?;
    Ok(timing)
}

impl Member<'_> {
    /// Gives every rank the number of `calls` that the root makes next; 0 is the end.
    fn synchronize(&mut self, calls: u64) -> Result<u64> {
        let mut calls = [calls];
        self.endpoint.broadcast(&Group::ALL, ROOT, &mut calls)?;
        self.endpoint.barrier(&Group::ALL)?;
        Ok(calls[0])
    }

    /// Checks the element `index` of the result's `block`, to which each giver has added `round`.
    #[inline(always)]
    fn check(&self, block: usize, index: usize, round: f64) -> Result<()> {
        let ranks = self.size as f64;
        let due = match self.test {
            Test::Allreduce => given(0, index) * (ranks * (ranks + 1.0) / 2.0) + ranks * round,
            Test::Alltoall => given(block, self.rank * self.count + index) + round,
            _ => given(block, index) + round,
        };
        let at = block * self.count + index;
        let found = self.output[at];
        ensure!(found == due, "wrong data at byte {}: {found} in place of {due}", 8 * at);
        Ok(())
    }

    fn agree(&mut self) -> Result<()> {
        let agreement = self.endpoint.agree(&Group::ALL, !(1 << (self.rank % 64)))?;
        let due = u64::MAX.checked_shl(self.size as u32).unwrap_or(0);
        ensure!(agreement.value == due && agreement.lost.is_empty(), "wrong result: {agreement:?}");
        Ok(())
    }

    fn shrink(&mut self) -> Result<()> {
        let group = self.endpoint.shrink(&Group::ALL)?;
        ensure!(self.endpoint.members(&group)?.len() == self.size, "a rank is lost");
        Ok(())
    }

    fn check_all(&self) -> Result<()> {
        (0..self.output.len()).try_for_each(|at| {
            let (block, index) = (at / self.count, at % self.count);
            let stamped = self.touch.includes(8 * index, 8 * self.count);
            self.check(block, index, if stamped { self.round } else { 0.0 })
        })
    }
}

impl Timed for Member<'_> {
    fn announce(&mut self, calls: u64) -> Result<()> {
        self.synchronize(calls).map(drop)
    }

    #[inline(always)]
    fn once(&mut self) -> Result<()> {
        match self.test {
            Test::Barrier => return Ok(self.endpoint.barrier(&Group::ALL)?),
            Test::Agree => return self.agree(),
            Test::Shrink => return self.shrink(),
            _ => {}
        }
        self.round += 1.0;
        let Self { rank, count, round, touch, .. } = *self;
        let (all, input, output) = (&Group::ALL, &mut self.input[..], &mut self.output[..]);
        for start in (0..input.len()).step_by(count) {
            touch.try_each(8 * start..8 * (start + count), |at| {
                input[at / 8] = given(rank, at / 8) + round;
                Ok(())
            })?;
        }
        match self.test {
            Test::Allreduce => self.endpoint.allreduce_into(all, input, output, Reduction::Sum),
            Test::Allgather => self.endpoint.allgather_into(all, input, output),
            Test::Alltoall => self.endpoint.alltoall(all, input, output),
            _ => self.endpoint.broadcast(all, ROOT, if rank == ROOT { input } else { output }),
        }?;
        (0..self.output.len() / count).try_for_each(|block| {
            touch.try_each(0..8 * count, |at| self.check(block, at / 8, round))
        })
    }
}
