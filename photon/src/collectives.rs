//! Collectives, for an `Endpoint` through `&mut self` and a `SharedEndpoint` through `&self`.

use photon_core::collective::{Collective, Data, values_of};
use photon_core::engine::Claim;

use crate::calls::Handle;
use crate::local::{bytes, bytes_mut};
use crate::{Endpoint, Group, Number, Pod, Reduction, Result, SharedEndpoint};

/// Replaces a member's part with its result, unless it has none.
#[inline]
pub fn replace(own: &mut [u8], result: &[u8]) {
    if result.len() == own.len() {
        own.copy_from_slice(result);
    }
}

impl<const SHARED: bool> Handle<SHARED> {
    /// Runs a collective on `own`, and returns this member's result.
    #[inline]
    pub fn collective(&self, group: &Group, collective: Collective, own: &[u8]) -> Result<Data> {
        let started = self.post(|engine| {
            // Spinning must not keep a partner off the CPU, or other threads out of the engine.
            let spin = !self.state.oversubscribed && (!SHARED || self.state.lock.is_biased());
            engine.sprint_collective(group, collective, own, spin)
        })?;
        started.or_else(|claim| self.collect(&claim))
    }

    #[inline(never)]
    fn collect(&self, claim: &Claim) -> Result<Data> {
        let result = self.block(None, None, |engine| {
            engine.progress();
            engine.collect(claim).transpose()
        });
        result.map(Option::unwrap_or_default)
    }

    /// Runs a collective whose result, if this member has one, replaces its part.
    #[inline]
    fn in_place(&self, group: &Group, collective: Collective, own: &mut [u8]) -> Result<()> {
        let result = self.collective(group, collective, own)?;
        replace(own, &result);
        Ok(())
    }

    pub fn post_collective(
        &self,
        group: &Group,
        collective: Collective,
        own: &[u8],
        id: u64,
    ) -> Result<()> {
        self.post(|engine| engine.post_collective(group, collective, own, id))
    }
}

macro_rules! collectives {
    ($endpoint:ident $(, $mut:tt)?) => {
        /// # Collectives
        ///
        /// Every member of a [`Group`] makes the same calls on it, in the same order and on the
        /// endpoint of the same index. Each may use the blocking form or the posted one, which
        /// copies its values and ends in an [`Event::Collective`](crate::Event::Collective). A root
        /// is a rank of the job.
        ///
        /// No collective ends before every member has entered it, and none is a
        /// [`flush`](Self::flush). A reduction gives the same bits on every member and in every run.
        ///
        /// If members differ in the kind, length, number type, operator or root of a call, it fails
        /// on all of them with `InvalidArgument`, and the group works on. If one dies or finalizes
        /// before it has done its part, that collective and the group's later ones fail. A member
        /// that already has all it needs of the one that died may still end it well.
        ///
        /// ```
        /// use photon::{Event, Group, Reduction};
        /// # let photon = photon::Photon::init(photon::Config::new())?;
        /// # let mut endpoint = photon.endpoint(0)?;
        ///
        /// let mut count = [1];
        /// endpoint.allreduce(&Group::ALL, &mut count, Reduction::Sum)?;
        /// assert_eq!(count, [photon.size()]);
        ///
        /// endpoint.allgather_with_completion(&Group::ALL, &[photon.rank()], 7)?;
        /// let Some(Event::Collective { id: 7, result, .. }) = endpoint.wait(None)? else { panic!() };
        /// assert_eq!(result?.values::<usize>()?, Vec::from_iter(0..photon.size()));
        /// # Ok::<(), photon::Error>(())
        /// ```
        impl $endpoint {
            /// Returns when every member has entered the barrier.
            pub fn barrier(&$($mut)? self, group: &Group) -> Result<()> {
                self.0.collective(group, Collective::Barrier, &[]).map(drop)
            }

            /// Replaces every member's `values` with the root's.
            pub fn broadcast<T: Pod>(
                &$($mut)? self,
                group: &Group,
                root: usize,
                values: &mut [T],
            ) -> Result<()> {
                self.0.in_place(group, Collective::Broadcast(root), bytes_mut(values))
            }

            /// Replaces the root's `values` with the reduction of all members', element by element.
            pub fn reduce<T: Number>(
                &$($mut)? self,
                group: &Group,
                root: usize,
                values: &mut [T],
                op: Reduction,
            ) -> Result<()> {
                self.0.in_place(group, Collective::Reduce(root, T::TYPE, op), bytes_mut(values))
            }

            /// Replaces every member's `values` with the reduction of all, element by element.
            pub fn allreduce<T: Number>(
                &$($mut)? self,
                group: &Group,
                values: &mut [T],
                op: Reduction,
            ) -> Result<()> {
                self.0.in_place(group, Collective::Allreduce(T::TYPE, op), bytes_mut(values))
            }

            /// Replaces each member's `values` with the reduction of its own and all lower ranks'.
            pub fn scan<T: Number>(
                &$($mut)? self,
                group: &Group,
                values: &mut [T],
                op: Reduction,
            ) -> Result<()> {
                self.0.in_place(group, Collective::Scan(T::TYPE, op), bytes_mut(values))
            }

            /// Returns every member's `values`, in rank order, on the root, and nothing elsewhere.
            pub fn gather<T: Pod>(
                &$($mut)? self,
                group: &Group,
                root: usize,
                values: &[T],
            ) -> Result<Vec<T>> {
                Ok(values_of(&self.0.collective(group, Collective::Gather(root), bytes(values))?))
            }

            /// Returns every member's `values`, in rank order.
            pub fn allgather<T: Pod>(&$($mut)? self, group: &Group, values: &[T]) -> Result<Vec<T>> {
                Ok(values_of(&self.0.collective(group, Collective::Allgather, bytes(values))?))
            }

            /// Posts a [`barrier`](Self::barrier). Like the other posted collectives, it is refused
            /// with `Busy` while `PHOTON_QUEUE_DEPTH` of them are open or have not been probed.
            pub fn barrier_with_completion(&$($mut)? self, group: &Group, id: u64) -> Result<()> {
                self.0.post_collective(group, Collective::Barrier, &[], id)
            }

            /// Posts a [`broadcast`](Self::broadcast). On all but the root, only the length of
            /// `values` counts.
            pub fn broadcast_with_completion<T: Pod>(
                &$($mut)? self,
                group: &Group,
                root: usize,
                values: &[T],
                id: u64,
            ) -> Result<()> {
                self.0.post_collective(group, Collective::Broadcast(root), bytes(values), id)
            }

            /// Posts a [`reduce`](Self::reduce).
            pub fn reduce_with_completion<T: Number>(
                &$($mut)? self,
                group: &Group,
                root: usize,
                values: &[T],
                op: Reduction,
                id: u64,
            ) -> Result<()> {
                let reduce = Collective::Reduce(root, T::TYPE, op);
                self.0.post_collective(group, reduce, bytes(values), id)
            }

            /// Posts an [`allreduce`](Self::allreduce).
            pub fn allreduce_with_completion<T: Number>(
                &$($mut)? self,
                group: &Group,
                values: &[T],
                op: Reduction,
                id: u64,
            ) -> Result<()> {
                self.0.post_collective(group, Collective::Allreduce(T::TYPE, op), bytes(values), id)
            }

            /// Posts a [`scan`](Self::scan).
            pub fn scan_with_completion<T: Number>(
                &$($mut)? self,
                group: &Group,
                values: &[T],
                op: Reduction,
                id: u64,
            ) -> Result<()> {
                self.0.post_collective(group, Collective::Scan(T::TYPE, op), bytes(values), id)
            }

            /// Posts a [`gather`](Self::gather).
            pub fn gather_with_completion<T: Pod>(
                &$($mut)? self,
                group: &Group,
                root: usize,
                values: &[T],
                id: u64,
            ) -> Result<()> {
                self.0.post_collective(group, Collective::Gather(root), bytes(values), id)
            }

            /// Posts an [`allgather`](Self::allgather).
            pub fn allgather_with_completion<T: Pod>(
                &$($mut)? self,
                group: &Group,
                values: &[T],
                id: u64,
            ) -> Result<()> {
                self.0.post_collective(group, Collective::Allgather, bytes(values), id)
            }
        }
    };
}

collectives!(Endpoint, mut);
collectives!(SharedEndpoint);
