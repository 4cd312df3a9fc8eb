//! Admits posts, and gathers a payload or credit with the records that follow it.
//!
//! Over TCP each post is a system call and a packet. So a write without an immediate is held
//! until the end of its run of posts, and leaves in one message with the next writes to that peer.

use std::ffi::c_int;

use photon_core::backend::{LocalPlace, PortEvent, Refusal, Report, Token, Write, share};
use photon_core::error;
use photon_sys::spare_descriptor;

use crate::ffi::*;
use crate::operations::{MOST_PARTS, Operation, SPARE_BYTES, Waiter, spare};
use crate::traffic::Traffic;
use crate::transfer::{self, Transfer};

/// The most operations that are open to one peer.
pub const PEER_DEPTH: usize = 128;

/// Where to post one operation, and its context.
#[derive(Clone, Copy)]
pub struct Route {
    pub endpoint: *mut fid_ep,
    pub number: u64,
    pub context: Ptr,
}

/// The writes to one peer that were accepted, and that the provider has yet to be given.
#[derive(Default)]
pub struct Held {
    peer: usize,
    /// With a copy of the source, if that is inline.
    parts: Vec<(Transfer, Option<[u8; SPARE_BYTES]>)>,
    /// Of the one that is reported.
    token: Option<Token>,
}

impl Held {
    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }
}

impl Traffic {
    /// # Safety
    /// That of [`Port::write`](photon_core::backend::Port::write).
    #[inline(always)]
    pub unsafe fn write(&mut self, write: &Write) -> Result<(), Refusal> {
        let Write { peer, from, to, len, immediate, report } = *write;
        let inline = len <= self.choice.capabilities.inline;
        let local = if inline { LocalPlace { key: [0; 2], ..from } } else { from };
        let transfer = Transfer { local, remote: to, len };
        if self.wire.parts > 1 && (!self.held.is_empty() || immediate.is_none()) {
            // SAFETY: as the caller promises.
            if unsafe { self.hold(write, transfer, inline) }? {
                return Ok(());
            }
        }
        let (waiter, flags) = match report {
            Report::SourceFree(token) => (Waiter::Token(token), self.wire.undelivered),
            Report::Never => (Waiter::Nobody, self.wire.undelivered),
            Report::Delivered(token) => (Waiter::Token(token), FI_DELIVERY_COMPLETE),
        };
        let flags = flags | if inline { FI_INJECT } else { 0 };
        // SAFETY: the caller keeps the source for as long as these flags need it.
        self.post(peer, waiter, |route| unsafe {
            transfer::write(route, ([transfer], 1), immediate, flags)
        })
    }

    /// Holds `write`, and posts what is held if it has an immediate. Returns false if it cannot be held.
    ///
    /// # Safety
    /// As for [`write`](Self::write). The provider gathers, and needs no local key.
    #[inline(never)]
    unsafe fn hold(
        &mut self,
        &Write { peer, len, immediate, report, .. }: &Write,
        transfer: Transfer,
        inline: bool,
    ) -> Result<bool, Refusal> {
        let token = match report {
            Report::SourceFree(token) if !inline && immediate.is_none() => Some(token),
            Report::Never if !inline || len <= SPARE_BYTES => None,
            _ => return Ok(false),
        };
        let held = &self.held;
        if held.peer != peer
            || held.parts.len() == self.wire.parts
            || token.and(held.token).is_some()
        {
            self.post_held();
            self.held.is_empty().then_some(()).ok_or(Refusal::Again)?;
        }
        self.check_room(peer)?;
        let copy = inline.then(|| {
            let mut bytes = [0; SPARE_BYTES];
            // SAFETY: the source is readable, and short enough.
            unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(transfer.local.address, len) };
            bytes
        });
        self.held.parts.push((transfer, copy));
        (self.held.peer, self.held.token) = (peer, token.or(self.held.token));
        if immediate.is_some() {
            self.gather(immediate).inspect_err(|_| _ = self.held.parts.pop())?;
        }
        Ok(true)
    }

    /// Posts all that is held as one write.
    fn gather(&mut self, immediate: Option<u64>) -> Result<(), Refusal> {
        let Held { peer, mut parts, token } = std::mem::take(&mut self.held);
        let result = self.admit(peer, token.map_or(Waiter::Nobody, Waiter::Token), |route| {
            let mut transfers = [parts[0].0; MOST_PARTS];
            for (index, (transfer, copy)) in parts.iter().enumerate() {
                transfers[index] = *transfer;
                if let Some(bytes) = copy {
                    transfers[index].local.address = spare(route.context, index);
                    // SAFETY: the context has that room, and the provider does not hold it yet.
                    unsafe {
                        spare(route.context, index).cast::<[u8; SPARE_BYTES]>().write(*bytes)
                    };
                }
            }
            // SAFETY: their posters keep the other sources, and the provider takes so many parts.
            unsafe {
                transfer::write(route, (transfers, parts.len()), immediate, FI_INJECT_COMPLETE)
            }
        });
        parts.truncate(if result.is_ok() { 0 } else { MOST_PARTS });
        self.held = Held { peer, parts, token: token.filter(|_| result.is_err()) };
        result
    }

    /// Gives the provider the held writes, if there are any.
    #[inline(always)]
    pub fn post_held(&mut self) {
        if !self.held.is_empty() {
            self.post_alone();
        }
    }

    #[inline(never)]
    fn post_alone(&mut self) {
        let peer = self.held.peer;
        let error = match self.gather(None) {
            Ok(()) => return,
            Err(Refusal::Again) if !self.peers.entry(peer).endpoint.is_null() => return,
            Err(Refusal::Again) => self.loss(peer, "the connection was closed"),
            // Later writes must not land without them.
            Err(Refusal::Failed(error)) => {
                self.lose(peer, &error.to_string());
                error
            }
        };
        let token = std::mem::take(&mut self.held).token;
        self.news.extend(token.map(|token| PortEvent::Done(token, Err(error))));
    }

    /// Runs `post`, which hands one operation to the provider and returns its result, behind any
    /// held write.
    #[inline(always)]
    pub fn post(
        &mut self,
        peer: usize,
        waiter: Waiter,
        post: impl FnOnce(Route) -> isize,
    ) -> Result<(), Refusal> {
        self.post_held();
        if self.held.is_empty() { self.admit(peer, waiter, post) } else { Err(Refusal::Again) }
    }

    #[inline(always)]
    fn check_room(&mut self, peer: usize) -> Result<(), Refusal> {
        let Some(entry) = self.peers.get(peer) else { return Err(unconnected(peer)) };
        // A lost peer is refused in this way too: the core is about to hear why.
        let full = entry.endpoint.is_null()
            || entry.open >= PEER_DEPTH
            || !share::admits(self.wire.depth, self.operations.open(), entry.open);
        if full { Err(Refusal::Again) } else { Ok(()) }
    }

    #[inline(always)]
    fn admit(
        &mut self,
        peer: usize,
        waiter: Waiter,
        post: impl FnOnce(Route) -> isize,
    ) -> Result<(), Refusal> {
        self.check_room(peer)?;
        let entry = self.peers.entry(peer);
        let context = self.operations.begin(Operation { peer, waiter });
        let code = post(Route { endpoint: entry.endpoint, number: entry.number, context });
        if code == 0 {
            entry.open += 1;
            entry.reached = true;
            if self.is_waiting() {
                self.peers.stop_waiting(peer);
            }
            return Ok(());
        }
        let idle = entry.open == 0;
        // SAFETY: the provider did not take the context.
        unsafe { self.operations.end(context) };
        Err(self.refusal(peer, -code as c_int, idle))
    }

    #[cold]
    fn refusal(&mut self, peer: usize, code: c_int, idle: bool) -> Refusal {
        match code {
            // With nothing open to the peer, what is lacking is the connection.
            FI_EAGAIN if idle => self.peers.start_waiting(peer),
            FI_EAGAIN | libc::EINTR => {}
            // Providers do not agree on how they report that a connection lacks a descriptor.
            _ if !self.peers.entry(peer).reached
                && ([libc::EMFILE, libc::ENFILE].contains(&code)
                    || spare_descriptor().is_err()) =>
            {
                let what = format!("connect to rank {peer}");
                self.decline(peer, self.choice.library.failure(&what, libc::EMFILE));
            }
            libc::EINVAL | libc::ENOMEM | libc::ENOSYS | libc::EMSGSIZE | libc::EOPNOTSUPP => {
                let what = format!("post to rank {peer}");
                return Refusal::Failed(self.choice.library.failure(&what, code).with_peer(peer));
            }
            _ => self.lose(peer, &self.choice.library.explain(code)),
        }
        Refusal::Again
    }
}

#[cold]
fn unconnected(peer: usize) -> Refusal {
    let error = error!(InvalidArgument, "no connection to rank {peer} was begun");
    Refusal::Failed(error.with_peer(peer))
}
