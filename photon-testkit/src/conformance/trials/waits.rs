//! Time limits, and time that does not count against them.

use photon::PeerState;

use super::prelude::*;

const LIMIT: Duration = Duration::from_millis(100);

/// Rank 2 stops the others for longer than the timeout, while one finalizes and the other waits with a limit.
pub fn a_suspended_job_resumes_unharmed(launch: &Launch) {
    const IDS: u64 = 1500;
    let timeout = launch.short_timeout();
    let settings =
        [("PHOTON_TIMEOUT", &*format!("{}ms", timeout.as_millis())), ("PHOTON_ENDPOINTS", "2")];
    let r = &mut launch.try_join(&settings).unwrap();
    let ((inbox, all), processes) = (r.expose(8), launch.processes());
    let shared = r.photon.endpoint(1).unwrap().into_shared(usize::MAX);
    if r.me == 0 {
        (0..IDS).for_each(|id| shared.notify(1, Notify::remote(id)).unwrap());
        shared.flush(1).unwrap();
    }
    r.barrier();
    match r.me {
        0 => r.photon.finalize().unwrap(),
        1 => {
            r.endpoint.set_time_limit(timeout);
            assert_eq!(r.endpoint.wait_until(&inbox, 0, |word| word == 1, None), Ok(1));
            for id in 0..IDS {
                let event = shared.next_event(Filter::REMOTE).unwrap();
                assert!(
                    matches!(event, Event::Remote { id: found, .. } if found == id),
                    "{event:?}"
                );
            }
        }
        _ => {
            std::thread::sleep(timeout / 20);
            processes[..2].iter().for_each(Process::stop);
            std::thread::sleep(timeout + timeout / 4);
            processes[..2].iter().for_each(Process::resume);
            std::thread::sleep(timeout / 20);
            r.endpoint.atomic(1, all[1].at(0), AtomicOp::Swap(1)).unwrap();
        }
    }
    r.barrier();
}

pub fn calls_to_a_stopped_rank_meet_the_time_limit(launch: &Launch) {
    const LEN: usize = 3 << 20;
    let r = &mut launch.join();
    r.own_memory = true;
    let ((inbox, all), processes) = (r.expose(2 * LEN), launch.processes());
    inbox.write(0, &pattern(1, LEN)).unwrap();
    r.barrier();
    if r.me == 1 {
        launch.retire();
        assert_eq!(r.remote().id, 7);
        // A put that was given up may have written a part, but never what its slice held afterwards.
        let mut written = vec![0u8; LEN];
        inbox.read(LEN, &mut written).unwrap();
        return assert!(written.iter().all(|&byte| byte <= 1));
    }
    let (e, [from, to]) = (&mut r.endpoint, [0, LEN].map(|offset| all[1].at(offset)));
    e.get(1, &mut [0u8], from).unwrap();
    processes[1].stop();
    e.set_time_limit(LIMIT);
    let (mut short, mut long, mut source) = ([0u8; 8], vec![0u8; LEN], vec![1u8; LEN]);
    let outcomes = [
        ("get", e.get(1, &mut short, from)),
        ("get", e.get(1, &mut long, from)),
        ("atomic", e.atomic(1, to, AtomicOp::Or(1)).map(drop)),
        ("put", e.put(1, &source, to)),
        ("flush", e.flush(1)),
    ];
    // A device answers for a stopped process, and a socket may take all of a put.
    let needs_the_target = matches!(r.photon.backend(), "shm");
    for (name, outcome) in outcomes {
        match outcome {
            Ok(()) => assert!(!needs_the_target, "{name} has ended"),
            Err(error) => {
                assert_names(&error, ErrorKind::Timeout, 1);
                assert_says(
                    &error,
                    ErrorKind::Timeout,
                    &format!("{name} on rank 0 has met its time limit of 100ms"),
                );
            }
        }
    }
    assert_says(&e.next_event(Filter::ANY).unwrap_err(), ErrorKind::Timeout, "time limit");
    assert_says(
        &e.wait_until(&inbox, LEN, |word| word == 1, None).unwrap_err(),
        ErrorKind::Timeout,
        "still 0",
    );
    assert_eq!(e.wait(Duration::from_millis(1)), Ok(None));
    [&mut short[..], &mut long, &mut source].into_iter().for_each(|slice| slice.fill(9));

    e.set_time_limit(None);
    processes[1].resume();
    e.flush(1).unwrap();
    assert!(short.iter().chain(&long).all(|&byte| byte == 9), "a get wrote after its end");
    e.get(1, &mut long, from).unwrap();
    assert_same(&long, &pattern(1, LEN));
    assert_eq!((e.probe_completion(), e.outstanding(None)), (Ok(None), 0));
    r.post(|e| e.notify(1, Notify::remote(7)));
}

/// Rank 2 enters only when rank 0 has given up, and rank 1 has no limit.
pub fn a_collective_that_meets_the_time_limit_fails_on_all_members(launch: &Launch) {
    let r = &mut launch.join();
    wire_up_all(r);
    r.endpoint.set_time_limit((r.me == 0).then_some(LIMIT));
    let mut values = vec![1.0f64; 1 << 17];
    if r.me == 2 {
        r.barrier();
    }
    let error = r.endpoint.allreduce(&Group::ALL, &mut values, Reduction::Sum).unwrap_err();
    assert_says(&error, ErrorKind::Timeout, "allreduce on rank 0 has met its time limit");
    assert_says(
        &error,
        ErrorKind::Timeout,
        "allreduce with rank 2: waits for the peer to enter it",
    );
    if r.me != 2 {
        r.barrier();
    }
    wire_up_all(r);
}

/// The stopped member may still read or write the array, so it is given up.
pub fn a_stopped_member_does_not_keep_a_collective_beyond_the_time_limit(launch: &Launch) {
    let r = &mut launch.join();
    wire_up_all(r);
    let processes = launch.processes();
    if r.me == 1 {
        launch.retire();
        return assert!(matches!(r.event(), Event::PeerLost { peer: 0, .. }));
    }
    r.barrier();
    processes[1].stop();
    r.endpoint.set_time_limit(LIMIT);
    let error = r.endpoint.broadcast(&Group::ALL, 0, &mut vec![1u8; 1 << 20]).unwrap_err();
    assert_names(&error, ErrorKind::Timeout, 1);
    assert_eq!(r.endpoint.peer_state(1), Ok(PeerState::Lost));
    processes[1].resume();
}
