//! One endpoint's connections to its neighbours.
//!
//! Either side connects and sends its arena, and the other answers with its own. If both start at
//! once, the connection that the lower rank made is kept.
//!
//! A link is up for the side that answers as soon as it has. So only that side may decline for lack of
//! descriptors, which leaves both as they were, and a caller sets one aside for the answer.

use std::collections::{HashMap, HashSet, VecDeque};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use photon_core::backend::Refusal;
use photon_core::host::{LinkEvent, Pages, SharedPort};
use photon_core::{Error, ErrorKind, Result, error};
use photon_sys::{occupy_standard_descriptors, os_error, spare_descriptor};
use rustix::event::{Timespec, epoll};
use rustix::fs::SeekFrom;
use rustix::io::Errno;

use crate::arena::Arena;
use crate::datagrams::{Sender, Slot};
use crate::pages::Mapping;
use crate::process::Process;
use crate::socket::{Message, Name, Socket, Word};

/// The epoll token of the listener, and of connections that have not said who they are.
const LISTENER: u64 = u64::MAX;
/// That of the socket for datagrams.
const SLOT: u64 = LISTENER - 1;
/// How many of those connections are kept waiting.
const MAX_STRANGERS: usize = 1024;

/// An endpoint's sockets. They exist before its name is published, so nobody else can take it.
pub struct Sockets {
    name: Name,
    listener: Socket,
    bell: Socket,
    slot: Slot,
    poller: OwnedFd,
}

impl Sockets {
    /// Opens the sockets of endpoint `index`.
    pub fn open(name: Name, index: usize) -> Result<Arc<Self>> {
        let open = || {
            let (listener, bell) =
                (Socket::listen(&name.listener(index)?)?, Socket::bell(name, index)?);
            let (slot, poller) =
                (Slot::open(name, index)?, epoll::create(epoll::CreateFlags::CLOEXEC)?);
            let sockets = Self { name, listener, bell, slot, poller };
            sockets.watch(&sockets.slot, SLOT)?;
            sockets.watch(&sockets.listener, LISTENER).map(|()| sockets)
        };
        open().map(Arc::new).map_err(|errno| os_error("listen for neighbours", errno))
    }

    /// Readable whenever [`SharedPort::slow_progress`] has work.
    pub fn slow_descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    /// Readable after a neighbour's [`SharedPort::wake`], until
    /// [`clear_wakeups`](Self::clear_wakeups).
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    /// Clears earlier wake-ups.
    pub fn clear_wakeups(&self) {
        self.bell.clear_wakeups();
    }

    fn watch(&self, socket: &impl AsFd, token: u64) -> rustix::io::Result<()> {
        let (data, flags) = (epoll::EventData::new_u64(token), epoll::EventFlags::IN);
        match epoll::add(&self.poller, socket, data, flags) {
            Err(Errno::EXIST) => epoll::modify(&self.poller, socket, data, flags),
            added => added,
        }
    }
}

#[derive(Default)]
struct Neighbour {
    /// Absent while a connection has yet to be made.
    socket: Option<Socket>,
    arena: Option<OwnedFd>,
    /// Keeps a descriptor for the arena, while a call is unanswered.
    reserved: Option<OwnedFd>,
    /// Present from its wireup message until a read of it fails.
    process: Option<Process>,
    /// Whether this side's arena has been sent.
    wireup_sent: bool,
}

/// The [`SharedPort`] of one endpoint.
pub struct ShmPort {
    rank: usize,
    index: usize,
    job: u64,
    sockets: Arc<Sockets>,
    arena: Arc<Arena>,
    names: Arc<[Option<Name>]>,
    neighbours: HashMap<usize, Neighbour>,
    departed: HashSet<usize>,
    /// The neighbours whose answer waits, because the program has taken the descriptor that was meant for it.
    /// Their sockets are not watched meanwhile.
    unheard: Vec<usize>,
    strangers: Vec<Socket>,
    /// The neighbours whose wireup message met a full queue, or waits behind one that did. Answers
    /// come first, since each lets a connection go up.
    retries: VecDeque<usize>,
    /// Whether this user has as many descriptors in flight as `ulimit -n` allows. Calls would only
    /// be dropped again, and keep the neighbours from taking those in.
    congested: bool,
    /// Closed when descriptors run out, so that a caller can be told.
    spare: Option<OwnedFd>,
    /// Whether callers are waiting that could not be accepted even so. The listener is not watched
    /// meanwhile, since it would stay readable.
    deaf: bool,
    sender: Sender,
}

impl ShmPort {
    /// The port of endpoint `index`. `names` has, by rank, the name of each neighbour.
    pub fn new(
        rank: usize,
        index: usize,
        job: u64,
        sockets: Arc<Sockets>,
        arena: Arc<Arena>,
        names: Arc<[Option<Name>]>,
    ) -> Result<Self> {
        let (neighbours, departed, unheard, strangers, retries) = Default::default();
        let spare = spare_descriptor().map_err(|errno| os_error("listen for neighbours", errno))?;
        Ok(Self {
            rank,
            index,
            job,
            sockets,
            arena,
            names,
            neighbours,
            departed,
            unheard,
            strangers,
            retries,
            spare: Some(spare),
            congested: false,
            deaf: false,
            sender: Sender::default(),
        })
    }

    /// Takes the spare descriptor back, before a neighbour's can take its place for good.
    fn restore_spare(&mut self) {
        if self.spare.is_none() {
            self.spare = spare_descriptor().ok();
        }
    }

    fn name(&self, peer: usize) -> Option<Name> {
        *self.names.get(peer)?
    }

    /// Sends this side's arena, connecting first if need be. Returns whether the link is now up.
    fn wire_up(&mut self, peer: usize) -> Result<bool> {
        let name = self.name(peer).ok_or_else(|| unreachable(peer))?;
        self.restore_spare();
        let neighbour = self.neighbours.entry(peer).or_default();
        let hello = |socket: &Socket| {
            self.sockets.watch(socket, peer as u64)?;
            socket.send(
                self.job,
                self.rank,
                Word::Hello,
                Some((self.arena.file(), &self.sockets.name)),
            )
        };
        let sent = match &neighbour.socket {
            Some(socket) => hello(socket),
            None => spare_descriptor().and_then(|reserved| {
                let socket = Socket::connect(&name.listener(self.index)?)?;
                hello(&socket)?;
                (neighbour.socket, neighbour.reserved) = (Some(socket), Some(reserved));
                Ok(())
            }),
        };
        match sent {
            Ok(()) => neighbour.wireup_sent = true,
            // The backlog is full, or too many descriptors are in flight. Both pass.
            Err(Errno::AGAIN) => self.retries.push_back(peer),
            Err(Errno::TOOMANYREFS) => {
                self.congested = true;
                match neighbour.socket {
                    Some(_) => self.retries.push_front(peer),
                    None => self.retries.push_back(peer),
                }
            }
            Err(Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE | Errno::ACCESS) => {
                return Err(unreachable(peer));
            }
            Err(errno) => return Err(os_error(&format!("connect to rank {peer}"), errno)),
        }
        Ok(neighbour.wireup_sent && neighbour.arena.is_some())
    }

    fn wire_up_and_report(&mut self, peer: usize, events: &mut Vec<LinkEvent>) {
        match self.wire_up(peer) {
            Ok(true) => events.push(LinkEvent::Up(peer)),
            Ok(false) => {}
            Err(error)
                if error.kind() == ErrorKind::Exhausted
                    && self.neighbours.get(&peer).is_some_and(|it| it.socket.is_none()) =>
            {
                self.forget(peer, error, events)
            }
            Err(error) => self.drop_link(peer, error, events),
        }
    }

    fn drop_link(&mut self, peer: usize, error: Error, events: &mut Vec<LinkEvent>) {
        // The arena stays until `disconnect`, since an `Up` may be ahead of this in the events.
        if let Some(neighbour) = self.neighbours.get_mut(&peer) {
            (neighbour.socket, neighbour.reserved) = (None, None);
        }
        if self.departed.insert(peer) {
            events.push(LinkEvent::Down(peer, error));
        }
    }

    /// Ends a call that one side could not afford. Either may call again.
    fn forget(&mut self, peer: usize, error: Error, events: &mut Vec<LinkEvent>) {
        self.neighbours.remove(&peer);
        events.push(LinkEvent::Declined(peer, error));
    }

    /// Accepts connections, and hears who they are.
    fn accept_callers(&mut self, events: &mut Vec<LinkEvent>) {
        for socket in std::mem::take(&mut self.strangers) {
            self.hear_stranger(socket, events);
        }
        let mut deaf = false;
        for _ in 0..4096 {
            match self.sockets.listener.accept() {
                Ok(socket) => self.hear_stranger(socket, events),
                Err(Errno::ACCESS | Errno::CONNABORTED) => {}
                Err(Errno::MFILE | Errno::NFILE) if self.spare.take().is_some() => {}
                Err(errno) => {
                    deaf = errno != Errno::AGAIN;
                    break;
                }
            }
        }
        self.restore_spare();
        if std::mem::replace(&mut self.deaf, deaf) != deaf {
            let flags = if deaf { epoll::EventFlags::empty() } else { epoll::EventFlags::IN };
            let data = epoll::EventData::new_u64(LISTENER);
            let _ = epoll::modify(&self.sockets.poller, &self.sockets.listener, data, flags);
        }
    }

    fn hear_stranger(&mut self, socket: Socket, events: &mut Vec<LinkEvent>) {
        self.restore_spare();
        occupy_standard_descriptors();
        let (peer, file, name_address) = match socket.receive(self.job) {
            Ok(Some(Message { word: Word::Hello, rank, file, name_address })) => {
                (rank, file, name_address)
            }
            Ok(None) if self.strangers.len() < MAX_STRANGERS => {
                if self.sockets.watch(&socket, LISTENER).is_ok() {
                    self.strangers.push(socket);
                }
                return;
            }
            _ => return,
        };
        if self.name(peer).is_none() || peer == self.rank || self.departed.contains(&peer) {
            return;
        }
        let own = self.neighbours.get(&peer).filter(|own| own.socket.is_some());
        if own.is_some_and(|own| own.arena.is_some() || self.rank < peer) {
            let _ = socket.send(self.job, self.rank, Word::Crossed, None);
            return;
        }
        // The kernel has dropped the caller's arena.
        if file.is_none() {
            let _ = socket.send(self.job, self.rank, Word::Full, None);
            return;
        }
        let (process, socket) = (process_of(&socket, name_address), Some(socket));
        self.neighbours
            .insert(peer, Neighbour { socket, arena: file, process, ..Neighbour::default() });
        self.wire_up_and_report(peer, events);
    }

    fn hear(&mut self, peer: usize, events: &mut Vec<LinkEvent>) {
        for _ in 0..256 {
            let Some(neighbour) = self.neighbours.get(&peer) else { return };
            let Some(socket) = &neighbour.socket else { return };
            if neighbour.arena.is_none() {
                return self.hear_answer(peer, events);
            }
            match socket.receive(self.job) {
                Ok(None) => return,
                Ok(Some(Message { word: Word::Wake, .. })) => events.push(LinkEvent::Wake),
                Ok(Some(_)) => {}
                Err(_) => {
                    let error = error!(PeerLost, "rank {peer} ended without finalizing");
                    return self.drop_link(peer, error, events);
                }
            }
        }
    }

    /// Hears what has become of this side's call.
    fn hear_answer(&mut self, peer: usize, events: &mut Vec<LinkEvent>) {
        self.restore_spare();
        let Some(neighbour) = self.neighbours.get_mut(&peer) else { return };
        let Some(socket) = &neighbour.socket else { return };
        neighbour.reserved = None;
        match socket.receive_file(self.job) {
            Ok(Some(Message { word: Word::Hello, file: None, .. })) => {
                let _ = epoll::delete(&self.sockets.poller, socket);
                self.unheard.push(peer);
            }
            Ok(Some(Message { word: Word::Hello, file, name_address, .. })) => {
                (neighbour.arena, neighbour.process) = (file, process_of(socket, name_address));
                events.push(LinkEvent::Up(peer));
            }
            Ok(Some(Message { word: Word::Full, .. })) => {
                let error = error!(
                    Exhausted,
                    "rank {peer} has reached its limit of open files; raise it with `ulimit -n`"
                );
                self.forget(peer, error, events);
            }
            Ok(Some(Message { word: Word::Crossed, .. })) => {
                // The peer's own call is waiting, unless this side has had to decline it.
                neighbour.socket = None;
                self.accept_callers(events);
                if self.neighbours.get(&peer).is_some_and(|now| now.arena.is_none()) {
                    let error = os_error(&format!("answer rank {peer}"), Errno::MFILE);
                    self.forget(peer, error, events);
                }
            }
            Ok(_) => neighbour.reserved = spare_descriptor().ok(),
            Err(_) => {
                // A call that it made before it went may be waiting, with ids behind it.
                neighbour.socket = None;
                self.accept_callers(events);
                if self.neighbours.get(&peer).is_some_and(|now| now.socket.is_none()) {
                    self.drop_link(peer, unreachable(peer), events);
                }
            }
        }
    }

    fn tell(&self, peer: usize, word: Word) {
        if let Some(socket) = self.neighbours.get(&peer).and_then(|known| known.socket.as_ref()) {
            // If its queue is full, its progress thread has enough to wake it.
            let _ = socket.send(self.job, self.rank, word, None);
        }
    }
}

fn process_of(socket: &Socket, name_address: u64) -> Option<Process> {
    Some(Process { id: socket.peer().ok()?.pid, name_address })
}

fn unreachable(peer: usize) -> Error {
    error!(PeerLost, "rank {peer} cannot be reached: it has finalized or ended")
}

impl ShmPort {
    /// The arena of this rank, or of one that is up.
    fn file(&self, rank: usize) -> Option<BorrowedFd<'_>> {
        let theirs = self.neighbours.get(&rank).and_then(|known| known.arena.as_ref());
        theirs.map(AsFd::as_fd).or_else(|| (rank == self.rank).then(|| self.arena.file()))
    }

    /// Has the kernel copy, and says whether it did. A pair stops trying after one refusal.
    fn copy(&mut self, peer: usize, copy: impl FnOnce(Process, Name) -> Option<bool>) -> bool {
        let Some((name, neighbour)) = self.name(peer).zip(self.neighbours.get_mut(&peer)) else {
            return false;
        };
        let outcome = neighbour.process.and_then(|process| copy(process, name));
        neighbour.process.take_if(|_| outcome.is_none());
        outcome == Some(true)
    }
}

impl SharedPort for ShmPort {
    fn reaches(&self, peer: usize) -> bool {
        self.name(peer).is_some()
    }

    fn connect(&mut self, peer: usize) -> Result<()> {
        if self.neighbours.contains_key(&peer) {
            return Ok(());
        }
        if self.congested {
            self.neighbours.insert(peer, Neighbour::default());
            self.retries.push_back(peer);
            return Ok(());
        }
        self.wire_up(peer).map(drop).inspect_err(|_| _ = self.neighbours.remove(&peer))
    }

    fn disconnect(&mut self, peer: usize) {
        self.neighbours.remove(&peer);
        self.departed.insert(peer);
    }

    fn map(&self, rank: usize, offset: u64, len: usize) -> Result<Box<dyn Pages>> {
        let file = self.file(rank).ok_or_else(|| unreachable(rank))?;
        Ok(Box::new(Mapping::shared(file, offset, len)?))
    }

    fn allocate(&self, len: usize) -> Result<(Box<dyn Pages>, u64)> {
        self.arena.allocate(len)
    }

    fn is_hole(&self, rank: usize, offset: u64, len: u64) -> bool {
        // Nobody uses the file's position, which this moves.
        self.file(rank).is_some_and(|file| match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Ok(data) => data - offset >= len,
            Err(errno) => errno == Errno::NXIO,
        })
    }

    fn may_copy(&self, peer: usize) -> bool {
        self.neighbours.get(&peer).is_some_and(|neighbour| neighbour.process.is_some())
    }

    unsafe fn read(&mut self, peer: usize, address: u64, to: *mut u8, len: usize) -> bool {
        // SAFETY: the caller's.
        self.copy(peer, |process, name| unsafe { process.read(name, address, to, len) })
    }

    unsafe fn write(&mut self, peer: usize, from: *const u8, address: u64, len: usize) -> bool {
        // SAFETY: the caller's.
        self.copy(peer, |process, name| unsafe { process.write(name, from, address, len) })
    }

    fn wake(&mut self, peer: usize) {
        if self.name(peer).is_some_and(|name| self.sockets.bell.ring(name, self.index).is_err()) {
            self.tell(peer, Word::Wake);
        }
    }

    fn wake_progress_thread(&mut self, peer: usize) {
        self.tell(peer, Word::WakeProgressThread);
    }

    fn send_datagrams(&mut self, peer: usize, bytes: &[u8]) -> Result<(), Refusal> {
        let name = self.name(peer).ok_or_else(|| Refusal::Failed(unreachable(peer)))?;
        self.sender.send(&self.sockets.slot, (name, self.index), bytes)
    }

    fn receive_datagrams(&mut self, room: &mut [u8]) -> Option<usize> {
        self.sockets.slot.receive(room)
    }

    fn set_polled(&mut self, polled: bool) {
        // A change needs no memory, and so cannot fail as adding it again could.
        let flags = if polled { epoll::EventFlags::empty() } else { epoll::EventFlags::IN };
        let data = epoll::EventData::new_u64(SLOT);
        let _ = epoll::modify(&self.sockets.poller, &self.sockets.slot, data, flags);
    }

    fn slow_progress(&mut self, events: &mut Vec<LinkEvent>) -> bool {
        self.congested = false;
        for _ in 0..self.retries.len() {
            if self.congested {
                break;
            }
            let Some(peer) = self.retries.pop_front() else { break };
            let waiting = self.neighbours.get(&peer).is_some_and(|known| !known.wireup_sent);
            if waiting && !self.departed.contains(&peer) {
                self.wire_up_and_report(peer, events);
            }
        }
        for peer in std::mem::take(&mut self.unheard) {
            let socket = self.neighbours.get(&peer).and_then(|known| known.socket.as_ref());
            if socket.is_some_and(|socket| self.sockets.watch(socket, peer as u64).is_err()) {
                self.unheard.push(peer);
            }
        }
        if self.deaf {
            self.accept_callers(events);
        }
        let mut ready = [MaybeUninit::uninit(); 64];
        if let Ok((ready, _)) =
            epoll::wait(&self.sockets.poller, &mut ready, Some(&Timespec::default()))
        {
            for token in ready.iter().map(|event| { event.data }.u64()) {
                match token {
                    LISTENER => self.accept_callers(events),
                    SLOT => events.push(LinkEvent::Datagrams),
                    peer => self.hear(peer as usize, events),
                }
            }
        }
        self.deaf || !self.retries.is_empty() || !self.unheard.is_empty()
    }
}

impl Drop for ShmPort {
    fn drop(&mut self) {
        // The sockets may outlive the port. From here on callers are refused, or hung up on.
        let _ = rustix::net::shutdown(&self.sockets.listener, rustix::net::Shutdown::Both);
        let _ = rustix::net::shutdown(&self.sockets.slot, rustix::net::Shutdown::Read);
        while matches!(self.sockets.listener.accept(), Ok(_) | Err(Errno::ACCESS)) {}
    }
}
