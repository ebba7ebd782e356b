//! libfabric's `verbs;ofi_rxm` on Soft-RoCE, between two emulated machines.
//!
//! A boot is expensive, so a test makes many checks on the same guests. A check starts its ranks
//! with [`job`], as one of the [`PROGRAMS`]. `ICCL_VERBS_CHECK=NAME,...` makes only those checks.

mod ending;
mod start_up;

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, iter};

use comm::Communicator;
use iccl_tests::conformance::Options;
use iccl_tests::fabric::{Counters, zero_copy};
use iccl_tests::{Guests, Job, Libfabric, Outcome, Running, as_rank, is_rank, rma};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

const LIMIT: Duration = Duration::from_secs(900);

/// The variable that tells a rank which of the [`PROGRAMS`] it is.
const PROGRAM: &str = "ICCL_VERBS_PROGRAM";

const PROGRAMS: &[(&str, fn())] = &[
    ("operations", || rma::check_operations(&world())),
    ("order", || rma::check_order(&world())),
    ("exercise", start_up::exercise),
    ("fork", ending::fork),
    ("exit", ending::exit_at_once),
    ("close", ending::close_while_receiving),
    ("read-only", zero_copy::send_from_read_only_memory),
    ("copies", zero_copy::all_gather_64_mib),
    ("limit", move_data_with_no_more_locked_memory),
    ("remap", zero_copy::remap_between_calls),
    ("abort", zero_copy::abort_in_mid_transfer),
];

type Check = (&'static str, fn(&Guests));

const SAMPLE: &[Check] = &[
    ("default", start_up::verbs_is_the_default),
    ("fallback", start_up::lost_packets_give_tcp),
    ("conformance", |guests| conforms(guests, &[0, 1], Some(10))),
    ("one-sided", |guests| _ = run(guests, 2, "operations")),
    ("read-only", |guests| _ = run(guests, 2, "read-only")),
    ("copies", copies_little_and_uses_both_adapters),
    ("fork", |guests| _ = run(guests, 2, "fork")),
    ("exit", |guests| _ = run(guests, 2, "exit")),
    ("close", |guests| _ = run(guests, 2, "close")),
];

fn world() -> Communicator {
    Communicator::world().unwrap()
}

/// `size` ranks of one of the [`PROGRAMS`], which fail if they cannot use libfabric.
fn job(size: usize, program: &str) -> Job {
    on_verbs(Job::new(size, as_rank(|| ())).env(PROGRAM, program))
}

fn on_verbs(job: Job) -> Job {
    job.env("INFINICCL_TRANSPORT", "shm,ofi").limit(LIMIT)
}

/// Runs a [`job`] that must succeed, with its ranks placed round-robin.
#[track_caller]
fn run(guests: &Guests, size: usize, program: &str) -> Outcome {
    let placement = Vec::from_iter((0..size).map(|rank| rank % Guests::COUNT));
    let outcome = guests.start(&job(size, program), &placement).wait();
    outcome.assert_success();
    outcome
}

/// Makes `checks` with `libfabric`. In a rank, it runs that rank's program.
fn make(checks: &[&[Check]], libfabric: Libfabric) {
    if is_rank() {
        let name = env::var(PROGRAM).unwrap();
        as_rank(PROGRAMS.iter().find(|it| it.0 == name).unwrap().1);
    }
    let (only, mut checks) = (env::var("ICCL_VERBS_CHECK").ok(), checks.concat());
    checks.retain(|it| only.as_ref().is_none_or(|only| only.split(',').any(|name| name == it.0)));
    assert!(!checks.is_empty(), "no check is named {only:?}");
    let guests = Guests::boot(2).with(libfabric);
    for (name, check) in checks {
        println!("checking {name}");
        let start = Instant::now();
        check(&guests);
        println!("{name} passed in {:.0?}", start.elapsed());
    }
}

fn conforms(guests: &Guests, placement: &[usize], cases: Option<usize>) {
    let flags = Options { seed: 430, cases, hosts: placement.into(), ..Options::default() };
    let flags = flags.to_string();
    let command = iter::once(env!("CARGO_BIN_EXE_iccl-conformance")).chain(flags.split(' '));
    let job = on_verbs(Job::new(placement.len(), command)).limit(4 * LIMIT);
    guests.start(&job, placement).wait().assert_success();
}

fn copies_little_and_uses_both_adapters(guests: &Guests) {
    let outcome = guests.start(&job(2, "copies").env("INFINICCL_LOG", "info"), &[0, 1]).wait();
    zero_copy::assert_few_copies(&outcome);
    // The second adapter joins in once it has connected, which one rank at least has time for.
    let reads = [0, 1].map(|rank| Counters::of(&outcome, rank).read_by_adapter());
    assert!(reads.iter().any(|it| it.len() == 2 && !it.contains(&0)), "{reads:?}");
}

fn move_data_with_no_more_locked_memory() {
    // This comes first, since the kernel refuses an open adapter to a thread whose rights change.
    let mut rights = capabilities(None).unwrap();
    rights.effective.remove(CapabilitySet::IPC_LOCK);
    let limit = |current| setrlimit(Resource::Memlock, Rlimit { current, maximum: None }).unwrap();
    limit(None);
    set_capabilities(None, rights).unwrap();
    zero_copy::move_data_under_a_limit(|_| limit(Some(0)));
}

fn survives_chaos(libfabric: &str, seed: u32, rounds: u32) {
    let mut chaos = Command::new(env!("CARGO_BIN_EXE_iccl-chaos"));
    chaos.args([
        "--verbs",
        libfabric,
        "--seed",
        &seed.to_string(),
        "--rounds",
        &rounds.to_string(),
    ]);
    Running::start([chaos], LIMIT * rounds).wait().assert_success();
}

#[test]
#[ignore = "needs root and .ci/install verbs"]
fn a_sample_passes() {
    make(&[SAMPLE], Libfabric::Debian);
}

/// These rounds have faults that are noticed at once, so no timeout has to fit the machine's load.
#[test]
#[ignore = "needs root and .ci/install verbs"]
fn survives_a_little_chaos() {
    survives_chaos("debian", 9014, 2);
}

/// `scripts/test.sh --verbs` runs these.
mod full_on_verbs {
    use super::*;

    const REST: &[Check] = &[
        ("small-adapter", start_up::an_endpoint_that_cannot_be_opened_gives_tcp),
        ("crash", ending::libfabric_alone_crashes_without_our_parameters),
        ("limit", |guests| _ = run(guests, 2, "limit")),
        ("remap", |guests| _ = run(guests, 2, "remap")),
        ("abort", |guests| _ = run(guests, 2, "abort")),
        ("order", |guests| _ = run(guests, 3, "order")),
        ("one-sided-3", |guests| _ = run(guests, 3, "operations")),
        ("suite", |guests| conforms(guests, &[0, 1, 1], None)),
    ];

    #[test]
    #[ignore = "needs root and .ci/install verbs"]
    fn everything_passes_with_debians_libfabric() {
        make(&[SAMPLE, REST], Libfabric::Debian);
    }

    #[test]
    #[ignore = "needs root and .ci/install verbs"]
    fn everything_passes_with_conda_forges_libfabric() {
        make(&[SAMPLE, REST], Libfabric::Conda);
    }

    #[test]
    #[ignore = "needs root and .ci/install verbs"]
    fn survives_chaos_with_debians_libfabric() {
        survives_chaos("debian", 10_000, 100);
    }

    #[test]
    #[ignore = "needs root and .ci/install verbs"]
    fn survives_chaos_with_conda_forges_libfabric() {
        survives_chaos("conda", 11_000, 100);
    }
}
