//! Wireup: how two ranks learn where each other's ring areas are.
//!
//! A mailbox is a flag and one slot per rank. To make contact, a rank writes the place of its ring
//! area into its slot of the other's mailbox. The other answers in the same way, so it makes no
//! difference who starts, or whether both do.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use crate::backend::{Access, Directory, RemotePlace};
use crate::engine::env::Env;
use crate::memory::Memory;
use crate::{Result, error};

pub const WIREUP_BYTES: usize = 32;
const PLACE_BYTES: usize = 24;

/// The words of a wireup. The last one is never 0, and tells a whole one from a torn or absent one.
pub fn wireup(place: RemotePlace) -> [u64; 4] {
    let words = [place.address, place.key[0], place.key[1]];
    let mix = |sum: u64, word: &u64| (sum.rotate_left(29) ^ word).wrapping_mul(0x9e3779b97f4a7c15);
    [words[0], words[1], words[2], words.iter().fold(1, mix) | 1]
}

pub struct Mailbox {
    memory: Memory,
    /// Each address starts with the place of a mailbox.
    addresses: Directory,
}

impl Mailbox {
    pub fn new(env: &Env) -> Result<Self> {
        let len = (1 + env.layout.ranks) * WIREUP_BYTES;
        let memory = env.registrar.allocate(&*env.host, len, Access::Rings)?;
        Ok(Self { memory, addresses: Directory::default() })
    }

    /// Its place for peers of port `index`, and then that port's own `address`.
    pub fn address(&self, index: usize, address: &[u8]) -> Vec<u8> {
        [&bytemuck::bytes_of(&wireup(self.memory.remote(index)))[..PLACE_BYTES], address].concat()
    }

    /// Takes every rank's [`address`](Self::address), and returns the ports' own.
    pub fn learn(&mut self, addresses: &Directory) -> Directory {
        self.addresses = addresses.clone();
        addresses.view(|address| address.get(PLACE_BYTES..).map(Vec::from))
    }

    /// In the mailbox of `peer`: the slot of `rank`, or with `None` the flag.
    pub fn place(&self, peer: usize, rank: Option<usize>) -> Result<RemotePlace> {
        let whole = self.addresses.get(peer)?;
        let place = whole.get(..PLACE_BYTES);
        let place =
            place.ok_or_else(|| error!(Bootstrap, "rank {peer} sent no network address"))?;
        let [address, first, second]: [u64; 3] = bytemuck::pod_read_unaligned(place);
        let offset = rank.map_or(0, |rank| (1 + rank) * WIREUP_BYTES);
        Ok(RemotePlace { address, key: [first, second] }.offset(offset as u64))
    }

    fn words(&self) -> &[AtomicU64] {
        let (start, len) = (self.memory.start().cast().as_ptr(), self.memory.size() / 8);
        // SAFETY: the mailbox is aligned pages, which are only ever used as atomics.
        unsafe { std::slice::from_raw_parts(start, len) }
    }

    /// Whether a wireup has come since the last call, on a device without immediates.
    pub fn take_flag(&self) -> bool {
        let flag = &self.words()[0];
        flag.load(Relaxed) != 0 && flag.swap(0, SeqCst) != 0
    }

    /// The ring area of `rank`, if its wireup is here.
    pub fn read(&self, rank: usize) -> Option<RemotePlace> {
        let slot = self.words().get((1 + rank) * 4..)?.first_chunk::<4>()?;
        let words = slot.each_ref().map(|word| word.load(Acquire));
        let place = RemotePlace { address: words[0], key: [words[1], words[2]] };
        (wireup(place) == words).then_some(place)
    }
}
