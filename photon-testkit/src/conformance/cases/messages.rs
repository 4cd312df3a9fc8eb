//! Messages to a rank that has prepared nothing.

use super::SIZES;
use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(any_size_arrives_in_order_with_remote_ids).once(),
    case!(a_source_can_be_wiped_at_the_local_id),
    case!(a_receiver_that_is_away_holds_the_sender_back)
        .once()
        .alone(&[("PHOTON_MAX_MESSAGE", "100K")]),
];

#[track_caller]
pub fn expect(event: Event, from: usize, wanted_id: u64, wanted: &[u8]) {
    let Event::Message { peer, id, data, .. } = event else { panic!("{event:?}") };
    assert_eq!((peer, id), (from, wanted_id));
    assert_same(&data, wanted);
}

fn any_size_arrives_in_order_with_remote_ids(r: &mut Rank) {
    for (to, from) in [(r.next, r.previous), (r.me, r.me)] {
        for len in SIZES {
            let data = pattern(len + r.me, len);
            r.post(|e| e.send(to, &data, !(len as u64)));
            r.post(|e| e.notify(to, Notify::remote(len as u64)));
        }
        for len in SIZES {
            expect(r.event(), from, !(len as u64), &pattern(len + from, len));
            assert!(matches!(r.event(), Event::Remote { id, .. } if id == len as u64));
        }
    }
}

fn a_source_can_be_wiped_at_the_local_id(r: &mut Rank) {
    let next = r.next;
    for len in [0, 100, 5000, 100_000] {
        let source = r.region(len);
        source.write(0, &pattern(len, len)).unwrap();
        r.post(|e| e.send_with_completion(next, &source, 1, 2));
        assert_eq!(r.local().brief(), (next, 2, len));
        source.write(0, &vec![0u8; len]).unwrap();
        expect(
            r.take(|event| matches!(event, Event::Message { .. })),
            r.previous,
            1,
            &pattern(len, len),
        );
    }
}

fn a_receiver_that_is_away_holds_the_sender_back(r: &mut Rank) {
    let data = pattern(3, 100 << 10);
    let error = r.endpoint.send(r.next, &[&data[..], b"!"].concat(), 0).unwrap_err();
    assert!(error.to_string().contains("PHOTON_MAX_MESSAGE"), "{error}");
    let refused = (0..100).find_map(|id| Some((id, r.endpoint.send(r.next, &data, id).err()?)));
    let (sent, error) = refused.expect("there is no back-pressure");
    assert!(error.is_busy() && sent > 0, "{error}");
    for id in 0..r.gather(sent)[r.previous] {
        expect(r.event(), r.previous, id, &data);
    }
}
