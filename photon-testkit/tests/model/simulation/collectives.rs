//! Collectives among all ranks and among some, mixed into the other traffic.

use std::cell::Cell;

use fastrand::Rng;
use photon_core::collective::{Collective, Group, NumberType, Reduction};
use photon_core::engine::{Mode, Post, Status, What};
use photon_core::{ErrorKind, Notify, Result};

use super::job::{Awaited, Job, NOISE};
use super::model::Life;
use super::plan::pick;
use crate::world::start;

/// How far a member may run ahead of the slowest one.
const LEAD: usize = 4;

/// A group, and by rank how many of its collectives were started and have ended.
pub struct Circle {
    members: Vec<usize>,
    started: Vec<usize>,
    ended: Vec<Vec<bool>>,
}

impl Circle {
    pub fn new(ranks: usize, member: impl FnMut(&usize) -> bool) -> Self {
        let members = (0..ranks).filter(member).collect();
        Self { members, started: vec![0; ranks], ended: vec![Vec::new(); ranks] }
    }

    /// Whether `rank` has a collective that has not ended.
    pub fn awaits(&self, rank: usize) -> bool {
        self.ended[rank].contains(&false)
    }
}

impl Job<'_> {
    /// The collective that `id` stands for, and each member's bytes.
    fn call(&self, id: u64) -> (Collective, Vec<&'static [u8]>) {
        let (members, random) = (
            &self.circles[id as usize % 2].members,
            &mut Rng::with_seed(self.plan.seed << 24 ^ id),
        );
        let (root, number, sum) = (pick(random, members), NumberType::U8, Reduction::Sum);
        let collectives = [
            Collective::Barrier,
            Collective::Broadcast(root),
            Collective::Reduce(root, number, sum),
            Collective::Allreduce(number, sum),
            Collective::Scan(number, sum),
            Collective::Gather(root),
            Collective::Allgather,
        ];
        let (collective, len) =
            (pick(random, &collectives), pick(random, &[0, 1, 8, 8, 700, 9000]));
        let len = if collective == Collective::Barrier { 0 } else { len };
        (collective, members.iter().map(|_| &NOISE[random.usize(..4096)..][..len]).collect())
    }

    pub fn post_any_collective(&mut self, rank: usize) {
        let (index, blocking) = (self.random.usize(..2), self.random.u8(..4) == 0);
        let Circle { members, started, .. } = &self.circles[index];
        let slowest = members.iter().map(|&member| started[member]).min().unwrap_or(0);
        if members.contains(&rank) && started[rank] < slowest + LEAD {
            self.post_collective(rank, index, blocking);
        }
    }

    /// Makes the calls that other members have made and `rank` has not.
    pub fn catch_up(&mut self, rank: usize) {
        for index in 0..self.circles.len() {
            let Circle { members, started, .. } = &self.circles[index];
            let most = started.iter().max().filter(|_| members.contains(&rank));
            for _ in started[rank]..most.copied().unwrap_or(0) {
                self.post_collective(rank, index, true);
            }
        }
    }

    fn post_collective(&mut self, rank: usize, index: usize, blocking: bool) {
        let Circle { members, started, .. } = &self.circles[index];
        let (id, group) =
            ((2 * started[rank] + index) as u64, Group::new(members.clone()).unwrap());
        let (collective, parts) = self.call(id);
        let (own, program) = (parts[members.binary_search(&rank).unwrap()], &mut self.ranks[rank]);
        let mode = if blocking { Mode::Blocking } else { Mode::Posted(Notify::local(id)) };
        let (result, mut ended) = (Cell::default(), false);
        let waits = (blocking && self.random.bool()).then_some(&result);
        let post =
            Post { peer: rank, what: What::Collective(&group, collective, own, waits), mode };
        // SAFETY: it has no spans.
        match unsafe { start(program.engine(), post, true) } {
            Ok(Status::Pending(request)) => {
                program.requests.push((request, Awaited::Collective(id)))
            }
            Ok(Status::Done(_)) => ended = blocking,
            Err(error) => return assert!(!blocking && error.is_busy(), "{error:?}"),
        }
        self.circles[index].started[rank] += 1;
        self.circles[index].ended[rank].push(false);
        self.count_post("collective");
        if ended {
            self.end_collective(rank, id, Ok(result.into_inner().to_vec()));
        }
    }

    pub fn end_collective(&mut self, rank: usize, id: u64, result: Result<Vec<u8>>) {
        let ((collective, parts), turn) = (self.call(id), id as usize / 2);
        let Circle { members, started, ended } = &mut self.circles[id as usize % 2];
        assert!(!std::mem::replace(&mut ended[rank][turn], true), "collective {id} ends twice");
        let bytes = match result {
            Ok(bytes) => bytes,
            Err(error) => {
                let bereft =
                    members.iter().any(|&member| self.model.lives[member] != Life::Running);
                let explained = bereft || self.plan.faults.fail_registration_every > 0;
                return assert!(
                    explained && error.kind() != ErrorKind::InvalidArgument,
                    "{error:?}"
                );
            }
        };
        assert!(members.iter().all(|&member| started[member] > turn), "collective {id} ends early");
        let index = |rank| members.binary_search(&rank).unwrap();
        let sum = |parts: &[&[u8]]| {
            let add = |at| parts.iter().fold(0u8, |sum, part: &&[u8]| sum.wrapping_add(part[at]));
            (0..parts[0].len()).map(add).collect()
        };
        let expected: Vec<u8> = match collective {
            Collective::Reduce(root, ..) | Collective::Gather(root) if root != rank => Vec::new(),
            Collective::Broadcast(root) => parts[index(root)].to_vec(),
            Collective::Reduce(..) | Collective::Allreduce(..) => sum(&parts),
            Collective::Scan(..) => sum(&parts[..=index(rank)]),
            _ => parts.concat(),
        };
        assert!(bytes == expected, "rank {rank} has a wrong result of {collective:?}");
    }
}
