//! Shared memory and the network. Only this module knows which of them carries a peer's traffic: the
//! others ask a [`Link`] what it can do.

mod board;
mod bounce;
mod link;
mod net;
mod pool;
mod ports;
mod rings;
mod shm;

pub use self::board::Job;
pub use self::link::{Link, SEGMENT, piece};
pub use self::net::{Net, NetworkSetup, News, SLOT_BYTES, Staged, Terms, WriteKind, token};
pub use self::pool::Lease;
pub use self::ports::Transport;
