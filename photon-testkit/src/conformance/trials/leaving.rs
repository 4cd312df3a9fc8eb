//! Finalize, and exits without it.

use std::sync::atomic::Ordering::Relaxed;

use photon::PeerState;

use super::prelude::*;

const PUTS: usize = 16;
const SLOT: usize = 20_000;

/// In each of 200 jobs two ranks post to both others and finalize at once. The third makes no call
/// until they have, apart from posts of its own that race with their leaving.
pub fn finalizing_with_traffic_in_flight_loses_and_leaks_nothing(launch: &Launch) {
    let (data, mut first) = (pattern(1, SLOT + PUTS), None);
    for job in 0..launch.count(200) {
        tear_down(launch, job, &data);
        // The first job may load a library, which stays.
        let held = process::descriptors();
        let most = *first.get_or_insert(held.len());
        let name = |number| std::fs::read_link(format!("/proc/self/fd/{number}"));
        let names = || held.iter().flat_map(name).collect::<Vec<_>>();
        assert!(held.len() <= most, "more than {most} descriptors after job {job}: {:?}", names());
    }
}

fn tear_down(launch: &Launch, job: usize, data: &[u8]) {
    let r = &mut launch.join();
    r.own_memory = job % 2 == 1;
    let ((inbox, all), me, stayer) = (r.expose(3 * PUTS * SLOT), r.me, job % 3);
    // Over a network, first contact with a rank that has left takes the whole timeout.
    if job % 4 < 2 || !r.is_on_shared_memory() {
        wire_up_all(r);
    }
    let (count, source) = (1 + job * 7 % PUTS, r.photon.buffer(data.to_vec()).unwrap());
    let bytes = |id: usize| id..id + [8, 100, 3000, SLOT][(id + job) % 4];
    let has_id = |id: &usize| id % 3 != 2;
    let is_gone = |kind| matches!(kind, ErrorKind::PeerLeft | ErrorKind::PeerLost);
    for (id, peer) in (0..count).flat_map(|id| [(id, (me + 1) % 3), (id, (me + 2) % 3)]) {
        let (from, to) = (source.source(bytes(id)).unwrap(), all[peer].at((me * PUTS + id) * SLOT));
        let ids = if has_id(&id) { Notify::remote(id as u64) } else { Notify::NONE };
        if let Err(error) = r.endpoint.put_with_completion(peer, from, to, ids) {
            assert!(peer != stayer && is_gone(error.kind()), "job {job}: {error:?}");
        }
    }
    if me != stayer {
        r.photon.finalize().unwrap();
        return r.barrier();
    }
    r.barrier();
    let mut ids = [vec![], vec![], vec![]];
    r.spin(|r| {
        for event in r.arrived() {
            match event {
                Event::Remote { peer, id, .. } => ids[peer].push(id as usize),
                Event::Failed { error, .. } if is_gone(error.kind()) => {}
                event => panic!("job {job}: {event:?}"),
            }
        }
        let left = |peer| r.endpoint.peer_state(peer) != Ok(PeerState::Active);
        let all_left = [r.next, r.previous].into_iter().all(left);
        (all_left && ids.concat().len() >= 2 * (0..count).filter(has_id).count()).then_some(())
    });
    for peer in [r.next, r.previous] {
        assert_eq!(r.endpoint.peer_state(peer), Ok(PeerState::Left), "job {job}");
        assert_eq!(ids[peer], Vec::from_iter((0..count).filter(has_id)));
        (0..count).for_each(|id| assert_holds(&inbox, (peer * PUTS + id) * SLOT, &data[bytes(id)]));
    }
    r.photon.finalize().unwrap();
}

pub fn an_exit_without_finalize_is_a_death_after_its_ids(launch: &Launch) {
    let r = &mut launch.join_with_short_timeout();
    let ((inbox, all), processes) = (r.expose(800), launch.processes());
    if r.me == 1 {
        for id in 0..100 {
            let to = all[0].at(8 * id as usize);
            r.post(|e| e.put_with_completion(0, &[!id], to, Notify::remote(id)));
        }
        r.endpoint.flush(0).unwrap();
        r.post(|e| e.send(0, &vec![1u8; 1 << 20], 0));
        launch.retire();
        std::process::exit(0);
    }
    processes[1].await_end();
    for id in 0..100 {
        assert_eq!((r.remote().id, inbox.load(8 * id as usize).unwrap()), (id, !id));
    }
    // A neighbour finds the message in the sender's arena. Over a network it was cut short.
    if r.is_on_shared_memory() {
        let Event::Message { data, .. } = r.event() else { panic!("the message is lost") };
        assert_same(&data, &vec![1u8; 1 << 20]);
    }
    let Event::PeerLost { error, .. } = r.event() else { panic!("rank 1 is not reported") };
    assert_names(&error, ErrorKind::PeerLost, 1);
    r.photon.finalize().unwrap();
}

/// Rank 2 makes no call. Rank 0's id fits its ledger, and it has no room for rank 1's second message.
pub fn finalize_waits_for_no_rank_beyond_the_timeout(launch: &Launch) {
    let timeout = format!("{}ms", launch.short_timeout().as_millis());
    let r = &mut launch
        .try_join(&[("PHOTON_TIMEOUT", &timeout), ("PHOTON_MAX_MESSAGE", "1M")])
        .unwrap();
    wire_up_all(r);
    let (allgathers, start) = (launch.allgathers.load(Relaxed), Instant::now());
    if r.me == 0 {
        r.post(|e| e.notify(2, Notify::remote(5)));
        r.photon.finalize().unwrap();
    } else if r.me == 1 {
        r.post(|e| e.send(2, &vec![1u8; 1 << 20], 6));
        r.endpoint.flush(2).unwrap();
        r.post(|e| e.send(2, &vec![1u8; 1 << 20], 7));
        assert_names(&r.photon.finalize().unwrap_err(), ErrorKind::Timeout, 2);
        let timeout = launch.short_timeout();
        assert!((timeout..3 * timeout).contains(&start.elapsed()), "{:?}", start.elapsed());
    }
    r.barrier();
    if r.me == 2 {
        let event = r.endpoint.wait_for(Filter::REMOTE.peer(0), r.patience).unwrap();
        assert!(matches!(event, Some(Event::Remote { id: 5, .. })), "{event:?}");
    }
    r.photon.finalize().unwrap();
    assert_eq!(launch.allgathers.load(Relaxed), allgathers, "finalize used the bootstrap");
}
