//! The `photon` command.

mod bench;
mod check;
mod info;
mod memory;
mod run;
mod status;
mod units;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::builder::PossibleValuesParser;
use clap::{Parser, Subcommand};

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
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    if let Some(backend) = &cli.backend {
        // SAFETY: no other thread has started.
        unsafe { std::env::set_var("PHOTON_BACKEND", backend.to_ascii_lowercase()) };
    }
    let outcome = match cli.command {
        Command::Run(args) => run::main(args),
        Command::Info(args) => info::main(&args),
        Command::Bench(args) => bench::main(&args),
        Command::Check(args) => check::main(&args),
        Command::Status(args) => status::main(&args),
    };
    outcome.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// Writes to standard output. A reader that has had enough, as `head` has, is no error.
fn print(write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> anyhow::Result<()> {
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
