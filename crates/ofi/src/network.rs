//! When libfabric is worth using, and how its ends are opened.

use std::fs;

use iccl_core::link::{Endpoint, Network, Site};
use iccl_core::rma::Terminal;
use iccl_core::settings::{Env, OfiSettings, Transport};
use iccl_core::{Result, Settings};

use crate::link::OfiEndpoint;
use crate::raw::{Provider, Purpose};
use crate::rma::OfiTerminal;

/// Where the kernel lists InfiniBand, RoCE, EFA, Omni-Path and Slingshot adapters.
const ADAPTERS: [&str; 2] = ["/sys/class/infiniband", "/sys/class/cxi"];

/// libfabric, which is not loaded before a communicator needs a network.
pub struct OfiNetwork {
    is_forced: bool,
    settings: OfiSettings,
}

impl OfiNetwork {
    /// The network, if the settings force it or there is reason to expect a fabric.
    pub fn offer(settings: &Settings) -> Option<Self> {
        let is_forced = settings.transport == Some(Transport::Ofi);
        let has_adapter = |path| fs::read_dir(path).is_ok_and(|mut it| it.next().is_some());
        let is_promising = || names_provider() || ADAPTERS.iter().any(has_adapter);
        (is_forced || is_promising()).then_some(Self { is_forced, settings: settings.ofi })
    }
}

fn names_provider() -> bool {
    Env::process().get("FI_PROVIDER").is_some()
}

impl Network for OfiNetwork {
    fn transport(&self) -> Transport {
        Transport::Ofi
    }

    fn allows_background(&self) -> bool {
        true
    }

    fn open(&self, site: &Site) -> Result<Option<Box<dyn Endpoint>>> {
        let open = |provider: Provider| {
            // Our own TCP is at least as good as libfabric's.
            if provider.is_software && !self.is_forced && !names_provider() {
                return Ok(None);
            }
            tracing::info!(provider = provider.name, device = provider.device, "opened libfabric");
            Ok(Some(Box::new(OfiEndpoint::open(provider, site)?) as Box<dyn Endpoint>))
        };
        match Provider::pick(Purpose::Messages, site).and_then(open) {
            Err(error) if !self.is_forced => {
                tracing::warn!("using TCP, since {error}");
                Ok(None)
            }
            opened => opened,
        }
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
