//! What all of libfabric's objects have in common.

use std::ffi::{c_int, c_void};
use std::mem;
use std::ptr::{self, NonNull};

use iccl_core::Result;
use iccl_os::process;

use super::library::{Library, check, error, require_fn};
use super::sys::{FI_ENABLE, Open, fi_ops, fid};

/// An open object, of a type that starts with a `fid`. Its owner must drop it before the objects
/// that it is bound to.
pub(super) struct Fid<T>(NonNull<T>);

// SAFETY: an object belongs to no thread.
unsafe impl<T> Send for Fid<T> {}
// SAFETY: an object is shared between threads only in a domain of `FI_THREAD_SAFE`.
unsafe impl<T> Sync for Fid<T> {}

impl<T> Fid<T> {
    /// # Safety
    ///
    /// If `open` does not fail, it stores an object that nobody else closes.
    pub(super) unsafe fn new(call: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self> {
        let mut object = ptr::null_mut();
        // A provider may start threads, which must not take the program's signals.
        check(call, process::without_signals(|| open(&raw mut object)))?;
        NonNull::new(object).map(Self).ok_or_else(|| error(call, libc::EINVAL))
    }

    /// Opens an object within this one.
    ///
    /// # Safety
    ///
    /// `open` is from this object's table, and `attributes` are valid for it.
    pub(super) unsafe fn open<A, U>(
        &self,
        call: &str,
        open: Option<Open<T, A, U>>,
        attributes: *mut A,
    ) -> Result<Fid<U>> {
        let open = require_fn(call, open)?;
        // SAFETY: this object is open, `open` is from its table and accepts `attributes`, and what
        // it stores is a new object that only the result closes.
        Library::get()?.with_parameters(|| unsafe {
            Fid::new(call, |object| open(self.get(), attributes, object, ptr::null_mut()))
        })
    }

    #[inline]
    pub(super) fn get(&self) -> *mut T {
        self.0.as_ptr()
    }

    pub(super) fn fid(&self) -> *mut fid {
        self.get().cast()
    }

    fn ops(&self) -> &fi_ops {
        // SAFETY: every open object has this table, which never changes.
        unsafe { &*(*self.fid()).ops }
    }

    pub(super) fn bind<U>(&self, call: &str, other: &Fid<U>, flags: u64) -> Result<()> {
        // SAFETY: both objects are open, and libfabric rejects a pair that cannot be bound.
        check(call, unsafe { require_fn(call, self.ops().bind)?(self.fid(), other.fid(), flags) })
    }

    pub(super) fn enable(&self, call: &str) -> Result<()> {
        // SAFETY: this command takes no argument.
        process::without_signals(|| unsafe { self.control(call, FI_ENABLE, ptr::null_mut()) })
    }

    /// # Safety
    ///
    /// `argument` is what `command` takes.
    pub(super) unsafe fn control(
        &self,
        call: &str,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<()> {
        // SAFETY: the object is open, and this function requires `argument` to fit `command`.
        check(call, unsafe { require_fn(call, self.ops().control)?(self.fid(), command, argument) })
    }

    /// Closes the object, and returns whether that succeeded.
    pub(super) fn close(self) -> bool {
        let is_closed = self.try_close();
        mem::forget(self);
        is_closed
    }

    fn try_close(&self) -> bool {
        let closed = require_fn("fi_close", self.ops().close).and_then(|close| {
            // SAFETY: the object is open, and neither `close` nor `drop` uses it afterwards.
            check("fi_close", unsafe { close(self.fid()) })
        });
        if let Err(error) = &closed {
            tracing::warn!("{error}");
        }
        closed.is_ok()
    }
}

impl<T> Drop for Fid<T> {
    fn drop(&mut self) {
        self.try_close();
    }
}
