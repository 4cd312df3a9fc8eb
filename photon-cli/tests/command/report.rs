//! `photon check --report`.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Outcome, PHOTON, command, finish, installed, photon};

const BRIEFLY: [&str; 4] = ["check", "streams", "--max-size=64", "--time=10ms"];

fn read(file: &Path) -> Value {
    std::fs::read_to_string(file).unwrap().parse().unwrap()
}

/// Adds the check's arguments to `job`, and runs it.
fn reported(job: &mut Command) -> (Outcome, Value) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "older ".repeat(100_000)).unwrap();
    let outcome = finish(job.args(BRIEFLY).arg("--report").arg(file.path()));
    (outcome, read(file.path()))
}

fn launched(words: &str) -> Command {
    let mut launcher = photon(words);
    launcher.arg(PHOTON);
    launcher
}

#[test]
fn it_has_versions_cards_choices_results_and_figures_and_no_secret() {
    let secrets = ["AWS_SECRET_ACCESS_KEY", "FI_OPX_UUID", "PHOTON_PASSWORD", "SLURM_JWT"];
    let mut job = photon("--backend fabric");
    job.envs(secrets.map(|name| (name, "hush-hush"))).env("PHOTON_TIMEOUT", "60s");
    if !crate::support::has_libfabric() {
        return;
    }
    let (outcome, report) = reported(job.env("FI_PROVIDER", "^shm"));
    assert!(outcome.success().contains("ok     streams"));
    assert!(!report.to_string().contains("hush"), "{report:#}");
    assert_eq!(
        [&report["passed"], &report["unfinished"], &report["error"]],
        [&json!(true), &Value::Null, &Value::Null]
    );
    assert_eq!(
        report["launcher"]["version"],
        format!("photon {}", report["version"].as_str().unwrap())
    );

    let [host] = &report["hosts"].as_array().unwrap()[..] else { panic!("{report:#}") };
    assert_eq!(host["kernel"], *rustix::system::uname().release().to_string_lossy());
    assert!(host["libraries"].to_string().contains("libfabric.so.1."), "{host:#}");
    assert_eq!(host["variables"]["FI_PROVIDER"], "^shm");
    assert_eq!(host["variables"].get("FI_OPX_UUID"), Some(&Value::Null));
    assert_eq!(host["info"]["settings"]["PHOTON_TIMEOUT"], "60s");
    assert!(host["info"]["cards"].is_array());
    assert_eq!(report["choices"][3]["attributes"]["interface"], "lo (127.0.0.1)");
    assert_eq!(report["results"]["checks"][0]["check"], "streams");

    let [pair, all] = &report["benchmarks"].as_array().unwrap()[..] else { panic!("{report:#}") };
    assert_eq!(
        [&pair["between"], &pair["backend"], &all["ranks"]],
        [&json!([0, 1]), &json!("fabric"), &json!(4)]
    );
    assert_eq!(
        [&pair["results"][0]["test"], &all["results"][0]["test"]],
        ["put-latency", "barrier"]
    );
    let mut rows = [pair, all].into_iter().flat_map(|it| it["results"].as_array().unwrap());
    assert!(
        rows.all(|row| row["median"].as_f64() > Some(0.0) && row["bytes"].as_u64() <= Some(64))
    );
}

#[test]
fn it_names_other_launchers_with_their_versions() {
    let open_mpi = "--oversubscribe --allow-run-as-root --mca oob_tcp_if_include lo -n 2";
    for (program, words, name, protocol) in [
        ("mpiexec.mpich", "-launcher fork -iface lo -n 3", "Hydra", "pmi"),
        ("mpirun.openmpi", open_mpi, "Open MPI", "pmix"),
    ] {
        if installed(program) {
            let (outcome, report) = reported(command(program, words).arg(PHOTON));
            outcome.success();
            let launcher = &report["launcher"];
            assert_eq!([&launcher["name"], &launcher["protocol"]], [name, protocol]);
            let printed = finish(&mut command(program, "--version")).success();
            let number = launcher["version"].as_str().unwrap().rsplit(' ').next().unwrap();
            assert!(number.contains('.') && printed.contains(number), "{launcher}");
            assert_eq!(report["benchmarks"][0]["results"][0]["test"], "put-latency");
        }
    }
}

#[test]
fn it_is_written_when_the_job_does_not_start() {
    let mut one_wrong = photon("run -n 2 sh -c");
    one_wrong.args([r#"[ $PMI_RANK = 0 ] || export PHOTON_MAX_ID=long; exec "$0" "$@""#, PHOTON]);
    for (mut job, variable, value) in [
        (photon("--backend ugni"), "PHOTON_UGNI_LIBRARY", "/no/\"such\".so"),
        (photon(""), "PHOTON_TIMEOUT", "soon"),
        (one_wrong, "UNREAD", "long"),
        (photon(""), "PMI_FD", "none"),
    ] {
        job.envs(
            [("PMI_RANK", "0"), ("PMI_SIZE", "1")].into_iter().filter(|_| variable == "PMI_FD"),
        );
        let (outcome, report) = reported(job.env(variable, value));
        outcome.fails(1, value);
        assert!(report["error"].as_str().unwrap().contains(value), "{report:#}");
        assert_eq!([&report["passed"], &report["unfinished"]], [&json!(false), &Value::Null]);
        assert_eq!(report["hosts"][0]["info"]["backends"][0]["name"], "shm");
    }
}

#[test]
fn it_keeps_what_was_known_when_a_rank_dies() {
    for (victim, left) in [(0, "unfinished"), (1, "error")] {
        let file = tempfile::NamedTempFile::new().unwrap();
        let script = r#"[ $PMI_RANK != $2 ] || { until grep -qs '"unfinished": "atomics"' "$1"; do
                kill -0 $$ || exit; sleep 0.02; done; kill -KILL $$; } &
            exec "$0" check transfers atomics --max-size 8 --time 60s --report "$1""#;
        let mut job = photon("run -n 2 --keep-going sh -c");
        job.args([script, PHOTON]).arg(file.path()).arg(victim.to_string());
        finish(&mut job).fails(137, &format!("rank {victim} was killed"));
        let report = read(file.path());
        let checks = &report["results"]["checks"];
        assert!(report["passed"] == false && report[left].is_string(), "{report:#}");
        assert!(checks[0]["passed"] == true && report["choices"][1]["backend"] == "shm");
        assert_eq!(checks[1]["passed"].as_bool(), (victim == 1).then_some(false));
    }
}

#[test]
fn a_file_that_cannot_be_written_is_one_error_before_any_check() {
    for (mut job, path, why) in [
        (photon(""), "/no/such/folder/report.json", "No such file"),
        (launched("run -n 3"), "/", "Is a directory"),
    ] {
        let outcome = finish(job.args(BRIEFLY).args(["--report", path]));
        outcome.fails(1, &format!("cannot write the report to {path}: {why}"));
        assert!(outcome.out.is_empty() && outcome.err.matches(why).count() == 1, "{outcome:#?}");
    }
    let full = finish(photon("").args(BRIEFLY).args(["-n2", "--report", "/dev/full"]));
    full.fails(1, "cannot write the report to /dev/full: No space left");
}
