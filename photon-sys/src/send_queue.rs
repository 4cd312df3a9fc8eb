//! Selective signalling, for backends whose send queues complete in posting order.
//!
//! A request that is not signalled leaves its queue only when a later, signalled one completes.
//! When a connection breaks, though, every request in it completes. So all the send queues of a
//! port draw on one [`Budget`], the room that they have in their completion queue.

use std::collections::VecDeque;

use photon_core::Error;
use photon_core::backend::{DeviceAtomic, PortEvent, Report, Token, share};

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// A write, with or without an immediate.
    Write(Option<u32>),
    /// A read.
    Read,
    /// An atomic.
    Atomic(DeviceAtomic),
}

impl Verb {
    /// Its kind, for error messages.
    #[inline]
    pub fn operation(self) -> Operation {
        match self {
            Self::Write(_) => Operation::Write,
            Self::Read => Operation::Read,
            Self::Atomic(DeviceAtomic::FetchAdd(_)) => Operation::FetchAdd,
            Self::Atomic(DeviceAtomic::CompareSwap { .. }) => Operation::CompareSwap,
        }
    }
}

/// The kinds of [`Verb`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
    /// A fetch-add.
    FetchAdd,
    /// A compare-swap.
    CompareSwap,
}

impl Operation {
    /// Its name, with an article.
    pub fn name(self) -> &'static str {
        match self {
            Self::Write => "a write",
            Self::Read => "a read",
            Self::FetchAdd => "a fetch-add",
            Self::CompareSwap => "a compare-swap",
        }
    }
}

/// The token under which a write is reported, if it is.
#[inline]
pub fn token_of(report: Report) -> Option<Token> {
    match report {
        Report::Never => None,
        Report::SourceFree(token) | Report::Delivered(token) => Some(token),
    }
}

/// A completion queue's room for requests.
///
/// Invariant: `unsignalled <= limit / 2`, so that idle peers, whose last requests stay unsignalled
/// for ever, cannot starve the busy ones.
#[derive(Debug)]
pub struct Budget {
    limit: u32,
    outstanding: u32,
    unsignalled: u32,
    /// Whether a request was turned away since the last completion.
    refused: bool,
    relieved: bool,
}

impl Budget {
    /// Room for `limit` requests.
    pub fn new(limit: u32) -> Self {
        Self { limit, outstanding: 0, unsignalled: 0, refused: false, relieved: false }
    }

    /// Whether room has come for a request that was turned away. A completion that carries no token
    /// is no event, so a port asks this before it lets its poster sleep.
    pub fn take_relief(&mut self) -> bool {
        std::mem::take(&mut self.relieved)
    }

    #[inline]
    fn admits(&self, held: u32) -> bool {
        share::admits(self.limit as usize, self.outstanding as usize, held as usize)
    }

    #[inline]
    fn release(&mut self, requests: u32) {
        self.outstanding -= requests;
        self.relieved |= std::mem::take(&mut self.refused);
    }

    /// Whether every request is known to have ended.
    pub fn is_idle(&self) -> bool {
        self.outstanding == 0
    }
}

/// The place of a request in its queue.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    /// Its number, to be given to [`SendQueue::complete`].
    pub sequence: u32,
    /// Whether it must ask for a completion.
    pub signalled: bool,
}

/// The requests to one peer that are not known to have ended.
#[derive(Debug)]
pub struct SendQueue {
    depth: u32,
    /// The number of the next request.
    next: u32,
    outstanding: u32,
    /// How many of the newest requests have no signalled one behind them.
    unsignalled: u32,
    reported: VecDeque<(u32, Operation, Token)>,
}

impl SendQueue {
    /// An empty queue for `depth` requests.
    pub fn new(depth: u32) -> Self {
        let reported = VecDeque::with_capacity(depth as usize);
        Self { depth, next: 0, outstanding: 0, unsignalled: 0, reported }
    }

    /// Takes a request if there is room. It is signalled if it has a token, and at least once in
    /// `interval` requests.
    #[inline]
    pub fn push(
        &mut self,
        budget: &mut Budget,
        interval: u32,
        operation: Operation,
        token: Option<Token>,
    ) -> Option<Slot> {
        // The unsignalled tail does not count against a peer: only another request can end it.
        if self.outstanding == self.depth || !budget.admits(self.outstanding - self.unsignalled) {
            budget.refused = true;
            return None;
        }
        let sequence = self.next;
        self.next = sequence.wrapping_add(1);
        self.outstanding += 1;
        budget.outstanding += 1;
        if let Some(token) = token {
            self.reported.push_back((sequence, operation, token));
        }
        let signalled = token.is_some()
            || self.unsignalled + 1 >= interval.min(self.depth / 2)
            || budget.unsignalled >= budget.limit / 2
            || !budget.admits(1);
        if signalled {
            budget.unsignalled -= std::mem::take(&mut self.unsignalled);
        } else {
            self.unsignalled += 1;
            budget.unsignalled += 1;
        }
        Some(Slot { sequence, signalled })
    }

    /// Whether it takes another, signalled request to learn that all have ended.
    pub fn ends_unsignalled(&self) -> bool {
        self.unsignalled > 0
    }

    /// Reports the success of request `sequence` and of all before it.
    #[inline]
    pub fn complete(&mut self, budget: &mut Budget, sequence: u32, events: &mut Vec<PortEvent>) {
        let left = self.next.wrapping_sub(sequence).wrapping_sub(1);
        if left >= self.outstanding {
            return;
        }
        budget.release(self.outstanding - left);
        self.outstanding = left;
        while let Some(&(oldest, _, token)) = self.reported.front()
            && self.next.wrapping_sub(oldest) > left
        {
            self.reported.pop_front();
            events.push(PortEvent::Done(token, Ok(())));
        }
    }

    /// Takes in the failure of request `sequence`, and says what it did. Requests end in order, so
    /// unless it was only `flushed`, those before it have succeeded.
    pub fn fault(
        &mut self,
        budget: &mut Budget,
        sequence: u32,
        flushed: bool,
        events: &mut Vec<PortEvent>,
    ) -> Operation {
        if !flushed {
            self.complete(budget, sequence.wrapping_sub(1), events);
        }
        // Only writes go without a token.
        let request = self.reported.iter().find(|request| request.0 == sequence);
        request.map_or(Operation::Write, |request| request.1)
    }

    /// Reports the failure of all that is outstanding, once the device has let go of it.
    pub fn fail(&mut self, budget: &mut Budget, error: &Error, events: &mut Vec<PortEvent>) {
        budget.release(std::mem::take(&mut self.outstanding));
        budget.unsignalled -= std::mem::take(&mut self.unsignalled);
        let reported = std::mem::take(&mut self.reported).into_iter();
        events.extend(reported.map(|(.., token)| PortEvent::Done(token, Err(error.clone()))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ended(events: &[PortEvent]) -> Vec<(Token, bool)> {
        let end = |event: &PortEvent| match event {
            PortEvent::Done(token, result) => (*token, result.is_ok()),
            other => panic!("{other:?}"),
        };
        events.iter().map(end).collect()
    }

    #[test]
    fn a_stream_is_signalled_once_per_interval_even_as_its_numbers_wrap() {
        let (mut budget, mut queue) = (Budget::new(1024), SendQueue::new(256));
        queue.next = u32::MAX - 100;
        let mut signalled = 0;
        for _ in 0..3200 {
            let slot = queue.push(&mut budget, 32, Operation::Write, None).unwrap();
            if slot.signalled {
                signalled += 1;
                queue.complete(&mut budget, slot.sequence, &mut Vec::new());
            }
        }
        assert_eq!((signalled, budget.is_idle()), (100, true));
    }

    #[test]
    fn each_token_ends_once_whether_it_completes_or_fails() {
        let (mut budget, mut queue, mut events) = (Budget::new(64), SendQueue::new(4), Vec::new());
        for token in 0..4 {
            queue.push(&mut budget, 32, Operation::Read, Some(token)).unwrap();
        }
        assert!(queue.push(&mut budget, 32, Operation::Write, None).is_none());
        for sequence in [1, 1, 0, 9] {
            queue.complete(&mut budget, sequence, &mut events);
        }
        assert_eq!(queue.fault(&mut budget, 2, false, &mut events), Operation::Read);
        queue.fail(&mut budget, &photon_core::error!(PeerLost, "gone"), &mut events);
        queue.complete(&mut budget, 3, &mut events);
        assert_eq!(ended(&events), [(0, true), (1, true), (2, false), (3, false)]);
        assert!(budget.is_idle());
    }

    #[test]
    fn room_after_a_refusal_is_told_once() {
        let (mut budget, mut queue) = (Budget::new(64), SendQueue::new(2));
        while queue.push(&mut budget, 32, Operation::Write, None).is_some() {}
        assert!(!budget.take_relief());
        queue.complete(&mut budget, 0, &mut Vec::new());
        assert!(budget.take_relief());
        queue.complete(&mut budget, 1, &mut Vec::new());
        assert!(!budget.take_relief());
    }

    #[test]
    fn idle_peers_never_use_up_the_budget() {
        let mut budget = Budget::new(16);
        for _ in 0..100 {
            let mut queue = SendQueue::new(64);
            for _ in 0..5 {
                let slot = queue.push(&mut budget, 32, Operation::Write, None).unwrap();
                if slot.signalled {
                    queue.complete(&mut budget, slot.sequence, &mut Vec::new());
                }
            }
        }
        assert!(budget.outstanding <= 8);
    }

    #[test]
    fn silent_peers_leave_room_for_others_and_all_stay_within_the_budget() {
        let mut budget = Budget::new(64);
        let mut flood = || {
            let mut queue = SendQueue::new(64);
            std::iter::from_fn(|| queue.push(&mut budget, 8, Operation::Write, None)).count()
        };
        let taken: Vec<_> = (0..64).map(|_| flood()).collect();
        assert!(taken[..=16].iter().all(|&requests| requests > 0), "{taken:?}");
        assert_eq!(taken.iter().sum::<usize>(), 64);
    }
}
