//! Expert parallelism and the counted all-to-all, on the host.

mod allocations;
mod bad_input;
mod counted;
mod examples;
mod gradients;

use std::ffi::OsString;

use comm::Communicator;
use iccl_tests::experts::check;
use iccl_tests::{Job, as_rank, is_full};

/// Runs `program` with transfers of both kinds. GPUs use the padded ones.
fn run(ranks: usize, program: &[OsString]) {
    for transfers in ["exact", "padded"] {
        Job::new(ranks, program)
            .env("INFINICCL_EXPERT_TRANSFERS", transfers)
            .run()
            .assert_success();
    }
}

fn cases(count: u64) -> Vec<OsString> {
    as_rank(|| {
        let (comm, count) =
            (Communicator::world().unwrap(), if is_full() { 10 * count } else { count });
        (0..count).for_each(|seed| check(&comm, seed).unwrap());
    })
}

#[test]
fn shared_memory_gives_the_references_bits() {
    let program = cases(12);
    [1, 2, 3, 5, 8].into_iter().for_each(|ranks| run(ranks, &program));
}

#[test]
fn tcp_gives_the_references_bits() {
    let program = cases(6);
    for ranks in [1, 2, 3, 5, 8] {
        Job::new(ranks, &program).env("INFINICCL_TRANSPORT", "tcp").run().assert_success();
    }
}

#[test]
fn worlds_need_not_be_a_power_of_two() {
    let program = cases(4);
    [6, 7].into_iter().for_each(|ranks| run(ranks, &program));
}

#[test]
fn counters_pass_their_32_bit_limits() {
    let program = cases(2);
    for power in [27, 31, 32] {
        let first = ((1_u64 << power) - 20).to_string();
        Job::new(3, &program).env("INFINICCL_FIRST_CALL", first).run().assert_success();
    }
}
