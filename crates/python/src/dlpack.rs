//! Reads a DLPack capsule.

use std::slice;

use dlpack_ffi::{
    DLDeviceType as DeviceType, DLManagedTensor, DLManagedTensorVersioned,
    DLPACK_FLAG_BITMASK_IS_COPIED, DLPACK_FLAG_BITMASK_READ_ONLY, DLPACK_MAJOR_VERSION, DLTensor,
};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::element::Element;
use crate::view::{Order, View};

/// Returns the elements that `capsule` keeps alive. It is not marked as consumed, so its producer
/// frees the tensor when it is dropped.
pub(crate) fn read(capsule: &Bound<'_, PyCapsule>) -> Result<(View, Order), String> {
    let (tensor, flags) = open(capsule)?;
    // SAFETY: `capsule` keeps its tensor alive.
    unsafe { read_tensor(&tensor, flags) }
}

/// # Safety
///
/// `tensor` has `ndim` sizes, and as many strides or none, as DLPack requires of a live one.
#[inline]
pub(crate) unsafe fn read_tensor(tensor: &DLTensor, flags: u64) -> Result<(View, Order), String> {
    let device = match tensor.device.device_type {
        DeviceType::kDLCPU | DeviceType::kDLCUDAHost | DeviceType::kDLROCMHost => None,
        DeviceType::kDLCUDA
        | DeviceType::kDLCUDAManaged
        | DeviceType::kDLROCM
        | DeviceType::kDLExtDev => Some(tensor.device.device_id as usize),
        DeviceType(other) => {
            return Err(format!("is on an unsupported device, of DLPack type {other}"));
        }
    };
    let list = |first: *mut i64| match usize::try_from(tensor.ndim) {
        // SAFETY: `first` is the tensor's non-null list of sizes or strides, with `ndim` entries.
        Ok(ndim) if !first.is_null() => unsafe { slice::from_raw_parts(first, ndim) },
        _ => &[],
    };
    let shape = list(tensor.shape);
    let len = shape.iter().try_fold(1_usize, |len, &size| len.checked_mul(size.try_into().ok()?));
    let unwritable = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
    let view = View {
        element: Element::of_dlpack(tensor.dtype)?,
        address: tensor.data.expose_provenance().wrapping_add(tensor.byte_offset as usize),
        len: len.ok_or("has an impossible shape")?,
        device,
        is_writable: flags & u64::from(unwritable) == 0,
    };
    Ok((view, Order::of(shape, list(tensor.strides), 1)?))
}

/// Returns a capsule's tensor and its flags.
fn open(capsule: &Bound<'_, PyCapsule>) -> Result<(DLTensor, u64), String> {
    if capsule.is_valid_checked(Some(c"dltensor"))
        && let Ok(managed) = capsule.pointer_checked(Some(c"dltensor"))
    {
        // SAFETY: DLPack gives this name to a live `DLManagedTensor` only.
        return Ok((unsafe { managed.cast::<DLManagedTensor>().as_ref() }.dl_tensor, 0));
    }
    let managed = capsule.pointer_checked(Some(c"dltensor_versioned"));
    let managed = managed.map_err(|_| "gave a capsule that is not DLPack's, or is used up")?;
    let managed = managed.cast::<DLManagedTensorVersioned>().as_ptr();
    // SAFETY: DLPack gives this name only to a live `DLManagedTensorVersioned`. Every version
    // starts with its version number, and the other fields are read only if that is ours.
    unsafe {
        match (*managed).version.major {
            DLPACK_MAJOR_VERSION => Ok(((*managed).dl_tensor, (*managed).flags)),
            other => Err(format!("uses version {other} of DLPack, which is not supported")),
        }
    }
}
