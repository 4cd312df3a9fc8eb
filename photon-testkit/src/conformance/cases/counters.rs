//! What an endpoint tells of its own traffic.

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(operations_bytes_paths_refusals_and_sleeps_add_up).once().alone(&[]),
    case!(collectives_and_their_bytes_are_counted).once(),
];

fn operations_bytes_paths_refusals_and_sleeps_add_up(r: &mut Rank) {
    let ((_inbox, all), next) = (r.expose(8192), r.next);
    let place = all[next].at(0);
    r.post(|e| e.put_with_completion(next, &[0u64], place, Notify::remote(0)));
    r.post(|e| e.put_with_completion(next, &[0u8; 4096], place, Notify::remote(1)));
    r.post(|e| e.notify(next, Notify::remote(2)));
    r.post(|e| e.send(next, &[0u8; 100], 3));
    r.endpoint.get(next, &mut [0u8; 50], place).unwrap();
    r.endpoint.atomic(next, place.offset(4096), AtomicOp::Add(1)).unwrap();
    (0..4).for_each(|_| drop(r.event()));
    // A record is counted when it is written, which may wait for an earlier put's delivery.
    r.endpoint.flush(next).unwrap();

    let (c, shm) = (r.endpoint.counters(next), r.is_on_shared_memory());
    assert_eq!((c.puts, c.gets, c.atomics, c.messages), (3, 1, 1, 1), "{c}");
    assert_eq!((c.bytes_sent, c.bytes_fetched, c.refusals, c.failures), (4204, 50, 0, 0), "{c}");
    assert_eq!((c.packed, c.two_put, c.id_only), (1, 1, 1), "{c}");
    assert_eq!((c.over_shared_memory, c.over_network), if shm { (6, 0) } else { (0, 6) }, "{c}");
    assert_eq!(r.endpoint.counters(r.previous).received, 4);
    r.barrier();

    let sent = (0..).take_while(|&id| r.endpoint.notify(next, Notify::remote(id)).is_ok()).count();
    let asleep = r.endpoint.counters(None).sleeps;
    r.spin(|r| {
        assert_eq!(
            r.endpoint.wait_for(Filter::LOCAL.peer(r.me), Duration::from_millis(2)),
            Ok(None)
        );
        (r.endpoint.counters(None).sleeps > asleep).then_some(())
    });
    let total = r.endpoint.counters(None);
    assert_eq!((total.puts, total.refusals, total.received), (3 + sent as u64, 1, 4), "{total}");
}

fn collectives_and_their_bytes_are_counted(r: &mut Rank) {
    const LEN: usize = 100_000;
    let before = r.endpoint.counters(None);
    r.endpoint.barrier(&photon::Group::ALL).unwrap();
    r.endpoint.broadcast(&photon::Group::ALL, 0, &mut vec![0u8; LEN]).unwrap();
    let after = r.endpoint.counters(None);
    assert_eq!((after.collectives - before.collectives, after.messages), (2, before.messages));
    assert!(after.collective_messages >= before.collective_messages + 2, "{after}");
    let sent: u64 = r.gather(after.collective_bytes - before.collective_bytes).into_iter().sum();
    assert_eq!(sent as usize, (r.size - 1) * LEN);
}
