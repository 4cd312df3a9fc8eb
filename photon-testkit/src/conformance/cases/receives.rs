//! Tags, and messages that land in posted receives.

use photon::Pattern;

use super::long_messages::lengths;
use super::messages::expect;
use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(a_tag_comes_with_its_message).once(),
    case!(any_size_lands_in_a_region_or_a_buffer),
    case!(a_message_takes_the_oldest_receive_that_it_fits).once(),
    case!(a_receive_for_any_peer_takes_one_message_of_each).once(),
    case!(a_short_receive_fails_and_the_message_arrives).once(),
    case!(a_cancelled_receive_takes_nothing).once(),
    case!(wrong_receives_and_too_many_are_refused).once().alone(&[("PHOTON_QUEUE_DEPTH", "16")]),
    case!(a_receive_fails_when_its_peer_finalizes).once().alone(&[]),
    case!(a_receive_that_is_the_first_contact_fails_too).once().alone(&[]),
];

/// The sender, the id, the tag, the length and the receive's id.
#[track_caller]
pub fn received(event: Event) -> (usize, u64, u64, usize, u64) {
    let Event::Received { peer, id, tag, len, receive_id, .. } = event else { panic!("{event:?}") };
    (peer, id, tag, len, receive_id)
}

fn a_tag_comes_with_its_message(r: &mut Rank) {
    let (next, sent) =
        (r.next, [(0, !0), (8, 1), (40, 0), (2048, 1 << 63), (5000, 7), (99_999, !1)]);
    for (len, tag) in sent {
        r.post(|e| e.send_tagged(next, &pattern(len, len), 1, tag, None));
        r.post(|e| e.send(next, &pattern(len, len), 2));
    }
    for (len, tag) in sent {
        for (id, wanted) in [(1, tag), (2, 0)] {
            let event = r.event();
            assert!(matches!(event, Event::Message { tag, .. } if tag == wanted), "{len} bytes");
            expect(event, r.previous, id, &pattern(len, len));
        }
    }
}

fn any_size_lands_in_a_region_or_a_buffer(r: &mut Rank) {
    for len in lengths(r) {
        let (data, wanted) = (pattern(r.me, len), [pattern(r.previous, len), vec![0; 9]].concat());
        let (source, region) = (r.region(len), r.region(len + 10));
        let (mut buffer, next) = (r.photon.buffer(vec![0u8; len + 9]).unwrap(), r.next);
        source.write(0, &data).unwrap();
        // One receive is posted before its message is sent, and the other after.
        let to = region.destination(1..len + 1).unwrap();
        r.endpoint.receive_with_completion(Pattern::ANY.tag(5), to, 50).unwrap();
        r.barrier();
        r.endpoint.send_tagged(next, &source, 1, 5, 3).unwrap();
        r.endpoint.send_tagged(next, &data, 2, 6, None).unwrap();
        r.barrier();
        r.endpoint.receive_with_completion(Pattern::ANY, &mut buffer, 60).unwrap();
        assert_eq!(buffer.as_slice().unwrap_err().kind(), ErrorKind::Busy);
        let is_remote = |event: &Event| Filter::REMOTE.matches(event);
        assert_eq!(received(r.take(is_remote)), (r.previous, 1, 5, len, 50));
        assert_holds(&region, 0, &[&[0], &wanted[..]].concat());
        assert_eq!(received(r.take(is_remote)), (r.previous, 2, 6, len, 60));
        assert_same(buffer.as_slice().unwrap(), &wanted);
        assert_eq!(r.local().brief(), (next, 3, len));
    }
}

fn a_message_takes_the_oldest_receive_that_it_fits(r: &mut Rank) {
    let (me, next, previous, any) = (r.me, r.next, r.previous, Pattern::ANY);
    let patterns = [any.peer(me), any.tag(2), any.peer(previous).tag(3), any.peer(previous), any];
    let tags_and_receives = [(2, 1), (1, 3), (3, 2), (2, 4)];
    for len in [8, 5000, 100_000] {
        let landing = r.region(patterns.len() * len);
        for (id, pattern) in patterns.into_iter().enumerate() {
            let to = landing.destination(id * len..(id + 1) * len).unwrap();
            r.endpoint.receive_with_completion(pattern, to, id as u64).unwrap();
        }
        r.barrier();
        for (tag, id) in tags_and_receives.into_iter().chain([(2, 9)]) {
            r.post(|e| e.send_tagged(next, &pattern(id, len), id as u64, tag, None));
        }
        for (tag, id) in tags_and_receives {
            assert_eq!(received(r.event()), (previous, id as u64, tag, len, id as u64));
        }
        expect(r.event(), previous, 9, &pattern(9, len));
        r.post(|e| e.send(me, &pattern(0, len), 8));
        assert_eq!(received(r.event()), (me, 8, 0, len, 0));
        (0..patterns.len()).for_each(|id| assert_holds(&landing, id * len, &pattern(id, len)));
    }
}

fn a_receive_for_any_peer_takes_one_message_of_each(r: &mut Rank) {
    const LEN: usize = 70_000;
    let (landing, me) = (r.region(r.size * LEN), r.me);
    for id in 0..r.size {
        let to = landing.destination(id * LEN..(id + 1) * LEN).unwrap();
        r.endpoint.receive_with_completion(Pattern::ANY, to, id as u64).unwrap();
    }
    (0..r.size).for_each(|peer| r.post(|e| e.send(peer, &pattern(me, LEN - me), 0)));
    let mut senders = vec![false; r.size];
    for _ in 0..r.size {
        let (peer, _, _, len, id) = received(r.event());
        assert_eq!((len, std::mem::replace(&mut senders[peer], true)), (LEN - peer, false));
        assert_holds(&landing, id as usize * LEN, &[pattern(peer, len), vec![0; peer]].concat());
    }
}

fn a_short_receive_fails_and_the_message_arrives(r: &mut Rank) {
    for len in [1, 2048, 20 << 10, 100 << 10] {
        let (landing, next) = (r.region(len), r.next);
        let to = landing.destination(0..len - 1).unwrap();
        r.endpoint.receive_with_completion(Pattern::ANY, to, 4).unwrap();
        r.endpoint.receive_with_completion(Pattern::ANY, &landing, 5).unwrap();
        r.barrier();
        r.post(|e| e.send(next, &pattern(len, len), 1));
        let event = r.take(|event| matches!(event, Event::Failed { .. }));
        let Event::Failed { peer, id, error, .. } = event else { unreachable!() };
        assert_eq!((peer, id, error.kind()), (r.previous, Some(4), ErrorKind::OutOfBounds));
        expect(r.event(), r.previous, 1, &pattern(len, len));
        assert_holds(&landing, 0, &vec![0; len]);
        assert!(r.endpoint.cancel_receive(5));
    }
}

fn a_cancelled_receive_takes_nothing(r: &mut Rank) {
    let [mut older, mut newer] = [(); 2].map(|()| r.photon.buffer(vec![0u8; 3]).unwrap());
    let (e, next) = (&mut r.endpoint, r.next);
    e.receive_with_completion(Pattern::ANY, &mut older, 7).unwrap();
    e.receive_with_completion(Pattern::ANY, &mut newer, 7).unwrap();
    assert_eq!((e.cancel_receive(8), e.cancel_receive(7)), (false, true));
    assert_eq!((older.is_held(), newer.is_held()), (false, true));
    r.barrier();
    r.post(|e| e.send(next, "one", 1));
    r.post(|e| e.send(next, "two", 2));
    assert_eq!(received(r.event()), (r.previous, 1, 0, 3, 7));
    expect(r.event(), r.previous, 2, b"two");
    assert!(!r.endpoint.cancel_receive(7));
    assert_eq!([older.as_slice().unwrap(), newer.as_slice().unwrap()], [&[0; 3], b"one"]);
}

fn wrong_receives_and_too_many_are_refused(r: &mut Rank) {
    let (landing, e, any) = (r.region(8), &mut r.endpoint, Pattern::ANY);
    let refusals = [
        e.receive_with_completion(any, &mut [0u8; 8], 0),
        e.receive_with_completion(any.peer(r.size), &landing, 0),
        e.receive_with_completion(any.peer(usize::MAX), &landing, 0),
    ];
    assert_eq!(refusals.map(|it| it.unwrap_err().kind()), [ErrorKind::InvalidArgument; 3]);
    (0..16).for_each(|id| e.receive_with_completion(any, &landing, id).unwrap());
    assert!(e.receive_with_completion(any, &landing, 16).unwrap_err().is_busy());
    assert!(e.cancel_receive(3));
    e.receive_with_completion(any, &landing, 16).unwrap();
}

fn a_receive_fails_when_its_peer_finalizes(r: &mut Rank) {
    let last = r.size - 1;
    r.post(|e| e.notify(last, Notify::remote(0)));
    r.endpoint.flush(last).unwrap();
    if r.is_last() {
        (0..r.size).for_each(|_| _ = r.remote());
    }
    receive_from_one_that_finalizes(r, &[ErrorKind::PeerLeft]);
}

/// A first contact that meets the finalize cannot tell it from a death.
fn a_receive_that_is_the_first_contact_fails_too(r: &mut Rank) {
    receive_from_one_that_finalizes(r, &[ErrorKind::PeerLeft, ErrorKind::PeerLost]);
}

/// The last rank sends one message, to rank 0, and finalizes.
fn receive_from_one_that_finalizes(r: &mut Rank, kinds: &[ErrorKind]) {
    let (landing, last) = (r.region(3), r.size - 1);
    if r.is_last() {
        r.barrier();
        r.post(|e| e.send(0, "bye", 9));
        return r.photon.finalize().unwrap();
    }
    let from_last = Pattern::ANY.peer(last);
    for (id, pattern) in (0..).zip([from_last.tag(0), from_last.tag(1), Pattern::ANY.tag(2)]) {
        r.endpoint.receive_with_completion(pattern, &landing, id).unwrap();
    }
    r.barrier();
    let (mut ended, mut failed) = (0, Vec::new());
    while ended < 2 {
        match r.event() {
            Event::PeerLost { .. } if r.me > 0 && kinds.contains(&ErrorKind::PeerLost) => continue,
            Event::Failed { peer, id, error, .. } => {
                assert!(peer == last && kinds.contains(&error.kind()), "{error:?}");
                failed.push(id.unwrap());
            }
            event @ Event::Message { .. } => {
                panic!("{event:?} passes by, before {:?}", r.arrived())
            }
            event => assert_eq!(received(event), (last, 9, 0, 3, 0)),
        }
        ended += 1;
    }
    assert_eq!(failed, if r.me == 0 { &[1][..] } else { &[0, 1] });
    assert_holds(&landing, 0, if r.me == 0 { b"bye" } else { &[0; 3] });
    assert!(r.endpoint.cancel_receive(2));
}
