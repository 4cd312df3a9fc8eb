//! Where the ends of operations wait: as events for a probe, or as the results of requests.

use std::collections::VecDeque;

use slab::Slab;

use crate::notify::OwnedId;
use crate::sync::rarely;
use crate::{Data, Error, Event, Payload, Result};

/// The claim on one post's result. It is spent once that has been taken, or by detaching it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Request(usize);

/// What a post yields.
#[derive(Debug, Default)]
pub struct Output {
    /// An atomic's old value.
    pub value: u64,
    /// A collective's result, or what a get has fetched in place of a task's plain slice.
    pub data: Data,
}

impl Output {
    /// Only a value.
    pub fn of(value: u64) -> Self {
        Self { value, data: Data::new() }
    }
}

/// Who learns that an operation has ended.
pub enum Completer {
    /// The program, by probing: of success only if there is an id.
    Event(Option<OwnedId>),
    /// Whoever tests the request.
    Request(Request),
    /// The flush of all peers that it is part of.
    Join(usize),
    Nobody,
}

impl Completer {
    /// The local id, if there is one that is a number.
    pub fn id(&self) -> Option<u64> {
        if let Self::Event(Some(OwnedId { value, bytes: None })) = self {
            Some(*value)
        } else {
            None
        }
    }
}

/// How an operation ended.
pub struct Outcome {
    pub peer: usize,
    pub len: usize,
    /// The remote id, which names a failed operation that has no local one.
    pub remote: Option<OwnedId>,
    pub result: Result<Output>,
}

/// An id that is a number, and its operation. It is plain data, so that it stays in registers.
#[derive(Clone, Copy)]
pub struct Completion {
    pub peer: usize,
    pub id: u64,
    pub len: usize,
    pub value: u64,
}

impl Completion {
    fn local(self) -> Event {
        let Self { peer, id, len, value } = self;
        Event::Local { peer, id, id_bytes: None, len, value }
    }
}

/// What the start of a probe finds. It too stays in registers, which an [`Event`] would not.
pub enum Peeked {
    /// There is no event.
    Empty,
    /// A local id.
    Local(Completion),
    /// A remote id.
    Remote(Completion),
    /// It takes the whole probe to tell.
    Unsure,
}

impl Peeked {
    /// The probe's answer, which may be up to `whole`.
    #[inline(always)]
    pub fn or_else(self, whole: impl FnOnce() -> Result<Option<Event>>) -> Result<Option<Event>> {
        match self {
            Self::Empty => Ok(None),
            Self::Local(completion) => Ok(Some(completion.local())),
            Self::Remote(Completion { peer, id, len, .. }) => {
                Ok(Some(Event::Remote { peer, id, id_bytes: None, len }))
            }
            Self::Unsure => (rarely(), whole()).1,
        }
    }
}

enum Queued {
    /// It counts against its peer's queue depth.
    Plain(Completion),
    /// Any event, and the peer whose queue depth it counts against, if there is one.
    Other(Box<Event>, Option<usize>),
}

enum Slot {
    /// It waits for this peer.
    Open(usize),
    /// Its holder has walked away.
    Detached,
    /// The same, and it is not to hear of a failure either.
    Cancelled,
    /// With the peer that a failure is reported for after a detach. A collective's is not reported.
    Ended(Result<Output>, Option<usize>),
}

struct Join {
    remaining: usize,
    completer: Completer,
    outcome: Outcome,
}

#[derive(Default)]
pub struct Completions {
    /// The oldest event, if it is plain and found the queue empty. A program that waits for each of
    /// its operations never gets further than this.
    first: Option<Completion>,
    rest: VecDeque<Queued>,
    /// The program's operations that have not ended.
    open: usize,
    /// The events that count against no peer, and the posts that will end in one.
    unheld: usize,
    requests: Slab<Slot>,
    detached: usize,
    joins: Slab<Join>,
}

impl Completions {
    /// The operations that are open, or whose event has not been probed.
    pub fn outstanding(&self) -> usize {
        self.open + self.events()
    }

    /// The events that have not been probed.
    pub fn events(&self) -> usize {
        usize::from(self.first.is_some()) + self.rest.len()
    }

    /// Makes room for so many more events, and says whether there was the memory.
    pub fn reserve(&mut self, events: usize) -> bool {
        self.rest.try_reserve(events).is_ok()
    }

    pub fn unheld(&self) -> usize {
        self.unheld
    }

    pub fn detached(&self) -> usize {
        self.detached
    }

    pub fn has_events(&self) -> bool {
        self.first.is_some() || !self.rest.is_empty()
    }

    /// Gives back the room that a burst took, once it is over.
    pub fn shrink(&mut self) {
        if self.rest.is_empty() {
            self.rest.shrink_to(1024);
        }
    }

    #[inline(always)]
    pub fn push_plain(&mut self, completion: Completion) {
        if self.has_events() {
            self.push_behind(completion.peer, completion.id, completion.len, completion.value);
        } else {
            self.first = Some(completion);
        }
    }

    // The fields travel in registers: a copy of what was just stored field by field would stall.
    #[inline(never)]
    fn push_behind(&mut self, peer: usize, id: u64, len: usize, value: u64) {
        self.rest.extend([Queued::Plain(Completion { peer, id, len, value })]);
    }

    fn push(&mut self, event: Event, holder: Option<usize>) {
        self.unheld += usize::from(holder.is_none());
        self.rest.push_back(Queued::Other(event.into(), holder));
    }

    /// Reports the failure of something that was not counted as an operation.
    pub fn fail(&mut self, peer: usize, id: Option<u64>, error: Error) {
        self.push(Event::Failed { peer, id, id_bytes: None, error: error.with_peer(peer) }, None);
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
        let about = |queued: &Queued| match queued {
            Queued::Plain(completion) => Some(completion.peer),
            Queued::Other(event, _) => event.peer(),
        };
        let first = self.first.iter().map(|completion| Some(completion.peer));
        first.chain(self.rest.iter().map(about)).position(|other| peer.is_none() || other == peer)
    }

    /// Takes the event at `place`, and names the peer whose queue depth it has counted against.
    #[inline]
    pub fn remove(&mut self, place: usize) -> Option<(Event, Option<usize>)> {
        let queued = match place.checked_sub(self.first.is_some().into()) {
            Some(place) => self.rest.remove(place)?,
            None => Queued::Plain(self.first.take()?),
        };
        Some(match queued {
            Queued::Plain(completion) => (completion.local(), Some(completion.peer)),
            Queued::Other(event, holder) => {
                self.unheld -= usize::from(holder.is_none());
                (*event, holder)
            }
        })
    }

    /// A request for a post that is accepted, and that waits for `peer`.
    #[inline(always)]
    pub fn request(&mut self, peer: usize) -> Request {
        Request(self.requests.insert(Slot::Open(peer)))
    }

    /// The peer that a request waits for, unless it has ended or is detached.
    #[inline(always)]
    pub fn awaited(&self, request: Request) -> Option<usize> {
        if let Some(&Slot::Open(peer)) = self.requests.get(request.0) { Some(peer) } else { None }
    }

    /// Has a collective's request wait for another peer.
    #[inline]
    pub fn redirect(&mut self, completer: &Completer, to: usize) {
        if let Completer::Request(request) = completer
            && let Slot::Open(peer) = &mut self.requests[request.0]
        {
            *peer = to;
        }
    }

    /// The result, once.
    #[inline(always)]
    pub fn take(&mut self, request: Request) -> Option<Result<Output>> {
        self.awaited(request).is_none().then_some(())?;
        let Slot::Ended(result, _) = self.requests.remove(request.0) else { return None };
        Some(result)
    }

    /// Gives up a request. Its operation goes on, and reports a failure as an event.
    pub fn detach(&mut self, request: Request) {
        if let Slot::Ended(result, peer) =
            std::mem::replace(&mut self.requests[request.0], Slot::Detached)
        {
            self.requests.remove(request.0);
            if let (Err(error), Some(peer)) = (result, peer) {
                self.fail(peer, None, error);
            }
        } else {
            self.detached += 1;
        }
    }

    /// Gives up a request that is open, and whatever comes of it.
    pub fn cancel(&mut self, request: Request) {
        self.requests[request.0] = Slot::Cancelled;
    }

    /// Whether a request waits for the operation that has this completer.
    pub fn leads_to(&self, completer: &Completer, request: Request) -> bool {
        match *completer {
            Completer::Request(its) => its == request,
            Completer::Join(join) => self.leads_to(&self.joins[join].completer, request),
            Completer::Event(_) | Completer::Nobody => false,
        }
    }

    /// Keeps a request's result, or gives it back if the request is detached.
    #[inline(always)]
    fn fill(
        &mut self,
        request: Request,
        result: Result<Output>,
        peer: Option<usize>,
    ) -> Option<Result<Output>> {
        let slot = &mut self.requests[request.0];
        if let Slot::Open(_) = slot {
            // An open slot owns nothing.
            std::mem::forget(std::mem::replace(slot, Slot::Ended(result, peer)));
            return None;
        }
        matches!(self.requests.remove(request.0), Slot::Detached).then(|| {
            self.detached -= 1;
            result
        })
    }

    /// Counts an operation, which has to [`end`](Self::end) once.
    pub fn begin(&mut self) {
        self.open += 1;
    }

    /// Reports an operation's end. Returns true if that queued an event, which its peer now holds.
    #[inline(always)]
    pub fn end(&mut self, completer: Completer, outcome: Outcome) -> bool {
        self.open -= 1;
        self.report(completer, outcome, true)
    }

    #[inline(always)]
    fn report(&mut self, completer: Completer, outcome: Outcome, held: bool) -> bool {
        let Outcome { peer, len, remote, result } = outcome;
        let (id, result) = match (completer, result) {
            (Completer::Event(Some(OwnedId { value: id, bytes: None })), Ok(output)) if held => {
                self.push_plain(Completion { peer, id, len, value: output.value });
                return true;
            }
            (Completer::Event(id), result) => (id, result),
            (Completer::Request(request), result) => match self.fill(request, result, Some(peer)) {
                Some(result) => (None, result),
                None => return false,
            },
            (Completer::Join(join), result) => {
                self.arrive(join, result.err());
                return false;
            }
            (Completer::Nobody, _) => return false,
        };
        self.queue(id, Outcome { peer, len, remote, result }, held)
    }

    #[inline(never)]
    fn queue(&mut self, id: Option<OwnedId>, outcome: Outcome, held: bool) -> bool {
        let Outcome { peer, len, remote, result } = outcome;
        let event = match (result, id) {
            (Ok(_), None) => return false,
            (Ok(Output { value, .. }), Some(id)) => {
                Event::Local { peer, id: id.value, id_bytes: id.bytes, len, value }
            }
            (Err(error), id) => {
                let (id, bytes) = id.or(remote).map(|id| (id.value, id.bytes)).unzip();
                Event::Failed { peer, id, id_bytes: bytes.flatten(), error }
            }
        };
        self.push(event, held.then_some(peer));
        true
    }

    /// Starts a join, which ends after `members` calls of [`arrive`](Self::arrive). If none fails,
    /// it is reported for `peer`.
    pub fn join(&mut self, members: usize, peer: usize, completer: Completer) -> usize {
        self.unheld += 1;
        let outcome = Outcome { peer, len: 0, remote: None, result: Ok(Output::default()) };
        self.joins.insert(Join { remaining: members, completer, outcome })
    }

    #[inline(never)]
    pub fn arrive(&mut self, index: usize, error: Option<Error>) {
        let Join { remaining, outcome, .. } = &mut self.joins[index];
        if let Some(error) = error.filter(|_| outcome.result.is_ok()) {
            (outcome.peer, outcome.result) = (error.peer().unwrap_or(outcome.peer), Err(error));
        }
        *remaining -= 1;
        if *remaining == 0 {
            let Join { completer, outcome, .. } = self.joins.remove(index);
            self.unheld -= 1;
            self.report(completer, outcome, false);
        }
    }

    /// Counts a collective, which has to [end](Self::end_collective) once.
    pub fn begin_collective(&mut self, completer: &Completer) {
        self.open += 1;
        self.unheld += usize::from(matches!(completer, Completer::Event(_)));
    }

    #[inline(always)]
    pub fn end_collective(&mut self, completer: Completer, result: Result<Data>) {
        self.open -= 1;
        match completer {
            Completer::Event(id) => {
                let (id, result) = (id.map_or(0, |id| id.value), result.map(Payload));
                self.unheld -= 1;
                self.push(Event::Collective { id, result }, None);
            }
            Completer::Request(request) => {
                self.fill(request, result.map(|data| Output { value: 0, data }), None);
            }
            Completer::Join(_) | Completer::Nobody => {}
        }
    }
}
