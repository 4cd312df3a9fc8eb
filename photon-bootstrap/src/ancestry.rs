//! The processes between this one and its launcher.
//!
//! A process inherits the variables of every launcher above it. The nearest launcher is the first
//! ancestor that was not itself started with the same ones.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::sync::Once;

use procfs::process::{MMapPath, Process, Stat, StatFlags};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};

/// The name of an empty mapping, by which its descendants know a rank. It takes no descriptor, and ends with `exec`.
const MARK: &str = "photon-rank";

/// Lets the programs that this process starts see that it has joined a job.
pub(crate) fn mark_as_rank() {
    static MARKED: Once = Once::new();
    MARKED.call_once(|| {
        // SAFETY: the mapping is new, and is never touched.
        let map = |file| unsafe {
            mmap(std::ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE, file, 0)
        };
        let _ = memfd_create(MARK, MemfdFlags::CLOEXEC).and_then(map);
    });
}

pub(crate) struct Ancestor {
    process: Process,
    stat: Stat,
    /// What it was started with; nothing if it is another user's.
    environment: HashMap<OsString, OsString>,
}

impl Ancestor {
    fn read(process: Process) -> Option<Self> {
        let (stat, environment) = (process.stat().ok()?, process.environ().unwrap_or_default());
        Some(Self { process, stat, environment })
    }

    /// This process, its parent, and so on, as far as `/proc` shows them.
    pub(crate) fn line() -> impl Iterator<Item = Self> {
        let parent = |child: &Self| Self::read(Process::new(child.stat.ppid).ok()?);
        std::iter::successors(Process::myself().ok().and_then(Self::read), parent)
    }

    pub(crate) fn id(&self) -> i32 {
        self.stat.pid
    }

    pub(crate) fn name(&self) -> &str {
        &self.stat.comm
    }

    /// Whether it was started with the value that the variable has here and now.
    pub(crate) fn shares(&self, name: &str) -> bool {
        self.environment.get(OsStr::new(name)) == std::env::var_os(name).as_ref()
    }

    /// Whether it still runs the program of the process that forked it.
    pub(crate) fn is_fork(&self) -> bool {
        self.stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0
    }

    pub(crate) fn is_rank(&self) -> bool {
        let mut maps = self.process.maps().into_iter().flatten();
        maps.any(|map| matches!(map.pathname, MMapPath::Path(path) if path.to_string_lossy().starts_with(&format!("/memfd:{MARK} "))))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_rank_is_told_from_the_programs_that_it_starts() {
        mark_as_rank();
        assert!(Ancestor::line().next().unwrap().is_rank());
        let mut sh = Command::new("sh");
        sh.args(["-c", "echo; read -r line"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = sh.spawn().unwrap();
        shell.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let seen = Ancestor::read(Process::new(shell.id() as i32).unwrap()).unwrap();
        assert!(!seen.is_rank() && !seen.is_fork() && seen.shares("PATH"));
        shell.wait().unwrap();
    }
}
