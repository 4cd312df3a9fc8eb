//! Atomics on 32-bit words and on floats: every operation alone, and adds from all ranks at once.

use bytemuck::bytes_of;
use photon::{Notify, Reduction, Region, RemoteAddress, RemoteRegion, Update, Word};
use serde_json::json;

use super::data::{self, ALIGNED, Slot};
use super::failure::{Operation, Result};
use super::link::{Link, Side};
use super::report::Findings;
use super::sample::{self, Sample};
use super::world::{Ring, World};

const STEPS: usize = 64;
/// How often each rank adds to the common number. An `f32` holds the largest job's total exactly.
const ADDS: usize = 64;
/// A region has a slot for the previous rank's number, and then one for the common number.
const SLOT: usize = data::slot_size(8);

pub(super) fn run(world: &World) -> Result<Findings> {
    let photon = world.start(1)?;
    let mut link = world.link(&photon, 0)?;
    let types = [one::<u32>, one::<i32>, one::<i64>, one::<f32>, one::<f64>];
    let mut round = 0;
    for region in &data::memories(&photon, 2 * SLOT)? {
        let all = world.exchange(region)?;
        for one in types {
            one(world, &mut link, region, &all, round)?;
            round += 1;
        }
    }
    world.finish(&photon, &mut [link])?;

    let atomics = round * world.size * (STEPS + ADDS);
    Ok(Findings::new(
        format!("{atomics} atomics on u32, i32, i64, f32 and f64, old values and totals exact"),
        json!({ "atomics": atomics }),
    ))
}

/// Each update with its name and the number before it, and then the number that is left.
type Script<T> = (Vec<(Update<T>, &'static str, T)>, T);

fn script<T: Sample>(random: &mut fastrand::Rng) -> Script<T> {
    let mut model = 0;
    let step = |step: usize| {
        let (old, operand, operators) = (model, T::draw(random), T::operators());
        let (new, expected) = (T::of(operand), T::of(old));
        let (update, name, result) = match step % (4 + operators.len()) {
            0 => (Update::Swap(new), "swap", operand),
            1 => (Update::Read, "atomic read", old),
            2 => (Update::CompareSwap { expected, new }, "compare-swap", operand),
            3 => (Update::CompareSwap { expected: T::of(old + 1), new }, "compare-swap", old),
            index => {
                let (update, name) = match operators[index - 4] {
                    Reduction::Sum => (Update::Add(new), "fetch-add"),
                    Reduction::Min => (Update::Min(new), "fetch-min"),
                    Reduction::Max => (Update::Max(new), "fetch-max"),
                    Reduction::And => (Update::And(new), "fetch-and"),
                    Reduction::Or => (Update::Or(new), "fetch-or"),
                    _ => (Update::Xor(new), "fetch-xor"),
                };
                (update, name, sample::apply(operators[index - 4], old, operand))
            }
        };
        model = result;
        (update, name, expected)
    };
    ((0..STEPS).map(step).collect(), T::of(model))
}

fn update<T: Word>(
    link: &mut Link,
    operation: Operation,
    word: RemoteAddress,
    update: Update<T>,
) -> Result<T> {
    link.post(operation, |endpoint| {
        endpoint.update_with_completion(operation.target, word, update, Notify::local(0))
    })?;
    Ok(T::from_value(link.expect(operation, Side::Local, 0)?.value))
}

fn one<T: Sample + Word>(
    world: &World,
    link: &mut Link,
    region: &Region,
    all: &[RemoteRegion],
    round: usize,
) -> Result<()> {
    let (ring, len) = (Ring::new(world, 1), size_of::<T>());
    let script = |rank| script::<T>(&mut world.random([round, rank]));
    // 32-bit numbers lie in both halves of a 64-bit word, whose other half must stay blank.
    let (own, common) = (ALIGNED + len, ALIGNED);
    let target = round % world.size;
    region.store(own, T::of(0))?;
    if world.rank == target {
        region.store(SLOT + common, T::of(0))?;
    }
    world.meet()?;

    let add = |initiator| Operation { initiator, target, name: "fetch-add", len };
    let outcome = link.attempt(|link| {
        for _ in 0..ADDS {
            update(link, add(ring.rank), all[target].at(SLOT + common), Update::Add(T::of(1)))?;
        }
        script(ring.rank).0.into_iter().try_for_each(|(step, name, due)| {
            let operation = ring.operations(name, len).0;
            let old = update(link, operation, all[ring.next].at(own), step)?;
            data::compare(operation, bytes_of(&old), bytes_of(&due))
        })
    });
    world.agree(outcome.map_err(|failure| failure.on(T::NAME)))?;

    let judge = || {
        let last = ring.operations("the last atomic", len).1;
        Slot::new(region, 0).take(last, own, bytes_of(&script(ring.previous).1))?;
        if world.rank != target {
            return Ok(());
        }
        let total = T::of((world.size * ADDS) as i64);
        Slot::new(region, SLOT).take(add(ring.previous), common, bytes_of(&total))
    };
    world.agree(judge().map_err(|failure| failure.on(T::NAME))).map(drop)
}
