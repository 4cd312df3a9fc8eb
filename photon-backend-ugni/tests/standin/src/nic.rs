//! The NIC: for each peer a thread that carries out posts, and one that serves it over a Unix socket.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst, fence};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use crate::process::{await_peer, spawn};
use crate::queue::{FAILED, Queue, RECOVERABLE, UNREACHABLE};

pub const PUT: u64 = 0;
pub const GET: u64 = 1;
pub const FETCH_ADD: u64 = 2;
pub const COMPARE_SWAP: u64 = 3;

/// What crosses the wire: the action, the memory handle, the address, the length, and two
/// operands. Those of a put say whether it raises a remote event, and with which data.
pub type Request = [u64; 7];

pub struct Region {
    pub start: u64,
    pub len: u64,
    pub read_only: bool,
    pub events: Option<Arc<Queue>>,
}

/// Registered memory. The lock is held while the NIC touches any of it.
#[derive(Default)]
pub struct Memory(pub Mutex<HashMap<[u64; 2], Region>>);

impl Memory {
    /// Runs `action` if the handle covers the range.
    pub fn with<T>(
        &self,
        (handle, address, len): ([u64; 2], u64, u64),
        action: impl FnOnce(&Region) -> T,
    ) -> Option<T> {
        let regions = self.0.lock().unwrap();
        let region = regions.get(&handle)?;
        let end = address.checked_add(len)?;
        (region.start <= address && end <= region.start + region.len).then(|| action(region))
    }

    /// The same, if the range may be written.
    fn change<T>(
        &self,
        place: ([u64; 2], u64, u64),
        action: impl FnOnce(&Region) -> T,
    ) -> Option<T> {
        self.with(place, |region| (!region.read_only).then(|| action(region)))?
    }

    fn load(&self, place: ([u64; 2], u64, u64)) -> Option<Vec<u8>> {
        // SAFETY: the range is registered.
        self.with(place, |_| unsafe {
            std::slice::from_raw_parts(place.1 as *const u8, place.2 as usize).to_vec()
        })
    }

    /// Places the second half first, and then raises any event.
    fn store(&self, place: ([u64; 2], u64, u64), bytes: &[u8], event: Option<u64>) -> Option<()> {
        let cut = ((place.1 + place.2 / 2) & !7).saturating_sub(place.1) as usize;
        self.change(place, |region| {
            for (offset, half) in [(cut, &bytes[cut..]), (0, &bytes[..cut])] {
                // SAFETY: the range is registered, and as long as `bytes`.
                unsafe { (place.1 as *mut u8).add(offset).copy_from(half.as_ptr(), half.len()) };
                fence(SeqCst);
            }
            // As on the hardware, memory without a destination queue swallows the event.
            if let Some((queue, data)) = region.events.as_ref().zip(event) {
                queue.lock().push(data);
            }
        })
    }

    /// Serves one request, and returns the bytes for the initiator.
    fn serve(&self, request: Request, payload: &[u8]) -> Option<Vec<u8>> {
        let [action, low, high, address, len, first, second] = request;
        let place = ([low, high], address, len);
        match action {
            PUT => self.store(place, payload, (first != 0).then_some(second)).map(|()| Vec::new()),
            GET => self.load(place),
            // Atomic against this NIC through the lock, but not against a CPU.
            // SAFETY: the word is registered, and its alignment was checked at the post.
            _ => self.change(place, |_| unsafe {
                let old = (address as *const u64).read_volatile();
                let swapped = if old == first { second } else { old };
                let new = if action == FETCH_ADD { old.wrapping_add(first) } else { swapped };
                (address as *mut u64).write_volatile(new);
                old.to_ne_bytes().to_vec()
            }),
        }
    }
}

pub struct Post {
    pub request: Request,
    pub local: ([u64; 2], u64, u64),
    /// Whether the network is to fail it, recoverably.
    pub doomed: bool,
    pub queue: Arc<Queue>,
    pub entry: u64,
}

/// The way to a thread that carries out posts. It ends when the channel closes.
type Courier = (Sender<Post>, JoinHandle<()>);

pub struct Nic {
    pub memory: Arc<Memory>,
    /// By instance, so that a stopped process holds up only what goes to it.
    senders: Mutex<HashMap<u32, Courier>>,
    /// Whether a thread is inside a call on this handle.
    pub entered: AtomicBool,
    /// The process that attached it.
    pub process: u32,
    cookie: u32,
    name: SocketAddr,
    closed: Arc<AtomicBool>,
    listener: Option<JoinHandle<()>>,
}

fn name(cookie: u32, instance: u32) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("ugni-standin-{cookie}-{instance}"))
}

impl Nic {
    /// Fails if the job has this instance already.
    pub fn attach(cookie: u32, instance: u32) -> io::Result<Self> {
        let name = name(cookie, instance)?;
        let listener = UnixListener::bind_addr(&name)?;
        let (memory, closed) = (Arc::<Memory>::default(), Arc::<AtomicBool>::default());
        let (serving, stop) = (memory.clone(), closed.clone());
        let listen = move || {
            let mut servers = Vec::new();
            for stream in listener.incoming().flatten().take_while(|_| !stop.load(SeqCst)) {
                let (memory, stream) = (serving.clone(), Arc::new(stream));
                servers.push((stream.clone(), spawn(move || serve_all(&memory, &stream))));
            }
            for (stream, server) in servers {
                let _ = stream.shutdown(Shutdown::Both);
                let _ = server.join().unwrap();
            }
        };
        let ((senders, entered), listener) = (Default::default(), Some(spawn(listen)));
        Ok(Self {
            memory,
            senders,
            entered,
            process: std::process::id(),
            cookie,
            name,
            closed,
            listener,
        })
    }

    pub fn post(&self, instance: u32, post: Post) {
        let start = || {
            let ((posts, inbox), memory) = (channel(), self.memory.clone());
            let target = name(self.cookie, instance).unwrap();
            (posts, spawn(move || send_all(&target, &memory, &inbox)))
        };
        self.senders.lock().unwrap().entry(instance).or_insert_with(start).0.send(post).unwrap();
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        self.closed.store(true, SeqCst);
        for (_, (posts, thread)) in self.senders.get_mut().unwrap().drain() {
            drop(posts);
            thread.join().unwrap();
        }
        if UnixStream::connect_addr(&self.name).is_ok() {
            self.listener.take().unwrap().join().unwrap();
        }
    }
}

fn receive(from: &mut impl Read, len: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len as usize];
    from.read_exact(&mut bytes).map(|()| bytes)
}

fn serve_all(memory: &Memory, mut stream: &UnixStream) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    loop {
        let head = receive(&mut reader, size_of::<Request>() as u64)?;
        let request: Request = std::array::from_fn(|i| u64::from_ne_bytes(head.as_chunks().0[i]));
        let payload = receive(&mut reader, if request[0] == PUT { request[4] } else { 0 })?;
        let reply = memory.serve(request, &payload);
        stream
            .write_all(&[&[u8::from(reply.is_some())], &reply.unwrap_or_default()[..]].concat())?;
    }
}

fn send_all(target: &SocketAddr, memory: &Memory, inbox: &Receiver<Post>) {
    let (mut pending, mut stream) = (Vec::new(), None);
    loop {
        if pending.is_empty() {
            let Ok(post) = inbox.recv() else { return };
            pending.push(post);
        }
        pending.extend(inbox.try_iter());
        fastrand::shuffle(&mut pending);
        for post in pending.split_off(pending.len() / 4) {
            let status = send(target, memory, &mut stream, &post).unwrap_or(FAILED | UNREACHABLE);
            post.queue.lock().push(post.entry | status);
        }
    }
}

/// Carries out a post, and returns the flags of its entry.
fn send(
    target: &SocketAddr,
    memory: &Memory,
    stream: &mut Option<BufReader<UnixStream>>,
    post: &Post,
) -> io::Result<u64> {
    if post.doomed {
        return Ok(FAILED | RECOVERABLE);
    }
    let stream = match stream {
        Some(stream) => stream,
        None => stream.insert(BufReader::new(UnixStream::connect_addr(target)?)),
    };
    let is_put = post.request[0] == PUT;
    let Some(payload) = (if is_put { memory.load(post.local) } else { Some(Vec::new()) }) else {
        return Ok(FAILED);
    };
    let head = post.request.map(u64::to_ne_bytes);
    stream.get_mut().write_all(&[head.as_flattened(), &payload].concat())?;
    if !await_peer(stream.get_ref()) {
        return Err(io::ErrorKind::TimedOut.into());
    }
    let done = receive(stream, 1)? == [1]
        && (is_put || memory.store(post.local, &receive(stream, post.local.2)?, None).is_some());
    Ok(if done { 0 } else { FAILED })
}
