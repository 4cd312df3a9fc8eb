//! The proxy's settings, and the cards that a proxy lends.

use std::path::PathBuf;

use photon_backend_rails::RAILS;
use photon_core::Result;
use photon_core::backend::Backend;
use photon_proxy::{Address, Choice, Network};
use photon_sys::backend::Context;
use photon_sys::cards::{Offer, Seat};
use photon_sys::settings::{Kind, Setting, Settings, wrong};

use crate::cards;
use crate::config::BACKEND;

pub const PROXY: Setting = Setting {
    name: "PHOTON_PROXY",
    default: "no",
    kind: Kind::Text,
    help: "use the network through a neighbour (yes), or through the `photon proxy` at this path or @NAME",
};
pub const FOLDER: Setting = Setting {
    name: "PHOTON_PROXY_FOLDER",
    default: "/dev/shm",
    kind: Kind::Text,
    help: "where a rank meets a neighbour that serves it from another network namespace",
};

/// Through whom a rank asks to use the network.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Proxy {
    /// Another rank of its host, if one is better placed.
    Neighbour,
    /// The `photon proxy` there.
    Process(Address),
}

impl Proxy {
    /// The value of `PHOTON_PROXY`.
    pub fn of(settings: &Settings) -> Result<Option<Self>> {
        if let Ok(switch) = settings.switch(&PROXY) {
            return Ok((switch == Some(true)).then_some(Self::Neighbour));
        }
        let text = settings.text(&PROXY).unwrap_or_default();
        let refusal = || wrong(&PROXY, text, format_args!("yes, no, {}", Address::FORMS));
        Address::parse(text).map(|address| Some(Self::Process(address))).ok_or_else(refusal)
    }
}

pub fn folder(settings: &Settings) -> PathBuf {
    settings.text(&FOLDER).unwrap_or_default().into()
}

/// This process's cards, under these settings.
pub struct Lender(pub Settings);

impl Lender {
    /// Its own backend counts where the job leaves the choice open.
    fn survey(&self, backend: &str) -> photon_sys::cards::Host {
        let own = self.0.choice(&BACKEND).ok().flatten().filter(|_| backend == BACKEND.default);
        cards::survey(own.unwrap_or(backend), &self.0)
    }
}

impl Network for Lender {
    fn settings(&self) -> Settings {
        self.0.clone()
    }

    fn offer(&self, backend: &str) -> Offer {
        self.survey(backend).offer()
    }

    fn route(&self, backend: &str) -> Result<(String, String)> {
        let choose = |one_host| {
            let mut host = self.survey(backend);
            let offer = host.offer();
            host.choose([&offer], Seat { one_host, ..Seat::ALONE })
        };
        let card = &choose(false).or_else(|_| choose(true))?[0][0];
        Ok((card.kind.backend().into(), card.to_string()))
    }

    fn open(&self, context: &Context, choice: &Choice) -> Result<Box<dyn Backend>> {
        let mut context = context.clone();
        context.settings.set(RAILS.name, &choice.rails);
        cards::choose(&mut self.survey(&choice.backend), &choice.offers, &context)?.open(&context)
    }
}
