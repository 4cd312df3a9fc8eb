//! Who is near whom in a group, and whom a member meets in the opening.
//!
//! Consecutive members on one host form a *unit*, and hand their parts up a tree to its first. The units'
//! leaders then exchange by recursive doubling: as many as the largest power of two that they fill, while each
//! of the first few takes the next one in as a child. The result goes down the trees again. On one host, every
//! member is a unit. Each step joins neighbouring ranges of members, so their order is kept.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Plan;

/// How many branches a tree has on each level.
const RADIX: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    FromChild,
    ToParent,
    /// Between the leaders that differ in this bit.
    Round(usize),
    FromParent,
    ToChild,
}

/// One step of the opening.
#[derive(Clone)]
pub struct Meeting {
    pub partner: usize,
    pub phase: Phase,
    /// The members for whom this one stands, and those for whom the partner does. A parent stands for all
    /// others on the way down.
    pub ours: Range<usize>,
    pub theirs: Range<usize>,
}

/// One member's view of its group.
pub struct Team {
    pub(super) meetings: Vec<Meeting>,
    /// The first member of each leader that takes part in the rounds.
    leaders: Vec<u32>,
    /// The members host by host, where each host starts in that order, and this member's place in it.
    order: Vec<u32>,
    hosts: Vec<usize>,
    place: usize,
    /// Whether any two members are not neighbours.
    pub(super) networked: bool,
}

/// Some members, in an order.
#[derive(Clone, Copy)]
pub struct Circle<'a> {
    order: &'a [u32],
    step: usize,
    pub size: usize,
    pub own: usize,
}

impl Circle<'_> {
    /// The member at a place, counted round and round.
    pub fn member(&self, place: usize) -> usize {
        self.order
            .get(place % self.size * self.step)
            .map_or(place % self.size, |&member| member as usize)
    }

    /// All members, in the order of their ranks.
    pub fn in_order(plan: &Plan) -> Self {
        Self { order: &[], step: 1, size: plan.members, own: plan.own }
    }
}

impl Team {
    /// `host` names the host of a member, if it has neighbours.
    pub fn new(members: usize, own: usize, host: impl Fn(usize) -> Option<u32>) -> Self {
        let mut by_host = BTreeMap::<_, Vec<u32>>::new();
        (0..members)
            .for_each(|member| by_host.entry(host(member)).or_default().push(member as u32));
        let flat = by_host.len() == 1 || by_host.len() == members;
        let networked = by_host.len() > 1 || by_host.contains_key(&None);
        let (mut order, mut hosts) = (Vec::from_iter(0..members as u32), vec![0, members]);
        if !flat {
            hosts = by_host
                .values()
                .scan(0, |end, host| Some(std::mem::replace(end, *end + host.len())))
                .chain([members])
                .collect();
            order = by_host.into_values().flatten().collect();
        }
        let starts = |&member: &usize| flat || member == 0 || host(member) != host(member - 1);
        let units: Vec<_> = (0..members).filter(starts).chain([members]).collect();
        let (count, place) =
            (units.len() - 1, order.iter().position(|&member| member as usize == own).unwrap_or(0));
        let extra = count - (1 << count.ilog2());
        let leaders =
            (0..=count - extra).map(|index| units[index + index.min(extra)] as u32).collect();
        let mut team = Self { meetings: Vec::new(), leaders, order, hosts, place, networked };
        team.arrange(own, &units);
        team
    }

    fn arrange(&mut self, own: usize, units: &[usize]) {
        let unit = units.partition_point(|&start| start <= own) - 1;
        let (first, end, index) = (units[unit], units[unit + 1], self.leader_of(own));
        let block = |first: usize, count: usize| {
            self.leaders[first] as usize..self.leaders[first + count] as usize
        };
        let (mut children, mut step, whole) = (Vec::new(), 1, block(index, 1));
        while step < end - first && (own - first).is_multiple_of(step * RADIX) {
            let starts = (1..RADIX).map(|branch| own + branch * step).filter(|&child| child < end);
            children.extend(starts.map(|child| child..end.min(child + step)));
            step *= RADIX;
        }
        children.extend((own == whole.start && end < whole.end).then_some(end..whole.end));
        let meeting = |partner, phase, ours, theirs| Meeting { partner, phase, ours, theirs };
        let child = |phase| {
            move |them: &Range<usize>| meeting(them.start, phase, own..them.start, them.clone())
        };
        let mut meetings: Vec<_> = children.iter().map(child(Phase::FromChild)).collect();
        if own == whole.start {
            meetings.extend((0..(self.leaders.len() - 1).ilog2()).map(|round| {
                let (bit, side) =
                    (1 << round, |index: usize| block(index >> round << round, 1 << round));
                meeting(
                    self.leaders[index ^ bit] as usize,
                    Phase::Round(bit),
                    side(index),
                    side(index ^ bit),
                )
            }));
        } else {
            let parent =
                if own == first { whole.start } else { own - (own - first) % (step * RADIX) };
            let ours = own..children.last().map_or(own + 1, |last| last.end);
            meetings.extend(
                [Phase::ToParent, Phase::FromParent]
                    .map(|phase| meeting(parent, phase, ours.clone(), parent..own)),
            );
        }
        meetings.extend(children.iter().rev().map(child(Phase::ToChild)));
        self.meetings = meetings;
    }

    /// Which of the leaders stands for `member` in the rounds.
    pub(super) fn leader_of(&self, member: usize) -> usize {
        self.leaders.partition_point(|&first| first as usize <= member) - 1
    }

    /// All members, host by host.
    pub(super) fn all(&self) -> Circle<'_> {
        Circle { order: &self.order, step: 1, size: self.order.len(), own: self.place }
    }

    /// Where `member` is in that order.
    pub(super) fn place_of(&self, member: usize) -> usize {
        if self.hosts.len() == 2 {
            member
        } else {
            self.order.iter().position(|&other| other as usize == member).unwrap_or(0)
        }
    }

    /// Where each host starts in that order, and where the last one ends. Without several that have
    /// several members, all count as one.
    pub(super) fn hosts(&self) -> &[usize] {
        &self.hosts
    }

    /// This member's host, and the members at its place on each host, if all hosts have as many.
    pub(super) fn grid(&self) -> Option<[Circle<'_>; 2]> {
        let (size, count) = (self.hosts[1], self.hosts.len() - 1);
        let (host, lane) = (self.place / size, self.place % size);
        self.hosts.windows(2).all(|host| host[1] - host[0] == size).then(|| {
            [
                Circle { order: &self.order[host * size..], step: 1, size, own: lane },
                Circle { order: &self.order[lane..], step: size, size: count, own: host },
            ]
        })
    }

    /// The members that it meets in the opening.
    pub fn partners(&self) -> impl Iterator<Item = usize> {
        self.meetings.iter().map(|meeting| meeting.partner)
    }
}
