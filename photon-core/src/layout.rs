//! What is where in the memory that peers write.
//!
//! A *ring area* is all that one peer writes to one endpoint: a status block, the ledger, the
//! control ring and, between neighbours, the bounce buffer. An *arena* is a rank's shareable
//! memory: its region table, each endpoint's doorbell and ring areas, and then its regions. An
//! arena is sparse, so a ring area costs nothing until it is used, and neighbours need no wireup to
//! find theirs.

use crate::doorbell::Doorbell;
use crate::regions::TABLE_BYTES;
use crate::ring::{CELL, SPILL};

/// What arena offsets are multiples of: the largest page size in use.
pub const PAGE: usize = 64 << 10;

pub(crate) const STATUS_BYTES: usize = 512;
pub(crate) const CONTROL_BYTES: usize = 16 << 10;
pub(crate) const BOUNCE_BYTES: usize = 1024 << 10;

/// The sizes on which all ranks of a job agree.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The number of ranks.
    pub ranks: usize,
    /// The number of endpoints of each.
    pub endpoints: usize,
    /// The size of a ledger: a power of two, at least 8 KiB.
    pub ledger_bytes: usize,
}

impl Layout {
    /// The cells of a control ring.
    pub const CONTROL_CELLS: u64 = (CONTROL_BYTES / CELL) as u64;
    /// Where in a ring area the control ring starts.
    pub const CONTROL: usize = STATUS_BYTES;
    /// Where in a ring area the ledger starts.
    pub const LEDGER: usize = Self::CONTROL + CONTROL_BYTES + SPILL;

    pub(crate) fn ledger_cells(&self) -> u64 {
        (self.ledger_bytes / CELL) as u64
    }

    /// The size of a ring area without its bounce buffer.
    pub fn rings_bytes(&self) -> usize {
        Self::LEDGER + self.ledger_bytes + SPILL
    }

    pub(crate) fn bounce(&self) -> usize {
        self.rings_bytes().next_multiple_of(4096)
    }

    /// The size of a ring area between neighbours.
    pub fn ring_area_bytes(&self) -> usize {
        (self.bounce() + BOUNCE_BYTES).next_multiple_of(PAGE)
    }

    pub(crate) fn doorbell_bytes(&self) -> usize {
        (Doorbell::words(self.ranks) * 8).next_multiple_of(PAGE)
    }

    pub(crate) fn doorbell(&self, endpoint: usize) -> u64 {
        let each = self.doorbell_bytes() + self.ranks * self.ring_area_bytes();
        (TABLE_BYTES.next_multiple_of(PAGE) + endpoint * each) as u64
    }

    /// Where in an arena the ring area is that rank `writer` writes to `endpoint`.
    pub fn ring_area(&self, endpoint: usize, writer: usize) -> u64 {
        self.doorbell(endpoint) + (self.doorbell_bytes() + writer * self.ring_area_bytes()) as u64
    }

    /// Where in the arena regions start.
    pub fn regions(&self) -> u64 {
        self.doorbell(self.endpoints)
    }
}
