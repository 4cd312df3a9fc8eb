//! A network device that ranks use through another process.
//!
//! This crate is internal: its interface changes without notice. Programs use `photon-rdma`.
//!
//! A [`Client`] keeps its rings and windows in memory that it shares with a [`Server`]. There a
//! *relay* registers them with the real device, and posts the client's writes. So peers write
//! straight into a client's rings, and the relay copies nothing. The program's own memory stays
//! unknown to the device: the core reaches it by software RMA.
//!
//! On the network a relay is one *node*, which goes by the rank of its first client. Every other
//! node is a rank with a [`Device`] of its own.

mod client;
mod device;
mod direct;
mod door;
mod election;
mod hosting;
mod messages;
mod pipe;
mod relay;
mod routes;
mod server;
mod trunk;

pub use client::{Client, describe, route};
pub use device::Device;
pub use door::{Address, Door};
pub use election::{Reach, Stack, Standing, elect};
pub use hosting::Hosting;
pub use messages::{Choice, Description};
pub use routes::{Entry, Routes};
pub use server::{Network, Server};
