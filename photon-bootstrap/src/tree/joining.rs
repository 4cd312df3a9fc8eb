//! Making the tree: each child calls its parent, on a Unix socket if that reaches it, and otherwise over TCP.
//!
//! Both ends notice a call that fails. Their ranks then close all their connections, so the first allgather
//! fails on every rank, and all go back to the launcher.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use photon_core::Result;
use photon_sys::clock::Deadline;
use rustix::event::{PollFd, PollFlags};
use rustix::io::{self, Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, sockopt};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use super::edge::Edge;
use super::{Family, Tree};
use crate::wait::any_ready;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The most IP addresses in a contact.
const ADDRESSES: usize = 8;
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

    /// Tries all addresses at once, and again where the rank does not listen yet.
    fn call_over_tcp(&self, deadline: Deadline) -> Option<OwnedFd> {
        // An address that this host has too, such as a container bridge's, leads nowhere else.
        let own = addresses();
        let theirs = self.addresses.iter().filter(|ip| !own.contains(ip));
        let mut calls: Vec<_> = theirs.map(|&ip| (SocketAddr::new(ip, self.port), None)).collect();
        let mut pause = Duration::from_millis(1);
        while let Some(sleep) = deadline.next_sleep().filter(|_| !calls.is_empty()) {
            for (address, call) in &mut calls {
                match call.take() {
                    Some(socket) if net::getpeername(&socket).is_ok() => return Some(socket),
                    Some(socket) if sockopt::socket_error(&socket) == Ok(Ok(())) => {
                        *call = Some(socket);
                    }
                    _ => *call = dial(*address),
                }
            }
            std::thread::sleep(pause.min(sleep));
            pause = (pause + pause / 4).min(sleep);
        }
        None
    }
}

fn stream(family: AddressFamily) -> io::Result<OwnedFd> {
    photon_sys::occupy_standard_descriptors();
    let socket = net::socket_with(family, net::SocketType::STREAM, FLAGS, None)?;
    if family != AddressFamily::UNIX {
        // Accepted connections inherit it.
        sockopt::set_tcp_nodelay(&socket, true)?;
    }
    Ok(socket)
}

fn dial(address: SocketAddr) -> Option<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = stream(family).ok()?;
    matches!(net::connect(&socket, &address), Ok(()) | Err(Errno::INPROGRESS)).then_some(socket)
}

/// This host's addresses that mean something on another, those of IPv4 first.
fn addresses() -> Vec<IpAddr> {
    let is_scoped = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let all = if_addrs::get_if_addrs().unwrap_or_default().into_iter().map(|it| it.ip());
    let mut all: Vec<_> = all.filter(|ip| !ip.is_loopback() && !is_scoped(ip)).collect();
    all.sort_by_key(IpAddr::is_ipv6);
    all
}

/// Takes a TCP port, on which nothing listens yet.
fn reserve_port() -> io::Result<(OwnedFd, u16)> {
    let bind = |socket: OwnedFd, any: IpAddr| {
        net::bind(&socket, &SocketAddr::new(any, 0))?;
        let port = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
        Ok((socket, port))
    };
    let both = stream(AddressFamily::INET6).and_then(|socket| {
        sockopt::set_ipv6_v6only(&socket, false)?;
        bind(socket, Ipv6Addr::UNSPECIFIED.into())
    });
    both.or_else(|_| bind(stream(AddressFamily::INET)?, Ipv4Addr::UNSPECIFIED.into()))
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
    pub(crate) fn open(rank: usize, size: usize) -> io::Result<Self> {
        let family = Family::of(rank, size);
        let [mut name, mut password] = [[0; 8]; 2];
        for bytes in [&mut name, &mut password] {
            retry_on_intr(|| getrandom(&mut *bytes, GetRandomFlags::empty()))?;
        }
        let (tcp, port) = family.children.first().and_then(|_| reserve_port().ok()).unzip();
        let addresses = tcp.iter().flat_map(|_| addresses()).take(ADDRESSES).collect();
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
        let is_far = awaited.iter().any(|(_, child)| child.call_on_this_host().is_err());
        let tcp = self.tcp.as_ref().filter(|tcp| is_far && net::listen(tcp, 1024).is_ok());
        let soon = Deadline::after(patience(self.size, timeout));

        let mut above = None;
        if let &Some(rank) = parent
            && let Some(contact) = contact_of(rank)?
        {
            let socket = contact.call_on_this_host().ok().or_else(|| contact.call_over_tcp(soon));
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
