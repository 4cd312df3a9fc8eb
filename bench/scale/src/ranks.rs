//! What the ranks of the real jobs do. Each returns its figures, in KiB.

use std::time::Duration;

use photon::{
    AtomicOp, Config, Endpoint, Event, Group, Notify, Photon, Reduction, Region, RemoteRegion,
};

use crate::{Result, memory};

/// Enough to fill a bounce buffer.
const LARGE: usize = 1 << 20;

struct Rank {
    photon: Photon,
    endpoint: Endpoint,
    /// The remote ids and messages that have come and are not yet accounted for.
    received: usize,
}

impl Rank {
    fn join() -> Result<Self> {
        let photon = Photon::init(Config::from_env()?)?;
        Ok(Self { endpoint: photon.endpoint(0)?, photon, received: 0 })
    }

    /// The other ranks, starting with the next.
    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let (rank, size) = (self.photon.rank(), self.photon.size());
        (1..size).map(move |step| (rank + step) % size)
    }

    fn wait(&mut self) -> Result<()> {
        let event = self.endpoint.wait(None)?.map(Event::into_result).transpose()?;
        self.received +=
            matches!(event, Some(Event::Remote { .. } | Event::Message { .. })) as usize;
        Ok(())
    }

    fn post(&mut self, mut post: impl FnMut(&mut Endpoint) -> photon::Result<()>) -> Result<()> {
        loop {
            match post(&mut self.endpoint) {
                Err(error) if error.is_busy() => self.wait()?,
                outcome => return Ok(outcome?),
            }
        }
    }

    /// Waits for `count` remote ids and messages, for its own operations, and for the other ranks.
    fn conclude(&mut self, count: usize) -> Result<()> {
        while self.received < count {
            self.wait()?;
        }
        self.received -= count;
        self.endpoint.flush_all()?;
        while self.endpoint.outstanding(None) > 0 {
            self.wait()?;
        }
        Ok(self.endpoint.barrier(&Group::ALL)?)
    }

    /// A resident region of the program's own memory, and every rank's. No neighbour maps it, so its
    /// pages count once, and all transfers go through the rings.
    fn expose_own(&self) -> Result<(Region, Vec<RemoteRegion>)> {
        let start = vec![1u64; LARGE / 8].leak().as_mut_ptr().cast();
        // SAFETY: the memory is never freed, and no reference to it is left.
        let region = unsafe { self.photon.register(start, LARGE) }?;
        let all = self.photon.exchange(&region)?;
        Ok((region, all))
    }

    /// Lets the progress thread see that the traffic is over.
    fn rest(&mut self) -> Result<()> {
        std::thread::sleep(Duration::from_millis(100));
        self.photon.allgather_bytes(&[])?;
        Ok(())
    }
}

pub fn all_to_all() -> Result<Vec<f64>> {
    let mut rank = Rank::join()?;
    let (resident, me, size) = (memory::resident(), rank.photon.rank(), rank.photon.size());
    let inbox = rank.photon.alloc(8 * size)?;
    let all = rank.photon.exchange(&inbox)?;
    for peer in rank.peers() {
        let (word, to) = ([(me * size + peer) as u64], all[peer].at(8 * me));
        rank.post(|e| e.put_with_completion(peer, &word, to, Notify::remote(0)))?;
    }
    rank.conclude(size - 1)?;
    for peer in rank.peers() {
        assert_eq!(inbox.load::<u64>(8 * peer)?, (peer * size + me) as u64);
    }
    rank.photon.finalize()?;
    Ok(vec![resident])
}

/// Each peer gets a burst that fills the queue to it and wraps both rings several times.
pub fn active_peers() -> Result<Vec<f64>> {
    const PUTS: usize = 2000;
    let mut rank = Rank::join()?;
    let (region, all) = rank.expose_own()?;
    let burst = |rank: &mut Rank, peer: usize| {
        (0..PUTS).try_for_each(|turn| {
            let (from, to) = (region.source(0..[8, 2000, 8, 300][turn % 4])?, all[peer].at(4096));
            let ids = if turn / 4 % 2 == 0 { Notify::both(0, 0) } else { Notify::local(0) };
            rank.post(|e| e.put_with_completion(peer, from, to, ids))
        })
    };
    // What an endpoint needs only once is made resident by traffic to itself.
    let me = rank.photon.rank();
    burst(&mut rank, me)?;
    while rank.received < PUTS / 2 || rank.endpoint.outstanding(None) > 0 {
        rank.wait()?;
    }
    rank.received = 0;
    rank.rest()?;
    memory::trim();
    let (before, peers) = ([memory::data(), memory::proportional_data()], rank.peers().count());
    rank.rest()?;

    rank.peers().try_for_each(|peer| burst(&mut rank, peer))?;
    rank.conclude(peers * PUTS / 2)?;
    rank.rest()?;
    let untrimmed = memory::data() - before[0];
    memory::trim();
    let grown = [memory::data() - before[0], memory::proportional_data() - before[1]];
    rank.rest()?;

    for peer in rank.peers() {
        rank.endpoint.put(peer, &region, all[peer].at(0))?;
    }
    rank.conclude(0)?;
    let bounced = memory::data() - before[0];
    rank.rest()?;
    Ok([grown[0], grown[1], untrimmed, bounced].map(|total| total / peers as f64).into())
}

/// Operations of every kind, on both kinds of memory.
pub fn ten_times() -> Result<Vec<f64>> {
    const BATCH: usize = 1000;
    let mut rank = Rank::join()?;
    let ((own, all_own), allocated) = (rank.expose_own()?, rank.photon.alloc(LARGE)?);
    let (all, peer) = ([all_own, rank.photon.exchange(&allocated)?], 1 - rank.photon.rank());
    let mut figures = Vec::with_capacity(2);
    for operations in [200_000, 2_000_000] {
        for batch in 0..operations / BATCH {
            for turn in 0..BATCH {
                let (to, ids) = (all[batch % 2][peer].at(0), Notify::both(1, 2));
                let len = if turn % 101 == 0 { 40_000 } else { [8, 100, 3000][turn % 3] };
                rank.post(|e| match turn % 4 {
                    0 => e.put_with_completion(peer, own.source(0..len)?, to, ids),
                    1 => e.get_with_completion(peer, own.destination(0..len)?, to, ids),
                    2 => e.atomic_with_completion(peer, to, AtomicOp::Add(1), ids),
                    _ => e.send(peer, own.source(0..len)?, 3),
                })?;
            }
            rank.conclude(BATCH)?;
            rank.endpoint.allreduce(&Group::ALL, &mut [1u64; 100], Reduction::Sum)?;
        }
        rank.rest()?;
        memory::trim();
        figures.push(memory::data());
    }
    Ok(figures)
}
