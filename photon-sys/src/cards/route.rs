//! How the hosts of a job reach each other on one kind of network, and the cards that a rank then takes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::kind::Class;
use super::{Card, Kind, Merit, Reach, Seat, Subnet};

/// The most entries of one kind that a rank tells the others.
const MOST: usize = 16;

/// Cards of one host that other hosts need not tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Entry {
    pub kind: Kind,
    pub merit: Merit,
    subnet: Subnet,
    /// The same for the addresses of one interface.
    device: u8,
    cards: u8,
}

/// The usable cards of `kind`, the best first. All ranks of a host get the same order.
pub(super) fn best_first<'a>(cards: impl Iterator<Item = &'a Card>, kind: Kind) -> Vec<&'a Card> {
    let mut cards: Vec<_> = cards.filter(|card| card.kind == kind && card.is_usable()).collect();
    cards.sort_by_key(|card| (Reverse(card.merit), card.name_order()));
    cards
}

/// What there is to tell of `cards`, which are [`best_first`].
pub(super) fn entries(cards: &[&Card]) -> Vec<Entry> {
    let mut entries: Vec<Entry> = Vec::new();
    for &&Card { kind, merit, subnet, ref name, .. } in cards {
        let device = cards.iter().take_while(|card| card.name != *name).count() as u8;
        match entries.iter_mut().find(|entry| (entry.merit, entry.subnet) == (merit, subnet)) {
            Some(entry) => entry.cards = entry.cards.saturating_add(1),
            None => entries.push(Entry { kind, merit, subnet, device, cards: 1 }),
        }
    }
    entries.truncate(MOST);
    entries
}

/// A subnet in which every host has a card.
#[derive(Clone, Copy)]
struct Shared {
    subnet: Subnet,
    /// The least among the hosts' best cards there.
    merit: Merit,
    /// The fewest cards that a host has there: as good as its best, and in all.
    equals: usize,
    cards: usize,
}

impl Shared {
    fn find(subnet: Subnet, hosts: &[Vec<Entry>]) -> Option<Self> {
        let of_host = |host: &Vec<Entry>| {
            let mut inside: Vec<_> = host.iter().filter(|it| subnet.contains(it.subnet)).collect();
            let mut seen = [false; 256];
            inside.retain(|it| !std::mem::replace(&mut seen[usize::from(it.device)], true));
            let merit = inside.first()?.merit;
            let count = |it: &&Entry| usize::from(it.cards);
            let equals = inside.iter().filter(|it| it.merit == merit).map(count).sum();
            Some(Self { subnet, merit, equals, cards: inside.iter().map(count).sum() })
        };
        hosts[1..].iter().try_fold(of_host(&hosts[0])?, |all, host| {
            let one = of_host(host)?;
            let (equals, cards) = (all.equals.min(one.equals), all.cards.min(one.cards));
            Some(Self { subnet, merit: all.merit.min(one.merit), equals, cards })
        })
    }

    fn is_equal(&self, other: &Self) -> bool {
        let worth = |it: &Self| (it.merit.reach, it.merit.megabits, it.merit.alike, it.equals);
        // A firewall may open only the way out by default.
        worth(self) == worth(other) && self.merit.default_route == other.merit.default_route
    }
}

/// The way between all hosts on one kind of network.
pub(super) struct Route {
    pub kind: Kind,
    /// Whether anything suggests that it joins the hosts. InfiniBand subnets seldom have routers between them.
    plausible: bool,
    named: bool,
    /// The best first. No card is the best of two of them.
    subnets: Vec<Shared>,
    /// An address that several hosts have, as behind NAT, leads to none of the others.
    ambiguous: BTreeSet<IpAddr>,
    /// Whether other hosts have told of their subnets. If not, only the first is taken to be theirs too.
    pub is_confirmed: bool,
}

impl Route {
    /// `hosts` has the [`entries`] of each, once, and in the same order on all ranks.
    pub fn new(kind: Kind, mut hosts: Vec<Vec<Entry>>) -> Option<Self> {
        let named = hosts.iter().flatten().any(|entry| entry.merit.named);
        let undivided = hosts.iter().flatten().all(|entry| entry.subnet == Subnet::Any);
        let ambiguous = if kind == Kind::Tcp { ambiguous(&hosts) } else { BTreeSet::new() };
        let is_own = |it: &Entry| it.subnet.address().is_none_or(|ip| !ambiguous.contains(&ip));
        for host in hosts.iter_mut().filter(|host| host.iter().any(is_own)) {
            host.retain(is_own);
        }

        // A subnet is sure to need no router. But hosts that all have faster or likelier cards elsewhere
        // are taken to have routes between those.
        let best = || hosts.iter().filter_map(|host| Some(host.first()?.merit));
        let megabits = best().map(|merit| merit.megabits).min()?;
        let reach = best().map(|merit| merit.reach).min()?.min(Reach::Possible);
        let worth = |it: &Shared| {
            let gives_up_nothing = it.merit.megabits >= megabits && it.merit.reach >= reach;
            let (plausible, reach) =
                (it.subnet != Subnet::Any, it.merit.reach.min(Reach::Possible));
            let speed = (it.merit.reach, it.merit.megabits, it.equals);
            (plausible, gives_up_nothing, reach, !it.subnet.is_routed(), speed, it.merit)
        };
        let candidates = BTreeSet::from_iter(hosts[0].iter().flat_map(|it| it.subnet.widening()));
        let mut shared: Vec<_> =
            candidates.into_iter().filter_map(|subnet| Shared::find(subnet, &hosts)).collect();
        shared.sort_by_key(|it| Reverse(worth(it)));

        let first = *shared.first()?;
        let mut subnets = vec![first];
        let overlap = |a: &Shared, b: &Shared| {
            hosts.iter().any(|host| {
                let device = |it: &Shared| {
                    host.iter().find(|entry| it.subnet.contains(entry.subnet)).map(|it| it.device)
                };
                device(a) == device(b)
            })
        };
        let least = first.merit.reach.min(Reach::Possible);
        for other in shared.into_iter().filter(|_| !first.subnet.is_routed()) {
            let serves = !other.subnet.is_routed() && other.merit.reach >= least;
            if serves && !subnets.iter().any(|taken| overlap(taken, &other)) {
                subnets.push(other);
            }
        }
        let plausible = undivided || first.subnet != Subnet::Any;
        Some(Self { kind, plausible, named, subnets, ambiguous, is_confirmed: true })
    }

    /// How many of the subnets are as good as the first.
    pub fn equal_subnets(&self) -> usize {
        let equal = self.subnets.iter().take_while(|it| it.is_equal(&self.subnets[0])).count();
        if self.is_confirmed { equal } else { 1 }
    }

    /// What the slowest host can send.
    pub fn throughput(&self) -> u64 {
        let first = &self.subnets[0];
        self.kind.throughput(first.merit.megabits, first.equals * self.equal_subnets())
    }

    /// What orders the kinds. The greatest is the best.
    pub fn worth(&self) -> (bool, bool, Class, u64, Reverse<Kind>) {
        (self.named, self.plausible, self.kind.class(), self.throughput(), Reverse(self.kind))
    }

    /// The cards of one `endpoint` among `own`, which are [`best_first`]: its own card, and then further rails.
    ///
    /// An endpoint talks only to the same endpoint of other ranks. So endpoints may spread over subnets, but ranks
    /// only within one, and each place in the list is in the same subnet on every rank.
    pub fn cards<'a>(&self, own: &[&'a Card], seat: Seat, endpoint: usize) -> Vec<&'a Card> {
        let (equal, mut subnets) = (self.equal_subnets(), self.subnets.clone());
        subnets[..equal].rotate_left(endpoint % equal);
        let pool = |subnet: Subnet| {
            let mut seen = BTreeSet::new();
            let is_ambiguous =
                |card: &Card| card.subnet.address().is_some_and(|ip| self.ambiguous.contains(&ip));
            let inside = |card: &&Card| subnet.contains(card.subnet) && !is_ambiguous(card);
            let inside = own.iter().copied().filter(inside).filter(|&card| seen.insert(&card.name));
            in_turn(inside.collect(), seat, endpoint / equal)
        };
        let pools: Vec<_> = subnets.iter().map(|it| (pool(it.subnet), it.cards)).collect();
        let mut cards: Vec<&Card> = Vec::new();
        'all: for pools in [&pools[..equal]].into_iter().chain(pools[equal..].chunks(1)) {
            for round in 0..pools.iter().map(|(_, width)| *width).max().unwrap_or(0) {
                for (pool, _) in pools.iter().filter(|(_, width)| round < *width) {
                    match pool.get(round) {
                        Some(card) if cards.iter().all(|it| it.name != card.name) => {
                            cards.push(card)
                        }
                        _ => break 'all,
                    }
                }
            }
        }
        // libfabric may lack an interface that the host has, as when its own variables name another.
        if cards.is_empty() {
            cards.extend(own.first());
        }
        cards
    }
}

fn ambiguous(hosts: &[Vec<Entry>]) -> BTreeSet<IpAddr> {
    let mut owners = BTreeMap::<IpAddr, usize>::new();
    for host in hosts {
        for ip in BTreeSet::from_iter(host.iter().filter_map(|entry| entry.subnet.address())) {
            *owners.entry(ip).or_default() += 1;
        }
    }
    owners.into_iter().filter_map(|(ip, owners)| (owners > 1).then_some(ip)).collect()
}

/// Orders the cards of one subnet for a rank's `turn`-th endpoint there: among the best the nearest first, and
/// among those the one whose turn it is.
fn in_turn(mut cards: Vec<&Card>, seat: Seat, turn: usize) -> Vec<&Card> {
    let Some(best) = cards.first().map(|card| card.merit) else { return cards };
    // Virtual interfaces end in the same card, if in any.
    if best.reach < Reach::Likely {
        return cards;
    }
    let equals = cards.iter().take_while(|card| card.merit == best).count();
    cards[..equals].sort_by_key(|card| card.distance);
    let near = cards[..equals].iter().take_while(|card| card.distance == cards[0].distance).count();
    let groups = equals.div_ceil(near);
    // Ranks that go round the NUMA nodes in turn are `groups` apart. Unbound ranks' endpoints pass each other's cards by.
    let stride = if groups == 1 { seat.ranks } else { 1 };
    let place = skewed(seat.rank, groups, near) + skewed(turn * stride, stride, near);
    cards[..near].rotate_left(place % near);
    if equals > near {
        cards[near..equals].rotate_left(place % (equals - near));
    }
    cards
}

/// A number that goes evenly through all remainders of `count`, whether `n` grows by one or by `stride`.
fn skewed(n: usize, stride: usize, count: usize) -> usize {
    if stride <= 1 {
        return n;
    }
    let cycle = (1..=count).map(|k| k * stride).find(|multiple| multiple % count == 0);
    n + n / cycle.unwrap_or(count)
}
