//! Collectives that cannot end, and what their members do then.

use photon::PeerState;

use super::prelude::*;

/// Rank 3 dies while rank 0 waits for rank 1, which sees the death and so never enters. In odd rounds
/// rank 0 has not met the victim.
pub fn a_collective_fails_though_a_living_member_never_enters(launch: &Launch) {
    let r = &mut launch.join_with_short_timeout();
    if launch.round == 0 {
        wire_up_all(r);
    }
    r.endpoint.barrier(&Group::ALL).unwrap();
    let processes = launch.processes();
    if r.me == 3 {
        launch.retire();
        std::thread::sleep(Duration::from_millis(50));
        processes[3].kill();
    }
    if r.me != 1 {
        assert_names(&r.endpoint.barrier(&Group::ALL).unwrap_err(), ErrorKind::PeerLost, 3);
        assert_eq!(r.endpoint.peer_state(3), Ok(PeerState::Lost));
    }
    assert!(matches!(r.event(), Event::PeerLost { peer: 3, .. }));
    r.barrier();
    r.endpoint.barrier(&Group::new(0..3).unwrap()).unwrap();
}

/// Each survivor drops the rank that an error names, and tries again.
pub fn the_survivors_of_two_deaths_at_once_regroup_by_themselves(launch: &Launch) {
    let r = &mut launch.join_with_short_timeout();
    if launch.round == 0 {
        wire_up_all(r);
    }
    let (processes, mut members) = (launch.processes(), Vec::from_iter(0..r.size));
    if [2, 5].contains(&r.me) {
        launch.retire();
        processes[r.me].kill();
    }
    while let Err(error) = r.endpoint.barrier(&Group::new(members.clone()).unwrap()) {
        let dead = error.peer().filter(|dead| [2, 5].contains(dead) && members.contains(dead));
        assert_names(&error, ErrorKind::PeerLost, dead.unwrap_or(2));
        members.retain(|&rank| Some(rank) != dead);
    }
    assert_eq!(members, [0, 1, 3, 4]);
}

/// Half of the ranks are killed, each after some microseconds of a loop over collectives and recovery.
pub fn the_survivors_agree_whenever_half_of_the_ranks_die(launch: &Launch) {
    let (r, mut random) =
        (&mut launch.join_with_short_timeout(), fastrand::Rng::with_seed(launch.round as u64));
    let victims = random.choose_multiple(0..r.size, r.size / 2);
    let delay = Duration::from_micros((0..=r.me).map(|_| random.u64(..5000)).last().unwrap());
    // A network may take the whole timeout over a rank that has died before the first contact.
    if !r.is_on_shared_memory() {
        wire_up_all(r);
    }
    let own = launch.processes().remove(r.me);
    if victims.contains(&r.me) {
        launch.retire();
        std::thread::spawn(move || (std::thread::sleep(delay), own.kill()));
    }
    let (e, mut group, mut history) = (&mut r.endpoint, Group::ALL, String::new());
    while let members = e.members(&group).unwrap()
        && members.len() > r.size - victims.len()
    {
        let mut sums = vec![1; [1, 20_000][launch.round % 2]];
        let outcome = e.allreduce(&group, &mut sums, Reduction::Sum);
        match &outcome {
            Ok(()) => assert!(sums.iter().all(|&sum| sum == members.len())),
            Err(error) => assert!(victims.contains(&error.peer().unwrap()), "{error:?}"),
        }
        let agreement = e.agree(&group, outcome.is_ok().into()).unwrap();
        assert!(agreement.lost.iter().all(|&rank| e.peer_state(rank) == Ok(PeerState::Lost)));
        group = e.shrink(&group).unwrap();
        history += &format!("{agreement:?} {group:?}\n");
    }
    assert!(e.members(&group).unwrap().iter().all(|rank| !victims.contains(rank)));
    let histories = launch.gather(history.as_bytes());
    assert!(histories.iter().all(|other| other.is_empty() || other == history.as_bytes()));
    let mut mourned: Vec<_> = r.arrived().iter().filter_map(Event::peer).collect();
    mourned.sort_unstable();
    assert_eq!(mourned, Vec::from_iter((0..r.size).filter(|rank| victims.contains(rank))));
}

/// Rank 0 leaves rank 2 out. In the second round the collectives are posted.
pub fn ranks_that_disagree_on_a_group_get_an_error(launch: &Launch) {
    let r = &mut launch.join_with_short_timeout();
    let group = Group::new(0..if r.me == 0 { 2 } else { 3 }).unwrap();
    let outcome = match launch.round {
        0 => r.endpoint.barrier(&group),
        _ => {
            r.endpoint.barrier_with_completion(&group, 0).unwrap();
            r.endpoint.next_event(Filter::ANY).unwrap().into_result().map(drop)
        }
    };
    assert_says(&outcome.unwrap_err(), ErrorKind::Deadlock, "group");
    let all = r.endpoint.shrink(&Group::ALL).unwrap();
    assert_eq!(r.endpoint.allgather(&all, &[r.me]), Ok(vec![0, 1, 2]));
}
