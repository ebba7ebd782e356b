//! Finds and loads the collective library that belongs to a device runtime.

use std::sync::OnceLock;

use iccl_ccl::{CclFlavor, CclLibrary};
use iccl_core::{ErrorDetail, Result, Vendor};
use iccl_device::{HAS_NCCL, Runtime};

/// The collective library for the devices of `runtime`, or `None` if this build leaves it out.
pub fn vendor_library(runtime: &Runtime) -> Option<Result<&'static CclLibrary>> {
    // A process loads at most one runtime for each vendor.
    static LOADED: [OnceLock<Result<CclLibrary, String>>; Vendor::ALL.len()] =
        [const { OnceLock::new() }; Vendor::ALL.len()];
    let vendor = runtime.vendor();
    if vendor == Vendor::Nvidia && !HAS_NCCL {
        return None;
    }
    let loaded = LOADED[vendor as usize].get_or_init(|| {
        let flavor = CclFlavor::of(vendor, runtime.path());
        let loaded = runtime.find_library(flavor.file(), |it| CclLibrary::load(it, flavor))?;
        if matches!(flavor, CclFlavor::Nccl | CclFlavor::Rccl) {
            iccl_os::debug_file::leave_name_to_vendor();
        }
        Ok(loaded)
    });
    Some(loaded.as_ref().map_err(|cause| {
        let action = format!("load the collective library for {vendor} devices");
        ErrorDetail::System { action, cause: cause.clone() }.into()
    }))
}
