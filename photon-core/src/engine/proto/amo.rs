//! Atomic memory operations: by this CPU on mapped memory, by the device where that is the job's
//! actor, and otherwise by the target's CPU.

use std::sync::atomic::AtomicU64;

use super::segment::{Extent, Segment};
use crate::AtomicOp;
use crate::backend::{self, DeviceAtomic};
use crate::counters::Stat;
use crate::coverage::Path;
use crate::engine::channel::{Channel, Try};
use crate::engine::context::Context;
use crate::engine::inflight::{Awaited, Owner};
use crate::engine::transport::{Link, Transport};
use crate::memory::Span;
use crate::regions::Accessor;
use crate::wire::Control;

/// An open atomic. Its segment's local bytes, if it has any, get the old value.
pub struct Atomic {
    word: Segment,
    op: AtomicOp,
    /// What the device's last compare-swap expected, if one stands in for the operation.
    guess: Option<u64>,
}

impl Atomic {
    pub fn new(word: Segment, op: AtomicOp) -> Self {
        Self { word, op, guess: None }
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
            return Ok(unsafe { apply(mapped, self.op, word.local) }.unwrap_or(0));
        }
        let awaited = match channel.link.device(&mut cx.transport).filter(|net| net.runs_atomics())
        {
            None => command(word, self.op, channel)?,
            Some(net) => {
                Path::DeviceAtomic.taken();
                let operation = match self.op {
                    AtomicOp::Add(value) => DeviceAtomic::FetchAdd(value),
                    AtomicOp::CompareSwap { expected, new } => {
                        DeviceAtomic::CompareSwap { expected, new }
                    }
                    other => {
                        let expected = *self.guess.get_or_insert(0);
                        DeviceAtomic::CompareSwap { expected, new: other.outcome(expected) }
                    }
                };
                let (peer, staged) = (channel.rank(), channel.stage(net)?);
                let (word, result) = (word.rkey.device(word.offset), staged.place);
                // SAFETY: the slot is ours until the report.
                channel.post(net, Awaited::Atomic(staged), |port, token| unsafe {
                    port.atomic(&backend::Atomic { peer, word, operation, result, token })
                })?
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
        unsafe { store(self.word.local().start(), old) };
        true
    }
}

/// Stores an old value where the caller wants it, unless `to` is null.
///
/// # Safety
/// Then 8 bytes may be written there.
#[inline(always)]
pub unsafe fn store(to: *mut u8, old: u64) {
    if !to.is_null() {
        // SAFETY: the caller's.
        unsafe { to.cast::<u64>().write_unaligned(old) };
    }
}

/// Where an old value goes: null for nowhere. Gives nothing if the span is too short.
pub fn result_place(result: Option<Span<'_>>) -> Option<*mut u8> {
    result.map_or(Some(std::ptr::null_mut()), |to| (to.len >= 8).then_some(to.start))
}

/// Runs it with this CPU, if the word is aligned, and [stores](store) the old value in `result`.
///
/// # Safety
/// The 8 bytes at `word` may be written, and so may those at `result` unless it is null.
#[inline(always)]
pub unsafe fn apply(word: *mut u8, op: AtomicOp, result: *mut u8) -> Option<u64> {
    let word = Some(word.cast::<u64>()).filter(|word| word.is_aligned())?;
    // SAFETY: the caller's, and it is aligned.
    unsafe { Some(op.apply(AtomicU64::from_ptr(word))).inspect(|&old| store(result, old)) }
}

/// Whether the peer's CPU runs the atomics on what is not mapped.
pub fn is_software(link: &Link, transport: &mut Transport) -> bool {
    link.device(transport).is_none_or(|net| !net.runs_atomics())
}

/// Asks that CPU.
#[inline(always)]
pub fn command(word: Extent<'_>, op: AtomicOp, channel: &mut Channel) -> Try<Awaited> {
    Path::SoftwareAtomic.taken();
    channel.command(Control::Atomic { handle: word.rkey.handle(), offset: word.offset, op })?;
    channel.stats.count(Stat::Software);
    Ok(Awaited::Value { to: word.local })
}

/// The target's side of that. It gives nothing unless the word is aligned and in a live region.
pub fn serve(handle: u64, offset: u64, op: AtomicOp, regions: &Accessor) -> Option<u64> {
    // SAFETY: the accessor checks the word, and keeps its region from being released.
    regions.with(handle, offset, 8, |word| unsafe { apply(word, op, std::ptr::null_mut()) })?
}
