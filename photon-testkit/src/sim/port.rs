//! The `Backend` and `Port` of one rank: the contract's checks, and the refusals.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use photon_core::backend::datagram::{DatagramPort, DatagramSupport};
use photon_core::backend::{
    Access, Atomic, Atomics, Attribute, Backend, Capabilities, DeviceKey, Directory, Immediate,
    LocalPlace, Port, PortEvent, Read, Refusal, Registration, RemotePlace, Report, Write,
};
use photon_core::{Result, error, make};
use rustix::event::{EventfdFlags, eventfd};

use super::datagrams::Side;
use super::flight::{Flight, Work};
use super::memory::{Area, snapshot};
use super::state::{End, Phase, Queues, State, lost};
use super::{Damage, Network};

/// The most events that one poll hands over.
const BATCH: usize = 32;

pub(super) struct Device {
    pub network: Network,
    pub rank: usize,
}

impl Backend for Device {
    fn name(&self) -> &'static str {
        "sim"
    }

    fn capabilities(&self) -> Capabilities {
        self.network.lock().capabilities
    }

    fn datagrams(&self) -> DatagramSupport {
        self.network.lock().switch.offer.support
    }

    fn open_port(&self, index: usize) -> Result<Box<dyn Port>> {
        let mut state = self.network.lock();
        let node = &state.nodes[self.rank];
        let in_turn = index == node.ports.len() && node.counts.registrations == 0;
        state.require(self.rank, in_turn, "a port is opened out of order or after a registration");
        let queues = Queues::default();
        let attention = queues.attention.clone();
        state.nodes[self.rank].ports.push(queues);
        Ok(Box::new(SimPort {
            network: self.network.clone(),
            end: (self.rank, index),
            attention,
            datagrams: (state.switch.offer.support.max_len > 0)
                .then(|| Side { network: self.network.clone(), end: (self.rank, index) }),
            directory: None,
            descriptor: state.faults.descriptors.then(OnceLock::new),
        }))
    }

    /// It takes any length, so that short tests come to it.
    unsafe fn borrow(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Option<Box<dyn Registration>> {
        // SAFETY: the caller's.
        (!len.is_multiple_of(3)).then(|| unsafe { self.register(start, len, access) }.ok())?
    }

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<Box<dyn Registration>> {
        let mut state = self.network.lock();
        state.require(self.rank, len > 0, "a registration is empty");
        let every = state.faults.fail_registration_every;
        let counts = &mut state.nodes[self.rank].counts;
        counts.registrations += 1;
        if counts.registrations.is_multiple_of(every) {
            return Err(error!(Exhausted, "cannot register {len} bytes: a simulated fault"));
        }
        counts.registered_bytes += len as u64;
        let area = state.areas.insert(self.rank, start.as_ptr() as usize, len, access);
        Ok(Box::new(Registered { network: self.network.clone(), area }))
    }

    fn attributes(&self) -> Vec<Attribute> {
        vec![make::fixed("posts", self.network.counts(self.rank).posts())]
    }
}

struct Registered {
    network: Network,
    area: Area,
}

impl Registration for Registered {
    fn local(&self, port: usize) -> DeviceKey {
        self.area.local(port)
    }

    fn remote(&self, port: usize) -> RemotePlace {
        self.area.remote(port)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let mut state = self.network.lock();
        state.areas.remove(self.area.id);
        state.nodes[self.area.rank].counts.registered_bytes -= self.area.len as u64;
    }
}

struct SimPort {
    network: Network,
    end: End,
    attention: Arc<AtomicBool>,
    datagrams: Option<Side>,
    directory: Option<Directory>,
    descriptor: Option<OnceLock<Arc<OwnedFd>>>,
}

impl SimPort {
    fn eventfd(&self) -> Option<&Arc<OwnedFd>> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let make = || Arc::new(eventfd(0, flags).expect("a descriptor for a simulated port"));
        Some(self.descriptor.as_ref()?.get_or_init(make))
    }

    #[track_caller]
    fn check_local(&self, state: &mut State, place: LocalPlace, len: usize) -> (usize, DeviceKey) {
        let covered = state.areas.covers(self.end, place.key, place.address as usize, len);
        state.require(self.end.0, covered, "a local key does not cover the memory on this port");
        (place.address as usize, place.key)
    }

    /// Refuses the operation, or puts it on its link.
    fn post(&self, state: &mut State, peer: usize, mut flight: Flight) -> Result<(), Refusal> {
        let (rank, faults, len) = (self.end.0, state.faults, flight.len());
        let sized = (1..=state.capabilities.max_transfer).contains(&len);
        state.require(rank, sized, "a transfer is empty or beyond the largest size");
        let link = state.routes.get(&(self.end, peer)).copied();
        state.require(rank, link.is_some(), "a post comes before connect");
        let link = link.unwrap_or_default();
        let phase = state.links[link].phase;
        if phase == Phase::Broken {
            return Err(Refusal::Failed(lost(peer)));
        }
        let full = state.links[link].flights.len() >= faults.depth
            || state.queues(self.end).held >= faults.depth.saturating_mul(4);
        let unlucky = faults.again_one_in > 0 && state.random.u32(..faults.again_one_in) == 0;
        let counts = &mut state.nodes[rank].counts;
        if phase == Phase::Connecting || full || unlucky {
            counts.again += 1;
            return Err(Refusal::Again);
        }
        if (counts.posts() + counts.failed + 1).is_multiple_of(faults.fail_post_every) {
            counts.failed += 1;
            let error = error!(Transport, "a post to rank {peer} failed: a simulated fault");
            return Err(Refusal::Failed(error.with_peer(peer)));
        }
        counts.bytes += len as u64;
        let mut hit = false;
        if let Some(tamper) = faults.tamper.filter(|t| flight.is_write() && len >= t.min_len) {
            state.eligible += 1;
            if state.eligible.is_multiple_of(tamper.every) {
                counts.tampered += 1;
                flight.spoil(tamper.damage);
                hit = true;
            }
        }
        if faults.tamper.is_some_and(|t| t.damage == Damage::Replay) && (hit || flight.is_atomic())
        {
            // SAFETY: the source of a write that is being posted.
            let echo = unsafe { flight.echo() };
            if let Some(echo) = if hit { state.links[link].echo.replace(echo) } else { Some(echo) }
            {
                state.links[link].flights.push(echo);
                state.queues(self.end).held += 1;
            }
        }
        flight.due = state.links[link].clock + u64::from(state.random.u32(..=faults.delay));
        state.links[link].flights.push(flight);
        state.queues(self.end).held += 1;
        state.activate(link);
        Ok(())
    }
}

fn address((rank, index): End) -> Vec<u8> {
    [rank as u32, index as u32].map(u32::to_le_bytes).concat()
}

impl Port for SimPort {
    fn address(&self) -> Vec<u8> {
        address(self.end)
    }

    fn start(&mut self, directory: Directory) -> Result<()> {
        let mut state = self.network.lock();
        let whole = directory.len() == state.nodes.len();
        state.require(self.end.0, whole, "the directory is not that of this job");
        state.require(self.end.0, self.directory.is_none(), "start is called twice");
        self.directory = Some(directory);
        Ok(())
    }

    fn connect(&mut self, peer: usize) -> Result<()> {
        let entry = self.directory.as_ref().map(|directory| directory.get(peer)).transpose()?;
        let mut state = self.network.lock();
        state.require(self.end.0, entry.is_some(), "connect comes before start");
        let right = entry.is_none_or(|entry| entry == address((peer, self.end.1)));
        state.require(self.end.0, right, "the directory is not that of this port index");
        state.connect(self.end, peer);
        Ok(())
    }

    fn disconnect(&mut self, peer: usize) {
        let mut state = self.network.lock();
        if let Some(&link) = state.routes.get(&(self.end, peer)) {
            state.sever(link, false);
        }
    }

    unsafe fn write(&mut self, write: &Write) -> Result<(), Refusal> {
        let &Write { peer, from, to, len, immediate, report } = write;
        let (state, rank) = (&mut *self.network.lock(), self.end.0);
        let can = state.capabilities;
        let fits = immediate.is_none_or(|value| match can.immediate {
            Immediate::None => false,
            Immediate::Bits32 => value >> 32 == 0,
            Immediate::Bits64 => true,
        });
        state.require(rank, fits, "an immediate is wider than the device carries");
        let reportable = can.ordered_writes || matches!(report, Report::Delivered(_));
        state.require(rank, reportable, "an unordered write does not ask for Report::Delivered");
        let token = match report {
            Report::Never => None,
            Report::SourceFree(token) | Report::Delivered(token) => Some(token),
        };
        let report_early = matches!(report, Report::SourceFree(_)) && state.random.bool();
        let work = Work::Write { immediate, report_early, damage: None };
        let mut flight = Flight::new(work, (from.address as usize, from.key), to, len, token);
        if len <= can.inline {
            // SAFETY: an inline source outlives the call.
            flight.taken = Some(unsafe { snapshot(from.address as usize, len) });
        } else {
            self.check_local(state, from, len);
        }
        self.post(state, peer, flight).map(|()| state.nodes[rank].counts.writes += 1)
    }

    unsafe fn read(&mut self, read: &Read) -> Result<(), Refusal> {
        let &Read { peer, from, to, len, token } = read;
        let (state, rank) = (&mut *self.network.lock(), self.end.0);
        let bits = from.address as usize | to.address as usize | len;
        let aligned = bits.is_multiple_of(state.capabilities.read_alignment);
        state.require(rank, aligned, "a read is not aligned");
        let local = self.check_local(state, to, len);
        let flight = Flight::new(Work::Read, local, from, len, Some(token));
        self.post(state, peer, flight).map(|()| state.nodes[rank].counts.reads += 1)
    }

    unsafe fn atomic(&mut self, atomic: &Atomic) -> Result<(), Refusal> {
        let &Atomic { peer, word, operation, result, token } = atomic;
        let (state, rank) = (&mut *self.network.lock(), self.end.0);
        let offered = state.capabilities.atomics != Atomics::None;
        state.require(rank, offered, "an atomic is posted to a device that has none");
        let aligned = (word.address | result.address as u64).is_multiple_of(8);
        state.require(rank, aligned, "an atomic is not aligned");
        let local = self.check_local(state, result, 32);
        let flight = Flight::new(Work::Atomic(operation), local, word, 8, Some(token));
        self.post(state, peer, flight).map(|()| state.nodes[rank].counts.atomics += 1)
    }

    fn poll(&mut self, events: &mut Vec<PortEvent>) {
        if !self.attention.load(Relaxed) {
            return;
        }
        let mut state = self.network.lock();
        state.poll(self.end);
        let queues = state.queues(self.end);
        events.extend(queues.events.drain(..queues.events.len().min(BATCH)));
        self.attention.store(!queues.events.is_empty() || !queues.active.is_empty(), Relaxed);
    }

    fn datagrams(&mut self) -> Option<&mut dyn DatagramPort> {
        self.datagrams.as_mut().map(|side| side as _)
    }

    fn joins_writes(&self) -> bool {
        self.network.lock().capabilities.costly_posts
    }

    fn arm(&mut self) -> bool {
        let descriptor = self.eventfd();
        if let Some(descriptor) = descriptor {
            let _ = rustix::io::read(descriptor, &mut [0; 8]);
        }
        let mut state = self.network.lock();
        let queues = state.queues(self.end);
        let idle = queues.events.is_empty() && queues.active.is_empty();
        if idle {
            queues.armed = descriptor.cloned();
        }
        idle
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.eventfd().map(|descriptor| descriptor.as_fd())
    }
}

impl Drop for SimPort {
    fn drop(&mut self) {
        self.network.lock().close(self.end);
    }
}
