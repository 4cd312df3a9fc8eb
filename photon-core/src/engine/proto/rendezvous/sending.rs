//! The sender's side.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::backend::{Access, Capabilities, Port, RemotePlace, Report, Write};
use crate::coverage::Path;
use crate::engine::channel::{Channel, Stop, Try};
use crate::engine::context::Context;
use crate::engine::inflight::{Awaited, Owner};
use crate::engine::mail;
use crate::engine::transport::{Job, Lease, piece};
use crate::memory::{Memory, Span};
use crate::wire::{Control, Offer};
use crate::{Error, Result};

/// How many fragments one call issues.
const FRAGMENTS_PER_CALL: usize = 64;
/// How many of a transfer's writes the device has at a time.
const OPEN_WRITES: usize = 16;
/// How many posts in a row may fail before the peer counts as lost.
const MAX_FAILURES: u32 = 16;

/// What keeps a source alive.
pub enum Keeper {
    /// Whoever waits for the transfer.
    Holder,
    Memory(Arc<Memory>),
    Pool(Lease),
}

pub struct Source {
    pub start: *mut u8,
    pub len: usize,
    /// The size of its elements, which no fragment cuts.
    pub grain: usize,
    /// Whether it is not to be read in place, since the receiver reduces it as it comes.
    pub streamed: bool,
    pub keeper: Keeper,
}

/// Who waits for a transfer's end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    /// The message that is this operation.
    Op(usize),
    /// The running collective of this group.
    Group(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Offered,
    Streaming,
    /// To the receiver's place for the first byte.
    Writing(RemotePlace),
    /// Nothing more is issued.
    Over,
}

struct Outgoing {
    number: u32,
    source: Source,
    holder: Holder,
    stage: Stage,
    sent: usize,
    /// The device's writes that are under way, and the registration that was made for them.
    writes: usize,
    borrowed: Option<Memory>,
    failures: u32,
    error: Option<Error>,
}

/// A plain slice that stands in for its copy in the pool, while its post has not returned.
struct Loan {
    slice: *const u8,
    copy: *mut u8,
    len: usize,
    /// The bytes before this one are in the copy, unless they are not needed any more.
    filled: usize,
    /// The transfer, once it is offered.
    number: Option<u32>,
}

#[derive(Default)]
pub struct Sending {
    open: VecDeque<Outgoing>,
    /// How many of those are not just on offer.
    active: usize,
    next_number: u32,
    /// The operations whose transfers have ended.
    ended: Vec<(usize, Result<()>)>,
    loan: Option<Loan>,
    /// Ledger positions: where the last offer ended, up to where the receiver is to fetch them without
    /// its program, and up to where it has been told so.
    offered: u64,
    urged: u64,
    told: u64,
}

impl Sending {
    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    /// How many transfers are open.
    pub fn len(&self) -> usize {
        self.open.len()
    }

    /// Whether a transfer is open for that holder.
    pub fn has(&self, holder: Holder) -> bool {
        self.open.iter().any(|transfer| transfer.holder == holder)
    }

    /// The operations whose messages are on offer, from that number on.
    pub fn messages_from(&self, number: u32) -> impl Iterator<Item = usize> {
        let later = self.open.iter().skip_while(move |it| it.number != number);
        later.filter_map(|it| if let Holder::Op(op) = it.holder { Some(op) } else { None })
    }

    /// Opens a transfer, whose offer the caller publishes. Unless it is `asked` for, it starts at once.
    pub fn offer(
        &mut self,
        source: Source,
        holder: Holder,
        asked: bool,
        channel: &Channel,
    ) -> Offer {
        let (number, len) = (self.next_number, source.len);
        self.next_number = number.wrapping_add(1);
        let mut offer = Offer { number, len, ..Offer::default() };
        let loan = self.loan.as_mut().filter(|loan| loan.copy == source.start);
        let slice = loan.map(|loan| (loan.number = Some(number), loan.slice).1);
        if !source.streamed {
            offer.address = slice.unwrap_or(source.start).expose_provenance() as u64;
        }
        if let Some(board) = channel.link.outbound_board().filter(|_| !source.streamed) {
            let in_arena = match &source.keeper {
                Keeper::Holder => None,
                Keeper::Pool(lease) => lease.in_arena(),
                Keeper::Memory(memory) => memory.arena_offset().map(|start| {
                    (
                        [start, memory.size() as u64],
                        (source.start.addr() - memory.start().addr().get()) as u64,
                    )
                }),
            };
            (offer.pages, offer.offset) = in_arena.unwrap_or_default();
            offer.lent = slice.inspect(|_| board.lend(number)).is_some();
        }
        let stage = if asked { Stage::Offered } else { Stage::Streaming };
        let (sent, writes, borrowed, failures, error) = Default::default();
        self.open.push_back(Outgoing {
            number,
            source,
            holder,
            stage,
            sent,
            writes,
            borrowed,
            failures,
            error,
        });
        self.active += usize::from(!asked);
        offer
    }

    /// Notes where in the ledger a message's offer has ended.
    pub fn note_offer(&mut self, position: u64) {
        self.offered = position;
    }

    /// Has the receiver fetch the messages that are on offer, whether or not its program probes.
    pub fn urge(&mut self) {
        self.urged = self.offered;
    }

    fn find(&mut self, number: u32) -> Option<&mut Outgoing> {
        self.open.iter_mut().find(|transfer| transfer.number == number)
    }

    /// Takes in the receiver's answer to an offer, unless no peer can have meant it.
    pub fn take_answer(
        &mut self,
        number: u32,
        answer: Control<'_>,
        channel: &mut Channel,
        cx: &mut Context,
    ) -> Option<()> {
        let transfer = self.find(number).filter(|transfer| transfer.stage == Stage::Offered)?;
        let Source { start, len, keeper, .. } = &transfer.source;
        transfer.stage = match answer {
            Control::Clear { from, place } if from < *len => {
                transfer.sent = from;
                let place = place.filter(|_| channel.link.has_device());
                if place.is_some() && !matches!(keeper, Keeper::Memory(_)) {
                    // SAFETY: the transfer holds its source until the device has let go.
                    transfer.borrowed =
                        unsafe { cx.env.registrar.borrow(*start, *len, Access::Local) };
                }
                let known = transfer.borrowed.is_some()
                    || matches!(keeper, Keeper::Memory(it) if it.has_device());
                place.filter(|_| known).map_or(Stage::Streaming, Stage::Writing)
            }
            Control::Fin => Stage::Over,
            _ => return None,
        };
        self.active += 1;
        Some(())
    }

    /// Takes in the device's report of one of a transfer's writes.
    pub fn end_write(&mut self, number: u32, result: Result<u64>) {
        if let Some(transfer) = self.find(number) {
            transfer.writes -= 1;
            if let Err(error) = result {
                transfer.fail(error);
            }
        }
    }

    /// An operation whose transfer has ended.
    pub fn take_ended(&mut self) -> Option<(usize, Result<()>)> {
        self.ended.pop()
    }

    /// Takes every transfer as far as it goes now.
    #[inline(never)]
    pub fn advance(&mut self, channel: &mut Channel, cx: &mut Context) {
        if let Some(gone) = channel.gone() {
            self.open
                .iter_mut()
                .filter(|it| it.stage != Stage::Over)
                .for_each(|it| it.fail(gone.clone()));
            self.active = self.open.len();
        } else if self.told < self.urged && channel.send(Control::Urge { position: self.urged }, 0)
        {
            Path::Urge.taken();
            self.told = self.urged;
        }
        self.help(channel, cx);
        let (mut index, mut left, mut budget) = (0, self.active, FRAGMENTS_PER_CALL);
        while left > 0 {
            let transfer = &mut self.open[index];
            left -= usize::from(transfer.stage != Stage::Offered);
            let loan = self.loan.as_ref().filter(|loan| loan.number == Some(transfer.number));
            transfer.issue(loan, &mut budget, channel, cx);
            if transfer.stage != Stage::Over || transfer.writes > 0 {
                index += 1;
            } else if let Some(Outgoing { holder, error, .. }) = self.open.remove(index) {
                self.active -= 1;
                match holder {
                    Holder::Op(op) => self.ended.push((op, error.map_or(Ok(()), Err))),
                    Holder::Group(key) => {
                        let report = error.map_or(mail::Report::Sent, mail::Report::Failed);
                        cx.mail.report(key, report, &mut cx.scheduler);
                    }
                }
            }
        }
        let waits_for_library =
            |it: &Outgoing| matches!(it.holder, Holder::Group(_)) || self.urged == self.offered;
        if self.open.back().is_some_and(waits_for_library)
            || (!self.is_idle() && self.urged > channel.link.rings.ledger_out.freed())
        {
            channel.starve();
        }
    }

    /// Writes a neighbour's job across, if it has posted one.
    fn help(&mut self, channel: &mut Channel, cx: &mut Context) {
        let Some(board) = channel.link.outbound_board().filter(|_| !self.is_idle()) else { return };
        let Some(Job { number, offset, len, to }) = board.claim() else { return };
        let loan = self.loan.as_ref().filter(|loan| loan.number == Some(number));
        let is_its =
            |it: &&Outgoing| it.number == number && offset.saturating_add(len) <= it.source.len;
        let start = self
            .open
            .iter()
            .find(is_its)
            .map(|it| loan.map_or(it.source.start.cast_const(), |loan| loan.slice));
        let port = channel.link.kernel(&mut cx.transport);
        // SAFETY: the bytes are the transfer's, and the job is claimed.
        board.end_job(start.zip(port).is_some_and(|(start, port)| unsafe {
            port.write(channel.rank(), start.add(offset), to, len)
        }));
        channel.link.announce(&mut cx.transport);
        cx.scheduler.note_activity();
    }
}

/// The loan of a plain slice.
impl Sending {
    /// Lets `slice` stand in for its `copy`, which is about to be offered.
    ///
    /// # Safety
    /// Both stay valid until the loan is [ended](Self::end_loan).
    pub unsafe fn lend(&mut self, slice: Span<'_>, copy: *mut u8) {
        self.loan =
            Some(Loan { slice: slice.start(), copy, len: slice.len, filled: 0, number: None });
    }

    /// Unless the slice is no longer needed: how many of its bytes are dealt with, if the receiver has begun.
    pub fn loan_progress(&self, channel: &Channel) -> Option<Option<usize>> {
        self.loan.as_ref().filter(|loan| loan.filled < loan.len)?;
        self.transfer_progress(channel)
    }

    /// The same until the loan's transfer has been issued.
    pub fn transfer_progress(&self, channel: &Channel) -> Option<Option<usize>> {
        let loan = self.loan.as_ref().filter(|_| channel.gone().is_none())?;
        let Some(number) = loan.number else { return Some(None) };
        let transfer = self
            .open
            .iter()
            .rfind(|it| it.number == number)
            .filter(|it| it.stage != Stage::Over)?;
        Some(match transfer.stage {
            Stage::Offered => channel.link.outbound_board().and_then(|board| board.taken(number)),
            _ => Some(transfer.sent),
        })
    }

    /// Whether the receiver could take the bytes without a copy.
    pub fn is_loan_offered(&self, channel: &Channel) -> bool {
        self.loan.as_ref().is_some_and(|loan| loan.number.is_some())
            && channel.link.outbound_board().is_none_or(|board| !board.is_refused())
    }

    /// Copies the next bytes that are still needed, up to `most`.
    pub fn fill(&mut self, most: usize, channel: &mut Channel, cx: &mut Context) {
        let (Some(progress), Some(loan)) = (self.loan_progress(channel), &mut self.loan) else {
            return;
        };
        let from = loan.filled.max(progress.unwrap_or(0)).min(loan.len);
        let len = most.min(loan.len - from);
        // SAFETY: both ranges are inside the loan, and nobody reads that of the copy yet.
        unsafe {
            channel.link.copy_out(
                Span::of_raw(loan.slice.add(from).cast_mut(), len, None),
                loan.copy.add(from),
                &cx.transport,
            )
        };
        loan.filled = from + len;
        if let Some(board) = channel.link.outbound_board().filter(|_| loan.number.is_some()) {
            board.fill(loan.filled);
            channel.link.announce(&mut cx.transport);
        }
    }

    /// Lets go of the slice, once it is no longer needed.
    pub fn end_loan(&mut self, channel: &Channel) {
        if self.loan.take().is_some_and(|loan| loan.number.is_some()) {
            channel.link.outbound_board().inspect(|board| board.end_loan());
        }
    }
}

impl Outgoing {
    fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
        self.stage = Stage::Over;
    }

    fn issue(
        &mut self,
        loan: Option<&Loan>,
        budget: &mut usize,
        channel: &mut Channel,
        cx: &mut Context,
    ) {
        while *budget > 0 {
            let issued = match self.stage {
                Stage::Offered | Stage::Over => return,
                Stage::Streaming => self.stream(loan, channel, cx),
                Stage::Writing(place) => self.write(place, loan, channel, cx),
            };
            match issued {
                Ok(()) => self.failures = 0,
                Err(Stop::Blocked) => return,
                // The receiver waits for these bytes, so it is all or the peer.
                Err(Stop::Failed(error)) if self.failures == MAX_FAILURES => {
                    return channel.set_fault(error, cx);
                }
                Err(Stop::Failed(_)) => self.failures += 1,
            }
            *budget -= 1;
            cx.scheduler.note_activity();
        }
    }

    fn stream(&mut self, loan: Option<&Loan>, channel: &mut Channel, cx: &mut Context) -> Try {
        let (Source { start, len, grain, .. }, left) = (&self.source, self.source.len - self.sent);
        let (start, grain) = (loan.map_or(*start, |loan| loan.slice.cast_mut()), *grain);
        channel.widen(*len, &mut cx.transport);
        let most = channel.link.fragment_of(*len);
        // SAFETY: the transfer holds them.
        let bytes = unsafe {
            Span::of_raw(
                start.add(self.sent),
                if left > most { most - most % grain } else { left },
                None,
            )
        };
        let bulk = channel.pack(0, bytes, grain, &cx.transport).ok_or(Stop::Blocked)?;
        Path::Stream.taken();
        self.sent += bulk.len();
        self.stage = if bulk.len() < left { Stage::Streaming } else { Stage::Over };
        channel.send_packed(
            Control::Stream(bulk),
            self.number,
            (bulk.len() < left).then_some(bulk),
            cx,
        );
        Ok(())
    }

    fn write(
        &mut self,
        place: RemotePlace,
        loan: Option<&Loan>,
        channel: &mut Channel,
        cx: &mut Context,
    ) -> Try {
        let (net, left) = (
            channel.link.device(&mut cx.transport).ok_or(Stop::Blocked)?,
            self.source.len - self.sent,
        );
        let Capabilities { max_transfer, costly_posts, .. } = *net.can();
        let ordered = net.can().follows(self.source.len);
        if left == 0 {
            let told = (ordered || self.writes == 0) && channel.send(Control::Landed, self.number);
            return told.then(|| self.stage = Stage::Over).ok_or(Stop::Blocked);
        }

        let mut len = max_transfer.min(if costly_posts { piece(left) } else { left });
        let mut from = self.source.start.wrapping_add(self.sent);
        match loan {
            _ if self.writes == OPEN_WRITES => return Err(Stop::Blocked),
            None => {}
            Some(loan) if loan.filled > self.sent => len = len.min(loan.filled - self.sent),
            // A device may keep a source for as long as it likes, so it is never given the slice. The
            // start of the copy stands in for each piece, and so stays in the cache.
            Some(loan) if self.writes == 0 => {
                len = len.min(piece(left));
                // SAFETY: both ranges are inside the loan, and the device has let go of that one.
                unsafe { loan.copy.copy_from_nonoverlapping(loan.slice.add(self.sent), len) };
                from = loan.copy;
            }
            Some(_) => return Err(Stop::Blocked),
        }
        let memory = if let Keeper::Memory(memory) = &self.source.keeper {
            Some(&**memory)
        } else {
            self.borrowed.as_ref()
        };
        let from = memory.ok_or(Stop::Blocked)?.local(net.env().index, from);
        let (peer, to) = (channel.rank(), place.offset(self.sent as u64));
        let report = if ordered { Report::SourceFree } else { Report::Delivered };
        // SAFETY: the transfer holds the memory until the report.
        let post = |port: &mut dyn Port, token| unsafe {
            port.write(&Write { peer, from, to, len, immediate: None, report: report(token) })
        };
        let awaited =
            channel.post(net, Awaited::Transfer { staged: None, copy_out: None }, post)?;
        channel.inflight.insert(Owner::Transfer(self.number), awaited);
        Path::StraightWrite.taken();
        (self.sent, self.writes) = (self.sent + len, self.writes + 1);
        Ok(())
    }
}
