//! Hosts with several networks, of which only the one on `wire` joins them.

use std::time::Duration;

use photon::{Config, Group};

use crate::cluster::{on_changed_hosts, shell};

/// Makes the interface `aside`, which has a carrier and leads nowhere.
const ASIDE: &str = "ip link add aside up type veth peer name void; ip link set void up
    for _ in $(seq 500); do ip link show aside | grep -q 'state UP' && break; sleep 0.01; done";
const ONLY_IPV6: &str = "ip address flush wire; ip address add fd00::$N/64 dev wire nodad";

/// The ranks meet at addresses that are `prefix` and their host's number.
fn meet_at(prefix: &str, changes: &str) {
    on_changed_hosts(&format!("{ASIDE}\n{changes}"), &[0, 0, 1], |rank| {
        let photon = rank.init(Config::new())?;
        let chosen = photon.attributes().into_iter().find(|found| found.name == "interface");
        assert_eq!(chosen.unwrap().value, format!("wire ({prefix}{})", 1 + rank.rank / 2));
        photon.endpoint(0)?.barrier(&Group::ALL)?;
        photon.finalize()
    });
}

#[test]
fn a_link_local_address_comes_after_any_other() {
    meet_at("fd00::", &format!("{ONLY_IPV6}; ip address add 169.254.7.$N/16 dev aside"));
}

#[test]
fn a_link_local_address_serves_where_there_is_no_other() {
    meet_at("169.254.7.", "ip address flush wire; ip address add 169.254.7.$N/16 dev wire");
}

#[test]
fn hosts_agree_on_a_family_of_addresses() {
    meet_at("fd00::", &format!("{ONLY_IPV6}; [ $N = 2 ] || ip address add 10.9.0.1/24 dev wire"));
}

#[test]
fn a_shared_subnet_comes_before_default_routes_that_differ() {
    meet_at("10.9.0.", "ip address add 10.$N.0.2/24 dev aside; ip route add default via 10.$N.0.1");
}

#[test]
fn an_address_that_every_host_has_is_not_used() {
    meet_at("10.9.0.", "ip address add 10.0.2.15/24 dev aside; ip route add default via 10.0.2.2");
}

#[test]
fn a_network_that_only_seems_shared_is_an_error_that_names_the_setting() {
    let changes =
        format!("{ASIDE}\nip address add 10.1.0.$N/24 dev aside; ip route add default dev aside");
    on_changed_hosts(&changes, &[0, 1], |rank| {
        // A call meets silence, or is refused at once.
        for route in ["true", "ip route add prohibit 10.1.0.0/30"] {
            let photon = rank.init(Config::new().timeout(Duration::from_secs(1)))?;
            shell(route);
            let error = photon.endpoint(0)?.barrier(&Group::ALL).unwrap_err().to_string();
            assert!(error.contains("PHOTON_FABRIC_INTERFACE"), "{error}");
            photon.allgather_bytes(&[])?;
        }
        let photon = rank.init(Config::new().set("PHOTON_FABRIC_INTERFACE", "10.9.0.0/24"))?;
        photon.endpoint(0)?.barrier(&Group::ALL)?;
        photon.finalize()
    });
}
