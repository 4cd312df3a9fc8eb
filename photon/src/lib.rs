//! One-sided messaging over shared memory and RDMA networks.
//!
//! The core of Photon is *put-with-completion*: write into a peer's memory, and both sides get an
//! id of the caller's choosing when that is done.
//!
//! ```
//! use photon::{Config, Event, Notify, Photon};
//!
//! let photon = Photon::init(Config::from_env()?)?; // rank and size come from the launcher
//! let mut endpoint = photon.endpoint(0)?;
//! let inbox = photon.alloc(4096)?; // zeroed, and exposed to peers
//! let inboxes = photon.exchange(&inbox)?; // every rank's inbox
//!
//! let next = (photon.rank() + 1) % photon.size();
//! endpoint.put_with_completion(next, b"hello", inboxes[next].at(0), Notify::remote(7))?;
//!
//! let Some(Event::Remote { id, len, .. }) = endpoint.wait(None)? else { panic!("no put came") };
//! assert_eq!((id, len), (7, 5));
//! assert_eq!(&inbox.load::<[u8; 5]>(0)?, b"hello");
//! photon.finalize()?;
//! # Ok::<(), photon::Error>(())
//! ```
//!
//! Start a program with `photon run -n 4 PROGRAM`, `mpirun` or `srun`. With no launcher it is a job
//! of one rank.
//!
//! - [`Photon`] is a process's part in a job, made from a [`Config`].
//! - A [`Region`] is memory that peers read and write. A [`Buffer`] is memory for this rank's side
//!   of a transfer.
//! - An [`Endpoint`] posts operations and probes for [`Event`]s on one thread. A
//!   [`SharedEndpoint`] does the same for many, and with the feature `tokio` an `AsyncEndpoint`
//!   for tasks. Code that serves both of the first two takes any [`Operations`].

// Some private items serve only the module `internal`.
#![cfg_attr(not(feature = "__internal"), allow(dead_code))]
// On docs.rs, this marks each item with the feature that it needs.
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "tokio")]
mod asynchronous;
mod backends;
mod backoff;
mod blocked;
mod bootstrap;
mod buffer;
mod cards;
mod collectives;
mod config;
mod datagrams;
mod endpoint;
mod endpoint_state;
mod handle;
mod handshake;
mod init;
#[cfg(feature = "__internal")]
#[doc(hidden)]
pub mod internal;
mod job;
mod local;
mod log;
mod mapped;
mod operations;
mod progress_thread;
mod proxy;
mod region;
mod status;
mod system;
mod timeline;
mod waiting;
mod watchdog;

#[cfg(feature = "tokio")]
pub use asynchronous::AsyncEndpoint;
pub use bootstrap::Bootstrap;
pub use buffer::Buffer;
pub use bytemuck::Pod;
pub use config::Config;
pub use endpoint::{Endpoint, Poster, SharedEndpoint};
pub use job::Photon;
pub use local::{Destination, Source, Stride};
pub use mapped::MappedRegion;
pub use operations::Operations;
/// Version 0.8 of the crate `mpi`, whose communicators [`Bootstrap::mpi`] takes.
#[cfg(feature = "mpi")]
pub use photon_bootstrap::mpi;
pub use photon_core::backend::{Attribute, DeviceEvent, DeviceEventKind};
pub use photon_core::collective::{Agreement, Group};
pub use photon_core::engine::Pattern;
pub use photon_core::number::{Combine, Located, Number, Reduction, Scalar};
pub use photon_core::shape::{Dimension, Part};
pub use photon_core::{
    AtomicOp, Counters, Error, ErrorKind, Event, Filter, MAX_SLICE, MulticastAddress, Notify,
    Payload, PeerState, RemoteAddress, RemoteRegion, Result, Route, Update, Word,
};
pub use region::Region;
