//! `photon_probe_completion`.

use std::cell::RefCell;
use std::ffi::c_int;

use api::internal::c::{self, Exclusive, error, rarely};
use api::{Event, Filter, Result};

use crate::abi::{self, ANY_SOURCE, Cid, OK, Out, PROBE_EVQ, PROBE_LEDGER};
use crate::deferred::{Deferred, FULL};
use crate::endpoint::CEndpoint;
use crate::errors::{guard_code, report_operation};
use crate::ids::{Id, IdBytes};
use crate::library::{self, running};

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

/// A probe with the usual arguments, which finds a value or nothing. It defers whatever else it
/// meets, and then leaves the call to [`probe_deferred`].
#[inline(always)]
fn probe_value(index: c_int, proc: c_int, results: Results, flags: c_int) -> Option<()> {
    let Results { flag, remaining, id, source, callback } = results;
    (flag.is_given() && id.is_given() && source.is_given()).then_some(())?;
    (proc == ANY_SOURCE && callback.is_none()).then_some(())?;
    let (endpoint, filter) = (running()?.endpoint(index)?, abi::filter(flags)?);
    let found = c::probe_by(
        &endpoint.shared,
        move || (!remaining.is_given() && !has_deferred(endpoint, flags)).then_some(filter),
        #[inline(always)]
        move |inside| {
            if has_deferred(endpoint, flags) {
                return Ok(Some(None));
            }
            let found = match inside.probe(filter)? {
                None => None,
                Some(Event::Local { id, id_bytes: None, .. }) => Some(Some((id, ANY_SOURCE))),
                Some(Event::Remote { peer, id, id_bytes: None, .. }) => {
                    Some(Some((id, peer as c_int)))
                }
                Some(event) => {
                    endpoint.defer(inside, event);
                    return Ok(Some(None));
                }
            };
            if remaining.is_given() {
                remaining.set(count(endpoint.remaining(inside)));
            }
            Ok(found)
        },
    );
    match found.ok()? {
        None => results.set(false, Cid::default(), ANY_SOURCE),
        Some(found) => found.map(|(id, source)| results.set(true, Cid::value(id), source))?,
    }
    Some(())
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
    let event = c::probe_by(
        &endpoint.shared,
        || None,
        |inside| {
            endpoint.with_deferred(inside, |deferred, inside| {
                let event = take(deferred, inside, peer, flags);
                if results.remaining.is_given() {
                    results
                        .remaining
                        .set(count(inside.outstanding(peer) + deferred.unretired(peer)));
                }
                event
            })
        },
    )?;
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
            (flags & PROBE_LEDGER != 0).then_some(Filter::REMOTE.peer(peer)),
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

/// Defines the classic call and its twin that takes an endpoint.
macro_rules! probe {
    ($($name:ident($($endpoint:ident)?) on $index:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            $($endpoint: c_int,)?
            proc: c_int,
            flag: Out<c_int>,
            remaining: Out<c_int>,
            id: Out<Cid>,
            source: Out<c_int>,
            callback: Callback,
            flags: c_int,
        ) -> c_int {
            let results = move || Results { flag, remaining, id, source, callback };
            guard_code(#[inline(always)] || match probe_value($index, proc, results(), flags) {
                Some(()) => Ok(OK),
                None => {
                    rarely();
                    probe_deferred($index, proc, results(), flags)
                }
            })
        }
    )*};
}

probe!(photon_probe_completion() on 0; photon_endpoint_probe(endpoint) on endpoint;);
