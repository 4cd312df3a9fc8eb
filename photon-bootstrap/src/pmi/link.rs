//! Requests to the launcher, and its replies.

use std::os::fd::RawFd;
use std::time::Duration;

use photon_core::{Error, Result, error};
use photon_sys::clock::Deadline;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::descriptor::Descriptor;
use super::line::{Line, Lines};
use crate::place::APART;
use crate::wait::any_ready;

pub(super) struct Link {
    descriptor: Descriptor,
    lines: Lines,
    /// The limit on each wait for the launcher.
    pub(super) timeout: Duration,
    /// The error of a request whose reply is overdue, and would be taken for that to the next.
    overdue: Option<Error>,
}

fn lost(cause: impl std::fmt::Display) -> Error {
    error!(
        Bootstrap,
        "the link to the launcher (PMI_FD) is lost: {cause}. The launcher has ended, or an earlier \
         program of this rank has already signed off from it"
    )
}

impl Link {
    pub(super) fn open(descriptor: RawFd, timeout: Duration) -> Result<Self> {
        let descriptor = Descriptor::new(descriptor).ok_or_else(|| {
            error!(
                Bootstrap,
                "PMI_FD={descriptor} is not an open socket: MPI_Finalize, or a program between the \
                 launcher and this one, has closed it. A program that a rank starts is no rank: {APART}"
            )
        })?;
        Ok(Self { descriptor, lines: Lines::default(), timeout, overdue: None })
    }

    /// Sends `request`, and returns the successful reply named `reply`.
    pub(super) fn ask(&mut self, request: &str, reply: &str) -> Result<Line> {
        self.overdue.clone().map_or(Ok(()), Err)?;
        self.send(request)?;
        match self.receive()? {
            Some(line) => expect(line, reply),
            None => Err(self.overdue.insert(self.silent()).clone()),
        }
    }

    pub(super) fn send(&mut self, request: &str) -> Result<()> {
        if !self.descriptor.is_open() {
            return Err(error!(
                Bootstrap,
                "the link to the launcher (PMI_FD) was closed, as MPI_Finalize does. Initialise \
                 Photon and exchange regions before that"
            ));
        }
        let (line, deadline) = (format!("{request}\n"), Deadline::after(self.timeout));
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            match send(self.descriptor, rest, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
                Ok(sent) => rest = &rest[sent..],
                Err(Errno::AGAIN | Errno::INTR) if self.wait(PollFlags::OUT, deadline)? => {}
                Err(Errno::AGAIN | Errno::INTR) => return Err(self.silent()),
                Err(cause) => return Err(lost(cause)),
            }
        }
        Ok(())
    }

    /// The next line, or `None` if the time runs out.
    pub(super) fn receive(&mut self) -> Result<Option<Line>> {
        // A first contact comes here with little stack to spare.
        let (mut buffer, deadline) = (vec![0; 4096], Deadline::after(self.timeout));
        loop {
            if let Some(line) = self.lines.pop().map_err(|_| lost("it sent an endless line"))? {
                return Ok(Some(line));
            }
            if !self.wait(PollFlags::IN, deadline)? {
                return Ok(None);
            }
            match recv(self.descriptor, &mut buffer[..], RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(lost("the other end closed it")),
                Ok((len, _)) => self.lines.push(&buffer[..len]),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(cause) => return Err(lost(cause)),
            }
        }
    }

    /// Whether the socket became ready in time.
    fn wait(&self, flags: PollFlags, deadline: Deadline) -> Result<bool> {
        any_ready(&mut [PollFd::new(&self.descriptor, flags)], deadline).map_err(lost)
    }

    fn silent(&self) -> Error {
        let (descriptor, timeout) = (self.descriptor.number, self.timeout);
        error!(
            Timeout,
            "timed out after {timeout:?} waiting for the launcher on PMI_FD={descriptor}"
        )
    }
}

/// Passes on `line` if it is a successful `reply`.
pub(super) fn expect(line: Line, reply: &str) -> Result<Line> {
    if line.command() == reply && line.succeeded() {
        return Ok(line);
    }
    let answer = line.excerpt();
    Err(error!(
        Bootstrap,
        "the launcher answered \"{answer}\" in place of a successful PMI {reply}"
    ))
}
