//! The outcome of each check, as a line or as JSON.

use std::io::{self, Write};

use serde::Serialize;

use super::Check;
use super::failure::Failure;

/// What a check that has passed has to say.
#[derive(Serialize)]
pub(super) struct Findings {
    pub(super) summary: String,
    /// Lines to show under the summary.
    #[serde(skip)]
    pub(super) notes: Vec<String>,
    pub(super) figures: serde_json::Value,
}

impl Findings {
    pub(super) fn new(summary: String, figures: serde_json::Value) -> Self {
        Self { summary, notes: Vec::new(), figures }
    }
}

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) version: &'static str,
    pub(super) backend: &'static str,
    pub(super) ranks: usize,
    pub(super) hosts: usize,
    pub(super) seed: u64,
    pub(super) passed: bool,
    pub(super) checks: Vec<Outcome>,
}

impl Report {
    pub(super) fn heading(&self, out: &mut impl Write) -> io::Result<()> {
        let Self { version, backend, ranks, seed, .. } = self;
        let hosts = count(self.hosts, "host");
        writeln!(out, "Photon {version}, {ranks} ranks on {hosts}, backend {backend}, seed {seed}")
    }
}

#[derive(Serialize)]
pub(super) struct Outcome {
    check: Check,
    pub(super) passed: bool,
    seconds: f64,
    #[serde(flatten)]
    findings: Findings,
    pub(super) failure: Option<Failure>,
}

impl Outcome {
    pub(super) fn new(check: Check, seconds: f64, result: Result<Findings, Failure>) -> Self {
        let (findings, failure) = match result {
            Ok(findings) => (findings, None),
            Err(failure) => (Findings::new(failure.to_string(), Default::default()), Some(failure)),
        };
        Self { check, passed: failure.is_none(), seconds, findings, failure }
    }

    pub(super) fn line(&self, out: &mut impl Write) -> io::Result<()> {
        let Self { check, seconds, findings, .. } = self;
        let (verdict, check) = (if self.passed { "ok" } else { "FAILED" }, check.to_string());
        writeln!(out, "{verdict:<7}{check:<12}{seconds:>5.1} s  {}", findings.summary)?;
        findings.notes.iter().try_for_each(|note| writeln!(out, "{:28}{note}", ""))
    }
}

pub(super) fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The lower of the two in the middle; 0 for none.
pub(super) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len().saturating_sub(1) / 2).copied().unwrap_or(0.0)
}
