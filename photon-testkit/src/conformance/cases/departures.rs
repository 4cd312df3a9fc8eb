//! Peers that finalize or die.

use photon::PeerState;

use super::flow::fill_ledger;
use super::prelude::*;
use super::{LARGEST, Needs};

pub const CASES: &[Case] = &[
    case!(finalize_delivers_what_was_accepted_and_is_no_error).alone(&[]),
    case!(all_ranks_can_finalize_with_traffic_in_flight).once().alone(&[]),
    case!(a_death_ends_each_open_operation_once_and_the_others_carry_on)
        .alone(&[])
        .needs(Needs::Victim),
];

fn finalize_delivers_what_was_accepted_and_is_no_error(r: &mut Rank) {
    let (inbox, all) = r.expose(LARGEST + 800);
    let (leaver, data) = (r.size - 1, pattern(8, LARGEST));
    if r.is_last() {
        let source = r.photon.buffer(data).unwrap();
        for (peer, region) in all[..leaver].iter().enumerate() {
            for id in 0..100 {
                r.post(|e| {
                    e.put_with_completion(
                        peer,
                        &[!id],
                        region.at(8 * id as usize),
                        Notify::remote(id),
                    )
                });
            }
            r.post(|e| e.put_with_completion(peer, &source, region.at(800), Notify::NONE));
        }
        r.photon.finalize().unwrap();
        assert_eq!(
            r.endpoint.notify(0, Notify::remote(0)).unwrap_err().kind(),
            ErrorKind::Finalized
        );
        return r.barrier();
    }
    r.barrier();
    assert_holds(&inbox, 800, &data);
    (0..100).for_each(|id| {
        assert_eq!((r.remote().id, inbox.load(8 * id as usize).unwrap()), (id, !id))
    });
    r.spin(|r| {
        assert_eq!(r.arrived(), []);
        (r.endpoint.peer_state(leaver) == Ok(PeerState::Left)).then_some(())
    });
    let post = |e: &mut photon::Endpoint| {
        e.put_with_completion(leaver, "late", all[leaver].at(0), Notify::local(1))
    };
    let error = r.failure((leaver, 1), post);
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLeft, Some(leaver)));
    r.endpoint.flush_all().unwrap();
    assert_eq!(r.arrived(), []);
}

fn all_ranks_can_finalize_with_traffic_in_flight(r: &mut Rank) {
    let ((_, all), next) = (r.expose(4096), r.next);
    r.post(|e| e.notify(next, Notify::remote(0)));
    r.remote();
    r.barrier();
    let message = vec![1u8; 100_000];
    for id in 0..50 {
        let posted = match id {
            49 => r.endpoint.send(next, &message, id),
            _ => r.endpoint.put_with_completion(
                next,
                &message[..id as usize * 80],
                all[next].at(0),
                Notify::remote(id),
            ),
        };
        let kind = posted.err().map(|error| error.kind());
        assert!(matches!(kind, None | Some(ErrorKind::Busy | ErrorKind::PeerLeft)), "{kind:?}");
    }
    r.photon.finalize().unwrap();
}

fn a_death_ends_each_open_operation_once_and_the_others_carry_on(r: &mut Rank) {
    let ((_, all), victim) = (r.expose(1 << 16), r.size - 1);
    if r.is_last() {
        for (peer, region) in all[..victim].iter().enumerate() {
            r.post(|e| e.put_with_completion(peer, "bye", region.at(0), Notify::remote(7)));
        }
        r.endpoint.flush_all().unwrap();
        r.barrier();
        return r.die();
    }
    // Rank 0 is held back by a full ledger, and the others have a message that cannot leave.
    let mut open = Vec::new();
    if r.me == 0 {
        fill_ledger(r, victim, all[victim]);
    } else {
        r.post(|e| e.send_with_completion(victim, &vec![1u8; 1 << 17], 0, u64::MAX));
        open.push(u64::MAX);
    }
    r.barrier();
    let landing = r.region(1 << 16);
    for id in 0..60 {
        let (place, ids) = (all[victim].at(0), Notify::local(id));
        let posted = match id % 3 {
            0 => r.endpoint.put_with_completion(victim, &landing, place, ids),
            1 => r.endpoint.get_with_completion(victim, &landing, place, ids),
            _ => r.endpoint.atomic_with_completion(victim, place, AtomicOp::Add(1), ids),
        };
        open.extend(posted.ok().map(|()| id));
    }
    let (mut lost, mut last_words) = (0, 0);
    while lost == 0 || last_words == 0 || !open.is_empty() {
        let event = r.event();
        assert_eq!(event.peer(), Some(victim));
        match event {
            Event::Local { id: u64::MAX, .. } => panic!("a message left that had no room"),
            Event::Local { id, .. } | Event::Failed { id: Some(id), .. } => {
                open.remove(open.iter().position(|&open| open == id).expect("it ends once"));
            }
            Event::Remote { id: 7, .. } => last_words += 1,
            Event::PeerLost { .. } => lost += 1,
            event => panic!("{event:?}"),
        }
    }
    assert_eq!((lost, last_words, r.arrived()), (1, 1, vec![]));
    let error = r.endpoint.notify(victim, Notify::remote(1)).unwrap_err();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(victim)));
    r.barrier();
    let (next, previous) = ((r.me + 1) % victim, (r.me + victim - 1) % victim);
    r.post(|e| e.put_with_completion(next, "on", all[next].at(0), Notify::remote(8)));
    assert_eq!(r.remote().brief(), (previous, 8, 2));
}
