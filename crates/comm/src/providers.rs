//! Selects the backend and the inter-node transport from those that this build has.

use std::sync::Arc;

use iccl_backend::{Backend, NativeBackend, Service};
use iccl_bootstrap::Launch;
use iccl_core::settings::{BackendChoice, TransportChoice};
use iccl_core::transport::TransportProvider;
use iccl_core::{ErrorDetail, Result, Settings};
use iccl_hetero::DeviceSelection;

/// Creates the backend for host memory that `INFINICCL_BACKEND` names.
pub(crate) fn host_backend(service: Service, settings: &Settings) -> Result<Box<dyn Backend>> {
    match settings.backend {
        None | Some(BackendChoice::Native) => Ok(Box::new(NativeBackend(service))),
        #[cfg(feature = "mpi")]
        Some(BackendChoice::Mpi) => {
            iccl_backend::BackendProvider::connect(Arc::new(iccl_mpi::MpiBackendProvider), service)
        }
        #[cfg(not(feature = "mpi"))]
        Some(BackendChoice::Mpi) => Err(no_mpi()),
    }
}

/// Fails if `settings` name a transport that ranks without a launcher cannot have.
pub(crate) fn check(settings: &Settings) -> Result<()> {
    select(None, settings, None).map(drop)
}

/// Returns the transport provider that this rank proposes to its peers, or `None` for TCP. `launch` is `None`
/// for ranks that join with a unique id, or as members.
pub(crate) fn select(
    launch: Option<&Launch>,
    settings: &Settings,
    device: Option<&DeviceSelection>,
) -> Result<Option<Arc<dyn TransportProvider>>> {
    let required_by = match (settings.backend, settings.transport) {
        (Some(BackendChoice::Mpi), _) => Some("INFINICCL_BACKEND"),
        (_, Some(TransportChoice::Mpi)) => Some("INFINICCL_TRANSPORT"),
        (_, Some(TransportChoice::Ofi | TransportChoice::ShmAndOfi)) => {
            return ofi(settings, device, true);
        }
        (_, Some(_)) => return Ok(None),
        (_, None) => None,
    };
    // A single process can initialise MPI without MPI's launcher.
    let can_use_mpi =
        |launch: &Launch| launch.mpi.is_some() || (launch.size == 1 && required_by.is_some());
    let provider = match launch {
        None => Err("ranks that join by a unique id or as members cannot use MPI".into()),
        Some(launch) if cfg!(feature = "mpi") && !can_use_mpi(launch) => {
            Err("MPI's launcher did not start this process".into())
        }
        Some(_) => mpi(settings).map_err(|error| error.to_string()),
    };
    match (provider, required_by) {
        (Err(reason), Some(name)) => {
            Err(ErrorDetail::Unsupported(format!("{name} is mpi, but {reason}")).into())
        }
        (Err(reason), None) if cfg!(feature = "mpi") && launch.is_some_and(can_use_mpi) => {
            tracing::warn!("using TCP instead of MPI between hosts, since {reason}");
            Ok(None)
        }
        (Err(reason), None) => {
            tracing::debug!(reason, "no MPI transport");
            ofi(settings, device, false)
        }
        (Ok(provider), _) => Ok(Some(provider)),
    }
}

#[cfg(feature = "ofi")]
fn ofi(
    settings: &Settings,
    device: Option<&DeviceSelection>,
    is_required: bool,
) -> Result<Option<Arc<dyn TransportProvider>>> {
    use iccl_ofi::OfiTransportProvider;
    let locate = device.map(DeviceSelection::locator);
    let find_device = Box::new(move |nth| locate.as_ref()?(nth));
    let provider = if is_required {
        Some(OfiTransportProvider::required(settings.ofi, find_device))
    } else {
        OfiTransportProvider::optional(settings.ofi, find_device)
    };
    Ok(provider.map(|it| Arc::new(it) as Arc<dyn TransportProvider>))
}

#[cfg(not(feature = "ofi"))]
fn ofi(
    _: &Settings,
    _: Option<&DeviceSelection>,
    is_required: bool,
) -> Result<Option<Arc<dyn TransportProvider>>> {
    let problem = "INFINICCL_TRANSPORT names ofi, but this build lacks the cargo feature `ofi`";
    if is_required { Err(ErrorDetail::Unsupported(problem.into()).into()) } else { Ok(None) }
}

#[cfg(feature = "mpi")]
fn mpi(settings: &Settings) -> Result<Arc<dyn TransportProvider>> {
    Ok(Arc::new(iccl_mpi::MpiTransportProvider::new(settings.timeout)?))
}

#[cfg(not(feature = "mpi"))]
fn mpi(_: &Settings) -> Result<Arc<dyn TransportProvider>> {
    Err(no_mpi())
}

#[cfg(not(feature = "mpi"))]
fn no_mpi() -> iccl_core::Error {
    ErrorDetail::Unsupported("this build lacks the cargo feature `mpi`".into()).into()
}
