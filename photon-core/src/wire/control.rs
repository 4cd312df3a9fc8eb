//! The kinds of record in a control ring, which the library serves unasked.
#![expect(missing_docs, reason = "the variants of `Control` say what they are")]

use super::{tail, write};
use crate::Amo;
use crate::backend::RemotePlace;
use crate::memory::Span;
use crate::number::{NumberType, Reduction};
use crate::ring::{Record, Writer, cells};

pub const RKEY_QUERY: u8 = 1;
pub const RKEY: u8 = 2;
pub const WRITE: u8 = 3;
pub const SCATTER: u8 = 4;
pub const READ: u8 = 5;
pub const DATA: u8 = 6;
pub const GATHER: u8 = 7;
pub const ATOMIC: u8 = 8;
pub const FLUSH: u8 = 9;
pub const BYE: u8 = 10;
pub const DONE: u8 = 11;
pub const REFUSED: u8 = 12;
pub const COLLECTIVE: u8 = 13;
/// An atomic with one operand, in one cell. Its code is the low byte of the word that has the offset.
pub const UPDATE: u8 = 14;
pub const ACCUMULATE: u8 = 15;
pub const DROPPED: u8 = 16;
pub const PUSH: u8 = 17;
pub const URGE: u8 = 18;
pub const CLEAR: u8 = 19;
pub const STREAM: u8 = 20;
pub const LANDED: u8 = 21;
pub const FIN: u8 = 22;
pub const WINDOW_QUERY: u8 = 23;
pub const WINDOW: u8 = 24;
pub const WINDOW_RETURN: u8 = 25;
pub const DEFER: u8 = 26;
pub const DATAGRAMS: u8 = 27;
pub const RECALL: u8 = 28;
pub const RECALLED: u8 = 29;
/// In a kind: its bytes are in the bounce ring, and its last word says where.
pub const BOUNCED: u8 = 32;

/// The number of a command that wants no reply.
pub const UNANSWERED: u32 = u32::MAX;
/// That of one whose operation has no id and has ended. Only a refusal is reported.
pub const NAMELESS: u32 = u32::MAX - 1;

/// A *command* to the target's CPU, its reply, or a step of a rendezvous. The body is the fields in this
/// order, and aux is the number that the initiator gave the command or the transfer.
#[derive(Clone, Copy)]
pub(crate) enum Control<'a> {
    /// Asks for a region's bounds and its name on the device.
    RkeyQuery { handle: u64 },
    /// Asks for a copy into a region.
    Write { handle: u64, offset: u64, bulk: Bulk<'a> },
    /// The same for [runs](super::runs) with their bytes.
    Scatter { handle: u64, bulk: Bulk<'a> },
    /// Asks for a copy out of a region.
    Read { handle: u64, offset: u64, len: usize },
    /// The same for runs.
    Gather { handle: u64, runs: Span<'a> },
    /// Asks for an atomic. The operation takes three words.
    Atomic { handle: u64, offset: u64, op: Amo },
    /// Asks for an accumulate. The operation takes one word.
    Accumulate { handle: u64, offset: u64, op: (NumberType, Reduction), bulk: Bulk<'a> },
    /// Asks that eager puts up to a ledger position be placed. After a `bye` the sender finalizes.
    Flush { position: u64, bye: bool },
    /// Answers a query.
    Rkey { address: u64, len: u64, device: RemotePlace },
    /// The next bytes for a read or a gather.
    Data(Bulk<'a>),
    /// The command is done. An atomic's old value comes with it.
    Done(u64),
    /// The command named no live region.
    Refused,
    /// Nor did so many nameless ones, the last of them with this handle.
    Dropped { handle: u64, count: u64 },
    /// The next bytes of a message of `total` bytes, whose ledger record follows.
    Push { total: usize, bulk: Bulk<'a> },
    /// Asks that the messages on offer up to a ledger position be fetched ahead of the program's probes.
    Urge { position: u64 },
    /// Answers that an offer, and those behind it, have to wait for the program.
    Defer,
    /// Asks for an offer's bytes from an offset on. They may be written straight to the place.
    Clear { from: usize, place: Option<RemotePlace> },
    /// The next of those bytes.
    Stream(Bulk<'a>),
    /// They have all been written to the place.
    Landed,
    /// The receiver has no more use for an offer.
    Fin,
    /// Asks for a bounce ring over a network.
    WindowQuery,
    /// Grants one, or does not.
    Window(Option<RemotePlace>),
    /// Gives it back.
    WindowReturn,
    /// Brings [packets](super::datagram), and wants no reply.
    Datagrams(Span<'a>),
    /// Asks that a released region's name on the device be forgotten.
    Recall { handle: u64 },
    /// It is, and the device holds no transfer with it.
    Recalled,
}

/// Bytes that a control record brings.
#[derive(Clone, Copy)]
pub(crate) enum Bulk<'a> {
    /// At the end of its body.
    Inline(Span<'a>),
    /// At this offset of the bounce ring.
    Bounced { at: usize, len: usize },
}

impl Bulk<'_> {
    #[inline(always)]
    pub fn len(self) -> usize {
        match self {
            Self::Inline(bytes) => bytes.len,
            Self::Bounced { len, .. } => len,
        }
    }
}

impl<'a> Control<'a> {
    /// Calls `with` on its kind, its aux, its words and its payload.
    #[inline(always)]
    fn encode<T>(self, number: u32, with: impl FnOnce(u8, u32, &[u64], Span<'a>) -> T) -> T {
        let none = Span::of_slice(&[]);
        macro_rules! record {
            ($kind:expr, [$($word:expr),*]) => {
                with($kind, number, &[$($word),*], none)
            };
            ($kind:expr, [$($word:expr),*], $bulk:expr) => {
                match $bulk {
                    Bulk::Inline(bytes) => with($kind, number, &[$($word),*], bytes),
                    Bulk::Bounced { at, len } => record!($kind | BOUNCED, [$($word,)* (at << 32 | len) as u64]),
                }
            };
        }
        match self {
            Self::RkeyQuery { handle } => record!(RKEY_QUERY, [handle]),
            Self::Write { handle, offset, bulk } => record!(WRITE, [handle, offset], bulk),
            Self::Scatter { handle, bulk } => record!(SCATTER, [handle], bulk),
            Self::Read { handle, offset, len } => record!(READ, [handle, offset, len as u64]),
            Self::Gather { handle, runs } => with(GATHER, number, &[handle], runs),
            Self::Atomic { handle, offset, op } => match op.encode() {
                [code, operand, 0] if offset >> 56 == 0 => {
                    record!(UPDATE, [handle, offset << 8 | code, operand])
                }
                [code, first, second] => record!(ATOMIC, [handle, offset, code, first, second]),
            },
            Self::Accumulate { handle, offset, op: (of, op), bulk } => {
                record!(ACCUMULATE, [handle, offset, (of as u64) << 8 | op as u64], bulk)
            }
            Self::Flush { position, bye } => record!(if bye { BYE } else { FLUSH }, [position]),
            Self::Rkey { address, len, device: RemotePlace { address: start, key } } => {
                record!(RKEY, [address, len, start, key[0], key[1]])
            }
            Self::Data(bulk) => record!(DATA, [], bulk),
            Self::Done(value) => record!(DONE, [value]),
            Self::Refused => record!(REFUSED, []),
            Self::Dropped { handle, count } => record!(DROPPED, [handle, count]),
            Self::Push { total, bulk } => record!(PUSH, [total as u64], bulk),
            Self::Urge { position } => record!(URGE, [position]),
            Self::Defer => record!(DEFER, []),
            Self::Clear { from, place: None } => record!(CLEAR, [from as u64]),
            Self::Clear { from, place: Some(RemotePlace { address, key }) } => {
                record!(CLEAR, [from as u64, address, key[0], key[1]])
            }
            Self::Stream(bulk) => record!(STREAM, [], bulk),
            Self::Landed => record!(LANDED, []),
            Self::Fin => record!(FIN, []),
            Self::WindowQuery => record!(WINDOW_QUERY, []),
            Self::Window(None) => record!(WINDOW, []),
            Self::Window(Some(RemotePlace { address, key })) => {
                record!(WINDOW, [address, key[0], key[1]])
            }
            Self::WindowReturn => record!(WINDOW_RETURN, []),
            Self::Datagrams(packets) => with(DATAGRAMS, number, &[], packets),
            Self::Recall { handle } => record!(RECALL, [handle]),
            Self::Recalled => record!(RECALLED, []),
        }
    }

    #[inline(always)]
    pub fn cells(self, number: u32) -> u64 {
        self.encode(number, |_, _, words, payload| cells(size_of_val(words) + payload.len))
    }

    /// Publishes it. The ring has room for it.
    #[inline(always)]
    pub fn write(self, ring: &mut Writer, number: u32) {
        self.encode(
            number,
            #[inline(always)]
            |kind, aux, words, payload| write(ring, kind, aux, words, payload),
        );
    }

    /// With its number.
    #[inline(always)]
    pub fn parse(record: &'a Record) -> Option<(Self, u32)> {
        let word = |index: usize| (8 * index < record.len).then(|| record.body.get(index));
        let bulk = |head: usize| match record.kind & BOUNCED {
            0 => tail(record, 8 * head).map(Bulk::Inline),
            _ => word(head)
                .map(|word| Bulk::Bounced { at: (word >> 32) as usize, len: word as u32 as usize }),
        };
        let place =
            |at| Some(RemotePlace { address: word(at)?, key: [word(at + 1)?, word(at + 2)?] });
        let control = match record.kind & !BOUNCED {
            RKEY_QUERY => Self::RkeyQuery { handle: word(0)? },
            WRITE => Self::Write { handle: word(0)?, offset: word(1)?, bulk: bulk(2)? },
            SCATTER => Self::Scatter { handle: word(0)?, bulk: bulk(1)? },
            READ => Self::Read { handle: word(0)?, offset: word(1)?, len: word(2)? as usize },
            GATHER => Self::Gather { handle: word(0)?, runs: tail(record, 8)? },
            ATOMIC => {
                let op = Amo::decode([word(2)?, word(3)?, word(4)?])?;
                Self::Atomic { handle: word(0)?, offset: word(1)?, op }
            }
            UPDATE => {
                let op = Amo::decode([word(1)? & 0xff, word(2)?, 0])?;
                Self::Atomic { handle: word(0)?, offset: word(1)? >> 8, op }
            }
            ACCUMULATE => {
                let code = word(2)? as usize;
                let op = (*NumberType::ALL.get(code >> 8)?, *Reduction::ALL.get(code & 0xff)?);
                Self::Accumulate { handle: word(0)?, offset: word(1)?, op, bulk: bulk(3)? }
            }
            kind @ (FLUSH | BYE) => Self::Flush { position: word(0)?, bye: kind == BYE },
            RKEY => Self::Rkey { address: word(0)?, len: word(1)?, device: place(2)? },
            DATA => Self::Data(bulk(0)?),
            DONE => Self::Done(word(0)?),
            REFUSED => Self::Refused,
            DROPPED => Self::Dropped { handle: word(0)?, count: word(1)? },
            PUSH => Self::Push { total: word(0)? as usize, bulk: bulk(1)? },
            URGE => Self::Urge { position: word(0)? },
            DEFER => Self::Defer,
            CLEAR => Self::Clear { from: word(0)? as usize, place: place(1) },
            STREAM => Self::Stream(bulk(0)?),
            LANDED => Self::Landed,
            FIN => Self::Fin,
            WINDOW_QUERY => Self::WindowQuery,
            WINDOW => Self::Window(place(0)),
            WINDOW_RETURN => Self::WindowReturn,
            DATAGRAMS => Self::Datagrams(tail(record, 0)?),
            RECALL => Self::Recall { handle: word(0)? },
            RECALLED => Self::Recalled,
            _ => return None,
        };
        Some((control, record.aux))
    }
}
