//! Collectives: the classic calls, which prepare one and then join it, and those of `photon_ext.h`.

use std::collections::BTreeMap;
use std::ffi::c_int;

use api::internal::c::{self, Kind, Plan, error};
use api::{Event, Group, Result};

use crate::abi::{Array, Cid, Out, UINT8, required};
use crate::collective_call::{Call, Extras};
use crate::endpoint::CEndpoint;
use crate::errors::guard;
use crate::groups::{Handle, group_of};
use crate::heap;
use crate::ids::Marked;
use crate::library::{Library, library};

/// The values of `photon_collective_kind` that calls without a `kind` have.
const BARRIER: c_int = 1;
const ALLREDUCE: c_int = 4;
const SCAN: c_int = 5;
const ALLGATHER: c_int = 7;

/// The longest result of a posted collective that is stored only when its event is taken.
const STORED_LATE: usize = 4 << 20;

/// A classic collective that has not been joined.
#[derive(Clone)]
struct Prepared {
    kind: c_int,
    blocks: bool,
    group: Group,
    id: Marked,
}

/// How the caller learns that a collective has ended.
enum Ending {
    /// By a collective event with this id.
    Event(u64),
    /// By a local id of this rank.
    Local(usize, Marked),
}

/// One endpoint's collectives, by handle. The engine knows a posted one by its handle, too.
#[derive(Default)]
pub struct Collectives {
    prepared: BTreeMap<u64, Prepared>,
    /// Each with its output, and the length of that.
    posted: BTreeMap<u64, (Out<u8>, usize, Ending)>,
}

impl Collectives {
    pub fn unjoined(&self) -> usize {
        self.prepared.len()
    }

    /// If `event` ends a posted collective, stores its result and gives the caller's event for it. Its
    /// payload is then only the number of bytes that were stored.
    pub fn deliver(&mut self, mut event: Event) -> Event {
        let Event::Collective { id, result, .. } = &mut event else { return event };
        let Some((output, len, ending)) = self.posted.remove(id) else { return event };
        let stored = result
            .as_ref()
            .map_err(Clone::clone)
            .and_then(|values| output.set_all(values, "out"))
            .map(|()| len);
        match ending {
            Ending::Event(callers) => {
                (*id, *result) = (callers, stored.map(|len| c::payload(&len.to_ne_bytes()[..])))
            }
            Ending::Local(own, id) => return local_id(own, id, stored),
        }
        event
    }
}

fn local_id(own: usize, id: Marked, result: Result<usize>) -> Event {
    let peer = result.as_ref().err().and_then(|error| error.peer()).unwrap_or(own);
    c::ending(peer, Some((id.value, id.bytes)), result)
}

/// The outer error is a refusal, which starts nothing.
#[inline(always)]
fn run(
    (call, group): (&Call, &Group),
    extras: &Extras<'_>,
    endpoint: &CEndpoint,
) -> Result<Result<()>> {
    // SAFETY: the header asks for arrays of the lengths that the call needs.
    call.with(group, extras, |call| unsafe { c::collective(&endpoint.shared, group, call, None) })
}

fn post(
    (call, group): (&Call, &Group),
    extras: &Extras<'_>,
    endpoint: &CEndpoint,
    ending: Ending,
) -> Result<()> {
    let output = call.output;
    call.with(group, extras, |call| {
        let len =
            Plan::new(call, group, endpoint.shared.rank(), endpoint.shared.size())?.extents[1];
        if len > 0 && call.arrays[1].start.is_null() {
            output.require("out")?;
        } else if len <= STORED_LATE && call.kind as u8 <= Kind::Allgather as u8 {
            call.arrays[1].start = std::ptr::null_mut();
        }
        // It is noted first, since another thread may take its event at once.
        let handle = endpoint.edit(|deferred| {
            let handle = deferred.requests.take_handle();
            deferred.collectives.posted.insert(handle, (output, len, ending));
            handle
        });
        // SAFETY: as above, and the caller keeps the output until the end.
        let posted = unsafe { c::collective(&endpoint.shared, group, call, Some(handle)) };
        posted.map(drop).inspect_err(|_| {
            _ = endpoint.edit(|deferred| deferred.collectives.posted.remove(&handle))
        })
    })
}

fn prepare(
    group: impl FnOnce(&Library) -> Result<Group>,
    ctype: c_int,
    id: Cid,
    request: Out<u64>,
) -> Result<()> {
    request.set(0);
    let library = library()?;
    request.require("request")?;
    heap::check_room()?;
    // Each blocking kind of `photon_coll` is followed by its twin that does not block.
    let index = (ctype as usize).wrapping_sub(1);
    let kind = *[BARRIER, ALLREDUCE, SCAN]
        .get(index / 2)
        .ok_or_else(|| error!(InvalidArgument, "ctype is {ctype}, which is not a PHOTON_COLL_"))?;
    let (group, id) = (group(library)?, Marked::new(id, library.longest_id)?);
    let prepared = Prepared { kind, blocks: index.is_multiple_of(2), group, id };
    library.first.edit(|deferred| {
        let handle = deferred.requests.take_handle();
        deferred.collectives.prepared.insert(handle, prepared);
        request.set(handle);
    });
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn photon_collective_init(
    ctype: c_int,
    id: Cid,
    request: Out<u64>,
    _flags: c_int,
) -> c_int {
    guard(|| prepare(|_| Ok(Group::ALL), ctype, id, request))
}

#[unsafe(no_mangle)]
extern "C" fn photon_collective_init_new_comm(
    ranks: Array<c_int>,
    count: c_int,
    total: c_int,
    ctype: c_int,
    id: Cid,
    request: Out<u64>,
    _flags: c_int,
) -> c_int {
    guard(|| prepare(|library| group_of(library, ranks, count, total), ctype, id, request))
}

#[unsafe(no_mangle)]
extern "C" fn photon_collective_join(
    request: u64,
    input: Array<u8>,
    output: Out<u8>,
    count: c_int,
    datatype: c_int,
    op: Array<c_int>,
) -> c_int {
    guard(|| {
        let library = library()?;
        let (endpoint, own) = (&library.first, library.photon.rank());
        let prepared = endpoint.edit(|deferred| deferred.collectives.prepared.remove(&request));
        let prepared = prepared.ok_or_else(|| {
            error!(InvalidArgument, "request {request} is no collective that waits to be joined")
        })?;
        let Prepared { kind, blocks, ref group, id } = prepared.clone();
        let join = || {
            let op = if kind == BARRIER { 0 } else { op.get(1, "op")?[0] };
            let count = count as u64;
            let call =
                Call { kind, group: Handle::ALL, root: 0, input, output, count, datatype, op };
            if !blocks {
                return post((&call, group), &Extras::NONE, endpoint, Ending::Local(own, id))
                    .map(Ok);
            }
            let len = call.with(group, &Extras::NONE, |call| Ok(call.len))?;
            Ok(run((&call, group), &Extras::NONE, endpoint)?.map(|()| {
                endpoint.edit(|deferred| deferred.add(local_id(own, id, Ok(len))));
            }))
        };
        // After a refusal the request can be joined again.
        join().inspect_err(|_| {
            endpoint.edit(|deferred| deferred.collectives.prepared.insert(request, prepared));
        })?
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_collective_run(endpoint: c_int, call: Option<&Call>) -> c_int {
    photon_collective_run_with(endpoint, call, None)
}

#[unsafe(no_mangle)]
extern "C" fn photon_collective_post(endpoint: c_int, call: Option<&Call>, id: u64) -> c_int {
    photon_collective_post_with(endpoint, call, None, id)
}

#[unsafe(no_mangle)]
extern "C" fn photon_collective_run_with(
    endpoint: c_int,
    call: Option<&Call>,
    extras: Option<&Extras<'_>>,
) -> c_int {
    guard(|| {
        let (library, call) = (library()?, required(call, "call")?);
        let (endpoint, group) =
            (library.checked_endpoint(endpoint)?, library.groups.get(call.group)?);
        run((call, &group), extras.unwrap_or(&Extras::NONE), endpoint)?
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_collective_post_with(
    endpoint: c_int,
    call: Option<&Call>,
    extras: Option<&Extras<'_>>,
    id: u64,
) -> c_int {
    guard(|| {
        let (library, call) = (library()?, required(call, "call")?);
        let (endpoint, group) =
            (library.checked_endpoint(endpoint)?, library.groups.get(call.group)?);
        post((call, &group), extras.unwrap_or(&Extras::NONE), endpoint, Ending::Event(id))
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_group_exchange(
    endpoint: c_int,
    group: Handle,
    input: Array<u8>,
    output: Out<u8>,
    count: u64,
) -> c_int {
    if count > 0 && !input.is_given() {
        return guard(|| library().and(required(None, "mine")));
    }
    let call =
        Call { kind: ALLGATHER, group, root: 0, input, output, count, datatype: UINT8, op: 0 };
    photon_collective_run(endpoint, Some(&call))
}
