//! The memory behind `infiniccl.host_buffer`.

use comm::HostBuffer;
use pyo3::prelude::*;

use crate::error::{raise_as, unsigned};
use crate::memory::Memory;

#[pyfunction]
pub(crate) fn host_buffer(nbytes: &Bound<'_, PyAny>) -> PyResult<Memory> {
    let nbytes = unsigned("nbytes", nbytes)?;
    let buffer = HostBuffer::<u8>::zeroed(nbytes);
    let mut buffer = buffer.map_err(|error| raise_as(&error, |_| Some("nbytes")))?;
    // SAFETY: the buffer has `nbytes` zeros, which do not move with it, and nothing uses it again.
    Ok(unsafe { Memory::new(buffer.as_mut_ptr(), nbytes, Box::new(buffer)) })
}
