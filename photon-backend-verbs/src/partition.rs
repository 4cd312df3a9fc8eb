//! Which of a port's partition keys a rank uses.

use photon_core::{Result, error};
use photon_sys::settings::{Settings, wrong};

use crate::options::{DEVICE, PKEY};

/// The bit of a full member. Two limited members drop each other's packets.
const FULL: u16 = 0x8000;

/// An entry of a port's table of partition keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Partition {
    pub index: u16,
    pub key: u16,
}

/// Whether the user has named verbs or its ports, and so may know that the other hosts are full members.
fn is_asked_for(settings: &Settings) -> bool {
    settings.given().any(|(name, value)| {
        name == DEVICE.name || name == "PHOTON_BACKEND" && value.eq_ignore_ascii_case("verbs")
    })
}

impl Partition {
    /// The key that the settings name, or else the first of a full member, among the `keys` of `port`.
    pub fn choose(
        keys: impl Iterator<Item = (u16, u16)>,
        port: &str,
        settings: &Settings,
    ) -> Result<Self> {
        let wanted = settings.number(&PKEY)?.map(|key| key as u16);
        let is_wanted = |it: &Self| wanted.is_none_or(|key| key & !FULL == it.number());
        let mut others = Vec::new();
        for (index, key) in keys {
            let partition = Self { index, key };
            if is_wanted(&partition) && key & FULL != 0 {
                return Ok(partition);
            }
            others.push(partition);
        }
        let keys = Vec::from_iter(others.iter().map(|it| format!("{:#x}", it.key))).join(", ");
        match wanted {
            // Its peers may be full members.
            Some(key) => others.into_iter().find(is_wanted).ok_or_else(|| {
                wrong(&PKEY, &format!("{key:#x}"), format_args!("a key of {port}: {keys}"))
            }),
            None if others.is_empty() || is_asked_for(settings) => {
                Ok(others.first().copied().unwrap_or_default())
            }
            None => Err(error!(
                Unavailable,
                "it is only a limited member of its partitions ({keys}), and two of those cannot talk. \
                 Have the subnet manager make it a full member, or name the key in {} if all \
                 other hosts are",
                PKEY.name
            )),
        }
    }

    /// What all members have in common.
    pub fn number(self) -> u16 {
        self.key & !FULL
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(table: &[u16], named: &str) -> Result<(u16, u16), String> {
        let mut settings = Settings::default();
        settings.set(PKEY.name, named);
        let chosen = Partition::choose((0..).zip(table.iter().copied()), "mlx5_0:1", &settings);
        chosen.map(|it| (it.index, it.key)).map_err(|error| error.to_string())
    }

    #[test]
    fn the_first_key_of_a_full_member_is_chosen() {
        assert_eq!(chosen(&[0x7fff, 0x8001, 0x8002], ""), Ok((1, 0x8001)));
        assert_eq!(chosen(&[0xffff], ""), Ok((0, 0xffff)));
        let why = chosen(&[0x7fff], "").unwrap_err();
        assert!(why.contains("limited member of its partitions (0x7fff)"), "{why}");
    }

    #[test]
    fn a_limited_member_serves_a_job_that_asks_for_it() {
        for (name, value) in [("PHOTON_BACKEND", "Verbs"), (DEVICE.name, "mlx5_0")] {
            let mut settings = Settings::default();
            settings.set(name, value);
            let chosen = Partition::choose([(0, 0x7fff)].into_iter(), "mlx5_0:1", &settings);
            assert_eq!(chosen, Ok(Partition { index: 0, key: 0x7fff }));
        }
    }

    #[test]
    fn a_named_key_is_taken_with_the_best_membership_that_the_port_has() {
        assert_eq!(chosen(&[0xffff, 0x0001, 0x8001], "1"), Ok((2, 0x8001)));
        assert_eq!(chosen(&[0x7fff, 0x8001], "0xFFFF"), Ok((0, 0x7fff)));
        let why = chosen(&[0x7fff, 0x8001], "0x8002").unwrap_err();
        assert!(why.ends_with("a key of mlx5_0:1: 0x7fff, 0x8001"), "{why}");
    }
}
