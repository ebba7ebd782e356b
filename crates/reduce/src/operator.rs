//! The operators on lanes. An average is a sum until it is stored.

use crate::kernel_loop::Operator;

pub(crate) struct Sum;
pub(crate) struct Prod;
pub(crate) struct Max;
pub(crate) struct Min;
pub(crate) struct And;
pub(crate) struct Or;
pub(crate) struct Xor;

macro_rules! operator {
    ($op:ty, for $($lane:ident)*, |$left:ident, $right:ident| $result:expr) => {$(
        impl Operator<$lane> for $op {
            #[inline(always)]
            fn combine($left: $lane, $right: $lane) -> $lane {
                $result
            }
        }
    )*};
}
pub(crate) use operator;

operator!(Sum, for u8 u16 u32 u64, |a, b| a.wrapping_add(b));
operator!(Prod, for u8 u16 u32 u64, |a, b| a.wrapping_mul(b));
operator!(Max, for i8 i16 i32 i64 u8 u16 u32 u64 u128, |a, b| a.max(b));
operator!(Min, for i8 i16 i32 i64 u8 u16 u32 u64, |a, b| a.min(b));
operator!(And, for u8 u16 u32 u64, |a, b| a & b);
operator!(Or, for u8 u16 u32 u64, |a, b| a | b);
operator!(Xor, for u8 u16 u32 u64, |a, b| a ^ b);

operator!(Sum, for f32 f64, |a, b| a + b);
operator!(Prod, for f32 f64, |a, b| a * b);
// The two choices differ only for zeros of both signs and for NaN. Then they are the two operands,
// whose bits together are -0 or a NaN. Floats need no `Max`: see `format::Negated`.
operator!(Min, for f32 f64, |a, b| {
    let (one, other) = (if a < b { a } else { b }, if b < a { b } else { a });
    bytemuck::cast(one.to_bits() | other.to_bits())
});
