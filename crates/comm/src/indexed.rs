//! The element type whose minimum and maximum also tell where they are.

use bytemuck::{Pod, Zeroable};

/// A value with an index of your choice, such as a rank or a token.
///
/// [`Max`](crate::ReduceOp::Max) and [`Min`](crate::ReduceOp::Min) compare the values, and return the
/// winner with its index. If several have that value, the lowest index wins. As with plain floats,
/// a NaN beats every number, and -0 is below +0. No other operator suits this type.
///
/// It is an [`Element`](crate::Element) with a value of `f32` or `i32` and an index of `i32`, and
/// with a value of `f64` or `i64` and an index of `i64`. Narrower values convert to these exactly.
///
/// ```
/// use comm::{Indexed, ReduceOp, bf16};
///
/// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
/// // Each of 3 ranks has the logits of 1000 tokens, and has found the greatest of its own.
/// let (logit, position) = (bf16::from_f32([0.5, 2.5, 2.5][comm.rank()]), 7);
/// let token = 1000 * comm.rank() as i32 + position;
/// let mut best = [Indexed { value: logit.to_f32(), index: token }];
/// comm.all_reduce_in_place(&mut best, ReduceOp::Max)?;
/// assert_eq!(best, [Indexed { value: 2.5, index: 1007 }]);
/// # Ok(()) }
/// # let ranks = comm::Communicator::threads(3).unwrap();
/// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
/// ```
#[doc(alias("MPI_MAXLOC", "MPI_MINLOC", "MPI_FLOAT_INT", "MPI_DOUBLE_INT", "argmax", "argmin"))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Indexed<V, I> {
    /// What is compared.
    pub value: V,
    /// What comes with the value, and breaks ties.
    pub index: I,
}

// SAFETY: zeros are a valid value of each field.
unsafe impl<V: Zeroable, I: Zeroable> Zeroable for Indexed<V, I> {}

macro_rules! without_padding {
    ($($value:ty, $index:ty);*) => {$(
        // SAFETY: the struct is `repr(C)`, and its fields are `Pod` and have one size, so there is
        // no padding.
        unsafe impl Pod for Indexed<$value, $index> {}
    )*};
}

without_padding!(i32, i32; i64, i64; f32, i32; f64, i64);
