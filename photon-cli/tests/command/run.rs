//! `photon run`, with shell scripts for ranks.

use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{PHOTON, command, finish, installed, photon, start};

fn script(options: &str, script: &str) -> Command {
    let mut command = photon(&format!("run {options} sh -c"));
    command.arg(script);
    command
}

fn sorted(output: &str) -> Vec<&str> {
    let mut lines: Vec<_> = output.lines().collect();
    lines.sort();
    lines
}

#[test]
fn ranks_get_their_place_their_arguments_and_the_backend() {
    let mut job =
        script("-n 2 --backend SHM", "echo $PMI_RANK/$PMI_SIZE $PHOTON_BACKEND $0 $1; echo e >&2");
    let outcome = finish(job.args(["--backend", "-n"]));
    assert_eq!(outcome.err, "e\ne\n");
    assert_eq!(sorted(&outcome.success()), ["0/2 shm --backend -n", "1/2 shm --backend -n"]);
}

#[test]
fn only_rank_0_reads_the_input() {
    let pipeline = "echo hello | $0 run -n 3 sh -c 'echo $PMI_RANK$(cat)'";
    let output = finish(command("sh", "-c").args([pipeline, PHOTON])).success();
    assert_eq!(sorted(&output), ["0hello", "1", "2"]);
}

#[test]
fn the_first_failure_ends_the_job_and_gives_its_status() {
    let outcome =
        finish(&mut script("-n 3", "[ $PMI_RANK = 1 ] && exit 7; trap '' TERM; sleep 600"));
    assert_eq!((outcome.code, &*outcome.err), (Some(7), "photon: rank 1 exited with status 7\n"));
    finish(&mut script("-n 2", "[ $PMI_RANK = 1 ] && kill -KILL $$; exec sleep 600"))
        .fails(137, "rank 1 was killed by signal 9 (SIGKILL)");
}

#[test]
fn with_keep_going_the_other_ranks_finish() {
    let outcome =
        finish(&mut script("-n 2 --keep-going", "[ $PMI_RANK = 0 ] && exit 3; sleep 1; echo done"));
    outcome.fails(3, "rank 0 exited with status 3");
    assert_eq!(outcome.out, "done\n");
}

#[test]
fn an_interrupt_reaches_every_rank() {
    let mut job =
        start(&mut script("-n 2", "trap 'echo caught; exit' INT; sleep 600 & echo up; wait"));
    assert_eq!([job.line(), job.line()], ["up", "up"]);
    job.signal(Signal::INT);
    let outcome = job.finish();
    assert_eq!((outcome.code, &*outcome.out), (Some(130), "caught\ncaught\n"));
}

#[test]
fn ctrl_c_on_a_terminal_reaches_each_rank_once() {
    if !installed("script") {
        return;
    }
    let rank = "trap 'echo caught' INT; : > $UP$PMI_RANK; while :; do sleep 0.05; done";
    let typist = r#"rm -f "$UP"?
        (until [ -e "${UP}0" ] && [ -e "${UP}1" ]; do sleep 0.05; done; printf '\003') |
            SHELL=/bin/sh script -qec 'exec "$COMMAND" run -n 2 sh -c "$RANK"' /dev/null"#;
    let up = concat!(env!("CARGO_TARGET_TMPDIR"), "/terminal-up");
    let variables = [("UP", up), ("COMMAND", PHOTON), ("RANK", rank)];
    let outcome = finish(command("sh", "-c").arg(typist).envs(variables));
    assert_eq!(
        (outcome.code, outcome.out.matches("caught").count()),
        (Some(130), 2),
        "{outcome:?}"
    );
}

#[test]
fn killing_the_launcher_or_its_supervisor_leaves_no_descendant() {
    for supervisor in [false, true] {
        let mut job =
            start(&mut script("-n 2", "setsid sleep 600 & (sleep 600 &); echo $PPID; wait"));
        let parent = [job.line(), job.line()][0].parse().unwrap();
        if supervisor {
            kill_process(Pid::from_raw(parent).unwrap(), Signal::KILL).unwrap();
        } else {
            job.signal(Signal::KILL);
        }
        assert_eq!(job.finish().code, supervisor.then_some(137));
    }
}

#[test]
fn a_job_that_succeeds_leaves_no_descendant_either() {
    assert_eq!(finish(&mut script("-n 2", "sleep 600 &")).success(), "");
}

#[test]
fn bound_ranks_take_the_cores_in_turn() {
    let report = "echo $PMI_RANK $(grep Cpus_allowed_list /proc/self/status)";
    let cpus = |options| {
        let output = finish(&mut script(options, report)).success();
        sorted(&output).iter().map(|line| line[2..].to_owned()).collect::<Vec<_>>()
    };
    let (free, bound) = (cpus("-n 2 --bind none"), cpus("-n 2 --bind core"));
    assert_eq!(free[0], free[1]);
    // Either there is one core, or each rank has its own.
    assert!(bound == free || (bound[0] != bound[1] && !bound.contains(&free[0])), "{bound:?}");
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    for (words, code, message) in [
        ("run -n 0 true", 2, "1..=65536"),
        ("run -n -1 true", 2, "1..=65536"),
        ("run -n 1000000 true", 2, "1..=65536"),
        ("run true", 2, "--ranks"),
        ("run -n 2", 2, "PROGRAM"),
        ("run -n 2 --bind socket true", 2, "core, none"),
        ("run -n 2 --backend tcp true", 2, "shm"),
        ("run -n 2 no-such-program", 127, "cannot start no-such-program as rank 0"),
        ("run -n 2 Cargo.toml", 127, "Put ./ before"),
        ("run -n 2 ./Cargo.toml", 126, "Permission denied"),
    ] {
        finish(&mut photon(words)).fails(code, message);
    }
    finish(command("sh", "-c").args(["ulimit -n 64; $0 run -n 100 true", PHOTON]))
        .fails(1, "the limit is 64. Raise it with `ulimit -n");
}

#[test]
fn ranks_keep_a_soft_limit_that_the_launcher_exceeds() {
    let job = "ulimit -Sn 32; $0 run -n 40 sh -c 'ulimit -n' | sort -u";
    assert_eq!(finish(command("sh", "-c").args([job, PHOTON])).success(), "32\n");
}
