//! Admits posts, and pairs a payload with the record that follows it.
//!
//! Over TCP each post is a system call and a packet. So a long write without an immediate is held
//! until the end of its run of posts, and leaves in one message with the next write to that peer.

use std::ffi::c_int;

use photon_core::backend::{LocalPlace, PortEvent, Refusal, Report, Token, Write};
use photon_core::error;

use crate::ffi::*;
use crate::operations::{Operation, SPARE_BYTES, Waiter, spare};
use crate::traffic::Traffic;
use crate::transfer::{self, Transfer};

/// The most operations that are open to one peer, so that a stalled one leaves room for others.
pub const PEER_DEPTH: usize = 128;

/// Where to post one operation, and its context.
#[derive(Clone, Copy)]
pub struct Route {
    pub endpoint: *mut fid_ep,
    pub number: u64,
    pub context: Ptr,
}

/// A write that was accepted, and that the provider has yet to be given.
#[derive(Clone, Copy)]
pub struct Held {
    peer: usize,
    transfer: Transfer,
    token: Token,
}

impl Traffic {
    /// # Safety
    /// That of [`Port::write`](photon_core::backend::Port::write).
    #[inline]
    pub unsafe fn write(&mut self, write: &Write) -> Result<(), Refusal> {
        let Write { peer, from, to, len, immediate, report } = *write;
        let inline = len <= self.choice.capabilities.inline;
        let local = if inline { LocalPlace { key: [0; 2], ..from } } else { from };
        let mut transfer = Transfer { local, remote: to, len };
        let pairs = report == Report::Never && (!inline || len <= SPARE_BYTES);
        if let Some(held) = self.held.filter(|held| pairs && held.peer == peer) {
            // SAFETY: the caller keeps the sources, except an inline one, which fits the spare
            // room. Writes are held only for a provider that takes two parts and needs no key.
            self.admit(peer, Waiter::Token(held.token), |route| unsafe {
                if inline {
                    transfer.local.address = spare(route.context);
                    transfer.local.address.copy_from_nonoverlapping(from.address, len);
                }
                transfer::write(route, [&held.transfer, &transfer], immediate, FI_INJECT_COMPLETE)
            })?;
            self.held = None;
            return Ok(());
        }
        let (waiter, flags) = match report {
            Report::SourceFree(token) if self.wire.pairs && !inline && immediate.is_none() => {
                self.post_held();
                if self.held.is_some() {
                    return Err(Refusal::Again);
                }
                self.check_room(peer)?;
                self.held = Some(Held { peer, transfer, token });
                return Ok(());
            }
            Report::SourceFree(token) => (Waiter::Token(token), self.wire.undelivered),
            Report::Never => (Waiter::Nobody, self.wire.undelivered),
            Report::Delivered(token) => (Waiter::Token(token), FI_DELIVERY_COMPLETE),
        };
        let flags = flags | if inline { FI_INJECT } else { 0 };
        // SAFETY: the caller keeps the source for as long as these flags need it.
        self.post(peer, waiter, |route| unsafe {
            transfer::write(route, [&transfer], immediate, flags)
        })
    }

    /// Gives the provider the held write, if there is one.
    #[inline]
    pub fn post_held(&mut self) {
        let Some(Held { peer, transfer, token }) = self.held else { return };
        // SAFETY: the write's poster keeps the source until it is reported.
        let post = |route| unsafe { transfer::write(route, [&transfer], None, FI_INJECT_COMPLETE) };
        let failure = match self.admit(peer, Waiter::Token(token), post) {
            Ok(()) => None,
            Err(Refusal::Again) if !self.peers.entry(peer).endpoint.is_null() => return,
            Err(Refusal::Again) => Some(self.loss(peer, "the connection was closed")),
            // Later writes must not land without it.
            Err(Refusal::Failed(error)) => {
                self.lose(peer, &error.to_string());
                Some(error)
            }
        };
        self.held = None;
        self.news.extend(failure.map(|error| PortEvent::Done(token, Err(error))));
    }

    /// Runs `post`, which hands one operation to the provider and returns its result, behind any
    /// held write.
    #[inline]
    pub fn post(
        &mut self,
        peer: usize,
        waiter: Waiter,
        post: impl FnOnce(Route) -> isize,
    ) -> Result<(), Refusal> {
        self.post_held();
        if self.held.is_some() { Err(Refusal::Again) } else { self.admit(peer, waiter, post) }
    }

    #[inline]
    fn check_room(&mut self, peer: usize) -> Result<(), Refusal> {
        let Some(entry) = self.peers.get(peer) else { return Err(unconnected(peer)) };
        // A lost peer is refused in this way too: the core is about to hear why.
        let full = entry.endpoint.is_null()
            || entry.open >= PEER_DEPTH.min(self.wire.depth.div_ceil(4))
            || self.operations.open() >= self.wire.depth;
        if full { Err(Refusal::Again) } else { Ok(()) }
    }

    #[inline]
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
            self.peers.stop_waiting(peer);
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
