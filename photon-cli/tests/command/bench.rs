//! `photon bench`. These check its output and its conduct, never its speed.

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{PHOTON, command, finish, has_libfabric, photon, start};

const TESTS: [&str; 6] =
    ["put-latency", "get-latency", "atomic-latency", "put-rate", "put-bandwidth", "get-bandwidth"];

fn assert_complete(json: &str, backend: &str) {
    let report: Value = json.parse().unwrap();
    assert_eq!(report["backend"], backend);
    let rows = report["results"].as_array().unwrap();
    let mut tests: Vec<_> = rows.iter().map(|row| row["test"].as_str().unwrap()).collect();
    tests.dedup();
    assert_eq!(tests, TESTS);
    for (row, field) in
        rows.iter().flat_map(|row| ["median", "p99", "operations"].map(|f| (row, f)))
    {
        assert!(row[field].as_f64().unwrap() > 0.0, "{row}");
    }
}

#[test]
fn the_summary_covers_every_test_and_draws_them() {
    let chart = concat!(env!("CARGO_TARGET_TMPDIR"), "/bench.svg");
    let _ = std::fs::remove_file(chart);
    let mut bench = photon("bench --time 1ms --json --plot");
    let allocation = [("SLURM_JOB_ID", "1"), ("SLURM_NTASKS", "8"), ("SLURM_PROCID", "0")];
    assert_complete(&finish(bench.arg(chart).envs(allocation)).success(), "shm");
    let svg = std::fs::read_to_string(chart).unwrap();
    assert!(svg.starts_with("<svg") && TESTS.iter().all(|test| svg.contains(test)));
}

#[test]
fn it_copes_with_a_short_queue_and_odd_sizes() {
    let mut bench = photon("bench --time 1ms --json --sizes 24,5000");
    assert_complete(&finish(bench.env("PHOTON_QUEUE_DEPTH", "2")).success(), "shm");
}

#[test]
fn it_runs_over_libfabric() {
    if !has_libfabric() {
        return;
    }
    let mut bench = photon("bench --backend fabric --time 1ms --json --sizes 8,256K");
    assert_complete(&finish(&mut bench).success(), "fabric");
}

#[test]
fn under_a_launcher_it_starts_no_ranks_and_prints_once() {
    let mut job = photon("run -n 2");
    job.args([PHOTON, "bench", "put-rate", "--csv", "--time=1ms", "--sizes=1K,8"]);
    let csv = finish(&mut job).success();
    let rows: Vec<Vec<_>> = csv.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!(rows[0], ["test", "backend", "bytes", "unit", "median", "p99", "operations"]);
    let rows: Vec<_> = rows[1..].iter().map(|row| (row[..4].join(" "), row.len())).collect();
    assert_eq!(rows, [("put-rate shm 8 M/s".into(), 7), ("put-rate shm 1024 M/s".into(), 7)]);
    finish(photon("run -n 3").args([PHOTON, "bench"])).fails(1, "bench needs 2 ranks");
}

#[test]
fn a_named_test_gives_a_table_by_size() {
    let table = finish(&mut photon("bench get-latency --time 1ms")).success();
    for part in ["get-latency (ns)", "median", "p99", " 8 B ", " 2 KiB ", " 4 MiB "] {
        assert!(table.contains(part), "{table}");
    }
}

#[test]
fn an_interrupt_ends_it_and_its_ranks() {
    // Each rank logs a line once it has started.
    let script = "PHOTON_LOG=info exec $0 bench atomic-latency --time 10min 2>&1";
    let mut bench = start(command("sh", "-c").args([script, PHOTON]));
    bench.line();
    bench.signal(Signal::INT);
    assert_eq!(bench.finish().code, Some(130));
}

#[test]
fn bad_input_is_refused_before_anything_is_measured() {
    for (words, code, message) in [
        ("bench latency", 2, "put-latency"),
        ("bench --json --csv", 2, "cannot be used with"),
        ("bench --sizes 12", 2, "a multiple of 8"),
        ("bench --sizes 1T", 2, "to 64M"),
        ("bench --time 0", 2, "at least 1ms"),
        ("bench --plot chart.png", 2, "end in .svg"),
        ("bench --plot /no/such/folder.svg", 1, "cannot write the chart to /no/such/folder.svg"),
    ] {
        finish(&mut photon(words)).fails(code, message);
    }
    finish(photon("bench").env("PHOTON_LEDGER_SIZE", "big"))
        .fails(1, "PHOTON_LEDGER_SIZE is \"big\"");
}
