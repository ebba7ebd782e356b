//! The memory that calls are given.

use std::ops::{Deref, DerefMut};

use comm::Result;
use iccl_core::Context;

const PAGE: usize = 4096;

/// One call's buffers. In place, the call uses only `output`.
pub(crate) struct Buffers {
    pub input: Aligned,
    pub output: Aligned,
}

impl Buffers {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        Ok(Self { input: Aligned::new(bytes)?, output: Aligned::new(bytes)? })
    }
}

/// Bytes that start on a page, so that times do not depend on the allocator's whim.
pub(crate) struct Aligned {
    storage: Vec<u8>,
    start: usize,
}

impl Aligned {
    fn new(bytes: usize) -> Result<Self> {
        let mut storage = Vec::<u8>::new();
        storage.try_reserve_exact(bytes + PAGE).context(format_args!("allocate {bytes} bytes"))?;
        let start = storage.as_ptr().addr().wrapping_neg() % PAGE;
        // Not zeros: every page must be real before anything is timed.
        storage.resize(start + bytes, 1);
        Ok(Self { storage, start })
    }
}

impl Deref for Aligned {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.storage[self.start..]
    }
}

impl DerefMut for Aligned {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..]
    }
}
