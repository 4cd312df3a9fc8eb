//! The datagram queue pair, which carries the program's datagrams and those that make connections.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use ibverbs_sys::*;
use photon_core::backend::Access;
use photon_sys::datagrams::{Buffer, Buffers, Layout};

use super::queues::provider;
use super::{CompletionQueue, Domain, GroupAddress, Memory, Owned, Path, QueuePair, check};
use crate::handshake::Address;

/// The number that stands for all queue pairs of a group.
const ALL_ATTACHED: u32 = 0xff_ffff;

/// Whose a datagram is. Those of the handshake are marked by an immediate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Handshake,
    Program,
}

/// The way to one peer's datagram queue pair, or to a group's.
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

    pub fn to_group(domain: &Arc<Domain>, path: &Path, group: GroupAddress) -> io::Result<Self> {
        let (lid, queue_pair) = (group.lid.to_le_bytes(), ALL_ATTACHED.to_le_bytes());
        Self::new(domain, path, &Address { gid: group.gid, lid, queue_pair, ..path.own })
    }
}

/// While it lasts, the card hands a group's datagrams to the queue pair.
pub(crate) struct Attachment {
    pair: Arc<QueuePair>,
    group: GroupAddress,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let (pair, GroupAddress { gid, lid }) = (&self.pair.raw, self.group);
        if !pair.is_inherited() {
            // SAFETY: the queue pair is live.
            unsafe { ibv_detach_mcast(pair.get(), &ibv_gid { raw: gid }, lid) };
        }
    }
}

/// A datagram queue pair and its buffers. The request for buffer `n` completes under `ids + n`.
/// Its attachments must be dropped before it.
pub(crate) struct Datagrams {
    pair: Arc<QueuePair>,
    memory: Memory,
    buffers: Buffers<Route>,
    /// It moves on at each start, so that completions from before are known as stale.
    ids: u64,
    path: Path,
}

impl Datagrams {
    pub fn new(
        completions: &Arc<CompletionQueue>,
        path: &Path,
        (depth, max_len): (u32, usize),
        ids: u64,
    ) -> io::Result<Self> {
        let mut buffers = Buffers::new(Layout::of_queue_pair(depth as usize, max_len));
        let (start, len) = buffers.memory();
        // SAFETY: the buffers never move, and are dropped after the region.
        let memory = unsafe { Memory::new(&completions.domain, start, len, Access::Local) }?;
        let pair = Arc::new(QueuePair::datagram(completions, depth)?);
        let mut datagrams = Self { pair, memory, buffers, ids, path: *path };
        datagrams.start()?;
        Ok(datagrams)
    }

    /// Takes back all buffers, and listens.
    fn start(&mut self) -> io::Result<()> {
        self.ids += self.buffers.count() as u64;
        self.pair.start_datagrams(&self.path)?;
        self.buffers.reset();
        (0..self.buffers.layout().receives).try_for_each(|number| self.listen(number))
    }

    pub fn number(&self) -> u32 {
        self.pair.number()
    }

    /// Whether every send has left.
    pub fn is_idle(&self) -> bool {
        self.buffers.is_idle()
    }

    pub fn attach(&self, group: GroupAddress) -> io::Result<Attachment> {
        let gid = ibv_gid { raw: group.gid };
        // SAFETY: the queue pair is live.
        check(unsafe { ibv_attach_mcast(self.pair.raw.get(), &gid, group.lid) })?;
        Ok(Attachment { pair: self.pair.clone(), group })
    }

    fn entry(&self, buffer: Buffer) -> ibv_sge {
        let (addr, length) = (buffer.start as u64, buffer.len as u32);
        ibv_sge { addr, length, lkey: self.memory.local_key }
    }

    fn listen(&mut self, number: usize) -> io::Result<()> {
        let buffer = self.buffers.receive(number);
        let (pair, mut entry) = (self.pair.raw.get(), self.entry(buffer));
        let mut request = ibv_recv_wr {
            wr_id: self.ids + number as u64,
            next: null_mut(),
            sg_list: &mut entry,
            num_sge: 1,
        };
        // SAFETY: the buffer is registered, and outlives the queue pair.
        check(unsafe { provider!(pair, post_recv)(pair, &mut request, &mut null_mut()) })
    }

    /// Sends a copy of `bytes`, and says whether the queue had room for it.
    pub fn send(&mut self, route: &Arc<Route>, purpose: Purpose, bytes: &[u8]) -> io::Result<bool> {
        let Some(buffer) = self.buffers.stage(bytes, route) else { return Ok(false) };
        let mut entry = self.entry(buffer);
        let mut request = ibv_send_wr {
            wr_id: self.ids + buffer.number as u64,
            sg_list: &mut entry,
            num_sge: 1,
            opcode: match purpose {
                Purpose::Handshake => ibv_wr_opcode::IBV_WR_SEND_WITH_IMM,
                Purpose::Program => ibv_wr_opcode::IBV_WR_SEND,
            },
            ..Default::default()
        };
        request.wr.ud.ah = route.raw.get();
        request.wr.ud.remote_qpn = route.queue_pair;
        request.wr.ud.remote_qkey = self.path.queue_key();
        // SAFETY: the buffer and the route are kept until the send has completed.
        let posted = unsafe { self.pair.post(&mut request) };
        posted.map(|()| true).inspect_err(|_| self.buffers.release(buffer.number))
    }

    /// Takes one of its own completions, and returns the datagram if one came.
    pub fn complete(&mut self, completion: &ibv_wc) -> io::Result<Option<(Purpose, Vec<u8>)>> {
        let Some(number) = completion.wr_id().checked_sub(self.ids) else { return Ok(None) };
        let number = number as usize;
        if let Some((status, _)) = completion.error() {
            // One failure, such as a missing route to one peer, stops the queue pair for all.
            tracing::debug!("a datagram ended with status {status}");
            return self.start().map(|()| None);
        }
        if number >= self.buffers.layout().receives {
            self.buffers.release(number);
            return Ok(None);
        }
        // SAFETY: the receive has completed, so the device has let go of the buffer.
        let bytes = unsafe { self.buffers.arrival(number, completion.len()) };
        self.listen(number)?;
        let purpose = completion.imm_data().map_or(Purpose::Program, |_| Purpose::Handshake);
        Ok(bytes.map(|bytes| (purpose, bytes)))
    }
}
