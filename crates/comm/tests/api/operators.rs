//! What is rejected of operators and scans, and in which words.

use comm::ReduceOp::{And, Avg, Max, Prod, Sum};
use comm::{ErrorKind, Indexed, Scale, bf16, op};

use crate::harness::{assert_rejected, on_one_rank_at_a_time, on_ranks};

#[test]
fn an_operator_that_does_not_suit_its_call_is_rejected() {
    on_one_rank_at_a_time(|comm| {
        let pair = Indexed { value: 1.0_f64, index: 2_i64 };
        let bitwise = comm.all_reduce_in_place(&mut [bf16::ONE], And);
        assert_rejected(bitwise, "op", &["'and'", "bf16", "integers"]);
        let product = comm.reduce_in_place(&mut [pair], Prod, 0);
        assert_rejected(product, "op", &["'prod'", "indexed", "f64", "min", "max"]);
        assert_rejected(comm.exclusive_scan(&[1], &mut [0], Avg), "op", &["'avg'", "scan"]);
        let scaled = comm.run(op::all_reduce_in_place([1.0_f64], Sum).scaled(Scale::new(pair)));
        assert_rejected(scaled, "scale", &["indexed"]);
    });
}

#[test]
fn the_two_scans_do_not_match() {
    on_ranks(2, |comm| {
        let mut best = [Indexed { value: 1.0_f32, index: 2_i32 }];
        let outcome = match comm.rank() {
            // This rank only sends, so it may learn of the mismatch only in its next call.
            0 => comm.scan_in_place(&mut best, Max).and_then(|()| comm.barrier()),
            _ => comm.exclusive_scan_in_place(&mut best, Max),
        };
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        let text = error.to_string();
        assert!(text.contains("exclusive_scan(1 x indexed f32, max)"), "{text}");
    });
}
