//! Reads and writes an array of numbers in host memory, at any alignment.

/// Element `index`, which `table` must have.
#[inline]
pub(crate) unsafe fn get<T>(table: *const T, index: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { table.add(index).read_unaligned() }
}

/// Sets element `index`, which `table` must have.
#[inline]
pub(crate) unsafe fn set<T>(table: *mut T, index: usize, value: T) {
    // SAFETY: the caller's promise.
    unsafe { table.add(index).write_unaligned(value) }
}

/// `value` if it is from 0 to `end` - 1.
#[inline]
pub(crate) fn below(value: impl TryInto<usize>, end: usize) -> Option<usize> {
    value.try_into().ok().filter(|&value| value < end)
}
