//! Choosing this rank's network cards, and opening them.

use photon_core::Result;
use photon_core::backend::Backend;
use photon_sys::backend::Context;
use photon_sys::cards::{Card, Host, Kind, Libfabric, Offer, Seat};
use photon_sys::settings::Settings;

use crate::backends::{NETWORKS, Network};

/// The cards of the `backend` that `PHOTON_BACKEND` names, or for `auto` of all that it may take. This does not
/// load libfabric.
pub fn survey(backend: &str, settings: &Settings) -> Host {
    let is_meant = |name| name == backend || backend == "auto" && name != "dapl";
    let listed = NETWORKS.iter().filter(|network| is_meant(network.name));
    let libfabric = is_meant("fabric").then(|| {
        let (foreseen, settings) = (photon_backend_fabric::foresee(settings), settings.clone());
        let list = Box::new(move |one_host| photon_backend_fabric::cards(&settings, one_host));
        Libfabric { foreseen, list }
    });
    Host::new(listed.filter_map(|network| Some(network.cards?(settings))), libfabric)
}

/// The cards that a rank uses, all of one kind.
pub struct Plan {
    /// For each endpoint its own card, and then those that may serve it as further rails.
    pub endpoints: Vec<Vec<Card>>,
}

/// Chooses among the cards of `host`, given what all ranks offer.
pub fn choose<'a>(
    host: &mut Host,
    offers: impl IntoIterator<Item = &'a Offer>,
    context: &Context,
) -> Result<Plan> {
    let Context { local_rank: rank, local_size: ranks, endpoints, one_host, .. } = *context;
    let endpoints = host.choose(offers, Seat { rank, ranks, endpoints, one_host })?;
    Ok(Plan { endpoints })
}

impl Plan {
    /// The backend for all endpoints.
    pub fn open(&self, context: &Context) -> Result<Box<dyn Backend>> {
        match &self.endpoints[0][0] {
            // These have one card, and uGNI's keys leave rails no room.
            only @ Card { kind: Kind::Aries | Kind::Dapl, .. } => open(only, context),
            _ => photon_backend_rails::open(context, &self.endpoints, open),
        }
    }
}

/// Opens the backend of `card`, on that card alone.
pub fn open(card: &Card, context: &Context) -> Result<Box<dyn Backend>> {
    tracing::info!("taking the {} card {card}", card.kind);
    let mut context = context.clone();
    card.settings.iter().for_each(|(name, value)| context.settings.set(name, value));
    (Network::of(card.kind).open)(&context)
}
