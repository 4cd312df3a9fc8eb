//! Collective messages, which take the control ring and want no reply.

use super::control::COLLECTIVE;
use super::{Bulk, Offer, tail, write};
use crate::memory::Span;
use crate::ring::{Record, Writer, cells};
use crate::{Error, ErrorKind};

/// How many low bits a [`Head::code`] has.
pub const CODE_BITS: u32 = 29;
/// The kinds of error that keep their kind on other members. The first stands for all others.
const KINDS: [ErrorKind; 8] = [
    ErrorKind::Transport,
    ErrorKind::PeerLost,
    ErrorKind::PeerLeft,
    ErrorKind::InvalidArgument,
    ErrorKind::Exhausted,
    ErrorKind::Timeout,
    ErrorKind::Revoked,
    ErrorKind::Deadlock,
];

pub fn code_of(error: &Error) -> u32 {
    KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0) as u32
}

pub fn error_of(code: u32, text: &[u8]) -> Error {
    Error::new(KINDS[code as usize % KINDS.len()], String::from_utf8_lossy(text))
}

/// The body starts with the key and the word, and aux is the form of the load above the code.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Head {
    /// Names the group.
    pub key: u64,
    /// These two describe the sender's call.
    pub code: u32,
    pub word: u64,
}

/// What a collective message brings.
#[derive(Clone, Copy)]
pub enum Load<'a> {
    /// All its bytes.
    Whole(Bulk<'a>),
    /// Bytes that follow unasked.
    Streamed(Offer),
    Offered(Offer),
    /// No bytes, because the call fails on all members. The code is the kind of error, and this its text.
    Objection(Span<'a>),
    /// The same for the group's later calls too. The word is the rank that it is about.
    Revoke(Span<'a>),
    /// A piece of a [note](super::note), which belongs to no call. The code is 1 if another follows.
    Note(Span<'a>),
}

impl Load<'_> {
    #[inline(always)]
    pub fn cells(&self) -> u64 {
        match self {
            Self::Whole(Bulk::Inline(bytes))
            | Self::Objection(bytes)
            | Self::Revoke(bytes)
            | Self::Note(bytes) => cells(16 + bytes.len),
            Self::Whole(_) => cells(24),
            _ => cells(8 * (2 + Offer::WORDS)),
        }
    }
}

impl Head {
    /// Publishes a message. The ring has room for it.
    #[inline(always)]
    pub fn write(self, load: Load<'_>, ring: &mut Writer) {
        let (words, none) = ([self.key, self.word], Span::of_slice(&[]));
        let aux = |form: u32| form << CODE_BITS | self.code;
        let (form, bytes) = match load {
            Load::Whole(Bulk::Inline(bytes)) => (0, bytes),
            Load::Whole(Bulk::Bounced { at, len }) => {
                return write(
                    ring,
                    COLLECTIVE,
                    aux(5),
                    &[self.key, self.word, (at << 32 | len) as u64],
                    none,
                );
            }
            Load::Objection(text) => (1, text),
            Load::Revoke(text) => (2, text),
            Load::Note(bytes) => (6, bytes),
            Load::Streamed(offer) => {
                return write(ring, COLLECTIVE, aux(3), &offer.behind(words), none);
            }
            Load::Offered(offer) => {
                return write(ring, COLLECTIVE, aux(4), &offer.behind(words), none);
            }
        };
        write(ring, COLLECTIVE, aux(form), &words, bytes);
    }

    #[inline(always)]
    pub fn parse(record: &Record) -> Option<(Self, Load<'_>)> {
        let load = match record.aux >> CODE_BITS {
            0 => Load::Whole(Bulk::Inline(tail(record, 16)?)),
            1 => Load::Objection(tail(record, 16)?),
            2 => Load::Revoke(tail(record, 16)?),
            3 => Load::Streamed(Offer::parse(record)?),
            4 => Load::Offered(Offer::parse(record)?),
            5 if record.len >= 24 => {
                let place = record.body.get(2);
                Load::Whole(Bulk::Bounced {
                    at: (place >> 32) as usize,
                    len: place as u32 as usize,
                })
            }
            6 => Load::Note(tail(record, 16)?),
            _ => return None,
        };
        let code = record.aux & ((1 << CODE_BITS) - 1);
        Some((Self { key: record.body.get(0), code, word: record.body.get(1) }, load))
    }
}
