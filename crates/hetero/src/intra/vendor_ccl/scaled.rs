//! Runs a scaled sum as plain sums of products in the scratch memory, between our kernels.

use iccl_core::{Conversion, Op, RawScale, ReduceOp, Result, ScaledRound, ScaledRounds};
use iccl_device::{ReduceInputs, Reduction};

use super::VendorCcl;
use super::reducer::Reducer;
use crate::intra::{StreamBackend, StreamContext};

impl VendorCcl {
    /// Enqueues `op`, which has `scale`.
    ///
    /// # Safety
    ///
    /// The buffers, and a scale that is not a value, are on the device until the stream has passed
    /// this. The members are all ranks, and no other thread submits.
    pub(super) unsafe fn scaled_sum(
        &self,
        op: &Op,
        scale: RawScale,
        reducer: &Reducer,
        context: StreamContext<'_>,
    ) -> Result<()> {
        let StreamContext { current, stream, .. } = context;
        let (reduce, input) = (ReduceOp::Sum, op.dtype.product_type());
        // If our kernel does the sums too, it gets the first half of the scratch memory.
        let reserved = if self.reductions.has(input, reduce) { 0 } else { self.stride(2) };
        let rounds = ScaledRounds::new(op, self.members.len(), self.scratch_len - reserved);
        let scratch = self.scratch().wrapping_add(reserved);
        for number in 0..rounds.count {
            let ScaledRound { products, sum, rounding } =
                rounds.round(op, self.position, number, scratch)?;
            // SAFETY: the caller keeps the buffers and the scale valid, and other submitters out.
            // The rounds fit their part of the scratch memory, in which the sums are aligned and
            // padded as the reduce kernel needs them.
            unsafe {
                for products in products {
                    reducer.scale_kernel.run(current, products, op.dtype, scale, stream)?;
                }
                match reserved {
                    0 => self.enqueue(&[&sum], context),
                    _ => reducer.enqueue(self, &sum, reduce, reserved, context),
                }?;
                if let Some(Conversion { from: first, to, count }) = rounding {
                    let order = std::ptr::null();
                    let sums = ReduceInputs { first, stride: 0, ranks: 1, count, order };
                    let (output, own) = (op.dtype, (0, first));
                    let round = Reduction { op: reduce, input, output, divisor: 1, own };
                    reducer.kernel.compute(current, to, sums, round, stream)?;
                }
            }
        }
        Ok(())
    }
}
