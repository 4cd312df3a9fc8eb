//! Work requests that wait to be handed to the device together, with one ring of its doorbell.

use std::io;
use std::ptr::null_mut;

use ibverbs_sys::ibv_wr_opcode::*;
use ibverbs_sys::*;
use photon_core::backend::{DeviceAtomic, LocalPlace, RemotePlace};
use photon_sys::send_queue::Verb;

use super::QueuePair;
use crate::counters::{Count, Counters};

const LENGTH: usize = 32;
/// A completion is put off to a later request of its chain only if no more than this many bytes
/// lie between them.
const SHARED_SIGNAL_BYTES: usize = 16 << 10;
const SIGNALLED: u32 = ibv_send_flags::IBV_SEND_SIGNALED.0;
const INLINE: u32 = ibv_send_flags::IBV_SEND_INLINE.0;

#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub verb: Verb,
    pub local: LocalPlace,
    pub remote: RemotePlace,
    pub len: usize,
}

/// Up to [`LENGTH`] requests for one queue pair.
pub(crate) struct Chain {
    requests: Vec<ibv_send_wr>,
    entries: Vec<ibv_sge>,
    /// The bytes of the inline writes, whose sources may be gone before they are posted.
    copies: Vec<u8>,
    inline: usize,
    len: usize,
    /// The newest signalled request, and the bytes of those behind it.
    last_signalled: Option<usize>,
    bytes_since: usize,
}

// SAFETY: the pointers lead into the chain's own vectors, and to memory that the poster vouched for.
unsafe impl Send for Chain {}

impl Chain {
    pub fn new(inline: usize) -> Self {
        Self {
            requests: vec![ibv_send_wr::default(); LENGTH],
            entries: vec![ibv_sge::default(); LENGTH],
            copies: Vec::with_capacity(LENGTH * inline),
            inline,
            len: 0,
            last_signalled: None,
            bytes_since: 0,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.len == LENGTH
    }

    /// Appends a request, which completes under `id`, to a chain that is not full.
    ///
    /// # Safety
    /// The local memory is readable now and, unless the request is an inline write, stays
    /// registered until the request has ended.
    #[inline]
    pub unsafe fn push(&mut self, request: &Request, id: u64, signalled: bool) {
        let Request { verb, local, remote, len } = *request;
        let (mut flags, mut address) = (0, local.address.cast_const());
        if matches!(verb, Verb::Write(_)) && len <= self.inline && len > 0 {
            // SAFETY: the source is readable, and there is room for `inline` bytes per request.
            unsafe {
                let copy = self.copies.as_mut_ptr().add(self.copies.len());
                copy.copy_from_nonoverlapping(address, len);
                self.copies.set_len(self.copies.len() + len);
                (flags, address) = (INLINE, copy);
            }
        }
        self.bytes_since += len;
        if signalled {
            flags |= SIGNALLED;
            if let Some(earlier) = self.last_signalled.replace(self.len)
                && self.bytes_since <= SHARED_SIGNAL_BYTES
            {
                self.requests[earlier].send_flags &= !SIGNALLED;
            } else {
                self.bytes_since = 0;
            }
        }
        self.entries[self.len] =
            ibv_sge { addr: address as u64, length: len as u32, lkey: local.key[0] as u32 };
        let work = &mut self.requests[self.len];
        self.len += 1;
        // mlx4 takes an empty entry for 2 GiB, so an empty write has none.
        (work.wr_id, work.send_flags, work.num_sge) = (id, flags, (len > 0).into());
        let (remote_addr, rkey) = (remote.address, remote.key[0] as u32);
        work.wr.rdma.remote_addr = remote_addr;
        work.wr.rdma.rkey = rkey;
        work.opcode = match verb {
            Verb::Write(None) => IBV_WR_RDMA_WRITE,
            Verb::Write(Some(immediate)) => {
                work.__bindgen_anon_1.imm_data = immediate.to_be();
                IBV_WR_RDMA_WRITE_WITH_IMM
            }
            Verb::Read => IBV_WR_RDMA_READ,
            Verb::Atomic(atomic) => {
                let (opcode, compare_add, swap) = match atomic {
                    DeviceAtomic::FetchAdd(amount) => (IBV_WR_ATOMIC_FETCH_AND_ADD, amount, 0),
                    DeviceAtomic::CompareSwap { expected, new } => {
                        (IBV_WR_ATOMIC_CMP_AND_SWP, expected, new)
                    }
                };
                work.wr.atomic = ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
                    remote_addr,
                    compare_add,
                    swap,
                    rkey,
                };
                opcode
            }
        };
    }

    /// Posts a chain that is not empty. After a failure, some of the requests may have been posted.
    #[inline]
    pub fn post(&mut self, pair: &QueuePair, counters: &Counters) -> io::Result<()> {
        let (requests, entries) = (self.requests.as_mut_ptr(), self.entries.as_mut_ptr());
        let (mut inline, mut signalled) = (0, 0);
        // SAFETY: `push` has filled the first `len` of both vectors, and its caller vouched for
        // the memory. The provider copies inline bytes before it returns.
        let posted = unsafe {
            for n in 0..self.len {
                let work = &mut *requests.add(n);
                work.sg_list = entries.add(n);
                work.next = if n + 1 < self.len { requests.add(n + 1) } else { null_mut() };
                inline += u64::from(work.send_flags & INLINE != 0);
                signalled += u64::from(work.send_flags & SIGNALLED != 0);
            }
            pair.post(requests)
        };
        counters.add(Count::WorkRequests, self.len as u64);
        counters.add(Count::Inline, inline);
        counters.add(Count::Signalled, signalled);
        counters.add(Count::Doorbells, 1);
        self.clear();
        posted
    }

    #[inline]
    pub fn clear(&mut self) {
        self.copies.clear();
        (self.len, self.last_signalled, self.bytes_since) = (0, None, 0);
    }
}
