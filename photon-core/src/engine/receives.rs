//! Posted receives: memory that the program has chosen for messages that are yet to come.

use std::collections::VecDeque;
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

/// In posting order.
#[derive(Default)]
pub struct Receives(VecDeque<Receive>);

impl Receives {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Receive> {
        self.0.iter()
    }

    pub fn post(&mut self, receive: Receive) {
        self.0.push_back(receive);
    }

    /// Takes back one whose message did not come after all.
    pub fn restore(&mut self, receive: Receive) {
        self.0.push_front(receive);
    }

    pub fn cancel(&mut self, id: u64) -> bool {
        self.0.iter().position(|receive| receive.id == id).map(|at| self.0.remove(at)).is_some()
    }

    /// The oldest that takes such a message. If that is too short, it fails instead.
    #[inline(never)]
    pub fn claim(
        &mut self,
        (peer, tag, len): (usize, u64, usize),
        completions: &mut Completions,
    ) -> Option<Receive> {
        let takes = |Receive { pattern, .. }: &Receive| {
            pattern.peer.is_none_or(|only| only == peer)
                && pattern.tag.is_none_or(|only| only == tag)
        };
        let receive = self.0.remove(self.0.iter().position(takes)?)?;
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
        self.0.retain(|Receive { pattern, id, .. }| {
            let fails = peer.is_none() || pattern.peer == peer;
            if fails {
                completions.fail(pattern.peer.unwrap_or(rank), Some(*id), error.clone());
            }
            !fails
        });
    }
}
