//! The processes between this one and its launcher.
//!
//! A process inherits the variables of every launcher above it. The nearest launcher is the first
//! ancestor that was not itself started with the same ones.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;

use procfs::process::{MMPermissions, MMapPath, Process, Stat, StatFlags};

/// An ELF note, with a name and no contents. Linkers put notes at the start of the file.
#[repr(C)]
struct Note {
    header: [u32; 3],
    name: [u8; 12],
}

/// By this, a program or library that contains Photon is known.
#[unsafe(link_section = ".note.photon")]
#[used]
static NOTE: Note = Note { header: [12, 0, 1], name: *b"photon-rdma\0" };
const NOTES_WITHIN: u64 = 4096;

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

    pub(crate) fn contains_photon(&self) -> bool {
        // The reference also makes the linker take the note from an archive.
        let Note { header, name } = std::hint::black_box(&NOTE);
        let note = [header.map(u32::to_ne_bytes).as_flattened(), name].concat();
        let has_note = |file: File| {
            let mut start = Vec::new();
            let _ = file.take(NOTES_WITHIN).read_to_end(&mut start);
            start.windows(note.len()).any(|bytes| bytes == note)
        };
        let code = self.process.maps().into_iter().flatten();
        code.filter(|map| map.perms.contains(MMPermissions::EXECUTE)).any(|map| {
            matches!(map.pathname, MMapPath::Path(path) if path.is_file() && File::open(&path).is_ok_and(has_note))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_program_with_photon_is_told_from_one_without() {
        assert!(Ancestor::line().next().unwrap().contains_photon());
        let mut sh = Command::new("sh");
        sh.args(["-c", "echo; read -r line"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = sh.spawn().unwrap();
        shell.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let seen = Ancestor::read(Process::new(shell.id() as i32).unwrap()).unwrap();
        assert!(!seen.contains_photon() && !seen.is_fork() && seen.shares("PATH"));
        shell.wait().unwrap();
    }
}
