//! Keeps a forked child from holding a rank's sockets open, which would hide the rank's death.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// One bit per descriptor, up to Linux's default ceiling. The child's handler can take no lock.
static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

/// A socket that a forked child does not inherit.
pub struct Uninherited(OwnedFd);

impl Uninherited {
    pub fn new(socket: OwnedFd) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes only calls that are allowed after a fork.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(replace_all)) });
        let number = socket.as_raw_fd() as usize;
        if let Some(word) = MARKED.get(number / 64) {
            WORDS_USED.fetch_max(number / 64 + 1, SeqCst);
            word.fetch_or(1 << (number % 64), SeqCst);
        }
        Self(socket)
    }
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        let number = self.0.as_raw_fd() as usize;
        if let Some(word) = MARKED.get(number / 64) {
            word.fetch_and(!(1 << (number % 64)), SeqCst);
        }
    }
}

/// Puts an unconnected socket in each one's place, so that the numbers stay taken until their
/// owners close them.
extern "C" fn replace_all() {
    let words = MARKED.iter().take(WORDS_USED.load(SeqCst)).map(|word| word.load(SeqCst));
    for (index, word) in words.enumerate() {
        for number in (0..64).filter(|bit| word >> bit & 1 == 1).map(|bit| index as i32 * 64 + bit)
        {
            // SAFETY: the descriptor is ours, the child has one thread, and the number is valid
            // again afterwards. Closing first leaves room for the new one at any limit.
            unsafe {
                libc::close(number);
                let blank = libc::socket(libc::AF_UNIX, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0);
                if blank != number {
                    libc::dup3(blank, number, libc::O_CLOEXEC);
                    libc::close(blank);
                }
            }
        }
    }
}
