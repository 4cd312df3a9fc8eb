//! The loops that are timed on rank 0, and what rank 1 does meanwhile.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, ensure};
use photon::Notify;

use super::accumulate::Accumulates;
use super::catalogue::{Quantity, Test};
use super::messages::Messages;
use super::pair::{Pair, STOP};
use super::sampling::{Timing, sample};
use super::strided::Strided;
use super::{Args, streams};

/// A stream's receiver answers this many times per window, so that the sender never runs dry.
const ANSWERS: usize = 4;
/// A window has about this many bytes, and at most [`MOST_SLOTS`] transfers.
const WINDOW: usize = 4 << 20;
const MOST_SLOTS: usize = 256;
/// The most operations without ids before a flush.
const MOST_UNFLUSHED: usize = 1024;

/// A way to move a slot to the peer, which then gets its id.
pub(super) trait Transfer {
    /// The peer must have answered the slot's last transfer.
    fn send(&mut self, pair: &mut Pair, id: u64) -> Result<()>;

    /// Waits for the transfer `id`, and reads it. False if [`STOP`] came instead.
    fn take(&mut self, pair: &mut Pair, id: u64) -> Result<bool>;

    /// Checks every byte that is left after `count` transfers.
    fn check(&mut self, pair: &mut Pair, count: u64) -> Result<()>;
}

pub(super) struct Puts;

impl Transfer for Puts {
    #[inline(always)]
    fn send(&mut self, pair: &mut Pair, id: u64) -> Result<()> {
        pair.put(id, Notify::remote(id))
    }

    #[inline(always)]
    fn take(&mut self, pair: &mut Pair, id: u64) -> Result<bool> {
        Ok(pair.take_id(id)? && pair.check_stamps(id).map(|()| true)?)
    }

    fn check(&mut self, pair: &mut Pair, _: u64) -> Result<()> {
        pair.check_unstamped()
    }
}

/// How many slots of `bytes` a test uses: a power of two.
pub(super) fn slots(test: Test, bytes: usize) -> usize {
    let window = WINDOW / bytes.next_power_of_two();
    match test {
        // One transfer, with its gaps.
        Test::StridedPut | Test::StridedGet => 2,
        Test::PutStream | Test::AtomicStream => window.clamp(1, MOST_UNFLUSHED),
        _ if test.quantity() == Quantity::Latency => 1,
        _ => window.clamp(ANSWERS, MOST_SLOTS),
    }
}

/// Runs this rank's side of one measurement. Rank 0 gets the time per transfer.
pub(super) fn run(
    pair: &mut Pair,
    test: Test,
    bytes: usize,
    args: &Args,
) -> Result<Option<Timing>> {
    pair.begin(bytes, slots(test, bytes))?;
    let (time, strided) = (args.time, || Strided::new(bytes, args.part));
    match test {
        Test::PutLatency => ping_pong(pair, Puts, time),
        Test::MessageLatency => ping_pong(pair, Messages::new(args.posted), time),
        Test::StridedPut => ping_pong(pair, strided(), time),
        Test::PutRate | Test::PutBandwidth => stream(pair, Puts, time),
        Test::MessageBandwidth => stream(pair, Messages::new(args.posted), time),
        Test::Accumulate => Accumulates::new(pair).and_then(|sums| stream(pair, sums, time)),
        Test::PutStream => streams::puts(pair, time),
        Test::AtomicStream => streams::adds(pair, time),
        Test::GetLatency => alone(pair, |pair| sample(time, || pair.get()), Pair::check_gets),
        Test::GetBandwidth => alone(pair, |pair| stream_gets(pair, time), Pair::check_gets),
        Test::StridedGet => {
            let strided = strided();
            alone(pair, |pair| sample(time, || strided.get(pair)), |pair| strided.check_gets(pair))
        }
        Test::AtomicLatency => {
            let mut earlier = 0..;
            let mut count = |pair: &mut Pair| pair.count(earlier.next().unwrap_or_default());
            alone(pair, |pair| sample(time, || count(pair)), |_| Ok(()))
        }
        _ => unreachable!("{test} has a loop of its own"),
    }
}

/// A measurement in which rank 1 only polls.
fn alone(
    pair: &mut Pair,
    measure: impl FnOnce(&mut Pair) -> Result<Timing>,
    check: impl FnOnce(&Pair) -> Result<()>,
) -> Result<Option<Timing>> {
    if !pair.leads() {
        ensure!(pair.next_id()? == STOP, "an id arrived where none was due");
        return Ok(None);
    }
    let timing = measure(pair)?;
    pair.tell(STOP)?;
    check(pair).map(|()| Some(timing))
}

fn ping_pong(
    pair: &mut Pair,
    mut transfer: impl Transfer,
    time: Duration,
) -> Result<Option<Timing>> {
    let (mut id, mut timing) = (0, None);
    if pair.leads() {
        let round_trips = sample(time, || {
            transfer.send(pair, id)?;
            ensure!(transfer.take(pair, id)?, "rank 1 did not answer");
            id += 1;
            Ok(())
        })?;
        timing = Some(round_trips.divided(2));
        pair.tell(STOP)?;
    } else {
        while transfer.take(pair, id)? {
            transfer.send(pair, id)?;
            id += 1;
        }
    }
    transfer.check(pair, id).map(|()| timing)
}

fn stream(pair: &mut Pair, mut transfer: impl Transfer, time: Duration) -> Result<Option<Timing>> {
    let window = pair.slots();
    if !pair.leads() {
        let (mask, mut id) = (window / ANSWERS as u64 - 1, 0);
        while transfer.take(pair, id)? {
            id += 1;
            if id & mask == 0 {
                pair.tell(id)?;
            }
        }
        return transfer.check(pair, id).map(|()| None);
    }

    let (mut sent, mut taken) = (0, 0);
    let timing = sample(time, || {
        for id in sent..sent + window {
            while id - taken >= window {
                taken = pair.next_id()?;
            }
            transfer.send(pair, id)?;
        }
        sent += window;
        Ok(())
    })?;
    while taken < sent {
        taken = pair.next_id()?;
    }
    pair.tell(STOP)?;
    Ok(Some(timing.divided(window)))
}

/// Gets end in any order, so each id is a slot, which is free again once it has been checked.
fn stream_gets(pair: &mut Pair, time: Duration) -> Result<Timing> {
    let window = pair.slots();
    let mut free: VecDeque<u64> = (0..window).collect();
    let timing = sample(time, || {
        for _ in 0..window {
            while let Some(&slot) = free.front()
                && pair.post_get(slot)?
            {
                free.pop_front();
            }
            let slot = pair.next_id()?;
            pair.check_get(slot)?;
            free.push_back(slot);
        }
        Ok(())
    })?;
    for _ in free.len() as u64..window {
        let slot = pair.next_id()?;
        pair.check_get(slot)?;
    }
    Ok(timing.divided(window))
}
