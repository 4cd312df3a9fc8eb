//! Sleeping on several descriptors.

use std::os::fd::{AsFd, OwnedFd};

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
