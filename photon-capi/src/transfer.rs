//! Put, get and atomics with completion.
//!
//! Each call turns the usual arguments into those of the Rust API in line. Byte-string ids, memory
//! whose key is not at hand and wrong arguments are dealt with out of line.

use std::ffi::c_int;

use api::internal::c::{self, Amo, Exclusive, MAX_PAYLOAD, Shape, error};
use api::{
    AtomicOp, Destination, Error, ErrorKind, Notify, RemoteAddress, Result, SharedEndpoint, Source,
};

use crate::abi::{Cid, Descriptor, INT64, NO_LCE, NO_RCE, OK, UINT64, rank, required};
use crate::context::{has_freed_memory, plain, running};
use crate::errors::{attempt, guard};
use crate::heap;
use crate::ids::{Ids, Marked};
use crate::library::{self, Library, library};
use crate::memory::{Held, is_mapped};

/// The longest put whose source need not be registered, because it is copied.
const COPIED: u64 = MAX_PAYLOAD as u64;

const NO_IDS: c_int = NO_LCE | NO_RCE;

/// The values of `photon_atomic_op`.
const MIN: c_int = 1;
const MAX: c_int = 2;
const SUM: c_int = 3;

pub type Place<'a> = Option<&'a Descriptor>;
/// Bytes in one region on each side, and where their parts lie if they have such.
pub type Section = (Held, RemoteAddress, Option<Shape<'static>>);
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
        inside: &mut Exclusive<'_>,
        peer: usize,
        parts: &[Section],
        notify: Notify<'_>,
    ) -> Result<()> {
        let is_put = self == Self::Put || parts.is_empty();
        let parts =
            parts.iter().map(|(held, place, shape)| (held.local().1, *place, shape.as_ref()));
        inside.transfer((peer, is_put), parts, notify)
    }

    /// The caller's bytes, if the index has them under their key, or they are copied and are
    /// `known_to_exist`.
    #[inline(always)]
    fn local<'a>(
        self,
        library: &Library,
        (local, len): (&'a Descriptor, u64),
        known_to_exist: impl FnOnce() -> bool,
    ) -> Option<Local<'a>> {
        let copied = self == Self::Put && len <= COPIED && local.address != 0;
        let holds = || library.index.holds(local.key, local.address, len);
        (if copied { known_to_exist() } else { holds() }).then(|| {
            // SAFETY: C passed them as the local side of a transfer, and keeps registered ones.
            unsafe { c::local(local.address as *mut u8, len as usize, (!copied).then_some(local)) }
        })
    }
}

/// Runs a post with any ids.
#[inline]
pub fn submit(
    call: (c_int, c_int),
    ids: Ids,
    post: impl FnOnce(&SharedEndpoint, Notify<'_>) -> Result<()>,
) -> Result<()> {
    let library = library()?;
    let (shared, ids) = (&library.checked_endpoint(call.0)?.shared, ids.mark(library.longest_id)?);
    post(shared, ids.notify()).or_else(|error| refused(error, call, ids.local.or(ids.remote)))
}

/// Refuses a post with any ids.
#[cold]
pub fn refuse(error: Error, call: (c_int, c_int), ids: Ids) -> Result<()> {
    submit(call, ids, |_, _| Err(error))
}

/// A wrong key or range of the peer's is reported by a probe, since over a network only a probe
/// could: a program sees the same on every backend.
#[cold]
fn refused(error: Error, (endpoint, proc): (c_int, c_int), id: Option<Marked>) -> Result<()> {
    match error.kind() {
        ErrorKind::InvalidKey | ErrorKind::OutOfBounds => {
            heap::check_room()?;
            let event = c::ending(rank(proc), id.map(|id| (id.value, id.bytes)), Err(error));
            library::endpoint(endpoint)
                .map(|endpoint| endpoint.edit(|deferred| deferred.add(event)))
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
    library()?;
    if len == 0 {
        return post(None);
    }
    let (local, place) = (required(local, "lbuf")?, required(remote, "rbuf")?.place());
    with_local(direction, len, Some(local), |local| post(local.map(|local| (local, place))))
}

/// Gives `post` the caller's `len` bytes, if there are any, wherever they are registered.
#[inline]
fn with_local(
    direction: Direction,
    len: u64,
    local: Place<'_>,
    post: impl FnOnce(Option<Local<'_>>) -> Result<()>,
) -> Result<()> {
    let (library, Some(local)) = (library()?, local) else { return post(None) };
    let exists = || {
        !has_freed_memory()
            || has_no_stale_key(library, local, len)
            || library.index.find(local.address, len).is_some()
            || is_mapped((local.address, len))
    };
    let held;
    post(Some(match direction.local(library, (local, len), exists) {
        Some(local) => local,
        None => {
            held = Held::new(library, local, len)?;
            held.local()
        }
    }))
}

/// A source that is copied needs no key. But one that has a stale key may be in memory that `photon_free`
/// has unmapped.
#[inline(always)]
fn has_no_stale_key(library: &Library, local: &Descriptor, len: u64) -> bool {
    local.key[0] == 0 || library.index.holds(local.key, local.address, len)
}

/// Gives the result code, unless the arguments are not the usual ones: ids that are values, and
/// either a put that is copied or a get into memory whose key is at hand.
#[inline(always)]
fn usual_transfer(
    (library, is_plain): (&Library, bool),
    direction: Direction,
    call: (c_int, c_int),
    len: u64,
    (lbuf, rbuf): (Place<'_>, Place<'_>),
    ids: Ids,
) -> Option<c_int> {
    (len > 0 && (direction == Direction::Get || len <= COPIED)).then_some(())?;
    let (endpoint, notify, lbuf) = (library.endpoint(call.0)?, ids.as_values()?, lbuf?);
    let exists = || is_plain || has_no_stale_key(library, lbuf, len);
    let part = (
        direction.local(library, (lbuf, len), exists).filter(|_| lbuf.address != 0)?,
        rbuf?.place(),
    );
    Some(code(direction.post(&endpoint.shared, rank(call.1), Some(part), notify), call, ids))
}

/// The result code of a post whose ids are values.
#[inline(always)]
fn code(posted: Result<()>, call: (c_int, c_int), ids: Ids) -> c_int {
    posted.map_or_else(|error| code_of(error, call, ids.first_value()), |()| OK)
}

#[cold]
#[inline(never)]
fn code_of(error: Error, call: (c_int, c_int), id: Option<u64>) -> c_int {
    guard(|| refused(error, call, id.map(|value| Marked { value, bytes: None })))
}

/// Defines a call that posts. `usual` is compiled for each choice of ids, and both for the [`plain`] job
/// and for any. Each function has the call's own signature, and so is only a jump away from the one before.
macro_rules! post {
    ($name:ident($($parameter:ident: $type:ty),*; $flags:ident) in $job:ident { $usual:expr, $any:expr }) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($parameter: $type,)* $flags: c_int) -> c_int {
            #[inline(always)]
            extern "C" fn choose<const PLAIN: bool>($($parameter: $type,)* $flags: c_int) -> c_int {
                match $flags & NO_IDS {
                    NO_LCE => usual::<PLAIN, NO_LCE>($($parameter,)* $flags),
                    NO_RCE => usual::<PLAIN, NO_RCE>($($parameter,)* $flags),
                    NO_IDS => usual::<PLAIN, NO_IDS>($($parameter,)* $flags),
                    _ => usual::<PLAIN, 0>($($parameter,)* $flags),
                }
            }

            #[inline(always)]
            extern "C" fn usual<const PLAIN: bool, const FLAGS: c_int>($($parameter: $type,)* all: c_int) -> c_int {
                let $flags = FLAGS;
                let code = attempt(#[inline(always)] || {
                    let $job = (if PLAIN { plain()? } else { running()? }, PLAIN);
                    $usual
                });
                code.unwrap_or_else(|| match PLAIN && plain().is_none() {
                    true => in_any_job($($parameter,)* all),
                    false => any($($parameter,)* all),
                })
            }

            #[inline(never)]
            extern "C" fn in_any_job($($parameter: $type,)* $flags: c_int) -> c_int {
                choose::<false>($($parameter,)* $flags)
            }

            #[inline(never)]
            extern "C" fn any($($parameter: $type,)* $flags: c_int) -> c_int {
                guard(|| $any)
            }

            choose::<true>($($parameter,)* $flags)
        }
    };
}

/// Defines a classic call and its twin that takes an endpoint.
macro_rules! transfer {
    ($direction:ident: $($name:ident($($endpoint:ident)?) on $index:expr;)*) => {$(
        post!($name(
            $($endpoint: c_int,)? proc: c_int, len: u64, lbuf: Place<'_>, rbuf: Place<'_>,
            local: Cid, remote: Cid; flags
        ) in job {
            usual_transfer(job, Direction::$direction, ($index, proc), len, (lbuf, rbuf), Ids { local, remote, flags }),
            with_part(Direction::$direction, len, (lbuf, rbuf), |part| {
                submit(($index, proc), Ids { local, remote, flags }, |endpoint, notify| {
                    Direction::$direction.post(endpoint, rank(proc), part, notify)
                })
            })
        });
    )*};
}

transfer!(Put: photon_put_with_completion() on 0; photon_endpoint_put(endpoint) on endpoint;);
transfer!(Get: photon_get_with_completion() on 0; photon_endpoint_get(endpoint) on endpoint;);

/// An atomic whose old value goes to `result`, if that is given. It is made once that is checked.
#[inline(always)]
pub fn atomic(
    call: (c_int, c_int),
    (result, word): (Place<'_>, RemoteAddress),
    (size, op): (usize, impl FnOnce() -> Result<Amo>),
    ids: Ids,
) -> Result<()> {
    let post = |result: Option<Local<'_>>| {
        let (op, result) = (op()?, result.map(|(_, result)| result));
        // SAFETY: a get's local bytes are registered.
        submit(call, ids, |endpoint, notify| unsafe {
            c::atomic_into(endpoint, (rank(call.1), word), op, result, notify)
        })
    };
    with_local(Direction::Get, size as u64, result, post)
}

/// As [`usual_transfer`], for the classic fetch-add.
#[inline(always)]
fn usual_atomic(
    (library, _): (&Library, bool),
    proc: c_int,
    (lbuf, rbuf): (Place<'_>, Place<'_>),
    kind: (c_int, c_int),
    ids: Ids,
) -> Option<c_int> {
    let (endpoint, lbuf) =
        (&library.first, lbuf.filter(|_| matches!(kind, (INT64 | UINT64, SUM)))?);
    let (target, (_, result)) =
        ((rank(proc), rbuf?.place()), Direction::Get.local(library, (lbuf, 8), || false)?);
    // SAFETY: a get's local bytes are registered.
    let posted = unsafe {
        let op = AtomicOp::Add((lbuf.address as *const u64).read_unaligned());
        c::atomic_into(&endpoint.shared, target, op.into(), Some(result), ids.as_values()?)
    };
    Some(code(posted, (0, proc), ids))
}

fn any_atomic(
    proc: c_int,
    (lbuf, rbuf): (Place<'_>, Place<'_>),
    (datatype, op): (c_int, c_int),
    ids: Ids,
) -> Result<()> {
    library()?;
    let (lbuf, rbuf) = (required(lbuf, "lbuf")?, required(rbuf, "rbuf")?);
    // SAFETY: it is called only once the bytes are known to be registered.
    let op = || classic_op(datatype, op, unsafe { (lbuf.address as *const u64).read_unaligned() });
    atomic((0, proc), (Some(lbuf), rbuf.place()), (8, || op().map(Amo::from)), ids)
}

post!(photon_atomic(
    proc: c_int, lbuf: Place<'_>, rbuf: Place<'_>, datatype: c_int, op: c_int,
    local: u64, remote: u64; flags
) in job {
    usual_atomic(job, proc, (lbuf, rbuf), (datatype, op), Ids::values(local, remote, flags)),
    any_atomic(proc, (lbuf, rbuf), (datatype, op), Ids::values(local, remote, flags))
});

fn classic_op(datatype: c_int, op: c_int, operand: u64) -> Result<AtomicOp> {
    match (datatype, op) {
        (INT64 | UINT64, SUM) => Ok(AtomicOp::Add(operand)),
        (INT64, MIN) => Ok(AtomicOp::SignedMin(operand as i64)),
        (INT64, MAX) => Ok(AtomicOp::SignedMax(operand as i64)),
        (UINT64, MIN) => Ok(AtomicOp::Min(operand)),
        (UINT64, MAX) => Ok(AtomicOp::Max(operand)),
        _ => Err(error!(
            InvalidArgument,
            "photon_atomic takes PHOTON_INT64 or PHOTON_UINT64 with PHOTON_ATOMIC_MIN, _MAX or _SUM, \
             not datatype {datatype} with op {op}"
        )),
    }
}
