//! What libibverbs knows about this node's adapters and kernel, and libfabric does not tell.

use std::ffi::{c_int, c_void};
use std::mem::{self, ManuallyDrop};
use std::{ptr, slice};

use super::sys::{IBV_FORK_UNNEEDED, ibv_device_attr};

type Object = *mut c_void;

pub(super) struct Verbs {
    /// Of the adapters that have shared receive queues, the least number of entries that a
    /// completion queue can have. It is `None` if there is no such adapter.
    pub max_completions: Option<usize>,
    /// Whether a `fork` gives the child its own copy of pinned pages, as Linux does from 5.12.
    /// Otherwise the parent may lose them to the child, while the adapter goes on using them.
    pub copies_on_fork: bool,
    fork_init: unsafe extern "C" fn() -> c_int,
}

impl Verbs {
    /// Returns `None` without libibverbs or an adapter. Call it after libfabric has been loaded, so
    /// that it gets the same libibverbs.
    pub(super) fn query() -> Option<Self> {
        // SAFETY: these are the types that `verbs.h` gives the functions, and the library is never
        // unloaded. The devices last until their list is freed, and all zeros are valid attributes.
        unsafe {
            let library = ManuallyDrop::new(libloading::Library::new("libibverbs.so.1").ok()?);
            macro_rules! function {
                ($name:literal, $($signature:tt)*) => {
                    library.get::<unsafe extern "C" fn $($signature)*>($name).ok().map(|it| *it)
                };
            }
            let list = function!(b"ibv_get_device_list", (*mut c_int) -> *mut Object)?;
            let free = function!(b"ibv_free_device_list", (*mut Object))?;
            let open = function!(b"ibv_open_device", (Object) -> Object)?;
            let close = function!(b"ibv_close_device", (Object) -> c_int)?;
            let query = function!(b"ibv_query_device", (Object, *mut ibv_device_attr) -> c_int)?;
            let fork_init = function!(b"ibv_fork_init", () -> c_int)?;
            let fork_status = function!(b"ibv_is_fork_initialized", () -> c_int);

            let mut count = 0;
            let devices = ptr::NonNull::new(list(&raw mut count))?.as_ptr();
            let completions = |&device: &Object| {
                let (context, mut attributes) = (ptr::NonNull::new(open(device))?, mem::zeroed());
                let is_known = query(context.as_ptr(), &raw mut attributes) == 0;
                close(context.as_ptr());
                (is_known && attributes.max_srq > 0).then_some(attributes.max_cqe as usize)
            };
            let max_completions =
                slice::from_raw_parts(devices, count as usize).iter().filter_map(completions).min();
            free(devices);
            let copies_on_fork = fork_status.is_some_and(|it| it() == IBV_FORK_UNNEEDED);
            (count > 0).then_some(Self { max_completions, copies_on_fork, fork_init })
        }
    }

    /// Keeps the pages that are registered from now on out of forked children. Returns `false` if
    /// this process has already registered memory without that.
    pub(super) fn keep_pages_from_children(&self) -> bool {
        // SAFETY: the function has no preconditions, and its library is never unloaded.
        unsafe { (self.fork_init)() == 0 }
    }
}
