//! `photon_probe_completion`.

use std::cell::RefCell;
use std::ffi::c_int;

use api::internal::c::{self, Exclusive, error};
use api::{Event, Filter, Result};

use crate::abi::{self, ANY_SOURCE, Cid, OK, Out, PROBE_EVQ, PROBE_LEDGER};
use crate::context::{running, sole};
use crate::deferred::{Deferred, FULL};
use crate::endpoint::CEndpoint;
use crate::errors::{attempt, guard_code, report_operation};
use crate::ids::{Id, IdBytes};
use crate::library::{self, Library};

/// How many events that are no ids one probe passes over.
const PATIENCE: usize = 16;

thread_local! {
    /// The bytes of the id that this thread's last probe gave.
    static ID_BYTES: RefCell<IdBytes> = const { RefCell::new(IdBytes::EMPTY) };
}

type Callback = Option<extern "C" fn(Cid)>;

/// Where a probe's results go.
#[derive(Clone, Copy)]
struct Results {
    flag: Out<c_int>,
    remaining: Out<c_int>,
    id: Out<Cid>,
    source: Out<c_int>,
    callback: Callback,
}

impl Results {
    #[inline(always)]
    fn set(self, found: bool, id: Cid, source: c_int) {
        self.flag.set(found.into());
        self.id.set(id);
        self.source.set(source);
    }
}

#[inline(always)]
fn has_deferred(endpoint: &CEndpoint, flags: c_int) -> bool {
    endpoint.has(flags & (PROBE_EVQ | PROBE_LEDGER) | FULL)
}

/// The endpoint and the filter of a probe with the usual arguments.
#[inline(always)]
fn usual(
    (job, index): (impl FnOnce() -> Option<&'static Library>, c_int),
    proc: c_int,
    results: Results,
    flags: c_int,
) -> Option<(&'static CEndpoint, Filter)> {
    let given = results.flag.is_given() && results.id.is_given() && results.source.is_given();
    (given && proc == ANY_SOURCE && results.callback.is_none()).then_some(())?;
    Some((job()?.endpoint(index)?, abi::filter(flags)?))
}

/// Gives such a probe what it has found, if that is a value or nothing. It defers any other event.
#[inline(always)]
fn give_value(
    found: Option<Event>,
    results: Results,
    endpoint: &CEndpoint,
    inside: &mut Exclusive<'_>,
) -> bool {
    match found {
        None => results.set(false, Cid::default(), ANY_SOURCE),
        Some(Event::Local { id, id_bytes: None, .. }) => {
            results.set(true, Cid::value(id), ANY_SOURCE)
        }
        Some(Event::Remote { peer, id, id_bytes: None, .. }) => {
            results.set(true, Cid::value(id), peer as c_int)
        }
        Some(event) => {
            endpoint.defer(inside, event);
            return false;
        }
    }
    // It owns nothing, and this spares a call.
    std::mem::forget(found);
    if results.remaining.is_given() {
        results.remaining.set(count(endpoint.remaining(inside)));
    }
    true
}

/// A whole probe, which says whether it has answered the call.
#[inline(always)]
fn probe_value(endpoint: &CEndpoint, filter: Filter, results: Results, flags: c_int) -> bool {
    let plain = !results.remaining.is_given() && !has_deferred(endpoint, flags);
    results.set(false, Cid::default(), ANY_SOURCE);
    let answered = c::probe_by(
        &endpoint.shared,
        plain.then_some(filter),
        #[inline(always)]
        |inside| {
            if has_deferred(endpoint, flags) {
                return Ok(Some(false));
            }
            let found = inside.probe(filter)?;
            let (any, given) = (found.is_some(), give_value(found, results, endpoint, inside));
            Ok(any.then_some(given))
        },
    );
    answered.is_ok_and(|answered| answered.unwrap_or(true))
}

#[inline(always)]
fn count(operations: usize) -> c_int {
    operations.try_into().unwrap_or(c_int::MAX)
}

/// Any probe. Every event passes through those that are deferred.
#[inline(never)]
fn probe_deferred(index: c_int, proc: c_int, results: Results, flags: c_int) -> Result<c_int> {
    results.set(false, Cid::default(), proc);
    results.remaining.set(0);
    let (endpoint, peer) = (library::endpoint(index)?, abi::rank_or_any(proc));
    results.flag.require("flag")?;
    results.id.require("comp")?;
    results.source.require("src")?;
    let event = c::probe_by(&endpoint.shared, None, |inside| {
        endpoint.with_deferred(inside, |deferred, inside| {
            let event = take(deferred, inside, peer, flags);
            if results.remaining.is_given() {
                results.remaining.set(count(inside.outstanding(peer) + deferred.unretired(peer)));
            }
            event
        })
    })?;
    match &event {
        Some(Event::Local { id, id_bytes, .. }) => give(Id::of(*id, id_bytes), None, proc, results),
        Some(Event::Remote { peer, id, id_bytes, .. }) => {
            give(Id::of(*id, id_bytes), Some(*peer), proc, results);
        }
        Some(Event::Failed { peer, id, id_bytes, error, .. }) => {
            return Ok(report_operation(error, Some(*peer), id.map(|id| Id::of(id, id_bytes))));
        }
        Some(Event::Rejected { peer, id, id_bytes, error, .. }) => {
            return Ok(report_operation(error, Some(*peer), Some(Id::of(*id, id_bytes))));
        }
        Some(Event::Collective { id, result, .. }) => match result {
            Ok(_) => give(Id::Value(*id), None, proc, results),
            Err(error) => return Ok(report_operation(error, error.peer(), Some(Id::Value(*id)))),
        },
        _ => {}
    }
    Ok(OK)
}

fn take(
    deferred: &mut Deferred,
    inside: &mut Exclusive<'_>,
    peer: Option<usize>,
    flags: c_int,
) -> Result<Option<Event>> {
    let filter = abi::checked_filter(flags)?;
    peer.map(|peer| inside.peer_state(peer)).transpose()?;
    // A rank selects among remote ids only.
    let filters = match peer {
        None => [Some(filter), None],
        Some(peer) => [
            (flags & PROBE_EVQ != 0).then_some(Filter::LOCAL),
            (flags & PROBE_LEDGER != 0).then_some(abi::REMOTE.peer(peer)),
        ],
    };
    for _ in 0..PATIENCE {
        if let Some(event) = deferred.take_id(flags, peer) {
            return Ok(Some(event));
        } else if deferred.waiting() & FULL != 0 {
            return Err(error!(
                Busy,
                "too many messages and posted events wait: take them with photon_wait_event"
            ));
        }
        let mut events = filters.iter().flatten().map(|&filter| inside.probe(filter));
        let Some(event) = events.find_map(Result::transpose) else { break };
        deferred.add(event?);
    }
    Ok(deferred.take_id(flags, peer))
}

fn give(id: Id<'_>, sender: Option<usize>, proc: c_int, results: Results) {
    if let Some(callback) = results.callback {
        match id {
            Id::Bytes(bytes) => {
                // Callers cast the pointer to their own struct, so the copy is aligned.
                let aligned = bytes.to_vec();
                callback(Cid::pointing_at(&aligned));
            }
            Id::Value(value) if sender.is_none() => callback(Cid::value(value)),
            Id::Value(value) => callback(Cid { word: &raw const value as u64, size: 8 }),
        }
    }
    results.set(true, keep(id), sender.map_or(proc, |peer| peer as c_int));
}

// Never inlined: the callback may have moved this stack to another thread.
#[inline(never)]
fn keep(id: Id<'_>) -> Cid {
    ID_BYTES.with_borrow_mut(|room| id.copy_into(room))
}

/// Defines the classic call and its twin that takes an endpoint. The functions inside have the
/// call's own signature, so each is only a jump away, and `in_line` is compiled for each kind of id,
/// and both for the [`sole`] job and for any.
macro_rules! probe {
    ($name:ident($($parameter:ident: $type:ty),*) on $index:expr, $proc:expr, $results:expr, $flags:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($parameter: $type),*) -> c_int {
            #[inline(never)]
            extern "C" fn in_line<const LOCAL: bool, const SOLE: bool>($($parameter: $type),*) -> c_int {
                let flags = if LOCAL { PROBE_EVQ } else { $flags };
                let answered = attempt(#[inline(always)] || {
                    let job = || if SOLE { sole() } else { running() };
                    let (endpoint, filter) = usual((job, $index), $proc, $results, flags)?;
                    c::probe_inline(
                        (&endpoint.shared, filter),
                        || !has_deferred(endpoint, flags),
                        #[inline(always)] |found, inside| give_value(found, $results, endpoint, inside).then_some(OK),
                    )?
                });
                answered.unwrap_or_else(|| match SOLE && sole().is_none() {
                    true => in_line::<LOCAL, false>($($parameter),*),
                    false => whole($($parameter),*),
                })
            }

            #[inline(never)]
            extern "C" fn whole($($parameter: $type),*) -> c_int {
                guard_code(|| match usual((running, $index), $proc, $results, $flags) {
                    Some((endpoint, filter)) if probe_value(endpoint, filter, $results, $flags) => Ok(OK),
                    _ => probe_deferred($index, $proc, $results, $flags),
                })
            }

            match $flags {
                PROBE_EVQ => in_line::<true, true>($($parameter),*),
                _ => in_line::<false, true>($($parameter),*),
            }
        }
    };
    ($name:ident($($endpoint:ident)?) on $index:expr) => {
        probe!(
            $name(
                $($endpoint: c_int,)?
                proc: c_int,
                flag: Out<c_int>,
                remaining: Out<c_int>,
                id: Out<Cid>,
                source: Out<c_int>,
                callback: Callback,
                flags: c_int
            ) on $index, proc, Results { flag, remaining, id, source, callback }, flags
        );
    };
}

probe!(photon_probe_completion() on 0);
probe!(photon_endpoint_probe(endpoint) on endpoint);
