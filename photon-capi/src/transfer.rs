//! Put, get and atomics with completion.
//!
//! Each first tries to finish on the spot, which needs no hold on the local memory. Whatever that
//! leaves, errors included, takes the general path.

use std::ffi::c_int;

use photon_core::engine::{Engine, Part, Told};
use photon_core::memory::Span;
use photon_core::record::MAX_PAYLOAD;
use photon_core::{AtomicOp, ErrorKind, Notify, RemoteAddress, Result, error, make};

use crate::abi::{Cid, Descriptor, INT64, UINT64, rank, required};
use crate::errors::{attempt, guard};
use crate::ids::Ids;
use crate::index::{find, holds, is_registered};
use crate::lane::Lane;
use crate::library::{self, library, running};
use crate::memory::{Held, unregistered};

/// The longest put whose source need not be registered, because it is copied.
const COPIED: u64 = MAX_PAYLOAD as u64;

/// The values of `photon_atomic_op`.
const MIN: c_int = 1;
const MAX: c_int = 2;
const SUM: c_int = 3;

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
            lane.file(engine, make::ending(rank(proc), id, Err(error)));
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

/// Finishes a transfer on the spot, or makes a get a lone request. With `WORD` it only finishes the
/// commonest kind: 8 bytes, from a thread that needs no lock, as a put with a remote id or a get
/// with only a local one.
#[inline(always)]
fn try_transfer<const WORD: bool>(
    direction: Direction,
    (endpoint, proc, len): (c_int, c_int, u64),
    (local, remote): (Place<'_>, Place<'_>),
    mut ids: Ids,
) -> Option<()> {
    if WORD {
        (len == 8).then_some(())?;
        if direction == Direction::Get {
            ids = ids.only_local()?;
        }
    }
    let (lane, notify) = quick(endpoint, ids)?;
    if len == 0 {
        return lane.post(|engine| engine.try_notify(rank(proc), notify));
    }
    let (local, place) = (local?, remote?.place());
    let copied = direction == Direction::Put && is_copied(local, len);
    let found = || !WORD && find(local.address, len).is_some();
    (copied || holds(local.key, local.address, len) || found()).then_some(())?;
    let span = lend(local, if WORD { 8 } else { len });
    lane.try_post::<WORD>(
        #[inline(always)]
        |engine| match direction {
            Direction::Put if WORD => engine.try_put_word(rank(proc), span, &place, notify),
            Direction::Put => engine.try_put(rank(proc), span, &place, notify),
            // SAFETY: registered memory may be written, and C keeps it until the get has ended.
            Direction::Get if WORD => unsafe { engine.try_get(rank(proc), span, &place, notify) },
            // SAFETY: as above.
            Direction::Get => unsafe {
                engine.try_any_get(rank(proc), span, &place, notify).or_else(|| {
                    engine.try_lone(rank(proc), (Some(span), &place), None, Told::Ids(notify))
                })
            },
        },
    )
}

/// What the first attempt leaves.
#[inline(never)]
#[expect(clippy::too_many_arguments, reason = "they are C's")]
fn transfer_further<const PUT: bool>(
    proc: c_int,
    len: u64,
    lbuf: Place<'_>,
    rbuf: Place<'_>,
    local: Cid,
    remote: Cid,
    flags: c_int,
    endpoint: c_int,
) -> c_int {
    let direction = if PUT { Direction::Put } else { Direction::Get };
    let (call, ids) = ((endpoint, proc, len), Ids { local, remote, flags });
    guard(
        #[inline(always)]
        || match try_transfer::<false>(direction, call, (lbuf, rbuf), ids) {
            Some(()) => Ok(()),
            None => transfer_fully(direction, call, (lbuf, rbuf), ids),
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
            let (call, ids) = (($lane, proc, len), Ids { local, remote, flags });
            match attempt(#[inline(always)] || {
                try_transfer::<true>(Direction::$direction, call, (lbuf, rbuf), ids)
            }) {
                Some(code) => code,
                None => transfer_further::<{ matches!(Direction::$direction, Direction::Put) }>(
                    proc, len, lbuf, rbuf, local, remote, flags, $lane,
                ),
            }
        }
    )*};
}

transfer!(Put: photon_put_with_completion() on 0; photon_endpoint_put(endpoint) on endpoint;);
transfer!(Get: photon_get_with_completion() on 0; photon_endpoint_get(endpoint) on endpoint;);

/// Finishes an atomic on the spot, or makes it a lone request. With `OWNER` it tries only the first,
/// and only if that takes no lock.
///
/// # Safety
/// `result` is null, or 8 registered bytes that stay until the atomic has ended.
#[inline(always)]
unsafe fn try_atomic<const OWNER: bool>(
    (endpoint, proc): (c_int, c_int),
    result: *mut u64,
    word: RemoteAddress,
    op: AtomicOp,
    ids: Ids,
) -> Option<()> {
    let (lane, notify) = quick(endpoint, ids)?;
    lane.try_post::<OWNER>(
        #[inline(always)]
        |engine| {
            let Some(old) = engine.try_atomic(rank(proc), &word, op, notify) else {
                (!OWNER).then_some(())?;
                // SAFETY: the caller's.
                return unsafe {
                    let to = (!result.is_null()).then(|| Span::of_raw(result.cast(), 8));
                    engine.try_lone(rank(proc), (to, &word), Some(op), Told::Ids(notify))
                };
            };
            if !result.is_null() {
                // SAFETY: the caller's. No probe can give the id before this.
                unsafe { result.write_unaligned(old) };
            }
            Some(())
        },
    )
}

/// An atomic whose old value goes to `result`, if that is given.
#[inline(always)]
pub fn atomic(
    call: (c_int, c_int),
    result: Place<'_>,
    word: RemoteAddress,
    op: AtomicOp,
    ids: Ids,
) -> Result<()> {
    if result.is_none_or(|result| is_registered(result.key, result.address, 8)) {
        let result = result.map_or(0, |result| result.address) as *mut u64;
        // SAFETY: that was just checked, and C keeps them.
        if unsafe { try_atomic::<false>(call, result, word, op, ids) }.is_some() {
            return Ok(());
        }
    }
    atomic_fully(call, result, word, op, ids)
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
    let ids = Ids { local: Cid::value(local), remote: Cid::value(remote), flags };
    let fetch_add = attempt(
        #[inline(always)]
        || {
            matches!((datatype, op), (INT64 | UINT64, SUM)).then_some(())?;
            let (lbuf, word) = (lbuf.filter(|l| holds(l.key, l.address, 8))?, rbuf?.place());
            let result = lbuf.address as *mut u64;
            // SAFETY: the bytes are registered.
            unsafe {
                let op = AtomicOp::Add(result.read_unaligned());
                try_atomic::<true>((0, proc), result, word, op, ids.only_local()?)
            }
        },
    );
    match fetch_add {
        Some(code) => code,
        None => any_atomic(proc, (lbuf, rbuf), (datatype, op), (local, remote), flags),
    }
}

#[inline(never)]
fn any_atomic(
    proc: c_int,
    (lbuf, rbuf): (Place<'_>, Place<'_>),
    (datatype, op): (c_int, c_int),
    (local, remote): (u64, u64),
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
            (INT64 | UINT64, SUM) => AtomicOp::Add(operand),
            (INT64, MIN) => AtomicOp::SignedMin(operand as i64),
            (INT64, MAX) => AtomicOp::SignedMax(operand as i64),
            (UINT64, MIN) => AtomicOp::Min(operand),
            (UINT64, MAX) => AtomicOp::Max(operand),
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
