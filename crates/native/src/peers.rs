//! The table of a communicator's ranks, with access to the status entries of local peers.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once, OnceLock};

use bytemuck::{Pod, Zeroable};
use iccl_bootstrap::culprit::{self, WorldRank};
use iccl_core::transport::LocalInfo;
use iccl_core::{Error, ErrorDetail, Topology, Vendor};
use serde::{Deserialize, Serialize};

use crate::memory::Mapped;
use crate::peer_config::SharedConfig;
use crate::status::{ProcessTag, RankStatus, StatusTable, Waits};

/// A random name of a communicator, which is the same on all its ranks. It is not derived from a
/// secret, and prints as eight hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct CommunicatorId(pub(crate) u64);

impl From<CommunicatorId> for u64 {
    fn from(id: CommunicatorId) -> Self {
        id.0
    }
}

impl fmt::Display for CommunicatorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0 as u32)
    }
}

/// What a rank sends to all others at initialization.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct PeerInfo {
    /// Identifies the shared memory that the rank has attached to, and so its node.
    pub token: [u8; 16],
    /// The index of the rank's entry in its node's status table.
    pub slot: u32,
    pub config: SharedConfig,
    pub per_core_cache_bytes: u32,
    world_rank: WorldRank,
    /// The process and the host name are only for error messages and status reports.
    process: ProcessTag,
    hostname: [u8; 64],
}

impl PeerInfo {
    pub(crate) fn new(
        token: [u8; 16],
        slot: usize,
        config: SharedConfig,
        process: ProcessTag,
    ) -> Self {
        let mut info = Self {
            token,
            slot: slot as u32,
            config,
            per_core_cache_bytes: crate::cpu::per_core_cache_bytes() as u32,
            world_rank: WorldRank::current(),
            process,
            hostname: [0; 64],
        };
        let system = rustix::system::uname();
        for (to, from) in info.hostname.iter_mut().zip(system.nodename().to_bytes()) {
            *to = *from;
        }
        info
    }

    pub(crate) fn hostname(&self) -> String {
        String::from_utf8_lossy(&self.hostname).trim_end_matches('\0').into()
    }
}

pub(crate) struct Peers {
    pub rank: usize,
    pub topology: Arc<Topology>,
    infos: Vec<PeerInfo>,
    status_table: Arc<StatusTable>,
    own_status: Mapped<RankStatus>,
    /// Set once this rank has posted a failure. It is `true` if that was the first on this node.
    posted: OnceLock<bool>,
    progress_count: AtomicU64,
    told_launcher: Once,
    /// This rank's stalled calls.
    pub waits: Waits,
}

impl Peers {
    pub(crate) fn new(rank: usize, infos: Vec<PeerInfo>, status_table: Arc<StatusTable>) -> Self {
        culprit::clear_reports();
        let topology = Arc::new(Topology::from_labels(infos.iter().map(|info| info.token)));
        Self {
            rank,
            topology,
            own_status: status_table.share_status(infos[rank].slot as usize),
            infos,
            status_table,
            posted: OnceLock::new(),
            progress_count: AtomicU64::new(0),
            told_launcher: Once::new(),
            waits: Waits::default(),
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.infos.len()
    }

    #[inline]
    pub(crate) fn own_status(&self) -> &RankStatus {
        &self.own_status
    }

    /// An owned reference to the status entry of `rank`, which must be a local peer.
    pub(crate) fn share_status(&self, rank: usize) -> Mapped<RankStatus> {
        self.status_table.share_status(self.infos[rank].slot as usize)
    }

    /// The status entry of `rank`, if that is a local peer.
    #[inline]
    pub(crate) fn status(&self, rank: usize) -> Option<&RankStatus> {
        let is_here = self.topology.node_of(rank) == self.topology.node_of(self.rank);
        is_here.then(|| self.status_table.status(self.infos[rank].slot as usize))
    }

    /// The ranks of this node, this one included.
    pub(crate) fn local_peers(&self) -> impl Iterator<Item = (usize, &RankStatus)> {
        let ranks = self.topology.local_peers(self.rank).iter();
        ranks.filter_map(|&rank| Some((rank, self.status(rank)?)))
    }

    /// This rank's location. What depends on the transport is left empty.
    pub(crate) fn local_info(&self) -> LocalInfo {
        let earlier = &self.topology.local_peers(self.rank)[..self.topology.local_rank(self.rank)];
        let is_alike = |&&rank: &&usize| self.vendor(rank) == self.vendor(self.rank);
        LocalInfo {
            rank: self.rank,
            size: self.size(),
            local_rank: self.topology.local_rank(self.rank),
            spans_nodes: self.topology.nodes().len() > 1,
            vendor_rank: earlier.iter().filter(is_alike).count(),
            serves_local_peers: false,
            addresses: Vec::new(),
            device: None,
            subnets: Vec::new(),
        }
    }

    /// The vendor of the device that `rank` has selected, if any.
    pub(crate) fn vendor(&self, rank: usize) -> Option<Vendor> {
        self.infos[rank].config.vendor()
    }

    /// Describes `rank`'s process for an error message.
    pub(crate) fn process(&self, rank: usize) -> String {
        format!("pid {} on {}", self.process_tag(rank).pid, self.hostname(rank))
    }

    pub(crate) fn process_tag(&self, rank: usize) -> ProcessTag {
        self.infos[rank].process
    }

    pub(crate) fn hostname(&self, rank: usize) -> String {
        self.infos[rank].hostname()
    }

    /// Each communicator has shared memory of its own, so the token of that can name it.
    pub(crate) fn communicator_id(&self) -> CommunicatorId {
        CommunicatorId(u128::from_le_bytes(self.infos[0].token) as u64)
    }

    /// The first failure that a rank of this node has reported.
    #[inline]
    pub(crate) fn failure(&self) -> Option<Error> {
        self.status_table.failure()
    }

    /// Reports `error` to the local peers and to `icclrun`, and returns the node's first failure.
    pub(crate) fn report(&self, error: Error) -> Error {
        let mut is_first = false;
        self.posted.get_or_init(|| {
            let encoded = ErrorDetail::encode(&error, Some(self.rank));
            is_first =
                self.status_table.post_failure(self.infos[self.rank].slot as usize, &encoded);
            is_first
        });
        for (_, status) in self.local_peers() {
            status.doorbell.ring();
            status.rma_doorbell.ring();
        }
        let first = if is_first { error } else { self.failure().unwrap_or(error) };
        let member = |rank: usize| self.infos.get(rank).map(|info| info.world_rank);
        self.told_launcher.call_once(|| culprit::report(&first, member));
        first
    }

    /// Whether this rank posted its node's first failure, and so has to tell the other nodes.
    pub(crate) fn is_first_reporter(&self) -> bool {
        self.posted.get() == Some(&true)
    }

    /// Advances [`Self::progress_count`]. An increment that is lost in a race does no harm.
    #[inline]
    pub(crate) fn note_progress(&self) {
        self.progress_count.store(self.progress_count.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// A counter that changes whenever this rank makes progress, or `None` after a failure.
    pub(crate) fn progress_count(&self) -> Option<u64> {
        self.failure().is_none().then(|| self.progress_count.load(Relaxed))
    }

    /// Yields this thread's core, and publishes that it does.
    #[inline]
    pub(crate) fn yield_core(&self) {
        self.own_status.run_state.while_yielding(std::thread::yield_now);
    }

    /// Wakes this rank's own sleeping threads.
    #[inline]
    pub(crate) fn wake(&self) {
        self.own_status.doorbell.ring();
    }
}

#[cfg(test)]
impl Peers {
    /// Rank 0's table for a test, in which the other ranks exist only as status entries.
    pub(crate) fn of_one_node(size: usize) -> Self {
        use std::os::fd::AsFd;
        let settings = iccl_core::Settings::read(&iccl_core::settings::Env::of(&[])).unwrap();
        let (status_table, _) =
            StatusTable::join(tempfile::tempfile().unwrap().as_fd()).unwrap().unwrap();
        let config = SharedConfig::new(&settings, None, None);
        let info = |slot| PeerInfo::new([0; 16], slot, config, ProcessTag::default());
        Self::new(0, (0..size).map(info).collect(), Arc::new(status_table))
    }
}
