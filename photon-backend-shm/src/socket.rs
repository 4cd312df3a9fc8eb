//! The Unix sockets between neighbours, and what is said on them. None of the calls blocks.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use photon_sys::{occupy_standard_descriptors, os_error};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::geteuid;

use crate::fork::Uninherited;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The random number from which a rank's socket addresses are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name(pub u64);

impl Name {
    fn address(self, what: &str, index: usize) -> Result<SocketAddrUnix> {
        SocketAddrUnix::new_abstract_name(
            format!("photon-{:016x}-{what}{index}", self.0).as_bytes(),
        )
    }

    pub(crate) fn listener(self, index: usize) -> Result<SocketAddrUnix> {
        self.address("door", index)
    }

    pub(crate) fn slot(self, index: usize) -> Result<SocketAddrUnix> {
        self.address("slot", index)
    }

    pub(crate) fn bell(self, index: usize) -> Result<SocketAddrUnix> {
        self.address("bell", index)
    }

    /// Whether the rank of this name can be given memory: whether it shares this process's kernel,
    /// network namespace and user. Host names say none of that.
    pub fn is_reachable(self) -> photon_core::Result<bool> {
        match self.listener(0).and_then(|address| Socket::connect(&address)) {
            // A full backlog shows that it is there, too.
            Ok(_) | Err(Errno::AGAIN) => Ok(true),
            Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => {
                Err(os_error("look for neighbours", errno))
            }
            Err(_) => Ok(false),
        }
    }
}

/// Looks for ranks, at one system call each, and at no cost to them.
pub struct Scout(Socket);

impl Scout {
    /// It takes a descriptor.
    pub fn new() -> photon_core::Result<Self> {
        let socket = Socket::open(SocketType::DGRAM);
        socket.map(Self).map_err(|errno| os_error("look for neighbours", errno))
    }

    /// Whether the rank of this name shares this process's kernel and network namespace.
    pub fn finds(&self, name: Name) -> bool {
        name.bell(0).and_then(|bell| net::connect(&self.0, &bell)).is_ok()
    }
}

/// What one message says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// Here is my arena.
    Hello = 1,
    /// I have no descriptor left for yours.
    Full = 2,
    /// Serve your control ring.
    WakeProgressThread = 3,
    /// Wake your program: I could not ring its bell.
    Wake = 4,
    /// I have called you too, and that call stands.
    Crossed = 5,
}

pub struct Message {
    pub word: Word,
    pub rank: usize,
    pub file: Option<OwnedFd>,
    /// With a file: where its sender keeps its name.
    pub name_address: u64,
}

/// What `message` says, the rank that it claims to be from, and its address, if it is one of `job`.
pub fn parse(message: &[u8], job: u64) -> Option<(Word, usize, u64)> {
    let [theirs, rank, code, address]: [u64; 4] = bytemuck::try_pod_read_unaligned(message).ok()?;
    let known = [Word::Hello, Word::Full, Word::WakeProgressThread, Word::Wake, Word::Crossed];
    let word = known.into_iter().find(|&word| word as u64 == code && theirs == job)?;
    Some((word, rank as usize, address))
}

/// A connection, a listener, a bell or a socket for datagrams.
pub struct Socket(Uninherited);

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Socket {
    pub(crate) fn open(kind: SocketType) -> Result<Self> {
        occupy_standard_descriptors();
        net::socket_with(AddressFamily::UNIX, kind, FLAGS, None).map(Uninherited::new).map(Self)
    }

    /// Two that are connected to each other.
    pub fn pair() -> Result<(Self, Self)> {
        occupy_standard_descriptors();
        let ends = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        Ok((Self::adopt(ends.0), Self::adopt(ends.1)))
    }

    /// One of a [`pair`](Self::pair) that another process has handed over.
    pub fn adopt(socket: OwnedFd) -> Self {
        Self(Uninherited::new(socket))
    }

    /// A listener.
    pub fn listen(address: &SocketAddrUnix) -> Result<Self> {
        let socket = Self::open(SocketType::SEQPACKET)?;
        net::bind(&socket, address)?;
        net::listen(&socket, i32::MAX)?;
        Ok(socket)
    }

    pub(crate) fn bell(name: Name, index: usize) -> Result<Self> {
        let socket = Self::open(SocketType::DGRAM)?;
        net::bind(&socket, &name.bell(index)?)?;
        Ok(socket)
    }

    /// Connects, and makes sure that the listener is this user's before anything is sent.
    pub fn connect(address: &SocketAddrUnix) -> Result<Self> {
        let socket = Self::open(SocketType::SEQPACKET)?;
        net::connect(&socket, address)?;
        socket.of_this_user()
    }

    /// Accepts a connection. Another user's is closed, and gives `ACCESS`.
    pub fn accept(&self) -> Result<Self> {
        occupy_standard_descriptors();
        Self(Uninherited::new(net::accept_with(self, FLAGS)?)).of_this_user()
    }

    fn of_this_user(self) -> Result<Self> {
        if self.peer()?.uid == geteuid().as_raw() { Ok(self) } else { Err(Errno::ACCESS) }
    }

    /// Who is at the other end. The id of a process in another namespace is 0, which `rustix` cannot
    /// hold.
    pub(crate) fn peer(&self) -> Result<libc::ucred> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let (socket, mut len) = (self.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        let place = (&raw mut peer).cast();
        // SAFETY: the place has that length.
        match unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len)
        } {
            0 => Ok(peer),
            _ => Err(Errno::ACCESS),
        }
    }

    pub(crate) fn send(
        &self,
        job: u64,
        rank: usize,
        word: Word,
        memory: Option<(BorrowedFd<'_>, &Name)>,
    ) -> Result<()> {
        let (file, name) = memory.unzip();
        let name_address = name.map_or(0, |name| (&raw const name.0).expose_provenance() as u64);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        let words = [job, rank as u64, word as u64, name_address];
        let bytes = [IoSlice::new(bytemuck::bytes_of(&words))];
        net::sendmsg(self, &bytes, &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// The next message, if one has come. The end of the connection, and anything that is not a
    /// message of this job, is an error.
    pub(crate) fn receive(&self, job: u64) -> Result<Option<Message>> {
        self.read(job, RecvFlags::empty())
    }

    /// The same for a message that may bring a file. If there is no descriptor for that, the message is given
    /// without it, and also stays.
    pub(crate) fn receive_file(&self, job: u64) -> Result<Option<Message>> {
        occupy_standard_descriptors();
        let message = self.read(job, RecvFlags::PEEK)?;
        if message.as_ref().is_some_and(|it| it.word != Word::Hello || it.file.is_some()) {
            let discard = || net::recv(self, &mut [0], RecvFlags::empty());
            // A peer's closing may be reported first.
            discard().or_else(|_| discard())?;
        }
        Ok(message)
    }

    fn read(&self, job: u64, flags: RecvFlags) -> Result<Option<Message>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        // A word to spare shows a message that is too long.
        let mut words = [0u64; 5];
        let mut bytes = [IoSliceMut::new(bytemuck::bytes_of_mut(&mut words))];
        let mut receive =
            || net::recvmsg(self, &mut bytes, &mut control, flags | RecvFlags::CMSG_CLOEXEC);
        // A peer that closed with messages unread is reported before what it had sent.
        let received = match receive() {
            Err(Errno::CONNRESET) => receive(),
            received => received,
        };
        let len = match received {
            Err(Errno::AGAIN) => return Ok(None),
            received => received?.bytes,
        };
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let (word, rank, name_address) =
            parse(&bytemuck::bytes_of(&words)[..len], job).ok_or(Errno::PIPE)?;
        Ok(Some(Message { word, rank, file, name_address }))
    }

    /// Sends a datagram to a bell.
    pub(crate) fn ring(&self, name: Name, index: usize) -> Result<()> {
        net::sendto(self, &[0], SendFlags::NOSIGNAL, &name.bell(index)?).map(drop)
    }

    /// Empties a bell.
    pub(crate) fn clear_wakeups(&self) {
        for _ in 0..64 {
            if net::recv(self, &mut [0], RecvFlags::empty()).is_err() {
                break;
            }
        }
    }
}
