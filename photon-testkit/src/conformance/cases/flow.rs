//! Back-pressure.

use photon::{PeerState, RemoteRegion};

use super::prelude::*;

const SHALLOW: &[(&str, &str)] = &[("PHOTON_QUEUE_DEPTH", "8"), ("PHOTON_LEDGER_SIZE", "8K")];
/// More posts than any default ledger or queue holds.
const PLENTY: u64 = 1 << 13;

pub const CASES: &[Case] = &[
    case!(full_ledgers_refuse_without_effect_and_block_nothing_else),
    case!(unprobed_local_ids_hold_back_the_poster).once(),
    case!(a_flooding_peer_does_not_starve_the_others).once().alone(&[]),
    case!(shallow_queues_deliver_each_id_once).alone(SHALLOW),
    case!(a_ledger_longer_than_the_32_bit_cursor_keeps_the_order)
        .once()
        .alone(&[("PHOTON_LEDGER_SIZE", "1M")]),
    case!(a_peer_that_is_never_addressed_stays_untouched).once().alone(&[]),
];

/// Puts word `id` with the remote id `id` until the ledger is full, and returns how many fit.
pub fn fill_ledger(r: &mut Rank, peer: usize, region: RemoteRegion) -> u64 {
    let mut sent = 0;
    loop {
        let (before, to) = (sent, |id| region.at(8 * id as usize));
        while r
            .endpoint
            .put_with_completion(peer, &[!sent], to(sent), Notify::remote(sent))
            .inspect_err(|error| assert!(error.is_busy(), "{error}"))
            .is_ok()
        {
            sent += 1;
            assert!(sent < PLENTY, "there is no back-pressure");
        }
        if sent == before {
            return sent;
        }
        // The refusal may have come from the queue, which empties without the target's help.
        r.spin(|r| {
            assert_eq!(r.endpoint.probe(Filter::LOCAL).unwrap(), None);
            (r.endpoint.outstanding(peer) == 0).then_some(())
        });
    }
}

fn full_ledgers_refuse_without_effect_and_block_nothing_else(r: &mut Rank) {
    let ((inbox, all), next) = (r.expose(8 * PLENTY as usize + 8), r.next);
    let sent = fill_ledger(r, next, all[next]);
    let (last, mut found) = (all[next].at(8 * PLENTY as usize), [0u64]);
    assert_eq!(r.endpoint.atomic(next, last, AtomicOp::Add(5)).unwrap(), 0);
    r.endpoint.get(next, &mut found, last).unwrap();
    assert_eq!(found, [5]);
    let received = r.gather(sent)[r.previous];
    assert!(received > 0);
    for id in 0..received {
        assert_eq!((r.remote().id, inbox.load(8 * id as usize).unwrap()), (id, !id));
    }
    r.post(|e| e.notify(next, Notify::remote(u64::MAX)));
    assert_eq!((r.remote().id, inbox.load(8 * received as usize).unwrap()), (u64::MAX, 0u64));
}

fn unprobed_local_ids_hold_back_the_poster(r: &mut Rank) {
    let refused =
        (0..PLENTY).find_map(|id| Some((id, r.endpoint.notify(r.next, Notify::local(id)).err()?)));
    let (accepted, error) = refused.expect("there is no back-pressure");
    assert!(error.is_busy(), "{error}");
    assert_eq!(r.endpoint.outstanding(r.next), accepted as usize);
    let mut ids: Vec<_> = (0..accepted).map(|_| r.local().id).collect();
    ids.sort_unstable();
    assert!(ids.into_iter().eq(0..accepted));
}

fn a_flooding_peer_does_not_starve_the_others(r: &mut Rank) {
    let ((_, all), count) = (r.expose(8), if r.me == 1 { 500 } else { 1 });
    for _ in 0..count {
        r.endpoint.put_with_completion(0, "x", all[0].at(0), Notify::remote(0)).unwrap();
    }
    r.endpoint.flush(0).unwrap();
    r.barrier();
    if r.me == 0 {
        let senders: Vec<_> = (0..499 + r.size).map(|_| r.remote().peer).collect();
        assert!((0..r.size).all(|peer| senders[..250].contains(&peer)), "{senders:?}");
    }
}

fn shallow_queues_deliver_each_id_once(r: &mut Rank) {
    let ((_, all), next, count) = (r.expose(4096), r.next, r.count(20_000));
    for id in 0..count as u64 {
        let data = &[1u8; 4096][..if id % 50 == 0 { 2048 + id as usize % 3 } else { 8 }];
        r.post(|e| e.put_with_completion(next, data, all[next].at(0), Notify::both(id, id)));
        assert!(r.endpoint.outstanding(next) <= 8);
    }
    let (mut local, mut remote) = (vec![false; count], 0);
    for _ in 0..2 * count {
        match r.event() {
            Event::Local { id, .. } if !local[id as usize] => local[id as usize] = true,
            Event::Remote { id, .. } if id == remote => remote += 1,
            event => panic!("{event:?}"),
        }
    }
}

fn a_ledger_longer_than_the_32_bit_cursor_keeps_the_order(r: &mut Rank) {
    // A round is three times the cursor's 8,192 cells, and the second one wraps the ledger.
    let ((inbox, all), next, data) = (r.expose(400 * 2000), r.next, pattern(9, 2400));
    for round in 0..2 {
        for id in 0..400 {
            let (from, to) = (&data[id + round..][..2000], all[next].at(id * 2000));
            r.post(|e| e.put_with_completion(next, from, to, Notify::remote(id as u64)));
        }
        r.barrier();
        for id in 0..400 {
            assert_eq!(r.remote().id, id as u64);
            assert_holds(&inbox, id * 2000, &data[id + round..][..2000]);
        }
        r.barrier();
    }
}

fn a_peer_that_is_never_addressed_stays_untouched(r: &mut Rank) {
    let partner = r.me ^ 1;
    r.post(|e| e.notify(partner, Notify::remote(1)));
    assert_eq!(r.remote().peer, partner);
    r.endpoint.flush_all().unwrap();
    r.barrier();
    for peer in (0..r.size).filter(|&peer| peer != r.me) {
        let wanted = if peer == partner { PeerState::Active } else { PeerState::Untouched };
        assert_eq!(r.endpoint.peer_state(peer).unwrap(), wanted);
    }
    assert!(r.network.as_ref().is_none_or(|network| network.counts(r.me).connections == 1));
}
