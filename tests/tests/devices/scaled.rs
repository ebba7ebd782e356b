//! Scaled sums of several rounds, and those that are rejected. The conformance suite has the types
//! and the forms, and `iccl-streams` has graphs.

use comm::ReduceOp::Sum;
use comm::{Communicator, DataType, DeviceBuffer, ErrorKind, Scale, bf16, op};
use iccl_tests::as_rank;
use iccl_tests::devices::Devices;

use crate::poison::{assert_poisoned, ones};
use crate::replays::assert_fails;

/// The products of this many elements do not fit the scratch memory of a vendor library.
const COUNT: usize = 1_100_000;

#[test]
fn rounds_fit_the_scratch_memory_with_either_arithmetic() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        let period = |factor: f32| [1.0, 2.0, 3.0].map(|it| bf16::from_f32(factor * it));
        let mut buffer =
            DeviceBuffer::from_slice(comm.device(), &period(1.0).repeat(COUNT / 3)).unwrap();
        let scale = Scale::new(0.5 + comm.rank() as f32);
        comm.run(op::all_reduce_in_place(&mut buffer, Sum).scaled(scale)).unwrap();
        comm.synchronize().unwrap();
        assert!(buffer.to_vec().unwrap() == period(2.0).repeat(COUNT / 3));
    });
    for (is_reproducible, rounds) in [("0", 2), ("1", 0)] {
        let devices = Devices::of("nvidia nvidia");
        let job = devices.job(&program).env("INFINICCL_REPRODUCIBLE", is_reproducible);
        devices.run(&job).assert_success();
        assert_eq!(devices.counters(0).all_reduce.calls, rounds);
    }
}

#[test]
fn a_scale_must_be_where_it_is_said_to_be_and_on_every_rank() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        let (mut buffer, on_host) = (ones(&comm, 4), [2.0_f32]);
        let misaligned = buffer.as_mut_ptr().cast::<u8>().wrapping_add(1).cast_const().cast();
        for (address, words) in [
            (on_host.as_ptr().cast(), "is in host memory"),
            (misaligned, "must be aligned"),
            (std::ptr::null(), "is null"),
        ] {
            // SAFETY: the call is rejected, so nothing reads the address.
            let scale = unsafe { Scale::on_device(address, DataType::F32) };
            let error = comm.run(op::all_reduce_in_place(&mut buffer, Sum).scaled(scale));
            let error = error.unwrap_err();
            assert!(error.argument() == Some("scale") && error.to_string().contains(words));
        }
        comm.barrier().unwrap();
        let call = op::all_reduce_in_place(&mut buffer, Sum);
        _ = comm.run(if comm.rank() == 0 { call.scaled(Scale::new(2.0_f32)) } else { call });
        assert_fails(&comm, ErrorKind::Mismatch, &["scaled sum"]);
        assert_poisoned(&buffer);
    });
    let devices = Devices::of("nvidia:0 nvidia:0");
    devices.run(&devices.job(program)).assert_success();
}
