//! What a case is given: one rank of a job, and short ways to post, wait and check.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use photon::{Endpoint, Error, Event, Photon, Region, RemoteRegion, Result, Route};
use rustix::process::{Signal, getpid, kill_process};

use super::faulty::Switches;
use super::line::{BYE, GATHER, Line};
use super::orders::Orders;
use crate::sim::Network;

/// The contents of a local or a remote event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Done {
    pub peer: usize,
    pub id: u64,
    pub bytes: Option<Box<[u8]>>,
    pub len: usize,
    pub value: u64,
}

impl Done {
    pub fn brief(&self) -> (usize, u64, usize) {
        (self.peer, self.id, self.len)
    }
}

pub struct Rank {
    pub me: usize,
    pub size: usize,
    /// The neighbours in a ring of all ranks.
    pub next: usize,
    pub previous: usize,
    pub photon: Photon,
    pub endpoint: Endpoint,
    pub network: Option<Network>,
    pub(super) faults: Arc<Switches>,
    pub own_memory: bool,
    /// How long to wait for anything.
    pub patience: Duration,
    scale: f64,
    line: Arc<Line>,
    /// Events that were probed while another was awaited.
    stash: VecDeque<Event>,
    exposed: Vec<Rc<Region>>,
    /// The memory of registered regions. It is declared last, and so dropped last.
    memory: Vec<Vec<u64>>,
}

/// Bytes that differ for each seed, do not repeat, and are never 0.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes.iter_mut().for_each(|byte| *byte = (*byte).max(1));
    bytes
}

#[track_caller]
pub fn assert_same(found: &[u8], wanted: &[u8]) {
    if found != wanted {
        let first = found.iter().zip(wanted).position(|(found, wanted)| found != wanted);
        let pair = first.map(|index| (found[index], wanted[index]));
        let (found, wanted) = (found.len(), wanted.len());
        panic!("{found} bytes, wanted {wanted}; first wrong: {first:?}, (found, wanted): {pair:?}");
    }
}

#[track_caller]
pub fn assert_holds(region: &Region, offset: usize, wanted: &[u8]) {
    let mut found = vec![0; wanted.len()];
    region.read(offset, &mut found).unwrap();
    assert_same(&found, wanted);
}

/// Unwinds without a message, because another rank's failure has ended the job.
fn abandoned<T>(error: std::io::Error) -> T {
    std::panic::resume_unwind(Box::new(error))
}

impl Rank {
    pub fn new(photon: Photon, line: Arc<Line>, orders: &Orders, network: Option<Network>) -> Self {
        let &Orders { rank: me, size, scale, patience, .. } = orders;
        Self {
            me,
            size,
            next: (me + 1) % size,
            previous: (me + size - 1) % size,
            endpoint: photon.endpoint(0).unwrap(),
            photon,
            network,
            faults: Arc::default(),
            own_memory: false,
            patience,
            scale,
            line,
            stash: VecDeque::new(),
            exposed: Vec::new(),
            memory: Vec::new(),
        }
    }

    /// A count of operations, scaled to the backend's speed.
    pub fn count(&self, full: usize) -> usize {
        ((full as f64 * self.scale) as usize).max(8)
    }

    pub fn is_last(&self) -> bool {
        self.me == self.size - 1
    }

    pub fn is_on_shared_memory(&mut self) -> bool {
        self.endpoint.route(self.next).unwrap() == Route::SharedMemory
    }

    /// A zeroed region of this run's kind of memory, aligned to 8 bytes.
    pub fn region(&mut self, len: usize) -> Region {
        if !self.own_memory {
            return self.photon.alloc(len).unwrap();
        }
        let mut words = vec![0u64; len.div_ceil(8) + 1];
        let start = words.as_mut_ptr().wrapping_add(1).cast();
        self.memory.push(words);
        // SAFETY: the memory is kept until the case has concluded, and no reference to it is made.
        unsafe { self.photon.register(start, len) }.unwrap()
    }

    /// A region that lasts until the case has concluded, and every rank's. It is a barrier.
    pub fn expose(&mut self, len: usize) -> (Rc<Region>, Vec<RemoteRegion>) {
        let region = Rc::new(self.region(len));
        self.exposed.push(region.clone());
        let all = self.photon.exchange(&region).unwrap();
        (region, all)
    }

    /// Every live rank's value, without a call of Photon, as with `MPI_Allgather`.
    pub fn gather(&self, value: u64) -> Vec<u64> {
        let blocks = self.line.allgather(self.size, &value.to_ne_bytes()).unwrap_or_else(abandoned);
        blocks.into_iter().flat_map(|block| block.try_into().map(u64::from_ne_bytes)).collect()
    }

    /// Waits for all live ranks, without a call of Photon.
    pub fn barrier(&self) {
        self.gather(0);
    }

    /// Waits for all live ranks, and probes meanwhile.
    pub fn probing_barrier(&mut self) {
        self.line.send(GATHER, &[]).unwrap();
        while !self.line.is_readable() {
            self.stash.extend(self.endpoint.wait(Duration::from_millis(1)).unwrap());
        }
        self.line.gathered(self.size).unwrap_or_else(abandoned);
    }

    /// Repeats `attempt` until it gives something.
    #[track_caller]
    pub fn spin<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(found) = attempt(self) {
                return found;
            }
            assert!(start.elapsed() < self.patience, "still waiting after {:?}", self.patience);
            std::thread::yield_now();
        }
    }

    /// Stashes an event, unless there is room for a refused post first. A lost wake-up fails here.
    #[track_caller]
    fn wait(&mut self) {
        let start = Instant::now();
        self.stash.extend(self.endpoint.wait(self.patience).unwrap());
        let (open, stashed) = (self.endpoint.outstanding(None), self.stash.front());
        assert!(start.elapsed() < self.patience, "no wake-up; {open} open; stashed: {stashed:?}");
    }

    /// Posts until the answer is not `Busy`.
    #[track_caller]
    pub fn try_post(&mut self, mut post: impl FnMut(&mut Endpoint) -> Result<()>) -> Result<()> {
        loop {
            match post(&mut self.endpoint) {
                Err(error) if error.is_busy() => self.wait(),
                outcome => return outcome,
            }
        }
    }

    #[track_caller]
    pub fn post(&mut self, post: impl FnMut(&mut Endpoint) -> Result<()>) {
        self.try_post(post).unwrap();
    }

    /// The first event that `wanted` picks. An error that it does not pick fails the case.
    #[track_caller]
    pub fn take(&mut self, wanted: impl Fn(&Event) -> bool) -> Event {
        let mut index = 0;
        loop {
            match self.stash.get(index) {
                None => self.wait(),
                Some(event) if wanted(event) => return self.stash.remove(index).unwrap(),
                Some(
                    event
                    @ (Event::Failed { .. } | Event::Rejected { .. } | Event::PeerLost { .. }),
                ) => panic!("unexpected: {event:?}"),
                Some(_) => index += 1,
            }
        }
    }

    #[track_caller]
    pub fn event(&mut self) -> Event {
        self.take(|event| !matches!(event, Event::Device(_)))
    }

    /// Takes the events that are here now.
    pub fn arrived(&mut self) -> Vec<Event> {
        while let Some(event) = self.endpoint.probe_completion().unwrap() {
            self.stash.push_back(event);
        }
        self.stash.drain(..).filter(|event| !matches!(event, Event::Device(_))).collect()
    }

    #[track_caller]
    pub fn local(&mut self) -> Done {
        let event = self.take(|event| matches!(event, Event::Local { .. }));
        let Event::Local { peer, id, id_bytes, len, value, .. } = event else { unreachable!() };
        Done { peer, id, bytes: id_bytes, len, value }
    }

    #[track_caller]
    pub fn remote(&mut self) -> Done {
        let event = self.take(|event| matches!(event, Event::Remote { .. }));
        let Event::Remote { peer, id, id_bytes, len, .. } = event else { unreachable!() };
        Done { peer, id, bytes: id_bytes, len, value: 0 }
    }

    /// The error of a post to `peer` with the local id `id`, be it refused or failed later.
    #[track_caller]
    pub fn failure(
        &mut self,
        (peer, id): (usize, u64),
        post: impl FnMut(&mut Endpoint) -> Result<()>,
    ) -> Error {
        self.try_post(post).err().unwrap_or_else(|| {
            match self.take(|event| matches!(event, Event::Failed { .. } | Event::Local { .. })) {
                Event::Failed { peer: to, id: Some(its), error, .. } if (to, its) == (peer, id) => {
                    error
                }
                event => panic!("operation {id} to rank {peer} should fail: {event:?}"),
            }
        })
    }

    /// Dies as a crash would. A simulated rank returns, cut off from the others.
    pub fn die(&mut self) {
        match &self.network {
            Some(network) => network.kill(self.me),
            None => {
                self.line.send(BYE, &[]).unwrap();
                kill_process(getpid(), Signal::KILL).unwrap();
            }
        }
    }

    /// Waits for the others. If the instance is to be used again, nothing may be left over.
    pub(super) fn conclude(&mut self, reused: bool) {
        if reused {
            self.endpoint.flush_all().unwrap();
        }
        self.barrier();
        if reused {
            assert_eq!(self.arrived(), [], "events are left over");
            assert_eq!(self.endpoint.outstanding(None), 0, "operations are left over");
            self.barrier();
            self.exposed.clear();
            self.memory.clear();
        }
    }

    pub(super) fn finalize(self) {
        self.photon.finalize().unwrap();
    }
}
