//! One endpoint's queues: posting, polling and sleeping.

mod datagrams;
mod links;

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use ibverbs_sys::ibv_wc;
use photon_core::backend::datagram::DatagramPort;
use photon_core::backend::{
    Atomic, Directory, LocalPlace, Port, PortEvent, Read, Refusal, RemotePlace, Token, Write,
};
use photon_core::{Result, error};
use photon_sys::clock::Moment;
use photon_sys::datagrams::{Absentees, Handles};
use photon_sys::send_queue::{Budget, Verb, token_of};
use rustix::event::epoll;
use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};

use self::links::Link;
use crate::backend::{Shared, failure};
use crate::counters::{Count, Counters};
use crate::handshake::Address;
use crate::ibv::{AsyncEvent, Chain, CompletionQueue, Datagrams, ReceiveQueue, Request, Route};
use crate::multicast::Groups;
use crate::names::{FLUSHED, completion_error, device_event};

/// The most completions that one poll takes.
const BATCH: usize = 32;
/// How long a dropped port waits for its last writes.
const LINGER: Duration = Duration::from_millis(250);

/// How often it then says that it closes, in case a datagram is lost.
const FAREWELLS: usize = 3;

// A request's id is its peer above its sequence number. The other ids lie beyond all ranks.
const DATAGRAM_IDS: u64 = 1 << 62;
const RECEIVE_ID: u64 = u64::MAX;

pub(crate) struct VerbsPort {
    // Fields are dropped in this order: the groups before the datagrams, and the links before the
    // receive queue.
    groups: Option<Groups>,
    datagrams: Datagrams,
    routes: Handles<Route>,
    absentees: Absentees,
    links: Vec<Option<Box<Link>>>,
    receives: ReceiveQueue,
    completions: Arc<CompletionQueue>,
    budget: Budget,
    chain: Chain,
    /// The peer that the chain is for.
    chained: usize,
    /// A completion that `arm` found.
    early: Option<ibv_wc>,
    /// Whether a wake-up has been asked for and not yet taken.
    armed: bool,
    /// Whether a connection has come up since the last `arm`, so that refused posts can go.
    connected: bool,
    /// The peers to which datagrams are being repeated.
    calling: Vec<usize>,
    /// The peers whose queue pairs have been halted, each with the number of full polls after
    /// which the completion queue can hold nothing from before.
    closing: Vec<(usize, u32)>,
    /// Events that arose where none could be handed over.
    unreported: Vec<PortEvent>,
    directory: Directory,
    /// Fires when a datagram is due to be repeated.
    timer: OwnedFd,
    /// An epoll set of the timer, the groups' news and, on the first port, the device's.
    slow: OwnedFd,
    takes_news: bool,
    counters: Arc<Counters>,
    shared: Arc<Shared>,
}

impl VerbsPort {
    pub fn new(shared: &Arc<Shared>, index: usize, counters: Arc<Counters>) -> io::Result<Self> {
        let (context, depths) = (&shared.context, shared.depths);
        let spread = context.rank * context.endpoints + index;
        let completions = CompletionQueue::new(&shared.domain, depths.completions(), spread)?;
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )?;
        let slow = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let news = (index == 0).then(|| shared.domain.context.news_descriptor());
        for source in news.into_iter().chain([timer.as_fd()]) {
            epoll::add(&slow, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        let room = (depths.datagram, shared.datagrams.max_len);
        Ok(Self {
            groups: shared.network.map(Groups::new),
            datagrams: Datagrams::new(&completions, &shared.path, room, DATAGRAM_IDS)?,
            routes: Handles::default(),
            absentees: Absentees::default(),
            links: (0..context.size).map(|_| None).collect(),
            receives: ReceiveQueue::new(&shared.domain, depths.receive, RECEIVE_ID)?,
            completions,
            budget: Budget::new(depths.all_sends),
            chain: Chain::new(shared.inline as usize),
            chained: 0,
            early: None,
            armed: false,
            connected: false,
            calling: Vec::new(),
            closing: Vec::new(),
            unreported: Vec::new(),
            directory: Directory::default(),
            timer,
            slow,
            takes_news: index == 0,
            counters,
            shared: shared.clone(),
        })
    }

    /// # Safety
    /// As for [`Chain::push`].
    #[inline]
    unsafe fn post(
        &mut self,
        peer: usize,
        request: &Request,
        token: Option<Token>,
        interval: u32,
    ) -> Result<(), Refusal> {
        if peer != self.chained || self.chain.is_full() {
            self.submit();
            self.chained = peer;
        }
        let link = match self.links.get_mut(peer) {
            Some(Some(link)) if link.is_up() => link,
            _ => return Err(self.refusal(peer)),
        };
        let Some(slot) =
            link.sends.push(&mut self.budget, interval, request.verb.operation(), token)
        else {
            self.counters.add(Count::SendQueueFull, 1);
            self.submit();
            return Err(Refusal::Again);
        };
        let id = (peer as u64) << 32 | u64::from(slot.sequence);
        // SAFETY: our caller makes the same promise.
        unsafe { self.chain.push(request, id, slot.signalled) };
        Ok(())
    }

    #[inline]
    fn take(&mut self, completions: &[ibv_wc], events: &mut Vec<PortEvent>) {
        let mut received = 0;
        for completion in completions {
            let id = completion.wr_id();
            let (peer, sequence) = ((id >> 32) as usize, id as u32);
            if id == RECEIVE_ID {
                received += 1;
                events.extend(
                    completion
                        .imm_data()
                        .map(|code| PortEvent::Immediate(u32::from_be(code).into())),
                );
            } else if id >= DATAGRAM_IDS {
                self.take_datagram(completion, events);
            } else if let Some((status, vendor)) = completion.error() {
                self.take_failure(peer, sequence, (status, vendor), events);
            } else if let Some(Some(link)) = self.links.get_mut(peer) {
                link.sends.complete(&mut self.budget, sequence, events);
            }
        }
        if received > 0 {
            self.counters.add(Count::Immediates, received.into());
            if let Err(error) = self.receives.replace(received) {
                self.lose_all("post receives", &error);
            }
        }
    }

    #[cold]
    fn take_failure(
        &mut self,
        peer: usize,
        sequence: u32,
        (status, vendor): (u32, u32),
        events: &mut Vec<PortEvent>,
    ) {
        self.counters.add(Count::FailedCompletions, 1);
        let Some(Some(link)) = self.links.get_mut(peer) else { return };
        if link.is_up() {
            let failed = link.sends.fault(&mut self.budget, sequence, status == FLUSHED, events);
            let error = completion_error(failed, peer, &self.shared.name, status, vendor);
            self.lose(peer, error);
        }
    }

    fn report(&self, news: &AsyncEvent) -> PortEvent {
        let device = &self.shared.domain.context.name;
        let place = match (news.port, news.peer) {
            (Some(port), _) => format!("{device}:{port}"),
            (_, Some(peer)) => format!("{device}, connection with rank {peer}"),
            _ => device.clone(),
        };
        self.counters.add(Count::DeviceEvents, 1);
        PortEvent::Device(device_event(news.code, &place))
    }
}

impl Port for VerbsPort {
    fn address(&self) -> Vec<u8> {
        let address =
            Address { queue_pair: self.datagrams.number().to_le_bytes(), ..self.shared.path.own };
        bytemuck::bytes_of(&address).to_vec()
    }

    fn describe(&self, peer: usize) -> Option<String> {
        let address =
            bytemuck::try_pod_read_unaligned::<Address>(&self.directory.known(peer)?).ok()?;
        Some(match self.links.get(peer)?.as_ref().is_some_and(|link| link.is_up()) {
            true => address.to_string(),
            false => {
                format!("{address} (as PHOTON_VERBS_DEVICE and PHOTON_VERBS_GID_INDEX choose)")
            }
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
        self.close(
            peer,
            error!(PeerLost, "the connection to rank {peer} is closed").with_peer(peer),
        );
    }

    #[inline]
    unsafe fn write(&mut self, write: &Write) -> Result<(), Refusal> {
        let verb = Verb::Write(write.immediate.map(|code| code as u32));
        let request = Request { verb, local: write.from, remote: write.to, len: write.len };
        // SAFETY: our caller makes the same promise.
        unsafe {
            self.post(write.peer, &request, token_of(write.report), self.shared.signal_interval())
        }
    }

    unsafe fn read(&mut self, read: &Read) -> Result<(), Refusal> {
        let request =
            Request { verb: Verb::Read, local: read.to, remote: read.from, len: read.len };
        // SAFETY: our caller makes the same promise.
        unsafe { self.post(read.peer, &request, Some(read.token), 1) }
    }

    unsafe fn atomic(&mut self, atomic: &Atomic) -> Result<(), Refusal> {
        let request = Request {
            verb: Verb::Atomic(atomic.operation),
            local: atomic.result,
            remote: atomic.word,
            len: 8,
        };
        // SAFETY: our caller makes the same promise.
        unsafe { self.post(atomic.peer, &request, Some(atomic.token), 1) }
    }

    #[inline]
    fn submit(&mut self) {
        if self.chain.is_empty() {
            return;
        }
        let peer = self.chained;
        let Some(pair) = self.links[peer].as_ref().and_then(|link| link.pair.as_ref()) else {
            return;
        };
        if let Err(error) = self.chain.post(pair, &self.counters) {
            self.lose(peer, failure(&format!("post to rank {peer}"), &self.shared.name, &error));
        }
    }

    fn datagrams(&mut self) -> Option<&mut dyn DatagramPort> {
        Some(self)
    }

    fn poll(&mut self, events: &mut Vec<PortEvent>) {
        self.submit();
        if let Some(completion) = self.early.take() {
            self.take(&[completion], events);
        }
        let halted = self.closing.len();
        let mut room = [MaybeUninit::uninit(); BATCH];
        let completions = self.completions.poll(&mut room).unwrap_or_else(|error| {
            self.lose_all("poll for completions", &error);
            &[]
        });
        self.take(completions, events);
        if halted > 0 {
            self.finish_closing(halted, completions.len() < BATCH);
        }
        if !self.unreported.is_empty() {
            events.append(&mut self.unreported);
        }
    }

    fn slow_progress(&mut self, events: &mut Vec<PortEvent>) -> bool {
        self.call_again();
        self.with_groups(Groups::serve);
        if self.takes_news {
            let news = std::iter::from_fn(|| self.shared.domain.context.news()).take(BATCH);
            events.extend(news.map(|news| self.report(&news)));
        }
        if self.closing.is_empty() && self.unreported.is_empty() {
            return false;
        }
        self.poll(events);
        !self.closing.is_empty()
    }

    fn arm(&mut self) -> bool {
        self.submit();
        let retry = self.budget.take_relief() | std::mem::take(&mut self.connected);
        if retry || self.early.is_some() || !self.closing.is_empty() || !self.unreported.is_empty()
        {
            return false;
        }
        // A request that has not fired still stands, and one made on top of it could fire twice.
        if !self.armed || self.completions.take_wake_up() {
            self.armed = true;
            if let Err(error) = self.completions.request_wake_up() {
                self.lose_all("ask for a wake-up", &error);
            }
        }
        // Only completions that come after the request wake anybody.
        let mut room = [MaybeUninit::uninit()];
        self.early = self.completions.poll(&mut room).ok().and_then(|found| found.first().copied());
        self.early.is_none() && self.closing.is_empty()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.completions.descriptor())
    }

    fn slow_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.slow.as_fd())
    }
}

impl Drop for VerbsPort {
    fn drop(&mut self) {
        if self.shared.domain.is_inherited() {
            return;
        }
        // An empty write needs no key, and its completion says that all before it have landed.
        let local = LocalPlace { address: std::ptr::null_mut(), key: [0; 2] };
        let last =
            Request { verb: Verb::Write(None), local, remote: RemotePlace::default(), len: 0 };
        let unsignalled = |port: &Self, peer: usize| {
            port.links[peer]
                .as_ref()
                .is_some_and(|link| link.is_up() && link.sends.ends_unsignalled())
        };
        let mut peers: Vec<_> = (0..self.links.len()).collect();
        let (start, mut events) = (Moment::now(), Vec::new());
        while !self.budget.is_idle() && start.elapsed() < LINGER.min(self.shared.context.timeout) {
            peers.retain(|&peer| {
                // SAFETY: the request names no memory.
                unsignalled(self, peer) && unsafe { self.post(peer, &last, None, 1) }.is_err()
            });
            events.clear();
            self.poll(&mut events);
            std::thread::sleep(Duration::from_micros(50));
        }
        let start = Moment::now();
        for peer in 0..self.links.len() {
            (0..FAREWELLS).for_each(|_| self.send_farewell(peer));
            while !self.datagrams.is_idle() && start.elapsed() < LINGER {
                events.clear();
                self.poll(&mut events);
                std::thread::yield_now();
            }
        }
    }
}
