//! Every other rank floods rank 0, which must get all of it, once and in each sender's order.

use std::time::{Duration, Instant};

use photon::{Notify, Region, RemoteRegion};
use serde_json::json;

use super::data::{self, Pattern, Slot};
use super::failure::{Operation, Result};
use super::link::{Link, Side};
use super::report::Findings;
use super::world::World;
use crate::units::figure;

const ROOT: usize = 0;
const LARGEST: usize = 256;
const SLOT: usize = data::slot_size(LARGEST);
/// A sender's slots hold more than its ledger, so that the ledger is what holds it back.
const MOST_SLOTS: usize = 2048;
/// In a large job the senders share this much of the root's memory.
const ROOM: usize = 64 << 20;
/// The root starts this late, so that it finds every ledger full.
const HEAD_START: Duration = Duration::from_millis(10);
/// Added to the count of a sender's items in its last id.
const END: u64 = 1 << 62;

struct Flood<'a> {
    world: &'a World,
    /// For each sender. The root answers whenever it has taken half of them.
    slots: u64,
    max_message: usize,
}

/// A write or a message of the flood.
struct Item {
    operation: Operation,
    side: Side,
    slot: usize,
    offset: usize,
}

pub(super) fn run(world: &World) -> Result<Findings> {
    let photon = world.start(1)?;
    let mut link = world.link(&photon, 0)?;
    let slots = (ROOM / SLOT / world.size).clamp(2, MOST_SLOTS) & !1;
    let region = photon.alloc(if world.rank == ROOT { world.size * slots * SLOT } else { 0 })?;
    data::blank(&region, 0..region.len())?;
    let root = world.exchange(&region)?[ROOT];

    let flood = Flood { world, slots: slots as u64, max_message: super::max_message(&photon) };
    let start = Instant::now();
    let sent = link.attempt(|link| match world.rank {
        ROOT => flood.receive(link, &region).map(|()| 0),
        _ => flood.send(link, root),
    });
    let seconds = start.elapsed().as_secs_f64();
    let sent = world.agree(sent)?.split_off(1);
    let refusals: u64 = world.agree(Ok(link.endpoint.counters(None).refusals))?.iter().sum();
    world.finish(&photon, &mut [link])?;

    let (senders, total) = (sent.len(), sent.iter().sum::<u64>());
    let rate = total as f64 / seconds;
    let least = 100.0 * sent.iter().copied().min().unwrap_or(0) as f64 / total as f64;
    Ok(Findings::new(
        format!(
            "{total} writes and messages from {senders} to 1, {} M/s; the least share is {least:.0}%",
            figure(rate / 1e6)
        ),
        json!({ "operations": total, "per_second": rate, "by_sender": sent, "refusals": refusals }),
    ))
}

impl Flood<'_> {
    /// The item `number` of `sender`. Its data is left in `bytes`.
    fn item(&self, sender: usize, number: u64, bytes: &mut Vec<u8>) -> Item {
        let random = &mut self.world.random([sender, number as usize]);
        let len = random.usize(1..=LARGEST);
        let (side, name) = match random.u8(..4) {
            0 if len <= self.max_message => (Side::Message, "message"),
            _ => (Side::Remote, "write with notification"),
        };
        Pattern::Random.fill(bytes, len, random);
        Item {
            operation: Operation { initiator: sender, target: ROOT, name, len },
            side,
            slot: (sender * self.slots as usize + (number % self.slots) as usize) * SLOT,
            offset: data::random_offset(random),
        }
    }

    /// Returns how many items it sent.
    fn send(&self, link: &mut Link, root: RemoteRegion) -> Result<u64> {
        let (rank, start, half) = (self.world.rank, Instant::now(), self.slots / 2);
        let answer = Operation { initiator: ROOT, target: rank, name: "notification", len: 0 };
        let (mut sent, mut taken, mut bytes) = (0, 0, Vec::new());
        while sent < 2 * self.slots || start.elapsed() < self.world.plan.time {
            if sent - taken == self.slots {
                taken += half;
                link.expect(answer, Side::Remote, taken)?;
            }
            for number in sent..sent + half {
                let Item { operation, side, slot, offset } = self.item(rank, number, &mut bytes);
                link.post(operation, |endpoint| match side {
                    Side::Message => endpoint.send(ROOT, &bytes, number),
                    _ => {
                        let (to, notify) = (root.at(slot + offset), Notify::remote(number));
                        endpoint.put_with_completion(ROOT, &bytes, to, notify)
                    }
                })?;
            }
            sent += half;
        }
        link.tell(answer.answer(), END + sent)?;
        while taken < sent {
            taken += half;
            link.expect(answer, Side::Remote, taken)?;
        }
        Ok(sent)
    }

    fn receive(&self, link: &mut Link, region: &Region) -> Result<()> {
        // How many items each sender has delivered, until it ends.
        let mut taken: Vec<_> =
            (0..self.world.size).map(|rank| (rank != ROOT).then_some(0)).collect();
        let (mut awaited, mut bytes) = (0, Vec::new());
        std::thread::sleep(HEAD_START);
        loop {
            while taken.get(awaited).is_some_and(Option::is_none) {
                awaited += 1;
            }
            if awaited == taken.len() {
                return Ok(());
            }
            let flood = Operation { initiator: awaited, target: ROOT, name: "flood", len: 0 };
            let arrival = link.next(flood)?;
            let sender = arrival.peer;
            let Some(number) = taken[sender] else { return Err(arrival.stray(ROOT)) };
            if arrival.id == END + number {
                taken[sender] = None;
                continue;
            }
            let Item { operation, side, slot, offset } = self.item(sender, number, &mut bytes);
            arrival.expect(operation, side, number)?;
            match side {
                Side::Message => data::compare(operation, &arrival.data, &bytes)?,
                _ => Slot::new(region, slot).take(operation, offset, &bytes)?,
            }
            taken[sender] = Some(number + 1);
            if (number + 1).is_multiple_of(self.slots / 2) {
                link.tell(operation.answer(), number + 1)?;
            }
        }
    }
}
