//! Up to half of the ranks are killed, at any moment of a program that keeps recovering.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use photon_core::collective::{Agreement, Group, Kind, Purpose};
use photon_core::engine::What;
use photon_core::{ErrorKind, PeerState, Result, make};

use super::job::{Job, TIMEOUT};
use crate::calls::{Case, Part};

/// How many collectives have to end well on all survivors.
const ROUNDS: usize = 3;

/// Each round is a collective, an agreement on whether it went well, and otherwise a shrink.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
enum Stage {
    Collective,
    Agree,
    Shrink,
    Done,
}

struct Program {
    group: Group,
    stage: Stage,
    round: u64,
    good_rounds: usize,
    went_well: bool,
    part: Option<Part>,
    /// Whom it had been told to be lost when it made its call.
    knew: Vec<usize>,
}

pub struct Trial<'a> {
    // First, so that the engines go before the memory of their calls.
    job: Job,
    programs: Vec<Program>,
    seed: u64,
    dead: BTreeSet<usize>,
    /// For each round's agreement and shrink: what each rank has brought, and the first result.
    brought: BTreeMap<(u64, Stage), BTreeMap<usize, u64>>,
    agreed: BTreeMap<(u64, Stage), Agreement>,
    /// The calls in which a rank was killed.
    struck: &'a mut BTreeSet<&'static str>,
}

impl<'a> Trial<'a> {
    pub fn new(seed: u64, struck: &'a mut BTreeSet<&'static str>) -> Self {
        let size = [2, 3, 4, 4, 5, 6, 6, 7, 8, 10, 13, 24][seed as usize % 12];
        let program = |_| {
            let (round, good_rounds, went_well, part, knew) = Default::default();
            Program {
                group: Group::ALL,
                stage: Stage::Collective,
                round,
                good_rounds,
                went_well,
                part,
                knew,
            }
        };
        let (programs, (dead, brought, agreed)) =
            ((0..size).map(program).collect(), Default::default());
        Self { job: Job::new(size, seed), programs, seed, dead, brought, agreed, struck }
    }

    pub fn run(mut self) {
        let (size, random) = (self.programs.len(), &mut self.job.random);
        // The lowest ranks have most to do in an agreement.
        let mut victims = Vec::from_iter(0..size);
        if random.bool() {
            random.shuffle(&mut victims);
        }
        victims.truncate(random.usize(1..=size / 2));
        victims.reverse();
        // The first dies in a call of this kind, and the others some turns later.
        let first = (random.u64(..2), [Stage::Collective, Stage::Agree][random.usize(..2)]);
        let (spread, mut fuse, mut last_call) =
            ([0, 4, 30, 100][random.usize(..4)] * size, None, 0);
        for turn in 0usize.. {
            if self.job.ranks.iter().all(|rank| rank.engine.is_none()) {
                return;
            }
            let reached = |&victim: &usize| {
                (self.programs[victim].round, self.programs[victim].stage) >= first
            };
            if fuse.is_none() && victims.last().is_some_and(reached) {
                fuse = Some(turn + self.job.random.usize(..12 * size));
            }
            while fuse.is_some_and(|fuse| fuse <= turn)
                && let Some(victim) = victims.pop()
            {
                self.kill(victim);
                fuse = Some(turn + self.job.random.usize(..=spread));
            }
            let rank = self.job.random.usize(..size);
            if self.take_turn(rank) {
                last_call = turn;
            }
            self.job.attend(rank);
            // Time passes faster while all wait, which they may do for a timeout for each of the dead.
            let (quiet, most) =
                ((turn - last_call) / size, 100 + TIMEOUT.as_millis() as usize / 5 * (size + 2));
            self.job.pass(Duration::from_micros(if quiet < 100 { 20 } else { 5000 }) / size as u32);
            assert!(quiet < most, "these wait for ever: {:#?}", self.open());
        }
    }

    fn open(&mut self) -> Vec<String> {
        let ranks = self.job.ranks.iter_mut().enumerate();
        ranks
            .filter_map(|(rank, it)| {
                Some(format!("{rank}: {:?}", it.engine.as_mut()?.open_operations()))
            })
            .collect()
    }

    fn kill(&mut self, rank: usize) {
        if self.job.ranks[rank].request.is_some() {
            self.struck.insert(match self.programs[rank].stage {
                Stage::Collective => self.case(rank).0.kind.name(),
                Stage::Agree => "agree",
                _ => "shrink",
            });
        }
        self.dead.insert(rank);
        self.job.kill(rank);
    }

    /// The collective of a rank's round, and its members.
    fn case(&self, rank: usize) -> (Case, Vec<usize>) {
        let Program { group, round, .. } = &self.programs[rank];
        let members = make::members(group, self.programs.len()).unwrap();
        let random = &mut Rng::with_seed(self.seed << 16 | round);
        let len =
            [0, 8, 8, 700, 9000, 70_000][random.usize(..if members.len() < 6 { 6 } else { 4 })];
        (Case::new(Kind::ALL[random.usize(..16)], members.len(), len, random), members)
    }

    /// Says whether a call has begun or ended.
    fn take_turn(&mut self, rank: usize) -> bool {
        if !self.job.is_free(rank) {
            return self.job.test(rank).map(|result| self.end(rank, result)).is_some();
        }
        // Without a probe, some never see a death before their next call.
        if self.job.random.bool() {
            self.job.take_events(rank);
        }
        let ((case, members), program) = (self.case(rank), &mut self.programs[rank]);
        program.knew = self.job.ranks[rank].mourned.clone();
        program.knew.retain(|rank| members.contains(rank));
        let purpose = match program.stage {
            Stage::Done => return (self.job.finalize(rank), true).1,
            // One that knows better leaves the collective out, and the others must not wait for it.
            Stage::Collective if !program.knew.is_empty() && self.job.random.bool() => {
                (program.went_well, program.stage) = (false, Stage::Agree);
                return true;
            }
            Stage::Collective => {
                let part = case.part(members.binary_search(&rank).unwrap(), self.job.random.bool());
                let call = program.part.insert(part).call(|member| members[member]);
                // SAFETY: the part is kept until the next collective.
                if unsafe { self.job.call(rank, What::Collective(&program.group, &call, false)) } {
                    self.end(rank, Ok(Vec::new()));
                }
                return true;
            }
            Stage::Agree => Purpose::Agree(!(2 << rank | u64::from(!program.went_well))),
            Stage::Shrink => Purpose::Shrink,
        };
        let value = if let Purpose::Agree(value) = purpose { value } else { 0 };
        self.brought.entry((program.round, program.stage)).or_default().insert(rank, value);
        // SAFETY: it has no arrays.
        assert!(!unsafe { self.job.call(rank, What::Agreement(&program.group, purpose)) });
        true
    }

    fn end(&mut self, rank: usize, result: Result<Vec<u8>>) {
        let ((case, members), stage) = (self.case(rank), self.programs[rank].stage);
        if stage == Stage::Collective {
            if let Err(error) = &result {
                let named = error.peer().filter(|peer| members.contains(peer));
                assert!(error.kind() == ErrorKind::PeerLost && named.is_some(), "{error:?}");
                self.check_lost(rank, named.as_slice());
            }
            let program = &mut self.programs[rank];
            let wanted = || case.expected(members.binary_search(&rank).unwrap());
            assert!(
                result.is_err() || program.part.as_ref().unwrap().result() == wanted(),
                "{case:?}"
            );
            return (program.went_well, program.stage) = (result.is_ok(), Stage::Agree);
        }
        let result = result.unwrap();
        let agreement = make::agreement(&result);
        self.check(rank, &agreement, &members);
        let (size, program) = (self.programs.len(), &mut self.programs[rank]);
        if stage == Stage::Shrink {
            program.group = make::survivors(&result, &program.group, size).unwrap();
            let left = members.into_iter().filter(|rank| !agreement.lost.contains(rank));
            assert_eq!(make::members(&program.group, size), Ok(left.collect()));
        } else if agreement.value & 1 == 0 || !agreement.lost.is_empty() {
            return program.stage = Stage::Shrink;
        }
        program.round += 1;
        program.good_rounds += usize::from(stage == Stage::Agree);
        // It finalizes at once, while others may still be in that agreement.
        program.stage = if program.good_rounds == ROUNDS { Stage::Done } else { Stage::Collective };
        assert!(program.round < (ROUNDS + size) as u64, "the survivors never get on");
    }

    fn check(&mut self, rank: usize, agreement: &Agreement, members: &[usize]) {
        let Program { round, stage, knew, .. } = &self.programs[rank];
        let (first, brought) =
            (self.agreed.entry((*round, *stage)), &self.brought[&(*round, *stage)]);
        // Even one that dies afterwards has the same.
        assert_eq!(agreement, first.or_insert(agreement.clone()), "rank {rank} disagrees");
        assert!(knew.iter().all(|rank| agreement.lost.contains(rank)), "{knew:?}: {agreement:?}");
        let and = |values: &mut dyn Iterator<Item = u64>| values.fold(!0, |all, value| all & value);
        let mut survivors = members.iter().filter(|rank| !agreement.lost.contains(rank));
        let most = and(&mut survivors.by_ref().map(|rank| brought[rank]));
        let least = and(&mut brought.values().copied());
        assert_eq!(
            (agreement.value & most, agreement.value | least),
            (agreement.value, agreement.value)
        );
        self.check_lost(rank, &agreement.lost);
    }

    /// Those that a rank is told of have died, and it says so itself.
    fn check_lost(&mut self, rank: usize, lost: &[usize]) {
        for &peer in lost {
            assert!(self.dead.contains(&peer), "rank {rank} is told that rank {peer} has died");
            assert_eq!(self.job.engine(rank).peer_state(peer), Ok(PeerState::Lost));
        }
        if !lost.is_empty() {
            self.job.take_events(rank);
        }
        let mourned = &self.job.ranks[rank].mourned;
        assert!(lost.iter().all(|peer| mourned.contains(peer)), "no event for one of {lost:?}");
        assert!(
            mourned.iter().all(|peer| self.dead.contains(peer)),
            "{mourned:?} have not all died"
        );
    }
}
