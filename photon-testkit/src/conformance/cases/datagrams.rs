//! Datagrams and multicast. Any may be lost, so a case sends again until all that is due has come.

use std::collections::BTreeSet;
use std::time::Instant;

use photon::{Group, MulticastAddress, Operations, PeerState, Route};

use super::Needs;
use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(any_size_reaches_any_rank_and_makes_no_connection).once().alone(&[]),
    case!(a_receiver_that_does_not_probe_drops_and_counts)
        .once()
        .alone(&[("PHOTON_QUEUE_DEPTH", "8")]),
    case!(a_datagram_wakes_a_sleeper).once().alone(&[("PHOTON_ENDPOINTS", "3")]),
    case!(a_multicast_reaches_the_members_alone).once().alone(&[("PHOTON_ENDPOINTS", "2")]),
    case!(a_death_disturbs_no_group).once().alone(&[]).needs(Needs::Victim),
];

const GROUPS: [MulticastAddress; 2] = [MulticastAddress::new(7), MulticastAddress::new(7 << 64)];
const PAUSE: Duration = Duration::from_millis(5);

/// A datagram's sender, its group and its length, which decide its bytes.
type Label = (usize, Option<MulticastAddress>, usize);

fn bytes_of((sender, group, len): Label) -> Vec<u8> {
    pattern(sender + 8 * len + usize::from(group == Some(GROUPS[0])) * 4, len)
}

#[track_caller]
fn label_of(event: Event) -> Label {
    let Event::Datagram { peer, group, data, .. } = event else { panic!("{event:?}") };
    assert_same(&data, &bytes_of((peer, group, data.len())));
    (peer, group, data.len())
}

fn multicast(r: &mut Rank, group: MulticastAddress, len: usize) {
    r.endpoint.send_multicast(group, &bytes_of((r.me, Some(group), len))).unwrap();
}

/// Repeats `send` until every rank has had all that is `due` to it. Returns all that has come.
#[track_caller]
fn exchange(r: &mut Rank, due: &BTreeSet<Label>, send: impl Fn(&mut Rank)) -> BTreeSet<Label> {
    let (mut came, start) = (BTreeSet::new(), Instant::now());
    loop {
        send(r);
        r.barrier();
        while let Some(event) = r.endpoint.wait_for(Filter::DATAGRAMS, PAUSE).unwrap() {
            came.insert(label_of(event));
        }
        let missing: Vec<_> = due.difference(&came).collect();
        if r.gather(missing.len() as u64).iter().all(|&count| count == 0) {
            return came;
        }
        assert!(missing.is_empty() || start.elapsed() < r.patience, "{missing:?} never come");
    }
}

fn uses_connections(r: &mut Rank, peer: usize) -> bool {
    let how = r.photon.attributes().into_iter().find(|it| it.name == "datagrams").unwrap().value;
    how.contains("connections") && r.endpoint.route(peer).unwrap() == Route::Network
}

fn any_size_reaches_any_rank_and_makes_no_connection(r: &mut Rank) {
    let most = r.endpoint.max_datagram();
    assert!(r.gather(most as u64).iter().all(|&other| other == most as u64) && most >= 224);
    let error = r.endpoint.send_datagram(r.next, &vec![0u8; most + 1]).unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(&most.to_string())
    );
    assert_eq!(
        r.endpoint.send_datagram(r.size, "").unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );

    // One to oneself is there at once, and only the right filters take it.
    let me = r.me;
    for (wrong, right) in [
        (Filter::LOCAL, Filter::ANY),
        (Filter::ANY.without_datagrams(), Filter::REMOTE),
        (Filter::DATAGRAMS.peer(r.next), Filter::DATAGRAMS.peer(me)),
    ] {
        r.endpoint.send_datagram(me, &bytes_of((me, None, 9))).unwrap();
        assert_eq!((r.endpoint.probe(wrong), r.endpoint.arm(right)), (Ok(None), false));
        assert_eq!(label_of(r.endpoint.probe(right).unwrap().unwrap()), (me, None, 9));
    }
    r.barrier();

    let all_to_all = |r: &mut Rank, lens: [usize; 4]| {
        let due = (0..r.size).flat_map(|sender| lens.map(|len| (sender, None, len))).collect();
        exchange(r, &due, |r| {
            for (peer, len) in (0..r.size).flat_map(|peer| lens.map(|len| (peer, len))) {
                r.endpoint.send_datagram(peer, &bytes_of((me, None, len))).unwrap();
            }
        });
    };
    all_to_all(r, [0, 1, 25, most]);
    for peer in 0..r.size {
        let is_untouched = r.endpoint.peer_state(peer) == Ok(PeerState::Untouched);
        assert_eq!(is_untouched, peer == me || !uses_connections(r, peer), "rank {peer}");
    }
    r.barrier();
    // A neighbour's now take the connection, if they fit.
    r.endpoint.barrier(&Group::ALL).unwrap();
    all_to_all(r, [8, 200, (most - 2).min(2032), most - 1]);
    let counters = r.endpoint.counters(None);
    assert!(counters.datagrams.min(counters.datagrams_received) >= 3 + 8 * r.size as u64);
}

fn a_receiver_that_does_not_probe_drops_and_counts(r: &mut Rank) {
    let (bytes, start) = (bytes_of((r.me, None, 100)), Instant::now());
    loop {
        for _ in 0..if r.me == 0 { 0 } else { 200 } {
            r.endpoint.send_datagram(0, &bytes).unwrap();
        }
        std::thread::sleep(PAUSE);
        let dropped = r.endpoint.counters(None).datagrams_dropped;
        if r.gather(dropped)[0] > 0 {
            break;
        }
        assert!(start.elapsed() < r.patience, "nothing is dropped");
    }
    if r.me == 0 {
        assert_eq!(r.endpoint.counters(None).datagrams_received, 8);
        for _ in 0..8 {
            assert_ne!(label_of(r.endpoint.probe(Filter::DATAGRAMS).unwrap().unwrap()).0, 0);
        }
    }
    // There is room again.
    let due = (r.me == 0).then_some((1, None, 5)).into_iter().collect();
    exchange(r, &due, |r| {
        if r.me == 1 {
            r.endpoint.send_datagram(0, &bytes_of((1, None, 5))).unwrap();
        }
    });
}

/// Rank 1 sends on `endpoint` until rank 0, which sleeps meanwhile, says on endpoint 0 that it has woken.
fn rouse(r: &mut Rank, endpoint: &mut impl Operations, len: usize) {
    if r.me == 1 {
        while r.endpoint.wait_for(Filter::REMOTE, 4 * PAUSE).unwrap().is_none() {
            endpoint.send_datagram(0, &bytes_of((1, None, len))).unwrap();
        }
    }
}

fn a_datagram_wakes_a_sleeper(r: &mut Rank) {
    let mut shared = r.photon.endpoint(1).unwrap().into_shared(0);
    let woken = |r: &mut Rank, start: Instant| {
        assert!(start.elapsed() < r.patience, "no wake-up");
        r.post(|e| e.notify(1, Notify::remote(0)));
    };
    // The second time it has just been polling for them, and the third time there is a connection.
    for len in 1..=3 {
        if len == 3 {
            shared.barrier(&Group::ALL).unwrap();
        }
        if r.me == 0 {
            let start = Instant::now();
            while label_of(shared.wait_for(Filter::REMOTE, r.patience).unwrap().unwrap()).2 != len {
            }
            woken(r, start);
        }
        rouse(r, &mut shared, len);
    }
    #[cfg(feature = "tokio")]
    {
        let mut endpoint = r.photon.endpoint(2).unwrap();
        if r.me != 0 {
            return rouse(r, &mut endpoint, 4);
        }
        let (runtime, start) =
            (tokio::runtime::Builder::new_current_thread().enable_all().build(), Instant::now());
        runtime.unwrap().block_on(async {
            let endpoint = endpoint.into_async().unwrap();
            let next = || tokio::time::timeout(r.patience, endpoint.next_event(Filter::DATAGRAMS));
            endpoint.join_multicast(GROUPS[1]).await.unwrap();
            endpoint.send_multicast(GROUPS[1], "").unwrap();
            let mut labels = BTreeSet::new();
            while labels.len() < 2 {
                labels.insert(label_of(next().await.unwrap().unwrap()));
            }
            assert_eq!(labels, [(0, Some(GROUPS[1]), 0), (1, None, 4)].into());
        });
        woken(r, start);
    }
}

fn a_multicast_reaches_the_members_alone(r: &mut Rank) {
    let (me, size, most) = (r.me, r.size, r.endpoint.max_datagram());
    let from_all = |group, len| (0..size).map(move |sender| (sender, Some(group), len));
    // Every rank is in one group, and sends to both. Its other endpoint is in both, and is sent nothing.
    let (own, other, mut second) =
        (GROUPS[me % 2], GROUPS[1 - me % 2], r.photon.endpoint(1).unwrap());
    (0..2).for_each(|_| r.endpoint.join_multicast(own).unwrap());
    GROUPS.into_iter().for_each(|group| second.join_multicast(group).unwrap());
    r.barrier();
    let due = from_all(own, 0).chain(from_all(own, most)).collect();
    let came = exchange(r, &due, |r| {
        GROUPS
            .into_iter()
            .for_each(|group| [0, most].into_iter().for_each(|len| multicast(r, group, len)));
    });
    assert_eq!(came, due);

    // Leaving withdraws what has arrived, as this rank's own copy has.
    multicast(r, own, 1);
    r.endpoint.leave_multicast(own).unwrap();
    assert_eq!(r.endpoint.leave_multicast(own).unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(r.endpoint.probe(Filter::DATAGRAMS), Ok(None));
    r.endpoint.join_multicast(other).unwrap();
    r.barrier();
    let due = from_all(other, 2).collect();
    let came = exchange(r, &due, |r| GROUPS.into_iter().for_each(|group| multicast(r, group, 2)));
    assert!(came.iter().all(|label| label.1 == Some(other)), "{came:?}");
    assert_eq!(second.counters(None).datagrams_received, 0);

    // A real device's joins are slow, and it may have a lower limit.
    if r.network.is_some() || r.photon.backend() == "shm" {
        (2..64)
            .for_each(|number| second.join_multicast(MulticastAddress::new(100 + number)).unwrap());
        let error = second.join_multicast(MulticastAddress::new(100)).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Exhausted && error.to_string().contains("64"),
            "{error}"
        );
        second.leave_multicast(own).unwrap();
        second.join_multicast(MulticastAddress::new(100)).unwrap();
    }
}

fn a_death_disturbs_no_group(r: &mut Rank) {
    let (group, victim) = (GROUPS[0], r.size - 1);
    r.endpoint.join_multicast(group).unwrap();
    r.barrier();
    let from =
        |senders: usize, len| (0..senders).map(|sender| (sender, Some(group), len)).collect();
    exchange(r, &from(r.size, 1), |r| multicast(r, group, 1));
    if r.is_last() {
        return r.die();
    }
    r.barrier();
    exchange(r, &from(victim, 2), |r| {
        r.endpoint.send_datagram(victim, "anybody there?").unwrap();
        multicast(r, group, 2);
    });
    if !uses_connections(r, victim) {
        assert_eq!(r.endpoint.probe(Filter::REMOTE.without_datagrams().peer(victim)), Ok(None));
        assert_eq!(r.endpoint.peer_state(victim), Ok(PeerState::Untouched));
    }
    // Where only silence shows the death, a finalize would run out of time first.
    r.spin(|r| {
        r.arrived();
        (r.endpoint.peer_state(victim) != Ok(PeerState::Active)).then_some(())
    });
}
