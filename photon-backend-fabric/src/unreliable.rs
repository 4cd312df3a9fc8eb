//! A port's datagram endpoint (`FI_EP_DGRAM`), for the program's datagrams.
//!
//! It has a domain of its own, since it is another provider's or another face of the card. So it
//! shares no lock with the port's transfers, and their polls do not look at it.

use std::ffi::c_int;
use std::mem::zeroed;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use photon_core::backend::datagram::DatagramSupport;
use photon_core::backend::{Attribute, PortEvent, Refusal};
use photon_core::{Error, Result, error};
use photon_sys::backend::Context;
use photon_sys::datagrams::{Absentees, Buffers, Handles, Layout, MAX_LEN, allowance, lacking};
use photon_sys::settings::Settings;
use rustix::process::Resource;

use crate::choice::{Choice, ports};
use crate::ffi::*;
use crate::library::{Info, Query};
use crate::object::{Batch, Completion, Domain, Object, Queue, call};
use crate::wire::rotated;
use crate::{DATAGRAMS, PORTS};

/// A card's receives, and its sends.
const DEPTH: usize = 128;
/// UDP's receives. The socket holds what has arrived, and each read of the queue takes one datagram.
const SOCKET_DEPTH: usize = 4;
/// What a port opens for datagrams, as counted with `udp`.
const DESCRIPTORS: usize = 5;
/// The most reads of the queue in one call.
const READS: usize = 32;

/// A peer's entry in the address vector.
struct Entry {
    number: u64,
    vector: Arc<Object<fid_av>>,
}

impl Entry {
    fn insert(vector: &Arc<Object<fid_av>>, name: &[u8]) -> Result<Self, c_int> {
        if name.is_empty() {
            return Err(libc::EADDRNOTAVAIL);
        }
        let (name, mut number) = ([name, &[0; 256]].concat(), FI_ADDR_UNSPEC);
        // SAFETY: `name` is longer than any address, and there is room for one number.
        match unsafe { call!(vector, ops.insert(name.as_ptr(), 1, &mut number, 0, null_mut())) } {
            1 => Ok(Self { number, vector: vector.clone() }),
            0 => Err(libc::EADDRNOTAVAIL),
            code => Err(code.abs()),
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if !self.vector.is_inherited() {
            // SAFETY: the entry is in the vector, and no send uses it.
            unsafe { call!(self.vector, ops.remove(&mut self.number, 1, 0)) };
        }
    }
}

/// The fields are in closing order.
pub struct Unreliable {
    endpoint: Object<fid_ep>,
    /// None on UDP, which takes any memory and copies a send at once.
    region: Option<Object<fid_mr>>,
    buffers: Buffers<Entry>,
    /// One for each buffer.
    contexts: Vec<fi_context2>,
    entries: Handles<Entry>,
    absentees: Absentees,
    vector: Arc<Object<fid_av>>,
    /// Nobody reads it.
    _events: Option<Object<fid_eq>>,
    queue: Queue,
    batch: Box<Batch>,
    /// The receives that wait to be posted.
    idle: Vec<usize>,
    /// Whether the last read found something, so that more is likely.
    streaming: bool,
    waitable: bool,
    /// The provider's address.
    pub name: Vec<u8>,
}

// SAFETY: only the provider looks inside the contexts, and the batch points only at those.
unsafe impl Send for Unreliable {}

/// The datagram provider's description of the chosen device or interface.
fn find(choice: &Choice, settings: &Settings) -> Result<Info> {
    if settings.switch(&DATAGRAMS)? == Some(false) {
        return Err(error!(Unavailable, "{} is off", DATAGRAMS.name));
    }
    // `psm2` and `sockets` offer the type too, but with a connection to each peer underneath.
    let (provider, domain) = match choice.provider.core() {
        _ if choice.provider.is_software() => ("udp", None),
        "verbs" => ("verbs", Some(format!("{}-dgram", choice.domain.trim_end_matches("-dgram")))),
        "efa" => ("efa", Some(format!("{}-dgrm", choice.domain.trim_end_matches("-rdm")))),
        other => return Err(error!(Unavailable, "{other} has no datagram endpoint")),
    };
    let offers = choice.library.offers(&Query {
        provider: Some(provider),
        endpoint_type: FI_EP_DGRAM,
        caps: FI_MSG,
        mode: FI_CONTEXT | FI_CONTEXT2 | FI_MSG_PREFIX | FI_RX_CQ_DATA,
        mr_mode: FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY,
        order: 0,
    });
    let is_chosen = |info: &Info| match &domain {
        Some(domain) => info.domain() == *domain,
        None => info.ip() == choice.ip,
    };
    let found = offers.into_iter().find(|info| info.provider() == provider && is_chosen(info));
    found.ok_or_else(|| {
        error!(Unavailable, "libfabric offers no {provider} datagrams on {}", choice.place())
    })
}

fn max_len(info: &Info) -> usize {
    info.attributes().2.max_msg_size.min(MAX_LEN)
}

/// What a survey says of the datagrams that go with `choice`.
pub fn attribute(choice: &Choice, settings: &Settings) -> Attribute {
    let max_len = find(choice, settings).and_then(|info| match choice.provider.is_software() {
        true => Ok(max_len(&info)),
        false => Unreliable::open_card(choice, &info, 1).map(|opened| opened.max_len()),
    });
    match max_len {
        Ok(max_len) => DatagramSupport { max_len, ..Default::default() }.attribute(),
        Err(why) => lacking(&why.to_string()),
    }
}

impl Unreliable {
    pub fn open(choice: &Choice, context: &Context) -> Result<Self> {
        let mut info = find(choice, &context.settings)?;
        if allowance(Resource::Nofile, context.endpoints) < DESCRIPTORS {
            return Err(error!(Exhausted, "`ulimit -n` is too low for so many endpoints"));
        }
        if !choice.provider.is_software() {
            return Self::open_card(choice, &info, context.endpoints);
        }
        let range = ports(&context.settings)?.unwrap_or(0..=0);
        for port in rotated(&range, context.rank * context.endpoints) {
            info.set_port(port);
            match Self::open_as(choice, &info, context.endpoints) {
                Err(libc::EADDRINUSE) => {}
                opened => return opened.map_err(|code| failure(choice, code)),
            }
        }
        Err(error!(Exhausted, "every UDP port of {} is in use", PORTS.name))
    }

    fn open_card(choice: &Choice, info: &Info, endpoints: usize) -> Result<Self> {
        let opened =
            Self::open_as(choice, info, endpoints).map_err(|code| failure(choice, code))?;
        // Its address starts with the GID and the queue pair, and then has the LID.
        let is_stranded = opened.name.starts_with(&[0xfe, 0x80])
            && opened.name.get(20..22).is_some_and(|lid| lid == [0, 0]);
        if choice.provider.core() == "verbs" && is_stranded {
            return Err(error!(
                Unavailable,
                "its datagrams would use a link-local GID; choose another with FI_VERBS_GID_IDX"
            ));
        }
        Ok(opened)
    }

    fn open_as(choice: &Choice, info: &Info, endpoints: usize) -> Result<Self, c_int> {
        let (transmit, receive, limits, attributes) = info.attributes();
        let software = choice.provider.is_software();
        let wanted = Layout {
            receives: if software { SOCKET_DEPTH } else { DEPTH.min(receive.size) },
            sends: if software { 0 } else { DEPTH.min(transmit.size) },
            max_len: max_len(info),
            receive_prefix: limits.msg_prefix_size,
            // verbs would send the prefix along.
            send_prefix: if choice.provider.core() == "verbs" { 0 } else { limits.msg_prefix_size },
        };
        let layout = if software { Some(wanted) } else { wanted.affordable(endpoints) };
        let mut buffers = Buffers::new(layout.ok_or(libc::ENOMEM)?);
        let domain = Arc::new(Domain::open(choice.library, info)?);
        let waiting = Queue::open(&domain, 2 * DEPTH, FI_WAIT_FD);
        let waitable = waiting.is_ok();
        // `efa` has no descriptor, here or for transfers, so its port is looked at on a timer.
        let queue = match waiting {
            Err(_) if choice.provider.core() == "efa" => {
                Queue::open(&domain, 2 * DEPTH, FI_WAIT_NONE)
            }
            queue => queue,
        }?;
        let ((start, len), flags) = (buffers.memory(), choice.provider.registration_flags());
        let (raw, none, rights) = (&domain.domain, null_mut(), FI_TRANSMIT | FI_RECV);
        // SAFETY: zero is the default of every attribute, and both calls store a new object. The
        // buffers are dropped after the region.
        let (vector, region) = unsafe {
            let count = photon_sys::datagrams::HANDLES;
            let mut wanted = fi_av_attr { r#type: attributes.av_type, count, ..zeroed() };
            let register =
                |out| call!(raw, mr.reg(start.cast(), len, rights, 0, 0, flags, out, none));
            (
                Arc::new(Object::open(|out| call!(raw, ops.av_open(&mut wanted, out, none)))?),
                (!software).then(|| Object::open(register)).transpose()?,
            )
        };
        // SAFETY: as above.
        let events = choice.provider.needs_events().then(|| unsafe {
            let mut wanted = fi_eq_attr { wait_obj: FI_WAIT_NONE, ..zeroed() };
            Object::open(|out| call!(domain.fabric, ops.eq_open(&mut wanted, out, none)))
        });
        let events = events.transpose()?;
        let endpoint = domain.endpoint(info, &queue)?;
        endpoint.bind(&vector, 0)?;
        events.iter().try_for_each(|events| endpoint.bind(events, 0))?;
        endpoint.enable()?;
        let context = |_| fi_context2 { internal: [null_mut(); 8] };
        let mut opened = Self {
            name: endpoint.name()?,
            endpoint,
            region,
            contexts: (0..buffers.count()).map(context).collect(),
            idle: (0..buffers.layout().receives).collect(),
            buffers,
            entries: Handles::default(),
            absentees: Absentees::default(),
            vector,
            _events: events,
            queue,
            batch: Box::new(Batch::new()),
            streaming: false,
            waitable,
        };
        opened.replenish();
        Ok(opened)
    }

    pub fn max_len(&self) -> usize {
        self.buffers.layout().max_len
    }

    /// Whether every send has left.
    pub fn is_idle(&self) -> bool {
        self.buffers.is_idle()
    }

    /// Readable, after [`arm`](Self::arm) has returned true, when there is something to read.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.waitable.then(|| self.queue.queue.descriptor())?
    }

    /// Clears an earlier wake-up, and says whether there is nothing to read.
    pub fn arm(&self) -> bool {
        !self.waitable || self.queue.domain.may_sleep(&self.queue.queue)
    }

    fn local_key(&self) -> Ptr {
        // SAFETY: the region is open.
        self.region.as_ref().map_or(null_mut(), |region| unsafe { (*region.raw()).mem_desc })
    }

    fn context(&mut self, number: usize) -> Ptr {
        self.contexts.as_mut_ptr().wrapping_add(number).cast()
    }

    /// Posts as many of the idle receives as the provider takes.
    fn replenish(&mut self) {
        while let Some(&number) = self.idle.last() {
            let (buffer, context) = (self.buffers.receive(number), self.context(number));
            let (start, key) = (buffer.start.cast(), self.local_key());
            // SAFETY: the buffer and its context are not in use, and outlive the endpoint.
            let code = unsafe {
                call!(self.endpoint, msg.recv(start, buffer.len, key, FI_ADDR_UNSPEC, context))
            };
            if code != 0 {
                break;
            }
            self.idle.pop();
        }
    }

    /// Sends a copy of `bytes` to `peer`, whose address `name` gives if that is needed.
    pub fn send(
        &mut self,
        peer: usize,
        name: impl FnOnce() -> Result<Vec<u8>>,
        bytes: &[u8],
    ) -> Result<(), Refusal> {
        let library = self.queue.domain.library;
        let refusal = |code: c_int| match code {
            FI_EAGAIN | libc::EINTR => Refusal::Again,
            _ => Refusal::Failed(library.failure(&format!("send a datagram to rank {peer}"), code)),
        };
        let insert = || {
            let name = name().map_err(Refusal::Failed)?;
            // A card's address starts with its GID.
            let host = name.first_chunk().copied().unwrap_or_default();
            let entry = self.absentees.attempt(host, || Entry::insert(&self.vector, &name));
            entry.unwrap_or(Err(libc::EHOSTUNREACH)).map_err(refusal)
        };
        let entry = self.entries.get(peer, insert)?;
        let to = entry.number;
        let code = if self.region.is_none() {
            // SAFETY: the provider copies the bytes, and the entry is in the vector.
            unsafe { call!(self.endpoint, msg.inject(bytes.as_ptr(), bytes.len(), to)) }
        } else {
            let buffer = self.buffers.stage(bytes, entry).ok_or(Refusal::Again)?;
            let (key, context) = (self.local_key(), self.context(buffer.number));
            // SAFETY: the buffer, its context and the entry are kept until the send is reported.
            let code = unsafe {
                call!(self.endpoint, msg.send(buffer.start, buffer.len, key, to, context))
            };
            if code != 0 {
                self.buffers.release(buffer.number);
            }
            code
        };
        if code == 0 { Ok(()) } else { Err(refusal(code.unsigned_abs() as c_int)) }
    }

    /// Reads the queue once, and says whether it had anything.
    fn read(&mut self, events: &mut Vec<PortEvent>) -> bool {
        let Self { queue, batch, buffers, contexts, idle, .. } = self;
        let take = |Completion { context, len, outcome, .. }| {
            let offset = context.addr().wrapping_sub(contexts.as_ptr().addr());
            match (offset / size_of::<fi_context2>(), outcome) {
                (number, _) if number >= buffers.count() => {}
                (number, _) if number >= buffers.layout().receives => buffers.release(number),
                // The endpoint has failed, and would only flush it again.
                (_, Err(libc::ECANCELED)) => tracing::warn!("a datagram's receive was cancelled"),
                (number, outcome) => {
                    // SAFETY: the receive has been reported.
                    let bytes = outcome.ok().and_then(|()| unsafe { buffers.arrival(number, len) });
                    events.extend(bytes.map(PortEvent::Datagram));
                    idle.push(number);
                }
            }
        };
        let found = queue.fetch(batch) && queue.read(batch, take).is_ok_and(|count| count > 0);
        self.replenish();
        found
    }

    /// Reports a bounded number of datagrams, and says whether that was all.
    pub fn drain(&mut self, events: &mut Vec<PortEvent>) -> bool {
        (0..READS).any(|_| !self.read(events))
    }

    /// Reports what has come. A datagram that comes alone does not wait for a look at the next.
    pub fn poll(&mut self, events: &mut Vec<PortEvent>) {
        let found = self.read(events);
        if std::mem::replace(&mut self.streaming, found) && found {
            self.drain(events);
        }
    }
}

fn failure(choice: &Choice, code: c_int) -> Error {
    crate::memory::pinning_failure(choice, "open a datagram endpoint", code)
}
