//! The arithmetic, one value at a time and in the plainest terms. Values are given by their bits.

use std::sync::LazyLock;

use half::{bf16, f16};
use iccl_core::DataType::{self, *};
use iccl_core::ReduceOp::{self, *};

/// Reduces each node's values, reduces those results, and finishes for `ranks` ranks.
pub(crate) fn reduce(dtype: DataType, op: ReduceOp, nodes: &[Vec<u64>], ranks: usize) -> u128 {
    if dtype.is_float() {
        let total = reduce_nodes(
            nodes,
            |bits| to_float(dtype, bits),
            |a, b| combine_floats(dtype, op, a, b),
        );
        let result = match (op, dtype) {
            (Avg | WrappingAvg, F64) => total / ranks as f64,
            (Avg | WrappingAvg, _) => f64::from(total as f32 / ranks as f32),
            _ => total,
        };
        from_float(dtype, result).into()
    } else {
        let total = reduce_nodes(
            nodes,
            |bits| to_integer(dtype, bits),
            |a, b| match op {
                Prod => a.wrapping_mul(b),
                Max => a.max(b),
                Min => a.min(b),
                And => a & b,
                Or => a | b,
                Xor => a ^ b,
                _ => a + b,
            },
        );
        let result = match op {
            Avg => total / ranks as i128,
            WrappingAvg => to_integer(dtype, total as u64 & all_ones(dtype)) / ranks as i128,
            _ => total,
        };
        result as u128 & u128::from(all_ones(dtype))
    }
}

fn reduce_nodes<T>(
    nodes: &[Vec<u64>],
    decode: impl Fn(u64) -> T,
    combine: impl Fn(T, T) -> T,
) -> T {
    let reduce_node =
        |node: &Vec<u64>| node.iter().map(|&bits| decode(bits)).reduce(&combine).unwrap();
    nodes.iter().map(reduce_node).reduce(&combine).unwrap()
}

fn combine_floats(dtype: DataType, op: ReduceOp, a: f64, b: f64) -> f64 {
    match (op, dtype) {
        (Max | Min, _) if a.is_nan() || b.is_nan() => f64::NAN,
        (Max, _) => std::cmp::max_by(a, b, f64::total_cmp),
        (Min, _) => std::cmp::min_by(a, b, f64::total_cmp),
        (Prod, F64) => a * b,
        (Prod, _) => f64::from(a as f32 * b as f32),
        (_, F64) => a + b,
        _ => f64::from(a as f32 + b as f32),
    }
}

pub(crate) fn all_ones(dtype: DataType) -> u64 {
    u64::MAX >> (64 - 8 * dtype.size())
}

pub(crate) fn to_integer(dtype: DataType, bits: u64) -> i128 {
    match dtype {
        I8 => (bits as i8).into(),
        I16 => (bits as i16).into(),
        I32 => (bits as i32).into(),
        I64 => (bits as i64).into(),
        _ => (bits & all_ones(dtype)).into(),
    }
}

pub(crate) fn to_float(dtype: DataType, bits: u64) -> f64 {
    match dtype {
        F8E4M3 | F8E5M2 if bits & 0x80 != 0 => -to_float(dtype, bits & 0x7f),
        F8E4M3 | F8E5M2 => match finite_fp8(dtype).get(bits as usize) {
            Some(&value) => value,
            None if bits == 0x7c => f64::INFINITY,
            None => f64::NAN,
        },
        F16 => f16::from_bits(bits as u16).to_f64_const(),
        Bf16 => bf16::from_bits(bits as u16).to_f32_const().into(),
        F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

pub(crate) fn from_float(dtype: DataType, value: f64) -> u64 {
    match dtype {
        F8E4M3 if value.is_nan() => 0x7f,
        F8E5M2 if value.is_nan() => 0x7e,
        F16 if value.is_nan() => 0x7e00,
        Bf16 if value.is_nan() => 0x7fc0,
        F32 if value.is_nan() => 0x7fc0_0000,
        _ if value.is_nan() => 0x7ff8_0000_0000_0000,
        F8E4M3 | F8E5M2 if value.is_sign_negative() => 0x80 | from_float(dtype, -value),
        F8E5M2 if value.is_infinite() => 0x7c,
        F8E4M3 | F8E5M2 => nearest(finite_fp8(dtype), value) as u64,
        F16 => f16::from_f32_const(value as f32).to_bits().into(),
        Bf16 => bf16::from_f32_const(value as f32).to_bits().into(),
        F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

/// The finite values of an 8-bit float from +0 up, which their bits index.
fn finite_fp8(dtype: DataType) -> &'static [f64] {
    fn list(count: i32, steps: i32, bias: i32) -> Vec<f64> {
        let value = |bits: i32| match (bits / steps, f64::from(bits % steps) / f64::from(steps)) {
            (0, fraction) => fraction * 2_f64.powi(1 - bias),
            (exponent, fraction) => (1.0 + fraction) * 2_f64.powi(exponent - bias),
        };
        (0..count).map(value).collect()
    }
    static LISTS: LazyLock<[Vec<f64>; 2]> = LazyLock::new(|| [list(0x7f, 8, 7), list(0x7c, 4, 15)]);
    &LISTS[usize::from(dtype == F8E5M2)]
}

/// The index of the nearest of the ascending `values`, or the even index of two that are as near.
fn nearest(values: &[f64], value: f64) -> usize {
    let above = values.partition_point(|&it| it <= value).min(values.len() - 1);
    let middle = (values[above - 1] + values[above]) / 2.0;
    if value > middle || value == middle && above.is_multiple_of(2) { above } else { above - 1 }
}

/// Zeros, extremes and the values next to them, of both signs. For floats also the smallest and
/// largest subnormals, infinity, and quiet and signalling NaNs with payloads.
pub(crate) fn special_values(dtype: DataType) -> Vec<u64> {
    let top = all_ones(dtype) >> 1;
    let mut magnitudes = vec![0, 1, 2, 3, top >> (4 * dtype.size() - 1), top - 1, top];
    if dtype.is_float() {
        let [one, infinity, nan] = [1.0, f64::INFINITY, f64::NAN].map(|x| from_float(dtype, x));
        let normal = from_float(dtype, 2.0) - one;
        magnitudes.extend([
            normal - 1,
            normal,
            one,
            one + 1,
            infinity - 1,
            infinity,
            infinity + 1,
            nan,
        ]);
    }
    magnitudes.into_iter().flat_map(|bits| [bits, bits | (top + 1)]).collect()
}
