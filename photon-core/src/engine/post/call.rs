//! What a post says, and what it is told.

use crate::collective::{Collective, Group, Purpose};
use crate::engine::completions::Request;
use crate::engine::receives::Pattern;
use crate::memory::{Span, overlap};
use crate::number::{NumberType, Reduction};
use crate::shape::Shape;
use crate::{Amo, AtomicOp, Notify, RemoteAddress};

/// Local bytes, the remote place that they go to or come from, and where their parts lie if they have such.
pub type Section<'a> = (Span<'a>, RemoteAddress, Option<&'a Shape<'a>>);

/// One operation.
#[derive(Clone, Copy)]
pub struct Post<'a> {
    /// Its target. A flush of all peers, a receive and a collective ignore it.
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
    /// Puts sections, of which there may be none, and then runs an atomic on a word.
    PutParts(&'a [Section<'a>], Option<&'a (RemoteAddress, AtomicOp)>),
    /// Gets sections.
    GetParts(&'a [Section<'a>]),
    /// Runs an atomic. The old value is also stored in the span, if there is one.
    Atomic(RemoteAddress, Amo, Option<Span<'a>>),
    /// Reduces numbers with those at a place, each atomically.
    Accumulate(Span<'a>, RemoteAddress, (NumberType, Reduction)),
    /// Sends a message with a tag. Its id is the remote one. A plain slice of any length is copied.
    Send(Span<'a>, u64),
    /// Has the next such message land in the span, which is not copied. Its id is the local one.
    Receive(Span<'a>, &'a Pattern),
    /// Ends when earlier puts and atomics are visible.
    Flush,
    /// The same for all peers.
    FlushAll,
    /// Holds back later operations until earlier ones are visible. Its end is not reported.
    Fence,
    /// Takes part in a collective. One that blocks works in its arrays, and may be allowed to wait a
    /// moment for neighbours. Any other copies its input, and without an output ends in its result.
    Collective(&'a Group, &'a Collective<'a>, bool),
    /// Takes part in an agreement, which ends in its result.
    Agreement(&'a Group, Purpose),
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

impl What<'_> {
    /// Whether it could read bytes that it writes, if its target is this rank.
    #[inline(never)]
    pub(super) fn may_overlap(&self) -> bool {
        let of_section = |&(span, place, shape): &Section<'_>| {
            let [here, there] =
                shape.map_or([span.len; 2], |it| [it.local_extent(), it.remote_extent()]);
            overlap((span.range().0, here), (place.address(), there))
        };
        match *self {
            Self::Put(span, place) | Self::Get(span, place) | Self::Accumulate(span, place, _) => {
                of_section(&(span, place, None))
            }
            Self::PutParts(parts, _) | Self::GetParts(parts) => {
                parts.len() > 1 || parts.iter().any(of_section)
            }
            _ => false,
        }
    }
}

impl Post<'_> {
    /// Its kind as users know it, and its peer if it has one.
    #[inline(always)]
    pub fn describe(&self) -> (&'static str, Option<usize>) {
        let name = match self.what {
            What::Put(..) | What::PutParts(..) => "put",
            What::Get(..) | What::GetParts(_) => "get",
            What::Atomic(..) => "atomic",
            What::Accumulate(..) => "accumulate",
            What::Send(..) => "send",
            What::Flush => "flush",
            What::Fence => "fence",
            What::Receive(_, pattern) => return ("receive", pattern.peer),
            What::FlushAll => return ("flush_all", None),
            What::Collective(_, call, _) => return (call.kind.name(), None),
            What::Agreement(_, purpose) => return (purpose.name(), None),
        };
        (name, Some(self.peer))
    }

    /// The bytes that it moves, where a glance tells.
    pub(super) fn bytes(&self) -> Option<usize> {
        let of_section = |&(span, _, shape): &Section<'_>| shape.map_or(span.len, Shape::bytes);
        match self.what {
            What::Put(span, _)
            | What::Get(span, _)
            | What::Accumulate(span, ..)
            | What::Send(span, _)
            | What::Receive(span, _) => Some(span.len),
            What::PutParts(parts, _) | What::GetParts(parts) => {
                Some(parts.iter().map(of_section).fold(0, usize::saturating_add))
            }
            What::Atomic(_, op, _) => Some(op.size()),
            _ => None,
        }
    }
}

impl<'a> Mode<'a> {
    pub(super) fn notify(self) -> Notify<'a> {
        if let Self::Posted(notify) = self { notify } else { Notify::NONE }
    }

    pub(super) fn is_posted(self) -> bool {
        matches!(self, Self::Posted(_))
    }

    /// Whether nobody is told when the target has taken a put in.
    #[inline(always)]
    pub(super) fn is_nameless(self) -> bool {
        self.notify() == Notify::NONE
    }

    /// Whether `span` may be used in place. A post that ends in an event would outlive a plain slice.
    pub(super) fn may_use(self, span: Span<'_>) -> bool {
        span.is_registered() || !self.is_posted()
    }
}
