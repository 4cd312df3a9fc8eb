//! The structs that describe a collective, and what the Rust API makes of them.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;

use api::internal::c::{
    self, Collective, Custom, Element, Kind, MAX_ELEMENT, Operands, Operator, Plan, error,
};
use api::{Group, Reduction, Result};

use crate::abi::{Array, Out, number_type, rank, reduction};
use crate::groups::Handle;
use crate::library::library;
use crate::memory::is_mapped;

/// The values of `photon_coll_op` that plain numbers lack.
const MINLOC: c_int = 8;
const MAXLOC: c_int = 9;

/// From this length on, a wrong count is likelier than the array, and a look costs next to nothing.
const SUSPECT: usize = 256 << 20;

/// `struct photon_collective_t`.
#[repr(C)]
pub struct Call {
    /// One more than the number of its [`Kind`].
    pub kind: c_int,
    pub group: Handle,
    pub root: c_int,
    pub input: Array<u8>,
    pub output: Out<u8>,
    pub count: u64,
    pub datatype: c_int,
    pub op: c_int,
}

type Combine = unsafe extern "C" fn(*const c_void, *mut c_void, u64, *mut c_void);

/// `struct photon_reduction_t`.
#[repr(C)]
struct OwnReduction {
    combine: Option<Combine>,
    context: *mut c_void,
    size: u64,
    commutes: c_int,
}

/// `struct photon_collective_extras_t`.
#[repr(C)]
pub struct Extras<'a> {
    /// The counts and the offsets, of the input and then of the output.
    blocks: [[Array<u64>; 2]; 2],
    reduction: Option<&'a OwnReduction>,
}

impl Extras<'_> {
    pub const NONE: Self = Self { blocks: [[Array::NULL; 2]; 2], reduction: None };

    /// The blocks of one side, whose elements have `size` bytes.
    fn blocks(&self, side: usize, members: usize, size: usize) -> Result<Vec<Range<usize>>> {
        let ([counts, offsets], names) = (
            &self.blocks[side],
            [["in_counts", "in_offsets"], ["out_counts", "out_offsets"]][side],
        );
        let offsets = offsets.get(if offsets.is_given() { members as u64 } else { 0 }, names[1])?;
        let (bytes, mut end) = (|count: u64| (count as usize).saturating_mul(size), 0usize);
        let block = |(member, &count): (usize, &u64)| {
            let start = offsets.get(member).map_or(end, |&offset| bytes(offset));
            end = start.saturating_add(bytes(count));
            start..end
        };
        Ok(counts.get(members as u64, names[0])?.iter().enumerate().map(block).collect())
    }
}

/// Runs C's function on aligned copies of the operands.
///
/// # Safety
/// As [`Custom::combine`] asks, and the context is a [`Combine`] and its own.
unsafe fn combine(custom: &Custom, all: Operands) -> bool {
    #[repr(align(64))]
    struct Room(MaybeUninit<[u8; MAX_ELEMENT]>);
    let (mut rooms, most) =
        ([const { Room(MaybeUninit::uninit()) }; 2], MAX_ELEMENT / custom.size * custom.size);
    let [lower, higher] = rooms.each_mut().map(|room| room.0.as_mut_ptr().cast::<u8>());
    for at in (0..all.len).step_by(most) {
        let len = most.min(all.len - at);
        // SAFETY: the caller's, and the rooms have that length.
        unsafe {
            lower.copy_from(all.lower.add(at), len);
            higher.copy_from(all.higher.add(at), len);
            let function = std::mem::transmute::<usize, Combine>(custom.context[0]);
            function(
                lower.cast(),
                higher.cast(),
                (len / custom.size) as u64,
                custom.context[1] as _,
            );
            all.result.add(at).copy_from(higher, len);
        }
    }
    true
}

/// Refuses counts that reach beyond the memory of the process.
#[cold]
fn check_arrays(call: &Collective<'_>, group: &Group) -> Result<()> {
    let photon = &library()?.photon;
    let extents = Plan::new(call, group, photon.rank(), photon.size())?.extents;
    for (side, name) in ["in", "out"].into_iter().enumerate() {
        let (start, whole) = (call.arrays[side].start.addr(), 0..extents[side]);
        let blocks = Some(call.blocks[side]).filter(|blocks| !blocks.is_empty());
        let mut blocks = blocks.unwrap_or(std::slice::from_ref(&whole)).iter();
        let is_absent = |block: &&Range<usize>| {
            !block.is_empty() && !is_mapped((start.wrapping_add(block.start), block.len() as u64))
        };
        if let Some(block) = blocks.find(is_absent).filter(|_| start != 0) {
            return Err(error!(
                InvalidArgument,
                "the counts ask for {} bytes at offset {} of `{name}`, and no memory is that long there",
                block.len(),
                block.start
            ));
        }
    }
    Ok(())
}

impl Call {
    #[inline(always)]
    fn operator(&self, extras: &Extras<'_>) -> Result<Operator> {
        let (element, reduction) = match (extras.reduction, self.op) {
            (Some(own), _) => {
                let function = crate::abi::required(own.combine, "combine")?;
                let (size, context) =
                    (own.size as usize, [function as usize, own.context as usize]);
                (
                    Element::Custom(Custom { size, commutes: own.commutes != 0, context, combine }),
                    Reduction::Custom,
                )
            }
            (_, MINLOC) => (Element::Located(number_type(self.datatype)?), Reduction::Min),
            (_, MAXLOC) => (Element::Located(number_type(self.datatype)?), Reduction::Max),
            (_, op) => (Element::Plain(number_type(self.datatype)?), reduction(op)?),
        };
        Ok(Operator { element, reduction })
    }

    /// Gives `start` what it is, among the members of `group`.
    #[inline(always)]
    pub fn with<T>(
        &self,
        group: &Group,
        extras: &Extras<'_>,
        start: impl FnOnce(&mut Collective<'_>) -> Result<T>,
    ) -> Result<T> {
        let kind = *Kind::ALL.get((self.kind as usize).wrapping_sub(1)).ok_or_else(|| {
            error!(InvalidArgument, "kind is {}, not a PHOTON_COLLECTIVE_", self.kind)
        })?;
        let (mut blocks, mut call) =
            (<[Vec<_>; 2]>::default(), Collective::new(kind, 0, [c::Array::NONE; 2]));
        if kind != Kind::Barrier {
            (call.root, call.operator) =
                (rank(self.root), kind.reduces().then(|| self.operator(extras)).transpose()?);
            let size = call.operator.map_or_else(
                || number_type(self.datatype).map(|it| it.size()),
                |it| Ok(it.size()),
            )?;
            call.len = (self.count as usize).saturating_mul(size);
            let (input, output) = (self.input.as_ptr().cast_mut(), self.output.as_ptr());
            (call.arrays[0].start, call.arrays[1].start) =
                (if input.is_null() { output } else { input }, output);
            if kind as u8 >= Kind::Scatter as u8 {
                self.take_blocks(extras, (group, size), &mut call, &mut blocks)?;
                let is_suspect = |block: &Range<usize>| block.end >= SUSPECT;
                if call.len >= SUSPECT || blocks.iter().flatten().any(is_suspect) {
                    check_arrays(&Collective { blocks: [&blocks[0], &blocks[1]], ..call }, group)?;
                }
            } else if call.len >= SUSPECT {
                check_arrays(&call, group)?;
            }
        }
        start(&mut Collective { blocks: [&blocks[0], &blocks[1]], ..call })
    }

    /// Reads the counts, and finds the side that is left out of a call in place.
    #[inline(never)]
    fn take_blocks(
        &self,
        extras: &Extras<'_>,
        (group, size): (&Group, usize),
        call: &mut Collective<'_>,
        blocks: &mut [Vec<Range<usize>>; 2],
    ) -> Result<()> {
        let (photon, kind, in_place) = (&library()?.photon, call.kind, !self.input.is_given());
        let ((members, own), is_root) =
            (c::place_in(group, photon.rank(), photon.size())?, call.root == photon.rank());
        for side in (0..2).filter(|&side| kind.lists(is_root)[side]) {
            blocks[side] = extras.blocks(
                if in_place && kind == Kind::Alltoallv { 1 } else { side },
                members,
                size,
            )?;
        }
        let own = |side: usize| {
            blocks[side]
                .get(own)
                .cloned()
                .unwrap_or(own.saturating_mul(call.len)..(own + 1).saturating_mul(call.len))
        };
        let [input, output] = &mut call.arrays;
        match kind {
            Kind::Gatherv | Kind::Allgatherv
                if in_place && !output.start.is_null() && kind.lists(is_root)[1] =>
            {
                (input.start, call.len) = (output.start.wrapping_add(own(1).start), own(1).len());
            }
            Kind::Scatter | Kind::Scatterv
                if is_root && !input.start.is_null() && (in_place || output.start.is_null()) =>
            {
                (output.start, call.len) = (input.start.wrapping_add(own(0).start), own(0).len());
            }
            _ => {}
        }
        Ok(())
    }
}
