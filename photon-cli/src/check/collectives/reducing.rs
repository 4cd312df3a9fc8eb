//! The collectives that reduce, and every kind of operator.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use photon::{Combine, Group, Located, Number, Reduction};

use super::member::{Member, Numbers, uneven};
use crate::check::failure::Result;

const ALL: &Group = &Group::ALL;
const SUM: Reduction = Reduction::Sum;

/// The function `x -> a x + b`. Their composition shows operands that have changed places.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Affine([u32; 2]);

// SAFETY: it is an array of integers.
unsafe impl Zeroable for Affine {}
// SAFETY: as above.
unsafe impl Pod for Affine {}

impl Combine for Affine {
    fn combine(Self([a, b]): Self, Self([c, d]): Self) -> Self {
        Self([a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)])
    }
}

/// Runs each with blocks of `count` elements.
pub(super) fn run(member: &mut Member, root: usize, count: usize) -> Result<()> {
    whole(member, root, count)?;
    scattered(member, count)?;
    operators(member, count)
}

fn sums(numbers: Numbers, ranks: Range<usize>, indexes: Range<usize>) -> Vec<u64> {
    let sum = |index| ranks.clone().map(|rank| numbers.at(rank, index)).fold(0, u64::wrapping_add);
    indexes.map(sum).collect()
}

fn whole(m: &mut Member, root: usize, count: usize) -> Result<()> {
    let (numbers, rank) = (m.numbers(), m.rank);
    let (own, all) = (numbers.of(rank, 0..count), sums(numbers, 0..m.size, 0..count));
    m.posted("allreduce", &all, |e, id| e.allreduce_with_completion(ALL, &own, SUM, id))?;
    m.blocking("allreduce", &all, |e, to| e.allreduce_into(ALL, &own, to, SUM))?;

    let due = if rank == root { &all[..] } else { &[] };
    m.posted("reduce", due, |e, id| e.reduce_with_completion(ALL, root, &own, SUM, id))?;
    m.in_place("reduce", own.clone(), due, |e, values| {
        e.reduce(ALL, root, values, SUM).map(|()| values.truncate(due.len()))
    })?;

    let due = sums(numbers, 0..rank + 1, 0..count);
    m.posted("scan", &due, |e, id| e.scan_with_completion(ALL, &own, SUM, id))?;
    m.in_place("scan", own.clone(), &due, |e, values| e.scan(ALL, values, SUM))?;

    let lower = if rank == 0 { Vec::new() } else { sums(numbers, 0..rank, 0..count) };
    m.posted("exclusive scan", &lower, |e, id| {
        e.exclusive_scan_with_completion(ALL, &own, SUM, id)
    })?;
    let due = if rank == 0 { &own } else { &lower };
    m.in_place("exclusive scan", own.clone(), due, |e, values| e.exclusive_scan(ALL, values, SUM))
}

fn scattered(m: &mut Member, count: usize) -> Result<()> {
    let (numbers, rank) = (m.numbers(), m.rank);
    let own = numbers.of(rank, 0..count * m.size);
    let due = sums(numbers, 0..m.size, rank * count..(rank + 1) * count);
    m.posted("reduce-scatter", &due, |e, id| e.reduce_scatter_with_completion(ALL, &own, SUM, id))?;
    m.blocking("reduce-scatter", &due, |e, to| e.reduce_scatter(ALL, &own, to, SUM))?;
    m.in_place("reduce-scatter in place", own.clone(), &due, |e, values| {
        e.reduce_scatter_in_place(ALL, values, SUM).map(|()| values.truncate(count))
    })?;

    let counts: Vec<_> = (0..m.size).map(|rank| uneven(count, rank)).collect();
    let (own, start) = (&own[..counts.iter().sum()], counts[..rank].iter().sum());
    let due = sums(numbers, 0..m.size, start..start + counts[rank]);
    m.posted("reduce-scatterv", &due, |e, id| {
        e.reduce_scatterv_with_completion(ALL, own, &counts, SUM, id)
    })?;
    m.blocking("reduce-scatterv", &due, |e, to| e.reduce_scatterv(ALL, own, &counts, to, SUM))
}

fn operators(m: &mut Member, count: usize) -> Result<()> {
    use Reduction::{And, Custom, Max, Min, Or, Product, Xor};
    let (plain, short) = (|number, _| number, |number, _| number as i32);
    allreduce(m, ("and", And), count, plain, |a, b| a & b)?;
    allreduce(m, ("or", Or), count, plain, |a, b| a | b)?;
    allreduce(m, ("xor", Xor), count, plain, |a, b| a ^ b)?;
    allreduce(m, ("product", Product), count, |number, _| number | 1, u64::wrapping_mul)?;
    allreduce(m, ("minimum", Min), count, short, i32::min)?;
    allreduce(m, ("maximum", Max), count, short, i32::max)?;
    // These sums are exact in any order.
    allreduce(
        m,
        ("float sum", SUM),
        count,
        |number, _| f64::from(number as i32) / 4.0,
        |a, b| a + b,
    )?;

    // Few values, so that many are equal. The lowest location then wins.
    let located = |number: u64, rank: usize| Located::new((number % 5) as f64 - 2.0, rank as i64);
    let least = |a: Located<f64>, b: Located<f64>| if b.value() < a.value() { b } else { a };
    let most = |a: Located<f64>, b: Located<f64>| if b.value() > a.value() { b } else { a };
    allreduce(m, ("minimum with location", Min), count.div_ceil(2), located, least)?;
    allreduce(m, ("maximum with location", Max), count.div_ceil(2), located, most)?;

    let affine = |number: u64, _| Affine([number as u32 | 1, (number >> 32) as u32]);
    allreduce(m, ("custom", Custom), count, affine, Affine::combine)
}

/// An allreduce in place, of elements that `make` makes of a number and its rank.
fn allreduce<T: Number>(
    m: &mut Member,
    (name, op): (&str, Reduction),
    count: usize,
    make: impl Fn(u64, usize) -> T,
    combine: impl Fn(T, T) -> T,
) -> Result<()> {
    let numbers = m.numbers();
    let at = |rank, index| make(numbers.at(rank, index), rank);
    let reduced = |index| (1..m.size).map(|rank| at(rank, index)).fold(at(0, index), &combine);
    let due: Vec<_> = (0..count).map(reduced).collect();
    let own = (0..count).map(|index| at(m.rank, index)).collect();
    m.in_place(&format!("allreduce ({name})"), own, &due, |e, values| e.allreduce(ALL, values, op))
}
