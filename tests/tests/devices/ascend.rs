//! What Ascend's runtime and HCCL lack or forbid, and what we do instead.

use std::ptr;

use comm::ReduceOp::Sum;
use comm::{Communicator, DataType, DeviceBuffer, ErrorKind, RawBuffer, Stream, op};
use iccl_standins::Vendor;
use iccl_tests::devices::Devices;
use iccl_tests::{as_rank, raise};
use rustix::process::Signal;

use crate::runtimes::{call, out, try_call};
use crate::sum_ones;
use crate::unordered::pattern;

fn on_hccl() -> Communicator {
    let comm = Communicator::world().unwrap();
    assert!(comm.device_path().unwrap().starts_with("vendor"));
    comm
}

#[test]
fn messages_keep_their_order_although_hccl_sorts_a_batch() {
    let program = as_rank(|| {
        let comm = on_hccl();
        let values = [(1_u32, 3), (2, 500), (3, 40), (4, 40)].map(|(value, len)| vec![value; len]);
        if comm.rank() == 0 {
            let buffers = values.map(|it| DeviceBuffer::from_slice(comm.device(), &it).unwrap());
            let mut group = comm.group();
            for buffer in &buffers {
                group.add(op::send(buffer, 1, 0)).unwrap();
            }
            group.run().unwrap();
            comm.synchronize().unwrap();
        } else {
            for sent in values {
                let mut buffer = DeviceBuffer::<u32>::zeroed(comm.device(), sent.len()).unwrap();
                comm.recv(&mut buffer, 0, 0).unwrap();
                assert_eq!(buffer.to_vec().unwrap(), sent);
            }
        }
    });
    let devices = Devices::of("ascend ascend");
    devices.run(&devices.job(program)).assert_success();
    assert_eq!(devices.counters(0).send.calls, 4);
}

#[test]
fn a_root_copies_its_broadcast_at_any_offsets() {
    let program = as_rank(|| {
        let (comm, len) = (on_hccl(), (2 << 20) + 77);
        let values = Vec::from_iter((0..len + 64).map(|at| (at % 251) as u8));
        let mut input = DeviceBuffer::from_slice(comm.device(), &values).unwrap();
        for (from, to) in [(0, 0), (5, 5), (5, 6)] {
            let mut output = DeviceBuffer::<u8>::zeroed(comm.device(), len + 64).unwrap();
            // SAFETY: both parts lie in buffers that outlive the call.
            let [source, mut target] =
                [(&mut input, from), (&mut output, to)].map(|(it, at)| unsafe {
                    RawBuffer::new(it.as_mut_ptr().wrapping_byte_add(at), len, DataType::U8)
                });
            comm.broadcast(&source, &mut target, 0).unwrap();
            let expected = [&vec![0; to], &values[from..from + len], &vec![0; 64 - to]].concat();
            assert!(output.to_vec().unwrap() == expected, "from {from} to {to}");
        }
    });
    let devices = Devices::of("ascend");
    devices.run(&devices.job(program)).assert_success();
    // Besides the three outputs that were read, only the misaligned bytes came to the host.
    let (len, to_host) = ((2 << 20) + 77, devices.counters(0).bytes_to_host);
    assert_eq!(to_host, 3 * (len + 64) + 59 + len);
}

#[test]
fn a_long_reduce_leaves_the_inputs_alone() {
    let program = as_rank(|| {
        let (comm, len) = (on_hccl(), (2 << 20) + 77);
        let values = pattern(0, len).into_iter().map(|it| it as i32).collect::<Vec<_>>();
        let input = DeviceBuffer::from_slice(comm.device(), &values).unwrap();
        let mut output = DeviceBuffer::<i32>::zeroed(comm.device(), len).unwrap();
        comm.reduce(&input, &mut output, Sum, 1).unwrap();
        let factor = 2 * comm.rank() as i32;
        assert!(output.to_vec().unwrap().into_iter().eq(values.iter().map(|it| factor * it)));
        assert!(input.to_vec().unwrap() == values);
    });
    let devices = Devices::of("ascend ascend");
    devices.run(&devices.job(program)).assert_success();
}

#[test]
fn a_dead_peer_leaves_poison_and_a_stream_that_works() {
    let program = as_rank(|| {
        let comm = on_hccl();
        let mut buffer = DeviceBuffer::from_slice(comm.device(), &[1.0_f32; 8]).unwrap();
        if comm.rank() == 1 {
            comm.recv(&mut [0_u8], 0, 1).unwrap();
            raise(Signal::KILL);
        }
        // The peer dies once this rank has had time to enter HCCL, where connecting may block it.
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(std::time::Duration::from_millis(200));
                _ = comm.send(&[0_u8], 1, 1);
            });
            _ = comm.all_reduce_in_place(&mut buffer, Sum);
        });
        assert!(buffer.to_vec().unwrap().iter().all(|it| it.is_nan()));
        let error = comm.status().unwrap_err();
        assert_eq!((error.kind(), error.culprit()), (ErrorKind::PeerLost, Some(1)), "{error}");
    });
    let connecting = Devices::of("ascend ascend").with(|_, it| it.connecting_lazily());
    for devices in [Devices::of("ascend ascend"), connecting] {
        devices.run(&devices.job(&program)).assert_success_but(&[1]);
    }
}

#[test]
fn a_program_that_synchronises_the_device_itself_gets_an_error_when_its_peer_dies() {
    const STREAM_ABORT: i32 = 107_023;
    let program = as_rank(|| {
        let comm = on_hccl();
        let mut buffer = DeviceBuffer::from_slice(comm.device(), &[1.0_f32; 8]).unwrap();
        if comm.rank() == 1 {
            comm.recv(&mut [0_u8], 0, 1).unwrap();
            raise(Signal::KILL);
        }
        comm.all_reduce_in_place(&mut buffer, Sum).unwrap();
        _ = comm.send(&[0_u8], 1, 1);
        // SAFETY: the stand-in is loaded, and the signatures are those of `acl_rt.h`.
        let code = unsafe {
            call((Vendor::Ascend, "libascendcl.so"), "aclrtSetDevice", [0; 3]);
            try_call((Vendor::Ascend, "libascendcl.so"), "aclrtSynchronizeDevice", [0; 3])
        };
        // The abort may also have come first.
        let is_poisoned = || buffer.to_vec().unwrap().iter().all(|it| it.is_nan());
        assert!(code == STREAM_ABORT || (code == 0 && is_poisoned()), "{code}");
    });
    let devices = Devices::of("ascend ascend");
    devices.run(&devices.job(program)).assert_success_but(&[1]);
}

#[test]
fn a_task_that_fails_is_not_taken_for_complete() {
    let program = as_rank(|| {
        let comm = on_hccl();
        let mut buffer = DeviceBuffer::from_slice(comm.device(), &[1.0_f32; 8]).unwrap();
        _ = comm.all_reduce_in_place(&mut buffer, Sum);
        assert!(buffer.to_vec().unwrap().iter().all(|it| it.is_nan()));
        let error = comm.status().unwrap_err().to_string();
        assert!(error.contains("HcclGetCommAsyncError failed with code 21"), "{error}");
    });
    let devices = Devices::of("ascend").with(|_, it| it.async_error_after(0));
    devices.run(&devices.job(program)).assert_success();
}

#[test]
fn a_device_that_cannot_abort_a_stream_is_staged() {
    let program = as_rank(|| {
        comm::init_logging_or(comm::ByDefault::Warnings).unwrap();
        let comm = Communicator::world().unwrap();
        assert!(comm.device_path().unwrap().starts_with("staged"));
        sum_ones(&comm, 10_000).unwrap();
    });
    const NOT_SUPPORTED: i32 = 207_000;
    let devices = Devices::of("ascend ascend ascend").with(|rank, it| match rank {
        0 => it.failing("aclrtStreamAbort", NOT_SUPPORTED),
        1 => it.failing("aclrtValueWait", NOT_SUPPORTED),
        _ => it.without_stream_waits().without("aclrtLaunchHostFunc"),
    });
    let outcome = devices.run(&devices.job(program).env("INFINICCL_LOG", "warn"));
    for rank in 0..3 {
        outcome.assert_success().assert_printed(rank, "since it cannot abort a stream");
    }
}

#[test]
fn a_capture_is_rejected_and_left_valid() {
    let program = as_rank(|| {
        let (comm, acl) = (on_hccl(), (Vendor::Ascend, "libascendcl.so"));
        let mut buffer = DeviceBuffer::<f32>::zeroed(comm.device(), 8).unwrap();
        let (mut raw, mut graph) = (0, 0);
        // SAFETY: the arguments are those of `acl_rt.h`, and the stream is never destroyed.
        unsafe {
            call(acl, "aclrtSetDevice", [0; 3]);
            call(acl, "aclrtCreateStream", [out(&mut raw), 0, 0]);
            let stream = Stream::from_raw(ptr::with_exposed_provenance_mut(raw));
            call(acl, "aclmdlRICaptureBegin", [raw, 0, 0]);
            let error = comm.run(op::all_reduce_in_place(&mut buffer, Sum).on(stream)).unwrap_err();
            assert!(error.to_string().contains("cannot be captured"), "{error}");
            call(acl, "aclmdlRICaptureEnd", [raw, out(&mut graph), 0]);
        }
        sum_ones(&comm, 8).unwrap();
    });
    let devices = Devices::of("ascend");
    devices.run(&devices.job(program)).assert_success();
}
