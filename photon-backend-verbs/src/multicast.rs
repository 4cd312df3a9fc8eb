//! The multicast groups that a port has joined or sends to.
//!
//! A sender joins too, since on InfiniBand only a join tells it the group's LID. It does not attach
//! its queue pair, so its card drops what arrives.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use if_addrs::IfAddr;
use photon_core::backend::datagram::{GroupId, MAX_GROUPS};
use rustix::event::epoll;

use crate::backend::Shared;
use crate::choice::{Gid, Protocol};
use crate::ibv::{
    Attachment, Context, Datagrams, GroupAddress, Manager, Membership, Route, SocketAddress,
};

/// Where a port's groups live.
#[derive(Clone, Copy)]
pub(crate) enum Network {
    InfiniBand { gid: [u8; 16], pkey: u16 },
    Roce { own: Ipv4Addr, netmask: Ipv4Addr },
}

impl Network {
    /// The network of `gid`, if groups can be joined there. Linux joins none on RoCE v2 over IPv6.
    pub fn of(device: &Context, gid: Gid, pkey: u16) -> Option<Self> {
        let network = match gid.protocol {
            Protocol::InfiniBand => Self::InfiniBand { gid: gid.address.octets(), pkey },
            Protocol::RoceV1 => return None,
            Protocol::RoceV2 => {
                let own = gid.address.to_ipv4_mapped()?;
                let netmask = |interface: if_addrs::Interface| match interface.addr {
                    IfAddr::V4(address) if address.ip == own => Some(address.netmask),
                    _ => None,
                };
                let netmask = if_addrs::get_if_addrs().ok()?.into_iter().find_map(netmask)?;
                Self::Roce { own, netmask }
            }
        };
        (device.limits.max_mcast_grp > 0 && Manager::is_available()).then_some(network)
    }

    /// The same for all ports that a datagram to a group reaches without a router.
    pub fn subnet(self) -> u64 {
        let mut hasher = DefaultHasher::new();
        match self {
            Self::InfiniBand { gid, pkey } => (&gid[..8], pkey & 0x7fff).hash(&mut hasher),
            Self::Roce { own, netmask } => (own & netmask, netmask).hash(&mut hasher),
        }
        hasher.finish()
    }

    fn own(self) -> SocketAddress {
        match self {
            Self::InfiniBand { gid, pkey } => SocketAddress::infiniband(gid, pkey),
            Self::Roce { own, .. } => SocketAddress::ip(own),
        }
    }

    /// As much of `group` as an address has room for.
    fn name(self, group: GroupId) -> usize {
        match self {
            Self::InfiniBand { .. } => group as usize,
            Self::Roce { .. } => group as usize & 0x3_ffff,
        }
    }

    /// A transient group of the subnet in ff12::/16, or one of the organization in 239.192.0.0/14.
    fn address(self, name: usize) -> SocketAddress {
        match self {
            Self::InfiniBand { pkey, .. } => {
                let gid = 0xff12 << 112 | u128::from(pkey | 0x8000) << 80 | name as u128;
                SocketAddress::infiniband(gid.to_be_bytes(), pkey)
            }
            Self::Roce { .. } => SocketAddress::ip(Ipv4Addr::from_bits(0xefc0_0000 | name as u32)),
        }
    }
}

enum State {
    Joining,
    Joined(GroupAddress, Arc<Route>),
    Failed(io::Error),
}

/// The port's join of one of the network's groups, which several of the core's may share.
struct Join {
    name: usize,
    state: State,
    /// Whether the core has joined any of them.
    wanted: bool,
    attachment: Option<Attachment>,
    membership: Option<Membership>,
}

/// What the groups need of their port.
pub(crate) struct Home<'a> {
    pub shared: &'a Shared,
    pub datagrams: &'a Datagrams,
    /// The epoll set that is readable when [`Groups::serve`] has work.
    pub slow: &'a OwnedFd,
}

/// A port's groups. The kernel hears of none before the first is used.
pub(crate) struct Groups {
    network: Network,
    /// The oldest first. Besides those that are wanted, there are at most [`MAX_GROUPS`].
    joins: Vec<Join>,
    members: Vec<GroupId>,
    manager: Option<Arc<Manager>>,
}

impl Groups {
    pub fn new(network: Network) -> Self {
        Self { network, joins: Vec::new(), members: Vec::new(), manager: None }
    }

    fn begin(&mut self, home: &Home, name: usize) -> io::Result<Membership> {
        let manager = match &self.manager {
            Some(manager) => manager,
            None => {
                let manager = Manager::open(&self.network.own())?;
                let (token, flags) = (epoll::EventData::new_u64(0), epoll::EventFlags::IN);
                epoll::add(home.slow, manager.descriptor(), token, flags)?;
                self.manager.insert(manager)
            }
        };
        manager.join(self.network.address(name), name)
    }

    fn add(&mut self, home: &Home, name: usize, wanted: bool) {
        let (state, membership) = match self.begin(home, name) {
            Ok(membership) => (State::Joining, Some(membership)),
            Err(error) => (State::Failed(error), None),
        };
        self.joins.push(Join { name, state, wanted, attachment: None, membership });
    }

    fn place(&self, name: usize) -> Option<usize> {
        self.joins.iter().position(|join| join.name == name)
    }

    /// The join for `group`, which is begun if there is none.
    fn find(&mut self, home: &Home, group: GroupId) -> &mut Join {
        let name = self.network.name(group);
        if self.place(name).is_none() {
            let mut unwanted = (0..self.joins.len()).filter(|&place| !self.joins[place].wanted);
            if let (Some(oldest), true) = (unwanted.next(), unwanted.count() + 1 >= MAX_GROUPS) {
                self.joins.remove(oldest);
            }
            self.add(home, name, false);
        }
        if self.place(name).is_some_and(|place| matches!(self.joins[place].state, State::Joining)) {
            self.serve(home);
        }
        let place = self.place(name).expect("serving keeps every join");
        &mut self.joins[place]
    }

    /// The way to `group`, once the network has given one.
    pub fn route(&mut self, home: &Home, group: GroupId) -> Option<&Arc<Route>> {
        match &self.find(home, group).state {
            State::Joined(_, route) => Some(route),
            State::Joining | State::Failed(_) => None,
        }
    }

    /// Goes on joining `group`, and says whether that is done.
    pub fn join(&mut self, home: &Home, group: GroupId) -> io::Result<bool> {
        let join = self.find(home, group);
        let outcome = match &join.state {
            State::Joining => return Ok(false),
            State::Joined(..) if join.attachment.is_some() => Ok(()),
            State::Joined(address, _) => {
                home.datagrams.attach(*address).map(|it| join.attachment = Some(it))
            }
            State::Failed(error) => Err(io::Error::new(error.kind(), error.to_string())),
        };
        if let Err(error) = outcome {
            self.leave(group);
            return Err(error);
        }
        join.wanted = true;
        self.members.push(group);
        Ok(true)
    }

    pub fn leave(&mut self, group: GroupId) {
        self.members.retain(|&member| member != group);
        let name = self.network.name(group);
        if !self.members.iter().any(|&member| self.network.name(member) == name) {
            self.joins.retain(|join| join.name != name);
        }
    }

    /// Takes the kernel's answers.
    pub fn serve(&mut self, home: &Home) {
        while let Some((name, outcome)) = self.manager.as_ref().and_then(|it| it.news()) {
            let Some(place) = self.place(name) else { continue };
            let join = &mut self.joins[place];
            if outcome.is_err() && matches!(join.state, State::Joined(..)) {
                // A new subnet manager knows nothing of the old one's groups.
                let wanted = self.joins.remove(place).wanted;
                self.add(home, name, wanted);
                continue;
            }
            let Shared { domain, path, .. } = home.shared;
            let joined = outcome.and_then(|address| {
                if matches!(self.network, Network::Roce { .. }) && address.gid[0] != 0 {
                    return Err(io::Error::other("the port's default_roce_mode is not RoCE v2"));
                }
                let route = Arc::new(Route::to_group(domain, path, address)?);
                join.attachment =
                    join.wanted.then(|| home.datagrams.attach(address)).transpose()?;
                Ok(State::Joined(address, route))
            });
            join.state = joined.unwrap_or_else(|error| {
                tracing::warn!("{} cannot join a multicast group: {error}", home.shared.name);
                join.membership = None;
                State::Failed(error)
            });
        }
    }
}
