//! Numbers of every type that follow an `i64`, so that one model predicts the results for all.

use photon::{Reduction, Scalar};

pub(super) trait Sample: Scalar {
    const NAME: &str;
    const SIGNED: bool;
    const FLOAT: bool;

    /// Integers wrap. Floats count quarters, whose sums are exact in any order.
    fn of(model: i64) -> Self;

    /// A model of a number that the type can hold.
    fn draw(random: &mut fastrand::Rng) -> i64 {
        random.i64(if Self::SIGNED { -100 } else { 0 }..=100)
    }

    /// The operators that the type has at a target.
    fn operators() -> &'static [Reduction] {
        &OPERATORS[..if Self::FLOAT { 3 } else { OPERATORS.len() }]
    }
}

pub(super) const OPERATORS: [Reduction; 6] =
    [Reduction::Sum, Reduction::Min, Reduction::Max, Reduction::And, Reduction::Or, Reduction::Xor];

/// One of the [`OPERATORS`], on models.
pub(super) fn apply(op: Reduction, a: i64, b: i64) -> i64 {
    match op {
        Reduction::Sum => a + b,
        Reduction::Min => a.min(b),
        Reduction::Max => a.max(b),
        Reduction::And => a & b,
        Reduction::Or => a | b,
        _ => a ^ b,
    }
}

macro_rules! samples {
    ($($type:ty: $unit:literal),*) => {$(
        impl Sample for $type {
            const NAME: &str = stringify!($type);
            const SIGNED: bool = <$type>::MIN != 0 as $type;
            const FLOAT: bool = ($unit as f64) < 1.0;

            fn of(model: i64) -> Self {
                model as $type * $unit
            }
        }
    )*};
}

samples!(u8: 1, i16: 1, u32: 1, i32: 1, u64: 1, i64: 1, f32: 0.25, f64: 0.25);
