//! The output of a receive that allocates it, which may happen on a thread without the GIL.

use std::mem;
use std::sync::{Arc, Mutex};

use iccl_core::lock;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::memory::Memory;

/// A shorter message is copied to `bytes`, which takes less time than making a view of it. An
/// object whose arrays stay in its message, and so must be writable, is never that short.
const MIN_VIEWED_BYTES: usize = 64 << 10;

/// Where a receive leaves its message when it has ended.
#[pyclass(frozen, module = "infiniccl._native")]
#[derive(Default)]
pub(crate) struct Inbox(Arc<Mutex<Vec<u8>>>);

/// The output of a receive, which goes to its [`Inbox`] when the library drops it.
pub(crate) struct Output(Vec<u8>, Arc<Mutex<Vec<u8>>>);

#[pymethods]
impl Inbox {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn take(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let message = mem::take(&mut *lock(&self.0));
        hand_over(py, message)
    }
}

impl Inbox {
    pub(crate) fn output(&self) -> Output {
        Output(Vec::new(), Arc::clone(&self.0))
    }
}

impl AsMut<Vec<u8>> for Output {
    fn as_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        *lock(&self.1) = mem::take(&mut self.0);
    }
}

/// Returns `message` as `bytes` or as a [`Memory`].
pub(crate) fn hand_over(py: Python<'_>, message: Vec<u8>) -> PyResult<Py<PyAny>> {
    if message.len() < MIN_VIEWED_BYTES {
        return PyBytes::new(py, &message).into_py_any(py);
    }
    Memory::from(message).into_py_any(py)
}
