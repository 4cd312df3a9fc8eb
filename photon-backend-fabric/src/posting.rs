//! Admits posts, and pairs a payload or credit with the records that follow it.
//!
//! Over TCP each post is a system call and a packet. So a write without an immediate is held
//! until the end of its run of posts, and leaves in one message with the next write to that peer.

use std::ffi::c_int;

use photon_core::backend::{LocalPlace, PortEvent, Refusal, Report, Token, Write, share};
use photon_core::error;

use crate::ffi::*;
use crate::operations::{Operation, SPARE_BYTES, Waiter, spare};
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

/// A write that was accepted, and that the provider has yet to be given.
#[derive(Clone, Copy)]
pub struct Held {
    peer: usize,
    transfer: Transfer,
    token: Option<Token>,
    /// Whether the source is inline, and was copied to [`Traffic::held_bytes`].
    inline: bool,
}

impl Held {
    fn waiter(&self) -> Waiter {
        self.token.map_or(Waiter::Nobody, Waiter::Token)
    }
}

/// `transfer`, from a copy of its source in the room of `route`'s context for `part`.
///
/// # Safety
/// The source at `from` is readable, and at most [`SPARE_BYTES`] long.
unsafe fn copied(mut transfer: Transfer, from: *const u8, route: Route, part: usize) -> Transfer {
    transfer.local.address = spare(route.context, part);
    // SAFETY: as the caller promises.
    unsafe { transfer.local.address.copy_from_nonoverlapping(from, transfer.len) };
    transfer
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
        if self.wire.pairs && (self.held.is_some() || immediate.is_none()) {
            // SAFETY: as the caller promises.
            if unsafe { self.pair_or_hold(write, transfer, inline) }? {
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
            transfer::write(route, [&transfer], immediate, flags)
        })
    }

    /// Posts `write` together with the held one, or holds it. Returns false if it does neither.
    ///
    /// # Safety
    /// As for [`write`](Self::write). The provider takes two parts, and needs no local key.
    #[inline(never)]
    unsafe fn pair_or_hold(
        &mut self,
        &Write { peer, len, immediate, report, .. }: &Write,
        transfer: Transfer,
        inline: bool,
    ) -> Result<bool, Refusal> {
        let (source, short) = (transfer.local.address, inline && len <= SPARE_BYTES);
        let follows = report == Report::Never && (short || !inline);
        if let Some(held) = self.held.filter(|held| follows && held.peer == peer) {
            let bytes = self.held_bytes;
            // SAFETY: the caller keeps the sources, except the inline ones, which are copied.
            self.admit(peer, held.waiter(), |route| unsafe {
                let first = match held.inline {
                    false => held.transfer,
                    true => copied(held.transfer, bytes.as_ptr(), route, 0),
                };
                let second = if short { copied(transfer, source, route, 1) } else { transfer };
                transfer::write(route, [&first, &second], immediate, FI_INJECT_COMPLETE)
            })?;
            self.held = None;
            return Ok(true);
        }
        let token = match report {
            _ if immediate.is_some() => return Ok(false),
            Report::SourceFree(token) if !inline => Some(token),
            Report::Never if short || !inline => None,
            _ => return Ok(false),
        };
        self.post_held();
        if self.held.is_some() {
            return Err(Refusal::Again);
        }
        self.check_room(peer)?;
        if inline {
            // SAFETY: the source is readable, and short enough.
            unsafe { self.held_bytes.as_mut_ptr().copy_from_nonoverlapping(source, len) };
        }
        self.held = Some(Held { peer, transfer, token, inline });
        Ok(true)
    }

    /// Gives the provider the held write, if there is one.
    #[inline(always)]
    pub fn post_held(&mut self) {
        if let Some(held) = &self.held {
            self.post_alone(*held);
        }
    }

    #[inline(never)]
    fn post_alone(&mut self, held: Held) {
        let (Held { peer, mut transfer, token, inline }, mut bytes) = (held, self.held_bytes);
        let mut flags = FI_INJECT_COMPLETE;
        if inline {
            (transfer.local.address, flags) = (bytes.as_mut_ptr(), flags | FI_INJECT);
        }
        // SAFETY: the write's poster keeps the source until it is reported, unless it is injected.
        let post = |route| unsafe { transfer::write(route, [&transfer], None, flags) };
        let failure = match self.admit(peer, held.waiter(), post) {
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
        self.news.extend(token.zip(failure).map(|(token, e)| PortEvent::Done(token, Err(e))));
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
        if self.held.is_some() { Err(Refusal::Again) } else { self.admit(peer, waiter, post) }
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
