//! Messages above the eager size.

use photon::Pattern;

use super::messages::expect;
use super::prelude::*;
use super::receives::received;

pub const CASES: &[Case] = &[
    case!(a_sender_that_never_probes_finds_its_room_again)
        .once()
        .alone(&[("PHOTON_MAX_MESSAGE", "600K")]),
    case!(a_plain_slice_can_be_wiped_at_once).once(),
    case!(they_arrive_while_the_sender_makes_no_call).alone(&[]),
    case!(they_keep_their_place_among_short_ones_and_remote_ids).once(),
    case!(partners_send_and_flush_without_a_probe),
    case!(partners_send_and_finalize_without_a_probe).once().alone(&[]),
    case!(one_is_delivered_though_its_sender_finalizes).once().alone(&[]),
];

/// A length for each way in which a message travels.
pub fn lengths(r: &Rank) -> [usize; 8] {
    [0, 100, 2048, 4096, 20 << 10, (100 << 10) + 1, 600 << 10, r.count(3 << 20) + 3]
}

fn a_plain_slice_can_be_wiped_at_once(r: &mut Rank) {
    for len in lengths(r) {
        let (wanted, landing, next) = (pattern(len, len), r.region(len), r.next);
        for (is_late, is_posted) in [(false, false), (false, true), (true, false)] {
            if r.me.is_multiple_of(2) {
                let mut data = wanted.clone();
                r.barrier();
                r.post(|e| e.send(next, &data, 1));
                std::hint::black_box(&mut data).fill(0);
                r.barrier();
                continue;
            }
            if is_posted {
                r.endpoint.receive_with_completion(Pattern::ANY, &landing, 2).unwrap();
            }
            r.barrier();
            if is_late {
                r.barrier();
            }
            if is_posted {
                assert_eq!(received(r.event()), (r.previous, 1, 0, len, 2));
                assert_holds(&landing, 0, &wanted);
            } else {
                expect(r.event(), r.previous, 1, &wanted);
            }
            if !is_late {
                r.barrier();
            }
        }
    }
}

/// The first is also the first contact.
fn they_arrive_while_the_sender_makes_no_call(r: &mut Rank) {
    for len in [r.count(2 << 20), 20 << 10, 100 << 10] {
        let (data, source, next) = (pattern(len, len), r.region(len), r.next);
        if r.me.is_multiple_of(2) {
            source.write(0, &data).unwrap();
            r.post(|e| e.send_with_completion(next, &source, 1, 3));
            r.post(|e| e.send(next, &data, 2));
            r.barrier();
            r.barrier();
            assert_eq!(r.local().brief(), (next, 3, len));
        } else {
            r.barrier();
            (1..=2).for_each(|id| expect(r.event(), r.previous, id, &data));
            r.barrier();
        }
    }
}

fn they_keep_their_place_among_short_ones_and_remote_ids(r: &mut Rank) {
    const MOST: usize = 150_000;
    let ((_, all), next, data) = (r.expose(8), r.next, pattern(4, MOST));
    let (source, landing) = (r.photon.buffer(data.clone()).unwrap(), r.region(MOST));
    let mut random = fastrand::Rng::with_seed(13);
    let mut length = || [0, 8, 2000, 4096, 30_000, MOST][random.usize(..6)];
    let lengths: Vec<_> = (0..40).map(|_| length()).collect();
    // Those with this id, as their tag, land in a receive. They all write the same bytes.
    let has_receive = |id: u64| id % 4 == 1;
    for id in (0..40).filter(|&id| has_receive(id)) {
        r.endpoint.receive_with_completion(Pattern::ANY.tag(id), &landing, id).unwrap();
    }
    for (id, &len) in (0..).zip(&lengths) {
        r.post(|e| match id % 3 {
            0 => e.put_with_completion(next, "x", all[next].at(0), Notify::remote(id)),
            1 => e.send_tagged(next, &data[..len], id, id, None),
            _ => e.send_tagged(next, source.source(0..len)?, id, id, None),
        });
    }
    for (id, &len) in (0..).zip(&lengths) {
        let event = r.event();
        if id % 3 == 0 {
            assert!(matches!(event, Event::Remote { id: its, .. } if its == id), "{id}");
            assert_eq!(r.endpoint.cancel_receive(id), has_receive(id));
        } else if has_receive(id) {
            assert_eq!(received(event), (r.previous, id, id, len, id));
        } else {
            expect(event, r.previous, id, &data[..len]);
        }
    }
}

fn partners_send_and_flush_without_a_probe(r: &mut Rank) {
    for len in [20 << 10, 100 << 10, r.count(1 << 20)] {
        let (source, partner, data) = (r.region(len), r.me ^ 1, pattern(r.me, len));
        source.write(0, &data).unwrap();
        r.endpoint.send(partner, &data, 1).unwrap();
        r.endpoint.send(partner, &source, 2).unwrap();
        r.endpoint.flush(partner).unwrap();
        r.barrier();
        (1..=2).for_each(|id| expect(r.event(), partner, id, &pattern(partner, len)));
        r.barrier();
    }
}

/// A finalize that gave up waiting for a probe would fail.
fn partners_send_and_finalize_without_a_probe(r: &mut Rank) {
    let data = pattern(1, 600 << 10);
    let source = r.photon.buffer(data.clone()).unwrap();
    r.endpoint.send(r.me ^ 1, &data, 1).unwrap();
    r.endpoint.send(r.me ^ 1, &source, 2).unwrap();
    r.barrier();
    r.photon.finalize().unwrap();
}

fn one_is_delivered_though_its_sender_finalizes(r: &mut Rank) {
    let data = pattern(2, 600 << 10);
    if r.me.is_multiple_of(2) {
        let source = r.photon.buffer(data.clone()).unwrap();
        r.endpoint.send(r.next, &data, 1).unwrap();
        r.endpoint.send(r.next, &source, 2).unwrap();
        r.endpoint.notify(r.next, Notify::remote(3)).unwrap();
        r.photon.finalize().unwrap();
        return r.barrier();
    }
    r.barrier();
    (1..=2).for_each(|id| expect(r.event(), r.previous, id, &data));
    assert_eq!(r.remote().id, 3);
}

fn a_sender_that_never_probes_finds_its_room_again(r: &mut Rank) {
    let data = pattern(5, 600 << 10);
    for id in 0..4 {
        if r.me == 0 {
            r.spin(|r| {
                r.endpoint
                    .send(1, &data, id)
                    .map_err(|error| assert!(error.is_busy(), "{error}"))
                    .ok()
            });
        } else if r.me == 1 {
            let Event::Message { id: found, data: bytes, .. } = r.event() else {
                panic!("no message came")
            };
            assert_eq!(found, id);
            assert_same(&bytes, &data);
        }
    }
}
