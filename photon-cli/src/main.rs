//! The `photon` command.

mod run;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

const BACKENDS: [&str; 6] = ["auto", "shm", "fabric", "verbs", "dapl", "ugni"];

/// Launches, inspects and measures jobs of Photon, the one-sided RDMA runtime
#[derive(Parser)]
#[command(name = "photon", version)]
struct Cli {
    /// The backend that carries all traffic; overrides PHOTON_BACKEND
    #[arg(long, global = true, value_parser = BACKENDS, ignore_case = true)]
    backend: Option<String>,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program as the ranks of a job on this host
    Run(run::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    if let Some(backend) = &cli.backend {
        // SAFETY: no other thread has started.
        unsafe { std::env::set_var("PHOTON_BACKEND", backend.to_ascii_lowercase()) };
    }
    let outcome = match cli.command {
        Command::Run(args) => run::main(args),
    };
    outcome.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// Tells the user in one write, so that the ranks' lines do not mix, and survives a closed pipe.
fn say(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("photon: {message}\n").as_bytes());
}
