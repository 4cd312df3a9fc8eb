//! `libphoton`: the C interface. The headers in `include/` say what each call does.
//!
//! It is a layer over the Rust API. All that it needs beyond that is in `photon::internal::c`.
//!
//! Every pointer that C passes is null or valid as its header says. The types of [`abi`] that wrap
//! one can be made only by a C caller, so their methods are safe.

mod abi;
mod atomics;
mod collective_call;
mod collectives;
mod config;
mod contents;
mod context;
mod datagrams;
mod deferred;
mod endpoint;
mod errors;
mod events;
mod groups;
mod heap;
mod ids;
mod index;
mod inquiry;
mod library;
mod memory;
mod messages;
mod notes;
mod origin;
mod parts;
mod pgas;
mod probe;
mod queue;
mod recovery;
mod registry;
mod rendezvous;
mod requests;
mod transfer;
mod unsupported;
