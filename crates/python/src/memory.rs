//! Memory of the extension's, of which Python makes views.

use pyo3::prelude::*;

/// Keeps writable memory alive. The stable ABI of Python 3.9 cannot export a buffer, so the Python
/// side wraps the address.
#[pyclass(frozen, weakref, module = "infiniccl._native")]
pub(crate) struct Memory {
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    nbytes: usize,
    _owner: Box<dyn Send + Sync>,
}

impl Memory {
    /// # Safety
    ///
    /// The `nbytes` bytes at `address` are initialized, and stay writable for as long as `owner`
    /// exists. Rust makes no reference to them.
    pub(crate) unsafe fn new(address: *mut u8, nbytes: usize, owner: Box<dyn Send + Sync>) -> Self {
        Self { address: address.expose_provenance(), nbytes, _owner: owner }
    }
}

impl From<Vec<u8>> for Memory {
    fn from(mut bytes: Vec<u8>) -> Self {
        // SAFETY: moving the vector does not move its bytes, and nothing uses it again.
        unsafe { Self::new(bytes.as_mut_ptr(), bytes.len(), Box::new(bytes)) }
    }
}
