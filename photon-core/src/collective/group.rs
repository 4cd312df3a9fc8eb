//! The members of a collective.

use std::sync::Arc;

use crate::{MAX_RANKS, Result, error};

/// The ranks that take part in a collective.
///
/// Making one is local, and to a collective, groups of the same ranks and tag are the same group, though `==`
/// tells [`ALL`](Self::ALL) from a list of every rank. Its members start its collectives in the same
/// order. Different groups do not wait for each other.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    /// In ascending order; absent for all ranks.
    members: Option<Arc<[usize]>>,
    /// A hash of the members, which names the group on the wire.
    key: u64,
    /// A hash of its tag, which is 0 without one.
    salt: u64,
}

impl Group {
    /// Every rank of the job.
    pub const ALL: Self = Self { members: None, key: 0, salt: 0 };

    /// The group of `ranks`, in any order. It fails if there are none, or one is named twice.
    pub fn new(ranks: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut members: Vec<usize> = ranks.into_iter().take(MAX_RANKS + 1).collect();
        members.sort_unstable();
        if !(1..=MAX_RANKS).contains(&members.len()) {
            return Err(error!(InvalidArgument, "a group has from 1 to {MAX_RANKS} ranks"));
        }
        if let Some(pair) = members.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(error!(InvalidArgument, "the group names rank {} twice", pair[0]));
        }
        let mix = |key: u64, &rank: &usize| {
            let product = u128::from(key ^ rank as u64) * 0x9e37_79b9_7f4a_7c15;
            (product >> 64) as u64 ^ product as u64
        };
        let key = members.iter().fold(0x243f_6a88_85a3_08d3, mix).max(1);
        Ok(Self { members: Some(members.into()), key, salt: 0 })
    }

    /// The same ranks as another group for each `tag`, so that several threads or libraries can run
    /// collectives among them side by side. All members give the same tag; without one it is 0.
    #[must_use]
    pub fn tagged(self, tag: u64) -> Self {
        Self { salt: tag.wrapping_mul(0x9e37_79b9_7f4a_7c15), ..self }
    }

    /// Its key, and its number of members, in a job of `size` ranks.
    #[inline]
    pub(crate) fn within(&self, size: usize) -> Result<(u64, usize)> {
        let Some(members) = &self.members else { return Ok((self.salt, size)) };
        match members.last() {
            Some(&last) if last >= size => Err(error!(
                InvalidArgument,
                "the group names rank {}: the job's ranks are 0 to {}",
                last as isize,
                size - 1
            )),
            _ if members.len() == size => Ok((self.salt, size)),
            _ => Ok((self.key ^ self.salt, members.len())),
        }
    }

    /// How many members it has, and the place of `rank` among them.
    pub(crate) fn place(&self, rank: usize, size: usize) -> Result<(usize, usize)> {
        Ok((self.within(size)?.1, self.member(rank, size, "caller")?))
    }

    /// The place of a rank that has to be a member, and has this `role`.
    #[inline]
    pub(crate) fn member(&self, rank: usize, size: usize, role: &str) -> Result<usize> {
        self.index(rank).filter(|_| rank < size).ok_or_else(|| match rank < size {
            true => {
                error!(InvalidArgument, "rank {rank}, the {role}, is not in the collective's group")
            }
            false => error!(
                InvalidArgument,
                "there is no rank {}: the job's ranks are 0 to {}",
                rank as isize,
                size - 1
            ),
        })
    }

    /// The place of a rank of the job among the members.
    pub(crate) fn index(&self, rank: usize) -> Option<usize> {
        self.members.as_ref().map_or(Some(rank), |members| members.binary_search(&rank).ok())
    }

    pub(crate) fn rank(&self, index: usize) -> usize {
        self.members.as_ref().map_or(index, |members| members[index])
    }
}
