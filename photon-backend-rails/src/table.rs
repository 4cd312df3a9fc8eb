//! Where peers find a registration's keys for the further rails.
//!
//! A key has two words. The first is the first rail's, and the second is a *ticket*: a slot of the owner's table,
//! with a number that is never used again. A peer reads the slot through the device, without the owner's help. It
//! holds a check of the ticket and the keys, and then a key for each further rail.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crossbeam_queue::ArrayQueue;
use photon_core::Result;
use photon_core::backend::{Access, Backend, LocalPlace, Registration, RemotePlace};

use crate::MAX_RAILS;
use crate::backend::Seat;

/// How many registrations can be striped at a time.
pub const SLOTS: usize = 4096;
/// How many slots an endpoint reads at a time. One more place takes what is read for no use.
pub const LANDINGS: usize = 64;
const LANDING_WORDS: usize = (LANDINGS + 1) * MAX_RAILS;

/// A registration's remote keys, by rail.
pub type Keys = [u64; MAX_RAILS];

pub struct Table {
    /// By card. They go before the words.
    registrations: Vec<Box<dyn Registration>>,
    /// For each endpoint, its slots and then its landings.
    words: Box<[AtomicU64]>,
    words_per_endpoint: usize,
    /// It takes no lock, since an allocator's hook may register memory.
    free: ArrayQueue<u16>,
    tickets: AtomicU64,
}

fn check(ticket: u64, further: &[u64]) -> u64 {
    let mix = |sum: u64, word: &u64| (sum.rotate_left(29) ^ word).wrapping_mul(0x9e3779b97f4a7c15);
    further.iter().fold(mix(1, &ticket), mix) | 1
}

/// Where in the table of an endpoint with so many `rails` the slot of `ticket` starts, in words.
pub fn slot_of(ticket: u64, rails: usize) -> usize {
    ticket as usize % SLOTS * rails
}

impl Table {
    pub fn new(cards: &[Box<dyn Backend>], seats: &[Vec<Seat>]) -> Result<Self> {
        let words_per_endpoint =
            SLOTS * seats.iter().map(Vec::len).fold(0, usize::max) + LANDING_WORDS;
        let words: Box<[_]> = (0..seats.len() * words_per_endpoint).map(|_| 0.into()).collect();
        let (start, len) = (NonNull::from(&*words).cast(), size_of_val(&*words));
        // SAFETY: the words are atomics, and outlive the registrations.
        let registrations =
            cards.iter().map(|it| unsafe { it.register(start, len, Access::Rings) });
        let registrations = registrations.collect::<Result<_>>()?;
        let free = ArrayQueue::new(SLOTS);
        (0..SLOTS as u16).for_each(|slot| _ = free.push(slot));
        Ok(Self { registrations, words, words_per_endpoint, free, tickets: 1.into() })
    }

    /// The slots of `endpoint`, as peers of one of its rails name them.
    pub fn place(&self, endpoint: usize, seat: Seat) -> RemotePlace {
        let start = self.registrations[seat.card].remote(seat.port);
        let offset = (8 * endpoint * self.words_per_endpoint) as u64;
        RemotePlace { address: start.address + offset, ..start }
    }

    /// A new ticket, unless all slots are taken.
    pub fn issue(&self) -> Option<u64> {
        let slot = self.free.pop()?;
        Some(self.tickets.fetch_add(1, Relaxed) * SLOTS as u64 + u64::from(slot))
    }

    /// Shows the peers of `endpoint` the keys of `ticket`, one for each of its rails.
    pub fn publish(&self, ticket: u64, endpoint: usize, keys: &[u64]) {
        let slot = &self.words[endpoint * self.words_per_endpoint + slot_of(ticket, keys.len())..];
        slot[1..].iter().zip(&keys[1..]).for_each(|(word, &key)| word.store(key, Relaxed));
        slot[0].store(check(ticket, &keys[1..]), Release);
    }

    /// Frees its slot. The keys stay there until it is used again, and open nothing.
    pub fn retire(&self, ticket: u64) {
        let _ = self.free.push(slot_of(ticket, 1) as u16);
    }

    fn landing_words(&self, endpoint: usize, landing: usize) -> &[AtomicU64] {
        let start = (endpoint + 1) * self.words_per_endpoint - LANDING_WORDS + landing * MAX_RAILS;
        &self.words[start..start + MAX_RAILS]
    }

    /// A place to which a rail of `endpoint` can read a slot.
    pub fn landing(&self, endpoint: usize, seat: Seat, landing: usize) -> LocalPlace {
        let address = self.landing_words(endpoint, landing).as_ptr().cast_mut().cast();
        LocalPlace { address, key: self.registrations[seat.card].local(seat.port) }
    }

    /// The keys that were read there from a peer with so many `rails`, if they are those of `ticket`.
    pub fn landed(
        &self,
        endpoint: usize,
        landing: usize,
        ticket: u64,
        rails: usize,
    ) -> Option<Keys> {
        let words = self.landing_words(endpoint, landing);
        let keys: Keys = std::array::from_fn(|index| words[index].load(Relaxed));
        (keys[0] == check(ticket, &keys[1..rails])).then_some(keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_gives_its_keys_to_its_own_ticket_alone() {
        let table = Table::new(&[], &vec![vec![Seat { card: 0, port: 0 }; 3]; 2]).unwrap();
        let read = |ticket| {
            let slot = &table.words[table.words_per_endpoint + slot_of(ticket, 3)..][..3];
            for (to, from) in table.landing_words(0, 0).iter().zip(slot) {
                to.store(from.load(Relaxed), Relaxed);
            }
            table.landed(0, 0, ticket, 3).map(|keys| [keys[1], keys[2]])
        };
        let tickets: Vec<_> = std::iter::from_fn(|| table.issue()).collect();
        assert_eq!((tickets.len(), read(tickets[0])), (SLOTS, None));
        tickets.iter().for_each(|&ticket| table.publish(ticket, 1, &[0, ticket, !ticket]));
        assert!(tickets.iter().all(|&ticket| read(ticket) == Some([ticket, !ticket])));
        table.retire(tickets[7]);
        let next = table.issue().unwrap();
        table.publish(next, 1, &[0, 5, 6]);
        assert_eq!((read(tickets[7]), read(next), table.issue()), (None, Some([5, 6]), None));
    }
}
