//! What peers have to tell the running collectives.

use std::collections::{BTreeSet, VecDeque};

use super::scheduler::{Flag, Scheduler};
use crate::Error;
use crate::wire::collective::Head;
use crate::wire::note::Note;

/// The end of one message that a collective has sent or expected.
pub enum Report {
    Sent,
    /// With the word of its head.
    Received(u64),
    /// This peer's was not what was expected, and had this head.
    Differs(usize, Head),
    /// The call fails on all members.
    Objection(Error),
    /// The group is revoked, or has to be.
    Failed(Error),
}

/// What a peer has said of a group, whether or not one of its collectives is running here.
pub enum News {
    Note(Note),
    Revoked(Error),
}

#[derive(Default)]
pub struct Mail {
    /// Each with its group's key.
    reports: Vec<(u64, Report)>,
    /// The messages that nobody expected: their groups' keys, and their senders.
    early: Vec<(u64, usize)>,
    /// Each with its group's key and its sender.
    news: VecDeque<(u64, usize, News)>,
    /// The ranks that the engine has yet to report as lost.
    deaths: Vec<(usize, Error)>,
    /// Those that it has, and those that others have said to be.
    pub mourned: BTreeSet<usize>,
    pub rumours: BTreeSet<usize>,
}

impl Mail {
    pub fn report(&mut self, key: u64, report: Report, scheduler: &mut Scheduler) {
        self.reports.push((key, report));
        stir(scheduler);
    }

    pub fn note_early(&mut self, key: u64, peer: usize, scheduler: &mut Scheduler) {
        self.early.push((key, peer));
        stir(scheduler);
    }

    pub fn note(&mut self, key: u64, peer: usize, news: News, scheduler: &mut Scheduler) {
        self.news.push_back((key, peer, news));
        stir(scheduler);
    }

    pub fn note_death(&mut self, rank: usize, cause: Error, scheduler: &mut Scheduler) {
        self.deaths.push((rank, cause));
        stir(scheduler);
    }

    #[inline(always)]
    pub fn take_news(&mut self) -> Option<(u64, usize, News)> {
        self.news.pop_front()
    }

    #[inline(always)]
    pub fn take_death(&mut self) -> Option<(usize, Error)> {
        self.deaths.pop()
    }

    pub fn has_report(&self, key: u64) -> bool {
        self.reports.iter().any(|report| report.0 == key)
    }

    /// The oldest report for a group.
    #[inline(always)]
    pub fn take_report(&mut self, key: u64) -> Option<Report> {
        let at = self.reports.iter().position(|report| report.0 == key)?;
        Some(self.reports.remove(at).1)
    }

    pub fn take_early(&mut self) -> Option<(u64, usize)> {
        self.early.pop()
    }
}

/// Has the next probe look at the open collectives.
pub fn stir(scheduler: &mut Scheduler) {
    scheduler.set(Flag::Collectives, true);
    scheduler.make_due();
    scheduler.note_activity();
}
