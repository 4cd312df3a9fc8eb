//! The `photon` command.

mod bench;
mod check;
mod info;
mod memory;
mod proxy;
mod run;
mod status;
mod units;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use clap::builder::PossibleValuesParser;
use clap::{Parser, Subcommand};
use serde_json::{Value, json};

/// How long a failed rank lets rank 0 print, before its own exit makes the launcher end the job.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Whether anything has been written to standard output.
static HAS_PRINTED: AtomicBool = AtomicBool::new(false);

fn backends() -> PossibleValuesParser {
    let networks = photon::internal::NETWORKS.iter().map(|network| network.name);
    PossibleValuesParser::new(["auto", "shm"].into_iter().chain(networks))
}

/// Launches, inspects, measures and checks jobs of Photon, the one-sided RDMA runtime
#[derive(Parser)]
#[command(name = "photon", version)]
struct Cli {
    /// The backend that carries all traffic; overrides PHOTON_BACKEND
    #[arg(long, global = true, value_parser = backends(), ignore_case = true)]
    backend: Option<String>,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program as the ranks of a job on this host
    Run(run::Args),
    /// Show the backends, devices, routes and settings of this host
    Info(info::Args),
    /// Measure latency, rate and bandwidth between two ranks, and collectives
    Bench(bench::Args),
    /// Test a fabric: every kind of operation, with all data checked
    Check(check::Args),
    /// Say what a live rank is blocked in, and what it waits for
    Status(status::Args),
    /// Lend this host's network to ranks that have none
    Proxy(proxy::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    if let Some(backend) = &cli.backend {
        // SAFETY: no other thread has started.
        unsafe { std::env::set_var("PHOTON_BACKEND", backend.to_ascii_lowercase()) };
    }
    let empty_report = match &cli.command {
        Command::Bench(args) if args.json => Some(json!({ "results": [] })),
        Command::Check(args) if args.json => Some(json!({ "passed": false, "checks": [] })),
        _ => None,
    };
    let outcome = match cli.command {
        Command::Run(args) => run::main(args),
        Command::Info(args) => info::main(&args),
        Command::Bench(args) => bench::main(&args),
        Command::Check(args) => check::main(&args),
        Command::Status(args) => status::main(&args),
        Command::Proxy(args) => proxy::main(&args),
    };
    outcome.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        if let Some(report) = empty_report {
            report_failure(report, &error);
        }
        ExitCode::FAILURE
    })
}

/// Gives whoever asked for JSON one object from the whole job, though there are no results.
fn report_failure(mut report: Value, error: &anyhow::Error) {
    if photon_bootstrap::launcher_rank().is_some_and(|rank| rank > 0) {
        std::thread::sleep(LAST_WORDS);
    } else if !HAS_PRINTED.load(Relaxed) {
        report["version"] = env!("CARGO_PKG_VERSION").into();
        report["error"] = format!("{error:#}").into();
        let _ = print(|out| writeln!(out, "{report:#}"));
    }
}

/// Writes to standard output. A reader that has had enough, as `head` has, is no error.
fn print(write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> anyhow::Result<()> {
    HAS_PRINTED.store(true, Relaxed);
    let mut text = Vec::new();
    match write(&mut text).and_then(|()| io::stdout().write_all(&text)) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write the output"),
    }
}

/// Tells the user in one write, so that the ranks' lines do not mix, and survives a closed pipe.
fn say(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("photon: {message}\n").as_bytes());
}
