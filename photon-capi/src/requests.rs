//! Request handles, and the offers that peers have made.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::c_int;

use api::internal::c::error;
use api::{Error, Event, Result};
use bytemuck::{Pod, Zeroable};

use crate::abi::Status;
use crate::ids::CALLERS;

/// The kinds of [`Note`]. The first three wait at their target until a call takes them.
pub const TO_READ: u8 = 1;
pub const TO_WRITE: u8 = 2;
pub const ANNOUNCEMENT: u8 = 3;
pub const FIN: u8 = 4;
/// The local id of a request's operation.
pub const DONE: u8 = 5;

/// What the rendezvous calls tell a peer, or their own rank. It travels as a byte-string id.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Note {
    /// First, and never [`CALLERS`].
    pub kind: u8,
    pub unused: [u8; 3],
    pub tag: c_int,
    /// A handle on the rank that made the offer, or posted the operation.
    pub request: u64,
    pub address: u64,
    pub size: u64,
    pub key: [u64; 2],
}

impl Note {
    pub fn new(kind: u8, request: u64) -> Self {
        Self { kind, request, ..Self::default() }
    }

    pub fn parse(id: &[u8]) -> Option<Self> {
        bytemuck::try_pod_read_unaligned(id).ok().filter(|note: &Self| note.kind != CALLERS)
    }

    pub fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

#[derive(Clone, Copy)]
pub enum Role {
    /// An offer of this rank's, which ends with the peer's FIN.
    Offer,
    /// A peer's offer that this rank has taken. It is kept until its FIN has been sent.
    Taken(Note),
    /// Anything that ends with its operations.
    Plain,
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
    error: Option<Error>,
}

impl Request {
    pub fn new(role: Role, peer: usize, tag: c_int, size: u64) -> Self {
        Self { role, peer, tag, size, pending: 0, armed: false, error: None }
    }

    pub fn ends_with_fin(&self) -> bool {
        matches!(self.role, Role::Offer)
    }

    fn is_complete(&self) -> bool {
        self.armed && self.pending == 0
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
    /// By handle. No handle is used twice.
    table: BTreeMap<u64, Request>,
    last_handle: u64,
    /// How many have an operation in the engine, which counts that.
    busy: usize,
    /// Complete and not yet reported: those that end on this rank, and those that end with a FIN.
    unreported: [BTreeSet<u64>; 2],
    /// What peers have offered and announced, oldest first.
    notes: VecDeque<(usize, Note)>,
}

impl Requests {
    /// The handle that the next request gets.
    pub fn next_handle(&self) -> u64 {
        self.last_handle + 1
    }

    /// A handle for something that is not in the table.
    pub fn take_handle(&mut self) -> u64 {
        self.last_handle += 1;
        self.last_handle
    }

    pub fn insert(&mut self, request: Request) -> u64 {
        let handle = self.take_handle();
        self.table.insert(handle, request);
        handle
    }

    pub fn get(&mut self, handle: u64) -> Result<&mut Request> {
        self.table.get_mut(&handle).ok_or_else(|| {
            error!(InvalidArgument, "there is no request {handle}: it was freed, or never existed")
        })
    }

    pub fn remove(&mut self, handle: u64) {
        if let Some(request) = self.table.remove(&handle) {
            self.busy -= usize::from(request.pending > 0);
            self.unreported[usize::from(request.ends_with_fin())].remove(&handle);
        }
    }

    /// Changes a request, if it is still there.
    fn update(&mut self, handle: u64, change: impl FnOnce(&mut Request)) {
        let Some(request) = self.table.get_mut(&handle) else { return };
        self.busy -= usize::from(request.pending > 0);
        change(request);
        self.busy += usize::from(request.pending > 0);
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
            (TO_READ | TO_WRITE | ANNOUNCEMENT, None) => self.notes.push_back((peer, note)),
            (FIN, None) => self.end_offer(note.request, peer, None),
            (TO_READ | TO_WRITE, error) => self.end_offer(note.request, peer, error),
            (DONE, error) => self.update(note.request, |request| {
                request.pending = request.pending.saturating_sub(1);
                request.error = request.error.take().or(error);
            }),
            // A FIN fails only if its peer has gone, and so no longer waits for it.
            _ => {}
        }
    }

    fn end_offer(&mut self, handle: u64, peer: usize, error: Option<Error>) {
        let open = |offer: &Request| offer.ends_with_fin() && offer.peer == peer && !offer.armed;
        if self.table.get(&handle).is_some_and(open) {
            self.update(handle, |offer| (offer.armed, offer.error) = (true, error));
        }
    }

    /// Fails the offers to a peer that has gone.
    pub fn abandon(&mut self, peer: usize, error: &Error) {
        for handle in self.table.keys().copied().collect::<Vec<_>>() {
            self.end_offer(handle, peer, Some(error.clone()));
        }
    }

    /// Reports a request if it is complete, and frees it unless it owes a FIN.
    pub fn report(&mut self, handle: u64) -> Result<Option<Ended>> {
        let request = self.get(handle)?;
        if !request.is_complete() {
            return Ok(None);
        }
        let Request { role, peer, tag, size, .. } = *request;
        let result = request.error.take().map_or(Ok(()), Err);
        match role {
            Role::Taken(_) => _ = self.unreported[0].remove(&handle),
            _ => self.remove(handle),
        }
        Ok(Some(Ended { handle, peer, status: Status::new(peer, handle, size, tag), result }))
    }

    pub fn report_any(&mut self, ends_with_fin: bool) -> Result<Option<Ended>> {
        let oldest = self.unreported[usize::from(ends_with_fin)].first().copied();
        oldest.map_or(Ok(None), |handle| self.report(handle))
    }

    /// The oldest note that `wanted` picks, with its sender.
    pub fn peek(&self, wanted: impl Fn(usize, &Note) -> bool) -> Option<(usize, Note)> {
        self.notes.iter().copied().find(|(peer, note)| wanted(*peer, note))
    }

    pub fn take(&mut self, wanted: impl Fn(usize, &Note) -> bool) -> Option<(usize, Note)> {
        self.notes.remove(self.notes.iter().position(|(peer, note)| wanted(*peer, note))?)
    }

    /// The requests, with `peer` or with all, that have no operation in the engine.
    pub fn at_rest(&self, peer: Option<usize>) -> usize {
        match peer {
            None => self.table.len() - self.busy,
            Some(peer) => self.table.values().filter(|r| r.peer == peer && r.pending == 0).count(),
        }
    }
}
