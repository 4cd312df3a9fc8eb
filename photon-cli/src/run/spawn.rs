//! Starting one rank.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Result, bail};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, getpid, getppid, getrlimit, set_parent_process_death_signal,
    setrlimit,
};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::Args;
use super::signals::Mask;

/// Descriptors that the launcher needs beside one for each rank.
const SPARE_DESCRIPTORS: u64 = 12;

pub(super) struct Spawner<'a> {
    args: &'a Args,
    places: Vec<CpuSet>,
    mask: Mask,
    descriptors: Rlimit,
}

/// Whether an outer launcher set the variable to describe its own job.
fn describes_another_job(name: &OsStr) -> bool {
    let starts = |prefix: &str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
    ["PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MPI_LOCAL"].into_iter().any(starts)
        && !starts("PMIX_MCA_")
}

impl<'a> Spawner<'a> {
    pub(super) fn new(args: &'a Args, mask: Mask) -> Result<Self> {
        let descriptors = getrlimit(Resource::Nofile);
        let needed = u64::from(args.ranks) + SPARE_DESCRIPTORS;
        if let Some(limit) = descriptors.maximum.filter(|&limit| limit < needed) {
            bail!(
                "{} ranks need {needed} open files, but the limit is {limit}. Raise it with \
                 `ulimit -n {needed}`",
                args.ranks
            );
        }
        // The ranks get the former limit back.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors });
        Ok(Self { args, places: args.bind.places()?, mask, descriptors })
    }

    /// Returns the rank's process, and our end of its PMI link.
    pub(super) fn start(&self, rank: usize) -> io::Result<(Pid, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let link = theirs.as_raw_fd();
        let mut command = Command::new(&self.args.command[0]);
        command.args(&self.args.command[1..]);
        for (name, _) in std::env::vars_os().filter(|(name, _)| describes_another_job(name)) {
            command.env_remove(name);
        }
        command.env("PMI_FD", link.to_string());
        command.env("PMI_RANK", rank.to_string()).env("PMI_SIZE", self.args.ranks.to_string());
        if rank > 0 {
            command.stdin(Stdio::null());
        }

        let place = rank.checked_rem(self.places.len()).map(|turn| self.places[turn]);
        let (mask, descriptors, supervisor) = (self.mask, self.descriptors, getpid());
        let prepare = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() != Some(supervisor) {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            // SAFETY: `theirs` is open until `spawn` returns.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(link) }, FdFlags::empty())?;
            if let Some(cpus) = &place {
                sched_setaffinity(None, cpus)?;
            }
            setrlimit(Resource::Nofile, descriptors)?;
            mask.restore();
            Ok(())
        };
        // SAFETY: `prepare` makes only system calls.
        let child = unsafe { command.pre_exec(prepare) }.spawn()?;
        Ok((Pid::from_child(&child), ours))
    }
}
