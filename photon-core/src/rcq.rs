//! The immediate that a write hands to the target's remote completion queue.
//!
//! | bits | field |
//! | --- | --- |
//! | 63-32 | the whole cursor, in the 64-bit form |
//! | 31 | type: 0 data, 1 notify |
//! | 30 | lead: 0 ledger, 1 packed |
//! | 29 | flag: 0 one put, 1 two puts |
//! | 28-16 | the cursor, or its low 13 bits |
//! | 15-0 | the sender's rank |
//!
//! Data with both the lead and the flag is a proxy's notice, which never reaches the engine.

/// A position in a ledger that fits the 32-bit code, so that it cannot spill into the flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor(u16);

impl Cursor {
    /// One more than the largest cursor.
    pub const LIMIT: u64 = 1 << 13;

    /// The cursor `value`, if it fits.
    pub fn new(value: u64) -> Option<Self> {
        (value < Self::LIMIT).then_some(Self(value as u16))
    }

    /// The low 13 bits of `position`.
    pub fn wrapping(position: u64) -> Self {
        Self((position % Self::LIMIT) as u16)
    }

    /// Its value.
    pub fn get(self) -> u64 {
        self.0.into()
    }
}

/// The 32-bit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code32 {
    /// The type bit: ledger records have landed, as opposed to other data.
    pub notify: bool,
    /// The lead bit.
    pub packed: bool,
    /// The flag bit.
    pub two_puts: bool,
    /// The position in the ledger, in cells.
    pub cursor: Cursor,
    /// The sender.
    pub rank: u16,
}

impl Code32 {
    /// The bits on the wire.
    pub fn encode(self) -> u32 {
        u32::from(self.notify) << 31
            | u32::from(self.packed) << 30
            | u32::from(self.two_puts) << 29
            | u32::from(self.cursor.0) << 16
            | u32::from(self.rank)
    }

    /// The code that `bits` stand for.
    pub fn decode(bits: u32) -> Self {
        Self {
            notify: bits >> 31 & 1 == 1,
            packed: bits >> 30 & 1 == 1,
            two_puts: bits >> 29 & 1 == 1,
            cursor: Cursor::wrapping((bits >> 16).into()),
            rank: bits as u16,
        }
    }
}

/// The 64-bit code: the same low word, and a wider cursor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code64 {
    /// The low word.
    pub low: Code32,
    /// The position in the ledger, in cells.
    pub cursor: u32,
}

impl Code64 {
    /// The bits on the wire.
    pub fn encode(self) -> u64 {
        u64::from(self.cursor) << 32 | u64::from(self.low.encode())
    }

    /// The code that `bits` stand for.
    pub fn decode(bits: u64) -> Self {
        Self { low: Code32::decode(bits as u32), cursor: (bits >> 32) as u32 }
    }
}
