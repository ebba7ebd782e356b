//! A device, and the guard that makes it a thread's current one.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::{env, fmt};

use iccl_core::{ErrorDetail, Result, Vendor};

use crate::Runtime;
use crate::abi::{ApiResult, VendorApi, call};
use crate::pointers::HostKinds;

/// What a process finds out about a device only once.
pub(crate) struct DeviceData {
    /// See [`VendorApi::context`].
    context: usize,
    pub kinds: OnceLock<Option<HostKinds>>,
    pub has_stream_waits: OnceLock<bool>,
    pub can_abort_streams: OnceLock<bool>,
}

/// One GPU or other accelerator.
#[derive(Clone, Copy)]
pub struct Device {
    pub(crate) runtime: &'static Runtime,
    pub(crate) data: &'static DeviceData,
    index: usize,
}

/// Keeps a device current on this thread, and restores the previous one when it is dropped.
pub struct DeviceGuard {
    pub(crate) device: Device,
    previous: usize,
    on_this_thread: PhantomData<*const ()>,
}

impl Device {
    /// Device `index` of `runtime`.
    pub fn open(runtime: &'static Runtime, index: usize) -> Result<Self> {
        let Some(data) = runtime.devices.get(index) else {
            let (vendor, last) = (runtime.vendor(), runtime.device_count().saturating_sub(1));
            let problem = format!("is {index}, but this process sees {vendor} devices 0 to {last}");
            return Err(ErrorDetail::argument("device", problem));
        };
        let data = data.get_or_init(|| {
            Ok(DeviceData {
                context: runtime.check(runtime.vendor_api.context(index))?,
                kinds: OnceLock::new(),
                has_stream_waits: OnceLock::new(),
                can_abort_streams: OnceLock::new(),
            })
        });
        Ok(Self { runtime, data: data.as_ref().map_err(Clone::clone)?, index })
    }

    /// The runtime that drives it.
    pub fn runtime(self) -> &'static Runtime {
        self.runtime
    }

    /// Its vendor.
    #[inline]
    pub fn vendor(self) -> Vendor {
        self.runtime.spec.vendor
    }

    /// Its index in this process.
    #[inline]
    pub fn index(self) -> usize {
        self.index
    }

    /// A hash that is equal in all processes of a node that use this device, whatever its index in
    /// each.
    pub fn identity(self) -> u64 {
        let by_mask = || {
            let mask =
                self.runtime.spec.visibility_variables.iter().find_map(|mask| env::var(mask).ok());
            let entry = mask.and_then(|it| Some(it.split(',').nth(self.index)?.trim().to_owned()));
            entry.unwrap_or(self.index.to_string()).into_bytes()
        };
        let mut hasher = DefaultHasher::new();
        self.runtime.vendor_api.unique_id(self.index).unwrap_or_else(by_mask).hash(&mut hasher);
        hasher.finish()
    }

    /// Makes this the thread's current device until the guard is dropped.
    #[inline]
    pub fn enter(self) -> Result<DeviceGuard> {
        let previous = self.runtime.check(self.runtime.vendor_api.current())?;
        if previous != self.data.context {
            // SAFETY: `Self::open` got the context from this runtime.
            let entered = unsafe { self.runtime.vendor_api.set_current(self.data.context) };
            self.runtime.check(entered)?;
        }
        Ok(DeviceGuard { device: self, previous, on_this_thread: PhantomData })
    }

    /// Makes this the thread's device from now on.
    pub fn make_current(self) -> Result<()> {
        // SAFETY: `Self::open` got the context from this runtime.
        self.runtime.check(unsafe { self.runtime.vendor_api.set_current(self.data.context) })
    }

    /// Runs `release`, which frees a resource, with this device current. Returns whether it
    /// succeeded.
    pub(crate) fn release(self, release: impl FnOnce() -> ApiResult) -> bool {
        let outcome = self.enter().and_then(|current| current.check(release()));
        outcome
            .inspect_err(|error| tracing::debug!(%error, "a device's resource was not released"))
            .is_ok()
    }

    /// As [`Self::release`], once all streams of the device are idle.
    pub(crate) fn release_when_idle(self, release: impl FnOnce() -> ApiResult) -> bool {
        _ = self.enter().map(|current| current.wait_for_abortable_streams());
        self.release(|| self.runtime.synchronize().and_then(|()| release()))
    }
}

impl DeviceGuard {
    /// The device.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    /// Blocks until all streams of the device are idle.
    pub fn synchronize(&self) -> Result<()> {
        self.wait_for_abortable_streams();
        // SAFETY: it takes no arguments.
        self.check(unsafe { call!(self.device.runtime.common.synchronize) })
    }

    /// From now on, keeps this thread's calls from invalidating other threads' graph captures.
    pub fn ignore_captures(&self) {
        self.device.runtime.common.capture.relax();
    }

    /// Does what [`Self::ignore_captures`] does while `work` runs, for a thread of the program.
    pub fn ignoring_captures<T>(&self, work: impl FnOnce() -> T) -> T {
        let capture = &self.device.runtime.common.capture;
        let previous = capture.relax();
        let outcome = work();
        if let Some(mode) = previous {
            capture.exchange_mode(mode);
        }
        outcome
    }

    #[inline]
    pub(crate) fn vendor_api(&self) -> &'static dyn VendorApi {
        &*self.device.runtime.vendor_api
    }

    #[inline]
    pub(crate) fn check<T>(&self, outcome: ApiResult<T>) -> Result<T> {
        self.device.runtime.check(outcome)
    }
}

impl Drop for DeviceGuard {
    #[inline]
    fn drop(&mut self) {
        if self.previous != self.device.data.context {
            // SAFETY: `Device::enter` got the previous context from this runtime, on this thread.
            _ = unsafe { self.vendor_api().set_current(self.previous) };
        }
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.data, other.data)
    }
}

impl Eq for Device {}

/// Prints as `INFINICCL_DEVICE` spells it, such as `nvidia:0`.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.vendor(), self.index)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
