//! The collectives among the [methods](crate::operations) of both endpoints.

macro_rules! collectives {
    ($v:vis, $($m:tt)?) => {
        /// Returns when every member has entered the barrier.
        $v fn barrier(&$($m)? self, group: &Group) -> Result<()> {
            self.handle(Seal).collective(group, Collective::Barrier, &[]).map(drop)
        }

        /// Replaces every member's `values` with the root's.
        $v fn broadcast<T: Pod>(
            &$($m)? self,
            group: &Group,
            root: usize,
            values: &mut [T],
        ) -> Result<()> {
            self.handle(Seal).in_place(group, Collective::Broadcast(root), bytes_mut(values))
        }

        /// Replaces the root's `values` with the reduction of all members', element by element.
        $v fn reduce<T: Number>(
            &$($m)? self,
            group: &Group,
            root: usize,
            values: &mut [T],
            op: Reduction,
        ) -> Result<()> {
            self.handle(Seal).in_place(group, Collective::Reduce(root, T::TYPE, op), bytes_mut(values))
        }

        /// Replaces every member's `values` with the reduction of all, element by element.
        $v fn allreduce<T: Number>(
            &$($m)? self,
            group: &Group,
            values: &mut [T],
            op: Reduction,
        ) -> Result<()> {
            self.handle(Seal).in_place(group, Collective::Allreduce(T::TYPE, op), bytes_mut(values))
        }

        /// Replaces each member's `values` with the reduction of its own and all lower ranks'.
        $v fn scan<T: Number>(
            &$($m)? self,
            group: &Group,
            values: &mut [T],
            op: Reduction,
        ) -> Result<()> {
            self.handle(Seal).in_place(group, Collective::Scan(T::TYPE, op), bytes_mut(values))
        }

        /// Returns every member's `values`, in rank order, on the root, and nothing elsewhere.
        $v fn gather<T: Pod>(
            &$($m)? self,
            group: &Group,
            root: usize,
            values: &[T],
        ) -> Result<Vec<T>> {
            Ok(values_of(&self.handle(Seal).collective(group, Collective::Gather(root), bytes(values))?))
        }

        /// Returns every member's `values`, in rank order.
        $v fn allgather<T: Pod>(&$($m)? self, group: &Group, values: &[T]) -> Result<Vec<T>> {
            Ok(values_of(&self.handle(Seal).collective(group, Collective::Allgather, bytes(values))?))
        }

        /// Posts a [`barrier`](Self::barrier). Like the other posted collectives, it is refused
        /// with `Busy` while `PHOTON_QUEUE_DEPTH` of them are open or have not been probed.
        $v fn barrier_with_completion(&$($m)? self, group: &Group, id: u64) -> Result<()> {
            self.handle(Seal).post_collective(group, Collective::Barrier, &[], id)
        }

        /// Posts a [`broadcast`](Self::broadcast). On all but the root, only the length of
        /// `values` counts.
        $v fn broadcast_with_completion<T: Pod>(
            &$($m)? self,
            group: &Group,
            root: usize,
            values: &[T],
            id: u64,
        ) -> Result<()> {
            self.handle(Seal).post_collective(group, Collective::Broadcast(root), bytes(values), id)
        }

        /// Posts a [`reduce`](Self::reduce).
        $v fn reduce_with_completion<T: Number>(
            &$($m)? self,
            group: &Group,
            root: usize,
            values: &[T],
            op: Reduction,
            id: u64,
        ) -> Result<()> {
            let reduce = Collective::Reduce(root, T::TYPE, op);
            self.handle(Seal).post_collective(group, reduce, bytes(values), id)
        }

        /// Posts an [`allreduce`](Self::allreduce).
        $v fn allreduce_with_completion<T: Number>(
            &$($m)? self,
            group: &Group,
            values: &[T],
            op: Reduction,
            id: u64,
        ) -> Result<()> {
            self.handle(Seal).post_collective(group, Collective::Allreduce(T::TYPE, op), bytes(values), id)
        }

        /// Posts a [`scan`](Self::scan).
        $v fn scan_with_completion<T: Number>(
            &$($m)? self,
            group: &Group,
            values: &[T],
            op: Reduction,
            id: u64,
        ) -> Result<()> {
            self.handle(Seal).post_collective(group, Collective::Scan(T::TYPE, op), bytes(values), id)
        }

        /// Posts a [`gather`](Self::gather).
        $v fn gather_with_completion<T: Pod>(
            &$($m)? self,
            group: &Group,
            root: usize,
            values: &[T],
            id: u64,
        ) -> Result<()> {
            self.handle(Seal).post_collective(group, Collective::Gather(root), bytes(values), id)
        }

        /// Posts an [`allgather`](Self::allgather).
        $v fn allgather_with_completion<T: Pod>(
            &$($m)? self,
            group: &Group,
            values: &[T],
            id: u64,
        ) -> Result<()> {
            self.handle(Seal).post_collective(group, Collective::Allgather, bytes(values), id)
        }
    };
}

pub(crate) use collectives;
