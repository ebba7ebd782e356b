//! Our reduce kernel for NVIDIA's GPUs, whose results are bit-identical to the CPU's.

use iccl_core::{DataType, ReduceOp, Result, Stream, Topology};

use crate::{DeviceGuard, DeviceMemory, Kernel, KernelArg, Module};

static MODULE: Module<ReduceKernel> =
    Module::new(if cfg!(feature = "cuda") { include_str!("../kernels/reduce.ptx") } else { "" });

const MAX_BLOCKS: usize = 4096;

/// The kernel, loaded on one device.
pub struct ReduceKernel {
    fold: Kernel,
    fill: Kernel,
}

/// The inputs of a reduction in device memory: one *part* of the same length for each rank.
#[derive(Clone, Copy)]
pub struct ReduceInputs {
    /// Rank 0's part. This and the stride are multiples of [`ReduceKernel::ALIGN`].
    pub first: *const u8,
    /// The bytes from one rank's part to the next.
    pub stride: usize,
    /// The number of parts.
    pub ranks: usize,
    /// The elements in each.
    pub count: usize,
    /// A copy of [`ReduceKernel::order`] on the device, or null if all ranks are on one node.
    pub order: *const u32,
}

/// What the kernel computes from its [`ReduceInputs`].
#[derive(Clone, Copy)]
pub struct Reduction {
    /// The operator.
    pub op: ReduceOp,
    /// The type of the parts.
    pub input: DataType,
    /// The type of the output. It is `input`, unless one of the two is the other's
    /// [partial type](ReduceKernel::partial_type).
    pub output: DataType,
    /// What an average is divided by. For integers, this is the number of parts.
    pub divisor: usize,
    /// The number and the address of a part that is read where it lies, instead of among the
    /// others. The address is a multiple of [`ReduceKernel::ALIGN`].
    pub own: (usize, *const u8),
}

impl ReduceKernel {
    /// How many bytes a thread takes at a time.
    pub const ALIGN: usize = 16;

    /// The kernel for the current device. The first call waits for the device.
    pub fn load(current: &DeviceGuard) -> Result<&'static Self> {
        MODULE.load(current, |loader| {
            // SAFETY: with no vectors to write, the kernel accesses no memory.
            let fill = unsafe { loader.warm_up(c"iccl_fill") }?;
            let kernel = Self { fold: loader.get_kernel(c"iccl_fold")?, fill };
            let memory = DeviceMemory::new(current, 32)?;
            let (first, dtype, reduce) = (memory.as_ptr(), DataType::U8, ReduceOp::Sum);
            let parts =
                ReduceInputs { first, stride: 16, ranks: 1, count: 1, order: std::ptr::null() };
            // SAFETY: the part and the output are disjoint ranges of `memory`, whose drop waits for
            // the kernel.
            unsafe {
                kernel.run(current, first.wrapping_add(16), parts, dtype, reduce, loader.stream())
            }?;
            Ok(kernel)
        })
    }

    /// The order of reduction for ranks on several nodes: reduce each node's ranks from left to
    /// right, and combine the nodes as a pairwise tree. Each entry has a rank in its low 16 bits,
    /// then one bit that is set for a node's first rank, and above that the number of subtrees that
    /// end with this rank.
    pub fn order(topology: &Topology) -> Vec<u32> {
        let (nodes, mut order) = (topology.nodes(), Vec::with_capacity(topology.size()));
        for (node, ranks) in nodes.iter().enumerate() {
            let mut joins = node.trailing_ones();
            if node + 1 == nodes.len() {
                joins += nodes.len().count_ones() - 1;
            }
            order.extend(ranks.iter().enumerate().map(|(position, &rank)| {
                let joins = if position + 1 == ranks.len() { joins } else { 0 };
                rank as u32 | u32::from(position == 0) << 16 | joins << 17
            }));
        }
        order
    }

    /// The type that holds the reduction of some of the ranks without rounding it any further. An
    /// average of integers has none.
    pub fn partial_type(dtype: DataType, op: ReduceOp) -> Option<DataType> {
        match (dtype, op) {
            (_, ReduceOp::Max | ReduceOp::Min) => Some(dtype),
            (_, ReduceOp::WrappingAvg) => None,
            _ if dtype.is_float() && dtype.size() < 4 => Some(DataType::F32),
            _ => (op != ReduceOp::Avg || dtype.is_float()).then_some(dtype),
        }
    }

    /// Enqueues the reduction of the inputs into `output`.
    ///
    /// # Safety
    ///
    /// The kernel was loaded on the current device. Until the stream has passed it, each part is
    /// readable up to a multiple of [`Self::ALIGN`], and `output`, which is aligned for its
    /// elements and does not overlap them, is writable.
    pub unsafe fn run(
        &self,
        current: &DeviceGuard,
        output: *mut u8,
        inputs: ReduceInputs,
        dtype: DataType,
        op: ReduceOp,
        stream: Stream,
    ) -> Result<()> {
        let (divisor, own) = (inputs.ranks, (0, inputs.first));
        let reduction = Reduction { op, input: dtype, output: dtype, divisor, own };
        // SAFETY: the caller keeps the parts readable and `output` writable, and the own part is
        // the first of them.
        unsafe { self.compute(current, output, inputs, reduction, stream) }
    }

    /// Enqueues `reduction` of the inputs into `output`.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`], except that `output` may be the own part if their types are the same.
    pub unsafe fn compute(
        &self,
        current: &DeviceGuard,
        output: *mut u8,
        ReduceInputs { first, stride, ranks, count, order }: ReduceInputs,
        reduction: Reduction,
        stream: Stream,
    ) -> Result<()> {
        let Reduction { op, input: dtype, output: output_type, divisor, own: (own_rank, own) } =
            reduction;
        if count == 0 {
            return Ok(());
        }
        let blocks = (count * dtype.size()).div_ceil(Self::ALIGN * Kernel::THREADS).min(MAX_BLOCKS);
        let [dtype, output_type, op] = [dtype as u32, output_type as u32, op as u32];
        let [ranks, own_rank, divisor] = [ranks, own_rank, divisor].map(|it| it as u32);
        let arguments = [
            KernelArg::of(&output),
            KernelArg::of(&first),
            KernelArg::of(&stride),
            KernelArg::of(&count),
            KernelArg::of(&dtype),
            KernelArg::of(&op),
            KernelArg::of(&ranks),
            KernelArg::of(&order),
            KernelArg::of(&own),
            KernelArg::of(&own_rank),
            KernelArg::of(&divisor),
            KernelArg::of(&output_type),
        ];
        // SAFETY: the arguments have the types of `iccl_fold`. The caller keeps the parts readable
        // and `output` writable until the stream has passed the kernel.
        unsafe { self.fold.launch(current, blocks, &arguments, stream) }
    }

    /// Enqueues the writing of `count` identities of `op` for `dtype` to `part`.
    ///
    /// # Safety
    ///
    /// The kernel was loaded on the current device. `part` is a multiple of [`Self::ALIGN`], and
    /// until the stream has passed this, it is writable up to such a multiple.
    pub unsafe fn fill_with_identity(
        &self,
        current: &DeviceGuard,
        part: *mut u8,
        count: usize,
        dtype: DataType,
        op: ReduceOp,
        stream: Stream,
    ) -> Result<()> {
        let vectors = (count * dtype.size()).div_ceil(Self::ALIGN);
        let bits = u128::from_le_bytes(op.identities(dtype));
        let (low, high) = (bits as u64, (bits >> 64) as u64);
        let arguments = [
            KernelArg::of(&part),
            KernelArg::of(&vectors),
            KernelArg::of(&low),
            KernelArg::of(&high),
        ];
        let blocks = vectors.div_ceil(Kernel::THREADS).min(MAX_BLOCKS);
        // SAFETY: the arguments have the types of `iccl_fill`, and the caller keeps the vectors
        // writable until the stream has passed the kernel.
        unsafe { self.fill.launch(current, blocks, &arguments, stream) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_reduces_nodes_and_joins_them_in_pairs() {
        let run = |labels: &str| {
            let mut stack = Vec::<String>::new();
            for entry in ReduceKernel::order(&Topology::from_labels(labels.chars())) {
                stack.push((entry & 0xffff).to_string());
                for _ in 0..(entry >> 17) + (!entry >> 16 & 1) {
                    let (upper, lower) = (stack.pop().unwrap(), stack.pop().unwrap());
                    stack.push(format!("({lower} {upper})"));
                }
            }
            stack.join(" and ")
        };
        assert_eq!(run("ababa"), "(((0 2) 4) (1 3))");
        assert_eq!(run("abc"), "((0 1) 2)");
        assert_eq!(run("abcdef"), "(((0 1) (2 3)) (4 5))");
        assert_eq!(run("abcdefg"), "(((0 1) (2 3)) ((4 5) 6))");
    }
}
