//! The calls with optional arguments, under valgrind. The conformance suite has the others.

use std::ffi::OsString;
use std::time::Duration;

use comm::{Communicator, Device};
use iccl_tests::{Job, as_rank, experts, permutation};

#[test]
#[ignore = "needs valgrind"]
fn experts_and_permutations_use_no_uninitialised_value() {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        for seed in 0..3 {
            experts::check(&world, seed).unwrap();
            permutation::check(Device::CPU, seed).unwrap();
        }
    });
    let known = concat!("--suppressions=", env!("CARGO_MANIFEST_DIR"), "/valgrind.supp");
    let valgrind = ["valgrind", known, "--quiet", "--error-exitcode=9", "--fair-sched=yes"];
    let job = Job::new(2, valgrind.map(OsString::from).into_iter().chain(program));
    job.limit(Duration::from_secs(1200)).run().assert_success();
}
