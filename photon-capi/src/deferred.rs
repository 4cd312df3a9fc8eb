//! Events that one call has met and another has to report.

use std::collections::BTreeMap;
use std::ffi::c_int;

use api::internal::c::{Exclusive, error};
use api::{Event, Filter, Payload, PeerState, Result};

use crate::abi::{self, PROBE_EVQ, PROBE_LEDGER};
use crate::collectives::Collectives;
use crate::heap;
use crate::notes::Note;
use crate::queue::{Queue, Tally};
use crate::requests::Requests;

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

/// With more events and notes than this, lack of memory stops a call from deferring further ones.
const FEW: usize = 1024;

// The queues. The events of each are all alike to a filter.
const LOCAL: usize = 0;
const REMOTE: usize = 1;
const MESSAGE: usize = 2;
const POSTED: usize = 3;
const LOST: usize = 4;
const DEVICE: usize = 5;

#[derive(Default)]
pub struct Deferred {
    queues: [Queue; 6],
    /// The events in the first.
    local: Tally,
    arrivals: u64,
    unread_bytes: usize,
    pub requests: Requests,
    pub collectives: Collectives,
    /// The datagrams that `photon_probe` has found, by their handles.
    pub probed: BTreeMap<u64, Payload>,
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
            Event::Message { .. } | Event::Received { .. } => MESSAGE,
            Event::PeerLost { .. } => LOST,
            _ => POSTED,
        };
        self.local.add(event.peer(), (queue == LOCAL).into());
        if queue == DEVICE && self.queues[DEVICE].len() == MOST_DEVICE_EVENTS {
            self.queues[DEVICE].pop();
        }
        self.unread_bytes += weight(&event);
        self.arrivals += 1;
        self.queues[queue].push((self.arrivals, event));
    }

    /// Adds a batch of the endpoint's events, and ends the requests that wait for a peer in vain.
    pub fn collect(&mut self, inside: &mut Exclusive<'_>) -> Result<()> {
        if self.queues.iter().map(Queue::len).sum::<usize>() + self.requests.notes.len() > FEW {
            heap::check_room()?;
        }
        for _ in 0..BATCH {
            let Some(event) = inside.probe(abi::ANY)? else { break };
            self.add(event);
        }
        for (peer, state) in inside.departed(&mut self.checked_at) {
            if !self.gone.contains_key(&peer) {
                while let Some(event) = inside.probe(abi::REMOTE.peer(peer))? {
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
        let local = (flags & PROBE_EVQ != 0).then(|| self.pop(LOCAL)).flatten();
        local.or_else(|| match (flags & PROBE_LEDGER != 0).then_some(peer)? {
            None => self.queues[REMOTE].pop(),
            peer => self.queues[REMOTE].pop_of(peer),
        })
    }

    /// The oldest event of any kind that `filter` takes.
    pub fn take_event(&mut self, filter: Filter) -> Option<Event> {
        let first = |(index, queue): (usize, &Queue)| {
            queue.front().filter(|(_, event)| filter.matches(event)).map(|first| (first.0, index))
        };
        self.pop(self.queues.iter().enumerate().filter_map(first).min()?.1)
    }

    #[inline]
    fn pop(&mut self, queue: usize) -> Option<Event> {
        let event = self.queues[queue].pop()?;
        self.unread_bytes -= weight(&event);
        self.local.add(event.peer(), -isize::from(queue == LOCAL));
        Some(event)
    }

    /// The probe flags for which there is an id, with [`OTHERS`] and [`FULL`].
    pub fn waiting(&self) -> c_int {
        let bits =
            [PROBE_EVQ, PROBE_LEDGER, OTHERS, OTHERS, OTHERS, OTHERS].into_iter().zip(&self.queues);
        let full = if self.unread_bytes > MOST_UNREAD { FULL } else { 0 };
        bits.filter(|(_, queue)| queue.len() > 0).fold(full, |all, (bit, _)| all | bit)
    }

    /// The local ids and the requests, for `peer` or for all, that the engine does not count.
    pub fn unretired(&self, peer: Option<usize>) -> usize {
        let unjoined = if peer.is_none() { self.collectives.unjoined() } else { 0 };
        self.local.get(peer) + unjoined + self.requests.at_rest.get(peer)
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.news)
    }
}
