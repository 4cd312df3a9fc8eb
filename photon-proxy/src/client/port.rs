//! A client's port, whose writes the relay posts.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use photon_core::backend::{
    Atomic, Directory, Port, PortEvent, Read, Refusal, Report, Token, Write,
};
use photon_core::{Error, Result, error};
use photon_sys::clock::Deadline;
use photon_sys::{ForkGuard, Poller};
use rustix::event::epoll::{self, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use slab::Slab;

use super::caller::Caller;
use crate::messages::{Command, News, Post, Source};
use crate::pipe::Line;

/// The most writes to one peer that the relay has yet to post. This bounds its memory, and leaves the
/// line free for other peers.
const PEER_DEPTH: u8 = 64;
/// How long a dropped port waits for room in the pipe.
const LINGER: Duration = Duration::from_millis(250);

pub struct ClientPort {
    line: Line<Command, News>,
    /// It has the line's bell until that ends, after which the bell would be readable for ever.
    poller: Poller,
    caller: Arc<Caller>,
    inline: usize,
    joins_writes: bool,
    /// By connected peer: how many writes were sent, wrapping.
    sent: HashMap<usize, u8>,
    /// The peers for which a write has been refused, and none was taken since.
    full: Vec<usize>,
    /// The writes that await their report: the peer, and the token unless it was reported already.
    open: Slab<(usize, Option<Token>)>,
    /// What the next poll reports, besides the relay's news.
    events: Vec<PortEvent>,
    ended: bool,
    process: ForkGuard,
}

impl ClientPort {
    pub fn new(
        line: Line<Command, News>,
        caller: &Arc<Caller>,
        inline: usize,
        joins_writes: bool,
    ) -> Result<Self> {
        let (poller, caller, process) = (Poller::new()?, caller.clone(), ForkGuard::this_process());
        poller.add(&line, 0, EventFlags::IN)?;
        let (sent, full, open, events, ended) = Default::default();
        Ok(Self {
            line,
            poller,
            caller,
            inline,
            joins_writes,
            sent,
            full,
            open,
            events,
            ended,
            process,
        })
    }

    fn has_room(&self, peer: usize) -> bool {
        let open = |sent: &u8| sent.wrapping_sub(self.line.taken(peer));
        self.sent.get(&peer).is_some_and(|sent| open(sent) < PEER_DEPTH)
    }

    fn take_news(&mut self) {
        if !self.line.fetch() {
            return;
        }
        while let Some(news) = self.line.next() {
            self.events.push(match news {
                News::Immediate(bits) => PortEvent::Immediate(bits),
                News::Done(number, outcome) => match self.open.try_remove(number) {
                    Some((_, Some(token))) => PortEvent::Done(token, outcome.map_err(Error::from)),
                    _ => continue,
                },
                News::Lost(peer, failure) => {
                    PortEvent::Lost(peer, Error::from(failure).with_peer(peer))
                }
                News::Device(alert) => PortEvent::Device(alert.into()),
            });
        }
    }

    fn lose(&mut self, peer: usize) {
        let cause = self.caller.give_up(&error!(Unavailable, "it has ended"));
        let error = error!(PeerLost, "lost rank {peer}, since {cause}").with_peer(peer);
        self.events.push(PortEvent::Lost(peer, error));
    }

    /// Loses every peer, behind all that has arrived from them.
    #[cold]
    fn end(&mut self) {
        if !std::mem::replace(&mut self.ended, true) {
            let _ = epoll::delete(&self.poller.0, &self.line);
            self.take_news();
            self.sent.keys().copied().collect::<Vec<_>>().into_iter().for_each(|it| self.lose(it));
        }
    }

    fn command(&mut self, command: &Command) {
        if !self.ended {
            self.line.push(command);
            self.line.flush();
        }
    }
}

fn only_writes() -> Result<(), Refusal> {
    Err(Refusal::Failed(error!(Unavailable, "a proxy carries only writes")))
}

impl Port for ClientPort {
    // The routes have the relay's.
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn describe(&self, _: usize) -> Option<String> {
        Some(format!("the far side of {}", self.caller.name()))
    }

    fn start(&mut self, _: Directory) -> Result<()> {
        Ok(())
    }

    fn relays(&self, _: usize) -> bool {
        true
    }

    fn connect(&mut self, peer: usize) -> Result<()> {
        if self.caller.death().is_some() {
            self.end();
        }
        self.sent.entry(peer).or_default();
        match self.ended {
            true => self.lose(peer),
            false => self.command(&Command::Connect(peer)),
        }
        Ok(())
    }

    fn disconnect(&mut self, peer: usize) {
        self.sent.remove(&peer);
        self.full.retain(|&other| other != peer);
        self.command(&Command::Disconnect(peer));
        let closed = || error!(PeerLost, "the connection to rank {peer} is closed").with_peer(peer);
        let open = self.open.iter_mut().filter(|(_, (other, _))| *other == peer);
        let tokens = open.filter_map(|(_, (_, token))| token.take());
        self.events.extend(tokens.map(|token| PortEvent::Done(token, Err(closed()))));
    }

    unsafe fn write(&mut self, write: &Write) -> Result<(), Refusal> {
        let Write { peer, from, to, len, immediate, report } = *write;
        self.full.retain(|&other| other != peer);
        if self.ended || !self.has_room(peer) {
            self.full.push(peer);
            return Err(Refusal::Again);
        }
        self.sent.entry(peer).and_modify(|sent| *sent = sent.wrapping_add(1));
        let [number, start] = from.key.map(|word| word as usize);
        let from = match len <= self.inline {
            true => {
                // SAFETY: the source outlives the call.
                Source::Inline(unsafe { std::slice::from_raw_parts(from.address, len) }.to_vec())
            }
            false => {
                Source::Segment { number, offset: from.address.addr().wrapping_sub(start), len }
            }
        };
        let report = match report {
            Report::Never => None,
            Report::SourceFree(token) => Some((self.open.insert((peer, Some(token))), false)),
            Report::Delivered(token) => Some((self.open.insert((peer, Some(token))), true)),
        };
        self.line.push(&Command::Write(
            peer,
            Post { from, to: (to.address, to.key), immediate, report },
        ));
        Ok(())
    }

    unsafe fn read(&mut self, _: &Read) -> Result<(), Refusal> {
        only_writes()
    }

    unsafe fn atomic(&mut self, _: &Atomic) -> Result<(), Refusal> {
        only_writes()
    }

    fn submit(&mut self) {
        self.line.flush();
    }

    fn joins_writes(&self) -> bool {
        self.joins_writes
    }

    fn poll(&mut self, events: &mut Vec<PortEvent>) {
        self.take_news();
        self.line.flush();
        events.append(&mut self.events);
    }

    fn slow_progress(&mut self, events: &mut Vec<PortEvent>) -> bool {
        // It leaves the bell alone, which may be ringing for a sleeper.
        let mut bell = [PollFd::new(&self.line, PollFlags::empty())];
        if poll(&mut bell, Some(&Timespec::default())) == Ok(1) || self.caller.death().is_some() {
            self.end();
        }
        events.append(&mut self.events);
        false
    }

    fn arm(&mut self) -> bool {
        if !self.ended && !self.line.answer_bell() {
            self.end();
        }
        let quiet = self.ended || self.line.arm(!self.full.is_empty());
        // The core tries again at its next poll, or has lost interest.
        let before = self.full.len();
        self.full = self.full.iter().copied().filter(|&peer| !self.has_room(peer)).collect();
        quiet && self.full.len() == before && self.events.is_empty()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.0.as_fd())
    }
}

impl Drop for ClientPort {
    fn drop(&mut self) {
        if self.process.is_inherited() {
            return;
        }
        let deadline = Deadline::after(LINGER);
        self.line.flush();
        while self.line.unsent() > 0 && !self.ended && !deadline.has_passed() {
            std::thread::sleep(Duration::from_micros(100));
            self.line.flush();
        }
        self.line.hang_up();
    }
}
