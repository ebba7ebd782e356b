//! Memory that shares no page with anything else.
//!
//! A NIC pins whole pages, and libibverbs may keep them from forked children. Neither must happen to
//! the program's own data.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};

use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// How many bytes this process may pin in all (`ulimit -l`), if it has a limit.
pub(crate) fn lockable_bytes() -> Option<u64> {
    let is_exempt =
        || capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt())
}

pub(crate) struct Pages {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: this owns its memory, as a `Box` does.
unsafe impl Send for Pages {}

impl Pages {
    /// At least `len` bytes, and at least a page, of zeros.
    pub(crate) fn new(len: usize) -> Self {
        let layout = Layout::from_size_align(len.max(1), page_size());
        let layout = layout.unwrap_or_else(|_| alloc::handle_alloc_error(Layout::new::<u8>()));
        let layout = layout.pad_to_align();
        // SAFETY: the layout has at least one page.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) });
        Self { start: start.unwrap_or_else(|| alloc::handle_alloc_error(layout)), layout }
    }

    /// All of the pages. Their address stays the same when `self` is moved.
    #[inline]
    pub(crate) fn memory(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.start.as_ptr(), self.layout.size())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `new` allocated the memory with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_gets_whole_pages() {
        for (len, count) in [(0, 1), (1, 1), (page_size(), 1), (page_size() + 1, 2)] {
            let pages = Pages::new(len);
            assert_eq!(pages.memory().addr() % page_size(), 0);
            assert_eq!(pages.memory().len(), count * page_size());
        }
    }
}
