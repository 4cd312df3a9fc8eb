//! Transfers of many short parts. On mapped memory they are one loop. Elsewhere the parts are *packed* into
//! commands, and the target's CPU puts them in their places or collects them.

use std::mem::MaybeUninit;

use super::segment::Extent;
use crate::coverage::Path;
use crate::engine::channel::{Channel, Stop, Try};
use crate::engine::context::Context;
use crate::engine::transport::{Link, Transport};
use crate::memory::Span;
use crate::regions::Accessor;
use crate::shape::{Cursor, Direction, Run, Shape, copy_parts};
use crate::wire::runs::{RUN_BYTES, describe, parse};
use crate::wire::{Bulk, Control, MAX_PAYLOAD};

/// Whether parts of this length are better packed than moved one by one.
pub fn is_worth_it(len: usize, link: &Link, via: &Transport) -> bool {
    len < if link.has_device() && !link.is_costly(via) { 4 << 10 } else { 32 << 10 }
}

/// Copies a run between `local` and mapped memory.
///
/// # Safety
/// Its parts lie in both, and may be written in that direction.
#[inline(always)]
pub unsafe fn copy_run(
    Run { first, steps }: Run,
    [local, mapped]: [*mut u8; 2],
    direction: Direction,
    link: &mut Link,
    via: &Transport,
) {
    let (local, mapped) = (local.wrapping_add(first.local), mapped.wrapping_add(first.remote));
    // SAFETY: the caller's.
    unsafe {
        match direction {
            Direction::Get => {
                copy_parts((mapped, steps.remote), (local, steps.local), first.len, steps.count)
            }
            Direction::Put if first.len <= 2048 => {
                copy_parts((local, steps.local), (mapped, steps.remote), first.len, steps.count)
            }
            Direction::Put => (0..steps.count).for_each(|index| {
                let part = Span::of_raw(local.add(index * steps.local), first.len, None);
                link.copy_out(part, mapped.add(index * steps.remote), via);
            }),
        }
    }
}

/// Packs the next parts of a put for a [`Control::Scatter`], which has to follow at once.
pub fn pack<'a>(
    (all, shape, cursor): (Extent<'_>, &Shape<'_>, &mut Cursor),
    inline: &'a mut MaybeUninit<[u8; MAX_PAYLOAD]>,
    channel: &mut Channel,
    via: &mut Transport,
) -> Try<Bulk<'a>> {
    let heads = RUN_BYTES * (shape.run_count() + 2);
    channel.widen(shape.bytes() + heads, via);
    let most =
        (shape.bytes() - cursor.done + heads).min(channel.link.fragment_of(shape.bytes() + heads));
    Path::Scatter.taken();
    let fill = |to: *mut u8, room: usize| {
        let mut used = 0;
        while cursor.done < shape.bytes() && used + RUN_BYTES < room {
            let run @ Run { first, steps } =
                cursor.take(shape, usize::MAX, room - used - RUN_BYTES);
            // SAFETY: there is room for both, and the parts lie in the source.
            unsafe {
                used += describe(run, all.offset, to.add(used));
                copy_parts(
                    (all.local.add(first.local), steps.local),
                    (to.add(used), first.len),
                    first.len,
                    steps.count,
                );
            }
            used += run.bytes();
        }
        used
    };
    channel.pack_with((1, most), inline, via, fill).ok_or(Stop::Blocked)
}

/// The target's side of that. Says whether the region is live and holds them, unless the bytes are no runs.
pub fn serve_scatter(handle: u64, bytes: Span<'_>, regions: &Accessor) -> Option<bool> {
    // SAFETY: the sender leaves them alone.
    let (mut bytes, Some(region)) = (unsafe { bytes.as_slice() }, regions.open(handle, 0, 0))
    else {
        return Some(false);
    };
    while !bytes.is_empty() {
        let (run @ Run { first, steps }, end) = parse(&mut bytes)?;
        let parts = bytes.split_off(..run.bytes())?;
        if end as u64 > region.size {
            return Some(false);
        }
        // SAFETY: the parts lie in the region, which the accessor keeps from being released.
        unsafe {
            copy_parts(
                (parts.as_ptr(), first.len),
                (region.start.add(first.remote), steps.remote),
                first.len,
                steps.count,
            )
        };
    }
    Some(true)
}

/// Asks for the next parts of a get, and returns how many bytes that is.
pub fn ask(
    all: Extent<'_>,
    shape: &Shape<'_>,
    cursor: &mut Cursor,
    channel: &mut Channel,
) -> Try<usize> {
    let (mut runs, mut used, mut next) = ([0; MAX_PAYLOAD], 0, *cursor);
    while next.done < shape.bytes() && used + RUN_BYTES <= MAX_PAYLOAD {
        let run = next.take(shape, usize::MAX, 1 << 30);
        // SAFETY: there is room.
        used += unsafe { describe(run, all.offset, runs[used..].as_mut_ptr()) };
    }
    channel.command(Control::Gather {
        handle: all.rkey.handle(),
        runs: Span::of_slice(&runs[..used]),
    })?;
    Path::Gather.taken();
    Ok(next.done - std::mem::replace(cursor, next).done)
}

/// Puts the next bytes of the answer in their places.
///
/// # Safety
/// The shape has so many left, and its parts from `local` on may be written.
pub unsafe fn unpack(mut bytes: Span<'_>, shape: &Shape<'_>, cursor: &mut Cursor, local: *mut u8) {
    while bytes.len > 0 {
        let run @ Run { first, steps } = cursor.take(shape, usize::MAX, bytes.len);
        // SAFETY: the caller's.
        unsafe {
            copy_parts(
                (bytes.start(), first.len),
                (local.add(first.local), steps.local),
                first.len,
                steps.count,
            )
        };
        bytes = bytes.split_at(run.bytes()).1;
    }
}

/// What is left of a gather at its target.
pub struct Gather {
    handle: u64,
    runs: Vec<Run>,
    cursor: Cursor,
    bytes: usize,
    end: usize,
}

impl Gather {
    /// Gives nothing if the bytes are no runs.
    pub fn new(handle: u64, runs: Span<'_>) -> Option<Self> {
        let mut gather =
            Self { handle, runs: Vec::new(), cursor: Cursor::default(), bytes: 0, end: 0 };
        // SAFETY: the sender leaves them alone.
        let mut bytes = unsafe { runs.as_slice() };
        while !bytes.is_empty() || gather.runs.is_empty() {
            let (run, end) = parse(&mut bytes).filter(|(run, _)| run.bytes() <= 1 << 30)?;
            (gather.bytes, gather.end) = (gather.bytes + run.bytes(), gather.end.max(end));
            gather.runs.push(run);
        }
        Some(gather)
    }

    /// Sends the next fragment, and says whether that was the last. The outer `None` means no room, and
    /// the inner one no such region.
    pub fn serve(
        &mut self,
        number: u32,
        channel: &mut Channel,
        cx: &mut Context,
    ) -> Option<Option<bool>> {
        channel.widen(self.bytes, &mut cx.transport);
        let Some(region) = cx.regions.open(self.handle, 0, self.end) else { return Some(None) };
        let most = (self.bytes - self.cursor.done).min(channel.link.fragment_of(self.bytes));
        let fill = |to: *mut u8, room: usize| {
            let start = self.cursor.done;
            while let used = self.cursor.done - start
                && used < room
            {
                let Run { first, steps } =
                    self.cursor.take_of(|index| self.runs[index], usize::MAX, room - used);
                // SAFETY: there is room, and the accessor has checked the parts.
                unsafe {
                    copy_parts(
                        (region.start.add(first.remote), steps.remote),
                        (to.add(used), first.len),
                        first.len,
                        steps.count,
                    )
                };
            }
            room
        };
        let mut inline = MaybeUninit::uninit();
        let bulk = channel.pack_with((0, most), &mut inline, &cx.transport, fill)?;
        drop(region);
        let over = self.cursor.done == self.bytes;
        channel.send_packed(Control::Data(bulk), number, (!over).then_some(bulk), cx);
        Some(Some(over))
    }
}
