//! Checks scans in a graph, and one that takes several rounds.

use comm::ReduceOp::{Max, Sum, Xor};
use comm::{Communicator, DeviceBuffer, Indexed, bf16, op};

use crate::Checked;
use crate::gpu::Gpu;

pub(crate) fn graph(comm: &Communicator, gpu: &Gpu) -> Checked<String> {
    /// As `f32`s, more than the 4 MiB of a round between two ranks of a vendor library.
    const COUNT: usize = (1 << 20) + 1001;
    let (device, rank, stream) = (comm.device(), comm.rank(), gpu.stream());
    let term = |rank: usize, at: usize| ((at + rank) % 13) as f32;
    let terms = Vec::from_iter((0..COUNT).map(|at| bf16::from_f32(term(rank, at))));
    let terms = DeviceBuffer::from_slice(device, &terms)?;
    let mut sums = DeviceBuffer::<bf16>::zeroed(device, COUNT)?;
    let mut bits = DeviceBuffer::<u16>::zeroed(device, 3)?;
    let mut best = DeviceBuffer::<Indexed<f64, i64>>::zeroed(device, 1)?;
    let mut calls = || {
        comm.run(op::exclusive_scan(&terms, &mut sums, Sum).on(stream))?;
        comm.run(op::scan_in_place(&mut bits, Xor).on(stream))?;
        comm.run(op::exclusive_scan_in_place(&mut best, Max).on(stream)).map(drop)
    };
    calls()?;
    comm.synchronize()?;
    let graph = gpu.capture(&mut calls)??;

    sums.copy_from_slice(&vec![bf16::NAN; COUNT])?;
    bits.copy_from_slice(&[3 << rank; 3])?;
    best.copy_from_slice(&[Indexed { value: 0.5, index: 9 - rank as i64 }])?;
    // SAFETY: the buffers are dropped after the graph.
    unsafe { graph.replay() }?;
    comm.status()?;
    let sum = |at| bf16::from_f32((0..rank).map(|peer| term(peer, at)).sum());
    if let Some(at) = sums.to_vec()?.iter().enumerate().position(|(at, &it)| it != sum(at)) {
        return Err(format!("element {at} of the sums is not {}", sum(at)).into());
    }
    let before = match rank {
        0 => Indexed { value: f64::NEG_INFINITY, index: i64::MAX },
        _ => Indexed { value: 0.5, index: 10 - rank as i64 },
    };
    let (found, expected) =
        ((bits.to_vec()?, best.to_vec()?), (vec![1 | 2 << rank; 3], vec![before]));
    if found != expected {
        return Err(format!("the results are {found:?}, but must be {expected:?}").into());
    }
    Ok("right".into())
}
