//! The collectives among the [methods](crate::operations) of both endpoints.

use photon_core::collective::Collective;
use photon_core::engine::What;

use crate::handle::{Access, Handle};
use crate::{Group, Notify, Result};

/// Replaces a member's part with its result, unless it has none.
#[inline]
pub fn replace(own: &mut [u8], result: &[u8]) {
    if result.len() == own.len() {
        own.copy_from_slice(result);
    }
}

impl<A: Access> Handle<A> {
    /// Runs a collective whose result, if this member has one, replaces its part.
    #[inline]
    pub(crate) fn in_place(&self, group: &Group, kind: Collective, own: &mut [u8]) -> Result<()> {
        self.collective(group, kind, own).map(|result| replace(own, &result))
    }

    pub(crate) fn post_collective(
        &self,
        group: &Group,
        kind: Collective,
        own: &[u8],
        id: u64,
    ) -> Result<()> {
        self.post(0, What::Collective(group, kind, own), Notify::local(id))
    }
}

macro_rules! collectives {
    ($vis:vis, $($mut:tt)?) => {
        /// Returns when every member has entered the barrier.
        $vis fn barrier(&$($mut)? self, group: &Group) -> Result<()> {
            self.handle().collective(group, Collective::Barrier, &[]).map(drop)
        }

        /// Replaces every member's `values` with the root's.
        $vis fn broadcast<T: Pod>(
            &$($mut)? self,
            group: &Group,
            root: usize,
            values: &mut [T],
        ) -> Result<()> {
            self.handle().in_place(group, Collective::Broadcast(root), bytes_mut(values))
        }

        /// Replaces the root's `values` with the reduction of all members', element by element.
        $vis fn reduce<T: Number>(
            &$($mut)? self,
            group: &Group,
            root: usize,
            values: &mut [T],
            op: Reduction,
        ) -> Result<()> {
            self.handle().in_place(group, Collective::Reduce(root, T::TYPE, op), bytes_mut(values))
        }

        /// Replaces every member's `values` with the reduction of all, element by element.
        $vis fn allreduce<T: Number>(
            &$($mut)? self,
            group: &Group,
            values: &mut [T],
            op: Reduction,
        ) -> Result<()> {
            self.handle().in_place(group, Collective::Allreduce(T::TYPE, op), bytes_mut(values))
        }

        /// Replaces each member's `values` with the reduction of its own and all lower ranks'.
        $vis fn scan<T: Number>(
            &$($mut)? self,
            group: &Group,
            values: &mut [T],
            op: Reduction,
        ) -> Result<()> {
            self.handle().in_place(group, Collective::Scan(T::TYPE, op), bytes_mut(values))
        }

        /// Returns every member's `values`, in rank order, on the root, and nothing elsewhere.
        $vis fn gather<T: Pod>(
            &$($mut)? self,
            group: &Group,
            root: usize,
            values: &[T],
        ) -> Result<Vec<T>> {
            Ok(values_of(&self.handle().collective(group, Collective::Gather(root), bytes(values))?))
        }

        /// Returns every member's `values`, in rank order.
        $vis fn allgather<T: Pod>(&$($mut)? self, group: &Group, values: &[T]) -> Result<Vec<T>> {
            Ok(values_of(&self.handle().collective(group, Collective::Allgather, bytes(values))?))
        }

        /// Posts a [`barrier`](Self::barrier). Like the other posted collectives, it is refused
        /// with `Busy` while `PHOTON_QUEUE_DEPTH` of them are open or have not been probed.
        $vis fn barrier_with_completion(&$($mut)? self, group: &Group, id: u64) -> Result<()> {
            self.handle().post_collective(group, Collective::Barrier, &[], id)
        }

        /// Posts a [`broadcast`](Self::broadcast). On all but the root, only the length of
        /// `values` counts.
        $vis fn broadcast_with_completion<T: Pod>(
            &$($mut)? self,
            group: &Group,
            root: usize,
            values: &[T],
            id: u64,
        ) -> Result<()> {
            self.handle().post_collective(group, Collective::Broadcast(root), bytes(values), id)
        }

        /// Posts a [`reduce`](Self::reduce).
        $vis fn reduce_with_completion<T: Number>(
            &$($mut)? self,
            group: &Group,
            root: usize,
            values: &[T],
            op: Reduction,
            id: u64,
        ) -> Result<()> {
            let reduce = Collective::Reduce(root, T::TYPE, op);
            self.handle().post_collective(group, reduce, bytes(values), id)
        }

        /// Posts an [`allreduce`](Self::allreduce).
        $vis fn allreduce_with_completion<T: Number>(
            &$($mut)? self,
            group: &Group,
            values: &[T],
            op: Reduction,
            id: u64,
        ) -> Result<()> {
            self.handle().post_collective(group, Collective::Allreduce(T::TYPE, op), bytes(values), id)
        }

        /// Posts a [`scan`](Self::scan).
        $vis fn scan_with_completion<T: Number>(
            &$($mut)? self,
            group: &Group,
            values: &[T],
            op: Reduction,
            id: u64,
        ) -> Result<()> {
            self.handle().post_collective(group, Collective::Scan(T::TYPE, op), bytes(values), id)
        }

        /// Posts a [`gather`](Self::gather).
        $vis fn gather_with_completion<T: Pod>(
            &$($mut)? self,
            group: &Group,
            root: usize,
            values: &[T],
            id: u64,
        ) -> Result<()> {
            self.handle().post_collective(group, Collective::Gather(root), bytes(values), id)
        }

        /// Posts an [`allgather`](Self::allgather).
        $vis fn allgather_with_completion<T: Pod>(
            &$($mut)? self,
            group: &Group,
            values: &[T],
            id: u64,
        ) -> Result<()> {
            self.handle().post_collective(group, Collective::Allgather, bytes(values), id)
        }
    };
}

pub(crate) use collectives;
