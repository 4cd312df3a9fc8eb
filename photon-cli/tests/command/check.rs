//! `photon check` on real processes. Its unit tests show that it catches a faulty transport.

use serde_json::{Value, json};

use crate::support::{PHOTON, command, finish, has_libfabric, installed, photon};

const CHECKS: [&str; 14] = [
    "transfers",
    "atomics",
    "connect",
    "fan-in",
    "pairs",
    "transaction",
    "messages",
    "collectives",
    "strided",
    "streams",
    "numbers",
    "accumulate",
    "map",
    "datagrams",
];
const BRIEFLY: [&str; 2] = ["--max-size=20K", "--time=20ms"];

fn passed(json: &str) -> Value {
    let report: Value = json.parse().unwrap();
    let checks = report["checks"].as_array().unwrap();
    assert_eq!(Vec::from_iter(checks.iter().map(|check| &check["check"])), CHECKS);
    assert!(report["passed"] == true && checks.iter().all(|check| check["passed"] == true));
    report
}

#[test]
fn with_no_argument_it_starts_its_own_ranks_and_prints_a_line_for_each_check() {
    let allocation = [("SLURM_JOB_ID", "1"), ("SLURM_NTASKS", "8"), ("SLURM_PROCID", "0")];
    let text = finish(photon("check").envs(allocation)).success();
    assert!(text.lines().next().unwrap().contains("4 ranks on 1 host, backend shm, seed "));
    let verdicts = text.lines().filter_map(|line| line.strip_prefix("ok"));
    assert!(verdicts.map(|line| line.split_whitespace().next().unwrap()).eq(CHECKS), "{text}");
}

#[test]
fn it_passes_on_libfabric() {
    if has_libfabric() {
        let mut check = photon("check --backend fabric -n 2 --json");
        let report = passed(&finish(check.args(BRIEFLY)).success());
        assert_eq!(report["backend"], "fabric");
        assert_eq!(report["checks"][12]["summary"], "does not apply over a network");
    }
}

#[test]
fn it_counts_what_it_has_checked_even_at_the_least_size() {
    let mut check = photon("check messages collectives strided streams numbers accumulate map");
    let json = finish(check.args(["-n5", "--max-size=8", "--json"])).success();
    let report: Value = json.parse().unwrap();
    for check in report["checks"].as_array().unwrap() {
        let figures = check["figures"].as_object().unwrap();
        assert!(figures.values().all(|figure| figure.as_u64() > Some(0)), "{check}");
    }
    assert_eq!(report["checks"][6]["summary"], "loads and stores of 8 B in 10 mappings");
}

#[test]
fn it_passes_under_mpiexec_with_an_odd_rank_and_the_tightest_limits() {
    if !installed("mpiexec.mpich") {
        return;
    }
    let mut job = command("mpiexec.mpich", "-launcher fork -iface lo -n 3");
    job.args([PHOTON, "check", "--json", "--seed=18446744073709551615"]).args(BRIEFLY);
    job.envs([("PHOTON_QUEUE_DEPTH", "1"), ("PHOTON_LEDGER_SIZE", "8K")]);
    let report = passed(&finish(job.env("PHOTON_MAX_MESSAGE", "100")).success());
    assert_eq!([&report["ranks"], &report["seed"]], [&json!(3), &json!(u64::MAX)]);
    let figures = |check: usize| &report["checks"][check]["figures"];
    assert!(figures(0)["sleeps"].as_u64() > Some(0), "{report}");
    assert_eq!(figures(2)["phase_seconds"].as_object().unwrap().len(), 5);
    assert_eq!(figures(4)["pairs"].as_array().unwrap().len(), 3);
}

#[test]
fn a_rank_that_dies_fails_the_check_and_is_named() {
    // Rank 0's first line shows that the job has started.
    let script = r#"if [ $PMI_RANK = 1 ]; then echo $$ >"$1"; exec $0 check atomics --time 20s; fi
        $0 check atomics --time 20s | { read -r line; kill -KILL $(cat "$1"); cat; }"#;
    let pid = concat!(env!("CARGO_TARGET_TMPDIR"), "/check-pid");
    let outcome = finish(photon("run -n 2 --keep-going sh -c").args([script, PHOTON, pid]));
    outcome.fails(137, "rank 1 was killed");
    assert!(
        outcome.out.starts_with("FAILED atomics") && outcome.out.contains("rank 1"),
        "{outcome:#?}"
    );
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    for (words, code, message) in [
        ("check everything", 2, "fan-in"),
        ("check -n 1", 2, "2..=65536"),
        ("check --seed x", 2, "--seed"),
        ("check --max-size 2G", 2, "from 8 to 1G"),
    ] {
        finish(&mut photon(words)).fails(code, message);
    }
    finish(photon("run -n 1").args([PHOTON, "check"])).fails(1, "at least 2 ranks");
    finish(photon("run -n 2").args([PHOTON, "check", "-n3"])).fails(1, "the launcher started 2");

    let outcome = finish(photon("check --backend ugni").env("PHOTON_UGNI_LIBRARY", "/no/such.so"));
    outcome.fails(1, "/no/such.so");
    assert_eq!(outcome.err.lines().count(), 1, "{outcome:#?}");
}

#[test]
fn the_help_of_every_command_shows_the_backend() {
    for name in ["run", "info", "bench", "check"] {
        assert!(finish(photon(name).arg("--help")).success().contains("--backend <BACKEND>"));
    }
}

#[test]
fn a_job_that_does_not_start_is_still_one_json_object() {
    let own_ranks = |name| photon(&format!("{name} --json"));
    let launched = |name| {
        let mut launcher = photon("run -n 2");
        launcher.args([PHOTON, name, "--json"]);
        launcher
    };
    for (name, list) in [("check", "checks"), ("bench", "results")] {
        for (mut job, variable, value) in [
            (own_ranks(name), "PHOTON_UGNI_LIBRARY", "/no/\"such\".so"),
            (own_ranks(name), "PHOTON_TIMEOUT", "soon"),
            (launched(name), "PHOTON_TIMEOUT", "soon"),
            (own_ranks(name), "PMI_FD", "none"),
        ] {
            job.envs([("PHOTON_BACKEND", "ugni"), ("PMI_RANK", "0"), ("PMI_SIZE", "1")]);
            let outcome = finish(job.env(variable, value));
            outcome.fails(1, value);
            let report: serde_json::Value = outcome.out.parse().unwrap();
            assert!(report["error"].as_str().unwrap().contains(value), "{report}");
            assert_eq!(report[list], serde_json::json!([]));
            assert_eq!(report["passed"].as_bool(), (name == "check").then_some(false));
        }
    }
}

#[test]
fn a_failed_init_is_in_the_log() {
    for (variable, value) in
        [("PHOTON_TIMEOUT", "soon"), ("PMI_SIZE", "many"), ("PHOTON_BACKEND", "ugni")]
    {
        let mut launcher =
            photon(&format!("run -n 1 env PHOTON_UGNI_LIBRARY=/ugni {variable}={value}"));
        let outcome = finish(launcher.args([PHOTON, "bench"]).env("PHOTON_LOG", "error"));
        let logged: Vec<_> =
            outcome.err.lines().filter(|line| line.contains("init failed: ")).collect();
        assert!(matches!(logged[..], [line] if line.contains(value)), "{outcome:#?}");
    }
}

#[test]
fn a_suspended_check_passes() {
    // Both ranks are stopped, and the second for a moment longer.
    let script = r#"$0 check transaction --time 500ms & rank=$!
        sleep 0.3; kill -STOP $rank; sleep 2.$((7 + PMI_RANK)); kill -CONT $rank; wait $rank"#;
    let mut launcher = photon("run -n 2 sh -c");
    finish(launcher.args([script, PHOTON]).env("PHOTON_TIMEOUT", "2s")).success();
}
