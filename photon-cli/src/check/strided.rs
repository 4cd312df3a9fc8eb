//! Writes and reads of many parts: evenly spaced, along three dimensions, and from a list.

use photon::{Dimension, Notify, Part, Region, RemoteRegion, Stride};
use serde_json::json;

use super::data::{self, ALIGNED, BLANK, Pattern, Slot};
use super::failure::Result;
use super::link::{Link, Side};
use super::report::Findings;
use super::world::{Ring, World};

/// Short parts are packed, and long ones travel one by one.
const PART_SIZES: [usize; 6] = [1, 8, 27, 1000, 8 << 10, (64 << 10) + 5];
const MOST_PARTS: usize = 20_000;

enum Form {
    Line(Stride),
    Block(usize, [Dimension; 3]),
    List,
}

struct Shape {
    form: Form,
    /// What the form comes to.
    parts: Vec<Part>,
}

impl Shape {
    /// The three forms, each of at most `most` parts of `len` bytes.
    fn all(len: usize, most: usize, random: &mut fastrand::Rng) -> [Self; 3] {
        let mut gap = || random.usize(..=len.min(16));
        let line = Dimension { count: most, local: len + gap(), remote: len + gap() };
        let side = (most as f64).cbrt() as usize;
        let (mut local, mut remote) = (len, len);
        let block = [most / (side * side), side, side].map(|count| {
            let dimension = Dimension { count, local: local + gap(), remote: remote + gap() };
            (local, remote) = (count * dimension.local, count * dimension.remote);
            dimension
        });

        // The parts of a list differ in length, and are in no order on either side.
        let mut list = expand(len, &[line]);
        let mut places: Vec<_> = list.iter().map(|part| part.remote).collect();
        random.shuffle(&mut places);
        for (part, remote) in list.iter_mut().zip(places) {
            *part = Part { remote, len: random.usize(len.div_ceil(2)..=len), ..*part };
        }
        random.shuffle(&mut list);

        let stride = Stride { count: most, len, local: line.local, remote: line.remote };
        [
            Self { form: Form::Line(stride), parts: expand(len, &[line]) },
            Self { form: Form::Block(len, block), parts: expand(len, &block) },
            Self { form: Form::List, parts: list },
        ]
    }

    /// The bytes from the start of its first part to the end of its last, on the wider side.
    fn extent(&self) -> usize {
        self.parts.iter().map(|part| part.local.max(part.remote) + part.len).max().unwrap_or(0)
    }

    fn name(&self, reads: bool) -> &'static str {
        let names = match self.form {
            Form::Line(_) => ["strided write", "strided read"],
            Form::Block(..) => ["3D strided write", "3D strided read"],
            Form::List => ["vectored write", "vectored read"],
        };
        names[usize::from(reads)]
    }

    /// What blank memory holds once the parts of `source` have arrived.
    fn image(&self, source: &[u8], reads: bool) -> Vec<u8> {
        let mut image = vec![BLANK; source.len()];
        for &Part { local, remote, len } in &self.parts {
            let (from, to) = if reads { (remote, local) } else { (local, remote) };
            image[to..to + len].copy_from_slice(&source[from..from + len]);
        }
        image
    }
}

fn expand(len: usize, dimensions: &[Dimension]) -> Vec<Part> {
    dimensions.iter().fold(vec![Part { local: 0, remote: 0, len }], |inner, dimension| {
        let moved = |step: usize| {
            let (local, remote) = (step * dimension.local, step * dimension.remote);
            inner.iter().map(move |p| Part {
                local: p.local + local,
                remote: p.remote + remote,
                len,
            })
        };
        (0..dimension.count).flat_map(moved).collect()
    })
}

pub(super) fn run(world: &World) -> Result<Findings> {
    let photon = world.start(1)?;
    let mut link = world.link(&photon, 0)?;
    // With its gaps, a transfer is then about as wide as the largest one.
    let most = |len: usize| (world.plan.modest_size() / 2 / len).min(MOST_PARTS);
    let lens = PART_SIZES.into_iter().filter(|&len| most(len) > 0);
    let shapes: Vec<_> =
        lens.flat_map(|len| Shape::all(len, most(len), &mut world.random([len]))).collect();
    let slot = data::slot_size(shapes.iter().map(Shape::extent).max().unwrap_or(0));

    let (mut id, mut parts) = (0, 0);
    for region in &data::memories(&photon, 2 * slot)? {
        let all = world.exchange(region)?;
        for ring in world.rings() {
            world.agree(link.attempt(|link| {
                for shape in &shapes {
                    for reads in [false, true] {
                        let next = all[ring.next];
                        Round { world, ring, region, next, shape, reads, id }.play(link)?;
                        (id, parts) = (id + 1, parts + world.size * shape.parts.len());
                    }
                }
                Ok(())
            }))?;
        }
    }
    world.finish(&photon, &mut [link])?;

    let transfers = id * world.size as u64;
    Ok(Findings::new(
        format!("{transfers} writes and reads of {parts} parts, in 1 and 3 dimensions and listed"),
        json!({ "transfers": transfers, "parts": parts }),
    ))
}

/// Each rank writes to the next one, or reads from it.
struct Round<'a> {
    world: &'a World,
    ring: Ring,
    /// A slot to send from, and then one to receive in.
    region: &'a Region,
    next: RemoteRegion,
    shape: &'a Shape,
    reads: bool,
    id: u64,
}

impl Round<'_> {
    fn play(&self, link: &mut Link) -> Result<()> {
        let Self { world, ring, region, shape, reads, id, .. } = *self;
        let len = shape.parts.iter().map(|part| part.len).sum();
        let (out, back) = ring.operations(shape.name(reads), len);
        let (inbox, extent, mut bytes) = (region.len() / 2, shape.extent(), Vec::new());
        let offset = data::random_offset(&mut world.random([id as usize, 0, 0]));
        Pattern::Random.fill(&mut bytes, extent, &mut world.random([id as usize, ring.rank]));
        region.write(ALIGNED, &bytes)?;

        link.tell(back.answer(), id)?;
        link.expect(out.answer(), Side::Remote, id)?;
        link.post(out, |endpoint| self.post(endpoint, inbox + offset, extent))?;
        link.expect(out, Side::Local, id)?;
        link.expect(back, Side::Remote, id)?;

        let (arrived, sender) = if reads { (out, ring.next) } else { (back, ring.previous) };
        Pattern::Random.fill(&mut bytes, extent, &mut world.random([id as usize, sender]));
        Slot::new(region, inbox).take(arrived, offset, &shape.image(&bytes, reads))
    }

    fn post(
        &self,
        endpoint: &mut photon::Endpoint,
        at: usize,
        extent: usize,
    ) -> photon::Result<()> {
        let Self { region, next, shape, id, .. } = *self;
        let (peer, ids) = (self.ring.next, Notify::both(id, id));
        if self.reads {
            let (to, from) = (region.destination(at..at + extent)?, next.at(ALIGNED));
            return match &shape.form {
                Form::Line(stride) => endpoint.get_strided(peer, to, from, *stride, ids),
                Form::Block(len, block) => {
                    endpoint.get_strided_nd(peer, to, from, *len, block, ids)
                }
                Form::List => endpoint.get_vectored(peer, to, from, &shape.parts, ids),
            };
        }
        let (from, to) = (region.source(ALIGNED..ALIGNED + extent)?, next.at(at));
        match &shape.form {
            Form::Line(stride) => endpoint.put_strided(peer, from, to, *stride, ids),
            Form::Block(len, block) => endpoint.put_strided_nd(peer, from, to, *len, block, ids),
            Form::List => endpoint.put_vectored(peer, from, to, &shape.parts, ids),
        }
    }
}
