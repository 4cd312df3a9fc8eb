//! Starting a job, in two rounds among all ranks.
//!
//! The first tells a rank who its neighbours are and which network to open. It then does all that can fail, and the
//! second says whether any rank has. Only after that does the progress thread answer a peer.

mod assembly;
mod network;
mod outcome;
mod proxies;
mod roster;

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use photon_backend_shm::{Name, Sockets};
use photon_bootstrap::Bootstrap;
use photon_core::backend::{Backend, Directory};
use photon_core::{Result, error};
use photon_proxy::Hosting;
use photon_sys::backend::Context;
use photon_sys::cards::Host;

use self::assembly::{Assembly, Neighbours};
use self::network::Network;
use self::outcome::Outcome;
use self::roster::Roster;
use crate::config::{Config, GATHER_ADDRESSES, Resolved, TRACE};
use crate::handshake::{Hello, Report, round};
use crate::job::Job;
use crate::proxy::Proxy;
use crate::system::System;
use crate::timeline::Timeline;

/// Opens a network.
pub type Opener<'a> = Box<dyn FnOnce(&Context) -> Result<Box<dyn Backend>> + 'a>;

/// Starts this rank. A `given` backend carries all traffic, whatever the settings say.
pub fn start(
    config: &Config,
    bootstrap: crate::Bootstrap<'_>,
    given: Option<Opener<'_>>,
) -> Result<Job> {
    photon_sys::occupy_standard_descriptors();
    crate::log::follow(&config.settings);
    let joined = crate::bootstrap::join(bootstrap, config, config.patience());
    let job = joined.and_then(|joined| meet(config, joined, given));
    job.map_err(|error| crate::log::failed_init(&config.settings, error))
}

fn meet(
    config: &Config,
    mut bootstrap: Box<dyn Bootstrap>,
    given: Option<Opener<'_>>,
) -> Result<Job> {
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    let prepared = prepare(config, &*bootstrap, given.is_some());
    let hello = prepared.as_ref().map(|own| own.hello.clone()).map_err(Clone::clone);
    let hellos = round(&mut *bootstrap, hello)?;
    // It lives to the end, since neighbours look for its sockets even if this rank fails.
    let own = prepared?;
    let roster = Roster::read(rank, &own, hellos)?;
    let fetches = roster.all_fetch && bootstrap.can_publish();

    let addresses = Arc::new(OnceLock::<Directory>::new());
    let later = addresses.clone();
    let directory = Directory::new(size, move |rank, lookup| {
        later.get().map_or(Ok(None), |all| all.look_up(rank, lookup))
    });
    let built = build(config, &own, &roster, given, &mut *bootstrap, &directory);
    let report = built.as_ref().map_err(Clone::clone).map(|(_, report, _)| Report {
        addresses: if fetches { Vec::new() } else { report.addresses.clone() },
        ..report.clone()
    });
    let reports = round(&mut *bootstrap, report)?;
    let (assembly, report, hosting) = built?;

    let Outcome { hosts, terms, mut directory } = Outcome::read(&own, &assembly, reports)?;
    if fetches && terms.is_some() {
        directory = publish(&mut *bootstrap, &report.addresses)?;
    }
    addresses.get_or_init(|| directory);
    let oversubscribed = assembly.space.system.oversubscribed;
    let job = assembly.run(own.resolved, bootstrap, hosts, terms);
    job.host(hosting);
    tracing::info!(rank, size, backend = job.backend_name(), oversubscribed, "started");
    Ok(job)
}

/// What a rank has before it meets the others.
struct Own {
    resolved: Resolved,
    hello: Hello,
    /// It learns more as it chooses.
    cards: RefCell<Host>,
    /// By endpoint.
    sockets: Vec<Arc<Sockets>>,
    /// Whether shared memory carries the traffic of neighbours.
    shares: bool,
}

fn prepare(config: &Config, bootstrap: &dyn Bootstrap, is_given: bool) -> Result<Own> {
    let resolved = config.resolve()?;
    config.unknown().for_each(|name| tracing::warn!("{name} is not a setting of Photon"));
    let gathers = config.settings.switch(&GATHER_ADDRESSES)?.unwrap_or(bootstrap.shares_line());
    // The job may yet turn out to be on one host.
    let is_alone = resolved.backend == "auto" && bootstrap.size() == 1;
    let backend = if is_given || is_alone { "shm" } else { resolved.backend };
    let cards = crate::cards::survey(backend, &config.settings);
    // First, so that it cannot lack a descriptor unless the sockets do too.
    let hello = roster::hello(&resolved, cards.offer(), !gathers && bootstrap.can_publish())?;
    let hello = Hello { proxy: !is_given && Proxy::of(&config.settings)?.is_some(), ..hello };
    let sockets = (0..resolved.endpoints).map(|index| Sockets::open(Name(hello.name), index));
    let sockets = sockets.collect::<Result<_>>()?;
    let shares = !is_given && matches!(resolved.backend, "auto" | "shm");
    Ok(Own { resolved, hello, cards: cards.into(), sockets, shares })
}

/// All that a rank does between the rounds, and what it then tells the others.
fn build(
    config: &Config,
    own: &Own,
    roster: &Roster,
    given: Option<Opener<'_>>,
    bootstrap: &mut dyn Bootstrap,
    directory: &Directory,
) -> Result<(Assembly, Report, Option<Hosting>)> {
    let (Own { resolved, .. }, &Roster { rank, job, .. }) = (own, roster);
    let (names, size) = (roster.neighbours(&own.hello, directory.len()), directory.len());
    let context = Context {
        rank,
        size,
        local_rank: roster.local.partition_point(|&(other, _)| other < rank),
        local_size: roster.local.len(),
        endpoints: resolved.endpoints,
        job,
        one_host: names.as_ref().is_ok_and(|names| names.iter().all(Option::is_some)),
        timeout: resolved.limits.timeout,
        settings: config.settings.clone(),
    };
    let needs_network = !own.shares || resolved.backend == "auto" && !context.one_host;
    let wanted = names.as_ref().map(|_| needs_network.then_some(&context)).map_err(Clone::clone);
    let (network, hosting) = match roster.has_proxy {
        true => proxies::open(bootstrap, wanted, resolved.backend)?.unzip(),
        false => (wanted?.map(|it| Network::open(it, given, own, roster)).transpose()?, None),
    };
    let names = names?;
    let offer = network.as_ref().map(Network::offer);
    let host = names.iter().position(Option::is_some).unwrap_or(rank) as u32;

    let timeline = |folder: &str| Timeline::create(folder.as_ref(), job, rank, roster.time);
    let timeline = config.settings.text(&TRACE).map(timeline).transpose()?;
    let asymmetric = roster.local.iter().all(|(_, hello)| hello.asymmetric);
    let oversubscribed = roster.is_oversubscribed(&own.hello);
    let system = System::new(resolved.endpoints, asymmetric, oversubscribed, timeline)?;
    let neighbours = own.shares.then(|| Neighbours { sockets: &own.sockets, names });
    let assembly = Assembly::new(&context, resolved, system, neighbours, network, directory)?;
    let addresses = assembly.addresses();
    Ok((assembly, Report { offer, host, addresses }, hosting.flatten()))
}

/// Leaves this rank's addresses with the launcher, and gives a directory that fetches the others'.
fn publish(bootstrap: &mut dyn Bootstrap, addresses: &[u8]) -> Result<Directory> {
    let fetch = bootstrap.publish(addresses)?;
    Ok(Directory::fetching(bootstrap.size(), move |rank| {
        tracing::debug!(peer = rank, "fetching an address");
        fetch(rank).map_err(|cause| {
            error!(
                PeerLost,
                "rank {rank} cannot be reached, because its address cannot be fetched: {cause}. \
                 With {}=yes, init gets all addresses",
                GATHER_ADDRESSES.name
            )
            .with_peer(rank)
        })
    }))
}
