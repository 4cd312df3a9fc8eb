//! The system's limit on descriptors, Photon's own limits, and requests far beyond them.

use std::os::fd::AsFd;

use photon::{
    Attribute, Bootstrap, Config, Dimension, Error, MAX_SLICE, Part, Photon, RemoteRegion, Result,
    Stride,
};
use photon_core::{MAX_RANKS, MAX_REGIONS};
use rustix::process::Resource;

use super::prelude::*;

/// What a rank with one endpoint holds on shared memory before it has contacted anybody.
pub(super) const SHARED_MEMORY_DESCRIPTORS: usize = 12;

/// The descriptors that the manual gives for each active peer.
fn descriptors_per_peer(photon: &Photon) -> usize {
    let is_scm = |found: &Attribute| found.name == "adapter" && !found.value.contains("cma");
    match photon.backend() {
        _ if photon.attributes().iter().any(|found| found.name == "proxy") => 0,
        "shm" => 2,
        "fabric" => 1,
        "dapl" if photon.attributes().iter().any(is_scm) => 2,
        _ => 0,
    }
}

#[track_caller]
pub(super) fn assert_names_the_descriptor_limit(error: &Error) {
    assert_says(error, ErrorKind::Exhausted, "`ulimit -n`");
}

/// Under `ulimit -n 256`, as a ring in round 0 and all to all in round 1.
pub fn descriptors_follow_the_formula_up_to_the_limit(launch: &Launch) {
    const LIMIT: usize = 256;
    process::limit(Resource::Nofile, Some(LIMIT as u64));
    if std::env::var("PHOTON_BACKEND").is_ok_and(|backend| backend == "shm") {
        // For an ordinary user the limit also bounds the descriptors that are on their way.
        process::become_user(process::USERS[0]);
    }
    let before = process::descriptors().len();
    let r = &mut launch.join();
    let ((inbox, all), me, backend) = (r.expose(8 * launch.size), r.me, r.photon.backend());
    let base = match backend {
        "shm" => before + SHARED_MEMORY_DESCRIPTORS,
        _ => process::descriptors().len(),
    };
    r.spin(|_| (process::descriptors().len() == base).then_some(()));
    r.barrier();

    let peers: Vec<_> = match launch.round {
        0 => vec![r.next, r.previous],
        _ => (1..r.size).map(|step| (me + step) % r.size).collect(),
    };
    let (mut reached, mut errors) = (vec![0u8; r.size], Vec::new());
    for &peer in &peers {
        let (to, ids) = (all[peer].at(8 * me), Notify::local(0));
        errors.extend(r.try_post(|e| e.put_with_completion(peer, &[!me], to, ids)).err());
    }
    let mut open = peers.len() - errors.len();
    while open > 0 {
        match r.event() {
            Event::Local { peer, .. } => reached[peer] = 1,
            Event::Failed { error, .. } => errors.push(error),
            Event::PeerLost { error, .. } => {
                assert_names_the_descriptor_limit(&error);
                continue;
            }
            event => panic!("{event:?}"),
        }
        open -= 1;
    }
    errors.extend(r.endpoint.flush_all().err());
    errors.iter().for_each(assert_names_the_descriptor_limit);
    for (sender, reached) in launch.gather(&reached).iter().enumerate() {
        assert!(reached[me] == 0 || inbox.load(8 * sender) == Ok(!sender), "from rank {sender}");
    }
    let formula = base + peers.len() * descriptors_per_peer(&r.photon);
    assert_eq!(errors.is_empty(), formula <= LIMIT, "{formula} descriptors: {errors:?}");
    if formula <= LIMIT {
        r.spin(|_| (process::descriptors().len() == formula).then_some(()));
    }
    r.barrier();
}

/// Rank 0's program has taken every descriptor. It turns to rank 1, and rank 2 turns to it. A
/// backend that needs none for a peer just works.
pub fn running_out_of_descriptors_is_an_error_that_names_the_limit(launch: &Launch) {
    let r = &mut launch.join_with_short_timeout();
    let ((_, all), backend) = (r.expose(8), r.photon.backend());
    let add =
        |r: &mut Rank, peer: usize| r.endpoint.atomic(peer, all[peer].at(0), AtomicOp::Add(1));
    let (mut hoard, needs_some) = (Vec::new(), descriptors_per_peer(&r.photon) > 0);
    if r.me == 0 {
        process::limit(Resource::Nofile, Some(128));
        // The pause lets go of what init left in the listener's queue.
        std::thread::sleep(Duration::from_millis(100));
        hoard.extend(std::iter::from_fn(|| std::io::stdin().as_fd().try_clone_to_owned().ok()));
    }
    r.barrier();
    let (start, before) = (Instant::now(), process::cpu_time());
    match (r.me, needs_some) {
        (0, true) => assert_names_the_descriptor_limit(&add(r, 1).unwrap_err()),
        (2, true) if backend != "dapl" => {
            assert_names_the_descriptor_limit(&add(r, 0).unwrap_err())
        }
        // There, a rank without a descriptor cannot say so.
        (2, true) => assert_names(&add(r, 0).unwrap_err(), ErrorKind::PeerLost, 0),
        (0 | 2, false) => _ = add(r, usize::from(r.me == 0)).unwrap(),
        _ => {}
    }
    r.barrier();
    std::thread::sleep(Duration::from_millis(300));
    let used = process::cpu_time() - before;
    // uDAPL's provider has a thread of its own, which keeps trying to accept the caller.
    assert!(
        !needs_some || backend == "dapl" || used < start.elapsed() / 4,
        "it spins: {used:?} of CPU"
    );
    drop(hoard);
    r.barrier();
    if r.me == 3 {
        add(r, 0).unwrap();
    }
    r.barrier();
}

pub fn absurd_requests_are_refused_and_the_library_works_on(launch: &Launch) {
    use ErrorKind::{Exhausted, InvalidArgument, InvalidKey, OutOfBounds, Setting};
    let kind = |outcome: Result<()>| outcome.unwrap_err().kind();
    for (rank, size) in [(0, 1_000_000), (0, MAX_RANKS + 1), (usize::MAX, 2), (0, 0)] {
        let nobody = Bootstrap::custom(rank, size, |_, _| panic!("it got as far as gathering"));
        assert_eq!(kind(Photon::init_with(Config::new(), nobody).map(drop)), InvalidArgument);
    }
    let most = &usize::MAX.to_string();
    for name in ["ENDPOINTS", "QUEUE_DEPTH", "LEDGER_SIZE", "MAX_ID", "MAX_MESSAGE", "TIMEOUT"] {
        let name = &format!("PHOTON_{name}");
        for value in [most, "-1"] {
            assert_says(&launch.try_join(&[(name, value)]).err().expect(name), Setting, name);
        }
    }

    let r = &mut launch.join();
    let ((inbox, all), peer) = (r.expose(64), r.next);
    for len in [usize::MAX, usize::MAX / 2, 1 << 50] {
        assert_eq!(kind(r.photon.alloc(len).map(drop)), Exhausted);
    }
    for (start, len) in [(inbox.as_ptr(), usize::MAX), (std::ptr::null_mut(), 8)] {
        // SAFETY: no such memory can exist, so the call has to refuse it.
        assert_eq!(kind(unsafe { r.photon.register(start, len) }.map(drop)), InvalidArgument);
    }
    let (e, to, ids) = (&mut r.endpoint, all[peer].at(0), Notify::both(1, 2));
    let null = RemoteRegion::default().at(0);
    let stride = |count, len| Stride { count, len, local: usize::MAX, remote: usize::MAX };
    let outcomes = [
        (e.put_with_completion(usize::MAX, "x", to, ids), InvalidArgument),
        (e.put_with_completion(1_000_000, "x", to, ids), InvalidArgument),
        (e.route(usize::MAX).map(drop), InvalidArgument),
        (e.peer_state(usize::MAX).map(drop), InvalidArgument),
        (e.wait_for(Filter::ANY.peer(usize::MAX), None).map(drop), InvalidArgument),
        (e.put_with_completion(peer, "x", null, ids), InvalidKey),
        (e.get_with_completion(peer, &*inbox, null, ids), InvalidKey),
        (e.atomic(peer, null, AtomicOp::Add(1)).map(drop), InvalidKey),
        (e.put_with_completion(peer, "x", to.offset(usize::MAX), ids), OutOfBounds),
        (e.put_strided(peer, &*inbox, to, stride(1, usize::MAX), ids), OutOfBounds),
        (e.get_strided(peer, &*inbox, to, stride(2, 1), ids), OutOfBounds),
        (e.get_strided(peer, &*inbox, to, stride(usize::MAX, 1), ids), OutOfBounds),
        (inbox.source(0..usize::MAX).map(drop), OutOfBounds),
        (inbox.store(usize::MAX, 0u64), OutOfBounds),
        (e.wait_until(&inbox, usize::MAX, |_| true, Duration::MAX).map(drop), OutOfBounds),
        (Group::new(0..1_000_000).map(drop), InvalidArgument),
        (r.photon.endpoint(usize::MAX).map(drop), InvalidArgument),
    ];
    for (index, (outcome, wanted)) in outcomes.into_iter().enumerate() {
        assert_eq!(outcome.map_err(|error| error.kind()), Err(wanted), "call {index}");
    }
    assert_eq!(e.probe_batch(Filter::ANY, &mut Vec::new(), usize::MAX), Ok(0));
    assert_eq!(e.outstanding(usize::MAX), 0);
    r.barrier();
    std::thread::sleep(Duration::from_millis(20) * r.me as u32);
    r.post(|e| e.notify(peer, Notify::remote(4)));
    assert!(matches!(r.endpoint.wait(Duration::MAX), Ok(Some(Event::Remote { id: 4, .. }))));
    work_out(r);
}

pub fn each_limit_can_be_reached_and_not_passed(launch: &Launch) {
    const LEN: usize = 1 << 16;
    const PARTS: usize = 1 << 24;
    let settings = [("PHOTON_MAX_ID", "1024"), ("PHOTON_MAX_MESSAGE", "300000")];
    let r = &mut launch.try_join(&settings).unwrap();
    let ((inbox, all), peer, data) = (r.expose(LEN), r.next, pattern(3, 300_001));
    let to = all[peer].at(0);
    let refused = |outcome: Result<()>, limit: &str| {
        assert_says(&outcome.unwrap_err(), ErrorKind::InvalidArgument, limit);
    };

    let with_id = |len| Notify::NONE.with_remote_bytes(&data[..len]);
    refused(r.endpoint.notify(peer, with_id(1025)), "PHOTON_MAX_ID, which is 1024");
    refused(r.endpoint.put_with_completion(peer, &data[..=MAX_SLICE], to, with_id(1)), "4096");
    r.post(|e| e.put_with_completion(peer, &data[..MAX_SLICE], to, with_id(1024)));
    assert_same(&r.remote().bytes.unwrap(), &data[..1024]);
    assert_holds(&inbox, 0, &data[..MAX_SLICE]);

    refused(r.endpoint.send(peer, &data, 0), "PHOTON_MAX_MESSAGE, which is 300000");
    r.post(|e| e.send(peer, &data[1..], 0));
    assert!(matches!(r.event(), Event::Message { data: found, .. } if *found == data[1..]));

    let source = r.photon.buffer(data.clone()).unwrap();
    let halves =
        |shift: usize| Dimension { count: 2, local: 1usize << shift, remote: 1usize << shift };
    let dimensions: Vec<_> = (0..17).rev().map(halves).collect();
    refused(r.endpoint.put_strided_nd(peer, &source, to, 1, &dimensions, Notify::NONE), "16");
    r.post(|e| e.put_strided_nd(peer, &source, to, 1, &dimensions[1..], Notify::remote(1)));
    assert_eq!(r.remote().len, LEN);
    assert_holds(&inbox, 0, &data[..LEN]);

    // The check is the same on every backend, and a slow machine is spared it.
    if r.me == 0 && r.is_on_shared_memory() {
        // Pages of zeros take no memory.
        let zeros = vec![[0usize; 3]; PARTS + 1];
        // SAFETY: a part is three such numbers.
        let parts: &[Part] =
            unsafe { std::slice::from_raw_parts(zeros.as_ptr().cast(), PARTS + 1) };
        refused(r.endpoint.put_vectored(peer, &source, to, parts, Notify::NONE), "16777216");
        r.post(|e| e.put_vectored(peer, &source, to, &parts[1..], Notify::local(2)));
        assert_eq!(r.local().brief(), (peer, 2, 0));
    }

    let outcome = r.photon.allgather_bytes(&vec![0; (16 << 20) + 1]);
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::InvalidArgument);
    r.probing_barrier();

    if r.me == 0 {
        // SAFETY: an empty region has no bytes to keep alive.
        let empty = || unsafe { r.photon.register(std::ptr::dangling_mut(), 0) };
        let mut regions: Vec<_> = (1..MAX_REGIONS).map(|_| empty().unwrap()).collect();
        assert_says(&empty().unwrap_err(), ErrorKind::Exhausted, &MAX_REGIONS.to_string());
        regions.truncate(MAX_REGIONS - 2);
        // A million releases would take longer than all the rest.
        std::mem::forget(regions);
    }
    work_out(r);
}
