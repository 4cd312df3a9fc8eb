//! The ranks of a check, and how they agree without the fabric that is under test.
//!
//! Every check has a job of its own, so that a fault in one does not spoil the next. All the jobs
//! share the launcher's bootstrap, which also carries each verdict.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use photon::{Config, Photon, Region, RemoteRegion};
use photon_bootstrap::Bootstrap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::failure::{Cause, Failure, Operation, Result};
use super::link::Link;

/// Starts a job as `Photon::init_with` does. Tests put a faulty network here.
pub(super) type Start = Box<dyn Fn(Config, photon::Bootstrap) -> photon::Result<Photon> + Sync>;

/// What the user chose.
#[derive(Clone, Copy, Serialize, serde::Deserialize)]
pub(super) struct Plan {
    pub(super) seed: u64,
    pub(super) max_size: usize,
    pub(super) time: Duration,
    /// How long a rank waits for an event.
    pub(super) patience: Duration,
}

impl Plan {
    /// The largest transfer of a check that keeps many copies of it.
    pub(super) fn modest_size(&self) -> usize {
        self.max_size.min(16 << 20)
    }
}

pub(super) struct World {
    pub(super) rank: usize,
    pub(super) size: usize,
    /// Rank 0's.
    pub(super) plan: Plan,
    /// Each rank's host name.
    pub(super) hosts: Vec<String>,
    config: Config,
    start: Start,
    bootstrap: Lent,
}

/// A rank's place in a ring, in which each rank is the initiator for one and the target of another.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    pub(super) previous: usize,
    pub(super) rank: usize,
    pub(super) next: usize,
}

impl Ring {
    pub(super) fn new(&World { rank, size, .. }: &World, distance: usize) -> Self {
        Self { previous: (rank + size - distance) % size, rank, next: (rank + distance) % size }
    }

    /// This rank's operation on the next one, and the previous one's on this rank.
    pub(super) fn operations(self, name: &'static str, len: usize) -> (Operation, Operation) {
        let between = |initiator, target| Operation { initiator, target, name, len };
        (between(self.rank, self.next), between(self.previous, self.rank))
    }
}

/// The bootstrap, for one job after another.
#[derive(Clone)]
struct Lent(Arc<Mutex<Box<dyn Bootstrap>>>);

impl Lent {
    fn lock(&self) -> MutexGuard<'_, Box<dyn Bootstrap>> {
        photon_sys::lock(&self.0)
    }
}

impl Bootstrap for Lent {
    fn name(&self) -> &'static str {
        self.lock().name()
    }

    fn rank(&self) -> usize {
        self.lock().rank()
    }

    fn size(&self) -> usize {
        self.lock().size()
    }

    fn allgather(&mut self, mine: &[u8]) -> photon::Result<Vec<Vec<u8>>> {
        self.lock().allgather(mine)
    }
}

impl World {
    pub(super) fn join(
        bootstrap: Box<dyn Bootstrap>,
        host: String,
        plan: Plan,
        config: Config,
        start: Start,
    ) -> Result<Self> {
        let (rank, size) = (bootstrap.rank(), bootstrap.size());
        let bootstrap = Lent(Arc::new(Mutex::new(bootstrap)));
        let mut world = Self { rank, size, plan, hosts: Vec::new(), config, start, bootstrap };
        world.plan = world.agree(Ok(plan))?[0];
        world.hosts = world.agree(Ok(host))?;
        Ok(world)
    }

    /// Gives every rank all ranks' values, or else the failure that is nearest to the fault.
    ///
    /// A rank that has failed may make this call in place of any that the others make.
    pub(super) fn agree<T: Serialize + DeserializeOwned>(&self, mine: Result<T>) -> Result<Vec<T>> {
        if let Err(failure @ Failure { agreed: true, .. }) = mine {
            return Err(failure);
        }
        let exchange = || -> anyhow::Result<Result<Vec<T>>> {
            let blocks = self.bootstrap.lock().allgather(&serde_json::to_vec(&mine)?)?;
            let mut values = Vec::new();
            let mut failures = Vec::new();
            for block in blocks {
                match serde_json::from_slice::<Result<serde_json::Value>>(&block)? {
                    Ok(value) => values.push(value),
                    Err(failure) => failures.push(failure),
                }
            }
            Ok(match failures.into_iter().min_by_key(|failure| failure.cause) {
                Some(failure) => Err(failure),
                None => Ok(serde_json::from_value(values.into())?),
            })
        };
        // Where the exchange itself fails, what this rank has seen may be the only clue.
        let broken = |error| match &mine {
            Ok(_) => Failure::new(Cause::Bootstrap, error),
            Err(own) => Failure::new(Cause::Bootstrap, format_args!("{own}; then {error}")),
        };
        let verdict = exchange().unwrap_or_else(|error| Err(broken(error)));
        verdict.map_err(|failure| Failure { agreed: true, ..failure })
    }

    /// Waits for all ranks.
    pub(super) fn meet(&self) -> Result<()> {
        self.agree(Ok(())).map(drop)
    }

    /// Starts a job whose ranks have so many `endpoints`.
    pub(super) fn start(&self, endpoints: usize) -> Result<Photon> {
        // Init has exchanges of its own, for which a failed rank's verdict must not be mistaken.
        self.meet()?;
        let lent = self.bootstrap.clone();
        let bootstrap = photon::internal::bootstrap_from(|_| Ok(Box::new(lent)));
        let photon = (self.start)(self.config.clone().endpoints(endpoints), bootstrap);
        self.agree(photon.as_ref().map(drop).map_err(|error| error.clone().into()))?;
        Ok(photon?)
    }

    /// Has two `ranks` run `work` in a job of their own, and gives them its result. Every rank calls it.
    pub(super) fn in_pair<T>(
        &self,
        ranks: [usize; 2],
        work: impl FnOnce(Photon) -> Result<T>,
    ) -> Result<Option<T>> {
        // The launcher knows only the whole job. So the others join each exchange of the two, with nothing.
        let lent = self.bootstrap.clone();
        let allgather = move |mine: &[u8], all: &mut [u8]| {
            let blocks = lent.lock().allgather(&[&[1], mine].concat())?;
            let both = ranks.map(|rank| blocks[rank].get(1..).unwrap_or_default()).concat();
            if ranks.iter().any(|&rank| blocks[rank].is_empty()) || both.len() != all.len() {
                return Err(photon::Error::new(
                    photon::ErrorKind::Bootstrap,
                    "the other rank has given up",
                ));
            }
            all.copy_from_slice(&both);
            Ok(())
        };
        let outcome = ranks.iter().position(|&rank| rank == self.rank).map(|rank| {
            let bootstrap = photon::Bootstrap::custom(rank, 2, allgather);
            // The benchmarks of datagrams have an endpoint of their own.
            work((self.start)(self.config.clone().endpoints(2), bootstrap)?)
        });
        let outcome = outcome.transpose();
        while self.bootstrap.lock().allgather(&[]).is_ok_and(|all| !all.concat().is_empty()) {}
        self.agree(outcome.as_ref().map(drop).map_err(Failure::clone))?;
        outcome
    }

    /// What the ranks speak with their launcher.
    pub(super) fn protocol(&self) -> &'static str {
        self.bootstrap.name()
    }

    /// One for each endpoint of the job.
    pub(super) fn links(&self, photon: &Photon) -> Result<Vec<Link>> {
        (0..photon.endpoints()).map(|index| self.link(photon, index)).collect()
    }

    pub(super) fn link(&self, photon: &Photon, index: usize) -> Result<Link> {
        Ok(Link::new(photon.endpoint(index)?, self.plan.patience))
    }

    /// Every rank's region.
    pub(super) fn exchange(&self, region: &Region) -> Result<Vec<RemoteRegion>> {
        let all = self.agree(Ok(region.remote().to_bytes()))?;
        Ok(all.into_iter().map(RemoteRegion::from_bytes).collect())
    }

    /// Ends a job in which every rank has taken all the events that were due.
    pub(super) fn finish(&self, photon: &Photon, links: &mut [Link]) -> Result<()> {
        self.agree(links.iter_mut().try_for_each(Link::expect_nothing))?;
        self.agree(photon.finalize().map_err(Failure::from)).map(drop)
    }

    /// Up to `most` other ranks, near and far. Each has `rank` among its own.
    pub(super) fn partners(&self, rank: usize, most: usize) -> Vec<usize> {
        partners(rank, self.size, most)
    }

    /// The ring of neighbours, and that of ranks half the job apart. Whether a launcher places ranks
    /// in blocks or in turns, one then mostly stays on a host and one leaves it.
    pub(super) fn rings(&self) -> impl Iterator<Item = Ring> {
        BTreeSet::from([1, self.size / 2]).into_iter().map(|distance| Ring::new(self, distance))
    }

    /// Numbers that depend on the seed and on `purpose` alone, and so are the same on every rank.
    pub(super) fn random<const N: usize>(&self, purpose: [usize; N]) -> fastrand::Rng {
        let mix = |state: u64, word| fastrand::Rng::with_seed(state ^ word as u64).u64(..);
        fastrand::Rng::with_seed(purpose.into_iter().fold(mix(self.plan.seed, N), mix))
    }
}

fn partners(rank: usize, size: usize, most: usize) -> Vec<usize> {
    let count = (most / 2).min(size / 2);
    let distances = (0..count).map(|step| 1 + step * (size / 2 - 1) / (count - 1).max(1));
    let both_ways = distances.flat_map(|far| [(rank + far) % size, (rank + size - far) % size]);
    BTreeSet::from_iter(both_ways).into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::partners;

    #[test]
    fn partners_are_mutual_and_are_all_the_others_in_a_small_job() {
        for (size, rank) in (2..40).flat_map(|size| (0..size).map(move |rank| (size, rank))) {
            let mine = partners(rank, size, 8);
            assert!(mine.iter().all(|&peer| partners(peer, size, 8).contains(&rank)));
            assert!(!mine.contains(&rank) && mine.len() >= (size - 1).min(7) && mine.len() <= 8);
        }
    }
}
