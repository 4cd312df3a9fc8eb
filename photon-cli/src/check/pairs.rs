//! Latency and bandwidth between each two hosts, to find a bad cable, card or switch port.

use std::collections::HashSet;
use std::time::Instant;

use photon::{Notify, Region, RemoteRegion};
use serde::Serialize;
use serde_json::json;

use super::data::{self, ALIGNED, Pattern, Slot};
use super::failure::{Operation, Result};
use super::link::{Link, Side};
use super::report::{Findings, median};
use super::world::World;
use crate::units::{figure, time_label};

/// On a single host, this many ranks stand in for hosts.
const STAND_INS: usize = 8;
/// A pair is slow if it is this many times worse than the median pair.
const SLOW: f64 = 2.0;
/// Each of a pair's two figures takes this share of the time.
const SHARE: u32 = 25;
const LEAST_ROUNDS: usize = 8;
/// The id of the round trip that ends a measurement.
const LAST: u64 = 1 << 62;

#[derive(Clone, Serialize)]
struct Pair {
    ranks: [usize; 2],
    hosts: [String; 2],
    /// Half a round trip of 8 bytes.
    latency_seconds: f64,
    bytes_per_second: f64,
    slow: bool,
}

struct Meter<'a> {
    world: &'a World,
    link: Link,
    /// A slot to receive in, and then the bytes to send.
    region: Region,
    all: Vec<RemoteRegion>,
}

pub(super) fn run(world: &World) -> Result<Findings> {
    let photon = world.start(1)?;
    let mut seen = HashSet::new();
    let mut members: Vec<_> = (0..world.size).filter(|&r| seen.insert(&world.hosts[r])).collect();
    let one_host = members.len() == 1;
    if one_host {
        members = (0..world.size.min(STAND_INS)).collect();
    }
    let room = 2 * data::slot_size(world.plan.max_size);
    let region = photon.alloc(if members.contains(&world.rank) { room } else { 0 })?;
    let (link, all) = (world.link(&photon, 0)?, world.exchange(&region)?);
    let mut meter = Meter { world, link, region, all };

    let mut pairs = Vec::new();
    for round in tournament(&members) {
        // The pairs of one host would take each other's CPUs.
        for batch in round.chunks(if one_host { 1 } else { round.len() }) {
            pairs.extend(meter.measure(batch)?);
        }
    }
    pairs.sort_by_key(|pair| pair.ranks);
    // A second measurement clears a pair that was only disturbed.
    mark_slow(&mut pairs);
    let mut suspects: Vec<_> = pairs.iter_mut().filter(|pair| pair.slow).collect();
    while !suspects.is_empty() {
        let mut busy = HashSet::new();
        let mut free = |pair: &&mut Pair| {
            let fits = pair.ranks.iter().all(|rank| !busy.contains(rank));
            let fits = fits && (busy.is_empty() || !one_host);
            busy.extend(pair.ranks.into_iter().filter(|_| fits));
            fits
        };
        let batch: Vec<_> = suspects.extract_if(.., |pair| free(pair)).collect();
        let again = meter.measure(&Vec::from_iter(batch.iter().map(|pair| pair.ranks)))?;
        for (pair, again) in batch.into_iter().zip(again) {
            pair.latency_seconds = pair.latency_seconds.min(again.latency_seconds);
            pair.bytes_per_second = pair.bytes_per_second.max(again.bytes_per_second);
        }
    }
    let (latency, bandwidth) = mark_slow(&mut pairs);
    world.finish(&photon, std::slice::from_mut(&mut meter.link))?;

    let name = |pair: &Pair| match (&pair.hosts, pair.ranks) {
        (_, [a, b]) if one_host => format!("ranks {a} and {b}"),
        ([first, second], [a, b]) => format!("{first} and {second} (ranks {a} and {b})"),
    };
    let speed = |time, rate: f64| format!("{}, {} GB/s", time_label(time), figure(rate / 1e9));
    let line =
        |p: &Pair| format!("slow: {}: {}", name(p), speed(p.latency_seconds, p.bytes_per_second));
    let notes: Vec<_> = pairs.iter().filter(|pair| pair.slow).map(line).collect();
    let summary = format!(
        "{} of {}, median {}; {} slow",
        super::report::count(pairs.len(), "pair"),
        if one_host { "ranks" } else { "hosts" },
        speed(latency, bandwidth),
        notes.len()
    );
    Ok(Findings { notes, ..Findings::new(summary, json!({ "pairs": pairs })) })
}

/// Rounds in which each member meets each other once, and nobody has two meetings at a time.
fn tournament(members: &[usize]) -> Vec<Vec<[usize; 2]>> {
    let count = members.len();
    let round = |sum: usize| {
        let meeting = |a: usize| Some([a, (sum + count - a) % count]).filter(|[a, b]| a < b);
        (0..count).filter_map(meeting).map(|pair| pair.map(|at| members[at])).collect::<Vec<_>>()
    };
    (0..count).map(round).filter(|round| !round.is_empty()).collect()
}

/// Returns the latency and the bandwidth of the median pair.
fn mark_slow(pairs: &mut [Pair]) -> (f64, f64) {
    // Of two in the middle it takes the better: with one bad host in four, half the pairs are slow.
    let latency = median(pairs.iter().map(|pair| pair.latency_seconds));
    let bandwidth = -median(pairs.iter().map(|pair| -pair.bytes_per_second));
    for pair in pairs {
        pair.slow =
            pair.latency_seconds > latency * SLOW || pair.bytes_per_second < bandwidth / SLOW;
    }
    (latency, bandwidth)
}

impl Meter<'_> {
    /// Measures these pairs at once. Every rank calls it, and gets the same figures.
    fn measure(&mut self, batch: &[[usize; 2]]) -> Result<Vec<Pair>> {
        let Self { world, link, region, all } = self;
        let largest = world.plan.max_size;
        let own = batch.iter().find(|ranks| ranks.contains(&world.rank));
        let times = own.map_or(Ok([0.0; 2]), |&ranks| {
            let mut time = |len| link.attempt(|link| bounce(world, link, region, all, ranks, len));
            Ok([time(8)?, time(largest)?])
        });
        let times = world.agree(times)?;
        let pair = |&ranks: &[usize; 2]| Pair {
            ranks,
            hosts: ranks.map(|rank| world.hosts[rank].clone()),
            latency_seconds: times[ranks[0]][0],
            bytes_per_second: largest as f64 / times[ranks[0]][1],
            slow: false,
        };
        Ok(batch.iter().map(pair).collect())
    }
}

/// Plays ping-pong with `len` bytes. The first of `ranks` gets the median time of one way.
fn bounce(
    world: &World,
    link: &mut Link,
    region: &Region,
    all: &[RemoteRegion],
    ranks: [usize; 2],
    len: usize,
) -> Result<f64> {
    let (rank, leads) = (world.rank, world.rank == ranks[0]);
    let peer = ranks[usize::from(leads)];
    let name = "write with notification";
    let out = Operation { initiator: rank, target: peer, name, len };
    let back = Operation { initiator: peer, target: rank, name, len };
    let (outbox, mut bytes) = (region.len() / 2, Vec::new());
    Pattern::Random.fill(&mut bytes, len, &mut world.random([rank, peer, len]));
    region.write(outbox, &bytes)?;
    Pattern::Random.fill(&mut bytes, len, &mut world.random([peer, rank, len]));

    let (from, to) = (region.source(outbox..outbox + len)?, all[peer].at(ALIGNED));
    let send = |link: &mut Link, id| {
        link.post(out, |endpoint| {
            endpoint.put_with_completion(peer, from, to, Notify::both(id, id))
        })?;
        link.expect(out, Side::Local, id).map(drop)
    };
    // One exchange into blank slots, with every byte checked. It is not timed.
    let checked_round = |link: &mut Link| {
        data::blank(region, 0..data::slot_size(len))?;
        link.tell(back.answer(), LAST)?;
        link.expect(out.answer(), Side::Remote, LAST)?;
        send(link, LAST)?;
        link.expect(back, Side::Remote, LAST)?;
        Slot::new(region, 0).take(back, ALIGNED, &bytes)?;
        link.tell(back.answer(), LAST)?;
        link.expect(out.answer(), Side::Remote, LAST).map(drop)
    };

    checked_round(link)?;
    let (start, mut times) = (Instant::now(), Vec::new());
    let mut id = 0;
    while id & LAST == 0 {
        id += 1;
        if leads {
            let now = Instant::now();
            if times.len() >= LEAST_ROUNDS && now - start > world.plan.time / SHARE {
                id |= LAST;
            }
            send(link, id)?;
            link.expect(back, Side::Remote, id)?;
            times.push(now.elapsed().as_secs_f64() / 2.0);
        } else {
            let ping = link.next(back)?;
            id |= ping.id & LAST;
            ping.expect(back, Side::Remote, id)?;
            send(link, id)?;
        }
    }
    checked_round(link)?;
    Ok(median(times))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tournament_has_each_pair_once_and_nobody_twice_in_a_round() {
        for count in 2..12 {
            let rounds = tournament(&Vec::from_iter((0..count).map(|host| 3 * host)));
            let all: HashSet<_> = rounds.iter().flatten().collect();
            assert_eq!([all.len(), rounds.concat().len()], [count * (count - 1) / 2; 2]);
            for round in rounds {
                assert_eq!(HashSet::<usize>::from_iter(round.concat()).len(), 2 * round.len());
            }
        }
    }

    #[test]
    fn the_pairs_of_one_bad_host_in_four_are_the_slow_ones() {
        let pair = |ranks: [usize; 2], latency_seconds, bytes_per_second| Pair {
            ranks,
            hosts: Default::default(),
            latency_seconds,
            bytes_per_second,
            slow: false,
        };
        for (latency, bandwidth) in [(5e-6, 9e9), (1e-6, 2e9)] {
            let measured = |ranks: [usize; 2]| match ranks.contains(&2) {
                true => pair(ranks, latency, bandwidth),
                false => pair(ranks, 1.2e-6 - 1e-7 * ranks[0] as f64, 1e10),
            };
            let mut pairs: Vec<_> =
                tournament(&[0, 1, 2, 3]).concat().into_iter().map(measured).collect();
            mark_slow(&mut pairs);
            assert!(pairs.iter().all(|pair| pair.slow == pair.ranks.contains(&2)));
        }
    }
}
