//! The 8-bit floats, whose values and pairs of values are few enough to try in full.

use iccl_core::DataType::{self, F8E4M3, F8E5M2, F32};
use iccl_core::ReduceOp::Sum;
use iccl_core::{f8e4m3, f8e5m2};
use iccl_reduce::Form::{Element, Partial};
use iccl_reduce::Kernels;

use crate::buffers::{Case, Values};
use crate::reference::{from_float, to_float};

/// A type, and the conversions that its Rust type offers to programs.
type Conversions = (DataType, fn(u8) -> f32, fn(f32) -> u8);

const TYPES: [Conversions; 2] = [
    (F8E4M3, |bits| f8e4m3::from_bits(bits).to_f32(), |value| f8e4m3::from_f32(value).to_bits()),
    (F8E5M2, |bits| f8e5m2::from_bits(bits).to_f32(), |value| f8e5m2::from_f32(value).to_bits()),
];

pub(crate) fn every_value_widens_exactly(kernels: Kernels) {
    for (dtype, widen, _) in TYPES {
        let widened =
            Case::new(kernels, dtype, Sum).run(Element, Partial, &[(0..256).collect()], 1);
        for (bits, float) in (0..=u8::MAX).zip(widened) {
            let expected = from_float(F32, to_float(dtype, bits.into()));
            assert_eq!(float, expected.into(), "{dtype} {bits:x}");
            assert_eq!(from_float(F32, widen(bits).into()), expected, "{dtype} {bits:x}");
        }
    }
}

/// Tries the `f32`s at and next to every value and every midpoint of two, at every exponent.
pub(crate) fn floats_round_to_nearest_even_and_saturate(kernels: Kernels) {
    let floats: Values =
        (0..1 << 13).flat_map(|high| [0, 1, 0x7_ffff].map(|low| high << 19 | low)).collect();
    let inputs = [floats];
    for (dtype, _, narrow) in TYPES {
        let rounded = Case::new(kernels, dtype, Sum).run(Partial, Element, &inputs, 1);
        for (&float, bits) in inputs[0].iter().zip(rounded) {
            let value = f32::from_bits(float as u32);
            let expected = from_float(dtype, value.into());
            assert_eq!(
                (bits as u64, narrow(value).into()),
                (expected, expected),
                "{dtype} {value}"
            );
        }
    }
}

pub(crate) fn every_pair_matches_the_reference(kernels: Kernels) {
    let pairs = [0, 8].map(|shift| (0..1 << 16).map(|pair| pair >> shift & 0xff).collect());
    Case::all(kernels).filter(|case| case.dtype.is_fp8()).for_each(|case| case.check(&pairs));
}
