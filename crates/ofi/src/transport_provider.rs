//! How libfabric's ends are opened.

use iccl_core::Result;
use iccl_core::rma::RmaEndpoint;
use iccl_core::settings::{OfiSettings, TransportChoice};
use iccl_core::transport::{LocalInfo, TransportEndpoint, TransportProvider};

use crate::raw::{Provider, Purpose};
use crate::rma::OfiRmaEndpoint;
use crate::transport::OfiEndpoint;

/// libfabric, which is loaded when the first communicator opens an endpoint.
pub struct OfiTransportProvider {
    settings: OfiSettings,
}

impl OfiTransportProvider {
    /// The network, for ranks that have asked for it.
    pub fn new(settings: OfiSettings) -> Self {
        Self { settings }
    }
}

impl TransportProvider for OfiTransportProvider {
    fn choice(&self) -> TransportChoice {
        TransportChoice::Ofi
    }

    fn allows_progress_thread(&self) -> bool {
        true
    }

    fn open(&self, local_info: &LocalInfo) -> Result<Box<dyn TransportEndpoint>> {
        let provider = Provider::pick(Purpose::Messages, local_info)?;
        tracing::info!(provider = provider.name, device = provider.device, "opened libfabric");
        Ok(Box::new(OfiEndpoint::open(vec![provider], local_info)?))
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
