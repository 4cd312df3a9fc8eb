//! What is fixed at init.

use std::sync::Arc;
use std::time::Duration;

use crate::host::Host;
use crate::layout::Layout;
use crate::memory::Registrar;
use crate::sync::LightFence;
use crate::{Result, error};

/// The limits that a program can choose.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many operations to one peer may be open or await a local probe.
    pub queue_depth: usize,
    /// The longest byte-string id.
    pub max_id: usize,
    /// The longest message.
    pub max_message: usize,
    /// How long a peer on a network may stay silent.
    pub timeout: Duration,
}

/// An endpoint's place in its job and its process.
#[derive(Clone)]
pub struct Env {
    /// This process's rank.
    pub rank: usize,
    /// The endpoint's index.
    pub index: usize,
    /// The job's sizes.
    pub layout: Layout,
    /// By rank, the first rank that shares memory with it. It is empty if none do.
    pub hosts: Arc<[u32]>,
    /// The program's limits.
    pub limits: Limits,
    /// The fence on which the job agrees.
    pub fence: LightFence,
    /// The operating system.
    pub host: Arc<dyn Host>,
    /// What memory is registered with.
    pub registrar: Registrar,
}

impl Env {
    #[inline]
    pub(super) fn check_rank(&self, rank: usize) -> Result<()> {
        if rank < self.layout.ranks {
            return Ok(());
        }
        // A negative rank from C reads better as what it was.
        let (rank, last) = (rank as isize, self.layout.ranks - 1);
        Err(error!(InvalidArgument, "there is no rank {rank}: the job's ranks are 0 to {last}"))
    }
}
