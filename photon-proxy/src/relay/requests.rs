//! A relay's answers to its clients' requests.

use std::os::fd::OwnedFd;

use photon_backend_shm::Socket;
use photon_core::host::Pages;
use photon_core::{Result, error, make};
use rustix::event::epoll::EventFlags;

use super::exchange::{Exchange, Extension};
use super::member::Member;
use super::{Arrival, Relay, Source};
use crate::Routes;
use crate::messages::{Request, Welcome, answer, receive};
use crate::pipe::{LINE_BYTES, Line, Role};
use crate::routes::Slot;
use crate::trunk::MAX_SLOTS;

impl Relay {
    pub(super) fn admit(&mut self, Arrival { socket, membership, arena }: Arrival) {
        let (slot, capabilities) = (self.members.len() as Slot, self.backend.capabilities());
        let welcome = match &self.device {
            None => Err(error!(Unavailable, "the job has started already")),
            Some(_) if self.members.len() == MAX_SLOTS => {
                Err(error!(Exhausted, "a proxy serves at most {MAX_SLOTS} ranks of a job"))
            }
            Some(device) => self
                .poller
                .add(&socket, Source::Requests(slot).token(), EventFlags::IN)
                .map(|()| Welcome {
                    backend: self.backend.name().into(),
                    capabilities,
                    agreed: self.backend.agreed(),
                    joins_writes: device.ports.iter().all(|port| port.joins_writes()),
                    entry: device.entry_of(Some(slot)),
                }),
        };
        let is_welcome = welcome.is_ok();
        // One that has gone meanwhile is found by its socket.
        let _ = answer(&socket, welcome);
        if is_welcome {
            self.members.push(Member::new(membership.rank, socket, arena, capabilities.inline));
            self.lines.push(Vec::new());
        }
    }

    /// Answers a request if one has come. An error means that the client is of no more use.
    pub(super) fn attend(&mut self, slot: Slot) -> Result<()> {
        let Some((socket, _)) = &self.members[usize::from(slot)].contact else { return Ok(()) };
        let (request, file) = match receive(socket) {
            Ok(Some(message)) => message,
            Ok(None) => return Ok(()),
            Err(error) => return answer::<()>(socket, Err(error.clone())).and(Err(error)),
        };
        match request {
            Request::OpenPort { offset } => {
                let opened = self.open_port(slot, offset, file);
                self.reply(slot, opened)
            }
            Request::Start { offset, len } => {
                let started = self.start(slot, offset, len);
                self.reply(slot, started)
            }
            Request::Register { offset, len, remote } => {
                let member = &mut self.members[usize::from(slot)];
                let segment =
                    member.register((offset, len, remote), &*self.backend, self.endpoints);
                self.reply(slot, segment)
            }
            Request::Attributes => self.reply(slot, Ok(self.attributes())),
            Request::SetAttribute { name, value } => {
                self.reply(slot, self.backend.set_attribute(&name, &value))
            }
            Request::Describe(_) | Request::Route(_) | Request::Join(_) => {
                Err(error!(InvalidArgument, "it has joined already"))
            }
        }
    }

    fn reply<T: serde::Serialize>(&self, slot: Slot, result: Result<T>) -> Result<()> {
        let contact = self.members[usize::from(slot)].contact.as_ref();
        contact.map_or(Ok(()), |(socket, _)| answer(socket, result))
    }

    fn open_port(&mut self, slot: Slot, offset: u64, bell: Option<OwnedFd>) -> Result<()> {
        let lines =
            self.lines.get_mut(usize::from(slot)).filter(|lines| lines.len() < self.endpoints);
        let (lines, bell) =
            lines.zip(bell).ok_or_else(|| error!(InvalidArgument, "no port is due"))?;
        let (memory, bell) =
            (self.members[usize::from(slot)].map(offset, LINE_BYTES)?, Socket::adopt(bell));
        self.poller.add(&bell, Source::Bell(slot, lines.len()).token(), EventFlags::IN)?;
        // SAFETY: the memory is of that size, and the client has just made it.
        lines.push(unsafe { Line::new(memory, Role::Relay, bell) });
        Ok(())
    }

    fn start(&mut self, slot: Slot, offset: u64, len: usize) -> Result<()> {
        let memory = self.members[usize::from(slot)].map(offset, len)?;
        // SAFETY: so many bytes are mapped, and the client waits.
        let bytes = unsafe { std::slice::from_raw_parts(memory.start().as_ptr(), len) };
        let entries = postcard::from_bytes(bytes)
            .map_err(|error| error!(InvalidArgument, "the routes cannot be read: {error}"))?;
        let routes = Routes::new(entries, self.endpoints, self.timeout)?;
        if let Some(slot) = self.lines.iter().position(|lines| lines.len() < self.endpoints) {
            return Err(error!(Unavailable, "rank {} has gone", self.members[slot].rank));
        }
        let device =
            self.device.take().ok_or_else(|| error!(Unavailable, "the job has started already"))?;
        let ranks: Vec<_> = self.members.iter().map(|member| member.rank).collect();
        let mut lines: Vec<_> = self.lines.drain(..).map(Vec::into_iter).collect();
        for (index, trunk) in device.trunks(routes, &ranks)?.into_iter().enumerate() {
            if let Some(slow) = trunk.port.slow_descriptor() {
                self.poller.add(slow, Source::Device.token(), EventFlags::IN)?;
            }
            let extensions =
                lines.iter_mut().flat_map(Iterator::next).map(Extension::new).collect();
            self.exchanges.push(Exchange::new(trunk, index, extensions));
        }
        self.timers = true;
        Ok(())
    }

    fn attributes(&self) -> Vec<(String, String, bool)> {
        let clients = self.members.iter().filter(|member| member.contact.is_some());
        let connections = self.exchanges.iter().map(|exchange| exchange.trunk.connections());
        let bytes = self.members.iter().map(Member::registered_bytes);
        let own = [
            make::fixed("proxy_clients", clients.count()),
            make::fixed("proxy_connections", connections.sum::<usize>()),
            make::fixed("proxy_registered_bytes", bytes.sum::<usize>()),
        ];
        own.into_iter()
            .chain(self.backend.attributes())
            .map(|it| (it.name, it.value, it.settable))
            .collect()
    }
}
