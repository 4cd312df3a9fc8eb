//! What a seed makes of a job. Each job leaves some features out and leans on others, which
//! reaches more states than one even mix does.

use std::time::Duration;

use fastrand::Rng;
use photon_core::backend::{Atomics, Capabilities, Immediate};
use photon_core::engine::{Allowance, Limits};

use crate::world::Shape;
use photon_testkit::sim::Faults;

/// The kinds of post.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Put,
    /// A put, and an atomic behind it.
    Signal,
    Get,
    /// An atomic on a word of this initiator's own.
    Atomic,
    /// An atomic on a word that all ranks change.
    Contended,
    /// An accumulate on elements of this initiator's own.
    Accumulate,
    Message,
    Receive,
    Flush,
    FlushAll,
    Fence,
    Collective,
}

/// How a rank goes before the job is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Finalize,
    /// It dies, and its connections break.
    Death,
    /// It dies, and only the timeout tells ranks on the network.
    Silence,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub seed: u64,
    pub shape: Shape,
    pub faults: Faults,
    pub allowance: Allowance,
    pub posts: usize,
    /// Kinds, each as often as its weight says.
    pub weights: [(Kind, u32); 12],
    /// The slots that each initiator has in each region: so many of this length, in whole words.
    pub slots: &'static [(usize, usize)],
    /// By rank: out of 16 turns, in how many it posts, and in how many it probes.
    pub tempers: Vec<(u8, u8)>,
    /// After so many posts, this rank goes.
    pub exits: Vec<(usize, usize, Exit)>,
}

pub fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        // The largest jobs have more neighbours than a rank polls.
        let ranks = if random.u8(..40) == 0 { 19 } else { pick(random, &[1, 2, 2, 2, 3, 3, 4, 5]) };
        let capabilities = Capabilities {
            immediate: pick(random, &[Immediate::None, Immediate::Bits32, Immediate::Bits64]),
            inline: pick(random, &[0, 32, 64, 512]),
            max_transfer: pick(random, &[100, 1000, 1 << 16, 1 << 30, 1 << 30]),
            ordered_writes: random.bool(),
            ordered_payload: [usize::MAX, 0, 1000][seed as usize % 3],
            fragile_keys: seed % 4 == 1,
            read_alignment: pick(random, &[1, 1, 4, 8]),
            atomics: pick(random, &[Atomics::None, Atomics::Device, Atomics::Coherent]),
            costly_posts: random.bool(),
        };
        let limits = Limits {
            queue_depth: pick(random, &[1, 4, 64, 1024, 1024]),
            max_id: pick(random, &[8, 64, 1024]),
            max_message: pick(random, &[100, 5000, 50_000, 400_000]),
            timeout: Duration::from_millis(1600),
        };
        let (per_host, ledger_bytes) =
            (pick(random, &[0, 0, 2, ranks, ranks]), pick(random, &[8, 8, 32, 512]) << 10);
        let faults = Faults {
            delay: pick(random, &[0, 1, 4, 12]),
            again_one_in: pick(random, &[0, 3, 16]),
            depth: pick(random, &[2, 4, 64, usize::MAX]),
            fail_post_every: pick(random, &[0, 0, 0, 0, 5, 97]),
            fail_registration_every: pick(random, &[0, 0, 0, 0, 0, 0, 3, 50]),
            tamper: None,
            descriptors: false,
        };
        let mut weight = |kind, usual: u32| (kind, usual * pick(random, &[0, 1, 1, 4]));
        let mut weights = [
            weight(Kind::Put, 40),
            weight(Kind::Signal, 5),
            weight(Kind::Get, 15),
            weight(Kind::Atomic, 8),
            weight(Kind::Contended, 5),
            weight(Kind::Accumulate, 5),
            weight(Kind::Message, 10),
            weight(Kind::Receive, 1),
            weight(Kind::Flush, 2),
            weight(Kind::FlushAll, 1),
            weight(Kind::Fence, 3),
            weight(Kind::Collective, 1),
        ];
        weights[0].1 += 10;
        let slots: &[(usize, usize)] = match random.u8(..16) {
            _ if ranks > 5 => &[(8, 48), (1, 2504)],
            0 => &[(16, 64), (4, 5000), (1, 300_000)],
            1..5 => &[(32, 64), (6, 5000), (2, 40_000)],
            5..11 => &[(48, 64), (12, 2600)],
            _ => &[(200, 16)],
        };
        // The longest jobs take a ledger through all 256 values of its lap tag.
        let posts = if random.u8(..100) == 0 { 60_000 } else { pick(random, &[60, 1000, 5000]) };
        let exits = (0..pick(random, &[0, 0, 1, 2]).min(ranks - 1)).map(|_| {
            let exit = pick(random, &[Exit::Finalize, Exit::Finalize, Exit::Death, Exit::Silence]);
            (random.usize(..posts), random.usize(..ranks), exit)
        });
        let exits = exits.collect();
        let ptrace = random.bool();
        let temper = |_| pick(random, &[(4, 10), (7, 7), (11, 3), (1, 1)]);
        Self {
            seed,
            shape: Shape { ranks, per_host, capabilities, ledger_bytes, ptrace, limits },
            faults,
            tempers: (0..ranks).map(temper).collect(),
            allowance: Allowance {
                backlog: pick(random, &[0, 0, 100]),
                spare: pick(random, &[0, 0, 4096]),
            },
            posts,
            weights,
            slots,
            exits,
        }
    }

    pub fn kind(&self, random: &mut Rng) -> Kind {
        let mut left = random.u32(..self.weights.iter().map(|weight| weight.1).sum::<u32>());
        for (kind, weight) in self.weights {
            if left < weight {
                return kind;
            }
            left -= weight;
        }
        unreachable!("the number is below the sum")
    }

    /// Whether the device may fail what `from` posts to `to`, though both live.
    pub fn may_fail(&self, from: usize, to: usize) -> bool {
        let faulty = self.faults.fail_post_every + self.faults.fail_registration_every > 0;
        faulty && !self.shape.are_neighbours(from, to)
    }

    pub fn is_faultless(&self) -> bool {
        !self.may_fail(0, 0) && self.exits.is_empty() && self.posts > 1000
    }
}
