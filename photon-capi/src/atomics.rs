//! The atomics of `photon_ext.h`, and accumulates.

use std::ffi::c_int;

use api::internal::c::{self, Amo, NumberType, error};
use api::{AtomicOp, Result, Update, Word};

use crate::abi::{Array, Cid, number_type, rank, reduction, required};
use crate::errors::guard;
use crate::ids::Ids;
use crate::library::library;
use crate::transfer::{Direction, Place, atomic, submit, with_part};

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
        atomic(
            (endpoint, proc),
            (result, word),
            (8, || Ok(op.into())),
            Ids { local, remote, flags },
        )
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
        atomic(
            (endpoint, proc),
            (result, word),
            (8, || Ok(op.into())),
            Ids { local, remote, flags },
        )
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

/// The atomic that a `photon_update_op` is on `T`, with the operands that C points to.
fn update<T: Word>(op: c_int, operand: Array<u8>, expected: Array<u8>) -> Result<Amo> {
    let read = |bytes: Array<u8>, name| {
        bytes.get(size_of::<T>() as u64, name).map(bytemuck::pod_read_unaligned::<T>)
    };
    let value = || read(operand, "operand");
    Amo::of(match op {
        1 => Update::Add(value()?),
        2 => Update::Swap(value()?),
        3 => Update::And(value()?),
        4 => Update::Or(value()?),
        5 => Update::Xor(value()?),
        6 => Update::Min(value()?),
        7 => Update::Max(value()?),
        8 => Update::CompareSwap { expected: read(expected, "expected")?, new: value()? },
        9 => Update::Read,
        _ => return Err(error!(InvalidArgument, "op is {op}, which is not a PHOTON_UPDATE_")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_update(
    endpoint: c_int,
    proc: c_int,
    result: Place<'_>,
    word: Place<'_>,
    datatype: c_int,
    op: c_int,
    operand: Array<u8>,
    expected: Array<u8>,
    local: Cid,
    remote: Cid,
    flags: c_int,
) -> c_int {
    guard(|| {
        library()?;
        let op = match number_type(datatype)? {
            NumberType::I32 => update::<i32>,
            NumberType::U32 => update::<u32>,
            NumberType::I64 => update::<i64>,
            NumberType::U64 => update::<u64>,
            NumberType::F32 => update::<f32>,
            NumberType::F64 => update::<f64>,
            other => {
                return Err(error!(
                    InvalidArgument,
                    "an atomic takes numbers of 32 or 64 bits, not {other:?}"
                ));
            }
        }(op, operand, expected)?;
        let word = required(word, "rbuf")?.place();
        atomic(
            (endpoint, proc),
            (result, word),
            (op.size(), || Ok(op)),
            Ids { local, remote, flags },
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_accumulate(
    endpoint: c_int,
    proc: c_int,
    count: u64,
    datatype: c_int,
    op: c_int,
    lbuf: Place<'_>,
    rbuf: Place<'_>,
    local: Cid,
    remote: Cid,
    flags: c_int,
) -> c_int {
    guard(|| {
        library()?;
        let op = (number_type(datatype)?, reduction(op)?);
        let len = count
            .checked_mul(op.0.size() as u64)
            .ok_or_else(|| error!(InvalidArgument, "{count} elements fit no memory"))?;
        with_part(Direction::Put, len, (lbuf, rbuf), |part| {
            submit((endpoint, proc), Ids { local, remote, flags }, |endpoint, notify| match part {
                Some(((from, _), to)) => {
                    c::accumulate(endpoint, (rank(proc), to), from, op, notify)
                }
                None => endpoint.notify(rank(proc), notify),
            })
        })
    })
}
