//! A port's datagrams: the way to a peer, and the program's own, to ranks and to groups.

use std::io;

use ibverbs_sys::ibv_wc;
use photon_core::backend::datagram::{DatagramPort, Destination, GroupId};
use photon_core::backend::{PortEvent, Refusal};
use photon_core::{Error, error};

use super::VerbsPort;
use crate::backend::failure;
use crate::counters::Count;
use crate::handshake::Address;
use crate::ibv::{Purpose, Route};
use crate::multicast::{Groups, Home};

impl VerbsPort {
    /// Sends `bytes` to `peer`, and says whether the queue had room.
    pub(super) fn send_datagram(
        &mut self,
        peer: usize,
        purpose: Purpose,
        bytes: &[u8],
    ) -> io::Result<bool> {
        let route = self.routes.get(peer, || {
            let address = self.directory.glance(peer).map_err(io::Error::other)?;
            let address: &Address =
                bytemuck::try_from_bytes(&address).map_err(|_| io::ErrorKind::AddrNotAvailable)?;
            let make = || Route::new(&self.shared.domain, &self.shared.path, address);
            // A handshake has pauses of its own, and a time limit.
            let route = match purpose {
                Purpose::Handshake => make(),
                Purpose::Program => self
                    .absentees
                    .attempt(address.gid, make)
                    .ok_or(io::ErrorKind::HostUnreachable)?,
            };
            route.inspect(|_| self.counters.add(Count::AddressHandles, 1))
        })?;
        self.datagrams.send(route, purpose, bytes)
    }

    #[inline(never)]
    pub(super) fn take_datagram(&mut self, completion: &ibv_wc, events: &mut Vec<PortEvent>) {
        match self.datagrams.complete(completion) {
            Ok(Some((Purpose::Program, bytes))) => events.push(PortEvent::Datagram(bytes)),
            Ok(Some((Purpose::Handshake, bytes))) => self.take_hello(&bytes),
            Ok(None) => {}
            Err(error) => tracing::warn!("{} may be unable to connect: {error}", self.shared.name),
        }
    }

    /// Does `work` on the groups, if the port has multicast.
    pub(super) fn with_groups<T>(
        &mut self,
        work: impl FnOnce(&mut Groups, &Home) -> T,
    ) -> Option<T> {
        let home = Home { shared: &self.shared, datagrams: &self.datagrams, slow: &self.slow };
        Some(work(self.groups.as_mut()?, &home))
    }
}

/// A send or join that had no room, or is not finished, is to be tried again.
fn answer(done: io::Result<bool>, explain: impl FnOnce(io::Error) -> Error) -> Result<(), Refusal> {
    match done {
        Ok(true) => Ok(()),
        Ok(false) => Err(Refusal::Again),
        Err(error) => Err(Refusal::Failed(explain(error))),
    }
}

impl DatagramPort for VerbsPort {
    fn send(&mut self, to: Destination, bytes: &[u8]) -> Result<(), Refusal> {
        let sent = match to {
            Destination::Rank(peer) => self.send_datagram(peer, Purpose::Program, bytes),
            Destination::Group(group) => {
                let route = self.with_groups(|groups, home| groups.route(home, group).cloned());
                // Fan-out does not wait for the subnet manager.
                let none = || Refusal::Failed(error!(Unavailable, "the group has no route yet"));
                let route = route.flatten().ok_or_else(none)?;
                let sent = self.datagrams.send(&route, Purpose::Program, bytes);
                sent.inspect(|&sent| self.counters.add(Count::Multicasts, sent.into()))
            }
        };
        answer(sent, |error| failure("send a datagram", &self.shared.name, &error))
    }

    fn join(&mut self, group: GroupId) -> Result<(), Refusal> {
        let joined = self.with_groups(|groups, home| groups.join(home, group));
        let joined = joined.unwrap_or_else(|| Err(io::ErrorKind::Unsupported.into()));
        answer(joined, |error| {
            error!(
                Transport,
                "cannot join a multicast group on {}: {error}. With PHOTON_VERBS_MULTICAST=no, \
                 groups need nothing of the card or the network",
                self.shared.name
            )
        })
    }

    fn leave(&mut self, group: GroupId) {
        self.with_groups(|groups, _| groups.leave(group));
    }
}
