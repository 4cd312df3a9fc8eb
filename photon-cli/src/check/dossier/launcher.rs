//! Which launcher has started this rank, and its version.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use procfs::process::Process;
use serde_json::{Value, json};

/// How the name of a launcher's process starts, what it is part of, and the command that tells its version.
/// With no program there, the process's own does.
const KNOWN: [(&str, &str, &str, &str); 11] = [
    ("slurmstepd", "Slurm", "srun", "--version"),
    ("hydra_pmi_proxy", "Hydra", "mpiexec.hydra", "--version"),
    ("mpirun", "Open MPI", "", "--version"),
    ("mpiexec", "mpiexec", "", "--version"),
    ("orterun", "Open MPI", "", "--version"),
    ("orted", "Open MPI", "orterun", "--version"),
    ("prterun", "PRRTE", "", "--version"),
    ("prted", "PRRTE", "prterun", "--version"),
    ("flux-shell", "Flux", "flux", "version"),
    ("palsd", "PALS", "mpiexec", "--version"),
    ("photon", "photon run", "", "--version"),
];

/// The nearest ancestor that is a known launcher, and the `protocol` that was spoken with it.
pub(super) fn describe(protocol: Option<&str>) -> Value {
    let parent = |process: &Process| Process::new(process.stat().ok()?.ppid).ok();
    let ancestors = std::iter::successors(Process::myself().ok(), parent).skip(1);
    let mut names = Vec::new();
    for process in ancestors {
        let name = process.stat().map(|stat| stat.comm).unwrap_or_default();
        if let Some((_, launcher, program, argument)) =
            KNOWN.iter().find(|(start, ..)| name.starts_with(start))
        {
            let own = process.exe().unwrap_or_else(|_| name.into());
            let beside = Some(own.with_file_name(program)).filter(|path| path.is_file());
            let program =
                if program.is_empty() { own } else { beside.unwrap_or(PathBuf::from(program)) };
            let version = version(&program, argument);
            return json!({ "name": launcher, "version": version, "protocol": protocol });
        }
        names.push(name);
    }
    json!({ "name": null, "version": null, "protocol": protocol, "ancestors": names })
}

/// The first line with a number among those that `program` prints.
fn version(program: &Path, argument: &str) -> Option<String> {
    // With the job's variables, a launcher would take itself for a part of the job.
    let paths = ["PATH", "LD_LIBRARY_PATH"].map(|name| Some((name, std::env::var_os(name)?)));
    let mut command = Command::new(program);
    command.arg(argument).env_clear().envs(paths.into_iter().flatten()).stdin(Stdio::null());
    let text = String::from_utf8(command.output().ok()?.stdout).ok()?;
    let line = text.lines().find(|line| line.contains(|c: char| c.is_ascii_digit()))?;
    Some(line.split_whitespace().collect::<Vec<_>>().join(" "))
}
