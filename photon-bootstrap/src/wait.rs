//! Waiting for sockets, on the clock that leaves out suspensions.

use photon_sys::clock::Deadline;
use rustix::event::{PollFd, Timespec, poll};
use rustix::io::{Errno, Result};

/// Whether one of them became ready in time.
pub(crate) fn any_ready(sockets: &mut [PollFd<'_>], deadline: Deadline) -> Result<bool> {
    loop {
        let sleep = deadline.next_sleep();
        let limit = Timespec::try_from(sleep.unwrap_or_default()).unwrap_or_default();
        match poll(sockets, Some(&limit)) {
            Ok(0) if sleep.is_none() => return Ok(false),
            Ok(0) | Err(Errno::INTR) => {}
            outcome => return outcome.map(|_| true),
        }
    }
}
