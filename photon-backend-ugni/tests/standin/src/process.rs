//! A real NIC is no part of the process: it takes no signal, and a forked child is not its peer.

use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;

/// Starts a thread that blocks all signals.
pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let [mut all, mut before] = [MaybeUninit::<libc::sigset_t>::zeroed(); 2];
    // SAFETY: the sets are valid, and only this thread's mask changes.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
        let thread = std::thread::spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        thread
    }
}

/// Waits until `stream` can be read. False means that the process that listened at the
/// other end has ended, though a child of it may still hold the socket.
pub fn await_peer(stream: &UnixStream) -> bool {
    let mut wanted = libc::pollfd { fd: stream.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: each pointer is to one value of the size that is given.
    unsafe {
        while libc::poll(&mut wanted, 1, 50) == 0 {
            let place = (&raw mut peer).cast();
            libc::getsockopt(wanted.fd, libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len);
            let status = std::fs::read_to_string(format!("/proc/{}/status", peer.pid));
            if status.map_or(true, |status| status.contains("State:\tZ")) {
                return false;
            }
        }
    }
    true
}
