//! Request handles.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use api::internal::c::error;
use api::{Error, Event, Result};

use crate::abi::Status;
use crate::notes::{ANNOUNCEMENT, DONE, FIN, Note, Notes, TO_READ, TO_WRITE};
use crate::queue::Tally;

pub enum Role {
    /// An offer of this rank's, which ends with the peer's FIN.
    Offer,
    /// A peer's offer that this rank has taken. It is kept until its FIN has been sent.
    Taken(Box<Note>),
    /// Anything that ends with its operations.
    Plain,
    /// A datagram that has been sent.
    Datagram,
}

pub struct Request {
    pub role: Role,
    pub peer: usize,
    pub tag: c_int,
    pub size: u64,
    /// Its operations that have not ended.
    pending: usize,
    /// Whether only those stand between it and completion.
    armed: bool,
    error: Option<Box<Error>>,
}

impl Request {
    pub fn new(role: Role, peer: usize, tag: c_int, size: u64) -> Self {
        Self { role, peer, tag, size, pending: 0, armed: false, error: None }
    }

    pub fn ends_with_fin(&self) -> bool {
        matches!(self.role, Role::Offer)
    }

    /// As `photon_test` gives it.
    pub fn kind(&self) -> c_int {
        if matches!(self.role, Role::Datagram) { 2 } else { self.ends_with_fin().into() }
    }

    fn is_complete(&self) -> bool {
        self.armed && self.pending == 0
    }

    fn fail(&mut self, error: Option<Error>) {
        self.error = self.error.take().or(error.map(Box::new));
    }
}

/// Handles that no other endpoint of the process has or had, in any job. It is never empty.
struct Handles(Range<u64>);

impl Default for Handles {
    fn default() -> Self {
        const BLOCK: u64 = 1 << 16;
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let first = NEXT.fetch_add(BLOCK, Relaxed);
        Self(first..first + BLOCK)
    }
}

/// A request that is complete.
pub struct Ended {
    pub handle: u64,
    pub peer: usize,
    pub status: Status,
    pub result: Result<()>,
}

#[derive(Default)]
pub struct Requests {
    table: BTreeMap<u64, Request>,
    handles: Handles,
    /// Those that have no operation in the engine, which counts the others.
    pub at_rest: Tally,
    /// Complete and not yet reported: those that end on this rank, and those that end with a FIN.
    unreported: [BTreeSet<u64>; 2],
    pub notes: Notes,
}

impl Requests {
    /// The handle that the next request gets.
    pub fn next_handle(&self) -> u64 {
        self.handles.0.start
    }

    /// A handle for something that is not in the table.
    pub fn take_handle(&mut self) -> u64 {
        let handle = self.next_handle();
        self.handles.0.start += 1;
        if self.handles.0.is_empty() {
            self.handles = Handles::default();
        }
        handle
    }

    pub fn insert(&mut self, request: Request) -> u64 {
        let handle = self.take_handle();
        self.at_rest.add(Some(request.peer), 1);
        self.table.insert(handle, request);
        handle
    }

    /// Inserts one that has nothing to wait for.
    pub fn insert_complete(&mut self, request: Request) -> u64 {
        let handle = self.insert(request);
        self.update(handle, |request| request.armed = true);
        handle
    }

    pub fn get(&mut self, handle: u64) -> Result<&mut Request> {
        self.table.get_mut(&handle).ok_or_else(|| {
            error!(
                InvalidArgument,
                "there is no request {handle}: it was freed, is another job's, or never existed"
            )
        })
    }

    pub fn remove(&mut self, handle: u64) {
        if let Some(request) = self.table.remove(&handle) {
            self.at_rest.add(Some(request.peer), -isize::from(request.pending == 0));
            self.unreported[usize::from(request.ends_with_fin())].remove(&handle);
        }
    }

    /// Changes a request, if it is still there.
    fn update(&mut self, handle: u64, change: impl FnOnce(&mut Request)) {
        let Some(request) = self.table.get_mut(&handle) else { return };
        let rested = isize::from(request.pending == 0);
        change(request);
        self.at_rest.add(Some(request.peer), isize::from(request.pending == 0) - rested);
        let unreported = &mut self.unreported[usize::from(request.ends_with_fin())];
        if request.is_complete() {
            unreported.insert(handle);
        } else {
            unreported.remove(&handle);
        }
    }

    /// Counts an operation that was posted with a [`DONE`] note.
    pub fn add_operation(&mut self, handle: u64) {
        self.update(handle, |request| {
            (request.pending, request.armed) = (request.pending + 1, true)
        });
    }

    /// A taken offer's FIN has been posted. Unless `free`, or the caller has been told that it is
    /// complete, a test frees it.
    pub fn fin_sent(&mut self, handle: u64, free: bool) {
        let complete = self.table.get(&handle).is_some_and(Request::is_complete);
        if free || (complete && !self.unreported[0].contains(&handle)) {
            return self.remove(handle);
        }
        self.update(handle, |request| (request.role, request.armed) = (Role::Plain, true));
    }

    /// Takes an event whose id is `note`.
    pub fn receive(&mut self, note: Note, event: Event) {
        let Some(peer) = event.peer() else { return };
        match (note.kind, event.into_result().err()) {
            (TO_READ | TO_WRITE | ANNOUNCEMENT, None) => self.notes.add(peer, note),
            (FIN, None) => self.end_offer(note.request, peer, None),
            (TO_READ | TO_WRITE, error) => self.end_offer(note.request, peer, error),
            (DONE, error) => self.update(note.request, |request| {
                request.pending = request.pending.saturating_sub(1);
                request.fail(error);
            }),
            // A FIN fails only if its peer has gone, and so no longer waits for it.
            _ => {}
        }
    }

    fn end_offer(&mut self, handle: u64, peer: usize, error: Option<Error>) {
        let open = |offer: &Request| offer.ends_with_fin() && offer.peer == peer && !offer.armed;
        if self.table.get(&handle).is_some_and(open) {
            self.update(handle, |offer| (offer.armed, offer.error) = (true, error.map(Box::new)));
        }
    }

    /// Fails the offers to a peer that has gone.
    pub fn abandon(&mut self, peer: usize, error: &Error) {
        let mut next = 0;
        while let Some((&handle, _)) = self.table.range(next..).find(|(_, it)| it.peer == peer) {
            next = handle + 1;
            self.end_offer(handle, peer, Some(error.clone()));
        }
    }

    /// Reports a request if it is complete, and frees it unless it owes a FIN.
    pub fn report(&mut self, handle: u64) -> Result<Option<Ended>> {
        let request = self.get(handle)?;
        if !request.is_complete() {
            return Ok(None);
        }
        let Request { peer, tag, size, .. } = *request;
        let result = request.error.take().map_or(Ok(()), |error| Err(*error));
        match request.role {
            Role::Taken(_) => _ = self.unreported[0].remove(&handle),
            _ => self.remove(handle),
        }
        Ok(Some(Ended { handle, peer, status: Status::new(peer, handle, size, tag), result }))
    }

    pub fn report_any(&mut self, ends_with_fin: bool) -> Result<Option<Ended>> {
        let oldest = self.unreported[usize::from(ends_with_fin)].first().copied();
        oldest.map_or(Ok(None), |handle| self.report(handle))
    }
}
