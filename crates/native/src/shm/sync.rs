//! What the rings are made of. The model checker's test has its own module of this name.

pub(super) use std::sync::atomic::{AtomicU64, Ordering, fence};

/// [`std::cell::UnsafeCell`] with loom's interface.
#[repr(transparent)]
pub(super) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    #[inline]
    pub(super) fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline]
    pub(super) fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

pub(super) const CELLS: u64 = iccl_core::link::window::MESSAGES as u64;

#[cfg(test)]
impl<T> From<T> for UnsafeCell<T> {
    fn from(value: T) -> Self {
        Self(value.into())
    }
}
