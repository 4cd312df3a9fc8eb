//! The arithmetic of reductions.

use bytemuck::Pod;

use crate::{Result, error};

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
}

impl Reduction {
    pub(crate) const ALL: [Self; 7] =
        [Self::Sum, Self::Product, Self::Min, Self::Max, Self::And, Self::Or, Self::Xor];
}

mod sealed {
    pub trait Sealed {
        const TYPE: super::NumberType;
    }
}

/// What reductions work on: the primitive integers, `f32` and `f64`.
pub trait Number: Pod + sealed::Sealed {}

#[inline(always)]
fn each<T: Pod>(low: &mut [u8], high: &[u8], op: impl Fn(T, T) -> T) {
    let size = size_of::<T>();
    for (low, high) in low.chunks_exact_mut(size).zip(high.chunks_exact(size)) {
        let value = op(bytemuck::pod_read_unaligned(low), bytemuck::pod_read_unaligned(high));
        low.copy_from_slice(bytemuck::bytes_of(&value));
    }
}

macro_rules! numbers {
    (integers: $($integer:ident $i:ty),*; floats: $($float:ident $f:ty),*) => {
        /// A [`Number`] as a value.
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

            /// Makes `low` the reduction of `low` and `high`, which came from higher ranks.
            // One copy of the code, so that even a NaN's bits are the same on every rank.
            #[inline(never)]
            pub(crate) fn combine(self, op: Reduction, low: &mut [u8], high: &[u8]) {
                match self {
                    $(Self::$integer => match op {
                        Reduction::Sum => each(low, high, <$i>::wrapping_add),
                        Reduction::Product => each(low, high, <$i>::wrapping_mul),
                        Reduction::Min => each(low, high, <$i>::min),
                        Reduction::Max => each(low, high, <$i>::max),
                        Reduction::And => each(low, high, |a: $i, b| a & b),
                        Reduction::Or => each(low, high, |a: $i, b| a | b),
                        Reduction::Xor => each(low, high, |a: $i, b| a ^ b),
                    },)*
                    $(Self::$float => match op {
                        Reduction::Sum => each(low, high, |a: $f, b| a + b),
                        Reduction::Product => each(low, high, |a: $f, b| a * b),
                        Reduction::Min => each(low, high, |a: $f, b| if b < a || a.is_nan() { b } else { a }),
                        Reduction::Max => each(low, high, |a: $f, b| if b > a || a.is_nan() { b } else { a }),
                        // `check` has refused these.
                        Reduction::And | Reduction::Or | Reduction::Xor => {}
                    },)*
                }
            }
        }

        $(number!($i, NumberType::$integer);)*
        $(number!($f, NumberType::$float);)*
    };
}

macro_rules! number {
    ($number:ty, $value:expr) => {
        impl sealed::Sealed for $number {
            const TYPE: NumberType = $value;
        }

        impl Number for $number {}
    };
}

numbers! {
    integers: I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64, I128 i128, U128 u128;
    floats: F32 f32, F64 f64
}
number!(isize, if isize::BITS == 64 { NumberType::I64 } else { NumberType::I32 });
number!(usize, if usize::BITS == 64 { NumberType::U64 } else { NumberType::U32 });

impl NumberType {
    pub(crate) fn check(self, op: Reduction, len: usize) -> Result<()> {
        let bitwise = matches!(op, Reduction::And | Reduction::Or | Reduction::Xor);
        if bitwise && matches!(self, Self::F32 | Self::F64) {
            return Err(error!(InvalidArgument, "{op:?} reduces integers, not {self:?}"));
        }
        if len & (self.size() - 1) != 0 {
            return Err(error!(InvalidArgument, "{len} bytes are no whole number of {self:?}"));
        }
        Ok(())
    }
}
