//! `photon_probe_completion`.

use std::cell::RefCell;
use std::ffi::c_int;

use api::internal;
use photon_core::engine::{Engine, Glance};
use photon_core::{Event, Filter, Result, error};

use crate::abi::{self, ANY_SOURCE, Cid, OK, Out, PROBE_EVQ, PROBE_LEDGER};
use crate::desk::{Desk, FULL};
use crate::errors::{attempt, guard_code, report_operation};
use crate::ids::{Id, IdBytes};
use crate::lane::Lane;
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

    /// Gives the value and the source that a plain probe found, if it found any.
    #[inline(always)]
    fn set_value(self, found: Option<(u64, c_int)>, lane: &Lane, engine: &Engine) {
        let (id, source) = found.unwrap_or((0, ANY_SOURCE));
        self.set(found.is_some(), Cid::value(id), source);
        if self.remaining.is_given() {
            self.set_remaining(lane.remaining(engine));
        }
    }

    #[inline(always)]
    fn set_remaining(self, count: usize) {
        self.remaining.set(count.try_into().unwrap_or(c_int::MAX));
    }
}

/// The lane and the filter of a probe that has no reason to go to the desk.
#[inline(always)]
fn plain(
    endpoint: c_int,
    proc: c_int,
    results: Results,
    flags: c_int,
) -> Option<(&'static Lane, Filter)> {
    let given = results.flag.is_given() && results.id.is_given() && results.source.is_given();
    (given && proc == ANY_SOURCE && results.callback.is_none()).then_some(())?;
    Some((running()?.lane(endpoint)?, abi::filter(flags)?))
}

#[inline(always)]
fn desk_comes_first(lane: &Lane, flags: c_int) -> bool {
    lane.has(flags & (PROBE_EVQ | PROBE_LEDGER) | FULL)
}

/// The fastest of the three tiers: no lock and no call.
#[inline(always)]
fn glance(endpoint: c_int, proc: c_int, results: Results, flags: c_int) -> Option<()> {
    let (lane, filter) = plain(endpoint, proc, results, flags)?;
    internal::try_probe(
        &lane.endpoint,
        #[inline(always)]
        |engine| {
            (!desk_comes_first(lane, flags)).then_some(())?;
            let found = match engine.glance(filter) {
                Glance::Nothing => None,
                Glance::Local(local) => Some((local.id, ANY_SOURCE)),
                Glance::Remote(remote) => Some((remote.id, remote.peer as c_int)),
                Glance::Unsure => return None,
            };
            results.set_value(found, lane, engine);
            Some(())
        },
    )
}

/// A probe that finds a value or nothing. Whatever else it meets is left on the desk.
#[inline(always)]
fn try_probe(endpoint: c_int, proc: c_int, results: Results, flags: c_int) -> Option<()> {
    let (lane, filter) = plain(endpoint, proc, results, flags)?;
    if !results.remaining.is_given()
        && !desk_comes_first(lane, flags)
        && internal::is_still(&lane.endpoint, filter)
    {
        results.set(false, Cid::default(), ANY_SOURCE);
        return Some(());
    }
    let answered = internal::probe(&lane.endpoint, |engine| {
        if desk_comes_first(lane, flags) {
            return Ok(Some(false));
        }
        let found = match engine.probe_fully(filter)? {
            None => {
                internal::raise_lookout(&lane.endpoint, engine);
                None
            }
            Some(Event::Local { id, id_bytes: None, .. }) => Some((id, ANY_SOURCE)),
            Some(Event::Remote { peer, id, id_bytes: None, .. }) => Some((id, peer as c_int)),
            Some(event) => {
                lane.file(engine, event);
                return Ok(Some(false));
            }
        };
        results.set_value(found, lane, engine);
        Ok(found.map(|_| true))
    });
    answered.ok()?.unwrap_or(true).then_some(())
}

#[inline(never)]
fn probe_fully(endpoint: c_int, proc: c_int, results: Results, flags: c_int) -> Result<c_int> {
    results.set(false, Cid::default(), proc);
    results.set_remaining(0);
    let (lane, peer) = (library::lane(endpoint)?, abi::rank_or_any(proc));
    results.flag.require("flag")?;
    results.id.require("comp")?;
    results.source.require("src")?;
    let event = internal::probe(&lane.endpoint, |engine| {
        lane.at_desk(engine, |desk, engine| {
            let event = take(desk, engine, peer, flags);
            if results.remaining.is_given() {
                results.set_remaining(engine.outstanding(peer) + desk.unretired(peer));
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
    desk: &mut Desk,
    engine: &mut Engine,
    peer: Option<usize>,
    flags: c_int,
) -> Result<Option<Event>> {
    let filter = abi::checked_filter(flags)?;
    peer.map(|peer| engine.peer_state(peer)).transpose()?;
    // A rank selects among remote ids only.
    let filters = match peer {
        None => [Some(filter), None],
        Some(peer) => [
            (flags & PROBE_EVQ != 0).then_some(Filter::LOCAL),
            (flags & PROBE_LEDGER != 0).then_some(Filter::REMOTE.peer(peer)),
        ],
    };
    for _ in 0..PATIENCE {
        if let Some(event) = desk.take_id(flags, peer) {
            return Ok(Some(event));
        } else if desk.waiting() & FULL != 0 {
            return Err(error!(
                Busy,
                "too many messages and posted events wait: take them with photon_wait_event"
            ));
        }
        let mut events = filters.iter().flatten().map(|&filter| engine.probe(filter));
        let Some(event) = events.find_map(Result::transpose) else { break };
        desk.file(event?);
    }
    Ok(desk.take_id(flags, peer))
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

/// Defines the classic call and its twin that takes an endpoint. Each tier is a function of the
/// same signature, so the next is only a jump away. A probe for local ids has a first tier of its
/// own, which is half as long.
macro_rules! probe {
    ($name:ident($($parameter:ident: $type:ty),*) on $lane:expr, $proc:expr, $results:expr, $flags:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($parameter: $type),*) -> c_int {
            #[inline(never)]
            extern "C" fn first<const LOCAL: bool>($($parameter: $type),*) -> c_int {
                let flags = if LOCAL { PROBE_EVQ } else { $flags };
                match attempt(#[inline(always)] || glance($lane, $proc, $results, flags)) {
                    Some(code) => code,
                    None => further($($parameter),*),
                }
            }

            #[inline(never)]
            extern "C" fn further($($parameter: $type),*) -> c_int {
                guard_code(|| match try_probe($lane, $proc, $results, $flags) {
                    Some(()) => Ok(OK),
                    None => probe_fully($lane, $proc, $results, $flags),
                })
            }

            match $flags {
                PROBE_EVQ => first::<true>($($parameter),*),
                _ => first::<false>($($parameter),*),
            }
        }
    };
    ($name:ident($($endpoint:ident)?) on $lane:expr) => {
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
            ) on $lane, proc, Results { flag, remaining, id, source, callback }, flags
        );
    };
}

probe!(photon_probe_completion() on 0);
probe!(photon_endpoint_probe(endpoint) on endpoint);
