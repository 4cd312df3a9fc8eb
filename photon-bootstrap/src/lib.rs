//! Rank, size and allgather from PMI, PMIx, MPI or the caller's own functions.
//!
//! This crate is internal: its interface changes without notice. Programs use `photon-rdma`.

mod ancestry;
mod collective;
mod functions;
mod launcher;
mod nesting;
mod place;
mod pmi;
mod pmix;
mod session;
mod tree;
mod wait;

use std::time::Duration;

use photon_core::{Error, MAX_RANKS, Result, error};

#[cfg(feature = "mpi")]
pub use collective::linked::{from_mpi, from_mpi_raw, mpi_members};
pub use functions::from_functions;
use launcher::Launcher;
#[cfg(feature = "mpi")]
pub use mpi;
use nesting::Nesting;
use place::Place;
pub use tree::Bounds;

#[doc(hidden)]
pub use pmi::{exchange_once, line};

/// A job's membership, and a slow exchange among all its ranks.
///
/// It is used only on the thread that calls init or an exchange, and never by finalize.
/// Dropping it must not wait for other ranks.
pub trait Bootstrap: Send {
    /// Where rank and size came from, for logs and `photon info`: `"pmi"`, `"mpi"` and so on.
    fn name(&self) -> &'static str;

    /// This process's rank, below [`size`](Self::size).
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Gives every rank's bytes to every rank, in rank order. Lengths may differ, and may be 0.
    fn allgather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Says where it may listen for other hosts' ranks, before the first allgather.
    fn confine(&mut self, _bounds: Bounds) {}

    /// Whether an MPI that starts later would take over its line to the launcher.
    fn shares_line(&self) -> bool {
        false
    }

    /// Whether this rank can [`publish`](Self::publish). The first allgather may end that, and then
    /// does so on every rank.
    fn can_publish(&self) -> bool {
        false
    }

    /// Leaves every rank's bytes with the launcher, to be fetched when they are needed. It is a barrier.
    fn publish(&mut self, _mine: &[u8]) -> Result<Fetch> {
        Err(error!(Bootstrap, "the bootstrap \"{}\" keeps nothing for later", self.name()))
    }
}

/// Gets the bytes that a rank has published, on any thread and within half the timeout. That rank may have ended.
pub type Fetch = Box<dyn Fn(usize) -> Result<Vec<u8>> + Send + Sync>;

/// The most bytes that one rank may give to an allgather.
#[doc(hidden)]
pub const MAX_BLOCK: usize = 16 << 20;
/// What a job adds to each of its blocks but the first.
const MARK_BYTES: usize = 8;
/// The longest block with its mark, or with the contact for the tree.
const MAX_ENTRY: usize = MAX_BLOCK + 256;

/// Joins the job that a launcher started; without a launcher the job has one rank.
///
/// If the program has initialised MPI, the link to the launcher is MPI's, so the ranks talk
/// through a duplicate of `MPI_COMM_WORLD` instead. `timeout` bounds each wait for other ranks.
pub fn from_launcher(timeout: Duration) -> Result<Box<dyn Bootstrap>> {
    let nesting = Nesting::find();
    let launcher = Launcher::detect(&nesting);
    let place = || place::check_parents(&nesting).and_then(|()| Place::take(&launcher));
    let through_mpi = match launcher {
        Launcher::Absent => None,
        _ => place::check_fork().map(|()| collective::loaded::join_world(timeout))?,
    };
    let bootstrap = through_mpi.unwrap_or_else(|| match &launcher {
        Launcher::Absent => Ok(Box::new(Alone)),
        Launcher::Pmi => session::join::<pmi::Client>(place()?, timeout),
        Launcher::Pmix => session::join::<pmix::Client>(place()?, timeout),
        Launcher::Mute(claim) => place().and(Err(claim.unreachable())),
    })?;
    ancestry::mark_as_rank();
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    tracing::debug!(bootstrap = bootstrap.name(), rank, size, "joined the job");
    Ok(bootstrap)
}

/// Whether a launcher started this process as a rank, which a rank's helper is not.
pub fn launcher_present() -> bool {
    launcher_rank().is_some()
}

/// The rank that a launcher's variables give this process, for when it cannot join the job.
pub fn launcher_rank() -> Option<usize> {
    let nesting = Nesting::find();
    let names: &[&str] = match Launcher::detect(&nesting) {
        Launcher::Absent => return None,
        Launcher::Pmi => &["PMI_RANK"],
        Launcher::Pmix => &["PMIX_RANK"],
        Launcher::Mute(_) => &[
            "PMI_ID",
            "PMI_RANK",
            "OMPI_COMM_WORLD_RANK",
            "FLUX_TASK_RANK",
            "PALS_RANKID",
            "SLURM_PROCID",
        ],
    };
    let is_helper = place::check_parents(&nesting).is_err();
    let rank = names.iter().find_map(|name| nesting.variable(name)?.parse().ok());
    (!is_helper).then_some(rank.unwrap_or(0))
}

/// The size of the job that the nearest launcher states in its variables, if it does.
pub fn launcher_size() -> Option<usize> {
    let nesting = Nesting::find();
    let names: &[&str] = match Launcher::detect(&nesting) {
        Launcher::Absent => return Some(1),
        Launcher::Pmi => &["PMI_SIZE"],
        _ => &["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "FLUX_JOB_SIZE", "SLURM_STEP_NUM_TASKS"],
    };
    names.iter().find_map(|name| nesting.variable(name)?.parse().ok())
}

/// A job of one rank.
struct Alone;

impl Bootstrap for Alone {
    fn name(&self) -> &'static str {
        "none"
    }

    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn allgather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![mine.to_vec()])
    }
}

/// The same on every host and in every build.
fn digest(bytes: &[u8]) -> [u8; MARK_BYTES] {
    let mix = |sum: u64, &byte: &u8| sum.wrapping_mul(0x100_0000_01b3).wrapping_add(byte.into());
    bytes.iter().fold(1, mix).to_le_bytes()
}

fn check_place(rank: usize, size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(error!(InvalidArgument, "a job has 1 to {MAX_RANKS} ranks, not {size}"));
    }
    if rank >= size {
        return Err(error!(InvalidArgument, "there is no rank {rank} in a job of {size} ranks"));
    }
    Ok(())
}

fn check_block(mine: &[u8]) -> Result<()> {
    match mine.len() {
        0..=MAX_BLOCK => Ok(()),
        len => Err(error!(
            InvalidArgument,
            "the bootstrap gathers at most {MAX_BLOCK} bytes from each rank, not {len}"
        )),
    }
}

/// The error for an exchange that `absent` did not join in time.
fn never_arrived(rank: usize, size: usize, absent: &str, timeout: Duration) -> Error {
    error!(
        Timeout,
        "rank {rank} of {size} timed out after {timeout:?}: {absent} never arrived. Every rank \
         must call init, and each exchange, in the same order; raise PHOTON_TIMEOUT if some are slow"
    )
}

/// The error for an exchange that `rank` can no longer join.
fn has_exited(rank: usize) -> Error {
    error!(
        PeerLost,
        "rank {rank} has exited, and never arrived at an init or exchange that needs every rank"
    )
    .with_peer(rank)
}

/// The error for an exchange after one that broke off, when the ranks are no longer in step.
fn out_of_step() -> Error {
    error!(Bootstrap, "an earlier exchange among the ranks failed, so no other can follow it")
}
