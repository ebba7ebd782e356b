//! Requests on device memory that are awaited while their streams wait for a peer.

use std::time::Duration;

use comm::{Communicator, DeviceBuffer, ErrorKind, ReduceOp, op};
use iccl_tests::devices::Devices;
use iccl_tests::{as_rank, block_on};

use crate::PATHS;

#[test]
fn a_future_is_woken_by_a_late_peer_and_by_an_abort() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        println!("path: {}", comm.device_path().unwrap());
        let ones = || DeviceBuffer::from_slice(comm.device(), &[1.0_f32; 2000]).unwrap();
        let start = |buffer| comm.start(op::all_reduce_in_place(buffer, ReduceOp::Sum));
        let be_late = || {
            comm.recv(&mut [0_u8], 0, 1).unwrap();
            std::thread::sleep(Duration::from_millis(20));
        };
        // A vendor's library may connect in its first call, which then waits for the peers.
        let warm = block_on(start(ones()).unwrap()).unwrap();
        if comm.rank() == 1 {
            be_late();
        }
        let request = start(warm).unwrap();
        if comm.rank() == 0 {
            assert!(!request.wait_timeout(Duration::from_millis(5)));
            comm.send(&[0_u8], 1, 1).unwrap();
        }
        let sum = block_on(request).unwrap();
        assert_eq!(sum.to_vec().unwrap(), [9.0; 2000]);
        comm.barrier().unwrap();

        if comm.rank() == 1 {
            comm.recv(&mut [0_u8], 2, 1).unwrap();
            be_late();
            return comm.abort();
        }
        let request = start(sum).unwrap();
        comm.send(&[0_u8], 1, 1).unwrap();
        let error = block_on(request).unwrap_err().error;
        assert_eq!((error.kind(), error.culprit()), (ErrorKind::Aborted, Some(1)), "{error}");
    });
    // With some other vendors, staged calls block their caller.
    for (path, ranks) in PATHS.into_iter().filter(|(_, ranks)| ranks.starts_with("nvidia")) {
        let devices = Devices::of(ranks);
        let outcome = devices.run(&devices.job(&program));
        outcome.assert_success().assert_printed(0, &format!("path: {path}"));
    }
}
