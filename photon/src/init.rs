//! Starting a job: meeting the other ranks, finding the neighbours, and opening the network.

use std::sync::Arc;

use photon_backend_fabric::subnets;
use photon_backend_shm::{Arena, Mapping, Name, ShmPort, Sockets};
use photon_bootstrap::Bootstrap;
use photon_core::backend::{Atomics, Backend, Capabilities, Directory, Port};
use photon_core::engine::{Engine, Env, NetworkSetup, Setup};
use photon_core::host::{Pages, SharedPort};
use photon_core::layout::Layout;
use photon_core::memory::Registrar;
use photon_core::regions::{self, Regions, TABLE_BYTES};
use photon_core::{Result, error};
use photon_sys::backend::Context;
use photon_sys::{ForkGuard, os_error};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::backends::{self, NETWORKS};
use crate::config::{Config, Resolved, TRACE};
use crate::endpoint_state::EndpointState;
use crate::handshake::{Hello, Offer, round};
use crate::job::{Job, Space};
use crate::progress_thread::ProgressThread;
use crate::status::Status;
use crate::system::System;
use crate::timeline::{Timeline, time_of_day};
use crate::watchdog::Watchdog;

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
    let job = bootstrap.0(config.patience()).and_then(|joined| meet(config, joined, given));
    job.map_err(|error| crate::log::failed_init(&config.settings, error))
}

fn meet(
    config: &Config,
    mut bootstrap: Box<dyn Bootstrap>,
    given: Option<Opener<'_>>,
) -> Result<Job> {
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    let prepared = prepare(config);
    let hello = prepared.as_ref().map(|(_, hello, _)| hello.clone()).map_err(Clone::clone);
    let hellos = round(&mut *bootstrap, hello)?;
    let (resolved, _, sockets) = prepared?;
    check_agreement(&resolved, &hellos)?;

    // A host's first rank stands for the host.
    let same_kernel = |other: usize| hellos[other].kernel == hellos[rank].kernel;
    let reach = |other: usize| Ok(Name(hellos[other].name).is_reachable()?.then_some(other));
    let first = (0..rank).filter(|&other| same_kernel(other)).find_map(|o| reach(o).transpose());
    let hosts: Vec<usize> = round(&mut *bootstrap, first.unwrap_or(Ok(rank)))?;
    let net_rank = hosts.iter().position(|&host| host != hosts[0]);
    let shares = given.is_none() && matches!(resolved.backend, "auto" | "shm");
    if let (Some(net_rank), "shm", true) = (net_rank, resolved.backend, shares) {
        return Err(error!(
            Unavailable,
            "PHOTON_BACKEND is shm, but ranks 0 and {net_rank} cannot share memory: they differ in \
             host, network namespace or user. Use auto"
        ));
    }

    let context = Context {
        rank,
        size,
        endpoints: resolved.endpoints,
        job: hellos[0].random,
        one_host: net_rank.is_none(),
        timeout: resolved.limits.timeout,
        settings: config.settings.clone(),
    };
    let network = (!shares || net_rank.is_some())
        .then(|| Network::open(&mut *bootstrap, &context, resolved.backend, given, shares))
        .transpose()?;
    let local = || (0..size).filter(|&other| same_kernel(other)).map(|other| &hellos[other]);
    let asymmetric = local().all(|hello| hello.asymmetric);
    let oversubscribed = local().count() > count_cpus(local().map(|hello| &hello.cpus[..]));
    let neighbour = |other: usize| (hosts[other] == hosts[rank]).then(|| Name(hellos[other].name));
    let neighbours = shares.then(|| {
        (
            sockets,
            (0..size).map(neighbour).collect(),
            hosts.iter().map(|&host| host as u32).collect(),
        )
    });

    let has_network = network.is_some();
    let timeline =
        |folder: &str| Timeline::create(folder.as_ref(), context.job, rank, hellos[0].time);
    let built = (config.settings.text(&TRACE).map(timeline).transpose())
        .and_then(|timeline| System::new(resolved.endpoints, asymmetric, oversubscribed, timeline))
        .and_then(|system| build(&context, &resolved, Arc::new(system), neighbours, network));
    let directories = match has_network {
        true => round(&mut *bootstrap, built.as_ref().map(Built::addresses).map_err(Clone::clone))?,
        false => Vec::new(),
    };
    let running = built.and_then(|built| built.run(&context, &resolved, &directories));
    // A rank that fails this late must not leave the others in a job that lacks it.
    let all_run = round(&mut *bootstrap, running.as_ref().map(drop).map_err(Clone::clone));
    let (progress_thread, states, space) = running?;
    if let Err(error) = all_run {
        progress_thread.stop();
        return Err(error);
    }
    let job = Job::new(resolved, bootstrap, space, states, progress_thread);
    tracing::info!(rank, size, backend = job.backend_name(), oversubscribed, "started");
    Ok(job)
}

/// What a rank does before it meets the others.
fn prepare(config: &Config) -> Result<(Resolved, Hello, Vec<Arc<Sockets>>)> {
    let resolved = config.resolve()?;
    config.unknown().for_each(|name| tracing::warn!("{name} is not a setting of Photon"));
    let name = Name(random()?);
    // First, so that it cannot lack a descriptor unless the sockets do too.
    let hello = hello(&resolved, name)?;
    let sockets = (0..resolved.endpoints).map(|index| Sockets::open(name, index));
    Ok((resolved, hello, sockets.collect::<Result<_>>()?))
}

fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, flags))
        .map_err(|errno| os_error("get random bytes", errno))?;
    Ok(u64::from_ne_bytes(bytes))
}

fn hello(resolved: &Resolved, name: Name) -> Result<Hello> {
    // Without /proc every rank seems to share the kernel, and the sockets alone decide.
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let mut cpus = Vec::new();
    if let Ok(allowed) = sched_getaffinity(None) {
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
            cpus.resize(cpu / 8 + 1, 0);
            cpus[cpu / 8] |= 1 << (cpu % 8);
        }
    }
    Ok(Hello {
        agreed: resolved.agreed().map(|(_, value)| value).into(),
        name: name.0,
        kernel: u128::from_str_radix(&boot.trim().replace('-', ""), 16).unwrap_or(0),
        cpus,
        asymmetric: photon_sys::register_fences(),
        random: random()?,
        time: time_of_day(),
    })
}

/// The CPUs in any of the masks; as good as endless if none is known.
fn count_cpus<'a>(masks: impl Iterator<Item = &'a [u8]>) -> usize {
    let mut union = [0u8; CpuSet::MAX_CPU / 8];
    masks.for_each(|mask| union.iter_mut().zip(mask).for_each(|(all, byte)| *all |= byte));
    let count = union.iter().map(|byte| byte.count_ones() as usize).sum();
    if count == 0 { usize::MAX } else { count }
}

fn check_agreement(resolved: &Resolved, hellos: &[Hello]) -> Result<()> {
    for (index, (name, _)) in resolved.agreed().iter().enumerate() {
        let values = hellos.iter().map(|hello| hello.agreed.get(index).map_or("", String::as_str));
        check_same(name, values)?;
    }
    Ok(())
}

fn check_same<'a>(name: &str, values: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut values = values.enumerate();
    let first = values.next().map_or("", |(_, value)| value);
    match values.find(|&(_, value)| value != first) {
        None => Ok(()),
        Some((rank, value)) => Err(error!(
            Setting,
            "the ranks disagree on {name}: it is {first} on rank 0 and {value} on rank {rank}"
        )),
    }
}

/// The job's network, as all ranks can use it.
struct Network {
    // Before the backend, which has to outlive them.
    ports: Vec<Box<dyn Port>>,
    backend: Arc<dyn Backend>,
    capabilities: Capabilities,
    device_atomics: bool,
}

impl Network {
    fn open(
        bootstrap: &mut dyn Bootstrap,
        context: &Context,
        name: &str,
        given: Option<Opener<'_>>,
        beside_shared_memory: bool,
    ) -> Result<Self> {
        let backend = match (given, NETWORKS.iter().find(|network| network.name == name)) {
            (Some(open), _) => open(context),
            (None, Some(named)) if context.one_host || name != "fabric" => (named.open)(context),
            (None, named) => {
                let mut context = context.clone();
                let usable = named.map_or_else(|| backends::usable(&context.settings), |_| 0);
                let all = round(bootstrap, Ok((usable, subnets::candidates(&context.settings))))?;
                let (usable, candidates): (Vec<u32>, Vec<_>) = all.into_iter().unzip();
                subnets::agree(&candidates, context.rank, &mut context.settings);
                let best = backends::best(usable.iter().fold(!0, |all, one| all & one));
                (named.unwrap_or(best).open)(&context)
            }
        };
        let opened = backend.and_then(|backend| {
            let ports = (0..context.endpoints).map(|index| backend.open_port(index));
            let (ports, capabilities) = (ports.collect::<Result<_>>()?, backend.capabilities());
            Ok(Self { ports, backend: backend.into(), capabilities, device_atomics: false })
        });
        let offers = round(bootstrap, opened.as_ref().map(Self::offer).map_err(Clone::clone))?;
        check_same(
            "the provider (PHOTON_FABRIC_PROVIDER or PHOTON_DAPL_ADAPTER)",
            offers.iter().map(|(provider, _)| &**provider),
        )?;
        let mut network = opened?;
        offers.iter().for_each(|offer| network.narrow(offer));
        // One actor for the job: atomics on shared memory are a CPU's, which a device must match.
        network.device_atomics = match network.capabilities.atomics {
            Atomics::None => false,
            Atomics::Device => !beside_shared_memory,
            Atomics::Coherent => true,
        };
        Ok(network)
    }

    fn offer(&self) -> Offer {
        let provider = self.backend.attributes().into_iter().find(|a| a.name == "provider");
        (provider.map(|attribute| attribute.value).unwrap_or_default(), self.capabilities)
    }

    fn narrow(&mut self, (_, theirs): &Offer) {
        let can = &mut self.capabilities;
        can.immediate = can.immediate.min(theirs.immediate);
        can.atomics = can.atomics.min(theirs.atomics);
        can.inline = can.inline.min(theirs.inline);
        can.max_transfer = can.max_transfer.min(theirs.max_transfer);
        can.ordered_writes &= theirs.ordered_writes;
        can.read_alignment = can.read_alignment.max(theirs.read_alignment);
    }
}

struct Built {
    engines: Vec<(Engine, Option<Arc<Sockets>>)>,
    space: Space,
}

impl Built {
    fn addresses(&self) -> Vec<Vec<u8>> {
        self.engines.iter().map(|(engine, _)| engine.address()).collect()
    }

    /// Starts the engines and the progress thread, given each rank's
    /// [`addresses`](Self::addresses).
    fn run(
        self,
        context: &Context,
        resolved: &Resolved,
        directories: &[Vec<Vec<u8>>],
    ) -> Result<(ProgressThread, Vec<Arc<EndpointState>>, Space)> {
        let Self { space, engines } = self;
        let mut states = Vec::new();
        for (index, (mut engine, sockets)) in engines.into_iter().enumerate() {
            let of_rank =
                |all: &Vec<Vec<u8>>| all.get(index).map(|a| a[..].into()).unwrap_or_default();
            engine.start(&directories.iter().map(of_rank).collect::<Directory>())?;
            states.push(Arc::new(EndpointState::new(engine, sockets, &space.system)?));
        }
        states.iter().for_each(|state| state.set_time_limit(resolved.time_limit));
        let rank = Status {
            rank: context.rank,
            size: context.size,
            backend: space.backend_name().into(),
            ..Status::default()
        };
        let watchdog = Watchdog::new(rank, context.timeout, &states, &space.system)?;
        Ok((ProgressThread::start(&states, &space.system, watchdog)?, states, space))
    }
}

/// Each endpoint's sockets, and by rank the name of each neighbour and the first rank of its host.
type Neighbours = (Vec<Arc<Sockets>>, Arc<[Option<Name>]>, Arc<[u32]>);

fn build(
    context: &Context,
    resolved: &Resolved,
    system: Arc<System>,
    neighbours: Option<Neighbours>,
    mut network: Option<Network>,
) -> Result<Built> {
    let Context { rank, size, endpoints, job, .. } = *context;
    let layout = Layout { ranks: size, endpoints, ledger_bytes: resolved.ledger_bytes };
    let arena = neighbours.as_ref().map(|_| Arena::new(layout.regions())).transpose()?;
    let table: Box<dyn Pages> = Box::new(match &arena {
        Some(arena) => arena.map(0, TABLE_BYTES)?,
        None => Mapping::private(TABLE_BYTES)?,
    });
    let identity = regions::identity(job, rank);
    // SAFETY: the pages are new, and of that size.
    let regions = Arc::new(unsafe { Regions::new(table, identity, endpoints, system.clone()) });
    let backend = network.as_ref().map(|network| network.backend.clone());
    let registrar = Registrar { backend, identity };

    let mut engines = Vec::new();
    for index in 0..endpoints {
        let own_sockets = neighbours.as_ref().map(|(sockets, ..)| sockets[index].clone());
        let shared = neighbours.as_ref().zip(arena.clone()).map(|((sockets, names, _), arena)| {
            let port = ShmPort::new(rank, index, job, sockets[index].clone(), arena, names.clone());
            port.map(|port| Box::new(port) as Box<dyn SharedPort>)
        });
        let shared = shared.transpose()?;
        let network = network.as_mut().map(|network| NetworkSetup {
            port: network.ports.remove(0),
            capabilities: network.capabilities,
            device_atomics: network.device_atomics,
        });
        let (limits, fence, host) = (resolved.limits, system.fence, system.clone());
        let hosts = neighbours.as_ref().map(|(.., hosts)| hosts.clone()).unwrap_or_default();
        let env =
            Env { rank, index, layout, hosts, limits, fence, host, registrar: registrar.clone() };
        let engine = Engine::new(Setup { env, regions: regions.clone(), shared, network })?;
        engines.push((engine, own_sockets));
    }
    let space = Space { regions, registrar, arena, system, process: ForkGuard::this_process() };
    Ok(Built { engines, space })
}
