//! Saying why a job is stuck: `photon status`, the warning, and the time limit of `photon run`.

use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use photon::{Config, Filter, Group, Notify, Photon};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{Running, as_ranks, command, finish, is_rank, photon, start};

/// Rank 0 waits in a barrier that nobody else enters. Rank 1 probes, with a backlog for rank 2, which computes.
fn hang() -> ! {
    let photon = Photon::init(Config::from_env().unwrap()).unwrap();
    let endpoint = photon.endpoint(0).unwrap().into_shared(5000);
    match photon.rank() {
        0 => panic!("the barrier has ended: {:?}", endpoint.barrier(&Group::ALL)),
        1 => {
            (0..3000).for_each(|id| endpoint.notify(2, Notify::remote(id)).unwrap());
            loop {
                assert!(matches!(endpoint.probe(Filter::LOCAL), Ok(None)));
            }
        }
        _ => loop {
            std::thread::park();
        },
    }
}

/// The ranks of a job that runs [`hang`], once they all do.
fn stuck(job: &Running) -> Value {
    let began = Instant::now();
    loop {
        let outcome = finish(&mut photon(&format!("status --json {}", job.id())));
        let ranks: Value = outcome.out.parse().unwrap();
        let has = |rank: usize, key: &str, value: Value| {
            ranks[rank]["open"]
                .as_array()
                .is_some_and(|all| all.iter().any(|open| open[key] == value))
        };
        if ranks[0]["blocked"][0]["call"] == "barrier"
            && ranks[1]["open"][0]["count"]
                .as_u64()
                .is_some_and(|count| (1976..1980).contains(&count))
            && ranks[1]["probing"] == json!([0])
            && has(2, "peer", json!(1))
        {
            return ranks;
        }
        assert!(began.elapsed() < Duration::from_secs(60), "{outcome:#?}");
    }
}

#[test]
fn a_live_rank_says_what_it_waits_for() {
    if is_rank() {
        hang();
    }
    let job = start(&mut as_ranks("-n 3"));
    let ranks = stuck(&job);
    let [first, second, third] = [0, 1, 2].map(|rank| &ranks[rank]["pid"]);
    assert_eq!(
        (&ranks[0]["rank"], &ranks[0]["size"], &ranks[0]["backend"]),
        (&json!(0), &json!(3), &json!("shm"))
    );
    assert_eq!(
        (&ranks[0]["open"][0]["what"], &ranks[0]["open"][0]["peer"]),
        (&json!("barrier"), &json!(1))
    );
    let text = finish(&mut photon(&format!("status {first} {second} {third}"))).success();
    for words in [
        &format!("process {first}: rank 0 of 3, on shm\n  blocked for "),
        " s in barrier, on endpoint 0\n  endpoint 0: barrier with rank 1: waits for the peer to enter it",
        " x post in the backlog with rank 2: waits for room in the peer's ledger",
        "rank 2 of 3, on shm\n  neither blocked in Photon nor probing\n  endpoint 0: unread ledger with rank 1",
    ] {
        assert!(text.contains(words), "{words:?} is not in\n{text}");
    }

    let stopped = Pid::from_raw(third.as_i64().unwrap() as i32).unwrap();
    kill_process(stopped, Signal::STOP).unwrap();
    while !std::fs::read_to_string(format!("/proc/{third}/status")).unwrap().contains("State:\tT") {
    }
    finish(&mut photon(&format!("status {third}"))).fails(1, "is stopped");
    kill_process(stopped, Signal::CONT).unwrap();

    if rustix::process::geteuid().is_root() {
        // The other user may not be able to reach the command's folder.
        let program = std::fs::File::open(crate::support::PHOTON).unwrap();
        let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&program));
        let outcome = finish(command(&path, &format!("status {first}")).uid(65_101));
        outcome.fails(1, "is another user's");
        assert_eq!(outcome.out, "");
    } else {
        photon_testkit::missing("root, to ask as another user");
    }
}

#[test]
fn a_process_that_is_no_rank_is_an_error() {
    finish(&mut photon("status 2147483647")).fails(1, "there is no process 2147483647");
    let sleeper = start(&mut command("sleep", "600"));
    let outcome = finish(&mut photon(&format!("status --json {}", sleeper.id())));
    outcome.fails(1, "is no rank");
    assert_eq!(outcome.out, "[]\n");
    assert_eq!(finish(&mut photon("status 0")).code, Some(2));
}

#[test]
fn a_job_that_meets_its_time_limit_says_why_and_has_warned_once() {
    if is_rank() {
        hang();
    }
    let outcome = finish(
        as_ranks("-n 3 --time-limit 8s").env("PHOTON_LOG", "warn").env("PHOTON_TIMEOUT", "3s"),
    );
    outcome.fails(124, "photon: the job has met its time limit of 8s\n");
    let (warnings, report) = outcome.err.split_once("the job has met").unwrap();
    assert_eq!(
        warnings
            .matches("a call has waited for longer than PHOTON_TIMEOUT (3s): rank 0 of 3")
            .count(),
        1,
        "{warnings}"
    );
    for text in [warnings, report] {
        assert!(text.contains("barrier with rank 1: waits for"), "{text}");
    }
    assert!(report.contains("rank 1 of 3") && report.contains("rank 2 of 3"), "{report}");
}

#[test]
fn a_time_limit_ends_any_program_and_leaves_a_quick_one_alone() {
    finish(&mut photon("run -n 2 --timeout 100MS sleep 600")).fails(124, "rank 1: process ");
    assert_eq!(finish(&mut photon("run -n 1 --time-limit 1h echo done")).success(), "done\n");
    finish(&mut photon("run -n 1 --time-limit soon true")).fails(2, "such as 90s");
}
