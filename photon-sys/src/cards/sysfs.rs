//! What the kernel says of cards, with no library loaded and no device opened.

use std::path::{Path, PathBuf};

use rustix::thread::{CpuSet, sched_getaffinity};

use super::{Card, Kind, Merit};

/// The distance within one NUMA node.
pub const LOCAL: u8 = 10;

/// The speed of a card that only libfabric can tell: enough to have it asked.
const UNTOLD: u32 = u32::MAX;

/// `/sys`, as one rank sees it.
pub struct Sysfs {
    root: PathBuf,
    cpus: Option<CpuSet>,
}

/// A port of a device in `/sys/class/infiniband`.
#[derive(Clone, Debug)]
pub struct RdmaPort {
    /// Such as `mlx5_0`.
    pub device: String,
    /// From 1.
    pub port: u8,
    /// What the verbs backend would make of it, or else [`Kind::Efa`].
    pub kind: Kind,
    /// Whether it carries traffic.
    pub active: bool,
    /// The speed of its link.
    pub megabits: u32,
    /// The maker's name for the board.
    pub model: String,
}

impl Sysfs {
    /// This host's, for the CPUs that the calling thread may run on.
    pub fn here() -> Self {
        Self::at("/sys", sched_getaffinity(None).ok())
    }

    /// The tree at `root`, for a rank on these `cpus`, or else on any.
    pub fn at(root: impl Into<PathBuf>, cpus: Option<CpuSet>) -> Self {
        Self { root: root.into(), cpus }
    }

    fn read(&self, file: impl AsRef<Path>) -> String {
        std::fs::read_to_string(self.root.join(file)).unwrap_or_default().trim().to_owned()
    }

    fn list(&self, folder: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.root.join(folder)).into_iter().flatten().flatten();
        let mut names: Vec<_> =
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        names
    }

    /// From `device`, such as `class/net/eth0/device`, to the nearest NUMA node that the rank may run on.
    pub fn distance(&self, device: &str) -> u8 {
        const NODES: &str = "devices/system/node";
        let Ok(node) = self.read(format!("{device}/numa_node")).parse::<u32>() else {
            return LOCAL;
        };
        // A node's row has a column for each node that there is, whatever their numbers are.
        let is_node =
            |name: &String| name.strip_prefix("node").is_some_and(|n| number(n).is_some());
        let nodes = self.list(NODES).into_iter().filter(is_node);
        let row = self.read(format!("{NODES}/node{node}/distance"));
        let own = nodes
            .zip(row.split_whitespace())
            .filter(|(node, _)| self.runs_on(&self.read(format!("{NODES}/{node}/cpulist"))));
        own.filter_map(|(_, distance)| distance.parse().ok()).min().unwrap_or(LOCAL)
    }

    /// Whether the rank may run on any CPU of a list such as `0-15,32-47`.
    fn runs_on(&self, list: &str) -> bool {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(number(first)?..=number(last)?.min(CpuSet::MAX_CPU - 1))
        };
        let mut cpus = list.split(',').filter_map(range).flatten();
        cpus.any(|cpu| self.cpus.is_none_or(|own| own.is_set(cpu)))
    }

    /// Every port of every RDMA device, whether or not a backend could open it.
    pub fn rdma_ports(&self) -> Vec<RdmaPort> {
        let mut ports = Vec::new();
        for device in self.list("class/infiniband") {
            let folder = format!("class/infiniband/{device}");
            let driver = std::fs::read_link(self.root.join(&folder).join("device/driver"));
            let driver = driver.unwrap_or_default();
            let driver = driver.file_name().and_then(|name| name.to_str()).unwrap_or_default();
            let description = self.read(format!("{folder}/node_desc"));
            for port in self.list(&format!("{folder}/ports")) {
                let fact = |name| self.read(format!("{folder}/ports/{port}/{name}"));
                let kind = match driver {
                    "efa" => Kind::Efa,
                    _ if ["rxe", "Software iWARP stack"].contains(&&*description) => Kind::SoftRoce,
                    _ if driver.starts_with("hfi") => Kind::OmniPathVerbs,
                    _ if fact("link_layer") == "InfiniBand" => Kind::InfiniBand,
                    _ => Kind::Roce,
                };
                // Such as `2.5 Gb/sec (1X SDR)`.
                let gigabits = fact("rate").split(' ').next().and_then(|n| n.parse::<f32>().ok());
                ports.push(RdmaPort {
                    device: device.clone(),
                    port: port.parse().unwrap_or(0),
                    kind,
                    active: fact("state").ends_with(" ACTIVE"),
                    megabits: (1000.0 * gigabits.unwrap_or(0.0)) as u32,
                    model: self.read(format!("{folder}/board_id")),
                });
            }
        }
        ports
    }

    /// The cards that libfabric should have a provider for, other than network interfaces.
    pub fn foresee_libfabric(&self) -> Vec<Card> {
        let card = |kind, name: &str, megabits| Card {
            merit: Merit { megabits, ..Merit::default() },
            ..Card::new(kind, name)
        };
        let slingshot = self.list("class/cxi");
        let mut cards: Vec<_> =
            slingshot.iter().map(|name| card(Kind::Slingshot, name, UNTOLD)).collect();
        for port in self.rdma_ports().into_iter().filter(|port| port.active) {
            let (own, megabits): (&[_], _) = match port.kind {
                Kind::Efa => (&[Kind::Efa], UNTOLD),
                Kind::OmniPathVerbs => (&[Kind::Opx, Kind::Psm2], port.megabits),
                _ => (&[], port.megabits),
            };
            let kinds = own.iter().copied().chain(port.kind.through_libfabric());
            cards.extend(kinds.map(|kind| card(kind, &port.device, megabits)));
        }
        cards
    }
}

fn number(text: &str) -> Option<usize> {
    text.parse().ok()
}
