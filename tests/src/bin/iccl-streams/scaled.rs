//! Checks scaled sums in a graph.

use comm::ReduceOp::Sum;
use comm::{Communicator, DataType, DeviceBuffer, Scale, bf16, op};

use crate::gpu::Gpu;
use crate::{Checked, expect_all, filled};

/// Each replay must read the scale in device memory anew, and calls that differ only in their
/// scales must each keep their own.
pub(crate) fn graph(comm: &Communicator, gpu: &Gpu) -> Checked<String> {
    const REPLAYS: usize = 2;
    /// More than one round on the staged path.
    const BLOCK: usize = 70_001;
    let (device, rank, size, stream) = (comm.device(), comm.rank(), comm.size(), gpu.stream());
    let mut weight = filled(comm, 0, 1)?;
    // SAFETY: `weight` is dropped after the graph, and is written only between replays.
    let on_device = unsafe { Scale::on_device(weight.as_mut_ptr().cast(), DataType::F32) };
    let halves = DeviceBuffer::from_slice(device, &vec![bf16::from_f32(3.0); BLOCK * size])?;
    let mut block = DeviceBuffer::<bf16>::zeroed(device, BLOCK)?;
    let input = filled(comm, 1, 100)?;
    let mut outputs = [filled(comm, 0, 100)?, filled(comm, 0, 100)?, filled(comm, 0, 100)?];
    let mut calls = || {
        let scales = [on_device, Scale::new(2.0_f32), Scale::new(-0.5_f32)];
        for (output, scale) in outputs.iter_mut().zip(scales) {
            comm.run(op::all_reduce(&input, output, Sum).scaled(scale).on(stream))?;
        }
        comm.run(op::reduce_scatter(&halves, &mut block, Sum).scaled(on_device).on(stream))
            .map(drop)
    };
    calls()?;
    comm.synchronize()?;
    let graph = gpu.capture(&mut calls)??;
    let over_ranks = |term: &dyn Fn(usize) -> usize| (0..size).map(term).sum::<usize>() as f32;
    for turn in 1..=REPLAYS {
        weight.copy_from_slice(&[(turn + rank) as f32])?;
        outputs.iter_mut().try_for_each(|output| output.copy_from_slice(&[0.0; 100]))?;
        // SAFETY: the buffers are dropped after the graph.
        unsafe { graph.replay() }?;
        comm.status()?;
        let plain = over_ranks(&|rank| 1 + rank);
        let sums = [over_ranks(&|rank| (turn + rank) * (1 + rank)), 2.0 * plain, -0.5 * plain];
        for (output, sum) in outputs.iter().zip(sums) {
            expect_all(&output.to_vec()?, sum)?;
        }
        let found = Vec::from_iter(block.to_vec()?.into_iter().map(f32::from));
        expect_all(&found, bf16::from_f32(over_ranks(&|rank| 3 * (turn + rank))).into())?;
    }
    Ok(format!("replayed {REPLAYS} times"))
}
