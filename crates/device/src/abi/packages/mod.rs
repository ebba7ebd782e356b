//! Checks our symbols, constants and PTX against the vendors' own packages, without a device.
//!
//! The names and types of functions are those that the loaders ask for.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "these are tests")]

mod program;

use std::cell::RefCell;
use std::fs;
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::process::Command;

use iccl_ccl::{CclFlavor, CclLibrary};
use iccl_core::{Stream, Vendor};
use iccl_standins::Standin;
use libloading::Library;
use nccl_sys::nccl::{self, Config, dtype};

use self::program::{Program, output};
use super::{Attributes, CopyDirection, IpcHandle, capture, driver, runtime};
use crate::vendors::VENDORS;

thread_local! {
    /// Each symbol that this thread has looked up, and the type that it took it for.
    pub(super) static LOOKUPS: RefCell<Vec<(String, &'static str)>> = RefCell::default();
}

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn installed(path: &str) -> PathBuf {
    let path = repository().join("target/vendors").join(path);
    assert!(path.exists(), "{} is missing; run .ci/install", path.display());
    path
}

#[track_caller]
fn succeed<T>(outcome: Result<T, String>) -> T {
    outcome.unwrap_or_else(|printed| panic!("{printed}"))
}

fn open(path: &Path) -> &'static Library {
    // SAFETY: it is a stand-in or NCCL, whose initialisers need no device.
    Box::leak(Box::new(unsafe { Library::new(path) }.unwrap()))
}

/// Runs `vendor`'s loader on its stand-in. Returns every symbol that the loader asked for, even a
/// missing one.
fn load(vendor: Vendor, standin: iccl_standins::Vendor) -> Vec<(String, &'static str)> {
    let spec = VENDORS.iter().find(|spec| spec.vendor == vendor).unwrap();
    let directory = Standin::new(standin).directory();
    let file = spec.runtime.iter().find(|file| directory.join(file).exists()).unwrap();
    succeed(spec.abi.load(open(&directory.join(file)), vendor));
    LOOKUPS.take()
}

fn per_thread_stream(vendor: Vendor) -> usize {
    // SAFETY: the stream is given to no runtime.
    let stream = |handle| unsafe { Stream::from_raw(std::ptr::without_provenance_mut(handle)) };
    (0..16).find(|&handle| stream(handle).is_per_thread(vendor)).unwrap()
}

fn cuda_header() -> Program {
    // Without this, the header hides the older symbols that the driver still exports.
    let head = "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>";
    Program::new(head, &[installed("nvidia/cuda_runtime/include")])
}

#[test]
#[ignore = "needs the vendors' packages, from .ci/install"]
fn cudas_driver() {
    let lookups = load(Vendor::Nvidia, iccl_standins::Vendor::Nvidia);
    let mut program = cuda_header();
    program.same_struct::<IpcHandle>("CUipcMemHandle");
    for (name, signature) in &lookups {
        program.function(name, signature);
    }
    program.value("CUDA_ERROR_NOT_INITIALIZED", crate::runtime::NOT_INITIALIZED);
    program.value("CUDA_ERROR_NO_DEVICE", crate::runtime::NO_DEVICE);
    program.value("CUDA_ERROR_NOT_READY", driver::NOT_READY);
    program.value("CU_EVENT_DISABLE_TIMING", driver::UNTIMED);
    program.value("CU_EVENT_WAIT_EXTERNAL", crate::graph::WAIT_EXTERNAL);
    program.value("CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS", crate::memory::LAZY_PEER_ACCESS);
    program.value("CU_MEMHOSTALLOC_PORTABLE", driver::PORTABLE);
    program.value("CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL", driver::DEVICE_ORDINAL);
    program.value("CU_POINTER_ATTRIBUTE_IS_MANAGED", driver::IS_MANAGED);
    program.value("CU_POINTER_ATTRIBUTE_MEMORY_TYPE", driver::MEMORY_TYPE);
    program.value("CU_STREAM_CAPTURE_MODE_RELAXED", capture::RELAXED_CAPTURE);
    program.value("CU_STREAM_CAPTURE_STATUS_NONE", capture::NOT_CAPTURING);
    program.value("CU_STREAM_NON_BLOCKING", driver::NON_BLOCKING);
    program.value("CU_STREAM_PER_THREAD", per_thread_stream(Vendor::Nvidia));
    program.value("CU_STREAM_WAIT_VALUE_GEQ", crate::stream::AT_LEAST);
    succeed(program.run());
}

#[test]
#[ignore = "needs the vendors' packages, from .ci/install"]
fn hips_runtime() {
    let lookups = load(Vendor::Rocm, iccl_standins::Vendor::Rocm);
    let head = "#define __HIP_PLATFORM_AMD__\n#define __HIP_DISABLE_CPP_FUNCTIONS__\n\
                #include <hip/hip_runtime_api.h>";
    let mut program = Program::new(head, &[installed("hip/usr/include")]);
    // It is read and not loaded, which would take the rest of ROCm.
    let mut nm = Command::new("nm");
    nm.args(["--dynamic", "--defined-only", "--just-symbols", "--without-symbol-versions"]);
    let exports = succeed(output(nm.arg(installed("hip/lib/libamdhip64.so"))));
    let is_exported = |name: &str| exports.lines().any(|it| it == name);
    // Debian 12 has HIP 5.2, which is older than this optional function.
    let is_too_new = |name: &str| name == "hipLaunchHostFunc" && !is_exported(name);
    for (name, signature) in lookups.iter().filter(|it| !is_too_new(&it.0)) {
        assert!(is_exported(name), "HIP does not export {name}");
        program.function(name, signature);
    }
    let untimed = VENDORS.iter().find_map(|spec| match spec.abi {
        super::Abi::Runtime(flavor) if spec.vendor == Vendor::Rocm => Some(flavor.untimed_event),
        _ => None,
    });
    program.value("hipErrorNoDevice", crate::runtime::NO_DEVICE);
    program.value("hipErrorNotReady", runtime::NOT_READY);
    program.value("hipEventDisableTiming", untimed.unwrap());
    program.value("hipMemcpyDeviceToDevice", runtime::copy_kind(CopyDirection::WithinDevice));
    program.value("hipMemcpyDeviceToHost", runtime::copy_kind(CopyDirection::ToHost));
    program.value("hipMemcpyHostToDevice", runtime::copy_kind(CopyDirection::ToDevice));
    program.value("hipStreamCaptureModeRelaxed", capture::RELAXED_CAPTURE);
    program.value("hipStreamCaptureStatusNone", capture::NOT_CAPTURING);
    program.value("hipStreamNonBlocking", runtime::NON_BLOCKING);
    program.value("hipStreamPerThread", per_thread_stream(Vendor::Rocm));
    program.value("offsetof(hipPointerAttribute_t, device)", offset_of!(Attributes, device));
    program.value("offsetof(hipPointerAttribute_t, isManaged)", offset_of!(Attributes, is_managed));
    program.value(&format!("sizeof(hipPointerAttribute_t) <= {}", size_of::<Attributes>()), 1);
    succeed(program.run());
}

#[test]
#[ignore = "needs the vendors' packages, from .ci/install"]
fn nccl() {
    let library = open(&installed("nccl/lib/libnccl.so.2"));
    let collectives = succeed(CclLibrary::load(library, CclFlavor::Nccl));
    let directories = ["nccl/include", "nvidia/cuda_runtime/include", "nvidia/cuda_nvcc/include"];
    // These include guards leave out CUDA's small floats, whose headers need a further package.
    let head = "#define __CUDA_FP16_H__\n#define __CUDA_BF16_H__\n#define __CUDA_FP8_H__\n\
                #define __CUDA_BF16_TYPES_EXIST__\n#include <limits.h>\n#include <nccl.h>\n\
                ncclConfig_t config = NCCL_CONFIG_INITIALIZER;";
    let mut program = Program::new(head, &directories.map(installed));
    program.same_struct::<nccl::UniqueId>("ncclUniqueId");
    for (name, signature) in
        [nccl::Control::signatures(), nccl_sys::Transfers::signatures()].concat()
    {
        nccl_sys::Symbols { library, prefix: "nccl" }.require(name).unwrap();
        program.function(&format!("nccl{name}"), signature);
    }
    let constants = [
        ("ncclSuccess", nccl_sys::SUCCESS),
        ("ncclInProgress", nccl::IN_PROGRESS),
        ("NCCL_SPLIT_NOCOLOR", nccl::NO_COLOR),
        ("ncclSum", nccl_sys::SUM),
        ("ncclProd", nccl_sys::PROD),
        ("ncclMax", nccl_sys::MAX),
        ("ncclMin", nccl_sys::MIN),
        ("ncclAvg", nccl::AVG),
        ("ncclInt8", dtype::I8),
        ("ncclUint8", dtype::U8),
        ("ncclInt32", dtype::I32),
        ("ncclUint32", dtype::U32),
        ("ncclInt64", dtype::I64),
        ("ncclUint64", dtype::U64),
        ("ncclFloat16", dtype::F16),
        ("ncclBfloat16", dtype::BF16),
        ("ncclFloat32", dtype::F32),
        ("ncclFloat64", dtype::F64),
        ("NCCL_CONFIG_UNDEF_INT", Config::NON_BLOCKING.cga_cluster_size),
    ];
    for (theirs, ours) in constants {
        program.value(theirs, ours);
    }
    program.value("NCCL_VERSION_CODE", collectives.version());
    program.value("config.magic", Config::NON_BLOCKING.magic);
    program.value("offsetof(ncclConfig_t, magic)", offset_of!(Config, magic));
    program.value("offsetof(ncclConfig_t, version)", offset_of!(Config, version));
    program.value("offsetof(ncclConfig_t, blocking)", offset_of!(Config, blocking));
    program.value("offsetof(ncclConfig_t, minCTAs)", Config::NON_BLOCKING.size);
    succeed(program.run());
}

#[test]
#[ignore = "needs the vendors' packages, from .ci/install"]
fn nccl_stops_calling_a_library_that_was_loaded_before_it() {
    const INVALID_ARGUMENT: i32 = 4;
    let directory = tempfile::tempdir().unwrap();
    let [source, earlier] = ["earlier.c", "earlier.so"].map(|name| directory.path().join(name));
    fs::write(&source, "int ncclBroadcast(void) { return 77; }").unwrap();
    succeed(output(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&earlier, &source])));
    // SAFETY: the first library is the line above. `ncclBcast` has six arguments that fit a word. It
    // passes them to `ncclBroadcast`, which rejects a null communicator before it uses the others.
    unsafe {
        let flags = libc::RTLD_NOW | libc::RTLD_GLOBAL;
        std::mem::forget(libloading::os::unix::Library::open(Some(&earlier), flags).unwrap());
        type Bcast = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> i32;
        let bcast = *open(&installed("nccl/lib/libnccl.so.2")).get::<Bcast>(b"ncclBcast").unwrap();
        assert_eq!(bcast(0, 0, 0, 0, 0, 0), 77);
        iccl_os::loader::bind_to_itself(bcast as usize, &["nccl"]).unwrap();
        assert_eq!(bcast(0, 0, 0, 0, 0, 0), INVALID_ARGUMENT);
    }
}

#[test]
#[ignore = "needs the vendors' packages, from .ci/install"]
fn every_ptx_file_assembles() {
    let entries =
        |path: PathBuf| fs::read_dir(path).into_iter().flatten().map(|it| it.unwrap().path());
    let files = entries(repository().join("crates")).flat_map(|it| entries(it.join("kernels")));
    let files = Vec::from_iter(files.filter(|file| file.extension().is_some_and(|it| it == "ptx")));
    assert!(!files.is_empty());
    let directory = tempfile::tempdir().unwrap();
    for file in files {
        let mut ptxas = Command::new(installed("nvidia/cuda_nvcc/bin/ptxas"));
        ptxas.args(["--gpu-name=sm_90", "--warning-as-error", "--output-file"]);
        succeed(output(ptxas.arg(directory.path().join("kernels.cubin")).arg(file)));
    }
}

#[test]
#[ignore = "needs the vendors' packages, from .ci/install"]
fn a_wrong_declaration_is_noticed() {
    let mut program = cuda_header();
    program.value("CUDA_ERROR_NOT_READY", 34);
    program.function("cuMemAlloc", "fn(*mut *mut u8, usize) -> i32");
    program.function("cuStreamWaitEvent", "fn(*mut u8, *mut u8) -> i32");
    program.function("cuDeviceGetCount", "fn(*mut u64) -> i32");
    assert_eq!(program.run().unwrap_err().matches("differs: ").count(), 4);
}
