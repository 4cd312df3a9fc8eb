//! The methods that an `Endpoint` has through `&mut self`, and a `SharedEndpoint` through `&self`.
//!
//! Each group is a macro, which both endpoints and their common trait expand.

use std::time::Duration;

use photon_core::collective::{Kind, Purpose};
use photon_core::engine::{Lock, What};
use photon_core::memory::Span;
use photon_core::number::NumberType;
use photon_core::shape::{Direction, Shape};
use photon_core::wire::datagram::Addressee;
use photon_core::{Amo, make};

use self::sealed::{Seal, Sealed};
use crate::collectives::{
    Call, blocking_form, collectives, posted_form, recovering, waiting_collectives,
};
use crate::datagrams::datagrams;
use crate::handle::{Handle, Shared, Sole};
use crate::{
    Agreement, AtomicOp, Counters, Destination, Dimension, Endpoint, Event, Filter, Group,
    MappedRegion, MulticastAddress, Notify, Number, Part, Pattern, PeerState, Pod, Poster,
    Reduction, Region, RemoteAddress, RemoteRegion, Result, Route, Scalar, SharedEndpoint, Source,
    Stride, Update, Word,
};

macro_rules! posting {
    ($v:vis, $($m:tt)?) => {
        /// Writes `from` into a peer's region, and gives out the ids of `notify`.
        ///
        /// The local id says that the source may be reused. When the target is given the remote
        /// id, every byte is readable there. Remote ids of puts and messages to one peer arrive
        /// in posting order; nothing else is ordered.
        #[inline(always)]
        $v fn put_with_completion<'a>(
            &$($m)? self,
            peer: usize,
            from: impl Into<Source<'a>>,
            to: RemoteAddress,
            notify: Notify<'_>,
        ) -> Result<()> {
            self.handle(Seal).post(peer, What::Put(from.into().0, to), notify)
        }

        /// Reads from a peer's region until `to`, a region or a buffer, is full.
        ///
        /// The local id says that the bytes are here, and the remote id that the reading is
        /// over.
        #[inline(always)]
        $v fn get_with_completion<'a>(
            &$($m)? self,
            peer: usize,
            to: impl Into<Destination<'a>>,
            from: RemoteAddress,
            notify: Notify<'_>,
        ) -> Result<()> {
            self.handle(Seal).post(peer, What::Get(to.into().0, from), notify)
        }

        /// Runs an atomic on an aligned 64-bit word. The local event's `value` is the word as it
        /// was before.
        #[inline(always)]
        $v fn atomic_with_completion(
            &$($m)? self,
            peer: usize,
            word: RemoteAddress,
            op: AtomicOp,
            notify: Notify<'_>,
        ) -> Result<()> {
            self.handle(Seal).post(peer, What::Atomic(word, op.into(), None), notify)
        }

        /// Runs an atomic on an aligned 32-bit or 64-bit number. [`Word::from_value`] makes the
        /// number as it was before of the local event's `value`.
        ///
        /// Atomics and accumulates on one number are atomic against those of the same type.
        #[inline(always)]
        $v fn update_with_completion<T: Word>(
            &$($m)? self,
            peer: usize,
            word: RemoteAddress,
            update: Update<T>,
            notify: Notify<'_>,
        ) -> Result<()> {
            self.handle(Seal).post(peer, What::Atomic(word, Amo::of(update)?, None), notify)
        }

        /// Reduces the numbers of type `T` in `from` with those at the aligned place `to`, which
        /// the results replace. Each element changes atomically, the array as a whole does not.
        ///
        /// The local id says that the source may be reused, and the remote id that all are changed.
        #[inline]
        $v fn accumulate_with_completion<'a, T: Scalar>(
            &$($m)? self,
            peer: usize,
            from: impl Into<Source<'a>>,
            to: RemoteAddress,
            op: Reduction,
            notify: Notify<'_>,
        ) -> Result<()> {
            let what = What::Accumulate(from.into().0, to, (NumberType::of::<T>(), op));
            self.handle(Seal).post(peer, what, notify)
        }

        /// Gives out the ids of `notify`, as a put of no bytes to no region would.
        #[inline]
        $v fn notify(&$($m)? self, peer: usize, notify: Notify<'_>) -> Result<()> {
            self.handle(Seal).post(peer, What::PutParts(&[], None), notify)
        }

        /// Sends up to `PHOTON_MAX_MESSAGE` bytes to a peer that has prepared nothing. They
        /// arrive as an [`Event::Message`], in order with the remote ids of puts.
        ///
        /// A plain slice may be reused at once. A long message waits here until the peer probes for
        /// it or this side flushes: in a copy of the slice, or in the region or the buffer itself.
        #[inline(always)]
        $v fn send<'a>(
            &$($m)? self,
            peer: usize,
            from: impl Into<Source<'a>>,
            id: u64,
        ) -> Result<()> {
            self.handle(Seal).post(peer, What::Send(from.into().0, 0), Notify::remote(id))
        }

        /// As [`send`](Self::send), with a local id that says when a region or a buffer may be
        /// reused.
        #[inline]
        $v fn send_with_completion<'a>(
            &$($m)? self,
            peer: usize,
            from: impl Into<Source<'a>>,
            id: u64,
            local_id: u64,
        ) -> Result<()> {
            self.handle(Seal).post(peer, What::Send(from.into().0, 0), Notify::both(local_id, id))
        }

        /// As [`send`](Self::send), with a `tag` that comes with the event and by which a receive
        /// can choose it, and with a local id unless that is `None`.
        #[inline]
        $v fn send_tagged<'a>(
            &$($m)? self,
            peer: usize,
            from: impl Into<Source<'a>>,
            id: u64,
            tag: u64,
            local_id: impl Into<Option<u64>>,
        ) -> Result<()> {
            let ids = local_id.into().map_or(Notify::remote(id), |local| Notify::both(local, id));
            self.handle(Seal).post(peer, What::Send(from.into().0, tag), ids)
        }

        /// Has the next message that fits `pattern` land in `to`, a region or a buffer. It then
        /// arrives as an [`Event::Received`] with this `id`, in its place among the sender's others.
        ///
        /// A message takes the oldest receive that it fits when a probe comes to it. If that is too
        /// short, the receive fails and the message arrives as usual. One for a single peer also
        /// fails when that peer has gone. A failure is a local event.
        ///
        /// At most `PHOTON_QUEUE_DEPTH` are posted; then `Busy`.
        $v fn receive_with_completion<'a>(
            &$($m)? self,
            pattern: Pattern,
            to: impl Into<Destination<'a>>,
            id: u64,
        ) -> Result<()> {
            let to = to.into().registered("receive")?;
            self.handle(Seal).post(0, What::Receive(to, &pattern), Notify::local(id))
        }

        /// Withdraws the oldest receive with this `id`, and says whether there was one that no
        /// message had taken.
        $v fn cancel_receive(&$($m)? self, id: u64) -> bool {
            self.handle(Seal).with(|engine| engine.cancel_receive(id))
        }

        /// Puts up to 16,777,216 parts under one completion. If any is out of bounds, or two overlap
        /// where they are written, none moves.
        $v fn put_vectored<'a>(
            &$($m)? self,
            peer: usize,
            from: impl Into<Source<'a>>,
            to: RemoteAddress,
            parts: &[Part],
            notify: Notify<'_>,
        ) -> Result<()> {
            let shape = Shape::listed(parts, Direction::Put);
            self.handle(Seal).post_parts((peer, Direction::Put), (from.into().0, to), shape, notify)
        }

        /// As [`put_vectored`](Self::put_vectored), for a get.
        $v fn get_vectored<'a>(
            &$($m)? self,
            peer: usize,
            to: impl Into<Destination<'a>>,
            from: RemoteAddress,
            parts: &[Part],
            notify: Notify<'_>,
        ) -> Result<()> {
            let shape = Shape::listed(parts, Direction::Get);
            self.handle(Seal).post_parts((peer, Direction::Get), (to.into().0, from), shape, notify)
        }

        /// As [`put_vectored`](Self::put_vectored), for evenly spaced parts.
        $v fn put_strided<'a>(
            &$($m)? self,
            peer: usize,
            from: impl Into<Source<'a>>,
            to: RemoteAddress,
            stride: Stride,
            notify: Notify<'_>,
        ) -> Result<()> {
            let shape = stride.shape(Direction::Put);
            self.handle(Seal).post_parts((peer, Direction::Put), (from.into().0, to), shape, notify)
        }

        /// As [`get_vectored`](Self::get_vectored), for evenly spaced parts.
        $v fn get_strided<'a>(
            &$($m)? self,
            peer: usize,
            to: impl Into<Destination<'a>>,
            from: RemoteAddress,
            stride: Stride,
            notify: Notify<'_>,
        ) -> Result<()> {
            let shape = stride.shape(Direction::Get);
            self.handle(Seal).post_parts((peer, Direction::Get), (to.into().0, from), shape, notify)
        }

        /// As [`put_strided`](Self::put_strided), for parts of `len` bytes along up to 16
        /// `dimensions`, the innermost first: a face or a block of a grid, for example.
        $v fn put_strided_nd<'a>(
            &$($m)? self,
            peer: usize,
            from: impl Into<Source<'a>>,
            to: RemoteAddress,
            len: usize,
            dimensions: &[Dimension],
            notify: Notify<'_>,
        ) -> Result<()> {
            let shape = Shape::strided(len, dimensions, Direction::Put);
            self.handle(Seal).post_parts((peer, Direction::Put), (from.into().0, to), shape, notify)
        }

        /// As [`put_strided_nd`](Self::put_strided_nd), for a get.
        $v fn get_strided_nd<'a>(
            &$($m)? self,
            peer: usize,
            to: impl Into<Destination<'a>>,
            from: RemoteAddress,
            len: usize,
            dimensions: &[Dimension],
            notify: Notify<'_>,
        ) -> Result<()> {
            let shape = Shape::strided(len, dimensions, Direction::Get);
            self.handle(Seal).post_parts((peer, Direction::Get), (to.into().0, from), shape, notify)
        }

        /// Puts, and once the bytes are visible runs `op` on the word `signal` of the same peer.
        /// The target need not probe: it can [`wait_until`](Self::wait_until) the word changes.
        ///
        /// The ids follow the atomic, and the local event has its old value.
        $v fn put_with_signal<'a>(
            &$($m)? self,
            peer: usize,
            from: impl Into<Source<'a>>,
            to: RemoteAddress,
            signal: RemoteAddress,
            op: AtomicOp,
            notify: Notify<'_>,
        ) -> Result<()> {
            let parts = [(from.into().0, to, None)];
            self.handle(Seal).post(peer, What::PutParts(&parts, Some(&(signal, op))), notify)
        }

        /// Orders operations to `peer`: none that is posted later takes effect before all that
        /// were posted earlier are visible there.
        $v fn fence(&$($m)? self, peer: usize) -> Result<()> {
            self.handle(Seal).post(peer, What::Fence, Notify::NONE)
        }

        /// Posts a [`flush`](Self::flush) of `peer`, or with `None` of all peers, which ends in
        /// the local id `id`.
        $v fn flush_with_completion(
            &$($m)? self,
            peer: impl Into<Option<usize>>,
            id: u64,
        ) -> Result<()> {
            let (peer, what) = peer.into().map_or((0, What::FlushAll), |to| (to, What::Flush));
            self.handle(Seal).post(peer, what, Notify::local(id))
        }
    };
}

macro_rules! blocking {
    ($v:vis, $($m:tt)?) => {
        /// Writes `from` into a peer's region, and returns when the source may be reused.
        /// [`flush`](Self::flush) says when the bytes are visible there.
        #[inline(always)]
        $v fn put<'a>(
            &$($m)? self,
            peer: usize,
            from: impl Into<Source<'a>>,
            to: RemoteAddress,
        ) -> Result<()> {
            self.handle(Seal).run(peer, What::Put(from.into().0, to)).map(drop)
        }

        /// Reads from a peer's region until `to` is full.
        #[inline(always)]
        $v fn get<'a>(
            &$($m)? self,
            peer: usize,
            to: impl Into<Destination<'a>>,
            from: RemoteAddress,
        ) -> Result<()> {
            self.handle(Seal).run(peer, What::Get(to.into().0, from)).map(drop)
        }

        /// Runs an atomic on an aligned 64-bit word, and returns the word as it was before.
        #[inline(always)]
        $v fn atomic(&$($m)? self, peer: usize, word: RemoteAddress, op: AtomicOp) -> Result<u64> {
            self.handle(Seal).run(peer, What::Atomic(word, op.into(), None))
        }

        /// Runs an atomic on an aligned 32-bit or 64-bit number, and returns it as it was before.
        #[inline(always)]
        $v fn update<T: Word>(
            &$($m)? self,
            peer: usize,
            word: RemoteAddress,
            update: Update<T>,
        ) -> Result<T> {
            self.handle(Seal).run(peer, What::Atomic(word, Amo::of(update)?, None)).map(T::from_value)
        }

        /// As [`accumulate_with_completion`](Self::accumulate_with_completion). It returns when
        /// `values` may be reused, and a [`flush`](Self::flush) says when the results are visible.
        #[inline]
        $v fn accumulate<T: Scalar>(
            &$($m)? self,
            peer: usize,
            values: &[T],
            to: RemoteAddress,
            op: Reduction,
        ) -> Result<()> {
            let what = What::Accumulate(Source::from(values).0, to, (NumberType::of::<T>(), op));
            self.handle(Seal).run(peer, what).map(drop)
        }

        /// Maps a neighbour's `region`, for plain loads and stores. It gives `None` unless the
        /// region is from [`alloc`](crate::Photon::alloc) and shared memory reaches `peer`.
        $v fn map(&$($m)? self, peer: usize, region: RemoteRegion) -> Result<Option<MappedRegion>> {
            let handle = self.handle(Seal);
            if handle.with(|engine| engine.route(peer))? != Route::SharedMemory {
                return Ok(None);
            }
            // This makes the contact, and checks the key and the length.
            handle.run(peer, What::Get(Span::of_mut_slice(&mut []), region.at(region.len())))?;
            let mapping = handle.with(|engine| engine.mapping(&region));
            Ok(mapping.and_then(|mapping| MappedRegion::new(mapping, &region)))
        }

        /// Returns when every earlier put, atomic and accumulate to `peer` is visible there. The
        /// peer's program need not probe: ids and messages may go on waiting for room, but bytes do not.
        $v fn flush(&$($m)? self, peer: usize) -> Result<()> {
            self.handle(Seal).run(peer, What::Flush).map(drop)
        }

        /// As [`flush`](Self::flush), for all peers.
        $v fn flush_all(&$($m)? self) -> Result<()> {
            self.handle(Seal).run(0, What::FlushAll).map(drop)
        }

        /// Makes progress until the aligned 64-bit word at `offset` of one's own `region` meets
        /// `condition`, and returns its value. It fails with `Timeout` if `timeout` passes
        /// first.
        $v fn wait_until(
            &$($m)? self,
            region: &Region,
            offset: usize,
            condition: impl FnMut(u64) -> bool,
            timeout: impl Into<Option<Duration>>,
        ) -> Result<u64> {
            self.handle(Seal).wait_until(region.atomic(offset)?, condition, timeout.into())
        }
    };
}

macro_rules! probing {
    ($v:vis, $($m:tt)?) => {
        /// The next event of any kind, if there is one. It does a bounded amount of work.
        #[inline(always)]
        $v fn probe_completion(&$($m)? self) -> Result<Option<Event>> {
            self.handle(Seal).probe(Filter::ANY)
        }

        /// The next event that `filter` takes, if there is one.
        #[inline(always)]
        $v fn probe(&$($m)? self, filter: Filter) -> Result<Option<Event>> {
            self.handle(Seal).probe(filter)
        }

        /// Appends up to `most` events that `filter` takes, and returns how many.
        $v fn probe_batch(
            &$($m)? self,
            filter: Filter,
            events: &mut Vec<Event>,
            most: usize,
        ) -> Result<usize> {
            self.handle(Seal).probe_batch(filter, events, most)
        }

        /// Waits for the next event: it spins, then yields, then sleeps.
        ///
        /// It returns `None` when `timeout`, if there is one, has passed. After a post was
        /// refused with `Busy` it also returns `None`, once, when there is room again.
        #[inline]
        $v fn wait(&$($m)? self, timeout: impl Into<Option<Duration>>) -> Result<Option<Event>> {
            self.handle(Seal).wait(Filter::ANY, timeout.into())
        }

        /// As [`wait`](Self::wait), for an event that `filter` takes.
        #[inline]
        $v fn wait_for(
            &$($m)? self,
            filter: Filter,
            timeout: impl Into<Option<Duration>>,
        ) -> Result<Option<Event>> {
            self.handle(Seal).wait(filter, timeout.into())
        }

        /// Waits, up to the [time limit](Self::set_time_limit), for the next event that `filter` takes.
        #[inline]
        $v fn next_event(&$($m)? self, filter: Filter) -> Result<Event> {
            loop {
                if let Some(event) = self.handle(Seal).wait(filter, None)? {
                    return Ok(event);
                }
            }
        }

        /// Prepares for sleep in the program's own `epoll` or event loop.
        ///
        /// After it returns true, the endpoint's descriptor becomes readable when an event that
        /// `filter` takes arrives or a refused post has room; it may also do so for no reason.
        /// False means: probe, and post again what was refused, first. Arm before every sleep,
        /// after all other calls, and from one thread at a time.
        $v fn arm(&$($m)? self, filter: Filter) -> bool {
            self.handle(Seal).arm(filter)
        }

        /// A handle with which any thread posts events of its own to this endpoint.
        $v fn poster(&self) -> Poster {
            Poster(self.handle(Seal).state.clone())
        }
    };
}

macro_rules! asking {
    ($v:vis, $($m:tt)?) => {
        /// This process's rank.
        #[inline]
        $v fn rank(&self) -> usize {
            self.handle(Seal).job.rank()
        }

        /// The number of ranks.
        #[inline]
        $v fn size(&self) -> usize {
            self.handle(Seal).job.size()
        }

        /// How many operations, to `peer` or with `None` to all, are open or have a local event
        /// that has not been probed.
        #[inline]
        $v fn outstanding(&$($m)? self, peer: impl Into<Option<usize>>) -> usize {
            let peer = peer.into();
            self.handle(Seal).lock(false).engine.outstanding(peer)
        }

        /// The traffic with `peer`, or with `None` with all.
        $v fn counters(&$($m)? self, peer: impl Into<Option<usize>>) -> Counters {
            let peer = peer.into();
            self.handle(Seal).lock(false).engine.counters(peer)
        }

        /// How `peer` is reached.
        $v fn route(&$($m)? self, peer: usize) -> Result<Route> {
            self.handle(Seal).lock(false).engine.route(peer)
        }

        /// The limit of [`set_time_limit`](Self::set_time_limit).
        $v fn time_limit(&self) -> Option<Duration> {
            self.handle(Seal).state.time_limit()
        }

        /// Limits each blocking call on this endpoint that has no timeout of its own, in place of
        /// `PHOTON_TIME_LIMIT`. One that has waited so long fails with `Timeout`, and says for what.
        ///
        /// Its plain slices are free then, but what had left may still take effect. A collective fails on
        /// all members, as after a death.
        $v fn set_time_limit(&self, limit: impl Into<Option<Duration>>) {
            self.handle(Seal).state.set_time_limit(limit.into());
        }

        /// Whether `peer` has been contacted, and whether it has gone.
        $v fn peer_state(&$($m)? self, peer: usize) -> Result<PeerState> {
            self.handle(Seal).lock(false).engine.peer_state(peer)
        }
    };
}

macro_rules! methods {
    ($endpoint:ident, $($m:tt)?) => {
        /// # Posting
        ///
        /// None of these waits. An operation that fails after it was accepted ends in an
        /// [`Event::Failed`].
        impl $endpoint {
            posting!(pub, $($m)?);
        }

        /// # Blocking
        ///
        /// These return when the operation has ended. They are never refused with `Busy`, take
        /// plain slices of any length, and leave events for a later probe.
        impl $endpoint {
            blocking!(pub, $($m)?);
        }

        /// # Datagrams
        ///
        /// A datagram needs no connection, and arrives as an [`Event::Datagram`] at the endpoint of
        /// the same index. It may be lost, and may pass others, but is never torn. A receiver keeps
        /// `PHOTON_QUEUE_DEPTH` of them for its probes, and drops and [counts](Counters) the rest.
        ///
        /// ```
        /// use photon::{Event, Filter, MulticastAddress};
        /// # let photon = photon::Photon::init(photon::Config::new())?;
        /// # let mut endpoint = photon.endpoint(0)?;
        ///
        /// const IDLE: MulticastAddress = MulticastAddress::new(1);
        /// endpoint.join_multicast(IDLE)?;
        /// endpoint.send_multicast(IDLE, "work to spare")?;
        /// if let Event::Datagram { peer, group: Some(IDLE), .. } = endpoint.next_event(Filter::DATAGRAMS)? {
        ///     endpoint.send_datagram(peer, "give me some")?;
        /// }
        /// # assert!(matches!(endpoint.probe_completion()?, Some(Event::Datagram { group: None, .. })));
        /// # Ok::<(), photon::Error>(())
        /// ```
        impl $endpoint {
            datagrams!(pub, $($m)?);
        }

        /// # Probing
        impl $endpoint {
            probing!(pub, $($m)?);
        }

        /// # Asking
        impl $endpoint {
            asking!(pub, $($m)?);
        }

        /// # Collectives
        ///
        /// Every member of a [`Group`] makes the same calls on it, in the same order and on the
        /// endpoint of the same index. Each may use the blocking form or the posted one, which
        /// copies its values and ends in an [`Event::Collective`](crate::Event::Collective). A root
        /// is a rank of the job.
        ///
        /// No collective ends before every member has entered it, and none is a
        /// [`flush`](Self::flush). A reduction gives the same bits on every member, and in every run
        /// with the same ranks on the same hosts. The blocking forms work in the caller's slices, and
        /// need at most 16 MiB beside them.
        ///
        /// If members differ in the kind, lengths, number type, operator or root of a call, it fails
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
            collectives!(pub, $($m)?);
        }

        /// # Recovery
        ///
        /// After a collective has failed, the survivors make a new group, and exchange keys in it
        /// without the launcher. All of them call `agree` and `shrink` in the same order.
        ///
        /// ```
        /// use photon::Group;
        /// # let photon = photon::Photon::init(photon::Config::new())?;
        /// # let mut endpoint = photon.endpoint(0)?;
        ///
        /// let (mut group, region) = (Group::ALL, photon.alloc(4096)?);
        /// # endpoint.revoke(&group)?;
        /// let regions = loop {
        ///     let outcome = endpoint.allgather(&group, &[region.remote()]);
        ///     if endpoint.agree(&group, outcome.is_ok().into())?.value == 1 {
        ///         break outcome?;
        ///     }
        ///     group = endpoint.shrink(&group)?;
        /// };
        /// assert_eq!(regions.len(), endpoint.members(&group)?.len());
        /// # Ok::<(), photon::Error>(())
        /// ```
        impl $endpoint {
            recovering!(pub, $($m)?);
        }
    };
}

methods!(Endpoint, mut);
methods!(SharedEndpoint,);

/// All that an [`Endpoint`] and a [`SharedEndpoint`] can do, for code that serves both. A reference
/// to a `SharedEndpoint` has it too. No other crate can implement it.
///
/// ```
/// use photon::{Event, Filter, Operations};
///
/// fn echo(endpoint: &mut impl Operations) -> photon::Result<Event> {
///     endpoint.send(endpoint.rank(), "hello", 7)?;
///     endpoint.next_event(Filter::REMOTE)
/// }
///
/// # let photon = photon::Photon::init(photon::Config::new())?;
/// let mut endpoint = photon.endpoint(0)?;
/// assert!(matches!(echo(&mut endpoint)?, Event::Message { id: 7, .. }));
/// let shared = endpoint.into_shared(0);
/// assert!(matches!(echo(&mut &shared)?, Event::Message { id: 7, .. }));
/// # Ok::<(), photon::Error>(())
/// ```
pub trait Operations: Sealed + Send {
    posting!(, mut);
    blocking!(, mut);
    datagrams!(, mut);
    probing!(, mut);
    asking!(, mut);
    collectives!(, mut);
    recovering!(, mut);
}

mod sealed {
    /// Only this crate can make one, and so reach a handle.
    pub struct Seal;

    pub trait Sealed {
        type Access: crate::handle::Access;

        fn handle(&self, _: Seal) -> &crate::handle::Handle<Self::Access>;
    }
}

macro_rules! operations {
    ($($endpoint:ty: $access:ty),*) => {$(
        impl Operations for $endpoint {}

        impl Sealed for $endpoint {
            type Access = $access;

            #[inline(always)]
            fn handle(&self, _: Seal) -> &Handle<$access> {
                &self.0
            }
        }
    )*};
}

operations!(Endpoint: Sole, SharedEndpoint: Shared, &SharedEndpoint: Shared);
