//! Photon's backend on libfabric: TCP, Slingshot, EFA, Omni-Path and verbs.
//!
//! This crate is internal: its interface changes without notice. Programs use `photon-rdma`.
//!
//! The library is loaded when [`open`], [`cards()`] or [`survey`] is first called. Each port has a fabric and a
//! domain of its own, so ports share no lock, and memory is registered with each.

mod address;
mod cards;
mod choice;
mod connections;
mod datagram_side;
mod datagrams;
mod domain_lock;
mod ffi;
mod interface;
mod library;
mod memory;
mod nic;
mod object;
mod operations;
mod peers;
mod port;
mod posting;
mod provider;
mod registration;
mod signals;
mod traffic;
mod transfer;
mod unreliable;
mod variables;
mod wire;

/// The parsers, for the fuzzers.
#[doc(hidden)]
pub mod parsers {
    pub use crate::address::Address;
}

use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use photon_core::backend::datagram::DatagramSupport;
use photon_core::backend::{
    Access, Atomics, Attribute, Backend, Capabilities, Device, Port, Registration, WORTH_PINNING,
};
use photon_core::{Result, error, make};
use photon_sys::backend::Context;
use photon_sys::cards::Card;
use photon_sys::settings::{Kind, Setting, Settings, size_text};

pub use crate::cards::foresee;
use crate::choice::Choice;
pub use crate::choice::ports;
use crate::domain_lock::DomainLock;
pub use crate::interface::named_address;
use crate::memory::pinning_failure;
use crate::object::Domain;
use crate::port::FabricPort;
use crate::posting::PEER_DEPTH;
use crate::registration::FabricRegistration;
use crate::signals::shielded;
use crate::traffic::Counters;

const PROVIDER: Setting = Setting {
    name: "PHOTON_FABRIC_PROVIDER",
    default: "",
    kind: Kind::Text,
    help: "libfabric's provider, such as cxi, efa, verbs or tcp; unset, the fastest that is there",
};
const INTERFACE: Setting = Setting {
    name: "PHOTON_FABRIC_INTERFACE",
    default: "",
    kind: Kind::Text,
    help: "The devices or network interfaces between hosts, by name, address or subnet",
};
const PORTS: Setting = Setting {
    name: "PHOTON_FABRIC_PORTS",
    default: "",
    kind: Kind::Text,
    help: "The TCP and UDP ports to listen on, such as 50000-50100; unset, any",
};
const DATAGRAMS: Setting = Setting {
    name: "PHOTON_FABRIC_DATAGRAMS",
    default: "yes",
    kind: Kind::Switch,
    help: "Whether datagrams have an endpoint of their own, which beside TCP is a UDP socket",
};
const LIBRARY: Setting = Setting {
    name: "PHOTON_FABRIC_LIBRARY",
    default: "libfabric.so.1",
    kind: Kind::Text,
    help: "The name or path of the libfabric to load",
};

/// The variables that this backend reads. The first two may also be hinted.
pub const SETTINGS: &[Setting] = &[PROVIDER, INTERFACE, PORTS, DATAGRAMS, LIBRARY];

/// Loads libfabric and chooses a provider and a device.
pub fn open(context: &Context) -> Result<Box<dyn Backend>> {
    choice::ports(&context.settings)?;
    let choice = shielded(|| -> Result<_> {
        let mut choice = Choice::make(&context.settings, context.one_host)?;
        if choice.capabilities.atomics != Atomics::None {
            let domain = Domain::open(choice.library, &choice.info(context.size)?);
            let domain = domain.map_err(|code| pinning_failure(&choice, "open a domain", code))?;
            if !domain.has_atomics() {
                choice.capabilities.atomics = Atomics::None;
            }
        }
        Ok(choice)
    })?;
    tracing::info!("libfabric: {} on {}", choice.provider.name, choice.place());
    let locks = (0..context.endpoints).map(|_| OnceLock::new()).collect();
    Ok(Box::new(Fabric {
        choice,
        context: context.clone(),
        locks,
        datagram_len: AtomicUsize::new(usize::MAX),
    }))
}

/// Loads libfabric and lists the cards that a job can take, if it is on `one_host` or on several.
pub fn cards(settings: &Settings, one_host: bool) -> Result<Vec<Card>> {
    shielded(|| Ok(choice::list(settings, one_host)?.1))
}

/// Loads libfabric and lists its usable providers, first the one that [`open`] would choose.
pub fn survey(settings: &Settings) -> Result<Vec<Device>> {
    shielded(|| choice::survey(settings))
}

struct Fabric {
    choice: Choice,
    context: Context,
    /// By port.
    locks: Box<[OnceLock<Arc<DomainLock>>]>,
    /// The longest datagram that every open port takes.
    datagram_len: AtomicUsize,
}

impl Fabric {
    /// Registers memory with every port. Its release will not wait for peers.
    ///
    /// # Safety
    /// As for [`Backend::register`].
    unsafe fn enrol(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<Box<FabricRegistration>> {
        let mut registration = Box::new(FabricRegistration::new(self.locks.len()));
        for lock in self.locks() {
            // SAFETY: the caller vouches for the memory.
            let enrolment = unsafe { lock.register(start, len, access) };
            let enrolment = enrolment.map_err(|code| {
                // In 1.17, `ofi_rxm` adds the right to write to whatever it is asked for.
                if access == Access::ReadOnly && code == libc::EFAULT {
                    return error!(Unavailable, "the provider takes no read-only memory");
                }
                pinning_failure(&self.choice, &format!("register {}", size_text(len as u64)), code)
            })?;
            registration.parts.push((lock.clone(), enrolment));
        }
        Ok(registration)
    }

    fn locks(&self) -> impl Iterator<Item = &Arc<DomainLock>> {
        self.locks.iter().map_while(OnceLock::get)
    }
}

impl Backend for Fabric {
    fn name(&self) -> &'static str {
        "fabric"
    }

    fn capabilities(&self) -> Capabilities {
        self.choice.capabilities
    }

    fn datagrams(&self) -> DatagramSupport {
        DatagramSupport { max_len: self.datagram_len.load(Relaxed), ..Default::default() }
    }

    fn open_port(&self, index: usize) -> Result<Box<dyn Port>> {
        let port = shielded(|| FabricPort::open(&self.choice, &self.context))?;
        self.datagram_len.fetch_min(port.datagram_len(), Relaxed);
        match self.locks.get(index).map(|lock| lock.set(port.lock.clone())) {
            Some(Ok(())) => Ok(Box::new(port)),
            _ => Err(error!(InvalidArgument, "port {index} is open already, or beyond the last")),
        }
    }

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<Box<dyn Registration>> {
        // SAFETY: the caller's.
        let mut registration = unsafe { self.enrol(start, len, access) }?;
        if access != Access::Local && self.choice.provider.is_software() {
            registration.patience = Some(self.context.timeout);
        }
        Ok(registration)
    }

    unsafe fn borrow(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Option<Box<dyn Registration>> {
        // On sockets nothing is pinned, but only a connection that can be cut is sure to let go.
        let provider = &self.choice.provider;
        let worth_it =
            if provider.is_software() { provider.is_connected() } else { len >= WORTH_PINNING };
        // SAFETY: the caller's.
        worth_it.then(|| Some(unsafe { self.enrol(start, len, access) }.ok()? as _))?
    }

    fn is_inside_call(&self) -> bool {
        DomainLock::is_interrupted()
    }

    fn attributes(&self) -> Vec<Attribute> {
        let read = |lock: &Arc<DomainLock>| {
            lock.lock_with_priority().as_ref().map(|traffic| traffic.counters)
        };
        let counters: Vec<_> = self.locks().filter_map(read).collect();
        let sum = |name, field: fn(&Counters) -> u64| {
            make::fixed(name, counters.iter().map(field).sum::<u64>())
        };
        let mut attributes = self.choice.attributes();
        attributes.extend([
            make::fixed("peer_depth", PEER_DEPTH),
            sum("writes", |counters| counters.writes),
            sum("reads", |counters| counters.reads),
            sum("atomics", |counters| counters.atomics),
            sum("immediates", |counters| counters.immediates),
            sum("lost_peers", |counters| counters.lost_peers),
        ]);
        attributes
    }
}
