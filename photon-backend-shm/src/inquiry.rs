//! The socket on which a rank tells its own user what it is doing.
//!
//! Whoever connects is sent one message, and is never read from. A process has a slot for each of its jobs.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use photon_sys::os_error;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, RecvFlags, SendFlags, SocketAddrUnix};

use crate::socket::Socket;

const SLOTS: usize = 64;
/// The longest answer. A socket has room for it at once.
pub const MAX_ANSWER: usize = 128 << 10;

fn address(process: u32, slot: usize) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("photon-{process}-status{slot}").as_bytes())
}

/// A rank's end.
pub struct Listener(Socket);

impl Listener {
    /// Listens in this process's first free slot, if it has one.
    pub fn open() -> photon_core::Result<Option<Self>> {
        let tries = (0..SLOTS).map(|slot| Socket::listen(&address(std::process::id(), slot)?));
        let found = tries.into_iter().find(|socket| !matches!(socket, Err(Errno::ADDRINUSE)));
        Ok(found
            .transpose()
            .map_err(|errno| os_error("listen for `photon status`", errno))?
            .map(Self))
    }

    /// Gives the `answer` to all of this user's processes that have asked.
    pub fn answer(&self, answer: impl FnOnce() -> Vec<u8>) {
        let answer = std::cell::LazyCell::new(answer);
        loop {
            match self.0.accept() {
                Ok(asker) => _ = net::send(&asker, &answer, SendFlags::NOSIGNAL),
                Err(Errno::ACCESS | Errno::CONNABORTED) => {}
                Err(_) => return,
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A question to one job of a process.
pub struct Question(Socket);

impl Question {
    /// Asks each job of a process. It fails with `ACCESS` if they are another user's.
    pub fn ask(process: u32) -> Result<Vec<Self>> {
        let (mut asked, mut trouble) = (Vec::new(), Ok(()));
        for slot in 0..SLOTS {
            match Socket::connect(&address(process, slot)?) {
                // A process of another PID namespace may have the same number there.
                Ok(socket) if socket.peer()?.pid.cast_unsigned() == process => {
                    asked.push(Self(socket))
                }
                Ok(_) | Err(Errno::CONNREFUSED) => {}
                Err(errno) => trouble = Err(errno),
            }
        }
        if asked.is_empty() { trouble.map(|()| asked) } else { Ok(asked) }
    }

    /// The answer, if it comes within that time.
    pub fn answer(&self, patience: Duration) -> Option<Vec<u8>> {
        let (limit, mut answer) = (Timespec::try_from(patience).ok(), vec![0; MAX_ANSWER]);
        retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::IN)], limit.as_ref())).ok()?;
        let (len, _) = net::recv(&self.0, &mut answer[..], RecvFlags::empty()).ok()?;
        answer.truncate(len);
        (len > 0).then_some(answer)
    }
}
