//! Photon's protocol, with no system call and no device.
//!
//! This crate is internal: its interface changes without notice. Programs use `photon-rdma`.
//!
//! An [`engine::Engine`] is one endpoint's state machine. It reaches the world through three
//! traits: [`backend::Port`] for a network, [`host::SharedPort`] for shared memory, and
//! [`host::Host`] for pages, time and fences.

// Under loom there is no engine, so much is unused.
#![cfg_attr(loom, allow(dead_code, unused_imports))]

mod address;
mod atomic;
pub mod backend;
pub mod collective;
mod copier;
mod counters;
pub mod coverage;
pub mod doorbell;
// Under loom only the ring and the doorbell are modelled.
#[cfg(not(loom))]
pub mod engine;
mod error;
mod event;
mod exclusion;
pub mod host;
pub mod layout;
pub mod make;
mod memcheck;
pub mod memory;
mod multicast;
mod notify;
pub mod number;
mod payload;
pub mod rcq;
pub mod regions;
pub mod ring;
pub mod shape;
pub mod spare;
mod spool;
pub mod sync;
pub mod wire;

pub use address::{RemoteAddress, RemoteRegion};
pub use atomic::{Amo, AtomicOp, Update, Word};
pub use counters::{Counters, PeerState, Route};
pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Filter};
pub use multicast::MulticastAddress;
pub use notify::Notify;
pub use payload::{Data, Payload};

/// The most ranks in a job: an RCQ code has 16 bits for the sender.
pub const MAX_RANKS: usize = 1 << 16;

/// The most regions that one rank exposes at a time.
pub const MAX_REGIONS: usize = (1 << 20) - 1;

/// The longest plain slice that a put copies when it is posted, on every backend.
pub const MAX_SLICE: usize = 4096;
