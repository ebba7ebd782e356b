//! Slow kernels, frees, first launches and graphs, on each path.

use comm::ReduceOp::Sum;
use comm::{Communicator, DeviceBuffer, op};
use iccl_tests::as_rank;
use iccl_tests::devices::Devices;

fn checks(ranks: &str, variables: &[(&str, &str)], path: &str) {
    let devices = Devices::of(ranks);
    let job = devices.job([env!("CARGO_BIN_EXE_iccl-streams")]);
    let outcome =
        devices.run(&variables.iter().fold(job, |job, (name, value)| job.env(name, value)));
    outcome.assert_success().assert_printed(0, &format!("path: {path}"));
    outcome.assert_printed(0, "graph capture: replayed");
    outcome.assert_printed(0, "replays among other calls: right");
    outcome.assert_printed(0, "a root that replays ahead: right");
    outcome.assert_printed(0, "replays that differ: poisoned");
    outcome.assert_printed(0, "a replay that a rank misses: timed out");
    let replays = if path == "vendor" { "replayed" } else { "skipped" };
    outcome.assert_printed(0, &format!("reproducible reductions in a graph: {replays}"));
    outcome.assert_printed(0, "scaled sums in a graph: replayed");
    outcome.assert_printed(0, "scans in a graph: right");
    outcome.assert_printed(0, "an abort while a graph lives: poisoned");
}

#[test]
fn on_the_vendors_library() {
    checks("nvidia nvidia", &[], "vendor");
}

#[test]
fn on_a_shared_gpu() {
    checks("nvidia:0 nvidia:0 nvidia:0", &[], "ipc");
}

#[test]
fn staged() {
    checks("nvidia nvidia", &[("INFINICCL_DEVICE_PATH", "staged")], "staged");
}

#[test]
fn on_islands() {
    checks("nvidia:0 nvidia:1 nvidia:0 nvidia:1", &[], "islands");
}

#[test]
fn graphs_replay_beside_cpu_ranks() {
    for (ranks, path) in [("nvidia cpu", "staged"), ("nvidia:0 cpu nvidia:1", "islands")] {
        let devices = Devices::of(ranks);
        let outcome = devices.run(&devices.job([env!("CARGO_BIN_EXE_iccl-streams")]));
        outcome.assert_success().assert_printed(0, &format!("path: {path}"));
        outcome.assert_printed(0, "replayed 1000 times").assert_printed(0, "replayed 4 times");
    }
}

#[test]
fn a_call_on_the_device_leaves_the_slots_to_an_earlier_call_in_host_memory() {
    const LEN: usize = 100_000;
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        let mut on_device = DeviceBuffer::from_slice(comm.device(), &[2_u32; LEN]).unwrap();
        let mut second = || comm.run(op::all_reduce_in_place(&mut on_device, Sum)).unwrap();
        if comm.rank() == 0 {
            let first = comm.start(op::broadcast_in_place(vec![1_u32; LEN], 0)).unwrap();
            second();
            comm.send(&[0_u8], 1, 0).unwrap();
            first.wait().unwrap();
        } else {
            let mut first = DeviceBuffer::<u32>::zeroed(comm.device(), LEN).unwrap();
            comm.recv(&mut [0_u8], 0, 0).unwrap();
            comm.broadcast_in_place(&mut first, 0).unwrap();
            second();
            comm.synchronize().unwrap();
            assert!(first.to_vec().unwrap() == [1; LEN]);
        }
        comm.synchronize().unwrap();
        assert!(on_device.to_vec().unwrap() == [4; LEN]);
    });
    let devices = Devices::of("nvidia metax");
    devices.run(&devices.job(program)).assert_success();
}
