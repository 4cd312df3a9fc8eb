//! Sleeping on several descriptors.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use photon_core::Result;
use rustix::event::epoll;

use crate::os_error;

/// A set of descriptors to sleep on.
pub struct Poller(pub OwnedFd);

impl Poller {
    /// An empty set.
    pub fn new() -> Result<Self> {
        let created = epoll::create(epoll::CreateFlags::CLOEXEC);
        created.map(Self).map_err(|errno| os_error("create an epoll descriptor", errno))
    }

    /// Watches `descriptor`, whose events come with `token`.
    pub fn add(&self, descriptor: impl AsFd, token: u64, flags: epoll::EventFlags) -> Result<()> {
        epoll::add(&self.0, descriptor, epoll::EventData::new_u64(token), flags)
            .map_err(|errno| os_error("watch a descriptor", errno))
    }
}

/// A descriptor that is in a [`Poller`] only while somebody may be asleep on that.
///
/// The kernel tells every set of each packet, on the sender's time, and wakes whoever sleeps there.
#[derive(Default)]
pub struct Watch {
    watched: AtomicBool,
}

impl Watch {
    /// Adds `descriptor` to `poller` unless it is there, and says whether it is now. Calls do not overlap.
    pub fn start(&self, poller: &Poller, descriptor: impl AsFd, token: u64) -> bool {
        let watched = self.watched.load(Relaxed)
            || poller.add(descriptor, token, epoll::EventFlags::IN).is_ok();
        self.watched.store(watched, Relaxed);
        watched
    }

    /// Takes it out again.
    pub fn stop(&self, poller: &Poller, descriptor: impl AsFd) {
        if self.watched.swap(false, Relaxed) {
            let _ = epoll::delete(&poller.0, descriptor);
        }
    }
}
