//! What is left of a job that is killed at a random moment.

use std::process::Command;
use std::time::Duration;

use photon::{Config, Group, Notify, Photon};
use photon_testkit::scratch::Scratch;
use rustix::process::{Pid, PidfdFlags, Signal, getppid, pidfd_open, pidfd_send_signal};

use crate::support::{finish, photon, start};

const AS_RANK: &str = "--exact leftovers::rank --ignored --nocapture --test-threads=1 -q";

fn job(endless: bool) -> Command {
    let mut command = photon("run -n 3");
    command.arg(std::env::current_exe().unwrap()).args(AS_RANK.split(' '));
    command.env("ENDLESS", endless.to_string());
    command
}

/// In an endless job it outlives every error, so that only the launcher can end it.
#[test]
#[ignore = "the other test starts it as a rank"]
fn rank() {
    let Ok(endless) = std::env::var("ENDLESS").map(|endless| endless == "true") else { return };
    println!("\nprocesses {} {}", std::process::id(), getppid().unwrap());
    let outcome = talk(endless);
    if endless {
        loop {
            std::thread::park();
        }
    }
    outcome.unwrap();
}

fn talk(endless: bool) -> photon::Result<()> {
    let photon = Photon::init(Config::from_env()?)?;
    let (mut endpoint, inbox) = (photon.endpoint(0)?, photon.alloc(1 << 16)?);
    let (all, next) = (photon.exchange(&inbox)?, (photon.rank() + 1) % photon.size());
    for _ in 0..if endless { u64::MAX } else { 3 } {
        endpoint.put_with_completion(next, &inbox, all[next].at(0), Notify::remote(0))?;
        endpoint.wait(None)?;
        endpoint.barrier(&Group::ALL)?;
    }
    photon.finalize()
}

#[test]
fn a_job_killed_at_any_moment_leaves_no_file_and_no_process() {
    let trial = || {
        let Some(scratch) = Scratch::private() else { return };
        for round in 0..100 {
            let mut job = start(&mut job(true));
            // From 30 µs to 30 ms, which covers the start of the ranks, init and traffic.
            let delay = Duration::from_micros(30 << (round * 7 % 11));
            let (launcher, others) =
                [(true, 0..0), (false, 0..1), (false, 1..2), (true, 0..2)][round % 4].clone();
            let mut victims = Vec::new();
            while victims.len() < others.len() {
                let line = job.line();
                let ids =
                    line.strip_prefix("processes ").into_iter().flat_map(str::split_whitespace);
                let open = |id: &str| {
                    pidfd_open(Pid::from_raw(id.parse().unwrap()).unwrap(), PidfdFlags::empty())
                };
                victims.extend(ids.skip(others.start).take(others.len()).map(open));
            }
            std::thread::sleep(delay);
            if launcher {
                job.signal(Signal::KILL);
            }
            for victim in victims {
                // The launcher's end may have ended it already.
                let _ = pidfd_send_signal(victim.unwrap(), Signal::KILL);
            }
            assert_ne!(job.finish().code, Some(0));
            assert!(scratch.files().is_empty(), "round {round} left {:?}", scratch.files());
        }
        finish(&mut job(false)).success();
    };
    // The mount namespace ends with this thread.
    std::thread::spawn(trial).join().unwrap();
}
