//! The thread that works a real device for one job's clients.

mod exchange;
mod member;
mod requests;

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use photon_backend_shm::Socket;
use photon_core::Result;
use photon_core::backend::Backend;
use photon_sys::backend::Context;
use photon_sys::{EventFd, Poller, lock};
use rustix::event::epoll::{self, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::exchange::Exchange;
use self::member::Member;
use crate::messages::{Command, Membership, News, answer};
use crate::pipe::Line;
use crate::routes::Slot;
use crate::{Device, Network};

/// How long the thread stays awake after its last work.
const AWAKE: Duration = Duration::from_micros(100);
/// How often it looks at its sockets while it is awake, and at a device that needs timers.
const TICK: Duration = Duration::from_millis(1);
/// Posts that find no room, and a device with nothing to sleep on, are looked at ever less often.
const SLOWEST_TICK: Duration = Duration::from_millis(16);
/// How often slow progress is made unasked, and a connection that was declined is tried again.
const PERIOD: Duration = Duration::from_millis(100);
/// A yield that takes a tick has given a time slice to a process that computes, whereas a sleeper runs as
/// soon as it is woken. So the next waits do not yield.
const SLEEPS_PER_LOST_SLICE: u32 = 256;
/// How long it goes on sending for clients that have all gone.
const LINGER: Duration = Duration::from_secs(1);

/// A client that asks to join.
pub struct Arrival {
    pub socket: Socket,
    pub membership: Membership,
    pub arena: OwnedFd,
}

/// How other threads reach a relay.
pub struct Inbox {
    /// `None` once it takes no more clients.
    pub arrivals: Mutex<Option<Vec<Arrival>>>,
    pub stop: AtomicBool,
    pub alarm: EventFd,
}

/// What a descriptor is ready for.
#[derive(Clone, Copy)]
enum Source {
    Inbox,
    Device,
    Requests(Slot),
    /// With the port's index.
    Bell(Slot, usize),
}

impl Source {
    fn token(self) -> u64 {
        match self {
            Self::Inbox => 0,
            Self::Device => 1,
            Self::Requests(slot) => u64::from(slot) << 16 | 2,
            Self::Bell(slot, index) => u64::from(slot) << 16 | (3 + index as u64),
        }
    }

    fn of(token: u64) -> Self {
        match token as u16 {
            0 => Self::Inbox,
            1 => Self::Device,
            2 => Self::Requests((token >> 16) as Slot),
            bell => Self::Bell((token >> 16) as Slot, usize::from(bell) - 3),
        }
    }
}

/// The fields are in closing order: the ports let go before the members' memory does.
struct Relay {
    /// Until the job starts. Then its ports are in the exchanges.
    device: Option<Device>,
    /// Until then, by slot: the lines of the ports that are open.
    lines: Vec<Vec<Line<News, Command>>>,
    exchanges: Vec<Exchange>,
    /// By slot.
    members: Vec<Member>,
    backend: Arc<dyn Backend>,
    endpoints: usize,
    timeout: Duration,
    poller: Poller,
    inbox: Arc<Inbox>,
    /// Whether a port wants slow progress at every tick.
    timers: bool,
}

/// Opens the device for the client that is first in `inbox`, and serves until all have gone.
pub fn run(first: &Membership, inbox: &Arc<Inbox>, network: &dyn Network) {
    match Relay::open(first, inbox, network) {
        Ok(relay) => relay.serve(),
        Err(error) => {
            tracing::warn!(%error, "the proxy cannot open its network");
            let arrivals = lock(&inbox.arrivals).take().unwrap_or_default();
            arrivals.iter().for_each(|it| _ = answer::<()>(&it.socket, Err(error.clone())));
        }
    }
    lock(&inbox.arrivals).take();
}

impl Relay {
    fn open(first: &Membership, inbox: &Arc<Inbox>, network: &dyn Network) -> Result<Self> {
        let Membership { job, rank, size, endpoints, one_host, timeout, .. } = *first;
        let (local_rank, local_size, settings) = (0, 1, network.settings());
        let context = Context {
            rank,
            size,
            local_rank,
            local_size,
            endpoints,
            job,
            one_host,
            timeout,
            settings,
        };
        let backend: Arc<dyn Backend> = network.open(&context, &first.choice)?.into();
        let ports = (0..endpoints).map(|index| backend.open_port(index)).collect::<Result<_>>()?;
        let (device, poller) = (Some(Device::new(&backend, ports, rank)?), Poller::new()?);
        poller.add(&inbox.alarm, Source::Inbox.token(), EventFlags::IN)?;
        let (lines, exchanges, members, timers) = Default::default();
        let inbox = inbox.clone();
        Ok(Self {
            device,
            lines,
            exchanges,
            members,
            backend,
            endpoints,
            timeout,
            poller,
            inbox,
            timers,
        })
    }

    fn serve(mut self) {
        let start = Instant::now();
        let (mut lively, mut looked, mut period) = (start, start, start);
        let (mut interval, mut sleeps_owed, mut deserted) = (TICK, 0u32, None);
        self.look();
        while !self.inbox.stop.load(SeqCst) {
            let worked =
                self.exchanges.iter_mut().fold(false, |any, it| it.work(&self.members) | any);
            let now = Instant::now();
            let mut is_due = now - looked >= TICK;
            if worked {
                (lively, interval) = (now, TICK);
            } else if now - lively < AWAKE && sleeps_owed == 0 {
                std::thread::yield_now();
                sleeps_owed = if now.elapsed() >= TICK { SLEEPS_PER_LOST_SLICE } else { 0 };
            } else {
                sleeps_owed = sleeps_owed.saturating_sub(1);
                // A long write over TCP arrives with no event before its end.
                match self.sleep(interval) {
                    true => lively = Instant::now(),
                    false => interval = (interval * 2).min(SLOWEST_TICK),
                }
                is_due = true;
            }
            if !is_due {
                continue;
            }
            looked = now;
            if now - period >= PERIOD {
                (period, self.timers) = (now, true);
                self.exchanges.iter_mut().for_each(Exchange::redial);
            }
            self.look();
            if self.members.iter().all(|member| member.contact.is_none()) {
                let waited = now - *deserted.get_or_insert(now);
                let mut arrivals = lock(&self.inbox.arrivals);
                let is_behind = waited < LINGER && self.exchanges.iter().any(Exchange::is_behind);
                if !is_behind && arrivals.as_ref().is_none_or(Vec::is_empty) {
                    return *arrivals = None;
                }
            }
        }
    }

    /// Sleeps until there is work, and says whether there is. What gives no sign gets a look after `interval`.
    fn sleep(&mut self, interval: Duration) -> bool {
        let mut woken = true;
        if self.exchanges.iter_mut().all(Exchange::arm) {
            // The ports are watched only now, or each packet would cost its sender a wake-up.
            let ports = self.exchanges.iter().filter_map(|it| it.trunk.port.descriptor());
            let mut set: Vec<_> =
                ports.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
            let is_blind =
                set.len() < self.exchanges.len() || self.exchanges.iter().any(Exchange::is_behind);
            set.push(PollFd::new(&self.poller.0, PollFlags::IN));
            let longest = match (self.timers, is_blind) {
                (true, _) => TICK,
                (false, true) => interval,
                (false, false) => PERIOD,
            };
            woken = poll(&mut set, Timespec::try_from(longest).ok().as_ref()) != Ok(0);
        }
        self.exchanges.iter().for_each(Exchange::disarm);
        woken
    }

    /// Does what needs system calls: arrivals, requests, departures and the ports' slow work.
    fn look(&mut self) {
        let mut ready = [MaybeUninit::uninit(); 64];
        let ready = epoll::wait(&self.poller.0, &mut ready, Some(&Timespec::default()));
        for event in ready.iter().flat_map(|(ready, _)| ready.iter()) {
            match Source::of({ event.data }.u64()) {
                Source::Inbox => {
                    self.inbox.alarm.clear();
                    let arrivals = lock(&self.inbox.arrivals).as_mut().map(std::mem::take);
                    arrivals.into_iter().flatten().for_each(|arrival| self.admit(arrival));
                }
                Source::Device => self.timers = true,
                Source::Requests(slot) => self.attend(slot).unwrap_or_else(|_| self.dismiss(slot)),
                Source::Bell(slot, index) => self.answer_bell(slot, index),
            }
        }
        if self.timers {
            self.timers = self.exchanges.iter_mut().fold(false, |any, it| it.slow_progress() | any);
        }
    }

    fn answer_bell(&mut self, slot: Slot, index: usize) {
        let at = usize::from(slot);
        // Before the start it says only that the client has given up.
        let Some(exchange) = self.exchanges.get_mut(index) else { return self.dismiss(slot) };
        if exchange.extensions[at].line.as_ref().is_some_and(|line| !line.answer_bell()) {
            exchange.close(slot, &self.members[at]);
            if self.exchanges.iter().all(|exchange| exchange.extensions[at].line.is_none()) {
                self.dismiss(slot);
            }
        }
    }

    fn dismiss(&mut self, slot: Slot) {
        let at = usize::from(slot);
        self.exchanges.iter_mut().for_each(|exchange| exchange.close(slot, &self.members[at]));
        self.lines.get_mut(at).into_iter().for_each(Vec::clear);
        self.members[at].contact = None;
    }
}
