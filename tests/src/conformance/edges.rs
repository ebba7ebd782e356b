//! Cases with hand-written answers, so that they hold even if the reference is wrong.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use comm::DataType::{self, *};
use comm::ReduceOp::{self, *};
use comm::{Blocks, Untyped, op};
use fastrand::Rng;

use super::call::Form;
use super::cases::{CollectiveSpec, run_alone};
use super::collective::{Collective, forms};
use super::number::{all_ones, from_float, from_integer, precision};
use super::{Checked, Suite, counts, expect_eq, pick};

/// A reduction of one value on each rank, and its result.
type Known = (DataType, ReduceOp, Vec<u64>, u64);

/// The results on which libraries are known to differ.
pub(super) fn known_results(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let size = suite.comm.size();
    let mut known = extremes(size, rng);
    known.extend(fp8_results(size));
    if !suite.options.foreign_arithmetic {
        known.extend(wide_partial_results(size));
        known.extend(nan_and_zero(size, suite.options.full, rng));
    }
    let combines_all = |form: &Form| form.kind.is_reduction() && !form.kind.is_scan();
    let forms: Vec<_> = forms().into_iter().filter(combines_all).collect();
    let check = |(dtype, op, column, result): Known, count, rng: &mut Rng| {
        let spec = CollectiveSpec {
            arithmetic: Some((dtype, op)),
            count,
            ..CollectiveSpec::any(pick(&forms, rng))
        };
        let drawn = spec.draw(suite, rng);
        let count = drawn.count.max(2);
        run_alone(&Collective { given: Some((column, result)), count, ..drawn }, suite, rng)
    };
    known.into_iter().try_for_each(|known| check(known, None, rng))?;

    // At every count, the 1 is absorbed by 1e8 before that is cancelled.
    let labels = &suite.nodes.labels;
    if size >= 3 && labels[0] == labels[1] && !suite.options.foreign_arithmetic {
        let column = padded(&[1e8, 1.0, -1e8], 0.0, size, |value| from_float(F32, value));
        for count in counts::interesting(forms[0].kind, suite) {
            check((F32, Sum, column.clone(), 0), Some(count), rng)?;
        }
    }
    Ok(())
}

/// `first` on the first ranks, and `rest` on the others.
fn padded<T: Copy>(first: &[T], rest: T, size: usize, encode: impl Fn(T) -> u64) -> Vec<u64> {
    (0..size).map(|rank| encode(first.get(rank).copied().unwrap_or(rest))).collect()
}

/// `odd` on `rank`, and `rest` on the others.
fn odd_one_out(odd: u64, rank: usize, rest: u64, size: usize) -> Vec<u64> {
    (0..size).map(|other| if other == rank { odd } else { rest }).collect()
}

fn extremes(size: usize, rng: &mut Rng) -> Vec<Known> {
    let pair = |dtype| {
        let top = all_ones(dtype);
        [(Max, top, 0), (Min, 0, top)].map(|(op, winner, rest)| {
            (dtype, op, odd_one_out(winner, rng.usize(..size), rest, size), winner)
        })
    };
    [U8, U16, U32, U64].map(pair).concat()
}

/// These hold under any library, since none is given the arithmetic of 8-bit floats.
fn fp8_results(size: usize) -> Vec<Known> {
    let sum =
        |dtype, first: &[u64], result| (dtype, Sum, padded(first, 0, size, u64::from), result);
    let mut known = vec![
        // 448 saturates, and so does -57344. An infinity stays.
        (F8E4M3, Sum, vec![0x7e; size], 0x7e),
        (F8E5M2, Sum, vec![0xfb; size], 0xfb),
        sum(F8E5M2, &[0x7c, 0xfb], 0x7c),
    ];
    // 16 + 1 + 1 is 18, although 16 + 1 rounds to 16.
    known.extend((size >= 3).then(|| sum(F8E4M3, &[0x58, 0x38, 0x38], 0x59)));
    known
}

fn wide_partial_results(size: usize) -> Vec<Known> {
    let bf16 = |value| from_float(Bf16, value);
    // An even number of ones, since bf16 steps by 2 above 256.
    let ones = (size - 1).min(256) / 2 * 2;
    let mut small_terms = padded(&vec![1.0; ones + 1], 0.0, size, bf16);
    small_terms[0] = bf16(256.0);
    let same = |dtype, bits| (dtype, Avg, vec![bits; size], bits);
    let i32 = |value| from_integer(I32, value);
    vec![
        (Bf16, Sum, small_terms, bf16(256.0 + ones as f64)),
        same(F16, from_float(F16, 60000.0)),
        same(I8, 100),
        same(I64, (1 << 53) + 1),
        same(U64, u64::MAX),
        // On two ranks, -3 and 0.
        (I32, Avg, padded(&[1 - 2 * size as i128], 0, size, i32), i32(-1)),
    ]
}

fn nan_and_zero(size: usize, on_every_rank: bool, rng: &mut Rng) -> Vec<Known> {
    let mut known = Vec::new();
    for &dtype in DataType::ALL.iter().filter(|&&dtype| precision(dtype).is_some()) {
        let [nan, one, zero, minus_zero] = [f64::NAN, 1.0, 0.0, -0.0].map(|x| from_float(dtype, x));
        let nans = ReduceOp::ALL.iter().map(|&op| (op, all_ones(dtype), one, nan));
        let zeros = [(Max, zero, minus_zero, zero), (Min, minus_zero, zero, minus_zero)];
        for (op, odd, rest, result) in nans.chain(zeros) {
            let rank = rng.usize(..size);
            let ranks = if on_every_rank { 0..size } else { rank..rank + 1 };
            known.extend(ranks.map(|rank| (dtype, op, odd_one_out(odd, rank, rest, size), result)));
        }
    }
    known
}

/// Ranks report that they have passed a barrier, which must not happen before the last one enters.
pub(super) fn late_barrier(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let (comm, late) = (suite.comm, rng.usize(..suite.comm.size()));
    if comm.rank() != late {
        comm.barrier()?;
        return Ok(comm.send(&[0_u8], late, 0)?);
    }
    let others = (0..comm.size()).filter(|&rank| rank != late);
    let reports = others.map(|rank| comm.start(op::recv([0_u8], rank, 0)));
    let reports = reports.collect::<Result<Vec<_>, _>>()?;
    thread::sleep(Duration::from_millis(30));
    let early = reports.iter().filter(|report| report.is_done()).count();
    comm.barrier()?;
    reports.into_iter().try_for_each(|report| report.wait().map(drop))?;
    expect_eq("the number of ranks that left early", early, 0)
}

/// Blocks that are only read may share elements.
pub(super) fn overlapping_inputs(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let (comm, rank, size) = (suite.comm, suite.comm.rank(), suite.comm.size());
    let input = Vec::from_iter(0..size as i32 + 1);
    let overlapping = Blocks::with_offsets(&vec![2; size], &Vec::from_iter(0..size))?;
    let own = [rank as i32, rank as i32 + 1];

    let mut output = [-1; 2];
    comm.scatter_v(&input, &overlapping, &mut output, rng.usize(..size))?;
    expect_eq("the scattered block", output, own)?;
    comm.reduce_scatter_v(&input, &overlapping, &mut output, Sum)?;
    expect_eq("the reduced block", output, own.map(|value| value * size as i32))?;
    let mut output = vec![-1; 2 * size];
    comm.all_to_all_v(&input, &overlapping, &mut output, &Blocks::packed(&vec![2; size])?)?;
    expect_eq("the exchanged blocks", output, own.repeat(size))
}

/// Calls return the buffers that they own, and a call whose request is dropped still takes part.
pub(super) fn owned_buffers(suite: &Suite<'_>, _: &mut Rng) -> Checked {
    let (comm, rank, size) = (suite.comm, suite.comm.rank(), suite.comm.size());
    let own: Arc<[u16]> = Arc::new([rank as u16]);
    let gathered = comm.start(op::all_gather(own, Box::<[u16]>::from(vec![0; size])))?;
    let ones = Untyped::new(1_u32.to_ne_bytes(), U32)?;
    let counted = comm.start(op::all_reduce_in_place(ones, Sum))?;
    let detached = comm.start(op::all_reduce_in_place(vec![rank as i64; 100_000], Max))?;
    if rank.is_multiple_of(2) {
        drop(detached);
    } else {
        expect_eq("the maximum's arrival", detached.wait()? == [size as i64 - 1; 100_000], true)?;
    }
    expect_eq("the count", u32::from_ne_bytes(counted.wait()?.into_inner()), size as u32)?;
    expect_eq("the ranks", gathered.wait()?.1, (0..size as u16).collect())
}
