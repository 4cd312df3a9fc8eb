//! Writing ledger records, in posting order.

use super::Context;
use super::link::Medium;
use super::op::{Action, Op, RecordState};
use super::peer::Peer;
use crate::memory::copy;
use crate::record::MAX_PAYLOAD;
use crate::record::ledger::*;
use crate::ring::{Writer, cells};

/// Writes a record of one of the two kinds whose payload follows two words.
///
/// # Safety
/// The ledger has room, and `len` bytes at `from`, at most [`MAX_PAYLOAD`], are readable.
#[inline(always)]
pub unsafe fn write_short(
    ledger: &mut Writer,
    (kind, aux): (u8, u32),
    head: [u64; 2],
    from: *const u8,
    len: usize,
) {
    let slot = ledger.slot();
    let to = slot.bytes(SHORT_HEAD);
    // A reader keeps taking the header's cache line back, so that is written last and in one go.
    let first = len.min(to.addr().wrapping_neg() % 64);
    // SAFETY: the caller's.
    unsafe {
        if first < len {
            copy(from.add(first), to.add(first), len - first);
        }
        copy(from, to, first);
    }
    slot.set(head);
    ledger.publish(kind, SHORT_HEAD + len, aux);
}

/// Writes the record of an id whose payload is in place. The ledger has room.
#[inline(always)]
pub fn write_placed(ledger: &mut Writer, id: u64, handle: u64, len: usize) {
    ledger.slot().set([id, handle, len as u64]);
    ledger.publish(PLACED, PLACED_LEN, 0);
}

impl Peer {
    /// Writes the records whose turn has come, and drops those of failed operations.
    pub fn write_records(&mut self, cx: &mut Context) {
        let ordered = matches!(self.link.medium, Medium::Far(_))
            && cx.far.as_ref().is_some_and(|far| far.capabilities.ordered_writes);
        while let Some(&id) = self.records.front() {
            let op = &mut self.ops[id];
            if let Some(error) = &self.gone {
                op.fail(error.clone());
            }
            if op.error.is_none() {
                // Where writes land in order, a record can follow its payload at once.
                let follows = ordered && op.action == Action::Put;
                if !op.issued || op.signal.is_some() || (op.pending > 0 && !follows) {
                    return;
                }
                if !self.write_record(id, cx) {
                    return;
                }
            }
            self.records.pop_front();
            self.ops[id].record = RecordState::Done;
            self.settle(id, cx);
        }
    }

    fn has_ledger_room(&mut self, len: usize) -> bool {
        let fits = |peer: &Self| cells(len) <= peer.link.rings.ledger_out.room();
        fits(self) || (self.collect_credit() && fits(self))
    }

    /// Whether a payload of `len` bytes may take room in the ledger.
    pub fn can_spare(&mut self, len: usize, cx: &Context) -> bool {
        let fits =
            |peer: &Self| peer.reserved + cells(cx.spare) <= peer.link.rings.ledger_out.room();
        cx.spare == 0
            || SHORT_HEAD + len <= GENERAL_HEAD
            || fits(self)
            || (self.collect_credit() && fits(self))
    }

    /// Returns false if there is no room for all of it yet.
    fn write_record(&mut self, id: usize, cx: &mut Context) -> bool {
        if self.ops[id].action == Action::Message {
            return self.write_message(id, cx);
        }
        let form = Form::of(&self.ops[id]);
        if !self.has_ledger_room(form.body_len) {
            return false;
        }
        let op = &mut self.ops[id];
        form.write(op, &mut self.link.rings.ledger_out);
        self.reserved -= std::mem::take(&mut op.cells);
        cx.activity += 1;
        *match op.action {
            _ if op.packed => &mut self.counters.packed,
            Action::Put if op.len > 0 => &mut self.counters.two_put,
            _ => &mut self.counters.id_only,
        } += 1;
        true
    }

    fn write_message(&mut self, id: usize, cx: &mut Context) -> bool {
        // A receiver that keeps pace must not keep this call going for the whole message.
        for _ in 0..256 {
            let len = (self.ops[id].len - self.ops[id].offset).min(MAX_PAYLOAD);
            if !self.has_ledger_room(SHORT_HEAD + len) {
                return false;
            }
            let op = &mut self.ops[id];
            let head = [op.remote.as_ref().map_or(0, |id| id.value), op.len as u64];
            let from = op.local(0).wrapping_add(op.offset);
            // SAFETY: there is room, and the operation holds the bytes.
            unsafe { write_short(&mut self.link.rings.ledger_out, (MESSAGE, 0), head, from, len) };
            op.offset += len;
            op.cells -= cells(SHORT_HEAD + len);
            self.reserved -= cells(SHORT_HEAD + len);
            cx.activity += 1;
            if op.offset == op.len {
                return true;
            }
        }
        false
    }
}

/// The shortest record that says all that an operation's has to.
struct Form {
    kind: u8,
    body_len: usize,
    handle: u64,
    offset: u64,
}

impl Form {
    fn of(op: &Op) -> Self {
        let region = op.segments.first().and_then(|segment| segment.region.as_ref());
        let (handle, offset) = region.map_or((0, 0), |(known, at)| (known.target.key[0], *at));
        let id_bytes = op.remote.as_ref().and_then(|id| id.bytes.as_deref());
        let payload = if op.packed { op.len } else { 0 };
        let (kind, body_len) = match id_bytes {
            None if op.packed && offset <= u32::MAX.into() => (PACKED, SHORT_HEAD + payload),
            None if !op.packed && op.served_until.is_none() => (PLACED, PLACED_LEN),
            _ => (GENERAL, GENERAL_HEAD + id_bytes.map_or(0, <[u8]>::len) + payload),
        };
        Self { kind, body_len, handle, offset }
    }

    /// The ledger has room for it.
    fn write(&self, op: &Op, ledger: &mut Writer) {
        let (id, id_bytes) =
            op.remote.as_ref().map_or((0, None), |id| (id.value, id.bytes.as_deref()));
        match self.kind {
            // SAFETY: there is room, and the operation holds the payload.
            PACKED => unsafe {
                let kind = (PACKED, self.offset as u32);
                write_short(ledger, kind, [id, self.handle], op.local(0), op.len);
            },
            PLACED => write_placed(ledger, id, self.handle, op.len),
            _ => {
                let (slot, bytes) = (ledger.slot(), id_bytes.unwrap_or_default());
                let (flag, argument) = match op.served_until {
                    _ if op.packed => (WITH_PAYLOAD, self.offset),
                    Some(position) => (AFTER_CONTROL, position),
                    None => (0, 0),
                };
                slot.set([id, self.handle, op.len as u64, argument]);
                // SAFETY: the body's length counts the id and the payload, which the operation holds.
                unsafe {
                    copy(bytes.as_ptr(), slot.bytes(GENERAL_HEAD), bytes.len());
                    if op.packed {
                        copy(op.local(0), slot.bytes(GENERAL_HEAD + bytes.len()), op.len);
                    }
                }
                let aux = bytes.len() as u32 | flag | if id_bytes.is_some() { BYTE_ID } else { 0 };
                ledger.publish(GENERAL, self.body_len, aux);
            }
        }
    }
}
