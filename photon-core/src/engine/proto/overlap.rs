//! Transfers to this rank itself that read bytes which they write.
//!
//! No other path can order those: a device and the bounce ring work in fragments, and a mapping gives the
//! same bytes a second address. So this CPU moves them at their own addresses, as if it read all before it
//! wrote any.

use super::segment::Segment;
use crate::Result;
use crate::engine::context::Context;
use crate::engine::errors::{no_memory, stale};
use crate::memory::overlap;
use crate::shape::{Direction, Part, Run, Shape, copy_parts};

/// The two ends of a segment, each an address and a length: the local one, and that in the region.
fn ends(segment: &Segment) -> Option<[(u64, usize); 2]> {
    let all = segment.rest(0).filter(|all| all.len > 0)?;
    let [here, there] =
        segment.shape().map_or([all.len; 2], |it| [it.local_extent(), it.remote_extent()]);
    Some([(all.local.addr() as u64, here), (all.rkey.address(all.offset), there)])
}

/// Whether the local bytes of resolved segments may be among their remote ones.
pub fn is_possible(segments: &[Segment]) -> bool {
    let hull = |side: usize| {
        let all = || segments.iter().filter_map(ends).map(|ends| ends[side]);
        let start = all().map(|(start, _)| start).min()?;
        Some((start, (all().map(|(start, len)| start + len as u64).max()? - start) as usize))
    };
    hull(0).zip(hull(1)).is_some_and(|(local, remote)| overlap(local, remote))
}

/// Runs `work` on the places from which a segment's local and remote parts count.
fn open(segment: &Segment, cx: &Context, work: impl FnOnce(*mut u8, *mut u8)) -> Result<()> {
    let Some((all, [_, (_, extent)])) = segment.rest(0).zip(ends(segment)) else { return Ok(()) };
    let done = cx.regions.with(all.rkey.handle(), all.offset, extent, |at| work(all.local, at));
    done.ok_or_else(|| stale(cx.env.rank))
}

/// Carries out a whole transfer of resolved segments.
#[cold]
pub fn transfer(segments: &[Segment], direction: Direction, cx: &Context) -> Result<()> {
    let is_put = direction == Direction::Put;
    if let [only] = segments
        && only.shape().is_none()
    {
        return open(only, cx, |local, remote| {
            let (from, to) = if is_put { (local, remote) } else { (remote, local) };
            // SAFETY: the operation holds the local bytes, and the accessor has checked the others.
            unsafe { std::ptr::copy(from, to, only.len()) }
        });
    }
    let len = segments.iter().map(Segment::len).fold(0, usize::saturating_add);
    let mut staging = Vec::<u8>::new();
    staging
        .try_reserve_exact(len)
        .map_err(|_| no_memory(format_args!("copy {len} bytes of overlapping parts")))?;
    for reads in [true, false] {
        let mut next = staging.as_mut_ptr();
        for segment in segments {
            let whole = Run::of(Part { local: 0, remote: 0, len: segment.len() });
            let runs = segment.shape().into_iter().flat_map(Shape::runs);
            let runs = runs.chain(segment.shape().is_none().then_some(whole));
            open(segment, cx, |local, remote| {
                for run @ Run { first, steps } in runs {
                    let (parts, step) = match reads == is_put {
                        true => (local.wrapping_add(first.local), steps.local),
                        false => (remote.wrapping_add(first.remote), steps.remote),
                    };
                    let (scattered, packed) = ((parts, step), (next, first.len));
                    let (from, to) = if reads { (scattered, packed) } else { (packed, scattered) };
                    // SAFETY: the parts were checked against both sides, and the staging has room for all.
                    unsafe { copy_parts((from.0, from.1), to, first.len, steps.count) };
                    next = next.wrapping_add(run.bytes());
                }
            })?;
        }
    }
    Ok(())
}
