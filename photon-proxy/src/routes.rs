//! At which node of the network each rank is.

use std::time::Duration;

use photon_core::backend::{Capabilities, Directory, Immediate, RemotePlace};
use photon_core::{Result, error};
use serde::{Deserialize, Serialize};

use crate::messages::{Place, place};

/// A client's number at its relay. A rank with a device of its own has 0.
pub type Slot = u16;

/// What a rank of a job with a proxy tells all others.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// The rank that its node goes by.
    pub(crate) node: usize,
    /// Its slot there, if the node is a relay.
    pub(crate) slot: Option<Slot>,
    /// If it is that rank: for each port, the address and the place for notices.
    pub(crate) ports: Vec<(Vec<u8>, Place)>,
    /// Whether its device has immediates, and keeps writes in order.
    pub(crate) has_notices: bool,
}

impl Entry {
    pub(crate) fn allows_notices(can: &Capabilities) -> bool {
        can.ordered_writes && can.immediate != Immediate::None
    }
}

/// Every rank's [`Entry`].
pub struct Routes {
    pub(crate) entries: Vec<Entry>,
    /// Whether nodes can send each other notices. If not, the job does without immediates, since a relay
    /// could not tell which client each is for.
    pub(crate) has_notices: bool,
    /// How long a node may leave a notice unanswered.
    pub(crate) timeout: Duration,
}

impl Routes {
    /// Checks the entries of a job whose ranks have so many `endpoints`.
    pub fn new(entries: Vec<Entry>, endpoints: usize, timeout: Duration) -> Result<Self> {
        let has_ports =
            |it: &Entry| entries.get(it.node).is_some_and(|it| it.ports.len() == endpoints);
        if let Some(rank) = entries.iter().position(|entry| !has_ports(entry)) {
            return Err(error!(Bootstrap, "rank {rank} sent no network address").with_peer(rank));
        }
        Ok(Self { has_notices: entries.iter().all(|entry| entry.has_notices), entries, timeout })
    }

    pub(crate) fn node(&self, rank: usize) -> usize {
        self.entries[rank].node
    }

    /// The slot of a rank that is behind a proxy.
    pub(crate) fn slot(&self, rank: usize) -> Option<Slot> {
        self.entries.get(rank)?.slot
    }

    pub(crate) fn sink(&self, node: usize, port: usize) -> RemotePlace {
        place(self.entries[node].ports[port].1)
    }

    /// What the real ports with this index are started with.
    pub(crate) fn directory(&self, port: usize) -> Directory {
        self.entries.iter().map(|it| self.entries[it.node].ports[port].0[..].into()).collect()
    }
}
