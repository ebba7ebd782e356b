//! The products of a scaled sum, which the kernels of the ordinary reductions compute.

use iccl_core::{Conversion, DataType, ReduceOp};

use crate::Form::{Element, Partial};
use crate::Kernels;

/// The products are computed in strips of this many words, which stay in the first-level cache.
const STRIP_WORDS: usize = 512;

impl Kernels {
    /// Multiplies elements of `dtype` by a scale, and writes the products in their
    /// [product type](DataType::product_type). `scale` begins with an element of `scale_type`,
    /// which is one of those two types.
    ///
    /// # Safety
    ///
    /// The source is readable and the destination writable for that many elements, at any
    /// alignment, and they do not overlap.
    pub unsafe fn scale(
        &self,
        Conversion { from, to, count }: Conversion,
        dtype: DataType,
        (scale, scale_type): ([u8; 8], DataType),
    ) {
        let widen = |dtype| self.get(dtype, ReduceOp::Sum, Element, Partial);
        let product_type = dtype.product_type();
        let (width, mut factor) = (product_type.size(), [0_u8; 8]);
        // SAFETY: both arrays have room for an element of any type.
        unsafe { widen(scale_type).run(factor.as_mut_ptr(), &[scale.as_ptr()], 1, 1) };
        let factors = [std::array::from_fn::<u8, 8, _>(|byte| factor[byte % width]); STRIP_WORDS];

        let multiply = self.get(product_type, ReduceOp::Prod, Element, Element);
        let strip = size_of_val(&factors) / width;
        for first in (0..count).step_by(strip) {
            let count = strip.min(count - first);
            // SAFETY: the strip ends within both buffers, and within `factors`. A kernel may write
            // one of its inputs, since their types are the same.
            unsafe {
                let (mut from, to) = (from.add(first * dtype.size()), to.add(first * width));
                if product_type != dtype {
                    widen(dtype).run(to, &[from], count, 1);
                    from = to.cast_const();
                }
                multiply.run(to, &[from, factors.as_ptr().cast()], count, 1);
            }
        }
    }
}
