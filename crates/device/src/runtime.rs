//! A vendor's runtime library, once it is loaded.

use std::env;
use std::ffi::{CStr, c_int};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use iccl_core::settings::DeviceChoice;
use iccl_core::{ErrorDetail, Result, Vendor};
use iccl_os::idle::poll_uninterruptible;
use libloading::Library;

use crate::abi::{Abi, ApiError, ApiResult, Common, VendorApi, call, with_output};
use crate::device::DeviceData;
use crate::search::{Found, is_loaded, search};
use crate::vendors::{VENDORS, VendorSpec, feature_of, has_device, is_built};
use crate::{drop_in, look_alikes};

/// The code that CUDA and similar runtimes return when they find no device.
pub(crate) const NO_DEVICE: c_int = 100;
/// The code that a driver returns after its initialisation has found no device.
pub(crate) const NOT_INITIALIZED: c_int = 3;
/// Ascend's code for no device.
const ACL_NO_DEVICE: c_int = 207_004;
/// Ascend's code for a wait that has met a stream which is being aborted.
const ACL_STREAM_ABORT: c_int = 107_023;
/// How long such an abort may take.
const ABORT_TIMEOUT: Duration = Duration::from_secs(10);

/// One vendor's runtime. It stays loaded for as long as the process lives.
pub struct Runtime {
    pub(crate) spec: &'static VendorSpec,
    pub(crate) common: Common,
    pub(crate) vendor_api: Box<dyn VendorApi>,
    /// The data of each device, by index. It is filled in when the device is first opened.
    pub(crate) devices: Box<[OnceLock<Result<DeviceData>>]>,
    path: PathBuf,
    /// See [`Found::root`].
    root: Option<PathBuf>,
}

impl Runtime {
    /// The runtime that `choice` asks for. It has at least one device.
    pub fn choose(choice: DeviceChoice) -> Result<Option<&'static Self>> {
        match choice {
            DeviceChoice::Cpu => Ok(None),
            DeviceChoice::Of(vendor) => Self::of(vendor).map(Some),
            DeviceChoice::Any => Ok(VENDORS.iter().find_map(|spec| Self::if_usable(spec.vendor))),
        }
    }

    /// The runtime that the program has loaded by itself, if it has a device.
    pub fn in_use() -> Option<&'static Self> {
        let mut specs =
            Vec::from_iter(VENDORS.iter().filter(|it| it.runtime.iter().copied().any(is_loaded)));
        // The driver comes last, since programs for other vendors' devices may also load a library
        // with the name of NVIDIA's.
        specs.sort_by_key(|spec| matches!(spec.abi, Abi::Driver));
        specs.into_iter().find_map(|spec| Self::of(spec.vendor).ok())
    }

    /// `vendor`'s runtime. The error says where it was looked for.
    pub fn of(vendor: Vendor) -> Result<&'static Self> {
        let runtime = Self::load(vendor)?;
        if runtime.devices.is_empty() {
            let visibility_variables =
                runtime.spec.visibility_variables.iter().map(|mask| format!(" and {mask}"));
            let (path, visibility_variables) =
                (runtime.path.display(), visibility_variables.collect::<String>());
            return Err(unusable(
                vendor,
                format!("{path} finds none; check the driver{visibility_variables}"),
            ));
        }
        Ok(runtime)
    }

    fn if_usable(vendor: Vendor) -> Option<&'static Self> {
        // The loader knows a library by its name, so once loaded theirs would stand for NVIDIA's.
        let has_nvidias_name = matches!(vendor, Vendor::Iluvatar | Vendor::Thead);
        if has_nvidias_name && has_device(Vendor::Nvidia) && !has_device(vendor) {
            return None;
        }
        // Hiding all devices is a way to ask for the CPU.
        let is_hidden = |runtime: &Self| {
            runtime.spec.visibility_variables.iter().any(|it| env::var_os(it).is_some())
        };
        let warn = |error: &_| {
            if is_built(vendor) && has_device(vendor) && !Self::load(vendor).is_ok_and(is_hidden) {
                tracing::warn!(
                    "a device is present but is not used, so this rank may run on the CPU: {error}"
                );
            }
        };
        Self::of(vendor).inspect_err(warn).ok()
    }

    fn load(vendor: Vendor) -> Result<&'static Self> {
        static LOADED: [OnceLock<Result<Runtime>>; Vendor::ALL.len()] =
            [const { OnceLock::new() }; Vendor::ALL.len()];
        if !is_built(vendor) {
            let feature = feature_of(vendor);
            let problem = format!(
                "{vendor} devices need the cargo feature `{feature}`, which this build lacks"
            );
            return Err(ErrorDetail::Unsupported(problem).into());
        }
        let loaded = LOADED[vendor as usize].get_or_init(|| {
            let mut problems = Vec::new();
            for spec in VENDORS.iter().filter(|spec| spec.vendor == vendor) {
                match Self::open(spec) {
                    Ok(runtime) => return Ok(runtime),
                    Err(problem) => problems.push(problem),
                }
            }
            Err(unusable(vendor, problems.join("; ")))
        });
        loaded.as_ref().map_err(Clone::clone)
    }

    fn open(spec: &'static VendorSpec) -> Result<Self, String> {
        search(spec, spec.runtime, |found| {
            look_alikes::check_file(&found, spec.vendor)?;
            let (common, vendor_api) = spec.abi.load(found.library, spec.vendor)?;
            // SAFETY: the pointer is to an `int`.
            let count = match with_output(0, |count| unsafe { call!(common.device_count, count) }) {
                Err(ApiError { code: NOT_INITIALIZED | NO_DEVICE | ACL_NO_DEVICE, .. }) => 0,
                count => count.map_err(|it| it.explained_by(&*vendor_api).to_string())?,
            };
            let devices = (0..count).map(|_| OnceLock::new()).collect();
            let (path, root) = (found.path.clone(), found.root.clone());
            let runtime = Self { spec, common, vendor_api, devices, path, root };
            look_alikes::check_model(&found, spec.vendor, runtime.model_name(0).as_deref())?;
            Ok(runtime)
        })
    }

    /// The runtime's vendor.
    pub fn vendor(&self) -> Vendor {
        self.spec.vendor
    }

    /// The file that was loaded.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The number of devices that this process sees.
    pub fn device_count(&self) -> usize {
        self.devices.len()
    }

    /// The PCI address of device `index`, such as `0000:3B:00.0`, if the runtime reports it.
    pub fn bus_id(&self, index: usize) -> Option<String> {
        let id = self.devices.get(index).and_then(|_| self.vendor_api.bus_id(index))?;
        Some(CStr::from_bytes_until_nul(&id).ok()?.to_str().ok()?.into())
    }

    /// The model of device `index`, such as `NVIDIA H100 80GB HBM3`, if the runtime reports it.
    pub fn model_name(&self, index: usize) -> Option<String> {
        let name = self.devices.get(index).and_then(|_| self.vendor_api.model_name(index))?;
        Some(CStr::from_bytes_until_nul(&name).ok()?.to_str().ok()?.into())
    }

    /// The index of this thread's current device.
    pub fn current_index(&self) -> Result<usize> {
        self.check(self.vendor_api.current_index())
    }

    /// Opens `file`, another library of the vendor's, and returns what `accept` makes of it. It is
    /// looked for in the same places as the runtime, and the error lists them.
    pub fn find_library<T>(
        &self,
        file: &str,
        accept: impl Fn(&'static Library) -> Result<T, String>,
    ) -> Result<T, String> {
        search(self.spec, &[file], |found: Found| {
            if let Some(root) = &self.root
                && look_alikes::borrows_names(self.vendor())
                && found.root != self.root
            {
                return Err(format!("is not in {}, where the runtime is", root.display()));
            }
            drop_in::separate(found.library)?;
            accept(found.library)
        })
    }

    #[inline]
    pub(crate) fn check<T>(&self, outcome: ApiResult<T>) -> Result<T> {
        outcome.map_err(|error| error.explained_by(&*self.vendor_api))
    }

    /// Blocks until all streams of the current device are idle, even if one of them is aborted
    /// meanwhile. Its buffers may then hold anything.
    pub(crate) fn synchronize(&self) -> ApiResult<()> {
        // SAFETY: it takes no arguments.
        poll_uninterruptible(|waited| match unsafe { call!(self.common.synchronize) } {
            Err(ApiError { code: ACL_STREAM_ABORT, .. }) if waited < ABORT_TIMEOUT => None,
            outcome => Some(outcome),
        })
    }
}

fn unusable(vendor: Vendor, cause: String) -> iccl_core::Error {
    ErrorDetail::System { action: format!("use {vendor} devices"), cause }.into()
}
