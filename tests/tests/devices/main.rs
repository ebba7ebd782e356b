//! Device memory, on stand-ins for the vendors' libraries.

mod ascend;
mod bad_input;
mod captures;
mod conformance;
mod environment;
mod exits;
mod experts;
mod fallback;
mod faults;
mod libraries;
mod look_alikes;
mod members;
mod memory;
mod mismatch;
mod permutation;
mod poison;
mod probes;
mod recovery;
mod replays;
mod reproducible;
mod requests;
mod runtimes;
mod scaled;
mod staged_messages;
mod streams;
mod traffic;
mod unordered;
mod windows;

use comm::{Communicator, DeviceBuffer, ReduceOp};
use iccl_tests::devices::Devices;

/// All-reduces `count` ones on the rank's device, and checks the sum.
fn sum_ones(comm: &Communicator, count: usize) -> comm::Result<()> {
    let mut buffer = DeviceBuffer::from_slice(comm.device(), &vec![1.0_f32; count])?;
    comm.all_reduce_in_place(&mut buffer, ReduceOp::Sum)?;
    comm.synchronize()?;
    assert!(buffer.to_vec()?.iter().all(|&sum| sum == comm.size() as f32));
    Ok(())
}

/// A set of ranks for each device path.
const PATHS: [(&str, &str); 6] = [
    ("vendor", "nvidia nvidia nvidia"),
    ("vendor", "rocm rocm rocm"),
    ("ipc", "nvidia:0 nvidia:0 nvidia:0"),
    ("islands", "nvidia nvidia metax"),
    ("staged", "nvidia metax cpu"),
    ("staged", "rocm moore cambricon"),
];

/// Runs `program`, which prints its device path, once for each path.
fn on_every_path(
    program: &[std::ffi::OsString],
    variables: &[(&str, &str)],
    victims: &[usize],
) -> Vec<iccl_tests::Outcome> {
    let run = |(path, ranks)| {
        let devices = Devices::of(ranks);
        let job =
            variables.iter().fold(devices.job(program), |job, (name, value)| job.env(name, value));
        let outcome = devices.run(&job);
        outcome.assert_success_but(victims).assert_printed(0, &format!("path: {path}"));
        outcome
    };
    PATHS.map(run).into()
}
