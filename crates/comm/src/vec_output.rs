//! A `Vec` as the output of a receive that resizes it to fit its message.

use std::ptr;

use iccl_core::Allocator;

use crate::Plain;
use crate::buffer::Region;
use crate::element::{Class, describe};

/// The input and the output of such a receive, as [`Allocator`] describes them.
pub(crate) fn regions<T: Plain>(output: &mut Vec<T>) -> (Region, Region) {
    let allocator: &'static Allocator = const { &Allocator { allocate: resize::<T> } };
    let (dtype, class) = describe::<T>();
    let class = if class == Class::Bool { Class::BoolVec } else { class };
    let empty = |address| Region { address, dtype, class, ..Region::NONE };
    (empty(ptr::from_ref(allocator).cast_mut().cast()), empty(ptr::from_mut(output).cast()))
}

/// Implements [`Allocator::allocate`].
///
/// # Safety
///
/// `owner` points to a `Vec<T>` that nothing else is using.
unsafe fn resize<T: Plain>(owner: *mut u8, bytes: usize) -> Option<*mut u8> {
    // SAFETY: the caller vouches for the vector.
    let output = unsafe { &mut *owner.cast::<Vec<T>>() };
    let len = bytes.div_ceil(size_of::<T>());
    if len <= output.capacity() {
        output.resize(len, T::zeroed());
    } else {
        // The pages of a large allocation are zero already, so this does not touch them.
        *output = bytemuck::try_zeroed_vec(len).ok()?;
    }
    Some(output.as_mut_ptr().cast())
}
