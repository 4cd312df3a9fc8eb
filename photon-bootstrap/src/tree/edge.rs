//! The connection between a parent and a child.
//!
//! A frame is a word of 8 bytes. It is a [`Stop`], or the length of the bytes that follow.

use std::os::fd::OwnedFd;
use std::time::Duration;

use photon_sys::clock::Deadline;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::wait::any_ready;

/// With the rank in its low bits.
const GONE: u64 = 1 << 63;
const LATE: u64 = u64::MAX;

/// Why an allgather broke off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    /// This rank has closed its connections.
    Gone(usize),
    /// Some rank did not come in time.
    Late,
    /// This process has no memory for so many bytes.
    NoRoom(u64),
}

pub(super) struct Edge {
    /// It does not block.
    pub(super) socket: OwnedFd,
    /// Who is at the other end.
    pub(super) rank: usize,
}

impl Edge {
    pub(super) fn send(&self, bytes: &[u8], timeout: Duration) -> Result<(), Stop> {
        let head = (bytes.len() as u64).to_le_bytes();
        match self.write(&head, timeout).and_then(|()| self.write(bytes, timeout)) {
            // It may have said why.
            Err(gone @ Stop::Gone(_)) => Err(self.receive(Duration::ZERO).err().unwrap_or(gone)),
            outcome => outcome,
        }
    }

    /// Says why this rank is about to close, if that takes no wait.
    pub(super) fn tell(&self, stop: Stop) {
        let word = match stop {
            Stop::Gone(rank) => GONE | rank as u64,
            Stop::Late => LATE,
            Stop::NoRoom(_) => return,
        };
        let _ = self.write(&word.to_le_bytes(), Duration::ZERO);
    }

    pub(super) fn receive(&self, timeout: Duration) -> Result<Vec<u8>, Stop> {
        match u64::from_le_bytes(self.read(8, timeout)?.as_chunks().0[0]) {
            LATE => Err(Stop::Late),
            word @ GONE.. => Err(Stop::Gone((word - GONE) as usize)),
            len => self.read(len, timeout),
        }
    }

    pub(super) fn write(&self, mut bytes: &[u8], timeout: Duration) -> Result<(), Stop> {
        while !bytes.is_empty() {
            match send(&self.socket, bytes, SendFlags::NOSIGNAL) {
                Ok(sent) => bytes = &bytes[sent..],
                Err(Errno::AGAIN | Errno::INTR) => self.wait(PollFlags::OUT, timeout)?,
                Err(_) => return Err(Stop::Gone(self.rank)),
            }
        }
        Ok(())
    }

    fn read(&self, len: u64, timeout: Duration) -> Result<Vec<u8>, Stop> {
        let mut bytes = Vec::new();
        let room = usize::try_from(len).ok().filter(|&len| bytes.try_reserve_exact(len).is_ok());
        bytes.resize(room.ok_or(Stop::NoRoom(len))?, 0);
        let mut filled = 0;
        while filled < bytes.len() {
            match recv(&self.socket, &mut bytes[filled..], RecvFlags::empty()) {
                Ok((received @ 1.., _)) => filled += received,
                Err(Errno::AGAIN | Errno::INTR) => self.wait(PollFlags::IN, timeout)?,
                _ => return Err(Stop::Gone(self.rank)),
            }
        }
        Ok(bytes)
    }

    fn wait(&self, flags: PollFlags, timeout: Duration) -> Result<(), Stop> {
        let ready = any_ready(&mut [PollFd::new(&self.socket, flags)], Deadline::after(timeout));
        if ready == Ok(true) { Ok(()) } else { Err(Stop::Late) }
    }
}
