//! Collectives among all ranks and among some, mixed into the other traffic.

use fastrand::Rng;
use photon_core::collective::{Group, Kind};
use photon_core::engine::{Mode, Post, Status, What};
use photon_core::{ErrorKind, Notify, Result};

use super::job::{Awaited, Job};
use super::model::Life;
use super::plan::pick;
use crate::calls::Case;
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

    /// Whether `rank` has started a collective of which `peer` is a member.
    pub fn has_called(&self, rank: usize, peer: usize) -> bool {
        self.started[rank] > 0 && self.members.contains(&peer)
    }

    /// Whether `rank` has a collective that has not ended.
    pub fn awaits(&self, rank: usize) -> bool {
        self.ended[rank].contains(&false)
    }
}

impl Job<'_> {
    /// The collective that `id` stands for.
    fn case(&self, id: u64) -> Case {
        let (members, random) = (
            self.circles[id as usize % 2].members.len(),
            &mut Rng::with_seed(self.plan.seed << 24 ^ id),
        );
        let len = match random.u8(..24) {
            0 if members < 6 => 150_000,
            1 | 2 if members < 6 => 40_000,
            _ => pick(random, &[0, 1, 8, 8, 700, 9000]),
        };
        Case::new(pick(random, &Kind::ALL), members, len, random)
    }

    pub fn post_any_collective(&mut self, rank: usize) {
        let (index, blocking) = (self.random.usize(..2), self.random.bool());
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
        let mut part = self
            .case(id)
            .part(members.binary_search(&rank).unwrap(), blocking && self.random.bool());
        let mut call = part.call(|member| members[member]);
        let mode = if blocking { Mode::Blocking } else { Mode::Posted(Notify::local(id)) };
        call.arrays[1].start = if blocking { call.arrays[1].start } else { std::ptr::null_mut() };
        let post =
            Post { peer: rank, what: What::Collective(&group, &call, self.random.bool()), mode };
        // SAFETY: the part is kept until the collective has ended, if it blocks.
        let ended = match unsafe { start(self.ranks[rank].engine(), post, true) } {
            Ok(Status::Pending(request)) => {
                self.ranks[rank].requests.push((request, Awaited::Collective(id)));
                false
            }
            Ok(Status::Done(_)) => blocking,
            Err(error) => return assert!(!blocking && error.is_busy(), "{error:?}"),
        };
        self.parts.extend(blocking.then_some(((rank, id), part)));
        self.circles[index].started[rank] += 1;
        self.circles[index].ended[rank].push(false);
        self.count_post("collective");
        if ended {
            self.end_collective(rank, id, Ok(Vec::new()));
        }
    }

    pub fn end_collective(&mut self, rank: usize, id: u64, result: Result<Vec<u8>>) {
        let (case, turn, part) = (self.case(id), id as usize / 2, self.parts.remove(&(rank, id)));
        let Circle { members, started, ended } = &mut self.circles[id as usize % 2];
        assert!(!std::mem::replace(&mut ended[rank][turn], true), "collective {id} ends twice");
        let bytes = match result {
            Ok(bytes) => part.map_or(bytes, |part| part.result().to_vec()),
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
        assert!(
            bytes == case.expected(members.binary_search(&rank).unwrap()),
            "rank {rank} has a wrong result of {case:?}"
        );
    }
}
