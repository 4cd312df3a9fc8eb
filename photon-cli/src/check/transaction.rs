//! A seeded mix of all operations, from several threads at once, with every byte checked.
//!
//! Each thread has an endpoint, and a few *streams* to each partner. A stream has memory of its own
//! at both ends, and one operation under way, which the target checks and then answers. What a
//! stream does depends only on the seed, so both ends know it, and events may come in any order.

use std::time::Instant;

use photon::{AtomicOp, Notify, Region, RemoteRegion};
use serde_json::json;

use super::data::{self, Fragment, Pattern, Slot};
use super::failure::{Operation, Result};
use super::link::{Arrival, Link, Side};
use super::report::Findings;
use super::world::World;
use crate::units::figure;

const THREADS: usize = 4;
const PARTNERS: usize = 6;
const STREAMS: usize = 4;
const LARGEST: usize = 128 << 10;
/// Each stream runs at least this many operations, however short the time.
const LEAST: u64 = 16;

/// An id is `number * IDS + stream`, and for the target's answer `ANSWER` more.
const IDS: u64 = 2 * STREAMS as u64;
const ANSWER: u64 = STREAMS as u64;
/// The id that says that the sender's streams have all stopped.
const END: u64 = 1 << 62;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Write,
    VectoredWrite,
    SignalledWrite,
    Read,
    Message,
    FetchAdd,
    CompareSwap,
}

const KINDS: [(Kind, &str); 7] = [
    (Kind::Write, "write with notification"),
    (Kind::VectoredWrite, "vectored write"),
    (Kind::SignalledWrite, "write with signal"),
    (Kind::Read, "read"),
    (Kind::Message, "message"),
    (Kind::FetchAdd, "fetch-add"),
    (Kind::CompareSwap, "compare-swap"),
];

/// One operation of a stream.
struct Step {
    kind: Kind,
    operation: Operation,
    /// Offsets in the slot that the bytes leave, and in the one where they arrive.
    from: usize,
    to: usize,
    atomic: AtomicOp,
    /// The stream's word before and after.
    word: [u64; 2],
    /// For the data, and the fragments of a vectored write.
    random: fastrand::Rng,
}

/// A thread's region: what peers read, and for each stream of each partner a word and three slots.
#[derive(Clone, Copy)]
struct Layout {
    slot: usize,
}

impl Layout {
    const WORD: usize = 64;

    fn word(self, partner: usize, stream: usize) -> usize {
        self.slot + (partner * STREAMS + stream) * (Self::WORD + 3 * self.slot)
    }

    /// Where the partner's writes arrive.
    fn inbox(self, partner: usize, stream: usize) -> usize {
        self.word(partner, stream) + Self::WORD
    }

    /// Where this rank's reads arrive.
    fn fetched(self, partner: usize, stream: usize) -> usize {
        self.inbox(partner, stream) + self.slot
    }

    fn outbox(self, partner: usize, stream: usize) -> usize {
        self.fetched(partner, stream) + self.slot
    }
}

/// One end's view of a stream.
struct Stream<'a> {
    /// The number of its current operation.
    number: u64,
    step: Step,
    slot: Slot<'a>,
    /// Whether the initiator still awaits its local id, and the answer.
    awaits: [bool; 2],
}

struct Partner<'a> {
    rank: usize,
    /// This rank's index among the partner's partners.
    own_index: usize,
    region: RemoteRegion,
    /// What the partner offers for reading.
    shelf: Vec<u8>,
    outgoing: Vec<Stream<'a>>,
    incoming: Vec<Stream<'a>>,
    ended: bool,
}

/// What both ends of every stream know.
#[derive(Clone, Copy)]
struct Script<'a> {
    world: &'a World,
    thread: usize,
    layout: Layout,
    largest: usize,
    max_message: usize,
}

struct Worker<'a> {
    script: Script<'a>,
    link: &'a mut Link,
    region: &'a Region,
    partners: Vec<Partner<'a>>,
    start: Instant,
    bytes: Vec<u8>,
    /// Operations and bytes.
    done: [u64; 2],
}

pub(super) fn run(world: &World) -> Result<Findings> {
    let photon = world.start(THREADS)?;
    let mut links = world.links(&photon)?;
    let (largest, max_message) = (world.plan.max_size.min(LARGEST), super::max_message(&photon));
    let layout = Layout { slot: data::slot_size(largest) };
    let script = |thread| Script { world, thread, layout, largest, max_message };
    let count = world.partners(world.rank, PARTNERS).len();

    let mut memories = Vec::new();
    for thread in 0..THREADS {
        let region = photon.alloc(layout.word(count, 0))?;
        data::blank(&region, 0..region.len())?;
        region.write(0, &script(thread).shelf(world.rank))?;
        for stream in 0..count * STREAMS {
            region.store(layout.word(0, stream), 0u64)?;
        }
        memories.push((world.exchange(&region)?, region));
    }

    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let work = links.iter_mut().zip(&memories).enumerate();
        let threads = work.map(|(thread, (link, (all, region)))| {
            link.sleeps = thread % 2 == 1;
            scope.spawn(move || {
                link.attempt(|link| Worker::new(script(thread), link, region, all).run())
            })
        });
        let threads: Vec<_> = threads.collect();
        let join = |thread: std::thread::ScopedJoinHandle<_>| thread.join();
        threads
            .into_iter()
            .map(|t| join(t).unwrap_or_else(|p| std::panic::resume_unwind(p)))
            .collect()
    });
    let failure = outcomes.iter().filter_map(|o| o.as_ref().err()).min_by_key(|f| f.cause).cloned();
    let done: Vec<[u64; 2]> = outcomes.into_iter().flatten().collect();
    let done = world.agree(failure.map_or(Ok(done), Err))?.concat();
    world.finish(&photon, &mut links)?;

    let [operations, bytes] = [0, 1].map(|index| done.iter().map(|d| d[index]).sum::<u64>());
    Ok(Findings::new(
        format!(
            "{operations} operations of {} kinds, {} GB, on {THREADS} threads and endpoints a rank",
            KINDS.len(),
            figure(bytes as f64 / 1e9)
        ),
        json!({ "operations": operations, "bytes": bytes, "threads": THREADS }),
    ))
}

impl Script<'_> {
    /// The bytes that `rank` offers for reading.
    fn shelf(self, rank: usize) -> Vec<u8> {
        let (mut bytes, random) = (Vec::new(), &mut self.world.random([rank, self.thread]));
        Pattern::Random.fill(&mut bytes, self.layout.slot, random);
        bytes
    }

    /// The operation `number` of a stream whose word is `old`.
    fn step(self, [initiator, target]: [usize; 2], stream: usize, number: u64, old: u64) -> Step {
        let mut random =
            self.world.random([initiator, target, self.thread, stream, number as usize]);
        let (kind, name) = KINDS[random.usize(..KINDS.len())];
        let bound = self.largest >> random.u32(..=self.largest.ilog2());
        let len = match kind {
            Kind::FetchAdd | Kind::CompareSwap => 8,
            Kind::Message => random.usize(..=bound.min(self.max_message)),
            _ => random.usize(..=bound),
        };
        let (value, expected) = (random.u64(..), if random.bool() { old } else { !old });
        let (atomic, new) = match kind {
            Kind::CompareSwap if expected == old => {
                (AtomicOp::CompareSwap { expected, new: value }, value)
            }
            Kind::CompareSwap => (AtomicOp::CompareSwap { expected, new: value }, old),
            Kind::FetchAdd | Kind::SignalledWrite => {
                (AtomicOp::Add(value), old.wrapping_add(value))
            }
            _ => (AtomicOp::Add(0), old),
        };
        let (from, to) = (data::random_offset(&mut random), data::random_offset(&mut random));
        let operation = Operation { initiator, target, name, len };
        Step { kind, operation, from, to, atomic, word: [old, new], random }
    }

    fn advance(self, stream: &mut Stream, index: usize) {
        let Step { operation: Operation { initiator, target, .. }, word: [_, word], .. } =
            stream.step;
        stream.number += 1;
        stream.step = self.step([initiator, target], index, stream.number, word);
    }
}

impl<'a> Worker<'a> {
    fn new(
        script: Script<'a>,
        link: &'a mut Link,
        region: &'a Region,
        all: &[RemoteRegion],
    ) -> Self {
        let Script { world, layout, .. } = script;
        let streams = |ends, place: &dyn Fn(usize) -> usize| {
            let slot = |index| Slot::new(region, place(index));
            let step = |index| script.step(ends, index, 0, 0);
            let stream = |i| Stream { number: 0, step: step(i), slot: slot(i), awaits: [false; 2] };
            (0..STREAMS).map(stream).collect()
        };
        let partner = |(index, rank)| Partner {
            rank,
            own_index: world.partners(rank, PARTNERS).partition_point(|&other| other < world.rank),
            region: all[rank],
            shelf: script.shelf(rank),
            outgoing: streams([world.rank, rank], &|stream| layout.fetched(index, stream)),
            incoming: streams([rank, world.rank], &|stream| layout.inbox(index, stream)),
            ended: false,
        };
        let partners = world.partners(world.rank, PARTNERS).into_iter().enumerate().map(partner);
        let partners = partners.collect();
        Self { script, link, region, partners, start: Instant::now(), bytes: vec![], done: [0; 2] }
    }

    fn run(mut self) -> Result<[u64; 2]> {
        for partner in 0..self.partners.len() {
            (0..STREAMS).try_for_each(|stream| self.post(partner, stream))?;
        }
        while let Some(awaited) = self.awaited() {
            let arrival = self.link.next(awaited)?;
            let stray = || arrival.stray(self.script.world.rank);
            let partner = self.partners.iter().position(|partner| partner.rank == arrival.peer);
            let (partner, stream) = (partner.ok_or_else(stray)?, arrival.id as usize % STREAMS);
            let answered = arrival.id % IDS >= ANSWER;
            if arrival.side == Side::Local || answered {
                let awaits = &mut self.partners[partner].outgoing[stream].awaits;
                if !std::mem::take(&mut awaits[usize::from(arrival.side != Side::Local)]) {
                    return Err(stray());
                }
                self.complete(partner, stream, &arrival)?;
            } else if self.partners[partner].ended {
                return Err(stray());
            } else if arrival.id == END {
                self.partners[partner].ended = true;
            } else {
                self.serve(partner, stream, &arrival)?;
            }
        }
        let streams = self.partners.iter().flat_map(|p| p.outgoing.iter().chain(&p.incoming));
        streams.into_iter().try_for_each(|stream| stream.slot.expect_blank()).map(|()| self.done)
    }

    /// An operation that has not ended, if there is one.
    fn awaited(&self) -> Option<Operation> {
        let mut own = self.partners.iter().flat_map(|partner| &partner.outgoing);
        let theirs = || self.partners.iter().find(|p| !p.ended).map(|p| &p.incoming[0]);
        own.find(|stream| stream.awaits != [false; 2])
            .or_else(theirs)
            .map(|stream| stream.step.operation)
    }

    fn post(&mut self, index: usize, stream: usize) -> Result<()> {
        let (layout, region) = (self.script.layout, self.region);
        let Partner { rank: peer, own_index, region: remote, ref mut outgoing, .. } =
            self.partners[index];
        let Stream { number, step, awaits, .. } = &mut outgoing[stream];
        let (id, len) = (*number * IDS + stream as u64, step.operation.len);
        *awaits = [true; 2];

        let outbox = layout.outbox(index, stream) + step.from;
        let mut fragments = vec![Fragment { whole: 0..len, scattered: 0 }];
        if step.sends() {
            Pattern::Random.fill(&mut self.bytes, len, &mut step.random);
            if step.kind == Kind::VectoredWrite {
                fragments = data::fragments(len, &mut step.random);
            }
            for fragment in &fragments {
                region.write(outbox + fragment.scattered, &self.bytes[fragment.whole.clone()])?;
            }
        }
        let parts: Vec<_> = fragments.iter().map(Fragment::to_write).collect();
        let (from, to) =
            (region.source(outbox..outbox + len)?, layout.inbox(own_index, stream) + step.to);
        let (to, word, ids) =
            (remote.at(to), remote.at(layout.word(own_index, stream)), Notify::both(id, id));
        self.link.post(step.operation, |endpoint| match step.kind {
            Kind::Write => endpoint.put_with_completion(peer, from, to, ids),
            Kind::VectoredWrite => endpoint.put_vectored(peer, from, to, &parts, ids),
            Kind::SignalledWrite => {
                endpoint.put_with_signal(peer, from, to, word, step.atomic, ids)
            }
            Kind::Message => endpoint.send_with_completion(peer, from, id, id),
            Kind::Read => {
                let start = layout.fetched(index, stream) + step.to;
                let to = region.destination(start..start + len)?;
                endpoint.get_with_completion(peer, to, remote.at(step.from), ids)
            }
            Kind::FetchAdd | Kind::CompareSwap => {
                endpoint.atomic_with_completion(peer, word, step.atomic, ids)
            }
        })
    }

    /// Takes the local id or the answer of an own operation. After both, the stream goes on.
    fn complete(&mut self, partner: usize, index: usize, arrival: &Arrival) -> Result<()> {
        let Partner { shelf, outgoing, .. } = &mut self.partners[partner];
        let stream = &mut outgoing[index];
        let Step { kind, operation, from, to, word: [old, _], .. } = stream.step;
        let id = stream.number * IDS + index as u64;
        if arrival.side == Side::Local {
            arrival.expect(operation, Side::Local, id)?;
            if let Kind::FetchAdd | Kind::CompareSwap | Kind::SignalledWrite = kind {
                operation.compare_word("the old value", arrival.value, old)?;
            }
            if kind == Kind::Read {
                stream.slot.take(operation, to, &shelf[from..from + operation.len])?;
            } else if stream.step.sends() {
                let outbox = self.script.layout.outbox(partner, index) + from;
                data::blank(self.region, outbox..outbox + operation.len)?;
            }
        } else {
            arrival.expect(operation.answer(), Side::Remote, id + ANSWER)?;
        }
        if stream.awaits != [false; 2] {
            return Ok(());
        }

        self.done = [self.done[0] + 1, self.done[1] + operation.len as u64];
        self.script.advance(stream, index);
        if stream.number < LEAST || self.start.elapsed() < self.script.world.plan.time {
            self.post(partner, index)
        } else if outgoing.iter().all(|stream| stream.awaits == [false; 2]) {
            self.link.tell(operation, END)
        } else {
            Ok(())
        }
    }

    /// Checks a partner's operation, and answers it.
    fn serve(&mut self, partner: usize, index: usize, arrival: &Arrival) -> Result<()> {
        let stream = &mut self.partners[partner].incoming[index];
        let Step { kind, operation, to, word: [_, new], .. } = stream.step;
        let id = stream.number * IDS + index as u64;
        let side = if kind == Kind::Message { Side::Message } else { Side::Remote };
        arrival.expect(operation, side, id)?;
        if stream.step.sends() {
            Pattern::Random.fill(&mut self.bytes, operation.len, &mut stream.step.random);
        }
        match kind {
            Kind::Message => data::compare(operation, &arrival.data, &self.bytes)?,
            _ if stream.step.sends() => stream.slot.take(operation, to, &self.bytes)?,
            _ => stream.slot.expect_blank()?,
        }
        let word = self.region.load(self.script.layout.word(partner, index))?;
        operation.compare_word("the target's word", word, new)?;
        self.script.advance(stream, index);
        self.link.tell(operation.answer(), id + ANSWER)
    }
}

impl Step {
    /// Whether bytes go from the initiator to the target.
    fn sends(&self) -> bool {
        !matches!(self.kind, Kind::Read | Kind::FetchAdd | Kind::CompareSwap)
    }
}
