//! One connection per peer, for the TCP provider.
//!
//! The provider could hide the connections itself, but then it would accept strangers, keep quiet
//! about a peer's death, and hold on to buffers for a peer that is cut off.
//!
//! A pair shares one connection, so that TCP's acknowledgements ride on replies. When both ranks
//! dial at once, the lower rank's call stands: the higher rank hangs up and accepts, and the lower
//! leaves the other call unanswered until its own is through.

use std::collections::HashMap;
use std::ffi::c_int;
use std::mem::zeroed;
use std::os::fd::OwnedFd;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use photon_sys::backend::{caller, wireup_message};
use photon_sys::{occupy_standard_descriptors, spare_descriptor};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::ffi::*;
use crate::library::Info;
use crate::object::{Object, Queue, call, status};

/// Once in so many rounds of serving, a port looks whether descriptors have run out.
const ROUNDS_PER_CHECK: u32 = 64;

/// Why a rank of the job rejects a call that it would like to take. It is the rejection's one byte.
#[derive(Clone, Copy)]
pub enum Excuse {
    /// It has no descriptor left.
    Full = 1,
    /// The call's socket is one of descriptors 0 to 2, which its program has closed.
    CallAgain = 2,
}

/// What happened to the connection to a rank.
pub enum Change {
    Up(usize, *mut fid_ep),
    /// With the error number, unless the peer closed it.
    Down(usize, Option<c_int>),
    /// It was not made, and may be dialled again.
    Refused(usize, Excuse),
}

/// An event about a connection, with room for the most data that a caller can attach.
#[repr(C)]
struct Event {
    entry: fi_eq_cm_entry,
    data: [u8; 256],
}

// SAFETY: its pointers are used only by the call that has read it.
unsafe impl Send for Event {}

#[derive(Default)]
struct Connection {
    /// `None` once it has been cut.
    endpoint: Option<Object<fid_ep>>,
    /// Whether this side dialled and has no answer yet.
    dialling: bool,
    /// The peer's own call, which crossed ours.
    crossed: Option<Info>,
}

/// A port's listener and connections. The fields are in closing order.
pub struct Connections {
    by_rank: HashMap<usize, Connection>,
    /// The accepting end of this rank's connection to itself.
    looped: Option<Object<fid_ep>>,
    listener: Object<fid_pep>,
    /// Its descriptor also covers the data on every connection.
    pub events: Object<fid_eq>,
    queue: Arc<Queue>,
    info: Info,
    /// The rank behind each endpoint's address.
    ranks: HashMap<usize, usize>,
    job: u64,
    rank: usize,
    size: usize,
    /// Whether the descriptor may still be readable because of events that have been read.
    signalled: bool,
    /// The last one read. It is not on the stack, of which the provider's poll takes 12 KiB.
    event: Box<Event>,
    /// Closed when descriptors run out, so that a caller can be accepted and refused. The listener
    /// would otherwise stay readable, and nobody could sleep.
    spare: Option<OwnedFd>,
    rounds: u32,
}

impl Connections {
    pub fn listen(
        queue: &Arc<Queue>,
        mut info: Info,
        job: u64,
        rank: usize,
        size: usize,
    ) -> Result<Self, c_int> {
        let fabric = &queue.domain.fabric;
        // SAFETY: zero is the default of every attribute, and both calls store a new object.
        let (events, listener) = unsafe {
            let mut wanted = fi_eq_attr { wait_obj: FI_WAIT_FD, ..zeroed() };
            (
                Object::open(|out| call!(fabric, ops.eq_open(&mut wanted, out, null_mut())))?,
                Object::open(|out| call!(fabric, ops.passive_ep(info.raw(), out, null_mut())))?,
            )
        };
        info.set_port(0);
        let connections = Self {
            by_rank: HashMap::new(),
            looped: None,
            listener,
            events,
            queue: queue.clone(),
            info,
            ranks: HashMap::new(),
            job,
            rank,
            size,
            signalled: false,
            // SAFETY: an all-zero event is valid.
            event: Box::new(unsafe { zeroed() }),
            spare: spare_descriptor().ok(),
            rounds: 0,
        };
        connections.listener.bind(&connections.events, 0)?;
        // SAFETY: the listener is open and has its event queue.
        status(unsafe { call!(connections.listener, cm.listen()) })?;
        Ok(connections)
    }

    pub fn name(&self) -> Result<Vec<u8>, c_int> {
        self.listener.name()
    }

    fn endpoint(&self, info: &Info) -> Result<Object<fid_ep>, c_int> {
        let endpoint = self.queue.domain.endpoint(info, &self.queue)?;
        endpoint.bind(&self.events, 0)?;
        endpoint.enable()?;
        Ok(endpoint)
    }

    /// Starts connecting to `peer` at the padded `name`, unless it has called first.
    pub fn dial(&mut self, peer: usize, name: &[u8]) -> Result<(), c_int> {
        if self.by_rank.contains_key(&peer) {
            return Ok(());
        }
        let endpoint = self.endpoint(&self.info)?;
        let message = wireup_message(self.job, self.rank);
        let (message, len) = (message.as_ptr(), message.len());
        // SAFETY: `name` is longer than any address, and the message has the stated length.
        status(unsafe { call!(endpoint, cm.connect(name.as_ptr(), message, len)) })?;
        self.keep(peer, endpoint, true);
        Ok(())
    }

    fn keep(&mut self, peer: usize, endpoint: Object<fid_ep>, dialling: bool) {
        self.ranks.insert(endpoint.raw().addr(), peer);
        self.by_rank.insert(peer, Connection { endpoint: Some(endpoint), dialling, crossed: None });
    }

    /// Closes the connection to `peer`, and refuses any other from it.
    pub fn cut(&mut self, peer: usize) {
        let connection = std::mem::take(self.by_rank.entry(peer).or_default());
        if let Some(endpoint) = connection.endpoint {
            self.ranks.remove(&endpoint.raw().addr());
        }
        self.refuse(connection.crossed);
        if peer == self.rank {
            self.looped = None;
        }
    }

    fn refuse(&self, request: Option<Info>) {
        request.into_iter().for_each(|request| self.reject(request, &[]));
    }

    fn reject(&self, request: Info, data: &[u8]) {
        // SAFETY: the request came to this listener, and has not been accepted.
        unsafe { call!(self.listener, cm.reject(request.top().handle, data.as_ptr(), data.len())) };
    }

    /// Answers calls, and appends what became of connections. It also moves data, as reading the
    /// completion queue does.
    pub fn serve(&mut self, changes: &mut Vec<Change>) {
        self.rounds = self.rounds.wrapping_add(1);
        if self.rounds.is_multiple_of(ROUNDS_PER_CHECK) && spare_descriptor().is_err() {
            self.spare = None;
        }
        // Bounded, however fast strangers call.
        for _ in 0..64 {
            if !self.next(None, changes) {
                break;
            }
        }
    }

    /// Handles one event, waiting `milliseconds` for it, and says whether there was one.
    fn next(&mut self, milliseconds: Option<c_int>, changes: &mut Vec<Change>) -> bool {
        let (mut kind, place, room) = (0, (&raw mut *self.event).cast(), size_of::<Event>());
        // SAFETY: `place` has `room` bytes.
        let len = unsafe {
            match milliseconds {
                None => call!(self.events, ops.read(&mut kind, place, room, 0)),
                Some(time) => call!(self.events, ops.sread(&mut kind, place, room, time, 0)),
            }
        };
        len != -FI_EAGAIN as isize && self.handle(kind, len, changes)
    }

    /// Out of line, so that its frame is not on the stack while the provider polls.
    #[inline(never)]
    fn handle(&mut self, kind: u32, len: isize, changes: &mut Vec<Change>) -> bool {
        // SAFETY: an all-zero entry is valid.
        let mut failure: fi_eq_err_entry = unsafe { zeroed() };
        let event = &*self.event;
        let endpoint = event.entry.fid;
        if len == -FI_EAVAIL as isize
            // SAFETY: the entry asks for no copy of the provider's details.
            && unsafe { call!(self.events, ops.readerr(&mut failure, 0)) } > 0
        {
            if let Some(&peer) = self.ranks.get(&failure.fid.addr()) {
                self.take_failure(peer, &failure, changes);
            }
        } else if len < size_of::<fi_eq_cm_entry>() as isize {
            return false;
        } else if kind == FI_CONNREQ {
            let message = event.data.get(..len as usize - size_of::<fi_eq_cm_entry>());
            if let Some(request) =
                // SAFETY: the reader of the event owns its description.
                unsafe { Info::adopt(self.queue.domain.library, event.entry.info) }
            {
                match message.and_then(|message| caller(message, self.job, self.size)) {
                    None => self.refuse(Some(request)),
                    Some(_) if has_standard_descriptor(&request) => {
                        self.reject(request, &[Excuse::CallAgain as u8]);
                        occupy_standard_descriptors();
                    }
                    Some(peer) if self.has_spare() => self.answer(peer, request, changes),
                    Some(_) => self.reject(request, &[Excuse::Full as u8]),
                }
            }
        } else if let Some(&peer) = self.ranks.get(&endpoint.addr()) {
            if kind == FI_CONNECTED {
                let connection = self.by_rank.entry(peer).or_default();
                connection.dialling = false;
                let crossed = connection.crossed.take();
                self.refuse(crossed);
                changes.push(Change::Up(peer, endpoint.cast()));
            } else {
                changes.push(Change::Down(peer, None));
            }
        }
        self.signalled = true;
        true
    }

    fn take_failure(&mut self, peer: usize, failure: &fi_eq_err_entry, changes: &mut Vec<Change>) {
        let is_rejection = failure.err.abs() == libc::ECONNREFUSED && failure.err_data_size == 1;
        // SAFETY: the provider keeps a rejection's data until the next read.
        let data = is_rejection.then(|| unsafe { failure.err_data.cast::<u8>().read() });
        let known = [Excuse::Full, Excuse::CallAgain];
        let Some(excuse) = known.into_iter().find(|&excuse| data == Some(excuse as u8)) else {
            return changes.push(Change::Down(peer, Some(failure.err.abs())));
        };
        self.ranks.remove(&failure.fid.addr());
        match self.by_rank.remove(&peer).and_then(|own| own.crossed) {
            Some(theirs) => self.answer(peer, theirs, changes),
            None => changes.push(Change::Refused(peer, excuse)),
        }
    }

    fn answer(&mut self, peer: usize, request: Info, changes: &mut Vec<Change>) {
        match self.by_rank.get_mut(&peer) {
            None => {}
            Some(own) if own.dialling && peer > self.rank => {
                let earlier = own.crossed.replace(request);
                return self.refuse(earlier);
            }
            Some(own) if own.dialling && peer < self.rank => self.cut(peer),
            Some(own) if own.dialling && self.looped.is_none() => {}
            Some(_) => return self.refuse(Some(request)),
        }
        let accepted = self.endpoint(&request).and_then(|endpoint| {
            // SAFETY: the endpoint was made from the request.
            status(unsafe { call!(endpoint, cm.accept(null(), 0)) }).map(|()| endpoint)
        });
        match accepted {
            Ok(endpoint) if peer == self.rank => self.looped = Some(endpoint),
            Ok(endpoint) => self.keep(peer, endpoint, false),
            Err(code) => changes.push(Change::Down(peer, Some(code))),
        }
    }

    /// Serves the connections, and says whether the descriptor may be slept on.
    pub fn arm(&mut self, changes: &mut Vec<Change>) -> bool {
        self.serve(changes);
        self.has_spare();
        if !self.queue.domain.may_sleep(&self.events) {
            return false;
        }
        // In 1.17 only a read that really waits clears the wake-up of an earlier event.
        if self.signalled && self.is_readable() {
            self.next(Some(1), changes);
            return false;
        }
        self.signalled = false;
        true
    }

    /// Takes the spare descriptor back if it can.
    fn has_spare(&mut self) -> bool {
        self.spare = self.spare.take().or_else(|| spare_descriptor().ok());
        self.spare.is_some()
    }

    fn is_readable(&self) -> bool {
        self.events.descriptor().is_some_and(|descriptor| {
            let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
            poll(&mut watched, Some(&Timespec::default())) != Ok(0)
        })
    }
}

/// Whether the provider has accepted a caller's socket as one of descriptors 0 to 2.
fn has_standard_descriptor(request: &Info) -> bool {
    let &fi_info { dest_addr, dest_addrlen, .. } = request.top();
    (0..=libc::STDERR_FILENO).any(|number| {
        let mut address = [0u8; size_of::<libc::sockaddr_storage>()];
        let mut len = address.len() as libc::socklen_t;
        // SAFETY: the call only reads, and takes any number. The request owns the caller's address.
        unsafe {
            libc::getpeername(number, address.as_mut_ptr().cast(), &mut len) == 0
                && !dest_addr.is_null()
                && address.get(..len as usize)
                    == Some(std::slice::from_raw_parts(dest_addr.cast(), dest_addrlen))
        }
    })
}

impl Drop for Connections {
    fn drop(&mut self) {
        if !self.listener.is_inherited() {
            let peers: Vec<_> = self.by_rank.keys().copied().collect();
            peers.into_iter().for_each(|peer| self.cut(peer));
        }
    }
}
