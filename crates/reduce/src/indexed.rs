//! The minimum and the maximum of values with their indices, as the greatest of integer keys.
//!
//! The high half of a key sorts the values, with the one that must win on top and every NaN above
//! that. The low half sorts the indices in descending order, so that ties go to the lowest.

use std::marker::PhantomData;

use crate::isa::Isa;
use crate::kernel_loop::{Load, Store, map};

/// A value of the type `V` and its index, for a maximum if `MAX` and otherwise for a minimum.
pub(crate) struct Indexed<V, const MAX: bool>(PhantomData<V>);

macro_rules! indexed {
    ($($value:ty: $bits:ty, $key:ty, infinity: $infinity:expr;)*) => {$(
        impl<const MAX: bool> Indexed<$value, MAX> {
            const SIGN: $bits = 1 << (<$bits>::BITS - 1);
            const INFINITY: Option<$bits> = $infinity;
            /// What turns a signed integer into a key, and back.
            const FLIP: $bits = if MAX { Self::SIGN } else { !Self::SIGN };

            /// Turns a float into a signed integer of the same order, and back.
            #[inline(always)]
            fn mirror(bits: $bits) -> $bits {
                let is_mirrored = Self::INFINITY.is_some() && bits & Self::SIGN != 0;
                if is_mirrored { bits ^ !Self::SIGN } else { bits }
            }
        }

        impl<const MAX: bool> Load for Indexed<$value, MAX> {
            type Stored = [$bits; 2];
            type Lane = $key;

            #[inline(always)]
            fn load<const N: usize>(_: impl Isa, pairs: [[$bits; 2]; N]) -> [$key; N] {
                map(pairs, |[value, index]| {
                    let high = match Self::INFINITY {
                        Some(infinity) if value & !Self::SIGN > infinity => <$bits>::MAX,
                        _ => Self::mirror(value) ^ Self::FLIP,
                    };
                    <$key>::from(high) << <$bits>::BITS | <$key>::from(index ^ !Self::SIGN)
                })
            }
        }

        impl<const MAX: bool> Store<$key> for Indexed<$value, MAX> {
            type Stored = [$bits; 2];
            const USES_FLOATS: bool = false;

            #[inline(always)]
            fn store<const N: usize>(_: impl Isa, keys: [$key; N], _: u32) -> [[$bits; 2]; N] {
                map(keys, |key| {
                    let high = (key >> <$bits>::BITS) as $bits;
                    let value = match Self::INFINITY {
                        Some(infinity) if high == <$bits>::MAX => infinity | infinity >> 1,
                        _ => Self::mirror(high ^ Self::FLIP),
                    };
                    [value, key as $bits ^ !Self::SIGN]
                })
            }
        }
    )*};
}

indexed! {
    i32: u32, u64, infinity: None;
    i64: u64, u128, infinity: None;
    f32: u32, u64, infinity: Some(f32::INFINITY.to_bits());
    f64: u64, u128, infinity: Some(f64::INFINITY.to_bits());
}
