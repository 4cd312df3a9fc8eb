//! Transfers in several parts, more atomics, ordering, and waiting for a word.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;

use api::internal::c::{self, check_parts, error};
use api::{AtomicOp, Result};

use crate::abi::{self, Array, Cid, Descriptor, Out, rank, rank_or_any, required};
use crate::errors::guard;
use crate::ids::Ids;
use crate::library::{self, library};
use crate::memory::Held;
use crate::transfer::{Direction, Place, atomic, submit, with_part};

/// `struct photon_stride_t`.
#[repr(C)]
struct Stride {
    count: usize,
    size: usize,
    local: usize,
    remote: usize,
}

fn vectored(
    direction: Direction,
    call: (c_int, c_int),
    count: u64,
    (locals, remotes): (Array<Descriptor>, Array<Descriptor>),
    ids: Ids,
) -> Result<()> {
    let library = library()?;
    check_parts(count as usize)?;
    let pairs = locals.get(count, "lbufs")?.iter().zip(remotes.get(count, "rbufs")?);
    let held = pairs
        .filter(|(local, _)| local.size > 0)
        .map(|(local, remote)| Ok((Held::new(library, local, local.size)?, remote.place())));
    let held = held.collect::<Result<Vec<_>>>()?;
    submit(call, ids, |endpoint, notify| {
        c::exclusively(endpoint, |inside| direction.post_parts(inside, rank(call.1), &held, notify))
    })
}

fn strided(
    direction: Direction,
    call: (c_int, c_int),
    stride: Option<&Stride>,
    (local, remote): (Place<'_>, Place<'_>),
    ids: Ids,
) -> Result<()> {
    let (library, stride) = (library()?, required(stride, "stride")?);
    let (local, place) = (required(local, "lbuf")?, required(remote, "rbuf")?.place());
    check_parts(stride.count)?;
    let last = stride.count.saturating_sub(1).saturating_mul(stride.local);
    let extent = if stride.count == 0 { 0 } else { last.saturating_add(stride.size) };
    let held = Held::new(library, local, extent as u64)?;
    let &Stride { count, size: len, local, remote } = stride;
    let (peer, stride, (from, to)) =
        (rank(call.1), api::Stride { count, len, local, remote }, held.local());
    submit(call, ids, |endpoint, notify| match direction {
        Direction::Get if count > 0 => endpoint.get_strided(peer, to, place, stride, notify),
        _ => endpoint.put_strided(peer, from, place, stride, notify),
    })
}

/// Defines a put and a get that differ from the plain ones in how they name their parts.
macro_rules! in_parts {
    ($post:ident($shape:ty, $side:ty): $($direction:ident $name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            endpoint: c_int,
            proc: c_int,
            shape: $shape,
            here: $side,
            there: $side,
            local: Cid,
            remote: Cid,
            flags: c_int,
        ) -> c_int {
            let ids = Ids { local, remote, flags };
            guard(|| $post(Direction::$direction, (endpoint, proc), shape, (here, there), ids))
        }
    )*};
}

in_parts!(vectored(u64, Array<Descriptor>): Put photon_put_vectored, Get photon_get_vectored);
in_parts!(strided(Option<&Stride>, Place<'_>): Put photon_put_strided, Get photon_get_strided);

fn word_op(op: c_int, operand: u64) -> Result<AtomicOp> {
    Ok(match op {
        1 => AtomicOp::Add(operand),
        2 => AtomicOp::Swap(operand),
        3 => AtomicOp::And(operand),
        4 => AtomicOp::Or(operand),
        5 => AtomicOp::Xor(operand),
        6 => AtomicOp::Min(operand),
        7 => AtomicOp::Max(operand),
        8 => AtomicOp::SignedMin(operand as i64),
        9 => AtomicOp::SignedMax(operand as i64),
        _ => return Err(error!(InvalidArgument, "op is {op}, which is not a PHOTON_WORD_")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_fetch_op(
    endpoint: c_int,
    proc: c_int,
    result: Place<'_>,
    word: Place<'_>,
    op: c_int,
    operand: u64,
    local: Cid,
    remote: Cid,
    flags: c_int,
) -> c_int {
    guard(|| {
        let (word, op) = (required(word, "rbuf")?.place(), word_op(op, operand)?);
        atomic((endpoint, proc), (result, word), || Ok(op), Ids { local, remote, flags })
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_compare_swap(
    endpoint: c_int,
    proc: c_int,
    result: Place<'_>,
    word: Place<'_>,
    expected: u64,
    new: u64,
    local: Cid,
    remote: Cid,
    flags: c_int,
) -> c_int {
    guard(|| {
        let (word, op) = (required(word, "rbuf")?.place(), AtomicOp::CompareSwap { expected, new });
        atomic((endpoint, proc), (result, word), || Ok(op), Ids { local, remote, flags })
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_put_with_signal(
    endpoint: c_int,
    proc: c_int,
    len: u64,
    lbuf: Place<'_>,
    rbuf: Place<'_>,
    signal: Place<'_>,
    op: c_int,
    operand: u64,
    local: Cid,
    remote: Cid,
    flags: c_int,
) -> c_int {
    guard(|| {
        with_part(Direction::Put, len, (lbuf, rbuf), |part| {
            let (signal, op) = (required(signal, "signal")?.place(), word_op(op, operand)?);
            let (from, to) = part.map_or(("".into(), signal), |((from, _), to)| (from, to));
            submit((endpoint, proc), Ids { local, remote, flags }, |endpoint, notify| {
                endpoint.put_with_signal(rank(proc), from, to, signal, op, notify)
            })
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_fence(endpoint: c_int, proc: c_int) -> c_int {
    guard(|| library::endpoint(endpoint)?.shared.fence(rank(proc)))
}

#[unsafe(no_mangle)]
extern "C" fn photon_flush(endpoint: c_int, proc: c_int) -> c_int {
    guard(|| {
        let endpoint = &library::endpoint(endpoint)?.shared;
        rank_or_any(proc).map_or_else(|| endpoint.flush_all(), |peer| endpoint.flush(peer))
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_wait_until(
    endpoint: c_int,
    word: *mut u64,
    comparison: c_int,
    value: u64,
    timeout: i64,
    seen: Out<u64>,
) -> c_int {
    guard(|| {
        let endpoint = &library::endpoint(endpoint)?.shared;
        let holds = [u64::eq, u64::ne, u64::lt, u64::le, u64::gt, u64::ge];
        let holds = holds.get((comparison as usize).wrapping_sub(1)).ok_or_else(|| {
            error!(InvalidArgument, "cmp is {comparison}, which is not a PHOTON_CMP_")
        })?;
        let local = Descriptor { address: word as usize, ..Descriptor::default() };
        let _held = Held::new(library()?, &local, 8)?;
        if !word.is_aligned() {
            return Err(error!(InvalidArgument, "the word at {word:p} is not aligned to 8 bytes"));
        }
        // SAFETY: the word is aligned, and its memory is held.
        let word = unsafe { AtomicU64::from_ptr(word) };
        let condition = |now| {
            seen.set(now);
            holds(&now, &value)
        };
        c::wait_until(endpoint, word, condition, abi::timeout(timeout)).map(drop)
    })
}
