//! Memory that a runtime has allocated or pinned.

use std::ffi::c_uint;
use std::ptr::null_mut;

use bytemuck::Zeroable;
use iccl_core::{Error, ErrorDetail, Result, Stream};

use crate::abi::{Nvidia, call, with_output};
use crate::{CopyDirection, Device, DeviceGuard, IpcHandle};

pub(crate) const LAZY_PEER_ACCESS: c_uint = 1;

/// Uninitialised device memory. Dropping it waits for all of the device's streams.
pub struct DeviceMemory {
    device: Device,
    address: *mut u8,
    is_imported: bool,
}

// SAFETY: the host never dereferences the address, and runtimes are thread-safe.
unsafe impl Send for DeviceMemory {}
// SAFETY: the fields never change, and the host never dereferences the address.
unsafe impl Sync for DeviceMemory {}

impl DeviceMemory {
    /// Allocates at least `len` bytes, aligned for any element type.
    pub fn new(current: &DeviceGuard, len: usize) -> Result<Self> {
        let address = current.check(current.vendor_api().allocate(len.max(1)))?;
        Ok(Self { device: current.device, address, is_imported: false })
    }

    /// Allocates a copy of `bytes`.
    pub fn from_bytes(current: &DeviceGuard, bytes: &[u8]) -> Result<Self> {
        let memory = Self::new(current, bytes.len())?;
        // SAFETY: the memory was just allocated with that length, and nothing else has it yet.
        unsafe { memory.write(current, bytes) }.map(|()| memory)
    }

    /// Copies `bytes` to the start, and waits for that.
    ///
    /// # Safety
    ///
    /// `bytes` fits the allocation, and nothing else uses the memory.
    pub unsafe fn write(&self, current: &DeviceGuard, bytes: &[u8]) -> Result<()> {
        let stream = Stream::default();
        // SAFETY: the caller has checked that `bytes` fits and that the memory is unused, and the
        // copy is complete before the borrow of `bytes` ends.
        unsafe {
            current.copy(self.address, bytes.as_ptr(), bytes.len(), CopyDirection::ToDevice, stream)
        }?;
        current.synchronize_stream(stream)
    }

    /// Maps memory that another process has [exported](Self::export) from the same device.
    ///
    /// # Safety
    ///
    /// That process does not free the memory until this has been dropped.
    pub unsafe fn import(current: &DeviceGuard, handle: IpcHandle) -> Result<Self> {
        let import = current.nvidia()?.import;
        // SAFETY: the pointer is to a pointer, and the driver checks the handle.
        let address =
            with_output(null_mut(), |it| unsafe { call!(import, it, handle, LAZY_PEER_ACCESS) });
        Ok(Self { device: current.device, address: current.check(address)?, is_imported: true })
    }

    /// The handle that another process needs to map this memory.
    pub fn export(&self, current: &DeviceGuard) -> Result<IpcHandle> {
        let export = current.nvidia()?.export;
        // SAFETY: the pointer is to a handle, and the address is an allocation's.
        current.check(with_output(IpcHandle::zeroed(), |it| unsafe {
            call!(export, it, self.address)
        }))
    }

    /// The first byte, as the device addresses it.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.address
    }

    /// The device that has this memory.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let runtime = self.device.runtime;
        let close = runtime.vendor_api.nvidia().filter(|_| self.is_imported);
        let free = close.map_or(runtime.common.free, |nvidia| nvidia.close_import);
        // SAFETY: the address came from the runtime, and synchronising completes all work that uses
        // it. Not every vendor documents that freeing does so.
        self.device.release_when_idle(|| unsafe { call!(free, self.address) });
    }
}

/// Page-locked host memory, which a device can copy to and from asynchronously.
pub struct PinnedMemory {
    device: Device,
    address: *mut u8,
    /// The owner of the pages, unless the runtime allocated them.
    owner: Option<Box<dyn Send + Sync>>,
}

// SAFETY: the memory is tied to no thread, and runtimes are thread-safe.
unsafe impl Send for PinnedMemory {}
// SAFETY: the fields never change, and the memory is reachable only through raw pointers.
unsafe impl Sync for PinnedMemory {}

impl PinnedMemory {
    /// Allocates `len` zeroed bytes.
    pub fn new(current: &DeviceGuard, len: usize) -> Result<Self> {
        let address = current.check(current.vendor_api().allocate_pinned(len))?;
        // SAFETY: the runtime has just allocated that many bytes of host memory.
        unsafe { address.write_bytes(0, len) };
        Ok(Self { device: current.device, address, owner: None })
    }

    /// Pins `len` bytes at `address`, if the runtime can.
    ///
    /// # Safety
    ///
    /// They are whole pages that stay mapped until `owner` is dropped.
    pub unsafe fn adopt(
        current: &DeviceGuard,
        address: *mut u8,
        len: usize,
        owner: Box<dyn Send + Sync>,
    ) -> Result<Self> {
        let device = current.device;
        let (register, _) =
            device.runtime.common.register.ok_or_else(|| unsupported(device, "pin memory"))?;
        // SAFETY: the caller passes whole pages that `owner` keeps mapped, and `drop` unpins them
        // before it drops `owner`.
        current.check(unsafe { call!(register, address, len, 0) })?;
        Ok(Self { device, address, owner: Some(owner) })
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.address
    }

    /// The first byte, as a stream's waits and writes address it.
    pub fn device_address(&self, current: &DeviceGuard) -> Result<*mut u8> {
        if self.owner.is_none() {
            return Ok(self.address);
        }
        let translate = current.nvidia()?.device_address;
        // SAFETY: the pointer is to a pointer, and the memory is pinned.
        current
            .check(with_output(null_mut(), |it| unsafe { call!(translate, it, self.address, 0) }))
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        let common = &self.device.runtime.common;
        let unregister = common.register.filter(|_| self.owner.is_some());
        let unpin = unregister.map_or(common.free_pinned, |(_, unregister)| unregister);
        // SAFETY: the runtime pinned the address, and synchronising completes all work that uses
        // it.
        let is_unpinned = self.device.release_when_idle(|| unsafe { call!(unpin, self.address) });
        if !is_unpinned {
            // Leak the pages. If their address were reused, the device would still map the old
            // ones.
            std::mem::forget(self.owner.take());
        }
    }
}

impl DeviceGuard {
    #[inline]
    pub(crate) fn nvidia(&self) -> Result<&'static Nvidia> {
        self.vendor_api()
            .nvidia()
            .ok_or_else(|| unsupported(self.device, "run our kernel or share memory"))
    }
}

#[cold]
pub(crate) fn unsupported(device: Device, ability: &str) -> Error {
    ErrorDetail::Unsupported(format!("the runtime of {device} has no way to {ability}")).into()
}
