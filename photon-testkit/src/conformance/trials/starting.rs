//! Init, and first contact.

use photon::{Bootstrap, Config, Photon};

use super::prelude::*;

/// Late to init, and then again to its first call.
pub fn a_rank_that_starts_2_s_late_is_reached(launch: &Launch) {
    let dawdle = |seconds| std::thread::sleep(Duration::from_secs_f64(seconds) * launch.me as u32);
    dawdle(2.0);
    let r = &mut launch.join();
    let (inbox, all) = r.expose(8);
    if r.me == 0 {
        r.post(|e| e.put_with_completion(1, "early", all[1].at(0), Notify::both(1, 2)));
        assert_eq!(r.local().brief(), (1, 1, 5));
    } else {
        dawdle(0.5);
        assert_eq!(r.remote().brief(), (0, 2, 5));
        assert_holds(&inbox, 0, b"early");
    }
    work_out(r);
}

/// Rank 1 finalizes and rank 2 is killed, before rank 0 says its first word to them.
pub fn first_contact_with_a_rank_that_has_ended_names_it(launch: &Launch) {
    let r = &mut launch.join_with_short_timeout();
    let ((_, all), processes) = (r.expose(8), launch.processes());
    match r.me {
        0 => {}
        1 => return r.photon.finalize().unwrap(),
        2 => {
            launch.retire();
            processes[2].kill();
        }
        _ => return assert_eq!(r.remote().brief(), (0, 2, 2)),
    }
    for gone in [1, 2] {
        processes[gone].await_end();
        let to = all[gone].at(0);
        let posted =
            r.failure((gone, 1), |e| e.put_with_completion(gone, "", to, Notify::local(1)));
        let blocking = r.endpoint.atomic(gone, to, AtomicOp::Add(1)).unwrap_err();
        for error in [posted, blocking] {
            assert_names(&error, ErrorKind::PeerLost, gone);
        }
        assert_eq!(r.endpoint.peer_state(gone), Ok(photon::PeerState::Lost));
    }
    r.post(|e| e.put_with_completion(3, "on", all[3].at(0), Notify::remote(2)));
    r.photon.finalize().unwrap();
}

pub fn another_version_fails_init_on_every_rank(launch: &Launch) {
    let from_another_release = |message: &mut [u8]| {
        if let Some([b'P', b'H', b'T', b'N', version @ ..]) = message.first_chunk_mut::<8>() {
            *version = 9999u32.to_ne_bytes();
        }
    };
    let bootstrap = launch.bootstrap(from_another_release);
    let error = Photon::init_with(Config::from_env().unwrap(), bootstrap).unwrap_err();
    assert_names(&error, ErrorKind::Bootstrap, 1 - launch.me);
    assert_says(&error, ErrorKind::Bootstrap, "speaks version 9999 of Photon's protocol");
    work_out(&mut launch.join());
}

pub fn settings_that_disagree_fail_init_on_every_rank(launch: &Launch) {
    let refusal = |name, value| {
        let settings = [(name, value)];
        launch.try_join(if launch.me == 2 { &settings } else { &[] }).err().expect(name)
    };
    for (name, value, shown) in [
        ("PHOTON_ENDPOINTS", "2", "2"),
        ("PHOTON_LEDGER_SIZE", "1M", "1048576"),
        ("PHOTON_MAX_ID", "16", "16"),
        ("PHOTON_MAX_MESSAGE", "1K", "1024"),
        ("PHOTON_TIMEOUT", "77s", "77s"),
    ] {
        let error = refusal(name, value);
        assert_says(&error, ErrorKind::Setting, &format!("the ranks disagree on {name}"));
        assert_says(&error, ErrorKind::Setting, &format!("{shown} on rank 2"));
    }
    // The others hear of one rank's wrong value.
    let error = refusal("PHOTON_QUEUE_DEPTH", "many");
    assert_says(&error, ErrorKind::Setting, "PHOTON_QUEUE_DEPTH is \"many\"");
    assert!(launch.me == 2 || error.peer() == Some(2), "{error:?}");

    // Ranks need not agree on every setting, nor on how a value is spelt.
    let (depth, size) = [("4", "64K"), ("64", "65536"), ("1024", " 64KiB")][launch.me];
    let settings = [("PHOTON_QUEUE_DEPTH", depth), ("PHOTON_LEDGER_SIZE", size)];
    work_out(&mut launch.try_join(&settings).unwrap());
}

/// Each process is the same rank of two jobs, and rank 0 of a third that is its own.
pub fn jobs_in_one_process_leave_each_other_alone(launch: &Launch) {
    let (mut first, mut second) = (launch.join(), launch.join());
    let alone = Bootstrap::custom(0, 1, |mine, all| {
        all.copy_from_slice(mine);
        Ok(())
    });
    let third = Photon::init_with(Config::from_env().unwrap(), alone).unwrap();
    let mut count = [1u32];
    third.endpoint(0).unwrap().allreduce(&Group::ALL, &mut count, Reduction::Sum).unwrap();
    assert_eq!(count, [1]);

    let (next, previous) = (first.next, first.previous);
    let ((inbox, all), (other_inbox, others)) = (first.expose(8), second.expose(8));
    first.post(|e| e.put_with_completion(next, "first", all[next].at(0), Notify::remote(1)));
    second.post(|e| e.put_with_completion(next, "second", others[next].at(0), Notify::remote(2)));
    assert_eq!(second.remote().brief(), (previous, 2, 6));
    assert_eq!(first.remote().brief(), (previous, 1, 5));
    assert_holds(&inbox, 0, b"first");
    assert_holds(&other_inbox, 0, b"second");
    let foreign = second.endpoint.atomic(next, all[next].at(0), AtomicOp::Add(1)).unwrap_err();
    assert_says(&foreign, ErrorKind::InvalidKey, "not one that this job made");

    second.barrier();
    let (leaving, staying) =
        if launch.round == 0 { (&mut first, &mut second) } else { (&mut second, &mut first) };
    leaving.photon.finalize().unwrap();
    third.finalize().unwrap();
    work_out(staying);
}
