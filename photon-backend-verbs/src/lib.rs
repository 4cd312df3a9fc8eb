//! InfiniBand and RoCE, through libibverbs.
//!
//! This crate is internal: its interface changes without notice. Programs use `photon-rdma`.
//! Without the feature `verbs` it needs no C package, and only says how to get the backend.

// The parts that need no device are always compiled, so that their tests always run.
#![cfg_attr(not(feature = "verbs"), allow(dead_code))]

mod choice;
mod handshake;
mod names;
mod options;
mod partition;

#[cfg(feature = "verbs")]
mod backend;
#[cfg(feature = "verbs")]
mod counters;
#[cfg(feature = "verbs")]
mod ibv;
#[cfg(feature = "verbs")]
mod multicast;
#[cfg(feature = "verbs")]
mod port;
#[cfg(feature = "verbs")]
mod scan;

#[cfg(feature = "verbs")]
pub use backend::open;
#[doc(hidden)]
pub use handshake::caller;
pub use options::SETTINGS;
#[cfg(feature = "verbs")]
pub use scan::{cards, survey};
#[cfg(not(feature = "verbs"))]
pub use unbuilt::{cards, open, survey};

#[cfg(not(feature = "verbs"))]
mod unbuilt {
    use photon_core::backend::{Backend, Device};
    use photon_core::{Error, Result, error};
    use photon_sys::backend::Context;
    use photon_sys::cards::Card;
    use photon_sys::settings::Settings;

    fn missing() -> Error {
        error!(
            Unavailable,
            "this build has no verbs backend. Install libibverbs-dev and build with `--features verbs`"
        )
    }

    /// Fails, naming the feature that is missing.
    pub fn open(_: &Context) -> Result<Box<dyn Backend>> {
        Err(missing())
    }

    /// Fails, naming the feature that is missing.
    pub fn cards(_: &Settings) -> Result<Vec<Card>> {
        Err(missing())
    }

    /// Fails, naming the feature that is missing.
    pub fn survey(_: &Settings) -> Result<Vec<Device>> {
        Err(missing())
    }
}
