//! Put, get and atomics with completion.
//!
//! Each first tries to finish on the spot, which needs no hold on the local memory. Whatever that
//! leaves, errors included, takes the general path.

use std::ffi::c_int;

use photon_core::engine::{Engine, Part, Told};
use photon_core::memory::Span;
use photon_core::record::MAX_PAYLOAD;
use photon_core::{AtomicOp, ErrorKind, Event, Notify, RemoteAddress, Result, error};

use crate::abi::{Cid, Descriptor, INT64, UINT64, rank, required};
use crate::errors::{attempt, guard};
use crate::ids::Ids;
use crate::index::{find, holds, is_registered};
use crate::lane::Lane;
use crate::library::{self, library, running};
use crate::memory::{Held, unregistered};

/// The longest put whose source need not be registered, because it is copied.
const COPIED: u64 = MAX_PAYLOAD as u64;

pub type Place<'a> = Option<&'a Descriptor>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Put,
    Get,
}

impl Direction {
    /// Posts `parts`. Those of a get are registered, and a put copies those that are not.
    pub fn post(
        self,
        engine: &mut Engine,
        peer: usize,
        parts: &[Part<'_>],
        notify: Notify<'_>,
    ) -> Result<()> {
        debug_assert!(self == Self::Put || parts.iter().all(|(span, _)| span.is_registered()));
        // SAFETY: no plain slice outlives the post, and registered memory may be written.
        unsafe {
            match self {
                Self::Get if !parts.is_empty() => engine.get(peer, parts, Told::Ids(notify)),
                _ => engine.put(peer, parts, None, Told::Ids(notify)),
            }
        }
    }
}

/// Runs a post on the general path.
///
/// A wrong key or range of the peer's is reported by a probe, since over a network only a probe
/// could: a program sees the same on every backend.
pub fn submit(
    endpoint: c_int,
    proc: c_int,
    ids: Ids,
    post: impl FnOnce(&mut Engine, Notify<'_>) -> Result<()>,
) -> Result<()> {
    let (lane, ids) = (library::lane(endpoint)?, ids.mark(library()?.longest_id)?);
    lane.post(|engine| match post(engine, ids.notify()) {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidKey | ErrorKind::OutOfBounds) => {
            let id = ids.local.or(ids.remote).map(|id| (id.value, id.bytes));
            lane.file(engine, Event::ended(rank(proc), id, Err(error)));
            Ok(())
        }
        Err(error) if error.is_busy() => Err(error!(
            Exhausted,
            "the backlog for rank {proc} is full: probe on both ranks, or raise max_rd"
        )
        .with_peer(rank(proc))),
        result => result,
    })
}

/// The lane and the ids, if a post may try to finish on the spot.
#[inline(always)]
fn quick(endpoint: c_int, ids: Ids) -> Option<(&'static Lane, Notify<'static>)> {
    Some((running()?.lane(endpoint)?, ids.as_values()?))
}

/// The caller's bytes, for the time of a post.
#[inline(always)]
fn lend(local: &Descriptor, len: u64) -> Span<'_> {
    // SAFETY: C passed them as the local side of a transfer, and they have been found to be
    // registered or, for a short put, not at address 0.
    unsafe { Span::of_raw(local.address as *mut u8, len as usize) }
}

#[inline(always)]
fn is_copied(local: &Descriptor, len: u64) -> bool {
    len <= COPIED && local.address != 0
}

/// Finishes a transfer on the spot. With `FIRST` it tries only what needs no lock and, for a put, no
/// more than one cell.
#[inline(always)]
fn try_transfer<const FIRST: bool>(
    direction: Direction,
    (endpoint, proc, len): (c_int, c_int, u64),
    (local, remote): (Place<'_>, Place<'_>),
    ids: Ids,
) -> Option<()> {
    (!FIRST || direction == Direction::Get || (1..=8).contains(&len)).then_some(())?;
    let (lane, notify) = quick(endpoint, ids)?;
    if len == 0 {
        return (!FIRST).then(|| lane.post(|engine| engine.try_notify(rank(proc), notify)))?;
    }
    let (local, place) = (local?, remote?.place());
    let copied = direction == Direction::Put && is_copied(local, len);
    (copied
        || holds(local.key, local.address, len)
        || (!FIRST && find(local.address, len).is_some()))
    .then_some(())?;
    let span = lend(local, len);
    lane.try_post::<FIRST>(
        #[inline(always)]
        |engine| match direction {
            Direction::Put if FIRST => engine.try_put_word(rank(proc), span, &place, notify),
            Direction::Put => engine.try_put(rank(proc), span, &place, notify),
            // SAFETY: registered memory may be written.
            Direction::Get => unsafe { engine.try_get(rank(proc), span, &place, notify) },
        },
    )
}

#[inline(never)]
fn transfer_fully(
    direction: Direction,
    (endpoint, proc, len): (c_int, c_int, u64),
    (local, remote): (Place<'_>, Place<'_>),
    ids: Ids,
) -> Result<()> {
    with_part(direction, len, (local, remote), |parts| {
        submit(endpoint, proc, ids, |e, notify| direction.post(e, rank(proc), parts, notify))
    })
}

/// Gives `post` the one part of a plain transfer, or none if it has no bytes.
#[inline]
pub fn with_part(
    direction: Direction,
    len: u64,
    (local, remote): (Place<'_>, Place<'_>),
    post: impl FnOnce(&[Part<'_>]) -> Result<()>,
) -> Result<()> {
    let library = library()?;
    if len == 0 {
        return post(&[]);
    }
    let (local, place) = (required(local, "lbuf")?, required(remote, "rbuf")?.place());
    if direction == Direction::Put && is_copied(local, len) {
        return post(&[(lend(local, len), place)]);
    }
    post(&[(Held::new(library, local, len)?.span()?, place)])
}

/// Defines a classic call and its twin that takes an endpoint.
///
/// What the first attempt leaves goes to a function of the same signature. That is a jump, so the
/// first attempt need not keep the arguments.
macro_rules! transfer {
    ($direction:ident: $($name:ident($($endpoint:ident)?) on $lane:expr;)*) => {$(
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
            #[inline(never)]
            extern "C" fn further(
                $($endpoint: c_int,)?
                proc: c_int,
                len: u64,
                lbuf: Place<'_>,
                rbuf: Place<'_>,
                local: Cid,
                remote: Cid,
                flags: c_int,
            ) -> c_int {
                let (call, places) = (($lane, proc, len), (lbuf, rbuf));
                let ids = Ids { local, remote, flags };
                guard(#[inline(always)] || {
                    try_transfer::<false>(Direction::$direction, call, places, ids).map_or_else(
                        || transfer_fully(Direction::$direction, call, places, ids),
                        Ok,
                    )
                })
            }

            let (call, ids) = (($lane, proc, len), Ids { local, remote, flags });
            match attempt(#[inline(always)] || {
                try_transfer::<true>(Direction::$direction, call, (lbuf, rbuf), ids)
            }) {
                Some(code) => code,
                None => further($($endpoint,)? proc, len, lbuf, rbuf, local, remote, flags),
            }
        }
    )*};
}

transfer!(Put: photon_put_with_completion() on 0; photon_endpoint_put(endpoint) on endpoint;);
transfer!(Get: photon_get_with_completion() on 0; photon_endpoint_get(endpoint) on endpoint;);

/// An atomic whose old value goes to `result`, if that is given.
#[inline(always)]
pub fn atomic(
    (endpoint, proc): (c_int, c_int),
    result: Place<'_>,
    word: RemoteAddress,
    op: AtomicOp,
    ids: Ids,
) -> Result<()> {
    let done = quick(endpoint, ids).and_then(
        #[inline(always)]
        |(lane, notify)| {
            result
                .is_none_or(|result| is_registered(result.key, result.address, 8))
                .then_some(())?;
            lane.post(
                #[inline(always)]
                |engine| {
                    let old = engine.try_atomic(rank(proc), &word, op, notify)?;
                    if let Some(result) = result {
                        // SAFETY: registered memory may be written. No probe can give the id before this.
                        unsafe { (result.address as *mut u64).write_unaligned(old) };
                    }
                    Some(())
                },
            )
        },
    );
    done.map_or_else(|| atomic_fully((endpoint, proc), result, word, op, ids), Ok)
}

#[inline(never)]
fn atomic_fully(
    (endpoint, proc): (c_int, c_int),
    result: Place<'_>,
    word: RemoteAddress,
    op: AtomicOp,
    ids: Ids,
) -> Result<()> {
    let library = library()?;
    let held = result.map(|result| Held::new(library, result, 8)).transpose()?;
    let result = held.as_ref().map(Held::span).transpose()?;
    // SAFETY: registered memory may be written, and the operation holds it.
    submit(endpoint, proc, ids, |engine, notify| unsafe {
        engine.atomic(rank(proc), word, op, result, Told::Ids(notify))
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
    guard(|| {
        library()?;
        let (lbuf, rbuf) = (required(lbuf, "lbuf")?, required(rbuf, "rbuf")?);
        if !is_registered(lbuf.key, lbuf.address, 8) {
            return Err(unregistered(lbuf.address, 8));
        }
        // SAFETY: the bytes are registered.
        let operand = unsafe { (lbuf.address as *const u64).read_unaligned() };
        let ids = Ids { local: Cid::value(local), remote: Cid::value(remote), flags };
        let op = match (datatype, op) {
            (INT64 | UINT64, 3) => AtomicOp::Add(operand),
            (INT64, 1) => AtomicOp::SignedMin(operand as i64),
            (INT64, 2) => AtomicOp::SignedMax(operand as i64),
            (UINT64, 1) => AtomicOp::Min(operand),
            (UINT64, 2) => AtomicOp::Max(operand),
            _ => return Err(no_such_atomic(datatype, op)),
        };
        atomic((0, proc), Some(lbuf), rbuf.place(), op, ids)
    })
}

#[cold]
fn no_such_atomic(datatype: c_int, op: c_int) -> photon_core::Error {
    error!(
        InvalidArgument,
        "photon_atomic takes PHOTON_INT64 or PHOTON_UINT64 with PHOTON_ATOMIC_MIN, _MAX or _SUM, \
         not datatype {datatype} with op {op}"
    )
}
