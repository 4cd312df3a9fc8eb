//! The device's datagrams and multicast, on ports and without the protocol.

use photon_core::backend::datagram::{Destination, GroupId, MAX_GROUPS};
use photon_core::backend::{Directory, Refusal};
use photon_sys::backend::Context;
use photon_sys::datagrams::HANDLES;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::rig::{Rig, context, is_verbs};

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251 + seed) as u8).collect()
}

impl Rig {
    #[track_caller]
    fn send(&mut self, rank: usize, to: Destination, bytes: &[u8]) {
        self.post(rank, |port| port.datagrams().expect("datagrams").send(to, bytes));
    }

    /// The next datagram of `rank`.
    #[track_caller]
    fn arrival(&mut self, rank: usize) -> Vec<u8> {
        self.run_until(|sides| !sides[rank].datagrams.is_empty());
        self.0[rank].datagrams.remove(0)
    }

    #[track_caller]
    fn join(&mut self, rank: usize, group: GroupId) {
        self.post(rank, |port| port.datagrams().unwrap().join(group));
    }

    /// Sends to `group` as soon as `rank` has a route, and checks that the `members` get it and no other rank does.
    #[track_caller]
    fn multicast(&mut self, rank: usize, group: GroupId, members: &[usize]) {
        let bytes = pattern(group as usize % 251, 200);
        let to = Destination::Group(group);
        self.run_until(|sides| sides[rank].port.datagrams().unwrap().send(to, &bytes).is_ok());
        for peer in (0..self.0.len()).filter(|&peer| peer != rank) {
            if members.contains(&peer) {
                assert_eq!(self.arrival(peer), bytes, "at rank {peer}");
            }
        }
        for peer in (0..self.0.len()).filter(|&peer| peer != rank) {
            self.send(rank, Destination::Rank(peer), b"the end");
            assert_eq!(self.arrival(peer), b"the end", "at rank {peer}");
        }
        self.0[rank].datagrams.clear();
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn every_size_arrives_whole_wakes_its_receiver_and_connects_nobody() {
    let mut rig = Rig::new(2, &[]);
    let most = rig.0[0].backend.datagrams().max_len;
    assert!(rig.0[0].backend.datagrams().is_usable());
    for polled in [false, true, false] {
        rig.0.iter_mut().for_each(|side| side.port.datagrams().unwrap().set_polled(polled));
        for (turn, len) in [1, 19, 128, 129, most - 1, most].into_iter().enumerate() {
            let (from, bytes) = (turn % 2, pattern(turn, len));
            rig.send(from, Destination::Rank(1 - from), &bytes);
            assert_eq!(rig.arrival(1 - from), bytes);
        }
    }
    let attributes = rig.0[0].backend.attributes();
    assert!(attributes.iter().all(|it| it.name != "connections" || it.value == "0"));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_flood_holds_up_neither_its_sender_nor_a_later_connection() {
    let mut rig = Rig::new(2, &[]);
    rig.0[1].away = true;
    (0..300).for_each(|turn| rig.send(0, Destination::Rank(1), &pattern(turn, 200)));
    rig.0[1].away = false;
    rig.introduce(0, 1);
    rig.run_until(|sides| sides[1].datagrams.len() >= 100);
    rig.send(0, Destination::Rank(1), b"the end");
    rig.run_until(|sides| sides[1].datagrams.pop_if(|last| last == b"the end").is_some());
    let kept = &rig.0[1].datagrams;
    assert!(kept.len() < 300 && kept.iter().all(|it| *it == pattern(it[0].into(), 200)));
}

#[test]
#[ignore = "needs an RDMA device"]
fn more_peers_than_address_handles_are_all_reached() {
    let mut rig = Rig::new(2, &[]);
    // All ranks but the first are the same port, and the last has given no address.
    let (ranks, theirs) = (HANDLES + 3, rig.0[1].port.address());
    let addresses = (0..ranks).map(|rank| if rank + 1 < ranks { theirs.clone() } else { vec![] });
    rig.0[0].port.start(addresses.map(Vec::into_boxed_slice).collect::<Directory>()).unwrap();
    let refused = rig.0[0].port.datagrams().unwrap().send(Destination::Rank(ranks - 1), b"lost");
    assert!(matches!(refused, Err(Refusal::Failed(_))), "{refused:?}");
    let peers: Vec<_> = (1..ranks - 1).chain([HANDLES, 1]).collect();
    for batch in peers.chunks(32) {
        batch.iter().for_each(|&peer| rig.send(0, Destination::Rank(peer), &peer.to_le_bytes()));
        batch.iter().for_each(|&peer| assert_eq!(rig.arrival(1), peer.to_le_bytes()));
    }
    // Rank 1 was evicted, and rank `HANDLES` was not.
    assert!(!is_verbs() || rig.0[0].count("address_handles") == HANDLES as u64 + 2);
}

#[test]
#[ignore = "needs an RDMA device"]
fn under_a_low_lock_limit_they_give_way_to_the_rest() {
    let limit = getrlimit(Resource::Memlock);
    let low = limit.current.unwrap_or(u64::MAX).min(64 << 20);
    setrlimit(Resource::Memlock, Rlimit { current: Some(low), ..limit }).unwrap();
    let mut rig = Rig::of((0..2).map(|rank| Context { endpoints: 256, ..context(rank, 2, &[]) }));
    setrlimit(Resource::Memlock, limit).unwrap();
    assert!(!rig.0[0].backend.datagrams().is_usable());
    rig.introduce(0, 1);
}

mod multicast {
    use super::*;

    /// How many of Photon's groups the host has told its switches of, if it is on RoCE.
    fn announced(rig: &Rig) -> Option<usize> {
        let table = std::fs::read_to_string("/proc/net/igmp").unwrap();
        let groups = table.split_whitespace().filter_map(|it| u32::from_str_radix(it, 16).ok());
        let ours = groups.filter(|&group| u32::from_be(group) >> 18 == 0xefc0_0000 >> 18);
        (rig.0[0].attribute("link_layer") == "Ethernet").then(|| ours.count())
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn one_send_reaches_those_that_have_joined_and_not_left() {
        let mut rig = Rig::new(3, &[]);
        assert!(rig.0[0].backend.datagrams().multicast);
        // On RoCE the last two share an address.
        let (other, group, twin) = (9, 5, 5 | 1 << 40);
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let before = descriptors();
        for (rank, group) in [(1, group), (2, group), (2, twin), (1, other)] {
            rig.join(rank, group);
        }
        assert!(announced(&rig).is_none_or(|count| count == 2));
        rig.multicast(0, group, &[1, 2]);
        rig.multicast(0, other, &[1]);
        (1..3).for_each(|rank| rig.0[rank].port.datagrams().unwrap().leave(group));
        rig.multicast(0, twin, &[2]);
        rig.join(0, other);
        rig.multicast(2, other, &[0, 1]);
        assert_eq!(rig.0[0].count("multicasts"), 3);
        // As docs/promises.md says: one for each port, and two that librdmacm opens once in a process.
        assert!([3, 3 + 2].contains(&(descriptors() - before)));
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_sender_keeps_few_groups_and_all_its_own() {
        let mut rig = Rig::new(2, &[]);
        rig.join(0, 1000);
        for group in 0..MAX_GROUPS as GroupId + 8 {
            let _ = rig.0[0].port.datagrams().unwrap().send(Destination::Group(group), b"anybody");
        }
        assert!(announced(&rig).is_none_or(|count| count == MAX_GROUPS + 1));
        rig.multicast(1, 1000, &[0]);
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_setting_or_a_crowded_host_leaves_it_to_fan_out() {
        let crowded = Context { local_size: 65_536, ..context(0, 1, &[]) };
        for context in [context(0, 1, &[("PHOTON_VERBS_MULTICAST", "no")]), crowded] {
            let support = Rig::of([context]).0[0].backend.datagrams();
            assert!(support.is_usable() && !support.multicast);
        }
    }
}

/// These need the two devices of `lossy-link.sh`.
mod link {
    use super::*;

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_datagram_to_a_group_crosses_the_wire_and_subnets_are_told_apart() {
        let devices = ["rxe1", "rxe2", "rxe2"].map(|device| [("PHOTON_VERBS_DEVICE", device)]);
        let mut rig = Rig::of((0..3).map(|rank| context(rank, 3, &devices[rank])));
        (1..3).for_each(|rank| rig.join(rank, 3));
        rig.multicast(0, 3, &[1, 2]);
        let [here, there] = [0, 1].map(|rank| rig.0[rank].backend.datagrams());
        let beyond = Rig::new(1, &[("PHOTON_VERBS_DEVICE", "rxe0")]).0[0].backend.datagrams();
        assert!(here.least(there).multicast && beyond.multicast && !here.least(beyond).multicast);
    }
}
