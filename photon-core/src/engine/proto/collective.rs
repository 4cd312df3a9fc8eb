//! The messages of collectives between two members. Those of one group keep their order, so each meets the
//! oldest expectation, or waits for the next one.

use std::collections::VecDeque;

use super::rendezvous::{Holder, Keeper, Receiving, Sending, Sink, Source, Taker};
use crate::coverage::Path;
use crate::engine::channel::Channel;
use crate::engine::context::Context;
use crate::engine::mail::{News, Report};
use crate::engine::transport::Transport;
use crate::memory::Span;
use crate::wire::collective::{Head, Load, code_of, error_of};
use crate::wire::note::{self, Note};
use crate::wire::{Bulk, MAX_PAYLOAD, Offer};
use crate::{Data, Error};

/// The most bytes that are ever sent unasked.
pub const UNASKED: usize = 64 << 10;

/// What one member sends another.
pub enum Letter<'a> {
    /// Bytes that stay until the letter is reported, with the size of their elements and whether
    /// they are better reduced as they come, and the most that go unasked.
    Bytes(Span<'a>, Option<(usize, bool)>, usize),
    Objection(Error),
    Revoke(Error),
    /// A piece of a note.
    Note(Box<[u8]>),
}

impl Letter<'_> {
    /// Whether it is part of a call, which is told when it has left.
    fn is_reported(&self) -> bool {
        !matches!(self, Self::Revoke(_) | Self::Note(_))
    }
}

/// A message that a member waits for.
#[derive(Clone, Copy)]
pub struct Expectation {
    pub head: Head,
    /// Whether the head's word may be any.
    pub any_word: bool,
    pub len: usize,
    pub sink: Sink,
}

impl Expectation {
    #[inline(always)]
    pub fn is_met_by(&self, head: Head, len: usize) -> bool {
        (head.key, head.code, len) == (self.head.key, self.head.code, self.len)
            && (self.any_word || head.word == self.head.word)
    }
}

/// The load of a message that has come before it was expected.
enum Kept {
    Inline(Data),
    Streamed(Offer),
    Offered(Offer),
    Report(Report),
}

#[derive(Default)]
pub struct Mailbox {
    /// The letters that wait for the link or for room.
    outbox: VecDeque<(Head, Letter<'static>)>,
    arrivals: VecDeque<(Head, Kept)>,
    expected: VecDeque<Expectation>,
    /// The pieces so far of the note that is coming.
    note: Vec<u8>,
}

impl Mailbox {
    pub fn has_letters(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Whether a message of that group is awaited.
    pub fn expects(&self, key: u64) -> bool {
        self.expected.iter().any(|expectation| expectation.head.key == key)
    }

    /// Whether a letter of that group, which will be reported, has yet to leave.
    pub fn holds(&self, key: u64) -> bool {
        self.outbox.iter().any(|(head, letter)| head.key == key && letter.is_reported())
    }

    /// Whether the control ring's next collective message is the one that the next expectation gets.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.arrivals.is_empty() && self.expected.is_empty()
    }

    /// Sends a letter behind earlier ones. Returns true if that is over, and will not be reported.
    #[inline(always)]
    pub fn send(
        &mut self,
        head: Head,
        letter: Letter<'static>,
        sending: &mut Sending,
        channel: &mut Channel,
        via: &mut Transport,
    ) -> bool {
        let direct = self.outbox.is_empty() && channel.gone().is_none();
        direct.then(|| write(head, &letter, sending, channel, via)).flatten().unwrap_or_else(|| {
            Path::CollectiveQueued.taken();
            self.outbox.push_back((head, letter));
            false
        })
    }

    /// Queues an encoded note. It leaves when the peer is advanced.
    pub fn add_note(&mut self, key: u64, bytes: &[u8]) {
        for (place, piece) in bytes.chunks(MAX_PAYLOAD).enumerate() {
            let code = ((place + 1) * MAX_PAYLOAD < bytes.len()).into();
            self.outbox.push_back((Head { key, code, word: 0 }, Letter::Note(piece.into())));
        }
    }

    #[cold]
    fn take_note(&mut self, head: Head, piece: &[u8], peer: usize, cx: &mut Context) -> Option<()> {
        (self.note.len() + piece.len() <= note::LONGEST).then(|| self.note.extend(piece))?;
        if head.code == 0 {
            let note = Note::parse(&std::mem::take(&mut self.note))?;
            cx.mail.note(head.key, peer, News::Note(note), &mut cx.scheduler);
        }
        Some(())
    }

    /// Publishes what there is room for.
    pub fn advance(&mut self, sending: &mut Sending, channel: &mut Channel, cx: &mut Context) {
        while let Some((head, letter)) = self.outbox.front() {
            let report = match channel.gone() {
                Some(gone) => Some(Report::Failed(gone.clone())),
                None => match write(*head, letter, sending, channel, &mut cx.transport) {
                    Some(over) => over.then_some(Report::Sent),
                    None => return,
                },
            };
            if let Some(report) = report.filter(|_| letter.is_reported()) {
                cx.mail.report(head.key, report, &mut cx.scheduler);
            }
            self.outbox.pop_front();
        }
    }

    /// Waits for the next message of a group, which is then reported.
    ///
    /// # Safety
    /// The sink has room for the length, until the expectation is reported or cancelled.
    pub unsafe fn expect(
        &mut self,
        expectation: Expectation,
        receiving: &mut Receiving,
        channel: &Channel,
        cx: &mut Context,
    ) {
        let key = expectation.head.key;
        let found = self.arrivals.iter().position(|arrival| arrival.0.key == key);
        let report = match found.and_then(|at| self.arrivals.remove(at)) {
            Some((head, kept)) => meet(expectation, head, kept, channel.rank(), receiving),
            // What a member sent before it went is all here, so it fails nothing that it finished.
            None => channel
                .gone()
                .cloned()
                .map(Report::Failed)
                .or_else(|| (self.expected.push_back(expectation), None).1),
        };
        report.into_iter().for_each(|report| cx.mail.report(key, report, &mut cx.scheduler));
    }

    /// Takes in a message, unless no peer can have meant it. Bounced bytes are given as inline ones.
    pub fn receive(
        &mut self,
        (head, load): (Head, Load<'_>),
        peer: usize,
        receiving: &mut Receiving,
        cx: &mut Context,
    ) -> Option<()> {
        match load {
            Load::Streamed(offer) if offer.len > UNASKED => return None,
            Load::Note(piece) => {
                // SAFETY: the sender leaves the record alone.
                return self.take_note(head, unsafe { piece.as_slice() }, peer, cx);
            }
            _ => {}
        }
        let found = self.expected.iter().position(|expectation| expectation.head.key == head.key);
        let expectation = found.and_then(|at| self.expected.remove(at));
        // SAFETY: as above.
        let error = |text: Span<'_>| error_of(head.code, unsafe { text.as_slice() });
        let kept = match (load, &expectation) {
            (Load::Whole(Bulk::Inline(bytes)), Some(it)) if it.is_met_by(head, bytes.len) => {
                Kept::Report(deliver(it, head, bytes))
            }
            (Load::Whole(Bulk::Inline(bytes)), _) => {
                // SAFETY: as above.
                Kept::Inline(Data::from_slice(unsafe { bytes.as_slice() }))
            }
            (Load::Whole(Bulk::Bounced { .. }) | Load::Note(_), _) => {
                unreachable!("they are dealt with")
            }
            (Load::Streamed(offer), _) => {
                receiving.expect_stream(offer);
                Kept::Streamed(offer)
            }
            (Load::Offered(offer), _) => Kept::Offered(offer),
            (Load::Objection(text), _) => Kept::Report(Report::Objection(error(text))),
            (Load::Revoke(text), _) => {
                let error = error(text).with_peer(head.word as usize);
                // The sender ends its call only when its offers are answered.
                for (_, kept) in self.arrivals.iter_mut().filter(|(other, kept)| {
                    other.key == head.key && matches!(kept, Kept::Offered(_))
                }) {
                    discard(
                        std::mem::replace(kept, Kept::Report(Report::Failed(error.clone()))),
                        receiving,
                    );
                }
                cx.mail.note(head.key, peer, News::Revoked(error.clone()), &mut cx.scheduler);
                Kept::Report(Report::Failed(error))
            }
        };
        match expectation {
            Some(expectation) => {
                let report = meet(expectation, head, kept, peer, receiving);
                report
                    .into_iter()
                    .for_each(|report| cx.mail.report(head.key, report, &mut cx.scheduler));
            }
            None => {
                if !matches!(load, Load::Revoke(_)) {
                    cx.mail.note_early(head.key, peer, &mut cx.scheduler);
                }
                self.arrivals.push_back((head, kept));
            }
        }
        Some(())
    }

    /// Drops what a revoked group has been sent, expects or has yet to send. Returns how many reports that spares.
    pub fn cancel(&mut self, key: u64, receiving: &mut Receiving) -> usize {
        let (dropped, kept) = std::mem::take(&mut self.arrivals)
            .into_iter()
            .partition(|arrival| arrival.0.key == key);
        self.arrivals = kept;
        VecDeque::into_iter(dropped).for_each(|(_, kept)| discard(kept, receiving));
        let before = self.expected.len() + self.outbox.len();
        self.expected.retain(|expectation| expectation.head.key != key);
        self.outbox.retain(|(head, letter)| head.key != key || !letter.is_reported());
        before - self.expected.len() - self.outbox.len()
    }

    /// Fails what is expected of a peer that has gone.
    pub fn abandon(&mut self, error: &Error, cx: &mut Context) {
        for Expectation { head, .. } in self.expected.drain(..) {
            cx.mail.report(head.key, Report::Failed(error.clone()), &mut cx.scheduler);
        }
    }
}

/// Takes in all the bytes that meet an expectation.
#[inline(always)]
pub fn deliver(expectation: &Expectation, head: Head, bytes: Span<'_>) -> Report {
    assert!(bytes.len == expectation.len);
    // SAFETY: the sink has room for that length.
    unsafe { expectation.sink.take(0, bytes) }
        .map_or_else(Report::Failed, |()| Report::Received(head.word))
}

/// Gives the report, unless a transfer will.
fn meet(
    expectation: Expectation,
    head: Head,
    kept: Kept,
    peer: usize,
    receiving: &mut Receiving,
) -> Option<Report> {
    let (len, taker) = (
        match &kept {
            Kept::Inline(bytes) => bytes.len(),
            Kept::Streamed(offer) | Kept::Offered(offer) => offer.len,
            Kept::Report(_) => 0,
        },
        Taker::Group(head.key, head.word),
    );
    let (is_met, sink) = (expectation.is_met_by(head, len), expectation.sink);
    match kept {
        Kept::Report(report) => return Some(report),
        kept if !is_met || sink.to.is_null() => {
            discard(kept, receiving);
            return Some(if is_met {
                Report::Received(head.word)
            } else {
                Report::Differs(peer, head)
            });
        }
        Kept::Inline(bytes) => return Some(deliver(&expectation, head, Span::of_slice(&bytes))),
        // SAFETY: the sink has room for the expected length.
        Kept::Streamed(offer) => unsafe { receiving.claim(offer.number, sink, taker) },
        // SAFETY: as above.
        Kept::Offered(offer) => unsafe { receiving.accept(offer, sink, None, taker) },
    }
    None
}

fn discard(kept: Kept, receiving: &mut Receiving) {
    match kept {
        // SAFETY: that sink takes any length.
        Kept::Streamed(offer) => unsafe {
            receiving.claim(offer.number, Sink::NOWHERE, Taker::Nobody)
        },
        Kept::Offered(offer) => receiving.decline(offer),
        Kept::Inline(_) | Kept::Report(_) => {}
    }
}

/// Publishes a letter if there is room, and says whether it is over.
#[inline(always)]
fn write(
    head: Head,
    letter: &Letter<'_>,
    sending: &mut Sending,
    channel: &mut Channel,
    via: &mut Transport,
) -> Option<bool> {
    if let Letter::Bytes(bytes, _, unasked) = *letter
        && (MAX_PAYLOAD + 1..=unasked.min(channel.link.longest_whole())).contains(&bytes.len)
        && let Some(bulk) = channel.pack_whole(2, bytes, via)
    {
        Path::CollectiveBounced.taken();
        head.write(Load::Whole(bulk), &mut channel.link.rings.control_out);
        return Some(true);
    }
    let mut publish = |head: Head, load: Load<'_>| {
        (channel.link.is_open() && channel.has_control_room(load.cells()))
            .then(|| head.write(load, &mut channel.link.rings.control_out))
    };
    match *letter {
        Letter::Bytes(bytes, ..) if bytes.len <= MAX_PAYLOAD => {
            publish(head, Load::Whole(Bulk::Inline(bytes)))?
        }
        Letter::Bytes(bytes, elements, unasked) => {
            let (grain, streamed) = elements.unwrap_or((1, false));
            (channel.link.is_open()
                && channel.has_control_room(Load::Offered(Offer::default()).cells()))
            .then_some(())?;
            let source = Source {
                start: bytes.start(),
                len: bytes.len,
                grain,
                streamed,
                keeper: Keeper::Holder,
            };
            let asked = bytes.len > unasked;
            let offer = sending.offer(source, Holder::Group(head.key), asked, channel);
            head.write(
                if asked { Load::Offered(offer) } else { Load::Streamed(offer) },
                &mut channel.link.rings.control_out,
            );
            return Some(false);
        }
        Letter::Note(ref piece) => publish(head, Load::Note(Span::of_slice(piece)))?,
        Letter::Objection(ref error) | Letter::Revoke(ref error) => {
            let text = error.to_string();
            let head =
                Head { code: code_of(error), word: error.peer().unwrap_or(0) as u64, ..head };
            let text = Span::of_slice(text.as_bytes()).split_at(MAX_PAYLOAD).0;
            publish(
                head,
                if let Letter::Revoke(_) = letter {
                    Load::Revoke(text)
                } else {
                    Load::Objection(text)
                },
            )?;
        }
    }
    Some(true)
}
