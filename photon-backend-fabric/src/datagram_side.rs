//! Who looks for a port's datagrams: its polls while they come and go, and otherwise the progress thread.
//!
//! A sleeper is woken by that thread too. To give it one descriptor for both endpoints would nest
//! TCP's in another set, which the kernel would tell of every packet.

use std::os::fd::{AsFd, BorrowedFd};

use photon_core::Result;
use photon_core::backend::{Directory, PortEvent, Refusal};
use photon_sys::backend::Context;
use photon_sys::{Poller, Watch};
use rustix::event::epoll::EventFlags;

use crate::DATAGRAMS;
use crate::address::Address;
use crate::choice::Choice;
use crate::unreliable::Unreliable;

pub struct DatagramSide {
    pub endpoint: Unreliable,
    pub directory: Directory,
    /// The port's slow descriptor: its bell, and the endpoint unless a poll is sure to come.
    slow: Poller,
    watch: Watch,
    polled: bool,
}

impl DatagramSide {
    /// None if there is no datagram endpoint to be had, so that connections stand in.
    pub fn open(choice: &Choice, context: &Context, bell: BorrowedFd) -> Result<Option<Box<Self>>> {
        context.settings.check(&DATAGRAMS)?;
        let opened = Unreliable::open(choice, context);
        let opened = opened.inspect_err(|why| tracing::info!("datagrams use connections: {why}"));
        let Ok(endpoint) = opened else { return Ok(None) };
        let (directory, slow, watch) = (Directory::default(), Poller::new()?, Watch::default());
        slow.add(bell, 0, EventFlags::IN)?;
        let mut side = Box::new(Self { endpoint, directory, slow, watch, polled: false });
        Ok(side.arm().then_some(side))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.slow.0.as_fd()
    }

    pub fn needs_polls(&self) -> bool {
        self.polled || !self.endpoint.is_idle()
    }

    /// Has the next datagram wake the progress thread, and says whether none is waiting.
    pub fn arm(&mut self) -> bool {
        let watch = |descriptor| self.watch.start(&self.slow, descriptor, 0);
        self.endpoint.descriptor().is_none_or(watch) && self.endpoint.arm()
    }

    /// Returns false if [`slow_progress`](Self::slow_progress) has work that no descriptor shows.
    pub fn set_polled(&mut self, polled: bool) -> bool {
        !std::mem::replace(&mut self.polled, polled) || polled || self.arm()
    }

    /// Reports what has come, and says whether there may be more that no descriptor shows.
    pub fn slow_progress(&mut self, events: &mut Vec<PortEvent>) -> bool {
        let drained = self.endpoint.drain(events);
        if !self.polled {
            return !(drained && self.arm());
        }
        // The caller goes on to poll, and arms the port before it leaves it alone.
        self.endpoint.descriptor().into_iter().for_each(|it| self.watch.stop(&self.slow, it));
        false
    }

    pub fn send(&mut self, peer: usize, bytes: &[u8]) -> Result<(), Refusal> {
        let name = || {
            let entry = self.directory.glance(peer)?;
            Ok(Address::decode(&entry).map_or(Vec::new(), |address| address.datagrams.to_vec()))
        };
        self.endpoint.send(peer, name, bytes)
    }

    /// Makes progress for a port that closes, and says whether a send has yet to leave.
    pub fn is_sending(&mut self) -> bool {
        self.endpoint.drain(&mut Vec::new());
        !self.endpoint.is_idle()
    }
}
