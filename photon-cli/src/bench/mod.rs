//! `photon bench`: latency, rate and bandwidth between two ranks.

mod loops;
mod pair;
mod plot;
mod report;
mod sampling;

use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use photon::{Config, Photon};
use photon_sys::settings::parse_size;

use crate::run::{self, Bind};
use crate::units::{size_label, time};
use pair::Pair;
use report::{Report, Row};

const LARGEST: u64 = 64 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to measure, at every power of two [default: a summary of all]
    #[arg(value_enum, ignore_case = true, value_name = "TEST")]
    tests: Vec<Test>,

    /// The sizes to measure instead, such as 8,4K,1M
    #[arg(long, value_delimiter = ',', value_parser = size)]
    sizes: Vec<usize>,

    /// How long to measure each size
    #[arg(long, default_value = "300ms", value_parser = time)]
    time: Duration,

    /// Where the two ranks may run, unless a launcher started them
    #[arg(long, value_enum, ignore_case = true, default_value = "core")]
    bind: Bind,

    /// Print JSON
    #[arg(long, conflicts_with = "csv")]
    json: bool,

    /// Print CSV
    #[arg(long)]
    csv: bool,

    /// Also draw the results by size
    #[arg(long, value_name = "FILE.svg", value_parser = chart_path)]
    plot: Option<PathBuf>,
}

fn size(text: &str) -> Result<usize, &'static str> {
    let fits = |size: &u64| (8..=LARGEST).contains(size) && size.is_multiple_of(8);
    let size = parse_size(text).filter(fits).ok_or("a size is a multiple of 8, from 8 to 64M")?;
    Ok(size as usize)
}

fn chart_path(text: &str) -> Result<PathBuf, &'static str> {
    let is_svg = Path::new(text).extension().is_none_or(|end| end.eq_ignore_ascii_case("svg"));
    is_svg.then(|| text.into()).ok_or("the chart is SVG, so its name should end in .svg")
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
enum Test {
    /// Half a round trip of puts with remote ids
    PutLatency,
    /// One blocking get
    GetLatency,
    /// One blocking fetch-add
    AtomicLatency,
    /// A stream of small puts with remote ids
    PutRate,
    /// The same stream, in bytes
    PutBandwidth,
    /// A stream of gets
    GetBandwidth,
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

impl Test {
    /// What it measures, and in which unit.
    fn quantity(self) -> (&'static str, &'static str) {
        match self {
            Self::PutLatency | Self::GetLatency | Self::AtomicLatency => ("latency", "ns"),
            Self::PutRate => ("rate", "M/s"),
            Self::PutBandwidth | Self::GetBandwidth => ("bandwidth", "GB/s"),
        }
    }

    /// The figure for transfers of `bytes` that take `nanoseconds` each.
    fn figure(self, bytes: usize, nanoseconds: f64) -> f64 {
        match self {
            Self::PutLatency | Self::GetLatency | Self::AtomicLatency => nanoseconds,
            Self::PutRate => 1e3 / nanoseconds,
            Self::PutBandwidth | Self::GetBandwidth => bytes as f64 / nanoseconds,
        }
    }

    fn sizes(self, args: &Args) -> Vec<usize> {
        let (summary, largest_power): (&[u32], _) = match self {
            Self::AtomicLatency => return vec![8],
            Self::PutLatency | Self::GetLatency => (&[3, 6, 9, 12, 14, 16, 20], 22),
            Self::PutRate => (&[3, 6, 9, 12], 12),
            Self::PutBandwidth | Self::GetBandwidth => (&[9, 12, 14, 16, 18, 20], 22),
        };
        match (&args.sizes[..], &args.tests[..]) {
            ([], []) => summary.iter().map(|power| 1 << power).collect(),
            ([], _) => (3..=largest_power).map(|power| 1 << power).collect(),
            (given, _) => in_order(given),
        }
    }
}

fn in_order<T: Ord + Copy>(items: &[T]) -> Vec<T> {
    std::collections::BTreeSet::from_iter(items.iter().copied()).into_iter().collect()
}

pub(crate) fn main(args: &Args) -> Result<ExitCode> {
    if !photon_bootstrap::launcher_present() {
        // Mistakes are reported once, and before the wait.
        Config::from_env()?;
        args.plot.as_deref().map(check_writable).transpose()?;
        return run::myself(2, args.bind);
    }

    let photon = Photon::init(Config::from_env()?)?;
    let size = photon.size();
    ensure!(size == 2, "bench needs 2 ranks, but the launcher started {size}. Give it `-n 2`");
    let report = measure(&photon, args).with_context(|| format!("rank {}", photon.rank()))?;
    photon.finalize()?;
    if photon.rank() == 0 {
        crate::print(|out| match args {
            Args { json: true, .. } => writeln!(out, "{}", serde_json::to_string_pretty(&report)?),
            Args { csv: true, .. } => report.csv(out),
            _ => report.table(out),
        })?;
        if let Some(path) = &args.plot {
            std::fs::write(path, plot::svg(&report)?).with_context(|| cannot_write(path))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the chart to {}", path.display())
}

/// Leaves the file as it was.
fn check_writable(path: &Path) -> Result<()> {
    match std::fs::File::create_new(path) {
        Ok(_) => std::fs::remove_file(path),
        Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => Err(error),
        Err(_) => std::fs::File::options().append(true).open(path).map(drop),
    }
    .with_context(|| cannot_write(path))
}

/// Runs both sides of the tests. Only rank 0's report has results.
fn measure(photon: &Photon, args: &Args) -> Result<Report> {
    let tests = in_order(if args.tests.is_empty() { Test::value_variants() } else { &args.tests });
    let sized = |test: Test| test.sizes(args).into_iter().map(move |bytes| (test, bytes));
    let cells: Vec<_> = tests.into_iter().flat_map(sized).collect();
    let room = cells.iter().map(|&(test, bytes)| loops::slots(test, bytes) * bytes).max();
    let mut pair = Pair::new(photon, room.unwrap_or(0))?;

    let mut bar = ProgressBar::hidden();
    if photon.rank() == 0 {
        if cfg!(debug_assertions) {
            crate::say("this is a debug build, so the figures are low; build with --release");
        }
        let style = ProgressStyle::with_template("{msg:24} {wide_bar} {pos}/{len}")?;
        bar = ProgressBar::new(cells.len() as u64)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
    }
    let mut results = Vec::new();
    for (test, bytes) in cells {
        let name = format!("{test} of {}", size_label(bytes));
        bar.set_message(name.clone());
        let timing = loops::run(&mut pair, test, bytes, args.time).context(name)?;
        results.extend(timing.map(|timing| Row {
            test,
            bytes,
            unit: test.quantity().1,
            median: test.figure(bytes, timing.median),
            p99: test.figure(bytes, timing.p99),
            operations: timing.operations,
        }));
        bar.inc(1);
    }
    // Nothing is reported until rank 1 has checked its data too.
    pair.meet()?;
    Ok(Report { version: env!("CARGO_PKG_VERSION"), backend: photon.backend(), results })
}
