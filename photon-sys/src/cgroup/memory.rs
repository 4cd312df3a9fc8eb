//! Limits on memory. The kernel grants a mapping beyond one, and kills the process when it is touched.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use photon_core::{Result, error};

use super::{Lineage, Tables, number, read};
use crate::settings::size_text;

/// The groups' use is read again once so much more has been claimed.
const LOOK_EVERY: u64 = 1 << 20;
/// Version 1 writes no limit as a number just below 2^63.
const ENDLESS: u64 = 1 << 62;

/// The bytes of this process's claims, in all its jobs.
static CLAIMED: AtomicU64 = AtomicU64::new(0);

/// Bytes that count as used until this is dropped, whether or not they have been touched.
pub struct Claim(u64, &'static AtomicU64);

impl Drop for Claim {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0, Relaxed);
    }
}

/// The groups that limit this process's memory.
pub struct MemoryLimits {
    /// The topmost first.
    limited: Vec<PathBuf>,
    is_unified: bool,
    /// The swap space that the host has, and that the groups of version 2 allow.
    swap: u64,
    claimed: &'static AtomicU64,
    since_look: AtomicU64,
}

/// What a group may hold, and what it holds that cannot be given back as a file's cache can.
struct Account {
    /// The file that sets the limit.
    file: &'static str,
    /// With the swap space that the group may use.
    limit: u64,
    private: u64,
    shared: u64,
    swapped: u64,
}

impl MemoryLimits {
    /// Finds the groups that have a limit now. Their limits may change later.
    pub fn find() -> Self {
        let host = rustix::system::sysinfo();
        let swap = host.totalswap as u128 * u128::from(host.mem_unit);
        Self::of(&Tables::own(), swap as u64, &CLAIMED)
    }

    pub(super) fn of(tables: &Tables, swap: u64, claimed: &'static AtomicU64) -> Self {
        let Lineage { mut folders, is_unified } = tables.lineage("memory").unwrap_or_default();
        let swap =
            folders.iter().filter_map(|it| number(it, "memory.swap.max")).fold(swap, u64::min);
        let since_look = AtomicU64::new(LOOK_EVERY);
        let limits = Self { limited: Vec::new(), is_unified, swap, claimed, since_look };
        // Before Linux 5.11, a group of version 1 could leave its children out.
        let own = folders.last().cloned();
        let binds = |it: &PathBuf| {
            Some(it) == own.as_ref() || number(it, "memory.use_hierarchy") != Some(0)
        };
        folders.retain(|folder| binds(folder) && limits.account(folder).is_some());
        Self { limited: folders, ..limits }
    }

    fn account(&self, folder: &Path) -> Option<Account> {
        let unified = if self.is_unified { Some(number(folder, "memory.max")?) } else { None };
        let stat = read(folder, "memory.stat");
        let field = |name: &str| {
            let value =
                |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.parse::<u64>().ok();
            stat.lines().find_map(value)
        };
        let used = |name| field(name).unwrap_or(0);
        if let Some(limit) = unified {
            let (private, shared) = (used("anon"), used("shmem"));
            let swapped = number(folder, "memory.swap.current").unwrap_or(0);
            let limit = limit.saturating_add(self.swap);
            return Some(Account { file: "memory.max", limit, private, shared, swapped });
        }
        // These two also cover the ancestors that are not mounted.
        let memory = field("hierarchical_memory_limit")?.saturating_add(self.swap);
        let (file, limit) = match field("hierarchical_memsw_limit") {
            Some(both) if both < memory => ("memory.memsw.limit_in_bytes", both),
            _ => ("memory.limit_in_bytes", memory),
        };
        let [private, shared, swapped] = ["total_rss", "total_shmem", "total_swap"].map(used);
        (limit < ENDLESS).then_some(Account { file, limit, private, shared, swapped })
    }

    /// Claims `len` bytes, of shared memory or of private, unless a group has no room for them beside what it
    /// holds and what this process has claimed and not yet touched.
    pub fn claim(&self, len: usize, is_shared: bool) -> Result<Claim> {
        let (len, earlier) = (len as u64, self.claimed.fetch_add(len as u64, Relaxed));
        let claim = Claim(len, self.claimed);
        if self.since_look.fetch_add(len, Relaxed).saturating_add(len) < LOOK_EVERY {
            return Ok(claim);
        }
        for folder in &self.limited {
            let Some(account) = self.account(folder) else { continue };
            let Account { file, limit, private, shared, swapped } = account;
            // The claims that have been touched are among the memory of their kind.
            let untouched =
                earlier.saturating_sub(if is_shared { shared } else { private } + swapped);
            let taken = private + shared + swapped + untouched;
            if taken.saturating_add(len) > limit {
                return Err(error!(
                    Exhausted,
                    "cannot allocate {}: the cgroup's limit in {} allows {} MiB of memory and swap, of \
                     which {} MiB are used or allocated. Give the container or the job more memory",
                    size_text(len),
                    folder.join(file).display(),
                    limit >> 20,
                    taken >> 20
                ));
            }
        }
        self.since_look.store(0, Relaxed);
        Ok(claim)
    }
}
