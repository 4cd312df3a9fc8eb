//! Operations without ids: one to each slot, and then a flush. The target takes no part.

use std::time::Duration;

use anyhow::Result;
use photon::{AtomicOp, Notify};

use super::pair::{Pair, check};
use super::sampling::{Timing, sample};

pub(super) fn puts(pair: &mut Pair, time: Duration) -> Result<Option<Timing>> {
    let put = |pair: &mut Pair, id| pair.put(id, Notify::NONE);
    run(pair, time, put, |pair, count| {
        (count - pair.slots()..count).try_for_each(|id| pair.check_stamps(id))?;
        pair.check_unstamped()
    })
}

pub(super) fn adds(pair: &mut Pair, time: Duration) -> Result<Option<Timing>> {
    let add = |pair: &mut Pair, id| {
        let start = pair.slot(id).start;
        let (word, add) = (pair.peer_sink.at(start), AtomicOp::Add(pair.pattern(start)));
        pair.insist(|pair| pair.endpoint.atomic_with_completion(pair.peer, word, add, Notify::NONE))
    };
    run(pair, time, add, |pair, count| {
        let due = |at| pair.pattern(at).wrapping_mul(count / pair.slots());
        (0..pair.room()).step_by(8).try_for_each(|at| check(&pair.sink, at, due(at)))
    })
}

/// In the end rank 1 hears how many operations there were, and has to `verify` its memory.
fn run(
    pair: &mut Pair,
    time: Duration,
    post: impl Fn(&mut Pair, u64) -> Result<()>,
    verify: impl Fn(&Pair, u64) -> Result<()>,
) -> Result<Option<Timing>> {
    if !pair.leads() {
        let count = pair.next_id()?;
        return verify(pair, count).map(|()| None);
    }
    let (window, mut sent) = (pair.slots(), 0);
    let timing = sample(time, || {
        (sent..sent + window).try_for_each(|id| post(pair, id))?;
        sent += window;
        Ok(pair.endpoint.flush(pair.peer)?)
    })?;
    pair.tell(sent)?;
    Ok(Some(timing.divided(window)))
}
