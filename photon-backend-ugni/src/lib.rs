//! Cray Gemini and Aries networks, through `libugni.so.0`, which is loaded at run time.
//!
//! It has never run on Cray hardware: its tests use a stand-in library.
//!
//! This crate is internal: its interface changes without notice. Programs use `photon-rdma`.

mod allowance;
mod device;
mod domain;
mod identity;
#[cfg(test)]
mod layout;
mod port;
mod sys;
#[cfg(test)]
mod tests;

use photon_core::backend::{Atomics, Attribute, Backend, Capabilities, Device, Immediate};
use photon_core::{Result, make};
use photon_sys::backend::Context;
use photon_sys::settings::{Kind, Setting, Settings};

use crate::identity::Identity;
use crate::sys::Library;

const LIBRARY: Setting = Setting {
    name: "PHOTON_UGNI_LIBRARY",
    default: "libugni.so.0",
    kind: Kind::Text,
    help: "The name or path of Cray's uGNI library",
};
const BTE_THRESHOLD: Setting = Setting {
    name: "PHOTON_UGNI_BTE_THRESHOLD",
    default: "4K",
    kind: Kind::Number(1, 64 << 10),
    help: "The size from which a uGNI transfer uses the block transfer engine instead of FMA",
};
const DEPTH: Setting = Setting {
    name: "PHOTON_UGNI_DEPTH",
    default: "256",
    kind: Kind::Number(2, 64 << 10),
    help: "How many uGNI transfers an endpoint has under way at most",
};
const REPOSTS: Setting = Setting {
    name: "PHOTON_UGNI_REPOSTS",
    default: "16",
    kind: Kind::Number(0, 1000),
    help: "How often a uGNI transfer is posted again after a recoverable network error",
};

/// The variables that this backend reads.
pub const SETTINGS: &[Setting] = &[LIBRARY, BTE_THRESHOLD, DEPTH, REPOSTS];

const CAPABILITIES: Capabilities = Capabilities {
    immediate: Immediate::Bits32,
    inline: 0,
    max_transfer: 1 << 30,
    ordered_writes: false,
    ordered_payload: 0,
    fragile_keys: false,
    read_alignment: 4,
    atomics: Atomics::Device,
    costly_posts: false,
};

const UNPROVEN: &str = "this backend has never run on Cray hardware";

/// Opens the NIC that the launcher assigned.
pub fn open(context: &Context) -> Result<Box<dyn Backend>> {
    let library = load(&context.settings)?;
    let identity = Identity::from_launcher(&library)?;
    Ok(Box::new(device::Ugni::new(library, identity, context)?))
}

/// Describes the NIC that [`open`] would use.
pub fn survey(settings: &Settings) -> Result<Vec<Device>> {
    let library = load(settings)?;
    let name = library.nic_name()?.to_owned();
    let problem = Identity::from_launcher(&library).err().map(|error| error.to_string());
    let attributes = describe(&library);
    Ok(vec![Device { name, problem, rdma: true, capabilities: Some(CAPABILITIES), attributes }])
}

fn load(settings: &Settings) -> Result<Library> {
    Library::load(settings.text(&LIBRARY).unwrap_or_default())
}

fn describe(library: &Library) -> Vec<Attribute> {
    vec![make::fixed("status", UNPROVEN), make::fixed("ugni_version", library.version())]
}
