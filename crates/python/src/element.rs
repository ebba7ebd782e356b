//! The element types of arrays, as DLPack, NumPy and the buffer protocol name them.

use std::fmt;

use comm::{DataType, Envelope, ReduceOp};
use dlpack_ffi::{DLDataType, DLDataTypeCode as Code};
use iccl_core::{Layout, OpKind};

/// The name of a type has this if its bytes are not in this machine's order.
pub(crate) const BYTE_SWAPPED: &str = "byte-swapped ";

/// DLPack's 8-bit floats, and the names that PyTorch, JAX and ml_dtypes give them.
const FLOAT8: [(Code, &str); 8] = [
    (Code::kDLFloat8_e3m4, "float8_e3m4"),
    (Code::kDLFloat8_e4m3, "float8_e4m3"),
    (Code::kDLFloat8_e4m3b11fnuz, "float8_e4m3b11fnuz"),
    (Code::kDLFloat8_e4m3fn, "float8_e4m3fn"),
    (Code::kDLFloat8_e4m3fnuz, "float8_e4m3fnuz"),
    (Code::kDLFloat8_e5m2, "float8_e5m2"),
    (Code::kDLFloat8_e5m2fnuz, "float8_e5m2fnuz"),
    (Code::kDLFloat8_e8m0fnu, "float8_e8m0fnu"),
];

/// The types whose name is a word and a number of bits.
const FAMILIES: [(Code, &str); 5] = [
    (Code::kDLInt, "int"),
    (Code::kDLUInt, "uint"),
    (Code::kDLFloat, "float"),
    (Code::kDLBfloat, "bfloat"),
    (Code::kDLComplex, "complex"),
];

fn name_in(table: &[(Code, &'static str)], code: Code) -> Option<&'static str> {
    table.iter().find(|&&(known, _)| known == code).map(|&(_, name)| name)
}

/// An array's element type, expressed as `parts` values of a type that the library knows. A complex
/// number has two parts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Element {
    code: Code,
    pub dtype: DataType,
    pub parts: usize,
    /// The size of a type that is only moved, as bytes.
    pub record_size: Option<u32>,
}

impl Element {
    /// Returns the type with DLPack's `code` and a width of `bits`, if the library knows it.
    #[inline]
    pub(crate) fn new(code: Code, bits: usize) -> Option<Self> {
        use DataType::*;
        let (candidates, parts): (&[_], _) = match code {
            Code::kDLInt => (&[I8, I16, I32, I64], 1),
            Code::kDLUInt => (&[U8, U16, U32, U64], 1),
            Code::kDLFloat => (&[F16, F32, F64], 1),
            Code::kDLBfloat => (&[Bf16], 1),
            Code::kDLComplex => (&[F16, F32, F64], 2),
            Code::kDLFloat8_e4m3fn => (&[F8E4M3], 1),
            Code::kDLFloat8_e5m2 => (&[F8E5M2], 1),
            _ if code == Code::kDLBool || name_in(&FLOAT8, code).is_some() => (&[U8], 1),
            _ => (&[], 1),
        };
        let dtype = *candidates.iter().find(|dtype| 8 * dtype.size() * parts == bits)?;
        Some(Self { code, dtype, parts, record_size: None })
    }

    /// Returns a type of `size` bytes that can only be moved, such as a structured one.
    pub(crate) fn opaque(size: u32) -> Self {
        Self { code: Code::kDLOpaqueHandle, dtype: DataType::U8, parts: 1, record_size: Some(size) }
    }

    pub(crate) fn of_dlpack(DLDataType { code, bits, lanes }: DLDataType) -> Result<Self, String> {
        Self::new(Code(code.into()), bits.into()).filter(|_| lanes == 1).ok_or_else(|| {
            format!("has an unsupported dtype: {lanes} x {bits} bits of DLPack type {code}")
        })
    }

    /// Returns the type of a name such as `float32`. This is the inverse of `to_string`.
    pub(crate) fn named(name: &str) -> Option<Self> {
        let mut bytes = FLOAT8.iter().chain(&[(Code::kDLBool, "bool")]);
        let one_byte = || Self::new(bytes.find(|&&(_, known)| known == name)?.0, 8);
        let in_family = |&(code, family): &(Code, &str)| {
            Self::new(code, name.strip_prefix(family)?.parse().ok()?)
        };
        FAMILIES.iter().find_map(in_family).or_else(one_byte)
    }

    /// Returns the type of items of `size` bytes that have `format`, in the syntax of the module
    /// `struct`.
    pub(crate) fn of_format(format: &[u8], size: usize) -> Option<Self> {
        let own_order = if cfg!(target_endian = "little") { b'<' } else { b'>' };
        let letters = match format {
            [order, rest @ ..] if [b'@', b'=', own_order].contains(order) => rest,
            _ => format,
        };
        let code = match letters {
            [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Code::kDLInt,
            [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => Code::kDLUInt,
            [b'e' | b'f' | b'd'] => Code::kDLFloat,
            [b'F' | b'D'] | [b'Z', b'f' | b'd'] => Code::kDLComplex,
            [b'?'] => Code::kDLBool,
            _ => return None,
        };
        Self::new(code, size.checked_mul(8)?)
    }

    /// Returns the type of a message's elements, unless only its sender knows that.
    pub(crate) fn of_message(&Envelope { dtype, layout, .. }: &Envelope) -> Option<Self> {
        let bits = 8 * dtype.size();
        let float8 = [Code::kDLFloat8_e4m3fn, Code::kDLFloat8_e5m2];
        let codes = FAMILIES.iter().map(|it| it.0).chain(float8);
        match layout {
            Layout::BOOL_HINT => Self::new(Code::kDLBool, bits),
            Layout::COMPLEX_HINT => Self::new(Code::kDLComplex, 2 * bits),
            _ if dtype == DataType::U8 && layout != Layout::default() => None,
            _ => codes.filter_map(|code| Self::new(code, bits)).find(|it| it.dtype == dtype),
        }
    }

    /// Returns the layout with which a send from host memory tells this type to [`Self::of_message`].
    #[inline]
    pub(crate) fn hint(self) -> Layout {
        match self.code {
            Code::kDLBool => Layout::BOOL_HINT,
            Code::kDLComplex => Layout::COMPLEX_HINT,
            _ => Layout::default(),
        }
    }

    /// Returns the size in bytes.
    pub(crate) fn size(self) -> usize {
        self.record_size.map_or(self.dtype.size() * self.parts, |size| size as usize)
    }

    /// Returns the type that pairs a value of this type with an index, if there is one.
    pub(crate) fn indexed(self) -> Option<Self> {
        let pairs = |it: &&DataType| self.parts == 1 && it.indexed_value() == Some(self.dtype);
        DataType::INDEXED.iter().find(pairs).map(|&dtype| Self { dtype, ..self })
    }

    /// Returns the operator on the parts that implements `op` on the elements in a call of `kind`,
    /// if there is one.
    pub(crate) fn reduction(self, kind: OpKind, op: ReduceOp) -> Option<ReduceOp> {
        use ReduceOp::*;
        match (self.code, op) {
            (Code::kDLInt | Code::kDLUInt | Code::kDLFloat | Code::kDLBfloat, _)
            | (Code::kDLFloat8_e4m3fn | Code::kDLFloat8_e5m2, _)
            | (Code::kDLComplex, Sum | Avg) => op.suits(self.dtype).then_some(op),
            (Code::kDLBool, _) => op.for_bool(kind),
            _ => None,
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(dtype) = self.dtype.indexed_value() {
            return write!(f, "indexed {}", Self { dtype, ..*self });
        }
        if self.code == Code::kDLBool {
            return f.write_str("bool");
        }
        if let Some(name) = name_in(&FLOAT8, self.code) {
            return f.write_str(name);
        }
        write!(f, "{}{}", name_in(&FAMILIES, self.code).unwrap_or("void"), 8 * self.size())
    }
}
