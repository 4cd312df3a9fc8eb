//! The UD extension: one endpoint that sends to any rank.
//!
//! The providers give out an address handle only at the end of a connection's handshake, after which
//! both ends keep state for it, and `scm` a socket, for good. So the endpoint shakes hands only with
//! itself. That readies its queue pair and tells its number and protection domain, in which libibverbs
//! then makes the peers' handles, as the providers would.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::time::Duration;

use bytemuck::Zeroable;
use libloading::os::unix::Library;
use photon_sys::ForkGuard;
use photon_sys::clock::Deadline;
use photon_sys::datagrams::{Buffer, Buffers, Handles, Layout, MAX_LEN};

use super::abi::{self, AddressHandle, Event, Segment, VerbsHandle, VerbsPath};
use super::{Adapter, Endpoint, Failure, Listener, Memory, Outcome, Queues, Request, check};

/// The endpoint's receives, and its sends.
const DEPTH: usize = 128;
/// The most events that it has in the dispatcher of transfers.
pub(crate) const DATAGRAM_EVENTS: u32 = 2 * DEPTH as u32;

struct Verbs {
    create: unsafe extern "C" fn(*mut c_void, *const VerbsPath) -> *mut VerbsHandle,
    destroy: unsafe extern "C" fn(*mut VerbsHandle) -> c_int,
}

/// What the providers' own libibverbs has for address handles.
fn verbs() -> Option<&'static Verbs> {
    static FOUND: OnceLock<Option<Verbs>> = OnceLock::new();
    // SAFETY: the signatures are those of verbs.h, and the library is kept from being unloaded.
    let find = || unsafe {
        std::mem::forget(super::loaded("libibverbs.so.1")?);
        let global = Library::this();
        Some(Verbs {
            create: *global.get(b"ibv_create_ah\0").ok()?,
            destroy: *global.get(b"ibv_destroy_ah\0").ok()?,
        })
    };
    FOUND.get_or_init(find).as_ref()
}

/// An adapter's port, as datagrams address it.
#[derive(Clone, Copy)]
pub(crate) struct DatagramLink {
    lid: u16,
    pub max_len: usize,
    port: u8,
    service_level: u8,
    verbs: &'static Verbs,
}

impl DatagramLink {
    /// Whether each of so many `endpoints` may pin its buffers.
    pub fn is_affordable(&self, endpoints: usize) -> bool {
        let layout = Layout::of_queue_pair(DEPTH, self.max_len).affordable(endpoints);
        layout.is_some_and(|layout| layout.max_len == self.max_len)
    }

    /// That of `adapter`, or why it has none.
    pub fn of(adapter: &Adapter) -> Result<Self, &'static str> {
        let value = |name| Some(&*adapter.traits.iter().find(|(known, _)| known == name)?.1);
        let find = || {
            let (device, port) = (value("DAT_IB_DEVICE_NAME")?, value("DAT_IB_PORT_NUMBER")?);
            let lid = format!("/sys/class/infiniband/{device}/ports/{port}/lid");
            let lid = std::fs::read_to_string(lid).ok()?;
            let service_level = std::env::var("DAPL_IB_SL").ok().and_then(|it| it.parse().ok());
            Some(Self {
                lid: u16::from_str_radix(lid.trim().strip_prefix("0x")?, 16).ok()?,
                max_len: MAX_LEN.min(value("DAT_IB_TRANSPORT_MTU")?.parse().ok()?),
                port: port.parse().ok()?,
                service_level: service_level.unwrap_or(0),
                verbs: verbs()?,
            })
        };
        match adapter.has("DAT_IB_UD").then(find) {
            None => Err("the provider lacks the UD extension"),
            Some(Some(link)) if link.lid != 0 => Ok(link),
            Some(_) => Err("the UD extension needs a LID, which only InfiniBand has"),
        }
    }
}

/// The way to one peer.
struct Route {
    handle: AddressHandle,
    verbs: &'static Verbs,
    process: ForkGuard,
}

// SAFETY: libibverbs lets any thread use its objects.
unsafe impl Send for Route {}
// SAFETY: as above.
unsafe impl Sync for Route {}

impl Drop for Route {
    fn drop(&mut self) {
        if !self.process.is_inherited() {
            // SAFETY: the handle is ours, and no send uses it.
            unsafe { (self.verbs.destroy)(self.handle.verbs) };
        }
    }
}

/// A UD endpoint and its buffers, of which number `n` completes under `cookies + n`. It must be
/// dropped before its [`Listener`].
pub(crate) struct Datagrams {
    endpoint: Endpoint,
    buffers: Buffers<Route>,
    routes: Handles<Route>,
    /// The adapter's protection domain, as libibverbs knows it.
    domain: *mut c_void,
    queue_pair: u32,
    link: DatagramLink,
    cookies: u64,
    // It keeps the adapter open.
    memory: Memory,
}

// SAFETY: the domain is only handed to libibverbs.
unsafe impl Send for Datagrams {}

impl Datagrams {
    /// It shakes hands with itself, saying `message`, before any peer knows of `listener`.
    pub fn new(
        (queues, listener): (&mut Queues, &Listener),
        link: DatagramLink,
        cookies: u64,
        (message, timeout): (&[u8], Duration),
    ) -> Outcome<Self> {
        let mut buffers = Buffers::new(Layout::of_queue_pair(DEPTH, link.max_len));
        let (start, len) = buffers.memory();
        // SAFETY: the buffers never move, and nothing uses the region once the endpoint is gone.
        let memory = unsafe { Memory::new(&queues.adapter, start, len, abi::LOCAL_ACCESS) }?;
        let endpoint = Endpoint::datagram(queues, DEPTH as u32, link.max_len as u32)?;
        endpoint.connect((&queues.adapter.address, listener.qualifier), message)?;
        let own = meet(queues, &endpoint, message, Deadline::after(timeout))?;
        // SAFETY: the provider keeps its handle for as long as the endpoint.
        let domain = unsafe { (*own.verbs).domain };
        let (routes, queue_pair) = (Handles::default(), own.queue_pair);
        let mut datagrams =
            Self { endpoint, buffers, routes, domain, queue_pair, link, cookies, memory };
        (0..DEPTH).try_for_each(|number| datagrams.listen(number))?;
        Ok(datagrams)
    }

    /// Its LID and its queue pair.
    pub fn address(&self) -> (u16, u32) {
        (self.link.lid, self.queue_pair)
    }

    /// Whether every send has left.
    pub fn is_idle(&self) -> bool {
        self.buffers.is_idle()
    }

    fn segment(memory: &Memory, buffer: Buffer) -> Segment {
        Segment { address: buffer.start as u64, len: buffer.len as u32, key: memory.local_key }
    }

    fn listen(&mut self, number: usize) -> Outcome {
        let mut segment = Self::segment(&self.memory, self.buffers.receive(number));
        let (Endpoint { raw, dat, .. }, cookie) = (&self.endpoint, self.cookies + number as u64);
        // SAFETY: the buffer is registered, and outlives the endpoint.
        check(unsafe { (dat.ep_post_recv)(raw.handle, 1, &mut segment, cookie, 0) })
    }

    /// Sends a copy of `bytes` to `peer`, and says whether the queue had room. `address` gives the
    /// peer's LID and queue pair, if they are needed.
    pub fn send(
        &mut self,
        peer: usize,
        address: impl FnOnce() -> Option<(u16, u32)>,
        bytes: &[u8],
    ) -> Outcome<bool> {
        let DatagramLink { port, service_level, verbs, .. } = self.link;
        let route = self.routes.get(peer, || {
            let (lid, queue_pair) =
                address().filter(|&(lid, _)| lid != 0).ok_or(Failure(abi::INVALID_ADDRESS))?;
            let path = VerbsPath { lid, service_level, port, ..Zeroable::zeroed() };
            // SAFETY: the domain lasts as long as the adapter.
            let made = unsafe { (verbs.create)(self.domain, &path) };
            if made.is_null() {
                return Err(Failure(abi::INVALID_ADDRESS));
            }
            let handle = AddressHandle { verbs: made, queue_pair, ..Zeroable::zeroed() };
            Ok(Route { handle, verbs, process: ForkGuard::this_process() })
        })?;
        let Some(buffer) = self.buffers.stage(bytes, route) else { return Ok(false) };
        let mut segment = Self::segment(&self.memory, buffer);
        let (to, cookie) = (&raw const route.handle, self.cookies + buffer.number as u64);
        let Endpoint { raw, dat, .. } = &self.endpoint;
        // SAFETY: these are the arguments of `dat_ib_post_send_ud`. The buffer and the route are
        // kept until the send has completed.
        let posted = check(unsafe {
            (dat.extension_op)(raw.handle, abi::UD_SEND_OP, 1, &raw mut segment, to, cookie, 0)
        });
        posted.map(|()| true).inspect_err(|_| self.buffers.release(buffer.number))
    }

    /// Takes one of its own events, and returns the datagram if one came.
    pub fn complete(&mut self, event: &Event) -> Option<Vec<u8>> {
        let number = (event.cookie - self.cookies) as usize;
        if number >= DEPTH {
            self.buffers.release(number);
            return None;
        }
        let len = if event.status == 0 { event.len as usize } else { 0 };
        // SAFETY: the receive has completed, so the device has let go of the buffer.
        let bytes = unsafe { self.buffers.arrival(number, len) };
        if event.status != abi::FLUSHED
            && let Err(cause) = self.listen(number)
        {
            tracing::warn!("cannot post a datagram's receive: {cause}");
        }
        bytes
    }
}

/// Accepts the call that `endpoint` has made to its own port, and returns the handle for itself.
fn meet(
    queues: &mut Queues,
    endpoint: &Endpoint,
    message: &[u8],
    deadline: Deadline,
) -> Outcome<AddressHandle> {
    // Each of the two ends is told.
    let mut is_first = true;
    while !deadline.has_passed() {
        let Some(event) = queues.connections.next()? else {
            std::thread::sleep(Duration::from_micros(200));
            continue;
        };
        match (Request::from_event(queues, &event), event.number) {
            (Some(request), _) if request.wireup_message().starts_with(message) => {
                request.accept(endpoint)?;
            }
            (Some(_), _) => {}
            (None, abi::UD_ESTABLISHED) if std::mem::take(&mut is_first) => {}
            (None, abi::UD_ESTABLISHED) => return Ok(event.extension.address_handle()),
            (None, _) => return Err(Failure(abi::INVALID_ADDRESS)),
        }
    }
    Err(Failure(abi::TIMEOUT_EXPIRED))
}
