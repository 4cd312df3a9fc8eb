//! Slow peers, full queues, too few CPUs, and sleep.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::prelude::*;

/// Gives `peer` the remote ids from 0 on until its ledger is full, and returns how many fit.
pub(super) fn fill_ledger(r: &mut Rank, peer: usize) -> u64 {
    let mut sent = 0;
    loop {
        // A refusal may come from the queue, which empties without the target's help.
        r.endpoint.flush(peer).unwrap();
        let before = sent;
        let refusal = loop {
            match r.endpoint.notify(peer, Notify::remote(sent)) {
                Ok(()) => sent += 1,
                Err(error) => break error,
            }
        };
        assert!(refusal.is_busy(), "{refusal:?}");
        if sent == before {
            return sent;
        }
    }
}

/// Rank 0 is in full flow when rank 2 stops for 5 s, and rank 1 makes first contact only then.
pub fn a_stopped_receiver_holds_senders_back_and_loses_nothing(launch: &Launch) {
    const PAUSE: Duration = Duration::from_secs(5);
    let r = &mut launch.join();
    r.own_memory = true;
    // More than a ledger and a queue hold together, at any scale.
    let count = 2500 + r.count(100_000) as u64;
    let ((inbox, all), processes) = (r.expose(16 * count as usize), launch.processes());
    let offset = |sender: usize, id: u64| 16 * id as usize + 8 * sender;
    if r.me == 2 {
        launch.retire();
        let mut next = [0; 2];
        while next != [count; 2] {
            let (sender, id, _) = r.remote().brief();
            assert_eq!((id, inbox.load(offset(sender, id)).unwrap()), (next[sender], !id));
            next[sender] += 1;
        }
        return (0..2).for_each(|sender| r.post(|e| e.notify(sender, Notify::remote(count))));
    }
    let (me, mut sent) = (r.me, 0);
    let put = |e: &mut photon::Endpoint, id: u64| {
        e.put_with_completion(2, &[!id], all[2].at(offset(me, id)), Notify::remote(id))
    };
    // Rank 2 has to retire before it is stopped, or the barriers would wait for it.
    r.barrier();
    if me == 0 {
        (0..300).for_each(|id| r.post(|e| put(e, id)));
        sent = 300;
        processes[2].stop();
    }
    r.barrier();
    let (start, resident) = (Instant::now(), process::status("VmRSS"));
    while start.elapsed() < PAUSE {
        assert!(sent < count, "there is no back-pressure");
        match put(&mut r.endpoint, sent) {
            Ok(()) => sent += 1,
            Err(error) => {
                assert!(error.is_busy(), "{error:?}");
                assert_eq!(r.endpoint.wait(Duration::from_millis(20)), Ok(None));
            }
        }
    }
    let grown = process::status("VmRSS").saturating_sub(resident);
    assert!(grown < 8 << 10, "the sender has grown by {grown} KiB");
    r.barrier();
    processes[2].resume();
    (sent..count).for_each(|id| r.post(|e| put(e, id)));
    assert_eq!(r.remote().brief(), (2, count, 0));
}

/// Rank 0 fills every queue that it has for six stopped ranks, and then turns to rank 1.
pub fn a_flood_to_stopped_peers_does_not_hold_up_a_healthy_one(launch: &Launch) {
    const LEN: usize = 1 << 18;
    let r = &mut launch.try_join(&[("PHOTON_QUEUE_DEPTH", "300")]).unwrap();
    r.own_memory = true;
    let ((inbox, all), processes, data) = (r.expose(LEN), launch.processes(), pattern(4, LEN));
    if r.me > 1 {
        launch.retire();
        return assert_eq!(r.remote().brief(), (0, 9, 0));
    }
    r.barrier();
    if r.me == 0 {
        let (landing, stopped) = (r.region(LEN), 2..r.size);
        (1..r.size).for_each(|peer| r.endpoint.get(peer, &mut [0u8], all[peer].at(0)).unwrap());
        stopped.clone().for_each(|peer| processes[peer].stop());
        for peer in stopped.clone() {
            let (e, place, ids) = (&mut r.endpoint, all[peer].at(0), Notify::local(0));
            // A get needs its target on every backend, and a plain slice needs a staging slot.
            let mut post = || match peer % 3 {
                0 => e.put_with_completion(peer, &data[..4000], place, ids),
                _ => e.get_with_completion(peer, landing.destination(0..8)?, place, ids),
            };
            assert!(std::iter::repeat_with(&mut post).find_map(Result::err).unwrap().is_busy());
        }
        let mut back = vec![0u8; LEN];
        r.endpoint.put(1, &data, all[1].at(0)).unwrap();
        r.endpoint.flush(1).unwrap();
        r.endpoint.get(1, &mut back, all[1].at(0)).unwrap();
        assert_same(&back, &data);
        stopped.clone().for_each(|peer| processes[peer].resume());
        // This fails for a rank that had to be given up first.
        (0..300 * stopped.len()).for_each(|_| _ = r.local());
        stopped.for_each(|peer| r.post(|e| e.notify(peer, Notify::remote(9))));
    }
    r.barrier();
    if r.me == 1 {
        assert_holds(&inbox, 0, &data);
    }
}

pub fn ranks_that_fill_each_others_ledgers_do_not_deadlock(launch: &Launch) {
    let r = &mut launch.join();
    let ((inbox, all), other, data) = (r.expose(1 << 20), r.next, pattern(2, 1 << 20));
    let blocking_calls: [&dyn Fn(&mut Rank); 5] = [
        &|r| r.endpoint.barrier(&Group::ALL).unwrap(),
        &|r| assert_same(&r.endpoint.allgather(&Group::ALL, &data).unwrap(), &data.repeat(2)),
        &|r| r.endpoint.put(other, &data, all[other].at(0)).unwrap(),
        &|r| {
            r.endpoint.flush_with_completion(other, 9).unwrap();
            let event = r.endpoint.wait_for(Filter::LOCAL, r.patience).unwrap();
            let event = event.or_else(|| r.endpoint.wait_for(Filter::LOCAL, r.patience).unwrap());
            assert!(matches!(event, Some(Event::Local { id: 9, .. })), "{event:?}");
        },
        &|_| {},
    ];
    for block in blocking_calls {
        let sent = fill_ledger(r, other);
        let received = r.gather(sent)[other];
        block(r);
        // Both now wait for room, which only the other's waiting makes.
        r.post(|e| e.notify(other, Notify::remote(sent)));
        (0..=received).for_each(|id| assert_eq!(r.remote().id, id));
        r.barrier();
    }
    assert_holds(&inbox, 0, &data);

    // Neither message fits, and neither rank probes again.
    r.post(|e| e.send(other, &data, 0));
    r.endpoint.barrier(&Group::ALL).unwrap();
    r.photon.finalize().unwrap();
}

/// The token goes round by blocking waits in even laps, and by spinning on a probe in odd ones.
pub fn eight_ranks_on_two_cpus_keep_moving(launch: &Launch) {
    let (allowed, mut two) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(2).for_each(|cpu| two.set(cpu));
    sched_setaffinity(None, &two).unwrap();
    let r = &mut launch.join();
    let ((inbox, all), next) = (r.expose(8), r.next);
    for lap in 0..r.count(10_000) as u64 {
        let pass = |r: &mut Rank| {
            r.post(|e| e.put_with_completion(next, &[lap], all[next].at(0), Notify::remote(lap)));
        };
        if r.me == 0 {
            pass(r);
        }
        let event = match lap % 2 {
            0 => r.event(),
            _ => loop {
                if let Some(event) = r.endpoint.probe_completion().unwrap() {
                    break event;
                }
            },
        };
        assert!(matches!(event, Event::Remote { id, .. } if id == lap), "{event:?}");
        assert_eq!(inbox.load(0), Ok(lap));
        if r.me != 0 {
            pass(r);
        }
    }
    (0..r.count(1000)).for_each(|_| r.endpoint.barrier(&Group::ALL).unwrap());
}

/// Each rank posts a million, and probes only when it is refused.
pub fn a_queue_of_8_carries_a_million_puts_once_each(launch: &Launch) {
    let r = &mut launch.try_join(&[("PHOTON_QUEUE_DEPTH", "8")]).unwrap();
    let ((_, all), other, count) = (r.expose(8), r.next, r.count(1_000_000) as u64);
    let (mut sent, mut received, mut ended) = (0, 0, vec![false; count as usize]);
    while sent < count || received < count || r.endpoint.outstanding(None) > 0 {
        if sent < count {
            let ids = Notify::both(sent, sent);
            match r.endpoint.put_with_completion(other, &[sent], all[other].at(0), ids) {
                Ok(()) => {
                    sent += 1;
                    assert!(r.endpoint.outstanding(other) <= 8);
                    continue;
                }
                Err(error) => assert!(error.is_busy(), "{error:?}"),
            }
        }
        let mut next = r.endpoint.wait(r.patience).unwrap();
        while let Some(event) = next {
            match event {
                Event::Local { id, .. } if !ended[id as usize] => ended[id as usize] = true,
                Event::Remote { id, .. } if id == received => received += 1,
                event => panic!("{event:?}"),
            }
            next = r.endpoint.probe_completion().unwrap();
        }
    }
    assert!(ended.iter().all(|&ended| ended));
    r.barrier();
}

pub fn no_wake_up_is_lost_and_an_idle_rank_sleeps(launch: &Launch) {
    const IDLE: Duration = Duration::from_secs(5);
    let r = &mut launch.join();
    let (other, mut random) = (r.next, fastrand::Rng::with_seed(r.me as u64));
    for id in 0..r.count(100_000) as u64 {
        if r.me == 1 {
            assert_eq!(r.remote().id, id);
        }
        // The long gaps end about when the other rank goes to sleep.
        let gap = if random.u8(..32) == 0 { random.u64(170..290) } else { random.u64(..4) };
        let start = Instant::now();
        while start.elapsed() < Duration::from_micros(gap) {}
        r.post(|e| e.notify(other, Notify::remote(id)));
        if r.me == 0 {
            assert_eq!(r.remote().id, id);
        }
    }
    r.barrier();
    let (start, before) = (Instant::now(), process::cpu_time());
    assert_eq!(r.endpoint.wait(IDLE), Ok(None));
    let used = process::cpu_time() - before;
    assert!(start.elapsed() >= IDLE && used < IDLE / 100, "{used:?} of CPU while idle");
    r.barrier();
    work_out(r);
}
