//! Sending messages. A short one is *eager*, in fragments of one ledger record each. One of middling length
//! is *pushed* through the bounce ring if there is room. Any other waits here for a rendezvous.

use super::rendezvous::{Holder, Keeper, Sending, Source};
use super::segment::Local;
use crate::coverage::Path;
use crate::engine::channel::Channel;
use crate::engine::context::Context;
use crate::engine::transport::Link;
use crate::memory::Span;
use crate::wire::ledger::{Contents, Envelope};
use crate::wire::{Control, MAX_PAYLOAD};

/// The longest message that is eager even if it has to wait for room.
pub const EAGER: usize = 4096;
/// The longest that is eager if there is room, over a network.
const EAGER_BY_DEVICE: usize = 64 << 10;
/// The longest that is pushed, and that to a neighbour who could read it in place.
pub const PUSHED: usize = 128 << 10;
const PUSHED_IF_READABLE: usize = 32 << 10;

enum Body {
    /// With the bytes that have been written.
    Eager(Local, usize),
    /// Until it is offered.
    Waiting(Option<Source>),
}

/// An open message.
pub struct Message {
    envelope: Envelope,
    body: Body,
}

impl Message {
    pub fn new(envelope: Envelope, local: Local) -> Self {
        let (start, len) = (local.start(), envelope.len);
        let body = match local {
            _ if len <= EAGER => Body::Eager(local, 0),
            Local::Held(_, memory) => Body::Waiting(Some(Source {
                start,
                len,
                grain: 1,
                streamed: false,
                keeper: Keeper::Memory(memory),
            })),
            _ => Body::Waiting(Some(Source {
                start,
                len,
                grain: 1,
                streamed: false,
                keeper: Keeper::Holder,
            })),
        };
        Self { envelope, body }
    }

    /// The bytes of an eager one.
    pub fn local(&mut self) -> Option<&mut Local> {
        if let Body::Eager(local, _) = &mut self.body { Some(local) } else { None }
    }

    /// The source of a rendezvous, if it is still the caller's plain slice.
    pub fn plain_source(&mut self) -> Option<&mut Source> {
        let Body::Waiting(Some(source)) = &mut self.body else { return None };
        matches!(source.keeper, Keeper::Holder).then_some(source)
    }

    pub fn tag(&self) -> u64 {
        self.envelope.tag
    }

    /// The ledger cells of its records.
    pub fn cells(&self) -> u64 {
        if self.is_eager() { self.envelope.cells() } else { Envelope::OFFER_CELLS }
    }

    pub fn is_eager(&self) -> bool {
        matches!(self.body, Body::Eager(..))
    }

    /// Writes the records of operation `op` that there is room for, and says whether that was the last.
    pub fn write(
        &mut self,
        op: usize,
        sending: &mut Sending,
        channel: &mut Channel,
        cx: &Context,
    ) -> bool {
        let envelope = &self.envelope;
        match &mut self.body {
            // SAFETY: the operation holds the bytes.
            Body::Eager(local, sent) => write_fragments(
                envelope,
                unsafe { Span::of_raw(local.start(), envelope.len, None) },
                sent,
                &mut channel.link,
            ),
            Body::Waiting(source) => {
                let Some(source) =
                    source.take_if(|_| channel.link.has_ledger_room(Envelope::OFFER_CELLS))
                else {
                    return false;
                };
                let offer = sending.offer(source, Holder::Op(op), true, channel);
                envelope.write(Contents::Offered(offer), &mut channel.link.rings.ledger_out);
                sending.note_offer(channel.link.rings.ledger_out.written());
                // What the ledger could have held ends without the receiver's program.
                if envelope.len < cx.env.layout.ledger_bytes {
                    sending.urge();
                }
                true
            }
        }
    }
}

#[inline(always)]
fn write_fragments(envelope: &Envelope, all: Span<'_>, sent: &mut usize, link: &mut Link) -> bool {
    loop {
        let bytes = all.split_at(*sent).1.split_at(MAX_PAYLOAD).0;
        if !link.has_ledger_room(envelope.fragment_cells(bytes.len)) {
            return false;
        }
        envelope.write(Contents::Fragment(bytes), &mut link.rings.ledger_out);
        *sent += bytes.len;
        if *sent == all.len {
            return true;
        }
    }
}

/// Publishes a whole message, if there is room for that beside `reserved` cells of the ledger.
#[inline(always)]
pub fn send_now(
    envelope: Envelope,
    all: Span<'_>,
    reserved: u64,
    channel: &mut Channel,
    cx: &mut Context,
) -> Option<()> {
    let link = &mut channel.link;
    if (all.len <= EAGER || (link.has_device() && all.len <= EAGER_BY_DEVICE))
        && link.has_ledger_room(reserved + envelope.cells())
    {
        Path::EagerSend.taken();
        return write_fragments(&envelope, all, &mut 0, link).then_some(());
    }
    (EAGER < all.len && all.len <= PUSHED).then(|| push(envelope, all, reserved, channel, cx))?
}

#[inline(never)]
fn push(
    envelope: Envelope,
    mut rest: Span<'_>,
    reserved: u64,
    channel: &mut Channel,
    cx: &mut Context,
) -> Option<()> {
    let (link, via, total) = (&mut channel.link, &mut cx.transport, rest.len);
    let readable = link.kernel(via).is_some()
        && link.outbound_board().is_some_and(|board| !board.is_refused());
    let follows = link.device(via).is_none_or(|net| net.can().ordered_writes);
    (follows && (total <= PUSHED_IF_READABLE || !readable)).then_some(())?;
    channel.widen(total, via);
    (channel.link.has_ledger_room(reserved + Envelope::PUSHED_CELLS)
        && channel.link.has_bounce_room(total, via))
    .then_some(())?;
    Path::PushedSend.taken();
    while rest.len > 0 {
        let bytes = rest.split_at(channel.link.fragment_of(total)).0;
        let bulk = channel.bounce_bytes(1, bytes, 1, &cx.transport).expect("the room was checked");
        channel.send_packed(Control::Push { total, bulk }, 0, None, cx);
        rest = rest.split_at(bulk.len()).1;
    }
    let rings = &mut channel.link.rings;
    envelope.write(Contents::Pushed(rings.control_out.written()), &mut rings.ledger_out);
    Some(())
}
