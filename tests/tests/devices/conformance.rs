//! The conformance suite on each vendor, each path, and mixtures of them.

use std::time::Duration;

use iccl_tests::conformance::Options;
use iccl_tests::devices::Devices;
use iccl_tests::{Hosts, Job, is_full};

const SUITE: &str = env!("CARGO_BIN_EXE_iccl-conformance");

/// Which library does the arithmetic.
#[derive(PartialEq)]
enum Bits {
    Ours,
    Vendors,
}

fn job(devices: &Devices, bits: Bits, hosts: &[usize]) -> Job {
    sampled_job(devices, bits, hosts, 40)
}

fn sampled_job(devices: &Devices, bits: Bits, hosts: &[usize], cases: usize) -> Job {
    let name = std::thread::current().name().unwrap().to_owned();
    let options = Options {
        seed: name
            .bytes()
            .fold(0, |seed: u64, byte| seed.wrapping_mul(31).wrapping_add(byte.into())),
        cases: (!is_full()).then_some(cases),
        hosts: hosts.into(),
        foreign_arithmetic: bits == Bits::Vendors,
        devices: true,
        ..Options::default()
    };
    let flags = options.to_string();
    let job = devices.job([SUITE].into_iter().chain(flags.split(' ')));
    // On any path, a split communicator may be an island, which uses the vendor library.
    let job = job.env("INFINICCL_REPRODUCIBLE", (bits == Bits::Ours).to_string());
    // Ranks wait in the parent while a part of a split runs a whole suite.
    let job = job.env("INFINICCL_TIMEOUT", "600");
    job.env("INFINICCL_LOG", "info").limit(Duration::from_secs(900))
}

fn passes(devices: &Devices, job: &Job, path: &str) {
    devices
        .run(job)
        .assert_success()
        .assert_printed(0, "passed")
        .assert_printed(0, &format!("device path: {path}"));
}

fn passes_on(ranks: &str, bits: Bits, path: &str) -> Devices {
    let devices = Devices::of(ranks);
    passes(&devices, &job(&devices, bits, &[]), path);
    devices
}

macro_rules! each_vendor {
    ($($test:ident: $ranks:literal,)*) => {$(
        #[test]
        fn $test() {
            let counters = passes_on($ranks, Bits::Vendors, "vendor").counters(0);
            assert!(counters.all_reduce.calls > 0 && counters.send.calls > 0, "{counters:?}");
        }
    )*};
}

each_vendor! {
    on_nvidia: "nvidia nvidia nvidia",
    on_metax: "metax metax metax",
    on_metax_with_hpcc: "metax-hpcc metax-hpcc",
    on_iluvatar: "iluvatar iluvatar",
    on_moore: "moore moore",
    on_cambricon: "cambricon cambricon cambricon",
    on_rocm: "rocm rocm",
}

#[test]
fn on_one_rank() {
    passes_on("nvidia", Bits::Vendors, "vendor");
}

#[test]
fn on_2_and_2() {
    passes_on(
        "nvidia nvidia metax metax",
        Bits::Vendors,
        "islands of nvidia ranks 0-1 and metax ranks 2-3",
    );
}

#[test]
fn on_1_and_3() {
    passes_on("metax nvidia metax metax", Bits::Vendors, "islands of metax ranks 0, 2-3");
}

#[test]
fn on_three_vendors() {
    passes_on(
        "moore nvidia cambricon nvidia moore cambricon nvidia",
        Bits::Vendors,
        "islands of moore",
    );
}

#[test]
fn a_few_cases_on_ascend_hygon_and_thead() {
    let islands = "islands of ascend ranks 0, 3 and hygon ranks 1, 4 and thead ranks 2, 5,";
    for (ranks, path, cases) in
        [("ascend ascend", "vendor", 40), ("ascend hygon thead ascend hygon thead", islands, 10)]
    {
        let devices = Devices::of(ranks);
        passes(&devices, &sampled_job(&devices, Bits::Vendors, &[], cases), path);
    }
}

#[test]
fn on_devices_and_cpus() {
    passes_on("cpu nvidia cpu nvidia rocm", Bits::Vendors, "islands of nvidia ranks 1, 3,");
}

#[test]
fn staged_with_stream_waits() {
    assert!(passes_on("nvidia cpu metax", Bits::Ours, "staged").counters(2).stream_waits > 100);
}

#[test]
fn staged_without_stream_waits() {
    let devices = Devices::of("nvidia metax").with(|_, standin| standin.without_stream_waits());
    let outcome = devices.run(&job(&devices, Bits::Ours, &[]));
    outcome
        .assert_success()
        .assert_printed(1, "block their caller, since the runtime has no stream waits");
}

#[test]
fn on_ranks_that_share_a_gpu() {
    assert!(passes_on("nvidia:0 nvidia:0 nvidia:0", Bits::Ours, "ipc").counters(1).ipc_imports > 0);
}

#[test]
#[ignore = "needs root"]
fn on_libraries_that_cross_hosts() {
    let hosts = Hosts::new(2);
    for (ranks, placement, path) in [
        ("metax metax metax", &[0, 1, 0][..], "20us,10Gbit"),
        ("nvidia nvidia cpu", &[0, 1, 1], "1ms,1Gbit"),
    ] {
        let devices = Devices::of(ranks);
        let job = job(&devices, Bits::Vendors, placement).env("INFINICCL_NETWORK_PATH", path);
        let running = devices.start_on(&hosts, &job, placement);
        running.wait().assert_success().assert_printed(0, "passed");
    }
}

#[test]
fn reproducible_results_have_the_bits_of_cpus() {
    for (ranks, path) in [("nvidia nvidia nvidia", "vendor"), ("metax metax rocm rocm", "islands")]
    {
        let devices = Devices::of(ranks);
        passes(&devices, &job(&devices, Bits::Ours, &[]), path);
        let counters = devices.counters(0);
        assert!(counters.send.calls > 0);
        assert_eq!(
            counters.all_reduce.calls + counters.reduce.calls + counters.reduce_scatter.calls,
            0
        );
    }
}

#[test]
fn results_differ_from_cpus_unless_reproducible() {
    let devices = Devices::of("nvidia nvidia nvidia");
    let outcome = devices.run(&job(&devices, Bits::Ours, &[]).env("INFINICCL_REPRODUCIBLE", "0"));
    assert!(outcome.ranks.iter().any(|rank| rank.output.contains("but must be")), "{outcome}");
}

#[test]
#[ignore = "needs root"]
fn reproducible_results_follow_the_hosts() {
    let (hosts, placement) = (Hosts::new(3), [0, 1, 0, 2]);
    let devices = Devices::of("nvidia nvidia nvidia nvidia");
    let job = job(&devices, Bits::Ours, &placement);
    let running = devices.start_on(&hosts, &job, &placement);
    running.wait().assert_success().assert_printed(0, "device path: vendor");
}

mod full {
    use super::*;

    each_vendor! {
        on_ascend: "ascend ascend ascend",
        on_hygon: "hygon hygon hygon",
        on_thead: "thead thead thead",
    }

    fn passes_beside_nvidia_and_metax(vendor: &str) {
        let ranks = format!("{vendor} nvidia metax {vendor} nvidia metax");
        let path = format!("islands of {vendor} ranks 0, 3 and nvidia ranks 1, 4 and metax");
        passes_on(&ranks, Bits::Vendors, &path);
        passes_on(&format!("{vendor} nvidia metax"), Bits::Ours, "staged");
    }

    #[test]
    fn on_ascend_beside_nvidia_and_metax() {
        passes_beside_nvidia_and_metax("ascend");
    }

    #[test]
    fn on_hygon_beside_nvidia_and_metax() {
        passes_beside_nvidia_and_metax("hygon");
    }

    #[test]
    fn on_thead_beside_nvidia_and_metax() {
        passes_beside_nvidia_and_metax("thead");
    }

    #[test]
    fn on_one_ascend_rank_and_with_the_bits_of_cpus() {
        passes_on("ascend", Bits::Vendors, "vendor");
        passes_on("ascend ascend", Bits::Ours, "vendor");
    }

    #[test]
    #[ignore = "needs root"]
    fn on_ascend_across_hosts() {
        let (hosts, placement) = (Hosts::new(2), [0, 1, 0]);
        let devices = Devices::of("ascend ascend ascend");
        let running =
            devices.start_on(&hosts, &job(&devices, Bits::Vendors, &placement), &placement);
        running.wait().assert_success().assert_printed(0, "device path: vendor");
    }
}
