//! The bootstrap under real launchers. Each rank is this test program, following a plan.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::null_mut;
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};
use photon_core::Result;

use crate::support::{Outcome, PHOTON, command, finish, installed, photon};

pub const MPICH: &str = "libmpich.so.12";
pub const OPEN_MPI: &str = "libmpi.so.40";
const AS_RANK: &str = "--exact bootstrap::rank --ignored --nocapture --test-threads=1 -q";

pub fn hydra(ranks: usize) -> Option<Command> {
    let words = format!("-launcher fork -iface lo -n {ranks}");
    installed("mpiexec.mpich").then(|| command("mpiexec.mpich", &words))
}

pub fn mpirun(ranks: usize) -> Option<Command> {
    let words = format!("--oversubscribe --allow-run-as-root -n {ranks}");
    installed("mpirun.openmpi").then(|| command("mpirun.openmpi", &words))
}

fn own(ranks: usize) -> Option<Command> {
    Some(photon(&format!("run -n {ranks}")))
}

fn follow(launcher: &mut Command, plan: &str, mpi: &str) -> Outcome {
    launcher.arg(std::env::current_exe().unwrap()).args(AS_RANK.split(' '));
    finish(on_loopback(launcher.envs([("PLAN", plan), ("MPI", mpi)])))
}

pub fn on_loopback(launcher: &mut Command) -> &mut Command {
    launcher.env("OMPI_MCA_oob_tcp_if_include", "lo");
    launcher.envs([("OMPI_MCA_btl", "self,vader"), ("OMPI_MCA_pml", "ob1")])
}

#[track_caller]
fn assert_joined(outcome: Outcome, how: &str, times: usize) {
    let output = outcome.success();
    assert_eq!(output.matches(&format!("joined {how}\n")).count(), times, "{output}");
}

#[test]
#[ignore = "the other tests start it as a rank"]
fn rank() {
    let plan = std::env::var("PLAN").unwrap_or_default();
    if let Err(error) = plan.split_whitespace().try_for_each(step) {
        std::io::stderr().write_all(format!("{error:?}\n").as_bytes()).unwrap();
        std::process::exit(9);
    }
}

fn step(step: &str) -> Result<()> {
    let second =
        ["PMI_RANK", "PMIX_RANK"].iter().any(|name| std::env::var(name).is_ok_and(|r| r == "1"));
    let patient = Duration::from_secs(60);
    match step {
        "join" => join(patient, &[|_| 200, |_| 200, |rank| rank % 3 * 20])?,
        "bulk" => join(patient, &[|_| 0, |rank| 399 + rank, |rank| rank * 150_000])?,
        "hurry" => join(Duration::from_secs(1), &[|_| 1])?,
        "stall" if second => std::thread::sleep(patient),
        "leave" if second => std::process::exit(0),
        "stall" | "leave" => {}
        "dawdle" => std::thread::sleep(Duration::from_millis(300) * u32::from(second)),
        "suspend" => suspend(second)?,
        "helpers" => start_helpers()?,
        "wrap" => {
            std::process::exit(again(Command::new("env"), "join").status().unwrap().code().unwrap())
        }
        "exec" => panic!("{}", again(Command::new("env"), "join").exec()),
        "two-jobs" => mix_two_jobs(second)?,
        "refused" => {
            let error = photon_bootstrap::from_launcher(patient).err().unwrap().to_string();
            assert!(error.contains("is no rank") && error.contains("photon run -n 1"), "{error}");
            println!("refused");
        }
        "storm" => start_a_storm_of_signals(),
        // SAFETY: the child only exits, by way of the handlers that are under test.
        "fork" => unsafe {
            match libc::fork() {
                0 => libc::exit(0),
                child => assert_eq!(libc::waitpid(child, null_mut(), 0), child),
            }
        },
        call => call_mpi(call),
    }
    Ok(())
}

/// Loads the library in `MPI`, for good.
pub fn load_mpi() -> ManuallyDrop<Library> {
    let scope = if std::env::var_os("LOCAL").is_some() { RTLD_LOCAL } else { RTLD_GLOBAL };
    // SAFETY: an MPI's initialisers are harmless.
    ManuallyDrop::new(unsafe { Library::open(std::env::var_os("MPI"), RTLD_NOW | scope) }.unwrap())
}

pub fn call_mpi(name: &str) {
    type Call = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;
    // SAFETY: `MPI_Init` takes two pointers, which may be null, and `MPI_Finalize` ignores them.
    let code = unsafe { load_mpi().get::<Call>(name.as_bytes()).unwrap()(null_mut(), null_mut()) };
    assert_eq!(code, 0);
}

/// This program once more, started by `wrapper`, with another plan.
fn again(mut wrapper: Command, plan: &str) -> Command {
    wrapper.arg(std::env::current_exe().unwrap()).args(AS_RANK.split(' ')).env("PLAN", plan);
    wrapper
}

fn run_helper(wrapper: Command, plan: &str) {
    let output = again(wrapper, plan).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("refused\n"), "{output:?}");
}

/// Starts a child, a grandchild, an orphan and a job of two, both during a job and after it.
fn start_helpers() -> Result<()> {
    let shell = |script| {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]);
        shell
    };
    let mut job = Some(photon_bootstrap::from_launcher(Duration::from_secs(60))?);
    if let Ok(link) = std::env::var("PMI_FD") {
        assert!(
            !Command::new("test")
                .args(["-S", &format!("/dev/fd/{link}")])
                .status()
                .unwrap()
                .success()
        );
    }
    for _ in 0..2 {
        run_helper(Command::new("env"), "refused");
        run_helper(shell(r#""$0" "$@"; true"#), "refused");
        run_helper(
            shell(r#"(while [ -e /proc/$$/cwd ]; do sleep 0.01; done; exec "$0" "$@") &"#),
            "refused",
        );
        let mut launcher = Command::new(PHOTON);
        launcher.args(["run", "-n", "2"]);
        assert_joined(finish(&mut again(launcher, "join")), "pmi 2", 2);
        job.take().map(|mut job| job.allgather(b"on")).transpose()?;
    }
    Ok(())
}

/// The second rank stops both for longer than the timeout, while the first waits for it.
fn suspend(second: bool) -> Result<()> {
    let mut job = photon_bootstrap::from_launcher(Duration::from_secs(2))?;
    let ids = job.allgather(std::process::id().to_string().as_bytes())?;
    if second {
        let script = "sleep 0.1; kill -STOP $0 $1; sleep 2.2; kill -CONT $0 $1; sleep 0.1";
        let ids = ids.iter().map(|id| str::from_utf8(id).unwrap());
        assert!(Command::new("sh").args(["-c", script]).args(ids).status().unwrap().success());
    }
    assert_eq!(job.allgather(b"on")?, [b"on"; 2]);
    println!("joined {} {}", job.name(), job.size());
    Ok(())
}

/// The ranks take the exchanges of two jobs in different orders, and then in the same.
fn mix_two_jobs(second: bool) -> Result<()> {
    let start = |name: &[u8]| {
        let mut job = photon_bootstrap::from_launcher(Duration::from_secs(60))?;
        job.allgather(name).map(|_| job)
    };
    let mut jobs = [start(b"one")?, start(b"two")?];
    let error = jobs[usize::from(second)].allgather(b"mixed").unwrap_err().to_string();
    assert!(error.contains("another Photon job"), "{error}");
    for job in &mut jobs {
        assert_eq!(job.allgather(b"on")?, [b"on"; 2]);
        println!("joined {} {}", job.name(), job.size());
    }
    Ok(())
}

/// Interrupts this thread's system calls five times a millisecond.
fn start_a_storm_of_signals() {
    extern "C" fn ignore(_: c_int) {}
    // SAFETY: an all-zero action is valid, and the handler does nothing.
    let target = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = ignore as extern "C" fn(c_int) as usize;
        libc::sigaction(libc::SIGUSR1, &action, null_mut());
        libc::pthread_self()
    };
    std::thread::spawn(move || {
        // SAFETY: with one test thread the target is the main one, which ends with the process.
        while unsafe { libc::pthread_kill(target, libc::SIGUSR1) } == 0 {
            std::thread::sleep(Duration::from_micros(200));
        }
    });
}

/// Gathers once for each of `lengths`, which gives a rank's length, and checks every byte.
fn join(timeout: Duration, lengths: &[fn(usize) -> usize]) -> Result<()> {
    let mut job = photon_bootstrap::from_launcher(timeout)?;
    for (round, len) in lengths.iter().enumerate() {
        let block = |rank| (0..len(rank)).map(|at| (at + rank + round) as u8).collect::<Vec<_>>();
        assert!(job.allgather(&block(job.rank()))?.into_iter().eq((0..job.size()).map(block)));
    }
    println!("joined {} {}", job.name(), job.size());
    Ok(())
}

#[test]
fn every_launcher_serves_a_process_that_joins_again_forks_and_outlives_its_peers() {
    for (launcher, how) in [(own(3), "pmi 3"), (hydra(3), "pmi 3"), (mpirun(3), "pmix 3")] {
        let Some(mut launcher) = launcher else { continue };
        assert_joined(follow(&mut launcher, "join fork bulk join dawdle", ""), how, 9);
    }
}

#[test]
fn signals_interrupt_no_launchers_bootstrap() {
    for (launcher, how) in [(own(2), "pmi 2"), (hydra(2), "pmi 2"), (mpirun(2), "pmix 2")] {
        let Some(mut launcher) = launcher else { continue };
        assert_joined(follow(&mut launcher, "storm dawdle join bulk", ""), how, 4);
    }
}

#[test]
fn without_a_launcher_the_job_has_one_rank() {
    let allocation = "SLURM_JOB_ID=1 SLURM_NTASKS=4 SLURM_PROCID=0";
    assert_joined(follow(&mut command("env", allocation), "join", ""), "none 1", 1);
}

#[test]
fn a_launcher_that_cannot_be_reached_is_explained() {
    for (variables, message) in [
        ("SLURM_STEP_ID=0 SLURM_NTASKS=4 SLURM_PROCID=0", "srun --mpi=pmix"),
        ("SLURM_STEP_ID=0 PALS_APID=1.0 PMI_RANK=0 PMI_SIZE=4", "srun --mpi=pmix"),
        ("FLUX_JOB_ID=f1 FLUX_JOB_SIZE=4 FLUX_TASK_RANK=0", "without `-o pmi=off`"),
        ("PMI_FD=999 PMI_RANK=0 PMI_SIZE=2", "PMI_FD=999 is not an open socket"),
        ("PMI_FD=-1 PMI_RANK=0 PMI_SIZE=2", "PMI_FD=-1 is not an open socket"),
        ("PMI_FD=1 PMI_RANK=0 PMI_SIZE=2", "PMI_FD=1 is not an open socket"),
        ("PMI_FD=1 PMI_RANK=2 PMI_SIZE=2", "no rank 2"),
        ("PMI_FD=1 PMI_RANK=0 PMI_SIZE=many", "PMI_SIZE is \"many\""),
    ] {
        follow(&mut command("env", variables), "join", "").fails(9, message);
    }
}

#[test]
fn photon_run_hides_an_outer_launcher() {
    let mut launcher = own(2).unwrap();
    launcher.envs(
        ["PMI_FD", "PMI_SIZE", "PMIX_RANK", "PMIX_NAMESPACE", "SLURM_STEP_NUM_TASKS"]
            .map(|name| (name, "77")),
    );
    assert_joined(follow(&mut launcher, "join", ""), "pmi 2", 2);
}

#[test]
fn a_script_may_run_one_program_after_another() {
    let mut launcher = own(2).unwrap();
    launcher.args(["sh", "-c", r#""$0" "$@" && "$0" "$@""#]);
    assert_joined(follow(&mut launcher, "join", ""), "pmi 2", 4);
}

#[test]
fn a_job_of_128_ranks_fits_256_descriptors() {
    let mut launcher = command("sh", "-c");
    launcher.args([r#"ulimit -n 256; exec "$0" run -n 128 "$@""#, PHOTON]);
    assert_joined(follow(&mut launcher, "join", ""), "pmi 128", 128);
}

#[test]
fn a_rank_that_never_arrives_is_a_timeout_that_says_so() {
    for (launcher, who) in
        [(own(2), "rank 1"), (hydra(2), "another rank"), (mpirun(2), "another rank")]
    {
        let Some(mut launcher) = launcher else { continue };
        let outcome = follow(&mut launcher, "stall hurry", "");
        let message = format!("rank 0 of 2 timed out after 1s: {who} never arrived");
        assert!(outcome.code != Some(0) && outcome.err.contains(&message), "{outcome:#?}");
    }
}

#[test]
fn a_rank_that_has_exited_is_named_without_a_wait() {
    follow(&mut own(3).unwrap(), "leave join", "").fails(9, "rank 1 has exited");
}

#[test]
fn mpi_works_through_to_its_end_whichever_starts_first() {
    let own_for_mpich = hydra(2).and(own(2));
    let pairs = [
        (hydra(2), MPICH, "pmi 2"),
        (own_for_mpich, MPICH, "pmi 2"),
        (mpirun(2), OPEN_MPI, "pmix 2"),
    ];
    for (launcher, mpi, alone) in pairs {
        let Some(launcher) = launcher else { continue };
        let fresh = || {
            let mut fresh = command(launcher.get_program().to_str().unwrap(), "");
            fresh.args(launcher.get_args());
            fresh
        };
        assert_joined(
            follow(&mut fresh(), "MPI_Init join bulk MPI_Finalize dawdle", mpi),
            "mpi 2",
            4,
        );
        assert_joined(
            follow(&mut fresh(), "join MPI_Init join MPI_Finalize dawdle", mpi),
            alone,
            2,
        );
    }
}

#[test]
fn a_rank_that_stays_away_under_mpi_is_a_timeout_too() {
    let Some(mut launcher) = hydra(2) else { return };
    let outcome = follow(&mut launcher, "MPI_Init stall hurry", MPICH);
    assert!(outcome.err.contains("never arrived"), "{outcome:#?}");
}

#[test]
fn the_other_mpis_launcher_is_explained() {
    let (Some(hydra), Some(mpirun)) = (hydra(2), mpirun(2)) else { return };
    for (mut launcher, mpi) in [(hydra, OPEN_MPI), (mpirun, MPICH)] {
        launcher.env("OMPI_MCA_ess_singleton_isolated", "1");
        let outcome = follow(&mut launcher, "MPI_Init join", mpi);
        assert!(outcome.err.contains("does not match the MPI library"), "{outcome:#?}");
    }
}

#[test]
fn a_ranks_helpers_are_refused_and_the_job_goes_on() {
    for (launcher, how) in [(own(2), "pmi 2"), (hydra(2), "pmi 2"), (mpirun(2), "pmix 2")] {
        let Some(mut launcher) = launcher else { continue };
        assert_joined(follow(&mut launcher, "helpers join", ""), how, 2);
    }
    for (launcher, mpi) in [(hydra(2), MPICH), (mpirun(2), OPEN_MPI)] {
        let Some(mut launcher) = launcher else { continue };
        let plan = "MPI_Init helpers join MPI_Finalize";
        assert_joined(follow(&mut launcher, plan, mpi), "mpi 2", 2);
    }
}

#[test]
fn a_rank_may_hand_its_place_to_another_program() {
    assert_joined(follow(&mut own(2).unwrap(), "join exec", ""), "pmi 2", 4);
    assert_joined(follow(&mut own(2).unwrap(), "wrap", ""), "pmi 2", 2);
}

fn nested(outer: Option<Command>, inner: Option<Command>) -> Option<Command> {
    let (mut outer, inner) = (outer?, inner?);
    outer.arg(inner.get_program()).args(inner.get_args());
    Some(outer)
}

#[test]
fn the_nearest_launcher_wins() {
    type Launcher = fn(usize) -> Option<Command>;
    let all: [(Launcher, &str); 3] = [(own, "pmi 2"), (hydra, "pmi 2"), (mpirun, "pmix 2")];
    for (outer, outers) in all {
        // Open MPI refuses to run inside itself.
        for (inner, how) in all.into_iter().filter(|&(_, how)| [how, outers] != ["pmix 2"; 2]) {
            let Some(mut launcher) = nested(outer(1), inner(2)) else { continue };
            launcher.args(["sh", "-c", r#""$0" "$@"; exit"#]);
            assert_joined(follow(&mut launcher, "join", ""), how, 2);
        }
    }
}

#[test]
fn an_outer_launcher_does_not_stand_in_for_what_the_nearest_lacks() {
    let Some(mut launcher) = nested(mpirun(1), hydra(2)) else { return };
    let outcome = follow(launcher.arg("-pmi-port"), "join", "");
    assert!(outcome.err.contains("leave out -pmi-port"), "{outcome:#?}");

    // The outer job's size says nothing about an MPI of one rank.
    let outer = command("env", "PMI_FD=99 PMI_RANK=1 PMI_SIZE=2");
    let Some(mut launcher) = nested(Some(outer), mpirun(1)) else { return };
    assert_joined(follow(&mut launcher, "MPI_Init join MPI_Finalize", OPEN_MPI), "mpi 1", 1);
}

#[test]
fn an_mpi_that_was_loaded_locally_is_found() {
    for (launcher, option, mpi) in [(hydra(2), "-pmi-port", MPICH), (mpirun(2), "-q", OPEN_MPI)] {
        let Some(mut launcher) = launcher else { continue };
        launcher.arg(option).env("LOCAL", "1");
        assert_joined(follow(&mut launcher, "MPI_Init join MPI_Finalize", mpi), "mpi 2", 2);
    }
}

#[test]
fn a_suspension_does_not_count_against_an_exchange() {
    let plain = [(own(2), "pmi 2"), (hydra(2), "pmi 2"), (mpirun(2), "pmix 2")];
    let with_mpi = (hydra(2), "MPI_Init join suspend MPI_Finalize", "mpi 2");
    std::thread::scope(|scope| {
        let plain = plain.into_iter().map(|(launcher, how)| (launcher, "join suspend", how));
        for (launcher, plan, how) in plain.chain([with_mpi]) {
            let Some(mut launcher) = launcher else { continue };
            scope.spawn(move || assert_joined(follow(&mut launcher, plan, MPICH), how, 4));
        }
    });
}

#[test]
fn jobs_that_share_a_launcher_never_get_each_others_bytes() {
    for (launcher, how) in [(own(2), "pmi 2"), (hydra(2), "pmi 2"), (mpirun(2), "pmix 2")] {
        let Some(mut launcher) = launcher else { continue };
        assert_joined(follow(&mut launcher, "two-jobs", ""), how, 4);
    }
}
