//! The arithmetic of reductions and accumulates.

use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::{Pod, Zeroable};

use crate::{Result, error};

/// The longest element that a reduction of the caller's own takes.
pub const MAX_ELEMENT: usize = 2048;

/// How a reduction combines two numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum. Integers wrap.
    Sum,
    /// Their product. Integers wrap.
    Product,
    /// The lesser. A NaN loses to any number.
    Min,
    /// The greater. A NaN loses to any number.
    Max,
    /// Bitwise and, of integers.
    And,
    /// Bitwise or, of integers.
    Or,
    /// Bitwise exclusive or, of integers.
    Xor,
    /// What their type's [`Combine::combine`] gives.
    Custom,
}

impl Reduction {
    pub(crate) const ALL: [Self; 8] = {
        use Reduction::*;
        [Sum, Product, Min, Max, And, Or, Xor, Custom]
    };
}

mod sealed {
    pub trait Sealed {
        const ELEMENT: super::Element;
    }

    pub trait Primitive {
        const TYPE: super::NumberType;
    }
}

/// What reductions work on: the primitive integers, `f32` and `f64`, those with a
/// [location](Located), and types with a [reduction of their own](Combine).
pub trait Number: Pod + sealed::Sealed {}

/// A primitive integer of up to 64 bits, `f32` or `f64`.
pub trait Scalar: Number + sealed::Primitive {}

/// Plain data of up to 2,048 bytes that has a reduction of its own, [`Reduction::Custom`].
///
/// It runs inside Photon, perhaps on the progress thread, and must not call Photon. If it panics, the
/// collective and the group's later ones fail.
pub trait Combine: Pod {
    /// Whether the operands may change places, which makes long reductions faster.
    const COMMUTES: bool = false;

    /// The reduction of what lower ranks gave and what higher ones gave. It has to be associative.
    fn combine(lower: Self, higher: Self) -> Self;
}

impl<T: Combine> sealed::Sealed for T {
    const ELEMENT: Element = Element::Custom(Custom {
        size: size_of::<T>(),
        commutes: T::COMMUTES,
        context: [0; 2],
        combine: |_, operands| {
            // SAFETY: whoever calls it vouches for the operands.
            catch_unwind(AssertUnwindSafe(|| unsafe { operands.in_blocks::<T, 1>(T::combine) }))
                .is_ok()
        },
    });
}

impl<T: Combine> Number for T {}

/// A number and where it was found. [`Reduction::Min`] and [`Reduction::Max`] keep the location of
/// the number that wins, and the lowest one among equals.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Located<T> {
    value: [u8; 8],
    location: i64,
    number: PhantomData<T>,
}

// SAFETY: it is 16 bytes without padding, of which any are a value.
unsafe impl<T: Scalar> Zeroable for Located<T> {}
// SAFETY: as above.
unsafe impl<T: Scalar> Pod for Located<T> {}

impl<T: Scalar> Located<T> {
    /// A number with its location, such as a rank or an index.
    #[inline]
    pub fn new(value: T, location: i64) -> Self {
        let mut located = Self { location, ..Self::zeroed() };
        located.value[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        located
    }

    /// The number.
    #[inline]
    pub fn value(self) -> T {
        bytemuck::pod_read_unaligned(&self.value[..size_of::<T>()])
    }

    /// Its location.
    #[inline]
    pub fn location(self) -> i64 {
        self.location
    }
}

impl<T: Scalar + PartialEq> PartialEq for Located<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.value(), self.location) == (other.value(), other.location)
    }
}

impl<T: Scalar + fmt::Debug> fmt::Debug for Located<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at {}", self.value(), self.location)
    }
}

impl<T: Scalar> sealed::Sealed for Located<T> {
    const ELEMENT: Element = Element::Located(T::TYPE);
}

impl<T: Scalar> Number for Located<T> {}

/// A [`Number`] as a value.
#[derive(Clone, Copy, Debug)]
pub enum Element {
    /// A primitive one.
    Plain(NumberType),
    /// That in the first 8 bytes, and its location in the next 8.
    Located(NumberType),
    /// One of the caller's own.
    Custom(Custom),
}

/// A reduction of the caller's own.
#[derive(Clone, Copy, Debug)]
pub struct Custom {
    /// The bytes of an element.
    pub size: usize,
    /// Whether the operands may change places.
    pub commutes: bool,
    /// Whatever `combine` needs.
    pub context: [usize; 2],
    /// Does as [`Operator::apply`].
    pub combine: unsafe fn(&Custom, Operands) -> bool,
}

/// Three arrays of `len` bytes, at any alignment. The result may be either of the others.
#[derive(Clone, Copy)]
pub struct Operands {
    /// What lower ranks gave.
    pub lower: *const u8,
    /// What higher ranks gave.
    pub higher: *const u8,
    /// Where the result goes.
    pub result: *mut u8,
    /// A whole number of elements.
    pub len: usize,
}

impl Operands {
    /// Reads a block of both operands before it writes any, which lets the compiler use vectors.
    ///
    /// # Safety
    /// As for [`Operator::apply`].
    #[inline(always)]
    unsafe fn in_blocks<T: Pod, const N: usize>(self, op: impl Fn(T, T) -> T) {
        let (lower, higher) = (self.lower.cast::<T>(), self.higher.cast::<T>());
        let (result, count) = (self.result.cast::<T>(), self.len / size_of::<T>());
        // Blocks start on a cache line of the result, since a store across two costs twice.
        let lead = if N > 1 && count >= 4 * N {
            result.addr().wrapping_neg() % 64 / size_of::<T>()
        } else {
            0
        };
        let blocks = (count - lead) / N;
        // SAFETY: the caller's. Every index is below the count.
        unsafe {
            let one = |at| {
                let value = op(lower.add(at).read_unaligned(), higher.add(at).read_unaligned());
                result.add(at).write_unaligned(value);
            };
            (0..lead).for_each(one);
            for at in (0..blocks).map(|block| lead + block * N) {
                let mut block = lower.add(at).cast::<[T; N]>().read_unaligned();
                let other = higher.add(at).cast::<[T; N]>().read_unaligned();
                for index in 0..N {
                    block[index] = op(block[index], other[index]);
                }
                result.add(at).cast::<[T; N]>().write_unaligned(block);
            }
            (lead + blocks * N..count).for_each(one);
        }
    }

    /// # Safety
    /// As for [`Operator::apply`].
    #[inline(never)]
    unsafe fn locate<T: Scalar + PartialOrd>(self, least: bool) {
        let is_nan = |value: T| value.partial_cmp(&value).is_none();
        let beats = |a: T, b: T| (if least { a < b } else { a > b }) || (is_nan(b) && !is_nan(a));
        let winner = |a: Located<T>, b: Located<T>| {
            let ties = !beats(a.value(), b.value()) && b.location < a.location;
            if beats(b.value(), a.value()) || ties { b } else { a }
        };
        // SAFETY: the caller's.
        unsafe { self.in_blocks::<_, 1>(winner) }
    }
}

macro_rules! numbers {
    (
        integers: $($integer:ident $i:ty),*;
        floats: $($float:ident $f:ty),*;
        scalars: $($scalar:ident $s:ty),*
    ) => {
        /// A primitive number's type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum NumberType {
            $(#[doc = stringify!($i)] $integer,)*
            $(#[doc = stringify!($f)] $float,)*
        }

        impl NumberType {
            pub(crate) const ALL: &[Self] = &[$(Self::$integer,)* $(Self::$float,)*];

            /// The bytes in one number: a power of two.
            #[inline]
            pub fn size(self) -> usize {
                match self {
                    $(Self::$integer => size_of::<$i>(),)*
                    $(Self::$float => size_of::<$f>(),)*
                }
            }

            /// # Safety
            /// As for [`Operator::apply`].
            #[inline(always)]
            unsafe fn combine_here(self, op: Reduction, all: Operands) {
                macro_rules! each {
                    ($t:ty, $op:expr) => {
                        // SAFETY: the caller's.
                        unsafe { all.in_blocks::<$t, { 64 / size_of::<$t>() }>($op) }
                    };
                }
                match self {
                    $(Self::$integer => match op {
                        Reduction::Sum => each!($i, <$i>::wrapping_add),
                        Reduction::Product => each!($i, <$i>::wrapping_mul),
                        Reduction::Min => each!($i, <$i>::min),
                        Reduction::Max => each!($i, <$i>::max),
                        Reduction::And => each!($i, |a, b| a & b),
                        Reduction::Or => each!($i, |a, b| a | b),
                        _ => each!($i, |a, b| a ^ b),
                    },)*
                    $(Self::$float => {
                        // Which operand's NaN comes out depends on the instructions, so none does.
                        let plain = |value: $f| if value.is_nan() { <$f>::NAN } else { value };
                        match op {
                            Reduction::Sum => each!($f, |a, b| plain(a + b)),
                            Reduction::Product => each!($f, |a, b| plain(a * b)),
                            Reduction::Min => each!($f, |a, b| if (b < a) | a.is_nan() { b } else { a }),
                            _ => each!($f, |a, b| if (b > a) | a.is_nan() { b } else { a }),
                        }
                    })*
                }
            }

            /// # Safety
            /// As for [`Operator::apply`].
            unsafe fn locate(self, least: bool, all: Operands) {
                match self {
                    // SAFETY: the caller's.
                    $(Self::$scalar => unsafe { all.locate::<$s>(least) },)*
                    _ => unreachable!("no longer number has a location"),
                }
            }
        }

        $(number!($i, NumberType::$integer);)*
        $(number!($f, NumberType::$float);)*
        $(impl Scalar for $s {})*
    };
}

macro_rules! number {
    ($number:ty, $value:expr) => {
        impl sealed::Primitive for $number {
            const TYPE: NumberType = $value;
        }

        impl sealed::Sealed for $number {
            const ELEMENT: Element = Element::Plain($value);
        }

        impl Number for $number {}
    };
}

numbers! {
    integers: I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64, I128 i128, U128 u128;
    floats: F32 f32, F64 f64;
    scalars: I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64, F32 f32, F64 f64
}
number!(isize, if isize::BITS == 64 { NumberType::I64 } else { NumberType::I32 });
number!(usize, if usize::BITS == 64 { NumberType::U64 } else { NumberType::U32 });
impl Scalar for isize {}
impl Scalar for usize {}

impl NumberType {
    /// That of `T`.
    pub const fn of<T: Scalar>() -> Self {
        T::TYPE
    }

    /// Whether it is `f32` or `f64`.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    /// Does as [`Operator::apply`], with the widest instructions that are at hand.
    ///
    /// # Safety
    /// As for that.
    #[inline(never)]
    pub(crate) unsafe fn combine(self, op: Reduction, operands: Operands) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            unsafe fn wide(number: NumberType, op: Reduction, operands: Operands) {
                // SAFETY: the caller's.
                unsafe { number.combine_here(op, operands) }
            }
            // SAFETY: the caller's, and the CPU has the feature.
            return unsafe { wide(self, op, operands) };
        }
        // SAFETY: the caller's.
        unsafe { self.combine_here(op, operands) }
    }
}

/// A reduction of one kind of element.
#[derive(Clone, Copy, Debug)]
pub struct Operator {
    /// What it works on.
    pub element: Element,
    /// What it does.
    pub reduction: Reduction,
}

impl Operator {
    /// That `reduction` of `T`.
    #[inline]
    pub fn of<T: Number>(reduction: Reduction) -> Self {
        Self { element: T::ELEMENT, reduction }
    }

    /// The bytes of an element.
    #[inline]
    pub fn size(&self) -> usize {
        match self.element {
            Element::Plain(number) => number.size(),
            Element::Located(_) => 16,
            Element::Custom(custom) => custom.size,
        }
    }

    pub(crate) fn commutes(&self) -> bool {
        !matches!(self.element, Element::Custom(Custom { commutes: false, .. }))
    }

    /// Fails unless its element has such a reduction.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        use Reduction::*;
        let (op, size) = (self.reduction, self.size());
        Err(match (self.element, op) {
            (Element::Plain(number), And | Or | Xor) if number.is_float() => {
                error!(InvalidArgument, "{op:?} reduces integers, not {number:?}")
            }
            (Element::Plain(_) | Element::Located(_), Custom) => {
                error!(InvalidArgument, "Reduction::Custom takes a type that implements Combine")
            }
            (Element::Plain(_), _) | (Element::Located(_), Min | Max) => return Ok(()),
            (Element::Located(_), _) => {
                error!(InvalidArgument, "numbers with a location take Min or Max, not {op:?}")
            }
            (Element::Custom(_), Custom) if (1..=MAX_ELEMENT).contains(&size) => return Ok(()),
            (Element::Custom(_), Custom) => {
                error!(InvalidArgument, "an element has from 1 to {MAX_ELEMENT} bytes, not {size}")
            }
            (Element::Custom(_), _) => {
                error!(InvalidArgument, "a type that implements Combine takes Custom, not {op:?}")
            }
        })
    }

    /// Reduces the operands element by element. Returns false if the caller's own code has panicked.
    ///
    /// # Safety
    /// Its element has such a reduction. The operands may be read, and the result written.
    #[inline]
    pub unsafe fn apply(&self, operands: Operands) -> bool {
        // SAFETY: the caller's.
        unsafe {
            match &self.element {
                Element::Plain(number) => number.combine(self.reduction, operands),
                Element::Located(of) => of.locate(self.reduction == Reduction::Min, operands),
                Element::Custom(custom) => return (custom.combine)(custom, operands),
            }
        }
        true
    }
}
