//! Timing an operation that may be quicker than the clock.

use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;

/// A batch lasts at least this long, so that reading the clock is a negligible part of it.
const BATCH: Duration = Duration::from_micros(20);
/// The share of the time that goes to warming up.
const WARM_UP: u32 = 8;
/// Even an operation that outlasts the time is sampled this often.
const LEAST_SAMPLES: u64 = 5;
/// Histograms count picoseconds.
const PER_NANOSECOND: f64 = 1e3;

/// Nanoseconds per operation.
pub(super) struct Timing {
    /// The median over batches.
    pub(super) median: f64,
    /// The 99th percentile over operations that were timed singly, one reading of the clock included.
    pub(super) p99: f64,
    pub(super) operations: u64,
}

impl Timing {
    /// The timing of each of the `parts` that make up an operation.
    pub(super) fn divided(self, parts: u64) -> Self {
        let share = parts as f64;
        Self {
            median: self.median / share,
            p99: self.p99 / share,
            operations: self.operations * parts,
        }
    }
}

/// An operation in which other ranks take part.
pub(super) trait Timed {
    /// Says, off the clock, that so many `calls` of [`once`](Self::once) follow.
    fn announce(&mut self, _calls: u64) -> Result<()> {
        Ok(())
    }

    fn once(&mut self) -> Result<()>;
}

impl<F: FnMut() -> Result<()>> Timed for F {
    #[inline(always)]
    fn once(&mut self) -> Result<()> {
        self()
    }
}

fn time(count: u64, operation: &mut impl Timed) -> Result<Duration> {
    let start = Instant::now();
    for _ in 0..count {
        operation.once()?;
    }
    Ok(start.elapsed())
}

/// Repeats `operation` for about `budget`, by turns in batches and singly.
pub(super) fn sample(
    budget: Duration,
    mut operation: impl FnMut() -> Result<()>,
) -> Result<Timing> {
    sample_timed(budget, &mut operation)
}

/// As [`sample`].
pub(super) fn sample_timed(budget: Duration, operation: &mut impl Timed) -> Result<Timing> {
    let (start, mut batch) = (Instant::now(), 1);
    loop {
        operation.announce(batch)?;
        if time(batch, operation)? < BATCH {
            batch *= 2;
        } else if start.elapsed() >= budget / WARM_UP {
            break;
        }
    }

    let (mut batches, mut singles) = (Histogram::<u64>::new(3)?, Histogram::<u64>::new(3)?);
    let picoseconds = |time: Duration| (time.as_nanos() as f64 * PER_NANOSECOND) as u64;
    while start.elapsed() < budget || batches.len() < LEAST_SAMPLES {
        operation.announce(2 * batch)?;
        batches.record(picoseconds(time(batch, operation)?) / batch)?;
        for _ in 0..batch {
            singles.record(picoseconds(time(1, operation)?))?;
        }
    }
    Ok(Timing {
        median: batches.value_at_quantile(0.5) as f64 / PER_NANOSECOND,
        p99: singles.value_at_quantile(0.99) as f64 / PER_NANOSECOND,
        operations: 2 * singles.len(),
    })
}
