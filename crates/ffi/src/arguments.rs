//! Checks for the integers and pointers that C passes.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::slice;

use crate::error::{CError, Outcome};

/// Converts an `int` argument, which must not be negative.
#[inline]
pub fn unsigned<T: TryFrom<c_int>>(name: &str, value: c_int) -> Outcome<T> {
    let reject = |_| CError::argument(name, format_args!("is {value}, but must not be negative"));
    T::try_from(value).map_err(reject)
}

/// Checks that a pointer argument is neither null nor misaligned.
#[inline]
pub fn non_null<T>(name: &str, pointer: *const T) -> Outcome<NonNull<T>> {
    if !pointer.is_aligned() {
        let problem = format_args!("is {pointer:p}, but must be aligned to {}", align_of::<T>());
        return Err(CError::argument(name, problem));
    }
    NonNull::new(pointer.cast_mut()).ok_or_else(|| CError::argument(name, "is null"))
}

/// An output parameter. It is never read, since it need not be initialised.
pub struct Out<T>(NonNull<T>);

// SAFETY: the caller of `Out::new` keeps the memory writable for as long as the `Out` lives,
// whichever thread holds it.
unsafe impl<T> Send for Out<T> {}

impl<T> Out<T> {
    /// Checks the argument `name`.
    ///
    /// # Safety
    ///
    /// Unless it is null or misaligned, `pointer` stays writable for as long as the result lives.
    #[inline]
    pub unsafe fn new(name: &str, pointer: *mut T) -> Outcome<Self> {
        non_null(name, pointer).map(Self)
    }

    /// Stores `value`.
    #[inline]
    pub fn set(self, value: T) {
        // SAFETY: `new` found the pointer non-null and aligned, and its caller keeps it writable.
        unsafe { self.0.write(value) };
    }
}

/// Returns the `count` entries of the list `name`.
///
/// # Safety
///
/// Unless it is null or misaligned, `list` has that many entries for as long as the result lives.
pub unsafe fn list<'a, T>(name: &str, list: *const T, count: usize) -> Outcome<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: `non_null` checks the address, and the caller vouches for the length.
    Ok(unsafe { slice::from_raw_parts(non_null(name, list)?.as_ptr(), count) })
}

/// Returns the entry of `all` that the enum argument `name` selects.
#[inline]
pub fn choose<T: Copy>(name: &str, value: c_int, all: &[T]) -> Outcome<T> {
    let chosen = usize::try_from(value).ok().and_then(|index| all.get(index));
    chosen.copied().ok_or_else(|| {
        CError::argument(name, format_args!("is {value}, but must be 0 to {}", all.len() - 1))
    })
}

/// Checks `pointer`, and only then stores there what `compute` returns.
///
/// # Safety
///
/// Unless it is null or misaligned, `pointer` is writable.
pub unsafe fn write_result<T>(
    name: &str,
    pointer: *mut T,
    compute: impl FnOnce() -> Outcome<T>,
) -> Outcome {
    // SAFETY: the caller keeps `pointer` writable during this call, and `out` does not outlive it.
    let out = unsafe { Out::new(name, pointer) }?;
    compute().map(|value| out.set(value))
}
