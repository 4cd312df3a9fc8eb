//! One of Photon's endpoints: posting, polling and sleeping.
//!
//! All its connections share one dispatcher for transfers and one for connection events. Cookies
//! say whose an event is, so nothing depends on the order between connections or dispatchers.

mod datagrams;
mod links;

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use photon_core::backend::datagram::DatagramPort;
use photon_core::backend::{
    Atomic, Directory, LocalPlace, Port, PortEvent, Read, Refusal, RemotePlace, Token, Write,
};
use photon_core::{Result, error};
use photon_sys::clock::Moment;
use photon_sys::send_queue::{Budget, Verb, token_of};

use self::links::{Link, State};
use crate::backend::{Counters, Notice, Shared, failure};
use crate::dat::abi::{self, Event};
use crate::dat::{Datagrams, Dispatcher, Inbox, Listener, Outcome, Queues, SocketAddress};
use crate::names::{device_event, transfer_error};

/// The most events that one poll takes.
const BATCH: u32 = 32;
/// One in this many small writes asks for an event.
const SIGNAL_INTERVAL: u32 = 32;
/// How long a dropped port waits for its last writes.
const LINGER: Duration = Duration::from_millis(250);

// A post's cookie is its peer above its sequence number. A receive's is one of these, plus the
// peer or the receive's number.
const OWN_RECEIVE: u64 = 1 << 62;
const SHARED_RECEIVE: u64 = 1 << 63;
/// A datagram's is this, plus the number of its buffer.
const DATAGRAM: u64 = 3 << 62;

/// What peers need in order to connect.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Address {
    socket: SocketAddress,
    qualifier: [u8; 2],
    /// Those of the UD endpoint, or zero.
    lid: [u8; 2],
    queue_pair: [u8; 4],
}

pub(crate) struct DaplPort {
    // Fields are dropped in this order: all that uses the queues before the queues.
    datagrams: Option<Box<Datagrams>>,
    links: Vec<Option<Box<Link>>>,
    listener: Listener,
    queues: Queues,
    budget: Budget,
    /// The peer of each DAT endpoint. None is freed before the port, so no id is used twice.
    owners: HashMap<usize, usize>,
    /// The peers that have not yet accepted.
    calling: Vec<usize>,
    /// The peers that have been halted, each with the number of full polls after which the
    /// dispatcher can hold nothing from before.
    closing: Vec<(usize, u32)>,
    directory: Directory,
    index: usize,
    shared: Arc<Shared>,
}

/// Only the port adds to its counters, so this needs no locked instruction.
fn count(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed) + amount, Relaxed);
}

impl DaplPort {
    pub fn new(shared: &Arc<Shared>, index: usize) -> Outcome<Self> {
        let Shared { adapter, context, plan, .. } = &**shared;
        // Each peer brings a request, and two connections that begin and end.
        let connection_events =
            (5 * context.size as u32 + 64).min(adapter.limits.max_events as u32);
        let inbox = (plan.notice == Notice::Message)
            .then(|| Inbox::new(adapter, plan.receive, SHARED_RECEIVE));
        let mut queues = Queues {
            inbox: inbox.transpose()?,
            transfers: Dispatcher::new(adapter, plan.events, abi::TRANSFER_EVENTS, false)?,
            connections: Dispatcher::new(
                adapter,
                connection_events,
                abi::CONNECTION_EVENTS,
                index == 0,
            )?,
            adapter: adapter.clone(),
        };
        let seed = context.job.wrapping_add((context.rank * context.endpoints + index) as u64);
        let listener = Listener::new(&queues, seed)?;
        Ok(Self {
            datagrams: datagrams::open(shared, &mut queues, &listener),
            links: (0..context.size).map(|_| None).collect(),
            listener,
            queues,
            budget: Budget::new(plan.all_sends),
            owners: HashMap::new(),
            calling: Vec::new(),
            closing: Vec::new(),
            directory: Directory::default(),
            index,
            shared: shared.clone(),
        })
    }

    fn counters(&self) -> &Counters {
        &self.shared.counters[self.index]
    }

    /// # Safety
    /// The local memory stays registered until the post has ended.
    #[inline]
    unsafe fn post(
        &mut self,
        peer: usize,
        verb: Verb,
        bytes: (LocalPlace, RemotePlace, usize),
        token: Option<Token>,
    ) -> Result<(), Refusal> {
        let link = self.links.get_mut(peer).and_then(Option::as_deref_mut);
        let link = link.ok_or_else(|| {
            Refusal::Failed(error!(InvalidArgument, "rank {peer} is not connected"))
        })?;
        let endpoint = match (&link.state, &link.outgoing) {
            (State::Up, Some(endpoint)) => endpoint,
            (State::Closed { reason, .. }, _) => return Err(Refusal::Failed(reason.clone())),
            _ => return Err(Refusal::Again),
        };
        let operation = verb.operation();
        let interval = if bytes.2 == 0 { 1 } else { SIGNAL_INTERVAL };
        let slot =
            link.sends.push(&mut self.budget, interval, operation, token).ok_or(Refusal::Again)?;
        // SAFETY: our caller vouches for the memory, and the send queue has the endpoint's depth.
        let posted = unsafe {
            endpoint.post(
                verb,
                bytes,
                (peer as u64) << 32 | u64::from(slot.sequence),
                slot.signalled,
            )
        };
        let with_message = matches!(verb, Verb::Write(Some(_))) && self.queues.inbox.is_some();
        count(&self.counters().work_requests, 1 + u64::from(with_message));
        count(&self.counters().signalled_requests, slot.signalled.into());
        // The providers' own records are not to be trusted after a refusal, so the link ends.
        if let Err(cause) = posted {
            let (what, adapter) = (operation.name(), &self.shared.adapter.name);
            self.lose(
                peer,
                error!(PeerLost, "cannot post {what} to rank {peer} on {adapter}: {cause}"),
            );
        }
        Ok(())
    }

    #[inline]
    fn take(&mut self, event: &Event, events: &mut Vec<PortEvent>) {
        let Event { number, cookie, status, .. } = *event;
        if number != abi::TRANSFER_EVENT && number != abi::IB_TRANSFER_EVENT {
            return events.push(PortEvent::Device(device_event(event, &self.shared.adapter.name)));
        }
        if cookie >= OWN_RECEIVE {
            return self.take_receive(event, events);
        }
        let (peer, sequence) = ((cookie >> 32) as usize, cookie as u32);
        let Some(Some(link)) = self.links.get_mut(peer) else { return };
        if status == 0 {
            return link.sends.complete(&mut self.budget, sequence, events);
        }
        if matches!(link.state, State::Up) {
            let flushed = status == abi::FLUSHED;
            let failed = link.sends.fault(&mut self.budget, sequence, flushed, events);
            let error = transfer_error(failed, peer, &self.shared.adapter.name, status);
            self.lose(peer, error);
        }
    }

    fn take_receive(&mut self, event: &Event, events: &mut Vec<PortEvent>) {
        if event.cookie >= DATAGRAM {
            let bytes = self.datagrams.as_mut().and_then(|datagrams| datagrams.complete(event));
            return events.extend(bytes.map(PortEvent::Datagram));
        }
        let (immediate, replaced) = match &self.queues.inbox {
            Some(inbox) => (inbox.immediate(event.cookie), inbox.listen(event.cookie)),
            None => {
                let link = self.links.get(event.cookie as u32 as usize).and_then(Option::as_deref);
                let open = link.filter(|link| {
                    event.status == 0 && !matches!(link.state, State::Closed { .. })
                });
                let endpoint = open.and_then(|link| link.incoming.as_ref());
                (
                    u32::from_le(event.extension.immediate),
                    endpoint.map_or(Ok(()), |endpoint| endpoint.listen(event.cookie)),
                )
            }
        };
        if event.status == 0 {
            events.push(PortEvent::Immediate(immediate.into()));
            count(&self.counters().immediates_received, 1);
        }
        match replaced {
            Err(cause) if self.queues.inbox.is_some() => self.lose_all("post a receive", cause),
            Err(cause) => self.lose(
                event.cookie as u32 as usize,
                failure("post a receive", &self.shared.adapter.name, cause),
            ),
            Ok(()) => {}
        }
    }
}

impl Port for DaplPort {
    fn address(&self) -> Vec<u8> {
        let (lid, queue_pair) = self.datagrams.as_ref().map_or((0, 0), |it| it.address());
        let address = Address {
            socket: self.shared.adapter.address,
            qualifier: self.listener.qualifier.to_le_bytes(),
            lid: lid.to_le_bytes(),
            queue_pair: queue_pair.to_le_bytes(),
        };
        bytemuck::bytes_of(&address).to_vec()
    }

    fn describe(&self, peer: usize) -> Option<String> {
        let address =
            bytemuck::try_pod_read_unaligned::<Address>(&self.directory.known(peer)?).ok()?;
        let address = address.socket.ip();
        Some(match self.links.get(peer)?.as_ref().map(|link| &link.state) {
            Some(State::Up) => address.to_string(),
            _ => format!("{address} (as PHOTON_DAPL_ADAPTER chooses)"),
        })
    }

    fn start(&mut self, directory: Directory) -> Result<()> {
        self.directory = directory;
        Ok(())
    }

    fn connect(&mut self, peer: usize) -> Result<()> {
        self.call(peer)
    }

    fn disconnect(&mut self, peer: usize) {
        let reason = error!(PeerLost, "the connection to rank {peer} is closed");
        self.close(peer, reason, false);
    }

    unsafe fn write(&mut self, write: &Write) -> Result<(), Refusal> {
        let Write { peer, from, to, len, immediate, report } = *write;
        // SAFETY: our caller makes the same promise, as no write is inline.
        unsafe {
            self.post(
                peer,
                Verb::Write(immediate.map(|code| code as u32)),
                (from, to, len),
                token_of(report),
            )
        }
    }

    unsafe fn read(&mut self, read: &Read) -> Result<(), Refusal> {
        // SAFETY: our caller makes the same promise.
        unsafe {
            self.post(read.peer, Verb::Read, (read.to, read.from, read.len), Some(read.token))
        }
    }

    unsafe fn atomic(&mut self, atomic: &Atomic) -> Result<(), Refusal> {
        let Atomic { peer, word, operation, result, token } = *atomic;
        // SAFETY: our caller makes the same promise.
        unsafe { self.post(peer, Verb::Atomic(operation), (result, word, 8), Some(token)) }
    }

    fn datagrams(&mut self) -> Option<&mut dyn DatagramPort> {
        self.datagrams.is_some().then_some(self)
    }

    fn poll(&mut self, events: &mut Vec<PortEvent>) {
        self.queues.transfers.rest();
        let halted = self.closing.len();
        let drained = (0..BATCH).any(|_| match self.queues.transfers.next() {
            Ok(Some(event)) => {
                self.take(&event, events);
                false
            }
            Ok(None) => true,
            Err(cause) => {
                self.lose_all("take an event", cause);
                true
            }
        });
        if halted > 0 {
            self.finish_closing(halted, drained, events);
        }
    }

    fn slow_progress(&mut self, events: &mut Vec<PortEvent>) -> bool {
        let quiet = self.queues.connections.arm();
        for _ in 0..BATCH {
            let Ok(Some(event)) = self.queues.connections.next() else { break };
            self.take_connection_event(&event, events);
        }
        while let Some(event) = self.queues.connections.next_error() {
            events.push(PortEvent::Device(device_event(&event, &self.shared.adapter.name)));
        }
        self.give_up_on_silent_peers();
        if !self.closing.is_empty() {
            self.poll(events);
        }
        !(quiet && self.calling.is_empty() && self.closing.is_empty())
    }

    fn arm(&mut self) -> bool {
        !self.budget.take_relief() && self.closing.is_empty() && self.queues.transfers.arm()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.queues.transfers.descriptor())
    }

    fn slow_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.queues.connections.descriptor())
    }
}

impl Drop for DaplPort {
    fn drop(&mut self) {
        if self.shared.adapter.is_inherited() {
            return;
        }
        let end = Moment::now() + LINGER.min(self.shared.context.timeout);
        let nothing =
            (LocalPlace { address: std::ptr::null_mut(), key: [0; 2] }, RemotePlace::default(), 0);
        let is_idle = |port: &Self| {
            port.budget.is_idle() && port.datagrams.as_ref().is_none_or(|it| it.is_idle())
        };
        while !is_idle(self) && Moment::now() < end {
            for peer in 0..self.links.len() {
                if self.links[peer].as_ref().is_some_and(|link| link.sends.ends_unsignalled()) {
                    // SAFETY: an empty write names no memory. Its event says that all before it
                    // have landed, and if it is refused, the next round tries again.
                    let _ = unsafe { self.post(peer, Verb::Write(None), nothing, None) };
                }
            }
            self.poll(&mut Vec::new());
            std::thread::sleep(Duration::from_micros(50));
        }
        // `cma` frees an endpoint with its completions still queued, and follows them when it frees
        // the next. So all are halted, and their completions taken, before the first is freed.
        self.links.iter().flatten().for_each(|link| link.halt());
        while let Ok(Some(_)) = self.queues.transfers.next() {}
    }
}
