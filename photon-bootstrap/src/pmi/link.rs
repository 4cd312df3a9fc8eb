//! The socket that `PMI_FD` names.

use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use photon_core::{Error, Result, error};
use photon_sys::clock::Deadline;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::line::{Line, Lines};

/// The descriptor is borrowed: an MPI that starts later uses it too, and closes it in
/// `MPI_Finalize`. So its flags stay as they are, and each use checks that it is still the same.
pub(super) struct Link {
    descriptor: RawFd,
    inode: u64,
    lines: Lines,
    /// The limit on each wait for the launcher.
    pub(super) timeout: Duration,
}

fn borrow(descriptor: RawFd) -> BorrowedFd<'static> {
    // SAFETY: the launcher opened it for PMI clients such as this one, and it is not negative.
    // Whether it is still open is checked, by `fstat`, before anything else is done with it.
    unsafe { BorrowedFd::borrow_raw(descriptor) }
}

fn socket_inode(descriptor: RawFd) -> Option<u64> {
    let stat = (descriptor >= 0).then(|| fstat(borrow(descriptor)))?.ok()?;
    (FileType::from_raw_mode(stat.st_mode) == FileType::Socket).then_some(stat.st_ino)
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
        let inode = socket_inode(descriptor).ok_or_else(|| {
            error!(
                Bootstrap,
                "PMI_FD={descriptor} is not an open socket: MPI_Finalize, or a program between the \
                 launcher and this one, has closed it. To run as a job of one rank, unset PMI_FD, \
                 PMI_RANK and PMI_SIZE"
            )
        })?;
        Ok(Self { descriptor, inode, lines: Lines::default(), timeout })
    }

    /// Sends `request`, and returns the successful reply named `reply`.
    pub(super) fn ask(&mut self, request: &str, reply: &str) -> Result<Line> {
        self.send(request)?;
        let line = self.receive()?.ok_or_else(|| self.silent())?;
        expect(line, reply)
    }

    pub(super) fn send(&mut self, request: &str) -> Result<()> {
        if socket_inode(self.descriptor) != Some(self.inode) {
            return Err(error!(
                Bootstrap,
                "the link to the launcher (PMI_FD) was closed, as MPI_Finalize does. Initialise \
                 Photon and exchange regions before that"
            ));
        }
        let (line, deadline) = (format!("{request}\n"), Deadline::after(self.timeout));
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            match send(borrow(self.descriptor), rest, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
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
        let (mut buffer, deadline) = ([0; 4096], Deadline::after(self.timeout));
        loop {
            if let Some(line) = self.lines.pop().map_err(|_| lost("it sent an endless line"))? {
                return Ok(Some(line));
            }
            if !self.wait(PollFlags::IN, deadline)? {
                return Ok(None);
            }
            match recv(borrow(self.descriptor), &mut buffer, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(lost("the other end closed it")),
                Ok((len, _)) => self.lines.push(&buffer[..len]),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(cause) => return Err(lost(cause)),
            }
        }
    }

    /// Whether the socket became ready in time.
    fn wait(&self, flags: PollFlags, deadline: Deadline) -> Result<bool> {
        loop {
            let sleep = deadline.next_sleep();
            let limit = Timespec::try_from(sleep.unwrap_or_default()).unwrap_or_default();
            match poll(
                &mut [PollFd::from_borrowed_fd(borrow(self.descriptor), flags)],
                Some(&limit),
            ) {
                Ok(0) if sleep.is_none() => return Ok(false),
                Ok(0) | Err(Errno::INTR) => {}
                Ok(_) => return Ok(true),
                Err(cause) => return Err(lost(cause)),
            }
        }
    }

    fn silent(&self) -> Error {
        let Self { descriptor, timeout, .. } = self;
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
