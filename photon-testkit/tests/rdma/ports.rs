//! What a backend promises the protocol.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use photon_core::ErrorKind;
use photon_core::backend::*;
use photon_sys::backend::Context;

use crate::rig::{Rig, context};

pub const SHALLOW: &[(&str, &str)] = &[
    ("PHOTON_VERBS_SEND_DEPTH", "8"),
    ("PHOTON_VERBS_RECEIVE_DEPTH", "8"),
    ("PHOTON_DAPL_SEND_DEPTH", "8"),
];

#[test]
#[ignore = "needs an RDMA device"]
fn ranks_that_all_start_at_once_reach_each_other_and_themselves() {
    let mut rig = Rig::new(3, &[]);
    let pairs = || (0..3).flat_map(|rank| (0..3).map(move |peer| (rank, peer)));
    pairs().for_each(|(rank, peer)| rig.0[rank].port.connect(peer).unwrap());
    for (rank, peer) in pairs() {
        rig.write(
            rank,
            Write { immediate: Some(0xd234_5600 + rank as u64), ..rig.copy(rank, peer, rank) },
        );
    }
    rig.run_until(|sides| sides.iter().all(|side| side.immediates.len() == 3));
    for (rank, peer) in pairs() {
        assert!(rig.0[peer].immediates.contains(&(0xd234_5600 + rank as u64)));
        assert_eq!(rig.0[peer].words[rank].load(SeqCst), 1_000_001 * rank as u64);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn reads_and_atomics_need_no_help_from_the_target() {
    let mut rig = Rig::new(2, &[]);
    rig.introduce(0, 1);
    rig.0[1].away = true;
    let read = Read {
        peer: 1,
        from: rig.0[1].there(100),
        to: rig.0[0].here(100),
        len: 16_000,
        token: u64::MAX,
    };
    // SAFETY: here and below, the words outlive the port.
    rig.post(0, |port| unsafe { port.read(&read) });
    let swap = |expected| DeviceAtomic::CompareSwap { expected, new: 9 };
    for (n, operation) in
        [DeviceAtomic::FetchAdd(5), swap(1), swap(1_000_006)].into_iter().enumerate()
    {
        let atomic = Atomic {
            peer: 1,
            word: rig.0[1].there(1),
            operation,
            result: rig.0[0].here(4 * n),
            token: n as u64,
        };
        // SAFETY: as above.
        rig.post(0, |port| unsafe { port.atomic(&atomic) });
    }
    rig.run_until(|sides| sides[0].ended.len() == 4);
    assert_eq!(rig.0[0].ended, [u64::MAX, 0, 1, 2].map(|token| (token, Ok(()))));
    let ours = [0, 4, 8, 100, 2099, 2100].map(|word| rig.0[0].words[word].load(SeqCst));
    assert_eq!(ours, [1_000_001, 1_000_006, 1_000_006, 1_000_100, 1_002_099, 2100]);
    assert_eq!(rig.0[1].words[1].load(SeqCst), 9);
}

#[test]
#[ignore = "needs an RDMA device"]
fn shallow_queues_that_are_served_only_on_refusal_lose_and_repeat_nothing() {
    let mut rig = Rig::new(2, SHALLOW);
    rig.0[0].port.connect(1).unwrap();
    for n in 0..1500 {
        let report = if n % 7 == 0 { Report::SourceFree(n) } else { Report::Never };
        rig.write(0, Write { immediate: Some(n), report, ..rig.copy(0, 1, n as usize) });
    }
    rig.run_until(|sides| sides[1].immediates.len() >= 1500 && sides[0].ended.len() >= 215);
    assert!(rig.0[1].immediates.iter().copied().eq(0..1500));
    assert!(rig.0[0].ended.iter().cloned().eq((0..1500).step_by(7).map(|n| (n, Ok(())))));
    assert!(
        rig.0
            .iter()
            .flat_map(|side| &side.news)
            .all(|news| news.kind == DeviceEventKind::ReceiveQueueLimit)
    );
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_bad_key_fails_its_write_and_all_behind_it() {
    let mut rig = Rig::new(2, &[]);
    rig.introduce(0, 1);
    let mut writes =
        [1, 2, 3].map(|n| Write { report: Report::Delivered(n as u64), ..rig.copy(0, 1, n) });
    writes[1].to.key[0] ^= 0x55;
    writes.into_iter().for_each(|write| rig.write(0, write));
    rig.run_until(|sides| sides[0].ended.len() == 3 && sides[0].lost.len() == 1);
    let outcomes: Vec<_> =
        rig.0[0].ended.iter().map(|(token, outcome)| (*token, outcome.is_ok())).collect();
    assert_eq!(outcomes, [(1, true), (2, false), (3, false)]);
    let (peer, error) = &rig.0[0].lost[0];
    assert_eq!((*peer, error.kind()), (1, ErrorKind::InvalidKey), "{error}");
    assert_eq!([1, 2, 3].map(|word| rig.0[1].words[word].load(SeqCst)), [1, 1_000_002, 1_000_003]);
}

/// Soft-RoCE's provider refuses an unaligned atomic in the post. A card fails it later.
#[test]
#[ignore = "needs an RDMA device"]
fn a_post_that_the_provider_refuses_ends_once_and_so_do_those_around_it() {
    let mut rig = Rig::new(2, &[]);
    rig.introduce(0, 1);
    rig.write(0, Write { report: Report::Delivered(1), ..rig.copy(0, 1, 1) });
    let (mut word, result) = (rig.0[1].there(2), rig.0[0].here(4));
    word.address += 1;
    let atomic = Atomic { peer: 1, word, operation: DeviceAtomic::FetchAdd(1), result, token: 2 };
    // SAFETY: the words outlive the port.
    rig.post(0, |port| unsafe { port.atomic(&atomic) });
    rig.run_until(|sides| sides[0].ended.len() == 2 && sides[0].lost.len() == 1);
    let [(1, _), (2, Err(error))] = &rig.0[0].ended[..] else { panic!("{:?}", rig.0[0].ended) };
    assert_eq!((error.peer(), rig.0[1].words[2].load(SeqCst)), (Some(1), 1_000_002), "{error}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn what_a_dropped_port_had_posted_arrives_and_posts_to_it_fail() {
    let mut rig = Rig::new(2, &[]);
    rig.introduce(0, 1);
    rig.introduce(1, 0);
    let late = Write { report: Report::Delivered(7), ..rig.copy(0, 1, 1) };
    (0..40).for_each(|n| rig.write(1, Write { immediate: Some(n), ..rig.copy(1, 0, 2) }));
    rig.0.pop();
    rig.write(0, late);
    rig.run_until(|sides| sides[0].ended.len() == 1 && sides[0].lost.len() == 1);
    assert!(rig.0[0].immediates.iter().copied().eq(0..40));
    let error = rig.0[0].ended[0].1.clone().unwrap_err();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(1)), "{error}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_rank_of_another_job_is_never_connected() {
    let ours = Context { timeout: Duration::from_millis(700), ..context(0, 2, &[]) };
    let mut rig = Rig::of([ours.clone(), Context { rank: 1, job: ours.job ^ 1 << 40, ..ours }]);
    rig.0[0].port.connect(1).unwrap();
    rig.run_until(|sides| !sides[0].lost.is_empty());
    assert!(rig.0[0].lost[0].1.to_string().starts_with("rank 1 at "), "{:?}", rig.0[0].lost);
    assert_eq!(rig.0[0].count("connections") + rig.0[1].count("connections"), 0);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_forked_child_that_uses_the_memory_and_drops_everything_does_no_harm() {
    let mut rig = Rig::new(2, &[]);
    rig.introduce(0, 1);
    // SAFETY: the child only touches and frees its own copy of the rig.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            rig.0[1].words[5].store(0, SeqCst);
            drop(rig);
            libc::exit(0);
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    rig.0[1].words[6].store(0, SeqCst);
    rig.write(0, Write { immediate: Some(1), ..rig.copy(0, 1, 5) });
    rig.run_until(|sides| sides[1].immediates == [1]);
    assert_eq!(rig.0[1].words[5].load(SeqCst), 5);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_poster_that_was_refused_is_not_let_to_sleep_once_there_is_room() {
    let mut rig = Rig::new(2, SHALLOW);
    rig.introduce(0, 1);
    let (write, port) = (rig.copy(0, 1, 1), &mut rig.0[0].port);
    // SAFETY: the words outlive the port.
    while unsafe { port.write(&write) }.is_ok() {}
    let (limit, mut events) = (Instant::now() + Duration::from_secs(30), Vec::new());
    // SAFETY: as above.
    while unsafe { port.write(&write) }.is_err() {
        assert!(Instant::now() < limit, "the queue stays full");
        port.poll(&mut events);
    }
    assert!(events.is_empty() && !port.arm());
}
