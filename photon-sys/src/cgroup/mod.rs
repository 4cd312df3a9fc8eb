//! The limits that a container or a batch system sets through cgroups, of version 2 or 1.
//!
//! A limit binds a group and all below it, so every ancestor that this process can see counts. What cannot be
//! read is no limit. A `cpuset` needs no reading, since it shows in the affinity mask.

mod cpu;
mod memory;
#[cfg(test)]
mod tests;

use std::path::{Component, Path, PathBuf};

use procfs::process::MountInfo;
use procfs::{FromBufRead, ProcessCGroups};

pub use self::cpu::{Quota, cpu_quotas, exceeds_quota};
pub use self::memory::{Claim, MemoryLimits};

/// The kernel's lists of a process's groups and of its mounts.
struct Tables {
    groups: String,
    mounts: String,
}

/// The groups of one controller that a process is in.
#[derive(Default)]
struct Lineage {
    /// From the topmost that is mounted down to the process's own.
    folders: Vec<PathBuf>,
    is_unified: bool,
}

impl Tables {
    fn own() -> Self {
        let own = Path::new("/proc/self");
        Self { groups: read(own, "cgroup"), mounts: read(own, "mountinfo") }
    }

    fn lineage(&self, controller: &str) -> Option<Lineage> {
        let groups = ProcessCGroups::from_buf_read(self.groups.as_bytes()).ok()?.0;
        // A controller is in version 2 unless a hierarchy of version 1 has taken it.
        let first = groups.iter().find(|it| it.controllers.iter().any(|name| name == controller));
        let group = first.or_else(|| groups.iter().find(|it| it.hierarchy == 0))?;
        let is_unified = group.hierarchy == 0;
        let serves = |mount: &MountInfo| match is_unified {
            true => mount.fs_type == "cgroup2",
            false => mount.fs_type == "cgroup" && mount.super_options.contains_key(controller),
        };
        // A container may be shown only a part of the tree.
        let descend = |mount: MountInfo| {
            let below = Path::new(&group.pathname).strip_prefix(unescape(&mount.root)).ok()?;
            let mut folders = vec![PathBuf::from(unescape(mount.mount_point.to_str()?))];
            for step in below.components() {
                let Component::Normal(name) = step else { return None };
                folders.push(folders.last()?.join(name));
            }
            Some(folders)
        };
        let lines = self.mounts.lines().filter(|line| line.contains(" - cgroup"));
        let mounts = lines.filter_map(|line| MountInfo::from_line(line).ok()).filter(serves);
        // A mount that a later one hides is still listed.
        let seen =
            mounts.filter_map(descend).filter(|it| it.last().is_some_and(|own| own.is_dir()));
        Some(Lineage { folders: seen.max_by_key(Vec::len)?, is_unified })
    }
}

/// A path of the table of mounts, which writes four characters in octal.
fn unescape(path: &str) -> String {
    let escapes = [(r"\040", " "), (r"\011", "\t"), (r"\012", "\n"), (r"\134", r"\")];
    escapes.iter().fold(path.to_owned(), |path, (code, plain)| path.replace(code, plain))
}

fn read(folder: &Path, file: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(folder.join(file)).unwrap_or_default()).into_owned()
}

/// The number in a file, unless it holds `max` or `-1`, which stand for no limit.
fn number(folder: &Path, file: &str) -> Option<u64> {
    read(folder, file).trim().parse().ok()
}
