//! What the vendors' collective libraries demand of those who make and end their communicators.

use std::thread;
use std::time::Duration;

use comm::ReduceOp::Sum;
use comm::{Communicator, DeviceBuffer, ErrorKind, Stream, op};
use cudarc::driver::{CudaContext, result, sys};
use iccl_tests::as_rank;
use iccl_tests::devices::Devices;
use rustix::process::{Signal, getpid, kill_process};

/// Rank 1 dies once the others have had time to enter their next call.
fn lose_rank_1(comm: &Communicator) {
    assert!(comm.device_path().unwrap().starts_with("vendor"));
    comm.barrier().unwrap();
    if comm.rank() == 1 {
        thread::sleep(Duration::from_millis(500));
        kill_process(getpid(), Signal::KILL).unwrap();
    }
}

#[test]
fn a_failed_communicator_is_dropped_while_its_graph_lives() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        let context = CudaContext::new(comm.device().index().unwrap()).unwrap();
        let owner = context.new_stream().unwrap();
        let mut buffer = DeviceBuffer::<f32>::zeroed(comm.device(), 8).unwrap();
        let (raw, mode) =
            (owner.cu_stream(), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL);
        // SAFETY: the stream outlives the communicator, and the graph is never launched.
        let graph = unsafe {
            result::stream::begin_capture(raw, mode).unwrap();
            let stream = Stream::from_raw(raw.cast());
            comm.run(op::all_reduce_in_place(&mut buffer, Sum).on(stream)).unwrap();
            result::stream::end_capture(raw).unwrap()
        };
        lose_rank_1(&comm);
        let outcome = comm.all_reduce_in_place(&mut buffer, Sum).and_then(|()| comm.synchronize());
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::PeerLost);
        drop(comm);
        // SAFETY: the driver gave the graph above, and nothing uses it.
        unsafe { result::graph::destroy(graph) }.unwrap();
    });
    let devices = Devices::of("nvidia nvidia");
    devices.run(&devices.job(program)).assert_success_but(&[1]);
}

/// The libraries in which a thread can be made to leave connection set-up.
const INTERRUPTIBLE: [&str; 2] = ["nvidia nvidia", "iluvatar iluvatar"];

#[test]
fn a_peer_may_die_during_connection_set_up() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        let mut buffer = DeviceBuffer::<f32>::zeroed(comm.device(), 8).unwrap();
        lose_rank_1(&comm);
        let error = comm.recv(&mut buffer, 1, 0).and_then(|()| comm.synchronize()).unwrap_err();
        assert_eq!((error.kind(), error.culprit()), (ErrorKind::PeerLost, Some(1)), "{error}");
    });
    for ranks in INTERRUPTIBLE {
        let devices = Devices::of(ranks).with(|_, it| it.connecting_lazily());
        devices.run(&devices.job(&program)).assert_success_but(&[1]);
    }
}

#[test]
fn a_peer_may_fail_while_the_library_splits() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        assert!(comm.split(Some(0), 0).is_err());
        // The abort runs in the background, where the stand-in ends the process if it is unsafe.
        thread::sleep(Duration::from_millis(500));
    });
    for ranks in INTERRUPTIBLE {
        let devices = Devices::of(ranks)
            .with(|rank, it| if rank == 1 { it.failing("ncclCommSplit", 2) } else { it });
        devices.run(&devices.job(&program)).assert_success();
        assert_eq!(devices.counters(0).aborts, 2);
    }
}
