//! `photon run`: a launcher for one host.
//!
//! The process that the user started forks a supervisor, which starts the ranks and serves PMI.
//! Each of the two clears the job away if the other is killed. All stay in the caller's process
//! group and share its output, so that a terminal treats the job like any other command.

mod bind;
mod children;
mod server;
pub(crate) mod signals;
mod spawn;
mod supervisor;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use photon_core::MAX_RANKS;
use rustix::process::{Pid, Signal, getpid, kill_process};

pub(crate) use bind::Bind;
use signals::Signals;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The number of ranks
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_RANKS as i64))]
    ranks: u32,

    /// Where the ranks may run
    #[arg(long, value_enum, ignore_case = true, default_value = "none")]
    bind: Bind,

    /// Let the other ranks run on when one fails
    #[arg(long)]
    keep_going: bool,

    /// End the job after this time, such as 90s or 10min, and say what each rank was waiting for
    #[arg(long, visible_alias = "timeout", value_name = "TIME", value_parser = time)]
    time_limit: Option<Duration>,

    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,

    /// Whether a rank that exits with status 1 has said why, so that it need not be named.
    #[arg(skip)]
    explains_itself: bool,
}

fn time(text: &str) -> Result<Duration, &'static str> {
    photon_sys::settings::parse_time(text)
        .ok_or("it is a time from 1ms to 1000h, such as 90s or 10min")
}

/// Runs this very command as the ranks of a job.
pub(crate) fn myself(ranks: u32, bind: Bind) -> Result<ExitCode> {
    let program = std::env::current_exe().context("cannot find this program's file")?;
    let command = [program.into()].into_iter().chain(std::env::args_os().skip(1)).collect();
    main(Args { ranks, bind, keep_going: false, time_limit: None, command, explains_itself: true })
}

/// Runs the job. The process must have no other thread.
pub(crate) fn main(args: Args) -> Result<ExitCode> {
    let signals = Signals::take().context("cannot watch for signals")?;
    children::adopt_orphans()?;
    // A shell that ran `exec photon run` may have left children that are no part of the job.
    let strangers = children::list();
    let front = getpid();
    // SAFETY: with one thread, the child may do all that the parent could.
    match unsafe { libc::fork() } {
        -1 => Err(std::io::Error::last_os_error()).context("cannot start a process"),
        0 => supervisor::main(&args, &signals, front),
        child => relay(Pid::from_raw(child).context("no process id")?, &signals, &strangers),
    }
}

/// Passes signals on to the supervisor, and returns its status.
fn relay(supervisor: Pid, signals: &Signals, strangers: &[Pid]) -> Result<ExitCode> {
    loop {
        let caught = signals.next()?;
        if caught.signal != Signal::CHILD && !caught.from_terminal {
            let _ = kill_process(supervisor, caught.signal);
        }
        if let Some((_, status)) = children::reap().find(|(pid, _)| *pid == supervisor) {
            if status.signal().is_some() {
                children::kill_all_but(strangers);
                crate::say(format_args!("the job's supervisor {}", children::fate(status)));
            }
            return Ok(children::shell_status(status).into());
        }
    }
}
