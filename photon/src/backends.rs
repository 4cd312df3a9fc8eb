//! The network backends that are linked in.

use photon_core::Result;
use photon_core::backend::{Backend, Device};
use photon_sys::backend::Context;
use photon_sys::settings::{Setting, Settings};

/// What a backend crate exports.
pub struct Network {
    /// Its value of `PHOTON_BACKEND`.
    pub name: &'static str,
    /// Its variables.
    pub settings: &'static [Setting],
    /// Lists its devices, or says why there are none.
    pub survey: fn(&Settings) -> Result<Vec<Device>>,
    /// Opens it.
    pub open: fn(&Context) -> Result<Box<dyn Backend>>,
}

macro_rules! network {
    ($name:literal, $backend:ident) => {
        Network {
            name: $name,
            settings: $backend::SETTINGS,
            survey: $backend::survey,
            open: $backend::open,
        }
    };
}

/// Every network backend. `auto` tries the first three, in this order.
pub const NETWORKS: &[Network] = &[
    network!("verbs", photon_backend_verbs),
    network!("ugni", photon_backend_ugni),
    network!("fabric", photon_backend_fabric),
    network!("dapl", photon_backend_dapl),
];

/// The position of libfabric, which `auto` falls back on without asking: loading it is slow, and its
/// own error is the one that helps when nothing works.
const FALLBACK: usize = 2;

/// A bit for each backend that `auto` prefers to libfabric and that has a usable device here.
pub fn usable(settings: &Settings) -> u32 {
    let works = |network: &Network| {
        (network.survey)(settings).is_ok_and(|devices| devices.iter().any(|d| d.problem.is_none()))
    };
    (0..FALLBACK).filter(|&index| works(&NETWORKS[index])).map(|index| 1 << index).sum()
}

/// What `auto` takes between hosts, given the bits that all ranks have.
pub fn best(usable: u32) -> &'static Network {
    &NETWORKS[(usable.trailing_zeros() as usize).min(FALLBACK)]
}
