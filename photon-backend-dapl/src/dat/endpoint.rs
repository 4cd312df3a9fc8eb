//! Service points, DAT's endpoints, and the shared receive queue.

use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;
use photon_core::backend::{DeviceAtomic, LocalPlace, RemotePlace};
use photon_sys::send_queue::Verb;
use photon_sys::signals;

use super::abi::{
    self, EndpointWishes, Event, RemoteSegment, RequestFacts, Segment, SharedQueueWishes,
};
use super::{Adapter, Dispatcher, Memory, Outcome, Owned, SocketAddress, check};

/// Registered words, each for one message that carries an immediate.
struct Words {
    memory: Memory,
    words: Vec<AtomicU32>,
}

impl Words {
    fn new(adapter: &Arc<Adapter>, count: u32) -> Outcome<Self> {
        let mut words: Vec<_> = (0..count).map(AtomicU32::new).collect();
        // SAFETY: the words never move, and are dropped after the region.
        let memory = unsafe {
            Memory::new(adapter, words.as_mut_ptr().cast(), 4 * words.len(), abi::LOCAL_ACCESS)
        }?;
        Ok(Self { memory, words })
    }

    fn get(&self, n: u32) -> (&AtomicU32, Segment) {
        let word = &self.words[n as usize % self.words.len()];
        (word, Segment { address: word.as_ptr() as u64, len: 4, key: self.memory.local_key })
    }
}

/// A shared receive queue. The providers drop the immediate of a write that completes on one, so
/// it takes each immediate as a message of four bytes.
pub(crate) struct Inbox {
    raw: Owned,
    words: Words,
    adapter: Arc<Adapter>,
}

impl Inbox {
    /// A full queue, whose receive number `n` completes under `cookies + n`.
    pub fn new(adapter: &Arc<Adapter>, depth: u32, cookies: u64) -> Outcome<Self> {
        let dat = adapter.dat;
        // The providers free their own records in posting order, whereas receives that several
        // connections take can complete in another. The spare half keeps the two apart.
        let mut wishes =
            SharedQueueWishes { receives: 2 * depth as i32, segments: 1, ..Zeroable::zeroed() };
        let words = Words::new(adapter, depth)?;
        // SAFETY: the queue is dropped before the adapter.
        let raw = unsafe {
            Owned::new(dat.srq_free, |place| {
                (dat.srq_create)(adapter.raw.handle, adapter.zone.handle, &mut wishes, place)
            })
        }?;
        let inbox = Self { raw, words, adapter: adapter.clone() };
        (0..depth).try_for_each(|n| inbox.listen(cookies + u64::from(n)))?;
        Ok(inbox)
    }

    /// The immediate that the completed receive `cookie` brought.
    pub fn immediate(&self, cookie: u64) -> u32 {
        u32::from_le(self.words.get(cookie as u32).0.load(Relaxed))
    }

    /// Posts the receive `cookie`, which is not posted now.
    pub fn listen(&self, cookie: u64) -> Outcome {
        // SAFETY: the word is registered, and outlives the queue.
        check(unsafe {
            (self.adapter.dat.srq_post_recv)(
                self.raw.handle,
                1,
                &mut self.words.get(cookie as u32).1,
                cookie,
            )
        })
    }
}

/// What all the endpoints of a port share. They must be dropped before it.
pub(crate) struct Queues {
    pub inbox: Option<Inbox>,
    pub transfers: Dispatcher,
    pub connections: Dispatcher,
    pub adapter: Arc<Adapter>,
}

/// A public service point. It must be dropped before its [`Queues`].
pub(crate) struct Listener {
    _raw: Owned,
    pub qualifier: u16,
}

impl Listener {
    /// Listens on a free qualifier, searching from `seed`. The library's own search never ends
    /// if listening fails for another reason.
    pub fn new(queues: &Queues, seed: u64) -> Outcome<Self> {
        let (dat, ia, dispatcher) =
            (queues.adapter.dat, queues.adapter.raw.handle, queues.connections.raw.handle);
        let mut tries = 0;
        loop {
            // Providers make a port number of it, so it stays below the ephemeral ones.
            let qualifier = 10_000 + ((seed % 20_000 + 61 * tries) % 20_000) as u16;
            // SAFETY: the dispatcher outlives the service point. With flag zero, we bring the endpoints.
            match unsafe {
                Owned::new(dat.psp_free, |place| {
                    (dat.psp_create)(ia, qualifier.into(), dispatcher, 0, place)
                })
            } {
                Err(failure) if failure.is(abi::QUALIFIER_IN_USE) && tries < 2_000 => tries += 1,
                outcome => return outcome.map(|raw| Self { _raw: raw, qualifier }),
            }
        }
    }
}

/// A connection request. It is rejected when dropped.
pub(crate) struct Request {
    handle: abi::Handle,
    dat: &'static abi::Functions,
}

impl Request {
    /// The request that `event`, fresh from `queues`, announces, if it announces one.
    pub fn from_event(queues: &Queues, event: &Event) -> Option<Self> {
        [abi::CONNECTION_REQUEST, abi::UD_REQUEST]
            .contains(&event.number)
            .then(|| Self { handle: event.request, dat: queues.adapter.dat })
    }

    /// What the caller sent, perhaps with padding behind it.
    pub fn wireup_message(&self) -> &[u8] {
        let mut facts = RequestFacts::zeroed();
        // SAFETY: the request is open, and its data lives as long as it does.
        unsafe {
            match check((self.dat.cr_query)(self.handle, abi::ALL_REQUEST_FIELDS, &mut facts)) {
                Ok(()) if facts.len > 0 && !facts.data.is_null() => {
                    std::slice::from_raw_parts(facts.data, facts.len as usize)
                }
                _ => &[],
            }
        }
    }

    pub fn accept(self, endpoint: &Endpoint) -> Outcome {
        // A provider that fails to accept has freed its connection, and would crash on a rejection.
        let this = std::mem::ManuallyDrop::new(self);
        // SAFETY: the request is open, and is not used again.
        check(signals::blocked_without_sigpipe(|| unsafe {
            (this.dat.cr_accept)(this.handle, endpoint.raw.handle, 0, null())
        }))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // SAFETY: the request is open.
        signals::blocked_without_sigpipe(|| unsafe {
            (self.dat.cr_reject)(self.handle, 0, null())
        });
    }
}

/// One end of a reliable connection, or a UD endpoint.
pub(crate) struct Endpoint {
    pub(super) raw: Owned,
    /// Where immediates wait, if they leave as messages.
    outbox: Option<Words>,
    pub(super) dat: &'static abi::Functions,
}

impl Endpoint {
    fn wishes(queues: &Queues, requests: u32, receives: u32) -> EndpointWishes {
        let limits = &queues.adapter.limits;
        EndpointWishes {
            max_message: 4,
            max_transfer: limits.max_transfer,
            receives: receives.max(1) as i32,
            requests: requests.max(1) as i32,
            receive_segments: 1,
            request_segments: 1,
            read_segments: 1,
            write_segments: 1,
            reads_in: limits.max_reads_in.min(16),
            reads_out: limits.max_reads_out.min(16),
            ..Zeroable::zeroed()
        }
    }

    fn new(queues: &Queues, wishes: EndpointWishes, inbox: Option<&Inbox>) -> Outcome<Self> {
        let Adapter { dat, raw, zone, .. } = &*queues.adapter;
        let (ia, zone, transfers, connections) =
            (raw.handle, zone.handle, queues.transfers.raw.handle, queues.connections.raw.handle);
        // SAFETY: the queues outlive the endpoint.
        let raw = unsafe {
            Owned::new(dat.ep_free, |place| match inbox {
                Some(inbox) => (dat.ep_create_with_srq)(
                    ia,
                    zone,
                    transfers,
                    transfers,
                    connections,
                    inbox.raw.handle,
                    &wishes,
                    place,
                ),
                None => {
                    (dat.ep_create)(ia, zone, transfers, transfers, connections, &wishes, place)
                }
            })
        }?;
        Ok(Self { raw, outbox: None, dat })
    }

    /// An endpoint for `depth` posts of ours, a power of two, which starts to connect.
    pub fn outgoing(
        queues: &Queues,
        depth: u32,
        to: (&SocketAddress, u16),
        message: &[u8],
    ) -> Outcome<Self> {
        let per_post = 1 + u32::from(queues.inbox.is_some());
        let mut endpoint = Self::new(queues, Self::wishes(queues, depth * per_post, 0), None)?;
        endpoint.outbox =
            queues.inbox.as_ref().map(|_| Words::new(&queues.adapter, depth)).transpose()?;
        endpoint.connect(to, message).map(|()| endpoint)
    }

    /// A UD endpoint for `depth` sends and as many receives, of up to `max_message` bytes.
    pub(super) fn datagram(queues: &Queues, depth: u32, max_message: u32) -> Outcome<Self> {
        let wishes = Self::wishes(queues, depth, depth);
        Self::new(queues, EndpointWishes { service: abi::UD_SERVICE, max_message, ..wishes }, None)
    }

    /// Starts a handshake with a listener.
    pub(super) fn connect(&self, to: (&SocketAddress, u16), message: &[u8]) -> Outcome {
        let (address, qualifier) = (std::ptr::from_ref(to.0).cast(), to.1.into());
        let (raw, len, data) = (self.raw.handle, message.len() as i32, message.as_ptr());
        // SAFETY: the library copies the address and the message.
        check(signals::blocked_without_sigpipe(|| unsafe {
            (self.dat.ep_connect)(raw, address, qualifier, abi::FOR_EVER, len, data, 0, 0)
        }))
    }

    /// An endpoint for a peer's posts. It shares the inbox, if there is one, and otherwise has room
    /// for `receives` of its own.
    pub fn incoming(queues: &Queues, receives: u32) -> Outcome<Self> {
        Self::new(queues, Self::wishes(queues, 0, receives), queues.inbox.as_ref())
    }

    /// The name by which connection events know it.
    pub fn id(&self) -> usize {
        self.raw.handle.addr()
    }

    /// Posts an empty receive, which is good for one immediate.
    pub fn listen(&self, cookie: u64) -> Outcome {
        // SAFETY: it names no memory.
        check(unsafe { (self.dat.ep_post_recv)(self.raw.handle, 0, null_mut(), cookie, 0) })
    }

    /// Posts `verb`. The low half of `cookie` counts the posts.
    ///
    /// # Safety
    /// The local memory stays registered until the post has ended, and no more posts are in flight
    /// than the endpoint was made for.
    #[inline]
    pub unsafe fn post(
        &self,
        verb: Verb,
        (local, remote, len): (LocalPlace, RemotePlace, usize),
        cookie: u64,
        signalled: bool,
    ) -> Outcome {
        let (dat, endpoint, len) = (self.dat, self.raw.handle, len as u32);
        let mut ours = Segment { address: local.address as u64, len, key: local.key[0] as u32 };
        let theirs = RemoteSegment { address: remote.address, len, key: remote.key[0] as u32 };
        let (ours, theirs, count) = (&raw mut ours, &raw const theirs, i32::from(len > 0));
        let flags = if signalled { 0 } else { abi::SUPPRESS };
        // SAFETY: the caller vouches for the memory, and each extension gets the arguments of its
        // macro in dat_ib_extensions.h.
        check(unsafe {
            match (verb, &self.outbox) {
                (Verb::Write(None), _) => {
                    (dat.ep_post_rdma_write)(endpoint, count, ours, cookie, theirs, flags)
                }
                (Verb::Write(Some(immediate)), Some(outbox)) => {
                    check((dat.ep_post_rdma_write)(
                        endpoint,
                        count,
                        ours,
                        cookie,
                        theirs,
                        abi::SUPPRESS,
                    ))?;
                    let (word, mut message) = outbox.get(cookie as u32);
                    word.store(immediate.to_le(), Relaxed);
                    (dat.ep_post_send)(endpoint, 1, &mut message, cookie, flags)
                }
                // The providers pass the immediate on without minding its byte order.
                (Verb::Write(Some(immediate)), None) => (dat.extension_op)(
                    endpoint,
                    abi::WRITE_IMMEDIATE_OP,
                    count,
                    ours,
                    cookie,
                    theirs,
                    immediate.to_le(),
                    flags,
                ),
                (Verb::Read, _) => {
                    (dat.ep_post_rdma_read)(endpoint, count, ours, cookie, theirs, flags)
                }
                (Verb::Atomic(DeviceAtomic::FetchAdd(amount)), _) => (dat.extension_op)(
                    endpoint,
                    abi::FETCH_ADD_OP,
                    amount,
                    ours,
                    cookie,
                    theirs,
                    flags,
                ),
                (Verb::Atomic(DeviceAtomic::CompareSwap { expected, new }), _) => (dat
                    .extension_op)(
                    endpoint,
                    abi::COMPARE_SWAP_OP,
                    expected,
                    new,
                    ours,
                    cookie,
                    theirs,
                    flags,
                ),
            }
        })
    }

    /// Stops all traffic. Of the two kinds of close, this one does not wait for the peer.
    pub fn halt(&self) {
        // SAFETY: the endpoint is live. One that is not connected refuses, which is as good.
        signals::blocked_without_sigpipe(|| unsafe {
            (self.dat.ep_disconnect)(self.raw.handle, abi::CLOSE_GRACEFUL)
        });
    }
}
