//! Which types and operators go together, and short cases for those that suit only some.

use comm::DataType::{self, *};
use comm::ReduceOp::{self, *};
use comm::{Indexed, op};
use fastrand::Rng;
use iccl_core::OpKind::{self, ExclusiveScan};

use super::cases::{CollectiveSpec, run_alone};
use super::collective::{Collective, forms};
use super::number::precision;
use super::{Checked, Suite, expect_eq, pick};

pub(super) type Arithmetic = (DataType, ReduceOp);

/// The bitwise operators on every integer, and the minimum and maximum of every indexed type.
pub(super) fn special() -> impl Iterator<Item = Arithmetic> {
    let integers = DataType::ALL.iter().filter(|&&dtype| precision(dtype).is_none());
    let bitwise = integers.flat_map(|&dtype| [And, Or, Xor].map(|op| (dtype, op)));
    bitwise.chain(DataType::INDEXED.iter().flat_map(|&dtype| [(dtype, Max), (dtype, Min)]))
}

/// Every type of number with each operator of `kind` that suits them all.
pub(super) fn common(kind: OpKind) -> impl Iterator<Item = Arithmetic> {
    let ops = if kind.is_reduction() { ReduceOp::ALL } else { &[Sum] };
    let all = DataType::ALL.iter().flat_map(move |&dtype| ops.iter().map(move |&op| (dtype, op)));
    all.filter(move |&(_, op)| !(kind.is_scan() && op == Avg))
}

pub(super) fn any(kind: OpKind, rng: &mut Rng) -> Arithmetic {
    pick(&Vec::from_iter(common(kind).chain(special())), rng)
}

/// A short reduction, in any form, by each bitwise operator and of each width of integer, and both
/// of each indexed type.
pub(super) fn bitwise_and_indexed(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let bitwise = [(I8, And), (U16, Or), (U32, Xor), (I64, pick(ReduceOp::BITWISE, rng))];
    let indexed = special().filter(|(dtype, _)| DataType::INDEXED.contains(dtype));
    let mut all = bitwise.into_iter().chain(indexed);
    all.try_for_each(|arithmetic| run_short(OpKind::is_reduction, arithmetic, suite, rng))
}

/// Scans with answers that are written by hand, and a short exclusive one by each operator.
pub(super) fn scans(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let (comm, rank) = (suite.comm, suite.comm.rank());
    // Only from left to right is the 1 absorbed by 1e8, and the 2 not.
    let own = [[1e8_f32, 1.0, -1e8, 2.0].get(rank).copied().unwrap_or(0.0)];
    let (mut through, mut before) = ([f32::NAN], [f32::NAN]);
    let mut best = [Indexed { value: (rank / 2) as f64, index: -(rank as i64) }];
    let mut group = comm.group();
    group.add(op::scan(&own, &mut through, Sum))?;
    group.add(op::exclusive_scan(&own, &mut before, Sum))?;
    group.add(op::exclusive_scan_in_place(&mut best, Max))?;
    group.run()?;
    let sum_of = |ranks: usize| [0.0_f32, 1e8, 1e8, 0.0, 2.0][ranks.min(4)].to_bits();
    expect_eq("the sum through this rank", through[0].to_bits(), sum_of(rank + 1))?;
    expect_eq("the sum before this rank", before[0].to_bits(), sum_of(rank))?;
    let (value, index) = match rank.checked_sub(1) {
        Some(last) => ((last / 2) as f64, -(last as i64)),
        None => (f64::NEG_INFINITY, i64::MAX),
    };
    expect_eq("the maximum before this rank", best, [Indexed { value, index }])?;

    [Sum, Prod, Max, Min, And, Or, Xor].into_iter().try_for_each(|op| {
        let all = common(ExclusiveScan).chain(special());
        let arithmetic = pick(&Vec::from_iter(all.filter(|it| it.1 == op)), rng);
        run_short(|kind| kind == ExclusiveScan, arithmetic, suite, rng)
    })
}

fn run_short(
    is_wanted: fn(OpKind) -> bool,
    arithmetic: Arithmetic,
    suite: &Suite<'_>,
    rng: &mut Rng,
) -> Checked {
    let forms = Vec::from_iter(forms().into_iter().filter(|form| is_wanted(form.kind)));
    let any = CollectiveSpec::any(pick(&forms, rng));
    let drawn = CollectiveSpec { arithmetic: Some(arithmetic), ..any }.draw(suite, rng);
    run_alone(&Collective { count: rng.usize(1..300), ..drawn }, suite, rng)
}
