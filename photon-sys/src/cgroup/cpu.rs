//! Quotas of CPU time. The kernel stops a whole group once it has used its quota up.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Lineage, Tables, number, read};

/// The CPU time that one group may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    /// The inode of its folder, which is the same in every container of a kernel.
    pub(super) group: u64,
    pub(super) millicpus: u64,
}

/// The quotas that bind this process.
pub fn cpu_quotas() -> Vec<Quota> {
    quotas(&Tables::own())
}

pub(super) fn quotas(tables: &Tables) -> Vec<Quota> {
    let Lineage { folders, is_unified } = tables.lineage("cpu").unwrap_or_default();
    let quota = |folder: &PathBuf| {
        let (time, period): (u64, u64) = if is_unified {
            let text = read(folder, "cpu.max");
            let (time, period) = text.trim().split_once(' ')?;
            (time.parse().ok()?, period.parse().ok()?)
        } else {
            (number(folder, "cpu.cfs_quota_us")?, number(folder, "cpu.cfs_period_us")?)
        };
        let millicpus = time.saturating_mul(1000).checked_div(period)?;
        Some(Quota { group: folder.metadata().ok()?.ino(), millicpus })
    };
    folders.iter().filter_map(quota).collect()
}

/// Whether one of a rank's `own` quotas leaves less than a CPU for each rank that it binds. `local` has the
/// quotas of every rank on the same kernel, this one included.
pub fn exceeds_quota<'a>(own: &[Quota], local: impl Iterator<Item = &'a [Quota]> + Clone) -> bool {
    own.iter().any(|quota| {
        let bound = local.clone().filter(|theirs| theirs.iter().any(|it| it.group == quota.group));
        bound.count() as u64 * 1000 > quota.millicpus
    })
}
