//! Strided transfers. On both ranks, each part is followed by a gap of its own length.

use anyhow::{Result, ensure};
use photon::{Notify, Region, Stride};

use super::loops::Transfer;
use super::pair::{Pair, check};
use super::touch::Touch;

pub(super) struct Strided(Stride);

impl Strided {
    /// `bytes` in the longest parts that divide it and have at most `part` bytes.
    pub(super) fn new(bytes: usize, part: usize) -> Self {
        let mut lens = (1..=part.min(bytes) / 8).rev().map(|words| 8 * words);
        let len = lens.find(|&len| bytes.is_multiple_of(len)).unwrap_or(8);
        Self(Stride { count: bytes / len, len, local: 2 * len, remote: 2 * len })
    }

    /// Visits the offset of each word that is written and read in every transfer.
    #[inline(always)]
    fn try_each(&self, touch: Touch, mut visit: impl FnMut(usize) -> Result<()>) -> Result<()> {
        let Stride { count, len, local, .. } = self.0;
        match touch {
            Touch::Ends => touch.try_each(0..(count - 1) * local + len, visit),
            Touch::All => (0..count)
                .try_for_each(|part| touch.try_each(part * local..part * local + len, &mut visit)),
        }
    }

    /// Checks the parts against `expected`, and that the gaps have stayed zero.
    fn check_all(&self, sink: &Region, expected: impl Fn(usize) -> u64) -> Result<()> {
        let Stride { count, len, local, .. } = self.0;
        let mut offsets = (0..count * local).step_by(8);
        offsets.try_for_each(|at| check(sink, at, if at % local < len { expected(at) } else { 0 }))
    }

    /// Gets the parts, waits for them, and wipes the first word for the next get.
    pub(super) fn get(&self, pair: &mut Pair) -> Result<()> {
        pair.sink.store(0, 0u64)?;
        let from = pair.peer_source.at(0);
        pair.insist(|pair| {
            pair.endpoint.get_strided(pair.peer, &pair.sink, from, self.0, Notify::local(0))
        })?;
        ensure!(pair.next_id()? == 0, "an id arrived where none was due");
        self.try_each(pair.touch, |at| check(&pair.sink, at, pair.pattern(at)))
    }

    pub(super) fn check_gets(&self, pair: &Pair) -> Result<()> {
        self.check_all(&pair.sink, |at| pair.pattern(at))
    }
}

impl Transfer for Strided {
    fn send(&mut self, pair: &mut Pair, id: u64) -> Result<()> {
        let (stamp, to) = (pair.stamp_of(id), pair.peer_sink.at(0));
        self.try_each(pair.touch, |at| Ok(pair.source.store(at, stamp)?))?;
        pair.insist(|pair| {
            pair.endpoint.put_strided(pair.peer, &pair.source, to, self.0, Notify::remote(id))
        })
    }

    fn take(&mut self, pair: &mut Pair, id: u64) -> Result<bool> {
        let (arrived, stamp) = (pair.take_id(id)?, pair.stamp_of(id));
        if arrived {
            self.try_each(pair.touch, |at| check(&pair.sink, at, stamp))?;
        }
        Ok(arrived)
    }

    fn check(&mut self, pair: &mut Pair, _: u64) -> Result<()> {
        // The stamps were checked as they arrived.
        self.try_each(pair.touch, |at| Ok(pair.sink.store(at, pair.pattern(at))?))?;
        self.check_all(&pair.sink, |at| pair.pattern(at))
    }
}
