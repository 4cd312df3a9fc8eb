//! Queue pairs and their states.

use std::io;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use ibverbs_sys::ibv_qp_state::{
    IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS,
};
use ibverbs_sys::*;

use super::queues::provider;
use super::{CompletionQueue, Owned, ReceiveQueue, check};
use crate::handshake::Address;

macro_rules! mask {
    ($($name:ident)|*) => { 0 $(| ibv_qp_attr_mask::$name.0)* };
}

/// This side's half of every path.
#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub own: Address,
    pub port: u8,
    pub gid_index: u8,
    pub pkey_index: u16,
    pub service_level: u8,
    pub traffic_class: u8,
    /// Whether packets carry a global header even within the subnet.
    pub always_global: bool,
    /// How many reads and atomics it starts at once.
    pub initiator_depth: u8,
    /// The queue key, and the first packet's number: both differ from job to job.
    pub secret: u32,
}

impl Path {
    pub(super) fn to(&self, peer: &Address) -> ibv_ah_attr {
        ibv_ah_attr {
            grh: ibv_global_route {
                dgid: ibv_gid { raw: peer.gid },
                flow_label: 0,
                sgid_index: self.gid_index,
                hop_limit: 64,
                traffic_class: self.traffic_class,
            },
            dlid: u16::from_le_bytes(peer.lid),
            sl: self.service_level,
            is_global: (self.always_global || peer.gid[..8] != self.own.gid[..8]).into(),
            port_num: self.port,
            ..Default::default()
        }
    }

    /// Keys with the top bit set are the kernel's.
    pub(super) fn queue_key(&self) -> u32 {
        self.secret >> 1
    }
}

/// A connection's timers, in the device's own codes.
#[derive(Clone, Copy)]
pub(crate) struct Timers {
    pub ack_timeout: u8,
    pub retry_count: u8,
    pub rnr_timer: u8,
}

/// A queue pair. It must be dropped before the receive queue that it uses.
pub(crate) struct QueuePair {
    pub(super) raw: Owned<ibv_qp>,
    completions: Arc<CompletionQueue>,
    /// The inline size that the driver has granted.
    pub inline: u32,
}

impl QueuePair {
    fn create(
        completions: &Arc<CompletionQueue>,
        mut wanted: ibv_qp_init_attr,
    ) -> io::Result<Self> {
        (wanted.send_cq, wanted.recv_cq) = (completions.raw.get(), completions.raw.get());
        // SAFETY: the domain and the queues are live.
        let raw = unsafe {
            Owned::new(ibv_create_qp(completions.domain.raw.get(), &mut wanted), ibv_destroy_qp)
        }?;
        Ok(Self { raw, completions: completions.clone(), inline: wanted.cap.max_inline_data })
    }

    /// A reliable queue pair for `peer`, not yet joined.
    pub fn reliable(
        completions: &Arc<CompletionQueue>,
        receives: &ReceiveQueue,
        peer: usize,
        depth: u32,
        inline: u32,
    ) -> io::Result<Self> {
        let wanted = ibv_qp_init_attr {
            qp_context: without_provenance_mut(peer + 1),
            srq: receives.raw.get(),
            cap: ibv_qp_cap {
                max_send_wr: depth,
                max_send_sge: 1,
                max_inline_data: inline,
                ..Default::default()
            },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            ..Default::default()
        };
        Self::create(completions, wanted)
    }

    /// A datagram queue pair, not yet started, all of whose sends are signalled.
    pub(super) fn datagram(completions: &Arc<CompletionQueue>, depth: u32) -> io::Result<Self> {
        let cap = ibv_qp_cap {
            max_send_wr: depth,
            max_recv_wr: depth,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let wanted = ibv_qp_init_attr {
            cap,
            qp_type: ibv_qp_type::IBV_QPT_UD,
            sq_sig_all: 1,
            ..Default::default()
        };
        Self::create(completions, wanted)
    }

    /// Empties a datagram queue pair, in whatever state, and makes it ready to send.
    pub(super) fn start_datagrams(&self, path: &Path) -> io::Result<()> {
        let attributes = ibv_qp_attr {
            pkey_index: path.pkey_index,
            port_num: path.port,
            qkey: path.queue_key(),
            ..Default::default()
        };
        self.enter(IBV_QPS_RESET, attributes, 0)?;
        self.enter(IBV_QPS_INIT, attributes, mask!(IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY))?;
        self.enter(IBV_QPS_RTR, attributes, 0)?;
        self.enter(IBV_QPS_RTS, attributes, mask!(IBV_QP_SQ_PSN))
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is live.
        unsafe { (*self.raw.get()).qp_num }
    }

    /// Connects to queue pair `number` of `peer`. If the peer cannot be resolved, it may be called
    /// again.
    pub fn join(&self, path: &Path, timers: Timers, peer: &Address, number: u32) -> io::Result<()> {
        let attributes = ibv_qp_attr {
            pkey_index: path.pkey_index,
            port_num: path.port,
            qp_access_flags: self.completions.domain.remote_access(),
            ah_attr: path.to(peer),
            path_mtu: path.own.mtu.min(peer.mtu).into(),
            dest_qp_num: number,
            rq_psn: path.secret >> 8,
            sq_psn: path.secret >> 8,
            max_dest_rd_atomic: path.own.responder_depth,
            max_rd_atomic: path.initiator_depth.min(peer.responder_depth),
            min_rnr_timer: timers.rnr_timer,
            timeout: timers.ack_timeout,
            retry_cnt: timers.retry_count,
            // Seven is for ever: a receiver that is not ready is slow, not dead.
            rnr_retry: 7,
            ..Default::default()
        };
        let receiving = mask!(IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)
            | mask!(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
        let sending = mask!(IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT)
            | mask!(IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY);
        self.enter(
            IBV_QPS_INIT,
            attributes,
            mask!(IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
        )?;
        self.enter(IBV_QPS_RTR, attributes, receiving)?;
        self.enter(IBV_QPS_RTS, attributes, sending)
    }

    /// Stops all traffic.
    pub fn halt(&self) -> io::Result<()> {
        self.enter(IBV_QPS_ERR, ibv_qp_attr::default(), 0)
    }

    fn enter(
        &self,
        state: ibv_qp_state::Type,
        mut attributes: ibv_qp_attr,
        mask: u32,
    ) -> io::Result<()> {
        attributes.qp_state = state;
        loop {
            // SAFETY: the queue pair is live, and the attributes hold no pointers.
            match check(unsafe {
                ibv_modify_qp(self.raw.get(), &mut attributes, (mask | mask!(IBV_QP_STATE)) as i32)
            }) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }

    /// # Safety
    /// `first` starts a well-formed chain, whose memory stays valid for as long as the device may
    /// use it.
    #[inline]
    pub(super) unsafe fn post(&self, first: *mut ibv_send_wr) -> io::Result<()> {
        let pair = self.raw.get();
        // SAFETY: the queue pair is live, and the caller vouches for the chain.
        check(unsafe { provider!(pair, post_send)(pair, first, &mut null_mut()) })
    }
}
