//! One endpoint's state machine.
//!
//! An [`Engine`] is driven through `&mut self`, by the program or, while that is away, by the progress
//! thread. It has three entries: [`post()`], [`Engine::probe`] and [`Engine::test`].
//!
//! The modules stand in layers, from the lowest up, and each imports only those before it. A test
//! holds them to that.

// What is fixed.
mod env;
mod errors;

// What all peers share.
mod completions;
mod rkeys;
mod scheduler;

mod arrivals;
mod idle;
mod mail;
mod readers;
mod receives;
mod transport;

mod context;
mod inflight;

// One peer: what its protocols share, the protocols, and its queues.
mod channel;

mod proto;

mod peer;

// The records that come for all of the above, groups of peers, and datagrams.
mod control;

mod collectives;
mod datagrams;

// The engine itself.
mod parts;

mod lifecycle;

mod progress;

mod post;
mod probe;

mod inquiry;
mod sleep;

pub use self::completions::{Output, Peeked, Request};
pub use self::context::Allowance;
pub use self::env::{Env, Limits};
pub use self::idle::IdleSnapshot;
pub use self::parts::{Engine, Mapping, PostedQueue, Setup};
pub use self::peer::Open;
pub use self::post::{Lock, Mode, Post, Section, Status, What, post};
pub use self::progress::Agenda;
pub use self::receives::Pattern;
pub use self::transport::{NetworkSetup, Terms};
