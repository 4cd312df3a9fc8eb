//! One member's side of one agreement, with no I/O. Members are named by their place in the group.
//!
//! They form a tree, which heals: a member's parent is its nearest ancestor that has not gone, or else the
//! lowest member that has not, which is the *root*. Their values go up it. The root then *proposes* a verdict,
//! and *commits* it once all who are left hold it. So if anybody has decided, any later root holds that verdict
//! too, and proposes it again under its own *ballot*. A root that holds none knows that nobody has decided.

use std::collections::{BTreeMap, BTreeSet};

use crate::Result;

/// How many children a member has before any has gone.
const RADIX: usize = 4;

/// How a rank has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    /// It died, or cannot be reached.
    Lost,
    /// It has finalized. That is the better knowledge, since such a rank cannot be reached either.
    Left,
}

pub type Losses = BTreeMap<usize, Fate>;

/// What some members have brought.
#[derive(Clone, Default)]
pub struct Verdict {
    /// The bits that all have set.
    pub value: u64,
    /// A bit for each kind of call.
    pub calls: u64,
    pub gone: Losses,
}

impl Verdict {
    fn note(&mut self, member: usize, fate: Fate) {
        self.gone.entry(member).and_modify(|known| *known = fate.max(*known)).or_insert(fate);
    }
}

/// A ballot is its root's place plus 1, and 0 stands for the time before any proposal.
#[derive(Clone, Copy)]
pub enum Step {
    /// Proposes the verdict. Ballot 0 only asks an adopted child for its values.
    Down(usize),
    /// The sender and all below it hold that ballot, and have brought the verdict.
    Up(usize),
    Commit,
}

#[derive(Clone)]
pub struct Vote {
    pub step: Step,
    pub verdict: Verdict,
}

/// The highest ballot for each of some members.
#[derive(Default)]
struct Ballots(BTreeMap<usize, usize>);

impl Ballots {
    fn has(&self, member: usize, ballot: usize) -> bool {
        self.0.get(&member).is_some_and(|&known| known >= ballot)
    }

    /// Says whether that is news.
    fn raise(&mut self, member: usize, ballot: usize) -> bool {
        !self.has(member, ballot) && (self.0.insert(member, ballot), true).1
    }
}

#[derive(Default)]
pub struct Consensus {
    members: usize,
    own: usize,
    /// This member's values and those from below, with all whom it knows to have gone.
    gathered: Verdict,
    ballot: usize,
    proposal: Verdict,
    is_decided: bool,
    heard: Ballots,
    told_down: Ballots,
    told_up: Ballots,
    /// Those that take this member for their child. Each is answered, so that none waits for ever if
    /// members differ on who has gone.
    askers: BTreeSet<usize>,
    awaited: Vec<usize>,
}

impl Consensus {
    pub fn new(members: usize, own: usize, gathered: Verdict) -> Self {
        Self { members, own, gathered, ..Self::default() }
    }

    /// The verdict that it holds, which is empty before the first proposal.
    pub fn proposal(&self) -> &Verdict {
        &self.proposal
    }

    /// Whether that is final.
    pub fn is_decided(&self) -> bool {
        self.is_decided
    }

    pub fn awaited(&self) -> &[usize] {
        &self.awaited
    }

    /// Has the next [`advance`](Self::advance) send its last votes again, to the awaited that are `picked`.
    pub fn repeat(&mut self, picked: impl Fn(usize) -> bool) {
        for member in self.awaited.iter().filter(|&&member| picked(member)) {
            self.told_up.0.remove(member);
            self.told_down.0.remove(member);
        }
    }

    pub fn take(&mut self, from: usize, Vote { step, mut verdict }: Vote) {
        verdict.gone.retain(|&member, _| member < self.members);
        match step {
            Step::Down(ballot) => {
                self.askers.insert(from);
                self.told_up.0.remove(&from);
                if ballot > self.ballot && !self.is_decided {
                    (self.ballot, self.proposal) = (ballot, verdict);
                }
            }
            Step::Up(ballot) => {
                self.heard.raise(from, ballot);
                self.gathered.value &= verdict.value;
                self.gathered.calls |= verdict.calls;
                verdict
                    .gone
                    .into_iter()
                    .for_each(|(member, fate)| self.gathered.note(member, fate));
            }
            Step::Commit => {
                self.askers.remove(&from);
                (self.proposal, self.is_decided) = (verdict, true);
            }
        }
    }

    /// Goes as far as it can. `watch` says whether a member has gone, and otherwise makes sure that its going
    /// will be noticed. If that fails, this may be called again.
    pub fn advance(
        &mut self,
        mut watch: impl FnMut(usize) -> Result<Option<Fate>>,
        votes: &mut Vec<(usize, Vote)>,
    ) -> Result<()> {
        let mut is_there = |all: &mut Self, member| {
            if member != all.own
                && !all.gathered.gone.contains_key(&member)
                && let Some(fate) = watch(member)?
            {
                all.gathered.note(member, fate);
            }
            Ok(member == all.own || !all.gathered.gone.contains_key(&member))
        };
        if !self.is_decided {
            let parent = self.parent(&mut is_there)?;
            let children = self.children(parent.is_none(), &mut is_there)?;
            self.vote(parent, &children, votes);
        }
        if self.is_decided {
            let commit = Vote { step: Step::Commit, verdict: self.proposal.clone() };
            let known = self.heard.0.keys().chain(self.told_down.0.keys()).chain(&self.askers);
            votes.extend(BTreeSet::from_iter(known).into_iter().map(|&to| (to, commit.clone())));
        }
        Ok(())
    }

    fn vote(&mut self, parent: Option<usize>, children: &[usize], votes: &mut Vec<(usize, Vote)>) {
        if parent.is_none() && self.ballot > 0 {
            self.ballot = self.ballot.max(self.own + 1);
        }
        let ballot = self.ballot;
        for &child in children {
            let knows_its_parent = ballot == 0 && above(child) == Some(self.own);
            if !knows_its_parent && self.told_down.raise(child, ballot) {
                votes.push((
                    child,
                    Vote { step: Step::Down(ballot), verdict: self.proposal.clone() },
                ));
            }
        }
        self.awaited = children.iter().copied().filter(|&it| !self.heard.has(it, ballot)).collect();
        if !self.awaited.is_empty() {
            return;
        }
        for &to in self.askers.iter().chain(&parent) {
            if self.told_up.raise(to, ballot) {
                votes.push((to, Vote { step: Step::Up(ballot), verdict: self.gathered.clone() }));
            }
        }
        match parent {
            Some(parent) => self.awaited.push(parent),
            None if ballot > 0 => self.is_decided = true,
            None => {
                (self.ballot, self.proposal) = (self.own + 1, self.gathered.clone());
                self.vote(parent, children, votes);
            }
        }
    }

    fn parent(
        &mut self,
        is_there: &mut impl FnMut(&mut Self, usize) -> Result<bool>,
    ) -> Result<Option<usize>> {
        let ancestors = std::iter::successors(above(self.own), |&member| above(member));
        for member in ancestors.chain(0..self.own) {
            if is_there(self, member)? {
                return Ok(Some(member));
            }
        }
        Ok(None)
    }

    /// The root also adopts those whose ancestors have all gone.
    fn children(
        &mut self,
        is_root: bool,
        is_there: &mut impl FnMut(&mut Self, usize) -> Result<bool>,
    ) -> Result<Vec<usize>> {
        let (mut children, mut left) = (Vec::new(), vec![if is_root { 0 } else { self.own }]);
        while let Some(member) = left.pop() {
            if member != self.own && is_there(self, member)? {
                children.push(member);
            } else {
                left.extend(member * RADIX + 1..self.members.min(member * RADIX + 1 + RADIX));
            }
        }
        Ok(children)
    }
}

fn above(member: usize) -> Option<usize> {
    Some(member.checked_sub(1)? / RADIX)
}
