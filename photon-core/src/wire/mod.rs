//! Each kind of record, as a type that writes and parses itself. Words are 64 bits, in the CPU's
//! byte order. A parser gives `None` for what no peer can have meant.

pub(crate) mod collective;
pub mod control;
pub mod datagram;
pub mod ledger;
pub(crate) mod note;
pub(crate) mod runs;

pub(crate) use self::control::{Bulk, Control};
pub use self::ledger::room_for_id;
pub(crate) use self::ledger::{Carriage, Notice};
use crate::memory::Span;
use crate::ring::{MAX_BODY, Record, Writer};

/// The longest payload inside one record.
pub const MAX_PAYLOAD: usize = 2048;
/// The most that `PHOTON_MAX_ID` can be.
pub const MAX_ID: usize = 1024;

const _: () = assert!(ledger::GENERAL_HEAD + MAX_ID + MAX_PAYLOAD <= MAX_BODY);

/// What the sender of a rendezvous says of its bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Offer {
    /// The sender's name for the transfer.
    pub number: u32,
    pub len: usize,
    /// Where they are in the sender's process, or 0 if they are not to be read there.
    pub address: u64,
    /// The offset and the length of the pages of its arena that hold them, or zeros.
    pub pages: [u64; 2],
    /// Where in those pages they are.
    pub offset: u64,
    /// Whether the address holds, and the pages are being filled, only while the bytes are on loan.
    pub lent: bool,
}

impl Offer {
    const WORDS: usize = 6;

    /// A record's words: two of its own, and then the offer's.
    fn behind(self, [first, second]: [u64; 2]) -> [u64; 2 + Self::WORDS] {
        let Self { number, len, address, pages, offset, lent } = self;
        let name = u64::from(number) | u64::from(lent) << 32;
        [first, second, name, len as u64, address, pages[0], pages[1], offset]
    }

    /// The one behind the first two words of a record.
    fn parse(record: &Record) -> Option<Self> {
        (record.len >= 8 * (2 + Self::WORDS)).then_some(())?;
        let [name, len, address, start, size, offset] =
            std::array::from_fn(|at| record.body.get(2 + at));
        (len > 0 && (size == 0 || offset.checked_add(len)? <= size)).then_some(())?;
        let (number, lent) = (name as u32, name >> 32 != 0);
        Some(Self { number, len: len as usize, address, pages: [start, size], offset, lent })
    }
}

/// Publishes a record of some words and a payload.
#[inline(always)]
fn write(ring: &mut Writer, kind: u8, aux: u32, words: &[u64], payload: Span<'_>) {
    assert!(payload.len <= MAX_PAYLOAD);
    let (slot, head) = (ring.slot(), size_of_val(words));
    let to = slot.bytes(head);
    // A reader keeps taking the header's cache line back, so that is written last and in one go.
    let (first, rest) = payload.split_at(to.addr().wrapping_neg() % 64);
    // SAFETY: a slot has room for a few words and the longest payload.
    unsafe {
        if rest.len > 0 {
            rest.copy_to(to.add(first.len));
        }
        if first.len > 0 {
            first.copy_to(to);
        }
    }
    slot.set(words.iter().copied());
    ring.publish(kind, head + payload.len, aux);
}

/// What follows the first `head` bytes of a body. The record stays unconsumed while it is in use.
#[inline(always)]
fn tail_slice(record: &Record, head: usize) -> Option<&[u8]> {
    let len = record.len.checked_sub(head)?;
    // SAFETY: the bytes are inside the record, which the writer leaves alone.
    Some(unsafe { std::slice::from_raw_parts(record.body.bytes(head), len) })
}

fn tail(record: &Record, head: usize) -> Option<Span<'_>> {
    tail_slice(record, head).map(Span::of_slice)
}
