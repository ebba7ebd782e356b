//! Keeps a call's buffers at the addresses that the backend was given.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use crate::bools::BoolOutput;
use crate::buffer::Region;

/// A value on the heap that is neither moved nor accessed while raw pointers into it are in use.
///
/// A `Box` would be unsound here, because moving one asserts that nothing else points into it.
pub(crate) struct StableBox<B: ?Sized> {
    value: NonNull<B>,
    /// This is dropped before the value is given back or dropped.
    bools: Option<BoolOutput>,
}

// SAFETY: a `StableBox` is the only owner of its value, and `B` is `Send`. So is the output that
// the value holds or borrows.
unsafe impl<B: Send + ?Sized> Send for StableBox<B> {}
// SAFETY: a shared reference gives no access to the value.
unsafe impl<B: ?Sized> Sync for StableBox<B> {}

impl<B> StableBox<B> {
    /// Moves `value` to the heap, and lets `locate` find a call's input and output in it. Their
    /// addresses stay valid until the box is dropped or unwrapped.
    pub(crate) fn new(
        value: B,
        locate: fn(&mut B) -> (Region, Region),
    ) -> (Self, (Region, Region)) {
        let mut boxed = Self { value: NonNull::from(Box::leak(Box::new(value))), bools: None };
        // SAFETY: the allocation is fresh, so this is the only reference.
        let regions = locate(unsafe { boxed.value.as_mut() });
        // SAFETY: the value keeps its output writable, and the guard is dropped before it. That is
        // when the box is dropped or unwrapped, by which time no call may use the output.
        boxed.bools = unsafe { BoolOutput::of(regions.1) };
        (boxed, regions)
    }

    /// Calls `visit` with a mutable reference to the value.
    ///
    /// # Safety
    ///
    /// No pointer into the value itself may be in use.
    pub(crate) unsafe fn visit<R>(&mut self, visit: impl FnOnce(&mut B) -> R) -> R {
        // SAFETY: the allocation lives as long as `self`, which is borrowed mutably, and the caller
        // guarantees that no raw pointer into it is in use.
        visit(unsafe { self.value.as_mut() })
    }

    pub(crate) fn into_inner(mut self) -> B {
        self.bools = None;
        // SAFETY: the pointer came from `Box::leak`, and `drop` will not free it again.
        *unsafe { Box::from_raw(ManuallyDrop::new(self).value.as_ptr()) }
    }

    /// Erases the value's type, so that boxes of different types fit in one list.
    pub(crate) fn erase<'a>(mut self) -> StableBox<dyn Send + 'a>
    where
        B: Send + 'a,
    {
        StableBox { bools: self.bools.take(), value: ManuallyDrop::new(self).value }
    }
}

impl<B: ?Sized> Drop for StableBox<B> {
    fn drop(&mut self) {
        self.bools = None;
        // SAFETY: the pointer came from `Box::leak`, and this is its only owner.
        drop(unsafe { Box::from_raw(self.value.as_ptr()) });
    }
}
