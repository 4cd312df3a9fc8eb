//! The operators of reductions, for every type.

use std::slice;

use bytemuck::{Pod, Zeroable};
use photon::{Combine, Group, Number, Reduction, Result, SharedEndpoint};

use crate::collectives::Extent;

pub const AND: u8 = 0;
pub const OR: u8 = 1;
pub const XOR: u8 = 2;
pub const MIN: u8 = 3;
pub const MAX: u8 = 4;
pub const SUM: u8 = 5;
pub const PROD: u8 = 6;

const BUILT_IN: [Reduction; 7] = [
    Reduction::And,
    Reduction::Or,
    Reduction::Xor,
    Reduction::Min,
    Reduction::Max,
    Reduction::Sum,
    Reduction::Product,
];

/// Combines so many elements of two arrays into `out`, which is apart from both or is the left one.
type Fold = unsafe extern "C" fn(out: *mut u8, left: *const u8, right: *const u8, count: usize);

/// Has Photon reduce so many elements from the second array into the first.
type Across = unsafe fn(
    &SharedEndpoint,
    &Group,
    (Reduction, Extent),
    (*mut u8, *const u8),
    usize,
) -> Result<()>;

/// An operator on one type.
pub struct Operator {
    /// The bytes of an element.
    pub size: usize,
    pub code: u8,
    pub fold: Fold,
    pub reduction: Reduction,
    pub across: Across,
}

impl Operator {
    pub const fn of<T: Has<OP>, const OP: u8>() -> Self {
        T::OPERATOR
    }
}

pub trait Has<const OP: u8> {
    const OPERATOR: Operator;
}

/// # Safety
/// The arrays are aligned and have `count` elements. They are the same, or apart; for a scan, the same.
unsafe fn across<T: Number>(
    endpoint: &SharedEndpoint,
    group: &Group,
    (op, extent): (Reduction, Extent),
    (dest, source): (*mut u8, *const u8),
    count: usize,
) -> Result<()> {
    // SAFETY: the caller's.
    let results = unsafe { slice::from_raw_parts_mut(dest.cast::<T>(), count) };
    match extent {
        Extent::All if source == dest => endpoint.allreduce(group, results, op),
        // SAFETY: the caller's.
        Extent::All => endpoint.allreduce_into(
            group,
            unsafe { slice::from_raw_parts(source.cast(), count) },
            results,
            op,
        ),
        Extent::UpToOwn => endpoint.scan(group, results, op),
        Extent::BeforeOwn => endpoint.exclusive_scan(group, results, op),
    }
}

trait Primitive: Number {
    fn combine(op: u8, left: Self, right: Self) -> Self;
}

/// It works in runs that are read whole before they are written, which the compiler makes vectors of.
///
/// # Safety
/// As [`Fold`] says.
unsafe extern "C" fn fold<T: Primitive, const OP: u8>(
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    count: usize,
) {
    const RUN: usize = 16;
    let (out, left, right, whole) =
        (out.cast::<T>(), left.cast::<T>(), right.cast::<T>(), count / RUN * RUN);
    // SAFETY: the caller's.
    unsafe {
        for at in (0..whole).step_by(RUN) {
            let (a, b) = (
                left.add(at).cast::<[T; RUN]>().read_unaligned(),
                right.add(at).cast::<[T; RUN]>().read_unaligned(),
            );
            out.add(at)
                .cast::<[T; RUN]>()
                .write_unaligned(std::array::from_fn(|index| T::combine(OP, a[index], b[index])));
        }
        for at in whole..count {
            out.add(at).write_unaligned(T::combine(
                OP,
                left.add(at).read_unaligned(),
                right.add(at).read_unaligned(),
            ));
        }
    }
}

macro_rules! primitives {
    ($($type:ty),* => |$a:ident, $b:ident| $arms:tt) => {$(
        primitives!(one $type, $a, $b, $arms);
    )*};
    (one $type:ty, $a:ident, $b:ident, { $($op:pat => $result:expr,)* }) => {
        impl Primitive for $type {
            #[inline(always)]
            fn combine(op: u8, $a: Self, $b: Self) -> Self {
                match op {
                    MIN => $a.min($b),
                    MAX => $a.max($b),
                    $($op => $result,)*
                }
            }
        }

        impl<const OP: u8> Has<OP> for $type {
            const OPERATOR: Operator = Operator {
                size: size_of::<Self>(),
                code: OP,
                fold: fold::<Self, OP>,
                reduction: BUILT_IN[OP as usize],
                across: across::<Self>,
            };
        }
    };
}

primitives!(i8, u8, i16, u16, i32, u32, i64, u64 => |a, b| {
    AND => a & b,
    OR => a | b,
    XOR => a ^ b,
    SUM => a.wrapping_add(b),
    _ => a.wrapping_mul(b),
});
primitives!(f32, f64 => |a, b| {
    SUM => a + b,
    _ => a * b,
});

/// The bytes of types whose arithmetic is in `arithmetic.c`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LongDouble([u64; 2]);
pub type ComplexFloat = [f32; 2];
pub type ComplexDouble = [f64; 2];

macro_rules! in_c {
    ($($type:ty: $op:ident by $fold:ident;)*) => {$(
        const _: () = {
            unsafe extern "C" {
                fn $fold(out: *mut u8, left: *const u8, right: *const u8, count: usize);
            }

            /// The element as Photon's reductions take it.
            #[derive(Clone, Copy, Pod, Zeroable)]
            #[repr(transparent)]
            struct Element($type);

            impl Combine for Element {
                const COMMUTES: bool = true;

                fn combine(mut lower: Self, higher: Self) -> Self {
                    let out = (&raw mut lower).cast::<u8>();
                    // SAFETY: each is one element.
                    unsafe { $fold(out, out, (&raw const higher).cast(), 1) };
                    lower
                }
            }

            impl Has<$op> for $type {
                const OPERATOR: Operator = Operator {
                    size: size_of::<Self>(),
                    code: $op,
                    fold: $fold,
                    reduction: Reduction::Custom,
                    across: across::<Element>,
                };
            }
        };
    )*};
}

in_c! {
    LongDouble: MIN by photon_shmem_min_long_double;
    LongDouble: MAX by photon_shmem_max_long_double;
    LongDouble: SUM by photon_shmem_sum_long_double;
    LongDouble: PROD by photon_shmem_prod_long_double;
    ComplexFloat: SUM by photon_shmem_sum_complex_float;
    ComplexFloat: PROD by photon_shmem_prod_complex_float;
    ComplexDouble: SUM by photon_shmem_sum_complex_double;
    ComplexDouble: PROD by photon_shmem_prod_complex_double;
}
