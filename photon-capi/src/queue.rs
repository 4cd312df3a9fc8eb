//! Events in the order of their arrival, and counts by peer.

use std::collections::{BTreeMap, LinkedList, VecDeque};

use api::Event;

use crate::heap::SMALL;

/// An event, with its number among all that the endpoint has deferred.
pub type Numbered = (u64, Event);

const CHUNK: usize = SMALL / size_of::<Numbered>();
const _: () = assert!(size_of::<Numbered>() <= 96);

/// It grows and shrinks by small chunks, and so never doubles. Only the last can be empty.
#[derive(Default)]
struct Chunks(LinkedList<VecDeque<Numbered>>);

impl Chunks {
    #[inline]
    fn push(&mut self, event: Numbered) {
        if self.0.back().is_none_or(|last| last.len() == CHUNK) {
            self.0.push_back(VecDeque::with_capacity(CHUNK));
        }
        if let Some(last) = self.0.back_mut() {
            last.push_back(event);
        }
    }

    #[inline]
    fn front(&self) -> Option<&Numbered> {
        self.0.front()?.front()
    }

    #[inline]
    fn pop(&mut self) -> Option<Numbered> {
        let (has_more, first) = (self.0.len() > 1, self.0.front_mut()?);
        let event = first.pop_front();
        if has_more && first.is_empty() {
            self.0.pop_front();
        }
        event
    }
}

#[derive(Default)]
pub struct Queue {
    /// What a search for one peer's has passed over, so that the next need not. All of it is older than
    /// the rest.
    passed: BTreeMap<Option<usize>, Chunks>,
    rest: Chunks,
    len: usize,
}

impl Queue {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn push(&mut self, event: Numbered) {
        self.len += 1;
        self.rest.push(event);
    }

    pub fn front(&self) -> Option<&Numbered> {
        let passed = self.passed.values().filter_map(Chunks::front);
        passed.min_by_key(|(number, _)| number).or_else(|| self.rest.front())
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Event> {
        if !self.passed.is_empty() {
            return self.pop_of(self.front()?.1.peer());
        }
        self.rest.pop().map(|(_, event)| (self.len -= 1, event).1)
    }

    /// The oldest that is about `peer`.
    pub fn pop_of(&mut self, peer: Option<usize>) -> Option<Event> {
        let mut found = self.passed.get_mut(&peer).and_then(Chunks::pop);
        if self.passed.get(&peer).is_some_and(|left| left.front().is_none()) {
            self.passed.remove(&peer);
        }
        while found.is_none() {
            match self.rest.pop()? {
                next if next.1.peer() == peer => found = Some(next),
                next => self.passed.entry(next.1.peer()).or_default().push(next),
            }
        }
        self.len -= 1;
        found.map(|(_, event)| event)
    }
}

/// How many of something there are for each peer.
#[derive(Default)]
pub struct Tally {
    all: usize,
    by_peer: BTreeMap<usize, usize>,
}

impl Tally {
    #[inline]
    pub fn add(&mut self, peer: Option<usize>, change: isize) {
        self.all = self.all.wrapping_add_signed(change);
        if let Some(peer) = peer.filter(|_| change != 0) {
            let count = self.by_peer.entry(peer).or_default();
            *count = count.wrapping_add_signed(change);
        }
    }

    /// For `peer`, or for all.
    #[inline]
    pub fn get(&self, peer: Option<usize>) -> usize {
        peer.map_or(self.all, |peer| self.by_peer.get(&peer).copied().unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use api::internal::c::ending;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_oldest_is_taken_of_a_peer_or_of_all(steps in vec((0..6, 0..4usize), 0..600)) {
            let (mut queue, mut model) = (Queue::default(), Vec::<Event>::new());
            for (number, (step, peer)) in (0..).zip(steps) {
                if step > 1 {
                    model.push(ending(peer, Some((number, None)), Ok(0)));
                    queue.push((number, model[model.len() - 1].clone()));
                } else {
                    let oldest = model.iter().position(|event| step == 0 || event.peer() == Some(peer));
                    let taken = if step == 0 { queue.pop() } else { queue.pop_of(Some(peer)) };
                    prop_assert_eq!(taken, oldest.map(|place| model.remove(place)));
                }
                prop_assert_eq!((queue.len(), queue.front().map(|it| &it.1)), (model.len(), model.first()));
            }
        }
    }
}
