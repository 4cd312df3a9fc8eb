//! Which cards of one kind reach each other without a router.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

/// A part of a network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Subnet {
    /// One partition of an InfiniBand or Omni-Path subnet.
    InfiniBand {
        /// The first half of its GIDs.
        prefix: u64,
        /// The LID of its manager. That may tell apart subnets which were both left with the default prefix.
        manager: u16,
        /// The partition key, without the bit for membership.
        partition: u16,
    },
    /// All IP addresses that start as this one does.
    Ip {
        /// A card's own address, or the subnet's first.
        address: IpAddr,
        /// The length of the prefix.
        bits: u8,
    },
    /// The whole network.
    Any,
}

impl Subnet {
    /// The subnets of `addresses`, as this host's network interfaces have them.
    pub fn of_addresses() -> impl Fn(IpAddr) -> Self {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        move |address| {
            let bits = match interfaces.iter().find(|it| it.ip() == address).map(|it| &it.addr) {
                Some(if_addrs::IfAddr::V4(own)) => own.prefixlen,
                Some(if_addrs::IfAddr::V6(own)) => own.prefixlen,
                None if address.is_ipv4() => 32,
                None => 128,
            };
            Self::Ip { address, bits }
        }
    }

    /// The card's IP address, if it has one.
    pub fn address(self) -> Option<IpAddr> {
        if let Self::Ip { address, .. } = self { Some(address) } else { None }
    }

    /// This subnet, in the form that all its cards give it, and what routers may join it to.
    pub(super) fn widening(self) -> [Self; 3] {
        match self {
            Self::Ip { address, bits } => {
                let first = |bits| Self::Ip { address: masked(address, bits), bits };
                [first(bits), first(0), Self::Any]
            }
            _ => [self, self, Self::Any],
        }
    }

    /// Whether it has routers inside it, as all addresses of one family have.
    pub(super) fn is_routed(self) -> bool {
        matches!(self, Self::Any | Self::Ip { bits: 0, .. })
    }

    pub(super) fn contains(self, card: Self) -> bool {
        match (self, card) {
            (Self::Any, _) => true,
            (Self::Ip { address, bits }, Self::Ip { address: ip, .. }) => within(ip, address, bits),
            _ => self == card,
        }
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::InfiniBand { prefix, manager, partition } => {
                let prefix = Ipv6Addr::from_bits(u128::from(prefix) << 64);
                write!(f, "{prefix}/64, manager {manager}, partition {partition:#x}")
            }
            Self::Ip { address, bits } => write!(f, "{}/{bits}", masked(address, bits)),
            Self::Any => f.write_str("any"),
        }
    }
}

fn masked(address: IpAddr, bits: u8) -> IpAddr {
    let bits = u32::from(bits);
    match address {
        IpAddr::V4(ip) => Ipv4Addr::from_bits(ip.to_bits() & !u32::MAX.unbounded_shr(bits)).into(),
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() & !u128::MAX.unbounded_shr(bits)).into(),
    }
}

/// Whether `ip` starts with the same `bits` as `network`.
pub fn within(ip: IpAddr, network: IpAddr, bits: u8) -> bool {
    bits <= if ip.is_ipv4() { 32 } else { 128 } && masked(ip, bits) == masked(network, bits)
}
