//! The memory that calls are given.

use std::ops::{Deref, DerefMut};

use comm::{HostBuffer, Result};
use iccl_core::Context;

const PAGE: usize = 4096;

/// One call's buffers. In place, the call uses only `output`.
pub(crate) struct Buffers {
    pub input: Aligned,
    pub output: Aligned,
}

impl Buffers {
    pub(crate) fn new(bytes: usize, is_shared: bool) -> Result<Self> {
        Ok(Self { input: Aligned::new(bytes, is_shared)?, output: Aligned::new(bytes, is_shared)? })
    }
}

/// Bytes that start on a page, so that times do not depend on the allocator's whim.
pub(crate) enum Aligned {
    Private { storage: Vec<u8>, start: usize },
    Shared(HostBuffer<u8>),
}

impl Aligned {
    // Not zeros: every page must be real before anything is timed.
    fn new(bytes: usize, is_shared: bool) -> Result<Self> {
        if is_shared {
            let mut buffer = HostBuffer::zeroed(bytes)?;
            buffer.fill(1);
            return Ok(Self::Shared(buffer));
        }
        let mut storage = Vec::<u8>::new();
        storage.try_reserve_exact(bytes + PAGE).context(format_args!("allocate {bytes} bytes"))?;
        let start = storage.as_ptr().addr().wrapping_neg() % PAGE;
        storage.resize(start + bytes, 1);
        Ok(Self::Private { storage, start })
    }
}

impl Deref for Aligned {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Private { storage, start } => &storage[*start..],
            Self::Shared(buffer) => buffer,
        }
    }
}

impl DerefMut for Aligned {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Private { storage, start } => &mut storage[*start..],
            Self::Shared(buffer) => buffer,
        }
    }
}
