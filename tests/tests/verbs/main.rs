//! libfabric's `verbs;ofi_rxm` on Soft-RoCE, between two emulated machines.
//!
//! A boot is expensive, so a test makes many checks on the same guests. A check starts its ranks
//! with [`job`], as one of the [`PROGRAMS`]. `ICCL_VERBS_CHECK=NAME` makes only that check.

use std::time::{Duration, Instant};
use std::{env, iter};

use comm::Communicator;
use iccl_tests::conformance::Options;
use iccl_tests::{Guests, Job, Libfabric, as_rank, is_rank, rma};

const LIMIT: Duration = Duration::from_secs(1800);

/// The variable that tells a rank which of the [`PROGRAMS`] it is.
const PROGRAM: &str = "ICCL_VERBS_PROGRAM";

const PROGRAMS: &[(&str, fn())] = &[("one-sided", || rma::check_operations(&world()))];

type Check = (&'static str, fn(&Guests));

const SAMPLE: &[Check] = &[
    ("conformance", |guests| conforms(guests, &[0, 1], Some(5))),
    ("one-sided", |guests| _ = guests.start(&job(2, "one-sided"), &[0, 1]).wait().assert_success()),
];

fn world() -> Communicator {
    Communicator::world().unwrap()
}

/// `size` ranks of one of the [`PROGRAMS`].
fn job(size: usize, program: &str) -> Job {
    on_verbs(Job::new(size, as_rank(|| ())).env(PROGRAM, program))
}

fn on_verbs(job: Job) -> Job {
    let job = job.env("INFINICCL_TRANSPORT", "shm,ofi").env("FI_UNIVERSE_SIZE", "8");
    job.env("INFINICCL_TIMEOUT", "300").limit(LIMIT)
}

/// Makes `checks` with each of `builds`. In a rank, it runs that rank's program.
fn make(checks: &[Check], builds: &[Libfabric]) {
    if is_rank() {
        let name = env::var(PROGRAM).unwrap();
        as_rank(PROGRAMS.iter().find(|it| it.0 == name).unwrap().1);
    }
    let only = env::var("ICCL_VERBS_CHECK").ok();
    let checks = checks.iter().filter(|it| only.as_ref().is_none_or(|only| only == it.0));
    assert!(checks.clone().count() > 0, "no check is named {only:?}");
    let guests = Guests::boot(2);
    for &build in builds {
        for (name, check) in checks.clone() {
            let start = Instant::now();
            check(&guests.with(build));
            println!("{name} passed with {build:?}'s libfabric in {:.0?}", start.elapsed());
        }
    }
}

fn conforms(guests: &Guests, placement: &[usize], cases: Option<usize>) {
    let flags = Options { seed: 430, cases, hosts: placement.into(), ..Options::default() };
    let flags = flags.to_string();
    let command = iter::once(env!("CARGO_BIN_EXE_iccl-conformance")).chain(flags.split(' '));
    guests.start(&on_verbs(Job::new(placement.len(), command)), placement).wait().assert_success();
}

#[test]
#[ignore = "needs root and .ci/install verbs"]
fn a_sample_passes() {
    make(SAMPLE, &[Libfabric::Debian]);
}
