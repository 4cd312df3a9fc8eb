//! What the suite runs on.

use std::process::Command;
use std::time::Duration;

use photon_core::backend::Capabilities;

use crate::sim::{Datagrams, Faults};

/// A backend, and how hard to drive it.
#[derive(Clone, Debug)]
pub struct Target {
    pub(super) simulated: Option<(Capabilities, Faults)>,
    pub(super) datagrams: Datagrams,
    pub(super) environment: Vec<(String, String)>,
    pub(super) scale: f64,
    pub(super) limit: Duration,
    pub(super) huge: bool,
    pub(super) only: Vec<String>,
    /// How many devices a simulated rank has.
    pub(super) cards: usize,
    prefixes: Vec<Vec<String>>,
}

impl Target {
    /// Ranks that are processes of this host, with `PHOTON_BACKEND` set to `backend`.
    pub fn processes(backend: &str) -> Self {
        Self::new(None).env("PHOTON_BACKEND", backend)
    }

    /// Ranks that are threads on a simulated network. `CONFORMANCE_SEED` changes its seed.
    pub fn simulated(capabilities: Capabilities, faults: Faults) -> Self {
        Self::new(Some((capabilities, faults)))
    }

    fn new(simulated: Option<(Capabilities, Faults)>) -> Self {
        let (environment, only, limit) = (Vec::new(), Vec::new(), Duration::from_secs(60));
        Self {
            simulated,
            datagrams: Datagrams::default(),
            environment,
            scale: 1.0,
            limit,
            huge: false,
            only,
            cards: 1,
            prefixes: Vec::new(),
        }
    }

    pub(super) fn is_shared_memory(&self) -> bool {
        self.environment.iter().any(|(name, value)| name == "PHOTON_BACKEND" && value == "shm")
    }

    /// Sets a variable for the ranks. Simulated ranks see only `PHOTON_*` settings.
    #[must_use]
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.environment.push((name.to_owned(), value.to_string()));
        self
    }

    /// Gives each simulated rank so many devices, over which its endpoints spread. `PHOTON_RAILS` stripes over them.
    #[must_use]
    pub fn cards(self, cards: usize) -> Self {
        Self { cards, ..self }
    }

    /// Starts the ranks through these commands in turn, each of which executes its further arguments.
    #[must_use]
    pub fn through(self, prefixes: impl IntoIterator<Item = Vec<String>>) -> Self {
        Self { prefixes: prefixes.into_iter().collect(), ..self }
    }

    /// The command that runs this program again, as `rank`.
    pub(super) fn command(&self, rank: usize) -> Command {
        let test = std::env::current_exe().expect("the path of the test");
        let Some(prefix) = self.prefixes.iter().cycle().nth(rank) else {
            return Command::new(test);
        };
        let mut command = Command::new(&prefix[0]);
        command.args(&prefix[1..]).arg(test);
        command
    }

    /// Multiplies the counts of operations, which suit shared memory, by `factor`.
    #[must_use]
    pub fn scale(self, factor: f64) -> Self {
        Self { scale: factor, ..self }
    }

    /// Gives a simulated network datagrams.
    #[must_use]
    pub fn with_datagrams(self, datagrams: Datagrams) -> Self {
        Self { datagrams, ..self }
    }

    /// Also moves more than 4 GiB in one transfer.
    #[must_use]
    pub fn with_huge_transfer(self) -> Self {
        Self { huge: true, ..self }
    }

    /// Runs only the cases whose full name, such as `put::ids_arrive_in_order/own`, contains one
    /// of `parts`. The variable `CONFORMANCE_CASE` narrows any run in the same way.
    #[must_use]
    pub fn only(self, parts: &[&str]) -> Self {
        Self { only: parts.iter().map(|&part| part.to_owned()).collect(), ..self }
    }

    /// Runs all cases but those whose full name contains one of `parts`.
    #[must_use]
    pub fn except(self, parts: &[&str]) -> Self {
        let names = super::runs().into_iter().map(|run| run.to_string());
        Self {
            only: names.filter(|name| !parts.iter().any(|it| name.contains(it))).collect(),
            ..self
        }
    }
}
