//! The collectives among the [methods](crate::operations) of every endpoint. Each is a line of a table.

mod call;
mod recovery;

pub(crate) use self::call::Call;
pub(crate) use self::recovery::recovering;

/// Hands `$emit` those that return when they have ended, which block or are `async`.
macro_rules! waiting_collectives {
    ($emit:ident!($($how:tt)*)) => {
        $emit! {
            ($($how)*)

            /// Returns when every member has entered the barrier.
            fn barrier<>() = Call::new::<u8>(Kind::Barrier, 0);

            /// Replaces every member's `values` with the root's.
            fn broadcast<T: Pod>(root: usize, values: &mut [T]) = Call::on(Kind::Broadcast, values).root(root);

            /// Replaces the root's `values` with the reduction of all members', element by element.
            fn reduce<T: Number>(root: usize, values: &mut [T], op: Reduction) =
                Call::on(Kind::Reduce, values).root(root).by::<T>(op);

            /// Replaces every member's `values` with the reduction of all, element by element.
            ///
            /// As in every reduction in place, a failure leaves over 64 KiB of them undefined.
            fn allreduce<T: Number>(values: &mut [T], op: Reduction) = Call::on(Kind::Allreduce, values).by::<T>(op);

            /// As [`allreduce`](Self::allreduce), into `results`.
            fn allreduce_into<T: Number>(values: &[T], results: &mut [T], op: Reduction) =
                Call::of(Kind::Allreduce, values).to(results).by::<T>(op);

            /// Replaces each member's `values` with the reduction of its own and all lower ranks'.
            fn scan<T: Number>(values: &mut [T], op: Reduction) = Call::on(Kind::Scan, values).by::<T>(op);

            /// As [`scan`](Self::scan), without the member's own. The first member's `values` stay.
            fn exclusive_scan<T: Number>(values: &mut [T], op: Reduction) =
                Call::on(Kind::ExclusiveScan, values).by::<T>(op);

            /// Reduces `values`, which has a block for each member, and gives each its block in `own`.
            fn reduce_scatter<T: Number>(values: &[T], own: &mut [T], op: Reduction) =
                Call::new::<T>(Kind::ReduceScatter, own.len()).from(values).to(own).by::<T>(op);

            /// As [`reduce_scatter`](Self::reduce_scatter), into the front of `values`. The rest may change.
            fn reduce_scatter_in_place<T: Number>(values: &mut [T], op: Reduction) =
                Call::on(Kind::ReduceScatter, values).in_blocks().by::<T>(op);

            /// As [`reduce_scatter`](Self::reduce_scatter), with blocks of these `counts`.
            fn reduce_scatterv<T: Number>(values: &[T], counts: &[usize], own: &mut [T], op: Reduction) =
                Call::new::<T>(Kind::ReduceScatterv, 0).from(values).counts(0, counts).to(own).by::<T>(op);

            /// As [`gather`](Self::gather), into the root's `all`, which the others leave alone.
            fn gather_into<T: Pod>(root: usize, values: &[T], all: &mut [T]) =
                Call::of(Kind::Gather, values).to(all).root(root);

            /// As [`gather_into`](Self::gather_into), with blocks of the root's `counts`.
            fn gatherv<T: Pod>(root: usize, values: &[T], all: &mut [T], counts: &[usize]) =
                Call::of(Kind::Gatherv, values).to(all).counts(1, counts).root(root);

            /// As [`allgather`](Self::allgather), into `all`.
            fn allgather_into<T: Pod>(values: &[T], all: &mut [T]) = Call::of(Kind::Allgather, values).to(all);

            /// As [`allgather_into`](Self::allgather_into), where each member's block is in `all` already.
            fn allgather_in_place<T: Pod>(all: &mut [T]) = Call::on(Kind::Allgather, all).in_blocks();

            /// As [`allgather_into`](Self::allgather_into), with blocks of these `counts`.
            fn allgatherv<T: Pod>(values: &[T], all: &mut [T], counts: &[usize]) =
                Call::of(Kind::Allgatherv, values).to(all).counts(1, counts);

            /// Gives each member its block of the root's `all` in `own`. The others' `all` is not read.
            fn scatter<T: Pod>(root: usize, all: &[T], own: &mut [T]) =
                Call::new::<T>(Kind::Scatter, own.len()).from(all).to(own).root(root);

            /// As [`scatter`](Self::scatter), with blocks of the root's `counts`.
            fn scatterv<T: Pod>(root: usize, all: &[T], counts: &[usize], own: &mut [T]) =
                Call::new::<T>(Kind::Scatterv, own.len()).from(all).counts(0, counts).to(own).root(root);

            /// Sends each member its block of `values`, and gets that member's block for this one in `results`.
            fn alltoall<T: Pod>(values: &[T], results: &mut [T]) =
                Call::of(Kind::Alltoall, values).to(results).in_blocks();

            /// As [`alltoall`](Self::alltoall), replacing `values`.
            fn alltoall_in_place<T: Pod>(values: &mut [T]) = Call::on(Kind::Alltoall, values).in_blocks();

            /// As [`alltoall`](Self::alltoall), with blocks of so many elements `sent` and `received`.
            fn alltoallv<T: Pod>(values: &[T], sent: &[usize], results: &mut [T], received: &[usize]) =
                Call::of(Kind::Alltoallv, values).counts(0, sent).to(results).counts(1, received);
        }
    };
}

macro_rules! blocking_form {
    (($v:vis, $($m:tt)?)) => {};
    (
        ($v:vis, $($m:tt)?)
        $(#[$doc:meta])* fn $name:ident<$($t:ident: $bound:ident)?>($($argument:ident: $type:ty),*) = $call:expr;
        $($rest:tt)*
    ) => {
        $(#[$doc])*
        $v fn $name<$($t: $bound)?>(&$($m)? self, group: &Group, $($argument: $type),*) -> Result<()> {
            self.handle(Seal).collective(group, $call)
        }

        blocking_form!(($v, $($m)?) $($rest)*);
    };
}

macro_rules! posted_form {
    (($v:vis, $($m:tt)?)) => {};
    (
        ($v:vis, $($m:tt)?)
        $(#[$doc:meta])* fn $name:ident<$($t:ident: $bound:ident)?>($($argument:ident: $type:ty),*) = $call:expr;
        $($rest:tt)*
    ) => {
        $(#[$doc])*
        $v fn $name<$($t: $bound)?>(&$($m)? self, group: &Group, $($argument: $type,)* id: u64) -> Result<()> {
            self.handle(Seal).post_collective(group, $call, id)
        }

        posted_form!(($v, $($m)?) $($rest)*);
    };
}

macro_rules! collectives {
    ($v:vis, $($m:tt)?) => {
        waiting_collectives!(blocking_form!($v, $($m)?));

        /// Returns every member's `values`, in rank order, on the root, and nothing elsewhere.
        $v fn gather<T: Pod>(&$($m)? self, group: &Group, root: usize, values: &[T]) -> Result<Vec<T>> {
            self.handle(Seal).collect(group, Call::of(Kind::Gather, values).root(root))
        }

        /// Returns every member's `values`, in rank order.
        $v fn allgather<T: Pod>(&$($m)? self, group: &Group, values: &[T]) -> Result<Vec<T>> {
            self.handle(Seal).collect(group, Call::of(Kind::Allgather, values))
        }

        posted_form! {
            ($v, $($m)?)

            /// Posts a [`barrier`](Self::barrier). Like the other posted collectives, it is refused
            /// with `Busy` while `PHOTON_QUEUE_DEPTH` of them are open or have not been probed.
            fn barrier_with_completion<>() = Call::new::<u8>(Kind::Barrier, 0);

            /// Posts a [`broadcast`](Self::broadcast). On all but the root, only the length of
            /// `values` counts.
            fn broadcast_with_completion<T: Pod>(root: usize, values: &[T]) =
                Call::of(Kind::Broadcast, values).root(root);

            /// Posts a [`reduce`](Self::reduce).
            fn reduce_with_completion<T: Number>(root: usize, values: &[T], op: Reduction) =
                Call::of(Kind::Reduce, values).root(root).by::<T>(op);

            /// Posts an [`allreduce`](Self::allreduce).
            fn allreduce_with_completion<T: Number>(values: &[T], op: Reduction) =
                Call::of(Kind::Allreduce, values).by::<T>(op);

            /// Posts a [`scan`](Self::scan).
            fn scan_with_completion<T: Number>(values: &[T], op: Reduction) =
                Call::of(Kind::Scan, values).by::<T>(op);

            /// Posts an [`exclusive_scan`](Self::exclusive_scan).
            fn exclusive_scan_with_completion<T: Number>(values: &[T], op: Reduction) =
                Call::of(Kind::ExclusiveScan, values).by::<T>(op);

            /// Posts a [`reduce_scatter`](Self::reduce_scatter).
            fn reduce_scatter_with_completion<T: Number>(values: &[T], op: Reduction) =
                Call::of(Kind::ReduceScatter, values).in_blocks().by::<T>(op);

            /// Posts a [`reduce_scatterv`](Self::reduce_scatterv).
            fn reduce_scatterv_with_completion<T: Number>(values: &[T], counts: &[usize], op: Reduction) =
                Call::of(Kind::ReduceScatterv, values).counts(0, counts).by::<T>(op);

            /// Posts a [`gather`](Self::gather).
            fn gather_with_completion<T: Pod>(root: usize, values: &[T]) =
                Call::of(Kind::Gather, values).root(root);

            /// Posts a [`gatherv`](Self::gatherv).
            fn gatherv_with_completion<T: Pod>(root: usize, values: &[T], counts: &[usize]) =
                Call::of(Kind::Gatherv, values).counts(1, counts).root(root);

            /// Posts an [`allgather`](Self::allgather).
            fn allgather_with_completion<T: Pod>(values: &[T]) = Call::of(Kind::Allgather, values);

            /// Posts an [`allgatherv`](Self::allgatherv).
            fn allgatherv_with_completion<T: Pod>(values: &[T], counts: &[usize]) =
                Call::of(Kind::Allgatherv, values).counts(1, counts);

            /// Posts a [`scatter`](Self::scatter) of `count` elements to each member.
            fn scatter_with_completion<T: Pod>(root: usize, all: &[T], count: usize) =
                Call::new::<T>(Kind::Scatter, count).from(all).root(root);

            /// Posts a [`scatterv`](Self::scatterv), of which this member gets `count` elements.
            fn scatterv_with_completion<T: Pod>(root: usize, all: &[T], counts: &[usize], count: usize) =
                Call::new::<T>(Kind::Scatterv, count).from(all).counts(0, counts).root(root);

            /// Posts an [`alltoall`](Self::alltoall).
            fn alltoall_with_completion<T: Pod>(values: &[T]) = Call::of(Kind::Alltoall, values).in_blocks();

            /// Posts an [`alltoallv`](Self::alltoallv).
            fn alltoallv_with_completion<T: Pod>(values: &[T], sent: &[usize], received: &[usize]) =
                Call::of(Kind::Alltoallv, values).counts(0, sent).counts(1, received);
        }
    };
}

pub(crate) use {blocking_form, collectives, posted_form, waiting_collectives};
