//! The backend of a rank that is behind a proxy.

mod caller;
mod port;

use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use photon_backend_shm::{Arena, Mapping, Socket};
use photon_core::backend::{
    Access, Allocation, Atomics, Attribute, Backend, Capabilities, DeviceKey, Immediate, Port,
    Registration, RemotePlace,
};
use photon_core::host::Pages;
use photon_core::layout::PAGE;
use photon_core::{Result, error, make};
use photon_sys::backend::Context;
use photon_sys::os_error;

use self::caller::Caller;
use self::port::ClientPort;
use crate::messages::{Choice, Description, Membership, Place, Request, Welcome, append, place};
use crate::pipe::{LINE_BYTES, Line, Role};
use crate::{Address, Entry, Routes};

/// What the proxy at `address` offers to a job with this value of `PHOTON_BACKEND`.
pub fn describe(address: &Address, backend: &str, timeout: Duration) -> Result<Description> {
    Caller::call(address, None, timeout)?.ask(&Request::Describe(backend.into()), None)
}

/// Asks it for its [route](crate::Network::route).
pub fn route(address: &Address, backend: &str, timeout: Duration) -> Result<(String, String)> {
    Caller::call(address, None, timeout)?.ask(&Request::Route(backend.into()), None)
}

/// A rank's use of its proxy's device.
pub struct Client {
    caller: Arc<Caller>,
    /// Nothing in it is ever freed, since the proxy may still be sending it when this rank has gone.
    arena: Arc<Arena>,
    name: &'static str,
    capabilities: Capabilities,
    agreed: Vec<(String, String)>,
    joins_writes: bool,
    entry: Entry,
}

impl Client {
    /// Joins the proxy at `address`. If that is rank `neighbour`, it may have yet to listen.
    ///
    /// It takes the name of the proxy's backend, which is one of `backends`.
    pub fn join(
        (address, neighbour): (&Address, Option<usize>),
        context: &Context,
        choice: Choice,
        backends: impl IntoIterator<Item = &'static str>,
    ) -> Result<Self> {
        let Context { job, rank, size, endpoints, one_host, timeout, .. } = *context;
        let membership = Membership { job, rank, size, endpoints, one_host, timeout, choice };
        let (arena, caller) =
            (Arena::new(0)?, Arc::new(Caller::call(address, neighbour, timeout)?));
        let Welcome { backend, capabilities, agreed, joins_writes, entry } =
            caller.ask(&Request::Join(membership), Some(arena.file()))?;
        let name = backends.into_iter().find(|&name| name == backend).ok_or_else(|| {
            error!(
                Unavailable,
                "{} has the backend {backend}, which this rank lacks",
                caller.name()
            )
        })?;
        let capabilities = Capabilities { atomics: Atomics::None, ..capabilities };
        Ok(Self { caller, arena, name, capabilities, agreed, joins_writes, entry })
    }

    /// What it tells the other ranks.
    pub fn entry(&self) -> Entry {
        self.entry.clone()
    }

    /// Takes the routes, once all ports are open. The proxy's first client passes them on.
    pub fn start(&mut self, routes: &Routes) -> Result<()> {
        if !routes.has_notices {
            self.capabilities.immediate = Immediate::None;
        }
        if self.entry.slot != Some(0) {
            return Ok(());
        }
        let bytes = append(Vec::new(), &routes.entries);
        let (pages, offset) = self.arena.allocate(bytes.len())?;
        // SAFETY: the pages are new, and long enough.
        unsafe { pages.start().as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.caller.ask(&Request::Start { offset, len: bytes.len() }, None)
    }

    fn share(&self, len: usize) -> Result<(Mapping, u64)> {
        let offset = self.arena.grow(len as u64, PAGE)?;
        Ok((self.arena.map(offset, len)?, offset))
    }
}

/// Memory that the proxy has registered. By default, memory that it knows nothing of.
#[derive(Default)]
struct Segment {
    /// Its number, and its address in this process.
    key: DeviceKey,
    places: Vec<Place>,
}

impl Registration for Segment {
    fn local(&self, _: usize) -> DeviceKey {
        self.key
    }

    fn remote(&self, port: usize) -> RemotePlace {
        self.places.get(port).copied().map(place).unwrap_or_default()
    }
}

impl Backend for Client {
    fn name(&self) -> &'static str {
        self.name
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn agreed(&self) -> Vec<(String, String)> {
        self.agreed.clone()
    }

    fn open_port(&self, _: usize) -> Result<Box<dyn Port>> {
        let (memory, offset) = self.share(LINE_BYTES)?;
        let (ours, theirs) = Socket::pair().map_err(|errno| os_error("make a socket", errno))?;
        self.caller.ask::<()>(&Request::OpenPort { offset }, Some(theirs.as_fd()))?;
        // SAFETY: the memory is new, and of that size.
        let line = unsafe { Line::new(memory, Role::Client, ours) };
        let port = ClientPort::new(line, &self.caller, self.capabilities.inline, self.joins_writes);
        Ok(Box::new(port?))
    }

    unsafe fn register(
        &self,
        _: NonNull<u8>,
        _: usize,
        _: Access,
    ) -> Result<Box<dyn Registration>> {
        Ok(Box::<Segment>::default())
    }

    unsafe fn borrow(&self, _: NonNull<u8>, _: usize, _: Access) -> Option<Box<dyn Registration>> {
        None
    }

    fn allocate(&self, len: usize, access: Access) -> Option<Result<Allocation>> {
        Some(self.share(len).and_then(|(memory, offset)| {
            let request = Request::Register { offset, len, remote: access != Access::Local };
            let segment = match self.caller.ask(&request, None) {
                Ok((number, places)) => {
                    Segment { key: [number, memory.start().addr().get() as u64], places }
                }
                // The port then reports the loss of the peer that it was for.
                Err(_) if self.caller.death().is_some() => Segment::default(),
                Err(error) => return Err(error),
            };
            Ok((Box::new(memory) as Box<dyn Pages>, Box::new(segment) as Box<dyn Registration>))
        }))
    }

    fn attributes(&self) -> Vec<Attribute> {
        let theirs: Vec<(String, String, bool)> =
            self.caller.ask(&Request::Attributes, None).unwrap_or_default();
        let attribute = |(name, value, settable): (String, String, bool)| match settable {
            true => make::settable(&name, value),
            false => make::fixed(&name, value),
        };
        let own = make::fixed("proxy", self.caller.place());
        [own].into_iter().chain(theirs.into_iter().map(attribute)).collect()
    }

    fn set_attribute(&self, name: &str, value: &str) -> Result<()> {
        self.caller.ask(&Request::SetAttribute { name: name.into(), value: value.into() }, None)
    }
}
