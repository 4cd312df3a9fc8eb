//! This rank's side of a transfer, and the shapes of transfers in several parts.

use std::fmt;
use std::ops::Range;

use bytemuck::Pod;
use photon_core::memory::Span;
use photon_core::shape::{Dimension, Direction, Shape};
use photon_core::{Result, error};

use crate::{Buffer, Payload, Region};

/// Bytes to put or send: a plain slice, array, vector, string or [`Payload`], or all or part of a
/// [`Region`] or a [`Buffer`].
///
/// Regions and buffers are used in place, at any length. A post copies a plain slice before it
/// returns, and takes at most [`MAX_SLICE`](crate::MAX_SLICE) bytes of it; messages and the
/// blocking put take any length.
#[derive(Clone, Copy)]
pub struct Source<'a>(pub(crate) Span<'a>);

/// Bytes to get into: all or part of a [`Region`] or a [`Buffer`], or for the blocking get also a
/// plain slice, array or vector.
pub struct Destination<'a>(pub(crate) Span<'a>);

impl<'a> Destination<'a> {
    /// Its bytes, if they can outlast a post of this `kind`.
    pub(crate) fn registered(self, kind: &str) -> Result<Span<'a>> {
        let plain =
            || error!(InvalidArgument, "a posted {kind} needs a Buffer or a Region to land in");
        self.0.is_registered().then_some(self.0).ok_or_else(plain)
    }
}

impl fmt::Debug for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({} bytes)", self.0.size())
    }
}

impl fmt::Debug for Destination<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Destination({} bytes)", self.0.size())
    }
}

macro_rules! convert {
    ($([$($generics:tt)*] $from:ty => $to:ident: |$value:ident| $span:expr;)*) => {$(
        impl<'a, $($generics)*> From<$from> for $to<'a> {
            #[inline(always)]
            fn from($value: $from) -> Self {
                Self($span)
            }
        }
    )*};
}

convert! {
    [T: Pod] &'a [T] => Source: |values| Span::of_slice(bytes(values));
    [T: Pod, const N: usize] &'a [T; N] => Source: |values| Span::of_slice(bytes(values));
    [T: Pod] &'a Vec<T> => Source: |values| Span::of_slice(bytes(values));
    [] &'a str => Source: |text| Span::of_slice(text.as_bytes());
    [] &'a String => Source: |text| Span::of_slice(text.as_bytes());
    [] &'a Payload => Source: |payload| Span::of_slice(payload);
    [] &'a Region => Source: |region| region.span();
    [T: Pod + Send + Sync] &'a Buffer<T> => Source: |buffer| buffer.span();
    [T: Pod] &'a mut [T] => Destination: |values| Span::of_mut_slice(bytes_mut(values));
    [T: Pod, const N: usize] &'a mut [T; N] => Destination: |values| Span::of_mut_slice(bytes_mut(values));
    [T: Pod] &'a mut Vec<T> => Destination: |values| Span::of_mut_slice(bytes_mut(values));
    [] &'a Region => Destination: |region| region.span();
    [T: Pod + Send + Sync] &'a mut Buffer<T> => Destination: |buffer| buffer.span();
}

#[inline(always)]
pub fn bytes<T: Pod>(values: &[T]) -> &[u8] {
    bytemuck::try_cast_slice(values).unwrap_or_default()
}

#[inline(always)]
pub fn bytes_mut<T: Pod>(values: &mut [T]) -> &mut [u8] {
    bytemuck::try_cast_slice_mut(values).unwrap_or_default()
}

/// The part of `span` that holds the elements in `range`, of `size` bytes each.
#[inline(always)]
pub fn select(span: Span<'_>, range: Range<usize>, size: usize) -> Result<Span<'_>> {
    match range.end.checked_sub(range.start) {
        Some(count) => span.part(range.start.saturating_mul(size), count.saturating_mul(size)),
        None => Err(backwards(range)),
    }
}

#[cold]
fn backwards(range: Range<usize>) -> photon_core::Error {
    error!(InvalidArgument, "the range {range:?} ends before it starts")
}

/// Equal parts at equal distances, in bytes: a column of a matrix, for example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stride {
    /// The number of parts.
    pub count: usize,
    /// The length of each.
    pub len: usize,
    /// From the start of one to the start of the next, on this rank.
    pub local: usize,
    /// The same on the peer.
    pub remote: usize,
}

impl Stride {
    pub(crate) fn shape(self, direction: Direction) -> Result<Shape<'static>> {
        let Self { count, len, local, remote } = self;
        Shape::strided(len, &[Dimension { count, local, remote }], direction)
    }
}
