//! Collectives to make, and what each member must get, worked out apart from the engine.

use std::ops::Range;
use std::sync::LazyLock;

use fastrand::Rng;
use photon_core::collective::{Array, Collective, Kind};
use photon_core::number::{Combine, Operator, Reduction};

/// Where all payloads are cut from.
pub static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 1 << 20];
    Rng::with_seed(0).fill(&mut bytes);
    bytes
});

/// The function `a x + b` and some ballast. Composing those shows any change of their order.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Line([u8; 3]);

impl Combine for Line {
    fn combine(Self([a, b, c]): Self, Self([d, e, f]): Self) -> Self {
        Self([(a | 1).wrapping_mul(d | 1), b.wrapping_mul(d | 1).wrapping_add(e), c ^ f])
    }
}

/// One collective of all its members.
#[derive(Clone, Debug)]
pub struct Case {
    pub kind: Kind,
    pub members: usize,
    pub root: usize,
    /// Whether it reduces lines, and not bytes by their sum.
    pub ordered: bool,
    len: usize,
    seed: usize,
}

/// One member's arguments.
pub struct Part {
    case: Case,
    len: usize,
    blocks: [Vec<Range<usize>>; 2],
    /// The input, and the output unless that is in the first.
    memory: [Vec<u8>; 2],
    /// Where in the first the input is, and where the output is.
    places: [Range<usize>; 2],
    in_place: bool,
}

impl Case {
    /// One whose vector or block has about `len` bytes.
    pub fn new(kind: Kind, members: usize, len: usize, random: &mut Rng) -> Self {
        let (root, ordered, seed) =
            (random.usize(..members), kind.reduces() && random.u8(..3) == 0, random.usize(..1000));
        let len = if kind == Kind::Barrier {
            0
        } else if ordered {
            len.next_multiple_of(3)
        } else {
            len
        };
        Self { kind, members, root, ordered, len, seed }
    }

    /// The bytes that go from one member to another. Some seeds make that the same both ways.
    fn count(&self, from: usize, to: usize) -> usize {
        let turn = match self.kind {
            Kind::Gatherv | Kind::Allgatherv => from,
            Kind::Scatterv | Kind::ReduceScatterv => to,
            Kind::Alltoallv => from + to * (1 + self.seed % 2),
            _ => return self.len,
        };
        [self.len, 0, self.len / 6 * 3, self.len + 3][(turn + self.seed) % 4]
    }

    fn blocks(&self, count: impl Fn(usize) -> usize) -> Vec<Range<usize>> {
        (0..self.members)
            .scan(0, |end, member| Some(std::mem::replace(end, *end + count(member))..*end))
            .collect()
    }

    /// Whether a member's input has a block for each member.
    fn deals(&self) -> bool {
        use Kind::*;
        matches!(
            self.kind,
            Scatter | Scatterv | Alltoall | Alltoallv | ReduceScatter | ReduceScatterv
        )
    }

    /// What `from` has for `to`.
    fn block(&self, from: usize, to: usize) -> Vec<u8> {
        let start = self.seed + from * 1009 + if self.deals() { to * 313 } else { 0 };
        let (mut block, len) = (Vec::new(), self.count(from, to));
        while block.len() < len {
            let noise = &NOISE[(start + block.len()) % 500_009..];
            block.extend_from_slice(&noise[..noise.len().min(len - block.len())]);
        }
        block
    }

    pub fn expected(&self, own: usize) -> Vec<u8> {
        use Kind::*;
        let of = |members: Range<usize>| members.map(move |from| self.block(from, own));
        let combine = |lower: Vec<u8>, higher: Vec<u8>| match self.ordered {
            true => {
                let [lower, higher] =
                    [&lower, &higher].map(|bytes| bytemuck::cast_slice::<u8, Line>(bytes).iter());
                lower.zip(higher).flat_map(|(&a, &b)| Line::combine(a, b).0).collect()
            }
            false => lower.iter().zip(higher).map(|(a, b)| a.wrapping_add(b)).collect(),
        };
        match self.kind {
            Reduce | Gather | Gatherv if own != self.root => Vec::new(),
            Broadcast | Scatter | Scatterv => self.block(self.root, own),
            Scan => of(0..own + 1).reduce(combine).unwrap(),
            ExclusiveScan => of(0..own).reduce(combine).unwrap_or_default(),
            kind if kind.reduces() => of(0..self.members).reduce(combine).unwrap(),
            _ => of(0..self.members).collect::<Vec<_>>().concat(),
        }
    }

    /// A member's arguments, in place if the kind has such a form and that is wanted.
    pub fn part(&self, own: usize, in_place: bool) -> Part {
        use Kind::*;
        let blocks =
            [self.blocks(|to| self.count(own, to)), self.blocks(|from| self.count(from, own))];
        let input = (0..if self.deals() { self.members } else { 1 })
            .map(|to| self.block(own, to))
            .collect::<Vec<_>>()
            .concat();
        let len = if matches!(self.kind, Scatterv | ReduceScatterv) {
            self.count(self.root, own)
        } else {
            self.count(own, own)
        };
        let outputs = match self.kind {
            Reduce | Gather | Gatherv if own != self.root => 0,
            ExclusiveScan if own == 0 => 0,
            Gather | Gatherv | Allgather | Allgatherv | Alltoall | Alltoallv => {
                blocks[1][self.members - 1].end
            }
            _ => len,
        };
        let in_place =
            in_place && outputs > 0 && (self.kind != Alltoallv || blocks[0] == blocks[1]);
        let starts = match self.kind {
            Gather | Gatherv | Allgather | Allgatherv if in_place => [blocks[1][own].start, 0],
            Scatter | Scatterv if in_place => [0, blocks[0][own].start],
            _ => [0; 2],
        };
        let places = [starts[0]..starts[0] + input.len(), starts[1]..starts[1] + outputs];
        let mut memory = [
            vec![0xee; places[0].end.max(if in_place { places[1].end } else { 0 })],
            vec![0xee; outputs],
        ];
        memory[0][places[0].clone()].copy_from_slice(&input);
        if in_place && self.kind == Broadcast && own != self.root {
            memory[0].fill(0xee);
        }
        Part { case: self.clone(), len, blocks, memory, places, in_place }
    }

    /// A member's call without memory, of which only the schedule is wanted.
    pub fn outline(&self) -> Collective<'static> {
        let operator = self.kind.reduces().then(|| match self.ordered {
            true => Operator::of::<Line>(Reduction::Custom),
            false => Operator::of::<u8>(Reduction::Sum),
        });
        Collective {
            root: self.root,
            operator,
            ..Collective::new(self.kind, self.len, [Array::NONE; 2])
        }
    }
}

impl Part {
    /// `rank` gives a member's.
    pub fn call(&mut self, rank: impl Fn(usize) -> usize) -> Collective<'_> {
        let starts =
            [self.memory[0].as_mut_ptr(), self.memory[usize::from(!self.in_place)].as_mut_ptr()];
        let array = |side: usize| Array {
            start: starts[side].wrapping_add(self.places[side].start),
            len: Some(self.places[side].len()),
        };
        let (blocks, arrays) = ([&self.blocks[0][..], &self.blocks[1]], [array(0), array(1)]);
        Collective {
            root: rank(self.case.root),
            len: self.len,
            blocks,
            arrays,
            ..self.case.outline()
        }
    }

    pub fn is_in_place(&self) -> bool {
        self.in_place
    }

    pub fn result(&self) -> &[u8] {
        &self.memory[usize::from(!self.in_place)][self.places[1].clone()]
    }
}
