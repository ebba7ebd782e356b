//! Checks the settings on which all ranks must agree, and selects the inter-node transport.

use std::collections::HashMap;
use std::time::Duration;

use iccl_core::settings::{BackendChoice, TransportChoice, name_of};
use iccl_core::transport::TransportProvider;
use iccl_core::{ErrorDetail, NetworkPath, Result, Settings, Topology, check_agreement};

use crate::peer_config::SETTING_NAMES;
use crate::peers::PeerInfo;
use crate::transport::shm;

/// The transport for the data that does not go through shared memory.
#[derive(Clone, Copy)]
pub(crate) enum NetTransport<'a> {
    Tcp,
    Provider(&'a dyn TransportProvider),
}

/// The transport that follows from all ranks' settings.
pub(crate) struct TransportSelection<'a> {
    pub net: Option<NetTransport<'a>>,
    /// Whether `net` is used for local peers too.
    pub is_forced: bool,
    /// A warning, if `net` is a fallback for a faster transport.
    fallback: Option<String>,
    /// Whether that warning rests on host names alone.
    is_fallback_by_name: bool,
    /// A rank that has no RDMA adapter, or no libfabric in its build, if others have.
    pub lacks_ofi: Option<usize>,
}

impl TransportSelection<'_> {
    /// The warning to log, given the `path` between the nodes. Machines that are far apart only
    /// happen to have the same name.
    pub(crate) fn warning(&self, path: NetworkPath) -> Option<&str> {
        let is_far = path >= NetworkPath::new(Duration::from_millis(2), 0);
        self.fallback.as_deref().filter(|_| !(self.is_fallback_by_name && is_far))
    }
}

/// Every rank computes the same selection, or the same error.
pub(crate) fn negotiate<'a>(
    infos: &[PeerInfo],
    topology: &Topology,
    settings: &Settings,
    provider: Option<&'a dyn TransportProvider>,
) -> Result<TransportSelection<'a>> {
    for (index, subject) in SETTING_NAMES.into_iter().enumerate() {
        check_agreement(subject, infos.iter().map(|it| it.config.values[index]))?;
    }
    let is_lacking = |info: &PeerInfo| {
        info.config.provider == 0 || info.config.provider != infos[0].config.provider
    };
    let lacking = infos.iter().position(is_lacking);
    let second_node = topology.nodes().get(1).map(|ranks| ranks[0]);
    let provider =
        provider.filter(|it| lacking.is_none() && (second_node.is_some() || !it.is_optional()));
    let is_mpi_backend = settings.backend == Some(BackendChoice::Mpi);
    let reject = |problem: String| Err(ErrorDetail::Unsupported(problem).into());

    // A pair forces nothing: its second transport is only used between nodes.
    let is_pair = |it: &_| matches!(it, TransportChoice::ShmAndOfi | TransportChoice::ShmAndTcp);
    let only = settings.transport.filter(|transport| !is_pair(transport));
    let forced = if is_mpi_backend { Some(TransportChoice::Mpi) } else { only };
    let shortage = forced.is_none().then(|| memory_shortage(infos, topology)).flatten();
    let net = match (forced, second_node) {
        (None, _) if shortage.is_some() => {
            Some(provider.map_or(NetTransport::Tcp, NetTransport::Provider))
        }
        (None | Some(TransportChoice::Shm), None) => None,
        (None, Some(_)) => Some(provider.map_or(NetTransport::Tcp, NetTransport::Provider)),
        (Some(TransportChoice::Shm), Some(rank)) => {
            return reject(format!(
                "INFINICCL_TRANSPORT is shm, but ranks 0 and {rank} cannot share memory"
            ));
        }
        (Some(TransportChoice::Tcp), _) => Some(NetTransport::Tcp),
        (Some(transport), _) => match provider.filter(|provider| provider.choice() == transport) {
            Some(provider) => Some(NetTransport::Provider(provider)),
            None => {
                let rank = lacking.unwrap_or(0);
                let name = name_of(forced, TransportChoice::NAMES);
                return reject(format!("rank {rank} cannot use {name}"));
            }
        },
    };
    let is_forced = forced.is_some() || shortage.is_some();
    let lacking_rank = |transport: TransportChoice| {
        let has_it = |info: &PeerInfo| info.config.provider == transport as u16 + 1;
        infos.iter().position(|info| !has_it(info)).filter(|_| infos.iter().any(has_it))
    };
    let lacks_mpi = lacking_rank(TransportChoice::Mpi);
    let lacks_ofi = lacking_rank(TransportChoice::Ofi).filter(|_| second_node.is_some());
    let is_fallback_by_name = shortage.is_none() && lacks_mpi.is_none();
    let fallback = match net.filter(|_| forced.is_none()) {
        None => None,
        Some(NetTransport::Tcp) if shortage.is_none() && lacks_mpi.is_some() => {
            lacks_mpi.map(|rank| format!("using TCP instead of MPI, which rank {rank} cannot use"))
        }
        Some(net) => shortage.or_else(|| split_node(infos, topology)).map(|cause| {
            let transport_name = match net {
                NetTransport::Tcp => "TCP",
                NetTransport::Provider(provider) if provider.choice() == TransportChoice::Ofi => {
                    "libfabric"
                }
                NetTransport::Provider(_) => "MPI",
            };
            format!("using {transport_name} instead of shared memory, since {cause}")
        }),
    };
    Ok(TransportSelection {
        net,
        is_forced,
        fallback,
        is_fallback_by_name,
        lacks_ofi: lacks_ofi.filter(|_| lacks_mpi.is_none()),
    })
}

/// Why some node's ranks cannot have the shared memory that they need, if they cannot.
fn memory_shortage(infos: &[PeerInfo], topology: &Topology) -> Option<String> {
    topology.nodes().iter().find_map(|ranks| {
        let needed = shm::file_bytes(ranks.len()).div_ceil(1 << 10);
        let limit_of = |rank: usize| infos[rank].config.file_limit;
        let rank = *ranks.iter().find(|&&rank| limit_of(rank) < needed as u32)?;
        let limit = limit_of(rank);
        Some(format!("that takes {needed} KiB, and rank {rank} has a limit of {limit} (ulimit -f)"))
    })
}

/// Two ranks that seem to be on one machine but share no memory, if there are any.
fn split_node(infos: &[PeerInfo], topology: &Topology) -> Option<String> {
    let mut by_name = HashMap::new();
    topology.nodes().iter().map(|ranks| ranks[0]).find_map(|rank| {
        let name = infos[rank].hostname();
        let other = by_name.insert(name.clone(), rank)?;
        Some(format!(
            "ranks {other} and {rank} are both on {name} but cannot share memory; if that is one \
             machine, run them as one user in one network namespace"
        ))
    })
}
