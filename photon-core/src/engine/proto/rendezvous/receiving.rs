//! The receiver's side.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::backend::Access;
use crate::coverage::Path;
use crate::engine::channel::Channel;
use crate::engine::context::Context;
use crate::engine::mail::Report;
use crate::engine::transport::Job;
use crate::memcheck::mark_written;
use crate::memory::{Memory, Span};
use crate::number::{Operands, Operator};
use crate::wire::{Control, Offer};
use crate::{Error, Result, error};

/// The most bytes that one call pulls.
const ROUND: usize = 2 << 20;
/// From this length on, the sender is asked to write half. It starts later, by about so many bytes.
const SHARED_FROM: usize = 48 << 10;
const HEAD_START: usize = 16 << 10;

/// Reduces what arrives with bytes that are here.
#[derive(Clone, Copy)]
pub struct Fold {
    pub operator: Operator,
    pub with: *const u8,
    /// Whether what arrives is from lower ranks.
    pub from_lower: bool,
}

/// Where a transfer's bytes go.
#[derive(Clone, Copy)]
pub struct Sink {
    /// Null for nowhere.
    pub to: *mut u8,
    pub fold: Option<Fold>,
}

impl Sink {
    pub const NOWHERE: Self = Self::at(std::ptr::null_mut());

    pub const fn at(to: *mut u8) -> Self {
        Self { to, fold: None }
    }

    /// Takes in the bytes at `offset`.
    ///
    /// # Safety
    /// The sink has room for them.
    #[inline(always)]
    pub unsafe fn take(&self, offset: usize, bytes: Span<'_>) -> Result<()> {
        let (result, len) = (self.to.wrapping_add(offset), bytes.len);
        match &self.fold {
            _ if self.to.is_null() || len == 0 => {}
            // SAFETY: the caller's.
            None => unsafe { bytes.copy_from_neighbour(result) },
            Some(Fold { operator, with, from_lower }) => {
                let both = [bytes.start().cast_const(), with.wrapping_add(offset)];
                let [lower, higher] = if *from_lower { both } else { [both[1], both[0]] };
                // SAFETY: the caller's.
                if !unsafe { operator.apply(Operands { lower, higher, result, len }) } {
                    return Err(panicked());
                }
            }
        }
        Ok(())
    }
}

#[cold]
fn panicked() -> Error {
    error!(InvalidArgument, "the program's own reduction has panicked")
}

/// Who waits for a transfer's end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Taker {
    /// Whoever [asks](Receiving::take_ended).
    Inbox,
    /// The running collective of this group, which is also told this word.
    Group(u64, u64),
    Nobody,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Pulling,
    /// This side has read the bytes up to a job, or has failed to, and the sender has the job.
    Sharing {
        read: Option<usize>,
        job: usize,
    },
    /// The sender has yet to be asked.
    Clearing,
    Awaiting,
}

struct Incoming {
    offer: Offer,
    sink: Sink,
    taker: Taker,
    stage: Stage,
    taken: usize,
    /// The sink's registration, if it has one, and whether that is only for this transfer.
    memory: Option<Arc<Memory>>,
    error: Option<Error>,
}

#[derive(Default)]
pub struct Receiving {
    open: VecDeque<Incoming>,
    /// Streams that have come unasked and have no sink yet, with their bytes so far.
    early: Vec<(Offer, Vec<u8>)>,
    /// The offers whose FIN has yet to leave.
    fins: Vec<u32>,
    ended: Vec<(u32, Result<()>)>,
}

impl Receiving {
    pub fn is_idle(&self) -> bool {
        self.open.is_empty() && self.fins.is_empty()
    }

    /// Whether a transfer is open for the collective of that group.
    pub fn has_for(&self, key: u64) -> bool {
        self.open
            .iter()
            .any(|transfer| matches!(transfer.taker, Taker::Group(its, _) if its == key))
    }

    /// Whether it has nothing to do until a record comes.
    pub fn only_waits(&self) -> bool {
        self.fins.is_empty() && self.open.iter().all(|transfer| transfer.stage == Stage::Awaiting)
    }

    /// Starts to fetch an offer's bytes.
    ///
    /// # Safety
    /// The sink has room for them, in `memory` if there is that, until the transfer has ended.
    pub unsafe fn accept(
        &mut self,
        offer: Offer,
        sink: Sink,
        memory: Option<Arc<Memory>>,
        taker: Taker,
    ) {
        self.open.push_back(Incoming {
            offer,
            sink,
            taker,
            stage: Stage::Pulling,
            taken: 0,
            memory,
            error: None,
        });
    }

    /// Tells the sender that an offer's bytes are not wanted.
    pub fn decline(&mut self, offer: Offer) {
        self.fins.push(offer.number);
    }

    /// Keeps a stream that comes unasked, until it is [claimed](Self::claim).
    pub fn expect_stream(&mut self, offer: Offer) {
        self.early.push((offer, Vec::new()));
    }

    /// # Safety
    /// As for [`accept`](Self::accept).
    pub unsafe fn claim(&mut self, number: u32, sink: Sink, taker: Taker) {
        let Some(at) = self.early.iter().position(|(offer, _)| offer.number == number) else {
            return;
        };
        let (offer, bytes) = self.early.swap_remove(at);
        // SAFETY: the caller's.
        let error = unsafe { sink.take(0, Span::of_slice(&bytes)) }.err();
        let (stage, taken) = (Stage::Awaiting, bytes.len());
        self.open.push_back(Incoming { offer, sink, taker, stage, taken, memory: None, error });
    }

    /// Takes in the next bytes of a stream, or with `None` the news that the rest was written straight to
    /// its place. Gives nothing if no peer can have meant that.
    pub fn take_bytes(&mut self, number: u32, bytes: Option<Span<'_>>) -> Option<()> {
        let Some(transfer) = self.open.iter_mut().find(|it| it.offer.number == number) else {
            let (offer, early) = self.early.iter_mut().find(|(offer, _)| offer.number == number)?;
            let bytes = bytes.filter(|bytes| early.len() + bytes.len <= offer.len)?;
            Path::EarlyStream.taken();
            early.reserve_exact(offer.len - early.len());
            // SAFETY: the sender leaves them alone.
            early.extend_from_slice(unsafe { bytes.as_slice() });
            return Some(());
        };
        let left = transfer.offer.len - transfer.taken;
        (transfer.stage == Stage::Awaiting).then_some(())?;
        let bytes = match bytes {
            Some(bytes) => bytes,
            None if transfer.sink.fold.is_none() => {
                return transfer.memory.is_some().then(|| transfer.taken += left);
            }
            // SAFETY: the device has written them there.
            None => transfer.memory.as_ref().map(|_| unsafe {
                Span::of_raw(transfer.sink.to.add(transfer.taken), left, None)
            })?,
        };
        (bytes.len <= left).then_some(())?;
        // SAFETY: the sink has room for the whole offer.
        if let Err(error) = unsafe { transfer.sink.take(transfer.taken, bytes) } {
            (transfer.error, transfer.sink) = (Some(error), Sink::NOWHERE);
        }
        transfer.taken += bytes.len;
        Some(())
    }

    pub fn has_ended(&self, number: u32) -> bool {
        self.ended.iter().any(|ended| ended.0 == number)
    }

    /// The outcome of a transfer for the inbox, once.
    pub fn take_ended(&mut self, number: u32) -> Option<Result<()>> {
        Some(self.ended.swap_remove(self.ended.iter().position(|ended| ended.0 == number)?).1)
    }

    /// Takes every transfer as far as it goes now. Unless this side `sends` too, the peer may help.
    #[inline(never)]
    pub fn advance(&mut self, sends: bool, channel: &mut Channel, cx: &mut Context) {
        // The board has room for one job, so transfers pull in turn.
        let (mut index, mut pulls) = (0, true);
        while let Some(transfer) = self.open.get_mut(index) {
            if channel.gone().is_none() {
                if matches!(transfer.stage, Stage::Pulling | Stage::Sharing { .. })
                    && std::mem::take(&mut pulls)
                {
                    pulls = transfer.pull(!sends, channel, cx);
                }
                transfer.ask(channel, cx);
            }
            let whole = transfer.taken == transfer.offer.len;
            if !whole && channel.gone().is_none() {
                index += 1;
                continue;
            }
            let Some(Incoming { offer, taker, stage, error, .. }) = self.open.remove(index) else {
                break;
            };
            self.fins.extend((stage == Stage::Pulling).then_some(offer.number));
            let error = error.or_else(|| channel.gone().filter(|_| !whole).cloned());
            match taker {
                Taker::Inbox => self.ended.push((offer.number, error.map_or(Ok(()), Err))),
                Taker::Group(key, word) => cx.mail.report(
                    key,
                    error.map_or(Report::Received(word), Report::Failed),
                    &mut cx.scheduler,
                ),
                Taker::Nobody => {}
            }
            cx.scheduler.note_activity();
        }
        let is_over = |channel: &mut Channel, number| {
            channel.gone().is_some()
                || (channel.link.is_open() && channel.send(Control::Fin, number))
        };
        self.fins.retain(|&number| !is_over(channel, number));
    }

    /// Waits until the neighbour no longer writes to a sink. It comes before the link is closed.
    pub fn recall(&mut self, channel: &Channel, cx: &mut Context) {
        let shared = self.open.iter().find(|it| matches!(it.stage, Stage::Sharing { .. }));
        let Some((transfer, board)) = shared.zip(channel.link.inbound_board()) else { return };
        // While its source can be read, the neighbour lives, and will go on with its write.
        let mut lives = || {
            let (port, at) = (channel.link.kernel(&mut cx.transport), transfer.offer.address);
            // SAFETY: it reads one byte.
            port.is_some_and(|port| unsafe { port.read(channel.rank(), at, &mut 0, 1) })
        };
        while board.recall().is_none() && lives() {
            std::hint::spin_loop();
        }
    }
}

impl Incoming {
    /// Asks the sender for the bytes, if that is due.
    fn ask(&mut self, channel: &mut Channel, cx: &mut Context) {
        if self.stage == Stage::Clearing && channel.link.is_open() {
            let (Sink { to, fold }, index) = (self.sink, cx.env.index);
            let place = |memory: &Option<Arc<Memory>>| memory.as_ref()?.place(index, to);
            // What is reduced in the sink must not land on the other operand, and should stay in the cache.
            let len = self.offer.len;
            let streams = |fold: Fold| len > ROUND || fold.with.addr().abs_diff(to.addr()) < len;
            if !channel.link.is_direct() || fold.is_some_and(streams) {
                self.memory = None;
            } else if place(&self.memory).is_none() {
                // SAFETY: the sink stays until the transfer has ended, or its peer is disconnected.
                self.memory =
                    unsafe { cx.env.registrar.borrow(to, self.offer.len, Access::Remote) }
                        .map(Arc::new);
            }
            if channel.send(
                Control::Clear { from: self.taken, place: place(&self.memory) },
                self.offer.number,
            ) {
                self.stage = Stage::Awaiting;
            }
        }
        if self.stage == Stage::Awaiting && self.taken < self.offer.len {
            channel.starve();
        }
    }

    /// Fetches the next bytes from a neighbour, and says whether the next transfer may do so too.
    fn pull(&mut self, shares: bool, channel: &mut Channel, cx: &mut Context) -> bool {
        let before = self.taken;
        if self.stage == Stage::Pulling {
            self.read(shares, channel, cx);
        }
        let board = channel.link.inbound_board();
        if let (Stage::Sharing { read, job }, Some(board)) = (self.stage, board)
            && let Some(done) = board.recall()
        {
            self.taken += read.map_or(0, |read| read + if done { job } else { 0 });
            self.stage = Stage::Pulling;
            // The sender is not looking, so the job is not posted again.
            if read.is_some() && !done {
                self.read(false, channel, cx);
            }
        }
        if self.taken > before {
            cx.scheduler.note_activity();
            channel
                .link
                .inbound_board()
                .filter(|_| self.offer.lent)
                .inspect(|board| board.set_taken(self.offer.number, self.taken));
        }
        !matches!(self.stage, Stage::Pulling | Stage::Sharing { .. })
    }

    fn read(&mut self, shares: bool, channel: &mut Channel, cx: &mut Context) {
        let (Offer { number, address, pages, offset, lent, .. }, link) =
            (self.offer, &mut channel.link);
        let (taken, len) = (self.taken, (self.offer.len - self.taken).min(ROUND));
        let Some(board) = link.inbound_board() else { return self.stage = Stage::Clearing };
        let filled = board.filled(number).filter(|_| lent);
        let pooled = filled.map_or(len, |filled| filled.saturating_sub(taken).min(len));
        if pages[1] > 0 && pooled > 0 {
            let Some(start) = link.map_source(pages, &cx.transport) else {
                return self.offer.pages = [0; 2];
            };
            Path::MappedPull.taken();
            // SAFETY: the offer lies inside its pages, and the sink has room for it.
            let result = unsafe {
                self.sink
                    .take(taken, Span::of_raw(start.add(offset as usize + taken), pooled, None))
            };
            self.error = self.error.take().or(result.err());
            return self.taken += if link.offers_hold() { pooled } else { 0 };
        }
        let readable = address != 0 && self.sink.fold.is_none() && (!lent || filled.is_some());
        let port = link.kernel(&mut cx.transport);
        if port.is_none() && lent {
            board.refuse();
        }
        let Some(port) = port.filter(|_| readable) else {
            // The pool is being filled, or else the sender has to stream the bytes.
            return self.stage = if pages[1] > 0 { Stage::Pulling } else { Stage::Clearing };
        };
        let (to, mut own) = (self.sink.to.wrapping_add(taken), len);
        if lent {
            board.set_taken(number, taken);
        }
        if shares && len >= SHARED_FROM {
            own = (len + HEAD_START) / 2 / 4096 * 4096;
            mark_written(to.wrapping_add(own), len - own);
            board.post(Job {
                number,
                offset: taken + own,
                len: len - own,
                to: to.wrapping_add(own).expose_provenance() as u64,
            });
        }
        // SAFETY: the sink has room for the whole offer.
        let worked = unsafe { port.read(link.peer(), address.wrapping_add(taken as u64), to, own) };
        let holds = link.offers_hold() && (!lent || board.filled(number).is_some());
        Path::KernelPull.taken();
        if !worked {
            self.offer.address = 0;
        }
        match (worked && holds).then_some(own) {
            read if own < len => self.stage = Stage::Sharing { read, job: len - own },
            read => self.taken += read.unwrap_or(0),
        }
    }
}
