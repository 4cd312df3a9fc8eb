//! What needs no call by the other side.

use super::LARGEST;
use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(transfers_end_while_the_target_never_calls_first_contact_included).alone(&[]),
    case!(what_was_accepted_leaves_with_no_further_call).alone(&[]),
];

fn transfers_end_while_the_target_never_calls_first_contact_included(r: &mut Rank) {
    let (region, all) = r.expose(2 * LARGEST + 64);
    let (data, target) = (pattern(1, LARGEST), r.next);
    if r.me.is_multiple_of(2) {
        let (place, mut back) = (all[target], vec![0u8; LARGEST]);
        assert_eq!(r.endpoint.atomic(target, place.at(0), AtomicOp::Max(9)).unwrap(), 0);
        r.endpoint.put(target, &data, place.at(9)).unwrap();
        r.endpoint.flush(target).unwrap();
        r.endpoint.get(target, &mut back, place.at(9)).unwrap();
        assert_same(&back, &data);
        let source = r.photon.buffer(back).unwrap();
        for (id, len) in [(0, 8), (1, LARGEST)] {
            let (from, to) =
                (source.source(0..len).unwrap(), place.at(LARGEST + 16 + 8 * id as usize));
            r.post(|e| e.put_with_completion(target, from, to, Notify::both(id, id)));
            assert_eq!(r.local().brief(), (target, id, len));
        }
        r.barrier();
    } else {
        r.barrier();
        assert_eq!(region.load::<u64>(0).unwrap(), 9);
        assert_holds(&region, 9, &data);
        assert_eq!((r.remote().id, r.remote().id), (0, 1));
        assert_holds(&region, LARGEST + 16, &[&data[..8], &data].concat());
    }
}

fn what_was_accepted_leaves_with_no_further_call(r: &mut Rank) {
    let (inbox, all) = r.expose(LARGEST + 8);
    let (data, target) = (pattern(2, LARGEST), r.next);
    let source = r.photon.buffer(data.clone()).unwrap();
    // The first round is also the first contact. Later ones find the progress thread asleep.
    for round in 0..4 {
        let burst = [1, 1, 40, 3][round];
        if r.me.is_multiple_of(2) {
            std::thread::sleep(Duration::from_millis(5));
            for id in 0..burst {
                let from = source.source(0..if round == 3 { LARGEST } else { 8 }).unwrap();
                r.post(|e| {
                    e.put_with_completion(target, from, all[target].at(8), Notify::remote(id))
                });
            }
        } else {
            (0..burst).for_each(|id| assert_eq!(r.remote().id, id));
        }
        r.barrier();
    }
    if r.me.is_multiple_of(2) {
        r.post(|e| {
            e.atomic_with_completion(target, all[target].at(0), AtomicOp::Or(6), Notify::NONE)
        });
    } else {
        assert_holds(&inbox, 8, &data);
        let word = inbox.atomic(0).unwrap();
        r.spin(|_| (word.load(std::sync::atomic::Ordering::Acquire) == 6).then_some(()));
    }
}
