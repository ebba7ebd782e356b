//! Elements of any type, given by their bits.

use comm::DataType::{self, *};
use comm::{bf16, f16};

/// The bits of a float's significand, the hidden one included. Integers have none.
pub(super) fn precision(dtype: DataType) -> Option<i32> {
    match dtype {
        F8E5M2 => Some(3),
        F8E4M3 => Some(4),
        Bf16 => Some(8),
        F16 => Some(11),
        F32 => Some(24),
        F64 => Some(53),
        _ => None,
    }
}

pub(super) fn is_fp8(dtype: DataType) -> bool {
    matches!(dtype, F8E4M3 | F8E5M2)
}

pub(super) fn is_signed(dtype: DataType) -> bool {
    !matches!(dtype, U8 | U16 | U32 | U64)
}

/// The type of the index that goes with a value of `dtype`.
pub(super) fn index_type(dtype: DataType) -> DataType {
    if dtype.size() == 4 { I32 } else { I64 }
}

pub(super) fn all_ones(dtype: DataType) -> u64 {
    u64::MAX >> (64 - 8 * dtype.size())
}

pub(super) fn to_integer(dtype: DataType, bits: u64) -> i128 {
    let is_negative = is_signed(dtype) && bits > all_ones(dtype) / 2;
    i128::from(bits) - if is_negative { 1 << (8 * dtype.size()) } else { 0 }
}

/// Wraps.
pub(super) fn from_integer(dtype: DataType, value: i128) -> u64 {
    value as u64 & all_ones(dtype)
}

pub(super) fn to_float(dtype: DataType, bits: u64) -> f64 {
    match dtype {
        F8E4M3 => match (if bits < 0x80 { 1.0 } else { -1.0 }, bits & 0x7f) {
            (_, 0x7f) => f64::NAN,
            (sign, steps @ ..8) => sign * steps as f64 / 512.0,
            (sign, normal) => sign * ((8 + normal % 8) << (normal / 8)) as f64 / 1024.0,
        },
        F8E5M2 => to_float(F16, bits << 8),
        F16 => f16::from_bits(bits as u16).to_f64_const(),
        Bf16 => bf16::from_bits(bits as u16).to_f64_const(),
        F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

/// Rounds to nearest even, by way of `f32` for the half types. There is only one NaN. The 8-bit
/// types saturate, except for the infinities of e5m2.
pub(super) fn from_float(dtype: DataType, value: f64) -> u64 {
    if let Some(precision) = precision(dtype).filter(|_| value.is_nan() && dtype != F8E4M3) {
        return (all_ones(dtype) / 2) >> (precision - 2) << (precision - 2);
    }
    match dtype {
        F8E4M3 if value.is_nan() => 0x7f,
        F8E4M3 | F8E5M2 if value.is_sign_negative() => 0x80 | from_float(dtype, -value),
        F8E5M2 if value.is_infinite() => 0x7c,
        F8E4M3 => to_fp8(value.min(448.0) * 512.0, 8),
        F8E5M2 => to_fp8(value.min(57344.0) * 65536.0, 4),
        F16 => f16::from_f32_const(value as f32).to_bits().into(),
        Bf16 => bf16::from_f32_const(value as f32).to_bits().into(),
        F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

/// The bits of the value nearest to `steps` times the smallest subnormal, in a format that has
/// `per_exponent` values with each exponent.
fn to_fp8(steps: f64, per_exponent: u64) -> u64 {
    let doublings = (steps as u64 / per_exponent).max(1).ilog2();
    let significand = (steps / f64::from(1 << doublings)).round_ties_even();
    u64::from(doublings) * per_exponent + significand as u64
}

const _: () = assert!(cfg!(target_endian = "little"));

pub(super) fn to_bytes(dtype: DataType, values: impl Iterator<Item = u64>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(values.size_hint().0 * dtype.size());
    values.for_each(|bits| bytes.extend_from_slice(&bits.to_le_bytes()[..dtype.size()]));
    bytes
}

pub(super) fn from_bytes(element: &[u8]) -> u64 {
    element.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

pub(super) fn show(dtype: DataType, element: &[u8]) -> String {
    if let Some(dtype) = dtype.indexed_value() {
        let (value, index) = element.split_at(dtype.size());
        return format!("{} at {}", show(dtype, value), show(index_type(dtype), index));
    }
    let bits = from_bytes(element);
    match precision(dtype) {
        Some(_) => format!("{:?} ({bits:#x})", to_float(dtype, bits)),
        None => to_integer(dtype, bits).to_string(),
    }
}
