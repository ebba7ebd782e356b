//! Element types and reduction operators.

use std::fmt;

/// The type of a buffer's elements.
#[doc(alias("ncclDataType_t", "MPI_Datatype", "dtype"))]
// The discriminants travel in call signatures, and equal the C API's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant is its Rust type's name")]
pub enum DataType {
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    Bf16,
    F32,
    F64,
    F8E4M3,
    F8E5M2,
}

impl DataType {
    /// Every type.
    pub const ALL: &[Self] = {
        use DataType::*;
        &[I8, I16, I32, I64, U8, U16, U32, U64, F16, Bf16, F32, F64, F8E4M3, F8E5M2]
    };

    /// The size of one element in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether the type has a NaN.
    #[doc(hidden)]
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64) || self.is_fp8()
    }

    /// Whether the type is an 8-bit float.
    #[doc(hidden)]
    #[inline]
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2)
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// How a reduction combines the ranks' elements.
///
/// Elements are combined in a fixed order, so a result has the same bits on every rank and in
/// every run. Floats of 8 and 16 bits are accumulated as `f32` and rounded once. Those of 8 bits
/// saturate, as in [`f8e4m3::from_f32`](crate::f8e4m3::from_f32).
#[doc(alias("ncclRedOp_t", "MPI_Op"))]
// The discriminants travel in call signatures, and equal the C API's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Prod,
    /// The maximum. NaN propagates, and +0 is above -0.
    Max,
    /// The minimum. NaN propagates, and -0 is below +0.
    Min,
    /// The mean. For integers it is exact, then truncated toward zero.
    Avg,
    /// NCCL's mean: the sum of integers wraps before it is divided. For floats it is `Avg`.
    #[doc(hidden)]
    WrappingAvg,
}

impl ReduceOp {
    /// Every operator.
    pub const ALL: &[Self] = &[Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg];

    /// [`Self::ALL`] and the operator that only the drop-in uses, by their discriminants.
    #[doc(hidden)]
    pub const WITH_HIDDEN: &[Self] =
        &[Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg, Self::WrappingAvg];

    /// The operator on bytes that does this one on booleans, if there is one. As in NumPy, a sum is
    /// the logical or.
    #[doc(hidden)]
    pub const fn for_bool(self) -> Option<Self> {
        match self {
            Self::Sum | Self::Max => Some(Self::Max),
            Self::Prod | Self::Min => Some(Self::Min),
            Self::Avg | Self::WrappingAvg => None,
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
