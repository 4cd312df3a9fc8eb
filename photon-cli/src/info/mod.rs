//! `photon info`: what a job on this host would find and use.

mod cards;
mod text;

use std::collections::BTreeMap;
use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use photon::internal::{self, NETWORKS, Network, Proxy};
use photon::{Attribute, Config, Photon};
use photon_bootstrap::Bootstrap;
use photon_core::backend::datagram::DatagramSupport;
use photon_core::backend::{Atomics, Capabilities, Immediate};
use photon_sys::cards::Sysfs;
use photon_sys::settings::Settings;
use serde::Serialize;
use serde_json::{Value, json};

const SHM: &str = "shm";
const NEIGHBOUR: &str = "neighbour";
/// How alike two names must be for one to be offered in place of the other.
const LIKENESS: f64 = 0.75;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

type Facts = BTreeMap<String, Value>;

#[derive(Serialize)]
struct Info {
    version: &'static str,
    features: Vec<&'static str>,
    routes: Routes,
    /// Those that lead to other hosts, the best first.
    cards: Vec<cards::Card>,
    backends: Vec<Backend>,
    /// Those of a trial job of one rank.
    attributes: Vec<JobAttribute>,
    settings: Vec<Setting>,
    warnings: Vec<String>,
    errors: Vec<String>,
}

/// The backend that would carry traffic, if there is one.
#[derive(Serialize)]
struct Routes {
    same_host: Option<&'static str>,
    other_hosts: Option<&'static str>,
    /// The device or the provider that leads to other hosts.
    device: Option<String>,
    /// The address of the `photon proxy` that has it, or `neighbour`.
    proxy: Option<String>,
}

impl Routes {
    /// Leads the route to other hosts through the proxy that the settings ask for.
    fn follow_proxy(&mut self, backend: &str, config: &mut Config) -> photon::Result<()> {
        match Proxy::of(internal::settings(config)).ok().flatten().filter(|_| backend != SHM) {
            None => {}
            Some(Proxy::Neighbour) => self.proxy = Some(NEIGHBOUR.into()),
            Some(Proxy::Process(address)) => {
                (self.other_hosts, self.device, self.proxy) =
                    (None, None, Some(address.to_string()));
                let (backend, card) =
                    photon_proxy::route(&address, backend, internal::timeout(config))?;
                self.other_hosts = NETWORKS.iter().map(|it| it.name).find(|&name| name == backend);
                self.device = Some(card);
            }
        }
        Ok(())
    }
}

#[derive(Serialize)]
struct Backend {
    name: &'static str,
    available: bool,
    problem: Option<String>,
    devices: Vec<Device>,
}

impl Backend {
    fn first_choice(&self) -> Option<&Device> {
        self.devices.iter().find(|device| device.problem.is_none())
    }
}

#[derive(Serialize)]
struct Device {
    name: String,
    rdma: bool,
    problem: Option<String>,
    capabilities: Facts,
    attributes: Facts,
}

#[derive(Serialize)]
struct JobAttribute {
    name: String,
    value: String,
    settable: bool,
}

#[derive(Serialize)]
struct Setting {
    name: &'static str,
    /// `None` where Photon chooses for itself.
    value: Option<String>,
    set: bool,
    help: &'static str,
}

pub(crate) fn main(args: &Args) -> Result<ExitCode> {
    let info = gather(internal::config_from_env());
    crate::print(|out| match args.json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&info)?),
        false => text::write(out, &info),
    })?;
    info.errors.iter().for_each(crate::say);
    Ok(if info.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A job of one rank, whatever launcher there may be.
pub(crate) fn alone() -> photon::Result<Box<dyn Bootstrap>> {
    photon_bootstrap::from_functions(0, 1, |mine, all| {
        all.copy_from_slice(mine);
        Ok(())
    })
}

fn gather(mut config: Config) -> Info {
    let settings = internal::settings(&mut config).clone();
    let wrong = internal::all_settings().filter_map(|setting| settings.check(setting).err());
    let mut errors: Vec<_> = wrong.map(|error| error.to_string()).collect();
    if errors.is_empty() {
        errors.extend(internal::check_config(&config).err().map(|error| error.to_string()));
    }
    let mut warnings: Vec<_> =
        internal::unknown_settings(&config).into_iter().map(unknown).collect();

    let chosen = settings.given().find(|(name, _)| *name == "PHOTON_BACKEND");
    let chosen = chosen.map(|(_, value)| value.to_ascii_lowercase()).unwrap_or_default();
    let named = NETWORKS.iter().map(|network| network.name).find(|name| *name == chosen);
    let same_host = named.unwrap_or(SHM);
    let ranking = match chosen == SHM {
        true => Vec::new(),
        false => internal::ranking(named.unwrap_or("auto"), &settings),
    };
    let best = ranking.first().filter(|best| best.place.is_some());

    let trial = errors.is_empty().then(|| {
        Photon::init_with(config.clone(), internal::bootstrap_from(|_| alone()))
            .map(|job| job.attributes())
    });
    let failure =
        trial.as_ref().and_then(|trial| trial.as_ref().err()).map(|error| error.to_string());
    warnings.extend(failure.iter().map(|cause| format!("a job would not start: {cause}")));

    let mut backends = vec![shared_memory(failure.clone().filter(|_| same_host == SHM))];
    backends.extend(NETWORKS.iter().map(|network| survey(network, &settings)));
    // Where no card leaves the host, libfabric still serves on loopback.
    let net = best.map(|best| best.card.kind.backend());
    let net = net.or(named).or((chosen != SHM).then_some("fabric"));
    let net = backends.iter().find(|backend| Some(backend.name) == net && backend.available);
    let device = best.and_then(|best| best.card.provider.clone());
    let device = device.or_else(|| Some(net?.first_choice()?.name.clone()));
    let mut routes = Routes {
        same_host: failure.is_none().then_some(same_host),
        other_hosts: net.map(|backend| backend.name),
        device,
        proxy: None,
    };
    let asked = named.unwrap_or(if chosen == SHM { SHM } else { "auto" });
    warnings.extend(routes.follow_proxy(asked, &mut config).err().map(|error| error.to_string()));
    if routes.proxy.is_none() {
        warnings.extend(cards::idle_ports(&Sysfs::here().rdma_ports(), best));
    }

    let features = [
        ("verbs", cfg!(feature = "verbs")),
        ("mpi", cfg!(feature = "mpi")),
        ("hwloc", cfg!(feature = "hwloc")),
    ];
    let attribute =
        |Attribute { name, value, settable, .. }| JobAttribute { name, value, settable };
    let in_force = |setting: &photon_sys::settings::Setting| Setting {
        name: setting.name,
        value: settings.text(setting).map(str::to_owned),
        set: settings.given().any(|(name, _)| name == setting.name),
        help: setting.help,
    };
    // The trial's own bootstrap says nothing about a real job's.
    let attributes = trial.into_iter().flatten().flatten().filter(|a| a.name != "bootstrap");
    Info {
        version: env!("CARGO_PKG_VERSION"),
        features: features.into_iter().filter_map(|(name, built)| built.then_some(name)).collect(),
        routes,
        cards: ranking.into_iter().map(Into::into).collect(),
        backends,
        attributes: attributes.map(attribute).collect(),
        settings: internal::all_settings().map(in_force).collect(),
        warnings,
        errors,
    }
}

fn unknown(name: &str) -> String {
    let bare = |name: &str| name.trim_start_matches("PHOTON_").to_ascii_uppercase();
    let likeness = |known: &str| strsim::jaro(&bare(name), &bare(known));
    let known = internal::all_settings().map(|setting| setting.name);
    let nearest = known.max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let hint = nearest
        .filter(|known| likeness(known) > LIKENESS)
        .map(|known| format!("; did you mean {known}?"));
    format!("{name} is not a setting of Photon{}", hint.unwrap_or_default())
}

fn shared_memory(problem: Option<String>) -> Backend {
    let capabilities = [("direct_mapping", json!(true)), ("atomics", json!("coherent"))];
    let device = Device {
        name: "memfd".to_owned(),
        rdma: false,
        problem: None,
        capabilities: facts(capabilities),
        attributes: Facts::new(),
    };
    let devices = problem.is_none().then_some(device).into_iter().collect();
    Backend { name: SHM, available: problem.is_none(), problem, devices }
}

fn survey(network: &Network, settings: &Settings) -> Backend {
    let describe = |device: photon_core::backend::Device| Device {
        name: device.name,
        rdma: device.rdma,
        problem: device.problem,
        capabilities: device.capabilities.map(capabilities).unwrap_or_default(),
        // A device that has datagrams replaces the first.
        attributes: [DatagramSupport::default().attribute()]
            .into_iter()
            .chain(device.attributes)
            .map(|a| (a.name, a.value.into()))
            .collect(),
    };
    let (devices, problem) = match (network.survey)(settings) {
        Ok(devices) => {
            let useless = devices.iter().all(|device| device.problem.is_some());
            let problem = useless.then(|| "it has no usable device".to_owned());
            (devices.into_iter().map(describe).collect(), problem)
        }
        Err(error) => (Vec::new(), Some(error.to_string())),
    };
    Backend { name: network.name, available: problem.is_none(), problem, devices }
}

fn facts<const N: usize>(pairs: [(&str, Value); N]) -> Facts {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

fn capabilities(can: Capabilities) -> Facts {
    let immediate_bits = match can.immediate {
        Immediate::None => 0,
        Immediate::Bits32 => 32,
        Immediate::Bits64 => 64,
    };
    let atomics = match can.atomics {
        Atomics::None => "none",
        Atomics::Device => "device",
        Atomics::Coherent => "coherent",
    };
    facts([
        ("immediate_bits", json!(immediate_bits)),
        ("inline", json!(can.inline)),
        ("max_transfer", json!(can.max_transfer)),
        ("ordered_writes", json!(can.ordered_writes)),
        ("read_alignment", json!(can.read_alignment)),
        ("atomics", json!(atomics)),
    ])
}
