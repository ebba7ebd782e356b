//! The element types, and their arithmetic.

/// In the order of `iccl_fold`'s numbers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Type {
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    Bf16,
    F32,
    F64,
    E4M3,
    E5M2,
}

/// In the order of the operator codes, which all vendors share.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Op {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
}

impl Type {
    pub(crate) const ALL: [Self; 14] = {
        use Type::*;
        [I8, I16, I32, I64, U8, U16, U32, U64, F16, Bf16, F32, F64, E4M3, E5M2]
    };

    pub(crate) fn size(self) -> usize {
        fn size<E: Element>() -> usize {
            size_of::<E>()
        }
        for_type!(self, size())
    }
}

impl Op {
    pub(crate) const ALL: [Self; 5] = [Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg];
}

/// Calls a function that is generic over an [`Element`].
macro_rules! for_type {
    ($dtype:expr, $function:ident $arguments:tt) => {{
        use $crate::number::{Bf16, E4M3, E5M2, F16, Type};
        match $dtype {
            Type::I8 => $function::<i8> $arguments,
            Type::I16 => $function::<i16> $arguments,
            Type::I32 => $function::<i32> $arguments,
            Type::I64 => $function::<i64> $arguments,
            Type::U8 => $function::<u8> $arguments,
            Type::U16 => $function::<u16> $arguments,
            Type::U32 => $function::<u32> $arguments,
            Type::U64 => $function::<u64> $arguments,
            Type::F16 => $function::<F16> $arguments,
            Type::Bf16 => $function::<Bf16> $arguments,
            Type::F32 => $function::<f32> $arguments,
            Type::F64 => $function::<f64> $arguments,
            Type::E4M3 => $function::<E4M3> $arguments,
            Type::E5M2 => $function::<E5M2> $arguments,
        }
    }};
}
pub(crate) use for_type;

/// The wider type in which elements are reduced.
pub(crate) trait Wide: Copy {
    /// An average adds. A NaN wins a comparison, and -0 is less than +0.
    fn combine(self, other: Self, op: Op) -> Self;
    fn divide(self, divisor: usize) -> Self;
    fn is_nan(self) -> bool;
}

/// An element type. Every bit pattern must be a valid value.
pub(crate) trait Element: Copy {
    type Wide: Wide;
    fn widen(self) -> Self::Wide;
    /// Wraps, or rounds to even. Every NaN becomes the positive quiet one without payload. An 8-bit
    /// float saturates, except for an infinity that it has.
    fn narrow(wide: Self::Wide) -> Self;

    fn load(bytes: &[u8]) -> Self::Wide {
        assert_eq!(bytes.len(), size_of::<Self>());
        // SAFETY: the length was checked above, and every bit pattern is a valid `Element`.
        unsafe { bytes.as_ptr().cast::<Self>().read_unaligned() }.widen()
    }

    fn store(bytes: &mut [u8], wide: Self::Wide) {
        assert_eq!(bytes.len(), size_of::<Self>());
        // SAFETY: the length was checked above, and the write needs no alignment.
        unsafe { bytes.as_mut_ptr().cast::<Self>().write_unaligned(Self::narrow(wide)) }
    }
}

impl Wide for i128 {
    fn combine(self, other: Self, op: Op) -> Self {
        match op {
            Op::Sum | Op::Avg => self.wrapping_add(other),
            Op::Prod => self.wrapping_mul(other),
            Op::Max => self.max(other),
            Op::Min => self.min(other),
        }
    }

    fn divide(self, divisor: usize) -> Self {
        self / divisor as Self
    }

    fn is_nan(self) -> bool {
        false
    }
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Element for $integer {
            type Wide = i128;

            fn widen(self) -> i128 {
                self.into()
            }

            fn narrow(wide: i128) -> Self {
                wide as Self
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, u8, u16, u32, u64);

macro_rules! floats {
    ($($float:ty: $nan:expr),*) => {$(
        impl Wide for $float {
            fn combine(self, other: Self, op: Op) -> Self {
                match op {
                    Op::Sum | Op::Avg => self + other,
                    Op::Prod => self * other,
                    _ if self.is_nan() || other.is_nan() => Self::NAN,
                    Op::Max => std::cmp::max_by(self, other, Self::total_cmp),
                    Op::Min => std::cmp::min_by(self, other, Self::total_cmp),
                }
            }

            fn divide(self, divisor: usize) -> Self {
                self / divisor as Self
            }

            fn is_nan(self) -> bool {
                Self::is_nan(self)
            }
        }

        impl Element for $float {
            type Wide = Self;

            fn widen(self) -> Self {
                self
            }

            fn narrow(wide: Self) -> Self {
                // Compare as integers, since the optimiser may substitute one NaN for another.
                let (bits, infinity) = (wide.to_bits(), Self::INFINITY.to_bits());
                Self::from_bits(if bits << 1 > infinity << 1 { $nan } else { bits })
            }
        }
    )*};
}
floats!(f32: 0x7fc0 << 16, f64: 0x7ff8 << 48);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Bf16(u16);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct F16(u16);

/// Drops the low `count` bits, rounding to even.
fn round_off(bits: u32, count: u32) -> u16 {
    ((bits + (1 << (count - 1)) - 1 + (bits >> count & 1)) >> count) as u16
}

impl Element for Bf16 {
    type Wide = f32;

    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    fn narrow(wide: f32) -> Self {
        Self(if wide.is_nan() { 0x7fc0 } else { round_off(wide.to_bits(), 16) })
    }
}

impl F16 {
    /// The reciprocal of the smallest subnormal.
    const STEPS: f32 = (1 << 24) as f32;
    /// The difference of the exponents' biases, in an `f32`'s bits.
    const REBIAS: u32 = (127 - 15) << 23;
}

impl Element for F16 {
    type Wide = f32;

    fn widen(self) -> f32 {
        let magnitude = match self.0 & 0x7fff {
            bits @ ..0x400 => f32::from(bits) / Self::STEPS,
            bits @ ..0x7c00 => f32::from_bits((u32::from(bits) << 13) + Self::REBIAS),
            0x7c00 => f32::INFINITY,
            _ => f32::NAN,
        };
        f32::from_bits(magnitude.to_bits() | u32::from(self.0 & 0x8000) << 16)
    }

    fn narrow(wide: f32) -> Self {
        let magnitude = match wide.abs() {
            it if it.is_nan() => return Self(0x7e00),
            it if it >= 65520.0 => 0x7c00,
            it if it * Self::STEPS < 1024.0 => (it * Self::STEPS).round_ties_even() as u16,
            it => round_off(it.to_bits() - Self::REBIAS, 13),
        };
        Self(magnitude | (wide.to_bits() >> 16) as u16 & 0x8000)
    }
}

/// An 8-bit float with `FRACTION` bits of fraction.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Fp8<const FRACTION: u32>(u8);

pub(crate) type E4M3 = Fp8<3>;
pub(crate) type E5M2 = Fp8<2>;

impl<const FRACTION: u32> Fp8<FRACTION> {
    const HAS_INFINITY: bool = FRACTION == 2;
    const GREATEST: u8 = if Self::HAS_INFINITY { 0x7b } else { 0x7e };
    const BIAS: u32 = (1 << (6 - FRACTION)) - 1;
    /// The reciprocal of the smallest subnormal.
    const STEPS: f32 = (1 << (Self::BIAS - 1 + FRACTION)) as f32;
    /// The difference of the exponents' biases, in an `f32`'s bits.
    const REBIAS: u32 = (127 - Self::BIAS) << 23;
}

impl<const FRACTION: u32> Element for Fp8<FRACTION> {
    type Wide = f32;

    fn widen(self) -> f32 {
        let magnitude = match self.0 & 0x7f {
            0x7c if Self::HAS_INFINITY => f32::INFINITY,
            bits if bits > Self::GREATEST => f32::NAN,
            bits if bits >> FRACTION == 0 => f32::from(bits) / Self::STEPS,
            bits => f32::from_bits((u32::from(bits) << (23 - FRACTION)) + Self::REBIAS),
        };
        f32::from_bits(magnitude.to_bits() | u32::from(self.0 & 0x80) << 24)
    }

    fn narrow(wide: f32) -> Self {
        let magnitude = match wide.abs() {
            it if it.is_nan() => return Self(if Self::HAS_INFINITY { 0x7e } else { 0x7f }),
            f32::INFINITY if Self::HAS_INFINITY => 0x7c,
            it if it >= Self(Self::GREATEST).widen() => Self::GREATEST,
            it if it < Self(1 << FRACTION).widen() => (it * Self::STEPS).round_ties_even() as u8,
            it => round_off(it.to_bits() - Self::REBIAS, 23 - FRACTION) as u8,
        };
        Self(magnitude | (wide.to_bits() >> 24) as u8 & 0x80)
    }
}
