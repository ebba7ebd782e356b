//! Buffer pools. A process's communicators share the large buffers, so that an idle one keeps none.

use std::sync::Mutex;

use iccl_core::lock;
use iccl_core::transport::{self, MessageBuffer, PoolBuffer};
use iccl_os::process::PerProcess;

/// Beside the copy of this many bytes, a lock costs nothing.
const MIN_SHARED_BYTES: usize = 16 << 10;

/// A [`transport::BufferPool`] that keeps only small buffers to itself.
#[derive(Default)]
pub(crate) struct Pool(transport::BufferPool);

fn shared() -> &'static Mutex<transport::BufferPool> {
    static SHARED: PerProcess<Mutex<transport::BufferPool>> = PerProcess::new();
    SHARED.get()
}

impl Pool {
    /// Returns a buffer for a payload of `len` bytes.
    #[inline]
    pub(crate) fn take(&mut self, len: usize) -> MessageBuffer {
        if len > MIN_SHARED_BYTES { lock(shared()).take(len) } else { self.0.take(len) }
    }

    #[inline]
    pub(crate) fn put(&mut self, buffer: MessageBuffer) {
        if buffer.capacity() > MIN_SHARED_BYTES {
            lock(shared()).put(buffer)
        } else {
            self.0.put(buffer)
        }
    }
}

/// The memory in which collectives keep partial results.
#[derive(Default)]
pub(crate) struct Scratch(pub Vec<u8>);

fn shared_scratch() -> &'static Mutex<transport::BufferPool<Scratch>> {
    static SHARED: PerProcess<Mutex<transport::BufferPool<Scratch>>> = PerProcess::new();
    SHARED.get()
}

impl PoolBuffer for Scratch {
    fn with_capacity(capacity: usize) -> Self {
        Self(vec![0; capacity])
    }

    fn capacity(&self) -> usize {
        self.0.len()
    }
}

impl Scratch {
    /// Grows the memory to at least `len` bytes. No call may be using it.
    #[inline]
    pub(crate) fn grow(&mut self, len: usize) {
        if len <= self.capacity() {
            return;
        }
        self.release();
        *self = if len > MIN_SHARED_BYTES {
            lock(shared_scratch()).take(len)
        } else {
            Self::with_capacity(len.next_power_of_two())
        };
    }

    /// Returns large memory to the shared pool. No call may be using it.
    #[inline]
    pub(crate) fn release(&mut self) {
        if self.capacity() > MIN_SHARED_BYTES {
            lock(shared_scratch()).put(std::mem::take(self));
        }
    }
}
