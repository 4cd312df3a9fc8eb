//! The only reader of a control ring. It hands each kind of record to its protocol.

use super::context::Context;
use super::errors::{garbage, left};
use super::inflight::{Awaited, Owner};
use super::mail::Report;
use super::peer::{Peer, Reply};
use super::proto::collective::{Expectation, deliver};
use super::proto::packed::{self, Gather};
use super::proto::{accumulate, amo, rma, segment};
use super::rkeys::Mapped;
use crate::coverage::Path;
use crate::memory::Span;
use crate::regions::identity;
use crate::ring::Record;
use crate::wire::collective::{Head, Load};
use crate::wire::control::{BOUNCED, BYE, COLLECTIVE, NAMELESS, UNANSWERED, WRITE};
use crate::wire::{Bulk, Control};

/// How many records one call takes.
const RECORDS_PER_CALL: usize = 256;
/// How often a blocking call looks for a neighbour's record before it makes progress.
pub const LOOKS: usize = 1024;
/// As the limit of [`serve`]: whatever has come.
pub const ALL: u64 = u64::MAX;

/// What has become of a record.
enum Taken {
    Yes,
    /// It stays, since the lock for accumulates is taken.
    Later,
}

/// Serves a peer's control ring, but no further than position `until`. Says whether it took anything.
#[inline(never)]
pub fn serve(peer: &mut Peer, until: u64, cx: &mut Context) -> bool {
    let (rank, mut served, mut leaving) = (peer.rank(), 0, false);
    while let reader = &peer.channel.link.rings.control_in
        && reader.position() < until
        && let Some(record) = reader.peek()
    {
        let taken = match record.kind {
            _ if served >= RECORDS_PER_CALL => Some(Taken::Later),
            COLLECTIVE => take_letter(peer, &record, cx).map(|()| Taken::Yes),
            _ => take(peer, &record, cx),
        };
        match taken {
            Some(Taken::Yes) => peer.channel.link.rings.control_in.consume(record),
            Some(Taken::Later) => {
                // A peer that is not polled will not say again that there is more.
                if served == 0 || !cx.scheduler.is_polled(rank) {
                    cx.scheduler.mark_busy(rank);
                }
                break;
            }
            None => {
                peer.channel.link.rings.control_in.shut();
                peer.channel.set_fault(garbage(rank, "control ring"), cx);
                return true;
            }
        }
        leaving |= record.kind == BYE;
        // A put's id goes out while its bytes are still in this CPU's cache.
        let id_first = record.kind == WRITE | BOUNCED && until == ALL && peer.has_record();
        served += if id_first {
            RECORDS_PER_CALL
        } else {
            1 + 3 * usize::from(record.kind & BOUNCED != 0)
        };
    }
    if served == 0 {
        return false;
    }
    cx.scheduler.note_activity();
    peer.channel.link.heard();
    if peer.channel.link.owes_control_credit() {
        peer.channel.return_credit(cx);
    }
    if leaving {
        peer.abandon(&left(rank), cx);
    }
    peer.advance(cx, true);
    true
}

/// Gives a collective message to the mailbox, unless no peer can have meant it.
#[inline(always)]
fn take_letter(peer: &mut Peer, record: &Record, cx: &mut Context) -> Option<()> {
    let ((head, load), rank) = (Head::parse(record)?, peer.rank());
    let Load::Whole(bulk) = load else {
        return peer.mailbox.receive((head, load), rank, &mut peer.receiving, cx);
    };
    let load = Load::Whole(Bulk::Inline(peer.channel.link.bytes_of(bulk)?));
    peer.mailbox.receive((head, load), rank, &mut peer.receiving, cx)?;
    peer.channel.link.unpack(bulk, &mut cx.transport, |_| ())
}

/// Waits a moment for a collective message that is whole, and takes it if it is next.
#[inline(always)]
pub fn take_collective(
    peer: &mut Peer,
    expectation: &Expectation,
    cx: &mut Context,
) -> Option<Report> {
    let reader = &peer.channel.link.rings.control_in;
    let record = (0..2 * LOOKS).find_map(|_| reader.peek()).filter(|it| it.kind == COLLECTIVE)?;
    let (head, Load::Whole(bulk)) = Head::parse(&record)? else { return None };
    expectation.is_met_by(head, bulk.len()).then_some(())?;
    let report = peer.channel.link.unpack(
        bulk,
        &mut cx.transport,
        #[inline(always)]
        |bytes| deliver(expectation, head, bytes),
    )?;
    Path::DirectCollective.taken();
    pass(peer, record, cx);
    Some(report)
}

/// Takes the next record if it is the reply that ends an operation of one fragment.
#[inline(never)]
pub fn take_answer(peer: &mut Peer, cx: &mut Context) -> Option<()> {
    let (record, channel) = (peer.channel.link.rings.control_in.peek()?, &mut peer.channel);
    let (Owner::Itself(..), &mut awaited) = channel.inflight.get(record.aux)? else { return None };
    channel.link.rings.control_out.prefetch(0);
    // SAFETY: the open operation holds those bytes.
    let value = unsafe {
        match (Control::parse(&record)?.0, awaited) {
            (Control::Data(Bulk::Inline(all)), Awaited::Data { to, left }) if all.len == left => {
                (all.copy_to(to), 0).1
            }
            (Control::Done(old), Awaited::Value { to, size }) => (amo::store(to, size, old), old).1,
            _ => return None,
        }
    };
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
#[inline(always)]
fn take(peer: &mut Peer, record: &Record, cx: &mut Context) -> Option<Taken> {
    let ((control, number), link) = (Control::parse(record)?, &mut peer.channel.link);
    // A command is answered, and a reply is likely to be followed by the next command.
    if number < NAMELESS {
        link.rings.control_out.prefetch(0);
    }
    // The handle, and the value unless the command is refused.
    let (handle, outcome) = match control {
        Control::Write { handle, offset, bulk } => {
            let write = |bytes: Span<'_>| rma::serve_write(bytes, handle, offset, &cx.regions);
            (handle, link.unpack(bulk, &mut cx.transport, write)?.then_some(0))
        }
        Control::Atomic { handle, offset, op } => {
            match amo::serve(handle, offset, op, &cx.regions, &*cx.env.host) {
                Some(outcome) => (handle, outcome),
                None => return Some(Taken::Later),
            }
        }
        Control::Scatter { handle, bulk } => {
            let scatter = |bytes: Span<'_>| packed::serve_scatter(handle, bytes, &cx.regions);
            (handle, link.unpack(bulk, &mut cx.transport, scatter)??.then_some(0))
        }
        Control::Accumulate { handle, offset, op, bulk } => {
            let Some(done) = accumulate::serve((handle, offset), op, link.bytes_of(bulk)?, cx)
            else {
                return Some(Taken::Later);
            };
            (handle, link.unpack(bulk, &mut cx.transport, |_| done)?.then_some(0))
        }
        Control::Read { handle, offset, len } => {
            return peer
                .reply(number, Reply::Read { handle, offset, left: len }, cx)
                .map(|()| Taken::Yes);
        }
        other => return take_other(peer, other, number, cx).map(|()| Taken::Yes),
    };
    match (number, outcome) {
        (NAMELESS, None) => peer.replies.drop_nameless(handle),
        (NAMELESS | UNANSWERED, _) => {}
        _ => {
            peer.reply(number, Reply::Ready(outcome.map_or(Control::Refused, Control::Done)), cx)?
        }
    }
    Some(Taken::Yes)
}

#[inline(never)]
fn take_other(peer: &mut Peer, control: Control<'_>, number: u32, cx: &mut Context) -> Option<()> {
    let (rank, gone) = (peer.rank(), peer.channel.gone().is_some());
    let (link, via) = (&mut peer.channel.link, &mut cx.transport);
    let reply = match control {
        Control::RkeyQuery { handle } => Reply::Ready(segment::describe(handle, rank, cx)),
        Control::Gather { handle, runs } => Reply::Gather(Gather::new(handle, runs)?.into()),
        // No answer would ever be due for a position beyond the sender's credit.
        Control::Flush { position, bye } => {
            if bye {
                peer.inbox.end = position;
            }
            (position <= link.rings.ledger_in.credited()).then_some(Reply::Flush { position })?
        }
        Control::WindowQuery | Control::Window(_) | Control::WindowReturn => {
            match link.take_window(control, via)? {
                Some(answer) => Reply::Ready(answer),
                None => return Some(()),
            }
        }
        Control::Push { total, bulk } => {
            let cells = cx.env.layout.ledger_cells();
            let take = |bytes: Span<'_>| peer.inbox.messages.take_pushed(rank, total, bytes, cells);
            return link
                .unpack(bulk, via, take)?
                .map_err(|fault| peer.channel.set_fault(fault, cx))
                .ok();
        }
        Control::Datagrams(packets) => {
            // SAFETY: the record stays unconsumed meanwhile, and its writer leaves it alone.
            cx.arrivals.accept(
                unsafe { packets.as_slice() },
                link.route(),
                &cx.env,
                &mut cx.scheduler,
            );
            return Some(());
        }
        // Replies can outlive the commands and the transfers of a peer that was given up.
        _ if gone => return Some(()),
        Control::Stream(bulk) => {
            return link
                .unpack(bulk, via, |bytes| peer.receiving.take_bytes(number, Some(bytes)))?;
        }
        Control::Landed => return peer.receiving.take_bytes(number, None),
        Control::Clear { .. } | Control::Fin => {
            return peer.sending.take_answer(number, control, &mut peer.channel, cx);
        }
        Control::Recall { handle } => return peer.take_recall(handle, cx),
        Control::Recalled => return peer.take_recalled(cx),
        Control::Urge { position } => {
            peer.inbox.messages.urge(position);
            return Some(());
        }
        Control::Defer => {
            peer.excuse_offers(number);
            return Some(());
        }
        Control::Dropped { handle, count } => {
            peer.channel.take_nameless(count)?;
            cx.rkeys.remove([handle, identity(cx.env.registrar.identity >> 16, rank)]);
            (0..count).for_each(|_| cx.completions.fail(rank, None, peer.channel.dead_key()));
            return Some(());
        }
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
        (Control::Data(bulk), Awaited::Unwanted { left }) => {
            *left = left.checked_sub(bulk.len())?;
            channel.link.unpack(bulk, &mut cx.transport, |_| ())?;
            if *left > 0 {
                return Some(());
            }
            Ok(0)
        }
        (Control::Data(bulk), Awaited::Parts { .. }) => match peer.take_parts(number, bulk, cx)? {
            true => Ok(0),
            false => return Some(()),
        },
        (Control::Done(old), &mut Awaited::Value { to, size }) => {
            // SAFETY: as above.
            unsafe { amo::store(to, size, old) };
            Ok(old)
        }
        (Control::Done(_), Awaited::Ack | Awaited::Flush { .. }) => Ok(0),
        (Control::Rkey { address, len, device }, &mut Awaited::Rkey(key)) => {
            let rkey = Mapped::described(rank, key, [address, len], device);
            match cx.transport.has_fragile_keys() {
                true => cx.rkeys.insert_recallable(rkey),
                false => _ = cx.rkeys.insert(rkey),
            }
            Ok(0)
        }
        (Control::Refused, _) => Err(channel.dead_key()),
        _ => return None,
    };
    peer.end_fragment(number, result, cx);
    Some(())
}
