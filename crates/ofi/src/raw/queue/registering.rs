//! Registers a queue's own buffers, for providers that require it (`FI_MR_LOCAL`).
//!
//! Registered memory counts against `ulimit -l`, so it can run out at any time. An operation then
//! waits for its turn in the queue's *reserve*, a buffer that was registered at the start.

use std::ffi::c_void;
use std::ptr;

use iccl_core::{ErrorDetail, Result};

use super::super::sys::*;
use super::super::{Buffer, WorkRequest};
use super::Queue;

impl<N> Queue<N> {
    /// A buffer of `len` bytes whose operations never need the reserve. Drop it before this queue.
    pub(crate) fn registered_buffer(&mut self, len: usize) -> Result<Buffer> {
        let mut buffer = self.buffer(len);
        for endpoint in 0..self.endpoints.len() {
            self.local_descriptor(&mut buffer, endpoint).map_err(|error| ErrorDetail::System {
                action: "register a buffer with libfabric; check `ulimit -l`".into(),
                cause: error.to_string(),
            })?;
        }
        Ok(buffer)
    }

    /// Sets the reserve aside, for operations of up to `len` bytes.
    pub(crate) fn reserve(&mut self, len: usize) -> Result<()> {
        if self.domain.requires(FI_MR_LOCAL) {
            let mut reserve = self.registered_buffer(len)?;
            reserve.is_reserve = true;
            self.recycle(reserve);
        }
        Ok(())
    }

    /// Returns the local descriptor of `buffer`, which is registered on its first use.
    #[inline]
    pub(super) fn local_descriptor(
        &self,
        buffer: &mut Buffer,
        endpoint: usize,
    ) -> Result<*mut c_void> {
        if !self.domain.requires(FI_MR_LOCAL) {
            return Ok(ptr::null_mut());
        }
        if let Some(descriptor) = buffer.borrowed_descriptor() {
            return Ok(descriptor);
        }
        let index = if self.domain.requires(FI_MR_ENDPOINT) { endpoint } else { 0 };
        if let Some(Some(registration)) = buffer.registrations.get(index) {
            return Ok(registration.descriptor());
        }
        let access = FI_SEND | FI_RECV | FI_READ | FI_WRITE;
        // SAFETY: no access is remote.
        let registration = unsafe {
            self.domain.register(buffer.full_capacity(), access, &self.endpoints[index])
        }?;
        buffer.registrations.resize_with(buffer.registrations.len().max(index + 1), || None);
        Ok(buffer.registrations[index].insert(registration).descriptor())
    }

    /// Like [`Self::post`], for a `buffer` that cannot be registered. The reserve takes its place.
    #[cold]
    pub(super) fn post_in_reserve(
        &mut self,
        endpoint: usize,
        work: WorkRequest,
        buffer: Buffer,
        op_context: N,
    ) -> Result<Option<Buffer>> {
        let len = buffer.bytes().len();
        let Some(mut reserve) = self.free_list.reserve.take_if(|it| it.resize(len)) else {
            return Ok(Some(buffer));
        };
        reserve.bytes_mut().copy_from_slice(buffer.bytes());
        let refused = self.post(endpoint, work, reserve, op_context)?;
        Ok(refused.map(|reserve| self.recycle(reserve)).map(|()| buffer))
    }
}
