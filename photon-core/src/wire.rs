//! Each kind of record, as a type that writes and parses itself. Words are 64 bits, in the CPU's
//! byte order. A parser gives `None` for what no peer can have meant.

use crate::AtomicOp;
use crate::backend::RemotePlace;
use crate::collective::Collective;
use crate::memory::Span;
use crate::notify::Id;
use crate::ring::{MAX_BODY, Record, Writer, cells};

/// The longest payload inside one record.
pub const MAX_PAYLOAD: usize = 2048;
/// The most that `PHOTON_MAX_ID` can be.
pub const MAX_ID: usize = 1024;

const _: () = assert!(ledger::GENERAL_HEAD + MAX_ID + MAX_PAYLOAD <= MAX_BODY);

/// The kinds of record in a ledger, which wait until the program probes.
pub mod ledger {
    /// A put with its payload. Body: id, handle, payload. Aux: the offset in the region.
    pub const EAGER: u8 = 1;
    /// An id whose payload, if any, is in place. Body: id, handle or 0, length.
    pub const PLACED: u8 = 2;
    /// What those two cannot say. Body: id, handle or 0, length, argument, the id's bytes, payload.
    /// Aux: the number of id bytes, and the flags below.
    pub const GENERAL: u8 = 3;
    /// A fragment of a message. Body: id, the whole length, the next bytes.
    pub const MESSAGE: u8 = 4;

    /// The id is a byte string.
    pub const BYTE_ID: u32 = 1 << 16;
    /// The payload follows; the argument is its offset in the region.
    pub const WITH_PAYLOAD: u32 = 1 << 17;
    /// The payload went through the control ring; the argument is the position where it ended.
    pub const AFTER_CONTROL: u32 = 1 << 18;

    /// The bytes before the payload of [`EAGER`] and [`MESSAGE`].
    pub const SHORT_HEAD: usize = 16;
    /// The bytes before the id's bytes in [`GENERAL`].
    pub const GENERAL_HEAD: usize = 32;
}

/// The ledger bytes that a record takes whose id is a string of `len` bytes.
pub fn room_for_id(len: usize) -> usize {
    cells(ledger::GENERAL_HEAD + len) as usize * crate::ring::CELL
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
            (Id::Value(_), Carriage::Eager(_, ..=0xffff_ffff)) => ledger::SHORT_HEAD + self.len,
            (Id::Value(_), Carriage::Placed) => 24,
            (_, Carriage::Eager(..)) => ledger::GENERAL_HEAD + id_len + self.len,
            _ => ledger::GENERAL_HEAD + id_len,
        })
    }

    /// Publishes that record. The ring has room for it.
    #[inline(always)]
    pub fn write(&self, ring: &mut Writer) {
        let (&Self { id, handle, len, .. }, none) = (self, Span::of_slice(&[]));
        let (flag, argument, payload) = match (id, self.carriage) {
            (Id::Value(id), Carriage::Eager(payload, offset @ ..=0xffff_ffff)) => {
                return write(ring, ledger::EAGER, offset as u32, &[id, handle], payload);
            }
            (Id::Value(id), Carriage::Placed) => {
                return write(ring, ledger::PLACED, 0, &[id, handle, len as u64], none);
            }
            (_, Carriage::Eager(payload, offset)) => (ledger::WITH_PAYLOAD, offset, payload),
            (_, Carriage::Placed) => (0, 0, none),
            (_, Carriage::AfterControl(position)) => (ledger::AFTER_CONTROL, position, none),
        };
        let (slot, name) = (ring.slot(), Span::of_slice(id.bytes().unwrap_or_default()));
        let body = ledger::GENERAL_HEAD + name.len + payload.len;
        assert!(body <= MAX_BODY);
        // SAFETY: a slot has room for the longest body.
        unsafe {
            name.copy_to(slot.bytes(ledger::GENERAL_HEAD));
            payload.copy_to(slot.bytes(ledger::GENERAL_HEAD + name.len));
        }
        slot.set([id.value(), handle, len as u64, argument]);
        let named = if id.bytes().is_some() { ledger::BYTE_ID } else { 0 };
        ring.publish(ledger::GENERAL, body, name.len as u32 | named | flag);
    }

    #[inline(always)]
    pub fn parse(record: &'a Record) -> Option<Self> {
        let Record { kind, aux, body, .. } = *record;
        let (mut id, handle) = (Id::Value(body.get(0)), body.get(1));
        let (len, carriage) = match kind {
            ledger::EAGER => {
                let payload = tail(record, ledger::SHORT_HEAD)?;
                (payload.len, Carriage::Eager(payload, aux.into()))
            }
            ledger::PLACED => (body.get(2) as usize, Carriage::Placed),
            ledger::GENERAL => {
                let (id_len, len) = (usize::from(aux as u16), body.get(2) as usize);
                let payload = tail(record, ledger::GENERAL_HEAD + id_len)?;
                if aux & ledger::BYTE_ID != 0 {
                    id = Id::Bytes(&tail_slice(record, ledger::GENERAL_HEAD)?[..id_len]);
                }
                let (expected, carriage) = match aux {
                    _ if aux & ledger::WITH_PAYLOAD != 0 => {
                        (len, Carriage::Eager(payload, body.get(3)))
                    }
                    _ if aux & ledger::AFTER_CONTROL != 0 => {
                        (0, Carriage::AfterControl(body.get(3)))
                    }
                    _ => (0, Carriage::Placed),
                };
                (payload.len == expected).then_some((len, carriage))?
            }
            _ => return None,
        };
        Some(Self { id, handle, len, carriage })
    }
}

/// The next bytes of a message of `total` bytes.
#[derive(Clone, Copy)]
pub(crate) struct MessageFragment<T> {
    pub id: u64,
    pub total: usize,
    pub bytes: T,
}

impl MessageFragment<Span<'_>> {
    pub fn cells(len: usize) -> u64 {
        cells(ledger::SHORT_HEAD + len)
    }

    /// Publishes it. The ring has room for it.
    pub fn write(&self, ring: &mut Writer) {
        write(ring, ledger::MESSAGE, 0, &[self.id, self.total as u64], self.bytes);
    }
}

impl<'a> MessageFragment<&'a [u8]> {
    pub fn parse(record: &'a Record) -> Option<Self> {
        let (id, total) = (record.body.get(0), record.body.get(1) as usize);
        Some(Self { id, total, bytes: tail_slice(record, ledger::SHORT_HEAD)? })
    }
}

/// The kinds of record in a control ring, which the library serves unasked.
pub mod control {
    #![expect(missing_docs, reason = "the variants of `Control` say what they are")]

    pub const RKEY_QUERY: u8 = 1;
    pub const RKEY: u8 = 2;
    pub const WRITE: u8 = 3;
    pub const WRITE_BOUNCED: u8 = 4;
    pub const READ: u8 = 5;
    pub const DATA: u8 = 6;
    pub const DATA_BOUNCED: u8 = 7;
    pub const ATOMIC: u8 = 8;
    pub const FLUSH: u8 = 9;
    pub const BYE: u8 = 10;
    pub const DONE: u8 = 11;
    pub const REFUSED: u8 = 12;
    pub const COLLECTIVE: u8 = 13;

    /// The number of a write that wants no reply.
    pub const UNANSWERED: u32 = u32::MAX;
}

/// A *command* to the target's CPU, or its reply. The body is the fields in this order, and aux is
/// the number that the initiator gave the command.
#[derive(Clone, Copy)]
pub(crate) enum Control<'a> {
    /// Asks for a region's bounds and its name on the device.
    RkeyQuery { handle: u64 },
    /// Asks for a copy into a region.
    Write { handle: u64, offset: u64, bulk: Bulk<'a> },
    /// Asks for a copy out of a region.
    Read { handle: u64, offset: u64, len: usize },
    /// Asks for an atomic. The operation takes three words.
    Atomic { handle: u64, offset: u64, op: AtomicOp },
    /// Asks that eager puts up to a ledger position be placed. After a `bye` the sender finalizes.
    Flush { position: u64, bye: bool },
    /// Answers a query.
    Rkey { address: u64, len: u64, device: RemotePlace },
    /// The next bytes for a read.
    Data(Bulk<'a>),
    /// The command is done. An atomic's old value comes with it.
    Done(u64),
    /// The command named no live region.
    Refused,
}

/// Bytes that a control record brings.
#[derive(Clone, Copy)]
pub(crate) enum Bulk<'a> {
    /// At the end of its body.
    Inline(Span<'a>),
    /// So many are next in the bounce ring.
    Bounced(usize),
}

impl Bulk<'_> {
    #[inline(always)]
    pub fn len(self) -> usize {
        match self {
            Self::Inline(bytes) => bytes.len,
            Self::Bounced(len) => len,
        }
    }
}

impl<'a> Control<'a> {
    /// Calls `with` on its kind, its words and its payload.
    #[inline(always)]
    fn encode<T>(self, with: impl FnOnce(u8, &[u64], Span<'a>) -> T) -> T {
        use control::*;
        let none = Span::of_slice(&[]);
        match self {
            Self::RkeyQuery { handle } => with(RKEY_QUERY, &[handle], none),
            Self::Write { handle, offset, bulk: Bulk::Inline(bytes) } => {
                with(WRITE, &[handle, offset], bytes)
            }
            Self::Write { handle, offset, bulk: Bulk::Bounced(len) } => {
                with(WRITE_BOUNCED, &[handle, offset, len as u64], none)
            }
            Self::Read { handle, offset, len } => with(READ, &[handle, offset, len as u64], none),
            Self::Atomic { handle, offset, op } => {
                let [code, first, second] = op.encode();
                with(ATOMIC, &[handle, offset, code, first, second], none)
            }
            Self::Flush { position, bye } => with(if bye { BYE } else { FLUSH }, &[position], none),
            Self::Rkey { address, len, device: RemotePlace { address: start, key } } => {
                with(RKEY, &[address, len, start, key[0], key[1]], none)
            }
            Self::Data(Bulk::Inline(bytes)) => with(DATA, &[], bytes),
            Self::Data(Bulk::Bounced(len)) => with(DATA_BOUNCED, &[len as u64], none),
            Self::Done(value) => with(DONE, &[value], none),
            Self::Refused => with(REFUSED, &[], none),
        }
    }

    #[inline(always)]
    pub fn cells(self) -> u64 {
        self.encode(|_, words, payload| cells(size_of_val(words) + payload.len))
    }

    /// Publishes it. The ring has room for it.
    #[inline(always)]
    pub fn write(self, ring: &mut Writer, number: u32) {
        self.encode(
            #[inline(always)]
            |kind, words, payload| write(ring, kind, number, words, payload),
        );
    }

    #[inline(always)]
    pub fn parse(record: &'a Record) -> Option<Self> {
        use control::*;
        let word = |index: usize| (8 * index < record.len).then(|| record.body.get(index));
        let bulk = |head: usize| match record.kind {
            WRITE | DATA => tail(record, 8 * head).map(Bulk::Inline),
            _ => Some(Bulk::Bounced(word(head)? as usize)),
        };
        Some(match record.kind {
            RKEY_QUERY => Self::RkeyQuery { handle: word(0)? },
            WRITE | WRITE_BOUNCED => {
                Self::Write { handle: word(0)?, offset: word(1)?, bulk: bulk(2)? }
            }
            READ => Self::Read { handle: word(0)?, offset: word(1)?, len: word(2)? as usize },
            ATOMIC => {
                let op = AtomicOp::decode([word(2)?, word(3)?, word(4)?])?;
                Self::Atomic { handle: word(0)?, offset: word(1)?, op }
            }
            FLUSH | BYE => Self::Flush { position: word(0)?, bye: record.kind == BYE },
            RKEY => {
                let device = RemotePlace { address: word(2)?, key: [word(3)?, word(4)?] };
                Self::Rkey { address: word(0)?, len: word(1)?, device }
            }
            DATA | DATA_BOUNCED => Self::Data(bulk(0)?),
            DONE => Self::Done(word(0)?),
            REFUSED => Self::Refused,
            _ => return None,
        })
    }
}

/// What a collective message is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// Opens an exchange, with as much of its load as fits one record.
    First,
    /// The rest. It is sent only once the receiver's own first message shows that it is ready.
    More,
    /// Stands in for a first message: members disagree on the call. The payload says how.
    Mismatch,
    /// Revokes the group, because the rank in the code has died. The payload says more.
    RevokeLost,
    /// The same, because that rank has finalized.
    RevokeLeft,
}

/// A collective message wants no reply. Its body is its group's key, the length of the sender's
/// call, and a payload. Its aux is the form, above the call's code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CollectiveHead {
    pub form: Form,
    pub code: u32,
    pub key: u64,
    pub len: usize,
}

impl CollectiveHead {
    pub fn cells(payload: &[u8]) -> u64 {
        cells(16 + payload.len())
    }

    /// Publishes it. The ring has room for it.
    pub fn write(self, ring: &mut Writer, payload: &[u8]) {
        let aux = (self.form as u32) << Collective::CODE_BITS | self.code;
        write(
            ring,
            control::COLLECTIVE,
            aux,
            &[self.key, self.len as u64],
            Span::of_slice(payload),
        );
    }

    #[inline(always)]
    pub fn parse(record: &Record) -> Option<(Self, &[u8])> {
        let forms = [Form::First, Form::More, Form::Mismatch, Form::RevokeLost, Form::RevokeLeft];
        let form = *forms.get((record.aux >> Collective::CODE_BITS) as usize)?;
        let code = record.aux & ((1 << Collective::CODE_BITS) - 1);
        let (key, len) = (record.body.get(0), record.body.get(1) as usize);
        Some((Self { form, code, key, len }, tail_slice(record, 16)?))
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
