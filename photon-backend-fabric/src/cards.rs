//! libfabric's devices as cards to choose from: those that it lists, and those that it is expected to.

use std::net::IpAddr;

use photon_sys::cards::{Card, Kind, Merit, RdmaPort, Reach, Subnet, Sysfs, narrow};
use photon_sys::settings::Settings;

use crate::choice::Choice;
use crate::provider::Provider;
use crate::{INTERFACE, PROVIDER, interface};

/// The kinds of card that a provider drives.
fn kinds(provider: &Provider) -> &'static [Kind] {
    match provider.name.as_str() {
        "cxi" => &[Kind::Slingshot],
        "efa" => &[Kind::Efa],
        "opx" => &[Kind::Opx],
        "psm2" => &[Kind::Psm2],
        "verbs;ofi_rxm" => &[Kind::RxmInfiniBand, Kind::RxmOther, Kind::RxmSoftware],
        _ if provider.is_software() => &[Kind::Tcp],
        _ => &[Kind::OtherProvider],
    }
}

/// The cards that libfabric should have here, as far as the kernel tells. It does not load the library.
pub fn foresee(settings: &Settings) -> Vec<Card> {
    let (sysfs, subnet_of) = (Sysfs::here(), Subnet::of_addresses());
    let card = |it: &if_addrs::Interface| on_sockets(&it.name, subnet_of(it.ip()), &sysfs);
    let mut cards: Vec<_> = if_addrs::get_if_addrs().unwrap_or_default().iter().map(card).collect();
    restrict(&mut cards, settings, false);
    cards.extend(sysfs.foresee_libfabric());
    if let Some(name) = settings.text(&PROVIDER) {
        // The version decides only between providers on sockets.
        let named = kinds(&Provider::named(name, (1, 18)));
        cards.retain(|card| named.contains(&card.kind));
    }
    cards
}

fn on_sockets(name: &str, subnet: Subnet, sysfs: &Sysfs) -> Card {
    Card {
        merit: subnet.address().map(|ip| interface::merit(name, ip)).unwrap_or_default(),
        subnet,
        distance: sysfs.distance(&format!("class/net/{name}/device")),
        ..Card::new(Kind::Tcp, name)
    }
}

/// The cards for the `devices` of one provider, in their order.
pub fn describe(devices: &[Choice]) -> Vec<Card> {
    let (sysfs, subnet_of) = (Sysfs::here(), Subnet::of_addresses());
    let ports = sysfs.rdma_ports();
    let card = |device: &Choice| {
        let subnet = device.ip.map_or(Subnet::Any, &subnet_of);
        let card = match kinds(&device.provider) {
            [Kind::Tcp] => on_sockets(&device.domain, subnet, &sysfs),
            kinds => on_hardware(device, kinds, subnet, &ports, &sysfs),
        };
        let provider = device.provider.name.clone();
        let place = device.ip.map_or_else(|| device.domain.clone(), |ip| ip.to_string());
        let settings = vec![(PROVIDER.name, provider.clone()), (INTERFACE.name, place)];
        Card { provider: Some(provider), settings, ..card }
    };
    devices.iter().map(card).collect()
}

fn on_hardware(
    device: &Choice,
    kinds: &[Kind],
    subnet: Subnet,
    ports: &[RdmaPort],
    sysfs: &Sysfs,
) -> Card {
    let Choice { domain, nic, ip, .. } = device;
    // Not every provider describes its card. psm2 has one domain for all, and opx calls hfi1_0 ib0.
    let is_its = |port: &&RdmaPort| match kinds[0] {
        Kind::Psm2 => port.kind == Kind::OmniPathVerbs,
        Kind::Opx => port.device == domain.replace("ib", "hfi1_"),
        _ => port.device == domain.trim_end_matches("-rdm"),
    };
    let port = ports.iter().filter(|port| port.active).find(is_its);
    let kind = port.and_then(|port| port.kind.through_libfabric()).filter(|it| kinds.contains(it));
    let folder = match (&nic.pci, port) {
        (Some(address), _) => format!("bus/pci/devices/{address}"),
        (None, Some(port)) => format!("class/infiniband/{}/device", port.device),
        (None, None) => format!("class/cxi/{domain}/device"),
    };
    let merit = Merit {
        reach: ip.map(Reach::of_card).unwrap_or_default(),
        megabits: nic.megabits.max(port.map_or(0, |port| port.megabits)),
        ipv4: ip.is_some_and(|ip| ip.is_ipv4()),
        ..Merit::default()
    };
    Card {
        merit,
        subnet,
        distance: sysfs.distance(&folder),
        problem: nic.down.then(|| "its link is down. Check its cable".to_owned()),
        ..Card::new(kind.unwrap_or(kinds[0]), domain)
    }
}

/// Rules out those among one provider's `cards` that the settings or the job's extent forbid.
pub fn restrict(cards: &mut Vec<Card>, settings: &Settings, one_host: bool) {
    let is = |list, card: &Card| interface::matches(list, &card.name, card.subnet.address());
    let wanted = settings.text(&INTERFACE);
    let is_wanted = |card: &Card| wanted.is_none_or(|list| is(list, card));
    let leaves = |card: &Card| card.merit.reach > Reach::Never;
    if one_host && cards.iter().any(|card| card.kind == Kind::Tcp && is_wanted(card)) {
        // A setting that is meant for a cluster does not open a job on one host to the network.
        let addresses = cards.iter().filter_map(|card| card.subnet.address());
        let loopback = addresses.filter(IpAddr::is_loopback).min();
        return cards.retain(|card| loopback.is_some() && card.subnet.address() == loopback);
    }
    if wanted.is_none() || cards.iter().any(|card| is_wanted(card) && leaves(card)) {
        cards.retain(leaves);
    }
    cards.retain(|card| is_wanted(card) || leaves(card));
    for card in cards.iter_mut().filter(|card| !is_wanted(card)) {
        card.problem = Some(format!("{} names another", INTERFACE.name));
    }
    if let Some(hint) = settings.hint(&INTERFACE) {
        narrow(cards, "the program names another", |card| is(hint, card));
    }
}
