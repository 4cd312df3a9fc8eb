//! Opens a port's objects, and hides which of the two kinds of endpoint it has.

use std::ffi::c_int;
use std::net::TcpListener;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use photon_core::{Result, error};
use photon_sys::backend::Context;

use crate::PORTS;
use crate::choice::{Choice, ports};
use crate::connections::Connections;
use crate::datagrams::Datagrams;
use crate::ffi::*;
use crate::library::Info;
use crate::memory::{Registrar, pinning_failure};
use crate::object::{Domain, Queue};
use crate::operations::MOST_PARTS;

/// The entries of a completion queue. Software queues spill over, and lose nothing.
const QUEUE_SIZE: usize = 8192;

/// How a port reaches its peers.
pub enum Links {
    Connections(Box<Connections>),
    /// With the receives that wait to be posted.
    Datagrams(Arc<Datagrams>, Vec<usize>),
}

/// The libfabric objects of one port.
pub struct Wire {
    pub links: Links,
    pub queue: Arc<Queue>,
    /// The provider's address.
    pub name: Vec<u8>,
    /// The most operations that may be open at once.
    pub depth: usize,
    /// The flag for a write of which nobody needs to know that it was delivered.
    pub undelivered: u64,
    /// How many writes can leave as one, and save system calls by it.
    pub parts: usize,
    /// Whether there is a descriptor to sleep on.
    sleeps: bool,
}

impl Wire {
    pub fn open(choice: &Choice, context: &Context) -> Result<(Self, Registrar)> {
        let open = |port| {
            let mut info = choice.info(context.size)?;
            info.set_port(port);
            Self::open_as(choice, context, info)
                .map_err(|code| pinning_failure(choice, "open an endpoint", code))
        };
        let ip = choice.ip.filter(|_| choice.provider.is_software());
        let Some((range, ip)) = ports(&context.settings)?.zip(ip) else { return open(0) };
        // Providers do not agree on how they report a port that is taken.
        let is_taken = |port| {
            TcpListener::bind((ip, port)).is_err_and(|e| e.kind() == std::io::ErrorKind::AddrInUse)
        };
        for port in rotated(&range, context.rank * context.endpoints).filter(|&p| !is_taken(p)) {
            match open(port) {
                Err(_) if is_taken(port) => {}
                result => return result,
            }
        }
        Err(error!(
            Exhausted,
            "every port from {} to {} is in use on {ip}. Widen {}: each endpoint of each rank on \
             a host needs one",
            range.start(),
            range.end(),
            PORTS.name
        ))
    }

    fn open_as(choice: &Choice, context: &Context, info: Info) -> Result<(Self, Registrar), c_int> {
        let domain = Arc::new(Domain::open(choice.library, &info)?);
        if choice.provider.ignores_descriptors()
            && let Err(code) = domain.use_descriptors()
        {
            tracing::info!(code, "libfabric will look up the buffer of each transfer");
        }
        let waitable = choice.provider.wakes_sleepers();
        let waitable =
            waitable.then(|| Queue::open(&domain, QUEUE_SIZE, FI_WAIT_FD).ok()).flatten();
        let sleeps = waitable.is_some();
        let queue = waitable.map_or_else(|| Queue::open(&domain, QUEUE_SIZE, FI_WAIT_NONE), Ok);
        let queue = Arc::new(queue?);
        // A provider that reconnects would carry on after losing a write that it called complete.
        let undelivered =
            if choice.provider.reconnects() { FI_TRANSMIT_COMPLETE } else { FI_INJECT_COMPLETE };
        if choice.provider.is_connected() {
            let registrar = Registrar::new(choice, &info, &domain, None);
            let transmit = info.attributes().0;
            let parts = transmit.iov_limit.min(transmit.rma_iov_limit).min(MOST_PARTS);
            let Context { job, rank, size, .. } = *context;
            let connections = Connections::listen(&queue, info, job, rank, size)?;
            let name = connections.name()?;
            let links = Links::Connections(Box::new(connections));
            return Ok((
                Self { links, queue, name, depth: usize::MAX, undelivered, parts, sleeps: true },
                registrar,
            ));
        }
        let mut datagrams =
            Datagrams::open(&queue, &info, context.size, choice.provider.needs_events())?;
        let mut idle = datagrams.receives();
        datagrams.replenish(&mut idle);
        let datagrams = Arc::new(datagrams);
        let registrar = Registrar::new(choice, &info, &domain, Some(&datagrams));
        let name = datagrams.endpoint.name()?;
        let depth = info.attributes().0.size.clamp(1, QUEUE_SIZE / 2);
        let links = Links::Datagrams(datagrams, idle);
        Ok((Self { links, queue, name, depth, undelivered, parts: 1, sleeps }, registrar))
    }

    /// A copy of the descriptor to sleep on.
    pub fn descriptor(&self) -> std::io::Result<Option<OwnedFd>> {
        let descriptor = match &self.links {
            _ if !self.sleeps => None,
            Links::Connections(connections) => connections.events.descriptor(),
            Links::Datagrams(..) => self.queue.queue.descriptor(),
        };
        descriptor.map(|descriptor| descriptor.try_clone_to_owned()).transpose()
    }
}

/// All of `range`, starting `skip` ports in, so that a host's ranks seldom try the same one.
pub fn rotated(range: &RangeInclusive<u16>, skip: usize) -> impl Iterator<Item = u16> + use<> {
    range.clone().cycle().skip(skip % range.len()).take(range.len())
}
