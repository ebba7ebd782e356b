//! The buffer types that calls read from and write to.

use std::ffi::c_void;
use std::sync::Arc;

use half::{bf16, f16};
use iccl_core::{DataType, ErrorDetail, Memory, Result, f8e4m3, f8e5m2};

pub(crate) use self::sealed::Region;
use crate::HostBuffer;
use crate::memory::MemoryHint;

/// A numeric type that calls can transfer and reduce.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Element {
    /// The [`DataType`] that describes this type.
    const DTYPE: DataType;
}

/// A buffer that a call can read: a slice, an array, a vector, a device buffer, or a reference to
/// one of them.
///
/// `T` is an [`Element`], or [`DataType`] for a buffer whose type is known only at run time.
#[doc(alias = "sendbuf")]
pub trait Buffer<T>: sealed::Read {}

/// A buffer that a call can write as well as read.
#[doc(alias = "recvbuf")]
pub trait BufferMut<T>: Buffer<T> + sealed::Write {}

// Calls trust a region to stay valid for as long as its buffer is neither moved nor used. The
// traits are sealed so that no other crate can break that rule.
#[allow(unreachable_pub, reason = "supertraits of public traits must be `pub`")]
pub(crate) mod sealed {
    use super::{DataType, MemoryHint};

    #[derive(Clone, Copy, Debug)]
    pub struct Region {
        pub(crate) address: *mut u8,
        pub(crate) len: usize,
        pub(crate) dtype: DataType,
        pub(crate) hint: MemoryHint,
    }

    pub trait Element {}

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
    pub(crate) const NONE: Self =
        Self { address: std::ptr::null_mut(), len: 0, dtype: DataType::U8, hint: MemoryHint::Host };

    /// Whether the elements are stored inside `holder`, as an array's are, and so move with it.
    #[inline]
    pub(crate) fn lies_in<B>(&self, holder: &B) -> bool {
        self.address.addr().wrapping_sub(std::ptr::from_ref(holder).addr()) < size_of::<B>()
    }
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Element for $type {}
        impl Element for $type {
            const DTYPE: DataType = DataType::$dtype;
        }
    )*};
}

elements!(
    i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64, f8e4m3 => F8E4M3, f8e5m2 => F8E5M2
);

macro_rules! slices {
    (read [$($generics:tt)*] $type:ty) => {
        impl<T: Element, $($generics)*> Buffer<T> for $type {}
        impl<T: Element, $($generics)*> sealed::Read for $type {
            #[inline]
            fn region(&self) -> Region {
                let address = self.as_ptr().cast_mut().cast();
                Region { address, len: self.len(), dtype: T::DTYPE, hint: MemoryHint::Host }
            }
        }
    };
    (write [$($generics:tt)*] $type:ty) => {
        slices!(read [$($generics)*] $type);
        impl<T: Element, $($generics)*> BufferMut<T> for $type {}
        impl<T: Element, $($generics)*> sealed::Write for $type {
            #[inline]
            fn region_mut(&mut self) -> Region {
                let len = self.len();
                Region { address: self.as_mut_ptr().cast(), len, dtype: T::DTYPE, hint: MemoryHint::Host }
            }
        }
    };
}

slices!(write [] [T]);
slices!(write [const N: usize] [T; N]);
slices!(write [] Vec<T>);
slices!(write [] Box<[T]>);
slices!(write [] HostBuffer<T>);
slices!(read [] Arc<[T]>);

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
        Self(Region { address: address.cast(), len, dtype, hint: MemoryHint::Unknown })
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

impl Buffer<DataType> for RawBuffer {}
impl sealed::Read for RawBuffer {
    #[inline]
    fn region(&self) -> Region {
        self.0
    }
}

impl BufferMut<DataType> for RawBuffer {}
impl sealed::Write for RawBuffer {
    #[inline]
    fn region_mut(&mut self) -> Region {
        self.0
    }
}
