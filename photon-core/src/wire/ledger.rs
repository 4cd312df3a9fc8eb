//! The kinds of record in a ledger, which wait until the program probes.

use super::{MAX_PAYLOAD, Offer, tail, tail_slice, write};
use crate::memory::Span;
use crate::notify::Id;
use crate::ring::{MAX_BODY, Record, Writer, cells};

/// A put with its payload. Body: id, handle, payload. Aux: the offset in the region.
pub const EAGER: u8 = 1;
/// An id whose payload, if any, is in place. Body: id, handle or 0, length.
pub const PLACED: u8 = 2;
/// What those two cannot say. Body: id, handle or 0, length, argument, the id's bytes, payload.
/// Aux: the number of id bytes, and the flags below.
pub const GENERAL: u8 = 3;
/// A fragment of a message. Body: id, the whole length, the tag if aux is 1, the next bytes.
pub const MESSAGE: u8 = 4;
/// A message that went through the control ring. Body: id, tag, length, the position where it ended,
/// and padding, which bounds how many such messages a ledger holds.
pub const PUSHED: u8 = 5;
/// A message that waits at its sender. Body: id, tag, offer.
pub const OFFER: u8 = 6;

/// The id is a byte string.
pub const BYTE_ID: u32 = 1 << 16;
/// The payload follows; the argument is its offset in the region.
pub const WITH_PAYLOAD: u32 = 1 << 17;
/// The payload went through the control ring; the argument is the position where it ended.
pub const AFTER_CONTROL: u32 = 1 << 18;

/// The bytes before the payload of [`EAGER`], and of a [`MESSAGE`] without a tag.
pub const SHORT_HEAD: usize = 16;
/// The bytes before the id's bytes in [`GENERAL`].
pub const GENERAL_HEAD: usize = 32;

/// The ledger bytes that a record takes whose id is a string of `len` bytes.
pub fn room_for_id(len: usize) -> usize {
    cells(GENERAL_HEAD + len) as usize * crate::ring::CELL
}

/// A remote id, and how its operation's bytes get to the region `handle`.
#[derive(Clone, Copy)]
pub(crate) struct Notice<'a> {
    pub id: Id<'a>,
    pub handle: u64,
    pub len: usize,
    pub carriage: Carriage<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Carriage<'a> {
    /// They are in the record, and belong at this offset.
    Eager(Span<'a>, u64),
    /// They are in place.
    Placed,
    /// They are in place once the control ring is served up to this position.
    AfterControl(u64),
}

impl<'a> Notice<'a> {
    /// The cells of the shortest record that says it all.
    #[inline(always)]
    pub fn cells(&self) -> u64 {
        let id_len = self.id.bytes().map_or(0, <[u8]>::len);
        cells(match (self.id, self.carriage) {
            (Id::Value(_), Carriage::Eager(_, ..=0xffff_ffff)) => SHORT_HEAD + self.len,
            (Id::Value(_), Carriage::Placed) => 24,
            (_, Carriage::Eager(..)) => GENERAL_HEAD + id_len + self.len,
            _ => GENERAL_HEAD + id_len,
        })
    }

    /// Publishes that record. The ring has room for it.
    #[inline(always)]
    pub fn write(&self, ring: &mut Writer) {
        let (&Self { id, handle, len, .. }, none) = (self, Span::of_slice(&[]));
        let (flag, argument, payload) = match (id, self.carriage) {
            (Id::Value(id), Carriage::Eager(payload, offset @ ..=0xffff_ffff)) => {
                return write(ring, EAGER, offset as u32, &[id, handle], payload);
            }
            (Id::Value(id), Carriage::Placed) => {
                return write(ring, PLACED, 0, &[id, handle, len as u64], none);
            }
            (_, Carriage::Eager(payload, offset)) => (WITH_PAYLOAD, offset, payload),
            (_, Carriage::Placed) => (0, 0, none),
            (_, Carriage::AfterControl(position)) => (AFTER_CONTROL, position, none),
        };
        let (slot, name) = (ring.slot(), Span::of_slice(id.bytes().unwrap_or_default()));
        let body = GENERAL_HEAD + name.len + payload.len;
        assert!(body <= MAX_BODY);
        // SAFETY: a slot has room for the longest body.
        unsafe {
            name.copy_to(slot.bytes(GENERAL_HEAD));
            payload.copy_to(slot.bytes(GENERAL_HEAD + name.len));
        }
        slot.set([id.value(), handle, len as u64, argument]);
        let named = if id.bytes().is_some() { BYTE_ID } else { 0 };
        ring.publish(GENERAL, body, name.len as u32 | named | flag);
    }

    #[inline(always)]
    pub fn parse(record: &'a Record) -> Option<Self> {
        let Record { kind, aux, body, .. } = *record;
        let (mut id, handle) = (Id::Value(body.get(0)), body.get(1));
        let (len, carriage) = match kind {
            EAGER => {
                let payload = tail(record, SHORT_HEAD)?;
                (payload.len, Carriage::Eager(payload, aux.into()))
            }
            PLACED => (body.get(2) as usize, Carriage::Placed),
            GENERAL => {
                let (id_len, len) = (usize::from(aux as u16), body.get(2) as usize);
                let payload = tail(record, GENERAL_HEAD + id_len)?;
                if aux & BYTE_ID != 0 {
                    id = Id::Bytes(&tail_slice(record, GENERAL_HEAD)?[..id_len]);
                }
                let (expected, carriage) = match aux {
                    _ if aux & WITH_PAYLOAD != 0 => (len, Carriage::Eager(payload, body.get(3))),
                    _ if aux & AFTER_CONTROL != 0 => (0, Carriage::AfterControl(body.get(3))),
                    _ => (0, Carriage::Placed),
                };
                (payload.len == expected).then_some((len, carriage))?
            }
            _ => return None,
        };
        Some(Self { id, handle, len, carriage })
    }
}

/// What a message comes with.
#[derive(Clone, Copy, Default)]
pub(crate) struct Envelope {
    pub id: u64,
    pub tag: u64,
    pub len: usize,
}

/// How a message's bytes come.
#[derive(Clone, Copy)]
pub(crate) enum Contents<'a> {
    /// The next of them are in the record.
    Fragment(Span<'a>),
    /// They are here once the control ring is served up to this position.
    Pushed(u64),
    Offered(Offer),
}

impl Envelope {
    pub const PUSHED_CELLS: u64 = cells(MAX_PAYLOAD);
    pub const OFFER_CELLS: u64 = cells(8 * (2 + Offer::WORDS));

    /// The cells of a fragment of `len` bytes.
    #[inline(always)]
    pub fn fragment_cells(&self, len: usize) -> u64 {
        cells(SHORT_HEAD + 8 * usize::from(self.tag != 0) + len)
    }

    /// Those of all its fragments.
    #[inline(always)]
    pub fn cells(&self) -> u64 {
        let whole = self.len.saturating_sub(1) / MAX_PAYLOAD;
        whole as u64 * self.fragment_cells(MAX_PAYLOAD)
            + self.fragment_cells(self.len - whole * MAX_PAYLOAD)
    }

    /// Publishes a record. The ring has room for it.
    #[inline(always)]
    pub fn write(&self, contents: Contents<'_>, ring: &mut Writer) {
        let (&Self { id, tag, len }, none) = (self, Span::of_slice(&[]));
        match contents {
            Contents::Fragment(bytes) if tag == 0 => {
                write(ring, MESSAGE, 0, &[id, len as u64], bytes)
            }
            Contents::Fragment(bytes) => write(ring, MESSAGE, 1, &[id, len as u64, tag], bytes),
            Contents::Pushed(position) => {
                ring.slot().set([id, tag, len as u64, position]);
                ring.publish(PUSHED, MAX_PAYLOAD, 0);
            }
            Contents::Offered(offer) => write(ring, OFFER, 0, &offer.behind([id, tag]), none),
        }
    }

    #[inline(always)]
    pub fn parse(record: &Record) -> Option<(Self, Contents<'_>)> {
        let word = |index| record.body.get(index);
        let (tag, len, contents) = match (record.kind, record.aux) {
            (MESSAGE, 0) => (0, word(1), Contents::Fragment(tail(record, SHORT_HEAD)?)),
            (MESSAGE, 1) => (word(2), word(1), Contents::Fragment(tail(record, SHORT_HEAD + 8)?)),
            (PUSHED, _) if record.len == MAX_PAYLOAD => {
                (word(1), word(2), Contents::Pushed(word(3)))
            }
            (OFFER, _) => Offer::parse(record)
                .map(|offer| (word(1), offer.len as u64, Contents::Offered(offer)))?,
            _ => return None,
        };
        Some((Self { id: word(0), tag, len: len as usize }, contents))
    }
}
