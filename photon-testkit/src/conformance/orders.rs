//! A rank's side of a job: init, and one case after another.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use photon::internal::{NETWORKS, init_over};
use photon::{Bootstrap, Config, Error, ErrorKind, Photon};

use super::cases::Needs;
use super::faulty::{Faulty, Switches};
use super::line::{BYE, CASE, FAILED, Line};
use super::rank::Rank;
use super::{Run, runs};
use crate::sim::Network;

/// A fresh network for each run of the plan, and the settings.
pub type Simulation = (Vec<Network>, Vec<(String, String)>);

#[derive(Clone)]
pub struct Orders {
    pub rank: usize,
    pub size: usize,
    pub scale: f64,
    /// How long a rank waits for anything.
    pub patience: Duration,
    /// Indices into `runs()`.
    pub plan: Vec<usize>,
}

impl Orders {
    pub fn encode(&self) -> String {
        let head = [self.rank as f64, self.size as f64, self.scale, self.patience.as_secs_f64()];
        let numbers = head.into_iter().chain(self.plan.iter().map(|&run| run as f64));
        numbers.map(|number| number.to_string()).collect::<Vec<_>>().join(" ")
    }

    pub fn decode(text: &str) -> Self {
        let numbers: Vec<f64> = text.split(' ').map(|number| number.parse().unwrap()).collect();
        let [rank, size, scale, patience, ref plan @ ..] = numbers[..] else { panic!("{text}") };
        let plan = plan.iter().map(|&run| run as usize).collect();
        let patience = Duration::from_secs_f64(patience);
        Self { rank: rank as usize, size: size as usize, scale, patience, plan }
    }
}

/// Is a rank of the test at the other end of standard input.
pub fn obey_parent() {
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    let line = Line(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into());
    let orders = Orders::decode(&String::from_utf8(line.receive().unwrap().1).unwrap());
    obey(line, &orders, None);
}

pub fn obey(line: Line, orders: &Orders, simulation: Option<Simulation>) {
    let (line, runs) = (Arc::new(line), runs());
    // It outlives a panic, so that the failure is told before peers see this rank go.
    let mut current = None;
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        for (position, &index) in orders.plan.iter().enumerate() {
            let run = runs[index];
            if run.case.settings.is_some() {
                current.take().into_iter().for_each(Rank::finalize);
            }
            line.send(CASE, index.to_string().as_bytes()).unwrap();
            let simulation = simulation.as_ref().map(|(all, settings)| (&all[position], settings));
            let rank = current.get_or_insert_with(|| init(&line, orders, run, simulation));
            rank.own_memory = run.own_memory;
            (run.case.run)(rank);
            if run.case.needs == Needs::Victim && rank.is_last() {
                return;
            }
            rank.conclude(run.case.settings.is_none());
        }
        current.take().into_iter().for_each(Rank::finalize);
    }));
    let _ = match outcome {
        Ok(()) => line.send(BYE, &[]),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            line.send(FAILED, text.as_bytes())
        }
    };
}

fn init(
    line: &Arc<Line>,
    orders: &Orders,
    run: Run,
    simulation: Option<(&Network, &Vec<(String, String)>)>,
) -> Rank {
    let (own_line, size) = (line.clone(), orders.size);
    let bootstrap = Bootstrap::custom(orders.rank, size, move |mine, all| {
        let blocks = own_line.allgather(size, mine);
        let blocks = blocks.map_err(|error| Error::new(ErrorKind::Bootstrap, error.to_string()))?;
        all.copy_from_slice(&blocks.concat());
        Ok(())
    });
    let base = match simulation {
        Some((_, settings)) => settings.iter().fold(Config::new(), |c, (k, v)| c.set(k, v)),
        None => Config::from_env().unwrap(),
    };
    // A slow machine gets a timeout in proportion to its time limit.
    let base =
        if run.case.needs == Needs::Victim { base.timeout(orders.patience / 15) } else { base };
    let config = run.case.settings.unwrap_or(&[]).iter().fold(base, |c, (k, v)| c.set(k, v));
    let network = simulation.map(|simulation| simulation.0.clone());
    let (faulty, faults) = (run.case.needs == Needs::FaultyNetwork, Arc::<Switches>::default());
    let photon = match faulty || network.is_some() {
        false => Photon::init_with(config, bootstrap),
        true => init_over(&config, bootstrap, |context| {
            let backend = match &network {
                Some(network) => network.open(context)?,
                None => {
                    let name = std::env::var("PHOTON_BACKEND").unwrap();
                    (NETWORKS.iter().find(|network| network.name == name).unwrap().open)(context)?
                }
            };
            Ok(if faulty { Box::new(Faulty(backend, faults.clone())) } else { backend })
        }),
    };
    let mut rank = Rank::new(photon.unwrap(), line.clone(), orders, network);
    rank.faults = faults;
    rank
}
