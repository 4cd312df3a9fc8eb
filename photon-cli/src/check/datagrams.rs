//! Datagrams and multicasts on several endpoints. Some may be lost, but each kind has to get through
//! between each pair, and whatever arrives has to be whole.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use photon::{Endpoint, Event, Filter, MulticastAddress};
use photon_sys::clock::Deadline;
use serde_json::json;

use super::data::{self, Pattern};
use super::failure::{Cause, Failure, Operation, Result};
use super::report::Findings;
use super::world::World;
use crate::units::size_label;

const ENDPOINTS: usize = 4;
const PARTNERS: usize = 8;
/// It sends the multicasts, and its partners are the members.
const SPEAKER: usize = 0;
const GROUP: MulticastAddress = MulticastAddress::new(0xff << 120);
/// For how long a round's datagrams are awaited.
const WAIT: Duration = Duration::from_millis(50);
/// A datagram starts with its round and its kind.
const LABEL: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Shortest,
    Random,
    Longest,
    Multicast,
}

const KINDS: [Kind; 4] = [Kind::Shortest, Kind::Random, Kind::Longest, Kind::Multicast];

/// An endpoint's index, a sender and a kind.
type Stream = (usize, usize, Kind);

struct Exchange<'a> {
    world: &'a World,
    endpoints: Vec<Endpoint>,
    longest: usize,
    /// What comes to this rank in each round, and of that what has never arrived.
    streams: BTreeSet<Stream>,
    unheard: BTreeSet<Stream>,
    rounds: usize,
    arrived: usize,
}

pub(super) fn run(world: &World) -> Result<Findings> {
    let photon = world.start(ENDPOINTS)?;
    let endpoints = (0..ENDPOINTS).map(|index| photon.endpoint(index));
    let mut exchange = Exchange::new(world, endpoints.collect::<photon::Result<_>>()?)?;
    world.meet()?;

    let (start, deadline) = (Instant::now(), Deadline::after(world.plan.patience));
    loop {
        let outcome = exchange.play_round().and_then(|()| match exchange.unheard.first() {
            Some(&stream) if deadline.has_passed() => Err(exchange.silence(stream)),
            unheard => Ok(unheard.is_none() && start.elapsed() >= world.plan.time / 4),
        });
        if world.agree(outcome)?.into_iter().all(|is_done| is_done) {
            break;
        }
    }
    let counts = world.agree(Ok([exchange.rounds * exchange.streams.len(), exchange.arrived]))?;
    world.finish(&photon, &mut [])?;

    let [sent, arrived] = [0, 1].map(|at| counts.iter().map(|count| count[at]).sum::<usize>());
    let (lost, label) = (sent.saturating_sub(arrived), size_label(exchange.longest));
    Ok(Findings::new(
        format!(
            "{sent} datagrams and multicasts of up to {label} on {ENDPOINTS} endpoints; {lost} lost"
        ),
        json!({ "datagrams": sent, "lost": lost, "max_size": exchange.longest }),
    ))
}

impl<'a> Exchange<'a> {
    fn new(world: &'a World, mut endpoints: Vec<Endpoint>) -> Result<Self> {
        let mut streams = BTreeSet::new();
        for (index, endpoint) in endpoints.iter_mut().enumerate() {
            for peer in world.partners(world.rank, PARTNERS) {
                streams.extend(KINDS[..3].iter().map(|&kind| (index, peer, kind)));
                if peer == SPEAKER {
                    endpoint.join_multicast(GROUP)?;
                    streams.insert((index, peer, Kind::Multicast));
                }
            }
        }
        let (longest, unheard) = (endpoints[0].max_datagram(), streams.clone());
        Ok(Self { world, endpoints, longest, streams, unheard, rounds: 0, arrived: 0 })
    }

    /// What a stream carries to `target` in a round.
    fn datagram(&self, round: usize, stream: Stream, target: usize) -> (Operation, Vec<u8>) {
        let (index, initiator, kind) = stream;
        let (name, own) =
            if kind == Kind::Multicast { ("multicast", 0) } else { ("datagram", target) };
        let random = &mut self.world.random([round, index, initiator, kind as usize, own]);
        let len = match kind {
            Kind::Shortest => LABEL,
            Kind::Longest => self.longest,
            _ => random.usize(LABEL..self.longest),
        };
        let mut bytes = Vec::new();
        Pattern::Random.fill(&mut bytes, len, random);
        bytes[..LABEL].copy_from_slice(bytemuck::bytes_of(&[round as u32, kind as u32]));
        (Operation { initiator, target, name, len }, bytes)
    }

    fn play_round(&mut self) -> Result<()> {
        let (rank, round) = (self.world.rank, self.rounds);
        for (index, peer, kind) in self.streams.clone() {
            if kind != Kind::Multicast {
                let (_, bytes) = self.datagram(round, (index, rank, kind), peer);
                self.endpoints[index].send_datagram(peer, &bytes)?;
            }
        }
        for index in (0..ENDPOINTS).filter(|_| rank == SPEAKER) {
            let (_, bytes) = self.datagram(round, (index, rank, Kind::Multicast), rank);
            self.endpoints[index].send_multicast(GROUP, &bytes)?;
        }
        self.rounds += 1;

        let (mut awaited, start) = (self.streams.clone(), Instant::now());
        for index in 0..ENDPOINTS {
            loop {
                let is_due = awaited.iter().any(|stream| stream.0 == index);
                let wait =
                    if is_due { WAIT.saturating_sub(start.elapsed()) } else { Duration::ZERO };
                let event = self.endpoints[index].wait_for(Filter::DATAGRAMS, wait)?;
                let Some(Event::Datagram { peer, group, data, .. }) = event else { break };
                let (its_round, stream) = self.check((index, peer), group, &data)?;
                self.arrived += 1;
                self.unheard.remove(&stream);
                if its_round == round {
                    awaited.remove(&stream);
                }
            }
        }
        Ok(())
    }

    /// The round and the stream of a datagram that is as it was sent.
    fn check(
        &self,
        (index, peer): (usize, usize),
        group: Option<MulticastAddress>,
        found: &[u8],
    ) -> Result<(usize, Stream)> {
        let target = self.world.rank;
        let stray = || {
            let operation =
                Operation { initiator: peer, target, name: "datagram", len: found.len() };
            operation.failure(Cause::WrongEvent, "it came when it was not due")
        };
        let label = found.get(..LABEL).ok_or_else(stray)?;
        let [round, kind] = bytemuck::pod_read_unaligned::<[u32; 2]>(label).map(|it| it as usize);
        let stream = (index, peer, *KINDS.get(kind).ok_or_else(stray)?);
        let (operation, expected) = self.datagram(round, stream, target);
        let is_due = self.streams.contains(&stream)
            && round < self.rounds
            && group == (stream.2 == Kind::Multicast).then_some(GROUP)
            && found.len() == expected.len();
        if !is_due {
            return Err(stray());
        }
        data::compare(operation, found, &expected).map(|()| (round, stream))
    }

    fn silence(&self, stream: Stream) -> Failure {
        let (operation, _) = self.datagram(0, stream, self.world.rank);
        let message = format!("endpoint {} got no event for any of {} such", stream.0, self.rounds);
        operation.failure(Cause::Silence, message)
    }
}
