//! One real port, and the lines of the clients' ports that have its index.

use std::collections::{BTreeMap, VecDeque};

use photon_core::backend::{LocalPlace, PortEvent, Refusal, Report, Write};
use photon_core::rcq::Code32;
use photon_core::{Error, error};
use slab::Slab;

use super::member::Member;
use crate::messages::{Command, News, Post, Source, place};
use crate::pipe::Line;
use crate::routes::Slot;
use crate::trunk::Trunk;

/// A client that has left this many bytes of news unread hears of no more device events.
const MOST_UNREAD: usize = 256 << 10;

/// How many posts in a row may fail before the peer counts as lost.
const MAX_FAILURES: u32 = 16;

/// One client's port.
pub struct Extension {
    /// Until it has closed.
    pub line: Option<Line<News, Command>>,
    /// By peer: what waits for the device. Other peers' commands pass it.
    backlogs: BTreeMap<usize, VecDeque<Command>>,
    /// The peer whose backlog has the next turn.
    next: usize,
    /// By peer: how often in a row the device has failed its next write.
    failures: BTreeMap<usize, u32>,
}

impl Extension {
    pub fn new(line: Line<News, Command>) -> Self {
        Self { line: Some(line), backlogs: BTreeMap::new(), next: 0, failures: BTreeMap::new() }
    }

    fn tell(&mut self, news: &News) {
        self.line.iter_mut().for_each(|line| line.push(news));
    }
}

pub struct Exchange {
    pub trunk: Trunk,
    index: usize,
    /// By slot.
    pub extensions: Vec<Extension>,
    /// The writes that await their report: the slot, and its client's number.
    open: Slab<(Slot, usize)>,
    /// The pairs whose connection could not be made yet, for lack of a descriptor or a queue pair.
    redials: Vec<(Slot, usize)>,
    events: Vec<(Slot, PortEvent)>,
    /// The slot that goes first, so that each gets its turn at a full queue.
    first: usize,
}

impl Exchange {
    pub fn new(trunk: Trunk, index: usize, extensions: Vec<Extension>) -> Self {
        let (open, redials, events, first) = Default::default();
        Self { trunk, index, extensions, open, redials, events, first }
    }

    /// Posts what clients have asked for, and tells them the device's news. Says whether it did anything.
    pub fn work(&mut self, members: &[Member]) -> bool {
        let (count, mut worked) = (self.extensions.len(), false);
        for slot in (self.first..count).chain(0..self.first) {
            worked |= self.serve(slot as Slot, &members[slot]);
        }
        self.first = (self.first + usize::from(worked)) % count;
        self.trunk.poll(&mut |slot, event| self.events.push((slot, event)));
        self.distribute() || worked
    }

    /// The port's slow work. Returns true if it is due again soon.
    pub fn slow_progress(&mut self) -> bool {
        let again = self.trunk.slow_progress(&mut |slot, event| self.events.push((slot, event)));
        self.distribute();
        again
    }

    pub fn redial(&mut self) {
        std::mem::take(&mut self.redials)
            .into_iter()
            .for_each(|(slot, peer)| self.connect(slot, peer));
    }

    /// Whether something waits for the device, which does not say when it has room.
    pub fn is_behind(&self) -> bool {
        self.trunk.is_behind() || self.extensions.iter().any(|it| !it.backlogs.is_empty())
    }

    /// Asks to be woken by the device and by every client. False means that there is work.
    pub fn arm(&mut self) -> bool {
        let mut lines = self.extensions.iter_mut().filter_map(|it| it.line.as_mut());
        lines.all(|line| line.arm(false)) && self.trunk.arm()
    }

    pub fn disarm(&self) {
        self.extensions.iter().filter_map(|it| it.line.as_ref()).for_each(Line::disarm);
    }

    /// Takes a client's last commands, and gives up its peers behind those.
    pub fn close(&mut self, slot: Slot, member: &Member) {
        self.serve(slot, member);
        if self.extensions[usize::from(slot)].line.take().is_some() {
            for peer in self.trunk.peers_of(slot) {
                self.enqueue(slot, Command::Disconnect(peer), member);
            }
            self.redials.retain(|pair| pair.0 != slot);
        }
    }

    fn serve(&mut self, slot: Slot, member: &Member) -> bool {
        let (at, mut worked) = (usize::from(slot), false);
        if !self.extensions[at].backlogs.is_empty() {
            worked = self.retry(slot, member);
        }
        if self.extensions[at].line.as_mut().is_some_and(Line::fetch) {
            while let Some(command) = self.extensions[at].line.as_mut().and_then(Line::next) {
                self.enqueue(slot, command, member);
            }
            worked = true;
        }
        if worked {
            self.trunk.port.submit();
        }
        self.extensions[at].line.iter_mut().for_each(Line::flush);
        worked
    }

    /// Takes the backlogs in turn, a command at a time: peers at one node share its room in the queue.
    fn retry(&mut self, slot: Slot, member: &Member) -> bool {
        let (at, mut worked) = (usize::from(slot), false);
        let (mut backlogs, next) =
            (std::mem::take(&mut self.extensions[at].backlogs), self.extensions[at].next);
        let mut turns: VecDeque<_> =
            backlogs.range(next..).chain(backlogs.range(..next)).map(|it| *it.0).collect();
        while let Some(peer) = turns.pop_front() {
            let backlog = backlogs.entry(peer).or_default();
            if backlog.front().is_some_and(|first| self.carry_out(slot, first, member)) {
                backlog.pop_front();
                turns.push_back(peer);
                (self.extensions[at].next, worked) = (peer + 1, true);
            }
        }
        backlogs.retain(|_, backlog| !backlog.is_empty());
        self.extensions[at].backlogs = backlogs;
        worked
    }

    fn enqueue(&mut self, slot: Slot, command: Command, member: &Member) {
        let (Command::Connect(peer) | Command::Disconnect(peer) | Command::Write(peer, _)) =
            command;
        let at = usize::from(slot);
        if peer < self.trunk.routes().entries.len()
            && (self.extensions[at].backlogs.contains_key(&peer)
                || !self.carry_out(slot, &command, member))
        {
            self.extensions[at].backlogs.entry(peer).or_default().push_back(command);
        }
    }

    /// Returns false if it has to be tried again.
    fn carry_out(&mut self, slot: Slot, command: &Command, member: &Member) -> bool {
        let (peer, post) = match *command {
            Command::Connect(peer) => return (self.connect(slot, peer), true).1,
            Command::Disconnect(peer) => return (self.trunk.cut(slot, peer), true).1,
            Command::Write(peer, ref post) => (peer, post),
        };
        // The client hears of the loss, and then ends its own open writes.
        let outcome = if self.trunk.is_over(slot, peer) {
            Ok(())
        } else {
            self.post(slot, peer, post, member)
        };
        let extension = &mut self.extensions[usize::from(slot)];
        match outcome {
            Ok(()) => {}
            Err(Refusal::Again) => return false,
            Err(Refusal::Failed(error)) => {
                let failures = extension.failures.entry(peer).or_default();
                *failures += 1;
                if *failures < MAX_FAILURES {
                    return false;
                }
                extension.tell(&News::Lost(peer, error.into()));
                self.trunk.cut(slot, peer);
            }
        }
        extension.failures.remove(&peer);
        extension.line.iter_mut().for_each(|line| line.count_taken(peer));
        true
    }

    fn connect(&mut self, slot: Slot, peer: usize) {
        if let Err(error) = self.trunk.connect(slot, peer) {
            self.postpone(slot, peer, &error);
        }
    }

    /// The client's posts were accepted, so it waits: until there is a connection, or for its timeout.
    fn postpone(&mut self, slot: Slot, peer: usize, error: &Error) {
        tracing::warn!(peer, %error, "the proxy cannot connect yet");
        if !self.redials.contains(&(slot, peer)) {
            self.redials.push((slot, peer));
        }
    }

    fn post(
        &mut self,
        slot: Slot,
        peer: usize,
        post: &Post,
        member: &Member,
    ) -> Result<(), Refusal> {
        let (from, len) = match post.from {
            Source::Inline(ref bytes) if bytes.len() <= member.inline => {
                (Some(LocalPlace { address: bytes.as_ptr().cast_mut(), key: [0; 2] }), bytes.len())
            }
            Source::Inline(_) => (None, 0),
            Source::Segment { number, offset, len } => {
                (member.locate(number, offset, len, self.index), len)
            }
        };
        let stray =
            || Refusal::Failed(error!(OutOfBounds, "a write's source is unknown to the proxy"));
        let (from, token) =
            (from.filter(|_| len > 0).ok_or_else(stray)?, self.open.vacant_key() as u64);
        let report = match post.report {
            None => Report::Never,
            Some((_, false)) => Report::SourceFree(token),
            Some((_, true)) => Report::Delivered(token),
        };
        let write =
            Write { peer, from, to: place(post.to), len, immediate: post.immediate, report };
        // SAFETY: segments outlive the port, and any other source is inline.
        unsafe { self.trunk.write(slot, &write) }?;
        post.report.inspect(|&(number, _)| _ = self.open.insert((slot, number)));
        Ok(())
    }

    /// Hands out the device's events, and says whether there were any.
    fn distribute(&mut self) -> bool {
        if self.events.is_empty() {
            return false;
        }
        let mut events = std::mem::take(&mut self.events);
        for (slot, event) in events.drain(..) {
            let extension = &mut self.extensions[usize::from(slot)];
            match event {
                PortEvent::Immediate(bits) => {
                    extension.tell(&News::Immediate(bits));
                    self.meet_caller(slot, Code32::decode(bits as u32));
                }
                PortEvent::Done(token, result) => {
                    if let Some((slot, number)) = self.open.try_remove(token as usize) {
                        self.extensions[usize::from(slot)]
                            .tell(&News::Done(number, result.map_err(Into::into)));
                    }
                }
                PortEvent::Lost(peer, error) => extension.tell(&News::Lost(peer, error.into())),
                PortEvent::Declined(peer, error) => self.postpone(slot, peer, &error),
                PortEvent::Device(event) => {
                    let lines = self.extensions.iter_mut().filter_map(|it| it.line.as_mut());
                    let news = News::Device((&event).into());
                    lines
                        .filter(|line| line.unsent() < MOST_UNREAD)
                        .for_each(|line| line.push(&news));
                }
                PortEvent::Datagram(_) => {}
            }
        }
        self.events = events;
        self.extensions.iter_mut().filter_map(|it| it.line.as_mut()).for_each(Line::flush);
        true
    }

    /// Notes a rank that makes first contact with a client, so that it hears when that has gone.
    fn meet_caller(&mut self, slot: Slot, code: Code32) {
        let (peer, is_wireup) = (usize::from(code.rank), code.packed && !code.notify);
        if is_wireup && peer < self.trunk.routes().entries.len() && !self.trunk.knows(slot, peer) {
            self.connect(slot, peer);
            if self.extensions[usize::from(slot)].line.is_none() {
                self.trunk.cut(slot, peer);
            }
        }
    }
}
