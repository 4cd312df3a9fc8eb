//! Symmetric memory: which addresses are, and where each is on another PE.
//!
//! It is a few *segments*: the heap, then the executable's variables, then its constants. An address has the
//! same offset in the same segment on every PE.

mod exchange;
mod image;
pub mod statics;

use std::ops::Range;

use photon::{MappedRegion, Region, RemoteAddress};

use crate::routine::Routine;

/// The heap and the first range of variables have a short way.
const HOT: usize = 2;

pub struct Symmetric {
    me: usize,
    /// The start and the length of those two.
    hot: [(usize, usize); HOT],
    /// By PE, where they are in this process, or 0 if an atomic there has to go through the endpoint.
    bases: Box<[[usize; HOT]]>,
    segments: Vec<Segment>,
    /// What every PE's heap is aligned to.
    pub heap_alignment: usize,
    _mappings: (Vec<MappedRegion>, Vec<statics::Mapping>),
}

struct Segment {
    range: Range<usize>,
    kind: Kind,
    /// The region through which peers reach it, and its offset there.
    region: Option<(Region, usize)>,
    /// By PE.
    places: Vec<Option<Place>>,
    /// Whether every PE of the job has it mapped of all its neighbours.
    is_mapped_by_all: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Heap,
    Variables,
    /// Constants that differ between PEs. Peers read a copy.
    Relocated,
    /// Those that do not. Each PE reads its own.
    Constants,
}

/// Where some bytes of a PE are.
#[derive(Clone, Copy)]
pub enum Place {
    Mapped(*mut u8),
    Remote(RemoteAddress),
}

impl Place {
    fn offset(self, bytes: usize) -> Self {
        match self {
            Self::Mapped(start) => Self::Mapped(start.wrapping_add(bytes)),
            Self::Remote(start) => Self::Remote(start.offset(bytes)),
        }
    }
}

/// An address as all PEs name it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    pub segment: usize,
    pub offset: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
    /// A device's atomics may not exclude a CPU's, so without shared memory even the owner's go through Photon.
    Atomic,
}

impl Symmetric {
    /// Where `len` bytes at `address` are on `pe`, if that is quickly told and any access may go there.
    #[inline(always)]
    pub fn nearby(&self, address: usize, len: usize, pe: usize) -> Option<*mut u8> {
        let bases = self.bases.get(pe)?;
        for (&(start, size), &base) in self.hot.iter().zip(bases) {
            let offset = address.wrapping_sub(start);
            if offset < size {
                return (base != 0 && len <= size - offset).then_some((base + offset) as *mut u8);
            }
        }
        None
    }

    #[inline]
    pub fn locate(&self, address: usize, len: usize) -> Option<Location> {
        let segment = self.segments.iter().position(|segment| segment.range.contains(&address))?;
        let range = &self.segments[segment].range;
        (len <= range.end - address).then_some(Location { segment, offset: address - range.start })
    }

    /// As [`locate`](Self::locate), for bytes that have to be symmetric.
    #[inline]
    pub fn require(
        &self,
        routine: Routine,
        address: usize,
        len: usize,
        access: Access,
    ) -> Location {
        let allows =
            |at: &Location| access == Access::Read || self.segments[at.segment].is_writable();
        self.locate(address, len)
            .filter(allows)
            .unwrap_or_else(|| self.refuse(routine, address, len))
    }

    #[cold]
    fn refuse(&self, routine: Routine, address: usize, len: usize) -> ! {
        let Some(segment) = self.segments.iter().find(|segment| segment.range.contains(&address))
        else {
            routine.fail(format_args!(
                "the address {address:#x} is not symmetric: it is neither in the symmetric heap nor a global or \
                 static variable of the executable"
            ))
        };
        if len <= segment.range.end - address {
            routine.fail(format_args!(
                "the address {address:#x} is that of a constant, which is not symmetric for writing"
            ));
        }
        let name = if segment.kind == Kind::Heap { "heap" } else { "static data" };
        routine.fail(format_args!(
            "{len} bytes at {address:#x} are not symmetric: they go past the end of the {name}"
        ))
    }

    /// Where `len` bytes at `address` are on `pe`.
    pub fn place(
        &self,
        routine: Routine,
        address: usize,
        len: usize,
        pe: usize,
        access: Access,
    ) -> Place {
        let Location { segment, offset } = self.require(routine, address, len, access);
        if pe == self.me && access != Access::Atomic {
            return Place::Mapped(address as *mut u8);
        }
        let start = self.segments[segment].places[pe].unwrap_or_else(|| {
            routine.fail(format_args!(
                "the address {address:#x} is not symmetric: PE {pe} runs another executable"
            ))
        });
        start.offset(offset)
    }

    /// Where a location of `pe` is in this process, if anywhere.
    #[inline]
    pub fn mapped(&self, Location { segment, offset }: Location, pe: usize) -> Option<*mut u8> {
        match self.segments[segment].places[pe] {
            _ if pe == self.me => Some((self.segments[segment].range.start + offset) as *mut u8),
            Some(Place::Mapped(start)) => Some(start.wrapping_add(offset)),
            _ => None,
        }
    }

    /// The location of some bytes, if all PEs know that neighbours have them mapped.
    #[inline]
    pub fn mapped_by_all(&self, address: usize, len: usize) -> Option<Location> {
        self.locate(address, len).filter(|at| self.segments[at.segment].is_mapped_by_all)
    }

    pub fn reaches(&self, address: usize, pe: usize) -> bool {
        self.locate(address, 0).is_some_and(|at| self.segments[at.segment].places[pe].is_some())
    }

    /// The region that holds some bytes of this PE, and their range in it.
    pub fn registered(&self, address: usize, len: usize) -> Option<(&Region, Range<usize>)> {
        let at = self.locate(address, len).filter(|at| self.segments[at.segment].is_writable())?;
        let (region, start) = self.segments[at.segment].region.as_ref()?;
        Some((region, start + at.offset..start + at.offset + len))
    }

    pub fn heap(&self) -> Range<usize> {
        self.segments[0].range.clone()
    }

    /// Whether no PE needs this one's endpoint to reach it.
    pub fn is_all_mapped(&self) -> bool {
        self.bases.iter().all(|bases| bases[0] != 0)
            && self.segments.iter().all(|segment| segment.is_mapped_by_all)
    }

    /// Of how many other PEs the heap is mapped, and of how many the variables are.
    pub fn count_mapped(&self) -> [usize; HOT] {
        let others = || self.bases.iter().enumerate().filter(|&(pe, _)| pe != self.me);
        [0, 1].map(|segment| others().filter(|(_, bases)| bases[segment] != 0).count())
    }
}

impl Segment {
    fn is_writable(&self) -> bool {
        matches!(self.kind, Kind::Heap | Kind::Variables)
    }
}
