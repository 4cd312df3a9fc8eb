//! Taking events.

use super::Engine;
use crate::record::ledger::PLACED;
use crate::ring::cells;
use crate::sync::shared_lines_stall;
use crate::{Event, Filter, Result};

/// How many probes may pass without the chores, while events keep coming.
pub const CHORES_EVERY: u32 = 64;
/// How often a probe for local events alone looks for a neighbour's reply: for about 0.2 µs.
const LOOKS_FOR_A_REPLY: usize = 256;

/// What a probe finds at a glance. It is plain data, so that it stays in registers.
#[derive(Clone, Copy)]
pub enum Glance {
    /// There is no event.
    Nothing,
    /// A local id.
    Local(Completion),
    /// A remote id.
    Remote(Completion),
    /// It takes [`Engine::probe_fully`] to tell.
    Unsure,
}

/// An id that is a number, and its operation.
#[derive(Clone, Copy)]
pub struct Completion {
    /// The other rank.
    pub peer: usize,
    /// The id.
    pub id: u64,
    pub(super) len: usize,
    pub(super) value: u64,
}

impl Completion {
    /// The event of a local id.
    #[inline(always)]
    pub fn local(self) -> Event {
        let Self { peer, id, len, value } = self;
        Event::Local { peer, id, id_bytes: None, len, value }
    }

    /// The event of a remote id.
    #[inline(always)]
    pub fn remote(self) -> Event {
        Event::Remote { peer: self.peer, id: self.id, id_bytes: None, len: self.len }
    }
}

/// Whether `filter` names no peer.
#[inline(always)]
pub fn is_for_all(filter: Filter) -> bool {
    filter.only().is_none()
}

impl Engine {
    /// The next event that `filter` takes, after a bounded amount of work.
    #[inline]
    pub fn probe(&mut self, filter: Filter) -> Result<Option<Event>> {
        match self.glance(filter) {
            Glance::Nothing => Ok(None),
            Glance::Local(completion) => Ok(Some(completion.local())),
            Glance::Remote(completion) => Ok(Some(completion.remote())),
            Glance::Unsure => self.probe_fully(filter),
        }
    }

    /// A probe's fast path: the oldest local id, or the next record of the hot peer in turn.
    #[inline(always)]
    pub fn glance(&mut self, filter: Filter) -> Glance {
        if self.cx.countdown == 0 || filter.only().is_some() {
            return Glance::Unsure;
        }
        self.cx.countdown -= 1;
        if filter.local && !self.cx.outcomes.events.is_empty() {
            let Some(completion) = self.cx.outcomes.events.take_plain() else {
                return Glance::Unsure;
            };
            self.release(Some(completion.peer));
            return Glance::Local(completion);
        }
        if !filter.remote {
            return Glance::Unsure;
        }
        let rank = self.watch.take_turn();
        let Some((peer, cx)) = self.split(rank) else { return Glance::Unsure };
        match peer.link.rings.ledger_in.peek_run() {
            Some(Some(record)) => {
                // What was waited for is likely to be answered in kind.
                if peer.awaited {
                    peer.awaited = false;
                    let long = cells(record.len) > 1;
                    // Where shared lines stall, asking early slows an answer of several lines down.
                    let several_lines = long || record.kind == PLACED;
                    if !(several_lines && shared_lines_stall()) {
                        peer.link.rings.ledger_out.prefetch(0);
                        if long {
                            peer.link.rings.ledger_out.prefetch(2);
                        }
                    }
                }
                return peer.deliver_cell(record, cx).map_or(Glance::Unsure, Glance::Remote);
            }
            Some(None) => {
                peer.awaited = true;
                // A record's second cache line then arrives with its first, and not after it.
                peer.link.rings.ledger_in.prefetch(2);
            }
            None => {
                peer.open_run();
                return Glance::Unsure;
            }
        }
        if !peer.link.rings.control_in.is_silent() {
            peer.serve(u64::MAX, cx);
            return Glance::Unsure;
        }
        if !self.is_quiet() {
            return Glance::Unsure;
        }
        // A tight loop of probes would keep taking the line back from a sender who is writing it.
        std::hint::spin_loop();
        Glance::Nothing
    }

    /// Whether there is nothing to do, given that the one hot peer has nothing.
    #[inline(always)]
    fn is_quiet(&self) -> bool {
        self.watch.hot.len() == 1
            && self.watch.ready.is_empty()
            && self.cx.busy.is_empty()
            && self.cx.outcomes.notices.is_empty()
            && self.cx.far.is_none()
            && self.cx.near.as_ref().is_some_and(|near| !near.doorbell.is_rung())
            && self.posted.is_empty()
    }

    /// A probe that looks everywhere.
    #[inline(never)]
    pub fn probe_fully(&mut self, filter: Filter) -> Result<Option<Event>> {
        let due = self.cx.countdown == 0;
        if due {
            self.cx.countdown = CHORES_EVERY;
        }
        self.cx.countdown -= 1;
        if let Some(rank) = filter.only() {
            self.check_rank(rank)?;
        }
        if !due && let Some(event) = self.take(filter) {
            return Ok(Some(event));
        }
        if !due && filter.local && filter.only().is_none() {
            let looks = if filter.remote { 1 } else { LOOKS_FOR_A_REPLY };
            if let Some(completion) = self.catch_completion(looks) {
                return Ok(Some(completion.local()));
            }
        }
        self.progress();
        // What the fast path passes over goes first now, so that nothing starves.
        let overdue = if due { self.take_overdue(filter) } else { None };
        match overdue.or_else(|| self.take(filter)) {
            None => self.check_open().map(|()| None),
            event => Ok(event),
        }
    }

    fn take(&mut self, filter: Filter) -> Option<Event> {
        self.take_local(filter)
            .or_else(|| self.take_remote(filter))
            .or_else(|| self.take_posted(filter))
            .or_else(|| self.take_notice(filter))
    }

    fn take_overdue(&mut self, filter: Filter) -> Option<Event> {
        self.take_notice(filter).or_else(|| match self.watch.rounds % 3 {
            0 => self.take_posted(filter),
            1 if filter.remote && filter.only().is_none() => self.take_ready(),
            _ => self.take_remote(filter),
        })
    }

    /// Stops counting a probed event against the queue depth.
    #[inline(always)]
    fn release(&mut self, holder: Option<usize>) {
        match holder.and_then(|rank| self.split(rank)) {
            Some((peer, _)) => peer.held -= 1,
            None => self.cx.outcomes.unheld -= 1,
        }
    }

    #[inline]
    fn find_local(&self, filter: Filter) -> Option<usize> {
        filter.local.then(|| self.cx.outcomes.events.find(filter.only()))?
    }

    #[inline]
    fn take_local(&mut self, filter: Filter) -> Option<Event> {
        let (event, holder) = self.cx.outcomes.events.remove(self.find_local(filter)?)?.open();
        self.release(holder);
        Some(event)
    }

    #[inline]
    fn take_posted(&mut self, filter: Filter) -> Option<Event> {
        let wanted = filter.local && filter.only().is_none() && !self.posted.is_empty();
        let (id, data) = wanted.then(|| self.posted.pop())??;
        Some(Event::Posted { id, data })
    }

    /// A peer's loss comes after the ids that it left, for a probe that takes those.
    #[inline]
    fn find_notice(&self, filter: Filter) -> Option<usize> {
        self.cx.outcomes.notices.iter().position(|event| {
            filter.matches(event)
                && !(filter.remote && event.peer().is_some_and(|p| self.has_record(p)))
        })
    }

    #[inline]
    fn take_notice(&mut self, filter: Filter) -> Option<Event> {
        self.cx.outcomes.notices.remove(self.find_notice(filter)?)
    }

    #[inline]
    fn has_record(&self, rank: usize) -> bool {
        self.peer(rank).is_some_and(|peer| peer.link.rings.ledger_in.peek().is_some())
    }

    #[inline(always)]
    fn take_from(&mut self, rank: usize) -> Option<Event> {
        let (peer, cx) = self.split(rank)?;
        peer.link.rings.ledger_in.peek()?;
        peer.deliver(cx)
    }

    fn take_remote(&mut self, filter: Filter) -> Option<Event> {
        if !filter.remote {
            return None;
        }
        if let Some(rank) = filter.only() {
            return self.take_from(rank);
        }
        // The fast path has just moved the turn on, so the peer that it looked at comes first.
        let count = self.watch.hot.len();
        for step in 0..count {
            let index = (self.watch.turn + count - 1 + step) % count;
            if let Some(event) = self.take_from(self.watch.hot[index]) {
                self.watch.turn = (index + 1) % count;
                return Some(event);
            }
        }
        self.take_ready()
    }

    pub(super) fn take_ready(&mut self) -> Option<Event> {
        for _ in 0..self.watch.ready.len() {
            let rank = self.watch.ready.pop_front()?;
            let event = self.take_from(rank);
            if let Some(peer) = self.peers[rank].as_deref_mut() {
                peer.ready = false;
                self.watch.note(peer);
            }
            if event.is_some() {
                return event;
            }
        }
        None
    }

    /// Whether a probe with `filter` has something to take.
    pub(super) fn has_event(&self, filter: Filter) -> bool {
        let mut watched = self.watch.hot.iter().chain(&self.watch.ready);
        let remote = match filter.only() {
            Some(rank) => self.has_record(rank),
            None => watched.any(|&rank| self.has_record(rank)),
        };
        (filter.remote && remote)
            || (filter.local && filter.only().is_none() && !self.posted.is_empty())
            || self.find_local(filter).is_some()
            || self.find_notice(filter).is_some()
    }

    /// Copies every packed put that has arrived to its place, and leaves the ids waiting.
    pub fn apply_arrived(&mut self) {
        for &rank in self.watch.hot.iter().chain(&self.watch.ready) {
            if let Some(peer) = self.peers[rank].as_deref_mut() {
                peer.apply_ahead(u64::MAX, &self.cx);
            }
        }
    }
}
