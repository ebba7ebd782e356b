//! The device information that ranks exchange at init, and the islands that they derive from it.

use std::collections::HashMap;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use iccl_core::settings::DevicePath;
use iccl_core::{DataType, ErrorDetail, RankList, ReduceOp, Result, Topology, Vendor};

/// With more ranks, each pair's region of the IPC memory would be too small to be worth its flags.
const MAX_IPC_RANKS: usize = 64;

/// One rank's device. A CPU rank's is all zeros.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct DeviceInfo {
    /// Equal on the ranks of a node that share a device.
    pub identity: u64,
    /// A digest of `NCCL_HOSTID`, which makes NCCL treat one node as several.
    pub nccl_host_id: u64,
    pub process: u64,
    /// A digest of the collective library's name and version, or 0 for none.
    pub library: u64,
    pub reductions: Reductions,
    pub can_split: u16,
    pub has_stream_waits: u16,
    /// Whether the rank was oversubscribed in the parent communicator.
    pub is_oversubscribed: u32,
}

/// A set of pairs of a type and an operator: a byte for each of [`DataType::ALL`], with a bit for
/// each of [`ReduceOp::ALL`]. No library is given the others. It is whole words long, so that
/// [`DeviceInfo`] has no padding.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Reductions([u8; DataType::ALL.len().next_multiple_of(8)]);

impl Reductions {
    pub(crate) fn of(has: impl Fn(DataType, ReduceOp) -> bool) -> Self {
        let mut set = Self::zeroed();
        for &dtype in DataType::ALL {
            let ops = ReduceOp::ALL.iter().filter(|&&op| has(dtype, op));
            set.0[dtype as usize] = ops.map(|&op| Self::bit(op)).sum();
        }
        set
    }

    #[inline]
    pub(crate) fn has(&self, dtype: DataType, op: ReduceOp) -> bool {
        self.0.get(dtype as usize).is_some_and(|ops| ops & Self::bit(op) != 0)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|&ops| ops == 0)
    }

    #[inline]
    fn bit(op: ReduceOp) -> u8 {
        const { assert!(ReduceOp::ALL.len() <= 8) };
        1_u8.unbounded_shl(op as u32)
    }
}

/// How calls on device memory travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// One vendor's library serves all ranks.
    Vendor,
    /// All ranks share one GPU.
    Ipc,
    /// Vendor libraries connect some of the ranks, and the host connects the rest.
    Islands,
    /// The host carries everything.
    Staged,
}

pub(crate) struct Layout {
    pub mode: Mode,
    /// The ranks of each island, in ascending order.
    pub islands: Vec<Vec<usize>>,
    island_of: Vec<Option<usize>>,
    /// What every island's library may be asked to reduce.
    pub reductions: Reductions,
    pub can_split: bool,
    /// [`LayoutInputs::is_oversubscribed`] for each rank.
    pub oversubscribed: Vec<bool>,
    /// Each rank's [`DeviceInfo::process`].
    pub processes: Arc<[u64]>,
    /// Each rank's [`DeviceInfo::identity`].
    pub identities: Vec<u64>,
    /// The mode and why it was chosen, for people.
    pub description: String,
}

/// What a layout is made from. It is the same on every rank.
pub(crate) struct LayoutInputs<'a> {
    pub topology: &'a Topology,
    pub vendors: Vec<Option<Vendor>>,
    pub devices: Vec<DeviceInfo>,
    pub path: Option<DevicePath>,
    pub reproducible: bool,
}

impl LayoutInputs<'_> {
    pub(crate) fn layout(&self) -> Result<Layout> {
        let (size, islands, no_ipc) = (self.devices.len(), self.islands(), self.why_no_ipc());
        let is_single_island = islands.first().is_some_and(|island| island.len() == size);
        let no_islands = "no two ranks have separate devices and the same collective library";
        let reject = |path, reason| {
            Err(ErrorDetail::Unsupported(format!(
                "INFINICCL_DEVICE_PATH={path} is not available: {reason}"
            ))
            .into())
        };
        let ipc =
            |why| self.finish(Mode::Ipc, vec![(0..size).collect()], format!("ipc, since {why}"));
        let asked = "INFINICCL_DEVICE_PATH asks for it";
        Ok(match (self.path, no_ipc) {
            (Some(DevicePath::Staged), _) => self.staged(asked),
            (Some(DevicePath::Ipc), None) => ipc(asked),
            (Some(DevicePath::Ipc), Some(reason)) => return reject("ipc", reason),
            (Some(DevicePath::Vendor), _) if islands.is_empty() => {
                return reject("vendor", no_islands);
            }
            _ if is_single_island => {
                let description =
                    format!("vendor, since one library reaches {}", self.name(&islands[0]));
                self.finish(Mode::Vendor, islands, description)
            }
            _ if !islands.is_empty() => {
                let names =
                    Vec::from_iter(islands.iter().map(|island| self.name(island))).join(" and ");
                let description = format!(
                    "islands of {names}, staged beyond them, since no library reaches all ranks"
                );
                self.finish(Mode::Islands, islands, description)
            }
            (_, None) if size > 1 => ipc("all ranks share one GPU"),
            _ if size == 1 => self.staged("there is no collective library"),
            (_, reason) => {
                self.staged(&format!("{no_islands}, and {}", reason.unwrap_or_default()))
            }
        })
    }

    pub(crate) fn staged(&self, why: &str) -> Layout {
        self.finish(Mode::Staged, Vec::new(), format!("staged, since {why}"))
    }

    /// Whether `rank` shares its device with another rank of its process. Their streams then share
    /// the device's hardware queues, where a waiting stream may block the one that it waits for.
    fn is_oversubscribed(&self, rank: usize) -> bool {
        let place = |rank: usize| {
            (self.vendors[rank], self.devices[rank].identity, self.devices[rank].process)
        };
        self.devices[rank].is_oversubscribed != 0
            || self
                .topology
                .local_peers(rank)
                .iter()
                .any(|&other| other != rank && place(other) == place(rank))
    }

    /// A vendor library accepts each device only once, so a device's second rank joins a second
    /// island.
    fn islands(&self) -> Vec<Vec<usize>> {
        let (mut ranks_on_device, mut numbers) = (HashMap::<_, usize>::new(), HashMap::new());
        let mut islands = Vec::<Vec<usize>>::new();
        for (rank, info) in self.devices.iter().enumerate() {
            if info.library == 0 || self.is_oversubscribed(rank) {
                continue;
            }
            let (vendor, node) = (self.vendors[rank], self.topology.node_of(rank));
            let nth = ranks_on_device
                .entry((vendor, node, info.nccl_host_id, info.identity))
                .or_default();
            *nth += 1;
            let number = *numbers.entry((vendor, info.library, *nth)).or_insert(islands.len());
            islands.resize(islands.len().max(number + 1), Vec::new());
            islands[number].push(rank);
        }
        islands.retain(|island| island.len() > 1 || self.devices.len() == 1);
        islands
    }

    fn why_no_ipc(&self) -> Option<&'static str> {
        let (size, first) = (self.devices.len(), self.devices[0]);
        let is_one_gpu = self.topology.nodes().len() == 1
            && self.vendors.iter().all(|&vendor| vendor == Some(Vendor::Nvidia))
            && self.devices.iter().all(|info| info.identity == first.identity);
        if !is_one_gpu {
            Some("the ranks are not all on one NVIDIA GPU")
        } else if size > MAX_IPC_RANKS {
            Some("more than 64 ranks share the GPU")
        } else if (0..size).any(|rank| self.is_oversubscribed(rank)) {
            Some("ranks share a process")
        } else if self.devices.iter().any(|info| info.has_stream_waits == 0) {
            Some("a rank has no stream waits")
        } else {
            None
        }
    }

    fn name(&self, island: &[usize]) -> String {
        let vendor = self.vendors[island[0]].map_or("", Vendor::name);
        format!("{vendor} {}", RankList(island.into()))
    }

    fn finish(&self, mode: Mode, islands: Vec<Vec<usize>>, description: String) -> Layout {
        let mut island_of = vec![None; self.devices.len()];
        for (number, island) in islands.iter().enumerate() {
            for &rank in island {
                island_of[rank] = Some(number);
            }
        }
        let devices = || islands.iter().flatten().map(|&rank| self.devices[rank]);
        let reductions = Reductions::of(|dtype, op| {
            !self.reproducible && devices().all(|info| info.reductions.has(dtype, op))
        });
        let can_split = mode == Mode::Vendor && devices().all(|info| info.can_split != 0);
        let oversubscribed =
            (0..self.devices.len()).map(|rank| self.is_oversubscribed(rank)).collect();
        let processes = self.devices.iter().map(|info| info.process).collect();
        Layout {
            oversubscribed,
            processes,
            identities: self.devices.iter().map(|info| info.identity).collect(),
            mode,
            islands,
            island_of,
            reductions,
            can_split,
            description,
        }
    }
}

impl Layout {
    /// The ranks of `rank`'s island, or none.
    #[inline]
    pub(crate) fn island(&self, rank: usize) -> &[usize] {
        self.island_of[rank].map_or(&[], |number| &self.islands[number])
    }

    /// Whether one device transport connects all ranks.
    #[inline]
    pub(crate) fn is_single_island(&self) -> bool {
        matches!(self.mode, Mode::Vendor | Mode::Ipc)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a rank: its node, its vendor (`n`, `m` or `-`), its device and its process.
    fn layout(ranks: &str, path: Option<DevicePath>) -> Result<Layout> {
        let ranks = Vec::from_iter(ranks.split(' ').map(str::as_bytes));
        let vendor = |rank: &&[u8]| match rank[1] {
            b'n' => Some(Vendor::Nvidia),
            b'm' => Some(Vendor::Metax),
            _ => None,
        };
        let info = |rank: &&[u8]| DeviceInfo {
            identity: rank[2].into(),
            process: rank[3].into(),
            library: (rank[1] != b'-').into(),
            has_stream_waits: 1,
            ..DeviceInfo::zeroed()
        };
        let topology = &Topology::from_labels(ranks.iter().map(|rank| rank[0]));
        let (vendors, devices) =
            (ranks.iter().map(vendor).collect(), ranks.iter().map(info).collect());
        LayoutInputs { topology, vendors, devices, path, reproducible: false }.layout()
    }

    #[test]
    fn the_devices_decide_the_mode() {
        let cases: [(_, _, &[&[usize]]); 8] = [
            ("an0p", Mode::Vendor, &[&[0]]),
            ("an0p an1p bn0q", Mode::Vendor, &[&[0, 1, 2]]),
            ("an0p an0q", Mode::Ipc, &[&[0, 1]]),
            ("an0p an0p", Mode::Staged, &[]),
            ("am0p am0q", Mode::Staged, &[]),
            ("an0p an0q a-0r", Mode::Staged, &[]),
            ("an0p bm0q a-0r bm1s", Mode::Islands, &[&[1, 3]]),
            ("an0p an1q an0r an1s", Mode::Islands, &[&[0, 1], &[2, 3]]),
        ];
        for (ranks, mode, islands) in cases {
            let layout = layout(ranks, None).unwrap();
            assert_eq!(
                (layout.mode, layout.islands),
                (mode, islands.iter().map(|it| it.to_vec()).collect()),
                "{ranks}"
            );
        }
    }

    #[test]
    fn a_path_that_cannot_be_had_is_rejected_with_the_reason() {
        let error = |ranks, path| layout(ranks, Some(path)).err().unwrap().to_string();
        assert!(error("an0p an1q", DevicePath::Ipc).contains("not all on one NVIDIA GPU"));
        assert!(error("an0p an0q", DevicePath::Vendor).contains("separate devices"));
    }
}
