//! Results as a table, JSON or CSV.

use std::io::{self, Write};

use serde::Serialize;

use super::catalogue::Test;
use super::touch::Touch;
use crate::memory::Memory;
use crate::units::{figure, size_label};

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) version: &'static str,
    /// The backend that carried the traffic.
    pub(super) backend: &'static str,
    pub(super) ranks: usize,
    pub(super) memory: Memory,
    pub(super) touch: Touch,
    pub(super) results: Vec<Row>,
}

#[derive(Serialize)]
pub(super) struct Row {
    pub(super) test: Test,
    pub(super) bytes: usize,
    pub(super) unit: &'static str,
    pub(super) median: f64,
    /// The slow end: 99% of the samples were at least this good.
    pub(super) p99: f64,
    pub(super) operations: u64,
}

impl Report {
    /// The rows of each test.
    pub(super) fn series(&self) -> impl Iterator<Item = &[Row]> {
        self.results.chunk_by(|a, b| a.test == b.test)
    }

    pub(super) fn table(&self, out: &mut impl Write) -> io::Result<()> {
        let Self { version, ranks, backend, .. } = self;
        writeln!(out, "Photon {version}, {ranks} ranks on {backend}, data checked")?;
        for rows in self.series() {
            let title = format!("{} ({})", rows[0].test, rows[0].unit);
            writeln!(out, "\n{title:<26}{:>10}{:>10}", "median", "p99")?;
            for row in rows {
                let (size, median, p99) =
                    (size_label(row.bytes), figure(row.median), figure(row.p99));
                writeln!(out, "{size:>10}{median:>26}{p99:>10}")?;
            }
        }
        Ok(())
    }

    pub(super) fn csv(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "test,backend,bytes,unit,median,p99,operations")?;
        for Row { test, bytes, unit, median, p99, operations } in &self.results {
            let (backend, median, p99) = (&self.backend, figure(*median), figure(*p99));
            writeln!(out, "{test},{backend},{bytes},{unit},{median},{p99},{operations}")?;
        }
        Ok(())
    }
}
