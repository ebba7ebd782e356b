//! The memory that calls are given.

use std::ops::{Deref, DerefMut};

use comm::{HostBuffer, Result};
use iccl_core::Context;

use crate::options::Options;

const PAGE: usize = 4096;

/// One call's buffers. In place, the call uses only `output`.
pub(crate) struct Buffers {
    pub input: Aligned,
    pub output: Aligned,
}

impl Buffers {
    pub(crate) fn new(bytes: usize, options: &Options) -> Result<Self> {
        Ok(Self { input: Aligned::new(bytes, options)?, output: Aligned::new(bytes, options)? })
    }
}

/// Bytes at a fixed place in a page, so that times do not depend on the allocator's whim.
pub(crate) struct Aligned {
    storage: Storage,
    start: usize,
}

enum Storage {
    Private(Vec<u8>),
    Shared(HostBuffer<u8>),
}

impl Aligned {
    fn new(bytes: usize, options: &Options) -> Result<Self> {
        let (room, skew) = (bytes + PAGE + 1, usize::from(options.awkward));
        let mut buffer = if options.local_register {
            Self { storage: Storage::Shared(HostBuffer::zeroed(room)?), start: skew }
        } else {
            let mut storage = Vec::<u8>::new();
            storage.try_reserve_exact(room).context(format_args!("allocate {bytes} bytes"))?;
            storage.resize(room, 0);
            let start = storage.as_ptr().addr().wrapping_neg() % PAGE + skew;
            Self { storage: Storage::Private(storage), start }
        };
        // Not zeros: every page must be real before anything is timed.
        buffer.fill(1);
        Ok(buffer)
    }
}

impl Deref for Aligned {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.storage {
            Storage::Private(bytes) => &bytes[self.start..],
            Storage::Shared(bytes) => &bytes[self.start..],
        }
    }
}

impl DerefMut for Aligned {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Private(bytes) => &mut bytes[self.start..],
            Storage::Shared(bytes) => &mut bytes[self.start..],
        }
    }
}
