//! Where a rank's buffers may be.

use std::fmt;

use iccl_core::{Result, Vendor};
use iccl_device::Runtime;

/// One accelerator, or the CPU. It prints as `INFINICCL_DEVICE` spells it: `nvidia:0`, or `cpu`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Device(pub(crate) Option<iccl_device::Device>);

impl Device {
    /// The host itself.
    pub const CPU: Self = Self(None);

    /// The accelerator that `vendor`'s runtime knows by `index` in this process.
    ///
    /// # Errors
    ///
    /// As for [`Self::count`], and if `index` is out of range.
    pub fn new(vendor: Vendor, index: usize) -> Result<Self> {
        Ok(Self(Some(iccl_device::Device::open(Runtime::of(vendor)?, index)?)))
    }

    /// How many of `vendor`'s accelerators this process sees.
    ///
    /// # Errors
    ///
    /// If that is none. The error says which feature, library or symbol is missing, and where it
    /// was looked for.
    pub fn count(vendor: Vendor) -> Result<usize> {
        Ok(Runtime::of(vendor)?.device_count())
    }

    /// Its maker, or `None` for the CPU.
    pub fn vendor(self) -> Option<Vendor> {
        self.0.map(iccl_device::Device::vendor)
    }

    /// Its number in this process, or `None` for the CPU.
    pub fn index(self) -> Option<usize> {
        self.0.map(iccl_device::Device::index)
    }

    /// Makes it this thread's current device, as `cudaSetDevice` does. The CPU changes nothing.
    ///
    /// # Errors
    ///
    /// If the vendor's runtime refuses.
    pub fn make_current(self) -> Result<()> {
        self.0.map_or(Ok(()), iccl_device::Device::make_current)
    }

    /// Blocks until all of this process's streams on it are idle.
    pub fn synchronize(self) -> Result<()> {
        self.0.map_or(Ok(()), |device| device.enter()?.synchronize())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.map_or("cpu".into(), |device| device.to_string()).fmt(f)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
