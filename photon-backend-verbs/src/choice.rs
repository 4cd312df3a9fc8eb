//! The ports as cards to choose from, and which of its GIDs a port uses.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use photon_core::{ErrorKind, Result, error};
use photon_sys::cards::{self, Card, Kind, LOCAL, Merit, Reach, Subnet};
use photon_sys::settings::{Settings, wrong};

use crate::options::{DEVICE, GID_INDEX};
use crate::partition::Partition;

/// The wire protocol that a GID stands for, the best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Protocol {
    InfiniBand,
    RoceV2,
    RoceV1,
}

/// An entry of a port's GID table that is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    pub protocol: Protocol,
}

impl Gid {
    /// Lower is better: an address that routers forward, and IPv4, which clusters configure.
    fn scope(&self) -> u8 {
        match self.address.to_ipv4_mapped() {
            _ if self.protocol == Protocol::InfiniBand => 0,
            Some(v4) if !v4.is_link_local() => 0,
            None if !self.address.is_unicast_link_local() => 1,
            Some(_) => 2,
            None => 3,
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protocol = match self.protocol {
            Protocol::InfiniBand => "InfiniBand",
            Protocol::RoceV2 => "RoCE v2",
            Protocol::RoceV1 => "RoCE v1",
        };
        write!(f, "{} ({}, {protocol})", self.index, self.address.to_canonical())
    }
}

/// One port of one device.
#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    pub device: String,
    pub port: u8,
    /// `None` if it is not one for this backend, as iWARP and EFA are not.
    pub kind: Option<Kind>,
    /// Why it cannot be used.
    pub problem: Option<String>,
    pub megabits: u32,
    pub model: String,
    pub distance: u8,
    /// The LID of its subnet's manager.
    pub manager: u16,
    pub partition: Result<Partition>,
    pub gids: Vec<Gid>,
}

impl Candidate {
    pub fn new(device: &str, port: u8, kind: Option<Kind>) -> Self {
        Self {
            device: device.to_owned(),
            port,
            kind,
            problem: None,
            megabits: 0,
            model: String::new(),
            distance: LOCAL,
            manager: 0,
            partition: Ok(Partition::default()),
            gids: Vec::new(),
        }
    }

    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.port)
    }

    pub fn is_ethernet(&self) -> bool {
        matches!(self.kind, Some(Kind::Roce | Kind::SoftRoce))
    }

    /// Its GID and its partition, if it has those that the settings ask for.
    pub fn address(&self, settings: &Settings) -> Result<(Gid, Partition)> {
        if let Some(problem) = &self.problem {
            return Err(error!(Unavailable, "{problem}"));
        }
        Ok((self.gid(settings)?, self.partition.clone()?))
    }

    fn card(&self, settings: &Settings, subnet_of: impl Fn(IpAddr) -> Subnet) -> Option<Card> {
        let mut card = Card::new(self.kind?, self.name());
        card.merit = Merit { megabits: self.megabits, ..Merit::default() };
        card.distance = self.distance;
        card.settings = vec![(DEVICE.name, self.name())];
        match self.address(settings) {
            Err(error) => card.problem = Some(error.to_string()),
            Ok((gid, _)) if self.is_ethernet() => {
                let ip = gid.address.to_canonical();
                card.subnet = subnet_of(ip);
                (card.merit.reach, card.merit.ipv4) = (Reach::of_card(ip), ip.is_ipv4());
            }
            Ok((gid, partition)) => {
                let (prefix, partition) =
                    ((gid.address.to_bits() >> 64) as u64, partition.number());
                card.subnet = Subnet::InfiniBand { prefix, manager: self.manager, partition };
            }
        }
        Some(card)
    }

    /// The GID that the settings name, or else the best.
    pub fn gid(&self, settings: &Settings) -> Result<Gid> {
        let Some(index) = settings.number(&GID_INDEX)? else {
            let best = self.gids.iter().min_by_key(|gid| (gid.protocol, gid.scope(), gid.index));
            return best.copied().ok_or_else(|| {
                error!(
                    Unavailable,
                    "{} has no GID. Give its network interface an address",
                    self.name()
                )
            });
        };
        self.gids.iter().copied().find(|gid| u64::from(gid.index) == index).ok_or_else(|| {
            let entries = list(self.gids.iter().map(Gid::to_string));
            wrong(
                &GID_INDEX,
                &index.to_string(),
                format_args!("a GID of {}: {entries}", self.name()),
            )
        })
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

/// Whether the port `name` is among `list`, by itself or by its device.
fn is_among(list: &str, name: &str) -> bool {
    let own = [name, name.rsplit_once(':').map_or(name, |(device, _)| device)];
    cards::names(list).any(|wanted| own.iter().any(|own| wanted.eq_ignore_ascii_case(own)))
}

/// The `ports` that this backend can drive. Those that the settings rule out have a problem.
pub(crate) fn cards(ports: &[Candidate], settings: &Settings) -> Result<Vec<Card>> {
    let subnet_of = Subnet::of_addresses();
    let wanted = settings.text(&DEVICE);
    let named =
        || ports.iter().filter(|port| wanted.is_none_or(|list| is_among(list, &port.name())));
    if named().all(|port| port.address(settings).is_err()) {
        let mut errors = named().filter_map(|port| port.address(settings).err());
        if let Some(wrong) = errors.find(|error| error.kind() == ErrorKind::Setting) {
            return Err(wrong);
        }
        let problem =
            |port: &Candidate| Some(format!("{}: {}", port.name(), port.address(settings).err()?));
        let problems = named().filter_map(problem).collect::<Vec<_>>().join(". ");
        match wanted.filter(|_| ports.iter().any(|port| port.problem.is_none())) {
            Some(name) if problems.is_empty() => {
                let names = list(ports.iter().map(Candidate::name));
                return Err(wrong(&DEVICE, name, format_args!("one of {names}")));
            }
            Some(name) => {
                return Err(wrong(&DEVICE, name, format_args!("a usable port. {problems}")));
            }
            None if ports.iter().all(|port| port.kind.is_none()) => {
                return Err(error!(Unavailable, "no verbs port can be used. {problems}"));
            }
            None => {}
        }
    }

    let card = |port: &Candidate| {
        let mut card = port.card(settings, &subnet_of)?;
        let is_alike = |other: &&Candidate| other.problem.is_none() && other.model == port.model;
        card.merit.alike = ports.iter().filter(is_alike).count().try_into().unwrap_or(u8::MAX);
        card.merit.named = wanted.is_some_and(|list| is_among(list, &card.name));
        Some(card)
    };
    let mut cards: Vec<_> = ports.iter().filter_map(card).collect();
    cards::narrow(&mut cards, "PHOTON_VERBS_DEVICE names another", |card| card.merit.named);
    if let Some(hint) = settings.hint(&DEVICE) {
        cards::narrow(&mut cards, "the program names another", |card| is_among(hint, &card.name));
    }
    Ok(cards)
}

/// The place in `ports` of the one that the settings name, or else of the best.
pub(crate) fn choose(ports: &[Candidate], settings: &Settings) -> Result<usize> {
    let chosen = cards::first_choice(cards(ports, settings)?)?;
    Ok(ports.iter().take_while(|port| port.name() != chosen.name).count())
}

#[cfg(test)]
mod tests {
    use super::Protocol::{InfiniBand, RoceV1, RoceV2};
    use super::*;

    fn with_gids(table: &[(u8, &str, Protocol)]) -> Candidate {
        let gid = |&(index, text, protocol): &(u8, &str, _)| Gid {
            index,
            address: text.parse().unwrap(),
            protocol,
        };
        Candidate {
            gids: table.iter().map(gid).collect(),
            ..Candidate::new("mlx5_0", 1, Some(Kind::Roce))
        }
    }

    fn port(device: &str, gigabits: u32) -> Candidate {
        Candidate {
            device: device.into(),
            megabits: 1000 * gigabits,
            ..with_gids(&[(0, "::ffff:192.0.2.77", RoceV2)])
        }
    }

    fn infiniband(device: &str, gigabits: u32) -> Candidate {
        let gids = with_gids(&[(0, "fe80::1", InfiniBand)]).gids;
        Candidate { kind: Some(Kind::InfiniBand), gids, ..port(device, gigabits) }
    }

    fn down(device: &str) -> Candidate {
        Candidate { problem: Some("it is down".into()), ..port(device, 400) }
    }

    fn given(name: &str, value: &str) -> Settings {
        let mut settings = Settings::default();
        settings.set(name, value);
        settings
    }

    #[test]
    fn a_usable_gid_is_chosen_from_any_table() {
        let (local, v4, v6) = ("fe80::1", "::ffff:10.0.0.1", "fd00::1");
        let best = |table: &[_]| with_gids(table).gid(&Settings::default()).unwrap().index;
        assert_eq!(
            best(&[(0, local, RoceV1), (1, local, RoceV2), (2, v4, RoceV1), (3, v4, RoceV2)]),
            3
        );
        assert_eq!(best(&[(0, local, RoceV1), (1, local, RoceV2)]), 1);
        assert_eq!(best(&[(0, local, RoceV1), (7, v4, RoceV1)]), 7);
        assert_eq!(best(&[(1, local, RoceV2), (5, v6, RoceV2), (200, v4, RoceV2)]), 200);
        assert_eq!(best(&[(1, "::ffff:169.254.0.9", RoceV2), (5, v6, RoceV2)]), 5);
        assert_eq!(best(&[(0, local, InfiniBand), (1, v6, InfiniBand)]), 0);
        let error = with_gids(&[]).gid(&Settings::default()).unwrap_err();
        assert!(error.to_string().contains("mlx5_0:1 has no GID"));
    }

    #[test]
    fn a_gid_index_overrides_and_a_bad_one_lists_the_candidates() {
        let port = with_gids(&[(0, "fe80::1", RoceV1), (3, "::ffff:10.0.0.1", RoceV2)]);
        assert_eq!(port.gid(&given(GID_INDEX.name, "0")).unwrap().index, 0);
        assert_eq!(
            port.gid(&given(GID_INDEX.name, "2")).unwrap_err().to_string(),
            "PHOTON_VERBS_GID_INDEX is \"2\", but must be a GID of mlx5_0:1: \
             0 (fe80::1, RoCE v1), 3 (10.0.0.1, RoCE v2)"
        );
    }

    #[test]
    fn the_kind_and_speed_of_a_port_count_before_its_nearness() {
        let best = |first: Candidate, second: Candidate| {
            let ports = [first, Candidate { distance: 32, ..second }];
            choose(&ports, &Settings::default()).unwrap()
        };
        assert_eq!(best(down("a"), port("b", 25)), 1);
        assert_eq!(best(port("a", 25), port("b", 100)), 1);
        assert_eq!(
            best(Candidate { kind: Some(Kind::SoftRoce), ..port("a", 400) }, port("b", 25)),
            1
        );
        assert_eq!(best(port("a", 400), infiniband("b", 100)), 1);
        let unconfigured = Candidate { megabits: 400_000, ..with_gids(&[(0, "fe80::1", RoceV2)]) };
        assert_eq!(best(unconfigured, port("b", 100)), 1);
    }

    #[test]
    fn the_nearest_of_equal_ports_is_chosen() {
        let far = Candidate { distance: 21, ..infiniband("a", 400) };
        let ports = [far, infiniband("b", 400), infiniband("c", 25)];
        assert_eq!(choose(&ports, &Settings::default()), Ok(1));
    }

    #[test]
    fn a_port_is_in_the_subnet_of_its_prefix_manager_and_partition() {
        let partition = Ok(Partition { index: 1, key: 0x8001 });
        let port = Candidate { manager: 7, partition, ..infiniband("a", 400) };
        let subnet = cards(&[port], &Settings::default()).unwrap()[0].subnet;
        assert_eq!(subnet.to_string(), "fe80::/64, manager 7, partition 0x1");
    }

    #[test]
    fn the_commonest_model_is_taken_for_the_jobs_own() {
        let storage = Candidate { model: "two ports".into(), ..infiniband("a", 400) };
        let ports = [storage, infiniband("b", 400), infiniband("c", 400)];
        assert_eq!(choose(&ports, &Settings::default()), Ok(1));
    }

    #[test]
    fn a_named_device_is_used_or_refused_with_the_reason() {
        let ports =
            [port("a", 400), port("b", 25), Candidate { port: 2, ..port("b", 25) }, down("c")];
        let named = |name| choose(&ports, &given(DEVICE.name, name)).map_err(|e| e.to_string());
        assert_eq!([named("b"), named("B:2"), named("c, b:2")], [Ok(1), Ok(2), Ok(2)]);
        assert!(named("c").unwrap_err().ends_with("c:1: it is down"));
        assert!(named("d").unwrap_err().ends_with("one of a:1, b:1, b:2, c:1"));
    }

    #[test]
    fn a_hint_counts_only_if_it_works_and_nothing_is_set() {
        let ports = [port("a", 400), port("b", 25), down("c")];
        for (set, hint, chosen) in [("", "x+b", 1), ("", "c", 0), ("", "d", 0), ("a", "b", 0)] {
            let mut settings = given(DEVICE.name, set);
            settings.set_hint(DEVICE.name, hint);
            assert_eq!(choose(&ports, &settings), Ok(chosen), "{set:?} {hint:?}");
        }
    }
}
