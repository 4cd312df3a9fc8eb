//! The tree's edges between hosts: where a parent listens, and how a child calls it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::time::Duration;

use photon_sys::clock::Deadline;
use rustix::io::{self, Errno};
use rustix::net::{self, AddressFamily, SocketFlags, sockopt};

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The most addresses that a rank tells its children.
const ADDRESSES: usize = 8;

/// Where a rank may listen for ranks of other hosts.
#[derive(Clone, Debug, Default)]
pub struct Bounds {
    /// `None` for all of the host's.
    pub address: Option<IpAddr>,
    /// `None` for any.
    pub ports: Option<RangeInclusive<u16>>,
}

impl Bounds {
    /// What a child is to call.
    pub(super) fn addresses(&self) -> Vec<IpAddr> {
        self.address.map_or_else(|| own().into_iter().take(ADDRESSES).collect(), |ip| vec![ip])
    }

    /// Takes a port, on which nothing listens yet.
    pub(super) fn reserve(&self, rank: usize) -> Option<(OwnedFd, u16)> {
        let has_ipv6 = || stream(AddressFamily::INET6).is_ok();
        let any =
            || if has_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let (ip, ports) = (self.address.unwrap_or_else(any), self.ports.clone().unwrap_or(0..=0));
        // A host's ranks start at different ports. Those on which an earlier job's connections linger come
        // last, since two ranks could take one at the same moment.
        let in_turn = || ports.clone().cycle().skip(rank % ports.len().max(1)).take(ports.len());
        let mut tries =
            [false, true].into_iter().flat_map(|shares| in_turn().map(move |port| (port, shares)));
        tries.find_map(|(port, shares)| bind(SocketAddr::new(ip, port), shares).ok())
    }
}

fn bind(address: SocketAddr, shares: bool) -> io::Result<(OwnedFd, u16)> {
    let socket = stream(family(address))?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    sockopt::set_socket_reuseaddr(&socket, shares)?;
    net::bind(&socket, &address)?;
    sockopt::set_socket_reuseaddr(&socket, false)?;
    let port = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
    Ok((socket, port))
}

/// Lets an endpoint listen on a reserved port when the tree no longer does. The edges inherit that.
pub(super) fn share(socket: &OwnedFd) {
    let _ = sockopt::set_socket_reuseaddr(socket, true);
}

/// Tries all addresses at once, and again where nothing listens yet.
pub(super) fn call(addresses: &[IpAddr], port: u16, deadline: Deadline) -> Option<OwnedFd> {
    // An address that this host has too, such as a container bridge's, leads nowhere else.
    let own = own();
    let theirs = addresses.iter().filter(|ip| !own.contains(ip) && !ip.is_loopback());
    let mut calls: Vec<_> = theirs.map(|&ip| (SocketAddr::new(ip, port), None)).collect();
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

fn dial(address: SocketAddr) -> Option<OwnedFd> {
    let socket = stream(family(address)).ok()?;
    matches!(net::connect(&socket, &address), Ok(()) | Err(Errno::INPROGRESS)).then_some(socket)
}

fn family(address: SocketAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

pub(super) fn stream(family: AddressFamily) -> io::Result<OwnedFd> {
    photon_sys::occupy_standard_descriptors();
    let socket = net::socket_with(family, net::SocketType::STREAM, FLAGS, None)?;
    if family != AddressFamily::UNIX {
        // Accepted connections inherit it.
        sockopt::set_tcp_nodelay(&socket, true)?;
    }
    Ok(socket)
}

/// This host's addresses that mean something on another, those of IPv4 first.
fn own() -> Vec<IpAddr> {
    let is_scoped = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let all = if_addrs::get_if_addrs().unwrap_or_default().into_iter().map(|it| it.ip());
    let mut all: Vec<_> = all.filter(|ip| !ip.is_loopback() && !is_scoped(ip)).collect();
    all.sort_by_key(IpAddr::is_ipv6);
    all
}
