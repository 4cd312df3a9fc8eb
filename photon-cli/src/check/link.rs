//! An endpoint that never waits for ever, and that takes an event which is not due for a failure.

use std::collections::VecDeque;
use std::time::Duration;

use photon::{AtomicOp, Endpoint, Event, Filter, Notify, PeerState, RemoteAddress};
use photon_sys::clock::Deadline;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::failure::{Cause, Failure, Operation, Result};

/// The remote id by which a rank says that it has failed, so that its peers need not wait it out.
const GIVE_UP: u64 = u64::MAX;
/// Empty probes between two looks at the clock.
const SPINS: u32 = 256;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Local,
    Remote,
    Message,
    /// A message that has landed in a posted receive.
    Received,
}

/// An event that is no failure.
pub(super) struct Arrival {
    pub(super) side: Side,
    pub(super) peer: usize,
    pub(super) id: u64,
    pub(super) len: usize,
    /// An atomic's old value, or the id of the receive that a message took.
    pub(super) value: u64,
    /// A message's tag.
    pub(super) tag: u64,
    /// A message's bytes.
    pub(super) data: Vec<u8>,
}

impl Arrival {
    fn describe(&self) -> String {
        describe(self.side, self.id, self.len)
    }

    /// Fails unless it is the event that ends `operation`.
    pub(super) fn expect(&self, operation: Operation, side: Side, id: u64) -> Result<()> {
        if (self.side, self.id, self.len) == (side, id, operation.len) {
            return Ok(());
        }
        let message = format!("{} came for {}", self.describe(), describe(side, id, operation.len));
        Err(operation.failure(Cause::WrongEvent, message))
    }

    /// The failure of an event that `rank` did not expect at all.
    pub(super) fn stray(&self, rank: usize) -> Failure {
        let ranks = if self.side == Side::Local { [rank, self.peer] } else { [self.peer, rank] };
        let message = format!("{} came when it was not due", self.describe());
        Failure { ranks: Some(ranks), ..Failure::new(Cause::WrongEvent, message) }
    }
}

fn describe(side: Side, id: u64, len: usize) -> String {
    let side = match side {
        Side::Local => "local id",
        Side::Remote => "remote id",
        Side::Message => "message",
        Side::Received => "received message",
    };
    format!("the {side} {id} of {len} bytes")
}

pub(super) struct Link {
    pub(super) endpoint: Endpoint,
    /// Whether it sleeps on the endpoint's descriptor whenever there is no event.
    pub(super) sleeps: bool,
    rank: usize,
    patience: Duration,
    /// Events that came while it waited for something else.
    early: VecDeque<Arrival>,
}

impl Link {
    pub(super) fn new(endpoint: Endpoint, patience: Duration) -> Self {
        Self { rank: endpoint.rank(), endpoint, sleeps: false, patience, early: VecDeque::new() }
    }

    /// Runs this rank's side of some traffic, and tells its peers if that fails.
    pub(super) fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        work(self).inspect_err(|_| {
            for peer in 0..self.endpoint.size() {
                if self.endpoint.peer_state(peer) == Ok(PeerState::Active) {
                    // A peer that does not hear of it runs out of patience instead.
                    let _ = self.endpoint.notify(peer, Notify::remote(GIVE_UP));
                }
            }
        })
    }

    /// Repeats a post until it is accepted.
    pub(super) fn post(
        &mut self,
        operation: Operation,
        mut post: impl FnMut(&mut Endpoint) -> photon::Result<()>,
    ) -> Result<()> {
        self.persist(operation, "had no room to post", |link| match post(&mut link.endpoint) {
            Ok(()) => Ok(Some(())),
            Err(error) if error.is_busy() => {
                while let Some(arrival) = link.probe(operation)? {
                    link.early.push_back(arrival);
                }
                Ok(None)
            }
            Err(error) => Err(link.error(operation, &error)),
        })
    }

    /// Gives the other end of `operation` the remote id `id`.
    pub(super) fn tell(&mut self, operation: Operation, id: u64) -> Result<()> {
        let peer = operation.other(self.rank);
        self.post(operation, |endpoint| endpoint.notify(peer, Notify::remote(id)))
    }

    /// Waits until all earlier operations are visible at the target of `operation`.
    pub(super) fn flush(&mut self, operation: Operation, id: u64) -> Result<()> {
        let flush = Operation { name: "flush", len: 0, ..operation };
        self.post(flush, |endpoint| endpoint.flush_with_completion(flush.target, id))?;
        self.expect(flush, Side::Local, id).map(drop)
    }

    /// Runs an atomic, and returns the word as it was.
    pub(super) fn atomic(
        &mut self,
        operation: Operation,
        word: RemoteAddress,
        op: AtomicOp,
        id: u64,
    ) -> Result<u64> {
        self.post(operation, |endpoint| {
            endpoint.atomic_with_completion(operation.target, word, op, Notify::local(id))
        })?;
        Ok(self.expect(operation, Side::Local, id)?.value)
    }

    /// Waits for the next event of any kind. If none comes, `awaited` is what has failed.
    pub(super) fn next(&mut self, awaited: Operation) -> Result<Arrival> {
        self.next_that(awaited, |_| true)
    }

    /// Waits for the next local event, or for the next of the other kinds from the operation's
    /// other end. It must be the one that ends `operation`.
    pub(super) fn expect(&mut self, operation: Operation, side: Side, id: u64) -> Result<Arrival> {
        let peer = operation.other(self.rank);
        let arrival = self.next_that(operation, |arrival| {
            arrival.peer == peer && (arrival.side == Side::Local) == (side == Side::Local)
        })?;
        arrival.expect(operation, side, id).map(|()| arrival)
    }

    /// Fails if any event is left.
    pub(super) fn expect_nothing(&mut self) -> Result<()> {
        let rank = self.rank;
        let idle = Operation { initiator: rank, target: rank, name: "the last probe", len: 0 };
        for _ in 0..SPINS {
            if let Some(arrival) = self.early.pop_front() {
                return Err(arrival.stray(rank));
            }
            let found = self.probe(idle)?;
            self.early.extend(found);
        }
        Ok(())
    }

    fn next_that(
        &mut self,
        awaited: Operation,
        wanted: impl Fn(&Arrival) -> bool,
    ) -> Result<Arrival> {
        if let Some(found) = self.early.iter().position(&wanted).and_then(|i| self.early.remove(i))
        {
            return Ok(found);
        }
        self.persist(awaited, "got no event", |link| {
            while let Some(arrival) = link.probe(awaited)? {
                if wanted(&arrival) {
                    return Ok(Some(arrival));
                }
                link.early.push_back(arrival);
            }
            Ok(None)
        })
    }

    /// Repeats `attempt` until it gives something, polling or sleeping.
    fn persist<T>(
        &mut self,
        operation: Operation,
        lack: &str,
        mut attempt: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut deadline = None;
        loop {
            for _ in 0..if self.sleeps { 1 } else { SPINS } {
                if let Some(found) = attempt(self)? {
                    return Ok(found);
                }
            }
            let deadline = *deadline.get_or_insert_with(|| Deadline::after(self.patience));
            if deadline.has_passed() || !self.pause(deadline) {
                let message = format!("rank {} {lack} in {:?}", self.rank, self.patience);
                return Err(operation.failure(Cause::Silence, message));
            }
        }
    }

    /// False if it slept until the deadline: an event that woke nobody counts as lost.
    fn pause(&mut self, deadline: Deadline) -> bool {
        if !self.sleeps {
            std::thread::yield_now();
        } else if self.endpoint.arm(Filter::ANY) {
            return std::iter::from_fn(|| deadline.next_sleep()).any(|sleep| {
                let sleep = Timespec::try_from(sleep).ok();
                poll(&mut [PollFd::new(&self.endpoint, PollFlags::IN)], sleep.as_ref()) != Ok(0)
            });
        }
        true
    }

    fn probe(&mut self, awaited: Operation) -> Result<Option<Arrival>> {
        let plain =
            |side, peer, id, len| Arrival { side, peer, id, len, value: 0, tag: 0, data: vec![] };
        let event = self.endpoint.probe_completion().transpose();
        match event.map(|event| event.and_then(Event::into_result)) {
            Some(Ok(Event::Local { peer, id, len, value, .. })) => {
                Ok(Some(Arrival { value, ..plain(Side::Local, peer, id, len) }))
            }
            Some(Ok(Event::Remote { peer, id: GIVE_UP, .. })) => {
                Err(awaited.failure(Cause::PeerFailed, format_args!("rank {peer} has given up")))
            }
            Some(Ok(Event::Remote { peer, id, len, .. })) => {
                Ok(Some(plain(Side::Remote, peer, id, len)))
            }
            Some(Ok(Event::Message { peer, id, data, tag, .. })) => {
                let arrival = plain(Side::Message, peer, id, data.len());
                Ok(Some(Arrival { data: data.into_vec(), tag, ..arrival }))
            }
            Some(Ok(Event::Received { peer, id, tag, len, receive_id, .. })) => {
                Ok(Some(Arrival { value: receive_id, tag, ..plain(Side::Received, peer, id, len) }))
            }
            Some(Ok(Event::Device(news))) => {
                crate::say(format_args!("rank {}'s device: {}", self.rank, news.description));
                self.probe(awaited)
            }
            Some(Err(error)) => Err(self.error(awaited, &error)),
            Some(Ok(_)) | None => Ok(None),
        }
    }

    fn error(&self, operation: Operation, error: &photon::Error) -> Failure {
        let message = format!("rank {} reports: {error}", self.rank);
        match error.peer() {
            Some(peer) if peer != operation.other(self.rank) => {
                Failure { ranks: Some([self.rank, peer]), ..Failure::new(Cause::Error, message) }
            }
            _ => operation.failure(Cause::Error, message),
        }
    }
}
