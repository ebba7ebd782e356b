//! The arrays of the functions for mixtures of experts, whose lengths follow from their sizes.

use comm::{DataType, RawBuffer};
use iccl_ffi::error::{CError, Outcome};

/// Wraps an array whose length C does not pass, and which is assumed to be as long as needed.
///
/// # Safety
///
/// As for [`RawBuffer::new`], for the elements that the call uses.
pub(crate) unsafe fn array<T>(address: *const T, dtype: DataType) -> RawBuffer {
    // SAFETY: the caller keeps the elements that the call uses valid, and it accesses no others.
    unsafe { array_of(address, usize::MAX, dtype) }
}

/// Wraps an array whose length the caller has stated.
///
/// # Safety
///
/// As for [`array`](fn@array).
pub(crate) unsafe fn array_of<T>(address: *const T, len: usize, dtype: DataType) -> RawBuffer {
    // SAFETY: the caller keeps the elements that the call uses valid until it has finished.
    unsafe { RawBuffer::new(address.cast_mut().cast(), len, dtype) }
}

/// Whether an optional input and output were given. Either one counts, so that the other is
/// rejected if it is null.
pub(crate) fn is_given<T>(input: *const T, output: *mut T) -> bool {
    !input.is_null() || !output.is_null()
}

/// Converts an error of these functions, whose arguments have their Rust names except for one.
pub(crate) fn with_c_names(outcome: comm::Result<()>) -> Outcome {
    outcome.map_err(|error| match error.argument() {
        Some("scale_count") => CError::renamed(&error, "scale_bytes"),
        Some(name) => CError::renamed(&error, name),
        None => error.into(),
    })
}
