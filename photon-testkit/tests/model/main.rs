//! Real engines stepped by one thread: whole jobs against a model, and parsers against any bytes.

mod calls;
mod findings;
mod parsers;
mod recovery;
mod schedules;
mod simulation;
mod world;

use fastrand::Rng;

/// Gives a fuzz target `count` random inputs. It has to accept some, and refuse some.
fn try_random_inputs(target: fn(&[u8]) -> bool, count: u64) {
    let accepts = |&seed: &u64| {
        let mut random = Rng::with_seed(seed);
        let (longest, lowest) = (2 << random.u8(..9), [0, 0x80][random.usize(..2)]);
        let input: Vec<_> = (0..random.usize(..longest)).map(|_| random.u8(lowest..)).collect();
        std::panic::catch_unwind(|| target(&input)).unwrap_or_else(|_| panic!("{input:?} fails"))
    };
    let accepted = (0..count).filter(accepts).count() as u64;
    assert!(0 < accepted && accepted < count, "{accepted} of {count} inputs are accepted");
}

#[test]
fn stray_bytes_in_a_ring_area_harm_only_their_own_link() {
    try_random_inputs(parsers::records, 3000);
}

#[test]
fn any_bytes_are_a_message_of_this_job_or_are_refused() {
    try_random_inputs(parsers::messages, 30_000);
}

#[test]
fn any_bytes_are_a_datagram_of_this_job_or_are_ignored() {
    try_random_inputs(parsers::datagrams, 2000);
}

#[test]
fn the_pmi_client_survives_any_launcher() {
    try_random_inputs(parsers::pmi_client, 5000);
}

#[test]
fn the_pmi_server_survives_any_rank() {
    try_random_inputs(parsers::pmi_server, 2000);
}

#[test]
fn any_text_is_a_setting_or_a_clear_error() {
    try_random_inputs(parsers::settings, 5000);
}
