//! Element types and reduction operators.

use std::fmt;

use crate::OpKind;

/// The type of a buffer's elements.
#[doc(alias("ncclDataType_t", "MPI_Datatype", "dtype"))]
// The discriminants travel in call signatures, and are given to the kernels for devices.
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
    /// `Indexed<i32, i32>`: a value followed by its index.
    IndexedI32,
    /// `Indexed<i64, i64>`.
    IndexedI64,
    /// `Indexed<f32, i32>`.
    IndexedF32,
    /// `Indexed<f64, i64>`.
    IndexedF64,
}

impl DataType {
    /// Every type of number.
    pub const ALL: &[Self] = {
        use DataType::*;
        &[I8, I16, I32, I64, U8, U16, U32, U64, F16, Bf16, F32, F64, F8E4M3, F8E5M2]
    };

    /// The types that pair a value with its index.
    #[doc(hidden)]
    pub const INDEXED: &[Self] =
        &[Self::IndexedI32, Self::IndexedI64, Self::IndexedF32, Self::IndexedF64];

    /// Every variant, in the order of the discriminants.
    #[doc(hidden)]
    pub const VARIANTS: &[Self] = &join::<_, 18>(&[Self::ALL, Self::INDEXED]);

    /// The size of one element in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 | Self::IndexedI32 | Self::IndexedF32 => 8,
            Self::IndexedI64 | Self::IndexedF64 => 16,
        }
    }

    /// The type of the value, if this type pairs one with an index. That is a signed integer of
    /// the same size.
    #[doc(hidden)]
    #[inline]
    pub const fn indexed_value(self) -> Option<Self> {
        match self {
            Self::IndexedI32 => Some(Self::I32),
            Self::IndexedI64 => Some(Self::I64),
            Self::IndexedF32 => Some(Self::F32),
            Self::IndexedF64 => Some(Self::F64),
            _ => None,
        }
    }

    /// Whether the type is an integer.
    #[doc(hidden)]
    #[inline]
    pub const fn is_integer(self) -> bool {
        use DataType::*;
        matches!(self, I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64)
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
        f.pad(&match self.indexed_value() {
            Some(value) => format!("indexed {value}"),
            None => format!("{self:?}").to_lowercase(),
        })
    }
}

/// How a reduction combines the ranks' elements.
///
/// Elements are combined in a fixed order, so a result has the same bits on every rank and in
/// every run. Floats of 8 and 16 bits are accumulated as `f32` and rounded once. Those of 8 bits
/// saturate, as in [`f8e4m3::from_f32`](crate::f8e4m3::from_f32).
#[doc(alias("ncclRedOp_t", "MPI_Op"))]
// The discriminants travel in call signatures, and are given to the kernels for devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Prod,
    /// The maximum. NaN propagates, and +0 is above -0. Of `Indexed` elements, it has the greatest
    /// value and the lowest index that comes with that value.
    #[doc(alias = "MPI_MAXLOC")]
    Max,
    /// The minimum. NaN propagates, and -0 is below +0. Of `Indexed` elements, it has the least
    /// value and the lowest index that comes with that value.
    #[doc(alias = "MPI_MINLOC")]
    Min,
    /// The mean. For integers it is exact, then truncated toward zero.
    Avg,
    /// NCCL's mean: the sum of integers wraps before it is divided. For floats it is `Avg`.
    #[doc(hidden)]
    WrappingAvg,
    /// The bitwise and of integers.
    #[doc(alias = "MPI_BAND")]
    And,
    /// The bitwise or of integers.
    #[doc(alias = "MPI_BOR")]
    Or,
    /// The bitwise exclusive or of integers.
    #[doc(alias = "MPI_BXOR")]
    Xor,
}

impl ReduceOp {
    /// The operators that suit every type of number.
    pub const ALL: &[Self] = &[Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg];

    /// The operators that suit only integers.
    #[doc(hidden)]
    pub const BITWISE: &[Self] = &[Self::And, Self::Or, Self::Xor];

    /// Every variant, in the order of the discriminants.
    #[doc(hidden)]
    pub const VARIANTS: &[Self] = &join::<_, 9>(&[Self::ALL, &[Self::WrappingAvg], Self::BITWISE]);

    /// Whether the operator can combine elements of `dtype`.
    #[doc(hidden)]
    #[inline(always)]
    pub const fn suits(self, dtype: DataType) -> bool {
        match self {
            Self::Max | Self::Min => true,
            Self::And | Self::Or | Self::Xor => dtype.is_integer(),
            Self::Sum | Self::Prod | Self::Avg | Self::WrappingAvg => {
                dtype.indexed_value().is_none()
            }
        }
    }

    /// The operator on bytes that does this one on booleans in a call of `kind`, if there is one. As
    /// in NumPy, a sum is the logical or.
    #[doc(hidden)]
    pub const fn for_bool(self, kind: OpKind) -> Option<Self> {
        match (self, kind) {
            (Self::Sum | Self::Max | Self::Or, _) => Some(Self::Max),
            // Rank 0 gets the identity, which must be 1.
            (Self::Prod | Self::Min | Self::And, OpKind::ExclusiveScan) => Some(Self::Prod),
            (Self::Prod | Self::Min | Self::And, _) => Some(Self::Min),
            (Self::Xor, _) => Some(Self::Xor),
            (Self::Avg | Self::WrappingAvg, _) => None,
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Concatenates `lists`, which have `N` items in all.
const fn join<T: Copy, const N: usize>(lists: &[&[T]]) -> [T; N] {
    let (mut all, mut len, mut list) = ([lists[0][0]; N], 0, 0);
    while list < lists.len() {
        let (room, _) = all.split_at_mut(len).1.split_at_mut(lists[list].len());
        room.copy_from_slice(lists[list]);
        (len, list) = (len + lists[list].len(), list + 1);
    }
    assert!(len == N);
    all
}
