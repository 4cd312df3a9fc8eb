//! Tagged messages of all sizes, from every kind of source, as events and into posted receives.

use photon::{Region, Source};
use serde_json::json;

use super::data::{self, Pattern, Slot};
use super::failure::{Cause, Operation, Result};
use super::link::{Link, Side};
use super::report::Findings;
use super::world::{Ring, World};
use crate::units::size_label;

const SIZES: [usize; 8] = [0, 1, 100, 4095, 8 << 10, 20_001, (64 << 10) + 1, (1 << 20) - 3];
/// The id of a receive that no message fits.
const DECOY: u64 = 1 << 62;

#[derive(Clone, Copy)]
struct Kind {
    name: &'static str,
    from_region: bool,
    posted: bool,
}

const KINDS: [Kind; 4] = [
    Kind { name: "message from a slice", from_region: false, posted: false },
    Kind { name: "message from a region", from_region: true, posted: false },
    Kind { name: "message from a slice to a receive", from_region: false, posted: true },
    Kind { name: "message from a region to a receive", from_region: true, posted: true },
];

/// One message to the next rank, and one from the previous one.
struct Round<'a> {
    world: &'a World,
    ring: Ring,
    /// A slot to send from, and then one to receive in.
    region: &'a Region,
    kind: Kind,
    len: usize,
    id: u64,
}

pub(super) fn run(world: &World) -> Result<Findings> {
    let photon = world.start(1)?;
    let mut link = world.link(&photon, 0)?;
    let largest = world.plan.modest_size().min(super::max_message(&photon));
    let sizes = || SIZES.into_iter().filter(|&len| len < largest).chain([largest]);

    let mut id = 0;
    for region in &data::memories(&photon, 2 * data::slot_size(largest))? {
        for ring in world.rings() {
            world.agree(link.attempt(|link| {
                for (len, kind) in sizes().flat_map(|len| KINDS.map(|kind| (len, kind))) {
                    Round { world, ring, region, kind, len, id }.play(link)?;
                    id += 1;
                }
                Ok(())
            }))?;
        }
    }
    world.finish(&photon, &mut [link])?;

    let (messages, label) = (id * world.size as u64, size_label(largest));
    Ok(Findings::new(
        format!("{messages} tagged messages, 0 B to {label}, half of them into posted receives"),
        json!({ "messages": messages, "max_size": largest }),
    ))
}

impl Round<'_> {
    /// The tag and the bytes of `sender`'s message.
    fn message(&self, sender: usize) -> (u64, Vec<u8>) {
        let (random, mut bytes) = (&mut self.world.random([self.id as usize, sender]), Vec::new());
        Pattern::Random.fill(&mut bytes, self.len, random);
        (random.u64(..), bytes)
    }

    fn play(&self, link: &mut Link) -> Result<()> {
        let Self { ring, region, kind, len, id, .. } = *self;
        let (out, back) = ring.operations(kind.name, len);
        let (tag, expected) = self.message(ring.previous);
        let (inbox, offset) =
            (region.len() / 2, data::random_offset(&mut self.world.random([id as usize])));

        if kind.posted {
            let (pattern, start) = (photon::Pattern::ANY.peer(ring.previous), inbox + offset);
            let mut receive = |tag, id| {
                let to = region.destination(start..start + len)?;
                link.endpoint.receive_with_completion(pattern.tag(tag), to, id)
            };
            // The older receive has another tag. A queue of depth 1 has no room for both.
            let decoyed = receive(!tag, DECOY).and_then(|()| receive(tag, !id));
            if decoyed.as_ref().is_err_and(photon::Error::is_busy) {
                link.endpoint.cancel_receive(DECOY);
                link.post(back, |endpoint| {
                    let to = region.destination(start..start + len)?;
                    endpoint.receive_with_completion(pattern.tag(tag), to, !id)
                })?;
            } else {
                decoyed?;
            }
        }
        link.tell(back.answer(), id)?;
        link.expect(out.answer(), Side::Remote, id)?;
        self.send(link, out)?;

        let side = if kind.posted { Side::Received } else { Side::Message };
        let arrival = link.expect(back, side, id)?;
        back.compare_word("the tag", arrival.tag, tag)?;
        if !kind.posted {
            return data::compare(back, &arrival.data, &expected);
        }
        if arrival.value != !id {
            return Err(back.failure(Cause::WrongEvent, "it took a receive with another tag"));
        }
        link.endpoint.cancel_receive(DECOY);
        Slot::new(region, inbox).take(back, offset, &expected)
    }

    /// Blanks the source as soon as that is allowed, which shows a message that is read too late.
    fn send(&self, link: &mut Link, out: Operation) -> Result<()> {
        let Self { ring, region, kind, len, id, .. } = *self;
        let (tag, mut bytes) = self.message(ring.rank);
        let start = data::random_offset(&mut self.world.random([id as usize, len, 0]));
        let from = if kind.from_region {
            region.write(start, &bytes)?;
            region.source(start..start + len)?
        } else {
            Source::from(&bytes)
        };
        let local_id = kind.from_region.then_some(id);
        link.post(out, |endpoint| endpoint.send_tagged(ring.next, from, id, tag, local_id))?;
        if kind.from_region {
            link.expect(out, Side::Local, id)?;
            return data::blank(region, start..start + len);
        }
        std::hint::black_box(&mut bytes).fill(data::BLANK);
        Ok(())
    }
}
