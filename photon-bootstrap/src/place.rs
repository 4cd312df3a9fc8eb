//! A launcher has one place for each rank, and the programs that a rank starts must not take it.
//!
//! They inherit the same variables. The place belongs to the first process that calls init, through
//! whatever shells and drivers the launcher has started it.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use photon_core::{Error, Result, error};

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net::{
    AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, connect, listen, socket_with,
};
use rustix::process::{Pid, geteuid, test_kill_process};

use crate::digest;
use crate::launcher::Launcher;
use crate::nesting::{Nesting, variable};
use crate::pmi::descriptor::{Descriptor, Withheld};

/// What to do about a program that is refused.
pub(crate) const APART: &str = "give it a job of its own with `photon run -n 1 PROGRAM`";

/// The process that has reserved the place, or 0.
static HOLDER: AtomicU32 = AtomicU32::new(0);

/// One job's use of the place.
pub(crate) struct Place {
    _link: Option<Withheld>,
}

fn no_rank(why: impl std::fmt::Display) -> Error {
    error!(Bootstrap, "this process is no rank of the launcher's job, {why}")
}

/// Fails in a child that a rank has forked.
pub(crate) fn check_fork() -> Result<()> {
    match HOLDER.load(Relaxed) {
        holder if holder == 0 || holder == std::process::id() => Ok(()),
        holder => Err(no_rank(format_args!("but a forked child of one (process {holder})"))),
    }
}

/// Fails in a program that a rank has started, even if the place is held by that rank's MPI.
pub(crate) fn check_parents(nesting: &Nesting) -> Result<()> {
    match nesting.parents().find(|parent| HOLDER.load(Relaxed) == 0 && parent.is_rank()) {
        Some(rank) => Err(no_rank(format_args!(
            "but was started by one ({}, process {}): {APART}",
            rank.name(),
            rank.id()
        ))),
        None => Ok(()),
    }
}

impl Place {
    /// Fails if another process has it, such as a rank whose helper has outlived its own parent.
    pub(crate) fn take(launcher: &Launcher) -> Result<Self> {
        let link = Descriptor::inherited().filter(|_| *launcher == Launcher::Pmi);
        let is_ours = match (launcher, link) {
            (Launcher::Pmix, _) => HOLDER.load(Relaxed) != 0 || reserve_name(),
            (_, Some(link)) => link.reserve(),
            (_, None) => return Ok(Self { _link: None }),
        };
        if !is_ours {
            return Err(no_rank(format_args!("since another has that place already: {APART}")));
        }
        HOLDER.store(std::process::id(), Relaxed);
        Ok(Self { _link: link.map(Withheld::new) })
    }
}

/// Reserves a rank of a PMIx job, whose server would let a second process in, by listening on a name
/// until this process ends. False if a living process of this user has done so.
fn reserve_name() -> bool {
    let names = ["PMIX_NAMESPACE", "PMIX_RANK", "PMIX_SERVER_URI2"];
    let place = digest(names.map(|name| variable(name).unwrap_or_default()).join(" ").as_bytes());
    let name = format!("photon-place-{}", hex::encode(place));
    let socket = || -> rustix::io::Result<OwnedFd> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        fcntl_dupfd_cloexec(socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?, 3)
    };
    let attempt = || {
        let (socket, name) = (socket()?, SocketAddrUnix::new_abstract_name(name.as_bytes())?);
        if bind(&socket, &name).and_then(|()| listen(&socket, i32::MAX)).is_ok() {
            std::mem::forget(socket);
            return Ok(true);
        }
        connect(&socket, &name)?;
        // A forked child keeps the name after its parent's end.
        let has_ended = |pid| test_kill_process(pid) == Err(Errno::SRCH);
        Ok(peer_of(&socket).is_none_or(|holder| {
            holder.uid != geteuid().as_raw()
                || holder.pid.cast_unsigned() == std::process::id()
                || Pid::from_raw(holder.pid).is_some_and(has_ended)
        }))
    };
    // Only a holder has a queue that callers can fill.
    attempt().unwrap_or_else(|errno: Errno| errno != Errno::AGAIN)
}

/// Who made the other end of a socket. The id is 0 for a process of another namespace, which rustix's
/// own call cannot return.
pub(crate) fn peer_of(socket: impl AsFd) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (socket, place) = (socket.as_fd().as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the place has that length.
    let status =
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len) };
    (status == 0).then_some(peer)
}
