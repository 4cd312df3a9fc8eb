//! All ranks accumulate into the same arrays at once, and no element may miss a contribution.

use photon::{Notify, Region, RemoteRegion};
use serde_json::json;

use super::data::{self, ALIGNED, Slot};
use super::failure::{Operation, Result};
use super::link::{Link, Side};
use super::report::Findings;
use super::sample::{self, OPERATORS, Sample};
use super::world::World;
use crate::units::size_label;

/// The names of the [`OPERATORS`].
const NAMES: [&str; OPERATORS.len()] = [
    "accumulated sum",
    "accumulated minimum",
    "accumulated maximum",
    "accumulated and",
    "accumulated or",
    "accumulated xor",
];
/// The target works out every rank's numbers, so all ranks' arrays together are at most this long.
const WORK: usize = 1 << 20;

/// One array for each operator of a type.
struct Round<'a> {
    world: &'a World,
    /// For each operator a slot to send from, and then one to receive in.
    region: &'a Region,
    all: &'a [RemoteRegion],
    number: usize,
    bytes: usize,
}

pub(super) fn run(world: &World) -> Result<Findings> {
    let photon = world.start(1)?;
    let mut link = world.link(&photon, 0)?;
    let largest = world.plan.max_size.min(WORK / world.size);
    let types = [one::<u8>, one::<i16>, one::<i32>, one::<u64>, one::<f32>, one::<f64>];

    let (mut number, mut accumulates) = (0, 0);
    for region in &data::memories(&photon, 2 * OPERATORS.len() * data::slot_size(largest))? {
        let all = &world.exchange(region)?;
        for bytes in [8, largest.min(1000), largest] {
            for one in types {
                accumulates += one(&Round { world, region, all, number, bytes }, &mut link)?;
                number += 1;
            }
        }
    }
    world.finish(&photon, &mut [link])?;

    let label = size_label(largest);
    Ok(Findings::new(
        format!("{accumulates} accumulates of {} types, up to {label}, results exact", types.len()),
        json!({ "accumulates": accumulates, "max_size": largest }),
    ))
}

/// Returns how many accumulates the job has made.
fn one<T: Sample>(round: &Round, link: &mut Link) -> Result<usize> {
    let Round { world, region, all, number, bytes } = *round;
    let (rank, target, count) = (world.rank, number % world.size, bytes / size_of::<T>());
    let (slot, len) = (region.len() / 2 / OPERATORS.len(), count * size_of::<T>());
    let offset = ALIGNED + number % 2 * size_of::<T>();
    // What a rank gives. The target starts with the numbers of a rank past the last.
    let models = |index: usize, rank: usize| {
        let mut random = world.random([number, index, rank]);
        (0..count).map(move |_| T::draw(&mut random))
    };
    let operators = || T::operators().iter().copied().enumerate();
    let operation =
        |index: usize, initiator| Operation { initiator, target, name: NAMES[index], len };

    for (index, _) in operators() {
        let numbers = |rank| Vec::from_iter(models(index, rank).map(T::of));
        region.write(2 * index * slot, &numbers(rank))?;
        if rank == target {
            region.write((2 * index + 1) * slot + offset, &numbers(world.size))?;
        }
    }
    world.meet()?;

    let outcome = link.attempt(|link| {
        for (index, op) in operators() {
            let (start, id) = (2 * index * slot, index as u64);
            let (from, to) =
                (region.source(start..start + len)?, all[target].at(start + slot + offset));
            link.post(operation(index, rank), |endpoint| {
                endpoint.accumulate_with_completion::<T>(target, from, to, op, Notify::both(id, id))
            })?;
            link.expect(operation(index, rank), Side::Local, id)?;
            data::blank(region, start..start + len)?;
            if rank != target {
                continue;
            }
            let mut due: Vec<_> = models(index, world.size).collect();
            for sender in 0..world.size {
                for (due, given) in due.iter_mut().zip(models(index, sender)) {
                    *due = sample::apply(op, *due, given);
                }
            }
            for sender in 0..world.size {
                link.expect(operation(index, sender), Side::Remote, id)?;
            }
            // Any rank may be the cause of a wrong element, so the next one stands for all.
            let witness = operation(index, (rank + 1) % world.size);
            let due: Vec<_> = due.into_iter().map(T::of).collect();
            Slot::new(region, start + slot).take(witness, offset, bytemuck::cast_slice(&due))?;
        }
        Ok(())
    });
    world.agree(outcome.map_err(|failure| failure.on(T::NAME)))?;
    Ok(world.size * T::operators().len())
}
