//! Filters, batches, sleeping and posted events.

use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(a_filter_takes_its_events_and_leaves_the_rest).once(),
    case!(a_batch_is_bounded_and_keeps_the_order).once(),
    case!(a_wait_with_nothing_to_take_lasts_its_timeout).once(),
    case!(no_wake_up_is_lost_in_a_ping_pong_with_gaps),
    case!(an_armed_descriptor_becomes_readable).once(),
    case!(posted_events_wake_a_sleeper_and_keep_their_order).once(),
];

fn a_filter_takes_its_events_and_leaves_the_rest(r: &mut Rank) {
    for (peer, id) in (0..r.size).flat_map(|peer| (0..3).map(move |id| (peer, id))) {
        r.endpoint.notify(peer, Notify::both(id, 10 + id)).unwrap();
    }
    for peer in (0..r.size).rev() {
        for wanted in 10..13 {
            let event = r.spin(|r| r.endpoint.probe(Filter::REMOTE.peer(peer)).unwrap());
            assert!(
                matches!(event, Event::Remote { peer: p, id, .. } if (p, id) == (peer, wanted)),
                "{event:?}"
            );
        }
    }
    assert_eq!(r.endpoint.probe(Filter::REMOTE).unwrap(), None);
    for peer in (0..r.size).rev() {
        for filter in [Filter::LOCAL, Filter::ANY, Filter::LOCAL] {
            let event = r.endpoint.wait_for(filter.peer(peer), r.patience).unwrap();
            assert!(matches!(event, Some(Event::Local { peer: p, .. }) if p == peer), "{event:?}");
        }
    }
}

fn a_batch_is_bounded_and_keeps_the_order(r: &mut Rank) {
    (0..100).for_each(|id| r.endpoint.notify(r.next, Notify::remote(id)).unwrap());
    let mut events = Vec::new();
    assert_eq!(r.endpoint.probe_batch(Filter::ANY, &mut events, 0).unwrap(), 0);
    r.spin(|r| {
        let before = events.len();
        let count = r.endpoint.probe_batch(Filter::REMOTE, &mut events, 7).unwrap();
        assert!(count <= 7 && events.len() == before + count);
        (events.len() >= 100).then_some(())
    });
    for (event, wanted) in events.iter().zip(0..) {
        assert!(matches!(event, Event::Remote { id, .. } if *id == wanted), "{event:?}");
    }
}

fn a_wait_with_nothing_to_take_lasts_its_timeout(r: &mut Rank) {
    r.endpoint.notify(r.next, Notify::remote(1)).unwrap();
    let (start, timeout) = (Instant::now(), Duration::from_millis(20));
    // The first wait may end early, to tell of room after an earlier case's refusal.
    for _ in 0..2 {
        assert_eq!(r.endpoint.wait_for(Filter::LOCAL, timeout).unwrap(), None);
    }
    assert!(start.elapsed() >= timeout);
    assert_eq!(r.remote().id, 1);
}

fn no_wake_up_is_lost_in_a_ping_pong_with_gaps(r: &mut Rank) {
    let ((inbox, all), partner) = (r.expose(8), r.me ^ 1);
    let mut random = fastrand::Rng::with_seed(r.me as u64);
    for ball in 0..r.count(400) as u64 {
        if ball % 2 == r.me as u64 % 2 {
            // The gaps straddle the time for which a waiter spins and yields.
            std::thread::sleep(Duration::from_micros(random.u64(..450)));
            r.post(|e| {
                e.put_with_completion(partner, &[ball], all[partner].at(0), Notify::remote(ball))
            });
        } else {
            assert_eq!((r.remote().id, inbox.load(0).unwrap()), (ball, ball));
        }
    }
}

fn an_armed_descriptor_becomes_readable(r: &mut Rank) {
    let patience = Timespec::try_from(r.patience).unwrap();
    for round in 0..r.count(20) as u64 {
        r.barrier();
        if r.me.is_multiple_of(2) {
            std::thread::sleep(Duration::from_millis(round % 3));
            r.endpoint.notify(r.next, Notify::remote(round)).unwrap();
            continue;
        }
        let event = r.spin(|r| {
            if r.endpoint.arm(Filter::REMOTE) {
                let ready = poll(&mut [PollFd::new(&r.endpoint, PollFlags::IN)], Some(&patience));
                assert_eq!(ready, Ok(1), "the descriptor stays silent");
            }
            r.endpoint.probe(Filter::REMOTE).unwrap()
        });
        assert!(matches!(event, Event::Remote { id, .. } if id == round), "{event:?}");
    }
}

fn posted_events_wake_a_sleeper_and_keep_their_order(r: &mut Rank) {
    let poster = r.endpoint.poster();
    let thread = std::thread::spawn(move || {
        for id in 0..50 {
            std::thread::sleep(Duration::from_micros(id * 10));
            poster.post(id, [id, 1, 2, !id]).unwrap();
        }
    });
    for wanted in 0..50 {
        let Event::Posted { id, data, .. } = r.event() else { panic!("not a posted event") };
        assert_eq!((id, data), (wanted, [wanted, 1, 2, !wanted]));
    }
    thread.join().unwrap();
}
