//! Trees of files, laid out as container runtimes and batch systems have the kernel show them.

use std::sync::atomic::AtomicU64;

use super::cpu::quotas;
use super::*;

const MIB: usize = 1 << 20;
const UNIFIED: &str = "30 23 0:26 / @ rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate";

struct Tree(PathBuf);

impl Tree {
    fn new(files: &[(&str, &str)]) -> Self {
        let test = std::thread::current().name().unwrap().replace("::", "-");
        let tree = Self(std::env::temp_dir().join(format!("{test} {}", std::process::id())));
        files.iter().for_each(|(file, text)| tree.write(file, text));
        tree
    }

    fn write(&self, file: &str, text: &str) {
        std::fs::create_dir_all(self.0.join(file).parent().unwrap()).unwrap();
        std::fs::write(self.0.join(file), format!("{text}\n")).unwrap();
    }

    /// In `mounts`, an `@` stands for the tree.
    fn tables(&self, groups: &str, mounts: &str) -> Tables {
        let place = self.0.to_str().unwrap().replace(' ', r"\040");
        Tables { groups: groups.into(), mounts: mounts.replace('@', &place) }
    }

    fn memory(&self, groups: &str, mounts: &str, swap: usize) -> MemoryLimits {
        let claimed = Box::leak(Box::new(AtomicU64::new(0)));
        MemoryLimits::of(&self.tables(groups, mounts), swap as u64, claimed)
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

fn millicpus(tables: &Tables) -> Vec<u64> {
    quotas(tables).iter().map(|quota| quota.millicpus).collect()
}

/// Expects room for exactly so many MiB, and returns the refusal of more.
#[track_caller]
fn refusal(limits: &MemoryLimits, room: usize, is_shared: bool) -> String {
    assert_eq!(limits.claim(room * MIB, is_shared).err(), None);
    let error = limits.claim(room * MIB + MIB, is_shared).err().expect("a refusal");
    assert_eq!(error.kind(), photon_core::ErrorKind::Exhausted);
    error.to_string()
}

#[test]
fn a_quota_is_shared_by_the_ranks_below_it() {
    let tree = Tree::new(&[
        ("pod/cpu.max", "250000 100000"),
        ("pod/a/cpu.max", "max 100000"),
        ("pod/b/cpu.max", "50000 50000"),
        ("other/cpu.max", "100000 100000"),
    ]);
    let tables = |group| tree.tables(&format!("0::/{group}"), UNIFIED);
    assert_eq!(millicpus(&tables("pod/b")), [2500, 1000]);
    let [a, b, other, free] = ["pod/a", "pod/b", "other", ""].map(|group| quotas(&tables(group)));
    let crowded = |ranks: &[&Vec<Quota>]| -> Vec<bool> {
        ranks.iter().map(|own| exceeds_quota(own, ranks.iter().map(|it| &it[..]))).collect()
    };
    assert_eq!(crowded(&[&a, &b, &other, &free]), [false; 4]);
    assert_eq!(crowded(&[&a, &a, &b, &other, &free]), [true, true, true, false, false]);
    assert_eq!(crowded(&[&a, &other, &other]), [false, true, true]);
}

#[test]
fn version_1_is_found_beside_version_2_and_below_a_containers_root() {
    let tree = Tree::new(&[
        ("cpu,cpuacct/cpu.cfs_quota_us", "150000"),
        ("cpu,cpuacct/cpu.cfs_period_us", "100000"),
        ("cpu,cpuacct/task/cpu.cfs_quota_us", "-1"),
        ("cpu,cpuacct/task/cpu.cfs_period_us", "100000"),
        ("cpuset/task/cpu.cfs_quota_us", "1"),
        ("unified/cpu.max", "1000 100000"),
    ]);
    let groups = r"5:cpuset:/a\x2db/task
4:cpu,cpuacct:/a\x2db/task
0::/";
    let mounts = r"31 25 0:27 / @/unified rw - cgroup2 cgroup2 rw
32 25 0:28 /a\134x2db @/cpuset ro - cgroup cgroup rw,cpuset
33 25 0:29 / @/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct
34 33 0:29 /a\134x2db @/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct";
    assert_eq!(millicpus(&tree.tables(groups, mounts)), [1500]);
}

#[test]
fn what_cannot_be_read_is_no_limit() {
    let tree = Tree::new(&[("cpu.max", "5 0"), ("memory.max", "much"), ("a/cpu.max", "1 1")]);
    for (groups, mounts) in [
        ("0::/", UNIFIED),
        ("", ""),
        ("nonsense", UNIFIED),
        ("0::/a", "1 - cgroup2"),
        ("0::/a/../a", UNIFIED),
        ("0::/gone", UNIFIED),
    ] {
        assert_eq!(millicpus(&tree.tables(groups, mounts)), [], "{groups}");
        assert!(tree.memory(groups, mounts, 0).claim(1 << 30, true).is_ok(), "{groups}");
    }
}

#[test]
fn an_ancestors_limit_counts_with_all_that_it_holds_but_the_cache_of_files() {
    let stat = format!("anon {}\nfile {}\nanon_thp 0\nshmem {}", 30 * MIB, 70 * MIB, 10 * MIB);
    let tree = Tree::new(&[
        ("job/memory.max", &(100 * MIB).to_string()),
        ("job/memory.stat", &stat),
        ("job/step/memory.max", &(80 * MIB).to_string()),
        ("job/step/task/memory.max", "max"),
    ]);
    let limits = tree.memory("0::/job/step/task", UNIFIED, 0);
    let text = refusal(&limits, 60, true);
    assert!(text.starts_with("cannot allocate 61 MiB: the cgroup's limit in "), "{text}");
    assert!(
        text.contains("job/memory.max allows 100 MiB") && text.contains("40 MiB are"),
        "{text}"
    );
    tree.write("job/memory.max", "max");
    assert!(refusal(&limits, 80, true).contains("job/step/memory.max allows 80 MiB"));
}

#[test]
fn a_claim_counts_once_whether_or_not_it_is_touched() {
    let stat = |shared| format!("anon {}\nshmem {}", 20 * MIB, shared * MIB);
    let tree = Tree::new(&[("memory.max", &(100 * MIB).to_string()), ("memory.stat", &stat(0))]);
    let limits = tree.memory("0::/", UNIFIED, 0);
    let claim = limits.claim(50 * MIB, true).unwrap();
    for touched in [0, 25, 50] {
        tree.write("memory.stat", &stat(touched));
        refusal(&limits, 30, true);
    }
    drop(claim);
    tree.write("memory.stat", &stat(0));
    refusal(&limits, 80, true);
    let small: Vec<_> = (0..9000).map_while(|_| limits.claim(MIB / 64, true).ok()).collect();
    assert!((80 * 64..=81 * 64).contains(&small.len()), "{}", small.len());
}

#[test]
fn swap_counts_as_far_as_the_host_has_it_and_the_groups_allow_it() {
    let tree = Tree::new(&[("a/memory.max", &(100 * MIB).to_string()), ("memory.swap.max", "max")]);
    refusal(&tree.memory("0::/a", UNIFIED, 50 * MIB), 150, false);
    tree.write("memory.swap.max", &(20 * MIB).to_string());
    tree.write("a/memory.swap.current", &(5 * MIB).to_string());
    refusal(&tree.memory("0::/a", UNIFIED, 50 * MIB), 115, false);
}

#[test]
fn version_1_knows_the_limits_of_ancestors_that_are_not_mounted() {
    let stat = |memory, both| {
        let limits = format!("hierarchical_memory_limit {memory}\nhierarchical_memsw_limit {both}");
        format!("rss 0\n{limits}\ntotal_rss {}\ntotal_rss_huge 0\ntotal_shmem {MIB}", 9 * MIB)
    };
    let (groups, mounts) = ("4:memory:/pod/c", "35 25 0:30 /pod/c @ ro - cgroup cgroup rw,memory");
    let tree = Tree::new(&[("memory.stat", &stat(100 * MIB, 120 * MIB))]);
    let text = |swap, room| refusal(&tree.memory(groups, mounts, swap), room, true);
    assert!(text(0, 90).contains("/memory.limit_in_bytes allows 100 MiB"));
    assert!(text(1000 * MIB, 110).contains("/memory.memsw.limit_in_bytes allows 120 MiB"));
    let none = i64::MAX as usize & !0xfff;
    tree.write("memory.stat", &stat(none, none));
    assert!(tree.memory(groups, mounts, 0).claim(1 << 50, true).is_ok());
}
