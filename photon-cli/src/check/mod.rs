//! `photon check`: the tests by which an administrator accepts a fabric.

mod accumulate;
mod atomics;
mod collectives;
mod connect;
mod data;
mod datagrams;
mod dossier;
mod failure;
mod fan_in;
mod link;
mod map;
mod messages;
mod numbers;
mod pairs;
mod report;
mod sample;
mod streams;
mod strided;
#[cfg(test)]
mod tests;
mod transaction;
mod transfers;
mod world;

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use clap::ValueEnum;
use photon::{Config, Photon, internal};
use photon_core::MAX_RANKS;
use photon_sys::settings::parse_size;

use crate::run::{self, Bind};
use dossier::Dossier;
use failure::{Cause, Failure, Result};
use report::{Outcome, Report};
use world::{Plan, World};

const OWN_RANKS: u32 = 4;
/// How many timeouts a rank waits for the others' verdict: they may wait out one for an event, one
/// for a peer that was waiting too, and one to finalize.
const VERDICT_TIMEOUTS: u32 = 10;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to check [default: all]
    #[arg(value_enum, ignore_case = true, value_name = "CHECK")]
    checks: Vec<Check>,

    /// How many ranks to start, unless a launcher has started them [default: 4]
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=MAX_RANKS as i64))]
    ranks: Option<u32>,

    /// Decides the data and the mix of operations [default: a new one, which is printed]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// The largest transfer
    #[arg(long, value_name = "SIZE", default_value = "4M", value_parser = size)]
    max_size: usize,

    /// How long atomics, connect, fan-in and transaction each run
    #[arg(long, default_value = "1s", value_parser = crate::units::time)]
    time: Duration,

    /// Also run the benchmarks, and write versions, cards, choices, results and figures to one file of JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

fn size(text: &str) -> Result<usize, &'static str> {
    let size = parse_size(text).filter(|size| (8..=1 << 30).contains(size));
    size.map(|size| size as usize).ok_or("a size is from 8 to 1G, and is written like 64K or 4M")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
enum Check {
    /// Ping-pong with writes, reads, messages and vectors, at all sizes
    Transfers,
    /// Fetch-add and compare-swap from all ranks, with an exact total
    Atomics,
    /// Set up and tear down many connections, and time each phase
    Connect,
    /// Every rank floods one
    FanIn,
    /// Latency and bandwidth of each pair of hosts
    Pairs,
    /// A random mix of operations on several threads and endpoints
    Transaction,
    /// Tagged and long messages, and posted receives
    Messages,
    /// Every collective, blocking and posted, and every kind of reduction
    Collectives,
    /// Writes and reads of many parts: in one dimension, in three, and from a list
    Strided,
    /// Small writes and atomics without ids, ended by a flush
    Streams,
    /// Atomics on 32-bit words and on floats
    Numbers,
    /// All ranks accumulate into the same arrays
    Accumulate,
    /// Loads and stores in a neighbour's memory
    Map,
    /// Datagrams and multicasts on several endpoints
    Datagrams,
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

impl Check {
    /// Every rank calls it, and gets the same verdict.
    fn run(self, world: &World) -> Outcome {
        let start = Instant::now();
        let result = match self {
            Self::Transfers => transfers::run(world),
            Self::Atomics => atomics::run(world),
            Self::Connect => connect::run(world),
            Self::FanIn => fan_in::run(world),
            Self::Pairs => pairs::run(world),
            Self::Transaction => transaction::run(world),
            Self::Messages => messages::run(world),
            Self::Collectives => collectives::run(world),
            Self::Strided => strided::run(world),
            Self::Streams => streams::run(world),
            Self::Numbers => numbers::run(world),
            Self::Accumulate => accumulate::run(world),
            Self::Map => map::run(world),
            Self::Datagrams => datagrams::run(world),
        };
        let verdict = world.agree(result.as_ref().map(drop).map_err(Failure::clone));
        Outcome::new(self, start.elapsed().as_secs_f64(), verdict.and(result))
    }
}

pub(crate) fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let rank = photon_bootstrap::launcher_rank();
    let mut dossier = args.report.as_deref().map(|path| Dossier::new(path, rank.unwrap_or(0) == 0));
    let outcome = match rank {
        Some(_) => as_rank(args, dossier.as_mut()),
        None => {
            // Mistakes are reported once, before any rank is started.
            dossier.as_ref().map_or(Ok(()), Dossier::is_sound)?;
            let ranks = args.ranks.unwrap_or(OWN_RANKS);
            match Config::from_env()
                .map_err(Into::into)
                .and_then(|_| run::myself(ranks, Bind::None))
            {
                Ok(status) => return Ok(status),
                Err(error) => Err(error),
            }
        }
    };
    let passed = matches!(outcome, Ok(ExitCode::SUCCESS));
    let written = dossier.map_or(Ok(()), |dossier| dossier.close(passed, outcome.as_ref().err()));
    outcome.and_then(|status| written.map(|()| status))
}

fn as_rank(args: &Args, dossier: Option<&mut Dossier>) -> anyhow::Result<ExitCode> {
    // For a report the ranks must meet, even if one has a wrong setting. Init then names it.
    let config = if dossier.is_some() { internal::config_from_env() } else { Config::from_env()? };
    let timeout = internal::timeout(&config);
    let bootstrap = internal::join(
        photon::Bootstrap::launcher(),
        &config,
        timeout.saturating_mul(VERDICT_TIMEOUTS),
    )?;
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    let plan = Plan {
        seed: args.seed.unwrap_or_else(|| fastrand::u64(..1_000_000_000)),
        max_size: args.max_size,
        time: args.time,
        // Longer than the timeout, so that Photon's own account of a silent peer comes first.
        patience: timeout.saturating_add(timeout / 4),
    };
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let world = World::join(bootstrap, host, plan, config, Box::new(Photon::init_with));
    let world = world.map_err(|failure| anyhow!("rank {rank}: {failure}"))?;

    let outcome = (|| {
        ensure!(size > 1, "check needs at least 2 ranks, but the launcher started 1");
        let asked = args.ranks.map_or(size, |ranks| ranks as usize);
        ensure!(asked == size, "-n is {asked}, but the launcher started {size} ranks");
        check(&world, args, dossier)
    })();
    // Only rank 0 speaks and fails, or else the launcher might end it before it has spoken.
    match outcome {
        Err(error) if rank == 0 || error.is::<Broken>() => Err(error),
        Ok(false) if rank == 0 => Ok(ExitCode::FAILURE),
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// The ranks cannot reach each other any more, so each reports for itself.
#[derive(Debug)]
struct Broken(String);

impl fmt::Display for Broken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn fatal(world: &World, failure: &Failure) -> anyhow::Error {
    match failure.cause {
        Cause::Bootstrap => anyhow!(Broken(format!("rank {}: {failure}", world.rank))),
        _ => anyhow!("{failure}"),
    }
}

/// Runs the checks, and returns whether all have passed. Rank 0 prints.
fn check(world: &World, args: &Args, mut dossier: Option<&mut Dossier>) -> anyhow::Result<bool> {
    if let Some(dossier) = &mut dossier {
        dossier.survey(world).map_err(|failure| fatal(world, &failure))?;
    }
    // A backend that does not start at all is one error, and not one for each check.
    let trial = world.start(1).map_err(|failure| fatal(world, &failure));
    if let Some(dossier) = &mut dossier
        && !trial.as_ref().is_err_and(|error| error.is::<Broken>())
    {
        dossier.choices(world, trial.as_ref().ok()).map_err(|failure| fatal(world, &failure))?;
    }
    let trial = trial?;
    let mut report = Report {
        version: env!("CARGO_PKG_VERSION"),
        backend: trial.backend(),
        ranks: world.size,
        hosts: HashSet::<_>::from_iter(&world.hosts).len(),
        seed: world.plan.seed,
        passed: true,
        checks: Vec::new(),
    };
    drop(trial);

    let lines = world.rank == 0 && !args.json;
    if lines {
        crate::print(|out| report.heading(out))?;
    }
    let checks = if args.checks.is_empty() { Check::value_variants() } else { &args.checks };
    let mut broken = None;
    for check in BTreeSet::from_iter(checks) {
        if let Some(dossier) = &mut dossier {
            dossier.results(&report);
            dossier.begin(&check.to_string());
        }
        let outcome = check.run(world);
        if lines {
            crate::print(|out| outcome.line(out))?;
        }
        broken = outcome.failure.clone().filter(|failure| failure.cause == Cause::Bootstrap);
        report.passed &= outcome.passed;
        report.checks.push(outcome);
        if broken.is_some() {
            break;
        }
    }
    if world.rank == 0 && args.json {
        crate::print(|out| writeln!(out, "{}", serde_json::to_string_pretty(&report)?))?;
    }
    if let Some(dossier) = dossier {
        dossier.results(&report);
        broken = broken.or_else(|| dossier.measure(world).err());
    }
    broken.map_or(Ok(report.passed), |failure| Err(fatal(world, &failure)))
}

/// The longest message that the job's settings allow.
pub(crate) fn max_message(photon: &Photon) -> usize {
    limit(photon, "max_message")
}

/// The job's attribute of this name, as a number.
pub(crate) fn limit(photon: &Photon, name: &str) -> usize {
    let limit = photon.attributes().into_iter().find(|attribute| attribute.name == name);
    limit.and_then(|limit| limit.value.parse().ok()).unwrap_or(0)
}
