//! Runs every check on every instruction set. Those that this CPU lacks are listed as ignored,
//! which the standard harness cannot decide at run time.

#![allow(clippy::unwrap_used, clippy::panic, reason = "these are tests")]

mod buffers;
mod edges;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod float_mode;
mod fp8;
mod indexed;
mod random;
mod reference;

use std::process::ExitCode;

use iccl_core::settings::Simd;
use iccl_reduce::Kernels;
use libtest_mimic::{Arguments, Completion, Trial};

macro_rules! checks {
    ($($(#[$only:meta])* $check:path,)*) => { [$($(#[$only])* (stringify!($check), $check as fn(Kernels))),*] };
}

fn main() -> ExitCode {
    let checks = checks![
        random::elements_match_the_reference,
        random::partials_match_the_reference,
        edges::worked_examples,
        edges::pairs_of_special_values,
        edges::every_count_up_to_two_tiles,
        edges::large_counts,
        edges::no_elements_need_no_buffers,
        edges::every_half_widens_exactly,
        edges::halves_round_to_nearest_even,
        edges::every_half_is_ordered,
        fp8::every_value_widens_exactly,
        fp8::floats_round_to_nearest_even_and_saturate,
        fp8::every_pair_matches_the_reference,
        indexed::pairs_of_special_values,
        edges::integer_means_are_exact_for_every_number_of_ranks,
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        float_mode::is_ignored_and_kept,
    ];
    let mut trials = Vec::new();
    for simd in [Simd::Portable, Simd::Avx2, Simd::Avx512] {
        for (name, check) in checks {
            // Unlike the flag for ignored tests, this also holds under `--include-ignored`.
            trials.push(Trial::ignorable_test(
                format!("{simd:?}::{name}").to_lowercase(),
                move || {
                    if !cpu_has(simd) {
                        return Ok(Completion::ignored_with("not on this CPU"));
                    }
                    let kernels = Kernels::detect(Some(simd));
                    assert_eq!(kernels.simd(), simd, "the instruction set was not detected");
                    check(kernels);
                    Ok(Completion::Completed)
                },
            ));
        }
    }
    trials.push(Trial::test("no_limit_picks_the_widest", || {
        let widest =
            [Simd::Avx512, Simd::Avx2, Simd::Portable].into_iter().find(|&simd| cpu_has(simd));
        assert_eq!(Some(Kernels::detect(None).simd()), widest);
        Ok(())
    }));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// Asks the CPU rather than the crate, so that a bug in the crate's detection skips nothing.
fn cpu_has(simd: Simd) -> bool {
    #[cfg(target_arch = "x86_64")]
    match simd {
        Simd::Portable => true,
        Simd::Avx2 => is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c"),
        // Every CPU with BW has F, DQ and VL.
        Simd::Avx512 => is_x86_feature_detected!("avx512bw"),
    }
    #[cfg(not(target_arch = "x86_64"))]
    matches!(simd, Simd::Portable)
}
