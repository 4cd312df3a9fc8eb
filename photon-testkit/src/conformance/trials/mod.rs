//! Trials: the faults that jobs meet, each with its right outcome, between real processes.
//!
//! A backend joins with a line in one of its test files:
//!
//! ```text
//! photon_testkit::trials!(trials, Target::processes("verbs").scale(0.01));
//! ```
//!
//! Each trial is a test, and starts processes of its own. The target's scale cuts counts and leaves
//! out the largest jobs, unless `TRIALS_FULL` is set. In every trial a rank fails if anything is
//! printed, or if a signal other than a trial's SIGKILL ends it; SIGPIPE is fatal, as it is in C.

#[doc(hidden)]
pub mod backlogs;
#[doc(hidden)]
pub mod containers;
#[doc(hidden)]
pub mod datagrams;
#[doc(hidden)]
pub mod deaths;
#[doc(hidden)]
pub mod descriptors;
#[doc(hidden)]
pub mod guest;
#[doc(hidden)]
pub mod host;
mod launch;
#[doc(hidden)]
pub mod leaving;
#[doc(hidden)]
pub mod limits;
#[doc(hidden)]
pub mod pressure;
mod process;
#[doc(hidden)]
pub mod starting;
#[doc(hidden)]
pub mod strangers;
#[doc(hidden)]
pub mod survivors;
#[doc(hidden)]
pub mod waits;

use std::fs::File;
use std::io::Seek;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};

pub use self::launch::Launch;
use super::job::{Ranks, relay};
use super::line::{Line, ORDERS};
use super::orders::Orders;
use super::{CHILD, Target};

/// The most ranks in a job at full scale, and at any scale.
const LARGEST_JOB: (f64, usize) = (128.0, 16);

/// Defines the module `$name`, with a test for each trial that applies to every backend.
///
/// `$target` is as for [`conformance!`](crate::conformance!), but its ranks are processes. An
/// attribute before the name goes on every test. A last argument `without descriptors` leaves out the
/// trials of descriptors and sockets.
#[macro_export]
macro_rules! trials {
    ($(#$attribute:tt)? $name:ident, $target:expr) => {
        $crate::trials!($(#$attribute)? $name, $target, without descriptors
            limits::descriptors_follow_the_formula_up_to_the_limit[8, 32, 128] x 2;
            limits::running_out_of_descriptors_is_an_error_that_names_the_limit[4];
            descriptors::a_pair_works_after_a_moment_without_descriptors[4] x 3;
            descriptors::closed_standard_descriptors_are_never_kept[3] x 2;
            strangers::stray_bytes_on_a_ranks_sockets_do_no_harm[2];
        );
    };
    ($(#$attribute:tt)? $name:ident, $target:expr, without descriptors $($more:tt)*) => {
        $crate::trials!(@module $(#$attribute)? $name, $target;
            starting::a_rank_that_starts_2_s_late_is_reached[2];
            starting::first_contact_with_a_rank_that_has_ended_names_it[4];
            starting::another_version_fails_init_on_every_rank[2];
            starting::settings_that_disagree_fail_init_on_every_rank[3];
            starting::jobs_in_one_process_leave_each_other_alone[3] x 2;
            deaths::a_death_mid_stream_ends_each_operation_once[3] x 2;
            deaths::a_death_mid_collective_fails_it_on_all_survivors[3] x 2;
            deaths::a_death_behind_a_full_ledger_wakes_those_that_wait[3];
            deaths::a_death_is_seen_though_a_forked_child_lives_on[3];
            deaths::a_death_at_any_moment_hangs_nobody[3] x 100;
            survivors::a_collective_fails_though_a_living_member_never_enters[4] x 2;
            survivors::the_survivors_of_two_deaths_at_once_regroup_by_themselves[6] x 2;
            survivors::the_survivors_agree_whenever_half_of_the_ranks_die[6] x 12;
            survivors::ranks_that_disagree_on_a_group_get_an_error[3] x 2;
            leaving::finalizing_with_traffic_in_flight_loses_and_leaks_nothing[3];
            leaving::an_exit_without_finalize_is_a_death_after_its_ids[2] x 2;
            leaving::finalize_waits_for_no_rank_beyond_the_timeout[3];
            pressure::a_stopped_receiver_holds_senders_back_and_loses_nothing[3];
            pressure::a_flood_to_stopped_peers_does_not_hold_up_a_healthy_one[8];
            pressure::ranks_that_fill_each_others_ledgers_do_not_deadlock[2] x 2;
            pressure::eight_ranks_on_two_cpus_keep_moving[8];
            pressure::a_queue_of_8_carries_a_million_puts_once_each[2];
            pressure::no_wake_up_is_lost_and_an_idle_rank_sleeps[2];
            backlogs::ranks_that_flush_each_other_go_on[2] x 2;
            backlogs::a_flush_passes_long_messages_that_wait_for_the_program[2];
            backlogs::a_backlog_is_small_and_is_given_back[2];
            backlogs::short_messages_count_their_overhead[2];
            backlogs::refused_memory_is_an_error_of_the_post[2];
            waits::a_suspended_job_resumes_unharmed[3];
            waits::calls_to_a_stopped_rank_meet_the_time_limit[2];
            waits::a_collective_that_meets_the_time_limit_fails_on_all_members[3];
            waits::a_stopped_member_does_not_keep_a_collective_beyond_the_time_limit[2];
            limits::absurd_requests_are_refused_and_the_library_works_on[2];
            limits::each_limit_can_be_reached_and_not_passed[2];
            guest::signals_files_and_listeners_are_as_a_guest_leaves_them[2];
            guest::init_and_finalize_leave_a_thread_that_maps_memory_alone[2];
            guest::calls_survive_a_storm_of_signals[2];
            guest::a_forked_child_uses_the_memory_and_exits_without_harm[2] x 2;
            guest::no_call_needs_16_kib_of_stack[3] x 2;
            guest::nothing_is_freed_under_an_open_operation[2];
            $($more)*
        );
    };
    (@module $name:ident, $($rest:tt)*) => {
        $crate::trials!(@module #[cfg(test)] $name, $($rest)*);
    };
    (@module #$attribute:tt $name:ident, $target:expr; $(
        $file:ident::$trial:ident[$($size:literal),+] $(x $rounds:literal)? $(after $prepare:ident)?;
    )*) => {
        mod $name {
            use super::*;

            $(#[test]
            #$attribute
            fn $trial() {
                use $crate::conformance::trials::{Trial, $file as file};
                let trial = Trial {
                    test: concat!(module_path!(), "::", stringify!($trial)),
                    rank: file::$trial,
                    sizes: &[$($size),+],
                    rounds: [$($rounds,)? 1][0],
                    prepare: &[$(file::$prepare)?],
                };
                trial.run(|| $target.into());
            })*
        }
    };
}

/// As [`trials!`](crate::trials!), for the trials that concern shared memory alone.
#[macro_export]
macro_rules! shared_memory_trials {
    ($name:ident, $target:expr) => {
        $crate::trials!(@module $name, $target;
            host::an_ordinary_user_needs_no_locked_memory_and_no_ptrace[3];
            host::with_ptrace_a_get_reads_the_own_memory_of_a_stopped_rank[2] after with_ptrace;
            host::a_small_dev_shm_does_not_matter[16] after with_a_small_dev_shm;
            host::limits_on_file_size_and_address_space_are_named[2];
            host::freed_regions_do_not_stay_mapped[2];
            host::init_names_the_descriptor_limit_wherever_it_strikes[2];
            containers::ranks_that_outnumber_a_cgroups_quota_are_oversubscribed[2] after with_cgroups;
            containers::alloc_names_the_cgroups_limit_before_the_kernel_kills[1] after with_cgroups;
            datagrams::stopped_ranks_hold_up_no_datagram_and_cost_their_sender_little[4];
            strangers::another_user_cannot_attach[3] after with_other_users;
            strangers::stray_bytes_in_a_ledger_change_nothing_outside_a_region[3];
        );
    };
}

/// What [`trials!`](crate::trials!) says about one trial.
#[doc(hidden)]
pub struct Trial {
    /// The full path of its test.
    pub test: &'static str,
    /// What each rank does.
    pub rank: fn(&Launch),
    /// It is run as a job of each of these sizes,
    pub sizes: &'static [usize],
    /// this many times.
    pub rounds: usize,
    /// Run on the thread that starts the ranks. False means that the trial cannot run here.
    pub prepare: &'static [fn() -> bool],
}

impl Trial {
    pub fn run(&self, target: impl FnOnce() -> Option<Target>) {
        if std::env::var_os(CHILD).is_some() {
            Launch::take(self.rank);
        }
        let Some(mut target) = target() else { return };
        assert!(target.simulated.is_none(), "the ranks of a trial are processes");
        if is_full() {
            (target.scale, target.limit) = (1.0, target.limit * 10);
        }
        let rounds = self.rounds.min(((self.rounds as f64 * target.scale) as usize).max(4));
        let largest = ((LARGEST_JOB.0 * target.scale) as usize).max(LARGEST_JOB.1);
        let jobs = || {
            if !self.prepare.iter().all(|prepare| prepare()) {
                return;
            }
            for &size in self.sizes.iter().filter(|&&size| size <= largest) {
                for round in 0..rounds {
                    let outcome = self.job(&target, size, round);
                    outcome.unwrap_or_else(|why| panic!("{size} ranks, round {round}: {why}"));
                }
            }
        };
        // What `prepare` does to its thread ends with that thread.
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name(self.name().to_owned());
            let outcome = thread.spawn_scoped(scope, jobs).expect("a thread").join();
            outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        });
    }

    fn name(&self) -> &str {
        self.test.split_once("::").map_or(self.test, |path| path.1)
    }

    fn job(&self, target: &Target, size: usize, round: usize) -> Result<(), String> {
        let mut output = File::from(memfd_create("output", MemfdFlags::CLOEXEC).expect("a file"));
        fcntl_setfl(&output, OFlags::APPEND).expect("a file to append to");
        let mut ranks = Ranks::default();
        for rank in 0..size {
            let (ours, theirs) = UnixStream::pair().expect("a socket pair");
            let child = target
                .command(rank)
                .args([self.name(), "--exact", "--nocapture", "--include-ignored"])
                .envs(target.environment.iter().cloned())
                .env(CHILD, "1")
                .stdin(OwnedFd::from(theirs))
                .stdout(Stdio::null())
                .stderr(output.try_clone().expect("a descriptor"))
                .spawn();
            ranks.children.push(child.expect("a process for a rank"));
            ranks.lines.push(Line(ours));
            let (scale, patience) = (target.scale, target.limit / 2);
            let orders = Orders { rank, size, scale, patience, plan: vec![round] };
            ranks.lines[rank].send(ORDERS, orders.encode().as_bytes()).expect("a rank's socket");
        }
        let outcome = relay(&mut ranks, target, &mut None).and_then(|()| {
            let deadline = Instant::now() + target.limit / 2;
            let mut children = ranks.children.iter_mut().enumerate();
            children.try_for_each(|(rank, child)| await_exit(rank, child, deadline))
        });
        drop(ranks);
        output.rewind().expect("a file");
        let printed = std::io::read_to_string(output).unwrap_or_else(|error| error.to_string());
        match outcome {
            Ok(()) if printed.is_empty() => Ok(()),
            Ok(()) => Err(format!("the ranks printed:\n{printed}")),
            Err(why) => Err(format!("{why}\n{printed}")),
        }
    }
}

fn is_full() -> bool {
    std::env::var_os("TRIALS_FULL").is_some_and(|value| !value.is_empty())
}

fn await_exit(rank: usize, child: &mut Child, deadline: Instant) -> Result<(), String> {
    loop {
        match child.try_wait().expect("a child") {
            Some(status) if status.success() || status.signal() == Some(libc::SIGKILL) => {
                return Ok(());
            }
            Some(status) => return Err(format!("rank {rank} ended with {status}")),
            None if Instant::now() > deadline => return Err(format!("rank {rank} does not exit")),
            None => std::thread::sleep(Duration::from_millis(1)),
        }
    }
}

/// What most files of trials use.
mod prelude {
    pub use std::time::{Duration, Instant};

    pub use photon::{AtomicOp, ErrorKind, Event, Filter, Group, Notify, Reduction};

    pub use super::Launch;
    pub(super) use super::launch::{assert_names, assert_says, wire_up_all, work_out};
    pub(super) use super::process::{self, Process};
    pub use crate::conformance::rank::{Rank, assert_holds, assert_same, pattern};
}
