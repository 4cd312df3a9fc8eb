//! Collectives that cannot end, and the survivors' recovery.
//!
//! `RECOVERY_JOBS` sets the length of the random test, and `RECOVERY_SEED` its first job.

mod deaths;
mod job;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use photon_core::collective::{Array, Collective, Group, Kind, Purpose};
use photon_core::engine::What;
use photon_core::number::{Operator, Reduction};
use photon_core::{Error, ErrorKind, Notify, PeerState, Result, error, make};

use self::deaths::Trial;
use self::job::{Job, TIMEOUT};
use crate::simulation::variable;
use crate::world::post;

/// Enough to meet every kind of job.
const SEEDS: std::ops::Range<u64> = 0..6;
const MOMENT: Duration = Duration::from_secs(1);

impl Job {
    fn barrier(&mut self, rank: usize, group: &Group) {
        let barrier = Collective::new(Kind::Barrier, 0, [Array::NONE; 2]);
        // SAFETY: it has no arrays.
        unsafe { self.call(rank, What::Collective(group, &barrier, false)) };
    }

    fn agree(&mut self, rank: usize, group: &Group, purpose: Purpose) {
        // SAFETY: it has no arrays.
        unsafe { self.call(rank, What::Agreement(group, purpose)) };
    }

    /// Has all ranks make a call, and gives the results of those that it leaves waiting.
    fn all(
        &mut self,
        most: Duration,
        mut call: impl FnMut(&mut Self, usize),
    ) -> Vec<Result<Vec<u8>>> {
        (0..self.ranks.len()).for_each(|rank| call(self, rank));
        let results = self.run(most);
        assert!(
            self.ranks.iter().all(|it| it.engine.is_none() || it.request.is_none()),
            "{results:?}"
        );
        results.into_iter().flatten().collect()
    }

    /// Shrinks the group of all ranks, and runs a barrier in the new one.
    fn check_recovery(&mut self) {
        let results = self.all(MOMENT, |job, rank| job.agree(rank, &Group::ALL, Purpose::Shrink));
        assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
        let group =
            make::survivors(results[0].as_ref().unwrap(), &Group::ALL, results.len()).unwrap();
        assert!(self.all(MOMENT, |job, rank| job.barrier(rank, &group)).iter().all(Result::is_ok));
    }
}

fn errors(results: Vec<Result<Vec<u8>>>, count: usize) -> Vec<Error> {
    assert_eq!(results.len(), count);
    results.into_iter().map(Result::unwrap_err).collect()
}

#[test]
fn survivors_agree_whoever_dies_at_any_moment() {
    let (first, jobs) = (variable("RECOVERY_SEED").unwrap_or(0), variable("RECOVERY_JOBS"));
    let mut struck = BTreeSet::new();
    let fails = |&seed: &u64| {
        catch_unwind(AssertUnwindSafe(|| Trial::new(seed, &mut struck).run())).is_err()
    };
    let failed: Vec<_> = (first..first + jobs.unwrap_or(600)).filter(fails).take(5).collect();
    assert!(
        failed.is_empty(),
        "RECOVERY_SEED={failed:?} with RECOVERY_JOBS=1 repeat these failures"
    );
    let mut calls = Kind::ALL.map(Kind::name).into_iter().chain(["agree", "shrink"]);
    assert_eq!(
        calls.find(|call| jobs.is_none() && !struck.contains(call)),
        None,
        "nobody died in it"
    );
}

/// Only the dead rank's partners have met it, and they never enter.
#[test]
fn a_collective_fails_though_all_who_know_of_the_death_stay_away() {
    for seed in SEEDS {
        let (mut job, absent) = (Job::new(8, seed), [3, 5, 6]);
        assert!(
            job.all(MOMENT, |job, rank| job.barrier(rank, &Group::ALL)).iter().all(Result::is_ok)
        );
        job.kill(7);
        let results = job.all(TIMEOUT + 2 * MOMENT, |job, rank| {
            if rank < 7 && !absent.contains(&rank) {
                job.barrier(rank, &Group::ALL);
            }
        });
        for error in errors(results, 4) {
            assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(7)), "{error}");
        }
        job.take_events(0);
        assert_eq!(job.ranks[0].mourned, [7]);
        assert_eq!(job.engine(0).peer_state(7), Ok(PeerState::Lost));
    }
}

#[test]
fn ranks_that_disagree_on_the_members_get_an_error() {
    let views: [&[&[usize]]; 6] = [
        &[&[0, 1], &[0, 1, 2], &[0, 1, 2]],
        &[&[0, 1, 2], &[0, 1, 2], &[1, 2]],
        &[&[0, 1], &[1, 2], &[2, 3], &[3, 4], &[4, 0]],
        &[&[0, 2, 3], &[0, 1, 3], &[0, 1, 2], &[1, 2, 3]],
        &[&[0, 1], &[1, 2], &[0, 2], &[0, 3], &[3, 4]],
        // Rank 0 waits first for one that makes no call.
        &[&[0, 1, 2], &[], &[0, 2]],
    ];
    for (seed, views, agrees) in
        SEEDS.flat_map(|seed| views.map(|views| (seed, views, seed % 2 == 1)))
    {
        let mut job = Job::new(views.len(), seed);
        let results = job.all(TIMEOUT + 2 * MOMENT, |job, rank| {
            let Ok(group) = Group::new(views[rank].iter().copied()) else { return };
            if agrees {
                job.agree(rank, &group, Purpose::Agree(1))
            } else {
                job.barrier(rank, &group)
            }
        });
        for error in errors(results, views.iter().filter(|view| !view.is_empty()).count()) {
            assert!(
                error.kind() == ErrorKind::Deadlock && error.to_string().contains("group"),
                "{error:?}"
            );
        }
        if !agrees {
            job.check_recovery();
        }
    }
}

#[test]
fn a_late_member_is_no_deadlock_however_long_a_chain_waits_for_it() {
    for seed in SEEDS {
        let mut job = Job::new(4, seed);
        let pair = |rank| Group::new([rank, rank + 1]).unwrap();
        (0..3).for_each(|rank| job.barrier(rank, &pair(rank)));
        assert_eq!(job.run(3 * TIMEOUT), [const { None }; 4]);
        for rank in [3, 2, 1] {
            job.barrier(rank, &pair(rank - 1));
            assert_eq!(job.run(MOMENT / 2)[rank - 1], Some(Ok(Vec::new())));
        }
    }
}

/// Rank 0 has entered both groups, and rank 1 enters the second when rank 2 has come to the first.
#[test]
fn a_member_that_is_ahead_in_another_group_is_no_deadlock() {
    for seed in SEEDS {
        let (mut job, first) = (Job::new(3, seed), &Group::ALL);
        let second = &Group::new([0, 1]).unwrap();
        job.barrier(0, second);
        let ahead = job.ranks[0].request.take().unwrap();
        (0..2).for_each(|rank| job.barrier(rank, first));
        assert_eq!(job.run(3 * TIMEOUT), [const { None }; 3]);
        job.barrier(2, first);
        assert!(job.run(MOMENT).into_iter().flatten().all(|result| result.is_ok()));
        job.ranks[0].request = Some(ahead);
        job.barrier(1, second);
        assert_eq!(job.run(MOMENT)[0], Some(Ok(Vec::new())));
    }
}

#[test]
fn a_shrink_frees_the_members_that_are_still_in_a_collective() {
    for (seed, revokes) in SEEDS.flat_map(|seed| [(seed, false), (seed, true)]) {
        let mut job = Job::new(8, seed);
        if revokes {
            job.engine(0).revoke_group(&Group::ALL).unwrap();
        }
        (0..7).for_each(|rank| job.agree(rank, &Group::ALL, Purpose::Shrink));
        job.barrier(7, &Group::ALL);
        let (kind, time) = match revokes {
            true => (ErrorKind::Revoked, MOMENT),
            false => (ErrorKind::Deadlock, TIMEOUT + 2 * MOMENT),
        };
        let results = job.run(time).into_iter().flatten().collect();
        assert_eq!(errors(results, 1)[0].kind(), kind);
        job.agree(7, &Group::ALL, Purpose::Shrink);
        let lost =
            |result: Option<Result<Vec<u8>>>| make::agreement(&result.unwrap().unwrap()).lost;
        assert!(job.run(MOMENT).into_iter().all(|result| lost(result).is_empty()));
    }
}

#[test]
fn an_agreement_that_was_given_up_goes_on_and_is_taken_up_again() {
    for (seed, returns_early) in SEEDS.flat_map(|seed| [(seed, false), (seed, true)]) {
        let (mut job, late) = (Job::new(3, seed), error!(Timeout, "too late"));
        (0..2).for_each(|rank| job.agree(rank, &Group::ALL, Purpose::Agree(!(1 << rank))));
        job.run(MOMENT);
        let open = job.engine(0).open_operations();
        assert!(matches!(open[..], [it] if (it.what, it.peer) == ("agree", Some(2))), "{open:?}");
        let request = job.ranks[0].request.unwrap();
        assert_eq!(job.engine(0).revoke(request, &late), Some(Vec::new()));
        assert_eq!(job.run(MOMENT), [Some(Err(late)), None, None]);
        job.agree(2, &Group::ALL, Purpose::Agree(!4));
        let mut results = if returns_early { Vec::new() } else { job.run(MOMENT) };
        job.agree(0, &Group::ALL, Purpose::Agree(0));
        results.extend(job.run(MOMENT));
        let values = results.into_iter().flatten().map(|it| make::agreement(&it.unwrap()).value);
        assert_eq!(Vec::from_iter(values), [!7; 3]);
        job.check_recovery();
    }
}

#[test]
fn an_agreement_is_no_shrink() {
    let mut job = Job::new(3, 0);
    let purposes = [Purpose::Agree(0), Purpose::Agree(0), Purpose::Shrink];
    let results = job.all(MOMENT, |job, rank| job.agree(rank, &Group::ALL, purposes[rank]));
    assert!(errors(results, 3).iter().all(|error| error.kind() == ErrorKind::InvalidArgument));
    job.check_recovery();
}

/// Their names take more than one record.
#[test]
fn hundreds_of_members_can_be_lost() {
    const SIZE: usize = 300;
    let mut job = Job::new(SIZE, 0);
    (2..SIZE).for_each(|rank| job.kill(rank));
    (2..SIZE).for_each(|rank| job.engine(1).lose(rank, error!(PeerLost, "rank {rank} has died")));
    (0..2).for_each(|rank| job.agree(rank, &Group::ALL, Purpose::Agree(1)));
    let results = job.run(5 * TIMEOUT).into_iter().flatten();
    let lost: Vec<_> = results.map(|result| make::agreement(&result.unwrap()).lost).collect();
    assert_eq!(lost, [Vec::from_iter(2..SIZE), Vec::from_iter(2..SIZE)]);
}

#[test]
fn absurd_counts_are_refused_for_every_collective() {
    let (mut job, mut bytes) = (Job::new(3, 0), [0u8; 8]);
    let array = Array { start: bytes.as_mut_ptr(), len: None };
    for len in [1 << 48, 1 << 62, 1 << 63, usize::MAX - 7] {
        let blocks = [0..len, len..len, len..len];
        for (kind, root) in Kind::ALL[1..].iter().flat_map(|&kind| [(kind, 0), (kind, 1)]) {
            let operator = kind.reduces().then(|| Operator::of::<u64>(Reduction::Sum));
            let call = Collective {
                root,
                operator,
                blocks: [&blocks; 2],
                ..Collective::new(kind, len, [array; 2])
            };
            let what = What::Collective(&Group::ALL, &call, false);
            let error = post(job.engine(0), 0, what, Notify::local(0)).unwrap_err();
            assert!(error.to_string().contains("fits no memory"), "{kind:?}: {error:?}");
        }
    }
    assert!(job.all(MOMENT, |job, rank| job.barrier(rank, &Group::ALL)).iter().all(Result::is_ok));
}
