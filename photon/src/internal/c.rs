//! All that the C library needs beyond the public API.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

pub use photon_core::Amo;
pub use photon_core::collective::{Array, Collective, Kind, Plan};
use photon_core::engine::{Allowance, Engine, Lock, What};
pub use photon_core::make::{ending, payload, place_in};
use photon_core::memory::Span;
pub use photon_core::memory::{Memory, Registry};
pub use photon_core::number::{Custom, Element, MAX_ELEMENT, NumberType, Operands, Operator};
pub use photon_core::regions::{SLOTS, is_read_only};
pub use photon_core::shape::{Direction, Shape, check_apart, check_parts};
pub use photon_core::wire::{MAX_ID, MAX_PAYLOAD, room_for_id};
pub use photon_core::{error, sync::rarely};
pub use photon_sys::settings::Settings;

pub use super::{all_settings, bootstrap_from, config_from_env, failed_init, settings};
pub use crate::backoff::Name;
use crate::handle::post;
use crate::{
    Destination, Endpoint, Event, Filter, Group, Notify, Pattern, PeerState, Photon, Reduction,
    RemoteAddress, Result, SharedEndpoint, Source,
};

/// [`Endpoint::into_shared`], which also keeps `spare` bytes of each ledger for ids, and lets each
/// id have one byte more than `PHOTON_MAX_ID`.
pub fn share(endpoint: Endpoint, backlog: usize, spare: usize) -> SharedEndpoint {
    endpoint.0.with(Engine::allow_marked_ids);
    endpoint.share(Allowance { backlog, spare })
}

/// Does what cannot be left undone when a process exits without finalizing.
pub fn at_exit(photon: &Photon) {
    photon.0.at_exit();
}

/// The memory of the live region whose key begins with `handle`.
pub fn memory(photon: &Photon, handle: u64) -> Option<Arc<Memory>> {
    photon.0.space.regions.memory(handle)
}

/// Bytes that are named by a pointer, as either side of a transfer. Without a `registry` they count
/// as a plain slice.
///
/// # Safety
/// They stay valid for `'a`, and writable if they are used as a destination. Registered ones stay so
/// until their operation has ended, and lie in the memory that the registry finds.
#[inline(always)]
pub unsafe fn local<'a>(
    start: *mut u8,
    len: usize,
    registry: Option<&'a dyn Registry>,
) -> (Source<'a>, Destination<'a>) {
    // SAFETY: the caller's.
    let span = unsafe { Span::of_raw(start, len, registry) };
    (Source(span), Destination(span))
}

/// [`SharedEndpoint::atomic_with_completion`], which also stores the old value in `result`.
///
/// # Safety
/// That is registered memory.
#[inline(always)]
pub unsafe fn atomic_into(
    endpoint: &SharedEndpoint,
    (peer, word): (usize, RemoteAddress),
    op: Amo,
    result: Option<Destination<'_>>,
    notify: Notify<'_>,
) -> Result<()> {
    endpoint.0.post(peer, What::Atomic(word, op, result.map(|result| result.0)), notify)
}

/// [`SharedEndpoint::wait_until`] for any word.
pub fn wait_until(
    endpoint: &SharedEndpoint,
    word: &AtomicU64,
    condition: impl FnMut(u64) -> bool,
    timeout: Option<Duration>,
) -> Result<u64> {
    endpoint.0.wait_until(word, condition, timeout)
}

/// A strided transfer whose shape has been checked.
#[inline]
pub fn parts(
    endpoint: &SharedEndpoint,
    way: (usize, Direction),
    (local, remote): (Destination<'_>, RemoteAddress),
    shape: Shape<'_>,
    notify: Notify<'_>,
) -> Result<()> {
    endpoint.0.post_parts(way, (local.0, remote), Ok(shape), notify)
}

/// [`SharedEndpoint::accumulate_with_completion`] for a type that is known only now.
#[inline(always)]
pub fn accumulate(
    endpoint: &SharedEndpoint,
    (peer, to): (usize, RemoteAddress),
    from: Source<'_>,
    op: (NumberType, Reduction),
    notify: Notify<'_>,
) -> Result<()> {
    endpoint.0.post(peer, What::Accumulate(from.0, to, op), notify)
}

/// [`SharedEndpoint::receive_with_completion`] into any memory.
///
/// # Safety
/// It may be written until the receive has ended or is cancelled.
pub unsafe fn receive(
    endpoint: &SharedEndpoint,
    pattern: Pattern,
    to: Destination<'_>,
    id: u64,
) -> Result<()> {
    endpoint.0.post(0, What::Receive(to.0, &pattern), Notify::local(id))
}

/// Runs a collective whose type is known only now. With an `id` it only posts it. The outer error is a
/// refusal, which starts nothing.
///
/// # Safety
/// Its arrays are as they say, and a posted one's output stays so until it has ended.
#[inline]
pub unsafe fn collective(
    endpoint: &SharedEndpoint,
    group: &Group,
    call: &Collective<'_>,
    id: Option<u64>,
) -> Result<Result<()>> {
    match id {
        Some(id) => {
            endpoint.0.post(0, What::Collective(group, call, false), Notify::local(id)).map(Ok)
        }
        // SAFETY: the caller's.
        None => unsafe { endpoint.0.run_collective(group, call) },
    }
}

/// An endpoint that no other thread is in, so that a call and the caller's note of it are one step.
pub struct Exclusive<'a>(&'a mut Engine);

impl Exclusive<'_> {
    /// As [`SharedEndpoint::probe`].
    #[inline(always)]
    pub fn probe(&mut self, filter: Filter) -> Result<Option<Event>> {
        self.0.probe(filter)
    }

    /// A probe for the oldest datagram that is `wanted`.
    pub fn probe_datagram(&mut self, wanted: impl Fn(&Event) -> bool) -> Result<Option<Event>> {
        self.0.probe_datagram(wanted)
    }

    /// A put or a get whose parts lie in any regions, on both sides.
    pub fn transfer<'a>(
        &mut self,
        (peer, is_put): (usize, bool),
        parts: impl Iterator<Item = (Destination<'a>, RemoteAddress, Option<&'a Shape<'a>>)>,
        notify: Notify<'_>,
    ) -> Result<()> {
        let parts: Vec<_> = parts.map(|(local, place, shape)| (local.0, place, shape)).collect();
        let what = if is_put { What::PutParts(&parts, None) } else { What::GetParts(&parts) };
        post(&RefCell::new(&mut *self.0), peer, what, notify)
    }

    /// As [`SharedEndpoint::fence`].
    pub fn fence(&mut self, peer: usize) -> Result<()> {
        post(&RefCell::new(&mut *self.0), peer, What::Fence, Notify::NONE)
    }

    /// As [`SharedEndpoint::outstanding`].
    #[inline(always)]
    pub fn outstanding(&self, peer: Option<usize>) -> usize {
        self.0.outstanding(peer)
    }

    /// As [`SharedEndpoint::peer_state`].
    pub fn peer_state(&self, peer: usize) -> Result<PeerState> {
        self.0.peer_state(peer)
    }

    /// The peers that have gone, unless nothing has happened since the call that set `seen`.
    pub fn departed(&self, seen: &mut u64) -> Vec<(usize, PeerState)> {
        let changed = std::mem::replace(seen, self.0.activity()) != self.0.activity();
        let contacted = self.0.contacted().iter().filter(|_| changed);
        let states = contacted.filter_map(|&peer| Some((peer, self.peer_state(peer).ok()?)));
        states.filter(|&(_, state)| state != PeerState::Active).collect()
    }

    /// Has the threads that wait look again at what was set aside.
    pub fn wake(&mut self) {
        self.0.note_activity();
    }
}

/// Runs `work`, which does not poll.
pub fn exclusively<T>(endpoint: &SharedEndpoint, work: impl FnOnce(&mut Exclusive<'_>) -> T) -> T {
    endpoint.0.with(|engine| work(&mut Exclusive(engine)))
}

/// Gives what a probe finds to `then`, if that can be told in line and the caller is `ready` for it.
#[inline(always)]
pub fn probe_inline<T>(
    (endpoint, filter): (&SharedEndpoint, Filter),
    ready: impl FnOnce() -> bool,
    then: impl FnOnce(Option<Event>, &mut Exclusive<'_>) -> T,
) -> Option<T> {
    endpoint.0.probe_inline(
        filter,
        ready,
        #[inline(always)]
        |found, engine| then(found.or_else(|| Ok(None)).unwrap_or(None), &mut Exclusive(engine)),
    )
}

/// Runs `probe` once, unless there is a `filter` for which the endpoint is known to have nothing.
#[inline(always)]
pub fn probe_by<T>(
    endpoint: &SharedEndpoint,
    filter: Option<Filter>,
    probe: impl FnOnce(&mut Exclusive<'_>) -> Result<Option<T>>,
) -> Result<Option<T>> {
    endpoint.0.probe_by(
        filter,
        #[inline(always)]
        |engine| probe(&mut Exclusive(engine)),
    )
}

/// Repeats `probe` until it gives something or the time is up. It sleeps while nothing happens and
/// `filter` has nothing to take.
#[inline(always)]
pub fn wait_by<T>(
    endpoint: &SharedEndpoint,
    call: Name,
    (filter, timeout): (Filter, Option<Duration>),
    mut probe: impl FnMut(&mut Exclusive<'_>) -> Result<Option<T>>,
) -> Result<Option<T>> {
    endpoint.0.block(call, filter, timeout, |engine| probe(&mut Exclusive(engine)))
}
