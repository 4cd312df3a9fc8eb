//! `photon proxy`: lends this host's network to ranks that have none.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use photon::Config;
use photon::internal::{self, Lender};
use photon_proxy::{Address, Door, Network, Server};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::run::signals::{ENDING, Signals};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where ranks find it, as their PHOTON_PROXY: the path of a socket, or @NAME within one network namespace
    #[arg(value_parser = parse)]
    address: Address,
}

fn parse(text: &str) -> Result<Address, String> {
    Address::parse(text.trim()).ok_or_else(|| format!("it must be {}", Address::FORMS))
}

pub(crate) fn main(Args { address }: &Args) -> Result<ExitCode> {
    photon_sys::occupy_standard_descriptors();
    // Each client takes a few, and nothing here uses `select`.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let signals = Signals::take().context("cannot take signals")?;
    let _sweeper = start_sweeper(address).context("cannot start a process")?;
    let mut config = Config::from_env()?;
    let network = Arc::new(Lender(internal::settings(&mut config).clone()));
    let (doors, (backend, card)) = ([Door::open(address)?], network.route("auto")?);
    crate::print(|out| {
        writeln!(out, "ranks reach {backend} on {card} with PHOTON_PROXY={address}")
    })?;
    let mut server = Server::new(network);
    loop {
        while server.serve(&doors, Some(signals.as_fd()), None) {}
        if ENDING.contains(&signals.next()?.signal) {
            return Ok(ExitCode::SUCCESS);
        }
    }
}

/// Starts a process that removes the socket's file when the result is closed, even by `SIGKILL`.
fn start_sweeper(address: &Address) -> std::io::Result<Option<OwnedFd>> {
    if let Address::Abstract(_) = address {
        return Ok(None);
    }
    let (mut reader, writer) = std::io::pipe()?;
    // SAFETY: no other thread has started, so the child may do as it likes.
    match unsafe { libc::fork() } {
        -1 => Err(std::io::Error::last_os_error()),
        0 => {
            drop(writer);
            // A signal for the proxy's process group must not end it too.
            let _ = rustix::process::setsid();
            // SAFETY: it never uses them, and whoever reads the proxy's output must not wait for it.
            (0..3).for_each(|number| _ = unsafe { libc::close(number) });
            let _ = reader.read_to_end(&mut Vec::new());
            // A process that is being killed may close its door after the pipe.
            (0..100)
                .take_while(|_| !address.sweep())
                .for_each(|_| std::thread::sleep(Duration::from_millis(10)));
            // SAFETY: it ends the process.
            unsafe { libc::_exit(0) }
        }
        _ => Ok(Some(writer.into())),
    }
}
