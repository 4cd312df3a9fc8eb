//! Puts and gets whose bytes go straight to their place.
//!
//! Each fragment takes the best way that there is: a plain copy through mapped memory, the device,
//! or *software RMA*, a command that the target's CPU carries out.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use smallvec::SmallVec;

use super::segment::{Extent, Local, Segment};
use super::{overlap, packed};
use crate::Data;
use crate::backend::{Capabilities, LocalPlace, Port, Read, Report, Write};
use crate::counters::Stat;
use crate::coverage::Path;
use crate::engine::channel::{Channel, Stop, Try};
use crate::engine::context::Context;
use crate::engine::inflight::{Awaited, Owner};
use crate::engine::readers::KERNEL_READS;
use crate::engine::transport::{Link, Net, SLOT_BYTES, Transport, piece};
use crate::memory::{Span, copy};
use crate::regions::Accessor;
use crate::ring::cells;
use crate::shape::{Cursor, Direction};
use crate::wire::control::{NAMELESS, UNANSWERED};
use crate::wire::ledger::{GENERAL_HEAD, SHORT_HEAD};
use crate::wire::{Bulk, Carriage, Control, MAX_PAYLOAD};

/// The longest put or accumulate without ids that ends as soon as its command is written.
pub const NAMELESS_BYTES: usize = 16 << 10;
/// How many bytes of mapped parts count as one fragment.
const MAPPED_FRAGMENT: usize = 256 << 10;

/// What comes behind a transfer's bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sequel {
    Nothing,
    /// Not even a local id, and it is short.
    Nameless,
    RemoteId,
    /// An atomic, once they are visible.
    Signal,
}

/// An open put or get.
pub struct Transfer {
    direction: Direction,
    sequel: Sequel,
    segments: SmallVec<[Segment; 1]>,
    /// How many segments' keys are resolved.
    resolved: usize,
    /// The segment that is being issued, and how much of it has been.
    segment: usize,
    cursor: Cursor,
    /// Whether the payload travels in the record of its remote id.
    eager: bool,
    /// Where in the control ring its last software write ended.
    written_until: Option<u64>,
}

/// The length of a fragment that was issued, and what it waits for.
type Issued = (usize, Option<Awaited>);

/// What a put's software writes have in common.
type Writes<'a> = (Sequel, &'a mut Option<u64>);

impl Transfer {
    pub fn new(direction: Direction, sequel: Sequel, segments: SmallVec<[Segment; 1]>) -> Self {
        let (resolved, segment, cursor, eager, written_until) = Default::default();
        Self { direction, sequel, segments, resolved, segment, cursor, eager, written_until }
    }

    pub fn direction(&self) -> Direction {
        self.direction
    }

    pub fn sequel(&self) -> Sequel {
        self.sequel
    }

    pub fn segments(&mut self) -> &mut [Segment] {
        &mut self.segments
    }

    /// Its length if it is a put that may be eager, should the region be so reached.
    pub fn eager_len(&self) -> Option<usize> {
        let [segment] = &self.segments[..] else { return None };
        let named_put = (self.direction, self.sequel) == (Direction::Put, Sequel::RemoteId);
        let is_whole = named_put && segment.shape().is_none();
        Some(segment.len()).filter(|len| is_whole && (1..=MAX_PAYLOAD).contains(len))
    }

    pub fn is_nameless(&self) -> bool {
        self.sequel == Sequel::Nameless
    }

    /// Whether it has begun to move bytes, and so can go on while fragments are under way.
    pub fn has_begun(&self) -> bool {
        self.segment > 0 || self.cursor.done > 0
    }

    /// Checks every segment before any is issued, so that a bad one changes nothing.
    pub fn resolve(&mut self, op: usize, channel: &mut Channel, cx: &mut Context) -> Try {
        while let Some(segment) = self.segments.get_mut(self.resolved) {
            segment.resolve(op, channel, cx)?;
            self.resolved += 1;
        }
        Ok(())
    }

    /// Leaves the payload to the record, if it is short and the ledger can spare the room beside
    /// what is `reserved`. Says whether it did.
    pub fn go_eager(&mut self, reserved: u64, link: &mut Link, spare: usize) -> bool {
        self.eager = self.eager_len().is_some_and(|len| {
            self.segments[0].rest(0).is_some_and(|all| len <= all.rkey.eager_limit())
                && (spare == 0
                    || SHORT_HEAD + len <= GENERAL_HEAD
                    || link.has_ledger_room(reserved + cells(spare)))
        });
        self.eager
    }

    /// Issues fragments of operation `op`, no more than `budget`, until all have been.
    pub fn issue(
        &mut self,
        op: usize,
        budget: &mut usize,
        channel: &mut Channel,
        cx: &mut Context,
    ) -> Try {
        if channel.rank() == cx.env.rank
            && !self.has_begun()
            && overlap::is_possible(&self.segments)
        {
            self.segment = self.segments.len();
            cx.scheduler.note_activity();
            return Ok(overlap::transfer(&self.segments, self.direction, cx)?);
        }
        while let Some(segment) = self.segments.get(self.segment) {
            let all = segment.live_rest(0, channel)?;
            *budget = budget.checked_sub(1).ok_or(Stop::Blocked)?;
            let (direction, cursor) = (self.direction, &mut self.cursor);
            let writes = (self.sequel, &mut self.written_until);
            let awaited = match (segment.shape(), all.rkey.mapped(all.offset)) {
                _ if all.len == 0 => None,
                (None, _) => {
                    let rest = segment.live_rest(cursor.done, channel)?;
                    let (len, awaited) = issue_one(rest, direction, writes, channel, cx)?;
                    cursor.done += len;
                    awaited
                }
                (Some(shape), Some(mapped)) => {
                    let end = all.len.min(cursor.done + MAPPED_FRAGMENT);
                    while cursor.done < end {
                        let run = cursor.take(shape, usize::MAX, MAPPED_FRAGMENT);
                        // SAFETY: the parts were checked against both sides.
                        unsafe {
                            packed::copy_run(
                                run,
                                [all.local, mapped],
                                direction,
                                &mut channel.link,
                                &cx.transport,
                            )
                        };
                    }
                    fence(Acquire);
                    None
                }
                (Some(shape), None)
                    if !packed::is_worth_it(shape.mean_len(), &channel.link, &cx.transport) =>
                {
                    let part = { *cursor }.take(shape, 1, usize::MAX).first;
                    let (len, awaited) = issue_one(all.part(part), direction, writes, channel, cx)?;
                    cursor.take(shape, 1, len);
                    awaited
                }
                (Some(shape), None) if direction == Direction::Get => {
                    let (segment, start) = (self.segment, *cursor);
                    let left = packed::ask(all, shape, cursor, channel)?;
                    channel.stats.add(Stat::Software, usize::from(start.done == 0));
                    Some(Awaited::Parts { segment, cursor: start, left })
                }
                (Some(shape), None) => {
                    let (number, mut inline) =
                        (number_for(self.sequel, channel)?, MaybeUninit::uninit());
                    let bulk = packed::pack(
                        (all, shape, cursor),
                        &mut inline,
                        channel,
                        &mut cx.transport,
                    )?;
                    let scatter = Control::Scatter { handle: all.rkey.handle(), bulk };
                    send_write(
                        (scatter, bulk),
                        (cursor.done == all.len).then_some(number),
                        writes.1,
                        channel,
                        cx,
                    )
                }
            };
            awaited.into_iter().for_each(|awaited| channel.inflight.insert(Owner::Op(op), awaited));
            cx.scheduler.note_activity();
            if self.cursor.done == all.len {
                (self.segment, self.cursor) = (self.segment + 1, Cursor::default());
            }
        }
        Ok(())
    }

    /// How the bytes get to their place, for the record of its remote id.
    pub fn carriage(&self) -> Carriage<'_> {
        match (self.segments.first().filter(|_| self.eager), self.written_until) {
            (Some(segment), _) => match segment.rest(0) {
                Some(all) => Carriage::Eager(all.bytes(), all.offset),
                None => Carriage::Placed,
            },
            (None, position) => position.map_or(Carriage::Placed, Carriage::AfterControl),
        }
    }

    /// Takes in the next packed bytes of a get, which has at least so many left from `cursor` on.
    pub fn take_parts(&mut self, segment: usize, cursor: &mut Cursor, bytes: Span<'_>) {
        let (local, segment) = (self.segments[segment].local().start(), &self.segments[segment]);
        // SAFETY: the operation holds the destination, in which the parts lie.
        segment.shape().inspect(|shape| unsafe { packed::unpack(bytes, shape, cursor, local) });
    }

    /// What a get has fetched in place of a plain slice.
    pub fn take_landing(&mut self) -> Data {
        match self.segments.first_mut().map(Segment::local) {
            Some(Local::Landing(room)) => std::mem::take(room).into(),
            _ => Data::new(),
        }
    }
}

/// Issues the next fragment of contiguous bytes.
fn issue_one(
    rest: Extent<'_>,
    direction: Direction,
    writes: Writes<'_>,
    channel: &mut Channel,
    cx: &mut Context,
) -> Try<Issued> {
    match direction {
        Direction::Put => write(rest, writes, channel, cx),
        Direction::Get if read_by_cpu(rest, &mut channel.link, &mut cx.transport) => {
            Ok((rest.len, None))
        }
        Direction::Get => {
            read(rest, channel, &mut cx.transport).map(|(len, awaited)| (len, Some(awaited)))
        }
    }
}

/// Whether a nameless put of `len` bytes, which are not mapped, is a command. Where a post is costly,
/// those are coalesced. On a card a put needs no CPU at the target, and stays so.
#[inline(always)]
pub fn is_command(len: usize, link: &Link, via: &Transport) -> bool {
    !link.is_direct() || (link.is_costly(via) && (len <= MAX_PAYLOAD || link.bounces(len, via)))
}

fn write(
    rest: Extent<'_>,
    (sequel, written_until): Writes<'_>,
    channel: &mut Channel,
    cx: &mut Context,
) -> Try<Issued> {
    let via = &mut cx.transport;
    if let Some(to) = rest.rkey.mapped(rest.offset) {
        Path::MappedWrite.taken();
        // SAFETY: the extent is inside the mapping.
        unsafe { channel.link.copy_out(rest.bytes(), to, via) };
        return Ok((rest.len, None));
    }
    if sequel == Sequel::Nameless && rest.len > 256 && channel.link.is_costly(via) {
        channel.link.widen(via);
    }
    let streams = sequel == Sequel::Nameless && is_command(rest.len, &channel.link, via);
    if let Some(net) = channel.link.direct_device(via).filter(|_| !streams) {
        return write_by_device(rest, sequel == Sequel::Signal && net.runs_atomics(), channel, net);
    }
    channel.widen(rest.len, via);
    let number = number_for(sequel, channel)?;
    let bulk = channel.pack(2, rest.bytes(), 1, via).ok_or(Stop::Blocked)?;
    if let Bulk::Inline(_) = bulk { Path::SoftwareWrite } else { Path::BouncedWrite }.taken();
    let write = Control::Write { handle: rest.rkey.handle(), offset: rest.offset, bulk };
    let last = (bulk.len() == rest.len).then_some(number);
    Ok((bulk.len(), send_write((write, bulk), last, written_until, channel, cx)))
}

/// The number for the last command of a put. A remote id is delivered only after the copy, and its key is
/// checked then. Without one, the reply says that the bytes are in place, or that the region has gone.
pub fn number_for(sequel: Sequel, channel: &Channel) -> Try<u32> {
    match sequel {
        Sequel::RemoteId => Ok(UNANSWERED),
        Sequel::Nameless => Ok(NAMELESS),
        _ => channel.command_number(),
    }
}

/// Publishes a command whose bytes were just packed. The `last` of its segment has a number.
pub fn send_write(
    (command, bulk): (Control<'_>, Bulk<'_>),
    last: Option<u32>,
    written_until: &mut Option<u64>,
    channel: &mut Channel,
    cx: &mut Context,
) -> Option<Awaited> {
    channel.send_packed(command, last.unwrap_or(UNANSWERED), last.is_none().then_some(bulk), cx);
    if written_until.replace(channel.link.rings.control_out.written()).is_none() {
        channel.stats.count(Stat::Software);
    }
    match last {
        None | Some(UNANSWERED) => channel.count_write(),
        Some(NAMELESS) => channel.count_nameless(cx),
        Some(_) => return Some(Awaited::Ack),
    }
    None
}

/// If a device's atomic `signals` the put, its bytes must have been delivered by then.
fn write_by_device(
    rest: Extent<'_>,
    signals: bool,
    channel: &mut Channel,
    net: &mut Net,
) -> Try<Issued> {
    let Capabilities { max_transfer, inline, costly_posts, .. } = *net.can();
    let ordered = net.can().follows(rest.len);
    let mut len = max_transfer.min(if costly_posts { piece(rest.len) } else { rest.len });
    let (peer, to) = (channel.rank(), rest.rkey.device(rest.offset));
    let (delivered, mut staged) = (signals || !ordered, None);
    let from = match rest.memory {
        Some(memory) => memory.local(net.env().index, rest.local),
        None if len <= inline => LocalPlace { address: rest.local, key: [0; 2] },
        None => {
            Path::StagedWrite.taken();
            len = len.min(SLOT_BYTES);
            let place = staged.insert(channel.stage(net)?).place;
            // SAFETY: the slot is ours, and long enough.
            unsafe { copy(rest.local, place.address, len) };
            place
        }
    };
    let write = |report| Write { peer, from, to, len, immediate: None, report };
    let mut awaited = None;
    if len <= inline && !delivered && staged.is_none() {
        Path::InlineWrite.taken();
        // The port copies so short a source, so no report is asked for. A failure loses the peer.
        // SAFETY: an inline source need only outlive the call.
        unsafe { net.port_mut().write(&write(Report::Never)) }?;
    } else {
        Path::DeviceWrite.taken();
        let report = if delivered { Report::Delivered } else { Report::SourceFree };
        // SAFETY: the operation holds the memory, or the slot, until the report.
        let post = |port: &mut dyn Port, token| unsafe { port.write(&write(report(token))) };
        awaited = Some(channel.post(net, Awaited::Transfer { staged, copy_out: None }, post)?);
    }
    if ordered {
        channel.count_write();
    }
    Ok((len, awaited))
}

/// Makes all of a get with this CPU, if it can: from mapped memory, or through the kernel.
#[inline(always)]
pub fn read_by_cpu(all: Extent<'_>, link: &mut Link, via: &mut Transport) -> bool {
    let Some(from) = all.rkey.mapped(all.offset) else {
        // SAFETY: a get's local bytes may be written.
        let read = KERNEL_READS.contains(&all.len)
            && unsafe {
                link.read_through_kernel((all.rkey, all.offset), (all.local, all.len), via)
            };
        return read.then(|| Path::KernelRead.taken()).is_some();
    };
    Path::MappedRead.taken();
    // SAFETY: as above, and the extent is inside the mapping.
    unsafe { copy(from, all.local, all.len) };
    // What is read after this get has ended is no older than what it read.
    fence(Acquire);
    true
}

/// Whether a device reads all of an extent at once, and in place.
pub fn is_one_read(all: Extent<'_>, can: &Capabilities) -> bool {
    let addresses = all.rkey.device(all.offset).address as usize | all.local.addr() | all.len;
    all.memory.is_some()
        && !all.rkey.is_served()
        && all.len <= can.max_transfer
        && addresses & (can.read_alignment - 1) == 0
}

/// Issues the next fragment of a get. Without a device, that is all of it.
#[inline(always)]
pub fn read(rest: Extent<'_>, channel: &mut Channel, via: &mut Transport) -> Try<(usize, Awaited)> {
    let mut len = rest.len;
    if let Some(net) = channel.link.direct_device(via).filter(|_| !rest.rkey.is_served()) {
        // The target's CPU serves the ragged ends that the device cannot read.
        let below = net.can().read_alignment - 1;
        match (rest.rkey.device(rest.offset).address as usize).wrapping_neg() & below {
            0 if len > below => return read_by_device(rest, channel, net),
            0 => {}
            head => len = len.min(head),
        }
        Path::RaggedRead.taken();
    }
    Path::SoftwareRead.taken();
    channel.command(Control::Read { handle: rest.rkey.handle(), offset: rest.offset, len })?;
    channel.stats.count(Stat::Software);
    Ok((len, Awaited::Data { to: rest.local, left: len }))
}

fn read_by_device(rest: Extent<'_>, channel: &mut Channel, net: &mut Net) -> Try<(usize, Awaited)> {
    let (below, most) = (net.can().read_alignment - 1, net.can().max_transfer);
    let direct = rest.memory.filter(|_| rest.local.addr() & below == 0);
    let len = rest.len.min(most).min(if direct.is_some() { most } else { SLOT_BYTES }) & !below;
    if direct.is_some() { Path::DeviceRead } else { Path::StagedRead }.taken();
    let (to, staged) = match direct {
        Some(memory) => (memory.local(net.env().index, rest.local), None),
        None => channel.stage(net).map(|staged| (staged.place, Some(staged)))?,
    };
    let awaited = Awaited::Transfer { staged, copy_out: staged.map(|_| (rest.local, len)) };
    let (peer, from) = (channel.rank(), rest.rkey.device(rest.offset));
    // SAFETY: the operation holds the memory, or the slot, until the report.
    let posted = channel.post(net, awaited, |port, token| unsafe {
        port.read(&Read { peer, from, to, len, token })
    });
    Ok((len, posted?))
}

/// Takes in the next bytes of a software read that has `left` to come at `to`, unless they are more.
///
/// # Safety
/// Those bytes may be written.
#[inline(always)]
pub unsafe fn take_data(bytes: Span<'_>, to: &mut *mut u8, left: &mut usize) -> Option<()> {
    *left = left.checked_sub(bytes.len)?;
    // SAFETY: the caller's.
    unsafe { bytes.copy_from_neighbour(*to) };
    *to = to.wrapping_add(bytes.len);
    Some(())
}

/// The target's side of a software write. Returns false if it names no live region.
pub fn serve_write(bytes: Span<'_>, handle: u64, offset: u64, regions: &Accessor) -> bool {
    // SAFETY: the accessor checks the destination.
    regions.with(handle, offset, bytes.len, |to| unsafe { bytes.copy_from_neighbour(to) }).is_some()
}

/// The target's side of a software read: sends its next fragment, and returns that one's length.
/// The outer `None` means no room, and the inner one no such region.
#[inline(always)]
pub fn serve_read(
    number: u32,
    (handle, offset, left): (u64, u64, usize),
    channel: &mut Channel,
    cx: &mut Context,
) -> Option<Option<usize>> {
    // The reader waits for the last fragment's two copies in turn, so a read ends in short ones.
    let len = if left <= 64 << 10 { left.min(16 << 10) } else { left };
    channel.widen(left, &mut cx.transport);
    let Some(source) = cx.regions.open(handle, offset, len) else { return Some(None) };
    // SAFETY: the accessor has checked them, and keeps the region from being released.
    let bulk =
        channel.pack(0, unsafe { Span::of_raw(source.start, len, None) }, 1, &cx.transport)?;
    Control::Data(bulk).write(&mut channel.link.rings.control_out, number);
    drop(source);
    channel.link.announce(&mut cx.transport);
    Some(Some(bulk.len()))
}
