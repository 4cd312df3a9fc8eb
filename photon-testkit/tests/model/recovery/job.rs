//! Ranks that each make one blocking call at a time, and sleep in it until they are woken.
//!
//! A progress thread runs only when it is called or has asked to come back, so a lost wake-up is a hang.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use photon_core::backend::{Capabilities, Immediate};
use photon_core::engine::{Engine, Limits, Mode, Post, Request, Status, What};
use photon_core::{Event, Filter, Result};
use photon_testkit::sim::{CAPABLE, Faults};

use crate::world::{Shape, World, start};

pub const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Rank {
    /// Absent once it has died or finalized.
    pub engine: Option<Engine>,
    pub request: Option<Request>,
    /// Whom it has been told to be lost, in that order.
    pub mourned: Vec<usize>,
    is_leaving: bool,
    /// The engine's activity, while the program sleeps.
    asleep: Option<u64>,
    ticking: bool,
    /// When the progress thread comes back.
    due: Option<Duration>,
}

pub struct Job {
    pub ranks: Vec<Rank>,
    pub random: Rng,
    pub now: Duration,
    world: World,
}

impl Job {
    pub fn new(ranks: usize, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let immediate = [Immediate::None, Immediate::Bits32, Immediate::Bits64][random.usize(..3)];
        let shape = Shape {
            ranks,
            per_host: [0, 3, ranks][random.usize(..3)],
            capabilities: Capabilities { immediate, ordered_writes: random.bool(), ..CAPABLE },
            ledger_bytes: 8 << 10,
            ptrace: random.bool(),
            limits: Limits { queue_depth: 64, max_id: 8, max_message: 64, timeout: TIMEOUT },
        };
        let (world, engines) = World::start(shape, seed);
        world.network.set_faults(Faults {
            delay: random.u8(..4).into(),
            descriptors: false,
            ..Faults::NONE
        });
        let rank = |engine| {
            let (request, mourned, is_leaving, asleep, due) = Default::default();
            Rank { engine: Some(engine), request, mourned, is_leaving, asleep, ticking: true, due }
        };
        Self { ranks: engines.into_iter().map(rank).collect(), random, now: Duration::ZERO, world }
    }

    pub fn engine(&mut self, rank: usize) -> &mut Engine {
        self.ranks[rank].engine.as_mut().expect("a rank that is there")
    }

    /// Whether its program can make a call.
    pub fn is_free(&self, rank: usize) -> bool {
        let Rank { engine, request, is_leaving, .. } = &self.ranks[rank];
        engine.is_some() && request.is_none() && !is_leaving
    }

    /// Starts a blocking call, and says whether it has ended well on the spot.
    ///
    /// # Safety
    /// Its arrays stay until it has ended, or the rank has gone.
    pub unsafe fn call(&mut self, rank: usize, what: What<'_>) -> bool {
        let post = Post { peer: 0, what, mode: Mode::Blocking };
        // SAFETY: the caller's.
        if let Status::Pending(request) = unsafe { start(self.engine(rank), post, true) }.unwrap() {
            self.ranks[rank].request = Some(request);
        }
        self.ranks[rank].request.is_none()
    }

    /// The turn of a program that is in a call. Gives the result, if that ends.
    pub fn test(&mut self, rank: usize) -> Option<Result<Vec<u8>>> {
        let Rank { engine: Some(engine), request, asleep, .. } = &mut self.ranks[rank] else {
            return None;
        };
        let open = (*request)?;
        let rung = self.world.nodes[rank].machine.rung.swap(false, Relaxed);
        if !rung && *asleep == Some(engine.activity()) {
            return None;
        }
        asleep.take().inspect(|_| engine.disarm());
        let Some(result) = engine.test(open, self.random.u8(..16) == 0) else {
            *asleep = (self.random.u8(..4) == 0 && engine.arm(None)).then(|| engine.activity());
            return None;
        };
        *request = None;
        Some(result.map(|output| output.data.to_vec()))
    }

    pub fn take_events(&mut self, rank: usize) {
        while let Some(event) = self.engine(rank).probe(Filter::ANY).unwrap() {
            let Event::PeerLost { peer, .. } = event else { panic!("{event:?}") };
            assert!(!self.ranks[rank].mourned.contains(&peer), "rank {rank} loses {peer} twice");
            self.ranks[rank].mourned.push(peer);
        }
    }

    /// The turn of a progress thread, and of a program that is inside finalize.
    pub fn attend(&mut self, rank: usize) {
        let (node, own) = (&self.world.nodes[rank], &mut self.ranks[rank]);
        let Some(engine) = &mut own.engine else { return };
        let is_due = own.ticking || own.due.is_some_and(|due| due <= self.now);
        if node.machine.called.swap(false, Relaxed) || is_due {
            engine.set_ticking(true);
            let (before, agenda) = (engine.activity(), engine.slow_progress());
            engine.progress();
            own.ticking =
                agenda.polled || agenda.timers || engine.is_busy() || engine.activity() != before;
            own.due = agenda.heartbeat;
            engine.set_ticking(own.ticking);
        }
        if own.is_leaving {
            engine.progress();
            if engine.undrained().is_none() {
                engine.leave();
                node.regions.close();
                engine.close();
                own.engine = None;
            }
        }
    }

    pub fn pass(&mut self, time: Duration) {
        self.now += time;
        self.world.pass(time);
    }

    pub fn finalize(&mut self, rank: usize) {
        self.engine(rank).begin_close();
        self.ranks[rank].is_leaving = true;
    }

    /// On a network, only the timeout may tell.
    pub fn kill(&mut self, rank: usize) {
        match self.random.u8(..4) {
            0 => self.world.network.black_hole(rank),
            _ => self.world.network.kill(rank),
        }
        self.ranks[rank].engine = None;
    }

    /// Runs the job for so long, or until no call is open. Gives the results, by rank.
    pub fn run(&mut self, most: Duration) -> Vec<Option<Result<Vec<u8>>>> {
        let (mut results, end) = (vec![None; self.ranks.len()], self.now + most);
        let is_open = |rank: &Rank| rank.engine.is_some() && rank.request.is_some();
        while self.now < end && self.ranks.iter().any(is_open) {
            for (rank, result) in results.iter_mut().enumerate() {
                *result = self.test(rank).or(result.take());
                self.attend(rank);
            }
            self.pass(Duration::from_millis(5));
        }
        results
    }
}
