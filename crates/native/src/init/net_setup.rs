//! Sets up the inter-node transport and the control plane, with an all-gather of their addresses.
//!
//! A provider that nobody has asked for may fail at any step. The next all-gather tells every rank
//! so, and they all start again with TCP.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Once, OnceLock};

use bytemuck::{Pod, Zeroable};
use iccl_bootstrap::{Addresses, Bootstrap, ListenScope, listen};
use iccl_core::clock::Deadline;
use iccl_core::transport::{
    EndpointAddress, LocalInfo, Subnets, TransportEndpoint, TransportProvider, ZcopyTransport,
};
use iccl_core::{Error, Result, Settings, check_agreement};

use super::round_trip;
use super::shared_config::{NetTransport, TransportSelection};
use crate::control::{ControlHandle, ControlPlane, Duties};
use crate::peer_config::FixedText;
use crate::peers::Peers;
use crate::transport::InterNode;
use crate::transport::tcp::TcpTransport;

#[derive(Default)]
pub(crate) struct NetSetup {
    pub net_transport: Option<InterNode>,
    pub control_handle: Option<ControlHandle>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct NetAddress {
    control_plane: Addresses,
    endpoint_address: EndpointAddress,
    /// The provider of the rank's endpoint, if it has one.
    provider_name: FixedText<38>,
}

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// How many more all-gathers libfabric may take than TCP: one of the subnets, one after the round
/// trip, and one to fall back.
pub(super) const EXTRA_ALLGATHERS: usize = 3;

/// Why a round trip has failed. A later communicator does not wait for another one.
static LOST_ROUND_TRIP: OnceLock<Error> = OnceLock::new();

/// The outcome of a step, where the inner error makes all ranks fall back to TCP.
type Agreed<T> = Result<Result<T>>;

impl NetSetup {
    /// Opens and connects the selected transport, or selects TCP in its place. It also fills in
    /// `local_info`. For `has_ring`, see [`Duties`].
    pub(crate) fn open(
        bootstrap: &mut Bootstrap<'_>,
        peers: &Arc<Peers>,
        selection: &mut TransportSelection<'_>,
        local_info: &mut LocalInfo,
        settings: &Settings,
        has_ring: bool,
    ) -> Result<Self> {
        let Some(net) = selection.net else { return Ok(Self::default()) };
        if let Some(rank) = selection.lacks_ofi {
            warn_once(
                peers,
                format!(
                    "rank {rank} has no active RDMA adapter that it may use, or no libfabric in its \
                     build"
                ),
            );
        }
        local_info.serves_local_peers = selection.is_forced;
        let provider = match net {
            NetTransport::Tcp => None,
            NetTransport::Provider(provider) => Some(provider),
        };
        let mut attempt = Attempt { bootstrap, peers, settings, provider, has_ring };
        attempt.run(local_info)?.or_else(|reason| {
            warn_once(peers, reason);
            selection.net = Some(NetTransport::Tcp);
            Attempt { provider: None, ..attempt }.run(local_info)?
        })
    }
}

/// A program may create many communicators, and each would have the same to say.
fn warn_once(peers: &Peers, reason: impl Display) {
    static WARNED: Once = Once::new();
    if peers.rank == 0 {
        WARNED.call_once(|| {
            tracing::warn!(
                "using TCP instead of libfabric between nodes, since {reason}. \
                 With INFINICCL_TRANSPORT=shm,tcp it is not tried"
            );
        });
    }
}

/// All ranks' attempt to set up one transport, which is TCP if there is no `provider`.
struct Attempt<'a, 'b> {
    bootstrap: &'a mut Bootstrap<'b>,
    peers: &'a Arc<Peers>,
    settings: &'a Settings,
    provider: Option<&'a dyn TransportProvider>,
    has_ring: bool,
}

impl Attempt<'_, '_> {
    fn run(&mut self, local_info: &mut LocalInfo) -> Agreed<NetSetup> {
        let Self { peers, settings, provider, has_ring, .. } = *self;
        if let Err(reason) = self.agree_on_subnets(local_info)? {
            return Ok(Err(reason));
        }
        let mut open = || -> Result<_> {
            let scope =
                if local_info.spans_nodes { ListenScope::Network } else { ListenScope::Node };
            // On a single node, a provider is only used if it was forced, and nobody would connect
            // to the control plane.
            let (listeners, control_plane) = match (scope, provider) {
                (ListenScope::Node, Some(_)) => (Vec::new(), Addresses::new(0, LOOPBACK)),
                _ => listen(scope, self.bootstrap.oob.route())?,
            };
            local_info.addresses = control_plane.iter().map(|address| address.ip()).collect();
            let endpoint = provider.map(|provider| provider.open(local_info)).transpose()?;
            let endpoint_address =
                endpoint.as_ref().map_or(EndpointAddress::zeroed(), |it| it.address());
            let provider_name =
                FixedText::new(&endpoint.as_ref().map(|it| it.provider_name()).unwrap_or_default());
            Ok((NetAddress { control_plane, endpoint_address, provider_name }, listeners, endpoint))
        };
        let opened = open();
        let mine = opened.as_ref().map(|opened| opened.0).map_err(Clone::clone);
        let all = self.allgather(mine)?.and_then(|all| {
            check_agreement("the network's provider", all.iter().map(|it| it.provider_name))?;
            Ok(all)
        });
        let all = match all {
            Err(reason) if self.is_optional() => return Ok(Err(reason)),
            all => all?,
        };
        let (_, listeners, endpoint) = opened?;
        let transport = match endpoint.map(|it| self.connect(it, &all)).transpose()?.transpose() {
            Ok(transport) => transport,
            Err(reason) => return Ok(Err(reason)),
        };

        let directory = all.iter().map(|address| address.control_plane).collect();
        let serve = |carries_data| {
            let key = self.bootstrap.key.derive("control", &[]);
            let (timeout, duties) = (settings.keepalive_timeout, Duties { carries_data, has_ring });
            ControlPlane::start(Arc::clone(peers), listeners, directory, key, timeout, duties)
        };
        let Some(transport) = transport else {
            let control_handle = serve(true)?;
            let net_transport =
                Box::new(TcpTransport::new(control_handle.control_plane(), peers.size()));
            return Ok(Ok(NetSetup {
                net_transport: Some(InterNode::Tcp(net_transport)),
                control_handle: Some(control_handle),
            }));
        };
        let control_handle = local_info.spans_nodes.then(|| serve(false)).transpose()?;
        // Once another node has answered, a refused connection means that a rank has exited.
        if let Some(handle) = &control_handle {
            handle.control_plane().await_snapshot(round_trip::partner(&peers.topology, peers.rank));
        }
        Ok(Ok(NetSetup { net_transport: Some(InterNode::Provider(transport)), control_handle }))
    }

    fn is_optional(&self) -> bool {
        self.provider.is_some_and(|provider| provider.is_optional())
    }

    fn allgather<C: Pod>(&mut self, mine: Result<C>) -> Agreed<Vec<C>> {
        let deadline = Deadline::after(self.settings.timeout);
        if self.is_optional() {
            self.bootstrap.try_allgather(&mine, &deadline)
        } else {
            self.bootstrap.allgather(mine, &deadline).map(Ok)
        }
    }

    fn agree_on_subnets(&mut self, local_info: &mut LocalInfo) -> Agreed<()> {
        let lost = LOST_ROUND_TRIP.get().filter(|_| self.is_optional()).cloned().map(Err);
        let Some(mine) = lost.or_else(|| self.provider?.survey(local_info)) else {
            return Ok(Ok(()));
        };
        Ok(self.allgather(mine)?.map(|all| local_info.subnets = Subnets::shared(&all)))
    }

    /// Connects `endpoint`, and tries it out if its provider is optional.
    fn connect(
        &mut self,
        endpoint: Box<dyn TransportEndpoint>,
        all: &[NetAddress],
    ) -> Agreed<Box<dyn ZcopyTransport>> {
        let mut transport =
            endpoint.connect(&Vec::from_iter(all.iter().map(|it| it.endpoint_address)));
        if !self.is_optional() {
            return transport.map(Ok);
        }
        let (Peers { topology, rank, .. }, timeout) = (&**self.peers, self.settings.timeout);
        let mine = transport.as_mut().map_err(|error| error.clone());
        let mine = mine.and_then(|it| round_trip::make(&mut **it, topology, *rank, timeout));
        let verdict = self.allgather(mine);
        if let (Ok(transport), Err(_) | Ok(Err(_))) = (&mut transport, &verdict) {
            // Otherwise it would wait for its packets to arrive.
            transport.cancel();
        }
        let verdict = verdict?.inspect_err(|reason| _ = LOST_ROUND_TRIP.set(reason.clone()));
        Ok(verdict.and(transport))
    }
}
