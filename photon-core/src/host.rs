//! What the operating system offers the protocol: pages, time, fences, and neighbours' memory.

use std::ptr::NonNull;
use std::time::Duration;

use crate::backend::Refusal;
use crate::{Error, Result};

/// The longest message of datagrams to a neighbour. Its socket queues few messages, so a burst shares them.
pub const MAX_PARCEL: usize = 16 << 10;

/// Mapped memory, aligned to a page. Dropping it unmaps it.
///
/// # Safety
/// The bytes that were asked for stay readable and writable at `start` until it is dropped.
pub unsafe trait Pages: Send + Sync {
    /// The first byte.
    fn start(&self) -> NonNull<u8>;
}

/// Whose threads a heavy fence must reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// This process's.
    Process,
    /// Those of every rank on the host.
    Host,
}

/// A post or an event, for a timeline.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    /// What it is.
    pub name: &'static str,
    /// When a post began, by the host's clock. It has just returned.
    pub start: Option<Duration>,
    /// The endpoint's index.
    pub endpoint: usize,
    /// The peer, if it has one.
    pub peer: Option<usize>,
    /// Its length.
    pub bytes: Option<usize>,
    /// The local id and the remote one, where they are numbers.
    pub ids: [Option<u64>; 2],
    /// Whether a post was refused.
    pub refused: bool,
}

/// The system calls that the protocol needs. A short put between neighbours makes none.
pub trait Host: Send + Sync {
    /// A clock that never goes back.
    fn now(&self) -> Duration;

    /// Zeroed memory for this process alone.
    fn allocate(&self, len: usize) -> Result<Box<dyn Pages>>;

    /// The rare side of a [`crate::sync::LightFence`].
    fn heavy_fence(&self, scope: Scope);

    /// Lets another thread run.
    fn yield_now(&self);

    /// Whether a call may wait for a few microseconds without keeping a peer off its CPU.
    fn may_spin(&self) -> bool {
        false
    }

    /// Tells the progress thread that endpoint `index` has work that must not wait for the program.
    fn wake_progress_thread(&self, index: usize);

    /// Tells it that records are being coalesced, so that it must not look less often than usual.
    fn note_coalescing(&self, _index: usize) {}

    /// Has it take over at once, without waiting to see whether the program stays away.
    fn hand_over(&self, _index: usize) {}

    /// Whether a timeline is kept. Then no [lock](crate::engine::Lock) may let a call take the inline paths.
    fn is_tracing(&self) -> bool {
        false
    }

    /// Adds to that timeline.
    fn trace(&self, _mark: Mark) {}
}

/// What [`SharedPort::slow_progress`] finds.
#[derive(Debug)]
pub enum LinkEvent {
    /// This rank's arena can now be mapped, whichever side asked first.
    Up(usize),
    /// This rank has gone, or cannot be reached.
    Down(usize, Error),
    /// The link was not made, because one side had no descriptor for it. It may be tried again.
    Declined(usize, Error),
    /// A neighbour asks that the program be woken, having failed to do so itself.
    Wake,
    /// [`SharedPort::receive_datagrams`] has something.
    Datagrams,
}

/// One endpoint's access to the ranks that it can share memory with, its own included.
///
/// Each rank has one *arena*: memory that starts zeroed, and that its neighbours map part by
/// part. [`crate::layout::Layout`] says what is where.
pub trait SharedPort: Send {
    /// Whether memory can be shared with `peer`.
    fn reaches(&self, peer: usize) -> bool;

    /// Starts to reach another rank. The outcome is a [`LinkEvent`].
    fn connect(&mut self, peer: usize) -> Result<()>;

    /// Lets go of `peer` for good.
    fn disconnect(&mut self, peer: usize);

    /// Maps part of the arena of this rank, or of one that is up. The offset is a multiple of
    /// [`crate::layout::PAGE`].
    fn map(&self, rank: usize, offset: u64, len: usize) -> Result<Box<dyn Pages>>;

    /// Whether `len` bytes of that rank's arena are known to have no pages: they were freed, or never used.
    fn is_hole(&self, _rank: usize, _offset: u64, _len: u64) -> bool {
        false
    }

    /// New zeroed pages in this rank's arena, and their offset.
    fn allocate(&self, len: usize) -> Result<(Box<dyn Pages>, u64)>;

    /// Whether [`read`](Self::read) and [`write`](Self::write) are worth trying.
    fn may_copy(&self, _peer: usize) -> bool {
        false
    }

    /// Copies `len` bytes at `from` to `address` in the peer's process, and says whether that worked.
    ///
    /// # Safety
    /// The peer has asked for that, and waits for it.
    unsafe fn write(&mut self, _peer: usize, _from: *const u8, _address: u64, _len: usize) -> bool {
        false
    }

    /// Copies `len` bytes at `address` in the peer's process to `to`, without its help, and says
    /// whether that worked. It need not: the system may forbid it.
    ///
    /// # Safety
    /// The bytes at `to` may be written.
    unsafe fn read(&mut self, _peer: usize, _address: u64, _to: *mut u8, _len: usize) -> bool {
        false
    }

    /// Wakes the program that sleeps on the peer's endpoint.
    fn wake(&mut self, peer: usize);

    /// Wakes the peer's progress thread.
    fn wake_progress_thread(&mut self, peer: usize);

    /// Sends a message of up to [`MAX_PARCEL`] bytes to another neighbour, with no connection.
    fn send_datagrams(&mut self, peer: usize, bytes: &[u8]) -> Result<(), Refusal>;

    /// Takes the next such message, and gives its length. A stranger's is empty.
    fn receive_datagrams(&mut self, room: &mut [u8]) -> Option<usize>;

    /// Says whether probes call that. While they do not, as at first, a message is a [`LinkEvent`].
    fn set_polled(&mut self, polled: bool);

    /// Accepts connections and notices departures. Returns true if it must be called again soon.
    fn slow_progress(&mut self, events: &mut Vec<LinkEvent>) -> bool;
}
