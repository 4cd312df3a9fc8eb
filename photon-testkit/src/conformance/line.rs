//! The socket between a rank and the test that started it. It carries all that is not Photon's.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// A rank's contribution to an allgather, or one rank's part of the answer.
pub const GATHER: u8 = 0;
/// The rank starts the case of this name.
pub const CASE: u8 = 1;
/// The rank has failed, with this message.
pub const FAILED: u8 = 2;
/// The rank ends, as it should. It contributes nothing to later allgathers.
pub const BYE: u8 = 3;
/// What the rank is to do.
pub const ORDERS: u8 = 4;

/// A message, as it is written.
pub fn frame(kind: u8, bytes: &[u8]) -> Vec<u8> {
    [&[kind][..], &(bytes.len() as u32).to_ne_bytes(), bytes].concat()
}

pub struct Line(pub UnixStream);

impl Line {
    pub fn send(&self, kind: u8, bytes: &[u8]) -> io::Result<()> {
        (&self.0).write_all(&frame(kind, bytes))
    }

    pub fn receive(&self) -> io::Result<(u8, Vec<u8>)> {
        let mut head = [0; 5];
        (&self.0).read_exact(&mut head)?;
        let [kind, len @ ..] = head;
        let mut bytes = vec![0; u32::from_ne_bytes(len) as usize];
        (&self.0).read_exact(&mut bytes)?;
        Ok((kind, bytes))
    }

    pub fn is_readable(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    /// The answer to an allgather.
    pub fn gathered(&self, size: usize) -> io::Result<Vec<Vec<u8>>> {
        (0..size).map(|_| Ok(self.receive()?.1)).collect()
    }

    pub fn allgather(&self, size: usize, mine: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.send(GATHER, mine)?;
        self.gathered(size)
    }
}
