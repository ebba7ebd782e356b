//! Long buffers that are not in use. A process's communicators share them, so that an idle one
//! keeps none.

use std::sync::Mutex;

use iccl_core::link::{self, Chunk, Pooled};
use iccl_core::lock;

use crate::per_process::PerProcess;

/// Beside the copy of this many bytes, a lock costs nothing.
const LEAST_SHARED: usize = 16 << 10;

/// A [`link::Pool`] that keeps only short buffers to itself.
#[derive(Default)]
pub(crate) struct Pool(link::Pool);

fn shared() -> &'static Mutex<link::Pool> {
    static SHARED: PerProcess<Mutex<link::Pool>> = PerProcess::new();
    SHARED.get()
}

impl Pool {
    /// A chunk with room for a payload of `len` bytes.
    #[inline]
    pub(crate) fn take(&mut self, len: usize) -> Chunk {
        if len > LEAST_SHARED { lock(shared()).take(len) } else { self.0.take(len) }
    }

    #[inline]
    pub(crate) fn put(&mut self, chunk: Chunk) {
        if chunk.room() > LEAST_SHARED { lock(shared()).put(chunk) } else { self.0.put(chunk) }
    }
}

/// The memory in which collectives keep partial results.
#[derive(Default)]
pub(crate) struct Scratch(pub Vec<u8>);

fn shared_scratch() -> &'static Mutex<link::Pool<Scratch>> {
    static SHARED: PerProcess<Mutex<link::Pool<Scratch>>> = PerProcess::new();
    SHARED.get()
}

impl Pooled for Scratch {
    fn with_room(room: usize) -> Self {
        Self(vec![0; room])
    }

    fn room(&self) -> usize {
        self.0.len()
    }
}

impl Scratch {
    /// Makes it at least `len` bytes long. What it holds stays, since a call may be using it.
    #[inline]
    pub(crate) fn grow(&mut self, len: usize) {
        if len <= self.room() {
            return;
        }
        let mut longer = match len > LEAST_SHARED {
            true => lock(shared_scratch()).take(len),
            false => Self::with_room(len.next_power_of_two()),
        };
        longer.0[..self.room()].copy_from_slice(&self.0);
        self.release();
        *self = longer;
    }

    /// Says that no call is using it.
    #[inline]
    pub(crate) fn release(&mut self) {
        if self.room() > LEAST_SHARED {
            lock(shared_scratch()).put(std::mem::take(self));
        }
    }
}
