//! A node's real device, from its opening until the routes are known.

use std::sync::Arc;

use photon_backend_shm::Mapping;
use photon_core::Result;
use photon_core::backend::{Access, Backend, LocalPlace, Port, Registration};
use photon_core::host::Pages;

use crate::direct::DirectPort;
use crate::routes::Slot;
use crate::trunk::{NOTICE_BYTES, Trunk};
use crate::{Entry, Routes};

/// A few bytes that nobody reads. A notice is all in its immediate, but has to be a write.
pub struct Sink {
    // In closing order.
    registration: Box<dyn Registration>,
    memory: Mapping,
    _backend: Arc<dyn Backend>,
}

impl Sink {
    pub fn local(&self, port: usize) -> LocalPlace {
        LocalPlace { address: self.memory.start().as_ptr(), key: self.registration.local(port) }
    }
}

/// An open device in a job that has a proxy.
pub struct Device {
    // Before the sink, which peers may be writing.
    pub(crate) ports: Vec<Box<dyn Port>>,
    sink: Arc<Sink>,
    node: usize,
    has_notices: bool,
}

impl Device {
    /// Takes all `ports` of a backend that was opened as rank `node`.
    pub fn new(backend: &Arc<dyn Backend>, ports: Vec<Box<dyn Port>>, node: usize) -> Result<Self> {
        let memory = Mapping::private(NOTICE_BYTES)?;
        // SAFETY: the sink drops the registration first.
        let registration =
            unsafe { backend.register(memory.start(), NOTICE_BYTES, Access::Rings) }?;
        let sink = Arc::new(Sink { registration, memory, _backend: backend.clone() });
        Ok(Self { ports, sink, node, has_notices: Entry::allows_notices(&backend.capabilities()) })
    }

    /// The entry of the rank that has it to itself.
    pub fn entry(&self) -> Entry {
        self.entry_of(None)
    }

    pub(crate) fn entry_of(&self, slot: Option<Slot>) -> Entry {
        let describe = |index: usize| {
            let sink = self.sink.registration.remote(index);
            (self.ports[index].address(), (sink.address, sink.key))
        };
        let named = (0..self.ports.len()).filter(|_| slot.unwrap_or(0) == 0);
        Entry {
            node: self.node,
            slot,
            ports: named.map(describe).collect(),
            has_notices: self.has_notices,
        }
    }

    /// Starts the ports for the ranks `behind` it, by slot.
    pub(crate) fn trunks(self, routes: Routes, behind: &[usize]) -> Result<Vec<Trunk>> {
        let (routes, behind) = (Arc::new(routes), Arc::<[usize]>::from(behind));
        let start = |(index, port)| Trunk::start(port, index, &self.sink, &routes, &behind);
        self.ports.into_iter().enumerate().map(start).collect()
    }

    /// The ports of the rank that has it to itself.
    pub fn start(self, routes: Routes) -> Result<Vec<Box<dyn Port>>> {
        let own = [self.node];
        let wrap = |trunk| DirectPort::new(trunk).map(|port| Box::new(port) as _);
        self.trunks(routes, &own)?.into_iter().map(wrap).collect()
    }
}
