//! The datagram queue pair through which connections are made.

use std::cell::UnsafeCell;
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use bytemuck::Zeroable;
use ibverbs_sys::*;

use super::queues::provider;
use super::{CompletionQueue, Domain, Memory, Owned, Path, QueuePair, check};
use crate::handshake::{Address, Hello};

/// One datagram, behind the room that every receive must leave for a global header.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Letter {
    header: [[u8; 8]; 5],
    hello: Hello,
}

/// The way to one peer's datagram queue pair. It must outlive the sends that use it.
pub(crate) struct Route {
    raw: Owned<ibv_ah>,
    queue_pair: u32,
    _domain: Arc<Domain>,
}

impl Route {
    pub fn new(domain: &Arc<Domain>, path: &Path, peer: &Address) -> io::Result<Self> {
        // SAFETY: the domain is live.
        let raw = unsafe {
            Owned::new(ibv_create_ah(domain.raw.get(), &mut path.to(peer)), ibv_destroy_ah)
        }?;
        Ok(Self { raw, queue_pair: u32::from_le_bytes(peer.queue_pair), _domain: domain.clone() })
    }
}

/// A datagram queue pair and its buffers. The request for letter `n` completes under `ids + n`.
pub(crate) struct Datagrams {
    pair: QueuePair,
    memory: Memory,
    /// `depth` letters to receive into, then as many to send from.
    letters: Vec<UnsafeCell<Letter>>,
    /// The letters that no send is using.
    unused: Vec<u32>,
    depth: u32,
    /// It moves on at each start, so that completions from before are known as stale.
    ids: u64,
    path: Path,
}

impl Datagrams {
    pub fn new(
        completions: &Arc<CompletionQueue>,
        path: &Path,
        depth: u32,
        ids: u64,
    ) -> io::Result<Self> {
        let mut letters: Vec<_> =
            (0..2 * depth).map(|_| UnsafeCell::new(Letter::zeroed())).collect();
        let (len, start) = (size_of_val(&letters[..]), letters.as_mut_ptr().cast());
        // SAFETY: the letters never move, and are dropped after the region.
        let memory = unsafe { Memory::new(&completions.domain, start, len, false) }?;
        let pair = QueuePair::datagram(completions, depth)?;
        let mut datagrams =
            Self { pair, memory, letters, unused: Vec::new(), depth, ids, path: *path };
        datagrams.start()?;
        Ok(datagrams)
    }

    /// Takes back all letters, and listens.
    fn start(&mut self) -> io::Result<()> {
        self.ids += self.letters.len() as u64;
        self.unused.clear();
        self.pair.start_datagrams(&self.path)?;
        self.unused.extend(self.depth..2 * self.depth);
        (0..self.depth).try_for_each(|letter| self.listen(letter))
    }

    pub fn number(&self) -> u32 {
        self.pair.number()
    }

    fn entry(&self, letter: u32, skip: usize) -> ibv_sge {
        let addr = self.letters[letter as usize].get() as u64 + skip as u64;
        ibv_sge { addr, length: (size_of::<Letter>() - skip) as u32, lkey: self.memory.local_key }
    }

    fn listen(&self, letter: u32) -> io::Result<()> {
        let (pair, mut entry) = (self.pair.raw.get(), self.entry(letter, 0));
        let mut request = ibv_recv_wr {
            wr_id: self.ids + u64::from(letter),
            next: null_mut(),
            sg_list: &mut entry,
            num_sge: 1,
        };
        // SAFETY: the letter is registered, and outlives the queue pair.
        check(unsafe { provider!(pair, post_recv)(pair, &mut request, &mut null_mut()) })
    }

    /// Sends `hello`, or drops it, as the network might, if the queue is full.
    pub fn send(&mut self, route: &Route, hello: Hello) -> io::Result<()> {
        let Some(letter) = self.unused.pop() else { return Ok(()) };
        let mut entry = self.entry(letter, std::mem::offset_of!(Letter, hello));
        let mut request = ibv_send_wr {
            wr_id: self.ids + u64::from(letter),
            sg_list: &mut entry,
            num_sge: 1,
            opcode: ibv_wr_opcode::IBV_WR_SEND,
            ..Default::default()
        };
        request.wr.ud.ah = route.raw.get();
        request.wr.ud.remote_qpn = route.queue_pair;
        request.wr.ud.remote_qkey = self.path.queue_key();
        // SAFETY: the device was not using the letter, which outlives the queue pair.
        let posted = unsafe {
            (*self.letters[letter as usize].get()).hello = hello;
            self.pair.post(&mut request)
        };
        posted.inspect_err(|_| self.unused.push(letter))
    }

    /// Takes one of its own completions, and returns the datagram if one came.
    pub fn complete(&mut self, completion: &ibv_wc) -> io::Result<Option<Hello>> {
        let Some(letter) = completion.wr_id().checked_sub(self.ids) else { return Ok(None) };
        let letter = letter as u32;
        if let Some((status, _)) = completion.error() {
            // One failure, such as a missing route to one peer, stops the queue pair for all.
            tracing::debug!("a datagram ended with status {status}");
            return self.start().map(|()| None);
        }
        if letter >= self.depth {
            self.unused.push(letter);
            return Ok(None);
        }
        // SAFETY: the receive has completed, so the device has let go of the letter.
        let hello = unsafe { self.letters[letter as usize].get().read_volatile() }.hello;
        self.listen(letter)?;
        Ok((completion.len() == size_of::<Letter>()).then_some(hello))
    }
}
