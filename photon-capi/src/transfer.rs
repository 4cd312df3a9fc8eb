//! Put, get and atomics with completion.
//!
//! Each call turns the usual arguments into those of the Rust API in line. Byte-string ids, memory
//! whose key is not at hand and wrong arguments are dealt with out of line.

use std::ffi::c_int;

use api::internal::c::{self, MAX_PAYLOAD, error, rarely};
use api::{
    AtomicOp, Destination, Error, ErrorKind, Notify, RemoteAddress, Result, SharedEndpoint, Source,
};

use crate::abi::{Cid, Descriptor, INT64, OK, UINT64, rank, required};
use crate::errors::{guard, guard_code};
use crate::ids::Ids;
use crate::index::holds;
use crate::library::{self, library, running};
use crate::memory::Held;

/// The longest put whose source need not be registered, because it is copied.
const COPIED: u64 = MAX_PAYLOAD as u64;

/// The values of `photon_atomic_op`.
const MIN: c_int = 1;
const MAX: c_int = 2;
const SUM: c_int = 3;

pub type Place<'a> = Option<&'a Descriptor>;
/// The caller's bytes, as either side of a transfer.
pub type Local<'a> = (Source<'a>, Destination<'a>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Put,
    Get,
}

impl Direction {
    /// Posts a plain transfer, or only its ids if it has no bytes.
    #[inline(always)]
    pub fn post(
        self,
        endpoint: &SharedEndpoint,
        peer: usize,
        part: Option<(Local<'_>, RemoteAddress)>,
        notify: Notify<'_>,
    ) -> Result<()> {
        match (self, part) {
            (_, None) => endpoint.notify(peer, notify),
            (Self::Put, Some(((from, _), to))) => {
                endpoint.put_with_completion(peer, from, to, notify)
            }
            (Self::Get, Some(((_, to), from))) => {
                endpoint.get_with_completion(peer, to, from, notify)
            }
        }
    }

    /// Posts parts that may lie in any regions.
    pub fn post_parts(
        self,
        endpoint: &SharedEndpoint,
        peer: usize,
        parts: &[(Held, RemoteAddress)],
        notify: Notify<'_>,
    ) -> Result<()> {
        let parts = parts.iter().map(|(held, place)| (held.local().1, *place));
        c::transfer_parts(endpoint, (peer, self == Self::Put), parts, notify)
    }

    /// The caller's bytes, if they are copied or the index has them under their key.
    #[inline(always)]
    fn local(self, local: &Descriptor, len: u64) -> Option<Local<'_>> {
        let copied = self == Self::Put && len <= COPIED && local.address != 0;
        (copied || holds(local.key, local.address, len)).then(|| {
            // SAFETY: C passed them as the local side of a transfer, and keeps registered ones.
            unsafe { c::local(local.address as *mut u8, len as usize, (!copied).then_some(local)) }
        })
    }
}

/// Runs a post with any ids.
pub fn submit(
    (endpoint, proc): (c_int, c_int),
    ids: Ids,
    post: impl FnOnce(&SharedEndpoint, Notify<'_>) -> Result<()>,
) -> Result<()> {
    let (shared, marked) = (&library::endpoint(endpoint)?.shared, ids.mark(library()?.longest_id)?);
    post(shared, marked.notify()).or_else(|error| refused(error, (endpoint, proc), ids))
}

/// A wrong key or range of the peer's is reported by a probe, since over a network only a probe
/// could: a program sees the same on every backend.
#[cold]
fn refused(error: Error, (endpoint, proc): (c_int, c_int), ids: Ids) -> Result<()> {
    match error.kind() {
        ErrorKind::InvalidKey | ErrorKind::OutOfBounds => {
            let ids = ids.mark(library()?.longest_id)?;
            let id = ids.local.or(ids.remote).map(|id| (id.value, id.bytes));
            library::endpoint(endpoint)?
                .edit(|deferred| deferred.add(c::ending(rank(proc), id, Err(error))));
            Ok(())
        }
        ErrorKind::Busy => Err(error!(
            Exhausted,
            "the backlog for rank {proc} is full: probe on both ranks, or raise max_rd"
        )
        .with_peer(rank(proc))),
        _ => Err(error),
    }
}

/// Gives `post` the one part of a plain transfer, or none if it has no bytes.
pub fn with_part(
    direction: Direction,
    len: u64,
    (local, remote): (Place<'_>, Place<'_>),
    post: impl FnOnce(Option<(Local<'_>, RemoteAddress)>) -> Result<()>,
) -> Result<()> {
    let library = library()?;
    if len == 0 {
        return post(None);
    }
    let (local, place) = (required(local, "lbuf")?, required(remote, "rbuf")?.place());
    match direction.local(local, len) {
        Some(local) => post(Some((local, place))),
        None => post(Some((Held::new(library, local, len)?.local(), place))),
    }
}

#[inline(always)]
fn transfer(
    direction: Direction,
    call: (c_int, c_int),
    len: u64,
    (lbuf, rbuf): (Place<'_>, Place<'_>),
    ids: Ids,
) -> Result<c_int> {
    if let Some(endpoint) = running().and_then(|library| library.endpoint(call.0))
        && let (Some(lbuf), Some(rbuf), 1..) = (lbuf, rbuf, len)
        && let (Some(local), Some(notify)) = (direction.local(lbuf, len), ids.as_values())
    {
        let posted =
            direction.post(&endpoint.shared, rank(call.1), Some((local, rbuf.place())), notify);
        return posted.or_else(|error| refused(error, call, ids.copied())).map(|()| OK);
    }
    rarely();
    Ok(any_transfer(direction, call, len, (lbuf, rbuf), ids.copied()))
}

#[inline(never)]
fn any_transfer(
    direction: Direction,
    call: (c_int, c_int),
    len: u64,
    places: (Place<'_>, Place<'_>),
    ids: Ids,
) -> c_int {
    guard(|| {
        with_part(direction, len, places, |part| {
            submit(call, ids, |endpoint, notify| {
                direction.post(endpoint, rank(call.1), part, notify)
            })
        })
    })
}

/// Defines a classic call and its twin that takes an endpoint.
macro_rules! transfer {
    ($direction:ident: $($name:ident($($endpoint:ident)?) on $index:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            $($endpoint: c_int,)?
            proc: c_int,
            len: u64,
            lbuf: Place<'_>,
            rbuf: Place<'_>,
            local: Cid,
            remote: Cid,
            flags: c_int,
        ) -> c_int {
            guard_code(#[inline(always)] || {
                let ids = Ids { local, remote, flags };
                transfer(Direction::$direction, ($index, proc), len, (lbuf, rbuf), ids)
            })
        }
    )*};
}

transfer!(Put: photon_put_with_completion() on 0; photon_endpoint_put(endpoint) on endpoint;);
transfer!(Get: photon_get_with_completion() on 0; photon_endpoint_get(endpoint) on endpoint;);

/// An atomic whose old value goes to `result`, if that is given. It is made once that is checked.
#[inline(always)]
pub fn atomic(
    call: (c_int, c_int),
    (result, word): (Place<'_>, RemoteAddress),
    op: impl FnOnce() -> Result<AtomicOp>,
    ids: Ids,
) -> Result<()> {
    let local = result.map(|result| Direction::Get.local(result, 8));
    if let Some(endpoint) = running().and_then(|library| library.endpoint(call.0))
        && let (None | Some(Some(_)), Some(notify)) = (&local, ids.as_values())
    {
        let (target, result) = ((rank(call.1), word), local.flatten().map(|(_, result)| result));
        // SAFETY: a get's local bytes are registered.
        let posted = unsafe { c::atomic_into(&endpoint.shared, target, op()?, result, notify) };
        return posted.or_else(|error| refused(error, call, ids.copied()));
    }
    rarely();
    let library = library()?;
    let held = result.map(|result| Held::new(library, result, 8)).transpose()?;
    any_atomic(call, (held, word.offset(0)), op()?, ids.copied())
}

#[inline(never)]
fn any_atomic(
    call: (c_int, c_int),
    (held, word): (Option<Held>, RemoteAddress),
    op: AtomicOp,
    ids: Ids,
) -> Result<()> {
    let result = held.as_ref().map(|held| held.local().1);
    // SAFETY: what is held is registered.
    submit(call, ids, |endpoint, notify| unsafe {
        c::atomic_into(endpoint, (rank(call.1), word), op, result, notify)
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_atomic(
    proc: c_int,
    lbuf: Place<'_>,
    rbuf: Place<'_>,
    datatype: c_int,
    op: c_int,
    local: u64,
    remote: u64,
    flags: c_int,
) -> c_int {
    guard(
        #[inline(always)]
        || {
            library()?;
            let (lbuf, rbuf) = (required(lbuf, "lbuf")?, required(rbuf, "rbuf")?);
            let ids = Ids { local: Cid::value(local), remote: Cid::value(remote), flags };
            // SAFETY: it is called only once the bytes are known to be registered.
            let operand = || unsafe { (lbuf.address as *const u64).read_unaligned() };
            atomic(
                (0, proc),
                (Some(lbuf), rbuf.place()),
                #[inline(always)]
                || classic_op(datatype, op, operand()),
                ids,
            )
        },
    )
}

#[inline(always)]
fn classic_op(datatype: c_int, op: c_int, operand: u64) -> Result<AtomicOp> {
    if let (INT64 | UINT64, SUM) = (datatype, op) {
        return Ok(AtomicOp::Add(operand));
    }
    rarely();
    match (datatype, op) {
        (INT64, MIN) => Ok(AtomicOp::SignedMin(operand as i64)),
        (INT64, MAX) => Ok(AtomicOp::SignedMax(operand as i64)),
        (UINT64, MIN) => Ok(AtomicOp::Min(operand)),
        (UINT64, MAX) => Ok(AtomicOp::Max(operand)),
        _ => Err(no_such_atomic(datatype, op)),
    }
}

#[cold]
fn no_such_atomic(datatype: c_int, op: c_int) -> Error {
    error!(
        InvalidArgument,
        "photon_atomic takes PHOTON_INT64 or PHOTON_UINT64 with PHOTON_ATOMIC_MIN, _MAX or _SUM, \
         not datatype {datatype} with op {op}"
    )
}
