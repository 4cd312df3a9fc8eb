//! The datagram queue pair through which connections are made.

use std::cell::UnsafeCell;
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use bytemuck::Zeroable;
use ibverbs_sys::*;
use photon_core::backend::Access;

use super::queues::provider;
use super::{CompletionQueue, Domain, Memory, Owned, Path, QueuePair, check};
use crate::handshake::{Address, Hello};

/// One datagram, behind the room that every receive must leave for a global header.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Buffer {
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

/// A datagram queue pair and its buffers. The request for buffer `n` completes under `ids + n`.
pub(crate) struct Datagrams {
    pair: QueuePair,
    memory: Memory,
    /// `depth` buffers to receive into, then as many to send from.
    buffers: Vec<UnsafeCell<Buffer>>,
    /// The buffers that no send is using.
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
        let mut buffers: Vec<_> =
            (0..2 * depth).map(|_| UnsafeCell::new(Buffer::zeroed())).collect();
        let (len, start) = (size_of_val(&buffers[..]), buffers.as_mut_ptr().cast());
        // SAFETY: the buffers never move, and are dropped after the region.
        let memory = unsafe { Memory::new(&completions.domain, start, len, Access::Local) }?;
        let pair = QueuePair::datagram(completions, depth)?;
        let mut datagrams =
            Self { pair, memory, buffers, unused: Vec::new(), depth, ids, path: *path };
        datagrams.start()?;
        Ok(datagrams)
    }

    /// Takes back all buffers, and listens.
    fn start(&mut self) -> io::Result<()> {
        self.ids += self.buffers.len() as u64;
        self.unused.clear();
        self.pair.start_datagrams(&self.path)?;
        self.unused.extend(self.depth..2 * self.depth);
        (0..self.depth).try_for_each(|buffer| self.listen(buffer))
    }

    pub fn number(&self) -> u32 {
        self.pair.number()
    }

    /// Whether every send has left.
    pub fn is_idle(&self) -> bool {
        self.unused.len() == self.depth as usize
    }

    fn entry(&self, buffer: u32, skip: usize) -> ibv_sge {
        let addr = self.buffers[buffer as usize].get() as u64 + skip as u64;
        ibv_sge { addr, length: (size_of::<Buffer>() - skip) as u32, lkey: self.memory.local_key }
    }

    fn listen(&self, buffer: u32) -> io::Result<()> {
        let (pair, mut entry) = (self.pair.raw.get(), self.entry(buffer, 0));
        let mut request = ibv_recv_wr {
            wr_id: self.ids + u64::from(buffer),
            next: null_mut(),
            sg_list: &mut entry,
            num_sge: 1,
        };
        // SAFETY: the buffer is registered, and outlives the queue pair.
        check(unsafe { provider!(pair, post_recv)(pair, &mut request, &mut null_mut()) })
    }

    /// Sends `hello`, or drops it, as the network might, if the queue is full.
    pub fn send(&mut self, route: &Route, hello: Hello) -> io::Result<()> {
        let Some(buffer) = self.unused.pop() else { return Ok(()) };
        let mut entry = self.entry(buffer, std::mem::offset_of!(Buffer, hello));
        let mut request = ibv_send_wr {
            wr_id: self.ids + u64::from(buffer),
            sg_list: &mut entry,
            num_sge: 1,
            opcode: ibv_wr_opcode::IBV_WR_SEND,
            ..Default::default()
        };
        request.wr.ud.ah = route.raw.get();
        request.wr.ud.remote_qpn = route.queue_pair;
        request.wr.ud.remote_qkey = self.path.queue_key();
        // SAFETY: the device was not using the buffer, which outlives the queue pair.
        let posted = unsafe {
            (*self.buffers[buffer as usize].get()).hello = hello;
            self.pair.post(&mut request)
        };
        posted.inspect_err(|_| self.unused.push(buffer))
    }

    /// Takes one of its own completions, and returns the datagram if one came.
    pub fn complete(&mut self, completion: &ibv_wc) -> io::Result<Option<Hello>> {
        let Some(buffer) = completion.wr_id().checked_sub(self.ids) else { return Ok(None) };
        let buffer = buffer as u32;
        if let Some((status, _)) = completion.error() {
            // One failure, such as a missing route to one peer, stops the queue pair for all.
            tracing::debug!("a datagram ended with status {status}");
            return self.start().map(|()| None);
        }
        if buffer >= self.depth {
            self.unused.push(buffer);
            return Ok(None);
        }
        // SAFETY: the receive has completed, so the device has let go of the buffer.
        let hello = unsafe { self.buffers[buffer as usize].get().read_volatile() }.hello;
        self.listen(buffer)?;
        Ok((completion.len() == size_of::<Buffer>()).then_some(hello))
    }
}
