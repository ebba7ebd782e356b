//! The identities of the operators, which are the results of reducing no elements.

use crate::{DataType, ReduceOp};

impl ReduceOp {
    /// As many copies of the operator's identity for `dtype` as fill 16 bytes. That of a sum is +0,
    /// and an index is the greatest one.
    #[doc(hidden)]
    pub fn identities(self, dtype: DataType) -> [u8; 16] {
        let bytes = self.identity(dtype).to_le_bytes();
        std::array::from_fn(|at| bytes[at % dtype.size()])
    }

    /// Fills `elements`, which are of `dtype`, with the operator's identity.
    #[doc(hidden)]
    #[cold]
    pub fn fill_with_identity(self, dtype: DataType, elements: &mut [u8]) {
        let identities = self.identities(dtype);
        let (whole, rest) = elements.as_chunks_mut();
        whole.fill(identities);
        rest.copy_from_slice(&identities[..rest.len()]);
    }

    fn identity(self, dtype: DataType) -> u128 {
        use DataType::*;
        if let Some(value) = dtype.indexed_value() {
            let bits = 8 * value.size();
            return self.identity(value) | ((1 << (bits - 1)) - 1) << bits;
        }
        let sign = 1_u128 << (8 * dtype.size() - 1);
        let ones = 2 * sign - 1;
        let float = |one, greatest| (one, sign | greatest, greatest);
        let (one, least, greatest) = match dtype {
            I8 | I16 | I32 | I64 => (1, sign, sign - 1),
            F8E4M3 => float(0x38, 0x7e),
            F8E5M2 => float(0x3c, 0x7c),
            F16 => float(0x3c00, 0x7c00),
            Bf16 => float(0x3f80, 0x7f80),
            F32 => float(1_f32.to_bits().into(), f32::INFINITY.to_bits().into()),
            F64 => float(1_f64.to_bits().into(), f64::INFINITY.to_bits().into()),
            _ => (1, 0, ones),
        };
        match self {
            Self::Sum | Self::Avg | Self::WrappingAvg | Self::Or | Self::Xor => 0,
            Self::Prod => one,
            Self::Max => least,
            Self::Min => greatest,
            Self::And => ones,
        }
    }
}
