//! A reference for the arithmetic that the library guarantees, one element at a time. It shares no
//! code with the library.

use std::cmp;

use comm::DataType::{self, F32, F64};
use comm::ReduceOp::{self, *};

use super::number::{
    all_ones, from_float, from_integer, index_type, is_fp8, is_signed, precision, to_float,
    to_integer,
};
use super::scaled::Scales;

/// Which ranks share a node.
pub(super) struct Nodes {
    /// By rank.
    pub labels: Vec<usize>,
    /// The ranks of each node, with the nodes ordered by their lowest rank.
    members: Vec<Vec<usize>>,
}

impl Nodes {
    pub(super) fn new(labels: Vec<usize>) -> Self {
        let mut members: Vec<Vec<usize>> = Vec::new();
        for (rank, label) in labels.iter().enumerate() {
            match members.iter_mut().find(|node| labels[node[0]] == *label) {
                Some(node) => node.push(rank),
                None => members.push(vec![rank]),
            }
        }
        Self { labels, members }
    }

    /// Reduces left to right within each node, then combines adjacent nodes in pairs, level by
    /// level.
    fn reduce_in_order<T: Clone>(
        &self,
        value: impl Fn(usize) -> T,
        combine: impl Fn(T, T) -> T,
    ) -> T {
        let left_to_right = |values: &mut dyn Iterator<Item = T>| {
            values.reduce(&combine).expect("no part is empty")
        };
        let node = |ranks: &Vec<usize>| left_to_right(&mut ranks.iter().map(|&rank| value(rank)));
        let mut level: Vec<_> = self.members.iter().map(node).collect();
        while level.len() > 1 {
            level = level.chunks(2).map(|pair| left_to_right(&mut pair.iter().cloned())).collect();
        }
        level.remove(0)
    }
}

/// The reduction of `column`, which has each rank's element.
pub(super) fn reduce(dtype: DataType, op: ReduceOp, column: &[u64], nodes: &Nodes) -> u64 {
    if column.is_empty() {
        return identity(dtype, op);
    }
    if precision(dtype).is_none() {
        let values = column.iter().map(|&bits| to_integer(dtype, bits));
        let result = match op {
            Sum => values.sum(),
            Prod => values.fold(1, i128::wrapping_mul),
            Max => values.fold(i128::MIN, i128::max),
            Min => values.fold(i128::MAX, i128::min),
            Avg => values.sum::<i128>() / column.len() as i128,
            And => values.fold(-1, |a, b| a & b),
            Or => values.fold(0, |a, b| a | b),
            Xor => values.fold(0, |a, b| a ^ b),
            _ => unimplemented!("the reference has no {op}"),
        };
        return from_integer(dtype, result);
    }
    // An operation on two `f32`s may be done in `f64` and then rounded: that gives the same bits.
    let round = |value: f64| if dtype == F64 { value } else { f64::from(value as f32) };
    let combine = |a: f64, b: f64| match op {
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        Sum | Avg => round(a + b),
        Prod => round(a * b),
        Max => cmp::max_by(a, b, f64::total_cmp),
        Min => cmp::min_by(a, b, f64::total_cmp),
        _ => unimplemented!("the reference has no {op}"),
    };
    let total = nodes.reduce_in_order(|rank| to_float(dtype, column[rank]), combine);
    from_float(dtype, if op == Avg { round(total / column.len() as f64) } else { total })
}

fn identity(dtype: DataType, op: ReduceOp) -> u64 {
    let greatest = i128::from(all_ones(dtype) >> u32::from(is_signed(dtype)));
    let (integer, float) = match op {
        Prod => (1, 1.0),
        Max => (!greatest, f64::NEG_INFINITY),
        Min => (greatest, f64::INFINITY),
        And => (-1, f64::NAN),
        _ => (0, 0.0),
    };
    if precision(dtype).is_some() { from_float(dtype, float) } else { from_integer(dtype, integer) }
}

/// The minimum or the maximum of `values` of `dtype`, and the lowest of `indices` that comes with it.
pub(super) fn reduce_indexed(
    dtype: DataType,
    op: ReduceOp,
    values: &[u64],
    indices: &[u64],
) -> [u64; 2] {
    let plain = |values: &[u64]| reduce(dtype, op, values, &Nodes::new(vec![0; values.len()]));
    let (result, index_type) = (plain(values), index_type(dtype));
    // Reducing a value alone gives every NaN the same bits.
    let winners = values.iter().zip(indices).filter(|&(&value, _)| plain(&[value]) == result);
    let lowest =
        winners.map(|(_, &index)| index).min_by_key(|&index| to_integer(index_type, index));
    [result, lowest.unwrap_or(identity(index_type, Min))]
}

/// The sum of `column`, with each rank's element multiplied by its scale.
pub(super) fn scaled_sum(dtype: DataType, column: &[u64], scales: &Scales, nodes: &Nodes) -> u64 {
    let pairs = column.iter().copied().zip(scales.column.iter().copied());
    if precision(dtype).is_none() {
        let products = pairs.map(|(bits, scale)| bits.wrapping_mul(scale));
        return from_integer(dtype, products.fold(0, u64::wrapping_add).into());
    }
    let wide = if dtype == F64 { F64 } else { F32 };
    let product = |(bits, scale)| to_float(dtype, bits) * to_float(scales.dtype, scale);
    let products = Vec::from_iter(pairs.map(|pair| from_float(wide, product(pair))));
    from_float(dtype, to_float(wide, reduce(wide, Sum, &products, nodes)))
}

/// How far another library's result for exact inputs may be from ours, if it may differ at all.
///
/// Only a mean of floats may. A library can round 1/n, each product by it and each partial sum,
/// and ours is rounded once. None is given 8-bit floats.
pub(super) fn foreign_bound(dtype: DataType, op: ReduceOp, column: &[u64]) -> Option<f64> {
    let rounding = 2_f64.powi(-precision(dtype).filter(|_| op == Avg && !is_fp8(dtype))?);
    let ranks = column.len() as f64;
    let magnitude = column.iter().map(|&bits| to_float(dtype, bits).abs()).sum::<f64>() / ranks;
    Some((ranks + 2.0) * rounding * magnitude)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_reduce_in_order_within_a_node_and_nodes_combine_in_pairs() {
        let order = |labels: &[usize]| {
            Nodes::new(labels.into())
                .reduce_in_order(|rank| rank.to_string(), |a, b| format!("({a} {b})"))
        };
        assert_eq!(order(&[0, 0, 0, 0]), "(((0 1) 2) 3)");
        assert_eq!(order(&[7, 2, 7, 2, 7]), "(((0 2) 4) (1 3))");
        assert_eq!(order(&[0, 1, 2]), "((0 1) 2)");
        assert_eq!(order(&[0, 1, 2, 3, 4, 5, 6]), "(((0 1) (2 3)) ((4 5) 6))");
    }
}
