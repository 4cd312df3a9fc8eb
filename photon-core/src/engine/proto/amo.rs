//! Atomic memory operations: by this CPU on mapped memory, by the device where that is the job's
//! actor, and otherwise by the target's CPU. A device runs only those on 64-bit integers.

use super::segment::{Extent, Segment};
use crate::atomic::Width;
use crate::backend::{self, DeviceAtomic};
use crate::counters::Stat;
use crate::coverage::Path;
use crate::engine::channel::{Channel, Stop, Try};
use crate::engine::context::Context;
use crate::engine::inflight::{Awaited, Owner};
use crate::engine::transport::{Link, Net, Transport};
use crate::host::Host;
use crate::memory::Span;
use crate::regions::Accessor;
use crate::wire::Control;
use crate::wire::control::NAMELESS;
use crate::{Amo, AtomicOp};

/// An open atomic. Its segment's local bytes, if it has any, get the old value.
pub struct Atomic {
    word: Segment,
    op: Amo,
    /// Whether nobody learns of its success.
    nameless: bool,
    /// What the device's last compare-swap expected, if one stands in for the operation.
    guess: Option<u64>,
}

impl Atomic {
    pub fn new(word: Segment, op: Amo, nameless: bool) -> Self {
        Self { word, op, nameless, guess: None }
    }

    pub fn is_nameless(&self) -> bool {
        self.nameless
    }

    pub fn op(&self) -> Amo {
        self.op
    }

    pub fn word(&mut self) -> &mut Segment {
        &mut self.word
    }

    /// Issues it for operation `op`. The value counts only if that leaves no fragment under way.
    pub fn issue(&mut self, op: usize, channel: &mut Channel, cx: &mut Context) -> Try<u64> {
        self.word.resolve(op, channel, cx)?;
        let word = self.word.live_rest(0, channel)?;
        if let Some(mapped) = word.rkey.mapped(word.offset) {
            Path::MappedAtomic.taken();
            // SAFETY: the operation holds the mapping and the result. The word was checked to be
            // aligned in the owner's process, where the region also starts on a page.
            let apply = || unsafe { apply(mapped, self.op, word.local) };
            return channel.link.pass.atomically(&*cx.env.host, apply).ok_or(Stop::Blocked);
        }
        let software = is_software(self.op, &channel.link, &mut cx.transport);
        let awaited = match channel.link.device(&mut cx.transport).filter(|_| !software) {
            None if self.nameless => {
                return send_nameless((word.rkey.handle(), word.offset), self.op, channel, cx)
                    .map(|()| 0)
                    .ok_or(Stop::Blocked);
            }
            None => command(word, self.op, channel)?,
            Some(net) => {
                Path::DeviceAtomic.taken();
                let operation = match self.op.op {
                    AtomicOp::Add(value) => DeviceAtomic::FetchAdd(value),
                    AtomicOp::CompareSwap { expected, new } => {
                        DeviceAtomic::CompareSwap { expected, new }
                    }
                    _ => {
                        let expected = *self.guess.get_or_insert(0);
                        DeviceAtomic::CompareSwap { expected, new: self.op.outcome(expected) }
                    }
                };
                post(word, operation, channel, net)?
            }
        };
        channel.inflight.insert(Owner::Op(op), awaited);
        Ok(0)
    }

    /// Takes the old value that the device found. Returns false if the atomic has to be issued again,
    /// because a compare-swap that stood in for it has missed.
    pub fn take_from_device(&mut self, old: u64) -> bool {
        if self.guess.is_some_and(|guess| guess != old) && self.op.outcome(old) != old {
            Path::SwapRetry.taken();
            self.guess = Some(old);
            return false;
        }
        // SAFETY: the operation holds the bytes.
        unsafe { store(self.word.local().start(), 8, old) };
        true
    }
}

/// Gives the device an atomic, which the caller adds to the fragments in flight.
pub fn post(
    word: Extent<'_>,
    operation: DeviceAtomic,
    channel: &Channel,
    net: &mut Net,
) -> Try<Awaited> {
    let (peer, staged) = (channel.rank(), channel.stage(net)?);
    let (word, result) = (word.rkey.device(word.offset), staged.place);
    // SAFETY: the slot is ours until the report.
    channel.post(net, Awaited::Atomic(staged), |port, token| unsafe {
        port.atomic(&backend::Atomic { peer, word, operation, result, token })
    })
}

/// Stores an old value of 4 or 8 bytes where the caller wants it, unless `to` is null.
///
/// # Safety
/// Then so many may be written there.
#[inline(always)]
pub unsafe fn store(to: *mut u8, size: usize, old: u64) {
    // SAFETY: the caller's.
    unsafe {
        match size {
            _ if to.is_null() => {}
            4 => to.cast::<u32>().write_unaligned(old as u32),
            _ => to.cast::<u64>().write_unaligned(old),
        }
    }
}

/// Where an old value goes: null for nowhere. Gives nothing if the span is too short, or read-only.
#[inline(always)]
pub fn result_place(result: Option<Span<'_>>, op: Amo) -> Option<*mut u8> {
    result.map_or(Some(std::ptr::null_mut()), |to| {
        (to.len >= op.size() && !to.is_read_only()).then_some(to.start)
    })
}

/// Runs it with this CPU, and [stores](store) the old value in `result`.
///
/// # Safety
/// The word is aligned and may be written, and so may as many bytes at `result` unless it is null.
#[inline(always)]
pub unsafe fn apply(word: *mut u8, op: Amo, result: *mut u8) -> u64 {
    // SAFETY: the caller's.
    unsafe {
        let old = op.apply(word);
        store(result, op.size(), old);
        old
    }
}

/// Whether the peer's CPU runs it, if its word is not mapped.
#[inline(always)]
pub fn is_software(op: Amo, link: &Link, transport: &mut Transport) -> bool {
    op.width != Width::U64 || link.device(transport).is_none_or(|net| !net.runs_atomics())
}

/// Asks that CPU.
#[inline(always)]
pub fn command(word: Extent<'_>, op: Amo, channel: &mut Channel) -> Try<Awaited> {
    Path::SoftwareAtomic.taken();
    channel.command(Control::Atomic { handle: word.rkey.handle(), offset: word.offset, op })?;
    channel.stats.count(Stat::Software);
    Ok(Awaited::Value { to: word.local, size: op.size() })
}

/// The same for one whose old value nobody wants, if there is room. It may be coalesced.
#[inline(always)]
pub fn send_nameless(
    (handle, offset): (u64, u64),
    op: Amo,
    channel: &mut Channel,
    cx: &mut Context,
) -> Option<()> {
    channel.send(Control::Atomic { handle, offset, op }, NAMELESS).then_some(())?;
    Path::NamelessAtomic.taken();
    channel.stats.count(Stat::Software);
    channel.count_nameless(cx);
    Some(())
}

/// The target's side of that. The outer `None` means that an accumulate is in the way, and the inner one
/// that the word is not aligned or in no live region.
#[inline(always)]
pub fn serve(
    handle: u64,
    offset: u64,
    op: Amo,
    regions: &Accessor,
    host: &dyn Host,
) -> Option<Option<u64>> {
    let word = regions.open(handle, offset, op.size());
    let Some(word) = word.filter(|word| word.start.addr().is_multiple_of(op.size())) else {
        return Some(None);
    };
    // SAFETY: the accessor has checked the word, and keeps its region from being released.
    regions.pass.atomically(host, || unsafe { op.apply(word.start) }).map(Some)
}
