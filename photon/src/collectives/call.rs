//! A collective's arguments, as the public methods have them.

use std::marker::PhantomData;
use std::ops::Range;

use photon_core::collective::{Array, Collective, Group, Kind};
use photon_core::engine::What;
use photon_core::make::place_in;
use photon_core::number::Operator;
use photon_core::{Notify, Result, error};

use crate::handle::{Access, Handle};
use crate::{Number, Pod, Reduction};

/// It borrows its input, and its output mutably.
pub struct Call<'a> {
    collective: Collective<'static>,
    blocks: [Vec<Range<usize>>; 2],
    /// The size of an element.
    size: usize,
    /// Whether its length is that of all members' blocks together.
    is_total: bool,
    borrow: PhantomData<&'a mut [u8]>,
}

fn array<T: Pod>(start: *const T, count: usize) -> Array {
    Array { start: start.cast_mut().cast(), len: Some(count * size_of::<T>()) }
}

impl<'a> Call<'a> {
    /// One whose vector, or whose own block, has `count` elements of `T`.
    #[inline(always)]
    pub fn new<T>(kind: Kind, count: usize) -> Self {
        let (size, blocks) = (size_of::<T>(), Default::default());
        let collective = Collective::new(kind, count.saturating_mul(size), [Array::NONE; 2]);
        Self { collective, blocks, size, is_total: false, borrow: PhantomData }
    }

    /// One whose input is that vector or block.
    #[inline(always)]
    pub fn of<T: Pod>(kind: Kind, values: &'a [T]) -> Self {
        Self::new::<T>(kind, values.len()).from(values)
    }

    /// One that works in place on that vector.
    #[inline(always)]
    pub fn on<T: Pod>(kind: Kind, values: &'a mut [T]) -> Self {
        let mut call = Self::new::<T>(kind, values.len()).to(values);
        call.collective.arrays[0] = call.collective.arrays[1];
        call
    }

    #[inline(always)]
    pub fn from<T: Pod>(mut self, values: &'a [T]) -> Self {
        self.collective.arrays[0] = array(values.as_ptr(), values.len());
        self
    }

    #[inline(always)]
    pub fn to<T: Pod>(mut self, results: &'a mut [T]) -> Self {
        self.collective.arrays[1] = array(results.as_mut_ptr(), results.len());
        self
    }

    #[inline(always)]
    pub fn root(mut self, root: usize) -> Self {
        self.collective.root = root;
        self
    }

    #[inline(always)]
    pub fn by<T: Number>(mut self, op: Reduction) -> Self {
        self.collective.operator = Some(Operator::of::<T>(op));
        self
    }

    /// Says that what it was given is one block for each member.
    #[inline(always)]
    pub fn in_blocks(self) -> Self {
        Self { is_total: true, ..self }
    }

    /// Gives the lengths of the blocks that follow each other in the input, if `side` is 0, or else in the output.
    pub fn counts(mut self, side: usize, counts: &[usize]) -> Self {
        let next = |end: &mut usize, count: &usize| {
            let start = std::mem::replace(end, end.saturating_add(count.saturating_mul(self.size)));
            Some(start..*end)
        };
        self.blocks[side] = counts.iter().scan(0, next).collect();
        self
    }

    /// What it is for this rank of the job.
    #[inline(always)]
    pub fn resolve(&self, group: &Group, (rank, size): (usize, usize)) -> Result<Collective<'_>> {
        let mut call = Collective { blocks: [&self.blocks[0], &self.blocks[1]], ..self.collective };
        if self.is_total {
            let (members, own) = place_in(group, rank, size)?;
            call.len = call.len / self.size.max(1) / members * self.size;
            // In place, one side is only this member's block.
            match (call.kind, &mut call.arrays) {
                (Kind::Allgather, [input, _]) => {
                    *input = array(input.start.wrapping_add(own * call.len), call.len)
                }
                (Kind::ReduceScatter, [_, output]) => output.len = None,
                _ => {}
            }
        }
        Ok(call)
    }

    /// Stores the result of a call that was made without its output.
    #[cfg(feature = "tokio")]
    pub fn store(self, result: &[u8]) {
        let Array { start, len } = self.collective.arrays[1];
        assert!(result.len() <= len.unwrap_or(0));
        if !result.is_empty() {
            // SAFETY: the output is borrowed, and has room.
            unsafe { start.copy_from_nonoverlapping(result.as_ptr(), result.len()) };
        }
    }
}

impl<A: Access> Handle<A> {
    fn place(&self) -> (usize, usize) {
        (self.job.rank(), self.job.size())
    }

    #[inline]
    pub(crate) fn collective(&self, group: &Group, call: Call<'_>) -> Result<()> {
        // SAFETY: the call borrows its arrays.
        unsafe { self.run_collective(group, &call.resolve(group, self.place())?) }?
    }

    /// Runs a gather or an allgather into a new vector.
    pub(crate) fn collect<T: Pod>(&self, group: &Group, call: Call<'_>) -> Result<Vec<T>> {
        let (mut call, mut all) = (call.resolve(group, self.place())?, Vec::<T>::new());
        let wants = call.kind == Kind::Allgather || call.root == self.job.rank();
        let len = if wants {
            call.len.saturating_mul(place_in(group, self.job.rank(), self.job.size())?.0)
        } else {
            0
        };
        let count = len / size_of::<T>().max(1);
        all.try_reserve_exact(count).map_err(|_| {
            error!(Exhausted, "there is no memory for a collective's result of {len} bytes")
        })?;
        call.arrays[1] = array(all.as_mut_ptr(), count);
        // SAFETY: the input is borrowed, and the collective fills the vector's capacity.
        unsafe { self.run_collective(group, &call)?.map(|()| all.set_len(count))? };
        Ok(all)
    }

    pub(crate) fn post_collective(&self, group: &Group, call: Call<'_>, id: u64) -> Result<()> {
        self.post(
            0,
            What::Collective(group, &call.resolve(group, self.place())?, false),
            Notify::local(id),
        )
    }
}
