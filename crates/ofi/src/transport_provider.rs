//! How libfabric's ends are opened.

use std::sync::OnceLock;

use iccl_core::Result;
use iccl_core::nccl_variables::NcclVariables;
use iccl_core::rma::RmaEndpoint;
use iccl_core::settings::{OfiSettings, TransportChoice};
use iccl_core::transport::{LocalInfo, Subnets, TransportEndpoint, TransportProvider};

use crate::adapters::Sysfs;
use crate::raw::{self, Provider, Purpose};
use crate::rma::OfiRmaEndpoint;
use crate::transport::OfiEndpoint;

/// Returns the index and the PCI address of the device that goes with a [`LocalInfo::vendor_rank`].
pub type FindDevice = Box<dyn Fn(usize) -> Option<(usize, String)> + Send + Sync>;

/// libfabric for one rank. It is loaded when the first communicator needs it.
pub struct OfiTransportProvider {
    settings: OfiSettings,
    is_optional: bool,
    find_device: FindDevice,
    /// The children of a communicator keep its device, whatever their ranks.
    device: OnceLock<Option<(usize, String)>>,
}

impl OfiTransportProvider {
    /// The network, for a rank that has asked for it.
    pub fn required(settings: OfiSettings, find_device: FindDevice) -> Self {
        Self { settings, is_optional: false, find_device, device: OnceLock::new() }
    }

    /// The network for a rank that has asked for none, if its node has an active RDMA adapter that
    /// NCCL's variables allow.
    pub fn optional(settings: OfiSettings, find_device: FindDevice) -> Option<Self> {
        let (sysfs, nccl) = (Sysfs::real(), NcclVariables::followed());
        let has_adapter = !nccl.disables_rdma()
            && sysfs.active_adapters().iter().any(|it| sysfs.is_allowed(it, &nccl));
        has_adapter.then(|| Self { is_optional: true, ..Self::required(settings, find_device) })
    }
}

impl TransportProvider for OfiTransportProvider {
    fn choice(&self) -> TransportChoice {
        TransportChoice::Ofi
    }

    fn allows_progress_thread(&self) -> bool {
        true
    }

    fn is_optional(&self) -> bool {
        self.is_optional
    }

    fn survey(&self, local_info: &mut LocalInfo) -> Option<Result<Subnets>> {
        let device = self.device.get_or_init(|| (self.find_device)(local_info.vendor_rank));
        local_info.device.clone_from(device);
        let checked = if self.is_optional { raw::check_default() } else { Ok(()) };
        Some(checked.and_then(|()| raw::survey(local_info, self.is_optional)))
    }

    fn open(&self, local_info: &LocalInfo) -> Result<Box<dyn TransportEndpoint>> {
        let rails = Provider::rails(Purpose::Messages, local_info)?;
        let device = Vec::from_iter(rails.iter().map(|it| it.device.as_str())).join(",");
        tracing::info!(provider = rails[0].name, device, "opened libfabric");
        Ok(Box::new(OfiEndpoint::open(rails, local_info)?))
    }

    fn open_rma_endpoint(&self, local_info: &LocalInfo) -> Result<Option<Box<dyn RmaEndpoint>>> {
        let provider = match Provider::pick(Purpose::Rma, local_info) {
            Ok(provider) => provider,
            Err(error) => {
                tracing::info!("one-sided operations travel as messages, since {error}");
                return Ok(None);
            }
        };
        // RMA over messages on an RDMA NIC is faster than the RMA of a software provider.
        if provider.is_software && !Provider::pick(Purpose::Messages, local_info)?.is_software {
            return Ok(None);
        }
        let rma_endpoint = OfiRmaEndpoint::open(provider, local_info, self.settings)?;
        Ok(rma_endpoint.map(|rma_endpoint| Box::new(rma_endpoint) as Box<dyn RmaEndpoint>))
    }
}
