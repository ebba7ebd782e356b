//! Reduction kernels whose results have the same bits on every CPU.
//!
//! A kernel reduces any number of buffers from left to right in one pass over memory:
//!
//! - Integer sums and products wrap. An integer average is the exact mean, truncated toward zero.
//! - Floats of 8 and 16 bits are added and multiplied as `f32`, and rounded once, to nearest even.
//!   Those of 8 bits saturate, except that an infinity stays one in `f8e5m2`.
//! - A floating-point average is the sum divided by the number of ranks.
//! - Min and max propagate NaN, and -0 is below +0. Of indexed values, a tie goes to the lowest index.
//! - Every NaN that a kernel writes is positive and quiet, and has no payload. `f8e4m3` has only
//!   one positive NaN.
//!
//! None of this depends on the instruction set, the count, the alignment or the calling thread's
//! floating-point mode.
//!
//! There is one loop (`kernel_loop`), in plain Rust that the compiler vectorises for each
//! instruction set (`isa`). A kernel is that loop with a way to load, an operator and a way to
//! store (`format`, `operator`, `mean`, `indexed`), and `table` says which three serve each type and
//! operator.
//!
//! This crate is internal. Only what `comm` re-exports is public API.

mod copy;
mod float_mode;
mod format;
mod indexed;
mod isa;
mod kernel_loop;
mod mean;
mod operator;
mod scale;
mod table;
mod weighted;

use std::fmt;

use iccl_core::settings::Simd;
use iccl_core::{DataType, MAX_RANKS, ReduceOp};

pub use crate::copy::{copy, copy_between_cores, copy_non_temporal, copy_slice};
use crate::kernel_loop::StoreOptions;
pub use crate::weighted::WeightedRow;

/// The alignment that [`Kernel::run_non_temporal`] needs.
pub const CACHE_LINE: usize = 64;

/// What a kernel's buffer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// Values of the user's type.
    Element,
    /// Results over some of the ranks, not yet rounded or divided, of [`partial_size`] bytes each.
    Partial,
}

/// The largest [`partial_size`].
pub const MAX_PARTIAL_SIZE: usize = 16;

/// The size in bytes of one [`Form::Partial`].
#[inline]
pub const fn partial_size(dtype: DataType, op: ReduceOp) -> usize {
    use {DataType::*, ReduceOp::*};
    match (dtype, op) {
        (F8E4M3 | F8E5M2 | F16 | Bf16, Sum | Prod | Avg | WrappingAvg)
        | (I8 | U8 | I16 | U16, Avg) => 4,
        (I32 | U32 | I64 | U64, Avg) => 2 * dtype.size(),
        _ => dtype.size(),
    }
}

/// The kernels of one instruction set that this CPU has.
#[derive(Clone, Copy)]
pub struct Kernels {
    simd: Simd,
    table: &'static table::Table,
}

impl Kernels {
    /// The kernels of the widest instruction set that this CPU has, up to `limit`.
    pub fn detect(limit: Option<Simd>) -> Self {
        isa::detect(limit.unwrap_or(Simd::Avx512))
    }

    /// The instruction set in use.
    pub fn simd(&self) -> Simd {
        self.simd
    }

    /// The kernel that reads buffers of the form `input` and writes one of the form `output`. If
    /// `op` does not [suit](ReduceOp::suits) `dtype`, it has the right sizes but no meaning.
    #[inline]
    pub fn get(&self, dtype: DataType, op: ReduceOp, input: Form, output: Form) -> Kernel {
        self.table[dtype as usize][op as usize][input as usize][output as usize]
    }
}

impl fmt::Debug for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernels").field(&self.simd).finish()
    }
}

/// The reduction of one type by one operator, from one [`Form`] to another.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    reduce: unsafe fn(*mut u8, &[*const u8], usize, StoreOptions),
    /// Whether the thread's floating-point mode could affect `reduce`.
    uses_floats: bool,
    input_size: u8,
    output_size: u8,
}

impl Kernel {
    /// The size in bytes of one value of an input.
    #[inline]
    pub fn input_size(&self) -> usize {
        self.input_size.into()
    }

    /// The size in bytes of one value of the output.
    #[inline]
    pub fn output_size(&self) -> usize {
        self.output_size.into()
    }

    /// Reduces `count` values of each of `inputs`, from left to right, into `output`.
    ///
    /// An average that is written as [`Form::Element`] is divided by `ranks`: the number of
    /// elements behind each result, from 1 to [`MAX_RANKS`].
    ///
    /// # Safety
    ///
    /// There is at least one input. Each is readable, and `output` is writable, for `count` values
    /// of its form. Any alignment will do, and with a `count` of 0 any pointer.
    ///
    /// `output` overlaps no input, except that it may equal one if both forms have the same size.
    #[inline]
    pub unsafe fn run(&self, output: *mut u8, inputs: &[*const u8], count: usize, ranks: usize) {
        // SAFETY: there is an input, the buffers hold `count` values and overlap only as allowed,
        // all of which this function requires.
        unsafe {
            self.reduce(
                output,
                inputs,
                count,
                StoreOptions { ranks: ranks as u32, non_temporal: false },
            )
        }
    }

    /// [`Self::run`] with non-temporal stores, for an output that is too large to stay in the
    /// cache.
    ///
    /// # Safety
    ///
    /// The requirements of [`Self::run`] hold, and `output` is aligned to [`CACHE_LINE`].
    #[inline]
    pub unsafe fn run_non_temporal(
        &self,
        output: *mut u8,
        inputs: &[*const u8],
        count: usize,
        ranks: usize,
    ) {
        // SAFETY: the buffers hold `count` values, overlap only as allowed, and `output` starts on
        // a cache line, all of which this function requires. The fence follows.
        unsafe {
            self.reduce(
                output,
                inputs,
                count,
                StoreOptions { ranks: ranks as u32, non_temporal: true },
            )
        };
        isa::store_fence();
    }

    #[inline]
    unsafe fn reduce(
        &self,
        output: *mut u8,
        inputs: &[*const u8],
        count: usize,
        options: StoreOptions,
    ) {
        debug_assert!(!inputs.is_empty() && (1..=MAX_RANKS).contains(&(options.ranks as usize)));
        // SAFETY: `Kernels::detect` gives only kernels for an instruction set that the CPU has, and
        // both callers require the buffers to hold `count` values.
        let reduce = move || unsafe { (self.reduce)(output, inputs, count, options) };
        if self.uses_floats && !float_mode::is_default() {
            float_mode::with_default(reduce);
        } else {
            reduce();
        }
    }
}
