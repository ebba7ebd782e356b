//! Reductions on a device whose bits are compared with those that the same ranks get on CPUs.

use comm::{Communicator, DataType, Device, ReduceOp, Stream, bf16, f8e4m3, f8e5m2, f16, op};

use crate::arrays::{Arrays, Named};
use crate::conformance::Failure;

/// A kind of reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Kind {
    AllReduce,
    ReduceScatter,
    Reduce { root: usize },
}

/// One call.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Case {
    pub kind: Kind,
    pub dtype: DataType,
    pub op: ReduceOp,
    /// The elements of the input. For a reduce-scatter, this is a multiple of the number of ranks.
    pub count: usize,
    /// How many elements the buffers start after an aligned address.
    pub skew: usize,
    /// Whether the output is part of the input. The result is then compared with all of the input.
    pub is_in_place: bool,
}

/// `count` elements, whose sums and products depend on their order if they are floats.
pub fn elements(dtype: DataType, count: usize, seed: u64) -> Vec<u8> {
    // A prime, so that no block is the same as another.
    const PERIOD: usize = 1009;
    let (mut random, mut period) = (fastrand::Rng::with_seed(seed), Vec::new());
    for _ in 0..PERIOD {
        let value = (random.f64() - 0.5) * 2_f64.powi(random.i32(-12..4));
        match dtype {
            DataType::F8E4M3 => period.push(f8e4m3::from_f32(value as f32 * 16.0).to_bits()),
            DataType::F8E5M2 => period.push(f8e5m2::from_f32(value as f32 * 16.0).to_bits()),
            DataType::F16 => period.extend(f16::from_f64(value).to_ne_bytes()),
            DataType::Bf16 => period.extend(bf16::from_f64(value).to_ne_bytes()),
            DataType::F32 => period.extend((value as f32).to_ne_bytes()),
            DataType::F64 => period.extend(value.to_ne_bytes()),
            _ => period.extend((0..dtype.size()).map(|_| random.u8(..))),
        }
    }
    let mut bytes = period.repeat(count.div_ceil(PERIOD));
    bytes.truncate(count * dtype.size());
    bytes
}

impl Case {
    /// This rank's input in `turn`.
    pub fn input(&self, comm: &Communicator, turn: u64) -> Named {
        ("input", self.dtype, elements(self.dtype, self.count, turn << 16 | comm.rank() as u64))
    }

    /// The input of `turn`, and room for the output.
    pub fn arrays(&self, comm: &Communicator, device: Device, turn: u64) -> comm::Result<Arrays> {
        let blocks = if self.kind == Kind::ReduceScatter { comm.size() } else { 1 };
        let output = ("output", self.dtype, vec![0; self.count / blocks * self.dtype.size()]);
        Arrays::new(device, vec![self.input(comm, turn)], vec![output], self.skew)
    }

    /// Makes the call.
    pub fn enqueue(&self, comm: &Communicator, arrays: &Arrays, on: Stream) -> comm::Result<()> {
        let (input, output, by) = (arrays.raw("input"), arrays.raw("output"), self.op);
        match (self.kind, self.is_in_place) {
            (Kind::AllReduce, false) => comm.run(op::all_reduce(input, output, by).on(on)),
            (Kind::AllReduce, true) => comm.run(op::all_reduce_in_place(input, by).on(on)),
            (Kind::ReduceScatter, false) => comm.run(op::reduce_scatter(input, output, by).on(on)),
            (Kind::ReduceScatter, true) => comm.run(op::reduce_scatter_in_place(input, by).on(on)),
            (Kind::Reduce { root }, false) => comm.run(op::reduce(input, output, by, root).on(on)),
            (Kind::Reduce { root }, true) => comm.run(op::reduce_in_place(input, by, root).on(on)),
        }
        .map(drop)
    }

    /// Makes the call of `turn` on host memory, and fails unless `arrays` have the same bytes.
    pub fn expect(&self, comm: &Communicator, arrays: &Arrays, turn: u64) -> Result<(), Failure> {
        let on_cpu = self.arrays(comm, Device::CPU, turn)?;
        self.enqueue(comm, &on_cpu, Stream::default())?;
        arrays.expect(&on_cpu.contents()?).map_err(|error| format!("{self:?}: {error}").into())
    }
}
