//! Selects a rank's device, and describes it for the other ranks.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;

use bytemuck::Zeroable;
use iccl_ccl::CclLibrary;
use iccl_core::settings::{DeviceChoice, DevicePath, DeviceSettings};
use iccl_core::{Result, Vendor};
use iccl_device::{Device, DeviceGuard, Runtime};
use iccl_native::Service;

use crate::setup::layout::{DeviceInfo, Reductions};

/// The device that a rank asks for, before the ranks have connected. If it is not available, the
/// error is kept until all ranks can be told.
pub struct DeviceSelection {
    choice: DeviceChoice,
    runtime: Result<Option<&'static Runtime>>,
    index: Option<usize>,
}

impl DeviceSelection {
    /// Loads the runtime that `settings` ask for.
    pub fn new(settings: &DeviceSettings) -> Self {
        Self {
            choice: settings.choice,
            runtime: Runtime::choose(settings.choice),
            index: settings.index,
        }
    }

    /// Unless the settings name a device, takes this thread's current one.
    #[must_use]
    pub fn or_current(self) -> Self {
        let current = || self.runtime.as_ref().ok()?.as_ref()?.current_index().ok();
        Self { index: self.index.or_else(current), ..self }
    }

    /// The index of the requested device, or `None` if it follows from the local rank.
    pub fn index(&self) -> Option<usize> {
        self.index
    }

    /// The vendor of the requested device.
    pub fn vendor(&self) -> Option<Vendor> {
        match self.choice {
            DeviceChoice::Of(vendor) => Some(vendor),
            _ => self.runtime.as_ref().ok()?.map(Runtime::vendor),
        }
    }

    /// A function that gives the index and the PCI address of the requested device, for the rank
    /// that is the `nth` of its node with this vendor.
    pub fn locator(&self) -> impl Fn(usize) -> Option<(usize, String)> + Send + Sync + use<> {
        let (runtime, index) = (self.runtime.as_ref().ok().copied().flatten(), self.index);
        move |nth| {
            let index = index.or(nth.checked_rem(runtime?.device_count()))?;
            Some((index, runtime?.bus_id(index)?))
        }
    }

    /// Opens the device. By default, a node's ranks take a vendor's devices round-robin.
    pub(super) fn open_device(self, service: &Service) -> Result<Option<Device>> {
        let Some(runtime) = self.runtime? else { return Ok(None) };
        let earlier = service
            .topology()
            .local_peers(service.rank())
            .iter()
            .take_while(|&&rank| rank != service.rank());
        let nth = earlier.filter(|&&rank| service.vendor(rank) == Some(runtime.vendor())).count();
        Device::open(runtime, self.index.unwrap_or(nth % runtime.device_count())).map(Some)
    }
}

/// The collective library for `device`, if it is to be used. One that is missing is an error only
/// for a rank that asked for its vendor.
pub(super) fn library(
    device: Device,
    settings: &DeviceSettings,
) -> Result<Option<&'static CclLibrary>> {
    if matches!(settings.path, Some(DevicePath::Staged | DevicePath::Ipc)) {
        return Ok(None);
    }
    match super::vendor_library(device.runtime()).transpose() {
        Err(error) if settings.choice == DeviceChoice::Any && settings.path.is_none() => {
            tracing::warn!("{device} runs without its vendor library: {error}");
            Ok(None)
        }
        // Its calls could never be ended if a peer died.
        Ok(Some(library)) if library.aborts_streams() && !device.enter()?.can_abort_streams() => {
            tracing::warn!(
                "{device} runs without {}, since it cannot abort a stream",
                library.name()
            );
            Ok(None)
        }
        library => library,
    }
}

/// Describes the current device. This also runs the probes that synchronise the device, since later
/// the device might be waiting for a peer.
pub(super) fn device_info(
    current: &DeviceGuard,
    library: Option<&CclLibrary>,
    settings: &DeviceSettings,
) -> Result<DeviceInfo> {
    static PROCESS: OnceLock<Result<[u8; 8]>> = OnceLock::new();
    let process = (PROCESS.get_or_init(iccl_os::random).clone()?, std::process::id());
    if !current.can_query_pointers() {
        tracing::info!(taken_for = ?settings.pointers, "the runtime cannot tell where an address is");
    }
    Ok(DeviceInfo {
        identity: current.device().identity(),
        nccl_host_id: digest(
            std::env::var_os("NCCL_HOSTID").filter(|_| current.device().vendor() == Vendor::Nvidia),
        ),
        process: digest(process),
        library: library.map_or(0, |it| digest(it.name()) | 1),
        reductions: library.map_or(Reductions::zeroed(), |it| {
            Reductions::of(|dtype, op| it.supports_reduction(dtype, op))
        }),
        is_oversubscribed: 0,
        can_split: library.is_some_and(CclLibrary::can_split).into(),
        has_stream_waits: (settings.stream_waits && current.has_stream_waits()).into(),
    })
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
