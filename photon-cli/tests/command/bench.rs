//! `photon bench`. These check its output and its conduct, never its speed.

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{PHOTON, command, finish, has_libfabric, photon, start};

const TESTS: [&str; 22] = [
    "put-latency",
    "get-latency",
    "atomic-latency",
    "put-rate",
    "put-bandwidth",
    "get-bandwidth",
    "message-latency",
    "message-bandwidth",
    "strided-put",
    "strided-get",
    "put-stream",
    "atomic-stream",
    "accumulate",
    "datagram-latency",
    "datagram-rate",
    "barrier",
    "allreduce",
    "broadcast",
    "allgather",
    "alltoall",
    "agree",
    "shrink",
];
const COLLECTIVES: &[&str] = TESTS.split_at(15).1;

fn assert_complete(json: &str, backend: &str) -> Value {
    assert_has(json, backend, &TESTS)
}

fn assert_has(json: &str, backend: &str, expected: &[&str]) -> Value {
    let report: Value = json.parse().unwrap();
    assert_eq!(report["backend"], backend);
    let rows = report["results"].as_array().unwrap();
    let mut tests: Vec<_> = rows.iter().map(|row| row["test"].as_str().unwrap()).collect();
    tests.dedup();
    assert_eq!(tests, expected);
    for (row, field) in
        rows.iter().flat_map(|row| ["median", "p99", "operations"].map(|f| (row, f)))
    {
        assert!(row[field].as_f64().unwrap() > 0.0, "{row}");
    }
    report
}

#[test]
fn the_summary_covers_every_test_and_draws_them() {
    let chart = concat!(env!("CARGO_TARGET_TMPDIR"), "/bench.svg");
    let _ = std::fs::remove_file(chart);
    let mut bench = photon("bench --time 1ms --json --plot");
    let allocation = [("SLURM_JOB_ID", "1"), ("SLURM_NTASKS", "8"), ("SLURM_PROCID", "0")];
    let report = assert_complete(&finish(bench.arg(chart).envs(allocation)).success(), "shm");
    assert!(report["ranks"] == 2 && report["memory"] == "alloc" && report["touch"] == "all");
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
    for options in ["--sizes=8,256K", "--sizes=24,100K --memory=registered --posted --part=4K"] {
        let mut bench = photon(&format!("bench --backend fabric --time 1ms --json {options}"));
        assert_complete(&finish(&mut bench).success(), "fabric");
    }
}

#[test]
fn it_takes_registered_memory_posted_receives_and_longer_parts() {
    for touch in ["all", "ends"] {
        let mut bench = photon("bench --time 1ms --json --sizes 8,5000,256K --memory registered");
        bench.args(["--posted", "--connected", "--part=1K", "--touch", touch]);
        let report = assert_complete(&finish(&mut bench).success(), "shm");
        assert!(report["memory"] == "registered" && report["touch"] == touch, "{report}");
    }
}

#[test]
fn collectives_run_over_all_ranks_of_a_larger_job() {
    let json = finish(&mut photon("bench -n 3 --time 1ms --json --sizes 8,100K")).success();
    assert_eq!(assert_has(&json, "shm", COLLECTIVES)["ranks"], 3);

    let mut job = photon("run -n 5");
    job.args([PHOTON, "bench", "barrier", "alltoall", "--time=1ms", "--sizes=24"]);
    let table = finish(&mut job).success();
    for part in ["5 ranks on shm", "barrier (ns)", " 0 B ", "alltoall (ns)", " 24 B "] {
        assert!(table.contains(part), "{table}");
    }
}

#[test]
fn messages_over_the_limit_are_left_out_unless_they_were_asked_for() {
    let bench = |words| finish(photon(words).env("PHOTON_MAX_MESSAGE", "100"));
    let outcome = bench("bench message-latency --time 1ms --csv");
    assert!(outcome.err.contains("no message over 100 B"), "{outcome:#?}");
    let csv = outcome.success();
    let sizes = csv.lines().map(|line| line.split(',').nth(2).unwrap());
    assert!(sizes.eq(["bytes", "8", "16", "32", "64"]), "{csv}");
    bench("bench message-latency --sizes 8,1K").fails(1, "PHOTON_MAX_MESSAGE");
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
        ("bench --part 4", 2, "a multiple of 8"),
        ("bench --memory stack", 2, "registered"),
        ("bench -n 1", 2, "2..=65536"),
        ("bench -n 3 barrier put-rate", 1, "bench needs 2 ranks"),
        ("bench datagram-rate --sizes 8K", 1, "no datagram over"),
        ("bench --time 0", 2, "at least 1ms"),
        ("bench --plot chart.png", 2, "end in .svg"),
        ("bench --plot /no/such/folder.svg", 1, "cannot write the chart to /no/such/folder.svg"),
    ] {
        finish(&mut photon(words)).fails(code, message);
    }
    finish(photon("bench").env("PHOTON_LEDGER_SIZE", "big"))
        .fails(1, "PHOTON_LEDGER_SIZE is \"big\"");
}
