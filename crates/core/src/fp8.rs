//! The two 8-bit floats of the OCP's specification, and their conversions.
//!
//! These are not the types of the crate `float8`, whose `is_nan` misses the e5m2 that poisoning
//! writes, and which takes the greatest finite values for infinities.

use std::cmp::Ordering;
use std::fmt;

use bytemuck::{Pod, Zeroable};

const SIGN: u8 = 0x80;

/// What tells one format from the other.
struct Format {
    fraction_bits: u32,
    smallest_normal: f32,
    greatest_finite: f32,
    /// The bits of the greatest value that is not NaN.
    top: u8,
    nan: u8,
}

const E4M3: Format = Format {
    fraction_bits: 3,
    smallest_normal: 1.0 / 64.0,
    greatest_finite: 448.0,
    top: 0x7e,
    nan: 0x7f,
};

const E5M2: Format = Format {
    fraction_bits: 2,
    smallest_normal: 1.0 / 16384.0,
    greatest_finite: 57344.0,
    top: 0x7c,
    nan: 0x7e,
};

impl Format {
    /// How many more bits of fraction `f32` has.
    #[inline(always)]
    const fn extra_bits(&self) -> u32 {
        f32::MANTISSA_DIGITS - 1 - self.fraction_bits
    }

    #[inline]
    const fn widen(&self, bits: u8) -> f32 {
        let (magnitude, normal) = ((bits & !SIGN) as u32, 1 << self.fraction_bits);
        let value = if magnitude > self.top as u32 {
            return f32::NAN;
        } else if magnitude < normal {
            magnitude as f32 / normal as f32 * self.smallest_normal
        } else {
            let above_smallest = (magnitude - normal) << self.extra_bits();
            f32::from_bits(self.smallest_normal.to_bits() + above_smallest)
        };
        let value = if value > self.greatest_finite { f32::INFINITY } else { value };
        if bits & SIGN == 0 { value } else { -value }
    }

    /// The reduction kernels inline this, so it selects instead of branching.
    #[inline(always)]
    const fn narrow(&self, value: f32) -> u8 {
        const EXPONENT: u32 = f32::INFINITY.to_bits();
        let (least, most) = (self.smallest_normal, self.greatest_finite);
        let clamped = if value.abs() < most { value.abs() } else { most };
        // Subnormals are as far apart as the smallest normals.
        let exponent = (if clamped > least { clamped } else { least }).to_bits() & EXPONENT;
        // `f32`s from here up are as far apart as our values at that exponent. So the addition
        // rounds, and leaves the significand in the low bits.
        let base = f32::from_bits(exponent.wrapping_add(self.extra_bits() << 23));
        let significand = (clamped + base).to_bits();
        let smaller = exponent.wrapping_sub(least.to_bits()) >> self.extra_bits();
        let finite = smaller.wrapping_add(significand);
        let magnitude = if value.abs() == f32::INFINITY { self.top as u32 } else { finite };
        let signed = magnitude | value.to_bits() >> 24 & SIGN as u32;
        (if value.is_nan() { self.nan as u32 } else { signed }) as u8
    }
}

macro_rules! float {
    ($(#[$attribute:meta])* $name:ident, $format:ident) => {
        $(#[$attribute])*
        ///
        /// It is a type for storage. To compute with it, convert it to `f32`.
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(transparent)]
        #[allow(non_camel_case_types, reason = "it is named like `f16` and `bf16`")]
        pub struct $name(u8);

        impl $name {
            /// The greatest finite value.
            pub const MAX: Self = Self::from_f32($format.greatest_finite);
            /// The least finite value, which is the negative of [`Self::MAX`].
            pub const MIN: Self = Self::from_f32(-$format.greatest_finite);
            /// The NaN that conversions and reductions give.
            pub const NAN: Self = Self($format.nan);

            /// The value that has these bits.
            #[inline(always)]
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The value's bits.
            #[inline(always)]
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// Rounds to nearest even, as a reduction does. A value beyond the finite range
            /// saturates to [`Self::MAX`] or [`Self::MIN`], unless it is an infinity that this type
            /// has.
            #[inline(always)]
            pub const fn from_f32(value: f32) -> Self {
                Self($format.narrow(value))
            }

            /// The same value as an `f32`.
            #[inline]
            pub const fn to_f32(self) -> f32 {
                $format.widen(self.0)
            }

            /// Whether the value is NaN, as the output of a failed call on a device is.
            #[inline]
            pub const fn is_nan(self) -> bool {
                self.0 & !SIGN > $format.top
            }
        }

        impl From<$name> for f32 {
            #[inline]
            fn from(value: $name) -> Self {
                value.to_f32()
            }
        }

        impl From<$name> for f64 {
            #[inline]
            fn from(value: $name) -> Self {
                value.to_f32().into()
            }
        }

        impl PartialEq for $name {
            #[inline]
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            #[inline]
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_f32(), f)
            }
        }
    };
}

float!(
    /// An 8-bit float with 4 bits of exponent and 3 of fraction. It reaches ±448, and has no
    /// infinity.
    #[doc(alias("fp8", "float8_e4m3fn", "ncclFloat8e4m3", "__nv_fp8_e4m3"))]
    f8e4m3,
    E4M3
);

float!(
    /// An 8-bit float with 5 bits of exponent and 2 of fraction. It reaches ±57344, and has
    /// infinities.
    #[doc(alias("fp8", "float8_e5m2", "ncclFloat8e5m2", "__nv_fp8_e5m2"))]
    f8e5m2,
    E5M2
);

// The tests of `iccl-reduce` compare every conversion with a reference.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_are_those_of_the_specification() {
        assert_eq!([f8e4m3::MAX, f8e4m3::MIN].map(f8e4m3::to_bits), [0x7e, 0xfe]);
        assert_eq!([f8e5m2::MAX, f8e5m2::MIN].map(f8e5m2::to_bits), [0x7b, 0xfb]);
        assert_eq!(format!("{} {:?}", f8e4m3::MAX, f8e5m2::MIN), "448 -57344.0");
        let nans = |is_nan: fn(u8) -> bool| Vec::from_iter((0..=255).filter(|&bits| is_nan(bits)));
        assert_eq!(nans(|bits| f8e4m3(bits).is_nan()), [0x7f, 0xff]);
        assert_eq!(nans(|bits| f8e5m2(bits).is_nan()), [0x7d, 0x7e, 0x7f, 0xfd, 0xfe, 0xff]);
    }

    #[test]
    fn values_compare_as_floats() {
        assert_eq!(f8e4m3::from_f32(-0.0), f8e4m3::default());
        assert_ne!(f8e4m3::NAN, f8e4m3::NAN);
        assert!(f8e5m2::MIN < f8e5m2::from_f32(-1.0));
    }
}
