//! A small task runtime in the style of HPX, which counts the nodes of a distributed tree.
//!
//! A *parcel* carries an action to the rank that owns its data, in a global address space. Its
//! result goes to a *future*. Threads steal parcels from each other, and waves of collectives
//! find out when none is left anywhere.
//!
//!     photon run -n 4 target/release/tasks

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use crossbeam_deque::{Stealer, Worker};
use photon::{Config, Event, Group, Photon, Reduction, Region, Result, SharedEndpoint};

const THREADS: usize = 2;
const DEPTH: u64 = 13;
/// The words of the global address space. Each says how many children the nodes there have.
const WORDS: u64 = 1024;

fn hash(value: u64) -> u64 {
    let product = u128::from(value ^ 0x5bd1_e995) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

fn branching(address: u64) -> u64 {
    1 + hash(address) % 3
}

fn child(node: u64, index: u64) -> u64 {
    hash(node.wrapping_add(index))
}

fn count_serially(node: u64, depth: u64) -> u64 {
    let children = if depth < DEPTH { branching(node % WORDS) } else { 0 };
    1 + (0..children).map(|index| count_serially(child(node, index), depth + 1)).sum::<u64>()
}

/// The rank that owns a global address, and the offset in that rank's region.
fn resolve(address: u64, ranks: usize) -> (usize, usize) {
    (address as usize % ranks, address as usize / ranks * 8)
}

/// The actions. `VISIT` counts the subtree of the node `value`, and `ADD` gives `value` to a future.
const VISIT: u64 = 0;
const ADD: u64 = 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parcel {
    value: u64,
    depth: u64,
    future: FutureId,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FutureId {
    rank: u64,
    number: u64,
}

/// A sum that is ready when no term is missing, and then goes on to another future.
struct Future {
    sum: u64,
    missing: u64,
    then: Option<FutureId>,
}

type Queue = Worker<(u64, Parcel)>;

struct Runtime {
    endpoint: SharedEndpoint,
    memory: Region,
    futures: Mutex<HashMap<u64, Future>>,
    next_future: AtomicU64,
    answer: AtomicU64,
    spawned: AtomicU64,
    finished: AtomicU64,
    stop: AtomicBool,
}

impl Runtime {
    fn future(&self, sum: u64, missing: u64, then: Option<FutureId>) -> FutureId {
        let number = self.next_future.fetch_add(1, SeqCst);
        self.futures.lock().unwrap().insert(number, Future { sum, missing, then });
        FutureId { rank: self.endpoint.rank() as u64, number }
    }

    fn spawn(&self, queue: &Queue, rank: usize, action: u64, parcel: Parcel) -> Result<()> {
        self.spawned.fetch_add(1, SeqCst);
        if rank != self.endpoint.rank() {
            return self.endpoint.send(rank, &[parcel], action);
        }
        queue.push((action, parcel));
        Ok(())
    }

    fn visit(&self, queue: &Queue, node: u64, depth: u64, future: FutureId) -> Result<()> {
        let (owner, _) = resolve(node % WORDS, self.endpoint.size());
        self.spawn(queue, owner, VISIT, Parcel { value: node, depth, future })
    }

    fn add(&self, queue: &Queue, value: u64, future: FutureId) -> Result<()> {
        self.spawn(queue, future.rank as usize, ADD, Parcel { value, depth: 0, future })
    }

    fn run(&self, queue: &Queue, action: u64, parcel: Parcel) -> Result<()> {
        let Parcel { value, depth, future } = parcel;
        if action == ADD {
            let mut futures = self.futures.lock().unwrap();
            let Future { sum, missing, then } = futures.remove(&future.number).unwrap();
            let (sum, missing) = (sum + value, missing - 1);
            match (missing, then) {
                (0, Some(then)) => self.add(queue, sum, then)?,
                (0, None) => self.answer.store(sum, SeqCst),
                _ => _ = futures.insert(future.number, Future { sum, missing, then }),
            }
        } else if depth == DEPTH {
            self.add(queue, 1, future)?;
        } else {
            let children = self.memory.load(resolve(value % WORDS, self.endpoint.size()).1)?;
            let subtree = self.future(1, children, Some(future));
            for index in 0..children {
                self.visit(queue, child(value, index), depth + 1, subtree)?;
            }
        }
        self.finished.fetch_add(1, SeqCst);
        Ok(())
    }

    /// Sums all ranks' counts. The id carries the previous wave's sum of finished parcels: if no
    /// more than those have been spawned by now, nothing was left between the two waves.
    fn start_wave(&self, finished_before: u64) -> Result<()> {
        let counts = [self.spawned.load(SeqCst), self.finished.load(SeqCst)];
        let (all, sum) = (&Group::ALL, Reduction::Sum);
        self.endpoint.allreduce_with_completion(all, &counts, sum, finished_before)
    }

    fn work(&self, queue: &Queue, stealers: &[Stealer<(u64, Parcel)>]) -> Result<()> {
        while !self.stop.load(SeqCst) {
            let steal = || stealers.iter().find_map(|stealer| stealer.steal().success());
            if let Some((action, parcel)) = queue.pop().or_else(steal) {
                self.run(queue, action, parcel)?;
            } else if let Some(event) = self.endpoint.wait(Duration::from_millis(1))? {
                match event.into_result()? {
                    Event::Message { id, data, .. } => queue.push((id, data.value()?)),
                    Event::Collective { id, result, .. } => match result?.value::<[u64; 2]>()? {
                        [spawned, _] if spawned == id => self.stop.store(true, SeqCst),
                        [_, finished] => self.start_wave(finished)?,
                    },
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let photon = Photon::init(Config::from_env()?)?;
    let (rank, size) = (photon.rank(), photon.size());
    // The backlog has room for every parcel of this tree, so no send is refused.
    let endpoint = photon.endpoint(0)?.into_shared(1 << 20);
    let memory = photon.alloc(8 * (WORDS as usize).div_ceil(size))?;
    let memories = photon.exchange(&memory)?;
    if rank == 0 {
        for address in 0..WORDS {
            let (owner, offset) = resolve(address, size);
            endpoint.put(owner, &[branching(address)], memories[owner].at(offset))?;
        }
        endpoint.flush_all()?;
    }
    endpoint.barrier(&Group::ALL)?;

    let (futures, next_future, answer, spawned, finished, stop) = Default::default();
    let runtime =
        &Runtime { endpoint, memory, futures, next_future, answer, spawned, finished, stop };
    let queues = [(); THREADS].map(|()| Queue::new_lifo());
    let stealers = &queues.each_ref().map(Worker::stealer);
    if rank == 0 {
        runtime.visit(&queues[0], 0, 0, runtime.future(0, 1, None))?;
    }
    runtime.start_wave(0)?;
    std::thread::scope(|scope| {
        let work = |queue| {
            runtime.work(&queue, stealers).inspect_err(|_| runtime.stop.store(true, SeqCst))
        };
        let threads = queues.map(|queue| scope.spawn(move || work(queue)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;

    assert!(runtime.futures.lock().unwrap().is_empty(), "the ranks stopped too early");
    if rank == 0 {
        let (nodes, serial) = (runtime.answer.load(SeqCst), count_serially(0, 0));
        println!("{size} ranks count {nodes} nodes, one counts {serial}, on {}", photon.backend());
        assert_eq!(nodes, serial);
    }
    photon.finalize()
}
