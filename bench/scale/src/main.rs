//! How Photon grows with the size of a job. It prints each figure beside its target, and fails if
//! one is missed. Its jobs are started by the `photon` command in the same directory.

mod large;
mod memory;
mod ranks;

use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The table that is being printed.
#[derive(Default)]
struct Report {
    missed: usize,
}

impl Report {
    fn row(&mut self, what: &str, figure: f64, unit: &str, most: Option<f64>) {
        let missed = most.is_some_and(|most| figure > most);
        let verdict = if missed { ", MISSED" } else { "" };
        let target = most.map(|most| format!("at most {most}{verdict}")).unwrap_or_default();
        println!("{what:<68} {figure:>8.2} {unit:<4} {target}");
        self.missed += usize::from(missed);
    }
}

/// Runs this program with `arguments`, as a job of `ranks` or else by itself. Returns the largest of
/// each figure that its processes print.
fn figures<const N: usize>(ranks: Option<usize>, arguments: &[&str]) -> Result<[f64; N]> {
    let program = std::env::current_exe()?;
    let mut command = Command::new(&program);
    if let Some(ranks) = ranks {
        command = Command::new(program.with_file_name("photon"));
        command.args(["run", "-n", &ranks.to_string()]).arg(&program);
    }
    // Freed blocks that glibc caches for each thread would count as memory in use.
    command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
    let output = command.args(arguments).stderr(Stdio::inherit()).output();
    let output = output.map_err(|error| format!("cannot run {command:?}: {error}"))?;
    if !output.status.success() {
        return Err(format!("{command:?} ended with {}", output.status).into());
    }
    let mut largest = [f64::NEG_INFINITY; N];
    for (index, word) in String::from_utf8(output.stdout)?.split_whitespace().enumerate() {
        largest[index % N] = largest[index % N].max(word.parse()?);
    }
    Ok(largest)
}

fn measure(report: &mut Report) -> Result<()> {
    let start = Instant::now();
    let [resident] = figures(Some(128), &["all-to-all"])?;
    let seconds = start.elapsed().as_secs_f64();
    report.row("128 processes start, exchange all to all and finalize", seconds, "s", Some(10.0));
    report.row("resident after init, one of 128", resident / 1024.0, "MiB", Some(4.0));

    let [resident, own, untrimmed, bounced] = figures(Some(33), &["active-peers"])?;
    report.row("resident per active peer, with every ring wrapped", resident, "KiB", Some(128.0));
    report.row("  with shared pages counted half on each side", own, "KiB", None);
    report.row("  with the free memory that malloc keeps after the burst", untrimmed, "KiB", None);
    report.row("  with both bounce buffers filled too", bounced, "KiB", None);

    let [before, after] = figures(Some(2), &["ten-times"])?;
    report.row("resident data after 200,000 operations", before / 1024.0, "MiB", None);
    // Ranks end a page or two apart. A leak of one byte in 50 operations would be more than this.
    report.row("  after 2,000,000 more, in proportion", after / before, "x", Some(1.01));

    for medium in large::MEDIA {
        let [small, large] = figures(None, &["empty-probe", medium])?;
        report.row(&format!("{medium}: empty probe at 2 ranks"), small, "ns", None);
        report.row("  at 4,096 ranks, in proportion", large / small, "x", Some(1.5));
        for ranks in ["4096", "65536"] {
            let [resident, heap] = figures(None, &["untouched-peers", medium, ranks])?;
            let what = format!("  per untouched peer of {ranks}");
            report.row(
                &format!("{what}: resident, init's peak included"),
                resident,
                "B",
                Some(1024.0),
            );
            report.row(&format!("{what}: heap in use"), heap, "B", None);
        }
    }
    Ok(())
}

fn main() -> Result<ExitCode> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let figures = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["all-to-all"] => ranks::all_to_all()?,
        ["active-peers"] => ranks::active_peers()?,
        ["ten-times"] => ranks::ten_times()?,
        ["empty-probe", medium] => large::empty_probe(medium),
        ["untouched-peers", medium, ranks] => large::untouched_peers(medium, ranks.parse()?),
        [] => {
            let mut report = Report::default();
            measure(&mut report)?;
            return Ok(ExitCode::from(u8::from(report.missed > 0)));
        }
        _ => return Err("photon-scale takes no arguments".into()),
    };
    println!("{}", figures.iter().map(f64::to_string).collect::<Vec<_>>().join(" "));
    Ok(ExitCode::SUCCESS)
}
