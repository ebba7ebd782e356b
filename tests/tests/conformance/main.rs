//! The conformance suite on the native backend.

mod overlap;

use std::thread;
use std::time::Duration;

use comm::Config;
use iccl_tests::conformance::{self, Options};
use iccl_tests::{Hosts, Job, as_rank, is_full};

const SUITE: &str = env!("CARGO_BIN_EXE_iccl-conformance");

const SHORT_PATH: &str = "20us,10Gbit";

/// It doubles the credits, so that plans are stretched, and leaves the sizes as they are.
const LONG_PATH: &str = "500us,1Gbit";

/// Each run has a seed of its own, so that together they sample more.
fn options(seed: u64) -> Options {
    Options { seed, full: is_full(), ..Options::default() }
}

fn job(size: usize, flags: &str) -> Job {
    let limit = Duration::from_secs(if is_full() { 3600 } else { 300 });
    let command = [SUITE].into_iter().chain(flags.split(' '));
    Job::new(size, command).env("INFINICCL_TIMEOUT", "60").limit(limit)
}

fn passes_on_processes(size: usize) {
    let outcome = job(size, &options(size as u64).to_string()).run();
    outcome.assert_success().assert_printed(0, &format!("cases on {size} ranks"));
}

#[test]
fn on_1_process() {
    passes_on_processes(1);
}

#[test]
fn on_2_processes() {
    passes_on_processes(2);
}

#[test]
fn on_3_processes() {
    passes_on_processes(3);
}

#[test]
fn on_5_processes() {
    passes_on_processes(5);
}

#[test]
fn on_8_processes() {
    passes_on_processes(8);
}

#[test]
fn on_4_threads() {
    let ranks = Config::new().timeout(Duration::from_secs(60)).threads(4).unwrap();
    thread::scope(|scope| {
        for comm in ranks {
            scope.spawn(move || {
                conformance::run(&comm, &options(4)).unwrap_or_else(|failure| panic!("{failure}"))
            });
        }
    });
}

#[test]
fn a_wrong_order_of_addition_fails_and_the_printed_flags_reproduce_it() {
    let complaint = |flags: &str| {
        let outcome = job(3, flags).run();
        outcome.assert_success_but(&[0, 1, 2]);
        let mut outputs = outcome.ranks.into_iter().map(|rank| rank.output);
        outputs.find(|output| output.contains("but must be")).expect("a rank saw a wrong result")
    };
    let first = complaint("--hosts 0,1,1");
    let flags = first.rsplit("iccl-conformance ").next().unwrap().trim();
    assert!(flags.contains("--only"), "{first}");
    assert!(complaint(flags).trim().ends_with(flags));
}

#[test]
fn foreign_arithmetic_allows_another_order() {
    job(3, "--hosts 0,1,1 --foreign-arithmetic").run().assert_success();
}

#[test]
fn over_tcp() {
    for size in [2, 3, 5] {
        let job = job(size, &options(100 + size as u64).to_string());
        job.env("INFINICCL_TRANSPORT", "tcp").run().assert_success();
    }
}

/// The sizes of the cases follow from `path`, so a measured one would not reproduce them.
fn passes_on_hosts(placement: &[usize], path: &str) {
    let hosts = Hosts::new(*placement.iter().max().unwrap() as u8 + 1);
    let seed = placement.iter().fold(1, |seed, &host| 10 * seed + host as u64);
    let flags = Options { hosts: placement.into(), ..options(seed) }.to_string();
    let job = job(placement.len(), &flags).env("INFINICCL_NETWORK_PATH", path);
    hosts.start(&job, placement).wait().assert_success();
}

#[test]
#[ignore = "needs root"]
fn on_hosts_of_2_and_2() {
    passes_on_hosts(&[0, 0, 1, 1], SHORT_PATH);
}

#[test]
#[ignore = "needs root"]
fn on_hosts_of_1_and_3() {
    passes_on_hosts(&[0, 1, 1, 1], SHORT_PATH);
}

#[test]
#[ignore = "needs root"]
fn on_hosts_of_2_and_1_and_2_with_their_ranks_interleaved() {
    passes_on_hosts(&[0, 2, 1, 0, 2], LONG_PATH);
}

#[test]
#[ignore = "needs root"]
fn a_split_by_host_follows_the_hosts() {
    let program = as_rank(|| {
        let world = Config::new().world().unwrap();
        let rank = world.rank();
        let part = match rank {
            4 => world.split(None, 0).unwrap(),
            _ => Some(world.split_by_host(-(rank as i64)).unwrap()),
        };
        let members = part.map(|part| part.all_gather_vec(&[rank]).unwrap().0);
        assert_eq!(
            members.unwrap_or_default(),
            [&[2, 0][..], &[3, 1], &[2, 0], &[3, 1], &[]][rank]
        );
        world.barrier().unwrap();
    });
    Hosts::new(2).start(&Job::new(5, &program), &[0, 1, 0, 1, 1]).wait().assert_success();
}

/// Runs the algorithms for large calls at every size, on the hosts of `placement`. Their routes do
/// not depend on the type or the operator, so those are never crossed with every size.
fn passes_with_the_algorithms_for_large_calls(placement: &[usize]) {
    let cases = (!is_full()).then_some(60);
    let flags =
        Options { seed: 9, hosts: placement.into(), cases, ..Options::default() }.to_string();
    let algorithms =
        "all_reduce=pairwise all_gather=pairwise reduce_scatter=pairwise broadcast=binary";
    let job = job(placement.len(), &flags).env("INFINICCL_ALGORITHMS", algorithms);
    let hosts = Hosts::new(*placement.iter().max().unwrap() as u8 + 1);
    hosts.start(&job, placement).wait().assert_success();
}

/// Their reductions send elements instead of partial results.
#[test]
#[ignore = "needs root"]
fn on_3_hosts_of_one_rank() {
    passes_with_the_algorithms_for_large_calls(&[0, 1, 2]);
}

#[test]
fn with_cma_and_non_temporal_stores() {
    for (size, kernel_copy) in [(2, "0"), (3, "1")] {
        let job =
            job(size, &options(200 + size as u64).to_string()).env("INFINICCL_STREAM_BYTES", "0");
        job.env("INFINICCL_KERNEL_COPY", kernel_copy).run().assert_success();
    }
}

/// The reference is the same as for one thread, and results are compared bit for bit.
#[test]
fn with_worker_threads() {
    for (size, kernel_copy, stream_bytes) in [(2, "0", "1G"), (3, "1", "0")] {
        let cases = (!is_full()).then_some(60);
        let job = job(size, &Options { cases, ..options(400 + size as u64) }.to_string());
        let job = job.env("INFINICCL_CPU_THREADS", "3").env("INFINICCL_KERNEL_COPY", kernel_copy);
        job.env("INFINICCL_STREAM_BYTES", stream_bytes).run().assert_success();
    }
}

#[test]
fn with_other_algorithms() {
    let algorithms = "all_reduce=sliced,direct@64K reduce=sliced all_to_all=bruck,paced@40K \
        scan=sliced exclusive_scan=sliced";
    job(3, &options(300).to_string())
        .env("INFINICCL_ALGORITHMS", algorithms)
        .run()
        .assert_success();
}

#[test]
fn with_counters_that_pass_2_to_the_27_31_and_32() {
    for (power, transport) in [(27, "shm"), (31, "shm"), (32, "shm"), (32, "tcp")] {
        let job =
            job(3, &format!("--seed {power} --cases 200")).env("INFINICCL_TRANSPORT", transport);
        job.env("INFINICCL_FIRST_CALL", ((1_u64 << power) - 20).to_string()).run().assert_success();
    }
}

#[test]
#[ignore = "needs valgrind"]
fn under_valgrind() {
    let cases = if is_full() { "600" } else { "25" };
    for transport in ["shm", "tcp"] {
        let known = concat!("--suppressions=", env!("CARGO_MANIFEST_DIR"), "/valgrind.supp");
        let valgrind = ["valgrind", known, "--quiet", "--error-exitcode=9", "--fair-sched=yes"];
        let job = Job::new(2, valgrind.into_iter().chain([SUITE, "--cases", cases]));
        let job = job.env("INFINICCL_TRANSPORT", transport).env("INFINICCL_STREAM_BYTES", "64K");
        job.limit(Duration::from_secs(1200)).run().assert_success();
    }
}

mod full {
    /// Nine nodes are the fewest on which those algorithms forward blocks between groups.
    #[test]
    #[ignore = "needs root"]
    fn on_9_hosts() {
        super::passes_with_the_algorithms_for_large_calls(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 1]);
    }
}
