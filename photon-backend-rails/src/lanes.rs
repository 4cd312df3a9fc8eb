//! What a port knows of one peer's rails.

use std::time::{Duration, Instant};

use photon_core::Error;
use photon_core::backend::RemotePlace;
use photon_sys::clock::Moment;

use crate::{MAX_RAILS, address};

/// After how long a rail that lacked a descriptor is called again.
pub const REST: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum State {
    /// A further rail is connected when the first stripe could take it.
    #[default]
    Untouched,
    Declined(Instant),
    Called,
    /// It has taken a stripe.
    Used,
    Closed,
}

/// One rail to one peer.
#[derive(Clone, Copy, Default)]
pub struct Lane {
    pub state: State,
    /// The bytes of its open stripes.
    pub load: usize,
    /// Since when none of those has ended, as far as anybody has looked.
    pub stalled: Option<Moment>,
    /// The peer's table.
    pub table: RemotePlace,
}

#[derive(Default)]
pub struct Lanes {
    pub by_rail: [Lane; MAX_RAILS],
    /// How many rails the peer has, or 0 until its address has been read.
    pub rails: usize,
    /// Whether a slot of its table is being read.
    pub is_asked: bool,
    /// Why it was reported lost.
    pub loss: Option<Error>,
}

impl Lanes {
    pub fn learn(&mut self, address: &[u8]) {
        for (lane, part) in self.by_rail.iter_mut().zip(address::parts(address)) {
            lane.table = part.table;
            self.rails += 1;
        }
    }

    pub fn is_busy(&self) -> bool {
        self.by_rail.iter().any(|lane| lane.load > 0)
    }

    /// The first `rails`, from the one with the least load on.
    pub fn by_load(&self, rails: usize) -> impl Iterator<Item = usize> + use<> {
        let mut order: [usize; MAX_RAILS] = std::array::from_fn(|rail| rail);
        order[..rails].sort_unstable_by_key(|&rail| (self.by_rail[rail].load, rail));
        order.into_iter().take(rails)
    }
}
