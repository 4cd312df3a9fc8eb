//! Collectives as Photon's, on the team's group. That has its members in the order of the world.

use std::slice;

use super::{Call, Exchange, Extent, Reduce};
use crate::copying::Blocks;

/// The bytes of each member that a scan gathers at once, where it cannot be Photon's.
const GATHERED: usize = 16 << 10;

/// # Safety
/// `start` has `len` bytes, which may be none at a null pointer.
unsafe fn bytes<'a>(start: *const u8, len: usize) -> &'a [u8] {
    // SAFETY: the caller's.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(start, len) } }
}

/// # Safety
/// As above.
unsafe fn bytes_mut<'a>(start: *mut u8, len: usize) -> &'a mut [u8] {
    // SAFETY: the caller's.
    if len == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(start, len) } }
}

/// A member's place in the group, and the other way round.
fn place(call: Call<'_>, member: usize) -> usize {
    if call.team.is_reversed() { call.team.size() - 1 - member } else { member }
}

fn overlap(one: *const u8, other: *const u8, (one_len, other_len): (usize, usize)) -> bool {
    one.addr() < other.addr() + other_len && other.addr() < one.addr() + one_len
}

#[inline(never)]
pub fn sync(call: Call<'_>) {
    call.run(|endpoint, group| endpoint.barrier(group));
}

/// # Safety
/// The root's `source`, and `dest` unless that is `None`, have `len` bytes.
pub unsafe fn broadcast(
    call: Call<'_>,
    dest: Option<*mut u8>,
    source: *const u8,
    len: usize,
    root: usize,
) {
    let mut copy;
    // SAFETY: the caller's.
    let values = unsafe {
        if let Some(dest) = dest {
            if call.team.own == root && len > 0 {
                source.copy_to(dest, len);
            }
            bytes_mut(dest, len)
        } else {
            copy = bytes(source, len).to_vec();
            &mut copy[..]
        }
    };
    call.run(|endpoint, group| endpoint.broadcast(group, call.team.members[root], values));
}

/// # Safety
/// `source` has `len` bytes.
pub unsafe fn collect(
    call: Call<'_>,
    dest: *mut u8,
    source: *const u8,
    len: usize,
    is_fixed: bool,
) {
    let lens = if is_fixed {
        vec![len; call.team.size()]
    } else {
        call.run(|endpoint, group| endpoint.allgather(group, &[len]))
    };
    let total = lens.iter().sum();
    call.require(dest, total);
    // SAFETY: the caller's, and `dest` has room for all. It is borrowed only once an overlapping source is copied.
    let (copy, all) = unsafe {
        (
            overlap(source, dest, (len, total)).then(|| bytes(source, len).to_vec()),
            bytes_mut(dest, total),
        )
    };
    // SAFETY: as above.
    let own = copy.as_deref().unwrap_or_else(|| unsafe { bytes(source, len) });
    call.run(|endpoint, group| {
        if is_fixed {
            endpoint.allgather_into(group, own, all)
        } else {
            endpoint.allgatherv(group, own, all, &lens)
        }
    });
    if call.team.is_reversed() {
        all.reverse();
        lens.iter().rev().fold(0, |start, len| {
            all[start..start + len].reverse();
            start + len
        });
    }
}

/// # Safety
/// The arrays have the blocks of all members.
pub unsafe fn alltoall(call: Call<'_>, exchange: &Exchange) {
    let (Exchange { dest, source, blocks, .. }, size) = (*exchange, call.team.size());
    let (len, total) = (blocks.bytes(), blocks.bytes() * size);
    let is_packed = exchange.steps == [len; 2];
    // SAFETY: the caller's.
    unsafe {
        if is_packed && !call.team.is_reversed() && !overlap(source, dest, (total, total)) {
            return call.run(|endpoint, group| {
                endpoint.alltoall(group, bytes(source, total), bytes_mut(dest, total))
            });
        }
        let (mut packed, close) = (vec![0u8; total], blocks.len as isize);
        for member in 0..size {
            Blocks { to: close, ..blocks }.copy(
                exchange.source_for(member),
                packed.as_mut_ptr().add(place(call, member) * len),
            );
        }
        call.run(|endpoint, group| endpoint.alltoall_in_place(group, &mut packed));
        for member in 0..size {
            Blocks { from: close, ..blocks }
                .copy(packed.as_ptr().add(place(call, member) * len), exchange.dest_for(member));
        }
    }
}

/// # Safety
/// The arrays have their elements, and are the same or apart.
#[inline(never)]
pub unsafe fn reduce(call: Call<'_>, reduce: &Reduce<'_>) {
    let (Reduce { dest, mut source, count, operator, extent }, len) = (*reduce, reduce.len());
    // SAFETY: the caller's.
    unsafe {
        if len == 0 {
            return sync(call);
        } else if extent != Extent::All && call.team.is_reversed() {
            return scan_backwards(call, reduce);
        } else if extent != Extent::All {
            source.copy_to(dest, len);
            source = dest;
        }
        call.run(|endpoint, group| {
            (operator.across)(endpoint, group, (operator.reduction, extent), (dest, source), count)
        });
        if extent.members(call.team) == 0 {
            dest.write_bytes(0, len);
        }
    }
}

/// # Safety
/// As for [`reduce`].
unsafe fn scan_backwards(call: Call<'_>, reduce: &Reduce<'_>) {
    for at in (0..reduce.len()).step_by(GATHERED) {
        let len = GATHERED.min(reduce.len() - at);
        // SAFETY: the caller's, and the gathered bytes have a part for each member.
        unsafe {
            let all = call.run(|endpoint, group| {
                endpoint.allgather(group, bytes(reduce.source.add(at), len))
            });
            let parts = (0..reduce.extent.members(call.team))
                .map(|member| all.as_ptr().add(place(call, member) * len));
            reduce.fold(reduce.dest.add(at), len, parts);
        }
    }
}
