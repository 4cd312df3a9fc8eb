//! A Jacobi solver that outlives its ranks. Each has a band of the unknowns, and keeps a checkpoint of it in its
//! own memory and in the next rank's. After a death the survivors share the unknowns anew, and go on from there.
//!
//!     photon run --keep-going -n 4 target/release/restart [RANK@STEP...]
//!
//! Each argument has a rank kill itself at a step.

use std::ops::Range;

use photon::{Config, Endpoint, Group, Photon, Region, RemoteRegion, Result};
use rustix::process::{Signal, getpid, kill_process};

const UNKNOWNS: usize = 1000;
const STEPS: usize = 400;
const STEPS_PER_CHECKPOINT: usize = 50;

/// A rank, and its region.
type Holder = (usize, RemoteRegion);

/// Where the unknowns are as of some step. Those that it does not list are 0.
#[derive(Default)]
struct Checkpoint {
    step: usize,
    /// Each band, with the two that hold it.
    bands: Vec<(Range<usize>, [Holder; 2])>,
}

/// Where a region has an unknown. It has room for two checkpoints, so that one is whole at all times.
fn offset(step: usize, unknown: usize) -> usize {
    (step / STEPS_PER_CHECKPOINT % 2 * UNKNOWNS + unknown) * size_of::<f64>()
}

/// One step for the unknowns from `first` on, which lie between these two values.
fn relax(x: &[f64], first: usize, [before, after]: [f64; 2]) -> Vec<f64> {
    let padded = [&[before], x, &[after]].concat();
    let next = |(near, at): (&[f64], usize)| ((at % 17) as f64 + near[0] + near[2]) / 2.1;
    padded.windows(3).zip(first..).map(next).collect()
}

struct Solver {
    endpoint: Endpoint,
    store: Region,
    group: Group,
    /// The step at which this rank is killed.
    last_step: Option<usize>,
}

impl Solver {
    /// Fetches some of the unknowns from those of their holders that are left.
    fn restore(&mut self, from: &Checkpoint, wanted: Range<usize>) -> Result<Vec<f64>> {
        let (members, mut x) = (self.endpoint.members(&self.group)?, vec![0.0; wanted.len()]);
        for (band, holders) in &from.bands {
            let (start, end) = (band.start.max(wanted.start), band.end.min(wanted.end));
            if start < end {
                let holder = holders.iter().find(|(rank, _)| members.contains(rank));
                let (rank, region) = holder.expect("both copies of a band are lost");
                let part = &mut x[start - wanted.start..end - wanted.start];
                self.endpoint.get(*rank, part, region.at(offset(from.step, start)))?;
            }
        }
        Ok(x)
    }

    /// Works from one checkpoint to the next.
    fn advance(&mut self, from: &Checkpoint) -> Result<Checkpoint> {
        let members = self.endpoint.members(&self.group)?;
        let regions = self.endpoint.allgather(&self.group, &[self.store.remote()])?;
        let (count, own) =
            (members.len(), members.partition_point(|&it| it < self.endpoint.rank()));
        let holder = |place: usize| (members[place % count], regions[place % count]);
        let band = |place| place * UNKNOWNS / count..(place + 1) * UNKNOWNS / count;
        let bands = (0..count).map(|place| (band(place), [place, place + 1].map(holder))).collect();
        let next = Checkpoint { step: from.step + STEPS_PER_CHECKPOINT, bands };

        let (first, mut x) = (band(own).start, self.restore(from, band(own))?);
        for step in from.step..next.step {
            if self.last_step == Some(step) {
                kill_process(getpid(), Signal::KILL).expect("a process may kill itself");
            }
            let edges = self.endpoint.allgather(&self.group, &[[x[0], x[x.len() - 1]]])?;
            let before = own.checked_sub(1).map_or(0.0, |place| edges[place][1]);
            x = relax(&x, first, [before, edges.get(own + 1).map_or(0.0, |edge| edge[0])]);
        }
        for (rank, region) in next.bands[own].1 {
            self.endpoint.put(rank, &x[..], region.at(offset(next.step, first)))?;
            self.endpoint.flush(rank)?;
        }
        Ok(next)
    }

    /// Repeats `work` among the survivors, until it has gone well on all of them.
    fn persist<T>(&mut self, mut work: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        loop {
            let outcome = work(self);
            if outcome.is_err() {
                // The others may be waiting for this rank in a collective.
                self.endpoint.revoke(&self.group)?;
            }
            let agreement = self.endpoint.agree(&self.group, outcome.is_ok().into())?;
            // Without a death, another try would fail in the same way.
            if agreement.lost.is_empty() {
                assert!(outcome.is_err() || agreement.value == 1, "another rank has failed");
                return outcome;
            }
            self.group = self.endpoint.shrink(&self.group)?;
        }
    }
}

fn main() -> Result<()> {
    let photon = Photon::init(Config::from_env()?)?;
    let parse = |word: String| {
        let numbers =
            word.split_once('@').and_then(|(rank, step)| rank.parse().ok().zip(step.parse().ok()));
        numbers.expect("usage: restart [RANK@STEP...]")
    };
    let death = std::env::args()
        .skip(1)
        .map(parse)
        .find(|&(rank, _): &(usize, usize)| rank == photon.rank());
    let mut solver = Solver {
        endpoint: photon.endpoint(0)?,
        store: photon.alloc(2 * UNKNOWNS * size_of::<f64>())?,
        group: Group::ALL,
        last_step: death.map(|(_, step)| step),
    };

    let mut checkpoint = Checkpoint::default();
    while checkpoint.step < STEPS {
        checkpoint = solver.persist(|solver| solver.advance(&checkpoint))?;
    }
    let x = solver.persist(|solver| solver.restore(&checkpoint, 0..UNKNOWNS))?;

    let alone = (0..STEPS).fold(vec![0.0; UNKNOWNS], |x, _| relax(&x, 0, [0.0; 2]));
    assert!(x == alone, "the survivors' answer is wrong");
    let survivors = solver.endpoint.members(&solver.group)?;
    if photon.rank() == survivors[0] {
        println!(
            "the ranks {survivors:?} have the answer that one gets alone, on {}",
            photon.backend()
        );
    }
    photon.finalize()
}
