//! An endpoint's network port, and what all its links share.

use std::collections::VecDeque;
use std::time::Duration;

use super::codes::WriteKind;
use super::mailbox::Mailbox;
use super::slabs::Slabs;
use super::staging::{Staged, Staging};
use super::windows::Windows;
use crate::backend::datagram::DatagramSupport;
use crate::backend::{
    Access, Capabilities, DeviceEvent, Directory, Immediate, Port, PortEvent, RemotePlace,
};
use crate::engine::env::Env;
use crate::rcq::Code64;
use crate::{Error, Result};

/// How many ring areas the first contact registers.
const FIRST_AREAS: usize = 4;

/// A network port, and what the whole job may ask of it.
pub struct NetworkSetup {
    /// The port.
    pub port: Box<dyn Port>,
    /// The least that the job's devices offer.
    pub capabilities: Capabilities,
    /// Whether the device, and not a CPU, carries out remote atomics.
    pub device_atomics: bool,
}

/// What a job's ranks settle on, once all have opened their networks.
#[derive(Clone, Copy)]
pub struct Terms {
    /// As in [`NetworkSetup`].
    pub capabilities: Capabilities,
    /// As in [`NetworkSetup`].
    pub device_atomics: bool,
    /// The least that the job's devices offer for datagrams.
    pub datagrams: DatagramSupport,
}

fn joins_writes(port: &dyn Port, can: &Capabilities) -> bool {
    port.joins_writes() && can.ordered_writes && can.immediate == Immediate::Bits64
}

/// What the port reports. Each but the last two is about a rank.
pub enum News {
    /// Its write has landed.
    Arrival(usize, WriteKind, Code64),
    /// A write of the link's own has ended.
    Written(usize, WriteKind, Result<()>),
    /// The fragment with this number has.
    Fragment(usize, u32, Result<()>),
    Lost(usize, Error),
    Declined(usize, Error),
    Device(DeviceEvent),
    Datagram(Vec<u8>),
}

pub struct Net {
    // First, so that the device lets go before the memory below is freed.
    port: Box<dyn Port>,
    capabilities: Capabilities,
    device_atomics: bool,
    joins_writes: bool,
    datagrams: DatagramSupport,
    /// Those from `taken` on have yet to be acted on.
    events: Vec<PortEvent>,
    taken: usize,
    staging: Staging,
    /// Each is an inbound ring area, and then the mirror of the peer's.
    pub(super) areas: Slabs,
    pub(super) windows: Windows,
    pub(super) mirrors: Windows,
    mailbox: Mailbox,
    /// The ranks whose wireup has come, but for which no ring area could be made yet.
    deferred: Vec<usize>,
    /// The ranks for which a link's own write has found the send queue full.
    blocked: VecDeque<usize>,
    /// Without immediates: the index of the contacted peer whose status block was read last.
    scanned: usize,
    /// When the heartbeat timer's next period ends.
    period_end: Duration,
    env: Env,
}

impl Net {
    pub fn new(setup: NetworkSetup, env: &Env) -> Result<Self> {
        let NetworkSetup { port, capabilities: can, device_atomics } = setup;
        let area_bytes = 2 * env.layout.rings_bytes().next_multiple_of(128);
        Ok(Self {
            mailbox: Mailbox::new(env)?,
            joins_writes: joins_writes(&*port, &can),
            port,
            capabilities: can,
            device_atomics,
            datagrams: DatagramSupport::default(),
            events: Vec::new(),
            taken: 0,
            staging: Staging::default(),
            areas: Slabs::new(area_bytes, Access::Rings, [FIRST_AREAS, env.layout.ranks]),
            windows: Windows::new(Access::Rings),
            mirrors: Windows::new(Access::Local),
            deferred: Vec::new(),
            blocked: VecDeque::new(),
            scanned: 0,
            period_end: Duration::ZERO,
            env: env.clone(),
        })
    }

    pub fn port(&self) -> &dyn Port {
        &*self.port
    }

    pub fn port_mut(&mut self) -> &mut dyn Port {
        &mut *self.port
    }

    pub fn can(&self) -> &Capabilities {
        &self.capabilities
    }

    pub fn runs_atomics(&self) -> bool {
        self.device_atomics
    }

    /// Whether a write without an immediate is free in front of one that has one.
    pub fn joins_writes(&self) -> bool {
        self.joins_writes
    }

    /// Whether peers' writes are found only by looking at the mailbox and the status blocks.
    pub fn is_scanned(&self) -> bool {
        self.capabilities.immediate == Immediate::None
    }

    pub fn address(&self) -> Vec<u8> {
        self.mailbox.address(self.env.index, &self.port.address())
    }

    pub fn start(&mut self, addresses: &Directory) -> Result<()> {
        self.port.start(self.mailbox.learn(addresses))
    }

    pub fn settle(&mut self, terms: Terms) {
        (self.capabilities, self.device_atomics) = (terms.capabilities, terms.device_atomics);
        self.joins_writes = joins_writes(&*self.port, &self.capabilities);
        self.datagrams = terms.datagrams;
    }

    pub fn datagrams(&self) -> DatagramSupport {
        self.datagrams
    }

    pub fn wireup_of(&self, rank: usize) -> Option<RemotePlace> {
        self.mailbox.read(rank)
    }

    /// Whether a wireup has come since the last call, on a device without immediates.
    pub fn take_wireup_flag(&self) -> bool {
        self.mailbox.take_flag()
    }

    pub(super) fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    pub fn env(&self) -> &Env {
        &self.env
    }

    /// A staging slot for a peer that has `held` already, unless that is its share.
    pub fn stage(&mut self, held: usize) -> Result<Option<Staged>> {
        self.staging.take(held, &self.env)
    }

    pub fn unstage(&mut self, staged: Option<Staged>) {
        staged.inspect(|&staged| self.staging.give(staged));
    }

    /// Polls the port, and says whether there is news. All of it has to be taken.
    pub fn poll(&mut self) -> bool {
        self.port.poll(&mut self.events);
        !self.events.is_empty()
    }

    #[inline(always)]
    pub fn take_news(&mut self) -> Option<News> {
        let Some(event) = self.events.get_mut(self.taken) else {
            // What is left of the events owns nothing.
            self.events.drain(..).for_each(std::mem::forget);
            self.taken = 0;
            return None;
        };
        self.taken += 1;
        Some(match std::mem::replace(event, PortEvent::Immediate(0)) {
            PortEvent::Immediate(bits) => {
                let code = Code64::decode(bits);
                News::Arrival(code.low.rank.into(), WriteKind::of_code(code.low), code)
            }
            PortEvent::Done(token, result) => match WriteKind::of_number(token as u32) {
                Some(kind) => News::Written((token >> 32) as usize, kind, result),
                None => News::Fragment((token >> 32) as usize, token as u32, result),
            },
            PortEvent::Lost(rank, error) => News::Lost(rank, error),
            PortEvent::Declined(rank, error) => News::Declined(rank, error),
            PortEvent::Device(event) => News::Device(event),
            PortEvent::Datagram(packet) => News::Datagram(packet),
        })
    }

    /// The port's slow work. Returns true if it is due again soon.
    pub fn slow_progress(&mut self) -> bool {
        self.port.slow_progress(&mut self.events)
    }

    /// Whether one of so many periods of the timeout has ended. If so, the next one starts.
    pub fn take_period(&mut self, periods: u32) -> bool {
        let now = self.env.host.now();
        let ended = now >= self.period_end;
        if ended {
            self.period_end = now + self.env.limits.timeout / periods;
        }
        ended
    }

    pub fn period_end(&self) -> Duration {
        self.period_end
    }

    pub fn defer_wireup(&mut self, rank: usize) {
        self.deferred.push(rank);
    }

    pub fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    pub fn take_deferred(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.deferred)
    }

    pub(super) fn block(&mut self, rank: usize) {
        self.blocked.push_back(rank);
    }

    pub fn blocked(&self) -> usize {
        self.blocked.len()
    }

    pub fn take_blocked(&mut self) -> Option<usize> {
        self.blocked.pop_front()
    }

    /// Which of `contacted` peers is next to have its status block read.
    pub fn next_to_scan(&mut self, contacted: usize) -> usize {
        self.scanned = (self.scanned + 1) % contacted;
        self.scanned
    }
}
