//! Collectives among neighbours, who read each other's arrays. Each gives `None`, on all members and before it has
//! written anything, if they cannot.

use std::mem::MaybeUninit;

use super::meeting::Meeting;
use super::{Call, Exchange, Extent, Reduce};
use crate::copying::copy;

/// The bytes that a reduction takes through all members before it goes on, which stay in the first cache.
const PIECE: usize = 4096;

#[derive(Clone, Copy)]
enum Kind {
    Sync,
    Broadcast,
    Collect,
    Alltoall,
    Reduce,
}

#[inline(always)]
pub fn sync(call: Call<'_>) -> Option<()> {
    Meeting::new(call, [Kind::Sync as usize, 0, 0]).map(|meeting| meeting.sync())
}

/// # Safety
/// The root's `source`, and `dest` unless that is `None`, have `len` bytes.
pub unsafe fn broadcast(
    call: Call<'_>,
    dest: Option<*mut u8>,
    source: *const u8,
    len: usize,
    root: usize,
) -> Option<()> {
    let meeting = Meeting::new(call, [Kind::Broadcast as usize, len, root])?;
    // SAFETY: the caller's.
    unsafe {
        let offers =
            meeting.open(|| true, |_| (source, if call.team.own == root { len } else { 0 }))?;
        let from = offers.of(root).0;
        dest.filter(|&dest| from != dest && len > 0)
            .into_iter()
            .for_each(|dest| copy(from, dest, len));
        offers.close();
    }
    Some(())
}

/// # Safety
/// `source` has `len` bytes.
pub unsafe fn collect(
    call: Call<'_>,
    dest: *mut u8,
    source: *const u8,
    len: usize,
    is_fixed: bool,
) -> Option<()> {
    let meeting = Meeting::new(call, [Kind::Collect as usize, if is_fixed { len } else { 0 }, 0])?;
    // SAFETY: the caller's.
    let offers = unsafe { meeting.open(|| true, |_| (source, len)) }?;
    let parts = || (0..call.team.size()).map(|member| offers.of(member));
    call.require(dest, parts().map(|(_, len)| len).sum());
    parts().filter(|&(_, len)| len > 0).fold(dest, |to, (from, len)| {
        if from != to {
            // SAFETY: all the parts fit `dest`.
            unsafe { copy(from, to, len) };
        }
        to.wrapping_add(len)
    });
    offers.close();
    Some(())
}

/// # Safety
/// The arrays have the blocks of all members.
pub unsafe fn alltoall(call: Call<'_>, exchange: &Exchange) -> Option<()> {
    let Exchange { blocks, .. } = exchange;
    let meeting =
        Meeting::new(call, [Kind::Alltoall as usize, blocks.bytes(), blocks.from as usize])?;
    let len = blocks.extent(blocks.from).1;
    // SAFETY: the caller's.
    unsafe {
        let offers = meeting.open(|| true, |member| (exchange.source_for(member), len))?;
        // Each starts with another member, so that they do not all read the same.
        for member in (0..call.team.size()).map(|places| meeting.ahead(places)) {
            blocks.copy(offers.of(member).0, exchange.dest_for(member));
        }
        offers.close();
    }
    Some(())
}

/// Short arrays are reduced by every member. Of long ones each takes a share, and writes its results for all. Either
/// way the order of the operands is that of the members.
///
/// # Safety
/// The arrays have their elements, and are the same or apart.
#[inline(always)]
pub unsafe fn reduce(call: Call<'_>, reduce: &Reduce<'_>) -> Option<()> {
    let Reduce { dest, source, operator, extent, .. } = *reduce;
    let (len, terms) =
        (reduce.len(), operator.size << 16 | usize::from(operator.code) << 8 | extent as usize);
    let meeting = Meeting::new(call, [Kind::Reduce as usize, len, terms])?;
    let results = || call.world.symmetric.mapped_by_all(dest.addr(), len);
    // SAFETY: the caller's.
    unsafe {
        let offers = meeting.open(|| results().is_some(), |_| (source, len))?;
        if offers.are_lent {
            let at = results()?;
            let dest_of = |member: usize| {
                call.world
                    .symmetric
                    .mapped(at, call.team.members[member])
                    .expect("all have it mapped")
            };
            reduce_share(call, reduce, |member| offers.of(member).0, dest_of);
        } else if len > 0 {
            reduce.fold(
                dest,
                len,
                (0..extent.members(call.team)).map(|member| offers.of(member).0),
            );
        }
        offers.close();
    }
    Some(())
}

/// # Safety
/// The functions give each member's arrays, of which no other member uses this one's share.
#[inline(never)]
unsafe fn reduce_share(
    call: Call<'_>,
    reduce: &Reduce<'_>,
    source_of: impl Fn(usize) -> *const u8,
    dest_of: impl Fn(usize) -> *mut u8,
) {
    let (size, own) = (call.team.size(), call.team.own);
    // Shares are whole cache lines, and so whole elements.
    let share = reduce.len().div_ceil(size).next_multiple_of(64);
    let end = reduce.len().min((own + 1) * share);
    let mut scratch = MaybeUninit::<[[u128; PIECE / 16]; 2]>::uninit();
    let (mut before, mut after) =
        (scratch.as_mut_ptr().cast::<u8>(), scratch.as_mut_ptr().cast::<u8>().wrapping_add(PIECE));
    for at in (own * share..end).step_by(PIECE) {
        let len = PIECE.min(end - at);
        let (from, to) = (
            |member| source_of(member).wrapping_add(at),
            |member| dest_of(member).wrapping_add(at),
        );
        // SAFETY: the caller's, and a piece fits each half of the scratch.
        unsafe {
            if reduce.extent == Extent::All {
                let total = if reduce.source == reduce.dest { after } else { to(own) };
                reduce.fold(total, len, (0..size).map(from));
                (0..size)
                    .map(to)
                    .filter(|&to| to != total)
                    .for_each(|to| total.copy_to_nonoverlapping(to, len));
                continue;
            }
            before.write_bytes(0, len);
            for member in 0..size {
                reduce.fold(
                    after,
                    len,
                    [before.cast_const(), from(member)].into_iter().skip(usize::from(member == 0)),
                );
                if reduce.extent == Extent::UpToOwn { after } else { before }
                    .copy_to_nonoverlapping(to(member), len);
                (before, after) = (after, before);
            }
        }
    }
}
