//! Initialization: builds a rank's engine and transports from a bootstrap.
//!
//! Each rank attaches to its node's shared memory, and the ranks all-gather their [`PeerInfo`].
//! `shared_config` checks their settings and selects the inter-node transport, which `net_setup`
//! opens after a second all-gather. `paths` measures the network, and shares that in a third. `split`
//! supplies the bootstrap of a child communicator.

mod net_setup;
mod paths;
mod round_trip;
mod shared_config;
pub(crate) mod split;

use std::net::IpAddr;
use std::sync::Arc;

use iccl_algo::AlgorithmTable;
use iccl_bootstrap::{Bootstrap, Hello, NodeMemory};
use iccl_core::clock::Deadline;
use iccl_core::settings::TransportChoice;
use iccl_core::transport::{Credits, LocalInfo, Transport, TransportProvider};
use iccl_core::{ErrorDetail, NetworkPath, Result, Settings, Topology, Vendor};
use iccl_reduce::Kernels;

use self::net_setup::NetSetup;
pub(crate) use self::paths::Paths;
use self::shared_config::{NetTransport, TransportSelection, negotiate};
use crate::coll::{Collectives, PlanCache};
use crate::control::ControlHandle;
use crate::cpu::{CpuMask, cores_per_rank, cpus_of, non_temporal_bytes, own_cores};
use crate::health::Watchdog;
use crate::inspect::{self, Registration};
use crate::p2p::PointToPoint;
use crate::peer_config::SharedConfig;
use crate::peers::{PeerInfo, Peers};
use crate::progress::Progress;
use crate::progress::engine::Engine;
use crate::status::{Liveness, StatusTable};
use crate::transport::Transports;
use crate::transport::shm::{Membership, ShmTransport};
use crate::workers::{Threads, Workers};

/// The maximum number of out-of-band all-gathers in [`initialize`] for a child communicator, which
/// inherits its paths. Every rank of a split's parent takes part in this many, and a split that has
/// made more fails.
const MAX_ALLGATHERS: usize = 2;

/// Everything that [`initialize`] sets up for one rank.
// The fields are dropped in this order, so that nothing is sent after the rank is marked as having
// left, and it is marked before its control plane stops answering.
pub(crate) struct Resources {
    _registration: Registration,
    _budget: Membership,
    pub progress: Arc<Progress>,
    pub liveness: Liveness,
    pub control_handle: Option<ControlHandle>,
    pub paths: Paths,
    pub table: AlgorithmTable,
    /// The number of cores for each rank of this node, or 0 if the node is oversubscribed.
    pub cores: usize,
    pub workers: Workers,
    /// Whether threads other than the callers' may drive the engine.
    pub allows_progress_thread: bool,
    pub route: Option<IpAddr>,
    /// The inter-node transport. If `is_forced` is set, it is used for local peers too.
    pub transport: TransportChoice,
    pub is_forced: bool,
    pub local_info: LocalInfo,
}

impl Resources {
    /// The most all-gathers that a child of this communicator makes. It is the same on every rank.
    pub(crate) fn max_allgathers(&self) -> usize {
        let has_ofi = self.transport == TransportChoice::Ofi;
        MAX_ALLGATHERS + if has_ofi { net_setup::EXTRA_ALLGATHERS } else { 0 }
    }
}

/// A rank's attachment to its node's shared memory. It is made before the first all-gather, so that
/// from then on a death is detected.
struct NodeAttachment {
    memory: NodeMemory,
    status_table: Arc<StatusTable>,
    liveness: Liveness,
    info: PeerInfo,
}

impl NodeAttachment {
    fn attach(
        bootstrap: &Bootstrap<'_>,
        config: SharedConfig,
        deadline: &Deadline,
    ) -> Result<Self> {
        let me = Hello::new(bootstrap.rank, bootstrap.size);
        let (memory, (status_table, slot)) =
            NodeMemory::find(&bootstrap.key, me, deadline, StatusTable::join)?;
        status_table.status(slot).publish_cpus(&CpuMask::current());
        let status_table = Arc::new(status_table);
        let liveness = Liveness::register(Arc::clone(&status_table), slot)?;
        Ok(Self {
            info: PeerInfo::new(memory.token(), slot, config, inspect::process_tag()),
            memory,
            status_table,
            liveness,
        })
    }
}

/// A rank that has learnt its peers, and has agreed with them on the transports to open.
struct Joined<'a> {
    peers: Arc<Peers>,
    selection: TransportSelection<'a>,
    /// The CPU affinity of each local peer.
    masks: Vec<CpuMask>,
    /// The smallest private cache of any rank's core.
    min_cache_bytes: Option<usize>,
    liveness: Liveness,
    memory: NodeMemory,
}

impl<'a> Joined<'a> {
    /// Attaches to the node's shared memory, and makes the first all-gather.
    fn join(
        bootstrap: &mut Bootstrap<'_>,
        settings: &Settings,
        provider: Option<&'a dyn TransportProvider>,
        vendor: Option<Vendor>,
    ) -> Result<Self> {
        let deadline = &Deadline::after(settings.timeout);
        let config = SharedConfig::new(settings, provider, vendor);
        let attachment = NodeAttachment::attach(bootstrap, config, deadline);
        let info = attachment.as_ref().map(|attachment| attachment.info).map_err(Clone::clone);
        let infos = bootstrap.allgather(info, deadline)?;
        let NodeAttachment { mut memory, status_table, liveness, info } = attachment?;
        status_table.close();
        status_table.status(info.slot as usize).start_at(settings.first_call);
        memory.close();

        let peers = Arc::new(Peers::new(bootstrap.rank, infos.clone(), status_table));
        let selection = negotiate(&infos, &peers.topology, settings, provider)?;
        let masks = peers.local_peers().map(|(_, status)| status.cpus()).collect();
        let min_cache_bytes = infos.iter().map(|info| info.per_core_cache_bytes as usize).min();
        Ok(Self { peers, selection, masks, min_cache_bytes, liveness, memory })
    }

    /// Whether each rank of this node has a CPU to itself.
    fn has_own_core(&self) -> bool {
        cpus_of(&self.masks) >= self.masks.len()
    }

    /// Opens the transports, with a second all-gather if there is an inter-node one.
    fn open_transports(
        &mut self,
        bootstrap: &mut Bootstrap<'_>,
        settings: &Settings,
        has_ring: bool,
    ) -> Result<OpenTransports> {
        let has_own_core = self.has_own_core();
        let Self { peers, selection, memory, .. } = self;
        let report = |error| peers.report(error);
        let mut local_info = peers.local_info();
        let NetSetup { net_transport, control_handle } =
            NetSetup::open(bootstrap, peers, selection, &mut local_info, settings, has_ring)
                .map_err(report)?;
        let file = (!selection.is_forced || selection.net.is_none()).then(|| memory.file());
        let shm = ShmTransport::new(file, Arc::clone(peers), settings).map_err(report)?;
        let transports =
            Transports::new(shm, net_transport, selection.is_forced, has_own_core, peers);
        Ok(OpenTransports { transports, control_handle, local_info })
    }
}

struct OpenTransports {
    transports: Transports,
    control_handle: Option<ControlHandle>,
    local_info: LocalInfo,
}

/// What transports need for as long as they exist. Drop it after them.
// The rank is marked as having left before its control plane stops answering.
pub(crate) struct TransportServices {
    pub peers: Arc<Peers>,
    _liveness: Liveness,
    _control_handle: Option<ControlHandle>,
}

/// Opens transports between the ranks of `bootstrap`, for a protocol that needs no engine.
pub(crate) fn open_bare_transports(
    bootstrap: &mut Bootstrap<'_>,
    settings: &Settings,
    provider: Option<&dyn TransportProvider>,
) -> Result<(Transports, TransportServices)> {
    let mut joined = Joined::join(bootstrap, settings, provider, None)?;
    let OpenTransports { transports, control_handle, .. } =
        joined.open_transports(bootstrap, settings, false)?;
    let Joined { peers, liveness, .. } = joined;
    Ok((
        transports,
        TransportServices { peers, _liveness: liveness, _control_handle: control_handle },
    ))
}

/// The table of algorithms for `path`, with the user's overrides.
fn algorithm_table(
    topology: &Topology,
    path: NetworkPath,
    settings: &Settings,
) -> Result<AlgorithmTable> {
    let mut table = AlgorithmTable::on_path(topology, path);
    if let Some(text) = &settings.algorithms {
        let name = "INFINICCL_ALGORITHMS".into();
        let value = text.clone();
        table.apply_overrides(text, topology).map_err(|accepts| ErrorDetail::Setting {
            name,
            value,
            accepts,
        })?;
    }
    Ok(table)
}

/// Opens the transports of a communicator, and builds its engine on them. A child communicator has
/// `inherited` its paths.
pub(crate) fn initialize(
    bootstrap: &mut Bootstrap<'_>,
    settings: &Settings,
    provider: Option<&dyn TransportProvider>,
    vendor: Option<Vendor>,
    inherited: Option<Paths>,
) -> Result<Resources> {
    let registration = Registration::start_up(bootstrap.rank, bootstrap.size)?;
    let mut joined = Joined::join(bootstrap, settings, provider, vendor)?;
    let peers = Arc::clone(&joined.peers);
    let OpenTransports { mut transports, control_handle, local_info } =
        joined.open_transports(bootstrap, settings, true)?;
    let control_plane = control_handle.as_ref().map(ControlHandle::control_plane);
    let paths = match (control_plane.as_ref().filter(|_| local_info.spans_nodes), inherited) {
        (None, _) => Paths::Uniform(NetworkPath::ASSUMED),
        (Some(_), Some(inherited)) => inherited,
        (Some(control_plane), None) => {
            Paths::measure(bootstrap, control_plane, settings, transports.has_provider())
                .map_err(|error| peers.report(error))?
        }
    };
    let path = paths.longest();
    // All ranks have the same warning, so only one logs it.
    if let Some(warning) = joined.selection.warning(path).filter(|_| peers.rank == 0) {
        tracing::warn!("{warning}");
    }
    let credits = match path.credits() {
        Credits::MIN => Credits::MIN,
        wanted => transports.raise_credits(wanted),
    };
    let table = algorithm_table(&peers.topology, path, settings)?;
    let has_own_core = joined.has_own_core();
    let Joined { selection, masks, min_cache_bytes, liveness, .. } = joined;
    let net = selection.net;

    let cores = cores_per_rank(&masks);
    let workers = Workers::join(settings.cpu_threads.map_or_else(
        || {
            let own = if cores == 0 { 0 } else { own_cores(&peers.own_status().cpus(), &masks) };
            // With a device, the jobs come from a proxy thread while the program's own thread runs.
            Threads::UpTo(own.saturating_sub(vendor.is_some().into()))
        },
        Threads::Exactly,
    ));
    let kernels = Kernels::detect(settings.simd);
    let rank = peers.rank;
    let size = peers.size();
    let hosts = peers.topology.nodes().len();
    let (transport, allows_progress_thread) = match net {
        None => (TransportChoice::Shm, true),
        Some(NetTransport::Tcp) => (TransportChoice::Tcp, true),
        Some(NetTransport::Provider(provider)) => {
            (provider.choice(), provider.allows_progress_thread())
        }
    };
    tracing::info!(rank, size, hosts, ?transport, oversubscribed = cores == 0, cpu_threads = workers.threads(), simd = ?kernels.simd(), "joined");
    if local_info.spans_nodes {
        tracing::info!(rank, %path, credits_mib = credits.bytes() >> 20, "agreed on the network path");
    }

    // Ranks that share a core have no cache of their own, and each chunk may cost a context switch.
    let cache = min_cache_bytes.filter(|_| net.is_none() && has_own_core);
    let plans = PlanCache::new(rank, Arc::clone(&peers.topology), table.clone(), cache, credits);
    let non_temporal_bytes = non_temporal_bytes(settings, masks.len());
    let collectives =
        Collectives::new(plans, kernels, settings, non_temporal_bytes, workers.clone());
    let p2p = PointToPoint::new(
        rank,
        size,
        settings,
        non_temporal_bytes,
        workers.clone(),
        allows_progress_thread,
    );
    let account = transports.account();
    registration.complete(Arc::clone(&peers), control_plane.clone());
    let watchdog = Watchdog::new(Arc::clone(&peers), control_plane, settings);
    let engine = Engine::new(Arc::clone(&peers), transports, collectives, p2p, watchdog);
    let progress = Arc::new(Progress::new(engine, peers));
    let trimmed = Arc::clone(&progress);
    let trim = move || {
        if let Some(mut engine) = trimmed.try_lock() {
            engine.trim();
        }
    };
    let route = bootstrap.oob.route();
    let is_forced = selection.is_forced && net.is_some();
    Ok(Resources {
        _registration: registration,
        _budget: account.join(trim),
        progress,
        liveness,
        control_handle,
        paths,
        table,
        cores,
        workers,
        allows_progress_thread,
        route,
        transport,
        is_forced,
        local_info,
    })
}
