//! Jobs of datagrams and multicasts, on devices that have none and on those that lose and reorder them.
//!
//! Whatever arrives is held against what was sent, and whatever does not has to be in some counter.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use photon_core::engine::{Engine, What};
use photon_core::memory::Span;
use photon_core::wire::datagram::Addressee;
use photon_core::{Event, Filter, MulticastAddress, Notify};
use photon_testkit::sim::{Datagrams, Faults};

use super::Tally;
use super::plan::{Plan, pick};
use crate::world::{World, post};

const TURN: Duration = Duration::from_micros(20);
const GROUPS: [MulticastAddress; 2] = [MulticastAddress::new(0), MulticastAddress::new(!0)];

struct Rank {
    engine: Engine,
    groups: BTreeSet<MulticastAddress>,
    /// While it sleeps: the engine's activity at that time.
    asleep: Option<u64>,
    ticking: bool,
}

struct Job<'a> {
    random: Rng,
    ranks: BTreeMap<usize, Rank>,
    world: World,
    size: usize,
    /// By number: the sender, whom it is for, and its length.
    sent: Vec<(usize, Addressee, usize)>,
    /// The copies that have to arrive, and those that have, by number and receiver.
    owed: BTreeSet<(usize, usize)>,
    arrived: BTreeSet<(usize, usize)>,
    tally: &'a mut Tally,
}

fn bytes_of(number: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(number as u64).fill(&mut bytes);
    bytes[..8].copy_from_slice(&(number as u64).to_ne_bytes());
    bytes
}

pub fn run(seed: u64, tally: &mut Tally) {
    let (Plan { mut shape, faults, .. }, mut random) = (Plan::new(seed), Rng::with_seed(!seed));
    // More ranks than one step of a fan-out reaches.
    shape.ranks = if random.u8(..30) == 0 { 40 } else { shape.ranks };
    let max_len = pick(&mut random, &[0, 256, 9000]);
    let offer =
        Datagrams::new(max_len, max_len > 0 && random.bool(), pick(&mut random, &[0, 0, 5]));
    let (world, engines) = World::start_with(shape.clone(), seed, offer);
    world.network.set_faults(Faults { fail_post_every: 0, fail_registration_every: 0, ..faults });
    let rank = |engine| Rank { engine, groups: BTreeSet::new(), asleep: None, ticking: true };
    let (ranks, size) = (engines.into_iter().map(rank).enumerate().collect(), shape.ranks);
    let (connects, dies) = (random.bool(), size > 1 && random.u8(..4) == 0);
    let (sent, owed, arrived) = Default::default();
    let mut job = Job { random, ranks, world, size, sent, owed, arrived, tally };

    let turns = if size > 5 { 150 } else { 600 };
    for turn in 0..turns {
        if dies && turn == turns / 2 {
            job.kill(size - 1);
        }
        job.take_turn(connects);
    }
    job.settle();

    let (mut counted, copies) = (job.world.network.lost_datagrams(), size as u64);
    for (&rank, Rank { engine, .. }) in &job.ranks {
        let counters = engine.counters(None);
        let unsent = counters.datagrams_unsent * if offer.support.multicast { copies } else { 1 };
        counted += counters.datagrams_dropped + unsent;
        job.tally.add("datagrams_dropped", counters.datagrams_dropped);
        job.tally.add("datagrams_unsent", counters.datagrams_unsent);
        let is_needed =
            |&peer: &usize| connects || (max_len == 0 && !shape.are_neighbours(rank, peer));
        assert!(engine.contacted().iter().all(is_needed), "a datagram has made a connection");
    }
    let missing = job.owed.difference(&job.arrived).count() as u64;
    assert!(missing <= counted, "{missing} are missing, and only {counted} are counted");
    assert_eq!(job.world.network.violations(), [""; 0]);
}

impl Job<'_> {
    fn take_turn(&mut self, connects: bool) {
        let (rank, peer) = (self.random.usize(..self.size), self.random.usize(..self.size));
        let (group, roll) = (pick(&mut self.random, &GROUPS), self.random.u8(..16));
        self.world.pass(TURN);
        let Some(own) = self.ranks.get_mut(&rank) else { return };
        if roll < 7 && own.asleep.take().is_some() {
            own.engine.disarm();
        }
        let burst = pick(&mut self.random, &[1, 1, 1, 3, 20]);
        match roll {
            0 if own.groups.remove(&group) => {
                own.engine.leave_multicast(group).unwrap();
                let is_its = |number: usize| self.sent[number].1 == Addressee::Group(group);
                self.owed.retain(|&(number, to)| to != rank || !is_its(number));
            }
            0 | 1 => {
                while !own.engine.join_multicast(group, None).unwrap() {}
                own.groups.insert(group);
            }
            2 if connects => {
                let _ = post(
                    &mut own.engine,
                    peer,
                    What::Send(Span::of_slice(&[]), 0),
                    Notify::remote(0),
                );
            }
            2..5 => (0..burst).for_each(|_| self.send(rank, Addressee::Rank(peer))),
            5..7 => (0..burst).for_each(|_| self.send(rank, Addressee::Group(group))),
            7..13 => (0..burst).for_each(|_| _ = self.probe(rank)),
            _ => self.attend(rank),
        }
    }

    fn send(&mut self, from: usize, to: Addressee) {
        let (number, engine) = (self.sent.len(), &mut self.ranks.get_mut(&from).unwrap().engine);
        let len = pick(&mut self.random, &[8, 8, 100, 2016, 9000]).min(engine.max_datagram());
        engine.send_datagram(to, Span::of_slice(&bytes_of(number, len))).unwrap();
        self.sent.push((from, to, len));
        let receivers = self.ranks.iter().filter(|&(&rank, its)| match to {
            Addressee::Rank(peer) => rank == peer,
            Addressee::Group(group) => its.groups.contains(&group),
        });
        self.owed.extend(receivers.map(|(&rank, _)| (number, rank)));
    }

    /// Says whether the program has found an event. If it has not, it may go to sleep.
    fn probe(&mut self, rank: usize) -> bool {
        let rung = self.world.nodes[rank].machine.rung.swap(false, Relaxed);
        let Some(Rank { engine, groups, asleep, .. }) = self.ranks.get_mut(&rank) else {
            return false;
        };
        if !rung && *asleep == Some(engine.activity()) {
            return false;
        } else if asleep.take().is_some() {
            engine.disarm();
        }
        match engine.probe(Filter::ANY).unwrap() {
            Some(Event::Datagram { peer, group, data, .. }) => {
                let number = u64::from_ne_bytes(*data.first_chunk().unwrap()) as usize;
                let to = group.map_or(Addressee::Rank(rank), Addressee::Group);
                assert_eq!(self.sent[number], (peer, to, data.len()));
                assert!(*data == bytes_of(number, data.len()), "datagram {number} is torn");
                assert!(group.is_none_or(|group| groups.contains(&group)), "it is no member");
                assert!(self.arrived.insert((number, rank)), "datagram {number} comes twice");
                self.tally.add(if group.is_some() { "multicast" } else { "datagram" }, 1);
            }
            Some(_) => {}
            None => {
                if self.random.u8(..4) == 0 {
                    *asleep = engine.arm(Some(Filter::ANY)).then(|| engine.activity());
                }
                return false;
            }
        }
        true
    }

    /// The turn of a progress thread, which runs only if it is called or has said that it would.
    fn attend(&mut self, rank: usize) {
        let Some(Rank { engine, ticking, .. }) = self.ranks.get_mut(&rank) else { return };
        if self.world.nodes[rank].machine.called.swap(false, Relaxed) || *ticking {
            engine.set_ticking(true);
            let (before, agenda) = (engine.activity(), engine.slow_progress());
            engine.progress();
            *ticking =
                agenda.heartbeat.is_some() || engine.is_busy() || engine.activity() != before;
            engine.set_ticking(*ticking);
        }
    }

    fn kill(&mut self, rank: usize) {
        self.world.network.kill(rank);
        self.ranks.remove(&rank);
        self.owed.retain(|&(number, to)| to != rank && self.sent[number].0 != rank);
    }

    /// Runs the ranks until they have had nothing to do for a while.
    fn settle(&mut self) {
        let mut idle = 0;
        for _ in 0..100_000 {
            idle += 1;
            for rank in 0..self.size {
                while self.probe(rank) {
                    idle = 0;
                }
                self.attend(rank);
            }
            if self.ranks.values().any(|rank| rank.engine.is_busy())
                || self.world.network.in_flight() > 0
            {
                idle = 0;
            } else if idle == 20 {
                return;
            }
            self.world.pass(5 * TURN);
        }
        panic!("the ranks never come to rest");
    }
}
