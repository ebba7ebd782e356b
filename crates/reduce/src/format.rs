//! How values are loaded and stored. A number type stands for itself, and needs no conversion.

use std::marker::PhantomData;
use std::ops::Neg;

use bytemuck::{Pod, cast, cast_slice, pod_read_unaligned};
use iccl_core::{f8e4m3, f8e5m2};

use crate::isa::Isa;
use crate::kernel_loop::{Load, Store, map};

/// Implements [`Load`] with a conversion of one value.
macro_rules! load {
    ($format:ty, |$value:ident: $stored:ty| -> $lane:ty $convert:block) => {
        impl Load for $format {
            type Stored = $stored;
            type Lane = $lane;

            #[inline(always)]
            fn load<const N: usize>(_: impl Isa, values: [$stored; N]) -> [$lane; N] {
                map(values, |$value| $convert)
            }
        }
    };
}
pub(crate) use load;

/// Implements [`Store`] with a conversion of one lane.
macro_rules! store {
    (
        $format:ty, floats: $floats:literal,
        |$value:ident: $lane:ty, $ranks:pat_param| -> $stored:ty $convert:block
    ) => {
        impl Store<$lane> for $format {
            type Stored = $stored;
            const USES_FLOATS: bool = $floats;

            #[inline(always)]
            fn store<const N: usize>(_: impl Isa, lanes: [$lane; N], $ranks: u32) -> [$stored; N] {
                map(
                    lanes,
                    #[inline(always)]
                    |$value| $convert,
                )
            }
        }
    };
}
pub(crate) use store;

macro_rules! verbatim {
    ($($number:ty),*) => {$(
        load!($number, |value: $number| -> $number { value });
        store!($number, floats: false, |lane: $number, _| -> $number { lane });
    )*};
}
pub(crate) use verbatim;

verbatim!(i8, i16, i32, i64, u8, u16, u32, u64);

// CPUs disagree on the sign and payload of the NaN that an operation gives.
const F32_NAN: f32 = f32::from_bits(0x7fc0 << 16);
const F64_NAN: f64 = f64::from_bits(0x7ff8 << 48);

#[inline(always)]
fn canonical(lane: f32) -> f32 {
    if lane.is_nan() { F32_NAN } else { lane }
}

load!(f32, |value: f32| -> f32 { value });
load!(f64, |value: f64| -> f64 { value });
store!(f32, floats: true, |lane: f32, _| -> f32 { canonical(lane) });
store!(f64, floats: true, |lane: f64, _| -> f64 { if lane.is_nan() { F64_NAN } else { lane } });

/// `bf16` as `f32`, of which it is the high half.
pub(crate) struct Bf16;

load!(Bf16, |value: u16| -> f32 { f32::from_bits(u32::from(value) << 16) });
store!(Bf16, floats: true, |lane: f32, _| -> u16 {
    let bits = canonical(lane).to_bits();
    (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16
});

/// [`Bf16`] with the even values in the first half of the lanes and the odd ones in the second.
/// That takes no shuffles, and suits a kernel that both loads and stores this way.
pub(crate) struct Bf16Pairs;

impl Load for Bf16Pairs {
    type Stored = u16;
    type Lane = f32;

    #[inline(always)]
    fn load<const N: usize>(isa: impl Isa, values: [u16; N]) -> [f32; N] {
        if N == 1 {
            return Bf16::load(isa, values);
        }
        let mut lanes = [0.0; N];
        for pair in 0..N / 2 {
            let both: u32 = pod_read_unaligned(cast_slice(&values[2 * pair..][..2]));
            (lanes[pair], lanes[N / 2 + pair]) =
                (f32::from_bits(both << 16), f32::from_bits(both & !0xffff));
        }
        lanes
    }
}

impl Store<f32> for Bf16Pairs {
    type Stored = u16;
    const USES_FLOATS: bool = true;

    #[inline(always)]
    fn store<const N: usize>(isa: impl Isa, lanes: [f32; N], ranks: u32) -> [u16; N] {
        if N == 1 {
            return Bf16::store(isa, lanes, ranks);
        }
        let (mut kept, mut dropped) = ([0_u16; N], [0_u16; N]);
        for pair in 0..N / 2 {
            let (even, odd) = (lanes[pair].to_bits(), lanes[N / 2 + pair].to_bits());
            kept[2 * pair..][..2]
                .copy_from_slice(&cast::<u32, [u16; 2]>(even >> 16 | odd & !0xffff));
            dropped[2 * pair..][..2]
                .copy_from_slice(&cast::<u32, [u16; 2]>(even & 0xffff | odd << 16));
        }
        // A NaN that came from `bf16` or from arithmetic shows in the half that is kept.
        for (kept, dropped) in kept.iter_mut().zip(dropped) {
            let rounded = kept.wrapping_add(u16::from(dropped | *kept & 1 > 0x8000));
            *kept = if *kept & 0x7fff > 0x7f80 { 0x7fc0 } else { rounded };
        }
        kept
    }
}

/// `f16` as `f32`.
pub(crate) struct F16;

impl Load for F16 {
    type Stored = u16;
    type Lane = f32;

    #[inline(always)]
    fn load<const N: usize>(isa: impl Isa, values: [u16; N]) -> [f32; N] {
        isa.widen_f16(values)
    }
}

impl Store<f32> for F16 {
    type Stored = u16;
    const USES_FLOATS: bool = true;

    #[inline(always)]
    fn store<const N: usize>(isa: impl Isa, lanes: [f32; N], _: u32) -> [u16; N] {
        isa.narrow_f16(map(lanes, canonical))
    }
}

/// `f8e4m3` as `f32`, by way of the `f16` that has the same exponent and fraction. The biases of
/// the two differ by 8, so that is 256 times too small, for subnormals too.
pub(crate) struct F8E4M3;

impl Load for F8E4M3 {
    type Stored = i8;
    type Lane = f32;

    #[inline(always)]
    fn load<const N: usize>(isa: impl Isa, values: [i8; N]) -> [f32; N] {
        const TOP_OF_EXPONENT: u16 = 0x4000;
        let halves = map(values, |value| {
            let half = (value as u16) << 7 & !TOP_OF_EXPONENT;
            // Only the next value after a NaN carries into that bit, which makes the half a NaN.
            half | half.wrapping_add(1 << 7) & TOP_OF_EXPONENT
        });
        map(isa.widen_f16(halves), |lane| lane * 256.0)
    }
}

store!(F8E4M3, floats: true, |lane: f32, _| -> f8e4m3 { f8e4m3::from_f32(lane) });

/// `f8e5m2` as `f32`, by way of the `f16` of which it is the high half.
pub(crate) struct F8E5M2;

impl Load for F8E5M2 {
    type Stored = u8;
    type Lane = f32;

    #[inline(always)]
    fn load<const N: usize>(isa: impl Isa, values: [u8; N]) -> [f32; N] {
        isa.widen_f16(map(values, |value| u16::from(value) << 8))
    }
}

store!(F8E5M2, floats: true, |lane: f32, _| -> f8e5m2 { f8e5m2::from_f32(lane) });

/// A float with its sign flipped, so that a maximum can be computed as the cheaper minimum.
pub(crate) struct Negated<F>(PhantomData<F>);

impl<F: Pod + Neg<Output = F>> Load for Negated<F> {
    type Stored = F;
    type Lane = F;

    #[inline(always)]
    fn load<const N: usize>(_: impl Isa, values: [F; N]) -> [F; N] {
        map(values, F::neg)
    }
}

impl<F: Pod + Neg<Output = F> + Store<F>> Store<F> for Negated<F> {
    type Stored = F::Stored;
    const USES_FLOATS: bool = true;

    #[inline(always)]
    fn store<const N: usize>(isa: impl Isa, lanes: [F; N], ranks: u32) -> [F::Stored; N] {
        F::store(isa, map(lanes, F::neg), ranks)
    }
}

/// A float of 8 or 16 bits that has `NANS` NaNs of each sign, as an integer of the type `Bits` that
/// sorts in the same order, with every NaN above the numbers if `NAN_HIGH` and below them if not.
pub(crate) struct SortKey<Bits, const NANS: i16, const NAN_HIGH: bool>(PhantomData<Bits>);

macro_rules! sort_keys {
    ($($bits:ty),*) => {$(
        impl<const NANS: i16, const NAN_HIGH: bool> SortKey<$bits, NANS, NAN_HIGH> {
            /// The greatest number, which is infinity if the type has one.
            const TOP: $bits = <$bits>::MAX - NANS as $bits;
            const NAN: $bits = <$bits>::MAX - (NANS / 2) as $bits;
            /// NaNs sort at both ends. Adding this wraps those of one end around to the other.
            const ROTATION: $bits = (if NAN_HIGH { -NANS } else { NANS }) as $bits;

            /// Turns sign and magnitude into an integer of the same order, and back.
            #[inline(always)]
            fn flip_negative(bits: $bits) -> $bits {
                bits ^ (bits >> (<$bits>::BITS - 1) & <$bits>::MAX)
            }
        }

        impl<const NANS: i16, const NAN_HIGH: bool> Load for SortKey<$bits, NANS, NAN_HIGH> {
            type Stored = $bits;
            type Lane = $bits;

            #[inline(always)]
            fn load<const N: usize>(_: impl Isa, values: [$bits; N]) -> [$bits; N] {
                map(values, |bits| Self::flip_negative(bits).wrapping_add(Self::ROTATION))
            }
        }

        impl<const NANS: i16, const NAN_HIGH: bool> Store<$bits> for SortKey<$bits, NANS, NAN_HIGH> {
            type Stored = $bits;
            const USES_FLOATS: bool = false;

            #[inline(always)]
            fn store<const N: usize>(_: impl Isa, lanes: [$bits; N], _: u32) -> [$bits; N] {
                map(lanes, |key| {
                    let bits = Self::flip_negative(key.wrapping_sub(Self::ROTATION));
                    if bits & <$bits>::MAX > Self::TOP { Self::NAN } else { bits }
                })
            }
        }
    )*};
}

sort_keys!(i8, i16);
