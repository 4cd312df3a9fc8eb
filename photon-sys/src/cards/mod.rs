//! The choice of network cards, for all backends.
//!
//! Each backend describes its [`Card`]s. A [`Host`] tells the other ranks of them in an [`Offer`], and from
//! all offers each rank works out the same network, and its own cards on it.

mod host;
mod kind;
mod ranking;
mod route;
mod subnet;
mod sysfs;
#[cfg(test)]
mod tests;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use host::{Host, Libfabric, Offer, Seat, first_choice};
pub use kind::Kind;
pub use ranking::Ranked;
pub use subnet::{Subnet, within};
pub use sysfs::{LOCAL, RdmaPort, Sysfs};

/// One way onto a network: a port, a libfabric domain, or an address of a network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    /// Its network, and what drives it.
    pub kind: Kind,
    /// The name by which a setting chooses it. An interface with several addresses is several cards of one name.
    pub name: String,
    /// libfabric's provider, if that drives it.
    pub provider: Option<String>,
    /// How good it is, whichever rank of its host asks.
    pub merit: Merit,
    /// Where on that network it is.
    pub subnet: Subnet,
    /// How far it is from this rank's CPUs, as the firmware counts: [`LOCAL`] on their own NUMA node.
    pub distance: u8,
    /// Why it is not to be used, with the remedy.
    pub problem: Option<String>,
    /// The settings with which its backend opens this card and no other.
    pub settings: Vec<(&'static str, String)>,
}

impl Card {
    /// A usable card of which nothing more is known.
    pub fn new(kind: Kind, name: impl Into<String>) -> Self {
        Self {
            kind,
            name: name.into(),
            provider: None,
            merit: Merit::default(),
            subnet: Subnet::Any,
            distance: LOCAL,
            problem: None,
            settings: Vec::new(),
        }
    }

    /// Whether nothing speaks against it.
    pub fn is_usable(&self) -> bool {
        self.problem.is_none()
    }

    /// Puts `mlx5_2` before `mlx5_10`.
    fn name_order(&self) -> (usize, &str) {
        (self.name.len(), &self.name)
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.subnet.address().map_or(Ok(()), |address| write!(f, " ({address})"))
    }
}

/// What orders the cards of one kind. The greatest is the best.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Merit {
    /// Whether a setting asks for it, so that it comes before all other kinds too.
    pub named: bool,
    /// How likely it is to reach other hosts.
    pub reach: Reach,
    /// The speed of its link; 0 if that is not known.
    pub megabits: u32,
    /// How many ports of its model the host has. The fewer are often for storage, on a fabric of their own.
    pub alike: u8,
    /// Whether the host's default route leaves through it.
    pub default_route: bool,
    /// Whether its address is one of IPv4, which clusters configure.
    pub ipv4: bool,
}

/// How likely an address is to reach other hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reach {
    /// Loopback, or for TCP a link-local IPv6 address, whose scope means nothing on another host.
    Never,
    /// No carrier.
    Down,
    /// A link-local address, which an interface takes when it gets no other.
    LinkLocal,
    /// A bridge, a dummy or a tunnel.
    Doubtful,
    /// Some other virtual interface: a veth, a VLAN, a bond.
    Possible,
    /// A card, or the way out by default.
    #[default]
    Likely,
}

impl Reach {
    /// That of a card's own `address`.
    pub fn of_card(address: std::net::IpAddr) -> Self {
        let link_local = match address {
            std::net::IpAddr::V4(address) => address.is_link_local(),
            std::net::IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        if link_local || address.is_loopback() { Self::LinkLocal } else { Self::Likely }
    }
}

/// The names in a setting's `list`. C programs join them with `+`, and people with commas.
pub fn names(list: &str) -> impl Iterator<Item = &str> {
    list.split(['+', ',']).map(str::trim)
}

/// Rules out, for this `reason`, the usable cards that are not `wanted`. If no usable card is wanted, it changes
/// nothing and says so.
pub fn narrow(cards: &mut [Card], reason: &str, wanted: impl Fn(&Card) -> bool) -> bool {
    let works = cards.iter().any(|card| card.is_usable() && wanted(card));
    for card in cards.iter_mut().filter(|card| works && card.is_usable() && !wanted(card)) {
        card.problem = Some(reason.to_owned());
    }
    works
}
