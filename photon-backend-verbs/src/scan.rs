//! Finding and describing this host's ports.

use ibverbs_sys::{IBV_LINK_LAYER_ETHERNET, ibv_port_state};
use photon_core::backend::{Attribute, Device};
use photon_core::{Result, error, make};
use photon_sys::cards::{Card, Kind, RdmaPort, Sysfs, names};
use photon_sys::settings::{Settings, size_text};
use rustix::process::{Resource, getrlimit};

use crate::choice::{self, Candidate, Gid};
use crate::ibv::{self, PortFacts};
use crate::options::DEVICE;
use crate::partition::Partition;

/// The vendor of Soft-RoCE.
pub(crate) const SOFT_ROCE: u32 = 0xff_ffff;

struct Machine {
    devices: Vec<ibv::Context>,
    ports: Vec<Candidate>,
    /// For each port, its device's place in `devices` if that opened.
    found: Vec<Option<(usize, PortFacts)>>,
}

/// Opens the devices of the ports in the list `only`, or else all.
fn scan(settings: &Settings, only: Option<&str>) -> Result<Machine> {
    let none = |why: &str| {
        error!(
            Unavailable,
            "libibverbs finds no RDMA device{why}. `ibv_devices` must list one: load its driver, \
             install ibverbs-providers, and give a container /dev/infiniband"
        )
    };
    let sysfs = Sysfs::here();
    let known = sysfs.rdma_ports();
    let known = |device: &str, port| known.iter().find(|it| it.device == device && it.port == port);
    let broken = |device: &str, port, problem| {
        let kind = known(device, port).map_or(Kind::InfiniBand, |known| known.kind);
        let kind = Some(kind).filter(|&kind| kind != Kind::Efa);
        (Candidate { problem: Some(problem), ..Candidate::new(device, port, kind) }, None)
    };
    let (mut devices, mut ports) = (Vec::new(), Vec::new());
    let wanted = |device: &str| {
        let mut devices = only.into_iter().flat_map(names).filter_map(|it| it.split(':').next());
        devices.any(|name| name.eq_ignore_ascii_case(device))
    };
    for opened in ibv::Context::open_all(wanted).map_err(|error| none(&format!(" ({error})")))? {
        match opened {
            Ok(device) => {
                let distance = sysfs.distance(&format!("class/infiniband/{}/device", device.name));
                ports.extend((1..=device.limits.phys_port_cnt).map(
                    |port| match device.port(port) {
                        Ok(facts) => {
                            let known = known(&device.name, port);
                            let port = candidate(&device, port, &facts, known, settings);
                            (Candidate { distance, ..port }, Some((devices.len(), facts)))
                        }
                        Err(error) => {
                            broken(&device.name, port, format!("it cannot be queried: {error}"))
                        }
                    },
                ));
                devices.push(device);
            }
            Err((name, error)) => {
                let problem = format!(
                    "it cannot be opened: {error}. Check access to /dev/infiniband, and `ulimit -l`"
                );
                ports.push(broken(&name, 1, problem));
            }
        }
    }
    let (ports, found): (Vec<_>, _) = ports.into_iter().unzip();
    if ports.is_empty() { Err(none("")) } else { Ok(Machine { devices, ports, found }) }
}

fn candidate(
    device: &ibv::Context,
    port: u8,
    facts: &PortFacts,
    known: Option<&RdmaPort>,
    settings: &Settings,
) -> Candidate {
    let kind = match known.map(|known| known.kind) {
        _ if !device.infiniband_transport || device.limits.max_srq == 0 => None,
        _ if device.limits.vendor_id == SOFT_ROCE => Some(Kind::SoftRoce),
        _ if u32::from(facts.link_layer) == IBV_LINK_LAYER_ETHERNET => Some(Kind::Roce),
        Some(Kind::OmniPathVerbs) => Some(Kind::OmniPathVerbs),
        _ => Some(Kind::InfiniBand),
    };
    let gids = device.gids(port, facts);
    let problem = match facts.state {
        _ if kind.is_none() => Some(
            "it lacks InfiniBand's transport or shared receive queues. Use PHOTON_BACKEND=fabric",
        ),
        ibv_port_state::IBV_PORT_ACTIVE if gids.is_empty() => {
            Some("it has no GID. Give its network interface an address")
        }
        ibv_port_state::IBV_PORT_ACTIVE => None,
        ibv_port_state::IBV_PORT_INIT | ibv_port_state::IBV_PORT_ARMED => {
            Some("it is not active yet. Start a subnet manager")
        }
        _ => Some("it is down. Check its cable and its network interface"),
    };
    // Both fields have one bit set, whose place says which. The kernel's own figure knows newer speeds too.
    let pick =
        |bits: u8, table: &[u32]| table.get(bits.trailing_zeros() as usize).copied().unwrap_or(0);
    let lane = pick(facts.active_speed, &[25, 50, 100, 100, 140, 250, 500, 1000]);
    let reckoned = 100 * lane * pick(facts.active_width, &[1, 4, 8, 12, 2]);
    let new = Candidate::new(&device.name, port, kind);
    Candidate {
        problem: problem.map(str::to_owned),
        megabits: known.map_or(0, |known| known.megabits).max(reckoned),
        model: known.map(|known| known.model.clone()).unwrap_or_default(),
        manager: facts.sm_lid,
        partition: Partition::choose(device.partition_keys(port, facts), &new.name(), settings),
        gids,
        ..new
    }
}

/// Opens the device of the port that the settings name, or else of the best.
pub(crate) fn chosen(settings: &Settings) -> Result<(ibv::Context, Candidate, PortFacts)> {
    let Machine { mut devices, mut ports, found } = scan(settings, settings.text(&DEVICE))?;
    let chosen = choice::choose(&ports, settings)?;
    let port = ports.swap_remove(chosen);
    let (device, facts) =
        found[chosen].ok_or_else(|| error!(Unavailable, "{} cannot be opened", port.name()))?;
    Ok((devices.swap_remove(device), port, facts))
}

pub(crate) fn describe(
    device: &ibv::Context,
    port: &Candidate,
    gid: Option<Gid>,
    mtu: u32,
) -> Vec<Attribute> {
    let mut attributes = vec![
        make::fixed("link_layer", if port.is_ethernet() { "Ethernet" } else { "InfiniBand" }),
        make::fixed("gigabits_per_second", port.megabits / 1000),
        make::fixed("mtu", 128 << mtu),
        make::fixed("max_queue_pairs", device.limits.max_qp),
        make::fixed("max_completions", device.limits.max_cqe),
        make::fixed("max_registrations", device.limits.max_mr),
        make::fixed(
            "locked_memory_limit",
            getrlimit(Resource::Memlock).current.map_or("unlimited".into(), size_text),
        ),
    ];
    if let Some(gid) = gid {
        attributes.push(make::fixed("gid_index", gid.index));
        attributes.push(make::fixed("gid", gid.address.to_canonical()));
    }
    attributes
}

/// The ports that this backend can drive.
pub fn cards(settings: &Settings) -> Result<Vec<Card>> {
    choice::cards(&scan(settings, None)?.ports, settings)
}

/// Lists every port of every device, beginning with the one that [`open`](crate::open) would take.
pub fn survey(settings: &Settings) -> Result<Vec<Device>> {
    let Machine { devices, ports, found } = scan(settings, None)?;
    let chosen = choice::choose(&ports, settings);
    let report = |(port, found): (Candidate, Option<(usize, PortFacts)>)| {
        let mut attributes = found.map_or(Vec::new(), |(device, facts)| {
            describe(&devices[device], &port, port.gid(settings).ok(), facts.active_mtu)
        });
        attributes.extend(found.and_then(|(device, facts)| {
            let datagrams = crate::backend::datagrams(&devices[device], &port, &facts, settings);
            Some(datagrams.ok()?.0.attribute())
        }));
        let table: Vec<_> = port.gids.iter().map(Gid::to_string).collect();
        attributes.push(make::fixed("gid_table", table.join(", ")));
        let problem = port.address(settings).err().map(|error| error.to_string());
        Device {
            name: port.name(),
            rdma: problem.is_none(),
            problem,
            capabilities: None,
            attributes,
        }
    };
    let mut reports: Vec<_> = ports.into_iter().zip(found).map(report).collect();
    chosen.into_iter().for_each(|chosen| reports[..=chosen].rotate_right(1));
    Ok(reports)
}
