//! The tokens, immediates and status words of a link's writes.
//!
//! The *notify* type of RCQ code moves the ledger's arrival mark to the cursor. In the 64-bit form, its lead
//! bit says that the short cursor is the control ring's mark. The *data* type is the library's own traffic: with the lead bit a wireup, with the flag bit a status block, and with
//! neither the control ring's mark. A device without immediates gets the marks in the status block,
//! which its target has to look at.

use crate::backend::{Immediate, Token};
use crate::rcq::{Code32, Code64, Cursor};

/// The words of a status block: two credits, two marks, the window's credit, and a count of the blocks
/// sent.
pub const STATUS_WORDS: usize = 6;

/// A token is a rank and a number. A link's own writes take the top numbers, and fragments the rest.
pub fn token(peer: usize, number: u32) -> Token {
    (peer as u64) << 32 | u64::from(number)
}

/// The kinds of write that a link makes. At most one of each awaits its report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteKind {
    Ledger,
    Control,
    /// To a window. It has no code, and is noticed with the control records that follow it.
    Bounce,
    Status,
    Wireup,
    /// Without immediates: raises the mailbox's flag behind a wireup.
    WireupFlag,
}

impl WriteKind {
    pub fn number(self) -> u32 {
        !(self as u32)
    }

    pub fn of_number(number: u32) -> Option<Self> {
        use WriteKind::*;
        let all = [Ledger, Control, Bounce, Status, Wireup, WireupFlag];
        all.get(!number as usize).copied()
    }

    #[inline(always)]
    pub fn of_code(code: Code32) -> Self {
        match code {
            Code32 { notify: true, .. } => Self::Ledger,
            Code32 { packed: true, .. } => Self::Wireup,
            Code32 { two_puts: true, .. } => Self::Status,
            _ => Self::Control,
        }
    }

    #[inline(always)]
    pub fn immediate(self, rank: usize, position: u64, width: Immediate) -> Option<u64> {
        let low = Code32 {
            notify: self == Self::Ledger,
            packed: self == Self::Wireup,
            two_puts: self == Self::Status,
            cursor: Cursor::wrapping(position),
            rank: rank as u16,
        };
        match width {
            Immediate::None => None,
            Immediate::Bits32 => Some(low.encode().into()),
            Immediate::Bits64 => Some(Code64 { low, cursor: position as u32 }.encode()),
        }
    }
}

/// The immediate that moves both marks.
pub fn both_marks(rank: usize, ledger: u64, control: u64) -> u64 {
    let (cursor, rank) = (Cursor::wrapping(control), rank as u16);
    let low = Code32 { notify: true, packed: true, two_puts: false, cursor, rank };
    Code64 { low, cursor: ledger as u32 }.encode()
}

/// A counter beside its complement, so that a torn word is not taken for a whole one.
pub fn guard(value: u64) -> u64 {
    u64::from(value as u32) | !value << 32
}

/// The counter in a guarded word: the first value from `known` on that has those low bits.
pub fn unguard(word: u64, known: u64) -> Option<u64> {
    (guard(word) == word).then(|| known + u64::from((word as u32).wrapping_sub(known as u32)))
}
