//! What `verbs;ofi_rxm` makes of its shared receives.

use photon::{Event, Notify};

use crate::pair::pair;

/// The MiB that this process has pinned.
fn pinned() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
}

#[test]
#[ignore = "needs an RDMA device"]
fn ids_come_by_immediates_and_a_connection_pins_no_receives() {
    pair(
        |config, _| config,
        |rank| {
            let before = pinned();
            rank.barrier.wait();
            for peer in [rank.other, 1 - rank.other] {
                rank.endpoint.notify(peer, Notify::remote(7)).unwrap();
                assert!(matches!(rank.next(), Event::Remote { id: 7, .. }));
            }
            rank.barrier.wait();
            // Six ends of connections would take 2 MiB each, from two pools of 18 MiB.
            let after = pinned();
            assert!(after < before + 6, "{before} MiB, and then {after}");
            assert_ne!(rank.attribute("immediates"), "0");
        },
    );
}
