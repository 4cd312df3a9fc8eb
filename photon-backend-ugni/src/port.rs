//! Posting, completion, and the repeating of transfers that the network failed.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use photon_core::backend::{
    Access, Atomic, DeviceAtomic, DeviceEventKind, Directory, LocalPlace, Port, PortEvent, Read,
    Refusal, RemotePlace, Report, Token, Write, share,
};
use photon_core::{Error, Result, error, make};
use photon_sys::clock::Moment;

use crate::allowance::{Allowance, BATCH, Question};
use crate::device::{Gauges, Limits};
use crate::domain::{Channel, Domain, Pinned, Polled};
use crate::sys::{self, Code, Descriptor, Mem};

/// The most events that a poll takes from one queue.
const POLL_BATCH: usize = 32;
/// How long a dropped port waits for its transfers.
const LINGER: Duration = Duration::from_secs(1);

// The words of a port's board. The NIC alone writes the first and the CPU alone the second, so
// they keep to different cache lines. After them, each slot has a word for an answer.
const TICKETS: usize = 16;
const CONSUMED: usize = 32;
const ANSWERS: usize = 48;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Address {
    nic: u32,
    instance: u32,
    board: u64,
    board_key: Mem,
}

struct Peer {
    channel: Channel,
    board: RemotePlace,
    allowance: Allowance,
    /// How many slots its transfers hold.
    slots: usize,
    gone: bool,
}

enum Purpose {
    Operation(Token),
    Allowance(Question),
    /// The operation failed. A read of the peer's board tells whether the peer did too.
    Inquest(Token, Error),
}

struct Transfer {
    peer: usize,
    purpose: Purpose,
    /// As first posted: the library writes to its own copy.
    descriptor: Descriptor,
    immediate: Option<u32>,
    reposts: u64,
}

pub struct UgniPort {
    domain: Arc<Domain>,
    gauges: Arc<Gauges>,
    limits: Limits,
    directory: Directory,
    peers: Vec<Option<Box<Peer>>>,
    /// By slot. There are as many slots as the source queue has entries, so it cannot overrun.
    transfers: Vec<Option<Transfer>>,
    /// By slot: what the library points at until it reports the transfer.
    posted: Box<[UnsafeCell<Descriptor>]>,
    free: Vec<usize>,
    /// Slots whose transfer is to be posted from `poll`.
    waiting: VecDeque<usize>,
    /// Set once a queue has lost events.
    broken: Option<Error>,
    board_pin: Pinned,
    board: Box<[AtomicU64]>,
}

fn transfer(kind: u32, local: LocalPlace, remote: RemotePlace, len: usize) -> Descriptor {
    Descriptor {
        r#type: kind,
        cq_mode: sys::CQMODE_GLOBAL_EVENT,
        dlvr_mode: sys::DLVMODE_PERFORMANCE,
        local_addr: local.address as u64,
        local_mem_hndl: local.key,
        remote_addr: remote.address,
        remote_mem_hndl: remote.key,
        length: len as u64,
        ..Descriptor::default()
    }
}

fn atomic(operation: DeviceAtomic, result: LocalPlace, word: RemotePlace) -> Descriptor {
    let (amo_cmd, first_operand, second_operand) = match operation {
        DeviceAtomic::FetchAdd(addend) => (sys::FMA_ATOMIC_FADD, addend, 0),
        DeviceAtomic::CompareSwap { expected, new } => (sys::FMA_ATOMIC_CSWAP, expected, new),
    };
    let plain = transfer(sys::POST_AMO, result, word, 8);
    Descriptor { amo_cmd, first_operand, second_operand, ..plain }
}

/// Adds one to a counter that has no other writer.
fn count(counter: &AtomicU64) {
    counter.store(counter.load(Relaxed) + 1, Relaxed);
}

fn unreachable_peer(peer: usize, cause: impl std::fmt::Display) -> Error {
    error!(PeerLost, "rank {peer} cannot be reached over uGNI: {cause}").with_peer(peer)
}

impl UgniPort {
    pub fn new(domain: Arc<Domain>, gauges: Arc<Gauges>, limits: Limits) -> Result<Self> {
        let board: Box<[_]> = (0..ANSWERS + limits.depth).map(|_| AtomicU64::new(0)).collect();
        let (start, len) = (board.as_ptr() as u64, size_of_val(&*board));
        Ok(Self {
            // SAFETY: the pin is declared before the board, and so dropped first.
            board_pin: unsafe { Pinned::new(&domain, start, len, Access::Remote) }?,
            board,
            domain,
            gauges,
            limits,
            directory: Directory::default(),
            peers: Vec::new(),
            transfers: (0..limits.depth).map(|_| None).collect(),
            posted: (0..limits.depth).map(|_| UnsafeCell::default()).collect(),
            free: (0..limits.depth).rev().collect(),
            waiting: VecDeque::new(),
            broken: None,
        })
    }

    /// The peer, while it is connected and not given up.
    fn peer(&mut self, rank: usize) -> Option<&mut Peer> {
        self.peers.get_mut(rank)?.as_deref_mut().filter(|peer| !peer.gone)
    }

    fn engine(&self, len: usize, fma: u32, bte: u32) -> u32 {
        if (len as u64) < self.gauges.bte_threshold.load(Relaxed) { fma } else { bte }
    }

    /// Hands the transfer to the library in `slot`, which the library does not hold.
    fn launch(&mut self, slot: usize, transfer: &Transfer) -> Result<(), Refusal> {
        let (rank, posted) = (transfer.peer, self.posted[slot].get());
        let peer = self.peer(rank);
        let peer =
            peer.ok_or_else(|| Refusal::Failed(unreachable_peer(rank, "it was given up")))?;
        // SAFETY: the slot is ours until the post succeeds, and the library's from then until it
        // is reported. The local memory is the board, or vouched for by the caller of the post.
        let code = unsafe {
            posted.write(Descriptor { post_id: slot as u64, ..transfer.descriptor });
            peer.channel.post(posted, transfer.immediate)
        };
        if code == Code::ERROR_RESOURCE {
            return Err(Refusal::Again);
        }
        code.or_cannot(format_args!("post a transfer to rank {rank}"))
            .map_err(|error| Refusal::Failed(error.with_peer(rank)))?;
        count(match transfer.descriptor.r#type {
            sys::POST_RDMA_PUT | sys::POST_RDMA_GET => &self.gauges.bte_posts,
            _ => &self.gauges.fma_posts,
        });
        Ok(())
    }

    fn post(
        &mut self,
        peer: usize,
        purpose: Purpose,
        descriptor: Descriptor,
        immediate: Option<u32>,
    ) -> Result<(), Refusal> {
        if let Some(error) = &self.broken {
            return Err(Refusal::Failed(error.clone()));
        }
        let slot = self.next_slot(peer)?;
        let transfer = Transfer { peer, purpose, descriptor, immediate, reposts: 0 };
        self.launch(slot, &transfer)?;
        self.free.pop();
        self.peers[peer].iter_mut().for_each(|peer| peer.slots += 1);
        self.transfers[slot] = Some(transfer);
        Ok(())
    }

    /// The slot that the next transfer to `rank` gets, unless that rank has its share.
    fn next_slot(&mut self, rank: usize) -> Result<usize, Refusal> {
        let (size, held) = (self.limits.depth, self.peer(rank).map_or(0, |peer| peer.slots));
        let admitted = share::admits(size, size - self.free.len(), held);
        self.free.last().copied().filter(|_| admitted).ok_or(Refusal::Again)
    }

    fn release(&mut self, slot: usize, rank: usize) {
        self.peers[rank].iter_mut().for_each(|peer| peer.slots -= 1);
        self.free.push(slot);
    }

    /// The transfer that puts `question` to the peer's `board`, with the answer in `slot`'s word.
    fn ask(&self, board: RemotePlace, question: Question, slot: usize) -> Descriptor {
        let address = self.board[ANSWERS + slot].as_ptr().cast();
        let answer = LocalPlace { address, key: self.board_pin.handle };
        let word = |index| RemotePlace { address: board.address + 8 * index as u64, ..board };
        match question {
            Question::Draw => atomic(DeviceAtomic::FetchAdd(BATCH), answer, word(TICKETS)),
            Question::Consumed => transfer(sys::POST_FMA_GET, answer, word(CONSUMED), 8),
        }
    }

    /// Asks for more tickets if few are left.
    fn replenish(&mut self, rank: usize) -> Result<(), Refusal> {
        let wanted =
            self.peer(rank).and_then(|peer| Some((peer.board, peer.allowance.question()?)));
        let Some((board, question)) = wanted else { return Ok(()) };
        let slot = self.next_slot(rank)?;
        self.post(rank, Purpose::Allowance(question), self.ask(board, question, slot), None)?;
        if let Some(peer) = self.peer(rank) {
            peer.allowance.asking = true;
        }
        Ok(())
    }

    fn succeed(&mut self, slot: usize, transfer: Transfer, events: &mut Vec<PortEvent>) {
        match transfer.purpose {
            Purpose::Operation(token) => events.push(PortEvent::Done(token, Ok(()))),
            Purpose::Inquest(token, error) => events.push(PortEvent::Done(token, Err(error))),
            Purpose::Allowance(question) => {
                // Acquire: the NIC wrote the answer before the event that was just read.
                let word = self.board[ANSWERS + slot].load(Acquire);
                if let Some(peer) = self.peer(transfer.peer) {
                    peer.allowance.answer(question, word);
                }
            }
        }
        self.release(slot, transfer.peer);
    }

    fn postpone(&mut self, slot: usize, transfer: Transfer) {
        self.transfers[slot] = Some(transfer);
        self.waiting.push_back(slot);
    }

    #[cold]
    fn fail(&mut self, slot: usize, transfer: Transfer, cause: &str, events: &mut Vec<PortEvent>) {
        let rank = transfer.peer;
        let lost = unreachable_peer(rank, cause);
        match (&transfer.purpose, self.peer(rank)) {
            (&Purpose::Operation(token), Some(&mut Peer { board, .. })) => {
                count(&self.gauges.failures);
                let error = error!(Transport, "a transfer to rank {rank} failed: {cause}");
                let purpose = Purpose::Inquest(token, error.with_peer(rank));
                let descriptor = self.ask(board, Question::Consumed, slot);
                let inquest =
                    Transfer { peer: rank, purpose, descriptor, immediate: None, reposts: 0 };
                return self.postpone(slot, inquest);
            }
            (_, Some(peer)) => {
                peer.gone = true;
                events.push(PortEvent::Lost(rank, lost.clone()));
            }
            (_, None) => {}
        }
        if let Purpose::Operation(token) | Purpose::Inquest(token, _) = transfer.purpose {
            events.push(PortEvent::Done(token, Err(lost)));
        }
        self.release(slot, rank);
    }

    fn poll_source(&mut self, events: &mut Vec<PortEvent>) {
        for _ in 0..POLL_BATCH {
            let (slot, failure) = match self.domain.completion() {
                Polled::Empty => return,
                Polled::Broken(code) => return self.abandon("source", code, events),
                Polled::Event((post_id, failure)) => (post_id as usize, failure),
            };
            let Some(transfer) = self.transfers.get_mut(slot).and_then(Option::take) else {
                continue;
            };
            match failure.map(|entry| self.domain.library.diagnose(entry)) {
                None => self.succeed(slot, transfer, events),
                Some((_, true)) if transfer.reposts < self.limits.reposts => {
                    count(&self.gauges.reposts);
                    self.postpone(slot, Transfer { reposts: transfer.reposts + 1, ..transfer });
                }
                Some((cause, _)) => self.fail(slot, transfer, &cause, events),
            }
        }
    }

    fn poll_destination(&mut self, events: &mut Vec<PortEvent>) {
        for _ in 0..POLL_BATCH {
            match self.domain.remote_event() {
                Polled::Empty => return,
                Polled::Broken(code) => return self.abandon("destination", code, events),
                Polled::Event(data) => events.push(PortEvent::Immediate(data.into())),
            }
            // Release: the entry is free before a sender can learn that it is.
            self.board[CONSUMED].store(self.board[CONSUMED].load(Relaxed) + 1, Release);
        }
    }

    fn post_waiting(&mut self, events: &mut Vec<PortEvent>) {
        for _ in 0..self.waiting.len() {
            let Some(slot) = self.waiting.pop_front() else { return };
            let Some(transfer) = self.transfers[slot].take() else { continue };
            match self.launch(slot, &transfer) {
                Ok(()) => self.transfers[slot] = Some(transfer),
                Err(Refusal::Again) => return self.postpone(slot, transfer),
                Err(Refusal::Failed(error)) => {
                    self.fail(slot, transfer, &error.to_string(), events)
                }
            }
        }
    }

    /// Ends everything, because a queue has lost events and nobody can tell whose.
    #[cold]
    fn abandon(&mut self, queue: &str, code: Code, events: &mut Vec<PortEvent>) {
        let cause = format!("the uGNI {queue} queue overran or failed ({code})");
        let kind = DeviceEventKind::CompletionQueueError;
        events.push(PortEvent::Device(make::device_event(kind, code.0 as u32, &cause)));
        for rank in 0..self.peers.len() {
            if let Some(peer) = self.peer(rank) {
                peer.gone = true;
                events.push(PortEvent::Lost(rank, unreachable_peer(rank, &cause)));
            }
        }
        for slot in 0..self.transfers.len() {
            if let Some(transfer) = self.transfers[slot].take() {
                self.fail(slot, transfer, &cause, events);
            }
        }
        self.broken = Some(error!(Transport, "{cause}"));
    }

    fn is_idle(&self) -> bool {
        self.free.len() == self.transfers.len()
    }
}

impl Port for UgniPort {
    fn address(&self) -> Vec<u8> {
        let (nic, instance) = (self.domain.address, self.domain.instance);
        let (board, board_key) = (self.board.as_ptr() as u64, self.board_pin.handle);
        bytemuck::bytes_of(&Address { nic, instance, board, board_key }).to_vec()
    }

    fn describe(&self, peer: usize) -> Option<String> {
        let address: Address =
            bytemuck::try_pod_read_unaligned(&self.directory.known(peer)?).ok()?;
        Some(format!("NIC {:#x}", address.nic))
    }

    fn start(&mut self, directory: Directory) -> Result<()> {
        self.peers.resize_with(directory.len(), || None);
        self.directory = directory;
        Ok(())
    }

    fn connect(&mut self, peer: usize) -> Result<()> {
        let address: Address = bytemuck::try_pod_read_unaligned(&self.directory.get(peer)?)
            .map_err(|_| unreachable_peer(peer, "it has no uGNI address"))?;
        self.peers[peer] = Some(Box::new(Peer {
            channel: Channel::new(&self.domain, peer, address.nic, address.instance)?,
            board: RemotePlace { address: address.board, key: address.board_key },
            allowance: Allowance::new(self.limits.ranks),
            slots: 0,
            gone: false,
        }));
        Ok(())
    }

    // The NIC ends each transfer by itself, if need be with a timeout.
    fn disconnect(&mut self, peer: usize) {
        if let Some(peer) = self.peer(peer) {
            peer.gone = true;
        }
    }

    unsafe fn write(&mut self, write: &Write) -> Result<(), Refusal> {
        let Report::Delivered(token) = write.report else {
            let error = error!(InvalidArgument, "uGNI reports a write only when it is delivered");
            return Err(Refusal::Failed(error));
        };
        let kind = self.engine(write.len, sys::POST_FMA_PUT, sys::POST_RDMA_PUT);
        let mut descriptor = transfer(kind, write.from, write.to, write.len);
        let immediate = write.immediate.map(|data| data as u32);
        if immediate.is_some() {
            descriptor.cq_mode |= sys::CQMODE_REMOTE_EVENT;
            let asked = self.replenish(write.peer);
            if self.peer(write.peer).is_some_and(|peer| peer.allowance.good == 0) {
                return asked.and(Err(Refusal::Again));
            }
        }
        self.post(write.peer, Purpose::Operation(token), descriptor, immediate)?;
        if let Some(peer) = self.peer(write.peer) {
            peer.allowance.good -= u64::from(immediate.is_some());
        }
        Ok(())
    }

    unsafe fn read(&mut self, read: &Read) -> Result<(), Refusal> {
        let kind = self.engine(read.len, sys::POST_FMA_GET, sys::POST_RDMA_GET);
        let descriptor = transfer(kind, read.to, read.from, read.len);
        self.post(read.peer, Purpose::Operation(read.token), descriptor, None)
    }

    unsafe fn atomic(&mut self, post: &Atomic) -> Result<(), Refusal> {
        let descriptor = atomic(post.operation, post.result, post.word);
        self.post(post.peer, Purpose::Operation(post.token), descriptor, None)
    }

    fn poll(&mut self, events: &mut Vec<PortEvent>) {
        if self.broken.is_none() {
            self.poll_destination(events);
        }
        if !self.is_idle() {
            self.poll_source(events);
            self.post_waiting(events);
        }
    }

    fn arm(&mut self) -> bool {
        self.waiting.is_empty()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

impl Drop for UgniPort {
    fn drop(&mut self) {
        let (deadline, mut events) = (Moment::now() + LINGER, Vec::new());
        while !self.is_idle() && Moment::now() < deadline {
            self.poll(&mut events);
            events.clear();
            std::thread::yield_now();
        }
        if !self.is_idle() || self.broken.is_some() {
            // The library may still point at them.
            std::mem::forget(std::mem::take(&mut self.posted));
        }
    }
}
