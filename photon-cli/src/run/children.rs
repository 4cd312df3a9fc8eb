//! This process's children: how they ended, and how to be rid of all of them.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Context, Result};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, getpid, kill_process, set_child_subreaper,
    wait, waitid, waitpid,
};

/// Makes every descendant that loses its parent a child of this process.
pub(super) fn adopt_orphans() -> Result<()> {
    set_child_subreaper(Some(getpid())).context("cannot keep track of the job's processes")
}

fn exists(child: WaitId) -> bool {
    waitid(child, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT).is_ok()
}

pub(super) fn any() -> bool {
    exists(WaitId::All)
}

/// `/proc` only offers candidates: it may belong to another PID namespace.
pub(super) fn list() -> Vec<Pid> {
    let entries = any().then(|| std::fs::read_dir("/proc").ok()).flatten();
    let pid = |entry: std::fs::DirEntry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
    let everybody = entries.into_iter().flatten().flatten().filter_map(pid);
    everybody.filter(|&pid| exists(WaitId::Pid(pid))).collect()
}

/// Collects the children that have ended.
pub(super) fn reap() -> impl Iterator<Item = (Pid, ExitStatus)> {
    std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok()?)
        .map(|(pid, status)| (pid, ExitStatus::from_raw(status.as_raw())))
}

/// Kills generation after generation, as each is adopted.
pub(super) fn kill_all_but(spared: &[Pid]) {
    loop {
        let mut doomed = list();
        doomed.retain(|pid| !spared.contains(pid) && kill_process(*pid, Signal::KILL).is_ok());
        if doomed.is_empty() {
            return;
        }
        for pid in doomed {
            let _ = waitpid(Some(pid), WaitOptions::empty());
        }
    }
}

/// The status as a shell reports it.
pub(super) fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// How a process ended, as the predicate of a sentence.
pub(super) fn fate(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with status {code}"),
        None => format!("was killed by {}", status.to_string().replace("signal: ", "signal ")),
    }
}
