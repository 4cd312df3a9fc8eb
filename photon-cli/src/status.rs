//! `photon status`: what a live rank is doing, and what it waits for.

use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use photon::internal::{Question, Status, decode};
use rustix::io::Errno;
use serde::Serialize;

/// How long a rank has to answer.
const PATIENCE: Duration = Duration::from_secs(5);
/// How many processes are asked at a time.
const BATCH: usize = 64;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The process id of a rank on this host. That of a launcher or a script stands for the ranks below it
    #[arg(required = true, value_name = "PID", value_parser = clap::value_parser!(i32).range(1..))]
    processes: Vec<i32>,

    /// Print a JSON array, with an object for each rank
    #[arg(long)]
    json: bool,
}

/// One job of one process.
#[derive(Serialize)]
pub(crate) struct Report {
    pid: i32,
    #[serde(flatten)]
    status: Status,
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "process {}: {}", self.pid, self.status)
    }
}

pub(crate) fn main(args: &Args) -> Result<ExitCode> {
    let (mut reports, mut code) = (Vec::new(), ExitCode::SUCCESS);
    for outcome in gather(&args.processes)?.into_iter().flatten() {
        match outcome {
            Ok(report) => reports.push(report),
            Err(error) => code = (crate::say(format_args!("{error:#}")), ExitCode::FAILURE).1,
        }
    }
    reports.sort_by_key(|report| report.status.rank);
    crate::print(|out| match args.json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&reports)?),
        false => reports.iter().try_for_each(|report| writeln!(out, "{report}")),
    })?;
    Ok(code)
}

/// For each of the `roots`, the reports of the ranks that it and its descendants are, or why there are none.
pub(crate) fn gather(roots: &[i32]) -> Result<Vec<Vec<Result<Report>>>> {
    let all = procfs::process::all_processes().context("cannot list the processes")?;
    let all: Vec<_> = all.filter_map(|process| process.ok()?.stat().ok()).collect();
    let mut family: Vec<_> = all
        .iter()
        .filter_map(|it| Some((roots.iter().position(|&root| root == it.pid)?, it)))
        .collect();
    let mut next = 0;
    while let Some(&(root, parent)) = family.get(next) {
        family.extend(
            all.iter()
                .filter(|it| it.ppid == parent.pid && !roots.contains(&it.pid))
                .map(|it| (root, it)),
        );
        next += 1;
    }
    let mut found: Vec<Vec<_>> = roots.iter().map(|_| Vec::new()).collect();
    for batch in family.chunks(BATCH) {
        let asked: Vec<_> =
            batch.iter().map(|(_, process)| Question::ask(process.pid.cast_unsigned())).collect();
        let deadline = Instant::now() + PATIENCE;
        for (&(root, process), questions) in batch.iter().zip(asked) {
            let (pid, is_stopped) = (process.pid, matches!(process.state, 'T' | 't'));
            match questions {
                Ok(questions) => found[root]
                    .extend(questions.iter().map(|it| hear(it, pid, is_stopped, deadline))),
                Err(Errno::ACCESS) => found[root].push(Err(anyhow!(
                    "process {pid} is another user's, and answers only that user"
                ))),
                Err(errno) => found[root].push(Err(anyhow!("cannot ask process {pid}: {errno}"))),
            }
        }
    }
    for (place, pid) in roots.iter().enumerate() {
        if found[place].is_empty() && !roots[..place].contains(pid) {
            found[place].push(Err(match all.iter().any(|process| process.pid == *pid) {
                true => anyhow!("process {pid} is no rank, and has none below it. A rank answers from the end of its init to its finalize, within its network namespace"),
                false => anyhow!("there is no process {pid}"),
            }));
        }
    }
    Ok(found)
}

fn hear(question: &Question, pid: i32, is_stopped: bool, deadline: Instant) -> Result<Report> {
    if is_stopped {
        bail!("process {pid} is stopped, by a signal or a debugger");
    }
    let Some(answer) = question.answer(deadline.saturating_duration_since(Instant::now())) else {
        bail!(
            "process {pid} does not answer: it is frozen, out of descriptors, or held up in a function that Photon called"
        );
    };
    let status = decode(0, &answer).ok().with_context(|| {
        format!("process {pid} runs another release of Photon: ask with that release's command")
    })?;
    Ok(Report { pid, status })
}
