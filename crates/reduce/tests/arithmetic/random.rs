//! Seeded random reductions of every type and operator.

use iccl_core::settings::Simd;
use iccl_core::{DataType, MAX_RANKS};
use iccl_reduce::Form::{Element, Partial};
use iccl_reduce::Kernels;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, RngSeed, TestRng, TestRunner};

use crate::buffers::{Case, Values};
use crate::reference::{all_ones, from_float, special_values};

pub(crate) fn elements_match_the_reference(kernels: Kernels) {
    for_all(kernels, |case, inputs, ranks| {
        case.compare(&case.run(Element, Element, inputs, ranks), &[inputs], ranks);
    });
}

pub(crate) fn partials_match_the_reference(kernels: Kernels) {
    for_all(kernels, |case, inputs, ranks| {
        let portable = Case { kernels: Kernels::detect(Some(Simd::Portable)), ..case };
        let to_partial = |from, inputs: &[Values]| {
            let partial = case.run(from, Partial, inputs, ranks);
            assert_eq!(partial, portable.run(from, Partial, inputs, ranks), "{case:?}");
            partial
        };
        let nodes: Vec<_> = inputs.chunks(inputs.len().isqrt()).collect();
        let partials: Vec<_> = nodes.iter().map(|node| to_partial(Element, node)).collect();
        let result = case.run(Partial, Element, &partials, ranks);
        case.compare(&result, &nodes, ranks);
        assert_eq!(case.run(Partial, Element, &[to_partial(Partial, &partials)], ranks), result);
    });
}

/// Calls `check` with a case, its inputs, and a number of ranks that is no less than theirs.
fn for_all(kernels: Kernels, check: impl Fn(Case, &[Values], usize)) {
    let config = Config {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let inputs = prop_oneof![8 => 1..=9usize, 1 => 10..=70usize];
    let around_tiles =
        (0..=9_u32, 0..=2_usize).prop_map(|(power, step)| 2_usize.pow(power) + step - 1);
    let counts = prop_oneof![around_tiles, 0..600usize];
    let more_ranks = prop_oneof![Just(0), 0..MAX_RANKS - 70];
    let shapes =
        (inputs, counts, more_ranks, 0..64usize, any::<Option<usize>>(), any::<[u8; 16]>());
    for case in Case::all(kernels) {
        let mut runner = TestRunner::new(config.clone());
        let outcome = runner.run(&shapes, |(inputs, count, more_ranks, skew, in_place, seed)| {
            let values = random_inputs(case.dtype, inputs, count, seed);
            check(Case { skew, in_place, ..case }, &values, inputs + more_ranks);
            Ok(())
        });
        outcome.unwrap();
    }
}

/// Each position has its own mix of values, or else long reductions would nearly all end in NaN or
/// 0.
fn random_inputs(dtype: DataType, inputs: usize, count: usize, seed: [u8; 16]) -> Vec<Values> {
    let mut rng = TestRng::from_seed(RngAlgorithm::XorShift, &seed);
    let specials = special_values(dtype);
    let mut values = vec![Vec::new(); inputs];
    for _ in 0..count {
        let mix = rng.next_u32() % 4;
        for input in &mut values {
            let bits = rng.next_u64();
            let special = mix == 0 || mix == 1 && rng.next_u32().is_multiple_of(4);
            input.push(u128::from(match mix {
                _ if special => specials[bits as usize % specials.len()],
                2 => bits & all_ones(dtype),
                _ if dtype.is_float() => from_float(dtype, bits as i64 as f64 / 4e18),
                _ => bits & all_ones(dtype) | 1,
            }));
        }
    }
    values
}
