//! Which port of which device, and which of its GIDs, a rank uses.

use std::cmp::Reverse;
use std::fmt;
use std::net::Ipv6Addr;

use photon_core::{Result, error};
use photon_sys::settings::{Settings, wrong};

use crate::options::{DEVICE, GID_INDEX};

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
#[derive(Clone, Debug, Default)]
pub(crate) struct Candidate {
    pub device: String,
    pub port: u8,
    /// Why it cannot be used.
    pub problem: Option<String>,
    /// Whether the kernel plays the card's part.
    pub software: bool,
    pub ethernet: bool,
    pub gigabits: u32,
    pub gids: Vec<Gid>,
}

impl Candidate {
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.port)
    }

    /// C programs give several names, joined by `+`.
    fn is_called(&self, names: &str) -> bool {
        let own = [&self.device, &self.name()];
        names.split('+').any(|name| own.iter().any(|own| name.eq_ignore_ascii_case(own)))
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

/// The place in `ports` of the one to use. `distance` says how far a device is from this rank,
/// and is asked only if that decides.
pub(crate) fn choose(
    ports: &[Candidate],
    settings: &Settings,
    mut distance: impl FnMut(&str) -> u8,
) -> Result<usize> {
    let wanted = settings.text(&DEVICE);
    let named = || {
        ports.iter().enumerate().filter(|(_, port)| wanted.is_none_or(|name| port.is_called(name)))
    };
    if let (Some(name), None) = (wanted, named().next()) {
        let names = list(ports.iter().map(Candidate::name));
        return Err(wrong(&DEVICE, name, format_args!("one of {names}")));
    }
    // All ranks must end up on one network, so its kind and speed count before nearness.
    let merit = |port: &Candidate| {
        let hinted = settings.hint(&DEVICE).is_some_and(|name| port.is_called(name));
        let scope = port.gids.iter().map(Gid::scope).min().unwrap_or(u8::MAX);
        (!hinted, port.software, port.ethernet, scope > 1, Reverse(port.gigabits))
    };
    let usable = || named().filter(|(_, port)| port.problem.is_none());
    let best = usable().map(|(_, port)| merit(port)).min();
    let equals: Vec<_> = usable().filter(|(_, port)| Some(merit(port)) == best).collect();
    let nearest = match equals[..] {
        [only] => Some(only),
        _ => equals.into_iter().min_by_key(|(_, port)| distance(&port.device)),
    };
    nearest.map(|(place, _)| place).ok_or_else(|| {
        let problems = named()
            .filter_map(|(_, port)| Some(format!("{}: {}", port.name(), port.problem.as_ref()?)));
        error!(
            Unavailable,
            "no verbs port can be used. {}",
            problems.collect::<Vec<_>>().join(". ")
        )
    })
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
            device: "mlx5_0".into(),
            port: 1,
            gids: table.iter().map(gid).collect(),
            ..Candidate::default()
        }
    }

    fn port(device: &str, gigabits: u32) -> Candidate {
        Candidate {
            device: device.into(),
            gigabits,
            ..with_gids(&[(0, "::ffff:10.0.0.1", RoceV2)])
        }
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
        let best = |ports: &[_]| choose(ports, &Settings::default(), |_| unreachable!()).unwrap();
        assert_eq!(best(&[down("a"), port("b", 25), port("c", 100)]), 2);
        assert_eq!(best(&[Candidate { software: true, ..port("rxe0", 400) }, port("b", 25)]), 1);
        assert_eq!(best(&[Candidate { ethernet: true, ..port("a", 400) }, port("b", 100)]), 1);
        let unconfigured = Candidate { gigabits: 400, ..with_gids(&[(0, "fe80::1", RoceV2)]) };
        assert_eq!(best(&[unconfigured, port("b", 100)]), 1);
    }

    #[test]
    fn the_nearest_of_equal_ports_is_chosen() {
        let ports = [port("far", 400), port("near", 400), port("slow", 25)];
        assert_eq!(choose(&ports, &Settings::default(), |name| u8::from(name == "far")), Ok(1));
    }

    #[test]
    fn a_named_device_is_used_or_refused_with_the_reason() {
        let ports =
            [port("a", 400), port("b", 25), Candidate { port: 2, ..port("b", 25) }, down("c")];
        let named =
            |name| choose(&ports, &given(DEVICE.name, name), |_| 0).map_err(|e| e.to_string());
        assert_eq!([named("b"), named("B:2")], [Ok(1), Ok(2)]);
        assert!(named("c").unwrap_err().ends_with("c:1: it is down"));
        assert!(named("d").unwrap_err().ends_with("one of a:1, b:1, b:2, c:1"));
    }

    #[test]
    fn a_hint_counts_only_if_it_works_and_nothing_is_set() {
        let ports = [port("a", 400), port("b", 25), down("c")];
        for (set, hint, chosen) in [("", "x+b", 1), ("", "c", 0), ("", "d", 0), ("a", "b", 0)] {
            let mut settings = given(DEVICE.name, set);
            settings.set_hint(DEVICE.name, hint);
            assert_eq!(choose(&ports, &settings, |_| 0), Ok(chosen), "{set:?} {hint:?}");
        }
    }
}
