//! Datagrams and multicast between the hosts, behind firewalls that show which way they take.

use std::collections::BTreeSet;
use std::time::Duration;

use photon::{Config, Event, Filter, MulticastAddress, PeerState, Photon, Result};

use crate::cluster::{Rank, TWO_EACH, on_changed_hosts, on_hosts};
use crate::{filter, pattern};

const GROUP: MulticastAddress = MulticastAddress::new(1);

/// Every rank sends the longest datagram to each and to the group, until all have come. Returns
/// whether that has made any connection.
fn gossip(photon: &Photon, &Rank { rank, size }: &Rank) -> Result<bool> {
    let mut endpoint = photon.endpoint(0)?;
    let (len, mut came) = (endpoint.max_datagram(), BTreeSet::new());
    endpoint.join_multicast(GROUP)?;
    while photon.allgather_bytes(&[u8::from(came.len() == 2 * size)])?.concat().contains(&0) {
        for peer in 0..size {
            endpoint.send_datagram(peer, &pattern(rank, peer, len))?;
        }
        endpoint.send_multicast(GROUP, &pattern(rank, size, len))?;
        while let Some(event) = endpoint.wait_for(Filter::ANY, Duration::from_millis(10))? {
            let Event::Datagram { peer, group, data, .. } = event else { panic!("{event:?}") };
            assert!(*data == *pattern(peer, group.map_or(rank, |_| size), len), "from {peer}");
            came.insert((peer, group));
        }
    }
    Ok((0..size).any(|peer| endpoint.peer_state(peer) != Ok(PeerState::Untouched)))
}

#[test]
fn datagrams_need_only_the_udp_ports_of_the_range() {
    on_hosts(TWO_EACH, |rank| {
        let photon = rank.init(Config::new().set("PHOTON_FABRIC_PORTS", "50000-50001"))?;
        if rank.rank % 2 == 0 {
            filter("meta l4proto tcp drop");
            filter("udp dport != 50000-50001 drop");
        }
        assert!(!gossip(&photon, &rank)?);
        photon.finalize()
    });
}

#[test]
fn datagrams_that_ipv6_has_to_fragment_come_whole_over_a_link_that_loses_some() {
    let changes = "ip address flush wire; ip address add fd00::$N/64 dev wire nodad";
    on_changed_hosts(changes, &[0, 1], |rank| {
        let photon = rank.init(Config::new())?;
        filter("exthdr frag exists numgen inc mod 5 == 0 drop");
        assert!(!gossip(&photon, &rank)?);
        photon.finalize()
    });
}

#[test]
fn one_ranks_setting_takes_all_datagrams_through_a_firewall_that_passes_no_udp() {
    on_hosts(&[0, 1], |rank| {
        let config = Config::new().set("PHOTON_FABRIC_DATAGRAMS", ["yes", "no"][rank.rank]);
        let photon = rank.init(config)?;
        // docs/promises.md gives the difference.
        let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().count();
        let counts = photon.allgather_bytes(&[descriptors as u8])?.concat();
        assert_eq!(counts[0] - counts[1], 5, "{counts:?}");
        filter("meta l4proto udp drop");
        assert!(gossip(&photon, &rank)?);
        photon.finalize()
    });
}

#[test]
fn endpoints_that_just_fit_the_limit_of_descriptors_leave_datagrams_to_connections() {
    on_hosts(&[0, 1], |rank| {
        let limit = rustix::process::Rlimit { current: Some(128), maximum: Some(128) };
        rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
        let photon = rank.init(Config::new().set("PHOTON_ENDPOINTS", "4"))?;
        assert!(gossip(&photon, &rank)?);
        photon.finalize()
    });
}
