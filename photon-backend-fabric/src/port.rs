//! The [`Port`] of the contract.

use std::cell::RefCell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use corosensei::stack::DefaultStack;
use photon_core::backend::datagram::{DatagramPort, Destination};
use photon_core::backend::{
    Access, Atomic, Atomics, Capabilities, Directory, Port, PortEvent, Read, Refusal, Report, Write,
};
use photon_core::{Result, error};
use photon_sys::backend::Context;
use photon_sys::clock::Moment;
use photon_sys::{EventFd, ForkGuard};

use crate::choice::Choice;
use crate::datagram_side::DatagramSide;
use crate::domain_lock::DomainLock;
use crate::memory::pinning_failure;
use crate::operations::Waiter;
use crate::provider::Provider;
use crate::signals::shielded;
use crate::traffic::{Beacon, Traffic};
use crate::transfer::{self, Transfer};
use crate::wire::Wire;

/// How long a dropped port waits for posted operations.
const LINGER: Duration = Duration::from_millis(250);
/// The size of a port's own stack, of which only the used pages are ever resident.
const STACK_BYTES: usize = 1 << 20;

pub struct FabricPort {
    datagrams: Option<Box<DatagramSide>>,
    /// Whether a poll looks for datagrams.
    polls_datagrams: bool,
    pub lock: Arc<DomainLock>,
    address: Vec<u8>,
    descriptor: Option<OwnedFd>,
    provider: Provider,
    capabilities: Capabilities,
    /// Whether a write may be held.
    holding: bool,
    /// Whether somebody may be asleep who would not notice what a call adds to the news.
    armed: bool,
    owner: ForkGuard,
    /// The provider runs on this, since one of its frames can be most of what a caller has.
    stack: RefCell<DefaultStack>,
}

impl FabricPort {
    pub fn open(choice: &Choice, context: &Context) -> Result<Self> {
        let (wire, registrar) = Wire::open(choice, context)?;
        let system = |error: std::io::Error| {
            choice.library.failure("open a port", error.raw_os_error().unwrap_or(libc::EIO))
        };
        let descriptor = wire.descriptor().map_err(system)?;
        let bell = EventFd::new().map_err(|error| system(error.into()))?;
        let words: Box<[_; 2]> = Box::default();
        // SAFETY: the beacon drops the enrolment before the words, which are atomics.
        let enrolment = unsafe {
            registrar.register(NonNull::from(&*words).cast(), size_of_val(&*words), Access::Remote)
        };
        let enrolment =
            enrolment.map_err(|code| pinning_failure(choice, "register a page", code))?;
        let beacon = Beacon { enrolment, words };
        let traffic = Traffic::new(wire, beacon, choice.clone(), context.timeout);
        let datagrams = DatagramSide::open(choice, context, bell.as_fd())?;
        Ok(Self {
            address: traffic.address(datagrams.as_ref().map_or(&[], |side| &side.endpoint.name)),
            datagrams,
            polls_datagrams: false,
            lock: Arc::new(DomainLock::new(traffic, registrar, bell)),
            descriptor,
            provider: choice.provider.clone(),
            capabilities: choice.capabilities,
            holding: false,
            armed: false,
            owner: ForkGuard::this_process(),
            stack: DefaultStack::new(STACK_BYTES).map_err(system)?.into(),
        })
    }

    /// The longest datagram that it takes, or 0.
    pub fn datagram_len(&self) -> usize {
        self.datagrams.as_ref().map_or(0, |side| side.endpoint.max_len())
    }

    #[inline(never)]
    fn with_datagrams<T>(&mut self, work: impl FnOnce(&mut DatagramSide) -> T) -> Option<T> {
        let side = self.datagrams.as_mut()?;
        let result = corosensei::on_stack(self.stack.get_mut(), || work(side));
        self.polls_datagrams = side.needs_polls();
        Some(result)
    }

    #[inline(always)]
    fn with<T>(&self, work: impl FnOnce(&mut Traffic) -> T) -> T {
        corosensei::on_stack(&mut *self.stack.borrow_mut(), || {
            work(
                self.lock
                    .lock_for_port()
                    .as_mut()
                    .expect("only dropping the port takes its traffic"),
            )
        })
    }

    /// Wakes a sleeper after a call that may have ended an operation on the spot, or left work for
    /// `slow_progress`: the provider's descriptor shows neither.
    #[inline]
    fn disarm(&mut self) {
        if std::mem::take(&mut self.armed) {
            self.lock.bell.raise();
        }
    }

    #[inline]
    fn posted(&mut self, result: Result<(), Refusal>) -> Result<(), Refusal> {
        if result.is_err() {
            self.disarm();
        }
        result
    }
}

impl Port for FabricPort {
    fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    fn describe(&self, peer: usize) -> Option<String> {
        self.with(|traffic| {
            let address = traffic.whereabouts(peer)?;
            Some(match traffic.remedy(peer) {
                Some(remedy) => format!("{address} ({remedy})"),
                None => address,
            })
        })
    }

    fn start(&mut self, directory: Directory) -> Result<()> {
        self.with_datagrams(|side| side.directory = directory.clone());
        self.with(|traffic| traffic.directory = directory);
        Ok(())
    }

    fn connect(&mut self, peer: usize) -> Result<()> {
        let result = self.with(|traffic| traffic.connect(peer));
        self.lock.bell.raise();
        result
    }

    fn disconnect(&mut self, peer: usize) {
        self.with(|traffic| traffic.disconnect(peer));
        self.lock.bell.raise();
    }

    unsafe fn write(&mut self, write: &Write) -> Result<(), Refusal> {
        let result;
        (result, self.holding) = self.with(
            #[inline(always)]
            |traffic| {
                // SAFETY: as the caller promises.
                let result = unsafe { traffic.write(write) };
                (result.inspect(|()| traffic.counters.writes += 1), !traffic.held.is_empty())
            },
        );
        if matches!(write.report, Report::SourceFree(_)) {
            self.disarm();
        }
        self.posted(result)
    }

    unsafe fn read(&mut self, read: &Read) -> Result<(), Refusal> {
        let transfer = Transfer { local: read.to, remote: read.from, len: read.len };
        // SAFETY: the caller keeps the destination registered.
        let post = |route| unsafe { transfer::read(route, &transfer) };
        let result = self.with(|traffic| {
            let posted = traffic.post(read.peer, Waiter::Token(read.token), post);
            posted.inspect(|()| traffic.counters.reads += 1)
        });
        self.posted(result)
    }

    unsafe fn atomic(&mut self, atomic: &Atomic) -> Result<(), Refusal> {
        if self.capabilities.atomics == Atomics::None {
            let error = error!(Unavailable, "the provider {} has no atomics", self.provider.name);
            return Err(Refusal::Failed(error));
        }
        // SAFETY: the provider has atomics, and the caller keeps the result registered.
        let post = |route| unsafe { transfer::atomic(route, atomic) };
        let result = self.with(|traffic| {
            let posted = traffic.post(atomic.peer, Waiter::Token(atomic.token), post);
            posted.inspect(|()| traffic.counters.atomics += 1)
        });
        self.posted(result)
    }

    fn submit(&mut self) {
        if std::mem::take(&mut self.holding) {
            self.with(Traffic::post_held);
        }
    }

    fn joins_writes(&self) -> bool {
        self.with(|traffic| traffic.wire.parts > 1)
    }

    fn datagrams(&mut self) -> Option<&mut dyn DatagramPort> {
        self.datagrams.is_some().then_some(self)
    }

    fn poll(&mut self, events: &mut Vec<PortEvent>) {
        self.armed = false;
        if self.polls_datagrams {
            self.with_datagrams(|side| side.endpoint.poll(events));
        }
        self.with(|traffic| {
            traffic.poll();
            match (traffic.news.is_empty(), events.is_empty()) {
                (true, _) => {}
                (false, true) => std::mem::swap(events, &mut traffic.news),
                (false, false) => events.append(&mut traffic.news),
            }
        });
    }

    fn slow_progress(&mut self, events: &mut Vec<PortEvent>) -> bool {
        self.lock.bell.clear();
        let has_datagrams = self.with_datagrams(|side| side.slow_progress(events)) == Some(true);
        self.with(|traffic| {
            traffic.slow_progress();
            let more = !traffic.read_queue() || traffic.is_waiting();
            events.append(&mut traffic.news);
            more || has_datagrams
        })
    }

    fn arm(&mut self) -> bool {
        self.armed = (!self.polls_datagrams
            || self.with_datagrams(DatagramSide::arm) == Some(true))
            && self.with(|traffic| traffic.arm(self.descriptor.is_some()));
        self.armed
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.descriptor.as_ref().map(AsFd::as_fd)
    }

    fn slow_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.datagrams.as_ref().map_or(self.lock.bell.as_fd(), |side| side.descriptor()))
    }
}

impl DatagramPort for FabricPort {
    fn send(&mut self, to: Destination, bytes: &[u8]) -> Result<(), Refusal> {
        let sent = match to {
            Destination::Rank(peer) => self.with_datagrams(|side| side.send(peer, bytes)),
            Destination::Group(_) => None,
        };
        let none = || error!(Unavailable, "{} has no multicast", self.provider.name);
        sent.unwrap_or_else(|| Err(Refusal::Failed(none())))
    }

    fn set_polled(&mut self, polled: bool) {
        if self.with_datagrams(|side| side.set_polled(polled)) == Some(false) {
            self.lock.bell.raise();
        }
    }
}

impl Drop for FabricPort {
    fn drop(&mut self) {
        if self.owner.is_inherited() {
            return std::mem::forget(self.lock.clone());
        }
        let start = Moment::now();
        while self.with(|traffic| !traffic.poll() || traffic.operations.open() > 0)
            && start.elapsed() < LINGER
        {
            std::thread::yield_now();
        }
        while self.with_datagrams(DatagramSide::is_sending) == Some(true)
            && start.elapsed() < LINGER
        {
            std::thread::yield_now();
        }
        corosensei::on_stack(self.stack.get_mut(), || {
            shielded(|| (self.datagrams, *self.lock.lock_for_port()) = (None, None))
        });
    }
}
