//! Accumulates, each of which adds a slot of `f64` to the peer's.

use anyhow::Result;
use photon::{Notify, Reduction};

use super::loops::Transfer;
use super::pair::{Pair, check};

pub(super) struct Accumulates;

/// What a source holds at `offset`. Its multiples are exact.
fn addend(offset: usize) -> f64 {
    f64::from((offset / 8 % 1024 + 1) as u32)
}

impl Accumulates {
    pub(super) fn new(pair: &mut Pair) -> Result<Self> {
        for offset in (0..pair.room()).step_by(8) {
            pair.source.store(offset, addend(offset))?;
        }
        Ok(Self)
    }
}

impl Transfer for Accumulates {
    fn send(&mut self, pair: &mut Pair, id: u64) -> Result<()> {
        let (slot, sum, ids) = (pair.slot(id), Reduction::Sum, Notify::remote(id));
        pair.insist(|pair| {
            let (from, to) = (pair.source.source(slot.clone())?, pair.peer_sink.at(slot.start));
            pair.endpoint.accumulate_with_completion::<f64>(pair.peer, from, to, sum, ids)
        })
    }

    fn take(&mut self, pair: &mut Pair, id: u64) -> Result<bool> {
        let (arrived, times) = (pair.take_id(id)?, (id / pair.slots() + 1) as f64);
        if arrived {
            let due = |at| (times * addend(at)).to_bits();
            pair.touch.try_each(pair.slot(id), |at| check(&pair.sink, at, due(at)))?;
        }
        Ok(arrived)
    }

    fn check(&mut self, pair: &mut Pair, count: u64) -> Result<()> {
        let (times, mut offsets) = ((count / pair.slots()) as f64, (0..pair.room()).step_by(8));
        offsets.try_for_each(|at| check(&pair.sink, at, (times * addend(at)).to_bits()))
    }
}
