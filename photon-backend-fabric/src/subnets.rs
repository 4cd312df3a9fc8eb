//! Finds the IP network that the hosts of a job share, from the addresses of all.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use photon_sys::settings::{Setting, Settings};
use serde::{Deserialize, Serialize};

use crate::INTERFACE;
use crate::interface::{self, Merit, Reach};

/// The most addresses that a rank tells the others.
const MOST: usize = 16;

/// No variable: the hint by which [`agree`] tells the TCP providers where to listen.
pub(crate) const AGREED: Setting = Setting { name: "the agreed address", ..INTERFACE };

/// An address on which a rank could listen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Candidate {
    merit: Merit,
    ip: IpAddr,
    /// The length of its subnet's prefix.
    bits: u8,
}

/// This host's addresses that the settings allow, the best first.
pub fn candidates(settings: &Settings) -> Vec<Candidate> {
    let mut all = if_addrs::get_if_addrs().unwrap_or_default();
    let is = |wanted, it: &if_addrs::Interface| interface::matches(wanted, &it.name, Some(it.ip()));
    let hint = settings
        .hint(&INTERFACE)
        .filter(|hint| all.iter().any(|it| !it.is_loopback() && is(hint, it)));
    if let Some(wanted) = settings.text(&INTERFACE).or(hint) {
        all.retain(|it| is(wanted, it));
    }
    let candidate = |it: &if_addrs::Interface| {
        let bits = match &it.addr {
            if_addrs::IfAddr::V4(address) => address.prefixlen,
            if_addrs::IfAddr::V6(address) => address.prefixlen,
        };
        Candidate { merit: Merit::of(&it.name, it.ip()), ip: it.ip(), bits }
    };
    let mut all: Vec<_> =
        all.iter().map(candidate).filter(|it| it.merit.leaves_the_host()).collect();
    all.sort_by_key(|it| Reverse(it.merit));
    all.truncate(MOST);
    all
}

/// Notes in the `settings` of `rank` where it should listen, given every rank's [`candidates`].
pub fn agree(ranks: &[Vec<Candidate>], rank: usize, settings: &mut Settings) {
    if let Some(address) = choose(ranks, rank) {
        settings.set_hint(AGREED.name, &address.to_string());
    }
}

/// The address of `rank` on a network to which all ranks come.
///
/// A subnet that has every host is sure to need no router. But hosts with faster or likelier
/// interfaces elsewhere are taken to have routes between those.
fn choose(ranks: &[Vec<Candidate>], rank: usize) -> Option<IpAddr> {
    let hosts = BTreeSet::from_iter(ranks);
    let mut owners = BTreeMap::<IpAddr, usize>::new();
    for host in &hosts {
        for ip in BTreeSet::from_iter(host.iter().map(|it| it.ip)) {
            *owners.entry(ip).or_default() += 1;
        }
    }
    // An address that several hosts have, as behind NAT, leads to none of the others.
    let own = |host: &Vec<Candidate>| -> Vec<_> {
        host.iter().filter(|it| owners[&it.ip] == 1).copied().collect()
    };
    let hosts: Vec<_> = hosts.into_iter().map(own).collect();
    let pick = |host: &[Candidate], (network, bits)| {
        host.iter().find(|it| interface::within(it.ip, network, bits)).copied()
    };
    let worth = |network: (IpAddr, u8)| {
        let (mut gives_up_nothing, mut worst) = (true, None::<Merit>);
        for host in &hosts {
            let (merit, best) = (pick(host, network)?.merit, host[0].merit);
            gives_up_nothing &=
                merit.megabits >= best.megabits && merit.reach >= best.reach.min(Reach::Possible);
            worst = Some(worst.map_or(merit, |worst| worst.min(merit)));
        }
        let (worst, is_subnet) = (worst?, network.1 > 0);
        Some((gives_up_nothing, worst.reach.min(Reach::Possible), is_subnet, worst))
    };
    // With no bits, a network is all addresses of one family.
    let networks = hosts.first()?.iter().flat_map(|it| [(it.ip, it.bits), (it.ip, 0)]);
    let rated = networks.filter_map(|network| Some((worth(network)?, network)));
    let (_, network) = rated.min_by_key(|&(worth, _)| Reverse(worth))?;
    pick(&own(&ranks[rank]), network).map(|it| it.ip)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each host is a list of `ADDRESS/BITS/KIND`, the best first. A number is a card's speed.
    fn chosen(hosts: &[&str]) -> String {
        let candidate = |text: &str| {
            let [ip, bits, kind] = text.split('/').collect::<Vec<_>>()[..] else {
                panic!("{text}")
            };
            let (ip, megabits): (IpAddr, _) = (ip.parse().unwrap(), kind.parse().unwrap_or(0));
            let reach = match kind {
                "bridge" => Reach::Doubtful,
                "veth" => Reach::Possible,
                _ => Reach::Likely,
            };
            let merit = Merit { reach, megabits, default_route: kind == "out", ipv4: ip.is_ipv4() };
            Candidate { merit, ip, bits: bits.parse().unwrap() }
        };
        let ranks: Vec<Vec<_>> =
            hosts.iter().map(|host| host.split(' ').map(candidate).collect()).collect();
        let text = |rank| choose(&ranks, rank).map_or("none".into(), |ip| ip.to_string());
        (0..ranks.len()).map(text).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_subnet_must_have_every_host() {
        let [a, b] =
            [1, 2].map(|n| format!("10.{n}.0.2/24/out 192.0.2.{n}/24/veth fd00::{n}/64/veth"));
        assert_eq!(chosen(&[&a, &a, &b]), "192.0.2.1 192.0.2.1 192.0.2.2");
        assert_eq!(chosen(&[&a, &b, "10.3.0.2/24/out fd00::3/64/veth"]), "fd00::1 fd00::2 fd00::3");
    }

    #[test]
    fn an_address_that_two_hosts_have_is_passed_over() {
        let [a, b] = [1, 2].map(|n| format!("10.0.2.15/24/1000 192.0.2.{n}/24/veth"));
        assert_eq!(chosen(&[&a, &b]), "192.0.2.1 192.0.2.2");
    }

    #[test]
    fn routed_hosts_keep_their_best_interfaces() {
        for (best, shared) in [("100000", "1000"), ("out", "bridge")] {
            let [a, b] = [1, 2].map(|n| format!("10.{n}.0.2/24/{best} 192.0.2.{n}/24/{shared}"));
            assert_eq!(chosen(&[&a, &b]), "10.1.0.2 10.2.0.2");
        }
    }

    #[test]
    fn routed_hosts_agree_on_a_family() {
        assert_eq!(
            chosen(&["10.1.0.2/24/out fd01::1/64/out", "fd02::1/64/out"]),
            "fd01::1 fd02::1"
        );
        assert_eq!(chosen(&["10.1.0.2/24/out", "fd02::1/64/out"]), "none none");
    }
}
