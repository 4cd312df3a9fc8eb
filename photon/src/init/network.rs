//! Choosing and opening the job's network.

use std::sync::Arc;

use photon_core::Result;
use photon_core::backend::{Backend, Port};
use photon_sys::backend::Context;

use super::roster::Roster;
use super::{Opener, Own};
use crate::cards;
use crate::handshake::Offer;

pub struct Network {
    // Before the backend, which has to outlive them.
    pub ports: Vec<Box<dyn Port>>,
    pub backend: Arc<dyn Backend>,
}

impl Network {
    pub fn open(
        context: &Context,
        given: Option<Opener<'_>>,
        own: &Own,
        roster: &Roster,
    ) -> Result<Self> {
        let backend = match given {
            Some(open) => open(context),
            None => {
                cards::choose(&mut own.cards.borrow_mut(), &roster.cards, context)?.open(context)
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
