//! The kinds of network, and their order.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A network together with what drives it. Only cards of one kind talk to each other.
///
/// Between kinds of one class and speed, the earlier is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    /// libfabric's `cxi`.
    Slingshot,
    /// libfabric's `efa`.
    Efa,
    /// Through libibverbs.
    InfiniBand,
    /// Omni-Path through libfabric's `opx`.
    Opx,
    /// Omni-Path through libfabric's `psm2`.
    Psm2,
    /// Gemini or Aries, through uGNI.
    Aries,
    /// InfiniBand through libfabric's `verbs;ofi_rxm`.
    RxmInfiniBand,
    /// Through libibverbs.
    Roce,
    /// Omni-Path through libibverbs, where each post is a system call.
    OmniPathVerbs,
    /// RoCE, iWARP or Omni-Path through `verbs;ofi_rxm`.
    RxmOther,
    /// Through libibverbs.
    SoftRoce,
    /// Soft-RoCE or software iWARP through `verbs;ofi_rxm`.
    RxmSoftware,
    /// Any of libfabric's providers on sockets.
    Tcp,
    /// A provider of libfabric that is used only when it is named.
    OtherProvider,
    /// The adapter that the uDAPL backend finds.
    Dapl,
}

/// What counts before speed. The greatest is the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
    /// The CPU moves the bytes.
    Software,
    /// RDMA that many hosts have on the side, as on a port for management.
    Rdma,
    /// A network that is built for a job's traffic.
    Interconnect,
}

/// The kernel's RDMA in software has none of the offloads that TCP has, and so gains nothing from a faster link.
const SOFTWARE_RDMA_MEGABITS: u32 = 10_000;

impl Kind {
    pub(super) const ALL: [Self; 15] = [
        Self::Slingshot,
        Self::Efa,
        Self::InfiniBand,
        Self::Opx,
        Self::Psm2,
        Self::Aries,
        Self::RxmInfiniBand,
        Self::Roce,
        Self::OmniPathVerbs,
        Self::RxmOther,
        Self::SoftRoce,
        Self::RxmSoftware,
        Self::Tcp,
        Self::OtherProvider,
        Self::Dapl,
    ];

    /// The value of `PHOTON_BACKEND` that drives it.
    pub fn backend(self) -> &'static str {
        match self {
            Self::InfiniBand | Self::Roce | Self::OmniPathVerbs | Self::SoftRoce => "verbs",
            Self::Aries => "ugni",
            Self::Dapl => "dapl",
            _ => "fabric",
        }
    }

    pub(super) fn needs_libfabric(self) -> bool {
        self.backend() == "fabric"
    }

    pub(super) fn class(self) -> Class {
        match self {
            Self::Roce | Self::OmniPathVerbs | Self::RxmOther | Self::Dapl => Class::Rdma,
            Self::SoftRoce | Self::RxmSoftware | Self::Tcp | Self::OtherProvider => Class::Software,
            _ => Class::Interconnect,
        }
    }

    /// What a host can send through so many `cards` with links of this speed.
    pub(super) fn throughput(self, megabits: u32, cards: usize) -> u64 {
        match self {
            Self::SoftRoce | Self::RxmSoftware => megabits.min(SOFTWARE_RDMA_MEGABITS).into(),
            Self::Tcp => megabits.into(),
            _ => u64::from(megabits) * cards as u64,
        }
    }

    /// The kind that a port of the verbs backend has when libfabric drives it.
    pub fn through_libfabric(self) -> Option<Self> {
        match self {
            Self::InfiniBand => Some(Self::RxmInfiniBand),
            Self::Roce | Self::OmniPathVerbs => Some(Self::RxmOther),
            Self::SoftRoce => Some(Self::RxmSoftware),
            _ => None,
        }
    }

    pub(super) fn bit(self) -> u16 {
        1 << self as u16
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Slingshot => "Slingshot",
            Self::Efa => "EFA",
            Self::InfiniBand | Self::RxmInfiniBand => "InfiniBand",
            Self::Opx | Self::Psm2 | Self::OmniPathVerbs => "Omni-Path",
            Self::Aries => "Aries",
            Self::Roce => "RoCE",
            Self::RxmOther | Self::Dapl => "RDMA",
            Self::SoftRoce => "Soft-RoCE",
            Self::RxmSoftware => "software RDMA",
            Self::Tcp => "TCP",
            Self::OtherProvider => "other",
        })
    }
}
