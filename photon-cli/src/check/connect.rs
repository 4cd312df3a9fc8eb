//! Jobs that start, connect, carry one transfer on each connection, and end, over and over.

use std::time::{Duration, Instant};

use photon::{Notify, Region, RemoteRegion};
use serde_json::json;

use super::data::{self, Pattern, Slot};
use super::failure::{Operation, Result};
use super::link::{Link, Side};
use super::report::{Findings, median};
use super::world::World;
use crate::units::{figure, time_label};

const ENDPOINTS: usize = 4;
/// The most peers that each endpoint connects to.
const PARTNERS: usize = 32;
const LEAST_ROUNDS: usize = 3;
/// Too long to travel in a ledger record, so that the key has to be looked up.
const BYTES: usize = 16 << 10;
const SLOT: usize = data::slot_size(BYTES);
const OFFSET: usize = data::ALIGNED;

const PHASES: [&str; 5] = ["init", "register", "connect", "first transfer", "teardown"];
const CONNECT: usize = 2;

pub(super) fn run(world: &World) -> Result<Findings> {
    let (start, mut rounds) = (Instant::now(), Vec::new());
    while rounds.len() < LEAST_ROUNDS || world.agree(Ok(start.elapsed() < world.plan.time))?[0] {
        let all = world.agree(round(world, rounds.len()))?;
        // A phase is over when its slowest rank is through.
        let slowest = |phase: usize| all.iter().map(|times| times[phase]).max().unwrap_or_default();
        rounds.push(std::array::from_fn::<_, 5, _>(|phase| slowest(phase).as_secs_f64()));
    }

    let each = ENDPOINTS * world.size * world.partners(0, PARTNERS).len() / 2;
    let times = std::array::from_fn::<_, 5, _>(|i| median(rounds.iter().map(|round| round[i])));
    let (connections, rate) = (each * rounds.len(), each as f64 / times[CONNECT]);
    let phases = || PHASES.into_iter().zip(times);
    let list: Vec<_> =
        phases().map(|(name, time)| format!("{name} {}", time_label(time))).collect();
    let seconds: serde_json::Map<_, _> =
        phases().map(|(name, time)| (name.replace(' ', "_"), time.into())).collect();
    Ok(Findings::new(
        format!("{connections} connections, {}/s; {}", figure(rate), list.join(", ")),
        json!({
            "connections": connections,
            "rounds": rounds.len(),
            "per_second": rate,
            "phase_seconds": seconds,
        }),
    ))
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let start = Instant::now();
    (work(), start.elapsed())
}

/// One job. Returns this rank's time for each phase.
fn round(world: &World, number: usize) -> Result<[Duration; 5]> {
    let partners = world.partners(world.rank, PARTNERS);
    let (photon, init) = timed(|| world.start(ENDPOINTS));
    let photon = photon?;
    let mut links = world.links(&photon)?;

    // Each endpoint has a slot for each partner, and then one to send from.
    let len = ENDPOINTS * (partners.len() + 1) * SLOT;
    let (region, register) = timed(|| photon.alloc(len));
    let region = region?;
    data::blank(&region, 0..len)?;
    let all = world.exchange(&region)?;

    let mut phase = |work: &dyn Fn(usize, &mut Link) -> Result<()>| {
        let one = |(index, link): (_, &mut Link)| link.attempt(|link| work(index, link));
        let (outcome, time) = timed(|| links.iter_mut().enumerate().try_for_each(one));
        world.agree(outcome).map(|_| time)
    };
    let connect = phase(&|_, link| wire_up(world.rank, link, &partners))?;
    let round = Round { world, number, partners: &partners, region: &region, all: &all };
    let transfer = phase(&|index, link| round.transfer(index, link))?;

    world.agree(links.iter_mut().try_for_each(Link::expect_nothing))?;
    let (ended, teardown) = timed(move || photon.finalize().map(|()| drop((links, region))));
    ended?;
    Ok([init, register, connect, transfer, teardown])
}

/// Both ends start at once, which is the hard case for a connection manager.
fn wire_up(rank: usize, link: &mut Link, partners: &[usize]) -> Result<()> {
    let wireup = |initiator, target| Operation { initiator, target, name: "connect", len: 0 };
    for &peer in partners {
        link.tell(wireup(rank, peer), 0)?;
    }
    partners.iter().try_for_each(|&peer| link.expect(wireup(peer, rank), Side::Remote, 0).map(drop))
}

struct Round<'a> {
    world: &'a World,
    number: usize,
    partners: &'a [usize],
    region: &'a Region,
    all: &'a [RemoteRegion],
}

impl Round<'_> {
    fn transfer(&self, endpoint: usize, link: &mut Link) -> Result<()> {
        let Self { world, partners, region, .. } = *self;
        let slot = |index| (endpoint * (partners.len() + 1) + index) * SLOT;
        let write = |initiator, target| Operation { initiator, target, name: "write", len: BYTES };
        let bytes_of = |rank| {
            let mut bytes = Vec::new();
            Pattern::Random.fill(
                &mut bytes,
                BYTES,
                &mut world.random([self.number, endpoint, rank]),
            );
            bytes
        };

        let outbox = slot(partners.len());
        region.write(outbox, &bytes_of(world.rank))?;
        let from = region.source(outbox..outbox + BYTES)?;
        for &peer in partners {
            let index = world.partners(peer, PARTNERS).partition_point(|&rank| rank < world.rank);
            let to = self.all[peer].at(slot(index) + OFFSET);
            link.post(write(world.rank, peer), |endpoint| {
                endpoint.put_with_completion(peer, from, to, Notify::both(1, 1))
            })?;
        }
        for (index, &peer) in partners.iter().enumerate() {
            link.expect(write(world.rank, peer), Side::Local, 1)?;
            link.expect(write(peer, world.rank), Side::Remote, 1)?;
            Slot::new(region, slot(index)).take(
                write(peer, world.rank),
                OFFSET,
                &bytes_of(peer),
            )?;
        }
        Ok(())
    }
}
