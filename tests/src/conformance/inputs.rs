//! Generates the inputs of reductions. A column is one element's value on every rank.

use comm::DataType;
use comm::ReduceOp::{self, *};
use fastrand::Rng;

use super::number::{all_ones, from_float, from_integer, index_type, is_fp8, is_signed, precision};
use super::pick;

/// A column that shows a wrong order, an early rounding, an overflow or a mishandled special value.
pub(super) fn revealing(dtype: DataType, ranks: usize, rng: &mut Rng) -> Vec<u64> {
    match (precision(dtype), rng.u8(..8)) {
        (_, 0) => column(ranks, rng, |rng| special(dtype, rng)),
        (_, 1) => column(ranks, rng, |rng| rng.u64(..=all_ones(dtype))),
        // Odd numbers, whose product does not wrap to 0.
        (None, 2..5) => column(ranks, rng, |rng| rng.u64(..=all_ones(dtype)) | 1),
        (None, _) => column(ranks, rng, |rng| from_integer(dtype, rng.i128(-9..=9))),
        (Some(_), 2..5) => column(ranks, rng, |rng| float(dtype, rng.i32(-2..=2), rng)),
        // Half types are added as `f32`, so their order shows only where a large value absorbs a
        // small one before it is cancelled.
        (Some(_), _) => {
            let mut column = column(ranks, rng, |rng| float(dtype, rng.i32(-14..=-6), rng));
            let large = float(dtype, 14, rng);
            let opposite = large ^ (all_ones(dtype) / 2 + 1);
            for (value, large) in column.iter_mut().zip([large, opposite]) {
                *value = large;
            }
            rng.shuffle(&mut column);
            column
        }
    }
}

/// A column whose partial results all fit `dtype` exactly, in any order. It has no NaN and no -0.
///
/// Those of 8-bit floats fit only `f32`, so as to show if one is left to a library that rounds them.
pub(super) fn exact(dtype: DataType, op: ReduceOp, ranks: usize, rng: &mut Rng) -> Vec<u64> {
    let encode = |value: i128| match precision(dtype) {
        Some(_) => from_float(dtype, value as f64),
        None => from_integer(dtype, value),
    };
    let sign = |rng: &mut Rng| if is_signed(dtype) && rng.bool() { -1 } else { 1 };
    let mut column: Vec<_> = match (op, precision(dtype)) {
        _ if is_fp8(dtype) => (0..ranks)
            .map(|rank| if rank < 6 { float(dtype, rng.i32(-2..=2), rng) } else { encode(1) })
            .collect(),
        (Max | Min, Some(_)) => column(ranks, rng, |rng| float(dtype, rng.i32(-14..=14), rng)),
        (Max | Min | And | Or | Xor, None) => column(ranks, rng, |rng| rng.u64(..=all_ones(dtype))),
        (Prod, _) => (0..ranks)
            .map(|rank| encode(sign(rng) * if rank < 3 { rng.i128(1..=5) } else { 1 }))
            .collect(),
        (_, precision) => {
            let largest = precision.map_or(i128::from(all_ones(dtype) / 2), |bits| 1 << bits);
            // The shares add up to `largest`.
            let share = |rank| (largest + rank as i128) / ranks as i128;
            (0..ranks).map(|rank| encode(sign(rng) * rng.i128(0..=share(rank)))).collect()
        }
    };
    rng.shuffle(&mut column);
    column
}

/// The values of an indexed type, of which many tie, and their indices.
pub(super) fn indexed(dtype: DataType, ranks: usize, rng: &mut Rng) -> [Vec<u64>; 2] {
    let values = revealing(dtype, ranks, rng);
    [column(ranks, rng, |rng| pick(&values, rng)), revealing(index_type(dtype), ranks, rng)]
}

/// The scales of a scaled sum. Most of a float's are near 1, so that they hide no input.
pub(super) fn scales(dtype: DataType, ranks: usize, rng: &mut Rng) -> Vec<u64> {
    match (precision(dtype), rng.u8(..8)) {
        (None, _) | (_, 0) => revealing(dtype, ranks, rng),
        // With one scale for all, the large values of a revealing column still cancel.
        (_, 1..4) => vec![float(dtype, 0, rng); ranks],
        _ => column(ranks, rng, |rng| float(dtype, rng.i32(-2..=1), rng)),
    }
}

/// A column of 1 to 3 with either sign. Sums of the products of two such are exact in any order.
pub(super) fn small(dtype: DataType, ranks: usize, rng: &mut Rng) -> Vec<u64> {
    column(ranks, rng, |rng| {
        let value = rng.i128(1..=3) * if is_signed(dtype) && rng.bool() { -1 } else { 1 };
        match precision(dtype) {
            Some(_) => from_float(dtype, value as f64),
            None => from_integer(dtype, value),
        }
    })
}

fn column(ranks: usize, rng: &mut Rng, value: impl Fn(&mut Rng) -> u64) -> Vec<u64> {
    (0..ranks).map(|_| value(rng)).collect()
}

/// A float of either sign near `2^exponent`, with all of its precision in use.
fn float(dtype: DataType, exponent: i32, rng: &mut Rng) -> u64 {
    let sign = if rng.bool() { -1.0 } else { 1.0 };
    from_float(dtype, sign * (1.0 + rng.f64()) * 2_f64.powi(exponent))
}

/// Zero, the extremes and their neighbours, of either sign. As floats these are subnormals and NaNs.
fn special(dtype: DataType, rng: &mut Rng) -> u64 {
    let top = all_ones(dtype) / 2;
    let infinity = if precision(dtype).is_some() { from_float(dtype, f64::INFINITY) } else { 2 };
    let magnitude = pick(&[0, 0, 0, 1, infinity - 1, infinity, infinity + 1, top], rng);
    magnitude | if rng.bool() { top + 1 } else { 0 }
}

#[cfg(test)]
mod tests {
    use comm::DataType::*;

    use super::super::number::{to_float, to_integer};
    use super::super::reference::{Nodes, foreign_bound, reduce};
    use super::*;

    /// Asserts that `other` differs from a left fold in at least one of twenty revealing columns.
    fn assert_shows(dtype: DataType, op: ReduceOp, ranks: usize, other: impl Fn(&[u64]) -> u64) {
        let (mut rng, node) = (Rng::with_seed(1), Nodes::new(vec![0; ranks]));
        let columns = (0..1000).map(|_| revealing(dtype, ranks, &mut rng));
        let differing = columns.filter(|column| other(column) != reduce(dtype, op, column, &node));
        let differing = differing.count();
        assert!(differing >= 50, "{dtype} {op} on {ranks} ranks: only {differing} of 1000 differ");
    }

    #[test]
    fn another_order_gives_other_bits() {
        let sums = [F16, Bf16, F32, F64].map(|dtype| [(dtype, Sum), (dtype, Avg)]);
        for &(dtype, op) in sums.as_flattened().iter().chain(&[(F32, Prod), (F64, Prod)]) {
            for ranks in [3, 5, 8] {
                let node = Nodes::new(vec![0; ranks]);
                let reorders = [<[u64]>::reverse, |column: &mut [u64]| column.rotate_left(1)];
                for reorder in reorders {
                    assert_shows(dtype, op, ranks, |column| {
                        let mut column = column.to_vec();
                        reorder(&mut column);
                        reduce(dtype, op, &column, &node)
                    });
                }
            }
            for labels in [&[0, 0, 1, 1][..], &[0, 1, 0, 1], &[0, 1, 1, 1], &[0, 0, 1, 2, 2]] {
                let nodes = Nodes::new(labels.into());
                assert_shows(dtype, op, labels.len(), |column| reduce(dtype, op, column, &nodes));
            }
        }
    }

    /// Reduces like a library that keeps partial results in the element type.
    fn reduce_narrowly(dtype: DataType, op: ReduceOp, column: &[u64]) -> u64 {
        let pair = Nodes::new(vec![0; 2]);
        column.iter().copied().reduce(|a, b| reduce(dtype, op, &[a, b], &pair)).unwrap()
    }

    #[test]
    fn rounding_partial_results_gives_other_bits() {
        for dtype in [F8E4M3, F8E5M2, F16, Bf16] {
            for op in [Sum, Prod] {
                assert_shows(dtype, op, 3, |column| reduce_narrowly(dtype, op, column));
            }
        }
    }

    #[test]
    fn exact_columns_allow_any_order_and_precision() {
        let mut rng = Rng::with_seed(1);
        let types = Vec::from_iter(DataType::ALL.iter().copied().filter(|&it| !is_fp8(it)));
        for _ in 0..5000 {
            let (dtype, op) = (pick(&types, &mut rng), pick(ReduceOp::ALL, &mut rng));
            let ranks = pick(&[1, 2, 3, 5, 8, 300], &mut rng);
            let mut column = exact(dtype, op, ranks, &mut rng);
            let ours = reduce(dtype, op, &column, &Nodes::new(vec![0; ranks]));
            rng.shuffle(&mut column);
            if let Some(bound) = foreign_bound(dtype, op, &column) {
                let share = to_float(dtype, from_float(dtype, 1.0 / ranks as f64));
                let scale = |bits: &u64| from_float(dtype, to_float(dtype, *bits) * share);
                let theirs = reduce_narrowly(dtype, Sum, &Vec::from_iter(column.iter().map(scale)));
                assert!((to_float(dtype, theirs) - to_float(dtype, ours)).abs() <= bound);
            } else if op == Avg {
                let sum = to_integer(dtype, reduce_narrowly(dtype, Sum, &column));
                assert_eq!(from_integer(dtype, sum / ranks as i128), ours);
            } else {
                assert_eq!(reduce_narrowly(dtype, op, &column), ours, "{dtype} {op} {column:?}");
            }
        }
    }
}
