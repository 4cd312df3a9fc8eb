//! Accumulates: a reduction of an array with one at the target, atomic element by element.
//!
//! A CPU does that under the target's [lock](crate::exclusion): this one on mapped memory, and otherwise the
//! target's. Where a device runs the job's atomics, 64-bit integers have to go one by one.

use super::amo;
use super::rma::{Sequel, number_for, send_write};
use super::segment::{Extent, Segment};
use crate::atomic::update;
use crate::backend::{Atomics, DeviceAtomic};
use crate::coverage::Path;
use crate::engine::channel::{Channel, Stop, Try};
use crate::engine::context::Context;
use crate::engine::inflight::{Awaited, Owner};
use crate::engine::transport::Net;
use crate::exclusion::Pass;
use crate::memory::Span;
use crate::number::{Element, NumberType, Operands, Operator, Reduction};
use crate::wire::Control;
use crate::{Result, error};

/// The most bytes for which the lock is held at a time.
pub const CHUNK: usize = 128 << 10;
/// Fewer elements do not switch the lock on.
const MANY: usize = 8;

pub type Arithmetic = (NumberType, Reduction);

/// Fails unless an accumulate can do that to `len` bytes at `address`.
#[inline]
pub fn check((number, reduction): Arithmetic, address: u64, len: usize) -> Result<()> {
    let size = number.size();
    Operator { element: Element::Plain(number), reduction }.check()?;
    Err(if size > 8 {
        error!(InvalidArgument, "an accumulate takes numbers of up to 64 bits, not {number:?}")
    } else if len & (size - 1) != 0 {
        error!(InvalidArgument, "{len} bytes are no whole number of {number:?}")
    } else if address as usize & (size - 1) != 0 {
        error!(
            InvalidArgument,
            "an accumulate needs elements aligned to {size} bytes, and {address:#x} is not"
        )
    } else {
        return Ok(());
    })
}

fn is_device_word(number: NumberType, net: Option<&Net>) -> bool {
    matches!(number, NumberType::I64 | NumberType::U64) && net.is_some_and(Net::runs_atomics)
}

/// What becomes of the element `old` with the one at `from`.
///
/// # Safety
/// That may be read.
unsafe fn outcome((number, reduction): Arithmetic, old: u64, from: *const u8) -> u64 {
    let (mut bytes, len) = (old.to_ne_bytes(), number.size());
    let result = bytes[if cfg!(target_endian = "big") { 8 - len } else { 0 }..].as_mut_ptr();
    // SAFETY: the caller's.
    unsafe { number.combine(reduction, Operands { lower: result, higher: from, result, len }) };
    u64::from_ne_bytes(bytes)
}

/// Does it with this CPU, unless the lock stays taken.
///
/// # Safety
/// It has passed [`check`], and the bytes at `to`, whose lock that is, may be written.
pub unsafe fn apply(
    op: Arithmetic,
    from: Span<'_>,
    to: *mut u8,
    pass: Pass,
    cx: &Context,
) -> Option<()> {
    let ((number, reduction), host, len) = (op, &*cx.env.host, from.len);
    let all = Operands { lower: to, higher: from.start(), result: to, len };
    let locks = (len >= MANY * number.size() || pass.is_on())
        && !is_device_word(number, cx.transport.net());
    // SAFETY: the caller's.
    let at_once =
        locks.then(|| pass.locked(false, host, || unsafe { number.combine(reduction, all) }));
    at_once.flatten().or_else(|| {
        Path::ElementByElement.taken();
        // SAFETY: the caller's.
        let each = |at| unsafe {
            update(to.add(at), number.size(), |old| outcome(op, old, from.start().add(at)))
        };
        pass.atomically(host, || (0..len).step_by(number.size()).for_each(|at| _ = each(at)))
    })
}

/// The target's side of a command. The outer `None` means that the lock is taken. Says whether the
/// elements are aligned in a live region.
pub fn serve(
    (handle, offset): (u64, u64),
    op: Arithmetic,
    bytes: Span<'_>,
    cx: &Context,
) -> Option<bool> {
    let to = cx.regions.open(handle, offset, bytes.len);
    let fits =
        |start: *mut u8| op.0.size() <= 8 && (start.addr() | bytes.len) & (op.0.size() - 1) == 0;
    let Some(to) = to.filter(|to| fits(to.start)) else { return Some(false) };
    // SAFETY: the accessor has checked them, and keeps their region from being released.
    unsafe { apply(op, bytes, to.start, cx.regions.pass, cx) }.map(|()| true)
}

/// An open accumulate.
pub struct Accumulate {
    array: Segment,
    op: Arithmetic,
    sequel: Sequel,
    done: usize,
    /// What the device's compare-swap expects of the element, if it takes those.
    guess: Option<u64>,
    written_until: Option<u64>,
}

impl Accumulate {
    pub fn new(array: Segment, op: Arithmetic, nameless: bool) -> Self {
        let sequel = if nameless { Sequel::Nameless } else { Sequel::Nothing };
        Self { array, op, sequel, done: 0, guess: None, written_until: None }
    }

    pub fn op(&self) -> Arithmetic {
        self.op
    }

    pub fn array(&mut self) -> &mut Segment {
        &mut self.array
    }

    pub fn is_nameless(&self) -> bool {
        self.sequel == Sequel::Nameless
    }

    /// Whether it can go on while fragments are under way.
    pub fn streams(&self) -> bool {
        self.done > 0 && self.guess.is_none()
    }

    /// Whether the peer's CPU does it, if the array is not mapped.
    pub fn is_software(number: NumberType, channel: &Channel, cx: &mut Context) -> bool {
        let net = channel
            .link
            .device(&mut cx.transport)
            .filter(|net| net.can().atomics == Atomics::Device);
        !is_device_word(number, net.as_deref())
    }

    /// Issues fragments of operation `op`, no more than `budget`, until all have been.
    pub fn issue(
        &mut self,
        op: usize,
        budget: &mut usize,
        channel: &mut Channel,
        cx: &mut Context,
    ) -> Try {
        self.array.resolve(op, channel, cx)?;
        while self.done < self.array.len() {
            let rest = self.array.live_rest(self.done, channel)?;
            *budget = budget.checked_sub(1).ok_or(Stop::Blocked)?;
            let (len, awaited) = if let Some(to) = rest.rkey.mapped(rest.offset) {
                let from = rest.bytes().split_at(CHUNK).0;
                // SAFETY: the post was checked, and the bytes are inside the mapping.
                unsafe { apply(self.op, from, to, channel.link.pass, cx) }.ok_or(Stop::Blocked)?;
                (from.len, None)
            } else if Self::is_software(self.op.0, channel, cx) {
                channel.widen(rest.len, &mut cx.transport);
                let bytes = rest.bytes().split_at(channel.link.fragment_of(self.array.len())).0;
                let number = number_for(self.sequel, channel)?;
                let bulk =
                    channel.pack(3, bytes, self.op.0.size(), &cx.transport).ok_or(Stop::Blocked)?;
                let command = Control::Accumulate {
                    handle: rest.rkey.handle(),
                    offset: rest.offset,
                    op: self.op,
                    bulk,
                };
                Path::SoftwareAccumulate.taken();
                let last = (bulk.len() == rest.len).then_some(number);
                (
                    bulk.len(),
                    send_write((command, bulk), last, &mut self.written_until, channel, cx),
                )
            } else {
                let expected = (self.op.1 != Reduction::Sum).then(|| *self.guess.get_or_insert(0));
                (
                    if expected.is_some() { 0 } else { 8 },
                    Some(post(rest, self.op, expected, channel, cx)?),
                )
            };
            awaited.into_iter().for_each(|awaited| channel.inflight.insert(Owner::Op(op), awaited));
            cx.scheduler.note_activity();
            self.done += len;
            if self.guess.is_some() {
                return Err(Stop::Blocked);
            }
        }
        Ok(())
    }

    /// Takes the old value that the device found. A compare-swap that has missed is issued again.
    pub fn take_from_device(&mut self, old: u64) {
        if let Some(guess) = &mut self.guess {
            // SAFETY: the operation holds the element.
            let changes =
                unsafe { outcome(self.op, old, self.array.local().start().add(self.done)) } != old;
            self.done += if std::mem::replace(guess, old) == old || !changes { 8 } else { 0 };
        }
    }
}

/// Gives the device the next element: as a sum, or as a compare-swap of what is `expected`.
fn post(
    rest: Extent<'_>,
    op: Arithmetic,
    expected: Option<u64>,
    channel: &Channel,
    cx: &mut Context,
) -> Try<Awaited> {
    Path::DeviceAccumulate.taken();
    // SAFETY: the operation holds the element.
    let new = unsafe { outcome(op, expected.unwrap_or(0), rest.local) };
    let operation = expected.map_or(DeviceAtomic::FetchAdd(new), |expected| {
        DeviceAtomic::CompareSwap { expected, new }
    });
    amo::post(
        rest,
        operation,
        channel,
        channel.link.device(&mut cx.transport).ok_or(Stop::Blocked)?,
    )
}
