//! The methods that an `Endpoint` has through `&mut self`, and a `SharedEndpoint` through `&self`.

use std::time::Duration;

use photon_core::engine::Told;

use crate::calls::{cut, get_parts, put_parts};
use crate::{
    AtomicOp, Counters, Destination, Endpoint, Event, Filter, Notify, Part, PeerState, Poster,
    Region, RemoteAddress, Result, Route, SharedEndpoint, Source, Stride,
};

macro_rules! operations {
    ($endpoint:ident $(, $mut:tt)?) => {
        /// # Posting
        ///
        /// None of these waits. An operation that fails after it was accepted ends in an
        /// [`Event::Failed`].
        impl $endpoint {
            /// Writes `from` into a peer's region, and gives out the ids of `notify`.
            ///
            /// The local id says that the source may be reused. When the target is given the remote
            /// id, every byte is readable there. Remote ids of puts and messages to one peer arrive
            /// in posting order; nothing else is ordered.
            #[inline(always)]
            pub fn put_with_completion<'a>(
                &$($mut)? self,
                peer: usize,
                from: impl Into<Source<'a>>,
                to: RemoteAddress,
                notify: Notify<'_>,
            ) -> Result<()> {
                self.0.put(peer, from.into().0, to, notify)
            }

            /// Reads from a peer's region until `to`, a region or a buffer, is full.
            ///
            /// The local id says that the bytes are here, and the remote id that the reading is
            /// over.
            #[inline(always)]
            pub fn get_with_completion<'a>(
                &$($mut)? self,
                peer: usize,
                to: impl Into<Destination<'a>>,
                from: RemoteAddress,
                notify: Notify<'_>,
            ) -> Result<()> {
                self.0.get(peer, to.into().0, from, notify)
            }

            /// Runs an atomic on an aligned 64-bit word. The local event's `value` is the word as it
            /// was before.
            #[inline(always)]
            pub fn atomic_with_completion(
                &$($mut)? self,
                peer: usize,
                word: RemoteAddress,
                op: AtomicOp,
                notify: Notify<'_>,
            ) -> Result<()> {
                self.0.atomic(peer, word, op, notify)
            }

            /// Gives out the ids of `notify`, as a put of no bytes to no region would.
            #[inline]
            pub fn notify(&$($mut)? self, peer: usize, notify: Notify<'_>) -> Result<()> {
                self.0.post(|engine| match engine.try_notify(peer, notify) {
                    Some(()) => Ok(()),
                    None => put_parts(engine, peer, &[], None, notify),
                })
            }

            /// Sends up to `PHOTON_MAX_MESSAGE` bytes to a peer that has prepared nothing. They
            /// arrive as an [`Event::Message`], in order with the remote ids of puts.
            ///
            /// A plain slice is copied. A message that does not fit the ledger waits here, and
            /// leaves in fragments as the peer probes.
            #[inline(always)]
            pub fn send<'a>(
                &$($mut)? self,
                peer: usize,
                from: impl Into<Source<'a>>,
                id: u64,
            ) -> Result<()> {
                self.0.send(peer, from.into().0, id, None)
            }

            /// As [`send`](Self::send), with a local id that says when a region or a buffer may be
            /// reused.
            #[inline]
            pub fn send_with_completion<'a>(
                &$($mut)? self,
                peer: usize,
                from: impl Into<Source<'a>>,
                id: u64,
                local_id: u64,
            ) -> Result<()> {
                self.0.send(peer, from.into().0, id, Some(local_id))
            }

            /// Puts up to 65,536 parts under one completion. If any is out of bounds, none moves.
            pub fn put_vectored<'a>(
                &$($mut)? self,
                peer: usize,
                from: impl Into<Source<'a>>,
                to: RemoteAddress,
                parts: &[Part],
                notify: Notify<'_>,
            ) -> Result<()> {
                let parts = cut(from.into().0, to, parts.iter().copied())?;
                self.0.post(|engine| put_parts(engine, peer, &parts, None, notify))
            }

            /// Gets up to 65,536 parts under one completion. If any is out of bounds, none moves.
            pub fn get_vectored<'a>(
                &$($mut)? self,
                peer: usize,
                to: impl Into<Destination<'a>>,
                from: RemoteAddress,
                parts: &[Part],
                notify: Notify<'_>,
            ) -> Result<()> {
                let parts = cut(to.into().0, from, parts.iter().copied())?;
                self.0.post(|engine| get_parts(engine, peer, &parts, notify))
            }

            /// As [`put_vectored`](Self::put_vectored), for evenly spaced parts.
            pub fn put_strided<'a>(
                &$($mut)? self,
                peer: usize,
                from: impl Into<Source<'a>>,
                to: RemoteAddress,
                stride: Stride,
                notify: Notify<'_>,
            ) -> Result<()> {
                let parts = cut(from.into().0, to, stride.parts())?;
                self.0.post(|engine| put_parts(engine, peer, &parts, None, notify))
            }

            /// As [`get_vectored`](Self::get_vectored), for evenly spaced parts.
            pub fn get_strided<'a>(
                &$($mut)? self,
                peer: usize,
                to: impl Into<Destination<'a>>,
                from: RemoteAddress,
                stride: Stride,
                notify: Notify<'_>,
            ) -> Result<()> {
                let parts = cut(to.into().0, from, stride.parts())?;
                self.0.post(|engine| get_parts(engine, peer, &parts, notify))
            }

            /// Puts, and once the bytes are visible runs `op` on the word `signal` of the same peer.
            /// The target need not probe: it can [`wait_until`](Self::wait_until) the word changes.
            ///
            /// The ids follow the atomic, and the local event has its old value.
            pub fn put_with_signal<'a>(
                &$($mut)? self,
                peer: usize,
                from: impl Into<Source<'a>>,
                to: RemoteAddress,
                signal: RemoteAddress,
                op: AtomicOp,
                notify: Notify<'_>,
            ) -> Result<()> {
                let parts = [(from.into().0, to)];
                self.0.post(|engine| put_parts(engine, peer, &parts, Some((signal, op)), notify))
            }

            /// Orders operations to `peer`: none that is posted later takes effect before all that
            /// were posted earlier are visible there.
            pub fn fence(&$($mut)? self, peer: usize) -> Result<()> {
                self.0.post(|engine| engine.fence(peer))
            }

            /// Posts a [`flush`](Self::flush) of `peer`, or with `None` of all peers, which ends in
            /// the local id `id`.
            pub fn flush_with_completion(
                &$($mut)? self,
                peer: impl Into<Option<usize>>,
                id: u64,
            ) -> Result<()> {
                let peer = peer.into();
                self.0.post(|engine| engine.flush(peer, Told::Ids(Notify::local(id))))
            }
        }

        /// # Blocking
        ///
        /// These return when the operation has ended. They are never refused with `Busy`, take
        /// plain slices of any length, and leave events for a later probe.
        impl $endpoint {
            /// Writes `from` into a peer's region, and returns when the source may be reused.
            /// [`flush`](Self::flush) says when the bytes are visible there.
            #[inline]
            pub fn put<'a>(
                &$($mut)? self,
                peer: usize,
                from: impl Into<Source<'a>>,
                to: RemoteAddress,
            ) -> Result<()> {
                self.0.put_blocking(peer, from.into().0, to)
            }

            /// Reads from a peer's region until `to` is full.
            #[inline(always)]
            pub fn get<'a>(
                &$($mut)? self,
                peer: usize,
                to: impl Into<Destination<'a>>,
                from: RemoteAddress,
            ) -> Result<()> {
                self.0.get_blocking(peer, to.into().0, from)
            }

            /// Runs an atomic on an aligned 64-bit word, and returns the word as it was before.
            #[inline(always)]
            pub fn atomic(
                &$($mut)? self,
                peer: usize,
                word: RemoteAddress,
                op: AtomicOp,
            ) -> Result<u64> {
                self.0.atomic_blocking(peer, word, op)
            }

            /// Returns when every earlier put and atomic to `peer` is visible there. The peer's
            /// program need not probe, unless a backlog or a long message is waiting for its ledger.
            pub fn flush(&$($mut)? self, peer: usize) -> Result<()> {
                self.0.run(None, |engine, told| engine.flush(Some(peer), told)).map(drop)
            }

            /// As [`flush`](Self::flush), for all peers.
            pub fn flush_all(&$($mut)? self) -> Result<()> {
                self.0.run(None, |engine, told| engine.flush(None, told)).map(drop)
            }

            /// Makes progress until the aligned 64-bit word at `offset` of one's own `region` meets
            /// `condition`, and returns its value. It fails with `Timeout` if `timeout` passes
            /// first.
            pub fn wait_until(
                &$($mut)? self,
                region: &Region,
                offset: usize,
                condition: impl FnMut(u64) -> bool,
                timeout: impl Into<Option<Duration>>,
            ) -> Result<u64> {
                self.0.wait_until(region.atomic(offset)?, condition, timeout.into())
            }
        }

        /// # Probing
        impl $endpoint {
            /// The next event of any kind, if there is one. It does a bounded amount of work.
            #[inline(always)]
            pub fn probe_completion(&$($mut)? self) -> Result<Option<Event>> {
                self.0.probe(Filter::ANY)
            }

            /// The next event that `filter` takes, if there is one.
            #[inline(always)]
            pub fn probe(&$($mut)? self, filter: Filter) -> Result<Option<Event>> {
                self.0.probe(filter)
            }

            /// Appends up to `most` events that `filter` takes, and returns how many.
            pub fn probe_batch(
                &$($mut)? self,
                filter: Filter,
                events: &mut Vec<Event>,
                most: usize,
            ) -> Result<usize> {
                self.0.probe_batch(filter, events, most)
            }

            /// Waits for the next event: it spins, then yields, then sleeps.
            ///
            /// It returns `None` when `timeout`, if there is one, has passed. After a post was
            /// refused with `Busy` it also returns `None`, once, when there is room again.
            #[inline]
            pub fn wait(
                &$($mut)? self,
                timeout: impl Into<Option<Duration>>,
            ) -> Result<Option<Event>> {
                self.0.wait(Filter::ANY, timeout.into())
            }

            /// As [`wait`](Self::wait), for an event that `filter` takes.
            #[inline]
            pub fn wait_for(
                &$($mut)? self,
                filter: Filter,
                timeout: impl Into<Option<Duration>>,
            ) -> Result<Option<Event>> {
                self.0.wait(filter, timeout.into())
            }

            /// Waits, for as long as it takes, for the next event that `filter` takes.
            #[inline]
            pub fn next_event(&$($mut)? self, filter: Filter) -> Result<Event> {
                loop {
                    if let Some(event) = self.0.wait(filter, None)? {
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
            pub fn arm(&$($mut)? self, filter: Filter) -> bool {
                self.0.arm(filter)
            }

            /// A handle with which any thread posts events of its own to this endpoint.
            pub fn poster(&self) -> Poster {
                Poster(self.0.state.clone())
            }
        }

        /// # Asking
        impl $endpoint {
            /// This process's rank.
            #[inline]
            pub fn rank(&self) -> usize {
                self.0.job.rank()
            }

            /// The number of ranks.
            #[inline]
            pub fn size(&self) -> usize {
                self.0.job.size()
            }

            /// How many operations, to `peer` or with `None` to all, are open or have a local event
            /// that has not been probed.
            #[inline]
            pub fn outstanding(&$($mut)? self, peer: impl Into<Option<usize>>) -> usize {
                let peer = peer.into();
                self.0.enter(false).engine.outstanding(peer)
            }

            /// The traffic with `peer`, or with `None` with all.
            pub fn counters(&$($mut)? self, peer: impl Into<Option<usize>>) -> Counters {
                let peer = peer.into();
                self.0.enter(false).engine.counters(peer)
            }

            /// How `peer` is reached.
            pub fn route(&$($mut)? self, peer: usize) -> Result<Route> {
                self.0.enter(false).engine.route(peer)
            }

            /// Whether `peer` has been contacted, and whether it has gone.
            pub fn peer_state(&$($mut)? self, peer: usize) -> Result<PeerState> {
                self.0.enter(false).engine.peer_state(peer)
            }
        }
    };
}

operations!(Endpoint, mut);
operations!(SharedEndpoint);
