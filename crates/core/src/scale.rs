//! A rank's factor in a scaled sum.

use std::num::NonZeroU8;
use std::ptr;

use crate::DataType;

/// The bits of [`RawScale::kind`] above the type's discriminant. One of them is always set.
const VALUE: NonZeroU8 = NonZeroU8::new(64).unwrap();
const ON_DEVICE: NonZeroU8 = NonZeroU8::new(128).unwrap();

/// One element: either its value, or its address on the rank's device.
// It has nine bytes and no alignment, so that it fits beside the other small fields of an `Op`.
#[derive(Clone, Copy, Debug)]
pub struct RawScale {
    /// The element followed by zeros, or else its address.
    bytes: [u8; 8],
    /// The type, and where the element is.
    kind: NonZeroU8,
}

/// Where the element of a [`RawScale`] is.
#[derive(Clone, Copy, Debug)]
pub enum ScaleSource {
    /// These bytes begin with it.
    Value([u8; 8]),
    /// It is read from this address when the stream runs the call.
    Device(*mut u8),
}

impl RawScale {
    /// Copies the element at `address`. An indexed one may be cut short, since no sum takes it.
    ///
    /// # Safety
    ///
    /// `address` is readable for one element of `dtype`, at any alignment.
    #[inline]
    pub unsafe fn read(address: *const u8, dtype: DataType) -> Self {
        let mut bytes = [0; 8];
        let len = dtype.size().min(bytes.len());
        // SAFETY: the caller vouches for the element, and `bytes` has room for `len`.
        unsafe { ptr::copy_nonoverlapping(address, bytes.as_mut_ptr(), len) };
        Self { bytes, kind: VALUE | dtype as u8 }
    }

    /// Refers to the element at `address` in device memory.
    #[inline]
    pub fn on_device(address: *const u8, dtype: DataType) -> Self {
        let bytes = (address.expose_provenance() as u64).to_ne_bytes();
        Self { bytes, kind: ON_DEVICE | dtype as u8 }
    }

    /// The element's type.
    #[inline]
    pub fn dtype(self) -> DataType {
        DataType::VARIANTS[usize::from(self.kind.get() % VALUE)]
    }

    /// Where the element is.
    #[inline]
    pub fn source(self) -> ScaleSource {
        let address = u64::from_ne_bytes(self.bytes) as usize;
        if self.kind < ON_DEVICE {
            ScaleSource::Value(self.bytes)
        } else {
            ScaleSource::Device(ptr::with_exposed_provenance_mut(address))
        }
    }
}

impl DataType {
    /// The type in which a scaled sum multiplies and adds elements of this type.
    #[doc(hidden)]
    #[inline]
    pub const fn product_type(self) -> Self {
        if self.is_float() && self.size() < Self::F32.size() { Self::F32 } else { self }
    }
}
