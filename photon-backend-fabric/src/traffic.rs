//! One port's state: its peers, its open operations, and the events that it has yet to hand over.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use photon_core::backend::{DeviceEventKind, Directory, LocalPlace, PortEvent};
use photon_core::{Error, Result, error, make};
use photon_sys::occupy_standard_descriptors;

use crate::INTERFACE;
use crate::address::Address;
use crate::choice::Choice;
use crate::connections::{Change, Excuse};
use crate::memory::Enrolment;
use crate::object::{Batch, Completion};
use crate::operations::{Operation, Operations, Waiter};
use crate::peers::Peers;
use crate::posting::{Held, PEER_DEPTH};
use crate::wire::{Links, Wire};

/// How often a busy port looks for new and broken connections, which costs two system calls.
const SLOW_PROGRESS_INTERVAL: Duration = Duration::from_millis(1);
/// The same while it makes a connection itself.
const DIALLING_INTERVAL: Duration = Duration::from_micros(100);
const POLLS_PER_CLOCK: u32 = 16;
/// How long a provider may try to make a broken connection anew.
const RECONNECT_TIME: Duration = Duration::from_secs(1);

/// What a port has done so far.
#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub writes: u64,
    pub reads: u64,
    pub atomics: u64,
    pub immediates: u64,
    pub lost_peers: u64,
}

/// Two registered words: peers read the first, and what this port reads goes to the second.
pub struct Beacon {
    pub enrolment: Enrolment,
    pub words: Box<[std::sync::atomic::AtomicU64; 2]>,
}

/// The fields are in closing order: the provider lets go of contexts and memory first.
pub struct Traffic {
    pub wire: Wire,
    pub operations: Operations,
    beacon: Beacon,
    pub peers: Peers,
    pub held: Held,
    pub directory: Directory,
    /// Events for the core, oldest first.
    pub news: Vec<PortEvent>,
    pub counters: Counters,
    /// Peers whose loss is announced once the completion queue is empty, so that the core first
    /// learns of all that they wrote.
    losses: Vec<(usize, Error)>,
    changes: Vec<Change>,
    /// Not on the stack, of which the TCP provider's own poll takes 12 KiB.
    batch: Box<Batch>,
    pub choice: Choice,
    timeout: Duration,
    last_slow_progress: Instant,
    polls: u32,
    broken: bool,
}

// SAFETY: `changes` points only at this port's own endpoints, and is empty between calls. The
// batch's pointers are its own contexts.
unsafe impl Send for Traffic {}

impl Traffic {
    pub fn new(wire: Wire, beacon: Beacon, choice: Choice, timeout: Duration) -> Self {
        Self {
            wire,
            operations: Operations::default(),
            beacon,
            peers: Peers::default(),
            held: Held::default(),
            directory: Directory::default(),
            news: Vec::new(),
            counters: Counters::default(),
            losses: Vec::new(),
            changes: Vec::new(),
            batch: Box::new(Batch::new()),
            choice,
            timeout,
            last_slow_progress: Instant::now(),
            polls: 0,
            broken: false,
        }
    }

    pub fn address(&self, datagrams: &[u8]) -> Vec<u8> {
        Address { beacon: self.beacon.enrolment.remote, datagrams, name: &self.wire.name }.encode()
    }

    /// Where `peer` is, for an error's text.
    pub fn whereabouts(&self, peer: usize) -> Option<String> {
        Address::decode(&self.directory.known(peer)?).map(|address| address.text())
    }

    /// Where a read of a peer's beacon goes.
    pub fn scratch(&self) -> LocalPlace {
        LocalPlace {
            address: self.beacon.words[1].as_ptr().cast(),
            key: self.beacon.enrolment.local,
        }
    }

    pub fn connect(&mut self, peer: usize) -> Result<()> {
        let entry = self.directory.get(peer)?;
        let Some(name) = Address::decode(&entry).map(|address| address.padded_name()) else {
            return Err(error!(InvalidArgument, "rank {peer} has no libfabric address"));
        };
        if self.peers.get(peer).is_some_and(|known| !known.declined || known.lost) {
            return Ok(());
        }
        occupy_standard_descriptors();
        let started = match &mut self.wire.links {
            Links::Connections(connections) => connections.dial(peer, &name).map(|()| {
                self.peers.entry(peer).declined = false;
                self.peers.start_waiting(peer);
            }),
            Links::Datagrams(..) if self.peers.get(peer).is_some() => {
                self.peers.entry(peer).declined = false;
                Ok(())
            }
            Links::Datagrams(datagrams, _) => datagrams.insert(&name).map(|number| {
                let entry = self.peers.entry(peer);
                (entry.endpoint, entry.number) = (datagrams.endpoint.raw(), number);
            }),
        };
        match started {
            Err(code @ (libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => {
                let what = format!("connect to rank {peer}");
                return Err(self.choice.library.failure(&what, code).with_peer(peer));
            }
            Err(code) => self.lose(peer, &self.choice.library.explain(code)),
            Ok(()) => {}
        }
        Ok(())
    }

    /// Makes progress, and adds what it finds to the news. Returns whether the queue was empty.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        // First, so that no event waits for it.
        let progressed = (self.is_waiting() || self.polls.is_multiple_of(POLLS_PER_CLOCK))
            && self.slow_progress_if_due();
        self.read_queue() && !progressed
    }

    #[inline(never)]
    fn slow_progress_if_due(&mut self) -> bool {
        let interval = if self.is_waiting() { DIALLING_INTERVAL } else { SLOW_PROGRESS_INTERVAL };
        let due = self.last_slow_progress.elapsed() >= interval;
        if due {
            self.slow_progress();
        }
        due
    }

    #[inline(always)]
    pub fn read_queue(&mut self) -> bool {
        self.post_held();
        let found = self.wire.queue.fetch(&mut self.batch);
        let unposted = matches!(&self.wire.links, Links::Datagrams(_, idle) if !idle.is_empty());
        !(found || unposted || !self.losses.is_empty()) || self.digest()
    }

    /// Turns the batch into news, and returns whether it was empty.
    #[inline(never)]
    fn digest(&mut self) -> bool {
        let Self { wire: Wire { queue, links, .. }, operations, peers, news, counters, .. } = self;
        let mut failures = Vec::new();
        let count = queue.read(
            &self.batch,
            #[inline(always)]
            |Completion { context, immediate, outcome, .. }| {
                if let Some(immediate) = immediate {
                    counters.immediates += 1;
                    news.push(PortEvent::Immediate(immediate));
                }
                match links {
                    Links::Datagrams(datagrams, idle) if datagrams.is_receive(context) => {
                        return idle.push(context.expose_provenance());
                    }
                    _ if immediate.is_some() => return,
                    _ => {}
                }
                // SAFETY: the provider reports each context once.
                let Some(operation) = (unsafe { operations.end(context) }) else { return };
                peers.entry(operation.peer).open -= 1;
                match (outcome, operation.waiter) {
                    (Ok(()), Waiter::Token(token)) => news.push(PortEvent::Done(token, Ok(()))),
                    (Ok(()), _) => {}
                    (Err(code), _) => failures.push((operation, code)),
                }
            },
        );
        if let Links::Datagrams(datagrams, idle) = links {
            datagrams.replenish(idle);
        }
        if !failures.is_empty() {
            failures.into_iter().for_each(|(operation, code)| self.fail(operation, code));
        }
        let empty = count.unwrap_or_else(|code| self.break_down(code)) == 0;
        if empty && !self.losses.is_empty() {
            self.news.extend(self.losses.drain(..).map(|(peer, why)| PortEvent::Lost(peer, why)));
        }
        empty
    }

    #[cold]
    fn fail(&mut self, Operation { peer, waiter }: Operation, code: c_int) {
        let why = match code {
            libc::ECANCELED | libc::ENOTCONN => "the connection was closed".to_owned(),
            _ => self.choice.library.explain(code),
        };
        if let Waiter::Token(token) = waiter {
            let error = self.loss(peer, &why);
            self.news.push(PortEvent::Done(token, Err(error)));
        }
        match self.wire.links {
            // The socket may still hold what the peer wrote; its end is reported after that.
            Links::Connections(_) if [libc::EPIPE, libc::ECONNRESET].contains(&code) => {
                self.peers.entry(peer).endpoint = null_mut();
            }
            _ => self.lose(peer, &why),
        }
    }

    /// Gives up on all peers, because the completion queue failed. Returns no entries.
    #[cold]
    fn break_down(&mut self, code: c_int) -> usize {
        let why = format!("the completion queue failed: {}", self.choice.library.explain(code));
        if !std::mem::replace(&mut self.broken, true) {
            let event =
                make::device_event(DeviceEventKind::CompletionQueueError, code as u32, &why);
            self.news.push(PortEvent::Device(event));
        }
        self.peers.known.clone().into_iter().for_each(|peer| self.lose(peer, &why));
        0
    }

    /// Passes on an error that belongs to no operation, such as a failed answer to a peer that has died.
    #[cold]
    fn report_error(&mut self, code: c_int, detail: c_int) {
        let Choice { library, provider, .. } = &self.choice;
        let (name, place, why) = (&provider.name, self.choice.place(), library.explain(code));
        let what = format!("{name} on {place}: {why} (its own code is {detail})");
        let event = make::device_event(DeviceEventKind::QueuePairError, code.unsigned_abs(), &what);
        self.news.push(PortEvent::Device(event));
    }

    /// Looks after connections, and the device's own errors.
    pub fn slow_progress(&mut self) {
        self.last_slow_progress = Instant::now();
        if let Links::Connections(connections) = &mut self.wire.links {
            connections.serve(&mut self.changes);
            self.apply_changes();
        }
        while let Links::Datagrams(datagrams, _) = &self.wire.links
            && let Some((code, detail)) = datagrams.take_error()
        {
            self.report_error(code, detail);
        }
        if self.is_waiting() {
            self.lose_overdue();
        }
    }

    #[inline(never)]
    fn lose_overdue(&mut self) {
        while let Some((peer, waited)) = self.overdue() {
            self.lose(peer, &format!("no answer in {waited:.1?}"));
        }
    }

    /// Whether a connection is being made, which has a time limit.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        !self.peers.awaited.is_empty()
    }

    /// A peer whose connection has taken too long.
    fn overdue(&mut self) -> Option<(usize, Duration)> {
        (0..self.peers.awaited.len()).find_map(|index| {
            let (peer, since) = self.peers.awaited[index];
            let broke = self.choice.provider.reconnects() && self.peers.entry(peer).reached;
            // A little before the core's own limit, which could not name the address.
            let limit =
                self.timeout.mul_f32(0.9).min(if broke { RECONNECT_TIME } else { self.timeout });
            (since.elapsed() >= limit).then_some((peer, limit))
        })
    }

    #[inline(never)]
    fn apply_changes(&mut self) {
        for change in std::mem::take(&mut self.changes) {
            match change {
                Change::Up(peer, endpoint) => {
                    self.peers.stop_waiting(peer);
                    let entry = self.peers.entry(peer);
                    if !entry.lost {
                        (entry.endpoint, entry.reached, entry.declined) = (endpoint, true, false);
                    }
                }
                Change::Refused(peer, Excuse::Full) => {
                    let error = error!(
                        Exhausted,
                        "rank {peer} has reached its limit of open files; raise it with `ulimit -n`"
                    );
                    self.decline(peer, error);
                }
                Change::Refused(peer, Excuse::CallAgain) => {
                    self.peers.entry(peer).declined = true;
                    if let Err(error) = self.connect(peer) {
                        self.peers.entry(peer).declined = false;
                        self.decline(peer, error);
                    }
                }
                Change::Down(peer, None) => self.lose(peer, "the connection was closed"),
                Change::Down(peer, Some(code)) => {
                    self.lose(peer, &self.choice.library.explain(code))
                }
            }
        }
    }

    /// Prepares for sleep, and says whether nothing is left to do first.
    pub fn arm(&mut self, has_descriptor: bool) -> bool {
        let quiet = match &mut self.wire.links {
            Links::Connections(connections) => {
                let quiet = connections.arm(&mut self.changes) && self.changes.is_empty();
                self.apply_changes();
                quiet && self.read_queue()
            }
            Links::Datagrams(..) => {
                // An immediate may arrive inside either call, so the one that can tell comes last.
                self.read_queue()
                    && (!has_descriptor || self.wire.queue.domain.may_sleep(&self.wire.queue.queue))
            }
        };
        quiet && self.news.is_empty() && self.held.is_empty()
    }

    /// What to try about a peer on another host that was never reached.
    pub fn remedy(&mut self, peer: usize) -> Option<String> {
        let reached = self.peers.get(peer).is_some_and(|peer| peer.reached);
        let name = INTERFACE.name;
        (!reached && !self.choice.ip.is_some_and(|ip| ip.is_loopback())).then(|| {
            format!("if it is running, check the firewall, or choose the network with {name}")
        })
    }

    pub fn loss(&mut self, peer: usize, why: &str) -> Error {
        let verb = if self.peers.entry(peer).reached { "lost" } else { "cannot reach" };
        let address = self.whereabouts(peer).unwrap_or_default();
        let remedy = self.remedy(peer).map(|remedy| format!("; {remedy}")).unwrap_or_default();
        let (provider, place) = (&self.choice.provider.name, self.choice.place());
        error!(
            PeerLost,
            "{verb} rank {peer} at {address}, over {provider} on {place}: {why}{remedy}"
        )
        .with_peer(peer)
    }

    /// Tells the core, once, that the first connection to `peer` lacked a descriptor.
    #[cold]
    pub fn decline(&mut self, peer: usize, error: Error) {
        self.peers.stop_waiting(peer);
        if !std::mem::replace(&mut self.peers.entry(peer).declined, true) {
            self.news.push(PortEvent::Declined(peer, error));
        }
    }

    /// Posts nothing more to `peer`, and tells the core, once.
    #[cold]
    pub fn lose(&mut self, peer: usize, why: &str) {
        if self.bar(peer) {
            self.counters.lost_peers += 1;
            let error = self.loss(peer, why);
            self.losses.push((peer, error));
        }
    }

    /// Posts nothing more to `peer`, and returns whether that is new.
    fn bar(&mut self, peer: usize) -> bool {
        self.peers.stop_waiting(peer);
        let entry = self.peers.entry(peer);
        entry.endpoint = null_mut();
        !std::mem::replace(&mut entry.lost, true)
    }

    /// Closes the way to `peer`, and ends all that is open to it.
    pub fn disconnect(&mut self, peer: usize) {
        self.bar(peer);
        self.post_held();
        if let Links::Connections(connections) = &mut self.wire.links {
            connections.cut(peer);
        }
        // What has already succeeded is reported so.
        for _ in 0..PEER_DEPTH {
            if self.peers.entry(peer).open == 0 || self.read_queue() {
                break;
            }
        }
        self.peers.entry(peer).open = 0;
        let error = self.loss(peer, "it was given up with this operation unfinished");
        let tokens = self.operations.give_up(peer).into_iter();
        self.news.extend(tokens.map(|token| PortEvent::Done(token, Err(error.clone()))));
    }
}
