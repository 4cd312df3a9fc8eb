//! What a client and its proxy say to each other: requests on a socket, and posts and news in pipes.

use std::collections::BTreeSet;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use photon_backend_shm::Socket;
use photon_core::backend::{Capabilities, DeviceEvent, DeviceEventKind, RemotePlace};
use photon_core::{Error, ErrorKind, Result, error, make};
use photon_sys::cards::Offer;
use photon_sys::{occupy_standard_descriptors, os_error};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Entry, Stack};

/// What each message on the socket starts with. The number changes with anything in this file or in `pipe.rs`.
const PREFIX: &[u8] = b"PHOTON PROXY 1\n";

/// A [`RemotePlace`].
pub type Place = (u64, [u64; 2]);

pub fn place((address, key): Place) -> RemotePlace {
    RemotePlace { address, key }
}

/// A client's place in its job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Membership {
    pub job: u64,
    pub rank: usize,
    pub size: usize,
    pub endpoints: usize,
    pub one_host: bool,
    pub timeout: Duration,
    pub choice: Choice,
}

/// What a job chooses its network from.
#[derive(Clone, Serialize, Deserialize)]
pub struct Choice {
    /// Its value of `PHOTON_BACKEND`.
    pub backend: String,
    /// That of `PHOTON_RAILS`, or nothing.
    pub rails: String,
    /// The cards of its proxies, and of its ranks that have none.
    pub offers: BTreeSet<Offer>,
}

/// What a proxy says of itself to anybody of its user.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    /// Where its cards are.
    pub stack: Stack,
    /// Those cards.
    pub offer: Offer,
}

/// Each has one answer: an [`Outcome`] of the type that is named here.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// [`Description`], for this value of `PHOTON_BACKEND`.
    Describe(String),
    /// As [`Network::route`](crate::Network::route).
    Route(String),
    /// [`Welcome`]. It brings the client's arena.
    Join(Membership),
    /// `()`. It brings the next port's bell, and says where in the arena that port's pipes are.
    OpenPort { offset: u64 },
    /// `()`. Every rank's [`Entry`] is in the arena.
    Start { offset: u64, len: usize },
    /// The segment's number, and with `remote` its [`Place`] for each port.
    Register { offset: u64, len: usize, remote: bool },
    /// Each one's name, value and whether it can be set.
    Attributes,
    /// `()`.
    SetAttribute { name: String, value: String },
}

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub backend: String,
    pub capabilities: Capabilities,
    pub agreed: Vec<(String, String)>,
    pub joins_writes: bool,
    pub entry: Entry,
}

pub type Outcome<T> = Result<T, Failure>;

/// An [`Error`].
#[derive(Serialize, Deserialize)]
pub struct Failure(usize, String);

const ERROR_KINDS: [ErrorKind; 6] = {
    use ErrorKind::*;
    [Transport, InvalidArgument, Setting, Unavailable, Exhausted, PeerLost]
};

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let kind = ERROR_KINDS.iter().position(|&kind| kind == error.kind());
        Self(kind.unwrap_or(0), error.to_string())
    }
}

impl From<Failure> for Error {
    fn from(Failure(kind, text): Failure) -> Self {
        Self::new(ERROR_KINDS.get(kind).copied().unwrap_or(ErrorKind::Transport), text)
    }
}

/// What a client's port asks of the relay.
#[derive(Serialize, Deserialize)]
pub enum Command {
    Connect(usize),
    Disconnect(usize),
    Write(usize, Post),
}

#[derive(Serialize, Deserialize)]
pub struct Post {
    pub from: Source,
    pub to: Place,
    pub immediate: Option<u64>,
    /// The client's number for it, and whether its delivery is awaited or only its source.
    pub report: Option<(usize, bool)>,
}

#[derive(Serialize, Deserialize)]
pub enum Source {
    Inline(Vec<u8>),
    Segment { number: usize, offset: usize, len: usize },
}

/// What the relay tells a client's port.
#[derive(Serialize, Deserialize)]
pub enum News {
    Immediate(u64),
    Done(usize, Outcome<()>),
    Lost(usize, Failure),
    Device(Alert),
}

/// A [`DeviceEvent`].
#[derive(Serialize, Deserialize)]
pub struct Alert(usize, u32, String);

const EVENT_KINDS: [DeviceEventKind; 9] = {
    use DeviceEventKind::*;
    [
        PortUp,
        PortDown,
        AddressChange,
        QueuePairError,
        CompletionQueueError,
        ReceiveQueueError,
        ReceiveQueueLimit,
        DeviceFatal,
        Notice,
    ]
};

impl From<&DeviceEvent> for Alert {
    fn from(event: &DeviceEvent) -> Self {
        let kind = EVENT_KINDS.iter().position(|&kind| kind == event.kind);
        Self(kind.unwrap_or(usize::MAX), event.code, event.description.clone())
    }
}

impl From<Alert> for DeviceEvent {
    fn from(Alert(kind, code, text): Alert) -> Self {
        let kind = EVENT_KINDS.get(kind).copied().unwrap_or(DeviceEventKind::Unknown);
        make::device_event(kind, code, text)
    }
}

/// `bytes` with `message` behind them.
pub fn append(bytes: Vec<u8>, message: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(message, bytes).expect("a vector takes plain data")
}

/// Sends without waiting. There is room, since each side waits for the other's message.
pub fn send(socket: &Socket, message: &impl Serialize, file: Option<BorrowedFd<'_>>) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let bytes = append(PREFIX.to_vec(), message);
    let sent = net::sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL);
    sent.map(drop).map_err(broken)
}

pub fn answer<T: Serialize>(socket: &Socket, result: Result<T>) -> Result<()> {
    send(socket, &result.map_err(Failure::from), None)
}

/// The next message with the file that it brings, if one has come. The end of the connection is an error.
pub fn receive<T: DeserializeOwned>(socket: &Socket) -> Result<Option<(T, Option<OwnedFd>)>> {
    let len = match net::recv(socket, &mut [0], RecvFlags::PEEK | RecvFlags::TRUNC) {
        Err(Errno::AGAIN) => return Ok(None),
        Ok((_, 0)) => return Err(broken(Errno::PIPE)),
        peeked => peeked.map_err(broken)?.1,
    };
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, mut bytes) = (RecvAncillaryBuffer::new(&mut space), vec![0; len]);
    occupy_standard_descriptors();
    let parts = &mut [IoSliceMut::new(&mut bytes)];
    let received =
        net::recvmsg(socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC).map_err(broken)?;
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(error!(Exhausted, "no descriptor is left; raise the limit with `ulimit -n`"));
    }
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let message = bytes.strip_prefix(PREFIX).and_then(|body| postcard::from_bytes(body).ok());
    let foreign = || error!(Unavailable, "it speaks another protocol: use one release of Photon");
    Ok(Some((message.ok_or_else(foreign)?, file)))
}

fn broken(errno: Errno) -> Error {
    match errno {
        Errno::PIPE | Errno::CONNRESET => error!(Unavailable, "it has ended"),
        _ => os_error("use its socket", errno),
    }
}
