//! `photon bench`: latency, rate and bandwidth between two ranks, and collectives of any number.

mod accumulate;
mod catalogue;
mod collectives;
mod datagrams;
mod loops;
mod messages;
mod pair;
mod plot;
mod report;
mod sampling;
mod streams;
mod strided;
mod touch;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args as _, FromArgMatches, ValueEnum};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use photon::{Config, Photon};
use photon_core::MAX_RANKS;
use photon_sys::settings::parse_size;

use crate::memory::Memory;
use crate::run::{self, Bind};
use crate::units::{size_label, time};
use catalogue::Test;
use datagrams::Datagrams;
use pair::Pair;
use report::{Report, Row};
use touch::Touch;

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

    /// How many ranks to start, unless a launcher has; over 2 only for collectives [default: 2]
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=MAX_RANKS as i64))]
    ranks: Option<u32>,

    /// The memory on both sides, for all but the collectives
    #[arg(long, value_enum, ignore_case = true, default_value = "alloc")]
    memory: Memory,

    /// What the sender writes and the receiver reads of each transfer
    #[arg(long, value_enum, ignore_case = true, default_value = "all")]
    touch: Touch,

    /// Have messages land in posted receives
    #[arg(long)]
    posted: bool,

    /// Connect the ranks before they send datagrams
    #[arg(long)]
    connected: bool,

    /// The longest part of a strided transfer
    #[arg(long, value_name = "SIZE", default_value = "8", value_parser = size)]
    part: usize,

    /// Where the ranks may run, unless a launcher started them
    #[arg(long, value_enum, ignore_case = true, default_value = "core")]
    bind: Bind,

    /// Print JSON
    #[arg(long, conflicts_with = "csv")]
    pub(crate) json: bool,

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

impl Args {
    /// Datagrams have an endpoint of their own, on which nothing else makes a connection.
    fn configure(&self, config: Config) -> Config {
        let in_summary = self.tests.is_empty() && self.ranks.is_none_or(|ranks| ranks == 2);
        let has_datagrams = in_summary || self.tests.iter().any(|test| test.is_datagram());
        if has_datagrams { config.endpoints(2) } else { config }
    }

    /// The tests to run, if a job of so many `ranks` can.
    fn tests(&self, ranks: usize) -> Result<Vec<Test>> {
        let asked = self.ranks.map_or(ranks, |asked| asked as usize);
        ensure!(asked == ranks, "-n is {asked}, but the launcher started {ranks} ranks");
        let mut tests = in_order(&self.tests);
        if tests.is_empty() {
            let fits = |test: &&Test| test.is_collective() || self.ranks.is_none_or(|n| n == 2);
            tests.extend(Test::value_variants().iter().filter(fits));
        }
        ensure!(
            ranks == 2 || ranks > 2 && tests.iter().all(|test| test.is_collective()),
            "bench needs 2 ranks, but the job has {ranks}. Give it `-n 2`; collectives take more"
        );
        Ok(tests)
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
        let ranks = args.ranks.unwrap_or(2);
        args.tests(ranks as usize)?;
        return run::myself(ranks, args.bind);
    }

    let photon = Photon::init(args.configure(Config::from_env()?))?;
    let tests = args.tests(photon.size())?;
    let report = cells(&photon, &tests, args).and_then(|cells| measure(&photon, cells, args));
    let report = report.with_context(|| format!("rank {}", photon.rank()))?;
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

/// What `photon bench --json` gives for this job, with so much `time` for each size up to the `largest`. It ends the job.
pub(crate) fn summary(
    photon: &Photon,
    time: Duration,
    largest: usize,
) -> Result<serde_json::Value> {
    let defaults =
        Args::augment_args(clap::Command::new("bench")).try_get_matches_from(["bench"])?;
    let args =
        Args { time, ranks: Some(photon.size() as u32), ..Args::from_arg_matches(&defaults)? };
    let mut cells = cells(photon, &args.tests(photon.size())?, &args)?;
    // Some collectives take a block for each rank.
    cells.retain(|&(_, bytes)| bytes <= largest && bytes * photon.size() <= LARGEST as usize);
    let report = measure(photon, cells, &args)?;
    photon.finalize()?;
    Ok(serde_json::to_value(report)?)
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

/// Each test at each of its sizes. Messages and datagrams that the job does not allow are left out,
/// unless both the test and the size were asked for.
fn cells(photon: &Photon, tests: &[Test], args: &Args) -> Result<Vec<(Test, usize)>> {
    let summary = args.tests.is_empty();
    let sized = |&test: &Test| test.sizes(&args.sizes, summary).into_iter().map(move |n| (test, n));
    let mut cells: Vec<_> = tests.iter().flat_map(sized).collect();
    for (applies, attribute, refusal) in [
        (
            Test::is_message as fn(Test) -> bool,
            "max_message",
            "PHOTON_MAX_MESSAGE allows no message",
        ),
        (Test::is_datagram, "max_datagram", "this backend carries no datagram"),
    ] {
        let (longest, before) = (crate::check::limit(photon, attribute), cells.len());
        cells.retain(|&(test, n)| !applies(test) || n <= longest);
        if cells.len() < before {
            let limit = format!("{refusal} over {}", size_label(longest));
            ensure!(!cells.is_empty() && (summary || args.sizes.is_empty()), limit);
            if photon.rank() == 0 {
                crate::say(format_args!("{limit}, so those sizes are left out"));
            }
        }
    }
    Ok(cells)
}

/// Runs this rank's side of the tests. Only rank 0's report has results.
fn measure(photon: &Photon, cells: Vec<(Test, usize)>, args: &Args) -> Result<Report> {
    let paired = cells.iter().filter(|(test, _)| !test.is_collective());
    let room = paired.map(|&(test, bytes)| loops::slots(test, bytes) * bytes).max();
    let mut pair = Pair::new(photon, room.unwrap_or(0), args.memory, args.touch)?;
    let mut datagrams = None;
    if cells.iter().any(|(test, _)| test.is_datagram()) {
        let depth = crate::check::limit(photon, "queue_depth");
        datagrams = Some(Datagrams::new(photon.endpoint(1)?, &pair, depth, args.connected)?);
    }

    let mut bar = ProgressBar::hidden();
    if photon.rank() == 0 {
        if cfg!(debug_assertions) {
            crate::say("this is a debug build, so the figures are low; build with --release");
        }
        let style = ProgressStyle::with_template("{msg:30} {wide_bar} {pos}/{len}")?;
        bar = ProgressBar::new(cells.len() as u64)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
    }
    let mut results = Vec::new();
    for (test, bytes) in cells {
        let name = format!("{test} of {}", size_label(bytes));
        bar.set_message(name.clone());
        let timing = if test.is_collective() {
            collectives::run(&mut pair.endpoint, test, bytes, args.touch, args.time)
        } else if let Some(datagrams) = datagrams.as_mut().filter(|_| test.is_datagram()) {
            datagrams.run(&mut pair, (test, bytes), args.time)
        } else {
            loops::run(&mut pair, test, bytes, args)
        };
        let quantity = test.quantity();
        results.extend(timing.context(name)?.map(|timing| Row {
            test,
            bytes,
            unit: quantity.unit(),
            median: quantity.figure(bytes, timing.median),
            p99: quantity.figure(bytes, timing.p99),
            operations: timing.operations,
        }));
        bar.inc(1);
    }
    // Nothing is reported until the other ranks have checked their data too.
    pair.endpoint.barrier(&photon::Group::ALL)?;
    Ok(Report {
        version: env!("CARGO_PKG_VERSION"),
        backend: photon.backend(),
        ranks: photon.size(),
        memory: args.memory,
        touch: args.touch,
        results,
    })
}
