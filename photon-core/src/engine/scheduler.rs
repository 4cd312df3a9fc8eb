//! Who needs attention, and when.
//!
//! A few neighbours are *polled*: a probe looks straight at their rings. Any other peer gets
//! attention through the doorbell or an immediate, and is then *ready* until its ledger is empty. So
//! a probe takes the same time however many ranks are silent.

use std::collections::VecDeque;
use std::sync::Arc;

use super::env::Env;
use crate::host::Host;

pub const MAX_POLLED: usize = 16;
/// How many probes or tests may find what they want at once, before one has to make progress.
const PROGRESS_EVERY: u32 = 64;

/// The queues of peers. A peer is in each at most once.
#[derive(Clone, Copy)]
pub enum Queue {
    /// It is not polled, and its ledger may hold records.
    Ready,
    /// It has unfinished work.
    Busy,
    /// A post to it was refused, and the program has not been told of new room.
    Refused,
    /// A burst has enlarged its queues.
    Swollen,
}

#[derive(Clone, Copy)]
pub enum Flag {
    /// A lost peer or a device event waits to be reported.
    Alerts = 4,
    /// Something has happened that a collective may be waiting for.
    Collectives,
    /// This rank has begun to finalize.
    Closed,
    /// Some peer has died or finalized.
    Bereft,
    /// A datagram waits for a probe.
    Arrivals,
    /// Datagrams wait to leave, or probes are looking for some.
    Datagrams,
}

/// The bits that leave a probe nothing to do.
const NO_WORK: u32 =
    1 << Queue::Refused as u8 | 1 << Queue::Swollen as u8 | 1 << Flag::Bereft as u8;
const POLLED: u8 = 1 << 4;

#[derive(Default)]
pub struct Scheduler {
    /// A bit for each queue that has a peer, and for each flag that is raised.
    pending: u32,
    /// The probes that are left until progress is due.
    countdown: u32,
    tests: u32,
    /// Counts the rounds of progress, for what is done only now and then.
    rounds: u32,
    /// Grows whenever something arrives or moves, so that a caller can tell work from idleness.
    activity: u64,
    /// Each polled peer, with how far its rings had been read at the last sweep.
    polled: Vec<(usize, u64)>,
    /// The polled peer, if there is exactly one. It spares a probe a look into the list.
    only: Option<usize>,
    /// The index of the polled peer whose turn it is.
    turn: usize,
    queues: [VecDeque<usize>; 4],
    /// By rank: a bit for each queue that it is in, and [`POLLED`].
    marks: Box<[u8]>,
    /// Whether the progress thread will look at this endpoint within a tick, unasked.
    ticking: bool,
    /// Whom to ask for it, and the endpoint's index.
    thread: Option<(Arc<dyn Host>, usize)>,
}

impl Scheduler {
    pub fn new(env: &Env) -> Self {
        let marks = vec![0; env.layout.ranks].into();
        Self { marks, thread: Some((env.host.clone(), env.index)), ..Self::default() }
    }

    /// Whether only news from outside the engine can give a probe something to do.
    pub fn is_idle(&self) -> bool {
        self.pending & !NO_WORK == 0
    }

    pub fn is_raised(&self, flag: Flag) -> bool {
        self.pending & 1 << flag as u8 != 0
    }

    /// One test for two flags.
    #[inline(always)]
    pub fn has_either(&self, first: Flag, second: Flag) -> bool {
        self.pending & (1 << first as u8 | 1 << second as u8) != 0
    }

    pub fn set(&mut self, flag: Flag, raised: bool) {
        self.pending = self.pending & !(1 << flag as u8) | u32::from(raised) << flag as u8;
    }

    pub fn has(&self, queue: Queue) -> bool {
        self.pending & 1 << queue as u8 != 0
    }

    pub fn queue(&self, queue: Queue) -> &VecDeque<usize> {
        &self.queues[queue as usize]
    }

    #[inline(always)]
    pub fn push(&mut self, queue: Queue, rank: usize) {
        let bit = 1 << queue as u8;
        if self.marks[rank] & bit == 0 {
            self.marks[rank] |= bit;
            self.pending |= u32::from(bit);
            self.queues[queue as usize].push_back(rank);
        }
    }

    #[inline(always)]
    pub fn pop(&mut self, queue: Queue) -> Option<usize> {
        let (ranks, bit) = (&mut self.queues[queue as usize], 1u8 << queue as u8);
        let rank = ranks.pop_front()?;
        self.marks[rank] &= !bit;
        if ranks.is_empty() {
            self.pending &= !u32::from(bit);
        }
        Some(rank)
    }

    /// Leaves those in a queue that `keep` picks.
    pub fn retain(&mut self, queue: Queue, mut keep: impl FnMut(usize) -> bool) {
        for _ in 0..self.queue(queue).len() {
            self.pop(queue).filter(|&rank| keep(rank)).inspect(|&rank| self.push(queue, rank));
        }
    }

    /// Makes sure that a peer's work goes on, even if the program stays away.
    #[inline(always)]
    pub fn mark_busy(&mut self, rank: usize) {
        self.push(Queue::Busy, rank);
        self.want_progress_thread();
    }

    #[inline(always)]
    pub fn want_progress_thread(&mut self) {
        if !self.ticking {
            self.ticking = true;
            self.thread.iter().for_each(|(host, index)| host.wake_progress_thread(*index));
        }
    }

    pub fn set_ticking(&mut self, ticking: bool) {
        self.ticking = ticking;
    }

    /// Counts a probe, and says whether it may return without making progress.
    pub fn count_probe(&mut self) -> bool {
        self.countdown.checked_sub(1).inspect(|&left| self.countdown = left).is_some()
    }

    /// Counts a test, and says whether it may end without making progress. A test has a count of its
    /// own, since it does not take what a probe has passed over.
    pub fn count_test(&mut self) -> bool {
        self.tests = self.tests.wrapping_add(1);
        !self.tests.is_multiple_of(PROGRESS_EVERY)
    }

    pub fn is_due(&self) -> bool {
        self.countdown == 0
    }

    /// Has the next probe make progress, even if it has an event at hand.
    pub fn make_due(&mut self) {
        self.countdown = 0;
    }

    pub fn rounds(&self) -> u32 {
        self.rounds
    }

    /// Begins a round of progress, and returns its number.
    pub fn begin_round(&mut self) -> u32 {
        self.rounds = self.rounds.wrapping_add(1);
        self.rounds
    }

    /// Says whether progress is due. If so, the caller makes it, and the count starts again.
    #[inline(always)]
    pub fn take_due(&mut self) -> bool {
        let due = self.is_due();
        if due {
            self.countdown = PROGRESS_EVERY;
        }
        due
    }

    pub fn activity(&self) -> u64 {
        self.activity
    }

    pub fn note_activity(&mut self) {
        self.activity += 1;
    }

    /// What any probe, any progress and any end of an operation changes.
    pub fn clock(&self) -> (u64, u32, u32) {
        (self.activity, self.countdown, self.rounds)
    }

    pub fn is_polled(&self, rank: usize) -> bool {
        self.marks.get(rank).is_some_and(|marks| marks & POLLED != 0)
    }

    /// Whether exactly one peer is polled.
    pub fn polls_one(&self) -> bool {
        self.only.is_some()
    }

    pub fn polled_count(&self) -> usize {
        self.polled.len()
    }

    pub fn polled(&self) -> impl Iterator<Item = usize> {
        self.polled.iter().map(|&(rank, _)| rank)
    }

    pub fn polled_at(&self, index: usize) -> usize {
        self.polled.get(index).map_or(usize::MAX, |&(rank, _)| rank)
    }

    /// The polled peer whose turn it is, or without any the only ready one, or else no rank.
    #[inline(always)]
    pub fn take_turn(&mut self) -> usize {
        if let Some(rank) = self.only {
            return rank;
        } else if self.polled.is_empty() && self.queue(Queue::Ready).len() == 1 {
            return self.queue(Queue::Ready)[0];
        }
        let index = if self.turn < self.polled.len() { self.turn } else { 0 };
        self.turn = index + 1;
        self.polled_at(index)
    }

    /// Gives the last turn back, to a peer that has not had all of it.
    pub fn repeat_turn(&mut self) {
        self.turn = self.turn.saturating_sub(1);
    }

    /// Polls `rank` from now on, if there is room. Says whether that is new.
    pub fn start_polling(&mut self, rank: usize) -> bool {
        let starts = !self.is_polled(rank) && self.polled.len() < MAX_POLLED;
        if starts {
            self.marks[rank] |= POLLED;
            self.polled.push((rank, u64::MAX));
            self.stop_polling(|_, _| false);
        }
        starts
    }

    /// Stops polling those that `picked` picks by their rank and their word for sweeps.
    pub fn stop_polling(&mut self, mut picked: impl FnMut(usize, &mut u64) -> bool) {
        self.polled.retain_mut(|(rank, swept)| {
            let stops = picked(*rank, swept);
            self.marks[*rank] &= if stops { !POLLED } else { !0 };
            !stops
        });
        self.only = if let [(rank, _)] = self.polled[..] { Some(rank) } else { None };
    }
}
