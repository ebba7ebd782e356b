//! Checks our reduce kernel: its partial results, and its replay between a library's transfers.

use comm::DataType::{Bf16, F8E4M3, F8E5M2, F16, F32};
use comm::ReduceOp::{Avg, Prod, Sum};
use comm::{Communicator, Config, DeviceBuffer, Stream, Vendor};
use iccl_core::Topology;
use iccl_device::{Device, ReduceInputs, ReduceKernel, Reduction, Runtime};
use iccl_tests::reproducible::{Case, Kind, elements};

use crate::Checked;
use crate::gpu::Gpu;

/// Small and large reductions of each kind must replay on new inputs, with the bits of CPUs.
pub(crate) fn graph(parent: &Communicator, gpu: &Gpu) -> Checked<String> {
    const REPLAYS: u64 = 2;
    if !parent.device_path().is_some_and(|path| path.starts_with("vendor")) {
        return Ok("skipped, since this is not the vendor's path".into());
    }
    let (comm, mut cases) = (&Config::new().reproducible(true).world()?, Vec::new());
    for kind in [Kind::AllReduce, Kind::ReduceScatter, Kind::Reduce { root: 0 }] {
        for (dtype, each, is_in_place) in [(Bf16, 4096, true), (F32, 300_001 / comm.size(), false)]
        {
            let case =
                Case { kind, dtype, op: Sum, count: each * comm.size(), skew: 0, is_in_place };
            cases.push((case, case.arrays(comm, comm.device(), 0)?));
        }
    }
    let calls = || cases.iter().try_for_each(|(case, it)| case.enqueue(comm, it, gpu.stream()));
    calls()?;
    comm.synchronize()?;
    let graph = gpu.capture(calls)??;
    for turn in 1..=REPLAYS {
        cases.iter_mut().try_for_each(|(case, it)| it.refill(&[case.input(comm, turn)]))?;
        // SAFETY: the arrays are dropped after the graph.
        unsafe { graph.replay() }?;
        comm.status()?;
        cases.iter().try_for_each(|(case, arrays)| case.expect(comm, arrays, turn))?;
    }
    Ok(format!("replayed {REPLAYS} times"))
}

/// Reducing two nodes' widened partial results must give the bits of reducing all four inputs at
/// once. Calls do the former only between nodes, so one node cannot check it through them.
pub(crate) fn partial_results(comm: &Communicator, _: &Gpu) -> Checked<String> {
    const COUNT: usize = 2003;
    const STRIDE: usize = 8192;
    let index = comm.device().index().ok_or("this rank has no device")?;
    let current = &Device::open(Runtime::of(Vendor::Nvidia)?, index)?.enter()?;
    let (kernel, stream) = (ReduceKernel::load(current)?, Stream::default());
    let order = ReduceKernel::order(&Topology::from_labels([0, 0, 1, 1]));
    let mut order = DeviceBuffer::from_slice(comm.device(), &order)?;
    let narrow = [F8E4M3, F8E5M2, F16, Bf16];
    for (dtype, op) in narrow.into_iter().flat_map(|it| [Sum, Prod, Avg].map(|op| (it, op))) {
        // Four inputs, two partial results, and the two results.
        let mut bytes = elements(dtype, 4 * STRIDE / dtype.size(), 7);
        bytes.resize(8 * STRIDE, 0);
        let mut memory = DeviceBuffer::from_slice(comm.device(), &bytes)?;
        let start = memory.as_mut_ptr().cast::<u8>();
        let slot = |number: usize| start.wrapping_add(number * STRIDE);
        let parts = |first, ranks, order| ReduceInputs {
            first: slot(first),
            stride: STRIDE,
            ranks,
            count: COUNT,
            order,
        };
        let pair = |from, to, input, output, divisor| {
            let reduction = Reduction { op, input, output, divisor, own: (1, slot(from + 1)) };
            // SAFETY: each slot has room for the elements, and `memory` waits for the kernel.
            unsafe {
                kernel.compute(current, to, parts(from, 2, std::ptr::null()), reduction, stream)
            }
        };
        pair(0, slot(4), dtype, F32, 1)?;
        pair(2, slot(5), dtype, F32, 1)?;
        pair(4, slot(6), F32, dtype, 4)?;
        let all = parts(0, 4, order.as_mut_ptr().cast_const().cast());
        // SAFETY: each slot has room for the elements, and both buffers wait for the kernel.
        unsafe { kernel.run(current, slot(7), all, dtype, op, stream) }?;
        let bytes = memory.to_vec()?;
        let (in_two_steps, at_once) = bytes[6 * STRIDE..].split_at(STRIDE);
        if in_two_steps != at_once || at_once.iter().all(|&byte| byte == 0) {
            return Err(format!("the {op} of {dtype} differs").into());
        }
    }
    Ok("right".into())
}
