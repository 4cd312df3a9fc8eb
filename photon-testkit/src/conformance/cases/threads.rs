//! Several threads on one endpoint, and several endpoints.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(a_shared_endpoint_gives_each_event_to_one_prober).alone(&[("PHOTON_ENDPOINTS", "2")]),
    case!(a_spinning_prober_misses_nothing_beside_busy_posters)
        .once()
        .alone(&[("PHOTON_ENDPOINTS", "2")]),
    case!(a_backlog_stands_in_for_busy_up_to_its_size).once().alone(&[("PHOTON_ENDPOINTS", "2")]),
    case!(each_endpoint_talks_to_its_counterparts_and_waits_to_be_claimed)
        .alone(&[("PHOTON_ENDPOINTS", "3")]),
];

fn a_shared_endpoint_gives_each_event_to_one_prober(r: &mut Rank) {
    let count = r.count(3000);
    let ((inbox, all), next) = (r.expose(8 * (2 * count + 1)), r.next);
    let (endpoint, inbox) = (&r.photon.endpoint(1).unwrap().into_shared(0), &*inbox);
    let seen: Vec<_> = (0..4 * count).map(|_| AtomicBool::new(false)).collect();
    let (deadline, counter) = (Instant::now() + r.patience, all[next].at(16 * count));
    let post = |first: usize| {
        for id in first as u64..(first + count) as u64 {
            let (to, ids) = (all[next].at(8 * id as usize), Notify::both(2 * id, 2 * id + 1));
            while let Err(error) = endpoint.put_with_completion(next, &[!id], to, ids) {
                assert!(error.is_busy() && Instant::now() < deadline, "{error}");
                std::thread::yield_now();
            }
            if id % 100 == 0 {
                endpoint.atomic(next, counter, AtomicOp::Add(1)).unwrap();
            }
        }
    };
    // Each prober takes half of the events, so neither has to be told to stop.
    let probe = || {
        for _ in 0..2 * count {
            let id = loop {
                assert!(Instant::now() < deadline, "events are missing");
                match endpoint.wait(r.patience).unwrap() {
                    Some(Event::Local { id, .. }) => break id,
                    Some(Event::Remote { id, .. }) => {
                        assert_eq!(inbox.load::<u64>(8 * (id / 2) as usize).unwrap(), !(id / 2));
                        break id;
                    }
                    other => assert_eq!(other, None),
                }
            };
            assert!(!seen[id as usize].swap(true, Relaxed), "{id} comes twice");
        }
    };
    std::thread::scope(|scope| {
        for first in [0, count] {
            scope.spawn(move || post(first));
            scope.spawn(probe);
        }
    });
    r.barrier();
    assert_eq!(inbox.load::<usize>(16 * count).unwrap(), (2 * count).div_ceil(100));
}

/// Between events the endpoint is idle, and each poster has it to itself for long.
fn a_spinning_prober_misses_nothing_beside_busy_posters(r: &mut Rank) {
    let ((inbox, all), next) = (r.expose(8), r.next);
    let (rounds, adds) = if r.is_on_shared_memory() { (8, 3000) } else { (4, 10) };
    let (endpoint, word) = (&r.photon.endpoint(1).unwrap().into_shared(0), all[next].at(0));
    let (deadline, photon) = (Instant::now() + r.patience, r.photon.clone());
    let spin = || loop {
        assert!(Instant::now() < deadline, "the prober sees nothing");
        if let Some(outcome) = endpoint.probe_completion().transpose() {
            break outcome;
        }
    };
    for id in 0..rounds {
        let event = std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..adds).for_each(|_| _ = endpoint.atomic(next, word, AtomicOp::Add(1)).unwrap());
                let posted = match id % 4 {
                    0 => endpoint.put_with_completion(next, &[0u8; 0], word, Notify::local(id)),
                    1 => endpoint.notify(next, Notify::remote(id)),
                    2 => endpoint.poster().post(id, [0; 4]),
                    _ => endpoint.barrier_with_completion(&photon::Group::ALL, id),
                };
                posted.unwrap();
            });
            spin().unwrap()
        });
        let found = match event {
            Event::Local { id, .. } => (0, id),
            Event::Remote { id, .. } => (1, id),
            Event::Posted { id, .. } => (2, id),
            Event::Collective { id, result: Ok(_), .. } => (3, id),
            event => panic!("{event:?}"),
        };
        assert_eq!(found, (id % 4, id));
        r.barrier();
    }
    assert_eq!(inbox.load::<u64>(0).unwrap(), rounds * adds);
    std::thread::scope(|scope| {
        scope.spawn(|| photon.finalize().unwrap());
        assert_eq!(spin().unwrap_err().kind(), ErrorKind::Finalized);
    });
}

fn a_backlog_stands_in_for_busy_up_to_its_size(r: &mut Rank) {
    let endpoint = r.photon.endpoint(1).unwrap().into_shared(3000);
    let refused =
        (0..10_000).find_map(|id| Some((id, endpoint.notify(r.next, Notify::remote(id)).err()?)));
    let (sent, error) = refused.expect("the backlog has no bound");
    assert!(error.is_busy() && sent > 3000, "{error} after {sent}");
    for wanted in 0..r.gather(sent)[r.previous] {
        let event = r.spin(|r| endpoint.wait(r.patience).unwrap());
        assert!(matches!(event, Event::Remote { id, .. } if id == wanted), "{event:?}");
    }
}

fn each_endpoint_talks_to_its_counterparts_and_waits_to_be_claimed(r: &mut Rank) {
    let ((inbox, all), next, photon) = (r.expose(3 * 4096), r.next, r.photon.clone());
    let (inbox, patience) = (&*inbox, r.patience);
    let exchange = |endpoint: &mut photon::Endpoint, index: usize, done_posting: &dyn Fn()| {
        for id in 0..20 {
            let (data, ids) =
                (pattern(index, [8, 4096][id % 2]), Notify::remote((100 * index + id) as u64));
            endpoint.put_with_completion(next, &data, all[next].at(index * 4096), ids).unwrap();
        }
        done_posting();
        for wanted in 100 * index as u64..100 * index as u64 + 20 {
            let event = endpoint.wait_for(Filter::REMOTE, patience).unwrap();
            assert!(matches!(event, Some(Event::Remote { id, .. }) if id == wanted), "{event:?}");
        }
        assert_holds(inbox, index * 4096, &pattern(index, 4096));
    };
    std::thread::scope(|scope| {
        scope.spawn(|| exchange(&mut photon.endpoint(1).unwrap(), 1, &|| {}));
        exchange(&mut r.endpoint, 0, &|| {});
    });
    // Odd ranks claim the last endpoint only after its traffic was posted.
    if r.me.is_multiple_of(2) {
        exchange(&mut photon.endpoint(2).unwrap(), 2, &|| r.barrier());
    } else {
        r.barrier();
        exchange(&mut photon.endpoint(2).unwrap(), 2, &|| {});
    }
}
