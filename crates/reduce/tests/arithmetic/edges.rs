//! Chosen values, and the ranges that are small enough to try in full.

use std::ptr;

use iccl_core::DataType::*;
use iccl_core::MAX_RANKS;
use iccl_core::ReduceOp::*;
use iccl_reduce::Form::{Element, Partial};
use iccl_reduce::{Kernels, MAX_PARTIAL_SIZE, partial_size};

use crate::buffers::{Case, Values};
use crate::reference::{all_ones, from_float, special_values, to_float, to_integer};

/// Long enough for every size of tile on every instruction set.
const ALL_TILES: usize = 256 + 16 + 1;

pub(crate) fn worked_examples(kernels: Kernels) {
    let check = |dtype, op, operands: Vec<u64>, expected: u64| {
        let inputs: Vec<_> = operands.iter().map(|&bits| vec![bits.into(); ALL_TILES]).collect();
        let result = Case::new(kernels, dtype, op).run(Element, Element, &inputs, inputs.len());
        assert_eq!(result, [expected.into(); ALL_TILES], "{dtype} {op} of {operands:x?}");
    };
    let floats = |dtype, op, operands: &[f64], expected| {
        let bits = |value: &f64| from_float(dtype, *value);
        check(dtype, op, operands.iter().map(bits).collect(), bits(&expected));
    };
    let integers = |dtype, op, operands: &[i64], expected| {
        let bits = |value: &i64| *value as u64 & all_ones(dtype);
        check(dtype, op, operands.iter().map(bits).collect(), bits(&expected));
    };
    floats(Bf16, Sum, &[256.0, 1.0, 1.0, 1.0, 1.0], 260.0);
    floats(F16, Avg, &[60000.0, 60000.0], 60000.0);
    floats(F32, Sum, &[1e8, 1.0, -1e8], 0.0);
    floats(F32, Sum, &[1e8, -1e8, 1.0], 1.0);
    floats(F8E4M3, Sum, &[16.0, 1.0, 1.0, 1.0, 1.0], 20.0);
    floats(F8E4M3, Sum, &[448.0, 448.0, -448.0, -416.0], 32.0);
    floats(F8E5M2, Avg, &[57344.0, 57344.0], 57344.0);
    // Overflow saturates, but an infinity stays.
    check(F8E4M3, Sum, vec![0x7e, 0x7e], 0x7e);
    check(F8E4M3, Prod, vec![0xfe; 17], 0xfe);
    check(F8E5M2, Sum, vec![0xfb, 0xfb], 0xfb);
    check(F8E5M2, Sum, vec![0x7c, 0xfb], 0x7c);
    for dtype in [F8E4M3, F8E5M2, F16, Bf16, F32, F64] {
        floats(dtype, Sum, &[-0.0, -0.0], -0.0);
        floats(dtype, Min, &[0.0, -0.0, 0.0], -0.0);
        floats(dtype, Max, &[-0.0, 0.0, -0.0], 0.0);
        floats(dtype, Max, &[1.0, f64::NAN, 2.0], f64::NAN);
        if dtype != F8E4M3 {
            floats(dtype, Sum, &[f64::INFINITY, f64::NEG_INFINITY], f64::NAN);
        }
    }
    integers(I8, Avg, &[100, 100], 100);
    integers(I8, WrappingAvg, &[100, 100], -28);
    integers(I8, Sum, &[100, 100], -56);
    integers(I64, Avg, &[(1 << 53) + 1; 2], (1 << 53) + 1);
    for dtype in [I8, I16, I32, I64] {
        integers(dtype, Avg, &[-3, 0], -1);
    }
    for dtype in [U8, U16, U32, U64] {
        check(dtype, Min, vec![0, all_ones(dtype)], 0);
        check(dtype, Max, vec![0, all_ones(dtype)], all_ones(dtype));
    }
}

/// Two inputs that hold every pair of special values.
pub(crate) fn special_pairs(case: Case) -> [Values; 2] {
    let values: Values = special_values(case.dtype).into_iter().map(u128::from).collect();
    let left = values.iter().flat_map(|&value| vec![value; values.len()]).collect();
    [left, values.repeat(values.len())]
}

pub(crate) fn pairs_of_special_values(kernels: Kernels) {
    for case in Case::all(kernels) {
        let inputs = special_pairs(case);
        case.check(&inputs);
        // Alone, a pair takes the scalar path.
        for (&left, &right) in inputs[0].iter().zip(&inputs[1]) {
            case.check(&[vec![left], vec![right]]);
        }
    }
}

pub(crate) fn every_count_up_to_two_tiles(kernels: Kernels) {
    for case in Case::all(kernels) {
        for count in 0..=2 * ALL_TILES / case.dtype.size() {
            let ramp = |step: u128| (0..count as u128).map(|at| at * step % 251).collect();
            Case { in_place: Some(count), ..case }.check(&[ramp(3), ramp(5)]);
        }
    }
}

/// A kernel works on the two halves of such inputs in turn, with an even or odd number of tiles.
pub(crate) fn large_counts(kernels: Kernels) {
    for dtype in [U8, Bf16, F32, F64] {
        for bytes in [16 << 10, (16 << 10) + 64 + 24, (16 << 10) + 128 + 24, (16 << 10) + 256] {
            let count = bytes / dtype.size();
            let ramp = |step: u128| (0..count as u128).map(|at| at * step % 251).collect();
            let case = Case { in_place: Some(count), ..Case::new(kernels, dtype, Sum) };
            case.check(&[ramp(3), ramp(5)]);
        }
    }
}

pub(crate) fn no_elements_need_no_buffers(kernels: Kernels) {
    for Case { dtype, op, .. } in Case::all(kernels) {
        assert!((dtype.size()..=MAX_PARTIAL_SIZE).contains(&partial_size(dtype, op)));
        for (from, to) in
            [(Element, Element), (Element, Partial), (Partial, Element), (Partial, Partial)]
        {
            // SAFETY: with a count of 0, any pointer will do.
            unsafe {
                kernels.get(dtype, op, from, to).run(ptr::null_mut(), &[ptr::null(); 2], 0, 2)
            };
        }
    }
}

pub(crate) fn every_half_widens_exactly(kernels: Kernels) {
    for dtype in [F16, Bf16] {
        let widened =
            Case::new(kernels, dtype, Sum).run(Element, Partial, &[(0..1 << 16).collect()], 1);
        for (half, float) in (0..).zip(widened) {
            assert_eq!(float, from_float(F32, to_float(dtype, half)).into(), "{dtype} {half:x}");
        }
    }
}

/// Tries the `f32`s at and next to every half and every midpoint of two, at every exponent.
pub(crate) fn halves_round_to_nearest_even(kernels: Kernels) {
    let floats: Values =
        (0..1 << 20).flat_map(|high| [0, 1, 0xfff].map(|low| high << 12 | low)).collect();
    for dtype in [F16, Bf16] {
        for floats in floats.chunks(1 << 12) {
            let halves =
                Case::new(kernels, dtype, Sum).run(Partial, Element, &[floats.to_vec()], 1);
            for (&float, half) in floats.iter().zip(halves) {
                assert_eq!(
                    half,
                    from_float(dtype, to_float(F32, float as u64)).into(),
                    "{dtype} of {float:x}"
                );
            }
        }
    }
}

pub(crate) fn every_half_is_ordered(kernels: Kernels) {
    for (dtype, op) in [(F16, Min), (F16, Max), (Bf16, Min), (Bf16, Max)] {
        for distance in [1, 0x8000, 0x3039] {
            let others = (0..1 << 16).map(|half| (half + distance) & 0xffff).collect();
            Case::new(kernels, dtype, op).check(&[(0..1 << 16).collect(), others]);
        }
    }
}

/// All ranks but the last hold one value, and the last holds the same, one more or one less. That
/// puts the mean on an integer or as near to one as it can be, where a division errs first.
pub(crate) fn integer_means_are_exact_for_every_number_of_ranks(kernels: Kernels) {
    for dtype in [I8, I16, I32, I64, U8, U16, U32, U64] {
        let case = Case::new(kernels, dtype, Avg);
        let ones = all_ones(dtype);
        let values = [0, ones / 3, ones / 2 - 1, ones / 2 + 2, ones - 1].into_iter();
        let pairs = values
            .flat_map(|value| [ones, 0, 1].map(|step| (value, value.wrapping_add(step) & ones)));
        let (common, last): (Vec<_>, Vec<_>) = pairs.cycle().take(67).unzip();
        let partial = |values: &[u64]| {
            let partials =
                case.run(Element, Partial, &[values.iter().map(|&v| v.into()).collect()], 1);
            let bytes = |bits: u128| bits.to_le_bytes().into_iter().take(partial_size(dtype, Avg));
            partials.into_iter().flat_map(bytes).collect::<Vec<u8>>()
        };
        let (one_more, mut sums) = (partial(&common), partial(&last));
        let mut means = vec![0; common.len() * dtype.size()];
        for ranks in 1..=MAX_RANKS {
            let sums = sums.as_mut_ptr();
            // SAFETY: each buffer holds `common.len()` values of its form.
            unsafe {
                kernels.get(dtype, Avg, Partial, Element).run(
                    means.as_mut_ptr(),
                    &[sums],
                    common.len(),
                    ranks,
                );
                kernels.get(dtype, Avg, Partial, Partial).run(
                    sums,
                    &[sums, one_more.as_ptr()],
                    common.len(),
                    ranks,
                );
            }
            for (at, mean) in means.chunks(dtype.size()).enumerate() {
                let sum = to_integer(dtype, common[at]) * (ranks as i128 - 1)
                    + to_integer(dtype, last[at]);
                let expected = &(sum / ranks as i128).to_le_bytes()[..dtype.size()];
                assert_eq!(mean, expected, "{dtype}: {sum} / {ranks}");
            }
        }
    }
}
