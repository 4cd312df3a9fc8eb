//! What `verbs;ofi_rxm` pins for its receives.

use std::sync::atomic::Ordering::SeqCst;

use crate::rig::{Rig, context};

/// The MiB that this process has pinned.
fn pinned() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_large_job_pins_its_receives_once_and_a_small_one_for_each_peer() {
    // The MiB of an endpoint as it opens, and for its first peer. Sends take a pool of 16 MiB.
    for (size, at_first, for_a_peer) in [(32, 0..2, 30..38), (33, 62..70, 0..20)] {
        let before = pinned();
        let mut rig = Rig::of([0, 1].map(|rank| context(rank, size, &[])));
        let opened = pinned();
        for (from, to, word) in [(0, 1, 1), (1, 0, 2)] {
            let (write, value) = (rig.copy(from, to, word), rig.0[from].words[word].load(SeqCst));
            rig.0[from].port.connect(to).unwrap();
            rig.run_until(|sides| {
                sides.iter_mut().for_each(|side| side.port.poll(&mut Vec::new()));
                // SAFETY: the words outlive the port.
                _ = unsafe { sides[from].port.write(&write) };
                sides[to].words[word].load(SeqCst) == value
            });
        }
        let found = [opened - before, pinned() - opened].map(|both| both / 2);
        assert!(
            at_first.contains(&found[0]) && for_a_peer.contains(&found[1]),
            "{size}: {found:?}"
        );
    }
}
