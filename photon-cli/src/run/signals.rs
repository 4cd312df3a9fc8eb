//! Signals, read from a descriptor.

use std::fs::File;
use std::io::{self, Read};
use std::mem::{offset_of, zeroed};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};
use std::ptr::{null, null_mut};

use libc::signalfd_siginfo;
use rustix::process::Signal;

/// These end the job.
pub(crate) const ENDING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
const OTHERS: [Signal; 3] = [Signal::USR1, Signal::USR2, Signal::CHILD];

pub(crate) struct Signals {
    file: File,
    pub(super) former: Mask,
}

pub(crate) struct Caught {
    pub(crate) signal: Signal,
    /// A key was pressed, so the whole process group has the signal already.
    pub(super) from_terminal: bool,
}

/// A set of blocked signals.
#[derive(Clone, Copy)]
pub(super) struct Mask(libc::sigset_t);

impl Mask {
    /// Safe to call between fork and exec.
    pub(super) fn restore(&self) {
        // SAFETY: the set is initialised.
        unsafe { libc::sigprocmask(libc::SIG_SETMASK, &self.0, null_mut()) };
    }
}

impl Signals {
    pub(crate) fn take() -> io::Result<Self> {
        // SAFETY: the structs are plain data that outlive the calls, and the descriptor is new.
        unsafe {
            let (mut set, mut former, mut hangup) = (zeroed(), zeroed(), zeroed());
            libc::sigemptyset(&mut set);
            for signal in ENDING.iter().chain(&OTHERS) {
                libc::sigaddset(&mut set, signal.as_raw());
            }
            // Under `nohup` a hang-up stays ignored.
            libc::sigaction(libc::SIGHUP, null(), &mut hangup);
            if hangup.sa_sigaction == libc::SIG_IGN {
                libc::sigdelset(&mut set, libc::SIGHUP);
            }
            // An ignored SIGCHLD would lose the ranks' statuses, and a script's `&` ignores SIGINT.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            libc::sigprocmask(libc::SIG_BLOCK, &set, &mut former);
            match libc::signalfd(-1, &set, libc::SFD_CLOEXEC) {
                -1 => Err(io::Error::last_os_error()),
                file => Ok(Self { file: File::from_raw_fd(file), former: Mask(former) }),
            }
        }
    }

    /// Waits for a signal.
    pub(crate) fn next(&self) -> io::Result<Caught> {
        let mut info = [0; size_of::<signalfd_siginfo>()];
        (&self.file).read_exact(&mut info)?;
        let field = |offset: usize| i32::from_ne_bytes(info.as_chunks().0[offset / 4]);
        let signal = Signal::from_named_raw(field(offset_of!(signalfd_siginfo, ssi_signo)));
        let signal = signal.ok_or(io::ErrorKind::InvalidData)?;
        let by_kernel = field(offset_of!(signalfd_siginfo, ssi_code)) == libc::SI_KERNEL;
        Ok(Caught { signal, from_terminal: by_kernel && signal != Signal::HUP })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
