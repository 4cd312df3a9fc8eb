//! How far each device is from the CPUs that this rank runs on.

use hwlocality::Topology;
use hwlocality::cpu::binding::CpuBindingFlags;
use hwlocality::cpu::cpuset::CpuSet;
use hwlocality::topology::builder::{TopologyBuilder, TypeFilter};

/// A function from a device's name to its distance. The topology is slow to read, so that is left
/// to the first call.
pub(crate) fn distances() -> impl FnMut(&str) -> u8 {
    let machine = std::cell::LazyCell::new(|| {
        let topology = with_devices(Topology::builder())?;
        let cpus = topology.cpu_binding(CpuBindingFlags::THREAD).ok()?;
        Some((topology, cpus))
    });
    move |device| machine.as_ref().map_or(0, |(topology, cpus)| distance(topology, cpus, device))
}

fn with_devices(builder: TopologyBuilder) -> Option<Topology> {
    builder.with_io_type_filter(TypeFilter::KeepImportant).ok()?.build().ok()
}

/// How many steps up from the device the tree first covers all of `cpus`.
fn distance(topology: &Topology, cpus: &CpuSet, device: &str) -> u8 {
    let found = topology
        .os_devices()
        .find(|os| os.name().is_some_and(|name| name.to_bytes() == device.as_bytes()));
    let steps = found.and_then(|os| {
        os.ancestors().filter_map(|up| up.cpuset()).position(|set| set.includes(cpus))
    });
    steps.and_then(|steps| steps.try_into().ok()).unwrap_or(u8::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sets(mask: u32) -> String {
        ["cpuset", "complete_cpuset", "nodeset", "complete_nodeset"]
            .map(|set| format!("{set}=\"{mask:#x}\""))
            .join(" ")
    }

    /// A socket with one CPU and one card, all numbered `n`.
    fn socket(n: u32) -> String {
        let own = format!("os_index=\"{n}\" {}", sets(1 << n));
        format!(
            r#"<object type="Package" {own}><object type="NUMANode" {own}/><object type="PU" {own}/>
            <object type="OSDev" name="mlx5_{n}" osdev_type="3"/></object>"#
        )
    }

    #[test]
    fn a_card_on_the_ranks_own_socket_is_nearest() {
        let (all, sockets) = (sets(3), socket(0) + &socket(1));
        let xml = format!(
            r#"<topology version="2.0"><object type="Machine" {all}>{sockets}</object></topology>"#
        );
        let topology = with_devices(Topology::builder().from_xml(&xml).unwrap()).unwrap();
        let from = |cpu: usize| {
            let mut cpus = CpuSet::new();
            cpus.set(cpu);
            ["mlx5_0", "mlx5_1", "rxe0"].map(|device| distance(&topology, &cpus, device))
        };
        assert_eq!([from(0), from(1)], [[0, 1, u8::MAX], [1, 0, u8::MAX]]);
    }
}
