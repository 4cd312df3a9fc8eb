//! Where the ends of operations wait to be collected.

use std::collections::{BTreeMap, VecDeque};

use slab::Slab;

use super::probe::Completion;
use crate::notify::OwnedId;
use crate::{Error, Event, Result};

/// The claim of a blocking call on its operation's result.
#[derive(Debug)]
#[must_use]
pub struct Ticket(pub(super) usize);

/// Who learns that an operation has ended.
pub enum Ending {
    /// The program, by probing: of success only if there is an id.
    Event(Option<OwnedId>),
    /// A blocking call.
    Waiter(usize),
    /// The flush of all peers that it is part of.
    Group(usize),
    /// Nobody.
    Ignored,
}

struct Group {
    remaining: usize,
    ending: Ending,
    error: Option<Error>,
}

/// How an operation ended.
pub struct Outcome {
    pub peer: usize,
    pub len: usize,
    /// The remote id, which names a failed operation that has no local one.
    pub remote: Option<OwnedId>,
    pub result: Result<u64>,
}

/// An event for a local probe.
pub enum Queued {
    /// A local id that is a number. It counts against its peer's queue depth.
    Plain(Completion),
    /// Any event, and the peer whose queue depth it counts against, if there is one.
    Other(Box<Event>, Option<usize>),
}

impl Queued {
    pub fn peer(&self) -> Option<usize> {
        match self {
            Self::Plain(completion) => Some(completion.peer),
            Self::Other(event, _) => event.peer(),
        }
    }

    /// The event, and the peer that holds it.
    pub fn open(self) -> (Event, Option<usize>) {
        match self {
            Self::Plain(completion) => (completion.local(), Some(completion.peer)),
            Self::Other(event, holder) => (*event, holder),
        }
    }
}

/// The events for local probes, in order.
#[derive(Default)]
pub struct Queue {
    /// The oldest, if it is plain and found the queue empty. A program that waits for each of its
    /// operations never gets further than this.
    first: Option<Completion>,
    rest: VecDeque<Queued>,
}

impl Queue {
    /// Gives back the room that a burst took, once it is empty.
    pub fn shrink(&mut self) {
        if self.rest.is_empty() {
            self.rest.shrink_to(1024);
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first.is_none() && self.rest.is_empty()
    }

    #[inline(always)]
    pub fn push_plain(&mut self, completion: Completion) {
        if self.is_empty() {
            self.first = Some(completion);
        } else {
            self.push_behind(completion.peer, completion.id, completion.len, completion.value);
        }
    }

    // The fields travel in registers: a copy of what was just stored field by field would stall.
    #[inline(never)]
    fn push_behind(&mut self, peer: usize, id: u64, len: usize, value: u64) {
        self.rest.extend([Queued::Plain(Completion { peer, id, len, value })]);
    }

    pub fn push(&mut self, event: Event, holder: Option<usize>) {
        self.rest.push_back(Queued::Other(event.into(), holder));
    }

    /// Takes the oldest event, if it is plain.
    #[inline(always)]
    pub fn take_plain(&mut self) -> Option<Completion> {
        if let Some(completion) = self.first.take() {
            return Some(completion);
        }
        let &Queued::Plain(completion) = self.rest.front()? else { return None };
        std::mem::forget(self.rest.pop_front());
        Some(completion)
    }

    /// The place of the oldest event about `peer`, or about anybody.
    #[inline]
    pub fn find(&self, peer: Option<usize>) -> Option<usize> {
        let first = self.first.iter().map(|completion| Some(completion.peer));
        let mut peers = first.chain(self.rest.iter().map(Queued::peer));
        peers.position(|other| peer.is_none() || other == peer)
    }

    #[inline]
    pub fn remove(&mut self, place: usize) -> Option<Queued> {
        match place.checked_sub(self.first.is_some().into()) {
            Some(place) => self.rest.remove(place),
            None => self.first.take().map(Queued::Plain),
        }
    }

    #[inline]
    fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.rest.len()
    }
}

#[derive(Default)]
pub struct Outcomes {
    pub events: Queue,
    /// Lost peers and device events, which any probe takes.
    pub notices: VecDeque<Event>,
    /// The program's operations that have not ended.
    pub open: usize,
    /// The events that no peer holds, and the operations that will end in one.
    pub unheld: usize,
    waiters: Slab<Option<Result<u64>>>,
    /// The waiters that have walked away, each with the bytes that it lent its operation.
    pub orphans: BTreeMap<usize, Vec<u8>>,
    groups: Slab<Group>,
}

impl Outcomes {
    #[inline]
    pub fn outstanding(&self) -> usize {
        self.open + self.events.len()
    }

    pub fn ticket(&mut self) -> Ticket {
        Ticket(self.waiters.insert(None))
    }

    /// Gives up a ticket whose post was refused.
    pub fn cancel(&mut self, ticket: &Ticket) {
        self.waiters.remove(ticket.0);
    }

    /// The result, once. The ticket is spent after that.
    #[inline]
    pub fn redeem(&mut self, ticket: &Ticket) -> Option<Result<u64>> {
        self.waiters[ticket.0].as_ref()?;
        self.waiters.remove(ticket.0)
    }

    pub fn has_ended(&self, waiter: usize) -> bool {
        self.waiters.get(waiter).is_some_and(Option::is_some)
    }

    /// As [`Engine::disown`](super::Engine::disown).
    pub fn disown(&mut self, ticket: &Ticket, peer: usize, lent: Vec<u8>) {
        match self.redeem(ticket) {
            None => _ = self.orphans.insert(ticket.0, lent),
            Some(Ok(_)) => {}
            Some(Err(error)) => {
                let peer = error.peer().unwrap_or(peer);
                let event = Event::Failed { peer, id: None, id_bytes: None, error };
                self.events.push(event, None);
                self.unheld += 1;
            }
        }
    }

    /// Starts a group that ends after `members` calls of [`end`](Self::end) name it.
    pub fn group(&mut self, members: usize, ending: Ending) -> usize {
        self.unheld += 1;
        self.groups.insert(Group { remaining: members, ending, error: None })
    }

    /// Reports an outcome. Returns true if that queued an event which its peer holds.
    pub fn end(&mut self, ending: Ending, outcome: Outcome, own_rank: usize) -> bool {
        match ending {
            Ending::Event(id) => return self.queue(id, outcome),
            Ending::Waiter(waiter) if self.orphans.remove(&waiter).is_some() => {
                self.waiters.remove(waiter);
                return self.queue(None, outcome);
            }
            Ending::Waiter(waiter) => self.waiters[waiter] = Some(outcome.result),
            Ending::Group(index) => {
                let group = &mut self.groups[index];
                group.remaining -= 1;
                group.error = group.error.take().or(outcome.result.err());
                if group.remaining == 0 {
                    let Group { ending, error, .. } = self.groups.remove(index);
                    let peer = error.as_ref().and_then(Error::peer).unwrap_or(own_rank);
                    let result = error.map_or(Ok(0), Err);
                    let outcome = Outcome { peer, len: 0, remote: None, result };
                    let queued = self.end(ending, outcome, own_rank);
                    match queued.then(|| self.events.remove(self.events.len() - 1)).flatten() {
                        Some(last) => self.events.push(last.open().0, None),
                        None => self.unheld -= 1,
                    }
                }
            }
            Ending::Ignored => {}
        }
        false
    }

    fn queue(&mut self, id: Option<OwnedId>, outcome: Outcome) -> bool {
        let Outcome { peer, len, remote, result } = outcome;
        let event = match (result, id) {
            (Ok(_), None) => return false,
            (Ok(value), Some(OwnedId { value: id, bytes: None })) => {
                self.events.push_plain(Completion { peer, id, len, value });
                return true;
            }
            (Ok(value), Some(id)) => {
                Event::Local { peer, id: id.value, id_bytes: id.bytes, len, value }
            }
            (Err(error), id) => {
                let (id, bytes) = id.or(remote).map(|id| (id.value, id.bytes)).unzip();
                Event::Failed { peer, id, id_bytes: bytes.flatten(), error }
            }
        };
        self.events.push(event, Some(peer));
        true
    }
}
