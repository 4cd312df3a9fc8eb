//! The loops that are timed on rank 0, and what rank 1 does meanwhile.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::Test;
use super::pair::{Pair, STOP};
use super::sampling::{Timing, sample};

/// A stream's receiver answers this many times per window, so that the sender never runs dry.
const ANSWERS: usize = 4;
/// A window has about this many bytes, and at most [`MOST_SLOTS`] transfers.
const WINDOW: usize = 4 << 20;
const MOST_SLOTS: usize = 256;

/// How many transfers may be under way: a power of two.
pub(super) fn slots(test: Test, bytes: usize) -> usize {
    match test {
        Test::PutLatency | Test::GetLatency | Test::AtomicLatency => 1,
        _ => (WINDOW / bytes.next_power_of_two()).clamp(ANSWERS, MOST_SLOTS),
    }
}

/// Runs this rank's side of one measurement. Rank 0 gets the time per transfer.
pub(super) fn run(
    pair: &mut Pair,
    test: Test,
    bytes: usize,
    time: Duration,
) -> Result<Option<Timing>> {
    let slots = slots(test, bytes);
    pair.begin(bytes, slots)?;
    let window = slots as u64;
    if !pair.leads() {
        match test {
            Test::PutLatency => take_puts(pair, |pair, id| pair.put(id))?,
            Test::PutRate | Test::PutBandwidth => {
                let mask = window / ANSWERS as u64 - 1;
                take_puts(
                    pair,
                    |pair, id| if id & mask == mask { pair.tell(id + 1) } else { Ok(()) },
                )?;
            }
            _ => ensure!(pair.next_id()? == STOP, "an id arrived where none was due"),
        }
        return Ok(None);
    }

    let mut ids = 0..;
    let mut next = || ids.next().unwrap_or_default();
    let timing = match test {
        Test::PutLatency => sample(time, || round_trip(pair, next()))?.divided(2),
        Test::GetLatency => sample(time, || pair.get())?,
        Test::AtomicLatency => sample(time, || pair.count(next()))?,
        Test::PutRate | Test::PutBandwidth => stream_puts(pair, window, time)?,
        Test::GetBandwidth => stream_gets(pair, window, time)?,
    };
    pair.tell(STOP)?;
    if !matches!(test, Test::PutRate | Test::PutBandwidth) {
        pair.check_slots()?;
    }
    Ok(Some(timing))
}

fn take_puts(pair: &mut Pair, answer: impl Fn(&mut Pair, u64) -> Result<()>) -> Result<()> {
    let mut id = 0;
    while pair.take_put(id)? {
        answer(pair, id)?;
        id += 1;
    }
    pair.check_slots()
}

fn round_trip(pair: &mut Pair, id: u64) -> Result<()> {
    pair.put(id)?;
    ensure!(pair.take_put(id)?, "rank 1 did not answer");
    Ok(())
}

fn stream_puts(pair: &mut Pair, window: u64, time: Duration) -> Result<Timing> {
    let (mut sent, mut taken) = (0, 0);
    let timing = sample(time, || {
        for id in sent..sent + window {
            while id - taken >= window {
                taken = pair.next_id()?;
            }
            pair.put(id)?;
        }
        sent += window;
        Ok(())
    })?;
    while taken < sent {
        taken = pair.next_id()?;
    }
    Ok(timing.divided(window))
}

/// Gets end in any order, so each id is a slot, which is free again once it has been checked.
fn stream_gets(pair: &mut Pair, window: u64, time: Duration) -> Result<Timing> {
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
