//! Memory that every port knows, and its release.
//!
//! A card checks the key for each packet. A provider on sockets checks it once per transfer, and
//! then keeps the address until the last byte has passed. So after closing the key, a release
//! reads a word from each connected peer: the answer comes down the same stream, behind any
//! transfer that had begun. Where there is no such stream the keys are *fragile*, and the core
//! takes them back from peers before they are closed.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use photon_core::backend::{DeviceKey, Registration, RemotePlace};
use photon_sys::ForkGuard;
use photon_sys::clock::Moment;

use crate::address::Address;
use crate::domain_lock::DomainLock;
use crate::memory::Enrolment;
use crate::operations::Waiter;
use crate::traffic::Traffic;
use crate::transfer::{self, Transfer};

/// How long a release spins before it sleeps between polls.
const SPIN: Duration = Duration::from_micros(200);

type Fences = Vec<(Arc<DomainLock>, Fence)>;

pub struct FabricRegistration {
    /// By port.
    pub parts: Vec<(Arc<DomainLock>, Enrolment)>,
    /// How long the release waits for peers, if it has to.
    pub patience: Option<Duration>,
    owner: ForkGuard,
    /// Once the keys are closed: each port's part in that wait, and when it began.
    fences: Option<(Fences, Moment)>,
}

impl FabricRegistration {
    /// One that none of so many ports knows yet.
    pub fn new(ports: usize) -> Self {
        let (parts, owner) = (Vec::with_capacity(ports), ForkGuard::this_process());
        Self { parts, patience: None, owner, fences: None }
    }

    fn close_keys(&mut self) {
        static FENCES: AtomicU64 = AtomicU64::new(0);
        let waits = self.patience.is_some() && !DomainLock::is_interrupted();
        let (number, mut fences) = (FENCES.fetch_add(1, Relaxed), Vec::new());
        for (lock, enrolment) in self.parts.drain(..) {
            lock.release(enrolment);
            if waits {
                let known = lock.lock_with_priority().as_ref().map(|it| it.peers.known.clone());
                fences.push((lock, Fence { number, unasked: known.unwrap_or_default() }));
            }
        }
        self.fences = waits.then(|| (fences, Moment::now()));
    }
}

impl Registration for FabricRegistration {
    fn local(&self, port: usize) -> DeviceKey {
        self.parts[port].1.local
    }

    fn remote(&self, port: usize) -> RemotePlace {
        self.parts[port].1.remote
    }

    /// It is over when every transfer that peers had begun has ended, or its connection has.
    fn release(&mut self) -> bool {
        // In a forked child, a lock may be held by a thread that is not there.
        if self.owner.is_inherited() {
            std::mem::forget((std::mem::take(&mut self.parts), self.fences.take()));
        } else if !self.parts.is_empty() {
            self.close_keys();
        }
        let Some(((fences, start), patience)) = self.fences.as_mut().zip(self.patience) else {
            return true;
        };
        let (up, mut passed) = (start.elapsed() >= patience, true);
        // Ports that have passed are polled too: a peer's own release may be waiting for them.
        for (lock, fence) in fences {
            let Some(traffic) = &mut *lock.lock_with_priority() else { continue };
            passed &= fence.advance(traffic, up);
            // The poll took what would have woken the port's own thread.
            if !traffic.read_queue() || !traffic.news.is_empty() || traffic.is_waiting() {
                lock.bell.raise();
            }
        }
        passed
    }
}

impl Drop for FabricRegistration {
    fn drop(&mut self) {
        while !self.release() {
            let spins = self.fences.as_ref().is_some_and(|(_, start)| start.elapsed() < SPIN);
            if spins { std::thread::yield_now() } else { std::thread::sleep(SPIN) }
        }
    }
}

/// One port's part in a release.
struct Fence {
    number: u64,
    /// Peers to which the read has yet to be posted.
    unasked: Vec<usize>,
}

impl Fence {
    /// Returns whether all peers have answered. If time is `up`, the silent ones are cut off.
    fn advance(&mut self, traffic: &mut Traffic, up: bool) -> bool {
        self.unasked.retain(|&peer| !ask(traffic, peer, self.number));
        traffic.poll();
        // A lost peer answers nothing, and the core may be unable to disconnect it just now.
        for peer in
            traffic.operations.holding_up(self.number).into_iter().chain(self.unasked.clone())
        {
            if up {
                traffic.lose(peer, "it did not answer when a region was released");
            }
            if traffic.peers.entry(peer).lost {
                traffic.disconnect(peer);
            }
        }
        self.unasked.is_empty() && !traffic.operations.is_fencing(self.number)
    }
}

/// Posts the read to `peer`. Returns false if it has to be tried again.
fn ask(traffic: &mut Traffic, peer: usize, fence: u64) -> bool {
    let entry = traffic.directory.get(peer).unwrap_or_default();
    let Some(remote) = Address::decode(&entry).map(|address| address.beacon) else { return true };
    let read = Transfer { local: traffic.scratch(), remote, len: size_of::<u64>() };
    // SAFETY: the scratch word stays registered for as long as the port.
    let posted =
        traffic.post(peer, Waiter::Fence(fence), |route| unsafe { transfer::read(route, &read) });
    if traffic.peers.entry(peer).lost {
        traffic.disconnect(peer);
        return true;
    }
    // Where no connection is up, no transfer is under way.
    posted.is_ok()
        || traffic.peers.entry(peer).declined
        || traffic.peers.awaited.iter().any(|&(awaited, _)| awaited == peer)
}
