//! The kinds of record, and their bodies. Words are 64 bits, in the CPU's byte order.

/// Records of the ledger, which wait until the program probes.
pub mod ledger {
    /// A put with its payload. Body: id, handle, payload. Aux: the offset in the region.
    pub const PACKED: u8 = 1;
    /// An id whose payload, if any, is in place. Body: id, handle or 0, length.
    pub const PLACED: u8 = 2;
    /// What the two short forms cannot say. Body: id, handle or 0, length, argument, the id's
    /// bytes, payload. Aux: the number of id bytes, and the flags below.
    pub const GENERAL: u8 = 3;
    /// A piece of a message. Body: id, the whole length, the next bytes.
    pub const MESSAGE: u8 = 4;

    /// The id is a byte string.
    pub const BYTE_ID: u32 = 1 << 16;
    /// The payload follows; the argument is its offset in the region.
    pub const WITH_PAYLOAD: u32 = 1 << 17;
    /// The payload went through the control ring; the argument is the position where it ended.
    pub const AFTER_CONTROL: u32 = 1 << 18;

    /// The bytes before the payload of [`PACKED`] and [`MESSAGE`].
    pub const SHORT_HEAD: usize = 16;
    /// The length of [`PLACED`].
    pub const PLACED_LEN: usize = 24;
    /// The bytes before the id's bytes in [`GENERAL`].
    pub const GENERAL_HEAD: usize = 32;
}

/// Records of the control ring, which the library serves unasked. Aux is the number that the
/// initiator gave its request, and a reply repeats it.
pub mod control {
    /// Asks for a region's bounds and device key. Body: handle.
    pub const KEY: u8 = 1;
    /// Answers [`KEY`]. Body: address, length, the device's address and two key words.
    pub const KEY_FOUND: u8 = 2;
    /// Asks for a copy into a region. Body: handle, offset, payload.
    pub const WRITE: u8 = 3;
    /// The same, from the bounce buffer. Body: handle, offset, length.
    pub const WRITE_BOUNCED: u8 = 4;
    /// Asks for a copy out of a region. Body: handle, offset, length.
    pub const READ: u8 = 5;
    /// The next bytes for a [`READ`]. Body: payload.
    pub const DATA: u8 = 6;
    /// The same, in the bounce buffer. Body: length.
    pub const DATA_BOUNCED: u8 = 7;
    /// Asks for an atomic. Body: handle, offset, three words for the operation.
    pub const ATOMIC: u8 = 8;
    /// Asks that packed puts be copied to their places. Body: the ledger position to reach.
    pub const FLUSH: u8 = 9;
    /// A [`FLUSH`] after which the sender finalizes.
    pub const BYE: u8 = 10;
    /// The request is done. Body: an atomic's old value.
    pub const DONE: u8 = 11;
    /// The request named no live region.
    pub const REFUSED: u8 = 12;
    /// Part of a collective, which wants no reply. `engine::letters` has its form.
    pub const LETTER: u8 = 13;

    /// The aux of a write that wants no reply.
    pub const UNANSWERED: u32 = u32::MAX;
    /// The bytes before the payload of [`WRITE`].
    pub const WRITE_HEAD: usize = 16;
}

/// The longest payload inside one record.
pub const MAX_PAYLOAD: usize = 2048;

/// The most that `PHOTON_MAX_ID` can be.
pub const MAX_ID: usize = 1024;

const _: () = assert!(ledger::GENERAL_HEAD + MAX_ID + MAX_PAYLOAD <= crate::ring::MAX_BODY);
