//! All ranks count on one word at once, and no step may be lost or taken twice.

use std::sync::atomic::Ordering::Acquire;
use std::time::Instant;

use photon::{AtomicOp, RemoteAddress};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::failure::{Cause, Operation, Result};
use super::link::Link;
use super::report::Findings;
use super::world::World;

/// Each rank tries at least this often, however short the time.
const LEAST: u64 = 64;

#[derive(Clone, Copy)]
enum Kind {
    FetchAdd,
    CompareSwap,
}

const KINDS: [(Kind, &str); 2] =
    [(Kind::FetchAdd, "fetch-add"), (Kind::CompareSwap, "compare-swap")];

/// The values that a rank raised by one.
#[derive(Default, Serialize, Deserialize)]
struct Tally {
    count: u64,
    /// The sum of their fingerprints.
    sum: u64,
    highest: u64,
}

/// Two sets of values differ in the sum of this, all but certainly.
fn fingerprint(value: u64) -> u64 {
    fastrand::Rng::with_seed(value).u64(..)
}

pub(super) fn run(world: &World) -> Result<Findings> {
    let photon = world.start(1)?;
    let mut link = world.link(&photon, 0)?;
    // The count soon carries from the low half of the word into the high one.
    let first = world.random([]).u64(..1 << 62) | u64::from(u32::MAX - 15);
    let words = photon.alloc(8 * KINDS.len())?;
    words.write(0, &[first; KINDS.len()])?;
    let all = world.exchange(&words)?;

    let mut totals = [0; KINDS.len()];
    for target in [0, world.size - 1] {
        for (index, (kind, name)) in KINDS.into_iter().enumerate() {
            let operation = |initiator| Operation { initiator, target, name, len: 8 };
            let (own, word) = (operation(world.rank), all[target].at(8 * index));
            let tally = link.attempt(|link| count(world, link, own, kind, word, first));
            let tallies = world.agree(tally)?;
            let total: u64 = tallies.iter().map(|tally| tally.count).sum();
            totals[index] += total;

            let judge = || {
                // The rank that saw the highest value is the first witness of a wrong total.
                let witness = (0..world.size).max_by_key(|&rank| tallies[rank].highest);
                let operation = operation(witness.unwrap_or(0));
                let what = format!("after {total} steps by all ranks, the word");
                let found = words.atomic(8 * index)?.load(Acquire);
                operation.compare_word(&what, found, first + total)?;
                let due = (first..first + total).map(fingerprint).fold(0, u64::wrapping_add);
                if tallies.iter().map(|tally| tally.sum).fold(0, u64::wrapping_add) != due {
                    let message = "the total is right, but an old value was given out twice";
                    return Err(operation.failure(Cause::WrongData, message));
                }
                Ok(())
            };
            world.agree(if world.rank == target { judge() } else { Ok(()) })?;
        }
    }
    world.finish(&photon, &mut [link])?;

    let [adds, swaps] = totals;
    Ok(Findings::new(
        format!(
            "{adds} fetch-adds and {swaps} compare-swaps from {} ranks, totals exact",
            world.size
        ),
        json!({ "fetch_adds": adds, "compare_swaps": swaps }),
    ))
}

fn count(
    world: &World,
    link: &mut Link,
    operation: Operation,
    kind: Kind,
    word: RemoteAddress,
    first: u64,
) -> Result<Tally> {
    let (start, time) = (Instant::now(), world.plan.time / (2 * KINDS.len() as u32));
    let (mut tally, mut known, mut id) = (Tally::default(), first, 0);
    while id < LEAST || start.elapsed() < time {
        let op = match kind {
            Kind::FetchAdd => AtomicOp::Add(1),
            Kind::CompareSwap => {
                AtomicOp::CompareSwap { expected: known, new: known.wrapping_add(1) }
            }
        };
        let old = link.atomic(operation, word, op, id)?;
        if old < known {
            operation.compare_word("the word went back: the old value", old, known)?;
        }
        if matches!(kind, Kind::FetchAdd) || old == known {
            let sum = tally.sum.wrapping_add(fingerprint(old));
            tally = Tally { count: tally.count + 1, sum, highest: old };
            known = old.wrapping_add(1);
        } else {
            known = old;
        }
        id += 1;
    }
    Ok(tally)
}
