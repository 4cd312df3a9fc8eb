//! The line between a client's port and the relay: a pipe in shared memory each way, and a socket as the bell.
//!
//! The socket is used only to wake a side that sleeps. Its end is the other side's end.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicUsize, fence};

use photon_backend_shm::{Mapping, Socket};
use photon_core::MAX_RANKS;
use photon_core::host::Pages;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::messages::append;

const PIPE_BYTES: usize = 16 << 10;
/// The size of the memory that the two ends share.
pub const LINE_BYTES: usize = size_of::<Shared>();

/// What a sleeping side wants to be woken for.
const NEWS: u32 = 1;
const ROOM: u32 = 2;

#[repr(C, align(128))]
struct Padded<T>(T);

/// What one side writes. Only `wishes` is changed by the other too.
#[repr(C)]
struct Side {
    written: Padded<AtomicUsize>,
    /// Of the other side's bytes.
    read: Padded<AtomicUsize>,
    wishes: Padded<AtomicU32>,
    bytes: UnsafeCell<[u8; PIPE_BYTES]>,
}

#[repr(C)]
struct Shared {
    sides: [Side; 2],
    /// By peer: how many of the client's writes the relay is done with, wrapping.
    taken: [AtomicU8; MAX_RANKS],
}

#[derive(Clone, Copy)]
pub enum Role {
    Client,
    Relay,
}

/// One end, which sends `S` and receives `R`.
pub struct Line<S, R> {
    memory: Mapping,
    role: usize,
    bell: Socket,
    /// What has yet to go into the pipe.
    outbox: Vec<u8>,
    /// What has come out of the other, and how much of that was taken.
    inbox: (Vec<u8>, usize),
    /// Those of the other side's wishes that have come true since the last flush.
    granted: u32,
    garbled: bool,
    messages: PhantomData<fn(S) -> R>,
}

impl<S: Serialize, R: DeserializeOwned> Line<S, R> {
    /// # Safety
    /// The memory has [`LINE_BYTES`], which were zero when the first end was made.
    pub unsafe fn new(memory: Mapping, role: Role, bell: Socket) -> Self {
        let (outbox, inbox, granted, garbled, messages) = Default::default();
        Self { memory, role: role as usize, bell, outbox, inbox, granted, garbled, messages }
    }

    fn shared(&self) -> &Shared {
        // SAFETY: the mapping is long enough and aligned, and any bytes are a valid value.
        unsafe { self.memory.start().cast().as_ref() }
    }

    /// This side, and the other.
    fn sides(&self) -> (&Side, &Side) {
        let sides = &self.shared().sides;
        (&sides[self.role], &sides[1 - self.role])
    }

    /// Adds a message to those that the next flush sends.
    pub fn push(&mut self, message: &S) {
        self.outbox = append(std::mem::take(&mut self.outbox), message);
    }

    /// How many bytes wait to be sent.
    pub fn unsent(&self) -> usize {
        self.outbox.len()
    }

    fn room(&self) -> usize {
        let (own, other) = self.sides();
        let used = own.written.0.load(Relaxed).wrapping_sub(other.read.0.load(Acquire));
        PIPE_BYTES.saturating_sub(used)
    }

    /// Sends what there is room for, and wakes the other side if it waits for what this one has done. If
    /// something is left, the bell will ring when there is room: whoever sleeps on it knows nothing of that.
    pub fn flush(&mut self) {
        self.send();
        while !self.outbox.is_empty() {
            self.sides().0.wishes.0.fetch_or(ROOM, Relaxed);
            fence(SeqCst);
            if self.room() == 0 {
                return;
            }
            self.send();
        }
    }

    fn send(&mut self) {
        if !self.outbox.is_empty() {
            let (len, own) = (self.outbox.len().min(self.room()), self.sides().0);
            let written = own.written.0.load(Relaxed);
            let at = written % PIPE_BYTES;
            let (first, second) = self.outbox[..len].split_at(len.min(PIPE_BYTES - at));
            // SAFETY: both ranges are inside the pipe, and the reader is done with them.
            unsafe {
                let start = own.bytes.get().cast::<u8>();
                start.add(at).copy_from_nonoverlapping(first.as_ptr(), first.len());
                start.copy_from_nonoverlapping(second.as_ptr(), second.len());
            }
            own.written.0.store(written.wrapping_add(len), Release);
            self.outbox.drain(..len);
            self.granted |= if len > 0 { NEWS } else { 0 };
        }
        let granted = std::mem::take(&mut self.granted);
        if granted != 0 {
            // Pairs with the fence in `arm`: either that side sees what was done, or this one its wishes.
            fence(SeqCst);
            let wishes = &self.sides().1.wishes.0;
            if wishes.load(Relaxed) & granted != 0 && wishes.swap(0, Relaxed) != 0 {
                // A bell that is full is readable too.
                let _ = net::send(&self.bell, &[0], SendFlags::NOSIGNAL);
            }
        }
    }

    fn unread(&self) -> usize {
        let (own, other) = self.sides();
        other.written.0.load(Acquire).wrapping_sub(own.read.0.load(Relaxed)).min(PIPE_BYTES)
    }

    /// Empties the other side's pipe for [`next`](Self::next), and says whether anything was there.
    pub fn fetch(&mut self) -> bool {
        let len = self.unread();
        if len == 0 {
            return false;
        }
        let (mut bytes, taken) = std::mem::take(&mut self.inbox);
        bytes.drain(..taken);
        let (own, other) = self.sides();
        let read = own.read.0.load(Relaxed);
        let at = read % PIPE_BYTES;
        let first = len.min(PIPE_BYTES - at);
        // SAFETY: both ranges are inside the pipe, and the writer is done with them.
        unsafe {
            let start = other.bytes.get().cast::<u8>();
            bytes.extend_from_slice(std::slice::from_raw_parts(start.add(at), first));
            bytes.extend_from_slice(std::slice::from_raw_parts(start, len - first));
        }
        own.read.0.store(read.wrapping_add(len), Release);
        self.inbox = (if self.garbled { Vec::new() } else { bytes }, 0);
        self.granted |= ROOM;
        true
    }

    /// The next message, if all of it was fetched. Bytes that are none end the line.
    pub fn next(&mut self) -> Option<R> {
        let (bytes, taken) = &mut self.inbox;
        match postcard::take_from_bytes(&bytes[*taken..]) {
            Ok((message, rest)) => {
                *taken = bytes.len() - rest.len();
                Some(message)
            }
            Err(postcard::Error::DeserializeUnexpectedEnd) => None,
            Err(_) => {
                self.garbled = true;
                self.hang_up();
                None
            }
        }
    }

    /// How many writes to `peer` the relay is done with, wrapping.
    pub fn taken(&self, peer: usize) -> u8 {
        self.shared().taken[peer].load(Relaxed)
    }

    /// Adds one to those.
    pub fn count_taken(&mut self, peer: usize) {
        self.shared().taken[peer].store(self.taken(peer).wrapping_add(1), Relaxed);
        self.granted |= ROOM;
    }

    /// Asks for the bell to be rung, and says whether nothing is left to do first. One who waits for
    /// writes to be [`taken`](Self::taken) says so, and looks at those afterwards.
    pub fn arm(&mut self, waits: bool) -> bool {
        self.flush();
        let backed_up = !self.outbox.is_empty();
        self.sides().0.wishes.0.store(if waits || backed_up { NEWS | ROOM } else { NEWS }, Relaxed);
        fence(SeqCst);
        self.unread() == 0 && !(backed_up && self.room() > 0)
    }

    /// Takes that request back.
    pub fn disarm(&self) {
        self.sides().0.wishes.0.store(0, Relaxed);
    }

    /// Silences the bell, and says whether the other side is still there.
    pub fn answer_bell(&self) -> bool {
        loop {
            match net::recv(&self.bell, &mut [0], RecvFlags::empty()) {
                Ok((_, 1..)) => {}
                outcome => return outcome == Err(Errno::AGAIN),
            }
        }
    }

    /// Ends the line for both sides. What is in the pipes can still be read.
    pub fn hang_up(&self) {
        let _ = net::shutdown(&self.bell, Shutdown::Both);
    }
}

impl<S, R> AsFd for Line<S, R> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use photon_backend_shm::Arena;
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    type Texts = Line<String, String>;

    fn ends() -> (Texts, Texts) {
        let (arena, (first, second)) =
            (Arena::new(LINE_BYTES as u64).unwrap(), Socket::pair().unwrap());
        // SAFETY: the arena is new, and long enough.
        let end = |role, bell| unsafe { Line::new(arena.map(0, LINE_BYTES).unwrap(), role, bell) };
        (end(Role::Client, first), end(Role::Relay, second))
    }

    fn rings(line: &Texts) -> bool {
        poll(&mut [PollFd::new(line, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    #[test]
    fn messages_of_any_length_arrive_whole_and_each_side_wakes_the_other() {
        let (mut client, mut relay) = ends();
        let sent: Vec<_> =
            (0..40).map(|index| index.to_string().repeat(index * index * 9)).collect();
        sent.iter().for_each(|text| client.push(text));
        let mut received = Vec::new();
        assert!(relay.arm(false) && !rings(&relay));
        while received.len() < sent.len() {
            assert!(client.arm(false) && rings(&relay) && relay.answer_bell() && relay.fetch());
            received.extend(std::iter::from_fn(|| relay.next()));
            assert!(relay.arm(false));
            assert_eq!(rings(&client), client.unsent() > 0);
            assert!(client.answer_bell());
        }
        assert_eq!(received, sent);
    }

    #[test]
    fn a_side_that_fell_asleep_earlier_is_woken_to_send_the_rest() {
        let (mut client, mut relay) = ends();
        assert!(client.arm(false));
        client.push(&"x".repeat(2 * PIPE_BYTES));
        client.flush();
        assert!(!rings(&client) && relay.fetch());
        relay.flush();
        assert!(rings(&client));
    }

    #[test]
    fn what_was_sent_outlasts_its_sender() {
        let (mut client, mut relay) = ends();
        client.push(&"last".to_owned());
        client.flush();
        drop(client);
        assert!(!relay.answer_bell() && relay.fetch());
        assert_eq!(relay.next().as_deref(), Some("last"));
    }
}
