//! Where the vendors' runtimes differ from CUDA's, and from each other.

use std::ffi::CString;
use std::time::Duration;
use std::{mem, ptr, thread};

use comm::ReduceOp::Sum;
use comm::{Communicator, DataType, Device, DeviceBuffer, ErrorKind, RawBuffer, Stream, op};
use iccl_standins::{Standin, Vendor};
use iccl_tests::as_rank;
use iccl_tests::devices::Devices;

/// Calls `name` in a stand-in's runtime as a program would, and expects success.
///
/// # Safety
///
/// The function takes no more than these integers and pointers, and they are valid for it.
pub(crate) unsafe fn call(library: (Vendor, &str), name: &str, arguments: [usize; 3]) {
    // SAFETY: the requirements are the same.
    assert_eq!(unsafe { try_call(library, name, arguments) }, 0, "{name}");
}

/// As [`call`], but returns the function's code.
///
/// # Safety
///
/// As for [`call`].
pub(crate) unsafe fn try_call(
    (vendor, file): (Vendor, &str),
    name: &str,
    [a, b, c]: [usize; 3],
) -> i32 {
    let path = Standin::new(vendor).directory().join(file);
    let [path, symbol] = [path.to_str().unwrap(), name].map(|it| CString::new(it).unwrap());
    // SAFETY: `path` and `symbol` are C strings, and the caller guarantees that the function takes
    // these arguments.
    unsafe {
        let function = libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_NOW), symbol.as_ptr());
        let function: Option<extern "C" fn(usize, usize, usize) -> i32> = mem::transmute(function);
        function.expect(name)(a, b, c)
    }
}

pub(crate) fn out(word: &mut usize) -> usize {
    ptr::from_mut(word).expose_provenance()
}

#[test]
fn every_vendors_capture_is_noticed_and_left_valid() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        let like_cuda = ["StreamCreateWithFlags", "StreamBeginCapture", "StreamEndCapture"];
        let (runtime, prefix, names) = [
            ((Vendor::Moore, "libmusart.so"), "musa", like_cuda),
            ((Vendor::Metax, "libmcruntime.so"), "mc", like_cuda),
            ((Vendor::Rocm, "libamdhip64.so.6"), "hip", like_cuda),
            (
                (Vendor::Cambricon, "libcnrt.so"),
                "cnrtQueue",
                ["Create", "BeginCapture", "EndCapture"],
            ),
            (
                (Vendor::Iluvatar, "libcuda.so.1"),
                "cuStream",
                ["Create", "BeginCapture_v2", "EndCapture"],
            ),
        ][comm.rank()];
        let [create, begin, end] = names.map(|name| format!("{prefix}{name}"));
        let mut buffer = DeviceBuffer::<f32>::zeroed(comm.device(), 8).unwrap();
        let (mut raw, mut graph) = (0, 0);
        // SAFETY: the arguments are those of the vendors' headers, and the stream is never destroyed.
        unsafe {
            if runtime.0 == Vendor::Iluvatar {
                call(runtime, "cuDevicePrimaryCtxRetain", [out(&mut raw), 0, 0]);
                call(runtime, "cuCtxSetCurrent", [raw, 0, 0]);
            }
            call(runtime, &create, [out(&mut raw), 1, 0]);
            let stream = Stream::from_raw(ptr::with_exposed_provenance_mut(raw));
            let mut sum = || comm.run(op::all_reduce_in_place(&mut buffer, Sum).on(stream));
            // Our threads poll for this call's completion during the capture.
            sum().unwrap();
            call(runtime, &begin, [raw, 0, 0]);
            // Even a runtime that has stream waits is not known to capture them.
            let error = sum().unwrap_err();
            assert!(error.to_string().contains("cannot be captured"), "{error}");
            thread::sleep(Duration::from_millis(200));
            call(runtime, &end, [raw, out(&mut graph), 0]);
        }
        comm.synchronize().unwrap();
    });
    let devices = Devices::of("moore metax rocm cambricon iluvatar");
    devices.run(&devices.job(program)).assert_success();
    assert!(devices.counters(4).stream_waits > 0);
}

#[test]
fn calls_on_the_streams_of_two_threads_keep_their_order() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        let handle = if comm.device().vendor() == Some(comm::Vendor::Cambricon) { 1 } else { 2 };
        // SAFETY: it is the vendor's handle of the per-thread stream.
        let stream = unsafe { Stream::from_raw(ptr::without_provenance_mut(handle)) };
        let mut value =
            DeviceBuffer::from_slice(comm.device(), &[[7_u32, 0][comm.rank()]]).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| match comm.rank() {
                0 => {
                    thread::sleep(Duration::from_millis(300));
                    comm.run(op::send(&value, 1, 0).on(stream)).unwrap();
                }
                _ => comm.run(op::recv(&mut value, 0, 0).on(stream)).map(drop).unwrap(),
            });
        });
        comm.run(op::broadcast_in_place(&mut value, 1).on(stream)).unwrap();
        comm.device().synchronize().unwrap();
        assert_eq!(value.to_vec().unwrap(), [7]);
    });
    for devices in ["cambricon cambricon", "nvidia nvidia"].map(Devices::of) {
        devices.run(&devices.job(&program)).assert_success();
    }
}

#[test]
fn a_fault_on_moores_device_is_not_taken_for_a_late_peer() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        let error = crate::sum_ones(&comm, 8).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::System, "{error}");
        assert!(error.to_string().contains("musaEventQuery failed with code 700"), "{error}");
    });
    let devices = Devices::of("moore moore").with(|_, it| it.failing("musaEventQuery", 700));
    devices.run(&devices.job(program).env("INFINICCL_TIMEOUT", "10")).assert_success();
}

#[test]
fn managed_memory_serves_any_device() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        let mut values = DeviceBuffer::from_slice(comm.device(), &[1.0_f32; 4]).unwrap();
        // SAFETY: the buffer outlives the calls, and is read once they have ended.
        let mut own = unsafe { RawBuffer::new(values.as_mut_ptr().cast(), 4, DataType::F32) };
        let (cuda, hip) = ((Vendor::Nvidia, "libcuda.so.1"), (Vendor::Rocm, "libamdhip64.so.6"));
        let (mut context, mut address) = (0, 0);
        // SAFETY: the arguments are those of the vendors' headers, and the memory is never freed.
        let mut managed = unsafe {
            if comm.device().vendor() == Some(comm::Vendor::Nvidia) {
                call(cuda, "cuDevicePrimaryCtxRetain", [out(&mut context), 5, 0]);
                call(cuda, "cuCtxSetCurrent", [context, 0, 0]);
                call(cuda, "cuMemAllocManaged", [out(&mut address), 16, 1]);
            } else {
                call(hip, "hipSetDevice", [5, 0, 0]);
                call(hip, "hipMallocManaged", [out(&mut address), 16, 1]);
            }
            RawBuffer::new(ptr::with_exposed_provenance_mut(address), 4, DataType::F32)
        };
        comm.all_reduce(&own, &mut managed, Sum).unwrap();
        comm.all_reduce(&managed, &mut own, Sum).unwrap();
        comm.synchronize().unwrap();
        assert_eq!(values.to_vec().unwrap(), [4.0; 4]);
    });
    for devices in ["nvidia nvidia", "rocm rocm"].map(Devices::of) {
        devices.run(&devices.job(&program)).assert_success();
    }
}

#[test]
fn a_parsed_device_is_the_one_that_the_variable_gives() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        assert_eq!(comm.device().to_string(), format!("metax:{}", comm.rank()));
        for text in [&comm.device().to_string(), " MetaX ", "auto"] {
            assert_eq!(text.parse::<Device>().unwrap(), comm.device(), "{text}");
        }
        assert_eq!(Device::CPU.to_string().parse::<Device>().unwrap(), Device::CPU);
        for text in ["", "gpu", "metax:", "metax:-1", "metax:2"] {
            assert_eq!(text.parse::<Device>().unwrap_err().argument(), Some("device"), "{text}");
        }
    });
    let devices = Devices::of("metax metax").with(|_, standin| standin.devices(2));
    devices.run(&devices.job(&program)).assert_success();
}
