//! `photon check --report`: all that somebody without this hardware needs to know of a run, as one file.
//!
//! Rank 0 writes it anew before each step, so that a job which crashes or hangs leaves what was known until then.

mod launcher;
mod machine;

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use photon::Photon;
use serde::Serialize;
use serde_json::{Value, json};

use super::failure::{Cause, Failure, Result};
use super::report::Report;
use super::world::World;
use crate::bench;

/// The attributes that tell where a rank is on the network, by a part of their names.
const CHOICES: [&str; 7] = ["device", "interface", "provider", "gid", "pkey", "rail", "card"];
/// Each benchmark figure takes this share of the time of a check.
const SHARE: u32 = 10;

#[derive(Default, Serialize)]
struct Contents {
    version: &'static str,
    passed: bool,
    /// The step that had begun when this was written; none once the command has ended.
    unfinished: Option<String>,
    error: Option<String>,
    launcher: Value,
    hosts: Vec<Value>,
    choices: Vec<Value>,
    /// Rank 0's.
    attributes: Value,
    results: Value,
    benchmarks: Vec<Value>,
}

/// Every rank has one, and takes part in its steps.
pub(super) struct Dossier {
    path: PathBuf,
    /// Only the rank that writes has it.
    file: Option<io::Result<File>>,
    contents: Contents,
}

impl Dossier {
    pub(super) fn new(path: &Path, writes: bool) -> Self {
        let mut dossier = Self {
            path: path.to_owned(),
            file: writes.then(|| File::create(path)),
            contents: Contents { version: env!("CARGO_PKG_VERSION"), ..Contents::default() },
        };
        dossier.begin("meeting the other ranks");
        dossier
    }

    /// Fails if this rank has not been able to write the file.
    pub(super) fn is_sound(&self) -> anyhow::Result<()> {
        match &self.file {
            Some(Err(why)) => {
                Err(anyhow!("cannot write the report to {}: {why}", self.path.display()))
            }
            _ => Ok(()),
        }
    }

    /// Notes the `step` that comes next.
    pub(super) fn begin(&mut self, step: &str) {
        self.contents.unfinished = Some(step.to_owned());
        self.save();
    }

    fn save(&mut self) {
        let Some(Ok(file)) = &mut self.file else { return };
        let mut write = || {
            let text = serde_json::to_string_pretty(&self.contents)? + "\n";
            if file.metadata()?.is_file() {
                file.rewind()?;
                file.write_all(text.as_bytes())?;
                file.set_len(text.len() as u64)
            } else if self.contents.unfinished.is_none() {
                // A pipe can take only one version.
                file.write_all(text.as_bytes())
            } else {
                Ok(())
            }
        };
        if let Err(why) = write() {
            self.file = Some(Err(why));
        }
    }

    /// Makes sure that the file can be written, and gathers what each host has.
    pub(super) fn survey(&mut self, world: &World) -> Result<()> {
        world.agree(self.is_sound().map_err(|why| Failure::new(Cause::Error, why)))?;
        self.begin("surveying the hosts");
        if self.file.is_some() {
            self.contents.launcher = launcher::describe(Some(world.protocol()));
        }
        let own = leads_its_host(world).then(machine::describe);
        self.contents.hosts = world.agree(Ok(own))?.into_iter().flatten().collect();
        self.begin("init");
        Ok(())
    }

    /// Gathers the cards that the ranks of the job `trial` have taken, and the libraries that it has loaded.
    pub(super) fn choices(&mut self, world: &World, trial: Option<&Photon>) -> Result<()> {
        let attributes = trial.map(Photon::attributes).unwrap_or_default();
        let facts = |wanted: fn(&str) -> bool| {
            let wanted = attributes.iter().filter(|it| wanted(&it.name));
            Value::from_iter(wanted.map(|it| (it.name.as_str(), it.value.as_str())))
        };
        self.contents.attributes = facts(|_| true);
        let choice = json!({
            "rank": world.rank,
            "host": world.hosts[world.rank],
            "cpus": machine::cpus(),
            "backend": trial.map(Photon::backend),
            "attributes": facts(|name| CHOICES.iter().any(|part| name.contains(part))),
        });
        let own = (choice, leads_its_host(world).then(machine::libraries));
        let (choices, libraries): (_, Vec<_>) = world.agree(Ok(own))?.into_iter().unzip();
        self.contents.choices = choices;
        for (host, libraries) in self.contents.hosts.iter_mut().zip(libraries.iter().flatten()) {
            host["libraries"] = json!(libraries);
        }
        Ok(())
    }

    pub(super) fn results(&mut self, report: &Report) {
        self.contents.results = json!(report);
    }

    /// Measures between rank 0 and the first rank of another host, and the collectives of all ranks.
    pub(super) fn measure(&mut self, world: &World) -> Result<()> {
        // The other ranks wait for the pair in one exchange, for some timeouts at most.
        let time = (world.plan.time / SHARE).min(world.plan.patience / 50);
        let measure = |photon: Photon| {
            let figures = bench::summary(&photon, time, world.plan.max_size);
            figures.map_err(|why| Failure::new(Cause::Error, format_args!("benchmarks: {why:#}")))
        };
        let other = world.hosts.iter().position(|host| *host != world.hosts[0]).unwrap_or(1);
        self.begin(&format!("benchmarks between ranks 0 and {other}"));
        let figures = world.in_pair([0, other], measure)?;
        self.contents.benchmarks.extend(figures.map(|mut figures| {
            figures["between"] = json!([0, other]);
            figures
        }));
        if world.size > 2 {
            self.begin("benchmarks of collectives");
            let figures = measure(world.start(1)?);
            world.agree(figures.as_ref().map(drop).map_err(Failure::clone))?;
            self.contents.benchmarks.push(figures?);
        }
        Ok(())
    }

    /// Writes the file for the last time.
    pub(super) fn close(
        mut self,
        passed: bool,
        error: Option<&anyhow::Error>,
    ) -> anyhow::Result<()> {
        let contents = &mut self.contents;
        if contents.hosts.is_empty() && matches!(self.file, Some(Ok(_))) {
            (contents.launcher, contents.hosts) =
                (launcher::describe(None), vec![machine::describe()]);
        }
        (contents.passed, contents.unfinished) = (passed, None);
        contents.error = error.map(|error| format!("{error:#}"));
        self.save();
        self.is_sound()
    }
}

fn leads_its_host(world: &World) -> bool {
    !world.hosts[..world.rank].contains(&world.hosts[world.rank])
}
