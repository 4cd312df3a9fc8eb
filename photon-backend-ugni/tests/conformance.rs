//! The conformance suite and the trials, between processes that load the stand-in.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use photon_testkit::conformance::Target;

fn standin() -> Target {
    static JOBS: AtomicU32 = AtomicU32::new(0);
    let cookie = std::process::id() << 8 | JOBS.fetch_add(1, Relaxed);
    Target::processes("ugni")
        .env("PHOTON_UGNI_LIBRARY", ugni_standin::path().display())
        .env("PMI_GNI_COOKIE", format!("{cookie}:1"))
        .env("PMI_GNI_PTAG", format!("{}:2", ugni_standin::PTAG))
        .scale(0.1)
}

photon_testkit::conformance!(ugni, standin());

// Those about descriptors and sockets are left out: uGNI has none, and they would try the stand-in's.
photon_testkit::trials!(@module trials, standin().scale(0.01);
    starting::a_rank_that_starts_2_s_late_is_reached[2];
    starting::first_contact_with_a_rank_that_has_ended_names_it[4];
    starting::another_version_fails_init_on_every_rank[2];
    starting::settings_that_disagree_fail_init_on_every_rank[3];
    deaths::a_death_mid_stream_ends_each_operation_once[3] x 2;
    deaths::a_death_mid_collective_fails_it_on_all_survivors[3] x 2;
    deaths::a_death_behind_a_full_ledger_wakes_those_that_wait[3];
    deaths::a_death_is_seen_though_a_forked_child_lives_on[3];
    deaths::a_death_at_any_moment_hangs_nobody[3] x 100;
    leaving::finalizing_with_traffic_in_flight_loses_and_leaks_nothing[3];
    leaving::an_exit_without_finalize_is_a_death_after_its_ids[2] x 2;
    leaving::finalize_waits_for_no_rank_beyond_the_timeout[3];
    pressure::ranks_that_fill_each_others_ledgers_do_not_deadlock[2] x 2;
    pressure::eight_ranks_on_two_cpus_keep_moving[8];
    pressure::a_queue_of_8_carries_a_million_puts_once_each[2];
    pressure::no_wake_up_is_lost_and_an_idle_rank_sleeps[2];
    limits::absurd_requests_are_refused_and_the_library_works_on[2];
    limits::each_limit_can_be_reached_and_not_passed[2];
    guest::signals_files_and_listeners_are_as_a_guest_leaves_them[2];
    guest::calls_survive_a_storm_of_signals[2];
    guest::a_forked_child_uses_the_memory_and_exits_without_harm[2] x 2;
    guest::no_call_needs_16_kib_of_stack[3] x 2;
    guest::nothing_is_freed_under_an_open_operation[2];
);
