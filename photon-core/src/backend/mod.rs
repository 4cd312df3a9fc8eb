//! What a network transport offers the protocol.
//!
//! A [`Backend`] is one process's device. It opens one [`Port`] per endpoint; the k-th port talks
//! to the k-th port of every rank, its own included. A backend moves bytes and reports what the
//! hardware says. Ledgers, credit, fragmenting, coalescing, heartbeats, and stand-ins for whatever
//! [`Capabilities`] denies are the core's.

pub mod datagram;
mod directory;
pub mod share;

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use serde::{Deserialize, Serialize};

use self::datagram::{DatagramPort, DatagramSupport};
pub use self::directory::{Directory, Lookup};
use crate::host::Pages;
use crate::{Error, Result, error};

/// Fewer bytes are copied faster than a card pins them.
pub const WORTH_PINNING: usize = 1 << 20;

/// How many bits a write can hand to the target's completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Immediate {
    /// None: the target learns of writes by looking at its memory.
    None,
    /// The low 32 bits.
    Bits32,
    /// All 64.
    Bits64,
}

/// What the device's 64-bit fetch-add and compare-swap are good for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Atomics {
    /// It has none.
    None,
    /// They are atomic against each other, from any port of any rank, but not against a CPU's.
    Device,
    /// They are atomic against a CPU's too.
    Coherent,
}

/// What a device can do. A job uses the least that all its ranks offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capabilities {
    /// The width of [`Write::immediate`].
    pub immediate: Immediate,
    /// Writes up to this size are copied before [`Port::write`] returns, and need no local key.
    pub inline: usize,
    /// The largest single read or write; at least 64.
    pub max_transfer: usize,
    /// Whether a write from one port to one peer lands, and raises its immediate, only after all
    /// earlier ones have landed. The writes to rings, windows and status blocks rely on that.
    pub ordered_writes: bool,
    /// With ordered writes: the longest payload that its record may follow at once, because no write
    /// lands after such a one has failed. A longer one is delivered first.
    pub ordered_payload: usize,
    /// Whether closing a key can harm its owner, because a transfer that has begun goes on, or a later one
    /// crashes the device's library. The core then takes a region's key back from all peers first.
    pub fragile_keys: bool,
    /// A read's two addresses and its length are multiples of this power of two; 1 for any.
    pub read_alignment: usize,
    /// Whether [`Port::atomic`] works.
    pub atomics: Atomics,
    /// Whether a post costs a system call, so that small writes are worth coalescing.
    pub costly_posts: bool,
}

impl Capabilities {
    /// What both can do.
    #[must_use]
    pub fn least(mut self, other: Self) -> Self {
        self.immediate = self.immediate.min(other.immediate);
        self.atomics = self.atomics.min(other.atomics);
        self.inline = self.inline.min(other.inline);
        self.max_transfer = self.max_transfer.min(other.max_transfer);
        self.ordered_writes &= other.ordered_writes;
        self.ordered_payload = self.ordered_payload.min(other.ordered_payload);
        self.fragile_keys |= other.fragile_keys;
        self.read_alignment = self.read_alignment.max(other.read_alignment);
        self
    }

    /// Whether a record may follow a payload of `len` bytes at once.
    #[inline(always)]
    pub fn follows(&self, len: usize) -> bool {
        self.ordered_writes && len <= self.ordered_payload
    }
}

/// The device's own name for registered memory, in a form of the backend's choosing.
pub type DeviceKey = [u64; 2];

/// A place in a peer's memory, as the device addresses it. The core adds offsets to `address`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemotePlace {
    /// A virtual address or an offset, whichever the device wants.
    pub address: u64,
    /// The key that opens it.
    pub key: DeviceKey,
}

impl RemotePlace {
    #[inline(always)]
    pub(crate) fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}

/// A place in this process's registered memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct LocalPlace {
    /// The first byte.
    pub address: *mut u8,
    /// From [`Registration::local`]. Meaningless in a write of at most the inline size.
    pub key: DeviceKey,
}

/// Memory that the device knows. Dropping it, on any thread, ends all access by the device,
/// unless that has [fragile keys](Capabilities::fragile_keys).
pub trait Registration: Send + Sync {
    /// The key with which port `port` reads or writes the memory locally.
    fn local(&self, port: usize) -> DeviceKey;

    /// The first byte, as peers of port `port` address it.
    fn remote(&self, port: usize) -> RemotePlace;

    /// Takes the release a step further without waiting, and says whether it is over, so that a drop will
    /// not wait. Later calls still serve the releases of peers. No key is asked for after the first.
    fn release(&mut self) -> bool {
        true
    }
}

/// Pages, and their registration.
pub type Allocation = (Box<dyn Pages>, Box<dyn Registration>);

/// Who may reach registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only this process's own operations.
    Local,
    /// Peers too: reads, writes with and without an immediate, and atomics.
    Remote,
    /// As [`Remote`](Self::Remote), for what the protocol's own writes go to: a mailbox, or a slab of ring
    /// areas or windows. An endpoint has about 20 at most, and keeps them until its port is dropped.
    Rings,
    /// Anybody, but only to read it: it is the source of this process's writes and of peers' reads.
    ReadOnly,
}

/// The core's name for a posted operation, handed back in [`PortEvent::Done`]. Any value is legal.
pub type Token = u64;

/// When a write is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    /// Never; if it fails, the peer is reported [`PortEvent::Lost`]. The port reclaims its own
    /// queue entries. Used only with [`Capabilities::ordered_writes`].
    Never,
    /// When the source may be reused. Used only with [`Capabilities::ordered_writes`].
    SourceFree(Token),
    /// When the bytes are in the target's memory, and any immediate is in its queue.
    Delivered(Token),
}

/// A write of at least one byte.
#[derive(Clone, Copy, Debug)]
pub struct Write {
    /// The target's rank.
    pub peer: usize,
    /// The source.
    pub from: LocalPlace,
    /// The destination.
    pub to: RemotePlace,
    /// The number of bytes.
    pub len: usize,
    /// What the target is given in [`PortEvent::Immediate`] once the bytes are there.
    pub immediate: Option<u64>,
    /// When to report it.
    pub report: Report,
}

/// A read of at least one byte, reported when the bytes are here.
#[derive(Clone, Copy, Debug)]
pub struct Read {
    /// The target's rank.
    pub peer: usize,
    /// The source.
    pub from: RemotePlace,
    /// The destination.
    pub to: LocalPlace,
    /// The number of bytes.
    pub len: usize,
    /// Its name.
    pub token: Token,
}

/// The two atomics that every device with atomics has. The core builds the rest from them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceAtomic {
    /// Adds, wrapping.
    FetchAdd(u64),
    /// Stores `new` if the word is `expected`.
    CompareSwap {
        /// The value to look for.
        expected: u64,
        /// The value to store.
        new: u64,
    },
}

/// An atomic on an aligned 64-bit word, reported when the old value is in `result`.
#[derive(Clone, Copy, Debug)]
pub struct Atomic {
    /// The target's rank.
    pub peer: usize,
    /// The word.
    pub word: RemotePlace,
    /// What to do to it.
    pub operation: DeviceAtomic,
    /// 32 aligned bytes. The first 8 get the old value in this CPU's byte order; the port may
    /// keep operands in the rest.
    pub result: LocalPlace,
    /// Its name.
    pub token: Token,
}

/// Why a post had no effect.
#[derive(Clone, Debug)]
pub enum Refusal {
    /// A queue is full or the connection is not up yet. The core polls and tries again.
    Again,
    /// It cannot be done. The connection may still be good.
    Failed(Error),
}

/// Something that a device says of itself, outside any operation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceEvent {
    /// Its class.
    pub kind: DeviceEventKind,
    /// The device library's own number for it.
    pub code: u32,
    /// Its name, and the device, port or queue that it is about.
    pub description: String,
}

/// The class of a [`DeviceEvent`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceEventKind {
    /// A port became active.
    PortUp,
    /// A port went down.
    PortDown,
    /// A port's LID, GID table, partition keys or subnet manager changed.
    AddressChange,
    /// A queue pair or another connection object failed.
    QueuePairError,
    /// A completion queue failed or overran.
    CompletionQueueError,
    /// A shared receive queue failed.
    ReceiveQueueError,
    /// A shared receive queue ran low.
    ReceiveQueueLimit,
    /// The device can no longer be used.
    DeviceFatal,
    /// A known event that calls for no action, such as a path migration.
    Notice,
    /// A code that this version does not know.
    Unknown,
}

/// What [`Port::poll`] finds.
#[derive(Clone, Debug)]
pub enum PortEvent {
    /// A posted operation ended, and the device has let go of its local memory.
    Done(Token, Result<()>),
    /// A peer's write with this immediate has landed. Those of one peer come in landing order.
    Immediate(u64),
    /// The connection to this rank broke or cannot be made. The core then calls
    /// [`Port::disconnect`].
    Lost(usize, Error),
    /// The first connection to this rank was not made, because one side had no descriptor for it. No post
    /// was taken, and the core calls [`Port::connect`] again when it has another.
    Declined(usize, Error),
    /// The device has news. One port of the backend reports it.
    Device(DeviceEvent),
    /// A datagram has come, from anybody at all: the core checks it.
    Datagram(Vec<u8>),
}

/// One endpoint's access to the network.
///
/// One thread uses it at a time, though not always the same one, and no call waits for a peer.
/// A queue that all peers use is [shared out](share::admits), since some may have stopped.
/// A rank that is never connected costs a few bytes at most, and no time in `poll`. Dropping the
/// port first gives writes that were already posted a moment to leave, then ends all access to
/// local memory.
pub trait Port: Send {
    /// What peers need in order to connect: about 100 bytes at most.
    fn address(&self) -> Vec<u8>;

    /// The address of `peer` as a person would write it, for an error's text.
    fn describe(&self, _peer: usize) -> Option<String> {
        None
    }

    /// Hands over the directory, once, before anything below is called. It has no address yet.
    fn start(&mut self, directory: Directory) -> Result<()>;

    /// Whether a proxy stands between this rank and `peer`. Then the port is given only writes, between memory
    /// of the core's own that it keeps until the port is dropped. The connection may be shared, so those can still
    /// land after [`disconnect`](Self::disconnect), and need not be reported then.
    fn relays(&self, _peer: usize) -> bool {
        false
    }

    /// Starts connecting to `peer`, which may be this rank. It is called before the first
    /// post, whether or not the peer has connected already or is doing so now. The other side
    /// accepts inside `poll` or `slow_progress`, and takes writes without having called this.
    fn connect(&mut self, peer: usize) -> Result<()>;

    /// Gives up on `peer` for good. Every token posted to it is still reported, soon, and with
    /// no help from the peer.
    fn disconnect(&mut self, peer: usize);

    /// Posts a write.
    ///
    /// # Safety
    /// The source stays registered and unchanged until the write is reported, is known to have
    /// landed, or the port is dropped. An inline source need only outlive the call.
    unsafe fn write(&mut self, write: &Write) -> Result<(), Refusal>;

    /// Posts a read.
    ///
    /// # Safety
    /// The destination stays registered until the read is reported or the port is dropped.
    unsafe fn read(&mut self, read: &Read) -> Result<(), Refusal>;

    /// Posts an atomic.
    ///
    /// # Safety
    /// The result stays registered until the atomic is reported or the port is dropped.
    unsafe fn atomic(&mut self, atomic: &Atomic) -> Result<(), Refusal>;

    /// Ends a run of posts. A port that chains them hands the chain to the device here.
    fn submit(&mut self) {}

    /// Whether a write without an immediate leaves in one message with the next write of its run.
    fn joins_writes(&self) -> bool {
        false
    }

    /// Its datagram side, if the backend [has one](Backend::datagrams).
    fn datagrams(&mut self) -> Option<&mut dyn DatagramPort> {
        None
    }

    /// Makes progress, and appends a bounded number of events. This is the fast path.
    fn poll(&mut self, events: &mut Vec<PortEvent>);

    /// Does the slow work that `poll` leaves out to spare system calls: connection set-up, retry
    /// timers, device events. It is called when [`slow_descriptor`](Self::slow_descriptor) is
    /// readable, and every millisecond or so while it returns true.
    fn slow_progress(&mut self, _events: &mut Vec<PortEvent>) -> bool {
        false
    }

    /// Prepares for sleep, and clears an earlier wake-up. After it returns true, the
    /// [`descriptor`](Self::descriptor) becomes readable when `poll` has work, be it an event or
    /// a peer's transfer that needs this side's progress. False means: poll again first.
    fn arm(&mut self) -> bool;

    /// What to sleep on, the same for the port's life. A port with none is polled on a timer.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Readable, without arming, whenever [`slow_progress`](Self::slow_progress) has work. The same
    /// for the port's life.
    fn slow_descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

/// A size, depth, timer or counter of a backend.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attribute {
    /// Its name, in `snake_case`.
    pub name: String,
    /// Its present value.
    pub value: String,
    /// Whether it can be changed while the job runs.
    pub settable: bool,
}

/// One device, provider or adapter that a backend could use.
#[derive(Clone, Debug)]
pub struct Device {
    /// The name by which a setting chooses it.
    pub name: String,
    /// Why it cannot be used, with the remedy; `None` if it can.
    pub problem: Option<String>,
    /// Whether it is an active port of RDMA hardware, as opposed to sockets.
    pub rdma: bool,
    /// What it can do, where that is known without opening it.
    pub capabilities: Option<Capabilities>,
    /// Whatever else an administrator wants to see.
    pub attributes: Vec<Attribute>,
}

/// One process's network device. It outlives its ports and registrations.
pub trait Backend: Send + Sync {
    /// Its value of `PHOTON_BACKEND`.
    fn name(&self) -> &'static str;

    /// What the device can do.
    fn capabilities(&self) -> Capabilities;

    /// What its ports' datagrams can do. It is asked once all ports are open.
    fn datagrams(&self) -> DatagramSupport {
        DatagramSupport::default()
    }

    /// What must be the same on every rank for their ports to work together: each thing, with the setting that
    /// chooses it, and its value here.
    fn agreed(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    /// Opens port `index`. All ports are opened, in order, before anything is registered.
    fn open_port(&self, index: usize) -> Result<Box<dyn Port>>;

    /// Registers `len` bytes, at least one, at any alignment, for all ports. Any thread may call
    /// it while ports are in use, even from an allocator's hook inside a port's own call.
    /// A device that takes no read-only memory says `Unavailable`, and the core then copies it.
    ///
    /// # Safety
    /// The memory stays mapped until the registration is dropped, and writable if the access allows that.
    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<Box<dyn Registration>>;

    /// Registers a caller's bytes for one transfer, if that is cheaper than copying them. The result is
    /// dropped once the transfer has ended or its peer is disconnected, and so need not wait for any.
    ///
    /// # Safety
    /// The memory stays mapped until then, and writable unless the access is local.
    unsafe fn borrow(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Option<Box<dyn Registration>> {
        let worth_pinning = len >= WORTH_PINNING && !self.capabilities().costly_posts;
        // SAFETY: the caller's. A card refuses memory that it cannot write.
        worth_pinning.then(|| unsafe { self.register(start, len, access) }.ok())?
    }

    /// Zeroed and registered memory for the core's own use, if not just any will do.
    fn allocate(&self, _len: usize, _access: Access) -> Option<Result<Allocation>> {
        None
    }

    /// Whether this thread is inside a call of some port, and got here through an allocator's hook. It
    /// cannot then wait for an endpoint. Only a backend with fragile keys has to tell.
    fn is_inside_call(&self) -> bool {
        false
    }

    /// The device in use, its sizes, depths and timers, and counters summed over the ports.
    fn attributes(&self) -> Vec<Attribute>;

    /// Changes an attribute. It is called only for those that are listed as settable.
    fn set_attribute(&self, name: &str, _value: &str) -> Result<()> {
        Err(error!(Setting, "the attribute {name} of {} cannot be set", self.name()))
    }
}
