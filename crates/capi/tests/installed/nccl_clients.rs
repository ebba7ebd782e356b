//! The drop-in as NCCL's clients meet it: NVIDIA's symbols, and programs that are built against
//! NVIDIA's header.

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use iccl_tests::devices::Devices;
use iccl_tests::{Job, Outcome};
use tempfile::TempDir;

use crate::prefix::{PREFIX, Program, RANKS, in_repository, plain_flags, source, succeed};

/// The first two ranks are an island, so the stand-in for NVIDIA's NCCL runs beneath the drop-in.
const TWO_VENDORS: &str = "nvidia nvidia metax";
const CPUS: &str = "cpu cpu cpu";
const ONE_ISLAND: &str = "nvidia nvidia nvidia";
const ONE_GPU: &str = "nvidia:0 nvidia:0 nvidia:0";

fn nvidias(path: &str) -> PathBuf {
    let path = in_repository("target/vendors").join(path);
    assert!(path.exists(), "{} is missing; run .ci/install", path.display());
    path
}

fn drop_in() -> PathBuf {
    PREFIX.join("lib/infiniccl/libnccl.so.2")
}

/// Builds `programs/nccl/{name}.c`.
fn build(name: &str, more_flags: Vec<String>) -> Program {
    let headers = ["nccl/include", "nvidia/cuda_runtime/include", "nvidia/cuda_nvcc/include"];
    let mut flags = Vec::from_iter(headers.map(|it| format!("-isystem{}", nvidias(it).display())));
    // These include guards leave out CUDA's small floats, whose headers need a further package.
    flags.extend(["-D__CUDA_FP16_H__", "-D__CUDA_BF16_H__"].map(String::from));
    // The header of the device API causes warnings without these.
    flags.extend(["-fgnu89-inline", "-Wno-missing-field-initializers"].map(String::from));
    // The old kind of run path goes before `LD_LIBRARY_PATH`, which has the stand-in's NCCL.
    flags.push(format!("-Wl,--disable-new-dtags,-rpath,{}/lib/infiniccl", PREFIX.display()));
    flags.extend(["-D_GNU_SOURCE".into(), drop_in().display().to_string(), "-ldl".into()]);
    Program::build(&source(&format!("nccl/{name}.c")), &[flags, more_flags].concat())
}

/// Runs `program` without a timeout, as NCCL's clients run.
fn run(program: &Program, devices: &Devices) -> Outcome {
    let directory = TempDir::new().unwrap();
    let job = Job::new(RANKS, [&program.path(), directory.path()]);
    devices.run(&job.env("NCCL_SOCKET_IFNAME", "=lo"))
}

fn passes(name: &str, placements: [&str; 2]) {
    let program = build(name, Vec::new());
    for placement in placements {
        let devices = Devices::of(placement);
        let outcome = run(&program, &devices);
        if name == "failures" {
            outcome.assert_success_but(&[2]);
            assert!(outcome.ranks[2].status.signal().is_some(), "{outcome}");
        } else {
            outcome.assert_success();
        }
        if name == "operations" && [TWO_VENDORS, ONE_ISLAND].contains(&placement) {
            assert!(devices.counters(0).total().calls > 0, "NVIDIA's library was not used");
        }
    }
}

fn exports(library: &Path) -> BTreeSet<String> {
    let flags = ["--dynamic", "--defined-only", "--just-symbols"];
    succeed(Command::new("nm").args(flags).arg(library)).lines().map(String::from).collect()
}

#[test]
#[ignore = "needs the vendors' packages, from .ci/install"]
fn the_symbols_are_nvidias() {
    let (ours, theirs) = (exports(&drop_in()), exports(&nvidias("nccl/lib/libnccl.so.2")));
    assert_eq!(Vec::from_iter(ours.symmetric_difference(&theirs)), ["infinicclNcclDropIn"]);
}

#[test]
#[ignore = "needs the vendors' packages, from .ci/install"]
fn operations() {
    passes("operations", [TWO_VENDORS, CPUS]);
}

#[test]
#[ignore = "needs the vendors' packages, from .ci/install"]
fn communicators() {
    passes("communicators", [TWO_VENDORS, CPUS]);
}

#[test]
#[ignore = "needs the vendors' packages, from .ci/install"]
fn failures() {
    passes("failures", [TWO_VENDORS, CPUS]);
}

#[test]
#[ignore = "needs the vendors' packages, from .ci/install"]
fn queries_refusals_and_bad_arguments() {
    passes("queries", [TWO_VENDORS, CPUS]);
}

#[test]
#[ignore = "needs the vendors' packages, from .ci/install"]
fn beside_a_rank_on_libinfiniccl() {
    let program = build("libinfiniccl", plain_flags());
    run(&program, &Devices::of("nvidia metax cpu")).assert_success();
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs the vendors' packages, from .ci/install"]
    fn on_the_other_device_paths() {
        passes("operations", [ONE_ISLAND, ONE_GPU]);
        passes("failures", [ONE_ISLAND, ONE_GPU]);
        passes("communicators", [ONE_ISLAND, "nvidia cpu metax"]);
    }
}
