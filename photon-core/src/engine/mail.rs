//! What peers have to tell the running collectives.

use super::scheduler::{Flag, Scheduler};
use crate::Error;
use crate::wire::collective::Head;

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

#[derive(Default)]
pub struct Mail {
    /// Each with its group's key.
    reports: Vec<(u64, Report)>,
    /// The messages that nobody expected: their groups' keys, and their senders.
    early: Vec<(u64, usize)>,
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
