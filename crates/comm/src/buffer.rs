//! The buffer types that calls read from and write to.

use std::ffi::c_void;
use std::sync::Arc;

use iccl_core::{DataType, ErrorDetail, Memory, Result};

pub(crate) use self::sealed::Region;
use crate::element::{Class, describe};
use crate::memory::MemoryHint;
use crate::{Element, HostBuffer, Plain};

/// A buffer that a call which only moves data can read: a slice, an array, a vector, a device
/// buffer, a single number or `bool`, or a reference to one of them.
///
/// `T` is any [`Plain`] type, or [`DataType`] for a buffer whose type is known only at run time.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer of `{T}`",
    note = "pass a single struct as `std::slice::from_ref(&value)`"
)]
pub trait Data<T>: sealed::Read {}

/// [`Data`] that a call can write as well as read.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a writable buffer of `{T}`",
    note = "pass a single struct as `std::slice::from_mut(&mut value)`"
)]
pub trait DataMut<T>: Data<T> + sealed::Write {}

/// A buffer that any call can read, including a reduction. It is [`Data`] whose `T` is an
/// [`Element`], `bool` or [`DataType`].
///
/// A reduction of any other type does not compile:
///
/// ```compile_fail,E0277
/// let mut points = vec![[0.0_f32; 3]; 100];
/// comm::Communicator::world()?.all_reduce_in_place(&mut points, comm::ReduceOp::Sum)?;
/// # Ok::<(), comm::Error>(())
/// ```
///
/// To reduce the numbers in it, pass `points.as_flattened_mut()` or `bytemuck::cast_slice_mut`.
#[doc(alias = "sendbuf")]
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer of numbers or of `bool`",
    note = "other `bytemuck::Pod` types can be moved between ranks, but not reduced"
)]
pub trait Buffer<T>: Data<T> {}

/// A [`Buffer`] that a call can write as well as read.
#[doc(alias = "recvbuf")]
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a writable buffer of numbers or of `bool`",
    note = "other `bytemuck::Pod` types can be moved between ranks, but not reduced"
)]
pub trait BufferMut<T>: Buffer<T> + DataMut<T> {}

// Calls trust a region to stay valid for as long as its buffer is neither moved nor used. The
// traits are sealed so that no other crate can break that rule.
#[allow(unreachable_pub, reason = "supertraits of public traits must be `pub`")]
pub(crate) mod sealed {
    use super::{Class, DataType, MemoryHint};

    #[derive(Clone, Copy, Debug)]
    pub struct Region {
        pub(crate) address: *mut u8,
        pub(crate) len: usize,
        pub(crate) dtype: DataType,
        pub(crate) class: Class,
        pub(crate) hint: MemoryHint,
    }

    pub trait Read {
        fn region(&self) -> Region;

        /// Returns the buffer if it tracks its uses on a stream of its own, as cudarc's slices do.
        /// Asking such a buffer for its region records a use.
        fn tracked(&self) -> Option<&dyn Read> {
            None
        }
    }

    pub trait Write {
        fn region_mut(&mut self) -> Region;

        /// The mutable form of [`Read::tracked`].
        fn tracked_mut(&mut self) -> Option<&mut dyn Write> {
            None
        }
    }
}

impl Region {
    /// A placeholder for the input or output of an operation that has none.
    pub(crate) const NONE: Self = Self {
        address: std::ptr::null_mut(),
        len: 0,
        dtype: DataType::U8,
        class: Class::Number,
        hint: MemoryHint::Host,
    };

    #[inline]
    pub(crate) fn of<T: Plain>(address: *const T, len: usize, hint: MemoryHint) -> Self {
        let (dtype, class) = describe::<T>();
        Self { address: address.cast_mut().cast(), len, dtype, class, hint }
    }

    /// The size of one element in bytes.
    #[inline(always)]
    pub(crate) fn element_size(&self) -> usize {
        if let Class::Record(size) = self.class { size as usize } else { self.dtype.size() }
    }

    /// Whether the elements are stored inside `holder`, as an array's are, and so move with it.
    #[inline]
    pub(crate) fn lies_in<B>(&self, holder: &B) -> bool {
        self.address.addr().wrapping_sub(std::ptr::from_ref(holder).addr()) < size_of::<B>()
    }
}

/// Makes one value of a type a buffer of length 1. This cannot be done for every `Pod`, since an
/// array would then be both a buffer of its elements and a single value.
macro_rules! single_value {
    ($type:ty) => {
        impl $crate::Data<$type> for $type {}
        impl $crate::Buffer<$type> for $type {}
        impl $crate::buffer::sealed::Read for $type {
            #[inline]
            fn region(&self) -> $crate::buffer::Region {
                std::slice::from_ref(self).region()
            }
        }

        impl $crate::DataMut<$type> for $type {}
        impl $crate::BufferMut<$type> for $type {}
        impl $crate::buffer::sealed::Write for $type {
            #[inline]
            fn region_mut(&mut self) -> $crate::buffer::Region {
                std::slice::from_mut(self).region_mut()
            }
        }
    };
}
pub(crate) use single_value;

/// Each type is given twice: for any `T`, and for `bool`.
macro_rules! slices {
    (read [$($generics:tt)*] $type:ty, $bools:ty) => {
        impl<T: Plain, $($generics)*> Data<T> for $type {}
        impl<T: Element, $($generics)*> Buffer<T> for $type {}
        impl<$($generics)*> Buffer<bool> for $bools {}
        impl<T: Plain, $($generics)*> sealed::Read for $type {
            #[inline]
            fn region(&self) -> Region {
                Region::of::<T>(self.as_ptr(), self.len(), MemoryHint::Host)
            }
        }
    };
    (write [$($generics:tt)*] $type:ty, $bools:ty) => {
        slices!(read [$($generics)*] $type, $bools);
        impl<T: Plain, $($generics)*> DataMut<T> for $type {}
        impl<T: Element, $($generics)*> BufferMut<T> for $type {}
        impl<$($generics)*> BufferMut<bool> for $bools {}
        impl<T: Plain, $($generics)*> sealed::Write for $type {
            #[inline]
            fn region_mut(&mut self) -> Region {
                let len = self.len();
                Region::of::<T>(self.as_mut_ptr(), len, MemoryHint::Host)
            }
        }
    };
}

slices!(write [] [T], [bool]);
slices!(write [const N: usize] [T; N], [bool; N]);
slices!(write [] Vec<T>, Vec<bool>);
slices!(write [] Box<[T]>, Box<[bool]>);
slices!(write [] HostBuffer<T>, HostBuffer<bool>);
slices!(read [] Arc<[T]>, Arc<[bool]>);

impl<T, B: Data<T> + ?Sized> Data<T> for &B {}
impl<T, B: Buffer<T> + ?Sized> Buffer<T> for &B {}
impl<B: sealed::Read + ?Sized> sealed::Read for &B {
    #[inline]
    fn region(&self) -> Region {
        B::region(self)
    }

    fn tracked(&self) -> Option<&dyn sealed::Read> {
        B::tracked(self)
    }
}

impl<T, B: Data<T> + ?Sized> Data<T> for &mut B {}
impl<T, B: Buffer<T> + ?Sized> Buffer<T> for &mut B {}
impl<B: sealed::Read + ?Sized> sealed::Read for &mut B {
    #[inline]
    fn region(&self) -> Region {
        B::region(self)
    }

    fn tracked(&self) -> Option<&dyn sealed::Read> {
        B::tracked(self)
    }
}

impl<T, B: DataMut<T> + ?Sized> DataMut<T> for &mut B {}
impl<T, B: BufferMut<T> + ?Sized> BufferMut<T> for &mut B {}
impl<B: sealed::Write + ?Sized> sealed::Write for &mut B {
    #[inline]
    fn region_mut(&mut self) -> Region {
        B::region_mut(self)
    }

    fn tracked_mut(&mut self) -> Option<&mut dyn sealed::Write> {
        B::tracked_mut(self)
    }
}

/// A buffer of bytes whose element type is chosen at run time. The bytes need no alignment.
///
/// ```
/// use comm::{Communicator, DataType, ReduceOp, Untyped};
///
/// let mut bytes = 1.5_f32.to_ne_bytes();
/// let mut tensor = Untyped::new(&mut bytes, DataType::F32)?;
/// Communicator::world()?.all_reduce_in_place(&mut tensor, ReduceOp::Avg)?;
/// # Ok::<(), comm::Error>(())
/// ```
#[doc(alias("MPI_Datatype", "void"))]
#[derive(Clone, Debug)]
pub struct Untyped<B> {
    bytes: B,
    dtype: DataType,
}

impl<B: Buffer<u8>> Untyped<B> {
    /// Views `bytes` as elements of `dtype`.
    ///
    /// # Errors
    ///
    /// Fails if `bytes` does not hold a whole number of elements.
    pub fn new(bytes: B, dtype: DataType) -> Result<Self> {
        let len = bytes.region().len;
        if !len.is_multiple_of(dtype.size()) {
            let problem = format!("has {len} bytes, which is not a whole number of {dtype}");
            return Err(ErrorDetail::argument("bytes", problem));
        }
        Ok(Self { bytes, dtype })
    }

    /// Returns the underlying buffer of bytes.
    pub fn into_inner(self) -> B {
        self.bytes
    }
}

fn retype(bytes: Region, dtype: DataType) -> Region {
    Region { len: bytes.len / dtype.size(), dtype, ..bytes }
}

impl<B: Buffer<u8>> Data<DataType> for Untyped<B> {}
impl<B: Buffer<u8>> Buffer<DataType> for Untyped<B> {}
impl<B: Buffer<u8>> sealed::Read for Untyped<B> {
    #[inline]
    fn region(&self) -> Region {
        retype(self.bytes.region(), self.dtype)
    }

    fn tracked(&self) -> Option<&dyn sealed::Read> {
        self.bytes.tracked()
    }
}

impl<B: BufferMut<u8>> DataMut<DataType> for Untyped<B> {}
impl<B: BufferMut<u8>> BufferMut<DataType> for Untyped<B> {}
impl<B: BufferMut<u8>> sealed::Write for Untyped<B> {
    #[inline]
    fn region_mut(&mut self) -> Region {
        retype(self.bytes.region_mut(), self.dtype)
    }

    fn tracked_mut(&mut self) -> Option<&mut dyn sealed::Write> {
        self.bytes.tracked_mut()
    }
}

/// A pointer to memory that the caller owns, for bindings to other languages.
///
/// A call rejects a null address that it would use, and a length whose size in bytes overflows. Its
/// input and output may overlap only in the layout of the operation's in-place form.
#[derive(Clone, Copy, Debug)]
pub struct RawBuffer(Region);

// SAFETY: a `RawBuffer` is only an address and a length. The caller of `RawBuffer::new` keeps the
// memory valid during every call that uses it, whichever thread makes the call.
unsafe impl Send for RawBuffer {}
// SAFETY: a shared reference only lets a thread copy the address and the length.
unsafe impl Sync for RawBuffer {}

impl RawBuffer {
    /// Describes `len` elements of `dtype` at `address`. In host memory they need no alignment.
    ///
    /// A rank that has a device asks the device runtime which memory the address is in.
    ///
    /// # Safety
    ///
    /// The following must hold from the start of each call that accepts this buffer until the call
    /// has finished or failed, even if its [`Request`](crate::Request) is dropped:
    ///
    /// - The elements that the call reads are readable, and nothing changes them.
    /// - The elements that the call writes are writable, and nothing else uses them.
    ///
    /// For device memory, this must hold in the order of the call's stream, until the call has
    /// completed on that stream. If the runtime cannot tell which memory the address is in, it must
    /// be in the memory that `INFINICCL_POINTERS` names.
    #[inline]
    pub unsafe fn new(address: *mut c_void, len: usize, dtype: DataType) -> Self {
        let (class, hint) = (Class::Number, MemoryHint::Unknown);
        Self(Region { address: address.cast(), len, dtype, class, hint })
    }

    /// Describes `len` [records](crate::Plain) of `size` bytes at `address`.
    ///
    /// # Safety
    ///
    /// As for [`Self::new`].
    #[doc(hidden)]
    #[inline]
    pub unsafe fn of_records(address: *mut c_void, len: usize, size: u32) -> Self {
        let (class, hint) = (Class::Record(size), MemoryHint::Unknown);
        Self(Region { address: address.cast(), len, dtype: DataType::U8, class, hint })
    }

    /// States which memory the buffer is in, so that calls need not ask the device runtime.
    ///
    /// # Safety
    ///
    /// The buffer must be in `memory`. Device memory must belong to the rank's device.
    #[inline]
    pub unsafe fn in_memory(self, memory: Memory) -> Self {
        let hint = if memory == Memory::Host { MemoryHint::Host } else { MemoryHint::RankDevice };
        Self(Region { hint, ..self.0 })
    }
}

impl Data<DataType> for RawBuffer {}
impl Buffer<DataType> for RawBuffer {}
impl sealed::Read for RawBuffer {
    #[inline]
    fn region(&self) -> Region {
        self.0
    }
}

impl DataMut<DataType> for RawBuffer {}
impl BufferMut<DataType> for RawBuffer {}
impl sealed::Write for RawBuffer {
    #[inline]
    fn region_mut(&mut self) -> Region {
        self.0
    }
}
