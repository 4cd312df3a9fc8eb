//! Choosing and opening the job's network.

use std::sync::Arc;

use photon_backend_fabric::subnets;
use photon_core::Result;
use photon_core::backend::{Backend, Port};
use photon_sys::backend::Context;
use photon_sys::settings::Settings;

use super::roster::Roster;
use super::{Opener, Own};
use crate::backends::{self, NETWORKS};
use crate::handshake::{Networks, Offer};

/// What this rank could use, if the job may have to choose within that value of `PHOTON_BACKEND`. The job may yet
/// turn out to be on one host.
pub fn survey(backend: Option<&str>, settings: &Settings) -> Networks {
    match backend {
        Some("auto") => (backends::usable(settings), subnets::candidates(settings)),
        Some("fabric") => (0, subnets::candidates(settings)),
        _ => Networks::default(),
    }
}

pub struct Network {
    // Before the backend, which has to outlive them.
    pub ports: Vec<Box<dyn Port>>,
    pub backend: Arc<dyn Backend>,
}

impl Network {
    pub fn open(
        context: &Context,
        name: &str,
        given: Option<Opener<'_>>,
        own: &Own,
        roster: &Roster,
    ) -> Result<Self> {
        let backend = match (given, NETWORKS.iter().find(|network| network.name == name)) {
            (Some(open), _) => open(context),
            (None, Some(named)) if context.one_host || name != "fabric" => (named.open)(context),
            (None, named) => {
                let mut context = context.clone();
                let (usable, hosts): (Vec<u32>, Vec<_>) = roster.networks.iter().cloned().unzip();
                let own = roster.networks.range(..&own.hello.networks).count();
                subnets::agree(&hosts, own, &mut context.settings);
                let best = backends::best(usable.iter().fold(!0, |all, one| all & one));
                (named.unwrap_or(best).open)(&context)
            }
        }?;
        let ports = (0..context.endpoints).map(|index| backend.open_port(index));
        Ok(Self { ports: ports.collect::<Result<_>>()?, backend: backend.into() })
    }

    pub fn offer(&self) -> Offer {
        Offer {
            agreed: agreed(&*self.backend).into_iter().map(|(_, value)| value).collect(),
            capabilities: self.backend.capabilities(),
            datagrams: self.backend.datagrams(),
        }
    }
}

/// What must be the same on every rank, and its value here.
pub fn agreed(backend: &dyn Backend) -> Vec<(String, String)> {
    let provider = backend.attributes().into_iter().find(|it| it.name == "provider");
    let common = [
        ("the backend (PHOTON_BACKEND)".into(), backend.name().into()),
        (
            "the provider (PHOTON_FABRIC_PROVIDER or PHOTON_DAPL_ADAPTER)".into(),
            provider.map(|attribute| attribute.value).unwrap_or_default(),
        ),
    ];
    common.into_iter().chain(backend.agreed()).collect()
}
