//! What the datagram queues of all devices need: buffers, and a bounded cache of address handles.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use photon_core::backend::Attribute;
use photon_core::backend::datagram::{DatagramSupport, MIN_PACKET};
use rustix::process::{Resource, getrlimit};

use crate::clock::Moment;

/// The longest datagram that a port takes. Longer ones would make every program pin more memory.
pub const MAX_LEN: usize = 2048;
/// How many peers a port keeps address handles for.
pub const HANDLES: usize = 1024;
/// What InfiniBand and RoCE put before each datagram that arrives: room for a global header.
pub const GLOBAL_HEADER: usize = 40;

/// Most sends are short, so only this many buffers take a long one.
const LONG_SENDS: usize = 32;
const SHORT_LEN: usize = 128;

/// What a survey says of a device that has no datagrams, for this `reason`.
pub fn lacking(reason: &str) -> Attribute {
    let mut attribute = DatagramSupport::default().attribute();
    attribute.value += &format!(" ({reason})");
    attribute
}

/// How much of a limit each of a process's `endpoints` may take for datagrams, which its program may never
/// use: an eighth in all.
pub fn allowance(resource: Resource, endpoints: usize) -> usize {
    let limit = getrlimit(resource).current.and_then(|limit| usize::try_from(limit).ok());
    limit.map_or(usize::MAX, |limit| limit / 8 / endpoints.max(1))
}

/// The hosts for which a handle could not be made. On RoCE that waits for ARP, so after a failure a host is
/// left alone for ten times as long as it took.
#[derive(Default)]
pub struct Absentees(Vec<([u8; 16], Moment)>);

impl Absentees {
    /// Calls `make` for the host with this `gid`, unless that is being left alone.
    pub fn attempt<H, E>(
        &mut self,
        gid: [u8; 16],
        make: impl FnOnce() -> Result<H, E>,
    ) -> Option<Result<H, E>> {
        let start = Moment::now();
        // Entries are thus few: each has cost a tenth of its time.
        self.0.retain(|&(_, until)| start < until);
        self.0.iter().all(|&(absent, _)| absent != gid).then(|| {
            make().inspect_err(|_| {
                let took = start.elapsed();
                self.0
                    .extend((took >= Duration::from_millis(10)).then(|| (gid, start + 11 * took)));
            })
        })
    }
}

/// The address handles of the peers that were last sent to. One that is evicted lasts until its sends have left.
pub struct Handles<H>(LruCache<usize, Arc<H>>);

impl<H> Default for Handles<H> {
    fn default() -> Self {
        Self(LruCache::sparse(const { NonZeroUsize::new(HANDLES).unwrap() }))
    }
}

impl<H> Handles<H> {
    /// The handle of `peer`, which comes from `make` unless it is there.
    pub fn get<E>(
        &mut self,
        peer: usize,
        make: impl FnOnce() -> Result<H, E>,
    ) -> Result<&Arc<H>, E> {
        self.0.try_get_or_insert(peer, || make().map(Arc::new))
    }
}

/// How many buffers a queue has, and how long they are.
#[derive(Clone, Copy)]
pub struct Layout {
    /// Buffers to receive into. Their numbers come first.
    pub receives: usize,
    /// Buffers to send from.
    pub sends: usize,
    /// The longest datagram.
    pub max_len: usize,
    /// Bytes of the device's own before a datagram that arrives.
    pub receive_prefix: usize,
    /// The same before one that leaves.
    pub send_prefix: usize,
}

impl Layout {
    /// That of a queue pair with `depth` receives and as many sends.
    pub fn of_queue_pair(depth: usize, max_len: usize) -> Self {
        Self {
            receives: depth,
            sends: depth,
            max_len,
            receive_prefix: GLOBAL_HEADER,
            send_prefix: 0,
        }
    }

    fn offset(self, number: usize) -> usize {
        let Self { receives, max_len, receive_prefix, send_prefix, .. } = self;
        let sends = number.saturating_sub(receives);
        let long = sends.min(LONG_SENDS);
        let room = |len: usize| len.next_multiple_of(64);
        number.min(receives) * room(receive_prefix + max_len)
            + long * room(send_prefix + max_len)
            + (sends - long) * room(send_prefix + SHORT_LEN.min(max_len))
    }

    fn bytes(self) -> usize {
        self.offset(self.receives + self.sends)
    }

    fn within(self, bytes: usize) -> Option<Self> {
        let halves = std::iter::successors(Some(self.max_len), |len| Some(len / 2));
        let layouts = halves.take_while(|&len| len >= MIN_PACKET);
        layouts.map(|max_len| Self { max_len, ..self }).find(|layout| layout.bytes() <= bytes)
    }

    /// The same for the longest datagrams, if any, whose buffers each of so many `endpoints` may pin.
    pub fn affordable(self, endpoints: usize) -> Option<Self> {
        self.within(allowance(Resource::Memlock, endpoints))
    }
}

/// A buffer as the device is given it, with its prefix.
#[derive(Clone, Copy)]
pub struct Buffer {
    /// Its number.
    pub number: usize,
    /// Its first byte.
    pub start: *mut u8,
    /// Its bytes.
    pub len: usize,
}

/// A queue's buffers, in one piece of memory that never moves. `H` is the device's address handle.
pub struct Buffers<H> {
    memory: Vec<u8>,
    layout: Layout,
    /// The handle of each send that has not left.
    sending: Vec<Option<Arc<H>>>,
    /// The sends that are not in use: the short ones, and the long ones.
    unused: [Vec<usize>; 2],
}

impl<H> Buffers<H> {
    /// Buffers of which none is in use.
    pub fn new(layout: Layout) -> Self {
        let memory = vec![0; layout.bytes()];
        let mut buffers = Self { memory, layout, sending: Vec::new(), unused: Default::default() };
        buffers.reset();
        buffers
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.layout.receives + self.layout.sends
    }

    /// What they were made with.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    fn buffer(&mut self, number: usize, len: usize) -> Buffer {
        let offset = self.layout.offset(number);
        Buffer { number, start: self.memory.as_mut_ptr().wrapping_add(offset), len }
    }

    /// The memory of all, to be registered.
    pub fn memory(&mut self) -> (*mut u8, usize) {
        (self.memory.as_mut_ptr(), self.memory.len())
    }

    /// The receive buffer with this number.
    pub fn receive(&mut self, number: usize) -> Buffer {
        assert!(number < self.layout.receives);
        self.buffer(number, self.layout.receive_prefix + self.layout.max_len)
    }

    /// Copies a datagram for `handle` into a buffer, if one that it fits is free.
    pub fn stage(&mut self, bytes: &[u8], handle: &Arc<H>) -> Option<Buffer> {
        let Layout { receives, max_len, send_prefix, .. } = self.layout;
        let fitting = &mut self.unused[usize::from(bytes.len() > SHORT_LEN)..];
        let send = fitting.iter_mut().filter(|_| bytes.len() <= max_len).find_map(Vec::pop)?;
        self.sending[send] = Some(handle.clone());
        let buffer = self.buffer(receives + send, send_prefix + bytes.len());
        // SAFETY: the bytes fit, and the device is not using the buffer.
        unsafe {
            buffer.start.add(send_prefix).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
        Some(buffer)
    }

    /// Takes back a send's buffer, once it has left or failed.
    pub fn release(&mut self, number: usize) {
        let send = number - self.layout.receives;
        if self.sending[send].take().is_some() {
            self.unused[usize::from(send < LONG_SENDS)].push(send);
        }
    }

    /// The datagram in a receive buffer, of which the device has filled `len` bytes.
    ///
    /// # Safety
    /// The device has let go of the buffer.
    pub unsafe fn arrival(&mut self, number: usize, len: usize) -> Option<Vec<u8>> {
        let (buffer, prefix) = (self.receive(number), self.layout.receive_prefix);
        // SAFETY: the bytes are inside the buffer, and nothing writes them.
        let copy = || unsafe { std::slice::from_raw_parts(buffer.start, len) }[prefix..].to_vec();
        (prefix < len && len <= buffer.len).then(copy)
    }

    /// Whether every send has left.
    pub fn is_idle(&self) -> bool {
        self.unused[0].len() + self.unused[1].len() == self.layout.sends
    }

    /// Takes back all buffers, after the queue was emptied.
    pub fn reset(&mut self) {
        let (sends, long) = (self.layout.sends, self.layout.sends.min(LONG_SENDS));
        self.sending = vec![None; sends];
        self.unused = [(long..sends).collect(), (0..long).collect()];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYOUT: Layout =
        Layout { receives: 3, sends: 40, max_len: 1000, receive_prefix: 40, send_prefix: 8 };

    #[test]
    fn no_two_buffers_overlap_and_a_full_queue_refuses() {
        let (mut buffers, handle) = (Buffers::new(LAYOUT), Arc::new(()));
        assert!(buffers.stage(&[0; 1001], &handle).is_none());
        let mut all: Vec<_> = (0..3).map(|number| buffers.receive(number)).collect();
        all.extend(std::iter::from_fn(|| buffers.stage(&[1; 1000], &handle)));
        assert_eq!(all.len(), 3 + LONG_SENDS);
        all.extend(std::iter::from_fn(|| buffers.stage(&[2; SHORT_LEN], &handle)));
        assert_eq!(all.len(), buffers.count());
        all.sort_by_key(|buffer| buffer.start);
        let (mut next, len) = buffers.memory();
        let end = next.wrapping_add(len);
        for buffer in &all {
            assert!(next <= buffer.start);
            next = buffer.start.wrapping_add(buffer.len);
        }
        assert!(next <= end && !buffers.is_idle());
        all[3..].iter().for_each(|buffer| buffers.release(buffer.number));
        assert!(buffers.is_idle());
    }

    #[test]
    fn datagrams_shrink_to_what_may_be_pinned() {
        let longest =
            |depth, bytes| Some(Layout::of_queue_pair(depth, MAX_LEN).within(bytes)?.max_len);
        assert_eq!(
            [1 << 20, 128 << 10, 8 << 10].map(|it| longest(128, it)),
            [Some(2048), Some(512), None]
        );
        assert_eq!(longest(512, 1 << 20), Some(1024));
    }

    #[test]
    fn a_host_that_was_slow_to_fail_is_left_alone() {
        let mut absentees = Absentees::default();
        let slow = || {
            std::thread::sleep(Duration::from_millis(200));
            Err::<(), _>(())
        };
        assert_eq!(absentees.attempt([1; 16], slow), Some(Err(())));
        assert_eq!(absentees.attempt([1; 16], slow), None);
        assert_eq!(absentees.attempt([2; 16], || Ok::<_, ()>(5)), Some(Ok(5)));
    }

    #[test]
    fn an_arrival_of_an_impossible_length_is_dropped() {
        let mut buffers = Buffers::<()>::new(LAYOUT);
        // SAFETY: there is no device.
        let lengths = [0, 40, 41, 1040, 1041].map(|len| unsafe { buffers.arrival(2, len) });
        assert_eq!(lengths.map(|it| Some(it?.len())), [None, None, Some(1), Some(1000), None]);
    }

    #[test]
    fn handles_are_bounded_and_outlive_their_sends() {
        let (mut handles, mut buffers) = (Handles::default(), Buffers::new(LAYOUT));
        let census = Arc::new(());
        let (make, live) = (|| Ok::<_, ()>(census.clone()), || Arc::strong_count(&census) - 1);
        let send = buffers.stage(&[0], handles.get(0, make).unwrap()).unwrap();
        for peer in 1..65_536 {
            handles.get(peer, make).unwrap();
            assert!(handles.get(1, || Err(())).is_ok(), "a peer in use was evicted");
        }
        assert_eq!(live(), HANDLES + 1);
        buffers.release(send.number);
        assert_eq!(live(), HANDLES);
    }
}
