//! An operation that could not be finished in its post.

use std::sync::Arc;

use smallvec::SmallVec;

use super::keys::Known;
use super::lone::Lone;
use super::outcomes::Ending;
use super::staging::Staged;
use crate::memory::{Memory, Span};
use crate::notify::OwnedId;
use crate::record::{MAX_PAYLOAD, ledger};
use crate::ring::cells;
use crate::{AtomicOp, Error, RemoteAddress};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Put,
    Get,
    Atomic(AtomicOp),
    Message,
    /// Ends when all earlier operations have, and what they wrote is visible.
    Flush,
    /// A flush that holds back later operations.
    Fence,
    /// A flush that tells the peer that this rank leaves.
    Bye,
}

impl Action {
    pub fn is_flush(self) -> bool {
        matches!(self, Self::Flush | Self::Fence | Self::Bye)
    }
}

/// The local bytes of a segment.
pub enum Bytes {
    /// In registered memory, which the operation keeps alive.
    Held(*mut u8, Arc<Memory>),
    /// In a slice of a caller who blocks. No device is ever given it.
    Lent(*mut u8),
    /// At this offset in the operation's own copy.
    Copied(usize),
    /// An atomic whose result is only reported.
    Nowhere,
}

impl Bytes {
    /// The bytes of `span`, in place.
    pub fn of(span: Span<'_>) -> Self {
        match span.memory {
            Some(memory) => Self::Held(span.start, memory.clone()),
            None => Self::Lent(span.start),
        }
    }
}

/// One contiguous part of an operation.
pub struct Segment {
    pub bytes: Bytes,
    pub len: usize,
    pub place: RemoteAddress,
    /// The region, once its key is resolved, and the offset in it.
    pub region: Option<(Arc<Known>, u64)>,
}

/// How far an operation's ledger record has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RecordState {
    /// There is none, or it is written.
    Done,
    /// It joins the queue once the data has arrived, since it is not ordered.
    AfterData,
    /// It is in the peer's queue of records.
    Queued,
}

pub struct Op {
    pub action: Action,
    /// The posting order among one peer's operations.
    pub sequence: u64,
    pub segments: SmallVec<[Segment; 1]>,
    /// The copy of plain slices.
    pub copy: SmallVec<[u8; 32]>,
    /// The bytes to move.
    pub len: usize,
    /// The segments whose key is resolved.
    pub resolved: usize,
    /// The segment that is being issued, and how much of it has been.
    pub cursor: usize,
    pub offset: usize,
    /// Whether all the pieces have been issued, or no more will be.
    pub issued: bool,
    /// The pieces that have been issued and not ended.
    pub pending: usize,
    /// The atomic that follows a put, on the last segment.
    pub signal: Option<AtomicOp>,
    /// Whether the payload travels in the record.
    pub packed: bool,
    /// Where in the control ring its last served write ended.
    pub served_until: Option<u64>,
    pub record: RecordState,
    /// The ledger cells that it has yet to write.
    pub cells: u64,
    /// For a flush: the earlier operations that are still open.
    pub waits_for: usize,
    /// An atomic's old value; before that, the guess for a compare-swap loop.
    pub value: u64,
    pub error: Option<Error>,
    pub remote: Option<OwnedId>,
    pub ending: Ending,
}

impl Op {
    pub fn new(action: Action, ending: Ending, remote: Option<OwnedId>) -> Self {
        Self {
            action,
            sequence: 0,
            segments: SmallVec::new(),
            copy: SmallVec::new(),
            len: 0,
            resolved: 0,
            cursor: 0,
            offset: 0,
            issued: false,
            pending: 0,
            signal: None,
            packed: false,
            served_until: None,
            record: RecordState::Done,
            cells: 0,
            waits_for: 0,
            value: 0,
            error: None,
            remote,
            ending,
        }
    }

    /// The first local byte of segment `index`; null if it has none.
    pub fn local(&self, index: usize) -> *mut u8 {
        match self.segments[index].bytes {
            Bytes::Held(start, _) | Bytes::Lent(start) => start,
            Bytes::Copied(offset) => self.copy[offset..].as_ptr().cast_mut(),
            Bytes::Nowhere => std::ptr::null_mut(),
        }
    }

    /// Replaces the caller's plain slices with a copy.
    pub fn copy_slices(&mut self) {
        for segment in &mut self.segments {
            if let Bytes::Lent(start) = segment.bytes {
                segment.bytes = Bytes::Copied(self.copy.len());
                // SAFETY: this runs inside the post, which borrows the slice.
                self.copy
                    .extend_from_slice(unsafe { std::slice::from_raw_parts(start, segment.len) });
            }
        }
    }

    /// Whether it is a put that may travel in its record, if the region is so reached.
    pub fn may_pack(&self) -> bool {
        self.action == Action::Put
            && self.remote.is_some()
            && self.segments.len() == 1
            && self.signal.is_none()
            && (1..=MAX_PAYLOAD).contains(&self.len)
    }

    /// The most ledger cells that it will write: in its first record, and in all.
    pub fn cells_needed(&self) -> (u64, u64) {
        let Some(id) = &self.remote else { return (0, 0) };
        if self.action == Action::Message {
            let piece = |len| cells(ledger::SHORT_HEAD + len);
            let whole = (self.len / MAX_PAYLOAD) as u64 * piece(MAX_PAYLOAD);
            return (piece(self.len.min(MAX_PAYLOAD)), whole + piece(self.len % MAX_PAYLOAD));
        }
        let id_len = id.bytes.as_ref().map_or(0, |bytes| bytes.len());
        let one = cells(ledger::GENERAL_HEAD + id_len + if self.may_pack() { self.len } else { 0 });
        (one, one)
    }

    pub fn record_is_written(&self) -> bool {
        self.record == RecordState::Done && self.error.is_none()
    }

    /// Whether a device's compare-swap, standing in for another atomic, found `old` and has to be
    /// tried again.
    pub fn swap_missed(&self, old: u64) -> bool {
        match self.action {
            Action::Atomic(AtomicOp::Add(_) | AtomicOp::CompareSwap { .. }) => false,
            Action::Atomic(atomic) => old != self.value && atomic.outcome(old) != old,
            _ => false,
        }
    }

    /// Keeps an atomic's old value, and stores it where the caller wants it.
    pub fn take_value(&mut self, old: u64) {
        self.value = old;
        let result = self.local(self.cursor);
        if !result.is_null() {
            // SAFETY: the post checked that there are 8 bytes, which the operation holds.
            unsafe { result.cast::<u64>().write_unaligned(old) };
        }
    }

    /// Notes the first error.
    pub fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }
}

/// A request or a device operation that an operation waits for.
pub struct Piece {
    pub op: usize,
    pub kind: PieceKind,
}

pub enum PieceKind {
    /// A request that is a whole operation by itself.
    Lone(Lone),
    /// A device's read that is a whole operation by itself.
    Fetch(Lone),
    /// A key look-up.
    Key,
    /// A served write's acknowledgement.
    Ack,
    /// A served read, with the place and the number of the bytes still to come.
    Read { to: *mut u8, left: usize },
    /// A served atomic.
    Atomic,
    /// A flush request, which covers the peer's unflushed writes up to this count.
    Flush { covers: u64 },
    /// A device's transfer. Staged bytes that were read go on to their place.
    Device { staged: Option<Staged>, copy_out: Option<(*mut u8, usize)> },
    /// A device's atomic.
    DeviceAtomic { staged: Staged },
}

impl PieceKind {
    /// Whether the port ends it, and not the peer's reply.
    pub fn is_device(&self) -> bool {
        matches!(self, Self::Fetch(_) | Self::Device { .. } | Self::DeviceAtomic { .. })
    }

    /// The staging slot that it uses.
    pub fn staged(&self) -> Option<Staged> {
        match *self {
            Self::Device { staged, .. } => staged,
            Self::DeviceAtomic { staged } => Some(staged),
            _ => None,
        }
    }
}
