//! Verbs on a link that fails. These need the two devices of `lossy-link.sh`.

use std::process::Command;
use std::time::Duration;

use photon::{AtomicOp, Config, DeviceEventKind, Event, Notify};
use photon_core::backend::Write;

use crate::pair::{REGION, pair};
use crate::rig::{Rig, context};

fn across(config: Config, rank: usize) -> Config {
    config.set("PHOTON_VERBS_DEVICE", format_args!("rxe{}", rank + 1))
}

fn run(command: &str) -> String {
    let output = Command::new("sh").args(["-c", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs an RDMA device"]
fn five_percent_loss_only_slows_the_job() {
    run("for end in va vb; do tc qdisc add dev $end root netem loss 5%; done");
    let pattern: Vec<u32> = (0..REGION as u32 / 4).map(|n| n.wrapping_mul(0x9e37_79b9)).collect();
    pair(across, |rank| {
        for len in [1024, 32 << 10] {
            let (blank, mut found) = (vec![0; pattern.len()], vec![0u32; pattern.len()]);
            rank.region.write(0, if rank.other == 1 { &pattern } else { &blank }).unwrap();
            rank.barrier.wait();
            rank.stream((REGION / len) as u64, len);
            rank.endpoint.get(rank.other, &mut found, rank.theirs.at(0)).unwrap();
            assert!(found == pattern, "the bytes differ");
            rank.barrier.wait();
        }
        rank.region.store(0, 0u64).unwrap();
        rank.barrier.wait();
        for n in 0..40 {
            assert_eq!(
                rank.endpoint.atomic(rank.other, rank.theirs.at(0), AtomicOp::Add(1)),
                Ok(n)
            );
        }
        rank.barrier.wait();
    });
    let statistics =
        run("tc -s qdisc show dev va; tc qdisc del dev va root; tc qdisc del dev vb root");
    assert!(statistics.contains("netem") && !statistics.contains("dropped 0,"), "{statistics}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_outage_that_is_shorter_than_the_timeout_loses_and_doubles_nothing() {
    pair(across, |rank| {
        let (other, word) = (rank.other, rank.theirs.at(REGION - 8));
        assert_eq!(rank.endpoint.atomic(other, word, AtomicOp::Add(1)), Ok(0));
        rank.barrier.wait();
        // Rank 0's requests arrive and their answers do not, for longer than any finite count of retries.
        let outage = (other == 1).then(|| {
            run("tc qdisc add dev vb root netem loss 100%");
            std::thread::spawn(|| run("sleep 2; tc qdisc del dev vb root"))
        });
        rank.barrier.wait();
        assert_eq!(rank.endpoint.atomic(other, word, AtomicOp::Add(1)), Ok(1));
        outage.map(|outage| outage.join().unwrap());
        rank.stream(8, 1024);
        assert_eq!(rank.region.load(REGION - 8), Ok(2u64));
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_port_that_closes_tells_its_peers_across_the_wire() {
    let side = |rank, device| context(rank, 2, &[("PHOTON_VERBS_DEVICE", device)]);
    let mut rig = Rig::of([side(0, "rxe1"), side(1, "rxe2")]);
    rig.introduce(0, 1);
    rig.0.pop();
    rig.run_until(|sides| !sides[0].lost.is_empty());
    assert!(rig.0[0].lost[0].1.to_string().contains("closed its port"), "{:?}", rig.0[0].lost);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_downed_port_is_an_event_and_ends_what_is_open() {
    pair(
        |config, rank| across(config, rank).timeout(Duration::from_secs(4)),
        |rank| {
            rank.stream(1, 64 << 10);
            if rank.other == 1 {
                run("ip link set va down");
            }
            rank.barrier.wait();
            // The post is refused if a heartbeat has failed already.
            let posted = rank.endpoint.get_with_completion(
                rank.other,
                &rank.region,
                rank.theirs.at(0),
                Notify::local(5),
            );
            let (mut open, mut down, mut lost) = (posted.is_ok(), false, false);
            while open || !down || !lost {
                match rank.next() {
                    Event::Device(news) => down |= news.kind == DeviceEventKind::PortDown,
                    Event::PeerLost { peer, .. } if peer == rank.other && !lost => lost = true,
                    Event::Failed { id: Some(5), error, .. }
                        if open && error.peer() == Some(rank.other) =>
                    {
                        open = false
                    }
                    other => panic!("{other:?}"),
                }
            }
            rank.barrier.wait();
            if rank.other == 1 {
                run("ip link set va up; ip route replace 10.9.0.2 dev va table 11");
            }
            while !matches!(rank.next(), Event::Device(news) if news.kind == DeviceEventKind::PortUp)
            {
            }
        },
    );
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_first_contact_outlasts_a_missing_route() {
    let side = |rank, device| context(rank, 2, &[("PHOTON_VERBS_DEVICE", device)]);
    let mut rig = Rig::of([side(0, "rxe1"), side(1, "rxe2")]);
    rig.0[1].away = true;
    rig.0[0].port.connect(1).unwrap();
    run("ip route replace unreachable 10.9.0.2 table 11");
    let enough = rig.0[0].count("connect_retries") + 3;
    rig.run_until(|sides| sides[0].count("connect_retries") >= enough);
    run("ip route replace 10.9.0.2 dev va table 11");
    rig.0[1].away = false;
    rig.write(0, Write { immediate: Some(1), ..rig.copy(0, 1, 1) });
    rig.run_until(|sides| sides[1].immediates == [1]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_ranks_of_a_host_take_equal_devices_in_turn() {
    pair(
        |config, _| config.set("PHOTON_VERBS_DEVICE", "rxe2, rxe1"),
        |rank| {
            assert_eq!(rank.attribute("device"), ["rxe2:1", "rxe1:1"][rank.other]);
            rank.stream(8, 1024);
        },
    );
}
