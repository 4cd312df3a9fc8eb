//! The ledger: remote ids, the eager puts that travel with them, and messages.

use super::reassembly::{Reassembly, Verdict};
use super::rendezvous::Receiving;
use crate::counters::Stat;
use crate::coverage::Path;
use crate::engine::channel::Channel;
use crate::engine::completions::{Completion, Peeked};
use crate::engine::context::Context;
use crate::engine::errors::garbage;
use crate::memory::{Span, copy_word};
use crate::notify::Id;
use crate::regions::Accessor;
use crate::ring::{Reader, Record, Writer, cells};
use crate::sync::{rarely, shared_lines_stall};
use crate::wire::ledger::{Contents, EAGER, Envelope, PLACED, SHORT_HEAD};
use crate::wire::{Carriage, Notice};
use crate::{Event, Result, error};

/// How many fragments of a long message one probe takes.
const FRAGMENTS_PER_PROBE: usize = 64;
/// A stream of short records asks for its cache lines this many cells early.
const WRITE_AHEAD: u64 = 8;

/// Publishes an eager put or a message of 1 to 8 bytes, if the ledger's run has its one cell.
#[inline(always)]
pub fn write_cell(
    ledger: &mut Writer,
    (kind, aux): (u8, u32),
    head: [u64; 2],
    payload: Span<'_>,
) -> Option<()> {
    let slot = ledger.run_slot().filter(|_| (1..=8).contains(&payload.len))?;
    // SAFETY: the cell has room.
    unsafe { copy_word(payload.start(), slot.bytes(SHORT_HEAD), payload.len) };
    slot.set(head);
    ledger.publish_in_run(slot, kind, SHORT_HEAD + payload.len, aux);
    ledger.prefetch(WRITE_AHEAD);
    Some(())
}

/// Publishes the remote id of a put, or with `!is_put` of another operation. The ledger has room.
#[inline(always)]
pub fn write_notice(notice: Notice<'_>, is_put: bool, channel: &mut Channel) {
    notice.write(&mut channel.link.rings.ledger_out);
    if let Carriage::Eager(..) = notice.carriage {
        channel.count_write();
        channel.stats.count(Stat::Eager);
    } else {
        channel.stats.count(if is_put && notice.len > 0 { Stat::TwoPut } else { Stat::IdOnly });
    }
}

/// The next event, if any. Or else the position up to which the control ring has to be served first.
type Taken = Result<Option<Event>, u64>;

/// The reading side of one peer's ledger.
#[derive(Default)]
pub struct Inbox {
    /// The position up to which eager puts are already in place.
    placed: u64,
    /// Whether the last look found nothing.
    awaited: bool,
    /// Where the ledger of a peer that has said goodbye ends.
    pub end: u64,
    pub messages: Reassembly,
}

impl Inbox {
    /// The next remote id, if it is a number, needs no credit returned, and names a live region.
    #[inline(always)]
    pub fn take_inline(&mut self, channel: &mut Channel, cx: &mut Context) -> Peeked {
        let rings = &mut channel.link.rings;
        let record = match rings.ledger_in.peek_run() {
            Some(Some(record)) => record,
            Some(None) => {
                self.awaited = true;
                // A record's second cache line then arrives with its first, and not after it.
                rings.ledger_in.prefetch(2);
                return Peeked::Empty;
            }
            None => {
                self.open_run(&mut rings.ledger_in);
                return Peeked::Unsure;
            }
        };
        if self.awaited {
            self.awaited = false;
            prepare_answer(record, &rings.ledger_out);
        }
        let (body, peer) = (record.body, channel.link.peer());
        let (id, handle) = (body.get(0), body.get(1));
        let len = match (record.kind, record.len.wrapping_sub(SHORT_HEAD)) {
            (EAGER, len @ 1..=8) => {
                let Some(to) = cx.regions.open(handle, record.aux.into(), len) else {
                    return Peeked::Unsure;
                };
                // SAFETY: the accessor checks the destination, and the record holds the source.
                unsafe { copy_word(body.bytes(SHORT_HEAD), to.start, len) };
                len
            }
            (PLACED, 8) if handle == 0 || cx.regions.is_live(handle) => body.get(2) as usize,
            (EAGER, len) => {
                rarely();
                let taken =
                    self.take_eager(channel, cx).then_some(Completion { peer, id, len, value: 0 });
                return taken.map_or(Peeked::Unsure, Peeked::Remote);
            }
            _ => return Peeked::Unsure,
        };
        channel.link.rings.ledger_in.consume_in_run();
        channel.stats.count(Stat::Received);
        Peeked::Remote(Completion { peer, id, len, value: 0 })
    }

    /// Places and passes an eager put of several cells, if it names a live region.
    #[inline(never)]
    fn take_eager(&mut self, channel: &mut Channel, cx: &mut Context) -> bool {
        Path::PlainNotice.taken();
        let record = channel.link.rings.ledger_in.peek().filter(|record| record.kind == EAGER);
        let placed =
            |record: &Record| Notice::parse(record).is_some_and(|n| admit(n, true, &cx.regions));
        let Some(record) = record.filter(placed) else { return false };
        self.pass(record, channel, cx);
        channel.stats.count(Stat::Received);
        true
    }

    /// Lets [`take_inline`](Self::take_inline) read on, unless the next payloads are in place already.
    fn open_run(&self, reader: &mut Reader) {
        reader.open_run(reader.position() >= self.placed);
    }

    #[inline(always)]
    fn pass(&self, record: Record, channel: &mut Channel, cx: &mut Context) {
        channel.link.rings.ledger_in.consume(record);
        if channel.link.rings.ledger_in.owes_credit() {
            channel.return_credit(cx);
        }
        self.open_run(&mut channel.link.rings.ledger_in);
    }

    /// The next event, whatever its form. A record that no peer can have meant is a fault.
    #[inline(always)]
    pub fn take(
        &mut self,
        receiving: &mut Receiving,
        channel: &mut Channel,
        cx: &mut Context,
    ) -> Taken {
        for _ in 0..FRAGMENTS_PER_PROBE {
            let Some(record) = channel.link.rings.ledger_in.peek() else { break };
            let (rings, peer) = (&channel.link.rings, channel.link.peer());
            let notice = Notice::parse(&record);
            let message = if notice.is_none() { Envelope::parse(&record) } else { None };
            let after = match (notice, message) {
                (Some(Notice { carriage: Carriage::AfterControl(position), .. }), _)
                | (_, Some((_, Contents::Pushed(position)))) => position,
                _ => 0,
            };
            let verdict = match (notice, message) {
                _ if rings.control_in.position() < after => {
                    Path::AfterControl.taken();
                    // The peer published those records before this one. Only their mark can be late.
                    match rings.control_in.peek() {
                        Some(_) => return Err(after),
                        None if channel.link.has_device()
                            && after <= rings.control_in.credited() =>
                        {
                            Ok(Verdict::Wait)
                        }
                        None => Err(garbage(peer, "ledger")),
                    }
                }
                (Some(notice), _)
                    if notice.id.bytes().is_none_or(|id| id.len() <= cx.env.limits.max_id) =>
                {
                    Path::GeneralNotice.taken();
                    let places = rings.ledger_in.position() >= self.placed;
                    Ok(Verdict::Pass(Some(event(notice, peer, admit(notice, places, &cx.regions)))))
                }
                (_, Some(message)) => self.messages.take(message, receiving, channel, cx),
                _ => Err(garbage(peer, "ledger")),
            };
            let event = match verdict {
                Ok(Verdict::Pass(event)) => event,
                Ok(Verdict::Wait) => break,
                Err(fault) => {
                    channel.set_fault(fault, cx);
                    channel.link.rings.ledger_in.shut();
                    break;
                }
            };
            self.pass(record, channel, cx);
            cx.scheduler.note_activity();
            if event.is_some() {
                channel.stats.count(Stat::Received);
                return Ok(event);
            }
        }
        Ok(None)
    }

    /// Copies eager puts up to position `until` to their places, and leaves their ids waiting. This
    /// is why a flush needs no probe at the target.
    pub fn place_ahead(&mut self, until: u64, reader: &mut Reader, regions: &Accessor) {
        let mut position = self.placed.max(reader.position());
        while let Some(record) = reader.ahead(position).filter(|_| position < until) {
            Path::PlacedAhead.taken();
            match Notice::parse(&record) {
                Some(notice) => _ = admit(notice, true, regions),
                None if Envelope::parse(&record).is_some() => {}
                None => break,
            }
            position += cells(record.len);
        }
        self.placed = position;
        self.open_run(reader);
    }
}

/// What was waited for is likely to be answered in kind, so this asks for the answer's cache lines.
#[inline(always)]
fn prepare_answer(record: Record, ledger: &Writer) {
    let long = cells(record.len) > 1;
    // Where shared lines stall, asking early slows an answer of several lines down.
    if !((long || record.kind == PLACED) && shared_lines_stall()) {
        ledger.prefetch(0);
        if long {
            ledger.prefetch(2);
        }
    }
}

/// Checks a notice's key, and copies an eager payload if it `places`. Says whether the key is good.
#[inline(always)]
fn admit(notice: Notice<'_>, places: bool, regions: &Accessor) -> bool {
    let Carriage::Eager(payload, offset) = notice.carriage else {
        return notice.handle == 0 || regions.is_live(notice.handle);
    };
    // SAFETY: the accessor checks the destination.
    let place = |to| places.then(|| unsafe { payload.copy_to(to) });
    regions.with(notice.handle, offset, payload.len, place).is_some()
}

#[inline(always)]
fn event(Notice { id, len, .. }: Notice<'_>, peer: usize, admitted: bool) -> Event {
    let (id, id_bytes) = (Id::value(id), id.bytes().map(Box::from));
    if admitted {
        return Event::Remote { peer, id, id_bytes, len };
    }
    let error = error!(
        InvalidKey,
        "rank {peer}'s operation with id {id} names a region that this rank has released"
    );
    Event::Rejected { peer, id, id_bytes, error: error.with_peer(peer) }
}
