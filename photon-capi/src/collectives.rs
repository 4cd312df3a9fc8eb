//! Collectives: the classic calls, which prepare one and then join it, and those of `photon_ext.h`.

use std::collections::BTreeMap;
use std::ffi::c_int;

use api::internal::c::{self, Collective, NumberType, error};
use api::{Event, Group, Reduction, Result};

use crate::abi::{Array, Cid, Out, rank, required};
use crate::endpoint::CEndpoint;
use crate::errors::guard;
use crate::ids::Marked;
use crate::library::{self, Library, library};

/// The values of `photon_collective_kind`.
const BARRIER: c_int = 1;
const BROADCAST: c_int = 2;
const REDUCE: c_int = 3;
const ALLREDUCE: c_int = 4;
const SCAN: c_int = 5;
const GATHER: c_int = 6;
const ALLGATHER: c_int = 7;

/// `struct photon_collective_t`.
#[repr(C)]
struct Call<'a> {
    kind: c_int,
    group: Option<&'a Group>,
    root: c_int,
    input: Array<u8>,
    output: Out<u8>,
    count: u64,
    datatype: c_int,
    op: c_int,
}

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
    posted: BTreeMap<u64, (Out<u8>, Ending)>,
}

impl Collectives {
    pub fn unjoined(&self) -> usize {
        self.prepared.len()
    }

    /// If `event` ends a posted collective, stores its result and gives the caller's event for it.
    pub fn deliver(&mut self, mut event: Event) -> Event {
        let Event::Collective { id, result, .. } = &mut event else { return event };
        let Some((output, ending)) = self.posted.remove(id) else { return event };
        let stored = result.as_ref().map_err(Clone::clone).and_then(|values| {
            output.set_all(values.as_bytes(), "out").map(|()| values.as_bytes().len())
        });
        match ending {
            Ending::Event(callers) => *id = callers,
            Ending::Local(own, id) => return local_id(own, id, stored),
        }
        event
    }
}

fn local_id(own: usize, id: Marked, result: Result<usize>) -> Event {
    let peer = result.as_ref().err().and_then(|error| error.peer()).unwrap_or(own);
    c::ending(peer, Some((id.value, id.bytes)), result)
}

fn number_type(datatype: c_int) -> Result<NumberType> {
    use NumberType::*;
    [I8, U8, I16, U16, I32, U32, I64, U64, F32, F64].get(datatype as usize).copied().ok_or_else(|| {
        error!(
            InvalidArgument,
            "a collective takes the integer types, PHOTON_FLOAT and PHOTON_DOUBLE, not datatype \
             {datatype}"
        )
    })
}

fn reduction(op: c_int) -> Result<Reduction> {
    use Reduction::*;
    let found = [Sum, Min, Max, Product, And, Or, Xor].get((op as usize).wrapping_sub(1)).copied();
    found.ok_or_else(|| error!(InvalidArgument, "op is {op}, which is not a PHOTON_COLL_OP_"))
}

impl Call<'_> {
    fn collective(&self) -> Result<Collective> {
        let (root, number, op) =
            (rank(self.root), || number_type(self.datatype), || reduction(self.op));
        Ok(match self.kind {
            BARRIER => Collective::Barrier,
            BROADCAST => Collective::Broadcast(root),
            REDUCE => Collective::Reduce(root, number()?, op()?),
            ALLREDUCE => Collective::Allreduce(number()?, op()?),
            SCAN => Collective::Scan(number()?, op()?),
            GATHER => Collective::Gather(root),
            ALLGATHER => Collective::Allgather,
            kind => {
                return Err(error!(InvalidArgument, "kind is {kind}, not a PHOTON_COLLECTIVE_"));
            }
        })
    }

    /// Checks the buffers, and gives `start` the group, the collective and this member's bytes.
    fn start<T>(&self, start: impl FnOnce(&Group, Collective, &[u8]) -> Result<T>) -> Result<T> {
        let (all, collective) = (Group::ALL, self.collective()?);
        let group = self.group.unwrap_or(&all);
        if self.kind == BARRIER {
            return start(group, collective, &[]);
        }
        let len = self.count.saturating_mul(number_type(self.datatype)?.size() as u64);
        let is_root = rank(self.root) == library()?.photon.rank();
        if len > 0 && (is_root || !matches!(self.kind, REDUCE | GATHER)) {
            self.output.require("out")?;
        }
        let has_input = self.input.is_given() && (is_root || self.kind != BROADCAST);
        let input = if has_input { self.input } else { self.output.as_array() };
        start(group, collective, input.get(len, "in")?)
    }

    /// Returns the number of bytes stored. The outer error is a refusal, which starts nothing.
    fn run(&self, endpoint: &CEndpoint) -> Result<Result<usize>> {
        let result = self.start(|group, collective, own| {
            Ok(c::collective(&endpoint.shared, (group, collective, own), None))
        })?;
        Ok(result.and_then(|data| {
            self.output.set_all(data.as_ref(), "out").map(|()| data.as_ref().len())
        }))
    }

    fn post(&self, endpoint: &CEndpoint, ending: Ending) -> Result<()> {
        self.start(|group, collective, own| {
            // It is noted first, since another thread may take its event at once.
            let handle = endpoint.edit(|deferred| {
                let handle = deferred.requests.take_handle();
                deferred.collectives.posted.insert(handle, (self.output, ending));
                handle
            });
            let posted = c::collective(&endpoint.shared, (group, collective, own), Some(handle));
            posted.map(drop).inspect_err(|_| {
                _ = endpoint.edit(|deferred| deferred.collectives.posted.remove(&handle))
            })
        })
    }
}

fn group_of(library: &Library, ranks: Array<c_int>, count: c_int, total: c_int) -> Result<Group> {
    let size = library.photon.size();
    if rank(total) != size {
        return Err(error!(InvalidArgument, "total is {total}, but the job has {size} ranks"));
    } else if !(1..=size).contains(&rank(count)) {
        return Err(error!(InvalidArgument, "a group has from 1 to {size} ranks, not {count}"));
    }
    let ranks = ranks.get(count as u64, "active")?;
    if let Some(stranger) = ranks.iter().find(|&&member| rank(member) >= size) {
        return Err(error!(
            InvalidArgument,
            "there is no rank {stranger} in a job of {size} ranks"
        ));
    }
    Group::new(ranks.iter().copied().map(rank))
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
            let (group, count) = (Some(group), count as u64);
            let call = Call { kind, group, root: 0, input, output, count, datatype, op };
            if !blocks {
                return call.post(endpoint, Ending::Local(own, id)).map(Ok);
            }
            Ok(call.run(endpoint)?.map(|len| {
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
extern "C" fn photon_collective_comm_create(
    ranks: Array<c_int>,
    count: c_int,
    total: c_int,
    group: Out<*mut Group>,
) -> c_int {
    guard(|| {
        group.set(std::ptr::null_mut());
        let made = group_of(library()?, ranks, count, total)?;
        group.require("c").map(|()| group.set(Box::into_raw(Box::new(made))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_collective_comm_free(group: Option<Box<Group>>) -> c_int {
    guard(|| {
        drop(group);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_collective_run(endpoint: c_int, call: Option<&Call<'_>>) -> c_int {
    guard(|| {
        let endpoint = library::endpoint(endpoint)?;
        required(call, "call")?.run(endpoint)?.map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_collective_post(endpoint: c_int, call: Option<&Call<'_>>, id: u64) -> c_int {
    guard(|| {
        let endpoint = library::endpoint(endpoint)?;
        required(call, "call")?.post(endpoint, Ending::Event(id))
    })
}
