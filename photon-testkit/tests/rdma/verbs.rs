//! What only the verbs backend does.

use std::time::{Duration, Instant};

use photon::Event;
use photon_core::backend::*;

use crate::pair::pair;
use crate::ports::SHALLOW;
use crate::rig::{Rig, context, open};

#[test]
#[ignore = "needs an RDMA device"]
fn a_receiver_that_is_not_ready_is_waited_for_and_counted() {
    let mut rig = Rig::new(2, SHALLOW);
    rig.introduce(0, 1);
    rig.0[1].away = true;
    (0..12).for_each(|n| rig.write(0, Write { immediate: Some(n), ..rig.copy(0, 1, 1) }));
    // Longer than all the retries of a lost packet.
    let back = Instant::now() + Duration::from_millis(1200);
    rig.run_until(|_| Instant::now() > back);
    rig.0[1].away = false;
    rig.run_until(|sides| sides[1].immediates.len() == 12 && !sides[1].news.is_empty());
    assert!(rig.0[0].lost.is_empty());
    assert_eq!(rig.0[1].news[0].kind, DeviceEventKind::ReceiveQueueLimit);
    assert_ne!(rig.0[1].attribute("receiver_not_ready"), "0");
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_run_of_posts_rings_the_doorbell_and_completes_once() {
    let mut rig = Rig::new(2, &[]);
    rig.introduce(0, 1);
    let counts = |rig: &Rig| {
        ["work_requests", "doorbells", "signalled_requests"].map(|name| rig.0[0].count(name))
    };
    assert_eq!(counts(&rig), [1, 1, 1]);
    (0..20)
        .for_each(|n| rig.write(0, Write { report: Report::SourceFree(n), ..rig.copy(0, 1, 1) }));
    rig.run_until(|sides| sides[0].ended.len() == 20);
    assert_eq!(counts(&rig), [21, 2, 2]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_unanswered_call_is_repeated_until_the_peer_is_there() {
    let mut rig = Rig::new(2, &[]);
    rig.0[1].away = true;
    rig.0[0].port.connect(1).unwrap();
    rig.run_until(|sides| sides[0].count("connect_retries") >= 3);
    rig.0[1].away = false;
    rig.write(0, Write { immediate: Some(1), ..rig.copy(0, 1, 1) });
    rig.run_until(|sides| sides[1].immediates == [1]);
    assert_eq!(rig.0[1].count("connections"), 1);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_setting_that_the_port_cannot_meet_is_refused_with_the_choices() {
    for (name, value, choices) in [
        ("PHOTON_VERBS_GID_INDEX", "250", "a GID of "),
        ("PHOTON_VERBS_DEVICE", "none9", "one of "),
        ("PHOTON_VERBS_MTU", "1500", "a power of two from 256"),
        ("PHOTON_VERBS_PKEY", "0x1234", "fff"),
    ] {
        let error = open(&context(0, 1, &[(name, value)])).err().expect(name).to_string();
        assert!(error.starts_with(name) && error.contains(choices), "{error}");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_progress_thread_refills_the_receive_queue_while_the_program_is_away() {
    pair(
        |config, _| config.set("PHOTON_VERBS_RECEIVE_DEPTH", 8).set("PHOTON_VERBS_GATHER", "no"),
        |rank| {
            if rank.other == 1 {
                (0..100).for_each(|n| rank.put(0, 8, n));
                // A read ends only behind the writes, each of which takes a receive.
                rank.endpoint.get(1, &mut [0u64], rank.theirs.at(0)).unwrap();
            }
            rank.barrier.wait();
            if rank.other == 0 {
                let ids = std::iter::repeat_with(|| rank.next()).filter_map(|event| match event {
                    Event::Remote { id, .. } => Some(id),
                    Event::Device(news) if news.kind == DeviceEventKind::ReceiveQueueLimit => None,
                    other => panic!("{other:?}"),
                });
                assert!(ids.take(100).eq(0..100));
            }
            rank.barrier.wait();
        },
    );
}

#[test]
#[ignore = "needs an RDMA device"]
fn settings_override_the_choices_and_show_as_attributes() {
    let changes = [
        ("PHOTON_VERBS_MTU", "512", "mtu"),
        ("PHOTON_VERBS_SERVICE_LEVEL", "1", "service_level"),
        ("PHOTON_VERBS_TRAFFIC_CLASS", "8", "traffic_class"),
        ("PHOTON_VERBS_INLINE", "0", "inline_size"),
        ("PHOTON_VERBS_ACK_TIMEOUT", "17", "ack_timeout"),
    ];
    let mut rig = Rig::new(2, &changes.map(|(name, value, _)| (name, value)));
    rig.introduce(0, 1);
    for (_, value, attribute) in changes {
        assert_eq!(rig.0[0].attribute(attribute), value);
    }
    assert_eq!(rig.0[0].count("inline_requests"), 0);
}
