//! The ranking of this host's cards, and a warning for those that it leaves idle.

use photon_sys::cards::{Kind, Ranked, RdmaPort, Subnet};
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Card {
    /// From 1, and the same for cards that take turns; none for one that a job would never take.
    pub place: Option<usize>,
    pub name: String,
    pub backend: &'static str,
    pub provider: Option<String>,
    pub kind: String,
    pub gigabits_per_second: Option<f64>,
    /// From this process's CPUs, where 10 is their own NUMA node.
    pub distance: u8,
    pub subnet: Option<String>,
    pub reason: String,
}

impl From<Ranked> for Card {
    fn from(Ranked { card, place, reason }: Ranked) -> Self {
        let megabits = card.merit.megabits;
        Self {
            place,
            backend: card.kind.backend(),
            kind: card.kind.to_string(),
            gigabits_per_second: (megabits > 0).then(|| f64::from(megabits) / 1000.0),
            distance: card.distance,
            subnet: (card.subnet != Subnet::Any).then(|| card.subnet.to_string()),
            name: card.name,
            provider: card.provider,
            reason,
        }
    }
}

/// A warning if traffic between hosts, which takes the `chosen` card, would pass active RDMA hardware by.
pub(super) fn idle_ports(ports: &[RdmaPort], chosen: Option<&Ranked>) -> Option<String> {
    let idle = ports.iter().filter(|port| port.active && port.kind != Kind::SoftRoce);
    let idle: Vec<_> = idle.collect();
    let instead = match chosen.map(|chosen| &chosen.card) {
        _ if idle.is_empty() => return None,
        Some(card) if card.kind == Kind::Tcp => format!("would take TCP on {card}"),
        Some(_) => return None,
        None => "has no route".to_owned(),
    };
    let remedy = match cfg!(feature = "verbs") {
        _ if idle[0].kind == Kind::Efa => "Install a libfabric that has the provider efa",
        true => "Set PHOTON_BACKEND to auto, and see what is said of verbs above",
        false => "Build with `--features verbs`, and leave PHOTON_BACKEND at auto",
    };
    let names =
        Vec::from_iter(idle.iter().map(|it| format!("{}:{}", it.device, it.port))).join(", ");
    Some(format!(
        "an active RDMA port would go unused ({names}): traffic between hosts {instead}. {remedy}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_active_port_is_a_warning_unless_the_route_is_rdma() {
        let port = |port, kind, active| {
            let (device, model) = ("mlx5_0".to_owned(), String::new());
            RdmaPort { device, port, kind, active, megabits: 0, model }
        };
        let ports =
            [port(1, Kind::Roce, true), port(2, Kind::Roce, false), port(3, Kind::SoftRoce, true)];
        let chosen = |kind| {
            let card = photon_sys::cards::Card::new(kind, "eth0");
            Ranked { card, place: Some(1), reason: String::new() }
        };
        let (tcp, rdma) = (chosen(Kind::Tcp), chosen(Kind::Roce));
        assert!(idle_ports(&ports, Some(&tcp)).unwrap().contains("unused (mlx5_0:1)"));
        assert!(idle_ports(&ports, None).unwrap().contains("no route"));
        assert_eq!(
            [idle_ports(&ports[1..], Some(&tcp)), idle_ports(&ports, Some(&rdma))],
            [None, None]
        );
    }
}
