//! A client's requests, each of which waits for its answer.

use std::os::fd::BorrowedFd;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use photon_backend_shm::Socket;
use photon_core::{Error, Result, error};
use photon_sys::clock::Deadline;
use photon_sys::lock;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use serde::de::DeserializeOwned;

use crate::Address;
use crate::door::check_user;
use crate::messages::{Outcome, Request, receive, send};

/// The pause between calls to a proxy that cannot take one yet.
const REDIAL: Duration = Duration::from_micros(500);

pub struct Caller {
    socket: Socket,
    /// Held from a request to its answer.
    turn: Mutex<()>,
    address: Address,
    neighbour: Option<usize>,
    timeout: Duration,
    death: OnceLock<Error>,
}

impl Caller {
    /// Connects to the proxy at `address`, and waits for it to listen if it is rank `neighbour`.
    pub fn call(address: &Address, neighbour: Option<usize>, timeout: Duration) -> Result<Self> {
        check_user()?;
        let deadline = Deadline::after(timeout);
        let socket = loop {
            let errno = match address.connect() {
                Ok(socket) => break socket,
                Err(errno) => errno,
            };
            let is_early =
                neighbour.is_some() && matches!(errno, Errno::NOENT | Errno::CONNREFUSED);
            if !(is_early || errno == Errno::AGAIN) || deadline.has_passed() {
                // A neighbour that was killed at its door has left the file.
                is_early.then(|| address.sweep());
                return Err(address.unreachable(errno));
            }
            std::thread::sleep(REDIAL);
        };
        let (turn, death) = Default::default();
        Ok(Self { socket, turn, address: address.clone(), neighbour, timeout, death })
    }

    /// Where the proxy is.
    pub fn place(&self) -> String {
        self.neighbour.map_or_else(|| self.address.to_string(), |rank| format!("rank {rank}"))
    }

    pub fn name(&self) -> String {
        format!("the proxy at {}", self.place())
    }

    /// Why the proxy is of no more use, once that is known.
    pub fn death(&self) -> Option<&Error> {
        self.death.get()
    }

    /// Gives the proxy up. It then closes the lines of all ports.
    pub fn give_up(&self, cause: &Error) -> &Error {
        self.death.get_or_init(|| {
            let _ = shutdown(&self.socket, Shutdown::Both);
            Error::new(cause.kind(), format!("{} cannot be used: {cause}", self.name()))
        })
    }

    pub fn ask<T: DeserializeOwned>(
        &self,
        request: &Request,
        file: Option<BorrowedFd<'_>>,
    ) -> Result<T> {
        let _turn = lock(&self.turn);
        self.death().cloned().map_or(Ok(()), Err)?;
        let outcome = send(&self.socket, request, file).and_then(|()| self.await_answer());
        outcome.map_err(|cause| self.give_up(&cause).clone())?.map_err(|failure| {
            let cause = Error::from(failure);
            Error::new(cause.kind(), format!("{} says: {cause}", self.name()))
        })
    }

    fn await_answer<T: DeserializeOwned>(&self) -> Result<Outcome<T>> {
        let (timeout, deadline) = (self.timeout, Deadline::after(self.timeout));
        loop {
            if let Some((outcome, _)) = receive(&self.socket)? {
                return Ok(outcome);
            }
            let silent =
                || error!(Unavailable, "it has not answered for PHOTON_TIMEOUT ({timeout:?})");
            let sleep = Timespec::try_from(deadline.next_sleep().ok_or_else(silent)?).ok();
            let _ = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], sleep.as_ref());
        }
    }
}
