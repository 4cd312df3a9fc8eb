//! How the PEs expose their symmetric memory to each other, at init.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use photon::{Group, Photon, Reduction, Region, RemoteRegion, Route, SharedEndpoint};

use super::image::Image;
use super::{HOT, Kind, Place, Segment, Symmetric, statics};
use crate::routine::Routine;
use crate::settings;

/// Linkers make at most six.
const MAX_SEGMENTS: usize = 10;
/// The greatest alignment that the heap offers. It costs as much address space, or where pinned, memory.
const ALIGNMENT: usize = 64 << 20;
const PINNED_ALIGNMENT: usize = 2 << 20;

/// What a PE tells the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    file: statics::Address,
    offers: [Offer; MAX_SEGMENTS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    len: usize,
    region: RemoteRegion,
    /// The segment's offsets in its region, and in the file. The latter is `usize::MAX` if it is not there.
    in_region: usize,
    in_file: usize,
}

impl Segment {
    fn new(kind: Kind, range: Range<usize>, region: Option<(Region, usize)>) -> Self {
        Self { range, kind, region, places: Vec::new(), is_mapped_by_all: false }
    }

    fn offer(&self) -> Offer {
        let (region, in_region) =
            self.region.as_ref().map(|(region, at)| (region.remote(), *at)).unwrap_or_default();
        let in_file = statics::shared().and_then(|shared| shared.offset_of(self.range.start));
        Offer { len: self.range.len(), region, in_region, in_file: in_file.unwrap_or(usize::MAX) }
    }
}

/// The heap, with `prefix` bytes in front of it in the same region.
fn heap(routine: Routine, photon: &Photon, prefix: usize, alignment: usize) -> Segment {
    let len = settings::heap_size(alignment == PINNED_ALIGNMENT)
        .unwrap_or_else(|cause| routine.fail(cause));
    let len = len.max(1).next_multiple_of(4096);
    let region = photon.alloc(prefix + alignment + len).unwrap_or_else(|error| {
        routine.fail(format_args!(
            "no symmetric heap of {len} bytes, which SHMEM_SYMMETRIC_SIZE sets: {error}"
        ))
    });
    let start = (region.as_ptr().addr() + prefix).next_multiple_of(alignment);
    let offset = start - region.as_ptr().addr();
    Segment::new(Kind::Heap, start..start + len, Some((region, offset)))
}

fn executable(routine: Routine, photon: &Photon) -> Vec<Segment> {
    let Image { variables, relocated, constants, .. } = Image::find();
    let variables = variables.into_iter().map(|range| {
        // SAFETY: they last as long as the process, and the program expects peers to write them.
        let region = unsafe { photon.register(range.start as *mut u8, range.len()) };
        let region = region.unwrap_or_else(|error| {
            routine.fail(format_args!("cannot expose the static variables: {error}"))
        });
        Segment::new(Kind::Variables, range, Some((region, 0)))
    });
    let (lead, words) = (relocated.start % 8, (relocated.start % 8 + relocated.len()).div_ceil(8));
    let copy = routine.expect(photon.alloc(8 * words.max(1)));
    // SAFETY: the words are in the pages of those constants, and the region is new and as long.
    unsafe {
        statics::copy_words((relocated.start - lead) as *const u64, copy.as_ptr().cast(), words)
    };
    let relocated = Segment::new(Kind::Relocated, relocated, Some((copy, lead)));
    variables
        .chain([relocated])
        .chain(constants.into_iter().map(|range| Segment::new(Kind::Constants, range, None)))
        .collect()
}

impl Symmetric {
    /// Every PE calls it. Each heap has `prefix` bytes in front of it, which neighbours map with it.
    pub fn new(
        routine: Routine,
        photon: &Photon,
        endpoint: &SharedEndpoint,
        prefix: usize,
    ) -> Self {
        let me = photon.rank();
        let heap_alignment =
            if settings::pins_memory(photon) { PINNED_ALIGNMENT } else { ALIGNMENT };
        let mut segments = vec![heap(routine, photon, prefix, heap_alignment)];
        segments.extend(executable(routine, photon).into_iter().take(MAX_SEGMENTS - 1));

        let mut own = Card::zeroed();
        own.file = statics::shared().map_or(own.file, |shared| shared.address);
        own.offers.iter_mut().zip(&segments).for_each(|(offer, segment)| *offer = segment.offer());
        let cards = routine.expect(endpoint.allgather(&Group::ALL, &[own]));
        let shortest = cards.iter().map(|card| card.offers[0].len).min().unwrap_or_default();
        segments[0].range.end = segments[0].range.start + shortest;

        let (mut regions, mut files, mut all_mapped) =
            (Vec::new(), Vec::new(), [1u8; MAX_SEGMENTS]);
        for (pe, card) in cards.iter().enumerate() {
            let is_near = routine.expect(endpoint.route(pe)) == Route::SharedMemory;
            let is_alike = card
                .offers
                .iter()
                .zip(&own.offers)
                .skip(1)
                .all(|(theirs, ours)| theirs.len == ours.len);
            let file = (is_near && is_alike && pe != me)
                .then(|| statics::Mapping::open(&card.file))
                .flatten();
            for ((segment, offer), all_mapped) in
                segments.iter_mut().zip(&card.offers).zip(&mut all_mapped)
            {
                let is_shared = is_alike || segment.kind == Kind::Heap;
                let mapped = match segment.kind {
                    _ if !is_shared => None,
                    Kind::Constants => Some(segment.range.start as *mut u8),
                    _ if !is_near => None,
                    _ if pe == me => Some(segment.range.start as *mut u8),
                    Kind::Variables => file
                        .as_ref()
                        .filter(|_| offer.in_file != usize::MAX)
                        .map(|file| file.start.wrapping_add(offer.in_file)),
                    Kind::Heap | Kind::Relocated => {
                        let region = routine.expect(endpoint.map(pe, offer.region));
                        let region = region.unwrap_or_else(|| {
                            routine.fail(format_args!("cannot map the memory of PE {pe}"))
                        });
                        let start = region.as_ptr().wrapping_add(offer.in_region);
                        regions.push(region);
                        Some(start)
                    }
                };
                *all_mapped &= u8::from(mapped.is_some() || !is_near);
                let remote = is_shared.then(|| Place::Remote(offer.region.at(offer.in_region)));
                segment.places.push(mapped.map(Place::Mapped).or(remote));
            }
            files.extend(file);
        }
        routine.expect(endpoint.allreduce(&Group::ALL, &mut all_mapped, Reduction::And));
        segments
            .iter_mut()
            .zip(all_mapped)
            .for_each(|(segment, flag)| segment.is_mapped_by_all = flag != 0);

        let hot: [_; HOT] = std::array::from_fn(|index| &segments[index]);
        let base = |segment: &Segment, pe: usize| match segment.places[pe] {
            Some(Place::Mapped(start)) if segment.is_writable() => start as usize,
            _ => 0,
        };
        Self {
            me,
            hot: hot.map(|segment| (segment.range.start, segment.range.len())),
            bases: (0..cards.len()).map(|pe| hot.map(|segment| base(segment, pe))).collect(),
            segments,
            heap_alignment,
            _mappings: (regions, files),
        }
    }
}
