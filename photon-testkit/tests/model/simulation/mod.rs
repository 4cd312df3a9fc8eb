//! Whole jobs of random operations, checked against a model.
//!
//! A seed decides all of a job: its ranks, hosts, device, limits and faults (`plan`), what is posted
//! (`posts`, `collectives`), and whose turn it is (`job`). One thread steps the real engines, so a
//! seed always gives the same run. `model` knows what every byte must be, and `events` holds each
//! event against it. `datagrams` has jobs of its own.
//!
//! `SIMULATION_OPERATIONS` sets the length of the test, and `SIMULATION_SEED` its first job.

mod collectives;
mod datagrams;
mod events;
mod job;
mod model;
mod plan;
mod posts;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use photon_testkit::sim::{Damage, Tamper};

use self::job::Job;
use self::plan::Plan;

/// How many failing jobs are collected before the test gives up.
const MAX_FAILURES: usize = 12;

/// What has happened in some jobs.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// How often each thing happened, by name.
    pub counts: BTreeMap<&'static str, u64>,
    /// A hash of the events, in their order.
    pub trace: u64,
}

impl Tally {
    fn add(&mut self, name: &'static str, count: u64) {
        *self.counts.entry(name).or_default() += count;
    }

    /// How often `name` happened.
    pub fn count(&self, name: &str) -> u64 {
        self.counts.get(name).copied().unwrap_or(0)
    }
}

/// Runs the jobs from `seed` on, until they have accepted `operations` posts.
fn run(seed: u64, operations: u64) -> Tally {
    let (mut tally, mut failed) = (Tally::default(), Vec::new());
    for plan in (seed..).map(Plan::new) {
        if tally.count("operations") >= operations || failed.len() == MAX_FAILURES {
            break;
        }
        if !passes(&plan, &mut tally) {
            eprintln!("SIMULATION_SEED={} repeats this job: {plan:?}", plan.seed);
            failed.push(plan.seed);
        }
    }
    assert!(failed.is_empty(), "the jobs with the seeds {failed:?} break a promise");
    tally
}

/// Runs so many jobs of datagrams, from `seed` on.
fn run_datagrams(seed: u64, jobs: u64, tally: &mut Tally) {
    for seed in seed..seed + jobs {
        let outcome = catch_unwind(AssertUnwindSafe(|| datagrams::run(seed, tally)));
        assert!(outcome.is_ok(), "SIMULATION_SEED={seed} repeats this job of datagrams");
    }
}

fn passes(plan: &Plan, tally: &mut Tally) -> bool {
    catch_unwind(AssertUnwindSafe(|| Job::new(plan.clone(), tally).run())).is_ok()
}

pub fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.replace('_', "").parse().expect(name))
}

#[test]
fn random_jobs_keep_every_promise() {
    let (seed, operations) = (variable("SIMULATION_SEED"), variable("SIMULATION_OPERATIONS"));
    let (seed, length) = (seed.unwrap_or(0), operations.unwrap_or(300_000));
    let mut tally = run(seed, length);
    run_datagrams(seed, length.div_ceil(2000), &mut tally);
    println!("{:#?}", tally.counts);
    if operations.is_none() {
        let wanted = "put signal get atomic accumulate strided message received flush fence collective fenced failed \
                      deaths departures lost sleeps packed two_put id_only served refusals \
                      nudges over_network over_shared_memory datagram multicast datagrams_dropped datagrams_unsent";
        let missing: Vec<_> = wanted.split(' ').filter(|name| tally.count(name) == 0).collect();
        assert!(missing.is_empty(), "the jobs never came to {missing:?}");
        assert_eq!(
            photon_core::coverage::missed(),
            [""; 0],
            "the engine has paths that no job took"
        );
    }
}

#[test]
fn a_seed_always_gives_the_same_run() {
    assert_eq!(run(1000, 15_000), run(1000, 15_000));
}

#[test]
fn the_model_catches_a_network_that_corrupts_or_drops() {
    for damage in [Damage::Corrupt, Damage::Drop] {
        let plain = |plan: &Plan| plan.shape.per_host == 0 && plan.is_faultless();
        let mut plan = (0..).map(Plan::new).find(plain).unwrap();
        plan.faults.tamper = Some(Tamper { damage, min_len: 41, every: 50 });
        assert!(!passes(&plan, &mut Tally::default()), "{damage:?}");
    }
}
