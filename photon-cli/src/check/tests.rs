//! The checks on a simulated network: sound, and with one that corrupts, drops or duplicates.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use clap::ValueEnum;
use photon::{Config, internal};
use photon_core::backend::{Atomics, Capabilities, Immediate};
use photon_testkit::sim::{CAPABLE, Damage, Faults, Network, Tamper};
use serde_json::Value;

use super::Check;
use super::failure::{Cause, Failure};
use super::report::Outcome;
use super::world::{Plan, Start, World};

const RANKS: usize = 3;
/// Only payloads are this long, and no ledger records.
const PAYLOAD: usize = 8 << 10;
const PATIENT: Duration = Duration::from_secs(60);
/// The checks that move payloads.
const BULK: [Check; 4] = [Check::Transfers, Check::Connect, Check::Pairs, Check::Transaction];

/// Runs a check with each rank a thread and a host, and returns rank 0's outcome.
fn run(check: Check, device: Capabilities, faults: Faults, patience: Duration) -> Outcome {
    let meeting = Arc::new((Barrier::new(RANKS), Mutex::new(vec![Vec::new(); RANKS])));
    let networks = Arc::new(Mutex::new(HashMap::new()));
    let rank = |rank: usize| {
        let (meeting, networks, jobs) = (meeting.clone(), networks.clone(), AtomicUsize::new(0));
        let bootstrap = photon_bootstrap::from_functions(rank, RANKS, move |mine, all| {
            let (barrier, blocks) = &*meeting;
            blocks.lock().unwrap()[rank] = mine.to_vec();
            barrier.wait();
            all.copy_from_slice(&blocks.lock().unwrap().concat());
            barrier.wait();
            Ok(())
        });
        let start: Start = Box::new(move |config, bootstrap| {
            let fresh = || Network::new(RANKS, device, faults, 7);
            let job = jobs.fetch_add(1, Relaxed);
            let backend = networks.lock().unwrap().entry(job).or_insert_with(fresh).backend(rank);
            internal::init_over(&config, bootstrap, |_| Ok(backend))
        });
        let plan = Plan { seed: 1, max_size: 32 << 10, time: Duration::ZERO, patience };
        let config = Config::new().timeout(patience);
        check.run(
            &World::join(bootstrap.unwrap(), format!("host{rank}"), plan, config, start).unwrap(),
        )
    };
    std::thread::scope(|scope| {
        let others: Vec<_> = (1..RANKS).map(|other| scope.spawn(move || rank(other))).collect();
        let outcome = rank(0);
        assert!(others.into_iter().all(|other| other.join().unwrap().passed == outcome.passed));
        outcome
    })
}

/// The failure of a check on a network that does `damage` to all that is at least so long.
#[track_caller]
fn caught(check: Check, damage: Damage, min_len: usize, patience: Duration) -> Failure {
    let faults = Faults { tamper: Some(Tamper { damage, min_len, every: 1 }), ..Faults::NONE };
    let outcome = run(check, CAPABLE, faults, patience);
    let mut line = Vec::new();
    outcome.line(&mut line).unwrap();
    let line = String::from_utf8(line).unwrap();
    let failure = outcome.failure.unwrap_or_else(|| panic!("{damage:?} is not noticed: {line}"));
    let place = match failure.ranks {
        Some([from, to]) => format!("rank {from} to rank {to}, "),
        None if check == Check::Collectives => "rank ".to_owned(),
        None => panic!("no ranks are named: {line}"),
    };
    assert!(line.starts_with("FAILED") && line.contains(&place), "{line}");
    if let Some(byte) = failure.first_wrong_byte {
        assert!(line.contains(&format!("first wrong byte {byte}")), "{line}");
    }
    failure
}

#[test]
fn every_check_passes_on_a_sound_device_that_reorders_all_that_it_may() {
    let device = Capabilities {
        immediate: Immediate::Bits32,
        ordered_writes: false,
        ordered_payload: 0,
        fragile_keys: false,
        read_alignment: 4,
        atomics: Atomics::Device,
        ..CAPABLE
    };
    for &check in Check::value_variants() {
        let outcome = run(check, device, Faults::default(), PATIENT);
        assert!(outcome.passed, "{check}: {:?}", outcome.failure);
        if check == Check::Map {
            let summary = &serde_json::to_value(outcome).unwrap()["summary"];
            assert_eq!(summary, "does not apply over a network");
        } else if check == Check::Pairs {
            let pairs = &serde_json::to_value(outcome).unwrap()["figures"]["pairs"];
            let hosts: Vec<Value> = (0..3).map(|pair| pairs[pair]["hosts"].clone()).collect();
            let expected = [["host0", "host1"], ["host0", "host2"], ["host1", "host2"]];
            assert_eq!(Value::from(hosts), serde_json::json!(expected));
        }
    }
}

#[test]
fn a_transport_that_corrupts_is_caught_at_the_very_byte() {
    let failure = caught(Check::Transfers, Damage::Corrupt, PAYLOAD, PATIENT);
    assert_eq!(failure.ranks, Some([0, 1]));
    assert_eq!(failure.operation.as_deref(), Some("write of 8 KiB"));
    assert_eq!(failure.first_wrong_byte, Some(PAYLOAD as isize / 2));
    for check in BULK {
        let failure = caught(check, Damage::Corrupt, PAYLOAD, PATIENT);
        assert!(
            failure.cause == Cause::WrongData && failure.first_wrong_byte > Some(0),
            "{failure}"
        );
    }
    let failure = caught(Check::FanIn, Damage::Corrupt, 256, Duration::from_secs(2));
    assert!(failure.cause == Cause::WrongData && failure.ranks.unwrap()[1] == 0, "{failure}");
}

#[test]
fn corrupt_messages_collectives_parts_and_accumulates_are_caught() {
    // These travel in ledger records. At these lengths the damage is to data, and not to a header.
    for (check, min_len) in [
        (Check::Messages, 60),
        (Check::Collectives, 1000),
        (Check::Strided, 1000),
        (Check::Accumulate, 1000),
        (Check::Datagrams, 1000),
    ] {
        let failure = caught(check, Damage::Corrupt, min_len, Duration::from_secs(5));
        assert!(failure.first_wrong_byte.is_some(), "{check}: {failure}");
    }
}

#[test]
fn typed_atomics_and_streams_of_adds_that_are_applied_twice_are_caught() {
    for check in [Check::Numbers, Check::Streams] {
        let failure = caught(check, Damage::Replay, usize::MAX, PATIENT);
        assert_eq!(failure.cause, Cause::WrongData, "{check}: {failure}");
    }
}

#[test]
fn a_transport_that_drops_payloads_is_caught() {
    for check in BULK {
        let failure = caught(check, Damage::Drop, PAYLOAD, PATIENT);
        assert!(failure.cause == Cause::WrongData, "{failure}");
        assert!(failure.message.contains("is 0xc3, not"), "{failure}");
    }
}

#[test]
fn a_transport_that_drops_everything_is_a_failure_and_no_hang() {
    for &check in Check::value_variants().iter().filter(|&&check| check != Check::Map) {
        let failure = caught(check, Damage::Drop, 0, Duration::from_millis(200));
        assert!(matches!(failure.cause, Cause::Silence | Cause::Error), "{failure}");
    }
}

#[test]
fn a_transport_that_duplicates_is_caught() {
    let failure = caught(Check::Transfers, Damage::Replay, PAYLOAD, PATIENT);
    assert_eq!(failure.operation.as_deref(), Some("write of 8 KiB"));
    assert!(failure.message.contains("written again"), "{failure}");
    let failure = caught(Check::Transaction, Damage::Replay, PAYLOAD, PATIENT);
    assert_eq!(failure.cause, Cause::WrongData, "{failure}");
    let failure = caught(Check::Atomics, Damage::Replay, usize::MAX, PATIENT);
    assert_eq!(failure.operation.as_deref(), Some("fetch-add of 8 B"));
    assert!(failure.message.contains("steps by all ranks"), "{failure}");
}
