//! The process's NIC: its ports' domains, registration with all of them, and the attributes.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::RwLock;
use photon_core::backend::{
    Access, Attribute, Backend, Capabilities, DeviceKey, Port, Registration, RemotePlace,
};
use photon_core::{Result, error, make};
use photon_sys::backend::Context;

use crate::domain::{Domain, Pinned};
use crate::identity::Identity;
use crate::port::UgniPort;
use crate::sys::Library;
use crate::{BTE_THRESHOLD, CAPABILITIES, DEPTH, REPOSTS, allowance, describe};

/// An instance has 24 bits on Aries: a mark that sets it apart from MPI's, 16 for the rank, and the port.
const INSTANCE_MARK: u32 = 1 << 23;
const PORT_BITS: u32 = 7;
/// How many instances a port tries, each this far from the last, if other jobs on the node have them.
const INSTANCE_TRIES: u16 = 4;
const INSTANCE_STRIDE: u16 = 0x3001;

/// What one port is told, and what it counts. Only that port writes the counters.
#[derive(Default)]
#[repr(align(128))]
pub struct Gauges {
    pub bte_threshold: AtomicU64,
    pub fma_posts: AtomicU64,
    pub bte_posts: AtomicU64,
    pub reposts: AtomicU64,
    pub failures: AtomicU64,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub ranks: usize,
    pub depth: usize,
    pub reposts: u64,
}

pub struct Ugni {
    library: Arc<Library>,
    identity: Identity,
    nic_name: &'static str,
    /// The rank, moved by the job's number: a process may be the same rank of several jobs.
    place: u16,
    limits: Limits,
    bte_threshold: AtomicU64,
    /// Written only while the ports are opened.
    ports: RwLock<Vec<(Arc<Domain>, Arc<Gauges>)>>,
}

impl Ugni {
    pub fn new(library: Library, identity: Identity, context: &Context) -> Result<Self> {
        let (endpoints, most) = (context.endpoints, 1 << PORT_BITS);
        if endpoints > most {
            return Err(error!(Setting, "uGNI allows {most} endpoints in a rank, not {endpoints}"));
        }
        let number = |setting| context.settings.count(setting);
        let (depth, reposts) = (number(&DEPTH)? as usize, number(&REPOSTS)?);
        Ok(Self {
            nic_name: library.nic_name()?,
            library: Arc::new(library),
            identity,
            place: (context.rank as u16).wrapping_add(context.job as u16),
            limits: Limits { ranks: context.size, depth, reposts },
            bte_threshold: number(&BTE_THRESHOLD)?.into(),
            ports: RwLock::default(),
        })
    }
}

impl Backend for Ugni {
    fn name(&self) -> &'static str {
        "ugni"
    }

    fn capabilities(&self) -> Capabilities {
        CAPABILITIES
    }

    fn open_port(&self, index: usize) -> Result<Box<dyn Port>> {
        let entries = [self.limits.depth as u32, allowance::capacity(self.limits.ranks) as u32];
        let attach = |turn: u16| {
            let place = self.place.wrapping_add(turn * INSTANCE_STRIDE);
            let instance = INSTANCE_MARK | u32::from(place) << PORT_BITS | index as u32;
            Domain::new(self.library.clone(), self.identity, instance, entries)
        };
        let domain =
            (1..INSTANCE_TRIES).fold(attach(0), |last, turn| last.or_else(|_| attach(turn)));
        let domain = Arc::new(domain?);
        let bte_threshold = self.bte_threshold.load(Relaxed).into();
        let gauges = Arc::new(Gauges { bte_threshold, ..Gauges::default() });
        let port = UgniPort::new(domain.clone(), gauges.clone(), self.limits)?;
        self.ports.write().push((domain, gauges));
        Ok(Box::new(port))
    }

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<Box<dyn Registration>> {
        // A remote event goes to the queue that was named at registration, so each port has its
        // own registration.
        let (address, ports) = (start.as_ptr() as u64, self.ports.read());
        // SAFETY: the caller keeps the memory mapped for as long as the registration lives.
        let pins = ports.iter().map(|port| unsafe { Pinned::new(&port.0, address, len, access) });
        Ok(Box::new(Registered { address, pins: pins.collect::<Result<_>>()? }))
    }

    fn attributes(&self) -> Vec<Attribute> {
        let ports = self.ports.read();
        let sum = |name, counter: fn(&Gauges) -> &AtomicU64| {
            let total: u64 = ports.iter().map(|port| counter(&port.1).load(Relaxed)).sum();
            make::fixed(name, total)
        };
        let mut attributes = describe(&self.library);
        attributes.extend([
            make::fixed("device", self.nic_name),
            make::fixed("device_number", self.identity.device),
            make::fixed("depth", self.limits.depth),
            make::fixed("repost_limit", self.limits.reposts),
            make::fixed("remote_queue_entries", allowance::capacity(self.limits.ranks)),
            make::settable("bte_threshold", self.bte_threshold.load(Relaxed)),
            sum("fma_posts", |gauges| &gauges.fma_posts),
            sum("bte_posts", |gauges| &gauges.bte_posts),
            sum("reposts", |gauges| &gauges.reposts),
            sum("failures", |gauges| &gauges.failures),
        ]);
        attributes
    }

    /// The threshold is the only settable attribute.
    fn set_attribute(&self, _name: &str, value: &str) -> Result<()> {
        let threshold = BTE_THRESHOLD.read_attribute("bte_threshold", value)?;
        self.bte_threshold.store(threshold, Relaxed);
        self.ports.read().iter().for_each(|port| port.1.bte_threshold.store(threshold, Relaxed));
        Ok(())
    }
}

struct Registered {
    address: u64,
    pins: Vec<Pinned>,
}

impl Registration for Registered {
    fn local(&self, port: usize) -> DeviceKey {
        self.pins[port].handle
    }

    fn remote(&self, port: usize) -> RemotePlace {
        RemotePlace { address: self.address, key: self.pins[port].handle }
    }
}
