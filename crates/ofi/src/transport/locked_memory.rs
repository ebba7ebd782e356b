//! The share of `ulimit -l` that the regions of a process may take.
//!
//! A provider registers buffers of its own whenever it makes a connection, and cannot go on without
//! them. We can, with copies, so we leave it half of the limit.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use iccl_core::{ErrorDetail, Result};

use crate::raw::{Provider, lockable_bytes};

static TAKEN: AtomicU64 = AtomicU64::new(0);

/// Bytes of the share, which are given back on drop.
pub(super) struct LockedBytes(u64);

impl LockedBytes {
    /// Takes what a registration of `len` bytes with `provider` locks.
    pub(super) fn take(provider: &Provider, len: usize) -> Result<Self> {
        let locked = Self(if provider.is_software { 0 } else { len as u64 });
        let taken = TAKEN.fetch_add(locked.0, Relaxed) + locked.0;
        match (locked.0 > 0).then(lockable_bytes).flatten() {
            Some(limit) if taken > limit / 2 => {
                let problem = format!("{taken} bytes are more than half of `ulimit -l`");
                Err(ErrorDetail::Unsupported(problem).into())
            }
            _ => Ok(locked),
        }
    }
}

impl Drop for LockedBytes {
    fn drop(&mut self) {
        TAKEN.fetch_sub(self.0, Relaxed);
    }
}
