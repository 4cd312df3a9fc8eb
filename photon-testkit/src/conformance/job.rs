//! The test's side of a job: starting ranks, relaying their allgathers, and judging their end.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::thread::JoinHandle;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::line::{BYE, CASE, FAILED, GATHER, Line, ORDERS, frame};
use super::orders::{self, Orders};
use super::{CHILD, Target, runs};
use crate::sim::Network;

/// A job that stopped early: in which of its runs, if it got to one, and why.
pub struct Failure {
    pub run: Option<usize>,
    pub message: String,
}

/// The ranks of a job. Dropping it ends those that are processes.
#[derive(Default)]
pub struct Ranks {
    pub lines: Vec<Line>,
    pub children: Vec<Child>,
    threads: Vec<JoinHandle<()>>,
}

impl Drop for Ranks {
    fn drop(&mut self) {
        for child in &mut self.children {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// Runs one job of `size` ranks. `test` is the name by which a process finds the calling test.
pub fn run(target: &Target, test: &str, size: usize, plan: &[usize]) -> Result<(), Failure> {
    let seed = std::env::var("CONFORMANCE_SEED").map_or(1, |seed| seed.parse().expect("a seed"));
    let networks = target.simulated.map(|(can, faults)| {
        let fresh = |&run: &usize| {
            Network::new(size, can, faults, seed << 16 | run as u64)
                .with_cards(target.cards)
                .with_datagrams(target.datagrams)
        };
        plan.iter().map(fresh).collect::<Vec<_>>()
    });
    let mut ranks = Ranks::default();
    for rank in 0..size {
        let (ours, theirs) = UnixStream::pair().expect("a socket pair");
        let orders = Orders {
            rank,
            size,
            scale: target.scale,
            patience: target.limit / 2,
            plan: plan.to_vec(),
        };
        ranks.lines.push(Line(ours));
        if let Some(networks) = networks.clone() {
            let settings = target.environment.clone();
            let work = move || orders::obey(Line(theirs), &orders, Some((networks, settings)));
            let thread = std::thread::Builder::new().name(format!("rank {rank}")).spawn(work);
            ranks.threads.push(thread.expect("a thread for a rank"));
        } else {
            ranks.children.push(spawn(target, test, rank, theirs));
            ranks.lines[rank].send(ORDERS, orders.encode().as_bytes()).expect("a rank's socket");
        }
    }
    let mut run = None;
    let outcome = relay(&mut ranks, target, &mut run).map(|()| {
        ranks.threads.drain(..).for_each(|thread| thread.join().expect("a rank's thread"));
    });
    let breaches: Vec<_> = networks.iter().flatten().flat_map(Network::violations).collect();
    let breach =
        breaches.first().map(|breach| format!("the backend contract is broken by {breach}"));
    match outcome.err().into_iter().chain(breach).collect::<Vec<_>>().join("; ") {
        message if message.is_empty() => Ok(()),
        message => Err(Failure { run, message }),
    }
}

fn spawn(target: &Target, test: &str, rank: usize, socket: UnixStream) -> Child {
    target
        .command(rank)
        .args([test, "--exact", "--nocapture", "--include-ignored"])
        .envs(target.environment.iter().cloned())
        .env(CHILD, "1")
        .stdin(OwnedFd::from(socket))
        .stdout(Stdio::null())
        .spawn()
        .expect("a process for a rank")
}

/// Serves the ranks until all have said goodbye. `run` follows the latest that any has started.
pub fn relay(ranks: &mut Ranks, target: &Target, run: &mut Option<usize>) -> Result<(), String> {
    let lines = &ranks.lines;
    let mut live: Vec<usize> = (0..lines.len()).collect();
    let mut gathered: Vec<Option<Vec<u8>>> = vec![None; lines.len()];
    let mut started = Instant::now();
    while !live.is_empty() {
        let mut set: Vec<_> =
            live.iter().map(|&r| PollFd::new(&lines[r].0, PollFlags::IN)).collect();
        let _ = poll(&mut set, Some(&Timespec { tv_sec: 1, tv_nsec: 0 }));
        if started.elapsed() > target.limit {
            live.retain(|&rank| gathered[rank].is_none());
            return Err(format!("ranks {live:?} are not done after {:?}", target.limit));
        }
        let ready = set.iter().position(|entry| !entry.revents().is_empty());
        let Some(rank) = ready.map(|index| live[index]) else { continue };
        match lines[rank].receive() {
            Ok((GATHER, bytes)) => gathered[rank] = Some(bytes),
            Ok((BYE, _)) => live.retain(|&other| other != rank),
            Ok((CASE, index)) => {
                let next = String::from_utf8_lossy(&index).parse().ok();
                if next > *run {
                    if let (Some(run), Some(_)) = (*run, std::env::var_os("CONFORMANCE_TIMES")) {
                        eprintln!("{:>6} ms {}", started.elapsed().as_millis(), runs()[run]);
                    }
                    (*run, started) = (next, Instant::now());
                }
            }
            Ok((FAILED, text)) => {
                return Err(format!("rank {rank}: {}", String::from_utf8_lossy(&text)));
            }
            _ => {
                let status = ranks.children.get_mut(rank).and_then(|child| child.wait().ok());
                let status = status.map(|status| format!(" with {status}")).unwrap_or_default();
                return Err(format!("rank {rank} ended early{status}"));
            }
        }
        if live.iter().all(|&rank| gathered[rank].is_some()) {
            let parts = gathered.iter_mut().map(|part| part.take().unwrap_or_default());
            let answer: Vec<u8> = parts.flat_map(|part| frame(GATHER, &part)).collect();
            live.iter().for_each(|&rank| _ = (&lines[rank].0).write_all(&answer));
        }
    }
    Ok(())
}
