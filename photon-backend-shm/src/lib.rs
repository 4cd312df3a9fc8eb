//! Shared memory between the ranks of one host.
//!
//! This crate is internal: its interface changes without notice. Programs use `photon-rdma`.
//!
//! Each rank's [`Arena`] is one unnamed file (`memfd`), which it hands to a neighbour over a Unix
//! socket in the abstract namespace. So nothing has a name in any file system, nothing is left
//! behind, and the size of `/dev/shm` does not matter. The socket stays open: its end is the
//! neighbour's end.

mod arena;
mod datagrams;
mod fork;
pub mod inquiry;
mod pages;
mod port;
mod process;
mod socket;

pub use arena::Arena;
pub use pages::{Mapping, check_size};
pub use port::{ShmPort, Sockets};
#[doc(hidden)]
pub use socket::parse as parse_message;
pub use socket::{Name, Scout, Socket};
