//! Rank, size and allgather from PMI, PMIx, MPI or the caller's own functions.
//!
//! This crate is internal: its interface changes without notice. Programs use `photon-rdma`.

mod collective;
mod functions;
mod launcher;
mod pmi;
mod pmix;
mod session;

use std::time::Duration;

use photon_core::{Error, MAX_RANKS, Result, error};

#[cfg(feature = "mpi")]
pub use collective::linked::{from_mpi, from_mpi_raw};
pub use functions::from_functions;
use launcher::Launcher;
#[cfg(feature = "mpi")]
pub use mpi;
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
}

/// The most bytes that one rank may give to an allgather.
#[doc(hidden)]
pub const MAX_BLOCK: usize = 16 << 20;
/// What a block grows by on its way through the launcher.
const MARK_BYTES: usize = 8;

/// Joins the job that a launcher started; without a launcher the job has one rank.
///
/// If the program has initialised MPI, the link to the launcher is MPI's, so the ranks talk
/// through a duplicate of `MPI_COMM_WORLD` instead. `timeout` bounds each wait for other ranks.
pub fn from_launcher(timeout: Duration) -> Result<Box<dyn Bootstrap>> {
    let through_mpi = || collective::loaded::join_world(timeout);
    let bootstrap = match Launcher::detect() {
        Launcher::Absent => Box::new(Alone),
        Launcher::Pmi => through_mpi().unwrap_or_else(|| session::join::<pmi::Client>(timeout))?,
        Launcher::Pmix => {
            through_mpi().unwrap_or_else(|| session::join::<pmix::Client>(timeout))?
        }
        Launcher::Mute(claim) => through_mpi().unwrap_or_else(|| Err(claim.unreachable()))?,
    };
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    tracing::debug!(bootstrap = bootstrap.name(), rank, size, "joined the job");
    Ok(bootstrap)
}

/// Whether a launcher started this process as a rank.
pub fn launcher_present() -> bool {
    !matches!(Launcher::detect(), Launcher::Absent)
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

/// The error for an exchange after one that broke off, when the ranks are no longer in step.
fn out_of_step() -> Error {
    error!(Bootstrap, "an earlier exchange among the ranks failed, so no other can follow it")
}
