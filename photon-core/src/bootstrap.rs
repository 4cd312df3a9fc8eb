//! How the ranks of a job find each other.

use crate::Result;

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
