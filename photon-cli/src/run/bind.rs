//! Which CPUs each rank may use.

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Bind {
    /// Each rank on a core of its own, or in turns if there are too few
    Core,
    /// Wherever the system puts them
    None,
}

impl Bind {
    /// The sets of CPUs that ranks take in turn; none if they are not to be bound.
    pub(super) fn places(self) -> Result<Vec<CpuSet>> {
        if self == Self::None {
            return Ok(Vec::new());
        }
        let allowed = sched_getaffinity(None).context("cannot read the CPUs that we may use")?;
        let allowed: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
        let mut cores = std::collections::BTreeMap::<usize, CpuSet>::new();
        let core_of = core_numbering()?;
        for cpu in allowed {
            // A CPU that the topology does not know counts as a core, after the others.
            cores.entry(core_of(cpu).unwrap_or(CpuSet::MAX_CPU + cpu)).or_default().set(cpu);
        }
        Ok(cores.into_values().collect())
    }
}

/// Numbers the cores so that those which share a cache or a package are neighbours.
#[cfg(feature = "hwloc")]
fn core_numbering() -> Result<impl Fn(usize) -> Option<usize>> {
    use hwlocality::object::types::ObjectType;

    let topology = hwlocality::Topology::new().context("hwloc cannot read the topology")?;
    Ok(move |cpu| {
        let mut cores = topology.objects_with_type(ObjectType::Core);
        cores.position(|core| core.cpuset().is_some_and(|cpus| cpus.is_set(cpu)))
    })
}

/// Numbers each core by its first hardware thread.
#[cfg(not(feature = "hwloc"))]
fn core_numbering() -> Result<impl Fn(usize) -> Option<usize>> {
    Ok(|cpu| {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        std::fs::read_to_string(path).ok()?.split([',', '-', '\n']).next()?.parse().ok()
    })
}
