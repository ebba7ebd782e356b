//! The types that buffers can hold, and how a call represents each of them.

use std::any::TypeId;

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};
use half::{bf16, f16};
use iccl_core::{DataType, ErrorDetail, Extent, Fit, Layout, Op, Result, f8e4m3, f8e5m2};

use crate::Indexed;
use crate::buffer::{BufferMut, Region, single_value};

/// A numeric type that calls can transfer and reduce, or an [`Indexed`] value.
///
/// `usize` and `isize` are the integers of their width, so they match a peer's `u64` and `i64`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a numeric type of this library",
    note = "other `bytemuck::Pod` types can be moved between ranks, but not reduced"
)]
pub trait Element: Pod + Send + Sync + BufferMut<Self> + sealed::Element {
    /// The [`DataType`] that describes this type.
    const DTYPE: DataType;
}

/// A type that calls can transfer: `bool`, or any [`bytemuck::Pod`], which includes every
/// [`Element`].
///
/// A `bool` travels as a `u8`, and any byte other than 0 is read as `true`. A reduction in device
/// memory needs 0 or 1. A type that is neither that nor an `Element` is a *record*. It matches a
/// peer's records of the same size, and nothing else.
///
/// ```
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Particle {
///     position: [f32; 3],
///     id: u32,
/// }
///
/// let world = comm::Communicator::world()?;
/// let mut particles = vec![Particle { position: [0.0; 3], id: 7 }; 100];
/// world.broadcast_in_place(&mut particles, 0)?;
/// world.broadcast_in_place(std::slice::from_mut(&mut particles[0]), 0)?;
/// # Ok::<(), comm::Error>(())
/// ```
#[doc(alias("Equivalence", "MPI_Type_contiguous", "MPI_Type_create_struct", "Pod"))]
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent to another rank",
    note = "it must be `bool`, or implement `bytemuck::Pod`"
)]
pub trait Plain: NoUninit + Zeroable + sealed::Plain {}

impl<T: NoUninit + Zeroable + sealed::Plain> Plain for T {}

#[allow(unreachable_pub, reason = "supertraits of public traits must be `pub`")]
mod sealed {
    use super::{CheckedBitPattern, Pod};

    pub trait Element {}

    /// `Pod` or `bool`. Rust refuses one impl for each, since `bool` could become `Pod`, but the
    /// impls for the types of their bits cannot overlap.
    pub trait Plain {}
    impl<T: CheckedBitPattern<Bits: BitsOf<T>>> Plain for T {}

    pub trait BitsOf<T> {}
    impl<T: Pod> BitsOf<T> for T {}
    impl BitsOf<bool> for u8 {}
}

/// What a buffer's elements are, beyond their [`DataType`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Number,
    /// A `u8` that must be 0 or 1 whenever the program can see it.
    Bool,
    /// The same, where the address is that of a `Vec<bool>` which a receive resizes.
    BoolVec,
    /// That many `u8`.
    Record(u32),
}

macro_rules! elements {
    ($($type:ty => $dtype:expr),* $(,)?) => {
        $(
            single_value!($type);
            impl sealed::Element for $type {}
            impl Element for $type {
                const DTYPE: DataType = {
                    use DataType::*;
                    $dtype
                };
            }
        )*

        /// Returns the data type of `T`, if it is an [`Element`]. This compiles to a constant.
        #[inline]
        fn dtype_of<T: 'static>() -> Option<DataType> {
            $(if TypeId::of::<T>() == TypeId::of::<$type>() {
                return Some(<$type>::DTYPE);
            })*
            None
        }
    };
}

elements!(
    i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    isize => if isize::BITS == 64 { I64 } else { I32 },
    usize => if usize::BITS == 64 { U64 } else { U32 },
    f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64, f8e4m3 => F8E4M3, f8e5m2 => F8E5M2,
    Indexed<i32, i32> => IndexedI32, Indexed<i64, i64> => IndexedI64,
    Indexed<f32, i32> => IndexedF32, Indexed<f64, i64> => IndexedF64,
);
single_value!(bool);

/// Returns how a call represents `T`.
#[inline]
pub(crate) fn describe<T: Plain>() -> (DataType, Class) {
    const {
        let size = size_of::<T>();
        assert!(size > 0 && size <= u32::MAX as usize, "an element must have 1 byte to 4 GiB");
    }
    match dtype_of::<T>() {
        Some(dtype) => (dtype, Class::Number),
        None if TypeId::of::<T>() == TypeId::of::<bool>() => (DataType::U8, Class::Bool),
        None => (DataType::U8, Class::Record(size_of::<T>() as u32)),
    }
}

/// Returns what errors call the elements of `dtype` and `class`.
#[cold]
pub(crate) fn type_name((dtype, class): (DataType, Class)) -> String {
    match class {
        Class::Number => dtype.to_string(),
        Class::Bool | Class::BoolVec => "bool".into(),
        Class::Record(size) => format!("records of {size} bytes"),
    }
}

/// Whether a call on these regions needs no [`lower`].
#[inline(always)]
pub(crate) fn holds_numbers((input, output): (Region, Region)) -> bool {
    input.class == Class::Number && output.class == Class::Number
}

/// Turns `op`, which `rank` has built from these regions, into the operation on their `u8`s.
pub(crate) fn lower(
    op: &mut Op,
    (input, output): (Region, Region),
    rank: usize,
    is_scaled: bool,
) -> Result<()> {
    // If both are used, they have the same class.
    let class = if op.extents(rank).0 == Extent::Unused { output.class } else { input.class };
    let name = || type_name((DataType::U8, class));
    match (class, op.reduce) {
        (Class::Number, _) => {}
        _ if is_scaled => {
            return Err(ErrorDetail::argument("scale", format!("cannot multiply {}", name())));
        }
        (_, Some(reduce)) => {
            let problem = || format!("is {reduce}, which is not defined for {}", name());
            let on_bytes = reduce.for_bool(op.kind).filter(|_| class == Class::Bool);
            op.reduce = Some(on_bytes.ok_or_else(|| ErrorDetail::argument("op", problem()))?);
        }
        (Class::Bool | Class::BoolVec, None) => {}
        (Class::Record(size), None) => {
            // The count and the blocks lie within buffers, whose sizes in bytes do not overflow.
            let size = size as usize;
            if matches!(op.accepts.fit, Fit::UpTo | Fit::AnyLength)
                && op.layout == Layout::default()
                && Layout::of_records(size).unit() != size
            {
                let problem = format!(
                    "holds {}, which are too large for a message of unknown length",
                    name()
                );
                return Err(ErrorDetail::argument("output", problem));
            }
            for operand in [&mut op.input, &mut op.output] {
                operand.blocks = operand.blocks.as_ref().map(|blocks| blocks.times(size));
            }
            op.count *= size;
            if op.layout == Layout::default() {
                op.layout = Layout::of_records(size);
            }
        }
    }
    Ok(())
}
