//! How libfabric's ends are opened.

use iccl_core::Result;
use iccl_core::link::{Endpoint, Network, Site};
use iccl_core::rma::Terminal;
use iccl_core::settings::{OfiSettings, Transport};

use crate::link::OfiEndpoint;
use crate::raw::{Provider, Purpose};
use crate::rma::OfiTerminal;

/// libfabric, which is loaded when the first communicator opens an endpoint.
pub struct OfiNetwork {
    settings: OfiSettings,
}

impl OfiNetwork {
    /// The network, for ranks that have asked for it.
    pub fn new(settings: OfiSettings) -> Self {
        Self { settings }
    }
}

impl Network for OfiNetwork {
    fn transport(&self) -> Transport {
        Transport::Ofi
    }

    fn allows_background(&self) -> bool {
        true
    }

    fn open(&self, site: &Site) -> Result<Box<dyn Endpoint>> {
        let provider = Provider::pick(Purpose::Messages, site)?;
        tracing::info!(provider = provider.name, device = provider.device, "opened libfabric");
        Ok(Box::new(OfiEndpoint::open(provider, site)?))
    }

    fn open_terminal(&self, site: &Site) -> Result<Option<Box<dyn Terminal>>> {
        let provider = match Provider::pick(Purpose::Access, site) {
            Ok(provider) => provider,
            Err(error) => {
                tracing::info!("one-sided operations travel as messages, since {error}");
                return Ok(None);
            }
        };
        // Messages on the fabric are better than RMA beside it.
        if provider.is_software && !Provider::pick(Purpose::Messages, site)?.is_software {
            return Ok(None);
        }
        let terminal = OfiTerminal::open(provider, site, self.settings)?;
        Ok(terminal.map(|terminal| Box::new(terminal) as Box<dyn Terminal>))
    }
}
