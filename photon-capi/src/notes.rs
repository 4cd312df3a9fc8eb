//! What the rendezvous calls tell each other, and the search among those that wait to be taken.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;

use bytemuck::{Pod, Zeroable};

use crate::ids::CALLERS;

/// The kinds of [`Note`]. The first three wait at their target until a call takes them.
pub const TO_READ: u8 = 1;
pub const TO_WRITE: u8 = 2;
pub const ANNOUNCEMENT: u8 = 3;
pub const FIN: u8 = 4;
/// The local id of a request's operation.
pub const DONE: u8 = 5;

/// What the rendezvous calls tell a peer, or their own rank. It travels as a byte-string id.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Note {
    /// First, and never [`CALLERS`].
    pub kind: u8,
    pub unused: [u8; 3],
    pub tag: c_int,
    /// A handle on the rank that made the offer, or posted the operation.
    pub request: u64,
    pub address: u64,
    pub size: u64,
    pub key: [u64; 2],
}

impl Note {
    /// The bytes up to the end of the handle, which are all that the last two kinds have.
    const SHORT: usize = 16;

    pub fn new(kind: u8, request: u64) -> Self {
        Self { kind, request, ..Self::default() }
    }

    #[inline]
    pub fn parse(id: &[u8]) -> Option<Self> {
        let mut note = Self::new(*id.first().filter(|&&kind| kind != CALLERS)?, 0);
        (id.len() == note.bytes().len()).then_some(())?;
        bytemuck::bytes_of_mut(&mut note)[..id.len()].copy_from_slice(id);
        Some(note)
    }

    pub fn bytes(&self) -> &[u8] {
        let all = bytemuck::bytes_of(self);
        if self.kind >= FIN { &all[..Self::SHORT] } else { all }
    }
}

/// Which notes a call takes. A note with a negative tag has any.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub kind: u8,
    pub peer: Option<usize>,
    pub size: Option<u64>,
    pub tag: Option<c_int>,
}

/// Whether a search goes by the peer, the size and the tag.
type Criteria = [bool; 3];
/// A note's kind, and those three, each 0 unless it counts.
type Key = (u8, u32, u64, c_int);

fn key([by_peer, by_size, by_tag]: Criteria, &(peer, note): &(usize, Note)) -> Key {
    let tag = if by_tag { note.tag.max(-1) } else { 0 };
    (note.kind, if by_peer { peer as u32 } else { 0 }, if by_size { note.size } else { 0 }, tag)
}

/// What peers have offered and announced.
#[derive(Default)]
pub struct Notes {
    /// By their numbers in the order of arrival, each with its sender.
    all: BTreeMap<u64, (usize, Note)>,
    arrivals: u64,
    /// One for each kind of search that the oldest note did not satisfy, until no note is left.
    indices: BTreeMap<Criteria, BTreeSet<(Key, u64)>>,
}

impl Notes {
    pub fn add(&mut self, peer: usize, note: Note) {
        self.arrivals += 1;
        self.all.insert(self.arrivals, (peer, note));
        for (&criteria, index) in &mut self.indices {
            index.insert((key(criteria, &(peer, note)), self.arrivals));
        }
    }

    fn oldest(&mut self, Wanted { kind, peer, size, tag }: Wanted) -> Option<u64> {
        let criteria = [peer.is_some(), size.is_some(), tag.is_some()];
        let keys = [tag.unwrap_or(0), if tag.is_some() { -1 } else { 0 }]
            .map(|tag| (kind, peer.unwrap_or(0) as u32, size.unwrap_or(0), tag));
        let (&number, first) = self.all.first_key_value()?;
        if keys.contains(&key(criteria, first)) {
            return Some(number);
        }
        let index = self.indices.entry(criteria).or_insert_with(|| {
            // One by one, since collecting would take a long allocation.
            let mut index = BTreeSet::new();
            index.extend(self.all.iter().map(|(&number, note)| (key(criteria, note), number)));
            index
        });
        let first = |key| Some(index.range((key, 0)..=(key, u64::MAX)).next()?.1);
        keys.into_iter().filter_map(first).min()
    }

    /// The oldest that is wanted, with its sender.
    pub fn peek(&mut self, wanted: Wanted) -> Option<(usize, Note)> {
        self.oldest(wanted).map(|number| self.all[&number])
    }

    pub fn take(&mut self, wanted: Wanted) -> Option<(usize, Note)> {
        let number = self.oldest(wanted)?;
        let taken = self.all.remove(&number)?;
        self.indices.retain(|&criteria, index| {
            index.remove(&(key(criteria, &taken), number));
            !index.is_empty()
        });
        Some(taken)
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::option::of;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_oldest_note_that_matches_is_taken(
            steps in vec((any::<bool>(), 1..3u8, of(0..3usize), of(0..3u64), of(0..3)), 0..200),
        ) {
            let (mut notes, mut model) = (Notes::default(), Vec::<(usize, Note)>::new());
            for (request, (adds, kind, peer, size, tag)) in (0..).zip(steps) {
                if adds {
                    let (size, tag) = (size.unwrap_or(0), tag.unwrap_or(-7));
                    let note = Note { size, tag, ..Note::new(kind, request) };
                    notes.add(peer.unwrap_or(0), note);
                    model.push((peer.unwrap_or(0), note));
                    continue;
                }
                let oldest = model.iter().position(|(from, note)| {
                    note.kind == kind
                        && peer.is_none_or(|peer| peer == *from)
                        && size.is_none_or(|size| size == note.size)
                        && tag.is_none_or(|tag| tag == note.tag || note.tag < 0)
                });
                let taken = notes.take(Wanted { kind, peer, size, tag }).map(|it| it.1.request);
                prop_assert_eq!(taken, oldest.map(|place| model.remove(place).1.request));
            }
        }
    }
}
