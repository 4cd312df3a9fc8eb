//! Every collective over all ranks, blocking and posted, with each member's result checked.

mod member;
mod moving;
mod reducing;

use std::collections::BTreeSet;
use std::sync::mpsc::{RecvTimeoutError, channel};

use photon_sys::clock::{Deadline, SLICE};
use serde_json::json;

use super::failure::{Cause, Failure, Result};
use super::report::Findings;
use super::world::World;
use crate::units::size_label;
use member::Member;

/// Elements in a member's block. Algorithms change with the size.
const COUNTS: [usize; 3] = [1, 37, 2051];

pub(super) fn run(world: &World) -> Result<Findings> {
    let photon = world.start(1)?;
    let most = (world.plan.modest_size() / 8 / world.size).max(1);
    let counts = BTreeSet::from_iter(COUNTS.map(|count| count.min(most)).into_iter().chain([most]));

    // A blocking collective waits for as long as it takes, so a thread makes the calls, and says
    // when each starts. It is left behind if one does not end.
    let (starts, started) = channel();
    let mut member = Member::new(photon.endpoint(0)?, world.plan.seed, starts);
    let caller = std::thread::spawn(move || {
        for (round, count) in counts.into_iter().enumerate() {
            // The last rank, the first one, and then others.
            let root = (member.size - 1 + round) % member.size;
            moving::run(&mut member, root, count)?;
            reducing::run(&mut member, root, count)?;
        }
        Ok::<_, Failure>(member.endpoint)
    });
    let (mut calls, mut last) = (0, None);
    let mut deadline = Deadline::after(world.plan.patience);
    loop {
        match started.recv_timeout(SLICE) {
            Ok(call) => {
                (calls, last) = (calls + 1, Some(call));
                deadline = Deadline::after(world.plan.patience);
            }
            Err(RecvTimeoutError::Timeout) if !deadline.has_passed() => {}
            Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => {
                let message =
                    format!("rank {} got no event in {:?}", world.rank, world.plan.patience);
                return Err(Failure { operation: last, ..Failure::new(Cause::Silence, message) });
            }
        }
    }
    // A rank that has failed leaves the job here, which ends the others' calls.
    let endpoint = caller.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    world.meet()?;
    world.finish(&photon, &mut [super::link::Link::new(endpoint, world.plan.patience)])?;

    let (ranks, label) = (world.size, size_label(8 * most));
    Ok(Findings::new(
        format!("{calls} collectives of {ranks} ranks, blocking and posted, blocks up to {label}"),
        json!({ "collectives": calls, "max_block": 8 * most }),
    ))
}
