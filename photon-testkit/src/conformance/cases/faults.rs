//! A transport that fails posts and registrations, or falls silent.

use std::sync::atomic::Ordering::Relaxed;

use super::Needs;
use super::prelude::*;
use crate::conformance::faulty::Calls;

pub const CASES: &[Case] = &[
    case!(with_failing_posts_each_operation_ends_once)
        .once()
        .alone(&[])
        .needs(Needs::FaultyNetwork),
    case!(a_failed_registration_is_an_error_and_leaks_nothing)
        .once()
        .alone(&[])
        .needs(Needs::FaultyNetwork),
    case!(with_every_third_registration_failing_nothing_leaks)
        .once()
        .alone(&[])
        .needs(Needs::FaultyNetwork),
    case!(silence_for_the_timeout_is_death_and_not_probing_is_not)
        .once()
        .alone(&[("PHOTON_TIMEOUT", "500ms")])
        .needs(Needs::Simulator),
];

fn fail_every(r: &Rank, calls: &Calls, every: usize) {
    r.barrier();
    calls.fail_every.store(every, Relaxed);
    r.barrier();
}

fn with_failing_posts_each_operation_ends_once(r: &mut Rank) {
    let (count, next) = (r.count(3000), r.next);
    let ((inbox, all), landing) = (r.expose(8 + count * 3000), r.region(3000));
    let data = pattern(7, 3000);
    fail_every(r, &r.faults.posts, 13);
    let len = |id: usize| [8, 3000][id % 2];
    for id in 0..count {
        let (place, ids) = (all[next].at(8 + id * 3000), Notify::both(id as u64, id as u64));
        r.post(|e| match id % 4 {
            0 | 1 => e.put_with_completion(next, &data[..len(id)], place, ids),
            2 => e.atomic_with_completion(next, all[next].at(0), AtomicOp::Add(1), ids),
            _ => e.get_with_completion(next, &landing, place, ids),
        });
    }
    // Sums of squared ids stand for the sets of operations that succeeded and were announced.
    let (mut ended, mut succeeded, mut added, mut announced) = (vec![false; count], 0, 0, 0);
    let mut check = |event: Event| match event {
        Event::Local { id, .. } | Event::Failed { id: Some(id), .. } => {
            assert_eq!(event.peer(), Some(next));
            assert!(!std::mem::replace(&mut ended[id as usize], true), "{id} ends twice");
            if event.into_result().is_ok() {
                (succeeded, added) = (succeeded + id * id + 1, added + u64::from(id % 4 == 2));
            }
            true
        }
        Event::Remote { id, .. } => {
            if id % 4 < 2 {
                assert_holds(&inbox, 8 + id as usize * 3000, &data[..len(id as usize)]);
            }
            announced += id * id + 1;
            false
        }
        event => panic!("{event:?}"),
    };
    (0..count)
        .for_each(|_| while !check(r.take(|event| !matches!(event, Event::Message { .. }))) {});
    r.post(|e| e.send(next, "end", 0));
    while let event @ (Event::Local { .. } | Event::Remote { .. } | Event::Failed { .. }) =
        r.event()
    {
        check(event);
    }
    assert_eq!(announced, r.gather(succeeded)[r.previous]);
    assert_eq!(r.gather(added)[r.previous], inbox.load::<u64>(0).unwrap());
    assert_eq!(r.endpoint.outstanding(None), 0);
    assert!(r.faults.posts.failed.load(Relaxed) > 0);
    fail_every(r, &r.faults.posts, 0);
    r.endpoint.put(next, &vec![1u8; count * 3000], all[next].at(8)).unwrap();
}

fn a_failed_registration_is_an_error_and_leaks_nothing(r: &mut Rank) {
    let ((inbox, all), next) = (r.expose(8), r.next);
    let before = r.faults.registered_bytes.load(Relaxed);
    fail_every(r, &r.faults.registrations, 1);
    assert_eq!(r.photon.alloc(64).unwrap_err().kind(), ErrorKind::Exhausted);
    assert_eq!(r.photon.buffer(vec![1u8]).unwrap_err().kind(), ErrorKind::Exhausted);
    let error = r.failure((next, 1), |e| {
        e.put_with_completion(next, "no", all[next].at(2), Notify::both(1, 1))
    });
    assert_eq!(
        (error.kind(), r.faults.registered_bytes.load(Relaxed)),
        (ErrorKind::Exhausted, before)
    );
    fail_every(r, &r.faults.registrations, 0);
    r.post(|e| e.put_with_completion(next, "ok", all[next].at(0), Notify::remote(2)));
    assert_eq!((r.remote().id, &inbox.load(0).unwrap()), (2, b"ok\0\0"));
}

/// Regions, buffers, the ring area of first contact and the staging pool all take their turn.
fn with_every_third_registration_failing_nothing_leaks(r: &mut Rank) {
    let len = r.count(1 << 20).max(1 << 16);
    let ((inbox, all), next) = (r.expose(len), r.next);
    let (data, mut refusals, mut settled) = (pattern(8, len), 0, None);
    fail_every(r, &r.faults.registrations, 3);
    for turn in 0..30 {
        let outcome = (0..=turn % 3).try_for_each(|_| r.photon.alloc(64).map(drop));
        let outcome = outcome.and_then(|()| r.photon.buffer(vec![0u8; 64]).map(drop));
        // It would wait for ever if earlier turns had lost the staging slots.
        let put = r.endpoint.put(next, &data[turn..], all[next].at(0));
        let sent = put.is_ok();
        for error in [outcome, put].into_iter().filter_map(Result::err) {
            assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
            refusals += 1;
        }
        r.endpoint.flush_all().unwrap();
        let sent = r.gather(sent.into());
        if sent[r.previous] == 1 {
            assert_holds(&inbox, 0, &data[turn..]);
        }
        let registered = r.faults.registered_bytes.load(Relaxed);
        if sent.iter().all(|&sent| sent == 1) {
            assert_eq!(registered, *settled.get_or_insert(registered));
        }
        r.barrier();
    }
    assert!(refusals >= 10 && settled.is_some(), "{refusals} refusals");
}

fn silence_for_the_timeout_is_death_and_not_probing_is_not(r: &mut Rank) {
    let ((_, all), partner) = (r.expose(8), r.me ^ 1);
    r.post(|e| e.notify(partner, Notify::remote(1)));
    std::thread::sleep(Duration::from_millis(700));
    assert_eq!(r.remote().id, 1);
    r.barrier();
    assert_eq!(r.arrived(), []);
    r.barrier();
    r.network.iter().for_each(|network| network.black_hole(r.me | 1));
    let error = r.endpoint.atomic(partner, all[partner].at(0), AtomicOp::Add(1)).unwrap_err();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(partner)));
    assert!(matches!(r.event(), Event::PeerLost { peer, .. } if peer == partner));
}
