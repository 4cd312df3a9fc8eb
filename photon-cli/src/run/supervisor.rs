//! The life of a job, from the first rank's start to the last process's end.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use photon_sys::clock::Deadline;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, getppid, kill_process, set_parent_process_death_signal};

use super::server::Server;
use super::signals::{Caught, ENDING, Signals};
use super::spawn::Spawner;
use super::{Args, children};
use crate::say;

/// After a failure, the time that the other ranks have to print errors of their own.
const LAST_WORDS: Duration = Duration::from_millis(250);
/// The time between a request to end and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
/// The time that a rank's helpers, such as `tee`, may outlive the ranks.
const LINGER: Duration = Duration::from_millis(500);

/// The status of a job that has met its time limit, as `timeout` has it.
const LATE: u8 = 124;

/// How far the job is on its way out. Each later stage lasts until its deadline.
#[derive(Clone, Copy)]
enum Stage {
    Running,
    Failed(Deadline),
    Signalled(Deadline),
    Lingering(Deadline),
}

struct Job<'a> {
    args: &'a Args,
    signals: &'a Signals,
    server: Server,
    alive: HashMap<Pid, usize>,
    stage: Stage,
    /// The status of the first failure.
    failure: Option<u8>,
}

pub(super) fn main(args: &Args, signals: &Signals, front: Pid) -> Result<ExitCode> {
    children::adopt_orphans()?;
    // Any signal that wakes the loop will do, as the loop checks who the parent is.
    set_parent_process_death_signal(Some(Signal::CHILD))?;
    let (server, alive) = (Server::new(args.ranks as usize), HashMap::new());
    let mut job = Job { args, signals, server, alive, stage: Stage::Running, failure: None };
    let outcome = job.run(front);
    job.signal_ranks(Signal::KILL);
    children::kill_all_but(&[]);
    outcome.map(|()| job.failure.unwrap_or(0).into())
}

impl Job<'_> {
    fn run(&mut self, front: Pid) -> Result<()> {
        let spawner = Spawner::new(self.args, self.signals.former)?;
        let mut unstarted = 0..self.args.ranks as usize;
        let end = self.args.time_limit.map(Deadline::after);
        while getppid() == Some(front) {
            let sleep = match self.stage {
                Stage::Running if !unstarted.is_empty() => {
                    let rank = unstarted.start;
                    unstarted.start += 1;
                    match spawner.start(rank) {
                        Ok((pid, link)) => {
                            self.alive.insert(pid, rank);
                            self.server.admit(link);
                        }
                        Err(cause) => {
                            self.cannot_start(rank, &cause);
                            break;
                        }
                    }
                    Some(Duration::ZERO)
                }
                Stage::Lingering(until) if until.has_passed() || !children::any() => break,
                Stage::Lingering(until) => Some(until.next_sleep().unwrap_or_default()),
                _ if self.alive.is_empty() => {
                    self.stage = Stage::Lingering(Deadline::after(LINGER));
                    continue;
                }
                Stage::Running if end.is_some_and(|end| end.has_passed()) => {
                    self.end_late();
                    continue;
                }
                Stage::Running => end.map(|end| end.next_sleep().unwrap_or_default()),
                Stage::Failed(until) if until.has_passed() => {
                    self.signal_ranks(Signal::TERM);
                    self.stage = Stage::Signalled(Deadline::after(GRACE));
                    continue;
                }
                Stage::Signalled(until) if until.has_passed() => break,
                Stage::Failed(until) | Stage::Signalled(until) => {
                    Some(until.next_sleep().unwrap_or_default())
                }
            };
            self.attend(sleep)?;
        }
        Ok(())
    }

    /// Says what each rank is doing, and ends the job.
    fn end_late(&mut self) {
        say(format_args!(
            "the job has met its time limit of {:?}",
            self.args.time_limit.unwrap_or_default()
        ));
        let mut ranks: Vec<_> =
            self.alive.iter().map(|(pid, &rank)| (rank, pid.as_raw_pid())).collect();
        ranks.sort_unstable();
        let (ranks, processes): (Vec<_>, Vec<_>) = ranks.into_iter().unzip();
        let found =
            crate::status::gather(&processes).inspect_err(|error| say(format_args!("{error:#}")));
        for (rank, outcomes) in ranks.into_iter().zip(found.unwrap_or_default()) {
            for outcome in outcomes {
                outcome.map_or_else(|error| say(format_args!("rank {rank}: {error:#}")), say);
            }
        }
        self.failure.get_or_insert(LATE);
        self.stage = Stage::Failed(Deadline::after(Duration::ZERO));
    }

    fn cannot_start(&mut self, rank: usize, cause: &io::Error) {
        let program = Path::new(&self.args.command[0]);
        let (status, remedy) = match cause.kind() {
            ErrorKind::NotFound if program.components().count() == 1 && program.is_file() => {
                (127, ". Put ./ before the name of a program in this directory")
            }
            ErrorKind::NotFound => (127, ""),
            ErrorKind::WouldBlock => (126, ". Raise the limit on processes with `ulimit -u`"),
            _ => (126, ""),
        };
        say(format_args!("cannot start {} as rank {rank}: {cause}{remedy}", program.display()));
        self.failure.get_or_insert(status);
    }

    /// Waits for requests and signals, and handles them.
    fn attend(&mut self, limit: Option<Duration>) -> Result<()> {
        let (ranks, mut watched): (Vec<_>, Vec<_>) = self.server.interests().unzip();
        watched.push(PollFd::new(self.signals, PollFlags::IN));
        let limit = limit.map(Timespec::try_from).transpose()?;
        retry_on_intr(|| poll(&mut watched, limit.as_ref()))?;
        let ready: Vec<bool> = watched.iter().map(|file| !file.revents().is_empty()).collect();

        for (&rank, _) in ranks.iter().zip(&ready).filter(|(_, ready)| **ready) {
            self.server.serve(rank);
        }
        if let Some((rank, status)) = self.server.abort.take() {
            self.fail(rank, status, &format!("aborted the job with status {status}"), true);
        }
        if ready.last() == Some(&true) {
            match self.signals.next()? {
                Caught { signal: Signal::CHILD, .. } => self.bury(),
                caught => self.pass_on(caught),
            }
        }
        Ok(())
    }

    fn bury(&mut self) {
        let rank = |(pid, status)| Some((self.alive.remove(&pid)?, status));
        let mut ended: Vec<_> = children::reap().filter_map(rank).collect();
        // Among ranks that end together, a crash is the likely cause and an exit the effect.
        ended.sort_by_key(|(_, status)| status.signal().is_none());
        for (rank, status) in ended {
            if !status.success() {
                let (code, fate) = (children::shell_status(status), children::fate(status));
                self.fail(rank, code, &fate, !self.args.keep_going);
            }
            self.server.exited(rank);
        }
    }

    fn fail(&mut self, rank: usize, status: u8, fate: &str, end_job: bool) {
        if let Stage::Running = self.stage {
            if !(self.args.explains_itself && status == 1) {
                say(format_args!("rank {rank} {fate}"));
            }
            self.failure.get_or_insert(status);
            if end_job {
                self.stage = Stage::Failed(Deadline::after(LAST_WORDS));
            }
        }
    }

    fn pass_on(&mut self, Caught { signal, from_terminal }: Caught) {
        if !from_terminal {
            self.signal_ranks(signal);
        }
        if ENDING.contains(&signal) && matches!(self.stage, Stage::Running | Stage::Failed(_)) {
            self.failure.get_or_insert(128 + signal.as_raw() as u8);
            self.stage = Stage::Signalled(Deadline::after(GRACE));
        }
    }

    fn signal_ranks(&self, signal: Signal) {
        for &pid in self.alive.keys() {
            let _ = kill_process(pid, signal);
        }
    }
}
