//! The completion queue and the shared receive queue.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ibverbs_sys::*;
use photon_core::backend::Access;

use super::{Domain, Memory, Owned, check};

/// The provider's function for a fast-path verb, which the C header calls from inline code.
macro_rules! provider {
    ($object:expr, $verb:ident) => {
        (*(*$object).context).ops.$verb.ok_or(io::ErrorKind::Unsupported)?
    };
}
pub(super) use provider;

/// A completion queue with a channel of its own.
pub(crate) struct CompletionQueue {
    pub(super) raw: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    pub(super) domain: Arc<Domain>,
}

impl CompletionQueue {
    /// `spread` picks one of the device's interrupt vectors.
    pub fn new(domain: &Arc<Domain>, entries: u32, spread: usize) -> io::Result<Arc<Self>> {
        let context = domain.context.raw.get();
        // SAFETY: the device is open, and the channel is dropped after the queue.
        let queue = unsafe {
            let vector = spread % (*context).num_comp_vectors.max(1) as usize;
            let channel = Owned::new(ibv_create_comp_channel(context), ibv_destroy_comp_channel)?;
            let raw =
                ibv_create_cq(context, entries as i32, null_mut(), channel.get(), vector as i32);
            Self { raw: Owned::new(raw, ibv_destroy_cq)?, channel, domain: domain.clone() }
        };
        rustix::io::ioctl_fionbio(queue.descriptor(), true)?;
        Ok(Arc::new(queue))
    }

    #[inline]
    pub fn poll<'a>(&self, room: &'a mut [MaybeUninit<ibv_wc>]) -> io::Result<&'a [ibv_wc]> {
        let (queue, first) = (self.raw.get(), room.as_mut_ptr().cast());
        // SAFETY: the provider fills as many entries as it says, and no more than there is room for.
        unsafe {
            let count = provider!(queue, poll_cq)(queue, room.len() as i32, first);
            let count = usize::try_from(count).map_err(|_| io::ErrorKind::InvalidData)?;
            Ok(std::slice::from_raw_parts(first, count))
        }
    }

    /// Takes a wake-up from the channel, and says whether there was one.
    pub fn take_wake_up(&self) -> bool {
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel does not block, and serves only this queue.
        unsafe {
            let woken = ibv_get_cq_event(self.channel.get(), &mut queue, &mut context) == 0;
            if woken {
                ibv_ack_cq_events(queue, 1);
            }
            woken
        }
    }

    /// Asks for one wake-up, at the next completion to be added.
    pub fn request_wake_up(&self) -> io::Result<()> {
        let queue = self.raw.get();
        // SAFETY: the queue is live.
        check(unsafe { provider!(queue, req_notify_cq)(queue, 0) })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.channel.get()).fd) }
    }
}

/// A shared receive queue whose receives are each good for one immediate.
pub(crate) struct ReceiveQueue {
    pub(super) raw: Owned<ibv_srq>,
    /// Set by [`Context::news`](super::Context::news) when the limit event has fired.
    ran_low: Arc<AtomicBool>,
    /// A ready-made chain, of which any tail can be posted.
    chain: Vec<ibv_recv_wr>,
    depth: u32,
    /// Receives that have completed and are not yet replaced.
    missing: u32,
    _registration: Memory,
    /// Broadcom's cards need an entry in each receive, which not all their drivers add. So all have this one, which
    /// names the word beside it. A write with an immediate leaves that alone.
    _entry: Box<(ibv_sge, u64)>,
}

// SAFETY: the chain points only into itself and to the entry.
unsafe impl Send for ReceiveQueue {}

impl ReceiveQueue {
    /// A full queue, whose receives complete under `id`.
    pub fn new(domain: &Arc<Domain>, depth: u32, id: u64) -> io::Result<Self> {
        let ran_low = Arc::new(AtomicBool::new(true));
        let mut wanted = ibv_srq_init_attr {
            srq_context: Arc::as_ptr(&ran_low).cast_mut().cast(),
            attr: ibv_srq_attr { max_wr: depth, max_sge: 1, srq_limit: 0 },
        };
        // SAFETY: the domain is live, and the flag is dropped after the queue.
        let raw =
            unsafe { Owned::new(ibv_create_srq(domain.raw.get(), &mut wanted), ibv_destroy_srq) }?;
        let mut entry = Box::new((ibv_sge::default(), 0u64));
        let word = &raw mut entry.1;
        // SAFETY: the word never moves, and is dropped after its registration.
        let registration = unsafe { Memory::new(domain, word.cast(), 8, Access::Local) }?;
        entry.0 = ibv_sge { addr: word as u64, length: 8, lkey: registration.local_key };
        let mut chain = vec![
            ibv_recv_wr {
                wr_id: id,
                sg_list: &raw mut entry.0,
                num_sge: 1,
                ..Default::default()
            };
            (depth as usize / 4).clamp(1, 32)
        ];
        let first = chain.as_mut_ptr();
        for next in 1..chain.len() {
            // SAFETY: both are inside the vector, which never grows.
            unsafe { (*first.add(next - 1)).next = first.add(next) };
        }
        let mut queue = Self {
            raw,
            ran_low,
            chain,
            depth,
            missing: depth,
            _registration: registration,
            _entry: entry,
        };
        queue.refill()?;
        Ok(queue)
    }

    /// Counts `used` completed receives, and replaces them once they make a batch.
    #[inline]
    pub fn replace(&mut self, used: u32) -> io::Result<()> {
        self.missing += used;
        if self.missing as usize >= self.chain.len() { self.refill() } else { Ok(()) }
    }

    fn refill(&mut self) -> io::Result<()> {
        let queue = self.raw.get();
        while self.missing > 0 {
            let count = self.chain.len().min(self.missing as usize);
            let mut refused = null_mut();
            // SAFETY: the tail is inside the chain, and its receives name only the registered word.
            unsafe {
                let tail = self.chain.as_mut_ptr().add(self.chain.len() - count);
                let result = check(provider!(queue, post_srq_recv)(queue, tail, &mut refused));
                self.missing -= match result {
                    Err(_) if refused.is_null() => 0,
                    Err(_) => refused.offset_from(tail) as u32,
                    Ok(()) => count as u32,
                };
                result?;
            }
        }
        if self.ran_low.load(Relaxed) {
            self.ran_low.store(false, Relaxed);
            let mut limit = ibv_srq_attr { srq_limit: self.depth / 8, ..Default::default() };
            // SAFETY: the queue is live. A device without the limit event refuses, which is harmless.
            unsafe { ibv_modify_srq(queue, &mut limit, IBV_SRQ_LIMIT as i32) };
        }
        Ok(())
    }
}
