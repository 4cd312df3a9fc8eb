//! What an agreement is called for, and what it gives.

use super::Group;
use super::plan::mix;
use crate::{Data, Result};

/// What a member wants of an agreement.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// Its value, to which it brings this one.
    Agree(u64),
    /// A group of the survivors.
    Shrink,
}

impl Purpose {
    /// The name of the call.
    pub const fn name(self) -> &'static str {
        if let Self::Agree(_) = self { "agree" } else { "shrink" }
    }

    /// Tells the calls apart.
    pub(crate) fn bit(self) -> u64 {
        if let Self::Agree(_) = self { 1 } else { 2 }
    }

    pub(crate) fn value(self) -> u64 {
        if let Self::Agree(value) = self { value } else { 0 }
    }
}

/// What all surviving members of a group have agreed on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Agreement {
    /// The bits that are set in the values of all members that took part. One that is lost may have.
    pub value: u64,
    /// The ranks of the members that have died or finalized, in ascending order. It has all that did not
    /// take part, and all whose going a survivor knew of when it made its call.
    pub lost: Vec<usize>,
}

impl Agreement {
    /// The result of a group's agreement number `turn`, as a post gives it.
    pub(crate) fn encode(value: u64, turn: u64, lost: impl Iterator<Item = usize>) -> Data {
        let words = [value, turn].into_iter().chain(lost.map(|rank| rank as u64));
        words.flat_map(u64::to_ne_bytes).collect()
    }

    /// The agreement in such a result, and its turn.
    pub(crate) fn decode(result: &[u8]) -> (Self, u64) {
        let mut words = result.chunks_exact(8).map(bytemuck::pod_read_unaligned::<u64>);
        let [value, turn] = std::array::from_fn(|_| words.next().unwrap_or(0));
        (Self { value, lost: words.map(|rank| rank as usize).collect() }, turn)
    }

    /// The group of those whom such a result leaves of `group`.
    pub(crate) fn survivors(result: &[u8], group: &Group, size: usize) -> Result<Group> {
        let (Self { lost, .. }, turn) = Self::decode(result);
        let left = ranks(group, size)?.into_iter().filter(|rank| lost.binary_search(rank).is_err());
        // Its tag is of the agreement, and so of no other group.
        let tag = mix(mix(mix(1, group.within(size)?.0 as usize), turn as usize), 0);
        Ok(Group::new(left)?.tagged(tag))
    }
}

/// The ranks of a group's members, in a job of `size` ranks.
pub fn ranks(group: &Group, size: usize) -> Result<Vec<usize>> {
    Ok((0..group.within(size)?.1).map(|member| group.rank(member)).collect())
}
