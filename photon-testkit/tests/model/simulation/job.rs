//! The course of a job: whose turn it is, who sleeps, who goes, and whether everything ends.
//!
//! A sleeping program runs again only when it is woken, and a progress thread on shared memory only
//! when it is called, so a lost wake-up shows as an operation that never ends.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use photon_core::engine::{Engine, IdleSnapshot, Output, Request};
use photon_core::{Filter, PeerState};

use super::Tally;
use super::collectives::Circle;
use super::model::{Id, Life, Model, Op};
use super::plan::{Exit, Plan, pick};
use crate::calls::Part;
use crate::world::{Local, World};

/// The time that a rank's turn takes.
const TURN: Duration = Duration::from_micros(20);
/// The rounds of progress in a long wait.
const LONG_SPIN: u32 = 40_000;
/// After so many turns of every rank without news, whatever is still open never ends.
const MAX_IDLE_ROUNDS: u32 = 100_000;

/// What a request stands for.
#[derive(Clone, Copy)]
pub enum Awaited {
    /// A task's get into a plain slice brings its bytes, which belong at `offset`.
    Op {
        number: usize,
        offset: usize,
    },
    Collective(u64),
}

/// One rank's program and progress thread.
pub struct Program {
    /// Absent once it has died or finalized.
    engine: Option<Engine>,
    /// The blocking calls and the tasks that wait.
    pub requests: Vec<(Request, Awaited)>,
    idle: IdleSnapshot,
    /// While it sleeps: the engine's activity and outstanding operations at that time.
    asleep: Option<(u64, usize)>,
    ticking: bool,
}

impl Program {
    pub fn engine(&mut self) -> &mut Engine {
        self.engine.as_mut().expect("a rank that is there")
    }

    fn state(&mut self) -> (u64, usize) {
        (self.engine().activity(), self.engine().outstanding(None))
    }

    fn rise(&mut self) {
        if self.asleep.take().is_some() {
            self.engine().disarm();
        }
    }
}

pub struct Job<'a> {
    pub plan: Plan,
    pub random: Rng,
    // Before the model, which owns memory that operations use.
    pub ranks: Vec<Program>,
    pub model: Model,
    pub world: World,
    pub circles: [Circle; 2],
    /// The memory of blocking collectives, by rank and id.
    pub parts: BTreeMap<(usize, u64), Part>,
    /// The posted receives, by id: the rank, the pattern's peer and tag, and the memory.
    pub receives: BTreeMap<u64, (usize, Option<usize>, Option<u64>, Local)>,
    /// An id is its operation's number, with these bits inverted.
    pub id_mask: u64,
    pub tally: &'a mut Tally,
    posts: usize,
}

impl<'a> Job<'a> {
    pub fn new(plan: Plan, tally: &'a mut Tally) -> Self {
        let (mut random, size) = (Rng::with_seed(!plan.seed), plan.shape.ranks);
        let (world, engines) = World::start(plan.shape.clone(), plan.seed);
        let model = Model::new(&plan, &world.nodes);
        world.network.set_faults(plan.faults);
        let program = |mut engine: Engine| {
            engine.allow(plan.allowance);
            let (engine, requests, idle) = (Some(engine), Vec::new(), IdleSnapshot::default());
            Program { engine, requests, idle, asleep: None, ticking: true }
        };
        let ranks = engines.into_iter().map(program).collect();
        // The second group lacks a rank, or it would be the same group.
        let circles =
            [Circle::new(size, |_| true), Circle::new(size, |&rank| rank > 0 && random.bool())];
        let id_mask = pick(&mut random, &[0, !0, 0x0101_0101_0101_0101]);
        let (parts, receives) = Default::default();
        Self {
            plan,
            random,
            ranks,
            model,
            world,
            circles,
            parts,
            receives,
            id_mask,
            tally,
            posts: 0,
        }
    }

    pub fn count_post(&mut self, name: &'static str) {
        self.posts += 1;
        self.tally.add("operations", 1);
        self.tally.add(name, 1);
    }

    fn living(&self) -> Vec<usize> {
        (0..self.ranks.len()).filter(|&rank| self.model.lives[rank] == Life::Running).collect()
    }

    pub fn run(mut self) {
        self.tally.add("jobs", 1);
        let mut exits = self.plan.exits.clone();
        // A job whose posts are mostly refused has to end too.
        for _ in 0..self.plan.posts * 40 {
            if self.posts >= self.plan.posts {
                break;
            }
            if let Some(due) = exits.iter().position(|exit| exit.0 <= self.posts) {
                let (_, rank, exit) = exits.swap_remove(due);
                self.exit(rank, exit);
            }
            let rank = self.random.usize(..self.ranks.len());
            let ((posts, probes), roll) = (self.plan.tempers[rank], self.random.u8(..16));
            for _ in 0..pick(&mut self.random, &[1, 1, 1, 1, 3, 20]) {
                match self.model.lives[rank] {
                    Life::Running if roll < posts => {
                        self.ranks[rank].rise();
                        self.post_any(rank);
                    }
                    Life::Running if roll < posts + probes => self.probe(rank),
                    _ => {
                        self.attend(rank);
                        break;
                    }
                }
            }
            self.world.pass(TURN);
        }
        for rank in self.living() {
            self.ranks[rank].rise();
            self.catch_up(rank);
        }
        self.settle();
        for rank in self.living() {
            self.ranks[rank].rise();
            self.flush_all(rank);
        }
        self.settle();
        self.check_rest();
        self.living().into_iter().for_each(|rank| self.exit(rank, Exit::Finalize));
        self.settle();
        self.model.check_memory();
        assert_eq!(self.world.network.violations(), [""; 0]);
    }

    /// Checks a job in which nothing is under way.
    fn check_rest(&mut self) {
        let size = self.ranks.len();
        for rank in 0..size {
            // A flush that failed for one peer still covers the others, and so does a finalize.
            self.flushed(rank, 0..size, usize::MAX);
        }
        self.model.check_memory();
        for rank in self.living() {
            self.take_local_events(rank);
            let engine = self.ranks[rank].engine();
            let left = (0..size).map(|peer| engine.outstanding(Some(peer))).sum::<usize>();
            assert_eq!((engine.outstanding(None), left), (0, 0), "rank {rank} has leaked room");
        }
    }

    /// A program's turn at probing. After an empty probe it may go to sleep.
    fn probe(&mut self, rank: usize) {
        let rung = self.world.nodes[rank].machine.rung.swap(false, Relaxed);
        let program = &mut self.ranks[rank];
        if program.asleep.is_some_and(|then| !rung && then == program.state()) {
            return;
        }
        program.rise();
        // A program that spins for long stops polling its silent neighbours.
        if !self.plan.shape.has_network() && self.random.u16(..4096) == 0 {
            (0..LONG_SPIN).for_each(|_| program.engine().progress());
        }
        let filter = match self.random.u8(..12) {
            0 => Filter::LOCAL,
            1 => Filter::REMOTE,
            2 => Filter::ANY.peer(self.random.usize(..self.plan.shape.ranks)),
            _ => Filter::ANY,
        };
        let (Some(engine), snapshot) = (&mut program.engine, &program.idle) else { return };
        engine.review_idle(snapshot);
        // SAFETY: its engine is here.
        let still = unsafe { snapshot.holds(filter) };
        let event = engine.probe(filter).unwrap();
        let idle = event.is_none();
        assert!(idle || !still, "an idle snapshot hides {event:?}");
        if idle {
            engine.publish_idle(snapshot);
        }
        event.into_iter().for_each(|event| self.take(rank, filter, event));
        self.test(rank);
        let program = &mut self.ranks[rank];
        if idle && self.random.u8(..8) == 0 {
            program.asleep = Some(program.state());
            if program.engine().arm(Some(Filter::ANY)) {
                self.tally.add("sleeps", 1);
            } else {
                program.rise();
            }
        }
    }

    /// Makes progress for one request, and ends all whose result is there.
    fn test(&mut self, rank: usize) {
        let Program { engine: Some(engine), requests, .. } = &mut self.ranks[rank] else { return };
        let mut ended = Vec::new();
        let mut spin = (self.random.u8(..4) == 0).then(|| self.random.bool());
        requests.retain(|&(request, awaited)| {
            let spin = spin.take().or(engine.has_ended(request).then_some(false));
            let result = spin.and_then(|spin| engine.test(request, spin));
            result.map(|result| ended.push((awaited, result))).is_none()
        });
        // Failures go first, as a flush behind one is checked against it.
        ended.sort_by_key(|(_, result)| result.is_ok());
        for (awaited, result) in ended {
            match awaited {
                Awaited::Collective(id) => {
                    self.end_collective(rank, id, result.map(|output| output.data.to_vec()))
                }
                Awaited::Op { number, offset } => {
                    if let (Ok(Output { data, .. }), Some(local)) =
                        (&result, &mut self.model.op(number).local)
                    {
                        local.bytes()[offset..][..data.len()].copy_from_slice(data);
                    }
                    self.end(number, result.map(|output| output.value));
                }
            }
        }
    }

    /// Takes every end of an operation that `rank` can be told of.
    pub fn take_local_events(&mut self, rank: usize) {
        while let Some(engine) = &mut self.ranks[rank].engine
            && let Ok(Some(event)) = engine.probe(Filter::LOCAL)
        {
            self.take(rank, Filter::LOCAL, event);
        }
        self.test(rank);
    }

    /// The turn of a progress thread, and of a program that is inside finalize.
    fn attend(&mut self, rank: usize) {
        let (program, machine) = (&mut self.ranks[rank], &self.world.nodes[rank].machine);
        let Some(engine) = &mut program.engine else { return };
        if machine.called.swap(false, Relaxed) || program.ticking {
            engine.set_ticking(true);
            let (before, agenda) = (engine.activity(), engine.slow_progress());
            engine.progress();
            let is_timed = agenda.polled || agenda.timers || agenda.heartbeat.is_some();
            program.ticking = is_timed || engine.is_busy() || engine.activity() != before;
            engine.set_ticking(program.ticking);
        }
        if self.model.lives[rank] != Life::Finalizing {
            return;
        }
        if self.random.u8(..) == 0 {
            engine.send_heartbeats();
        }
        engine.progress();
        if engine.undrained().is_some() {
            if let Ok(Some(event)) = engine.probe(Filter::REMOTE) {
                self.take(rank, Filter::REMOTE, event);
            }
            return;
        }
        engine.leave();
        self.world.nodes[rank].regions.close();
        engine.close();
        self.take_local_events(rank);
        self.remove(rank, Life::Finalized);
    }

    fn exit(&mut self, rank: usize, exit: Exit) {
        if self.model.lives[rank] != Life::Running {
            return;
        }
        self.ranks[rank].rise();
        match exit {
            Exit::Finalize => {
                self.tally.add("departures", u64::from(self.posts < self.plan.posts));
                self.model.lives[rank] = Life::Finalizing;
                return self.ranks[rank].engine().begin_close();
            }
            Exit::Death => self.world.network.kill(rank),
            Exit::Silence => self.world.network.black_hole(rank),
        }
        self.tally.add("deaths", 1);
        self.remove(rank, Life::Dead);
    }

    fn remove(&mut self, rank: usize, life: Life) {
        self.model.lives[rank] = life;
        let wanted =
            "packed two_put id_only served refusals nudges over_network over_shared_memory";
        for (name, count) in self.ranks[rank].engine().counters(None).iter() {
            if wanted.split(' ').any(|word| word == name) {
                self.tally.add(name, count);
            }
        }
        self.ranks[rank].engine = None;
    }

    /// Whether something is still owed for an operation.
    fn is_open(&self, op: &Op) -> bool {
        let ends = op.local_id != Id::Absent && self.model.lives[op.from] != Life::Dead;
        // On shared memory, what a rank has completed is in the ledger even if it then dies.
        let sure = op.succeeded && self.plan.shape.are_neighbours(op.from, op.to);
        let arrives = self.model.is_sound(op.from, op.to)
            || (sure && self.model.lives[op.to] == Life::Running);
        let undelivered = op.remote_id != Id::Absent && !op.delivered;
        !op.failed && ((ends && !op.succeeded) || (arrives && undelivered))
    }

    /// What the job still waits for, other than operations.
    fn unsettled(&mut self) -> Option<String> {
        let size = self.ranks.len();
        for rank in 0..size {
            let life = self.model.lives[rank];
            if life == Life::Finalizing {
                return Some(format!("the finalize of rank {rank}"));
            }
            if life != Life::Dead && self.circles.iter().any(|circle| circle.awaits(rank)) {
                return Some(format!("a collective of rank {rank}"));
            }
            for peer in (0..size).filter(|_| life == Life::Running) {
                let (dead, pair) =
                    (self.model.lives[peer] == Life::Dead, self.model.pair(rank, peer));
                let active = self.ranks[rank].engine().peer_state(peer) == Ok(PeerState::Active);
                if dead && (active || (pair.connected && pair.lost.is_none())) {
                    return Some(format!("rank {rank} to hear of the death of rank {peer}"));
                }
            }
        }
        None
    }

    /// Runs the ranks, without new posts, until all that must end has ended.
    fn settle(&mut self) {
        let (mut open, mut idle): (Vec<_>, _) = ((0..self.model.ops.len()).collect(), 0);
        loop {
            let before = open.len();
            open.retain(|&number| {
                self.model.ops[number].as_ref().is_some_and(|op| self.is_open(op))
            });
            let unsettled = if open.is_empty() { self.unsettled() } else { None };
            if open.is_empty() && unsettled.is_none() {
                return;
            }
            idle = if open.len() < before { 0 } else { idle + 16 };
            if idle > MAX_IDLE_ROUNDS {
                let what = unsettled.unwrap_or_else(|| format!("{:?}", self.model.op(open[0])));
                panic!("the job waits for ever for {what}");
            }
            for _ in 0..16 {
                for rank in 0..self.ranks.len() {
                    if self.model.lives[rank] == Life::Running {
                        self.probe(rank);
                    }
                    self.attend(rank);
                }
                self.world.pass(TURN * 10);
            }
        }
    }
}
