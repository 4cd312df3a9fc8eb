//! What a trial is given: a process's place in a job that it has yet to join.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use photon::{Bootstrap, Config, Error, Photon, Result};

use super::prelude::*;
use crate::conformance::line::{BYE, FAILED, Line};
use crate::conformance::orders::Orders;

/// One process of a trial.
pub struct Launch {
    pub(super) me: usize,
    pub(super) size: usize,
    /// Which of the trial's jobs this is. In odd ones, regions are the caller's own memory.
    pub(super) round: usize,
    /// How often Photon has used the bootstrap.
    pub(super) allgathers: Arc<AtomicUsize>,
    line: Arc<Line>,
    orders: Orders,
    retired: AtomicBool,
}

impl Launch {
    /// Is a rank of the test at the other end of standard input.
    pub(super) fn take(trial: fn(&Self)) -> ! {
        process::end_with_parent();
        // SAFETY: both descriptors stay open, and the default action is no handler.
        unsafe {
            libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO);
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        }
        let line = Line(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into());
        let orders = Orders::decode(&String::from_utf8(line.receive().unwrap().1).unwrap());
        let (me, size, round) = (orders.rank, orders.size, orders.plan[0]);
        let (line, allgathers, retired) = (Arc::new(line), Arc::default(), false.into());
        // A failure is told before the unwinding lets peers see this rank go.
        let reporter = line.clone();
        std::panic::set_hook(Box::new(move |panic| {
            eprintln!("rank {me} {panic}");
            let _ = reporter.send(FAILED, b"it failed");
        }));
        let launch = Self { me, size, round, allgathers, line, orders, retired };
        let outcome = catch_unwind(AssertUnwindSafe(|| trial(&launch)));
        launch.retire();
        std::process::exit(outcome.is_err().into())
    }

    /// Takes no part in later gathers and barriers, as a rank that is about to be killed must.
    pub(super) fn retire(&self) {
        if !self.retired.swap(true, Relaxed) {
            self.line.send(BYE, &[]).unwrap();
        }
    }

    /// A bootstrap that lets `edit` change what each other rank has sent.
    pub(super) fn bootstrap(&self, edit: fn(&mut [u8])) -> Bootstrap<'static> {
        let (line, me, size, calls) =
            (self.line.clone(), self.me, self.size, self.allgathers.clone());
        Bootstrap::custom(me, size, move |mine, all| {
            calls.fetch_add(1, Relaxed);
            let blocks = line.allgather(size, mine).unwrap();
            for (rank, (block, to)) in blocks.iter().zip(all.chunks_mut(mine.len())).enumerate() {
                if block.len() != to.len() {
                    return Err(Error::new(ErrorKind::Bootstrap, format!("rank {rank} has gone")));
                }
                to.copy_from_slice(block);
                if rank != me {
                    edit(to);
                }
            }
            Ok(())
        })
    }

    /// Joins with the environment's settings and these.
    pub(super) fn try_join(&self, settings: &[(&str, &str)]) -> Result<Rank> {
        let config = settings.iter().fold(Config::from_env()?, |c, (k, v)| c.set(k, v));
        let photon = Photon::init_with(config, self.bootstrap(|_| {}))?;
        let mut rank = Rank::new(photon, self.line.clone(), &self.orders, None);
        rank.own_memory = self.round % 2 == 1;
        Ok(rank)
    }

    pub(super) fn join(&self) -> Rank {
        self.try_join(&[]).unwrap()
    }

    /// A timeout that a trial can afford to wait for: 2 s, and longer on a slow target.
    pub(super) fn short_timeout(&self) -> Duration {
        Duration::from_millis((self.orders.patience / 15).as_millis().min(10_000) as u64)
    }

    pub(super) fn join_with_short_timeout(&self) -> Rank {
        let timeout = format!("{}ms", self.short_timeout().as_millis());
        self.try_join(&[("PHOTON_TIMEOUT", &timeout)]).unwrap()
    }

    /// Every rank's bytes, without a call of Photon. A retired rank's are empty.
    pub(super) fn gather(&self, mine: &[u8]) -> Vec<Vec<u8>> {
        self.line.allgather(self.size, mine).unwrap()
    }

    pub(super) fn barrier(&self) {
        self.gather(&[]);
    }

    /// Every rank's process. It is a barrier.
    pub(super) fn processes(&self) -> Vec<Process> {
        let ids = self.gather(&std::process::id().to_ne_bytes());
        let open = |id: Vec<u8>| Process::open(i32::from_ne_bytes(id.try_into().unwrap()));
        let processes = ids.into_iter().map(open).collect();
        self.barrier();
        processes
    }

    /// A count, scaled to the backend's speed.
    pub(super) fn count(&self, full: usize) -> usize {
        ((full as f64 * self.orders.scale) as usize).max(4)
    }
}

#[track_caller]
pub fn assert_says(error: &Error, kind: ErrorKind, words: &str) {
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[track_caller]
pub fn assert_names(error: &Error, kind: ErrorKind, rank: usize) {
    assert_says(error, kind, &format!("rank {rank}"));
    assert_eq!(error.peer(), Some(rank), "{error:?}");
}

/// Has every pair of ranks make contact. It is a barrier.
pub fn wire_up_all(r: &mut Rank) {
    let me = r.me;
    for peer in (0..r.size).filter(|&peer| peer != me) {
        r.post(|e| e.notify(peer, Notify::remote(0)));
    }
    (1..r.size).for_each(|_| assert_eq!(r.remote().id, 0));
    r.barrier();
}

/// Makes checked transfers of every kind round the ring of all ranks.
pub fn work_out(r: &mut Rank) {
    const LEN: usize = 300_000;
    let ((inbox, all), me, next, previous) = (r.expose(8 + LEN), r.me, r.next, r.previous);
    let (ours, theirs, to) = (pattern(me, LEN), pattern(previous, LEN), all[next].at(8));
    let source = r.photon.buffer(ours.clone()).unwrap();
    for (turn, len) in [8, 1000, LEN].into_iter().enumerate() {
        let from = source.source(0..len).unwrap();
        r.post(|e| e.put_with_completion(next, from, to, Notify::both(1, 2)));
        assert_eq!((r.local().brief(), r.remote().brief()), ((next, 1, len), (previous, 2, len)));
        assert_holds(&inbox, 8, &theirs[..len]);
        r.endpoint.barrier(&Group::ALL).unwrap();

        let mut back = vec![0u8; len];
        r.endpoint.get(next, &mut back, to).unwrap();
        assert_same(&back, &ours[..len]);
        assert_eq!(r.endpoint.atomic(next, all[next].at(0), AtomicOp::Add(1)), Ok(turn as u64));
        r.post(|e| e.send(next, from, 3));
        let Event::Message { id: 3, data, .. } = r.event() else { panic!("no message came") };
        assert_same(&data, &theirs[..len]);
        r.endpoint.flush(next).unwrap();

        let mut sum = [me];
        r.endpoint.allreduce(&Group::ALL, &mut sum, Reduction::Sum).unwrap();
        assert_eq!(sum, [(0..r.size).sum::<usize>()]);
    }
}
