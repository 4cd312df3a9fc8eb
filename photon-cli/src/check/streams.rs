//! Small writes without ids and atomics that fetch nothing, all of which one flush makes visible.

use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;

use photon::{AtomicOp, Notify, Region, RemoteRegion};
use serde_json::json;

use super::data::{self, ALIGNED, Pattern, Slot};
use super::failure::Result;
use super::link::Link;
use super::report::Findings;
use super::world::{Ring, World};

const WRITES: usize = 2000;
const LONGEST: usize = 64;
/// The words that the atomics add to come first in a region, and then the slot for the writes.
const WORDS: usize = 8;
const SLOT: usize = 8 * WORDS;

/// What one rank sends, as both ends know it.
struct Stream {
    bytes: Vec<u8>,
    /// The writes, which cover the bytes.
    pieces: Vec<Range<usize>>,
    /// The word and the addend of the atomic that follows each write, if there are atomics.
    adds: Vec<(usize, u64)>,
}

impl Stream {
    /// In even rounds each write continues the last. In odd ones they are shuffled, among atomics.
    fn new(world: &World, round: usize, sender: usize) -> Self {
        let (random, mut end) = (&mut world.random([round, sender]), 0);
        let piece = |_| {
            let start = end;
            end += random.usize(1..=LONGEST.min(world.plan.max_size));
            start..end
        };
        let pieces = (0..WRITES).map(piece).collect();
        let mut stream = Self { bytes: Vec::new(), pieces, adds: Vec::new() };
        Pattern::Random.fill(&mut stream.bytes, end, random);
        if round % 2 == 1 {
            random.shuffle(&mut stream.pieces);
            stream.adds.resize_with(WRITES, || (random.usize(..WORDS), random.u64(..)));
        }
        stream
    }

    fn send(&self, link: &mut Link, ring: Ring, next: RemoteRegion) -> Result<()> {
        for (index, piece) in self.pieces.iter().enumerate() {
            let (from, to) = (&self.bytes[piece.clone()], next.at(SLOT + ALIGNED + piece.start));
            link.post(ring.operations("write without ids", from.len()).0, |endpoint| {
                endpoint.put_with_completion(ring.next, from, to, Notify::NONE)
            })?;
            if let Some(&(word, addend)) = self.adds.get(index) {
                let (word, add) = (next.at(8 * word), AtomicOp::Add(addend));
                link.post(ring.operations("add without ids", 8).0, |endpoint| {
                    endpoint.atomic_with_completion(ring.next, word, add, Notify::NONE)
                })?;
            }
        }
        link.flush(ring.operations("flush", 0).0, 0)
    }

    /// Checks what has arrived, and clears it away.
    fn take(&self, ring: Ring, region: &Region) -> Result<()> {
        let writes = ring.operations("stream of writes", self.bytes.len()).1;
        Slot::new(region, SLOT).take(writes, ALIGNED, &self.bytes)?;
        for word in 0..WORDS {
            let addends = self.adds.iter().filter(|add| add.0 == word).map(|add| add.1);
            let (found, due) =
                (region.atomic(8 * word)?.load(Acquire), addends.fold(0, u64::wrapping_add));
            ring.operations("stream of adds", 8).1.compare_word("the sum", found, due)?;
        }
        Ok(region.write(0, &[0u64; WORDS])?)
    }
}

pub(super) fn run(world: &World) -> Result<Findings> {
    let photon = world.start(1)?;
    let mut link = world.link(&photon, 0)?;
    let (mut round, mut adds) = (0, 0);
    for region in &data::memories(&photon, SLOT + data::slot_size(WRITES * LONGEST))? {
        region.write(0, &[0u64; WORDS])?;
        let all = world.exchange(region)?;
        for ring in world.rings().flat_map(|ring| [ring; 2]) {
            let stream = Stream::new(world, round, ring.rank);
            // The target hears of the flush through the launcher, and makes no call meanwhile.
            world.agree(link.attempt(|link| stream.send(link, ring, all[ring.next])))?;
            world.agree(Stream::new(world, round, ring.previous).take(ring, region))?;
            (round, adds) = (round + 1, adds + world.size * stream.adds.len());
        }
    }
    world.finish(&photon, &mut [link])?;

    let writes = round * world.size * WRITES;
    Ok(Findings::new(
        format!("{writes} writes and {adds} adds without ids, all visible after a flush"),
        json!({ "writes": writes, "adds": adds }),
    ))
}
