//! What every byte must be, and what has become of each operation.
//!
//! Operations on the same bytes are not ordered, so each region is cut into *slots*, each of one
//! initiator. A slot takes another write only once the last is known to be visible, or behind a
//! fence. The whole slot is compared at the first moment at which a promise says that it is.

use std::ops::Range;

use photon_core::RemoteAddress;

use super::plan::{Kind, Plan};
use crate::world::{Exposed, Local, Node};

/// Each region starts with the two words that all ranks change: a counter, and an exclusive or.
const SHARED_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Running,
    Finalizing,
    Finalized,
    Dead,
}

pub struct Region {
    pub real: Exposed,
    /// What it holds once all that was accepted is visible.
    pub expected: Vec<u8>,
    /// The old values that additions to the counter gave.
    pub counted: Vec<u64>,
    pub xor: u64,
    /// The contended atomics that were accepted and have not succeeded.
    pub in_doubt: u64,
}

pub struct Slot {
    /// An index into [`Model::regions`].
    pub region: usize,
    pub bytes: Range<usize>,
    /// The operations that may still read or write it, oldest first.
    pub users: Vec<usize>,
}

/// Bytes of a slot, counted from the start of its region.
#[derive(Clone, Debug)]
pub struct Touch {
    pub slot: usize,
    pub bytes: Range<usize>,
}

/// How an id is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Id {
    Absent,
    Number,
    /// The number, and then padding up to this length.
    Bytes(usize),
    /// In place of a local id: a blocking call.
    Request,
}

pub struct Op {
    pub from: usize,
    pub to: usize,
    pub kind: Kind,
    pub local_id: Id,
    pub remote_id: Id,
    pub len: usize,
    pub touches: Vec<Touch>,
    pub local: Option<Local>,
    /// A message's bytes, or what a get's local memory must come to hold.
    pub image: Vec<u8>,
    /// An atomic's old value. For a contended one: what it mixes in, or 0 if it counts.
    pub value: u64,
    /// A message's.
    pub tag: u64,
    /// The region of a contended atomic.
    pub region: usize,
    pub succeeded: bool,
    pub failed: bool,
    pub delivered: bool,
    /// A flush has ended without its bytes being there, so it has to have failed.
    pub unseen: bool,
}

impl Op {
    pub fn new(from: usize, to: usize, kind: Kind) -> Self {
        Self {
            from,
            to,
            kind,
            local_id: Id::Absent,
            remote_id: Id::Absent,
            len: 0,
            touches: Vec::new(),
            local: None,
            image: Vec::new(),
            value: 0,
            tag: 0,
            region: 0,
            succeeded: false,
            failed: false,
            delivered: false,
            unseen: false,
        }
    }

    pub fn writes(&self) -> bool {
        matches!(self.kind, Kind::Put | Kind::Signal | Kind::Atomic | Kind::Accumulate)
    }

    pub fn is_nameless(&self) -> bool {
        (self.local_id, self.remote_id) == (Id::Absent, Id::Absent)
    }
}

impl std::fmt::Debug for Op {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { from, to, kind, local_id, remote_id, len, touches, .. } = self;
        let Self { succeeded, failed, delivered, .. } = self;
        write!(
            f,
            "{kind:?} of {len} bytes from rank {from} to {to} at {touches:?}, with the ids \
             {local_id:?} and {remote_id:?} ({succeeded} succeeded, {failed} failed, {delivered} \
             delivered)"
        )
    }
}

/// The traffic from one rank to one.
#[derive(Default)]
pub struct Pair {
    pub slots: Range<usize>,
    /// The writes that no flush has covered yet.
    pub unflushed: Vec<usize>,
    /// The operations before this one are behind a fence.
    pub fence: usize,
    /// The last put or message that was delivered.
    pub last_delivered: Option<usize>,
    /// The operations without any id that have not failed, and the failures not yet put down to one.
    pub nameless: usize,
    pub nameless_failures: usize,
    /// Whether an operation has succeeded, so that the connection was up.
    pub connected: bool,
    /// Whether the initiator was told of the target's death, and whether by a probe for remote ids.
    pub lost: Option<bool>,
}

pub struct Model {
    pub lives: Vec<Life>,
    /// Two for each rank: one that neighbours map, and one that they do not.
    pub regions: Vec<Region>,
    pub slots: Vec<Slot>,
    pairs: Vec<Pair>,
    /// By number. A refused post leaves a gap, so that an event for it is noticed.
    pub ops: Vec<Option<Box<Op>>>,
}

impl Model {
    pub fn new(plan: &Plan, nodes: &[Node]) -> Self {
        let lengths: Vec<_> =
            plan.slots.iter().flat_map(|&(count, len)| vec![len; count]).collect();
        let (ranks, share) = (nodes.len(), lengths.iter().sum::<usize>());
        let region = |index: usize| {
            let len = SHARED_BYTES + ranks * share;
            let real = nodes[index / 2].expose(len, index.is_multiple_of(2));
            Region { real, expected: vec![0; len], counted: Vec::new(), xor: 0, in_doubt: 0 }
        };
        let (mut slots, mut pairs) = (Vec::new(), Vec::new());
        for (from, to) in (0..ranks * ranks).map(|pair| (pair / ranks, pair % ranks)) {
            let (first, mut start) = (slots.len(), SHARED_BYTES + from * share);
            for len in &lengths {
                let slot = |region| Slot { region, bytes: start..start + len, users: Vec::new() };
                slots.extend([2 * to, 2 * to + 1].map(slot));
                start += len;
            }
            pairs.push(Pair { slots: first..slots.len(), ..Pair::default() });
        }
        let regions = (0..2 * ranks).map(region).collect();
        Self { lives: vec![Life::Running; ranks], regions, slots, pairs, ops: Vec::new() }
    }

    pub fn pair(&mut self, from: usize, to: usize) -> &mut Pair {
        &mut self.pairs[from * self.lives.len() + to]
    }

    pub fn op(&mut self, number: usize) -> &mut Op {
        let op = self.ops.get_mut(number).and_then(Option::as_deref_mut);
        op.unwrap_or_else(|| panic!("post {number} was refused, or never made"))
    }

    /// Whether all that `from` has posted to `to` must arrive, unless it fails in the device.
    pub fn is_sound(&self, from: usize, to: usize) -> bool {
        self.lives[from] != Life::Dead && self.lives[to] == Life::Running
    }

    pub fn place(&self, touch: &Touch) -> RemoteAddress {
        self.regions[self.slots[touch.slot].region].real.remote.at(touch.bytes.start)
    }

    pub fn expected(&mut self, touch: &Touch) -> &mut [u8] {
        &mut self.regions[self.slots[touch.slot].region].expected[touch.bytes.clone()]
    }

    pub fn real(&mut self, touch: &Touch) -> &mut [u8] {
        self.regions[self.slots[touch.slot].region].real.bytes(touch.bytes.clone())
    }

    pub fn is_write(&self, number: usize) -> bool {
        self.ops[number].as_ref().is_some_and(|op| op.writes())
    }

    /// Whether the slots whose last write is operation `number` hold what they should.
    pub fn is_visible(&mut self, number: usize) -> bool {
        (0..self.op(number).touches.len()).all(|index| {
            let slot = self.op(number).touches[index].slot;
            let slot = &self.slots[slot];
            if slot.users.iter().rfind(|&&user| self.is_write(user)) != Some(&number) {
                return true;
            }
            let Region { real, expected, .. } = &mut self.regions[slot.region];
            *real.bytes(slot.bytes.clone()) == expected[slot.bytes.clone()]
        })
    }

    /// Takes whatever a failed write has left in its own bytes for their right value.
    pub fn adopt(&mut self, number: usize) {
        for touch in self.op(number).touches.clone() {
            let real = self.real(&touch).to_vec();
            self.expected(&touch).copy_from_slice(&real);
        }
    }

    /// Frees the operation's slots for others.
    pub fn vacate(&mut self, number: usize) {
        for touch in std::mem::take(&mut self.op(number).touches) {
            self.slots[touch.slot].users.retain(|&user| user != number);
        }
    }

    /// Compares all memory of the ranks that are running, when nothing is under way.
    pub fn check_memory(&mut self) {
        for slot in self.slots.iter().filter(|slot| slot.users.is_empty()) {
            let Region { real, expected, .. } = &mut self.regions[slot.region];
            let same = *real.bytes(slot.bytes.clone()) == expected[slot.bytes.clone()];
            assert!(same, "bytes {:?} of region {} have changed", slot.bytes, slot.region);
        }
        for (index, region) in self.regions.iter_mut().enumerate() {
            assert!(region.real.has_clean_margins(), "a write has left region {index}");
            let mut word =
                |at| u64::from_ne_bytes(region.real.bytes(at..at + 8).try_into().unwrap());
            let (counter, xor, counted) = (word(0), word(8), &mut region.counted);
            counted.sort_unstable();
            let distinct = counted.is_sorted_by(|a, b| a < b) && counted.last() < Some(&counter);
            let possible = counted.len() as u64..=counted.len() as u64 + region.in_doubt;
            assert!(
                distinct && possible.contains(&counter),
                "region {index} miscounts to {counter}"
            );
            assert!(region.in_doubt > 0 || xor == region.xor, "region {index} has lost an atomic");
        }
    }
}
