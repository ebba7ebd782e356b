//! Which steps make up the kernel for each type, operator and pair of forms.
//!
//! Entries with the same steps are one function. So signed integers share the sums and products of
//! unsigned ones, unsigned integers share the division of signed ones where their sums fit it, and
//! a partial result that is just an element needs no kernel of its own. Nor does an operator that
//! does not suit its type, since no call has it.

use iccl_core::{DataType, ReduceOp};

use crate::Kernel;
use crate::format::{Bf16, Bf16Pairs, F8E4M3, F8E5M2, F16, Negated, SortKey};
use crate::indexed::Indexed;
use crate::isa::Isa;
use crate::kernel_loop::{Load, Operator, Store};
use crate::mean::{Divided, Mean, WideSum, Wrapped};
use crate::operator::{And, Max, Min, Or, Prod, Sum, Xor};

/// Indexed by the discriminants of the type, the operator, the input's form and the output's.
pub(crate) type Table = [[ByForms; ReduceOp::VARIANTS.len()]; DataType::VARIANTS.len()];
type ByForms = [[Kernel; 2]; 2];

pub(crate) const fn table<I: Isa>() -> Table {
    macro_rules! integer {
        ($int:ty, wraps as $unsigned:ty, sums in $sum:ty, divides as $divided:ty) => {
            [
                direct::<I, $unsigned, Sum>(),
                direct::<I, $unsigned, Prod>(),
                direct::<I, $int, Max>(),
                direct::<I, $int, Min>(),
                staged::<I, Mean<$int>, $sum, Sum, Mean<$divided>>(),
                staged::<I, $unsigned, $unsigned, Sum, Wrapped<Mean<$int>, Mean<$divided>>>(),
                direct::<I, $unsigned, And>(),
                direct::<I, $unsigned, Or>(),
                direct::<I, $unsigned, Xor>(),
            ]
        };
    }
    macro_rules! float {
        ($float:ty, bits: $bits:ty, nans: $nans:literal) => {
            float!($float, in f32, max: SortKey<$bits, $nans, true>, Max, min: SortKey<$bits, $nans, false>)
        };
        ($float:ty, in $partial:ty, max: $max:ty, $max_op:ty, min: $min:ty) => {{
            let unused = direct::<I, $min, Min>();
            [
                staged::<I, $float, $partial, Sum, $float>(),
                staged::<I, $float, $partial, Prod, $float>(),
                direct::<I, $max, $max_op>(),
                direct::<I, $min, Min>(),
                staged::<I, $float, $partial, Sum, Divided<$float>>(),
                staged::<I, $float, $partial, Sum, Divided<$float>>(),
                unused,
                unused,
                unused,
            ]
        }};
    }
    macro_rules! indexed {
        ($value:ty) => {{
            let mut row = [direct::<I, Indexed<$value, true>, Max>(); ReduceOp::VARIANTS.len()];
            row[ReduceOp::Min as usize] = direct::<I, Indexed<$value, false>, Max>();
            row
        }};
    }
    [
        integer!(i8, wraps as u8, sums in u32, divides as i8),
        integer!(i16, wraps as u16, sums in u32, divides as i16),
        integer!(i32, wraps as u32, sums in u64, divides as i32),
        integer!(i64, wraps as u64, sums in WideSum, divides as i64),
        integer!(u8, wraps as u8, sums in u32, divides as i8),
        integer!(u16, wraps as u16, sums in u32, divides as u16),
        integer!(u32, wraps as u32, sums in u64, divides as i32),
        integer!(u64, wraps as u64, sums in WideSum, divides as i64),
        float!(F16, bits: i16, nans: 1023),
        {
            let mut bf16 = float!(Bf16, bits: i16, nans: 127);
            bf16[ReduceOp::Sum as usize][0][0] = kernel::<I, Bf16Pairs, Sum, Bf16Pairs>();
            bf16[ReduceOp::Prod as usize][0][0] = kernel::<I, Bf16Pairs, Prod, Bf16Pairs>();
            bf16[ReduceOp::Avg as usize][0][0] = kernel::<I, Bf16Pairs, Sum, Divided<Bf16Pairs>>();
            bf16
        },
        float!(f32, in f32, max: Negated<f32>, Min, min: f32),
        float!(f64, in f64, max: Negated<f64>, Min, min: f64),
        float!(F8E4M3, bits: i8, nans: 1),
        float!(F8E5M2, bits: i8, nans: 3),
        indexed!(i32),
        indexed!(i64),
        indexed!(f32),
        indexed!(f64),
    ]
}

/// The kernels of a reduction whose partials are finished elements.
const fn direct<I: Isa, Format: Load + Store<Format::Lane>, O: Operator<Format::Lane>>() -> ByForms
{
    [[kernel::<I, Format, O, Format>(); 2]; 2]
}

/// The kernels of a reduction whose partials are yet to be rounded or divided.
const fn staged<I, Start, Partial, O, Finish>() -> ByForms
where
    I: Isa,
    Start: Load,
    Partial: Load<Lane = Start::Lane> + Store<Start::Lane>,
    O: Operator<Start::Lane>,
    Finish: Store<Start::Lane>,
{
    [
        [kernel::<I, Start, O, Finish>(), kernel::<I, Start, O, Partial>()],
        [kernel::<I, Partial, O, Finish>(), kernel::<I, Partial, O, Partial>()],
    ]
}

const fn kernel<I: Isa, L: Load, O: Operator<L::Lane>, S: Store<L::Lane>>() -> Kernel {
    Kernel {
        reduce: I::reduce::<L, O, S>,
        uses_floats: S::USES_FLOATS,
        input_size: size_of::<L::Stored>() as u8,
        output_size: size_of::<S::Stored>() as u8,
    }
}
