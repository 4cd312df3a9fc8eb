//! Plain loads and stores in a neighbour's memory.

use photon::{MappedRegion, RemoteRegion, Route};
use serde_json::json;

use super::data::{self, ALIGNED, Pattern, Slot};
use super::failure::{Cause, Operation, Result};
use super::link::{Link, Side};
use super::report::{Findings, count};
use super::world::World;
use crate::units::size_label;

pub(super) fn run(world: &World) -> Result<Findings> {
    let photon = world.start(1)?;
    let mut link = world.link(&photon, 0)?;
    let (len, slot) = (world.plan.modest_size(), data::slot_size(world.plan.modest_size()));
    let bytes_of = |rank| {
        let mut bytes = Vec::new();
        Pattern::Random.fill(&mut bytes, len, &mut world.random([rank]));
        bytes
    };
    // A slot that neighbours load from, and then one that they store in.
    let (region, own) = (photon.alloc(2 * slot)?, bytes_of(world.rank));
    data::blank(&region, slot..2 * slot)?;
    region.write(0, &own)?;
    let all = world.exchange(&region)?;

    let mut mappings = 0;
    for ring in world.rings() {
        let mapped = map(&mut link, ring.operations("map", 0).0, all[ring.next]);
        let has_mapped = world.agree(mapped.as_ref().map(Option::is_some).map_err(Clone::clone))?;
        mappings += has_mapped.iter().filter(|&&has| has).count();
        let (out, back) = ring.operations("store", len);
        world.agree(link.attempt(|link| {
            if let Some(mapped) = mapped? {
                // SAFETY: the mapping has both slots. Nobody writes the first one any more, and its
                // owner leaves the second one alone until it has the id.
                let loaded = unsafe {
                    mapped.as_ptr().add(slot + ALIGNED).copy_from(own.as_ptr(), len);
                    std::slice::from_raw_parts(mapped.as_ptr(), len)
                };
                data::compare(Operation { name: "load", ..out }, loaded, &bytes_of(ring.next))?;
                link.tell(out, 0)?;
            }
            if has_mapped[ring.previous] {
                link.expect(Operation { len: 0, ..back }, Side::Remote, 0)?;
                Slot::new(&region, slot).take(back, ALIGNED, &bytes_of(ring.previous))?;
            }
            Ok(())
        }))?;
    }
    world.finish(&photon, &mut [link])?;

    let summary = match mappings {
        0 => "does not apply over a network".to_owned(),
        _ => format!("loads and stores of {} in {}", size_label(len), count(mappings, "mapping")),
    };
    Ok(Findings::new(summary, json!({ "mappings": mappings })))
}

/// The target's region, which has to be there over shared memory and only there.
fn map(
    link: &mut Link,
    operation: Operation,
    region: RemoteRegion,
) -> Result<Option<MappedRegion>> {
    let failed = |error| operation.failure(Cause::Error, error);
    let near = link.endpoint.route(operation.target).map_err(failed)? == Route::SharedMemory;
    let mapped = link.endpoint.map(operation.target, region).map_err(failed)?;
    let (found, due) = (mapped.as_ref().map(MappedRegion::len), near.then_some(region.len()));
    if found != due {
        let [found, due] = [found, due].map(|len| len.map_or("nothing".into(), size_label));
        return Err(operation.failure(Cause::Error, format!("it mapped {found}, not {due}")));
    }
    Ok(mapped)
}
