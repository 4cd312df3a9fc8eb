//! Transfers in several parts.

use std::ffi::c_int;

use api::internal::c::{self, Shape, check_apart, check_parts};
use api::{Dimension, Part, Result};

use crate::abi::{Array, Cid, Descriptor, rank, required};
use crate::errors::guard;
use crate::ids::Ids;
use crate::library::{Library, library};
use crate::memory::Held;
use crate::transfer::{Direction, Place, Section, refuse, submit};

/// `struct photon_stride_t`.
#[repr(C)]
struct Stride {
    count: usize,
    size: usize,
    local: usize,
    remote: usize,
}

/// `struct photon_stride_nd_t`.
#[repr(C)]
struct Strides {
    size: usize,
    count: u64,
    dimensions: Array<[usize; 3]>,
}

fn way(direction: Direction) -> c::Direction {
    if direction == Direction::Put { c::Direction::Put } else { c::Direction::Get }
}

/// Joins the parts that follow each other in the same two regions.
fn sections(
    library: &Library,
    direction: Direction,
    locals: &[Descriptor],
    remotes: &[Descriptor],
) -> Result<Vec<Section>> {
    let mut pairs = locals.iter().zip(remotes).filter(|(local, _)| local.size > 0).peekable();
    let mut sections = Vec::new();
    while let Some(&(first, remote)) = pairs.peek() {
        let (held, key, mut parts) =
            (Held::new(library, first, first.size)?.region(), remote.key, Vec::new());
        while let Some((local, remote)) = pairs.peek().filter(|(_, remote)| remote.key == key)
            && let Some(offset) = held.offset_of(local.address, local.size)
        {
            parts.push(Part { local: offset, remote: remote.address, len: local.size as usize });
            pairs.next();
        }
        let lowest = parts.iter().map(|part| part.remote).min().unwrap_or(0);
        parts.iter_mut().for_each(|part| part.remote -= lowest);
        let place = Descriptor { address: lowest, size: 0, key }.place();
        sections.push((held, place, Some(Shape::listed(parts, way(direction))?)));
    }
    if sections.len() > 1 {
        let written = if direction == Direction::Put { remotes } else { locals };
        let len = |at: usize| (locals[at].size as usize).min(usize::MAX - written[at].address);
        check_apart(locals.len(), |at| (written[at].address, len(at)))?;
    }
    Ok(sections)
}

fn post(direction: Direction, call: (c_int, c_int), sections: &[Section], ids: Ids) -> Result<()> {
    submit(call, ids, |endpoint, notify| {
        c::exclusively(endpoint, |inside| {
            direction.post_parts(inside, rank(call.1), sections, notify)
        })
    })
}

fn vectored(
    direction: Direction,
    call: (c_int, c_int),
    count: u64,
    (locals, remotes): (Array<Descriptor>, Array<Descriptor>),
    ids: Ids,
) -> Result<()> {
    let library = library()?;
    check_parts(count as usize)?;
    match sections(library, direction, locals.get(count, "lbufs")?, remotes.get(count, "rbufs")?) {
        Ok(sections) => post(direction, call, &sections, ids),
        Err(error) => refuse(error, call, ids),
    }
}

fn strided(
    direction: Direction,
    call: (c_int, c_int),
    stride: Option<&Stride>,
    sides: (Place<'_>, Place<'_>),
    ids: Ids,
) -> Result<()> {
    library()?;
    let &Stride { count, size, local, remote } = required(stride, "stride")?;
    along(direction, call, (size, &[Dimension { count, local, remote }]), sides, ids)
}

fn strided_nd(
    direction: Direction,
    call: (c_int, c_int),
    strides: Option<&Strides>,
    sides: (Place<'_>, Place<'_>),
    ids: Ids,
) -> Result<()> {
    library()?;
    let strides = required(strides, "stride")?;
    // One more than there may be is enough to be refused.
    let all = strides.dimensions.get(strides.count.min(17), "dimensions")?.iter();
    let dimensions: Vec<_> =
        all.map(|&[count, local, remote]| Dimension { count, local, remote }).collect();
    along(direction, call, (strides.size, &dimensions), sides, ids)
}

fn along(
    direction: Direction,
    call: (c_int, c_int),
    (size, dimensions): (usize, &[Dimension]),
    (local, remote): (Place<'_>, Place<'_>),
    ids: Ids,
) -> Result<()> {
    let (local, place) = (required(local, "lbuf")?, required(remote, "rbuf")?.place());
    let shape = Shape::strided(size, dimensions, way(direction))?;
    if shape.is_empty() {
        return post(direction, call, &[], ids);
    }
    let (held, peer) = (Held::new(library()?, local, shape.local_extent() as u64)?, rank(call.1));
    submit(call, ids, |endpoint, notify| {
        c::parts(endpoint, (peer, way(direction)), (held.local().1, place), shape, notify)
    })
}

/// Defines a put and a get that differ from the plain ones in how they name their parts.
macro_rules! in_parts {
    ($post:ident($shape:ty, $side:ty): $($direction:ident $name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            endpoint: c_int,
            proc: c_int,
            shape: $shape,
            here: $side,
            there: $side,
            local: Cid,
            remote: Cid,
            flags: c_int,
        ) -> c_int {
            let ids = Ids { local, remote, flags };
            guard(|| $post(Direction::$direction, (endpoint, proc), shape, (here, there), ids))
        }
    )*};
}

in_parts!(vectored(u64, Array<Descriptor>): Put photon_put_vectored, Get photon_get_vectored);
in_parts!(strided(Option<&Stride>, Place<'_>): Put photon_put_strided, Get photon_get_strided);
in_parts!(strided_nd(Option<&Strides>, Place<'_>): Put photon_put_strided_nd, Get photon_get_strided_nd);
