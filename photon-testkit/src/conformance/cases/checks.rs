//! Wrong ranks, ranges, keys and sizes.

use photon::{Endpoint, MAX_SLICE, Part, RemoteAddress, RemoteRegion, Result, Stride};

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(bad_arguments_are_refused_and_the_endpoint_works_on),
    case!(a_transfer_outside_its_region_fails_and_changes_nothing),
    case!(a_forged_key_opens_nothing),
    case!(a_put_after_the_release_delivers_no_remote_id).alone(&[]),
];

type Post<'a> = &'a dyn Fn(&mut Endpoint) -> Result<()>;

/// Checks that every kind of operation on 8 bytes at `place` fails with `kind`.
#[track_caller]
fn all_fail(r: &mut Rank, place: RemoteAddress, kind: ErrorKind) {
    let (peer, landing, ids) = (r.next, r.region(8), Notify::both(5, 6));
    let posts: [Post<'_>; 4] = [
        &|e| e.put_with_completion(peer, &[!0u64], place, ids),
        &|e| e.put_with_completion(peer, &[!0u64], place, Notify::local(5)),
        &|e| e.get_with_completion(peer, &landing, place, ids),
        &|e| e.atomic_with_completion(peer, place, AtomicOp::Add(1), ids),
    ];
    for post in posts {
        let error = r.failure((peer, 5), post);
        assert_eq!((error.kind(), error.peer()), (kind, Some(peer)), "{error}");
    }
    assert_eq!(r.endpoint.put(peer, &[!0u64], place).unwrap_err().kind(), kind);
}

/// Checks that the next id to arrive is that of a good put, and that nothing else has changed.
fn works_on(r: &mut Rank, inbox: &photon::Region, all: &[RemoteRegion]) {
    let next = r.next;
    r.post(|e| e.put_with_completion(next, "k", all[next].at(0), Notify::remote(99)));
    assert_eq!(r.remote().id, 99);
    assert_holds(inbox, 0, &[&b"k"[..], &vec![0; inbox.len() - 1]].concat());
}

fn bad_arguments_are_refused_and_the_endpoint_works_on(r: &mut Rank) {
    let (inbox, all) = r.expose(2 * MAX_SLICE);
    let (e, peer, to, ids) = (&mut r.endpoint, r.next, all[r.next].at(0), Notify::both(1, 2));
    let endless = Stride { count: usize::MAX, len: 1, local: 0, remote: 0 };
    let mut refusals = vec![
        e.put_with_completion(peer, &[1u8; MAX_SLICE + 1], to, ids),
        e.put_with_completion(peer, "x", to, ids.with_remote_bytes(&[1; 65])),
        e.put_with_completion(peer, "x", to, ids.with_local_bytes(&[1; 65])),
        e.get_with_completion(peer, &mut [0u8; 8], to, ids),
        e.atomic_with_completion(peer, to.offset(4), AtomicOp::Add(1), ids),
        e.put_with_signal(peer, "xy", to, to.offset(9), AtomicOp::Add(1), ids),
        e.put_strided(peer, "x", to, endless, ids),
        e.wait_until(&inbox, 1, |_| true, None).map(drop),
        r.photon.endpoint(0).map(drop),
        r.photon.endpoint(1).map(drop),
    ];
    for rank in [r.size, usize::MAX] {
        refusals.extend([
            e.put_with_completion(rank, "x", to, ids),
            e.atomic(rank, to, AtomicOp::Add(1)).map(drop),
            e.notify(rank, ids),
            e.send(rank, "x", 0),
            e.flush(rank),
            e.fence(rank),
            e.probe(Filter::ANY.peer(rank)).map(drop),
        ]);
    }
    for (index, refusal) in refusals.into_iter().enumerate() {
        assert_eq!(refusal.map_err(|e| e.kind()), Err(ErrorKind::InvalidArgument), "call {index}");
    }
    assert!(r.photon.alloc(usize::MAX).is_err() && inbox.source(1..usize::MAX).is_err());
    works_on(r, &inbox, &all);
}

fn a_transfer_outside_its_region_fails_and_changes_nothing(r: &mut Rank) {
    let ((inbox, all), peer) = (r.expose(100), r.next);
    let real = all[peer];
    let (longer, earlier) = [(real.address(), 1 << 20), (real.address() - 8, 100)]
        .map(|(address, len)| RemoteRegion::from_parts(address, len, real.key()))
        .into();
    for place in [longer.at(96), earlier.at(0), real.at(96), real.at(usize::MAX - 7)] {
        all_fail(r, place, ErrorKind::OutOfBounds);
    }
    let parts = [Part { local: 0, remote: 8, len: 2 }, Part { local: 0, remote: 99, len: 2 }];
    for region in [real, longer] {
        let post =
            |e: &mut Endpoint| e.put_vectored(peer, "no", region.at(0), &parts, Notify::both(5, 6));
        assert_eq!(r.failure((peer, 5), post).kind(), ErrorKind::OutOfBounds);
    }
    works_on(r, &inbox, &all);
}

fn a_forged_key_opens_nothing(r: &mut Rank) {
    let (inbox, all) = r.expose(64);
    let real = all[r.next];
    let [low, high] = real.key();
    for key in
        [[0, 0], [!0, !0], [low ^ 1 << 50, high], [low + 999, high], [low, !high], all[r.me].key()]
    {
        all_fail(r, RemoteRegion::from_parts(real.address(), 64, key).at(8), ErrorKind::InvalidKey);
    }
    // This key was real once, but its region went before it was ever used.
    let gone = r.region(64);
    let stale = r.photon.exchange(&gone).unwrap()[r.next];
    drop(gone);
    let (successor, _) = r.expose(64);
    all_fail(r, stale.at(8), ErrorKind::InvalidKey);
    works_on(r, &inbox, &all);
    assert_holds(&successor, 0, &[0; 64]);
}

fn a_put_after_the_release_delivers_no_remote_id(r: &mut Rank) {
    let (region, target, sends) = (r.region(4096), r.next, r.me.is_multiple_of(2));
    let to = r.photon.exchange(&region).unwrap()[target].at(0);
    if sends {
        r.endpoint.put(target, "the key is cached", to).unwrap();
        r.endpoint.flush(target).unwrap();
    }
    r.barrier();
    drop(region);
    let (successor, _) = r.expose(4096);
    let mut errors = 0;
    if sends {
        for len in [8, 4096] {
            let data = &[1u8; 4096][..len];
            errors += u64::from(
                r.try_post(|e| e.put_with_completion(target, data, to, Notify::remote(1))).is_err(),
            );
        }
        // A network may break the connection instead.
        let flushed = r
            .try_post(|e| e.notify(target, Notify::remote(2)))
            .and_then(|()| r.endpoint.flush(target));
        assert!(flushed.is_ok() || !r.is_on_shared_memory());
    }
    r.probing_barrier();
    let mut works_on = sends;
    for event in r.arrived() {
        match event {
            Event::Remote { id: 2, .. } => works_on = true,
            Event::Failed { id: Some(1), .. } | Event::Rejected { id: 1, .. } => errors += 1,
            Event::Failed { .. } | Event::PeerLost { .. } if !r.is_on_shared_memory() => {}
            event => panic!("{event:?}"),
        }
    }
    let errors: u64 = r.gather(errors).iter().sum();
    assert_holds(&successor, 0, &[0; 4096]);
    if r.is_on_shared_memory() {
        assert_eq!((errors, works_on), (r.size as u64, true));
    }
}
