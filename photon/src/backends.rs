//! The network backends that are linked in.

use photon_core::Result;
use photon_core::backend::{Backend, Device};
use photon_sys::backend::Context;
use photon_sys::cards::{Card, Kind};
use photon_sys::settings::{Setting, Settings};

type Cards = fn(&Settings) -> Result<Vec<Card>>;

/// What a backend crate exports.
pub struct Network {
    /// Its value of `PHOTON_BACKEND`.
    pub name: &'static str,
    /// Its variables.
    pub settings: &'static [Setting],
    /// Lists its devices, or says why there are none.
    pub survey: fn(&Settings) -> Result<Vec<Device>>,
    /// Lists the cards that it can drive. libfabric is too slow to load for that, and is [asked later](crate::cards::survey).
    pub(crate) cards: Option<Cards>,
    /// Opens it.
    pub open: fn(&Context) -> Result<Box<dyn Backend>>,
}

macro_rules! network {
    ($name:literal, $backend:ident, $cards:expr) => {
        Network {
            name: $name,
            settings: $backend::SETTINGS,
            survey: $backend::survey,
            cards: $cards,
            open: $backend::open,
        }
    };
}

/// Every network backend.
pub const NETWORKS: &[Network] = &[
    network!("verbs", photon_backend_verbs, Some(photon_backend_verbs::cards)),
    network!("ugni", photon_backend_ugni, Some(ugni_cards)),
    network!("fabric", photon_backend_fabric, None),
    // The adapters of dat.conf are names for cards, and only opening one tells what it is.
    network!("dapl", photon_backend_dapl, Some(|_| Ok(vec![Card::new(Kind::Dapl, "dat.conf")]))),
];

impl Network {
    /// The one that drives cards of this `kind`.
    pub(crate) fn of(kind: Kind) -> &'static Self {
        let found = NETWORKS.iter().find(|network| network.name == kind.backend());
        found.expect("every kind of card has its backend")
    }
}

fn ugni_cards(settings: &Settings) -> Result<Vec<Card>> {
    let card = |nic: Device| Card { problem: nic.problem, ..Card::new(Kind::Aries, nic.name) };
    Ok(photon_backend_ugni::survey(settings)?.into_iter().map(card).collect())
}
