//! One socket through which an endpoint exchanges datagrams with all its neighbours.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use photon_core::backend::Refusal;
use photon_sys::os_error;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, SendFlags, SocketType, sockopt};
use rustix::process::{geteuid, getuid};

use crate::socket::{Name, Socket};

/// The socket that has the endpoint's address.
pub struct Slot {
    socket: Socket,
    /// This process's real and effective user.
    users: [libc::uid_t; 2],
}

impl AsFd for Slot {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The one control message that is read. The kernel drops any files that a stranger sends behind it.
#[repr(C)]
struct Credentials {
    head: libc::cmsghdr,
    sender: libc::ucred,
}

impl Slot {
    pub fn open(name: Name, index: usize) -> Result<Self, Errno> {
        let socket = Socket::open(SocketType::DGRAM)?;
        sockopt::set_socket_passcred(&socket, true)?;
        net::bind(&socket, &name.slot(index)?)?;
        Ok(Self { socket, users: [getuid().as_raw(), geteuid().as_raw()] })
    }

    /// The length of the next message, if one has come. That of another user is 0.
    pub fn receive(&self, room: &mut [u8]) -> Option<usize> {
        let mut bytes = libc::iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() };
        // SAFETY: both are plain data.
        let (mut message, mut control): (libc::msghdr, Credentials) = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut bytes, 1);
        message.msg_control = (&raw mut control).cast();
        message.msg_controllen = size_of::<Credentials>() as _;
        // SAFETY: the places have those lengths. `rustix` cannot hold the id of a process in another namespace.
        let len = unsafe { libc::recvmsg(self.as_fd().as_raw_fd(), &mut message, 0) };
        let is_own = control.head.cmsg_type == libc::SCM_CREDENTIALS
            && self.users.contains(&control.sender.uid);
        usize::try_from(len).ok().map(|len| if is_own { len } else { 0 })
    }
}

/// The kernel charges a message to its sender's socket until it is read, so a neighbour that has stopped
/// could use up the allowance for all. A socket that is so burdened is left for a new one.
#[derive(Default)]
pub struct Sender {
    /// Until there is one, the slot sends.
    socket: Option<Socket>,
}

impl Sender {
    pub fn send(
        &mut self,
        slot: &Slot,
        (name, index): (Name, usize),
        bytes: &[u8],
    ) -> Result<(), Refusal> {
        let send =
            |socket: &Socket| net::sendto(socket, bytes, SendFlags::NOSIGNAL, &name.slot(index)?);
        let socket = self.socket.as_ref().unwrap_or(&slot.socket);
        let mut sent = send(socket);
        if sent == Err(Errno::AGAIN)
            && is_burdened(socket)
            && let Ok(new) = Socket::open(SocketType::DGRAM)
        {
            sent = send(self.socket.insert(new));
        }
        sent.map(drop).map_err(|errno| match errno {
            Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM | Errno::INTR => Refusal::Again,
            _ => Refusal::Failed(os_error("send a datagram to a neighbour", errno)),
        })
    }
}

fn is_burdened(socket: &Socket) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(&Timespec::default())) == Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slots<const N: usize>(test: u64) -> (Name, [Slot; N]) {
        let name = Name(u64::from(std::process::id()) << 32 | test);
        (name, std::array::from_fn(|index| Slot::open(name, index).unwrap()))
    }

    #[test]
    fn neighbours_that_read_nothing_keep_no_datagram_from_another() {
        let ((name, slots), mut sender) = (slots::<10>(1), Sender::default());
        for stopped in 2..10 {
            let mut send = || sender.send(&slots[0], (name, stopped), &[0; 16 << 10]);
            assert!(matches!((0..100_000).find_map(|_| send().err()), Some(Refusal::Again)));
        }
        sender.send(&slots[0], (name, 1), b"through").unwrap();
        let mut room = [0; 16];
        assert_eq!(slots[1].receive(&mut room).map(|len| &room[..len]), Some(&b"through"[..]));
        assert_eq!(slots[1].receive(&mut room), None);
    }

    #[test]
    fn a_message_of_another_user_is_empty() {
        let (name, [from, mut to]) = slots(2);
        to.users = [getuid().as_raw().wrapping_add(1); 2];
        Sender::default().send(&from, (name, 1), b"forged").unwrap();
        assert_eq!([to.receive(&mut [0; 16]), to.receive(&mut [0; 16])], [Some(0), None]);
    }
}
