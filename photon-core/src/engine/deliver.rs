//! The inbound ledger: checking records, copying packed payloads, and making events.

use super::peer::Peer;
use super::serve::garbage;
use super::{Completion, Context};
use crate::collective::Data;
use crate::memory::{copy, copy_word};
use crate::record::ledger::*;
use crate::ring::{Record, cells};
use crate::sync::rarely;
use crate::{Event, Payload, error};

/// How many pieces of a long message one probe takes.
const PIECES_PER_PROBE: usize = 64;

/// A record of a put, a get or an atomic, whichever form it came in.
struct Notice<'a> {
    id: u64,
    id_bytes: Option<&'a [u8]>,
    handle: u64,
    len: usize,
    /// The payload, and its offset in the region.
    payload: Option<(*const u8, u64)>,
    /// The control ring's position that has to be served first.
    after_control: u64,
}

impl Notice<'_> {
    /// The record must stay unconsumed while the result lives.
    #[inline(always)]
    fn parse(record: &Record) -> Option<Notice<'_>> {
        let Record { kind, len, aux, body } = *record;
        let (id, handle) = (body.get(0), body.get(1));
        let plain = Notice { id, id_bytes: None, handle, len: 0, payload: None, after_control: 0 };
        match kind {
            PACKED => Some(Notice {
                len: len.checked_sub(SHORT_HEAD)?,
                payload: Some((body.bytes(SHORT_HEAD), aux.into())),
                ..plain
            }),
            PLACED => Some(Notice { len: body.get(2) as usize, ..plain }),
            GENERAL => {
                let (id_len, moved) = (usize::from(aux as u16), body.get(2) as usize);
                let payload = if aux & WITH_PAYLOAD != 0 { moved } else { 0 };
                if len.checked_sub(GENERAL_HEAD + id_len)? != payload {
                    return None;
                }
                // SAFETY: the bytes are inside the record, which the writer leaves alone.
                let id_bytes =
                    unsafe { std::slice::from_raw_parts(body.bytes(GENERAL_HEAD), id_len) };
                let from = body.bytes(GENERAL_HEAD + id_len).cast_const();
                Some(Notice {
                    id_bytes: (aux & BYTE_ID != 0).then_some(id_bytes),
                    len: moved,
                    payload: (aux & WITH_PAYLOAD != 0).then(|| (from, body.get(3))),
                    after_control: if aux & AFTER_CONTROL != 0 { body.get(3) } else { 0 },
                    ..plain
                })
            }
            _ => None,
        }
    }

    /// Checks the key, and copies the payload if `place` says so. Returns whether the key is good.
    #[inline(always)]
    fn admit(&self, place: bool, cx: &Context) -> bool {
        let Some((from, offset)) = self.payload else {
            return self.handle == 0 || cx.visitor.is_live(self.handle);
        };
        let copied = cx.visitor.with(self.handle, offset, self.len, |to| {
            if place {
                // SAFETY: the visit checks the destination, and the record holds the source.
                unsafe { copy(from, to, self.len) }
            }
        });
        copied.is_some()
    }
}

impl Peer {
    /// The id of a record in the reader's run, if it has a short form and names a live region.
    #[inline(always)]
    pub fn deliver_cell(&mut self, record: Record, cx: &mut Context) -> Option<Completion> {
        let Record { kind, aux, body, .. } = record;
        let (id, handle) = (body.get(0), body.get(1));
        let len = match (kind, record.len.wrapping_sub(SHORT_HEAD)) {
            (PACKED, len @ 1..=8) => {
                let visit = cx.visitor.open(handle, aux.into(), len)?;
                // SAFETY: the visit checks the destination, and the record holds the source.
                unsafe { copy_word(body.bytes(SHORT_HEAD), visit.start, len) };
                len
            }
            (PACKED, len) => {
                rarely();
                let id = self.deliver_packed(cx)?;
                return Some(Completion { peer: self.rank(), id, len, value: 0 });
            }
            (PLACED, 8) if handle == 0 || cx.visitor.is_live(handle) => body.get(2) as usize,
            _ => return None,
        };
        self.link.rings.ledger_in.consume_in_run();
        self.counters.received += 1;
        Some(Completion { peer: self.rank(), id, len, value: 0 })
    }

    /// The id of a longer packed put in the reader's run, if it names a live region.
    #[inline(never)]
    fn deliver_packed(&mut self, cx: &mut Context) -> Option<u64> {
        let record = self.link.rings.ledger_in.peek().filter(|record| record.kind == PACKED)?;
        let len = record.len.checked_sub(SHORT_HEAD)?;
        let (id, handle) = (record.body.get(0), record.body.get(1));
        let visit = cx.visitor.open(handle, record.aux.into(), len)?;
        // SAFETY: the visit checks the destination, and the record holds the source.
        unsafe { copy(record.body.bytes(SHORT_HEAD), visit.start, len) };
        drop(visit);
        self.pass(record, cx);
        self.counters.received += 1;
        Some(id)
    }

    /// Lets the fast path read on, unless a flush has already put the next payloads in place.
    #[inline]
    pub fn open_run(&mut self) {
        let reader = &mut self.link.rings.ledger_in;
        reader.open_run(reader.position() >= self.applied);
    }

    /// The ledger's next event, whatever its form.
    pub fn deliver(&mut self, cx: &mut Context) -> Option<Event> {
        for _ in 0..PIECES_PER_PROBE {
            let record = self.link.rings.ledger_in.peek()?;
            let event = match record.kind {
                MESSAGE => self.take_message(record, cx),
                _ => self.take_notice(record, cx),
            };
            let Some(event) = event else {
                self.link.rings.ledger_in.shut();
                self.set_fault(garbage(self.link.peer, "ledger"), cx);
                return None;
            };
            self.pass(record, cx);
            cx.activity += 1;
            if event.is_some() {
                self.counters.received += 1;
                return event;
            }
        }
        None
    }

    #[inline(always)]
    fn pass(&mut self, record: Record, cx: &mut Context) {
        self.link.rings.ledger_in.consume(record);
        if self.link.rings.ledger_in.owes_credit() {
            self.return_credit(cx);
        }
        self.open_run();
    }

    #[inline(never)]
    fn return_credit(&mut self, cx: &mut Context) {
        // Where a post is costly, the credit leaves behind the program's answer, or with its next
        // probe, and does not hold up this event.
        let costly = cx.far.as_ref().is_some_and(|far| far.capabilities.costly_posts);
        match self.link.return_credit(cx) {
            true if costly => self.push_later(cx),
            true => self.push(cx, true),
            false => {}
        }
    }

    /// The outer `None` is for a record that no peer can have meant.
    fn take_notice(&mut self, record: Record, cx: &mut Context) -> Option<Option<Event>> {
        let notice = Notice::parse(&record)?;
        notice.id_bytes.is_none_or(|id| id.len() <= cx.limits.max_id).then_some(())?;
        // The neighbour published those records before this one, so they are all there.
        while self.link.rings.control_in.position() < notice.after_control {
            self.link.rings.control_in.peek()?;
            self.serve(notice.after_control, cx);
        }
        let admitted = notice.admit(self.link.rings.ledger_in.position() >= self.applied, cx);
        let (peer, id, id_bytes) = (self.rank(), notice.id, notice.id_bytes.map(Box::from));
        Some(Some(if admitted {
            Event::Remote { peer, id, id_bytes, len: notice.len }
        } else {
            let error = error!(
                InvalidKey,
                "rank {peer}'s operation with id {id} names a region that this rank has released"
            );
            Event::Rejected { peer, id, id_bytes, error: error.with_peer(peer) }
        }))
    }

    /// As [`take_notice`](Self::take_notice). The inner `None` means that more pieces follow.
    fn take_message(&mut self, record: Record, cx: &Context) -> Option<Option<Event>> {
        let (id, total) = (record.body.get(0), record.body.get(1) as usize);
        let len = record.len.checked_sub(SHORT_HEAD)?;
        if total > cx.limits.max_message || self.message.len() + len > total {
            return None;
        }
        // SAFETY: the bytes are inside the record, which the writer leaves alone.
        let piece = unsafe { std::slice::from_raw_parts(record.body.bytes(SHORT_HEAD), len) };
        let data = if len == total {
            Data::from_slice(piece)
        } else {
            if self.message.try_reserve_exact(total - self.message.len()).is_err() {
                self.fault = Some(super::post::no_memory(format_args!(
                    "take rank {}'s message of {total} bytes",
                    self.link.peer
                )));
                return None;
            }
            self.message.extend_from_slice(piece);
            if self.message.len() < total {
                return Some(None);
            }
            std::mem::take(&mut self.message).into()
        };
        Some(Some(Event::Message { peer: self.rank(), id, data: Payload(data) }))
    }

    /// Copies packed puts up to position `until` to their places, and leaves their ids waiting.
    /// This is why a flush needs nothing from the target's program.
    pub fn apply_ahead(&mut self, until: u64, cx: &Context) {
        let reader = &self.link.rings.ledger_in;
        let mut position = self.applied.max(reader.position());
        while let Some(record) = reader.ahead(position).filter(|_| position < until) {
            match Notice::parse(&record) {
                Some(notice) => _ = notice.admit(true, cx),
                None if record.kind == MESSAGE => {}
                None => break,
            }
            position += cells(record.len);
        }
        self.applied = position;
        self.open_run();
    }
}
