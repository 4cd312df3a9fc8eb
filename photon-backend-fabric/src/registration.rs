//! Memory that every port knows, and its release.
//!
//! A card checks the key for each packet. A provider on sockets checks it once per transfer, and
//! then keeps the address until the last byte has passed. So after closing the key, a release
//! reads a word from each connected peer: the answer comes down the same stream, behind any
//! transfer that had begun.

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

pub struct FabricRegistration {
    /// By port.
    pub parts: Vec<(Arc<DomainLock>, Enrolment)>,
    /// How long the release waits for peers, if it has to.
    pub patience: Option<Duration>,
    pub owner: ForkGuard,
}

impl Registration for FabricRegistration {
    fn local(&self, port: usize) -> DeviceKey {
        self.parts[port].1.local
    }

    fn remote(&self, port: usize) -> RemotePlace {
        self.parts[port].1.remote
    }
}

impl Drop for FabricRegistration {
    fn drop(&mut self) {
        let parts = std::mem::take(&mut self.parts);
        // In a forked child, a lock may be held by a thread that is not there.
        if self.owner.is_inherited() {
            return std::mem::forget(parts);
        }
        let close = |(lock, enrolment): (Arc<DomainLock>, Enrolment)| {
            lock.release(enrolment);
            lock
        };
        let locks: Vec<_> = parts.into_iter().map(close).collect();
        if let Some(patience) = self.patience.filter(|_| !DomainLock::is_interrupted()) {
            outwait_transfers(&locks, patience);
        }
    }
}

/// Returns when every transfer that peers had begun has ended, or its connection has.
fn outwait_transfers(locks: &[Arc<DomainLock>], patience: Duration) {
    static FENCES: AtomicU64 = AtomicU64::new(0);
    let (number, start) = (FENCES.fetch_add(1, Relaxed), Moment::now());
    let fence = |lock: &Arc<DomainLock>| {
        let unasked = lock.lock_with_priority().as_ref().map(|traffic| traffic.peers.known.clone());
        Fence { number, unasked: unasked.unwrap_or_default() }
    };
    let mut fences: Vec<_> = locks.iter().map(fence).collect();
    loop {
        let waited = start.elapsed();
        let mut passed = true;
        // Ports that have passed are polled too: a peer's own release may be waiting for them.
        for (lock, fence) in locks.iter().zip(&mut fences) {
            let Some(traffic) = &mut *lock.lock_with_priority() else { continue };
            passed &= fence.advance(traffic, waited >= patience);
            // The poll took what would have woken the port's own thread.
            if !traffic.read_queue() || !traffic.news.is_empty() || traffic.is_waiting() {
                lock.bell.raise();
            }
        }
        if passed {
            return;
        }
        if waited < SPIN { std::thread::yield_now() } else { std::thread::sleep(SPIN) }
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
