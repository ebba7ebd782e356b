//! A rank's factor in a scaled sum, and the checks of a call that has one.

use std::ffi::c_void;
use std::ptr;

use iccl_core::{DataType, ErrorDetail, Memory, Op, RawScale, ReduceOp, Result, ScaleSource};

use crate::Element;
use crate::buffer::Region;
use crate::memory::{MemoryHint, MemoryResolver};

/// What one rank's elements are multiplied by in a [scaled sum](crate::Call::scaled).
///
/// A scale has the type of the call's buffers. For floats that are narrower than `f32`, it may also
/// be an `f32`.
#[doc(alias("ncclRedOpCreatePreMulSum", "PreMulSum", "weight"))]
#[derive(Clone, Copy, Debug)]
pub struct Scale(RawScale);

impl Scale {
    /// Returns the scale `value`.
    #[inline]
    pub fn new<T: Element>(value: T) -> Self {
        // SAFETY: `value` is an element of that type.
        unsafe { Self::read(ptr::from_ref(&value).cast(), T::DTYPE) }
    }

    /// Returns the scale that is now at `address` in host memory.
    ///
    /// # Safety
    ///
    /// `address` must be readable for one element of `dtype`. It may have any alignment.
    #[doc(alias = "ncclScalarHostImmediate")]
    #[inline]
    pub unsafe fn read(address: *const c_void, dtype: DataType) -> Self {
        // SAFETY: the caller vouches for the element.
        Self(unsafe { RawScale::read(address.cast(), dtype) })
    }

    /// Returns a scale that is read from `address` in device memory whenever a call runs on its
    /// stream, and so anew in each replay of a graph. The call's buffers must be on the device too.
    ///
    /// # Safety
    ///
    /// While a call with this scale runs on its stream, `address` must be readable for one element
    /// of `dtype`, and nothing may write that element, including the call itself.
    #[doc(alias = "ncclScalarDevice")]
    #[inline]
    pub unsafe fn on_device(address: *const c_void, dtype: DataType) -> Self {
        Self(RawScale::on_device(address.cast(), dtype))
    }

    /// Adds this scale to `op`, whose memory type `resolver` has determined, if they go together.
    pub(crate) fn apply(self, op: &mut Op, resolver: MemoryResolver) -> Result<()> {
        let reject = |problem: String| Err(ErrorDetail::argument("scale", problem));
        match op.reduce {
            Some(ReduceOp::Sum) => {}
            Some(other) => return reject(format!("needs the operator sum, but it is {other}")),
            None => return reject(format!("is given to {}, which is not a reduction", op.kind)),
        }
        let (dtype, elements, products) = (self.0.dtype(), op.dtype, op.dtype.product_type());
        if dtype != elements && dtype != products {
            let or = if products == elements { String::new() } else { format!(" or {products}") };
            return reject(format!("is {dtype}, but must be {elements}{or} for these buffers"));
        }
        if let ScaleSource::Device(address) = self.0.source() {
            if address.is_null() {
                return reject("is null".into());
            }
            if op.memory == Memory::Host {
                return reject("is on a device, but the buffers are in host memory".into());
            }
            let region =
                Region { address, len: 1, dtype, hint: MemoryHint::Unknown, ..Region::NONE };
            let resolver = MemoryResolver { pointers: Memory::Device, ..resolver };
            if resolver.locate("scale", region, "this rank")? == Memory::Host {
                return reject(format!("at {address:p} is in host memory, and not on the device"));
            }
        }
        op.scale = Some(self.0);
        Ok(())
    }
}
