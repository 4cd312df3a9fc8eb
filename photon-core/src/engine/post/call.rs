//! What a post says, and what it is told.

use std::cell::Cell;

use crate::collective::{Collective, Data, Group};
use crate::engine::completions::Request;
use crate::memory::Span;
use crate::{AtomicOp, Notify, RemoteAddress, Result, error};

/// The most parts in one vectored or strided transfer.
const MAX_PARTS: usize = 1 << 16;

/// Local bytes, and the remote place that they go to or come from.
pub type Part<'a> = (Span<'a>, RemoteAddress);

/// One operation.
#[derive(Clone, Copy)]
pub struct Post<'a> {
    /// Its target. A flush of all peers and a collective ignore it.
    pub peer: usize,
    /// What it does.
    pub what: What<'a>,
    /// How its caller learns of the end.
    pub mode: Mode<'a>,
}

/// The kinds of operation.
#[derive(Clone, Copy)]
pub enum What<'a> {
    /// Writes bytes to a place.
    Put(Span<'a>, RemoteAddress),
    /// Reads them from one.
    Get(Span<'a>, RemoteAddress),
    /// Puts parts, of which there may be none, and then runs an atomic on a word.
    PutParts(&'a [Part<'a>], Option<&'a (RemoteAddress, AtomicOp)>),
    /// Gets parts.
    GetParts(&'a [Part<'a>]),
    /// Runs an atomic. The old value is also stored in the span, if there is one.
    Atomic(RemoteAddress, AtomicOp, Option<Span<'a>>),
    /// Sends a message, whose id is the remote one. A plain slice of any length is copied.
    Send(Span<'a>),
    /// Ends when earlier puts and atomics are visible.
    Flush,
    /// The same for all peers.
    FlushAll,
    /// Holds back later operations until earlier ones are visible. Its end is not reported.
    Fence,
    /// Takes part in a collective, with a copy of these bytes. Given a cell, it may wait a moment for
    /// neighbours, and leaves its result there if it then ends at once.
    Collective(&'a Group, Collective, &'a [u8], Option<&'a Cell<Data>>),
}

/// How a post's caller learns of its end.
#[derive(Clone, Copy)]
pub enum Mode<'a> {
    /// By probing for these ids. Plain slices are copied, up to [`MAX_SLICE`](crate::MAX_SLICE).
    Posted(Notify<'a>),
    /// By testing a request until it ends. Plain slices are used in place. It is never refused with
    /// `Busy`, since the number of threads bounds such calls.
    Blocking,
    /// By testing a request, which it may detach. So plain slices are copied if the post outlasts
    /// the call, and a get's bytes for one come as its output.
    Async,
}

/// What has become of a post that was not refused.
#[derive(Clone, Copy, Debug)]
pub enum Status {
    /// There is nothing to test: it has ended with this value, or will end in events.
    Done(u64),
    /// It has to be tested.
    Pending(Request),
}

impl<'a> Mode<'a> {
    pub(super) fn notify(self) -> Notify<'a> {
        if let Self::Posted(notify) = self { notify } else { Notify::NONE }
    }

    pub(super) fn is_posted(self) -> bool {
        matches!(self, Self::Posted(_))
    }

    /// Whether `span` may be used in place. A post that ends in an event would outlive a plain slice.
    pub(super) fn may_use(self, span: Span<'_>) -> bool {
        span.is_registered() || !self.is_posted()
    }
}

/// Fails if a transfer has too many parts.
pub fn check_parts(parts: usize) -> Result<()> {
    if parts <= MAX_PARTS {
        return Ok(());
    }
    Err(error!(InvalidArgument, "a transfer has at most {MAX_PARTS} parts, not {parts}"))
}
