//! The only reader of a control ring. It hands each kind of record to its protocol.

use super::collectives::Collectives;
use super::context::Context;
use super::errors::{garbage, left};
use super::inflight::{Awaited, Owner};
use super::peer::{Peer, Reply};
use super::proto::{amo, rma, segment};
use super::rkeys::Mapped;
use crate::collective::Data;
use crate::coverage::Path;
use crate::memory::Span;
use crate::ring::Record;
use crate::wire::control::{BYE, COLLECTIVE, UNANSWERED, WRITE_BOUNCED};
use crate::wire::{Bulk, CollectiveHead, Control};

/// How many records one call takes.
const RECORDS_PER_CALL: usize = 64;
/// How often a blocking call looks for a neighbour's record before it makes progress.
pub const LOOKS: usize = 1024;
/// As the limit of [`serve`]: whatever has come.
pub const ALL: u64 = u64::MAX;

/// Serves a peer's control ring, but no further than position `until`.
#[inline(never)]
pub fn serve(peer: &mut Peer, until: u64, collectives: &mut Collectives, cx: &mut Context) {
    let (rank, mut served, mut leaving) = (peer.rank(), 0, false);
    while let reader = &peer.channel.link.rings.control_in
        && reader.position() < until
        && let Some(record) = reader.peek()
    {
        if served >= RECORDS_PER_CALL {
            // A peer that is not polled will not say again that there is more.
            if !cx.scheduler.is_polled(rank) {
                cx.scheduler.mark_busy(rank);
            }
            break;
        }
        let taken = match record.kind {
            COLLECTIVE => collectives.receive(rank, &record, cx),
            _ => take(peer, &record, cx),
        };
        if taken.is_none() {
            peer.channel.link.rings.control_in.shut();
            return peer.channel.set_fault(garbage(rank, "control ring"), cx);
        }
        peer.channel.link.rings.control_in.consume(record);
        leaving |= record.kind == BYE;
        // A put's id goes out while its bytes are still in this CPU's cache.
        let id_first = record.kind == WRITE_BOUNCED && until == ALL && peer.has_record();
        served += if id_first { RECORDS_PER_CALL } else { 1 };
    }
    if served == 0 {
        return;
    }
    cx.scheduler.note_activity();
    peer.channel.link.heard();
    if peer.channel.link.rings.control_in.owes_credit() {
        peer.channel.return_credit(cx);
    }
    if leaving {
        peer.abandon(&left(rank), cx);
    }
    peer.advance(cx, true);
}

/// Waits a moment for a collective message with this head and length, and takes it if it is next.
#[inline(always)]
pub fn take_collective(
    peer: &mut Peer,
    wanted: (CollectiveHead, usize),
    into: &mut Data,
    cx: &mut Context,
) -> Option<()> {
    let reader = &peer.channel.link.rings.control_in;
    let record = (0..2 * LOOKS).find_map(|_| reader.peek()).filter(|it| it.kind == COLLECTIVE)?;
    let (head, payload) = CollectiveHead::parse(&record)?;
    ((head, payload.len()) == wanted).then_some(())?;
    if !payload.is_empty() {
        into.extend_from_slice(payload);
    }
    pass(peer, record, cx);
    Some(())
}

/// Takes the next record if it is the reply that ends an operation of one fragment.
#[inline(never)]
pub fn take_answer(peer: &mut Peer, cx: &mut Context) -> Option<()> {
    let (record, channel) = (peer.channel.link.rings.control_in.peek()?, &mut peer.channel);
    let (Owner::Itself(..), &mut awaited) = channel.inflight.get(record.aux)? else { return None };
    channel.link.rings.control_out.prefetch(0);
    let (value, bytes, to) = match (Control::parse(&record)?, awaited) {
        (Control::Data(Bulk::Inline(all)), Awaited::Data { to, left }) if all.len == left => {
            (0, Some(all), to)
        }
        (Control::Done(old), Awaited::Value { to }) => (old, None, to),
        _ => return None,
    };
    // SAFETY: the open operation holds those bytes.
    unsafe { bytes.map_or_else(|| amo::store(to, value), |bytes| bytes.copy_to(to)) };
    Path::Answer.taken();
    channel.link.heard();
    pass(peer, record, cx);
    peer.end_fragment(record.aux, Ok(value), cx);
    peer.advance(cx, true);
    Some(())
}

#[inline(always)]
fn pass(peer: &mut Peer, record: Record, cx: &mut Context) {
    peer.channel.link.rings.control_in.consume(record);
    if peer.channel.link.rings.control_in.owes_credit() {
        peer.channel.return_credit(cx);
    }
}

/// Returns `None` for a record that no peer can have meant.
fn take(peer: &mut Peer, record: &Record, cx: &mut Context) -> Option<()> {
    let (number, link) = (record.aux, &mut peer.channel.link);
    // A command is answered, and a reply is likely to be followed by the next command.
    link.rings.control_out.prefetch(0);
    let done = |value: Option<u64>| Reply::Ready(value.map_or(Control::Refused, Control::Done));
    let reply = match Control::parse(record)? {
        Control::RkeyQuery { handle } => Reply::Ready(segment::describe(handle, cx)),
        Control::Write { handle, offset, bulk } => {
            let write = |bytes: Span<'_>| rma::serve_write(bytes, handle, offset, &cx.regions);
            let written = link.unpack(bulk, &mut cx.transport, write)?;
            if number == UNANSWERED {
                return Some(());
            }
            done(written.then_some(0))
        }
        Control::Read { handle, offset, len } => Reply::Read { handle, offset, left: len },
        Control::Atomic { handle, offset, op } => done(amo::serve(handle, offset, op, &cx.regions)),
        // No answer would ever be due for a position beyond the sender's credit.
        Control::Flush { position, .. } => {
            (position <= link.rings.ledger_in.credited()).then_some(Reply::Flush { position })?
        }
        // Replies can outlive the commands to a peer that was given up.
        _ if peer.channel.gone().is_some() => return Some(()),
        reply => return take_reply(peer, number, reply, cx),
    };
    peer.reply(number, reply, cx)
}

fn take_reply(peer: &mut Peer, number: u32, reply: Control<'_>, cx: &mut Context) -> Option<()> {
    let (rank, channel) = (peer.rank(), &mut peer.channel);
    let (_, awaited) = channel.inflight.get(number).filter(|(_, awaited)| !awaited.is_device())?;
    let result = match (reply, awaited) {
        (Control::Data(bulk), Awaited::Data { to, left }) => {
            // SAFETY: the open operation holds those bytes.
            let take = |bytes: Span<'_>| unsafe { rma::take_data(bytes, to, left) };
            channel.link.unpack(bulk, &mut cx.transport, take)??;
            if *left > 0 {
                return Some(());
            }
            Ok(0)
        }
        (Control::Done(old), &mut Awaited::Value { to }) => {
            // SAFETY: as above.
            unsafe { amo::store(to, old) };
            Ok(old)
        }
        (Control::Done(_), Awaited::Ack | Awaited::Flush { .. }) => Ok(0),
        (Control::Rkey { address, len, device }, &mut Awaited::Rkey(key)) => {
            cx.rkeys.insert(Mapped::described(rank, key, [address, len], device));
            Ok(0)
        }
        (Control::Refused, _) => Err(channel.dead_key()),
        _ => return None,
    };
    peer.end_fragment(number, result, cx);
    Some(())
}
