//! Events that one call has met and another has to report.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;

use api::internal::c::{Exclusive, error};
use api::{Event, Filter, PeerState, Result};

use crate::abi::{PROBE_EVQ, PROBE_LEDGER};
use crate::collectives::Collectives;
use crate::requests::{Note, Requests};

/// In [`Deferred::waiting`]: there are events that only `photon_wait_event` reports.
pub const OTHERS: c_int = 4;
/// In [`Deferred::waiting`]: so many that a classic probe must not take more from the engine.
pub const FULL: c_int = 8;

/// The bytes of messages and posted events that classic probes set aside.
const MOST_UNREAD: usize = 64 << 20;
/// Of device events that nobody reads, only the latest are kept.
const MOST_DEVICE_EVENTS: usize = 1024;
/// The events that one call defers.
const BATCH: usize = 64;

const LOCAL: usize = 0;
const REMOTE: usize = 1;
const OTHER: usize = 2;
const DEVICE: usize = 3;

#[derive(Default)]
pub struct Deferred {
    /// Each event has its number in the order of arrival.
    queues: [VecDeque<(u64, Event)>; 4],
    arrivals: u64,
    unread_bytes: usize,
    pub requests: Requests,
    pub collectives: Collectives,
    /// The peers that have gone, and whose ledgers are empty.
    gone: BTreeMap<usize, PeerState>,
    /// The engine's activity when peers were last checked for having gone.
    checked_at: u64,
    /// Whether another thread may be asleep, waiting for what was added.
    news: bool,
}

fn weight(event: &Event) -> usize {
    match event {
        Event::Message { data, .. } => size_of::<Event>() + data.len(),
        Event::Posted { .. } | Event::Received { .. } => size_of::<Event>(),
        _ => 0,
    }
}

/// Whether an event is for the library and not, as it stands, for the caller.
#[inline]
pub fn is_internal(event: &Event) -> bool {
    matches!(event, Event::Collective { .. }) || note_of(event).is_some()
}

#[inline]
fn note_of(event: &Event) -> Option<Note> {
    match event {
        Event::Local { id_bytes, .. }
        | Event::Remote { id_bytes, .. }
        | Event::Failed { id_bytes, .. } => Note::parse(id_bytes.as_deref()?),
        _ => None,
    }
}

impl Deferred {
    pub fn add(&mut self, event: Event) {
        self.news = true;
        if let Some(note) = note_of(&event) {
            return self.requests.receive(note, event);
        }
        let event = self.collectives.deliver(event);
        let queue = match event {
            Event::Local { .. } | Event::Failed { .. } | Event::Collective { .. } => LOCAL,
            Event::Remote { .. } | Event::Rejected { .. } => REMOTE,
            Event::Device(_) => DEVICE,
            _ => OTHER,
        };
        if queue == DEVICE && self.queues[DEVICE].len() == MOST_DEVICE_EVENTS {
            self.queues[DEVICE].pop_front();
        }
        self.unread_bytes += weight(&event);
        self.arrivals += 1;
        self.queues[queue].push_back((self.arrivals, event));
    }

    /// Adds a batch of the endpoint's events, and ends the requests that wait for a peer in vain.
    pub fn collect(&mut self, inside: &mut Exclusive<'_>) -> Result<()> {
        for _ in 0..BATCH {
            let Some(event) = inside.probe(Filter::ANY)? else { break };
            self.add(event);
        }
        for (peer, state) in inside.departed(&mut self.checked_at) {
            if !self.gone.contains_key(&peer) {
                while let Some(event) = inside.probe(Filter::REMOTE.peer(peer))? {
                    self.add(event);
                }
                self.gone.insert(peer, state);
                self.news = true;
                if let Err(error) = self.check_present(peer) {
                    self.requests.abandon(peer, &error);
                }
            }
        }
        Ok(())
    }

    /// Fails if nothing more can come from `peer`.
    pub fn check_present(&self, peer: usize) -> Result<()> {
        let error = match self.gone.get(&peer) {
            None => return Ok(()),
            Some(PeerState::Left) => error!(PeerLeft, "rank {peer} finalized without answering"),
            Some(_) => error!(PeerLost, "rank {peer} died, or cannot be reached"),
        };
        Err(error.with_peer(peer))
    }

    /// The oldest local id or failure; failing that, the oldest remote id, of `peer` if given.
    pub fn take_id(&mut self, flags: c_int, peer: Option<usize>) -> Option<Event> {
        let local = (flags & PROBE_EVQ != 0).then(|| self.queues[LOCAL].pop_front()).flatten();
        let remote = &mut self.queues[REMOTE];
        let taken = local.or_else(|| {
            let from = |(_, event): &(u64, Event)| peer.is_none() || event.peer() == peer;
            remote.remove((flags & PROBE_LEDGER != 0).then(|| remote.iter().position(from))??)
        });
        taken.map(|(_, event)| event)
    }

    /// The oldest event of any kind that `filter` takes.
    pub fn take_event(&mut self, filter: Filter) -> Option<Event> {
        let first = |(queue, events): (usize, &VecDeque<(u64, Event)>)| {
            // The events of the other queues are all alike to a filter.
            let mut candidates = events.iter().take(if queue == OTHER { usize::MAX } else { 1 });
            let place = candidates.position(|(_, event)| filter.matches(event))?;
            Some((events[place].0, queue, place))
        };
        let (_, queue, place) = self.queues.iter().enumerate().filter_map(first).min()?;
        let (_, event) = self.queues[queue].remove(place)?;
        self.unread_bytes -= weight(&event);
        Some(event)
    }

    /// The probe flags for which there is an id, with [`OTHERS`] and [`FULL`].
    pub fn waiting(&self) -> c_int {
        let bits = [PROBE_EVQ, PROBE_LEDGER, OTHERS, OTHERS].into_iter().zip(&self.queues);
        let full = if self.unread_bytes > MOST_UNREAD { FULL } else { 0 };
        bits.filter(|(_, queue)| !queue.is_empty()).fold(full, |all, (bit, _)| all | bit)
    }

    /// The local ids and the requests, for `peer` or for all, that the engine does not count.
    pub fn unretired(&self, peer: Option<usize>) -> usize {
        let local = &self.queues[LOCAL];
        let ids = match peer {
            None => local.len() + self.collectives.unjoined(),
            peer => local.iter().filter(|(_, event)| event.peer() == peer).count(),
        };
        ids + self.requests.at_rest(peer)
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.news)
    }
}
