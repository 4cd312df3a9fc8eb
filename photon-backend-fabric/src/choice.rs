//! Lists the providers and their devices, and finds the one to open.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use photon_core::backend::{Attribute, Capabilities, Device};
use photon_core::{Result, error, make};
use photon_sys::cards::{Card, first_choice};
use photon_sys::settings::{Settings, wrong};

use crate::ffi::*;
use crate::library::{Info, Library, Query};
use crate::nic::Nic;
use crate::provider::Provider;
use crate::{INTERFACE, PORTS, PROVIDER, cards};

/// A provider on one device.
#[derive(Clone)]
pub struct Choice {
    pub library: &'static Library,
    pub provider: Provider,
    pub domain: String,
    pub ip: Option<IpAddr>,
    pub nic: Nic,
    pub capabilities: Capabilities,
}

impl Choice {
    /// What the settings ask for, or else the best that there is.
    pub fn make(settings: &Settings, one_host: bool) -> Result<Self> {
        let (devices, cards) = list(settings, one_host)?;
        Self::best(&devices, cards).cloned()
    }

    /// The one of `devices` that stands behind the best of their `cards`.
    fn best(devices: &[Self], cards: Vec<Card>) -> Result<&Self> {
        let card = first_choice(cards)?;
        let place = (card.provider.as_ref(), &card.name, card.subnet.address());
        let found = devices.iter().find(|it| (Some(&it.provider.name), &it.domain, it.ip) == place);
        found.ok_or_else(|| error!(Unavailable, "libfabric does not offer {card}"))
    }

    fn all_of(library: &'static Library, provider: &Provider) -> Vec<Self> {
        // libfabric's own shared memory leaves files behind and takes over signals.
        if ["shm", "sm2"].contains(&provider.name.as_str()) {
            return Vec::new();
        }
        let mut all: Vec<Self> = Vec::new();
        for info in provider.offers(library, false) {
            if !all.iter().any(|known| known.is(&info)) {
                let (domain, ip, nic) = (info.domain(), info.ip(), Nic::of(&info));
                let capabilities = provider.capabilities(&info);
                all.push(Self {
                    library,
                    provider: provider.clone(),
                    domain,
                    ip,
                    nic,
                    capabilities,
                });
            }
        }
        all
    }

    fn is(&self, info: &Info) -> bool {
        info.domain() == self.domain && info.ip() == self.ip
    }

    /// A fresh description from which to open the device, in a job of `size` ranks.
    pub fn info(&self, size: usize) -> Result<Info> {
        let find =
            |shares| self.provider.offers(self.library, shares).into_iter().find(|it| self.is(it));
        // Not every card has a shared receive queue.
        let found = self.provider.shares_receives(size).then(|| find(true)).flatten();
        let found = found.or_else(|| find(false));
        found.ok_or_else(|| error!(Unavailable, "libfabric no longer offers {}", self.place()))
    }

    /// The device or interface, with its address.
    pub fn place(&self) -> String {
        self.ip.map_or_else(|| self.domain.clone(), |ip| format!("{} ({ip})", self.domain))
    }

    pub fn attributes(&self) -> Vec<Attribute> {
        let (major, minor) = self.library.version;
        vec![
            make::fixed("provider", &self.provider.name),
            make::fixed("interface", self.place()),
            make::fixed("libfabric_version", format_args!("{major}.{minor}")),
        ]
    }
}

/// The devices of the provider that the settings name, or else of all for hardware and the best on sockets. With
/// them come the cards that a job can take among those, of which at least one is usable.
pub fn list(settings: &Settings, one_host: bool) -> Result<(Vec<Choice>, Vec<Card>)> {
    let library = Library::load(settings)?;
    let named = settings.text(&PROVIDER);
    let first =
        named.or(settings.hint(&PROVIDER)).map(|name| Provider::named(name, library.version));
    let others = Provider::by_preference(library.version).filter(|_| named.is_none());
    let (mut devices, mut cards) = (Vec::new(), Vec::new());
    for provider in first.clone().into_iter().chain(others) {
        let own = Choice::all_of(library, &provider);
        let own_cards = cards_of(&own, settings, one_host);
        let works = own_cards.iter().any(Card::is_usable);
        devices.extend(own);
        if works || !provider.is_software() {
            cards.extend(own_cards);
        }
        if works && (provider.is_software() || Some(provider) == first) {
            break;
        }
    }
    if cards.iter().any(Card::is_usable) {
        return Ok((devices, cards));
    }
    let places =
        std::collections::BTreeSet::from_iter(devices.iter().map(|device| {
            device.place() + if device.nic.down { ", whose link is down" } else { "" }
        }));
    let places = Vec::from_iter(places).join(", ");
    Err(match settings.text(&INTERFACE) {
        _ if places.is_empty() => no_provider(library, named),
        Some(wanted) => wrong(&INTERFACE, wanted, format_args!("one of {places}")),
        None => error!(
            Unavailable,
            "libfabric has no interface that {}, only {places}. Bring one up, or name one in {}",
            if one_host { "is loopback" } else { "reaches other hosts" },
            INTERFACE.name
        ),
    })
}

fn cards_of(devices: &[Choice], settings: &Settings, one_host: bool) -> Vec<Card> {
    if devices.is_empty() {
        return Vec::new();
    }
    let mut cards = cards::describe(devices);
    cards::restrict(&mut cards, settings, one_host);
    cards
}

fn no_provider(library: &'static Library, named: Option<&str>) -> photon_core::Error {
    let (major, minor) = library.version;
    let usable: Vec<_> = providers(library).into_iter().map(|provider| provider.name).collect();
    let usable = if usable.is_empty() { "none".to_owned() } else { usable.join(", ") };
    let filter = std::env::var("FI_PROVIDER")
        .map_or(String::new(), |filter| format!(" (FI_PROVIDER={filter} hides all others)"));
    let subject = named.map_or("no provider is".to_owned(), |name| {
        format!("{} is \"{name}\", but that provider is not", PROVIDER.name)
    });
    error!(
        Unavailable,
        "{subject} usable in libfabric {major}.{minor} on this host. Usable: {usable}{filter}. \
         Another needs its device, and a libfabric that was built for it: the package libfabric1 \
         or libfabric, or the network vendor's"
    )
}

/// Every provider that has a device here, the preferred ones first.
fn providers(library: &'static Library) -> Vec<Provider> {
    let any = Query {
        provider: None,
        endpoint_type: FI_EP_RDM,
        caps: FI_RMA,
        mode: FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA,
        mr_mode: FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT,
        order: 0,
    };
    let mut all: Vec<_> = Provider::by_preference(library.version).collect();
    for info in library.offers(&any) {
        let provider = Provider { name: info.provider() };
        if !all.contains(&provider) {
            all.push(provider);
        }
    }
    all.retain(|provider| !Choice::all_of(library, provider).is_empty());
    all
}

/// One entry per provider, on the device that a job across hosts would use. The chosen is first.
pub fn survey(settings: &Settings) -> Result<Vec<Device>> {
    ports(settings)?;
    let library = Library::load(settings)?;
    let chosen = Choice::make(settings, false)
        .or_else(|why| Choice::make(settings, true).map_err(|_| why))?;
    let others = providers(library).into_iter().filter(|provider| *provider != chosen.provider);
    let describe = |provider: Provider| {
        let devices = Choice::all_of(library, &provider);
        let best = |one_host| Choice::best(&devices, cards_of(&devices, settings, one_host)).ok();
        let best = best(false).or_else(|| best(true));
        let places: Vec<_> = devices.iter().map(Choice::place).collect();
        let mut attributes = best.map(Choice::attributes).unwrap_or_default();
        attributes.extend(best.map(|best| crate::unreliable::attribute(best, settings)));
        attributes.push(make::fixed("interfaces", places.join(", ")));
        Device {
            problem: best.is_none().then(|| format!("{} excludes its devices", INTERFACE.name)),
            rdma: !provider.is_software(),
            capabilities: best.map(|best| best.capabilities),
            name: provider.name,
            attributes,
        }
    };
    Ok([chosen.provider.clone()].into_iter().chain(others).map(describe).collect())
}

/// The TCP ports that may be listened on, if the settings limit them.
pub fn ports(settings: &Settings) -> Result<Option<RangeInclusive<u16>>> {
    let Some(text) = settings.text(&PORTS) else { return Ok(None) };
    let split = ["..=", "..", "-", ":", "–"].iter().find_map(|dash| text.split_once(dash));
    let (low, high) = split.unwrap_or((text, text));
    match (low.trim().parse(), high.trim().parse()) {
        (Ok(low @ 1..), Ok(high)) if low <= high => Ok(Some(low..=high)),
        _ => Err(wrong(&PORTS, text, "a range of ports from 1 to 65535, such as 50000-50100")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn port_ranges_are_read_as_people_type_them() {
        let read = |text| {
            let mut settings = Settings::default();
            settings.set(PORTS.name, text);
            ports(&settings)
        };
        for text in ["5000-5010", "5000:5010", " 5000 - 5010", "5000..5010"] {
            assert_eq!(read(text), Ok(Some(5000..=5010)), "{text}");
        }
        assert_eq!(read("5000"), Ok(Some(5000..=5000)));
        for text in ["0-10", "9-8", "1-65536", "many", "5000-"] {
            assert!(read(text).unwrap_err().to_string().contains(PORTS.name), "{text}");
        }
    }
}
