//! Making the tree: each child calls its parent, on a Unix socket if that reaches it, and otherwise over TCP.
//!
//! Both ends notice a call that fails. Their ranks then close all their connections, so the first allgather
//! fails on every rank, and all go back to the launcher.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use photon_core::Result;
use photon_sys::clock::Deadline;
use rustix::event::{PollFd, PollFlags};
use rustix::io::{self, Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use super::edge::Edge;
use super::tcp::{self, Bounds, FLAGS, stream};
use super::{Family, Tree};
use crate::wait::any_ready;

/// The most callers that are kept waiting until they say who they are.
const STRANGERS: usize = 64;
/// What a block with a contact ends in.
const SEAL: &[u8] = b"tree";

/// How long a call over TCP may take, which a firewall can drop without a word. The ranks of a large job leave
/// the launcher's barrier far apart.
fn patience(size: usize, timeout: Duration) -> Duration {
    (Duration::from_secs(2) + Duration::from_micros(200) * size as u32).min(timeout / 2)
}

/// What a rank's parent and children need to know of it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Contact {
    /// The name of its Unix socket.
    name: [u8; 8],
    /// What it tells its parent, and only the job's ranks know.
    password: [u8; 8],
    port: u16,
    addresses: Vec<IpAddr>,
}

impl Contact {
    /// It comes last, so that a release without it still finds another's version at the start.
    pub(crate) fn append_to(&self, block: &[u8]) -> Vec<u8> {
        let bytes = postcard::to_allocvec(self).unwrap_or_default();
        [block, &bytes, &[bytes.len() as u8], SEAL].concat()
    }

    pub(crate) fn take_from(block: &mut Vec<u8>) -> Option<Self> {
        let (&len, rest) = block.strip_suffix(SEAL)?.split_last()?;
        let start = rest.len().checked_sub(len.into())?;
        let contact = postcard::from_bytes(&rest[start..]).ok()?;
        block.truncate(start);
        Some(contact)
    }

    fn unix_address(&self) -> io::Result<SocketAddrUnix> {
        let name = format!("photon-{}-tree", hex::encode(self.name));
        SocketAddrUnix::new_abstract_name(name.as_bytes())
    }

    fn call_on_this_host(&self) -> io::Result<OwnedFd> {
        let socket = stream(AddressFamily::UNIX)?;
        net::connect(&socket, &self.unix_address()?).map(|()| socket)
    }
}

/// A rank's sockets, from before it publishes its contact until its parent has looked for them.
pub(crate) struct Door {
    size: usize,
    family: Family,
    contact: Contact,
    unix: OwnedFd,
    /// It listens only if a child is on another host.
    tcp: Option<OwnedFd>,
}

impl Door {
    pub(crate) fn open(rank: usize, size: usize, bounds: &Bounds) -> io::Result<Self> {
        let family = Family::of(rank, size);
        let [mut name, mut password] = [[0; 8]; 2];
        for bytes in [&mut name, &mut password] {
            retry_on_intr(|| getrandom(&mut *bytes, GetRandomFlags::empty()))?;
        }
        let (tcp, port) = family.children.first().and_then(|_| bounds.reserve(rank)).unzip();
        let addresses = tcp.iter().flat_map(|_| bounds.addresses()).collect();
        let contact = Contact { name, password, port: port.unwrap_or(0), addresses };
        let unix = stream(AddressFamily::UNIX)?;
        net::bind(&unix, &contact.unix_address()?)?;
        net::listen(&unix, STRANGERS as i32)?;
        Ok(Self { size, family, contact, unix, tcp })
    }

    pub(crate) fn contact(&self) -> &Contact {
        &self.contact
    }

    /// Connects to the parent and the children, once all ranks have published their contacts. Gives `None` if
    /// one of them has none or cannot be reached.
    pub(crate) fn join(
        &self,
        mut contact_of: impl FnMut(usize) -> Result<Option<Contact>>,
        timeout: Duration,
    ) -> Result<Option<Tree>> {
        let Family { parent, children } = &self.family;
        let mut awaited = Vec::new();
        for child in children {
            awaited.extend(contact_of(child.start)?.map(|contact| (child.start, contact)));
        }
        self.tcp.iter().for_each(tcp::share);
        let is_far = awaited.iter().any(|(_, child)| child.call_on_this_host().is_err());
        let tcp = self.tcp.as_ref().filter(|tcp| is_far && net::listen(tcp, 1024).is_ok());
        let soon = Deadline::after(patience(self.size, timeout));

        let mut above = None;
        if let &Some(rank) = parent
            && let Some(contact) = contact_of(rank)?
        {
            let socket = contact
                .call_on_this_host()
                .ok()
                .or_else(|| tcp::call(&contact.addresses, contact.port, soon));
            above = socket.map(|socket| Edge { socket, rank });
            above.take_if(|edge| edge.write(&self.contact.password, timeout).is_err());
        }
        // Even without a parent, since a child learns only from its connection's end that there is no tree.
        let listeners: Vec<_> = [&self.unix].into_iter().chain(tcp).collect();
        let deadline = if is_far { soon } else { Deadline::after(timeout) };
        let mut below = admit(&listeners, awaited, deadline);
        // A child that comes from now on must not be left waiting.
        tcp.inspect(|tcp| _ = net::shutdown(tcp, net::Shutdown::Both));

        let is_whole = above.is_some() == parent.is_some() && below.len() == children.len();
        below.sort_by_key(|edge| edge.rank);
        let children = below.into_iter().zip(children.iter().map(|child| child.len())).collect();
        Ok(is_whole.then_some(Tree { size: self.size, parent: above, children }))
    }
}

/// The connections of those awaited ranks that call in time.
fn admit(listeners: &[&OwnedFd], mut awaited: Vec<(usize, Contact)>, end: Deadline) -> Vec<Edge> {
    let (mut edges, mut strangers) = (Vec::new(), Vec::<OwnedFd>::new());
    loop {
        let is_last = end.has_passed();
        photon_sys::occupy_standard_descriptors();
        for listener in listeners {
            let calls = std::iter::from_fn(|| net::accept_with(listener, FLAGS).ok());
            strangers.extend(calls.take(STRANGERS));
        }
        for socket in std::mem::take(&mut strangers) {
            let mut password = [0; 8];
            match net::recv(&socket, &mut password, RecvFlags::empty()) {
                Ok((8, _)) => {
                    let caller = awaited.iter().position(|(_, it)| it.password == password);
                    edges.extend(caller.map(|at| Edge { socket, rank: awaited.remove(at).0 }));
                }
                Err(Errno::AGAIN) if strangers.len() < STRANGERS => strangers.push(socket),
                _ => {}
            }
        }
        let sockets = listeners.iter().copied().chain(&strangers);
        let mut sockets: Vec<_> = sockets.map(|it| PollFd::new(it, PollFlags::IN)).collect();
        if awaited.is_empty() || is_last || any_ready(&mut sockets, end).is_err() {
            return edges;
        }
    }
}
