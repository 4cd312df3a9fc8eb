//! Photon's protocol, with no system call and no device.
//!
//! This crate is internal: its interface changes without notice. Programs use `photon-rdma`.

pub mod backend;
pub mod bootstrap;
mod error;
pub mod send_queue;
pub mod settings;

pub use error::{Error, ErrorKind, Result};

/// The most ranks in a job: an RCQ code has 16 bits for the sender.
pub const MAX_RANKS: usize = 1 << 16;
