//! Posted receives: memory that the program has chosen for messages that are yet to come.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::completions::Completions;
use crate::memory::Memory;
use crate::{Error, error};

/// Which messages a posted receive takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pattern {
    pub(crate) peer: Option<usize>,
    pub(crate) tag: Option<u64>,
}

impl Pattern {
    /// Any message.
    pub const ANY: Self = Self { peer: None, tag: None };

    /// The same, but only from `peer`.
    #[must_use]
    pub const fn peer(self, peer: usize) -> Self {
        Self { peer: Some(peer), ..self }
    }

    /// The same, but only with `tag`.
    #[must_use]
    pub const fn tag(self, tag: u64) -> Self {
        Self { tag: Some(tag), ..self }
    }
}

pub struct Receive {
    pub pattern: Pattern,
    pub id: u64,
    pub to: *mut u8,
    pub len: usize,
    /// What keeps the bytes alive, unless the caller does.
    pub memory: Option<Arc<Memory>>,
}

/// A search passes over so many receives before it files them.
const PASSED: usize = 16;

type Key = (Option<usize>, Option<u64>);

/// Receives that searches have passed over, so that the next need not. They are numbered by age.
#[derive(Default)]
struct Filed {
    all: BTreeMap<i64, Receive>,
    by_pattern: BTreeSet<(Key, i64)>,
    by_id: BTreeSet<(u64, i64)>,
}

impl Filed {
    fn insert(&mut self, number: i64, receive: Receive) {
        self.by_pattern.insert(((receive.pattern.peer, receive.pattern.tag), number));
        self.by_id.insert((receive.id, number));
        self.all.insert(number, receive);
    }

    fn remove(&mut self, number: i64) -> Option<Receive> {
        let receive = self.all.remove(&number)?;
        self.by_pattern.remove(&((receive.pattern.peer, receive.pattern.tag), number));
        self.by_id.remove(&(receive.id, number));
        Some(receive)
    }
}

fn oldest<K: Ord + Copy>(index: &BTreeSet<(K, i64)>, key: K) -> Option<i64> {
    index.range((key, i64::MIN)..=(key, i64::MAX)).next().map(|&(_, number)| number)
}

/// In posting order: those that are filed, and then the rest.
#[derive(Default)]
pub struct Receives {
    filed: Filed,
    rest: VecDeque<Receive>,
    len: usize,
}

impl Receives {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn iter(&self) -> impl Iterator<Item = &Receive> {
        self.filed.all.values().chain(&self.rest)
    }

    pub fn post(&mut self, receive: Receive) {
        self.len += 1;
        self.rest.push_back(receive);
    }

    /// Takes back one whose message did not come after all.
    pub fn restore(&mut self, receive: Receive) {
        self.len += 1;
        match self.filed.all.first_key_value() {
            Some((&first, _)) => self.filed.insert(first - 1, receive),
            None => self.rest.push_front(receive),
        }
    }

    /// The oldest that is `wanted`. Among the filed ones, `look_up` finds that.
    #[inline(always)]
    fn take(
        &mut self,
        look_up: impl FnOnce(&Filed) -> Option<i64>,
        wanted: impl Fn(&Receive) -> bool,
    ) -> Option<Receive> {
        let taken = match (!self.filed.all.is_empty()).then(|| look_up(&self.filed)).flatten() {
            Some(number) => self.filed.remove(number),
            None => {
                let mut place = self.rest.iter().position(wanted).unwrap_or(self.rest.len());
                if place > PASSED {
                    self.file(std::mem::take(&mut place));
                }
                self.rest.remove(place)
            }
        };
        self.len -= usize::from(taken.is_some());
        taken
    }

    #[cold]
    fn file(&mut self, count: usize) {
        let next = self.filed.all.last_key_value().map_or(0, |(last, _)| last + 1);
        (next..)
            .zip(self.rest.drain(..count))
            .for_each(|(number, it)| self.filed.insert(number, it));
    }

    pub fn cancel(&mut self, id: u64) -> bool {
        self.take(|filed| oldest(&filed.by_id, id), |receive| receive.id == id).is_some()
    }

    #[inline(always)]
    fn take_for(&mut self, peer: usize, tag: u64) -> Option<Receive> {
        let look_up = |filed: &Filed| {
            let keys =
                [(None, None), (None, Some(tag)), (Some(peer), None), (Some(peer), Some(tag))];
            keys.into_iter().filter_map(|key| oldest(&filed.by_pattern, key)).min()
        };
        self.take(look_up, |Receive { pattern, .. }| {
            pattern.peer.is_none_or(|only| only == peer)
                && pattern.tag.is_none_or(|only| only == tag)
        })
    }

    /// The oldest that takes such a message. If that is too short, it fails instead.
    #[inline(never)]
    pub fn claim(
        &mut self,
        (peer, tag, len): (usize, u64, usize),
        completions: &mut Completions,
    ) -> Option<Receive> {
        let receive = self.take_for(peer, tag)?;
        if len <= receive.len {
            return Some(receive);
        }
        let error = error!(
            OutOfBounds,
            "rank {peer}'s message of {len} bytes does not fit the receive of {} bytes, and comes as an event instead",
            receive.len
        );
        completions.fail(peer, Some(receive.id), error);
        None
    }

    /// Fails those for `peer`, or with `None` all. One for any peer is then reported for `rank`.
    pub fn fail(
        &mut self,
        peer: Option<usize>,
        rank: usize,
        error: &Error,
        completions: &mut Completions,
    ) {
        let filed = std::mem::take(&mut self.filed).all;
        filed.into_values().rev().for_each(|receive| self.rest.push_front(receive));
        self.rest.retain(|Receive { pattern, id, .. }| {
            let fails = peer.is_none() || pattern.peer == peer;
            if fails {
                completions.fail(pattern.peer.unwrap_or(rank), Some(*id), error.clone());
            }
            !fails
        });
        self.len = self.rest.len();
    }
}
