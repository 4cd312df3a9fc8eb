//! An endpoint's network port, and the mailbox through which distant ranks grant their windows.
//!
//! The mailbox is a knock word and one slot per rank. To make contact, a rank writes the place of
//! its window into its slot of the other's mailbox. The other answers in the same way, so it makes
//! no difference who starts, or whether both do.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::Duration;

use crate::backend::{Access, Capabilities, Directory, Immediate, Port, PortEvent, RemotePlace};
use crate::engine::NetworkSetup;
use crate::engine::staging::Staging;
use crate::host::Host;
use crate::layout::Layout;
use crate::memory::{Memory, Registrar};
use crate::{Result, error};

pub(super) const GRANT_BYTES: usize = 32;
const PLACE_BYTES: usize = 24;

pub struct Network {
    // First, so that the device lets go before the memory below is freed.
    pub port: Box<dyn Port>,
    pub capabilities: Capabilities,
    pub device_atomics: bool,
    /// Whether a write without an immediate is free in front of one that has one.
    pub joins_writes: bool,
    pub staging: Staging,
    pub events: Vec<PortEvent>,
    /// The ranks whose grant has come, but for which no window could be made yet.
    pub knocking: Vec<usize>,
    /// The ranks for which a ring's or a status block's write has met a full queue.
    pub choked: VecDeque<usize>,
    /// Without immediates: the next contacted peer whose status is looked at.
    pub scan: usize,
    /// When the peers' silence is next counted.
    pub next_beat: Duration,
    mailbox: Memory,
    mailboxes: Box<[RemotePlace]>,
}

/// The words of a grant. The last one tells a whole grant from a torn or an absent one.
pub(super) fn grant(place: RemotePlace) -> [u64; 4] {
    let words = [place.address, place.key[0], place.key[1]];
    let mix = |sum: u64, word: &u64| (sum.rotate_left(29) ^ word).wrapping_mul(0x9e3779b97f4a7c15);
    [words[0], words[1], words[2], words.iter().fold(1, mix) | 1]
}

impl Network {
    pub fn new(
        setup: NetworkSetup,
        host: &dyn Host,
        registrar: &Registrar,
        layout: &Layout,
    ) -> Result<Self> {
        Ok(Self {
            mailbox: registrar.allocate(host, (1 + layout.ranks) * GRANT_BYTES, Access::Remote)?,
            joins_writes: setup.port.joins_writes()
                && setup.capabilities.ordered_writes
                && setup.capabilities.immediate != Immediate::None,
            port: setup.port,
            capabilities: setup.capabilities,
            device_atomics: setup.device_atomics,
            staging: Staging::default(),
            events: Vec::new(),
            knocking: Vec::new(),
            choked: VecDeque::new(),
            scan: 0,
            next_beat: Duration::ZERO,
            mailboxes: Box::default(),
        })
    }

    /// The mailbox's place, and then the port's address.
    pub fn address(&self, index: usize) -> Vec<u8> {
        let place = grant(self.mailbox.remote(index));
        [&bytemuck::bytes_of(&place)[..PLACE_BYTES], &self.port.address()].concat()
    }

    pub fn start(&mut self, addresses: &Directory) -> Result<()> {
        let mut mailboxes = Vec::with_capacity(addresses.len());
        let mut ports = Vec::with_capacity(addresses.len());
        for (rank, address) in addresses.iter().enumerate() {
            let (place, port) = address
                .split_at_checked(PLACE_BYTES)
                .ok_or_else(|| error!(Bootstrap, "rank {rank} sent no network address"))?;
            let [address, first, second]: [u64; 3] = bytemuck::pod_read_unaligned(place);
            mailboxes.push(RemotePlace { address, key: [first, second] });
            ports.push(port.into());
        }
        self.mailboxes = mailboxes.into();
        self.port.start(ports.into())
    }

    /// The knock word of `peer`.
    pub(super) fn knock_place(&self, peer: usize) -> RemotePlace {
        self.mailboxes[peer]
    }

    /// The slot of `rank` in the mailbox of `peer`.
    pub(super) fn slot_place(&self, peer: usize, rank: usize) -> RemotePlace {
        let mailbox = self.mailboxes[peer];
        let address = mailbox.address.wrapping_add(((1 + rank) * GRANT_BYTES) as u64);
        RemotePlace { address, ..mailbox }
    }

    fn words(&self) -> &[AtomicU64] {
        let (start, len) = (self.mailbox.start().cast().as_ptr(), self.mailbox.size() / 8);
        // SAFETY: the mailbox is aligned pages, which are only ever used as atomics.
        unsafe { std::slice::from_raw_parts(start, len) }
    }

    /// Whether a grant has come since the last call, on a device without immediates.
    pub fn take_knock(&self) -> bool {
        let knock = &self.words()[0];
        knock.load(Relaxed) != 0 && knock.swap(0, SeqCst) != 0
    }

    /// The window that `rank` has granted, if its grant is here.
    pub fn granted(&self, rank: usize) -> Option<RemotePlace> {
        let slot = self.words().get((1 + rank) * 4..)?.first_chunk::<4>()?;
        let words = slot.each_ref().map(|word| word.load(Acquire));
        let place = RemotePlace { address: words[0], key: [words[1], words[2]] };
        (grant(place) == words).then_some(place)
    }
}
