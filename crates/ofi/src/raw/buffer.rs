//! The memory of one operation: room for the provider's context, and the data.

use std::ffi::c_void;
use std::ptr;

use iccl_core::transport::{BufferPool, PoolBuffer};
use rustix::param::page_size;

use super::{Pages, Registration};

/// The size of a `fi_context2`, which the provider owns while the operation is in flight.
pub(super) const CONTEXT_BYTES: usize = 64;

/// The word after the context holds the operation's key in its queue's slab.
const KEY_WORD: usize = CONTEXT_BYTES / size_of::<u64>();

/// The addresses of its context and its data stay the same when it is moved.
pub(crate) struct Buffer {
    /// The registrations of its own pages by endpoint, if the provider requires them. They are
    /// dropped before the memory.
    pub(super) registrations: Vec<Option<Registration>>,
    context: Vec<u64>,
    data: Data,
    len: usize,
    /// Whether this is its queue's reserve, to which it returns when it is recycled.
    pub(super) is_reserve: bool,
}

enum Data {
    Own(Pages),
    /// Somebody else's registered memory, and its local descriptor.
    Borrowed(*mut [u8], *mut c_void),
}

// SAFETY: only borrowed data is not `Send`, and `Buffer::borrowed` requires it to stay valid for the
// operation, whichever thread drives that.
unsafe impl Send for Buffer {}

impl Buffer {
    /// The buffer's own data. A borrowed buffer has none.
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        let Data::Own(pages) = &self.data else { return &[] };
        // SAFETY: the pages are initialised and ours. A buffer that the provider uses is in its
        // queue, which does not call this.
        unsafe { &(&*pages.memory())[..self.len] }
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        let Data::Own(pages) = &self.data else { return &mut [] };
        // SAFETY: as in `bytes`, and `self` is borrowed mutably.
        unsafe { &mut (&mut *pages.memory())[..self.len] }
    }

    /// Returns whether the buffer has room for `len` bytes, and if so gives it that length.
    pub(super) fn resize(&mut self, len: usize) -> bool {
        let fits = len <= self.capacity();
        if fits {
            self.len = len;
        }
        fits
    }

    /// A buffer for a zero-copy operation on `memory`, which is part of `registration`.
    ///
    /// # Safety
    ///
    /// The buffer's operation may use both until it has completed, or its queue is dropped.
    pub(crate) unsafe fn borrowed(memory: *mut [u8], registration: &Registration) -> Self {
        Self { len: memory.len(), ..Self::new(Data::Borrowed(memory, registration.descriptor())) }
    }

    fn new(data: Data) -> Self {
        let context = vec![0; KEY_WORD + 1];
        Self { registrations: Vec::new(), context, data, len: 0, is_reserve: false }
    }

    #[inline]
    pub(super) fn borrowed_descriptor(&self) -> Option<*mut c_void> {
        if let Data::Borrowed(_, descriptor) = self.data { Some(descriptor) } else { None }
    }

    /// The memory to register: the buffer's full capacity.
    #[inline]
    pub(super) fn full_capacity(&self) -> *mut [u8] {
        match &self.data {
            Data::Own(pages) => pages.memory(),
            Data::Borrowed(memory, _) => *memory,
        }
    }

    /// Stores `key` in the buffer, and returns the context and the data to post.
    #[inline]
    pub(super) fn prepare(&mut self, key: usize) -> (*mut c_void, *mut [u8]) {
        self.context[KEY_WORD] = key as u64;
        (self.context(), ptr::slice_from_raw_parts_mut(self.full_capacity().cast(), self.len))
    }

    #[inline]
    pub(super) fn context(&mut self) -> *mut c_void {
        self.context.as_mut_ptr().cast()
    }

    /// The key that is stored behind `context`.
    ///
    /// # Safety
    ///
    /// `context` is from [`Self::prepare`] of a buffer that still exists.
    #[inline]
    pub(super) unsafe fn key_of(context: *mut c_void) -> usize {
        // SAFETY: `context` is the start of a live buffer's words, which include the one at
        // `KEY_WORD`.
        unsafe { context.cast::<u64>().add(KEY_WORD).read() as usize }
    }
}

impl PoolBuffer for Buffer {
    fn with_capacity(capacity: usize) -> Self {
        Self::new(Data::Own(Pages::new(capacity)))
    }

    #[inline]
    fn capacity(&self) -> usize {
        self.full_capacity().len()
    }
}

/// Buffers that are not in use. They stay registered.
#[derive(Default)]
pub(super) struct FreeList {
    pool: BufferPool<Buffer>,
    /// A buffer that was registered at the start. It stands in for those that cannot be registered.
    pub reserve: Option<Buffer>,
}

impl FreeList {
    #[inline]
    pub(super) fn take(&mut self, len: usize) -> Buffer {
        Buffer { len, ..self.pool.take(len.max(page_size())) }
    }

    #[inline]
    pub(super) fn put(&mut self, buffer: Buffer) {
        if buffer.is_reserve {
            self.reserve = Some(buffer);
        } else if buffer.borrowed_descriptor().is_none() {
            self.pool.put(buffer);
        }
    }
}
