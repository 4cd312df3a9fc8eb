//! Who exchanges what with whom.
//!
//! Every collective is the same series of exchanges between pairs, by recursive doubling. Only
//! their loads differ, and many are empty. So members that disagree on the call still meet and
//! find out, nobody ends before all have entered, and reductions always associate in one way.
//!
//! The rounds run among the *power-of-two ranks*, as many as the largest power of two that the
//! members fill. Each of the first few has an *extra rank*, the next member, which hands its part
//! in before the rounds and gets its result after.

use super::{Collective, Data};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    In,
    /// Between the power-of-two ranks that differ in this bit.
    Round(usize),
    Out,
}

/// One exchange of one member.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    phase: Phase,
    /// The other member's index.
    pub partner: usize,
}

/// One member's view of one collective. Members are named by their index in the group.
#[derive(Clone, Copy)]
pub struct Plan {
    pub collective: Collective,
    /// The bytes that each member brings.
    pub len: usize,
    pub members: usize,
    pub own: usize,
    pub root: usize,
}

impl Plan {
    fn extra_ranks(&self) -> usize {
        self.members - (1 << self.members.ilog2())
    }

    fn pof2_rank(&self, member: usize) -> usize {
        member - (member / 2 + member % 2).min(self.extra_ranks())
    }

    /// The member with `pof2_rank`; for the one after the last, the number of members.
    fn member_of(&self, pof2_rank: usize) -> usize {
        pof2_rank + pof2_rank.min(self.extra_ranks())
    }

    /// Exchange number `index`, unless there are fewer.
    pub fn step(&self, index: usize) -> Option<Step> {
        let paired = self.own < 2 * self.extra_ranks();
        let rounds = if paired && self.own % 2 == 1 { 0 } else { self.members.ilog2() as usize };
        let phase = match index.checked_sub(paired.into()) {
            None => Phase::In,
            Some(round) if round < rounds => Phase::Round(1 << round),
            Some(round) if round == rounds && paired => Phase::Out,
            Some(_) => return None,
        };
        let partner = match phase {
            Phase::Round(bit) => self.member_of(self.pof2_rank(self.own) ^ bit),
            _ => self.own ^ 1,
        };
        Some(Step { phase, partner })
    }

    /// The bytes that go from `sender` to the other member of an exchange.
    fn load(&self, phase: Phase, sender: usize) -> usize {
        use Collective::*;
        let parts = match (phase, self.collective) {
            (_, Barrier) => 0,
            (Phase::In, Broadcast(_)) => usize::from(sender % 2 == 1 && sender == self.root),
            (Phase::In, _) => sender % 2,
            (Phase::Round(_), Allreduce(..) | Scan(..)) => 1,
            (Phase::Round(bit), _) => {
                let pof2_rank = self.pof2_rank(sender);
                let (first, from_root) =
                    (pof2_rank & !(bit - 1), pof2_rank ^ self.pof2_rank(self.root));
                let block = self.member_of(first + bit) - self.member_of(first);
                // Of each block, the rank whose low bits are the root's carries the block's part.
                let rootward = usize::from(from_root & (2 * bit - 1) == bit);
                match self.collective {
                    Broadcast(_) => usize::from(from_root < bit),
                    Reduce(..) => rootward,
                    Gather(_) => rootward * block,
                    _ => block,
                }
            }
            (Phase::Out, _) if sender % 2 == 1 => 0,
            (Phase::Out, Broadcast(_)) => usize::from(self.root != sender + 1),
            (Phase::Out, Reduce(..) | Gather(_)) if self.root != sender + 1 => 0,
            (Phase::Out, Gather(_) | Allgather) => self.members,
            (Phase::Out, _) => 1,
        };
        parts * self.len
    }

    /// How many bytes this member receives in `step`.
    pub fn incoming(&self, step: Step) -> usize {
        self.load(step.phase, step.partner)
    }
}

/// What one member holds between exchanges.
pub struct Partial {
    /// The reduction or the concatenation of the parts that have met so far.
    block: Data,
    /// For a scan: the reduction of those up to this member's own.
    prefix: Data,
}

impl Partial {
    #[inline(always)]
    pub fn new(plan: &Plan, own: &[u8]) -> Self {
        let scan = matches!(plan.collective, Collective::Scan(..));
        let copy = |wanted| if wanted { Data::from_slice(own) } else { Data::new() };
        Self { block: copy(!own.is_empty()), prefix: copy(scan) }
    }

    /// What this member sends in `step`.
    pub fn outgoing(&self, plan: &Plan, step: Step) -> &[u8] {
        let scan = matches!(plan.collective, Collective::Scan(..));
        let held = if scan && step.phase == Phase::Out { &self.prefix } else { &self.block };
        &held[..plan.load(step.phase, plan.own)]
    }

    /// Takes in what the partner sent in `step`.
    pub fn merge(&mut self, plan: &Plan, step: Step, theirs: &mut Data) {
        let (lower, collective) = (step.partner < plan.own, plan.collective);
        if theirs.is_empty() {
            return;
        }
        if let (Collective::Scan(number, op), true) = (collective, lower) {
            let mut prefix = Data::from_slice(theirs);
            number.combine(op, &mut prefix, &self.prefix);
            self.prefix = prefix;
        }
        if step.phase == Phase::Out || matches!(collective, Collective::Broadcast(_)) {
            return std::mem::swap(&mut self.block, theirs);
        }
        if lower {
            std::mem::swap(&mut self.block, theirs);
        }
        match collective.arithmetic() {
            Some((number, op)) => number.combine(op, &mut self.block, theirs),
            None => self.block.extend_from_slice(theirs),
        }
    }

    /// This member's result, after its last step.
    pub fn finish(&mut self, plan: &Plan) -> Data {
        match plan.collective {
            Collective::Scan(..) => std::mem::take(&mut self.prefix),
            Collective::Reduce(..) | Collective::Gather(_) if plan.own != plan.root => Data::new(),
            _ => std::mem::take(&mut self.block),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collective::{NumberType, Reduction};

    /// Steps all members, each with the one byte `index + 1`, and returns their results.
    fn run(collective: Collective, members: usize) -> Vec<Vec<u8>> {
        let root = collective.root().unwrap_or(0);
        let plans: Vec<_> =
            (0..members).map(|own| Plan { collective, len: 1, members, own, root }).collect();
        let mut held: Vec<_> = plans.iter().map(|p| Partial::new(p, &[p.own as u8 + 1])).collect();
        let mut next = vec![0; members];
        while let Some([a, b]) = (0..members).find_map(|a| {
            let b = plans[a].step(next[a])?.partner;
            (plans[b].step(next[b])?.partner == a).then_some([a, b])
        }) {
            let steps = [a, b].map(|own| (own, plans[own].step(next[own]).unwrap()));
            let sent = steps.map(|(own, step)| Data::from(held[own].outgoing(&plans[own], step)));
            for ((own, step), mut theirs) in steps.into_iter().zip(sent.into_iter().rev()) {
                assert_eq!(theirs.len(), plans[own].incoming(step));
                held[own].merge(&plans[own], step, &mut theirs);
                next[own] += 1;
            }
        }
        assert!(plans.iter().all(|plan| plan.step(next[plan.own]).is_none()), "a member is stuck");
        assert!(next.iter().all(|&steps| steps <= members.ilog2() as usize + 2));
        held.into_iter().zip(&plans).map(|(mut held, plan)| held.finish(plan).to_vec()).collect()
    }

    #[test]
    fn every_size_and_root_gets_its_results_in_a_logarithmic_number_of_steps() {
        let (number, op) = (NumberType::U8, Reduction::Sum);
        for members in 1..=21 {
            let all: Vec<u8> = (1..=members as u8).collect();
            let sum = |count: usize| vec![all[..count].iter().sum::<u8>()];
            let sums: Vec<_> = (1..=members).map(sum).collect();
            assert_eq!(run(Collective::Scan(number, op), members), sums);
            assert_eq!(
                run(Collective::Allreduce(number, op), members),
                vec![sum(members); members]
            );
            assert_eq!(run(Collective::Allgather, members), vec![all.clone(); members]);
            for root in 0..members {
                let only = |result: Vec<u8>| {
                    let mut results = vec![Vec::new(); members];
                    results[root] = result;
                    results
                };
                assert_eq!(run(Collective::Broadcast(root), members), vec![[all[root]]; members]);
                assert_eq!(run(Collective::Reduce(root, number, op), members), only(sum(members)));
                assert_eq!(run(Collective::Gather(root), members), only(all.clone()));
            }
        }
    }
}
