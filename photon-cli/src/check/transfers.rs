//! Ping-pong with every kind of transfer, at every size, with every byte checked.

use std::collections::BTreeSet;

use photon::{Notify, Region, RemoteRegion};
use serde_json::json;

use super::data::{self, Fragment, Pattern, Slot};
use super::failure::{Operation, Result};
use super::link::{Link, Side};
use super::report::Findings;
use super::world::World;
use crate::units::size_label;

/// Up to this size every pattern is tried, and the sizes beside each power of two as well.
const THOROUGH: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Write,
    NotifiedWrite,
    Read,
    Message,
    VectoredWrite,
    VectoredRead,
}

const KINDS: [(Kind, &str); 6] = [
    (Kind::Write, "write"),
    (Kind::NotifiedWrite, "write with notification"),
    (Kind::Read, "read"),
    (Kind::Message, "message"),
    (Kind::VectoredWrite, "vectored write"),
    (Kind::VectoredRead, "vectored read"),
];

fn sizes(largest: usize) -> BTreeSet<usize> {
    let near = |size: usize| if size <= THOROUGH { size - 1..=size + 1 } else { size..=size };
    let powers = (4..=largest.max(1).ilog2()).flat_map(|power| near(1 << power));
    (0..16).chain(powers).chain([largest]).filter(|&size| size <= largest).collect()
}

/// The partners of `rank`: the next rank, and the one half the job away. Whether a launcher places
/// ranks in blocks or in turns, one is then on the same host and one is not.
fn partners(rank: usize, size: usize) -> [Option<usize>; 2] {
    let (next, half) = (rank ^ 1, size.div_ceil(2));
    let across = if rank < half { rank + half } else { rank - half };
    [(next < size).then_some(next), (across < size && across != next).then_some(across)]
}

/// One kind of memory. A region has a slot to send from, and then a slot to receive in.
struct Memory<'a> {
    region: &'a Region,
    all: Vec<RemoteRegion>,
    inbox: Slot<'a>,
}

struct Player<'a> {
    world: &'a World,
    /// Transfers use them in turns.
    memories: [Memory<'a>; 2],
    slot_size: usize,
    max_message: usize,
    bytes: Vec<u8>,
}

/// One way of a ping-pong, as both ends know it.
struct Hop {
    kind: Kind,
    operation: Operation,
    id: u64,
    /// Which of the memories it uses.
    memory: usize,
    /// Offsets in the sender's and in the receiver's slot.
    from: usize,
    to: usize,
    fragments: Vec<Fragment>,
}

pub(super) fn run(world: &World) -> Result<Findings> {
    let photon = world.start(1)?;
    let mut link = world.link(&photon, 0)?;
    let slot_size = data::slot_size(world.plan.max_size);
    let regions = data::memories(&photon, 2 * slot_size)?;
    let memory = |region| -> Result<Memory> {
        Ok(Memory { region, all: world.exchange(region)?, inbox: Slot::new(region, slot_size) })
    };
    let memories = [memory(&regions[0])?, memory(&regions[1])?];
    let max_message = super::max_message(&photon);
    let mut player = Player { world, memories, slot_size, max_message, bytes: Vec::new() };

    let mut transfers = 0;
    for partner in partners(world.rank, world.size) {
        for sleeps in [false, true] {
            link.sleeps = sleeps;
            for kind in KINDS {
                let play = |partner| link.attempt(|link| player.sweep(link, partner, kind));
                transfers += world.agree(partner.map_or(Ok(0), play))?.iter().sum::<u64>();
            }
        }
    }
    world.agree(player.memories.iter().try_for_each(|memory| memory.inbox.expect_blank()))?;
    let sleeps: u64 = world.agree(Ok(link.endpoint.counters(None).sleeps))?.iter().sum();
    world.finish(&photon, &mut [link])?;

    let (largest, patterns) = (world.plan.max_size, Pattern::ALL.len());
    Ok(Findings::new(
        format!(
            "{transfers} transfers of {} kinds, 0 B to {}, {patterns} patterns, polling and sleeping",
            KINDS.len(),
            size_label(largest)
        ),
        json!({ "transfers": transfers, "max_size": largest, "sleeps": sleeps }),
    ))
}

impl Player<'_> {
    /// Plays ping-pong at every size, and returns how many transfers this rank has checked.
    fn sweep(
        &mut self,
        link: &mut Link,
        partner: usize,
        kind: (Kind, &'static str),
    ) -> Result<u64> {
        let (rank, mut round) = (self.world.rank, 0);
        let (first, second) = (rank.min(partner), rank.max(partner));
        let limit = if kind.0 == Kind::Message { self.max_message } else { usize::MAX };
        for len in sizes(self.world.plan.max_size.min(limit)) {
            for _ in 0..if len <= THOROUGH + 1 { Pattern::ALL.len() } else { 2 } {
                for (sender, receiver) in [(first, second), (second, first)] {
                    let hop = self.prepare(kind, round, [sender, receiver], len);
                    if rank == sender {
                        self.send(link, &hop)?;
                    } else {
                        self.receive(link, &hop)?;
                    }
                }
                round += 1;
            }
        }
        Ok(round as u64)
    }

    /// Works out a hop, and leaves its data in `bytes`.
    fn prepare(
        &mut self,
        (kind, name): (Kind, &'static str),
        round: usize,
        [sender, receiver]: [usize; 2],
        len: usize,
    ) -> Hop {
        let random = &mut self.world.random([kind as usize, round, sender, receiver]);
        let (initiator, target) = match kind {
            Kind::Read | Kind::VectoredRead => (receiver, sender),
            _ => (sender, receiver),
        };
        Pattern::ALL[round % Pattern::ALL.len()].fill(&mut self.bytes, len, random);
        Hop {
            kind,
            operation: Operation { initiator, target, name, len },
            id: round as u64,
            memory: round % 2,
            from: data::random_offset(random),
            to: data::random_offset(random),
            fragments: match kind {
                Kind::VectoredWrite | Kind::VectoredRead => data::fragments(len, random),
                _ => vec![Fragment { whole: 0..len, scattered: 0 }],
            },
        }
    }

    fn send(&mut self, link: &mut Link, hop: &Hop) -> Result<()> {
        let &Hop { kind, operation, id, .. } = hop;
        let Memory { region, all, .. } = &self.memories[hop.memory];
        let (peer, bytes) = (operation.other(self.world.rank), hop.from..hop.from + operation.len);
        for fragment in &hop.fragments {
            region.write(hop.from + fragment.scattered, &self.bytes[fragment.whole.clone()])?;
        }
        if let Kind::Read | Kind::VectoredRead = kind {
            link.tell(operation.answer(), id)?;
            link.expect(operation, Side::Remote, id)?;
            return data::blank(region, bytes);
        }

        let (from, to) = (region.source(bytes.clone())?, all[peer].at(self.slot_size + hop.to));
        let parts: Vec<_> = hop.fragments.iter().map(Fragment::to_write).collect();
        link.post(operation, |endpoint| match kind {
            Kind::Write => endpoint.put_with_completion(peer, from, to, Notify::local(id)),
            Kind::Message => endpoint.send_with_completion(peer, from, id, id),
            Kind::VectoredWrite => {
                endpoint.put_vectored(peer, from, to, &parts, Notify::both(id, id))
            }
            _ => endpoint.put_with_completion(peer, from, to, Notify::both(id, id)),
        })?;
        link.expect(operation, Side::Local, id)?;
        // A device that gave the local id too soon sends blanks.
        data::blank(region, bytes)?;
        if kind == Kind::Write {
            link.flush(operation, id)?;
            link.tell(operation, id)?;
        }
        Ok(())
    }

    fn receive(&mut self, link: &mut Link, hop: &Hop) -> Result<()> {
        let &Hop { kind, operation, id, .. } = hop;
        match kind {
            Kind::Message => {
                let message = link.expect(operation, Side::Message, id)?;
                return data::compare(operation, &message.data, &self.bytes);
            }
            Kind::Write => {
                let word = Operation { name: "notification after a write", len: 0, ..operation };
                link.expect(word, Side::Remote, id)?;
            }
            Kind::NotifiedWrite | Kind::VectoredWrite => {
                link.expect(operation, Side::Remote, id)?;
            }
            Kind::Read | Kind::VectoredRead => {
                link.expect(operation.answer(), Side::Remote, id)?;
                self.read(link, hop)?;
            }
        }
        self.memories[1 - hop.memory].inbox.expect_blank()?;
        self.memories[hop.memory].inbox.take(operation, hop.to, &self.bytes)
    }

    fn read(&self, link: &mut Link, hop: &Hop) -> Result<()> {
        let &Hop { kind, operation, id, .. } = hop;
        let Memory { region, all, .. } = &self.memories[hop.memory];
        let (peer, start) = (operation.target, self.slot_size + hop.to);
        let (from, notify) = (all[peer].at(hop.from), Notify::both(id, id));
        let parts: Vec<_> = hop.fragments.iter().map(Fragment::to_read).collect();
        link.post(operation, |endpoint| {
            let to = region.destination(start..start + operation.len)?;
            match kind {
                Kind::Read => endpoint.get_with_completion(peer, to, from, notify),
                _ => endpoint.get_vectored(peer, to, from, &parts, notify),
            }
        })?;
        link.expect(operation, Side::Local, id).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_has_a_partner_who_has_it_in_the_same_turn() {
        for (size, rank) in (2..20).flat_map(|size| (0..size).map(move |rank| (size, rank))) {
            let mine = partners(rank, size);
            assert!(mine.iter().any(Option::is_some), "rank {rank} of {size}");
            for (turn, partner) in mine.into_iter().enumerate() {
                assert!(partner.is_none_or(|partner| partners(partner, size)[turn] == Some(rank)));
            }
        }
    }
}
